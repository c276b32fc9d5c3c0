"""`trainer eval`: score a run, a checkpoint or a timm model."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from trainer.cli.arguments import PREDICT_SETTINGS, parse_model_arguments, task_to_load
from trainer.core.console import as_csv, as_text, emit
from trainer.core.errors import UsageError
from trainer.core.files import to_json, writing
from trainer.core.ownership import Outputs
from trainer.fit.runtime import runtime_of
from trainer.reporting.log import format_metrics
from trainer.settings.base import setting_types
from trainer.settings.flags import Parser
from trainer.tasks.vision.classifier import ImageClassifier
from trainer.tasks.vision.image_data import image_data_of
from trainer.tasks.vision.sources.image_set import ImageSet
from trainer.tasks.vision.sources.names import split_in
from trainer.trainer import Trainer

_EVAL_SETTINGS = {"data", "image_column", "label_column", "stage", "cache_size", *PREDICT_SETTINGS}


def main(arguments: Sequence[str]) -> None:
    parser = Parser(
        "trainer eval",
        "MODEL [--data D] [flags]",
        "Score the validation split; on a run's own unsplit data, its hold-out; any other unsplit folder, whole. "
        "A run brings its own data, preprocessing and precision, unless flags say otherwise.",
    )
    parser.add_argument("--per-class", action="store_true", help="also show the metrics of each class, label or column")
    parser.add_argument(
        "--predictions", metavar="FILE", type=Path, help="write each sample's prediction to this .csv or .json file"
    )
    if "split" not in setting_types(task_to_load(arguments).Config):  # A task may have a setting of that name.
        parser.add_argument(
            "--split", dest="scored_split", metavar="NAME", help="show only this set: test, val or train"
        )
    task, settings = parse_model_arguments(parser, arguments, _EVAL_SETTINGS)
    split = settings.pop("scored_split", None)
    as_json, per_class, file = (settings.pop(name) for name in ("json", "per_class", "predictions"))
    if file and (file.suffix not in (".csv", ".json") or not file.expanduser().parent.is_dir()):
        raise UsageError(f"--predictions is {file}, but must be a .csv or .json file in a folder that exists.")
    if file:
        outputs = Outputs(file.expanduser().parent)
        outputs.check(file.name)
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        loaded = task.load(**settings)
        if split == "train" and isinstance(loaded, ImageClassifier) and loaded.config.data:
            image_data_of(loaded).score_training_images()
            split = None
        metrics = loaded.evaluate()
    first_set = _choose_set(loaded, split) if split else next(iter(metrics)).partition("/")[0]
    metrics = {name: value for name, value in metrics.items() if not split or name.startswith(f"{first_set}/")}
    shown = {name.removeprefix(f"{first_set}/"): value for name, value in metrics.items()}
    if (per_class or file) and first_set not in loaded.predictions:
        raise UsageError(
            f"--per-class and --predictions are for a classifier, and {task.__name__} predicts no classes."
        )
    if not loaded.accelerator.is_main_process:
        return
    classes = loaded.predictions[first_set].per_class() if per_class else []
    if as_json:
        emit(to_json(shown | ({"classes": classes} if per_class else {})))
    else:
        emit(f"{as_text(classes)}\n{format_metrics(shown)}".lstrip("\n"))
    if file:
        format_rows = as_csv if file.suffix == ".csv" else to_json
        with writing(file):
            outputs.write_text(file.name, format_rows(loaded.predictions[first_set].rows()))


def _choose_set(loaded: Trainer, split: str) -> str:
    """If the data has a test split and no other to validate on, that split is the set named val."""
    sets = runtime_of(loaded).data.evaluation
    images = getattr(next(iter(sets.values())).dataset, "images", None)
    if split not in sets and isinstance(images, ImageSet) and split_in(Path(images.store.place).name) == split:
        return next(iter(sets))
    if split not in sets:
        raise UsageError(f"--split is {split}, but the labelled sets to score are {', '.join(sets)}.")
    return split
