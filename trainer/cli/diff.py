"""`trainer diff`: say whether two runs are the same, and if not, where they part and why."""

import sys
from collections.abc import Sequence
from typing import Any

from trainer.core.console import emit
from trainer.core.files import to_json
from trainer.launch.lifetime import is_main_rank
from trainer.settings.base import settings_with
from trainer.settings.config import download_folder
from trainer.settings.flags import Parser
from trainer.tasks.vision.settings import ClassifierSettings
from trainer.tools.diff import diff
from trainer.tools.stored import StoredRun

_ABOUT = (
    "Compare two runs' settings, initial weights, data, program and arithmetic, and find the first step and tensor "
    "that differ. The exit status is 0 for the same run, and 1 otherwise."
)


def main(arguments: Sequence[str]) -> None:
    parser = Parser("trainer diff", "A B [flags]", _ABOUT)
    parser.add_argument("runs", metavar="RUN", nargs=2, help="a run's folder or URL")
    parser.add_argument("--json", action="store_true", help="write only JSON to standard output")
    parser.add_settings(ClassifierSettings, {"cache_dir"})
    flags = parser.parse(arguments)
    cache = download_folder(flags)
    without_effect = set(settings_with(ClassifierSettings, "may_change_on_resume"))
    result = diff([StoredRun(place, cache) for place in flags["runs"]], without_effect, cache)
    if is_main_rank():
        emit(to_json(result, indent=2) if flags["json"] else "\n".join(_lines(result)))
    if not result["same"]:
        sys.exit(1)


def _lines(result: dict[str, Any]) -> list[str]:
    lines = [
        f"{cause.capitalize():16} {name}: {one!s:.80} against {other!s:.80}"
        for cause, table in result["differences"].items()
        for name, (one, other) in table.items()
    ]
    if step := result["step"]:
        one, other = step["values"]
        lines.append(f"{'First step':16} {step['step']}, in its {step['quantity']}: {one} against {other}")
    if tensor := result["tensor"]:
        largest = tensor["largest_difference"]
        how = "in its shape or dtype" if largest is None else f"by up to {largest:.3g}"
        lines.append(f"{'First tensor':16} {tensor['name']}, {how}, in the checkpoints of step {tensor['step']}")
    shorter, longer = sorted(result["steps"])
    if result["same"]:
        return [
            *lines,
            "They are the same run" + (f", up to step {shorter}, where one ends." if shorter < longer else "."),
        ]
    is_unseen = "program" in result["causes"] and "program" not in result["differences"]
    hint = " Nothing else explains it, so look at the loss, the hooks, and the code that makes the batches." * is_unseen
    if step and "compile" in result["differences"].get("arithmetic", ()):
        hint += " The compiler draws other random numbers, so an edit to the program would not show."
    alike = "" if step or tensor else f" The {shorter} steps that both have taken are the same."
    return [*lines, f"They differ in: {', '.join(result['causes'])}.{hint}{alike}"]
