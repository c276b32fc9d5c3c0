"""Arguments that several commands share: a task, and a trained model to load."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import trainer
from trainer.core.errors import UsageError
from trainer.core.files import is_url
from trainer.run.remote.downloads import newest_info_at
from trainer.run.resuming import DEFAULT_TASK
from trainer.run.saved import find_saved
from trainer.settings.base import setting_types
from trainer.settings.flags import Parser
from trainer.settings.references import resolve
from trainer.tasks.vision.classifier import ImageClassifier
from trainer.trainer import Trainer

PREDICT_SETTINGS = {
    *("skip_bad_images", "model", "model_kwargs", "device", "precision", "channels_last", "workers", "shard"),
    *("img_size", "in_chans", "mean", "std", "interpolation", "crop_pct", "crop_mode"),
}
_SWITCHES = ("--json", "--csv", "--per-class", "--skip-bad-images", "--shard")


def parse_model_arguments(
    parser: Parser, arguments: Sequence[str], settings: set[str], paths: bool = False
) -> tuple[type[Trainer], dict[str, Any]]:
    """Parse a command that runs a trained model. Returns its task and the flags, most of which go to `load`."""
    parser.add_argument(
        "source", metavar="MODEL", help="a run (its best checkpoint), a checkpoint, an export or a timm model"
    )
    if paths:
        parser.add_argument("paths", metavar="PATH", nargs="+", help="an image, or a folder with images at any depth")
    sizes: dict[str, Any] = {"dest": "validation_batch_size", "default": argparse.SUPPRESS, "metavar": "N"}
    parser.add_argument("--batch-size", "--validation-batch-size", help="samples in one forward pass", **sizes)
    parser.add_argument("--json", action="store_true", help="write only JSON to standard output")
    task = add_loading_flags(parser, arguments, settings)
    return task, {name: value for name, value in parser.parse(arguments).items() if name != "task"}


def add_loading_flags(parser: Parser, arguments: Sequence[str], settings: set[str]) -> type[Trainer]:
    """Add the flags for loading a run, including its task's own settings. Returns the task."""
    parser.add_argument("--task", metavar="FILE.py:CLASS", help="the run's task, if it is your own subclass")
    parser.add_argument(
        "--weights", metavar="model|ema", help="by default, those that scored best in a run, or a checkpoint's model"
    )
    task = task_to_load(arguments)
    own = setting_types(task.Config).keys() - setting_types(ImageClassifier.Config).keys()
    parser.add_settings(task.Config, settings | own | {"cache_dir"})
    return task


def task_to_load(arguments: Sequence[str]) -> type[Trainer]:
    return resolve_task(_name_of_task(arguments))


def _name_of_task(arguments: Sequence[str]) -> str:
    """The task that `--task` names; else the run's, if it is one that we ship."""
    early_parser = Parser("trainer eval", "", "", add_help=False)
    early_parser.add_argument("--task")
    if named := early_parser.parse_known_args(arguments)[0].task:
        return named
    # MODEL is the first word that is neither a flag nor a flag's value.
    words = zip(["--json", *arguments], arguments, strict=False)
    source = next((word for before, word in words if not word.startswith("-") and not _takes_value(before)), "")
    if is_url(source):
        return shipped_task(newest_info_at(source, "MODEL").get("task", DEFAULT_TASK), "Add --task")
    if not source or not Path(source).expanduser().exists():
        return DEFAULT_TASK
    return shipped_task(find_saved(Path(source)).info["task"], "Add --task")


def shipped_task(stored: str, way_to_name: str) -> str:
    if stored in ("trainer:Trainer", "trainer:TransformersTrainer"):
        task = stored.partition(":")[2]
        raise UsageError(
            f"The run was trained from Python on your own model. Use {task}.load(RUN, model=, val_data=), and then "
            f"its evaluate() or export(DIR); or fit a {task} with fork=."
        )
    if stored not in {f"trainer:{name}" for name in trainer.__all__}:
        raise UsageError(
            f"The run's task is your own code, which is never imported automatically. {way_to_name} {stored}"
        )
    return stored


def _takes_value(word: str) -> bool:
    return word.startswith("-") and word.replace("_", "-") not in _SWITCHES and "=" not in word


def resolve_task(reference: str) -> type[Trainer]:
    task = resolve(str(reference))
    if not (isinstance(task, type) and issubclass(task, Trainer)):
        raise UsageError(f"{reference} is not a subclass of Trainer. If it is a model, give it as --model.")
    return task
