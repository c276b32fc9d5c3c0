"""`trainer lr-find`: raise the learning rate step by step, and suggest one from where the loss was lowest."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainer.cli.examined import examine, tool_parser
from trainer.core.console import emit
from trainer.core.files import to_json
from trainer.launch.lifetime import is_main_rank
from trainer.tools.lr_find import find_rate
from trainer.tools.subjects import Subject

_ABOUT = (
    "Train for --steps steps (100) while --lr rises from --start-lr to --end-lr, and stop when the loss diverges. "
    "The suggestion is a tenth of the rate with the lowest smoothed loss. No run is kept."
)
_STEPS = 100


def main(arguments: Sequence[str]) -> None:
    parser = tool_parser("lr-find", _ABOUT)
    parser.add_argument("--start-lr", metavar="X", type=float, default=1e-7, help="the first rate (default: 1e-7)")
    parser.add_argument("--end-lr", metavar="X", type=float, default=10.0, help="the last rate (default: 10)")
    parser.add_argument("--plot", metavar="FILE.png", type=Path, default=Path("lr-find.png"), help="where to draw")

    def find(subject: Subject, flags: dict[str, Any]) -> dict[str, Any]:
        steps = subject.settings["steps"] if "steps" in flags else _STEPS
        return find_rate(subject, flags["start_lr"], flags["end_lr"], steps, flags["plot"])

    found, flags = examine(parser, arguments, find)
    if not is_main_rank():
        return
    plot, lowest = found["plot"], found["lowest_at"]
    if flags["json"]:
        emit(to_json(found))
    elif found["suggestion"] is None:
        emit(f"The loss did not fall at any rate, so there is no suggestion. Try more --steps, or see {plot}.")
    else:
        is_open = " It was still falling there, so try a higher --end-lr." if lowest == found["rates"][-1] else ""
        emit(f"The loss was lowest at {lowest:.2g}.{is_open} Suggested: --lr {found['suggestion']:g}. See {plot}.")
