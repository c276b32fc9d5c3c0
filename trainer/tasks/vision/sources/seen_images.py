"""The record of the images that a run's weights were trained on, and of those that it holds out.

It is one of the facts about the data in state.json, so a checkpoint or an export that is handed over alone has it.
"""

import base64
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, Self

import numpy as np

from trainer.run.resuming import SEEN_IMAGES
from trainer.tasks.vision.sources.image_keys import KEY_BYTES
from trainer.tasks.vision.sources.image_set import ImageSet

_ARRAYS = "trained", "held_out", "positions"


def no_keys() -> np.ndarray:
    return np.empty(0, np.int64)


@dataclass
class SeenImages:
    trained: np.ndarray = field(default_factory=no_keys)
    """The keys of the training images of this run, and of every run that its weights come from."""
    held_out: np.ndarray = field(default_factory=no_keys)
    keys_of: str | None = None
    """The `Store.kind_of_keys` of the run's data. None if the run trained on images that are not listed."""
    labels: str | None = None
    """The `digest_of_labels` of the images that were divided."""
    positions: np.ndarray = field(default_factory=no_keys)
    """Where the held-out images were among those."""

    @classmethod
    def of(cls, facts: Mapping[str, Any]) -> Self:
        """Releases 1.0 and 1.1 kept no record, so that of their runs is empty."""
        stored = facts.get(SEEN_IMAGES, {})
        return cls(**stored | {name: _decode(stored[name]) for name in _ARRAYS if name in stored})

    @classmethod
    def by_any(cls, runs: Sequence[Self]) -> Self:
        """For weights that were made from those of several runs."""
        first, trained = runs[0], reduce(np.union1d, (run.trained for run in runs))
        if any(run.keys_of != first.keys_of for run in runs):
            return cls(trained)
        if all(np.array_equal(run.trained, trained) for run in runs):
            return first
        return cls(trained, np.setdiff1d(first.held_out, trained), first.keys_of)

    def after(self, images: ImageSet, keys: np.ndarray, held: np.ndarray) -> Self:
        """The record of a run that goes on from this one, and divides those images in that way."""
        return replace(
            self,
            trained=np.union1d(self.trained, keys[~held]),
            held_out=keys[held],
            keys_of=images.store.kind_of_keys,
            labels=images.digest_of_labels(),
            positions=np.flatnonzero(held),
        )

    def in_part(self) -> Self:
        """The record of a run that goes on from this one, and trains on images that it does not list."""
        return type(self)(self.trained)

    def sides(self, keys: np.ndarray, was_held: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Whether each image was trained on, and whether it was held out. A new image is neither.

        With `was_held`, an image that is not listed is taken for an edited copy of the one that had its position.
        """
        is_trained, is_held = np.isin(keys, self.trained), np.isin(keys, self.held_out)
        if was_held is not None:
            is_trained = np.isin(keys, keys[is_trained | ~(is_held | was_held)])
        return is_trained, ~is_trained & (is_held | (was_held is not None))

    def facts(self) -> dict[str, Any]:
        stored = {name: _encode(value) if name in _ARRAYS else value for name, value in vars(self).items()}
        return {SEEN_IMAGES: stored} if len(self.trained) else {}


def _encode(numbers: np.ndarray) -> str:
    """The gaps between sorted numbers are small, so their high bytes compress well when they are put side by side."""
    gaps = np.diff(np.unique(numbers), prepend=0).astype("<i8")
    planes = gaps.view(np.uint8).reshape(-1, 8)[:, :KEY_BYTES].T
    return base64.b64encode(zlib.compress(planes.tobytes(), level=1)).decode()


def _decode(text: str) -> np.ndarray:
    planes = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8).reshape(KEY_BYTES, -1)
    return np.cumsum(256 ** np.arange(KEY_BYTES) @ planes)
