"""Writing report.html, a single file with no scripts and nothing to fetch."""

import base64
import csv
import functools
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2

from trainer.core.files import replacing, writing
from trainer.reporting.charts import colour_of, curves, save_png, task_chart
from trainer.reporting.history import Record, differing_settings, read_records


def write_report(folders: Sequence[Path], page: Path) -> list[Record]:
    """Report on one run, or overlay several. The curves go to curves.png for report.html, and else to NAME.png."""
    records = read_records(folders)
    charts = curves(records)
    if len(records) == 1:
        parts = {"run": records[0], **_media(records[0])}
    else:
        parts = {"differences": differing_settings(records), "colour_of": colour_of}
    text = _template().render(runs=records, charts=charts, **parts)
    with writing(page), replacing(page) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
    if charts:
        picture = page.with_name("curves.png") if page.name == "report.html" else page.with_suffix(".png")
        with writing(picture), replacing(picture) as draft:
            save_png(charts, draft)
    return records


def _media(run: Record) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {"pictures": [], "tables": [], "plots": []}
    for name, (step, file) in run.media.items():
        title = f"{name}, at step {step:,}" if step else name
        with suppress(OSError, ValueError, KeyError, TypeError, csv.Error):  # A damaged file is left out.
            if file.suffix == ".png":
                found["pictures"].append((title, base64.b64encode(file.read_bytes()).decode()))
            elif file.suffix == ".csv":
                found["tables"].append((title, list(csv.reader(file.read_text("utf-8").splitlines(keepends=True)))))
            elif file.suffix == ".json":
                found["plots"].append(task_chart(title, json.loads(file.read_bytes())))
    return found


def _format_number(value: float | None) -> str:
    if value is None:
        return "–"
    return f"{value:.4g}" if isinstance(value, float) else f"{value:,}"


@functools.cache
def _template() -> jinja2.Template:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["number"] = _format_number
    environment.filters["setting"] = lambda x: x if isinstance(x, str) else json.dumps(x, ensure_ascii=False)
    return environment.get_template("template.html")
