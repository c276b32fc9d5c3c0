"""Multilabel rows of 1, 0 and UNKNOWN, in memory that follows the labels which are present."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, ClassVar, Self

import numpy as np

from trainer.tasks.vision.sources.arrays import in_blocks

UNKNOWN = -1
"""Among an image's several labels, one that is neither present nor absent."""


@dataclass(frozen=True, eq=False)
class SparseLabels:
    """Stands for an int8 array of samples × labels. Indexing chooses rows, and `np.asarray` makes the array."""

    entries: np.ndarray
    """Row after row: k if label k is present, -2 - k if it is unknown, or one UNKNOWN if all the row's labels are."""
    offsets: np.ndarray
    """Where each row's entries begin, and where the last row's end."""
    width: int

    ndim: ClassVar[int] = 2
    dtype: ClassVar[np.dtype] = np.dtype(np.int8)

    @classmethod
    def of(cls, labels: "np.ndarray | SparseLabels") -> "SparseLabels":
        """Any value but 1 and 0 is unknown. An array that is mapped from a file is never copied whole."""
        if isinstance(labels, SparseLabels):
            return labels
        entries, sizes = [np.empty(0, np.int64)], [np.zeros(1, np.int64)]
        for block in in_blocks(labels):
            is_listed = block != 0
            is_unknown = (is_listed & (block != 1)).all(1)
            is_listed[is_unknown, 1:] = False
            rows, columns = np.divmod(np.flatnonzero(is_listed), labels.shape[1])
            unknown = np.where(is_unknown[rows], UNKNOWN, -2 - columns)
            entries.append(np.where(block[rows, columns] == 1, columns, unknown))
            sizes.append(np.bincount(rows, minlength=len(block)))
        return cls(np.concatenate(entries), np.concatenate(sizes).cumsum(), labels.shape[1])

    @classmethod
    def of_tags(cls, rows: Iterable[Collection[int] | None], width: int) -> Self:
        """Each row is the numbers of its tags, or None if they are not known."""
        listed = [[UNKNOWN] if tags is None else sorted(set(tags)) for tags in rows]
        return cls(np.fromiter(chain.from_iterable(listed), np.int64), np.cumsum([0, *map(len, listed)]), width)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, rows: slice | Sequence[int] | np.ndarray) -> Self:
        starts = self.offsets[:-1][rows]
        sizes = self.offsets[1:][rows] - starts
        offsets = np.concatenate([[0], sizes.cumsum()])
        places = np.repeat(starts - offsets[:-1], sizes) + np.arange(offsets[-1])
        return type(self)(self.entries[places], offsets, self.width)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        labels = np.zeros(self.shape, dtype or self.dtype)
        rows, entries = self._row_of_each_entry(), self.entries
        labels[rows[entries >= 0], entries[entries >= 0]] = 1
        labels[rows[entries < UNKNOWN], -2 - entries[entries < UNKNOWN]] = UNKNOWN
        labels[rows[entries == UNKNOWN]] = UNKNOWN
        return labels

    def present(self) -> tuple[np.ndarray, np.ndarray]:
        """The row and the column of each 1."""
        return self._row_of_each_entry()[self.entries >= 0], self.entries[self.entries >= 0]

    def counts(self) -> tuple[np.ndarray, np.ndarray]:
        """For each label, the number of samples that have it, and the number that are known to lack it."""
        entries = self.entries
        positives = np.bincount(entries[entries >= 0], minlength=self.width)
        unknown = np.bincount(-2 - entries[entries < UNKNOWN], minlength=self.width) + (entries == UNKNOWN).sum()
        return positives, len(self) - positives - unknown

    def united(self, samples: np.ndarray) -> Self:
        """Given each row's sample, a row for each sample with the tags of all its rows whose tags are known."""
        tags: list[set[int]] = [set() for _ in range(samples.max() + 1)]
        for row, column in zip(*self.present(), strict=True):
            tags[samples[row]].add(column)
        known = set(np.delete(samples, self._row_of_each_entry()[self.entries == UNKNOWN]).tolist())
        return self.of_tags((own if sample in known else None for sample, own in enumerate(tags)), self.width)

    def renumbered(self, numbers: Sequence[int], width: int) -> Self:
        """Label k becomes `numbers[k]`. The other labels are absent, but for a row in which all are unknown."""
        new = np.array(numbers, np.int64)
        by_entry = np.concatenate([new, -2 - new[::-1], [UNKNOWN]])  # A negative entry counts from the end.
        return type(self)(by_entry[self.entries], self.offsets, width)

    def _row_of_each_entry(self) -> np.ndarray:
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))


def as_arrays(labels: np.ndarray | SparseLabels) -> dict[str, np.ndarray]:
    """The arrays by which an index keeps labels of any kind."""
    if isinstance(labels, SparseLabels):
        return {"labels": labels.entries, "label offsets": labels.offsets}
    return {"labels": labels}


def from_arrays(arrays: Mapping[str, np.ndarray], split: str, width: int) -> np.ndarray | SparseLabels:
    labels, offsets = arrays[f"{split}/labels"], arrays.get(f"{split}/label offsets")
    return labels if offsets is None else SparseLabels(labels, offsets, width)
