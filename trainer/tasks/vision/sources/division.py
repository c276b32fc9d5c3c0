"""Choosing a hold-out or a fold in the order of the images' keys, so that a change to one image moves few others.

What is chosen are units. A unit is an image with its identical copies, or a group with every group that shares an
image with it.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from trainer.tasks.vision.settings import DataSettings
from trainer.tasks.vision.sources.folds import check_enough, deal_groups, strata
from trainer.tasks.vision.sources.image_set import ImageSet


@dataclass
class Division:
    images: ImageSet
    keys: np.ndarray
    settings: DataSettings

    def choose(self, trained: np.ndarray, held_before: np.ndarray) -> np.ndarray:
        """Whether each image is held out. No image among the keys `trained` is, and those among `held_before` stay."""
        settings, units = self.settings, self._units
        if settings.folds or not self._is_by_class:
            check_enough(len(self._sizes), self.images, settings)
        is_free = np.bincount(units, np.isin(self.keys, trained)) == 0
        stays = is_free & (np.bincount(units, np.isin(self.keys, held_before)) > 0)
        if self._sizes[stays].sum() > len(units) * min(2 * self.share, (1 + self.share) / 2):
            stays[:] = False  # Most of the training images are gone, and some of these must take their place.
        if settings.folds:
            held = stays | (is_free & (self._folds(settings.folds) == settings.fold))
        elif self.images.groups is None:
            held = self._first_of_each_kind(is_free, stays)
        else:
            held = self._fitting_groups(is_free, stays)
        return held[units]

    @property
    def share(self) -> float:
        return 1 / self.settings.folds if self.settings.folds else self.settings.val_fraction

    @property
    def _is_by_class(self) -> bool:
        return self.images.groups is None and self.images.compact_labels.ndim == 1

    @cached_property
    def _units(self) -> np.ndarray:
        """Each image's unit. They are numbered in the order of their keys, or of their groups' digests."""
        copies = np.unique(self.keys, return_inverse=True)[1]
        if self.images.groups is None:
            return copies
        units = groups = np.unique(self.images.groups, return_inverse=True)[1]
        while not np.array_equal(units, joined := _least_among(groups, _least_among(copies, units))):
            units = joined
        return np.unique(units, return_inverse=True)[1]

    @cached_property
    def _sizes(self) -> np.ndarray:
        return np.bincount(self._units)

    @cached_property
    def _kinds(self) -> np.ndarray:
        """The stratum of each unit's first image."""
        return strata(self.images.compact_labels)[np.unique(self._units, return_index=True)[1]]

    @property
    def _wanted(self) -> int:
        return min(max(1, round(len(self.keys) * self.share)), len(self.keys) - 1)

    def _first_of_each_kind(self, is_free: np.ndarray, stays: np.ndarray) -> np.ndarray:
        order = np.lexsort([~is_free, ~stays, self._kinds])
        kinds, sizes = self._kinds[order], self._sizes[order]
        totals = np.bincount(kinds, sizes)
        before = np.empty(len(order))  # the images of the same kind that come before each unit
        before[order] = sizes.cumsum() - sizes - (totals.cumsum() - totals)[kinds]
        middle, total = before + self._sizes / 2, totals[self._kinds]
        if self._is_by_class:  # A class has images on both sides, if it can.
            is_in_share = (middle <= np.round(total * self.share)) | (before == 0)
            return is_free & (stays | is_in_share) & (before + self._sizes < total)
        order = np.lexsort([middle / total, ~is_free, ~stays])
        is_in_share = np.empty(len(order), bool)
        is_in_share[order] = self._sizes[order].cumsum() - self._sizes[order] < self._wanted
        is_in_share[order[-1]] = False
        return is_free & (stays | is_in_share)

    def _fitting_groups(self, is_free: np.ndarray, stays: np.ndarray) -> np.ndarray:
        """Take each group that brings the kinds nearer to their shares, and then each that brings the total nearer."""
        kinds, sizes, held = strata(self.images.compact_labels), self._sizes, stays.copy()
        members = np.split(kinds[np.argsort(self._units, kind="stable")], sizes.cumsum()[:-1])
        wanted = self.share * np.bincount(kinds)
        lacking = wanted - np.bincount(kinds, held[self._units])
        room = self._wanted - sizes[held].sum()
        for minds_kinds in True, False:
            for unit in np.flatnonzero(is_free & ~held).tolist():
                if sizes[unit] >= 2 * room:
                    continue
                own, counts = np.unique(members[unit], return_counts=True)
                if not minds_kinds or (counts * (2 * lacking[own] - counts) / wanted[own]).sum() > 0:
                    held[unit] = True
                    lacking[own] -= counts
                    room -= sizes[unit]
        if is_free.any() and not held.any():
            held[np.flatnonzero(is_free)[sizes[is_free].argmin()]] = True
        if held.all():
            held[sizes.argmin()] = False
        return held

    def _folds(self, count: int) -> np.ndarray:
        """Each unit's fold. It does not depend on what a run has seen, so a new image joins exactly one fold."""
        folds = np.empty(len(self._sizes), int)
        if self.images.groups is not None:
            folds[self._units] = deal_groups(replace(self.images, groups=self._units), np.ones(count) / count)
            return folds
        # Dealing gives each fold its share of every kind. Sorting then makes each share one stretch of the keys.
        order = np.argsort(self._kinds, kind="stable")
        dealt = np.arange(len(order)) % count
        folds[order] = dealt[np.lexsort([dealt, self._kinds[order]])]
        return folds


def _least_among(sets: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each item, the least value in its set."""
    least = np.full(sets.max() + 1, values.max())
    np.minimum.at(least, sets, values)
    return least[sets]
