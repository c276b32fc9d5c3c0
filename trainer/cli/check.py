"""`trainer check`: test that a task keeps the promises, such as an exact resume."""

import sys
from collections import Counter
from collections.abc import Sequence

from trainer.cli.examined import examine, names_script, tool_parser
from trainer.core.console import emit
from trainer.core.errors import UsageError
from trainer.core.files import to_json
from trainer.tools.check.comparisons import SHORT_RUN, CheckResult, check_task


def main(arguments: Sequence[str]) -> None:
    parser = tool_parser("check", "Train a few steps in several ways, and compare the results.", "RECIPE")
    if (not arguments or arguments[0].startswith("-")) and not {"-h", "--help"} & set(arguments):
        raise UsageError(
            "trainer check needs a RECIPE: a shipped name, a YAML file, or a task as file.py:Class. Or give a script."
        )
    changes = SHORT_RUN if names_script(arguments) else {}
    report, flags = examine(parser, arguments, lambda subject, _: check_task(subject, changes), SHORT_RUN)
    results = [CheckResult(**each) for each in report["checks"]]
    counts = Counter(result.status for result in results)
    tally = ", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "skipped"))
    emit(to_json(report, indent=2) if flags["json"] else "\n".join([*map(str, results), tally]))
    if not report["passed"]:
        sys.exit(1)
