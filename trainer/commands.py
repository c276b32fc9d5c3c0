"""What each subcommand does."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from trainer.errors import UsageError
from trainer.files import to_json
from trainer.flags import Parser, parse_config, split_recipe
from trainer.references import resolve
from trainer.reporting.log import format_metrics
from trainer.run import DEFAULT_TASK
from trainer.saved import find_saved
from trainer.settings import setting_types
from trainer.tasks.classification import ImageClassifier
from trainer.trainer import Trainer

_EVAL_SETTINGS = {
    *("data", "model", "model_kwargs", "device", "precision", "channels_last", "workers"),
    *("img_size", "in_chans", "mean", "std", "interpolation", "crop_pct", "crop_mode"),
}


def train(arguments: Sequence[str]) -> None:
    recipe, flags = split_recipe(arguments or ["digits"])
    task = _task(recipe.get("task", DEFAULT_TASK))
    task(parse_config(task.Config, recipe, flags, "trainer train")).fit()


def evaluate(arguments: Sequence[str]) -> None:
    parser = Parser(
        "trainer eval",
        "MODEL [--data D] [flags]",
        "Score the validation split; on a run's own unsplit data, its hold-out; any other unsplit folder, whole. "
        "A run brings its own data, preprocessing and precision, unless flags say otherwise.",
    )
    parser.add_argument("source", metavar="MODEL", help="a run (its best checkpoint), a checkpoint, or a timm name")
    parser.add_argument("--task", metavar="FILE.py:CLASS", help="the run's task, if it is your own subclass")
    parser.add_argument(
        "--weights", metavar="model|ema", help="unset, a run's that scored best, or a checkpoint's model"
    )
    parser.add_argument("--batch-size", "--validation-batch-size", metavar="N", help="samples in one forward pass")
    parser.add_argument("--json", action="store_true", help="write JSON alone to standard output")
    # The task decides which other flags there are.
    early = Parser("trainer eval", "", "", add_help=False)
    early.add_argument("--task")
    named = early.parse_known_args(arguments)[0].task
    task = _task(named or DEFAULT_TASK)
    own = setting_types(task.Config).keys() - setting_types(ImageClassifier.Config).keys()
    parser.add_settings(task.Config, _EVAL_SETTINGS | own)

    settings = parser.parse(arguments)
    source, as_json, size, _ = (settings.pop(name) for name in ("source", "json", "batch_size", "task"))
    if size is not None:
        settings["validation_batch_size"] = size
    if Path(source).exists() and not named and (stored := find_saved(Path(source)).info["task"]) != DEFAULT_TASK:
        raise UsageError(
            f"{source} was trained from Python on your own model and data. Score it with Trainer.load(...).evaluate()."
            if stored == "trainer:Trainer"
            else f"The run's task is your own code, which a run never imports by itself. Add --task {stored}"
        )
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        loaded = task.load(source, **settings)
        metrics = loaded.evaluate()
    first_set = next(iter(metrics)).partition("/")[0]
    figures = {name.removeprefix(f"{first_set}/"): value for name, value in metrics.items()}
    loaded.accelerator.print(to_json(figures).rstrip() if as_json else format_metrics(figures))


def _task(reference: str) -> type[Trainer]:
    task = resolve(str(reference))
    if not (isinstance(task, type) and issubclass(task, Trainer)):
        raise UsageError(f"{reference} is not a subclass of Trainer. If it is a model, give it as --model.")
    return task
