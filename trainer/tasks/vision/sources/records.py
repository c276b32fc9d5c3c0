"""Splits from named columns: labels that are not one class, and the groups that must stay in one split.

Each kind of source gives the same `Records`, so tables, tars and Hugging Face datasets share all that follows.
"""

import dataclasses
import hashlib
import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from trainer.core.errors import UsageError
from trainer.tasks.vision.settings import SourceSettings
from trainer.tasks.vision.sources.cells import Column, Labels, is_missing, read_labels
from trainer.tasks.vision.sources.image_set import ImageSet, Splits, Store
from trainer.tasks.vision.sources.names import LabelRules, normalized
from trainer.tasks.vision.sources.sparse_labels import SparseLabels


class Records(NamedTuple):
    """The rows of one split. Several may name the same image."""

    store: Store
    rows: Sequence[int]
    """Each record's image, as its row in the store."""
    cells: Sequence[Sequence[Any]]
    """Each record's cells in the columns that were asked for."""
    where: Callable[[int], str]


ReadRecords = Callable[[list[str], str], tuple[dict[str, Records], list[str]]]
"""Given the names of columns and the flag that named them, the records of each split, and notes for the user."""


def read_splits(
    settings: SourceSettings, rules: LabelRules, read_classes: Callable[[], Splits], read_records: ReadRecords
) -> Splits:
    splits = read_classes() if settings.target == "class" else _with_labels(settings, rules, read_records)
    return _with_groups(splits, settings.group_column, read_records) if settings.group_column else splits


def _with_labels(settings: SourceSettings, rules: LabelRules, read_records: ReadRecords) -> Splits:
    names, target = settings.label_columns, settings.target
    if target != "none" and not names:
        raise UsageError(f"--target {target} needs --label-column, with the name of each column that holds labels.")
    found, notes = read_records(names, "--label-column")
    if target == "none":
        sets = {split: ImageSet.unlabelled(each.store, np.unique(each.rows)) for split, each in found.items()}
        return Splits(sets.get("train"), sets.get("val"), sets.get("test"), notes)

    if test := found.pop("test", None):  # A competition's test images have no labels.
        kept = [at for at, cells in enumerate(test.cells) if not all(map(is_missing, cells))]
        if kept:
            found["test"] = test if target == "multilabel" else _select(test, kept)
        if not kept or len(found["test"].rows) < len(test.rows):
            notes.append(f"{len(test.rows) - len(kept):,} test images have no labels, and are not used.")
    if not found:
        raise UsageError(f"No image of {settings.data} has a label under {', '.join(names)}.")
    parts = list(found.values())
    starts = [0, *accumulate(len(part.rows) for part in parts)]

    def where(at: int) -> str:
        number = bisect_right(starts, at) - 1
        return parts[number].where(at - starts[number])

    cells = [each for part in parts for each in part.cells]
    columns = [Column(name, [each[place] for each in cells], where) for place, name in enumerate(names)]
    spans = [slice(start, stop) for start, stop in pairwise(starts)]
    images = [int(row) * len(parts) + number for number, part in enumerate(parts) for row in part.rows]
    labels = read_labels(target, columns, rules.stored_classes, spans, images)
    values = labels.values
    sets = {
        split: _image_set(part, labels._replace(values=values[span]))
        for (split, part), span in zip(found.items(), spans, strict=True)
    }
    known = np.isfinite(values).sum() if target == "regression" else np.sum(SparseLabels.of(values).counts())
    if unknown := math.prod(values.shape) - known:
        notes.append(f"{unknown:,} unknown label(s) are left out of the loss and the metrics.")
    notes += labels.notes
    return Splits(sets.get("train"), sets.get("val"), sets.get("test"), notes)


def _select(records: Records, places: list[int]) -> Records:
    rows = [records.rows[at] for at in places]
    cells = [records.cells[at] for at in places]
    return Records(records.store, rows, cells, lambda at: records.where(places[at]))


def _image_set(records: Records, labels: Labels) -> ImageSet:
    """An image with several rows has the tags of them all. Other labels must be the same in each."""
    rows, firsts, inverse = np.unique(records.rows, return_index=True, return_inverse=True)
    if isinstance(labels.values, SparseLabels):
        return ImageSet(records.store, labels.values.united(inverse), labels.names, rows.astype(np.int32))
    values = labels.values[firsts]
    for at in np.flatnonzero(firsts[inverse] != np.arange(len(inverse))).tolist():
        image = inverse[at]
        if not np.array_equal(values[image], labels.values[at], equal_nan=True):
            raise UsageError(
                f"{records.store.name(int(rows[image]))} has other labels in {records.where(int(firsts[image]))} than "
                f"in {records.where(at)} which names it again. Remove one of the rows."
            )
    return ImageSet(records.store, values, labels.names, rows.astype(np.int32))


def _with_groups(splits: Splits, column: str, read_records: ReadRecords) -> Splits:
    """Give each training image its group. A group that the data's own splits have on both sides is refused."""
    groups: dict[str, str] = {}
    for records in read_records([column], "--group-column")[0].values():
        for at, (row, (cell,)) in enumerate(zip(records.rows, records.cells, strict=True)):
            if is_missing(cell):
                continue
            name = records.store.name(int(row))
            group = normalized(str(cell)).removesuffix(".0").upper()  # pandas writes 7.0 once a column has a gap.
            if groups.setdefault(name, group) != group:
                raise UsageError(f'{records.where(at)} puts {name} in a second "{column}". Give it only one.')
    if splits.train is None:
        return splits
    names = [splits.train.sample_name(index) for index in range(len(splits.train))]
    for name in (name for name in names if name not in groups):
        raise UsageError(f'{name} has nothing under "{column}", the --group-column. Give its row a value there.')
    in_train = {groups[name] for name in names}
    for split, images in list(splits.named().items())[1:]:
        for name in (name for name in map(images.sample_name, range(len(images))) if groups.get(name) in in_train):
            raise UsageError(
                f'The "{column}" {groups[name]} has images in train, and {name} in {split}. Move them all to one '
                "split; or remove the splits, and the Trainer holds out whole groups."
            )
    digests = b"".join(hashlib.blake2b(groups[name].encode(errors="replace"), digest_size=8).digest() for name in names)
    splits.train = dataclasses.replace(splits.train, groups=np.frombuffer(digests, "<i8"))
    return splits
