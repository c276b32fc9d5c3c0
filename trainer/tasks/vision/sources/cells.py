"""Reading the cells of named columns as tags, as 0 and 1, or as numbers, in the forms that people save them."""

import math
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from trainer.core.errors import UsageError
from trainer.tasks.vision.sources.image_set import UNKNOWN
from trainer.tasks.vision.sources.names import LabelRules, in_class_order, normalized

_RULES = LabelRules()
_TRUTHS = {
    **dict.fromkeys(("1", "true", "yes", "y"), 1),
    **dict.fromkeys(("0", "false", "no", "n"), 0),
}
_NUMBER = (
    r"[+-]?(?:[1-9]\d{{0,2}}(?:[{group} '\u2019]\d{{3}})+(?:{mark}\d*)?|\d+(?:{mark}\d*)?|{mark}\d+)(?:[eE][+-]?\d+)?"
)
_NUMBERS_BY_DECIMAL_MARK = {
    ".": re.compile(_NUMBER.format(group=",", mark=r"\.")),
    ",": re.compile(_NUMBER.format(group=".", mark=",")),
}


class Column(NamedTuple):
    name: str
    cells: Sequence[Any]
    """Text from a table, or the values of a dataset or of JSON."""
    where: Callable[[int], str]
    """The place of a cell, such as "labels.csv, row 3,"."""

    def refuse(self, at: int, problem: str) -> NoReturn:
        raise UsageError(f'{self.where(at)} has "{self.cells[at]!s:.80}" under "{self.name}", {problem}')


class Labels(NamedTuple):
    values: np.ndarray
    """A row for each cell, and a column for each name."""
    names: list[str]
    are_tags: bool = False


def is_missing(cell: Any) -> bool:
    if isinstance(cell, str):
        return _RULES.is_missing(cell)
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def read_labels(target: str, columns: Sequence[Column], known: Collection[str] = ()) -> Labels:
    """For multilabel, 1, 0 and UNKNOWN as int8. For regression, float64 with NaN where a value is unknown.

    `known` are the labels of a stored run, which are never split at their spaces.
    """
    if len(columns) == 1:
        columns = _elements(columns[0], are_truths=target == "multilabel") or columns
    names = [column.name for column in columns]
    if target == "regression":
        values = np.stack([_numbers(column) for column in columns], axis=1)
        for at in np.flatnonzero(np.isnan(values).all(1))[:1].tolist():
            raise UsageError(f'{columns[0].where(at)} has no value under "{names[0]}". Add one, or remove the row.')
        return Labels(values, names)
    if len(columns) == 1 and not _holds_truths(columns[0]):
        return _tags(columns[0], known)
    return Labels(np.stack([_truths(column) for column in columns], axis=1), names)


def _elements(column: Column, are_truths: bool) -> list[Column]:
    """A column for each place, if every cell is a vector of one length, such as [0, 1, 0]. Otherwise none."""
    vectors: list[list[Any]] = []
    for cell in column.cells:
        parts = cell
        if isinstance(cell, str):
            parts = cell.split("|") if "|" in cell else _listed(cell)
        if not isinstance(parts, list) or (vectors and len(parts) != len(vectors[0])):
            return []
        vectors.append(parts)
    # Lists of the tags 0 and 1 never have one of them twice.
    if are_truths and not (
        all(_truth(part) is not None for parts in vectors for part in parts)
        and any(len({*map(_truth, parts)}) < len(parts) for parts in vectors)
    ):
        return []
    by_place = enumerate(zip(*vectors, strict=True))
    return [Column(f"{column.name}_{place}", cells, column.where) for place, cells in by_place]


def _listed(cell: str) -> list[str] | None:
    """The items of a list, a tuple, a set or an array, as Python, numpy or R prints it. None for any other text."""
    if not (listed := re.fullmatch(r"\[(.*)\]|\{(.*)\}|(?:c|set|list)?\(([^()]*)\)|character\(0\)", cell, re.DOTALL)):
        return None
    inside = "".join(filter(None, listed.groups()))
    quoted = [*map("".join, re.findall(r"'([^']*)'|\"([^\"]*)\"", inside))]
    return quoted or [item.strip() for item in inside.split("," if "," in inside else None) if item.strip()]


# ---- Columns of 0 and 1 ----


def is_truth(cell: Any) -> bool:
    return _truth(cell) is not None


def _truth(cell: Any) -> int | None:
    """None for a cell that is neither a truth value nor missing."""
    if is_missing(cell):
        return UNKNOWN
    return _TRUTHS.get(re.sub(r"[.,]0*$", "", str(cell).strip().lower()))


def _holds_truths(column: Column) -> bool:
    """Most cells decide, so that a stray value is refused, and does not turn 0 and 1 into two tags."""
    present = [cell for cell in column.cells if not is_missing(cell)]
    if any(isinstance(cell, list) or re.search(r"[|;\s]", str(cell).strip()) for cell in present):
        return False
    return 2 * sum(_truth(cell) is not None for cell in present) > len(present)


def _truths(column: Column) -> np.ndarray:
    texts = [None if cell is None else str(cell) for cell in column.cells]
    truths = {text: _truth(text) for text in set(texts)}
    for at in (at for at, text in enumerate(texts) if truths[text] is None):
        column.refuse(at, "which must be 1 or 0, or empty if it is not known.")
    return np.array([truths[text] for text in texts], np.int8)


# ---- A column of tags ----


def _tags(column: Column, known: Collection[str]) -> Labels:
    texts = [cell for cell in column.cells if isinstance(cell, str) and not is_missing(cell) and cell not in known]
    marks = next((marks for marks in ("[|;]", ",") if any(re.search(marks, text) for text in texts)), r"\s+")
    rows = [_split_tags(cell, marks, known) for cell in column.cells]
    names = in_class_order(tag for tags in rows for tag in tags or ())
    if not names:
        raise UsageError(f'The column "{column.name}" has no tags in any row. See --label-column.')
    places = {name: place for place, name in enumerate(names)}
    joined = {name for name in names if "," in name and any(part.strip() in places for part in name.split(","))}
    values = np.zeros((len(rows), len(names)), np.int8)
    for at, tags in enumerate(rows):
        if tags is None:
            values[at] = UNKNOWN
        elif joined.intersection(tags):
            column.refuse(at, "with commas between its tags where other rows have another mark. Use one separator.")
        else:
            values[at, [places[tag] for tag in tags]] = 1
    return Labels(values, names, are_tags=True)


def _split_tags(cell: Any, marks: str, known: Collection[str]) -> list[str] | None:
    """An empty cell has no tags. None stands for a cell that says that they are not known, such as n/a."""
    if isinstance(cell, list):
        parts = cell
    elif isinstance(cell, str) and not cell.strip():
        parts = []
    elif is_missing(cell):
        return None
    elif (listed := _listed(str(cell))) is not None and cell not in known:
        parts = listed
    else:
        parts = [cell] if cell in known else re.split(marks, str(cell))
    tags = (re.sub(r"^(\d+)\.0+$", r"\1", normalized(str(part))) for part in parts if part is not None)
    return [tag for tag in tags if tag]


# ---- Columns of numbers ----


def _numbers(column: Column) -> np.ndarray:
    """One decimal mark holds for the whole column. It is the one with which all cells can be read."""
    by_point, by_comma = (np.array([_number(cell, mark) for cell in column.cells]) for mark in ".,")
    values = min(by_point, by_comma, key=lambda values: np.isinf(values).sum())
    for at in np.flatnonzero(np.isfinite(values) & (abs(values) > np.finfo(np.float32).max))[:1].tolist():
        column.refuse(at, "which is too large for float32. Rescale the column.")
    for at in np.flatnonzero(np.isinf(values))[:1].tolist():
        if np.isfinite(by_point[at]) or np.isfinite(by_comma[at]):
            column.refuse(at, "but other rows have the other decimal mark. Use the point or the comma throughout.")
        column.refuse(at, "which is not a finite number. Write the number alone, with no unit.")
    if not np.isinf(by_comma).any() and not np.isinf(by_point).any():
        differ = ~np.isnan(values) & (by_point != by_comma)
        has_hundreds = (abs(values[~differ]) >= 100).any()  # Beside 950, the cell 1.200 may well mean 1200.
        for at in np.flatnonzero(differ).tolist():
            if has_hundreds or "," in column.cells[at]:
                column.refuse(
                    at,
                    f"which may be {by_point[at]:g} or {by_comma[at]:g}. Save the column with no thousands separator, "
                    "and with another number of decimals than three.",
                )
    return values


def _number(cell: Any, mark: str) -> float:
    """NaN for a missing value, and infinity for a cell that is no number with this decimal mark."""
    if is_missing(cell):
        return math.nan
    if isinstance(cell, int | float):
        return float(cell)
    text = normalized(str(cell)).replace("\N{MINUS SIGN}", "-")
    if not _NUMBERS_BY_DECIMAL_MARK[mark].fullmatch(text):
        return math.inf
    return float(re.sub(rf"[^\deE+\-{mark}]", "", text).replace(",", "."))
