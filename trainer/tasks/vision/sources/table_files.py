"""Parsing a table's file into headings and cells. Each pass reads the file again, so it is never all in memory."""

import csv
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from trainer.core.errors import UsageError
from trainer.tasks.vision.images.decode import EXTENSIONS
from trainer.tasks.vision.sources.names import extension, plain

SNIFF_ROWS = 200  # the number of rows that are read to detect a table's format
_FILE_FIRST = re.compile(rf"(.+?(?:{'|'.join(map(re.escape, EXTENSIONS))}))\s+(.*)", re.IGNORECASE)
_QUOTE_ADVICE = 'Close the quote or remove it. Inside a quoted cell, a quote is written as "".'

Line = tuple[int, list[str]]


class UnreadableTableError(UsageError):
    """The file cannot be parsed, so it is unknown whether it gives labels."""


class JsonLines:
    """Iterates over each row's number and cells. The headings are the keys of all rows."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.header = list({key: None for _, record in self._records() for key in record})

    def __iter__(self) -> Iterator[Line]:
        for number, record in self._records():
            yield number, [record.get(key, "") for key in self.header]

    def _records(self) -> Iterator[tuple[int, dict[str, str]]]:
        for number, line in enumerate(_text_lines(self._path), 1):
            if not line.strip():
                continue
            try:
                record = {key: _json_cell(value) for key, value in {**json.loads(line)}.items()}
            except (ValueError, TypeError):
                raise UsageError(f"{self._path}, row {number}, is not one JSON object.") from None
            except RecursionError:
                raise UsageError(
                    f"{self._path}, row {number}, is nested too deeply to be read. Flatten the row, or remove it."
                ) from None
            yield number, record


class _Record(NamedTuple):
    number: int
    """The number of the record's first line."""
    cells: list[str]
    lines: Sequence[str] = ()
    """The record's text, which is several lines if a quoted cell spans them."""


class Delimited:
    """Iterates over the line number and cells of each row under the headings. Lines above them are a title."""

    def __init__(self, path: Path, is_image: Callable[[str], bool], known_headings: Collection[str]) -> None:
        self._path = path
        self._is_image = is_image
        self._delimiter = max("\t,;| ", key=self._count_image_rows)
        first = next((record.number for record in self._records() if any(map(self._names_image, record.cells))), 0)
        self.header: list[str] = []
        self._start = first
        best_score = 0
        for number, cells, _ in self._records():
            if number >= first:
                break
            score = sum(heading in known_headings for heading in set(map(plain, cells)))
            if sum(map(bool, cells)) > 1 and score >= best_score:
                best_score = score
                self.header = cells
                self._start = number + 1

    def __iter__(self) -> Iterator[Line]:
        for number, cells, _ in self._records():
            if number >= self._start and cells != self.header:  # Joined tables repeat their headings.
                yield number, cells

    def check_quotes(self, image_column: int) -> None:
        """Refuse a quoted cell that has swallowed rows or cells, which happens when a later stray quote closes it.

        A line in a cell counts as a row if it has the form of one, and its image has no other row.
        """
        swallowed: dict[str, tuple[int, int]] = {}
        for record in self._records():
            if self._has_lost_cells(record):
                raise UnreadableTableError(
                    f"{self._path}, row {record.number}, opens a quote that takes in the cells after it. "
                    f"{_QUOTE_ADVICE}"
                )
            for cells in self._lines_as_rows(record):
                image = cells[image_column] if len(cells) > max(1, image_column) else ""
                if image not in record.cells and self._names_image(image):
                    swallowed.setdefault(image, (record.number, record.number + len(record.lines) - 1))
        for _, cells in self if swallowed else ():
            if image_column < len(cells):
                swallowed.pop(cells[image_column], None)
        if swallowed:
            image, (opened, closed) = next(iter(swallowed.items()))
            raise UnreadableTableError(
                f"{self._path}, row {opened}, opens a quote that runs on to row {closed}, so the row of {image} "
                f"would be lost. {_QUOTE_ADVICE}"
            )

    def _lines_as_rows(self, record: _Record) -> list[list[str]]:
        """The cells that each of its lines would have, had the quote not been opened."""
        if len(record.lines) < 2:
            return []
        *before, quoted = next(csv.reader(record.lines[:1], delimiter=self._delimiter, skipinitialspace=True))
        first_row = before + _split_line(quoted, self._delimiter)
        return [first_row, *(_split_line(line, self._delimiter) for line in record.lines[1:])]

    def _has_lost_cells(self, record: _Record) -> bool:
        """Whether a row is short because a stray quote ran on to another quote in the middle of a cell."""
        if record.number < self._start or len(record.cells) >= len(self.header):
            return False
        unpadded = (re.sub('" +', '"', line) for line in record.lines)
        try:
            list(csv.reader(unpadded, delimiter=self._delimiter, skipinitialspace=True, strict=True))
        except csv.Error:
            return any(self._delimiter in cell for cell in record.cells)
        return False

    def _names_image(self, cell: str) -> bool:
        return self._is_image(cell) or extension(cell) in EXTENSIONS

    def _count_image_rows(self, delimiter: str) -> int:
        """Each line is split alone, so that a stray quote cannot make the right delimiter lose."""
        rows = (_split_line(line, delimiter) for line in _text_lines(self._path))
        first_rows = islice(filter(any, rows), SNIFF_ROWS)
        return sum(len(cells) > 1 and any(map(self._is_image, cells)) for cells in first_rows)

    def _records(self) -> Iterator[_Record]:
        lines = _text_lines(self._path)
        if self._delimiter == " ":
            records: Iterator[_Record] = (_Record(n, _split_line(line, " ")) for n, line in enumerate(lines, 1))
        else:
            records = self._quoted_records(lines)
        return (record for record in records if any(record.cells))

    def _quoted_records(self, lines: Iterable[str]) -> Iterator[_Record]:
        """The csv module's strict mode would notice an open quote, but it also refuses a space after a closed one."""
        taken: list[str] = []
        number = 1

        def watched_lines() -> Iterator[str]:
            for line in lines:
                taken.append(line)
                yield line
            if any(line.strip() for line in taken[1:]):  # The reader asks for more of a record, and the file has ended.
                raise UnreadableTableError(
                    f"{self._path}, row {number}, opens a quote that is never closed. {_QUOTE_ADVICE}"
                )

        try:
            for cells in csv.reader(watched_lines(), delimiter=self._delimiter, skipinitialspace=True):
                yield _Record(number, [cell.strip() for cell in cells], tuple(taken))
                number += len(taken)
                taken.clear()
        except csv.Error as error:
            advice = f" It opens a quote that runs on for {len(taken):,} lines. {_QUOTE_ADVICE}" if taken[1:] else ""
            raise UnreadableTableError(f"{self._path}, row {number}, cannot be read: {error}.{advice}") from None


def _text_lines(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield from file
    except UnicodeDecodeError as error:
        raise UnreadableTableError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None


def _split_line(line: str, delimiter: str) -> list[str]:
    line = line[: csv.field_size_limit()]
    if delimiter != " ":
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    elif match := _FILE_FIRST.match(line):  # Both the name and the label may have spaces.
        cells = list(match.groups())
    else:
        cells = line.split(maxsplit=1)
    return [cell.strip() for cell in cells]


def _json_cell(value: object) -> str:
    if isinstance(value, list):
        return "|".join(map(_json_cell, value))
    return "" if value is None else str(value).strip()
