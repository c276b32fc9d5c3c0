"""Rows of names and numbers, as CSV or as aligned text."""

import csv
import io
from collections.abc import Mapping, Sequence
from typing import Any

from rich.cells import cell_len

Table = Sequence[Mapping[str, Any]]


def as_csv(rows: Table) -> str:
    """Text is quoted, and where a spreadsheet would run it as a formula, it begins with an apostrophe."""

    def cell(value: Any) -> Any:
        value = value.item() if hasattr(value, "item") else value
        return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r")) else value

    text, columns = io.StringIO(), _columns(rows)
    lines: list[list[Any]] = [columns, *([row.get(name) for name in columns] for row in rows)]
    csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC).writerows(map(cell, line) for line in lines)
    return _encodable(text.getvalue())


def as_text(rows: Table) -> str:
    """Nothing is cut or wrapped, so that a line can be searched for and a path copied."""

    def cell(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:#.4g}".rstrip(".")
        text = "" if value is None else str(value)
        return text if text.isprintable() else repr(text)[1:-1]

    def aligned(name: str) -> list[str]:
        cells = [name, *(cell(row.get(name)) for row in rows)]
        width, is_text = max(map(cell_len, cells)), any(isinstance(row.get(name), str) for row in rows)
        gaps = [" " * (width - cell_len(text)) for text in cells]
        return [text + gap if is_text else gap + text for text, gap in zip(cells, gaps, strict=True)]

    return "\n".join("  ".join(line).rstrip() for line in zip(*map(aligned, _columns(rows)), strict=True))


def _columns(rows: Table) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def _encodable(text: str) -> str:
    """A file's name may hold bytes that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()
