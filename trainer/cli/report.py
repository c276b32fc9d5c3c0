"""`trainer report`: write a run's report page, or compare several runs."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from trainer.core.console import as_text, emit
from trainer.core.errors import UsageError
from trainer.core.files import local_path
from trainer.reporting.history import differing_settings, over_folds
from trainer.reporting.page import write_report


def main(arguments: Sequence[str]) -> None:
    about = "Write a run's page anew; or overlay several runs, and list the settings that differ."
    parser = argparse.ArgumentParser("trainer report", description=about)
    parser.add_argument("runs", metavar="RUN", nargs="+", type=Path, help="a run's folder")
    parser.add_argument(
        "--output", metavar="FILE.html", type=Path, help="unset, RUN/report.html, or for several comparison.html"
    )
    given = parser.parse_args(arguments)
    page = given.output or (Path("comparison.html") if given.runs[1:] else given.runs[0] / "report.html")
    if page.suffix != ".html":
        raise UsageError(f"--output is {page}, but must end in .html.")
    records = write_report([local_path(run, "RUN") for run in given.runs], local_path(page, "--output"))
    if records[1:]:
        differences = differing_settings(records)
        rows = []
        for number, run in enumerate(records):
            best = run.summary["best"] or {}
            row = {
                "run": run.name,
                "status": run.summary["status"],
                "best": best.get("score"),
                "by": best.get("figure"),
            }
            rows.append(row | {name: str(values[number]) for name, values in differences.items()})
        emit(as_text(rows))
        for folds in over_folds(records):
            emit(f"\nOver {folds.title}:\n{as_text(folds.rows)}")
    emit(f"Wrote {page}.")
