"""Dividing a training set by its images' positions, as releases 1.0 and 1.1 did; and the strata of any division.

Their runs do not list their images, and are scored by making the division again. So it must never change.
"""

import numpy as np

from trainer.core.errors import UsageError
from trainer.tasks.vision.settings import DataSettings
from trainer.tasks.vision.sources.image_set import ImageSet
from trainer.tasks.vision.sources.sparse_labels import SparseLabels

_QUANTILES = 10


def held_by_position(images: ImageSet, settings: DataSettings) -> np.ndarray:
    """Whether each image is in the fold or the hold-out that the settings name."""
    held = np.zeros(len(images), bool)
    if not (settings.folds or settings.val_fraction):
        return held
    if settings.folds is None and images.groups is None and images.compact_labels.ndim == 1:
        random, labels = np.random.RandomState(0), images.labels
        for members in np.split(np.argsort(labels, kind="stable"), np.bincount(labels).cumsum()):
            count = min(max(1, round(len(members) * settings.val_fraction)), len(members) - 1)
            held[random.permutation(members)[:count]] = True
        return held
    check_enough(len(images) if images.groups is None else len(np.unique(images.groups)), images, settings)
    shares = np.ones(settings.folds) / settings.folds if settings.folds else None
    if images.groups is not None:
        fraction = settings.val_fraction
        part = deal_groups(images, np.array([fraction, 1 - fraction]) if shares is None else shares)
        held = part == (settings.fold or 0)
    else:
        order = _by_label(images.compact_labels)
        count = min(max(1, round(len(images) * settings.val_fraction)), len(images) - 1)
        evenly_spaced = ((np.arange(count) + 0.5) * len(images) / count).astype(int)
        held[order[settings.fold :: settings.folds] if settings.folds else order[evenly_spaced]] = True
    return held


def check_enough(units: int, images: ImageSet, settings: DataSettings) -> None:
    if units < (settings.folds or 2):
        parts = f"{settings.folds} folds" if settings.folds else "training and validation"
        noun = "distinct image" if images.groups is None else "group"
        raise UsageError(f"{settings.data} has {units} {noun}(s), too few for {parts}.")


def strata(labels: np.ndarray | SparseLabels) -> np.ndarray:
    """A number from 0 for each sample: its class, its rarest label, or the quantile of its first value."""
    if labels.ndim == 1:
        return np.asarray(labels)
    if labels.dtype.kind == "f":
        return np.argsort(np.argsort(np.asarray(labels)[:, 0], kind="stable")) * _QUANTILES // len(labels)
    rarest = np.full(len(labels), labels.shape[1])
    np.minimum.at(rarest, *_present_by_rarity(labels))
    return rarest


def _present_by_rarity(labels: np.ndarray | SparseLabels) -> tuple[np.ndarray, np.ndarray]:
    """The row of each label that is present, and that label's rank, counted from the rarest."""
    rows, columns = SparseLabels.of(labels).present()
    from_rarest = np.argsort(np.bincount(columns, minlength=labels.shape[1]), kind="stable")
    return rows, np.argsort(from_rarest)[columns]


def _by_label(labels: np.ndarray | SparseLabels) -> np.ndarray:
    """An order with like samples side by side and otherwise at random, so that every k-th one is a fair sample."""
    at_random = np.random.RandomState(0).permutation(len(labels))
    if isinstance(labels, np.ndarray):
        return np.lexsort([at_random, *labels.reshape(len(labels), -1).T[::-1]])
    # Of two samples, the later is the one with the rarest label that they do not share.
    rows, ranks = _present_by_rarity(labels)
    keys: list[list[int]] = [[] for _ in range(len(labels))]
    by_rank = np.argsort(ranks)
    for row, rank in zip(rows[by_rank].tolist(), ranks[by_rank].tolist(), strict=True):
        keys[row].append(-rank)
    return np.array(sorted(np.argsort(at_random).tolist(), key=keys.__getitem__))


def deal_groups(images: ImageSet, shares: np.ndarray) -> np.ndarray:
    """Each sample's part. From the largest down, a group goes to the part that most lacks its kinds of sample."""
    assert images.groups is not None
    kinds = strata(images.compact_labels)
    _, numbers, sizes = np.unique(images.groups, return_inverse=True, return_counts=True)
    members = np.split(np.argsort(numbers, kind="stable"), sizes.cumsum()[:-1])
    wanted = shares[:, None] * np.bincount(kinds)
    filled = np.zeros_like(wanted)
    totals = np.zeros(len(shares))
    parts = np.empty(len(images), int)
    order = np.lexsort([np.random.RandomState(0).permutation(len(sizes)), -sizes])
    for left, group in zip(range(len(order), 0, -1), order, strict=True):
        own = kinds[members[group]]
        fullness = ((filled[:, own] + len(own) / 2 / len({*own.tolist()})) / wanted[:, own]).mean(1)
        fullness += (totals + len(own) / 2) / (shares * len(images))
        if left <= (totals == 0).sum():  # No part may stay empty.
            fullness[totals > 0] = np.inf
        part = parts[members[group]] = fullness.argmin()
        np.add.at(filled[part], own, 1)
        totals[part] += len(own)
    return parts
