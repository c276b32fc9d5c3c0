"""`trainer check`: test that a task keeps the promises, such as an exact resume."""

import dataclasses
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stdout

from trainer.cli.arguments import resolve_task
from trainer.core.console import emit
from trainer.core.errors import UsageError
from trainer.core.files import to_json
from trainer.run.resuming import DEFAULT_TASK
from trainer.settings.base import values_to_rebuild
from trainer.settings.flags import Parser, combine, split_recipe
from trainer.tools.check.comparisons import SHORT_RUN, check_task


def main(arguments: Sequence[str]) -> None:
    recipe, flags = split_recipe(arguments)
    reference = recipe.get("task", DEFAULT_TASK)
    parser = Parser("trainer check", "RECIPE [flags]", "Train a few steps in several ways, and compare the results.")
    parser.add_argument("--json", action="store_true", help="write only JSON to standard output")
    with redirect_stdout(sys.stderr):
        task = resolve_task(reference)
    parser.add_settings(task.Config)
    given = parser.parse(flags)
    if not recipe:
        raise UsageError("trainer check needs a RECIPE: a shipped name, a YAML file, or a task as file.py:Class.")
    as_json = given.pop("json")
    results = check_task(reference, values_to_rebuild(combine(task.Config, recipe | SHORT_RUN, given)))
    passed = all(result.status != "failed" for result in results)
    report = {"passed": passed, "checks": [dataclasses.asdict(result) for result in results]}
    counts = Counter(result.status for result in results)
    tally = ", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "skipped"))
    emit(to_json(report, indent=2) if as_json else "\n".join([*map(str, results), tally]))
    if not passed:
        sys.exit(1)
