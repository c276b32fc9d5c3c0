"""What each subcommand does."""

import argparse
import dataclasses
import os
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import trainer
from trainer.check.verdicts import SHORT_RUN, check_task
from trainer.data.packs.write import PackSettings, write_pack
from trainer.errors import UsageError
from trainer.files import emit, replace_text, to_json, writing
from trainer.flags import Parser, parse_config, split_recipe
from trainer.references import resolve
from trainer.reporting.log import format_metrics
from trainer.reporting.tables import as_csv, as_text
from trainer.run.fork import inherit
from trainer.run.identity import DEFAULT_TASK
from trainer.run.saved import find_saved
from trainer.settings import setting_types
from trainer.tasks.classification import ImageClassifier
from trainer.trainer import Trainer

_PREDICT_SETTINGS = {
    *("skip_bad_images", "model", "model_kwargs", "device", "precision", "channels_last", "workers"),
    *("img_size", "in_chans", "mean", "std", "interpolation", "crop_pct", "crop_mode"),
}
_EVAL_SETTINGS = {"data", "image_column", "label_column", "stage", *_PREDICT_SETTINGS}
_SWITCHES = ("--json", "--csv", "--per-class", "--skip-bad-images")


def train(arguments: Sequence[str]) -> None:
    recipe, flags = split_recipe(arguments or ["digits"])
    recipe, parents_task = inherit(recipe, flags)
    task = resolve_task(recipe.get("task") or _shipped(parents_task or DEFAULT_TASK, "Give it as the first argument:"))
    task(parse_config(task.Config, recipe, flags, "trainer train")).fit()


def evaluate(arguments: Sequence[str]) -> None:
    parser = Parser(
        "trainer eval",
        "MODEL [--data D] [flags]",
        "Score the validation split; on a run's own unsplit data, its hold-out; any other unsplit folder, whole. "
        "A run brings its own data, preprocessing and precision, unless flags say otherwise.",
    )
    parser.add_argument("--per-class", action="store_true", help="also each class's precision, recall and F1")
    parser.add_argument("--predictions", metavar="FILE", type=Path, help="write each sample's, as .csv or .json")
    task, settings = _parse_use(parser, arguments, _EVAL_SETTINGS)
    as_json, per_class, file = (settings.pop(name) for name in ("json", "per_class", "predictions"))
    if file and (file.suffix not in (".csv", ".json") or not file.expanduser().parent.is_dir()):
        raise UsageError(f"--predictions is {file}, but must be a .csv or .json file in a folder that exists.")
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        loaded = task.load(**settings)
        metrics = loaded.evaluate()
    first_set = next(iter(metrics)).partition("/")[0]
    figures = {name.removeprefix(f"{first_set}/"): value for name, value in metrics.items()}
    if (per_class or file) and first_set not in loaded.predictions:
        raise UsageError(
            f"--per-class and --predictions are for a classifier, and {task.__name__} predicts no classes."
        )
    if not loaded.accelerator.is_main_process:
        return
    classes = loaded.predictions[first_set].per_class() if per_class else []
    if as_json:
        emit(to_json(figures | ({"classes": classes} if per_class else {})))
    else:
        emit(f"{as_text(classes)}\n{format_metrics(figures)}".lstrip("\n"))
    if file:
        with writing(file):
            replace_text(
                file.expanduser(), (as_csv if file.suffix == ".csv" else to_json)(loaded.predictions[first_set].rows())
            )


def predict(arguments: Sequence[str]) -> None:
    about = "Label image files, with the model's own preprocessing and class names."
    parser = Parser("trainer predict", "MODEL PATH... [flags]", about)
    parser.add_argument("--csv", action="store_true", help="write CSV alone to standard output")
    parser.add_argument("--topk", metavar="N", type=int, default=1, help="labels for each image, up to 5")
    task, settings = _parse_use(parser, arguments, _PREDICT_SETTINGS, paths=True)
    paths, topk, wants_json, wants_csv = (settings.pop(name) for name in ("paths", "topk", "json", "csv"))
    if wants_json and wants_csv:
        raise UsageError("Give --json or --csv, not both.")
    if not issubclass(task, ImageClassifier):
        raise UsageError(f"predict is for an ImageClassifier, which {task.__name__} is not.")
    with redirect_stdout(sys.stderr):
        loaded = task.load(**settings)
        rows = loaded.predict(paths, topk)
    if loaded.accelerator.is_main_process:
        emit((to_json if wants_json else as_csv if wants_csv else as_text)(rows))


def export(arguments: Sequence[str]) -> None:
    about = "Write a run's weights, class names and preprocessing, for use without this package."
    parser = Parser("trainer export", "RUN DIR [flags]", about)
    parser.add_argument("source", metavar="RUN", help="a run (its best checkpoint) or a checkpoint")
    parser.add_argument("folder", metavar="DIR", help="a new or empty folder")
    task = _add_loading(parser, arguments, {"model", "model_kwargs", "device"})
    settings = parser.parse(arguments)
    source, folder, _ = (settings.pop(name) for name in ("source", "folder", "task"))
    if not Path(source).expanduser().exists():
        raise UsageError(f"There is no run at {source}.")
    task.load(source, **settings).export(folder)


def pack(arguments: Sequence[str]) -> None:
    parser = Parser("trainer pack", "DATA DIR [flags]", "Resize every split once, and store it for fast reading.")
    parser.add_argument("data", metavar="DATA", help="anything that --data takes")
    parser.add_argument("folder", metavar="DIR", help="a new or empty folder")
    parser.add_settings(PackSettings, setting_types(PackSettings).keys() - {"data"})
    settings = parser.parse(arguments)
    folder = Path(settings.pop("folder")).expanduser().resolve()
    if os.environ.get("RANK", "0") == "0":  # It has workers of its own.
        write_pack(PackSettings(**settings), folder)


def check(arguments: Sequence[str]) -> None:
    as_json = "--json" in arguments
    recipe, flags = split_recipe([argument for argument in arguments if argument != "--json"])
    if not recipe and not {"-h", "--help"} & set(flags):
        raise UsageError("trainer check needs a RECIPE: a shipped name, a YAML file, or a task as file.py:Class.")
    reference = recipe.get("task", DEFAULT_TASK)
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        config = parse_config(resolve_task(reference).Config, recipe | SHORT_RUN, flags, "trainer check [--json]")
        verdicts = check_task(reference, config.as_dict())
    passed = all(verdict.status != "failed" for verdict in verdicts)
    report = {"passed": passed, "checks": [dataclasses.asdict(verdict) for verdict in verdicts]}
    counts = Counter(verdict.status for verdict in verdicts)
    tally = ", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "skipped"))
    print(to_json(report, indent=2).rstrip() if as_json else "\n".join([*map(str, verdicts), tally]))
    if not passed:
        sys.exit(1)


def _parse_use(
    parser: Parser, arguments: Sequence[str], settings: set[str], paths: bool = False
) -> tuple[type[Trainer], dict[str, Any]]:
    """For a command that runs a trained model: its task, and the flags, most of which are arguments of `load`."""
    parser.add_argument("source", metavar="MODEL", help="a run (its best checkpoint), checkpoint, export or timm name")
    if paths:
        parser.add_argument("paths", metavar="PATH", nargs="+", help="an image, or a folder with images at any depth")
    sizes: dict[str, Any] = {"dest": "validation_batch_size", "default": argparse.SUPPRESS, "metavar": "N"}
    parser.add_argument("--batch-size", "--validation-batch-size", help="samples in one forward pass", **sizes)
    parser.add_argument("--json", action="store_true", help="write JSON alone to standard output")
    task = _add_loading(parser, arguments, settings)
    return task, {name: value for name, value in parser.parse(arguments).items() if name != "task"}


def _add_loading(parser: Parser, arguments: Sequence[str], settings: set[str]) -> type[Trainer]:
    """Add the flags by which a run is loaded. Returns its task, which has flags of its own."""
    parser.add_argument("--task", metavar="FILE.py:CLASS", help="the run's task, if it is your own subclass")
    parser.add_argument(
        "--weights", metavar="model|ema", help="unset, a run's that scored best, or a checkpoint's model"
    )
    task = resolve_task(_task_to_load(arguments))
    own = setting_types(task.Config).keys() - setting_types(ImageClassifier.Config).keys()
    parser.add_settings(task.Config, settings | own)
    return task


def _task_to_load(arguments: Sequence[str]) -> str:
    """The task that `--task` names; else the run's, if it is one that we ship."""
    early = Parser("trainer eval", "", "", add_help=False)
    early.add_argument("--task")
    if named := early.parse_known_args(arguments)[0].task:
        return named
    # MODEL is the first word that is no flag's value.
    words = zip(["--json", *arguments], arguments, strict=False)
    source = next((word for before, word in words if not word.startswith("-") and not _takes_value(before)), "")
    if not source or not Path(source).expanduser().exists():
        return DEFAULT_TASK
    return _shipped(find_saved(Path(source)).info["task"], "Add --task")


def _shipped(stored: str, way_to_name: str) -> str:
    if stored == "trainer:Trainer":
        raise UsageError(
            "The run was trained from Python on your own model. Use Trainer.load(RUN, model=, val_data=), and then "
            "its evaluate() or export(DIR); or fit a Trainer with fork=."
        )
    if stored not in {f"trainer:{name}" for name in trainer.__all__}:
        raise UsageError(
            f"The run's task is your own code, which a run never imports by itself. {way_to_name} {stored}"
        )
    return stored


def _takes_value(word: str) -> bool:
    return word.startswith("-") and word.replace("_", "-") not in _SWITCHES and "=" not in word


def resolve_task(reference: str) -> type[Trainer]:
    task = resolve(str(reference))
    if not (isinstance(task, type) and issubclass(task, Trainer)):
        raise UsageError(f"{reference} is not a subclass of Trainer. If it is a model, give it as --model.")
    return task
