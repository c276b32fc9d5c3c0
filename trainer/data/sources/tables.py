"""Reading a table of labels as people save it."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from trainer.data.decode import EXTENSIONS
from trainer.data.image_settings import SourceSettings
from trainer.data.sources.names import LABEL_COLUMNS, SEVERAL_LABELS, SPLITS, SYNSET, extension, plain
from trainer.errors import UsageError

TABLE_EXTENSIONS = {".csv", ".tsv", ".jsonl", ".ndjson", ".txt"}
_IMAGE_COLUMNS = ("file", "filename", "filepath", "path", "image", "imagepath", "imagename", "imageid", "img", "id")
_SPLIT_COLUMNS = ("split", "subset", "set", "dataset", "partition")
_KAGGLE_BOXES = "predictionstring"  # a synset and four coordinates for each object
_MISSING = {"NA", "N/A", "#N/A", "<NA>", "NaN", "nan", "NULL", "null"}  # as R, Excel, pandas and SQL write a gap
_HEAD = 200  # the rows from which a table's form is told

Line = tuple[int, list[str]]


class NoLabelsError(UsageError):
    """What was looked at gives no labels, though something else may."""


class UnreadableTableError(UsageError):
    """It cannot be told whether the file gives labels."""


class Row(NamedTuple):
    line: int
    image: str
    label: str
    split: str | None


@dataclass
class Table:
    path: Path
    rows: list[Row]
    column: str | None = None
    """The heading of the labels."""
    guessed: bool = False
    """That heading is not a usual one for labels, but there was no other."""
    image_column: str | None = None


def read_table(path: Path, is_image: Callable[[str], bool], settings: SourceSettings) -> Table:
    try:
        text = path.read_text(encoding="utf-8-sig")
        is_json = extension(path.name) in (".jsonl", ".ndjson")
        header, lines = _json_lines(path, text) if is_json else _delimited(text, is_image)
    except UnicodeDecodeError as error:
        raise UnreadableTableError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    except csv.Error as error:
        raise UnreadableTableError(f"{path} cannot be read as a table: {error}.") from None
    width = max([len(header), *(len(cells) for _, cells in lines)])
    lines = [(number, cells + [""] * (width - len(cells))) for number, cells in lines]
    image = _image_column(path, header, lines[:_HEAD], is_image, settings.image_column)
    split = _split_column(header, lines)
    used = [place for place in range(width) if any(cells[place] for _, cells in lines)]
    rest = [place for place in used if place not in (image, split) and (not header or any(header[place : place + 1]))]
    for number, cells in lines if header else ():
        if any(cells[len(header) :]):
            raise UsageError(f"{path}, row {number}, has more cells than headings: several labels? {SEVERAL_LABELS}")

    column, labels = _labels(path, header, lines, rest, settings.label_column)
    if column and header.count(column) > 1:
        raise UsageError(f'{path} has several columns headed "{column}". {SEVERAL_LABELS}')
    if column in labels:  # Its first row was taken for headings.
        raise UsageError(f'{path} begins with "{header[image]}", and there is no such image.')
    rows = [
        Row(
            number,
            cells[image],
            "" if label in _MISSING else label,
            None if split is None else _split(path, number, cells[split]),
        )
        for (number, cells), label in zip(lines, labels, strict=True)
    ]
    guessed = bool(column) and not settings.label_column and plain(column or "") not in (*LABEL_COLUMNS, _KAGGLE_BOXES)
    return Table(path, rows, column, guessed, header[image] if header else None)


def check_labels(table: Table) -> None:
    """Refuse labels that are several in one cell, or measurements."""
    first_rows = {row.label: row.line for row in reversed(table.rows) if row.label}
    plural = plain(table.column or "") in ("labels", "tags", "classes")
    endings = {label.rpartition(" ")[2] if " " in label else "" for label in first_rows}
    if len(endings) > 1 and endings <= SPLITS.keys():
        raise UsageError(
            f'The labels of {table.path} end in a split. Use commas, under the headings "file,label,split".'
        )
    for separator in ",", None:
        parts = {label: [part.strip() for part in label.split(separator)] for label in first_rows}
        uses = Counter(part for each in parts.values() for part in set(each))
        for label, each in reversed(parts.items()):
            where = f'{table.path}, row {first_rows[label]}, has "{label}"'
            # "golden retriever" and "tench, Tinca tinca" are one class each, as is "red car" beside "red bus".
            are_labels = (any if separator else all)(part in first_rows or part.isdigit() for part in each)
            recur = any(uses[part] > 1 for part in each) and (separator or plural)
            recur = recur and (plural or all(uses[part] > 1 for part in each))
            if re.search(r"[|;]|^\[.*,.*\]$", label) or (len(each) > 1 and (are_labels or recur)):
                way_out = ' If that is one class, head the column "label".' if plural else ""
                way_out = " If that is one class, remove its comma." if separator and len(each) > 1 else way_out
                raise UsageError(f"{where}, which is several labels. {SEVERAL_LABELS}{way_out}")
            if re.fullmatch(r"-?\d*\.\d+", label):
                raise UsageError(f"{where}, which is a measurement, not a class. See --label-column.")


def _json_lines(path: Path, text: str) -> tuple[list[str], list[Line]]:
    def cell(value: object) -> str:
        if isinstance(value, list):
            return "|".join(map(cell, value))
        return "" if value is None else str(value).strip()

    records = {}
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                records[number] = {**json.loads(line)}
        except (ValueError, TypeError):
            raise UsageError(f"{path}, row {number}, is not one JSON object.") from None
    header = list({key: None for record in records.values() for key in record})
    return header, [(number, [cell(record.get(key)) for key in header]) for number, record in records.items()]


def _delimited(text: str, is_image: Callable[[str], bool]) -> tuple[list[str], list[Line]]:
    """The headings, if there are any, and the rows under them. What lies above is a title."""

    def lines(delimiter: str) -> Iterator[Line]:
        for number, cells in _cells(text, delimiter):
            if any(cells := [cell.strip() for cell in cells]):
                yield number, cells

    def images_named(delimiter: str) -> int:
        return sum(len(cells) > 1 and any(map(is_image, cells)) for _, cells in islice(lines(delimiter), _HEAD))

    found = list(lines(max("\t,;| ", key=images_named)))
    is_data = (any(is_image(cell) or extension(cell) in EXTENSIONS for cell in cells) for _, cells in found)
    first = next((place for place, data in enumerate(is_data) if data), 0)
    above = [place for place in range(first) if sum(map(bool, found[place][1])) > 1]
    if not above:
        return [], found[first:]
    top = max(reversed(above), key=lambda at: len({*map(plain, found[at][1])} & {*_IMAGE_COLUMNS, *LABEL_COLUMNS}))
    header = found[top][1]
    return header, [line for line in found[top + 1 :] if line[1] != header]  # Joined tables repeat it.


def _cells(text: str, delimiter: str) -> Iterator[Line]:
    if delimiter != " ":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        yield from ((reader.line_num, cells) for cells in reader)
        return
    file_first = re.compile(rf"(.+?(?:{'|'.join(map(re.escape, EXTENSIONS))}))\s+(.*)", re.IGNORECASE)
    for number, line in enumerate(io.StringIO(text), 1):  # Both the name and the label may have spaces.
        match = file_first.match(line)
        yield number, list(match.groups()) if match else line.split(maxsplit=1)


def _named(header: Sequence[str], names: Sequence[str]) -> int | None:
    headings = list(map(plain, header))
    return next((headings.index(plain(name)) for name in names if plain(name) in headings), None)


def _split_column(header: Sequence[str], lines: list[Line]) -> int | None:
    """One that is headed "set" or "dataset" may say where an image came from instead."""
    for place in (_named(header, [name]) for name in _SPLIT_COLUMNS):
        if place is None:
            continue
        if plain(header[place]) == "split" or any(cells[place].lower() in SPLITS for _, cells in lines):
            return place
    return None


def _chosen(path: Path, header: Sequence[str], name: str, flag: str) -> int:
    if (place := _named(header, [name])) is None:
        raise NoLabelsError(f"{flag} is {name}, but {path} has {', '.join(header) or 'no headings'}.")
    return place


def _image_column(
    path: Path, header: list[str], lines: list[Line], is_image: Callable[[str], bool], asked: str | None
) -> int:
    def rank(place: int) -> tuple[int, ...]:
        found = {cells[place] for _, cells in lines if is_image(cells[place])}
        heading = plain("".join(header[place : place + 1]))
        # Row numbers and numeric labels may happen to be the names of images, without their extension.
        possible = bool(found) and (not header or heading not in ("", "unnamed0", *LABEL_COLUMNS))
        named_so = bool(re.search("file|path|image|img|photo", heading))
        return possible, any(extension(cell) in EXTENSIONS for cell in found), named_so, heading == "id", len(found)

    if asked:
        return _chosen(path, header, asked, "--image-column")
    best = max(range(len(lines[0][1])), key=rank) if lines else None
    if best is None or not rank(best)[0]:
        raise NoLabelsError(f"{path} names none of the images here.")
    return best


def _labels(
    path: Path, header: list[str], lines: list[Line], rest: list[int], asked: str | None
) -> tuple[str | None, list[str]]:
    """The label column's heading, and each row's label. `rest` are the columns that could be it."""
    if not rest:
        raise NoLabelsError(f"{path} has no labels.")
    place = _chosen(path, header, asked, "--label-column") if asked else _named(header, (*LABEL_COLUMNS, _KAGGLE_BOXES))
    # Tiny-ImageNet has no headings, and a box after each synset.
    if place is None and (len(rest) == 1 or (not header and SYNSET.fullmatch(lines[0][1][rest[0]]))):
        place = rest[0]
    if place is None:
        marks = {cells[other] for _, cells in lines for other in rest}
        if header and marks <= {"0", "1", "-1", "0.0", "1.0"}:  # a column for each class
            return None, ["|".join(header[at] for at in rest if float(cells[at]) == 1) for _, cells in lines]
        if not header:
            raise UsageError(f'{path} has several columns that may be labels. Head one "label". {SEVERAL_LABELS}')
        raise NoLabelsError(f"{path} has the columns {', '.join(header)}. Name the labels' with --label-column.")
    column = header[place] if header else None
    if plain(column or "") == _KAGGLE_BOXES:
        return column, ["|".join(set(cells[place].split()[::5])) for _, cells in lines]
    # pandas writes whole numbers as 1.0 once a column has had a gap.
    return column, [re.sub(r"^(-?\d+)\.0+$", r"\1", cells[place]) for _, cells in lines]


def _split(path: Path, number: int, cell: str) -> str:
    if cell.lower() not in SPLITS:
        raise UsageError(f'{path}, row {number}, has the split "{cell}". Write train, val or test.')
    return SPLITS[cell.lower()]
