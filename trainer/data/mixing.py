"""How evenly the labels are spread over a dataset's shards, and so how many shards training must read at once.

Stretches of the dataset are compared by Pearson's chi-squared statistic, less what a shuffle would give. For each
sample, that is the mean squared relative error in the labels' shares. A stored run makes its order from these results
again, so they must never change.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

FEWEST_TRACKS_IF_SORTED = 16
_TOLERANCE = 0.01  # The labels' shares may be off by a tenth of themselves.
_QUANTILES = 10


class Mixing(NamedTuple):
    is_shuffled: bool
    """Whether each shard is a fair sample of the whole."""
    starts: Sequence[int] | np.ndarray = ()
    """If not, where each stretch of like samples begins, but for the first. In a sorted source, these are classes."""
    tracks: int = FEWEST_TRACKS_IF_SORTED
    """And how many shards a lane must read at once."""


def measure_mixing(labels: np.ndarray, firsts: np.ndarray, may_be_shuffled: bool) -> Mixing:
    """`firsts` has the index of each shard's first sample."""
    kinds = _Kinds(labels)
    parts = min(max(len(firsts), 10), len(labels))
    error = kinds.unevenness(np.arange(parts + 1) * len(labels) // parts) / len(labels)
    # Shards that are chosen at random average their errors out, and a lane of a shuffled source reads two or more.
    enough_at_random = math.ceil(error / _TOLERANCE)
    if may_be_shuffled and enough_at_random <= 2:
        return Mixing(is_shuffled=True)
    starts = np.flatnonzero(np.diff(labels)) + 1 if labels.ndim == 1 else None
    if starts is None or len(starts) >= max(len(firsts), FEWEST_TRACKS_IF_SORTED):
        is_sorted = starts is not None and len(starts) < len(np.unique(labels))
        starts = firsts[1:] if is_sorted else kinds.unlike_shards(firsts)
    return Mixing(False, starts, max(FEWEST_TRACKS_IF_SORTED, min(len(starts) + 1, enough_at_random)))


def ends_fairly(labels: np.ndarray, count: int) -> bool:
    """Whether that many samples at the end are like the others. A few prove little, so the last tenth is tried too."""
    kinds, total = _Kinds(labels), len(labels)
    return all(
        kinds.unevenness([0, total - size, total]) <= _TOLERANCE * size * (total - size) / total
        for size in {count, max(count, total // 10)}
    )


class _Kinds:
    """What is counted of each sample: its class, each of its tags, or the quantile of each of its numbers."""

    def __init__(self, labels: np.ndarray) -> None:
        if labels.ndim == 2 and labels.dtype.kind != "f":
            rows, tags = np.nonzero(labels)  # A comparison would make another array of samples by tags.
            are_present = labels[rows, tags] == 1
            self._kinds, lengths = tags[are_present], np.bincount(rows[are_present], minlength=len(labels))
        else:
            columns = labels[:, None] if labels.ndim == 1 else _quantiles(labels)
            self._kinds, lengths = columns.ravel(), np.full(len(labels), columns.shape[1])
        self._offsets = np.append(0, np.cumsum(lengths))
        self._totals = np.bincount(self._kinds)
        # A sample's kinds may always come together, and then they are no more evidence than one.
        self._together = max(1.0, int(lengths @ lengths) / max(1, int(lengths.sum())))

    def unevenness(self, edges: Sequence[int] | np.ndarray) -> float:
        """Of the whole dataset, when it is cut at those rows."""
        return self._excess((self._count(*span) for span in pairwise(edges)), np.diff(edges), self._totals)

    def unlike_shards(self, firsts: np.ndarray) -> np.ndarray:
        """Where each shard begins that differs from the stretch of shards before it."""
        starts, stretch = [0], np.zeros_like(self._totals)
        for first, stop in pairwise([*firsts.tolist(), len(self._offsets) - 1]):
            shard = self._count(first, stop)
            if first and self._excess([stretch, shard], np.array([first - starts[-1], stop - first]), stretch + shard):
                starts.append(first)
                stretch = shard
            else:
                stretch = stretch + shard
        return np.array(starts[1:], np.int64)

    def _count(self, start: int, stop: int) -> np.ndarray:
        return np.bincount(self._kinds[self._offsets[start] : self._offsets[stop]], minlength=len(self._totals))

    def _excess(self, counts: Iterable[np.ndarray], sizes: np.ndarray, totals: np.ndarray) -> float:
        """By how much the statistic of these parts exceeds a shuffle's mean, or 0 if a shuffle could have given it."""
        present, parts, samples = totals > 0, len(sizes), sizes.sum()
        shares = totals[present] / samples
        found = sum(
            ((count[present] - size * shares) ** 2 / (size * shares)).sum()
            for count, size in zip(counts, sizes, strict=True)
        )
        mean = (parts - 1) * (1 - shares).sum() / self._together
        # The second term is for rare kinds in parts of unequal sizes, which vary more than chi-squared does.
        inequality = float((samples / sizes).sum()) - parts**2
        variance = 2 * mean + inequality * (1 / totals[present]).sum() / self._together
        excess = found / self._together - mean
        return float(excess) if excess > 5 * math.sqrt(variance) + 10 else 0.0


def _quantiles(values: np.ndarray) -> np.ndarray:
    """Each column has kinds of its own. Equal values are of one kind, and so are unknown ones."""
    kinds = np.empty(values.shape, np.int64)
    for number, column in enumerate(values.T):
        smaller = np.sort(column).searchsorted(column)
        quantiles = np.where(np.isnan(column), _QUANTILES, smaller * _QUANTILES // len(column))
        kinds[:, number] = number * (_QUANTILES + 1) + quantiles
    return kinds
