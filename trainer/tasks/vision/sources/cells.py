"""Reading the cells of named columns as tags, as 0 and 1, or as numbers, in the forms that people save them."""

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from textwrap import shorten
from typing import Any, NamedTuple, NoReturn

import numpy as np

from trainer.core.errors import UsageError
from trainer.tasks.vision.sources.names import LabelRules, in_class_order, normalized
from trainer.tasks.vision.sources.sparse_labels import UNKNOWN, SparseLabels

_RULES = LabelRules()
_TRUTHS = {
    **dict.fromkeys(("1", "true", "yes", "y"), 1),
    **dict.fromkeys(("0", "false", "no", "n"), 0),
}
_WHOLE_FLOAT = re.compile(r"(\d+)(\.0+)")
_FEW_IMAGES = 0.1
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
    values: np.ndarray | SparseLabels
    """A row for each cell, and a column for each name."""
    names: list[str]
    are_tags: bool = False
    notes: Sequence[str] = ()


def is_missing(cell: Any) -> bool:
    if isinstance(cell, str):
        return _RULES.is_missing(cell)
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def read_labels(
    target: str,
    columns: Sequence[Column],
    known: Collection[str] = (),
    splits: Sequence[slice] = (slice(None),),
    images: Sequence[int] = (),
) -> Labels:
    """For multilabel, 1, 0 and UNKNOWN as int8. For regression, float64 with NaN where a value is unknown.

    `known` are the labels of a stored run. `splits` are the cells of each split, which may have been saved apart.
    `images` has a number for each cell's image, if several cells may be about the same one.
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
        return _tags(columns[0], set(known), splits, images)
    return _truth_columns(columns, splits)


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
    # Lists of the tags 0 and 1 never have one of them twice, nor are they [0, 1] in some rows and [1, 0] in the rest.
    if are_truths and not (
        all(_truth(part) is not None for parts in vectors for part in parts)
        and any(len({*map(_truth, parts)}) < len(parts) or parts[1:] != vectors[0][1:] for parts in vectors)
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
    return _TRUTHS.get(re.sub(r"([.,]0*)?(e[+-]?0+)?$", "", str(cell).strip().lower()))


def _holds_truths(column: Column) -> bool:
    """Most cells decide, so that a stray value is refused, and does not turn 0 and 1 into two tags."""
    present = [cell for cell in column.cells if not is_missing(cell)]
    if any(isinstance(cell, list) or re.search(r"[|;\s]", str(cell).strip()) for cell in present):
        return False
    return 2 * sum(_truth(cell) is not None for cell in present) > len(present)


def _truth_columns(columns: Sequence[Column], splits: Sequence[slice]) -> Labels:
    values = np.stack([_truths(column) for column in columns], axis=1)
    has_zeros = (values == 0).any()
    filled = []
    for column, own in zip(columns, values.T, strict=True):
        if (own != UNKNOWN).any() or not has_zeros:  # Beside columns with 0, an empty one has not been labelled.
            is_absent = _blanks_for_no(column, own, splits)
            own[is_absent] = 0
            filled += [column.name] if is_absent.any() else []
        for at in np.flatnonzero(own == UNKNOWN)[:1].tolist() if (own == 1).any() and (own != 0).all() else ():
            column.refuse(at, "which means unknown, and no row has 0 there. Write 0 where the label is absent.")
    notes = [f"Empty cells are read as 0 where a column has no 0: {shorten(', '.join(filled), 100)}"] if filled else []
    return Labels(values, [column.name for column in columns], notes=notes)


def _blanks_for_no(column: Column, values: np.ndarray, splits: Sequence[slice]) -> np.ndarray:
    """Which cells are empty for "no", as in a sheet where only what is present gets a mark."""
    is_blank = np.array([is_missing(cell) and not (isinstance(cell, str) and cell.strip()) for cell in column.cells])
    if (values != 0).all():
        return is_blank
    is_absent = np.zeros_like(is_blank)
    if not any((values[split] == 0).any() and is_blank[split].any() for split in splits):  # There, empty is unknown.
        for split in (split for split in splits if (values[split] == 1).any()):
            is_absent[split] = is_blank[split]
    return is_absent


def _truths(column: Column) -> np.ndarray:
    texts = [None if cell is None else str(cell) for cell in column.cells]
    truths = {text: _truth(text) for text in set(texts)}
    for at in (at for at, text in enumerate(texts) if truths[text] is None):
        column.refuse(at, "which must be 1 or 0, or empty if it is not known.")
    return np.array([truths[text] for text in texts], np.int8)


# ---- A column of tags ----


def _tags(column: Column, known: set[str], splits: Sequence[slice], images: Sequence[int]) -> Labels:
    separator = _separator(column, known, images)
    rows = [_split_tags(cell, separator, known) for cell in column.cells]
    spellings = _without_decimals([{tag for tags in rows[split] for tag in tags or ()} for split in splits], known)
    names = in_class_order(spellings.values())
    if not names:
        raise UsageError(f'The column "{column.name}" has no tags in any row. See --label-column.')
    places = {name: place for place, name in enumerate(names)}
    joined = {name for name in names if "," in name and any(part.strip() in places for part in name.split(","))}
    joined -= known
    for at in (at for at, tags in enumerate(rows) if separator and joined.intersection(tags or ())):
        column.refuse(at, "with commas between its tags where other rows have another mark. Use one separator.")
    numbers = (None if tags is None else [places[spellings[tag]] for tag in tags] for tags in rows)
    untagged = rows.count([])
    notes = [f"{untagged:,} row(s) have an empty cell, which is read as having none of the tags."] if untagged else []
    return Labels(SparseLabels.of_tags(numbers, len(names)), names, are_tags=True, notes=notes)


def _separator(column: Column, known: set[str], images: Sequence[int]) -> str | None:
    """The pattern between a cell's tags. None if images have a row for each tag, which may hold commas and spaces."""
    texts = {normalized(cell) for cell in column.cells if isinstance(cell, str) and not is_missing(cell)} - known
    if any(re.search("[|;]", text) for text in texts):
        return "[|;]"
    separator = "," if any("," in text for text in texts) else r"\s+"
    distinct = {(image, str(cell)) for image, cell in zip(images, column.cells, strict=False) if not is_missing(cell)}
    rows_of = Counter(image for image, _ in distinct)
    repeated = {image for image, count in rows_of.items() if count > 1}
    parts = {tag for text in texts for tag in _split_tags(text, separator, known) or ()}
    # A stored run that has the parts as its tags goes on reading them so.
    if not repeated or all(known & {part, _WHOLE_FLOAT.sub(r"\1", part)} for part in parts):
        return separator
    # Lists combine a few tags in many ways. Names share words too, but less so, and seldom what lies between commas.
    are_joined = any("," in text and {*map(str.strip, text.split(","))} <= texts for text in texts)
    if separator == "," and (are_joined or len(texts) > len(parts)):
        return separator
    may_be_a_slip = len(repeated) < _FEW_IMAGES * len(rows_of)
    if len(texts) > len(parts) * (1 if may_be_a_slip else 2):
        column.refuse(
            max(at for at, image in enumerate(images) if image in repeated),
            "and its image has another row with other tags, so a cell may be one tag or a list of them. "
            "Give each image one row, with | between its tags.",
        )
    return None


def _split_tags(cell: Any, separator: str | None, known: set[str]) -> list[str] | None:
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
        parts = [cell] if not separator or normalized(str(cell)) in known else re.split(separator, str(cell))
    return [tag for part in parts if part is not None and (tag := normalized(str(part)))]


def _without_decimals(splits: list[set[str]], known: set[str]) -> dict[str, str]:
    """Each tag's name. pandas writes all of a table's numbers as 7.0 once it has a gap. Elsewhere, 250.0 is a code."""
    codes: set[str] = set()
    for tags in splits:
        endings = {(whole := _WHOLE_FLOAT.fullmatch(tag)) and whole[2] for tag in tags}
        codes |= tags if None in endings or len(endings) > 1 else set()
    names = {tag: tag for tags in splits for tag in tags}
    for whole in filter(None, map(_WHOLE_FLOAT.fullmatch, names.keys() - known)):
        if whole[0] not in codes or (whole[1] in known and whole[1] not in codes):
            names[whole[0]] = whole[1]
    return names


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
