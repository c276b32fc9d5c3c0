"""Dividing a training set into a hold-out or into folds, each with its share of every label, and with groups whole.

The division depends on the data alone, and a stored run is scored by making it again. So it must never change, which
scikit-learn does not promise for its own splitters.
"""

import numpy as np

from trainer.core.errors import UsageError
from trainer.tasks.vision.settings import DataSettings
from trainer.tasks.vision.sources.image_set import ImageSet

_QUANTILES = 10


def divide(images: ImageSet, settings: DataSettings) -> tuple[ImageSet, ImageSet]:
    """The images to train on, and those of the fold or the hold-out that the settings name."""
    if settings.folds is None and images.groups is None and images.labels.ndim == 1:
        return images.hold_out(settings.val_fraction)
    units = len(images) if images.groups is None else len(np.unique(images.groups))
    if units < (settings.folds or 2):
        parts = f"{settings.folds} folds" if settings.folds else "training and validation"
        raise UsageError(
            f"{settings.data} has {units} {'image' if images.groups is None else 'group'}(s), too few for {parts}."
        )
    shares = np.ones(settings.folds) / settings.folds if settings.folds else None
    if images.groups is not None:
        fraction = settings.val_fraction
        part = _deal_groups(images, np.array([fraction, 1 - fraction]) if shares is None else shares)
        held = part == (settings.fold or 0)
    else:
        order = _by_label(images.labels)
        count = min(max(1, round(len(images) * settings.val_fraction)), len(images) - 1)
        evenly_spaced = ((np.arange(count) + 0.5) * len(images) / count).astype(int)
        held = np.zeros(len(images), bool)
        held[order[settings.fold :: settings.folds] if settings.folds else order[evenly_spaced]] = True
    return images.subset(~held), images.subset(held)


def strata(labels: np.ndarray) -> np.ndarray:
    """A number from 0 for each sample: its class, its rarest label, or the quantile of its first value."""
    if labels.ndim == 1:
        return labels
    if labels.dtype.kind == "f":
        return np.argsort(np.argsort(labels[:, 0], kind="stable")) * _QUANTILES // len(labels)
    present = labels[:, _from_rarest(labels)] == 1
    return np.where(present.any(1), present.argmax(1), labels.shape[1])


def _from_rarest(labels: np.ndarray) -> np.ndarray:
    return np.argsort((labels == 1).sum(0), kind="stable")


def _by_label(labels: np.ndarray) -> np.ndarray:
    """An order with like samples side by side and otherwise at random, so that every k-th one is a fair sample."""
    keys = labels.reshape(len(labels), -1)
    if labels.dtype == np.int8:
        keys = np.packbits(labels[:, _from_rarest(labels)] == 1, axis=1)
    return np.lexsort([np.random.RandomState(0).permutation(len(labels)), *keys.T[::-1]])


def _deal_groups(images: ImageSet, shares: np.ndarray) -> np.ndarray:
    """Each sample's part. From the largest down, a group goes to the part that most lacks its kinds of sample."""
    assert images.groups is not None
    kinds = strata(images.labels)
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
