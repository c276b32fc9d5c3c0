"""Reading a table of labels in the forms that people save, and matching its cells to image files."""

import os
import re
import unicodedata
from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, starmap
from pathlib import Path
from typing import NamedTuple

from trainer.core.errors import UsageError
from trainer.tasks.vision.images.decode import EXTENSIONS
from trainer.tasks.vision.settings import SourceSettings
from trainer.tasks.vision.sources.names import (
    LABEL_COLUMNS,
    MEASUREMENTS,
    SEVERAL_LABELS,
    SPLITS,
    SYNSET,
    LabelRules,
    extension,
    plain,
)
from trainer.tasks.vision.sources.table_files import SNIFF_ROWS, Delimited, JsonLines, Line

TABLE_EXTENSIONS = {".csv", ".tsv", ".jsonl", ".ndjson", ".txt"}
_IMAGE_COLUMNS = ("file", "filename", "filepath", "path", "image", "imagepath", "imagename", "imageid", "img", "id")
_SPLIT_COLUMNS = ("split", "subset", "set", "dataset", "partition")
_KAGGLE_BOXES = "predictionstring"  # a synset and four coordinates for each object
_ONE_HOT_CELLS = {"0", "1", "-1", "0.0", "1.0"}  # the cells of a table with a column for each class
_END = "\0"  # ends a name in a Lookup key, as no file name contains it


class NoLabelsError(UsageError):
    """This table or folder gives no labels, though another source may."""


class Row(NamedTuple):
    line: int
    image: str
    label: str
    split: str | None


class Rows:
    """Rows in compact columns. A list of millions of tuples would take several times the memory."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self.first_lines: dict[str, int] = {}
        """Each distinct label, with the first line that has it."""
        self._lines = array("q")
        self._images = bytearray()
        self._image_ends = array("q", [0])
        self._labels: list[str] = []
        self._splits: list[str | None] = []
        shared_labels: dict[str, str] = {}
        for line, image, label, split in rows:
            self.first_lines.setdefault(label, line)
            self._lines.append(line)
            self._images += image.encode(errors="surrogatepass")
            self._image_ends.append(len(self._images))
            self._labels.append(shared_labels.setdefault(label, label))
            self._splits.append(split)
        self.has_splits = any(self._splits)

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, number: int) -> Row:
        image = self._images[self._image_ends[number] : self._image_ends[number + 1]].decode(errors="surrogatepass")
        return Row(self._lines[number], image, self._labels[number], self._splits[number])

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(len(self)))


@dataclass
class Table:
    path: Path
    rows: Rows
    column: str | None = None
    """The heading of the labels."""
    guessed: bool = False
    """True if the label column was chosen only because there was no other, and not by its heading."""
    image_column: str | None = None


class OpenTable(NamedTuple):
    path: Path
    file: JsonLines | Delimited
    header: list[str]
    lines: Callable[[], Iterator[Line]]
    """The rows, padded to one length."""
    used: list[int]
    """The columns that are not empty."""
    image: int
    split: int | None


def open_table(
    path: Path, is_image: Callable[[str], bool], image_column: str | None, headings: Sequence[str] = ()
) -> OpenTable:
    """Find a table's form, and its columns of images and splits. `headings` help to tell its headings from a title."""
    is_json = extension(path.name) in (".jsonl", ".ndjson")
    known_headings = {*_IMAGE_COLUMNS, *LABEL_COLUMNS, *map(plain, headings)}
    file = JsonLines(path) if is_json else Delimited(path, is_image, known_headings)
    width, used = _width_and_used_columns(file)
    width = max(width, len(file.header))

    def lines() -> Iterator[Line]:
        return ((number, cells + [""] * (width - len(cells))) for number, cells in file)

    image = _image_column(path, file.header, list(islice(lines(), SNIFF_ROWS)), is_image, image_column, headings)
    if isinstance(file, Delimited):
        file.check_quotes(image)
    return OpenTable(path, file, file.header, lines, used, image, _split_column(file.header, lines))


def read_table(path: Path, is_image: Callable[[str], bool], settings: SourceSettings, rules: LabelRules) -> Table:
    _, _, header, lines, used, image, split = open_table(path, is_image, settings.image_column)
    rest = [place for place in used if place not in (image, split) and (not header or any(header[place : place + 1]))]
    if header and max(used, default=0) >= len(header):
        number = next(number for number, cells in lines() if any(cells[len(header) :]))
        raise UsageError(f"{path}, row {number}, has more cells than headings: several labels? {SEVERAL_LABELS}")

    column, label_of = _label_column(path, header, lines, rest, settings.class_column)
    if column and header.count(column) > 1:
        raise UsageError(f'{path} has several columns named "{column}". {SEVERAL_LABELS}')

    def read_row(number: int, cells: list[str]) -> Row:
        label = label_of(cells)
        if label == column:  # The table's first row was taken for headings.
            raise UsageError(f'{path} begins with "{header[image]}", and there is no such image.')
        own_split = None if split is None else parse_split(path, number, cells[split])
        return Row(number, cells[image], "" if rules.is_missing(label) else label, own_split)

    rows = Rows(starmap(read_row, lines()))
    guessed = bool(column) and not settings.label_column and plain(column or "") not in (*LABEL_COLUMNS, _KAGGLE_BOXES)
    return Table(path, rows, column, guessed, header[image] if header else None)


def check_labels(table: Table) -> None:
    """Refuse labels that are several in one cell, or measurements."""
    first_rows = {label: line for label, line in table.rows.first_lines.items() if label}
    plural = plain(table.column or "") in ("labels", "tags", "classes")
    endings = {label.rpartition(" ")[2] if " " in label else "" for label in first_rows}
    if len(endings) > 1 and endings <= SPLITS.keys():
        raise UsageError(
            f'The labels of {table.path} end in a split. Use commas, under the headings "file,label,split".'
        )
    for separator in ",", None:
        parts = {label: [part.strip() for part in label.split(separator)] for label in first_rows}
        uses = Counter(part for each in parts.values() for part in set(each))
        for label, each in parts.items():
            where = f'{table.path}, row {first_rows[label]}, has "{label}"'
            # "golden retriever" and "tench, Tinca tinca" are one class each, as is "red car" beside "red bus".
            are_labels = (any if separator else all)(part in first_rows or part.isdigit() for part in each)
            recur = any(uses[part] > 1 for part in each) and (separator or plural)
            recur = recur and (plural or all(uses[part] > 1 for part in each))
            if re.search(r"[|;]|^\[.*,.*\]$", label) or (len(each) > 1 and (are_labels or recur)):
                advice = ' If that is one class, name the column "label".' if plural else ""
                advice = " If that is one class, remove its comma." if separator and len(each) > 1 else advice
                raise UsageError(f"{where}, which is several labels. {SEVERAL_LABELS}{advice}")
            if re.fullmatch(r"-?\d*\.\d+", label):
                raise UsageError(f"{where}, which is a measurement, not a class. {MEASUREMENTS}")


def _width_and_used_columns(lines: Iterable[Line]) -> tuple[int, list[int]]:
    """The length of the longest row, and the columns that are not empty."""
    width = 0
    used: set[int] = set()
    for _, cells in lines:
        width = max(width, len(cells))
        if len(used) < width:
            used.update(place for place, cell in enumerate(cells) if cell)
    return width, sorted(used)


def _find_column(header: Sequence[str], names: Sequence[str]) -> int | None:
    headings = list(map(plain, header))
    return next((headings.index(plain(name)) for name in names if plain(name) in headings), None)


def _split_column(header: Sequence[str], lines: Callable[[], Iterator[Line]]) -> int | None:
    """The split column's index. One headed "set" or "dataset" counts only if it names splits, not image sources."""
    for place in (_find_column(header, [name]) for name in _SPLIT_COLUMNS):
        if place is None:
            continue
        if plain(header[place]) == "split" or any(cells[place].lower() in SPLITS for _, cells in lines()):
            return place
    return None


def _require_column(path: Path, header: Sequence[str], name: str, flag: str) -> int:
    if (place := _find_column(header, [name])) is None:
        raise NoLabelsError(f"{flag} is {name}, but {path} has {', '.join(header) or 'no headings'}.")
    return place


def _image_column(
    path: Path,
    header: list[str],
    lines: list[Line],
    is_image: Callable[[str], bool],
    asked: str | None,
    taken: Sequence[str],
) -> int:
    def rank(place: int) -> tuple[int, ...]:
        found = {cells[place] for _, cells in lines if is_image(cells[place])}
        heading = plain("".join(header[place : place + 1]))
        # Row numbers and numeric labels may happen to be the names of images, without their extension.
        possible = bool(found) and (not header or heading not in ("", "unnamed0", *LABEL_COLUMNS, *map(plain, taken)))
        by_name = bool(re.search("file|path|image|img|photo", heading))
        return possible, any(extension(cell) in EXTENSIONS for cell in found), by_name, heading == "id", len(found)

    if asked:
        return _require_column(path, header, asked, "--image-column")
    best = max(range(len(lines[0][1])), key=rank) if lines else None
    if best is None or not rank(best)[0]:
        raise NoLabelsError(f"{path} names none of the images here.")
    return best


def _label_column(
    path: Path, header: list[str], lines: Callable[[], Iterator[Line]], rest: list[int], asked: str | None
) -> tuple[str | None, Callable[[list[str]], str]]:
    """The label column's heading, and a function from a row's cells to its label. `rest` are the possible columns."""
    if not rest:
        raise NoLabelsError(f"{path} has no labels.")
    headings = (*LABEL_COLUMNS, _KAGGLE_BOXES)
    place = _require_column(path, header, asked, "--label-column") if asked else _find_column(header, headings)
    # Tiny-ImageNet has no headings, and a box after each synset.
    if place is None and (len(rest) == 1 or (not header and SYNSET.fullmatch(next(lines())[1][rest[0]]))):
        place = rest[0]
    if place is None:
        if header and all(cells[other] in _ONE_HOT_CELLS for _, cells in lines() for other in rest):
            return None, lambda cells: "|".join(header[at] for at in rest if float(cells[at]) == 1)
        if not header:
            raise UsageError(
                f'{path} has several columns that may be labels. Name one of them "label". {SEVERAL_LABELS}'
            )
        raise NoLabelsError(
            f"{path} has the columns {', '.join(header)}. Name the labels' with --label-column. For tags or numbers, "
            "also give --target multilabel or regression."
        )
    column = header[place] if header else None
    if plain(column or "") == _KAGGLE_BOXES:
        return column, lambda cells: "|".join(set(cells[place].split()[::5]))
    # pandas writes whole numbers as 1.0 once a column has had a gap.
    return column, lambda cells: re.sub(r"^(-?\d+)\.0+$", r"\1", cells[place])


def parse_split(path: Path, number: int, cell: str) -> str:
    if cell.lower() not in SPLITS:
        raise UsageError(f'{path}, row {number}, has the split "{cell}". Write train, val or test.')
    return SPLITS[cell.lower()]


class Lookup:
    """Finds the image that a table's cell names.

    A cell may give the whole name, its end, or a longer path from another machine, and may leave out the extension.
    Each image has one key: its name reversed, and then its extension. The keys are sorted, so the names that end
    alike are neighbours. A dict of every form of every name would take a kilobyte for each image.
    """

    def __init__(self, names: Sequence[str], places: Iterable[int]) -> None:
        unsorted = array("i", places)
        keys = [_key(*os.path.splitext(_normalize_path(names[place]))) for place in unsorted]
        order = sorted(range(len(keys)), key=keys.__getitem__)
        self._keys = [keys[number] for number in order]
        self._places = array("i", map(unsorted.__getitem__, order))

    def __contains__(self, cell: str) -> bool:
        return next(self._best_matches(cell), None) is not None

    def find(self, cell: str) -> list[int]:
        """Every image that fits equally well."""
        return sorted(self._best_matches(cell))

    def _best_matches(self, cell: str) -> Iterator[int]:
        cell = _normalize_path(cell)
        attempts = [(cell, _END), (cell, "/"), *((end, _END) for end in _path_suffixes(cell))]
        for name, boundary in attempts:
            matches = self._matches(name, boundary)
            if (first := next(matches, None)) is not None:
                yield first
                yield from matches
                return

    def _matches(self, name: str, boundary: str) -> Iterator[int]:
        """The images with this name if `boundary` is _END, and those whose name ends in it if `boundary` is a slash."""
        stem, extension = os.path.splitext(name)
        yield from self._with_key(name[::-1] + boundary, "")
        if extension:
            yield from self._with_key(stem[::-1] + boundary, _END + extension)

    def _with_key(self, start: str, end: str) -> Iterator[int]:
        number = bisect_left(self._keys, start)
        while number < len(self._keys) and self._keys[number].startswith(start):
            if self._keys[number].endswith(end):
                yield self._places[number]
            number += 1


def _key(stem: str, extension: str) -> str:
    return f"{stem[::-1]}{_END}{extension}"


def _normalize_path(name: str) -> str:
    """Normalise slashes and Unicode. macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")


def _path_suffixes(name: str) -> list[str]:
    """a/b/c gives b/c and c."""
    parts = name.split("/")
    return ["/".join(parts[start:]) for start in range(1, len(parts))]
