"""`trainer report`: write a run's report page, or compare several runs."""

import argparse
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from trainer.core.console import as_text, emit
from trainer.core.errors import UsageError
from trainer.core.files import cache_folder, is_url
from trainer.core.ownership import RECORD, ForeignFileError, has_receipt, keep_receipt, record_lines, temporary_folder
from trainer.core.run_files import REPORT, SUMMARY, parse_summary, run_entries, stored_record
from trainer.core.stores import RemoteFolder
from trainer.reporting.history import Record, differing_parts, differing_settings, over_folds
from trainer.reporting.page import write_report


def main(arguments: Sequence[str]) -> None:
    about = "Write a run's HTML report again; or compare several runs, the best first, and list what differs."
    parser = argparse.ArgumentParser("trainer report", description=about)
    parser.add_argument("runs", metavar="RUN", nargs="+", help="a run's folder or URL")
    parser.add_argument(
        "--output",
        metavar="FILE.html",
        help="the page to write (default: RUN/report.html, or comparison.html for several runs)",
    )
    parser.add_argument("--cache-dir", metavar="DIR", type=Path, help="where the logs of a run at a URL are downloaded")
    given = parser.parse_args(arguments)
    page = given.output or ("comparison.html" if given.runs[1:] else f"{given.runs[0].rstrip('/')}/report.html")
    if not page.endswith(".html"):
        raise UsageError(f"--output is {page}, but must end in .html.")
    cache = (given.cache_dir or cache_folder()).expanduser()
    folders = [_download(run, cache) if is_url(run) else Path(run).expanduser() for run in given.runs]
    names = {folder: run for folder, run in zip(folders, given.runs, strict=True) if is_url(run)}
    if is_url(page):
        records = _write_to_store(folders, names, page)
    else:
        records = write_report(folders, Path(page).expanduser(), names)
    if records[1:]:
        differences = differing_settings(records) | differing_parts(records)
        rows = []
        for number, run in enumerate(records):
            best = run.summary["best"] or {}
            row = {
                "run": run.name,
                "status": run.summary["status"],
                "best": best.get("score"),
                "by": best.get("figure"),
            }
            rows.append(row | {name: f"{values[number]!s:.60}" for name, values in differences.items()})
        emit(as_text(rows))
        for folds in over_folds(records):
            emit(f"\nOver {folds.title}:\n{as_text(folds.rows)}")
    emit(f"Wrote {page}.")


def _download(url: str, cache: Path) -> Path:
    from trainer.run.remote.downloads import download_for_report  # It imports torch, which a local report does without.

    return download_for_report(url, cache)


def _write_to_store(folders: list[Path], names: dict[Path, str], page: str) -> list[Record]:
    url, _, name = page.rpartition("/")
    store = RemoteFolder(url, "--output")
    is_runs_page = name == REPORT and parse_summary(store.read(SUMMARY))
    recorded = stored_record(store, run_entries(store)) if is_runs_page else []
    with temporary_folder() as scratch, temporary_folder() as earlier:
        records = write_report(folders, scratch / name, names)
        files = list(scratch.iterdir())
        for file in (file for file in files if file.name not in recorded):
            with suppress(FileNotFoundError):
                store.download(file.name, earlier / file.name)
                if not has_receipt(store.url_of(file.name), earlier / file.name):
                    raise ForeignFileError(store.url_of(file.name))
        if is_runs_page:
            store.write(RECORD, record_lines({*recorded, *(file.name for file in files)}).encode())
        for file in files:
            keep_receipt(store.url_of(file.name), file)
            store.upload(file, file.name)
    return records
