"""`trainer predict`: label image files."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from trainer.cli.arguments import PREDICT_SETTINGS, parse_model_arguments
from trainer.core.console import as_csv, as_text, emit
from trainer.core.errors import UsageError
from trainer.core.files import to_json
from trainer.settings.flags import Parser
from trainer.tasks.vision.classifier import ImageClassifier


def main(arguments: Sequence[str]) -> None:
    about = "Label image files, with the model's own preprocessing and class names."
    parser = Parser("trainer predict", "MODEL PATH... [flags]", about)
    parser.add_argument("--csv", action="store_true", help="write only CSV to standard output")
    parser.add_argument("--topk", metavar="N", type=int, default=1, help="labels for each image, up to 5")
    task, settings = parse_model_arguments(parser, arguments, PREDICT_SETTINGS, paths=True)
    paths, topk, wants_json, wants_csv = (settings.pop(name) for name in ("paths", "topk", "json", "csv"))
    if wants_json and wants_csv:
        raise UsageError("Give --json or --csv, not both.")
    if not issubclass(task, ImageClassifier):
        raise UsageError(f"predict is for an ImageClassifier, which {task.__name__} is not.")
    with redirect_stdout(sys.stderr):
        loaded = task.load(**settings)
        rows = loaded.predict(paths, topk)
    if loaded.accelerator.is_main_process:
        format_rows = as_csv if wants_csv else as_text
        emit(to_json(rows) if wants_json else format_rows(rows))
