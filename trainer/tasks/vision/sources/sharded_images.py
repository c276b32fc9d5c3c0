"""A split whose images lie in shards. It stands in for an ImageSet, but gives its images a batch at a time."""

import dataclasses
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import Image
from torch.utils.data import Dataset

from trainer.core.errors import UsageError
from trainer.data.shards import Shards
from trainer.tasks.vision.images.decode import decode_plain_jpeg
from trainer.tasks.vision.sources.folds import strata
from trainer.tasks.vision.sources.image_set import ImageSet, Store

_LEAST_SHARE_OF_KINDS = 0.9
_MOST_CLASS_STARTS = 1000


class ReadImages(NamedTuple):
    contents: Sequence[bytes | np.ndarray]
    labels: np.ndarray


class ShardReader(ABC):
    """Reads one format of shard. A row is an image's number in the whole split, and a place its number in a shard."""

    place: str
    """The split's name in messages."""
    digest: str
    holds_plain_jpegs = False

    @abstractmethod
    def read(self, file: Path, places: np.ndarray, rows: np.ndarray) -> ReadImages: ...

    @abstractmethod
    def labels(self) -> np.ndarray:
        """Those of the whole split, which may have to be downloaded."""

    @abstractmethod
    def name(self, row: int) -> str: ...


@dataclass(eq=False)
class _Batch(Store):
    """The encoded images of one batch."""

    images: "ShardedImages"
    indices: Sequence[int]
    contents: list[Any]

    def __len__(self) -> int:
        return len(self.contents)

    def read(self, row: int) -> bytes | np.ndarray:
        return self.contents[row]

    def pixels(self, row: int, channels: int | None, least_side: int | None = None) -> np.ndarray:
        if not self.images.store.holds_plain_jpegs or channels != 3:
            return super().pixels(row, channels, least_side)
        with self._reading(row):
            return decode_plain_jpeg(self.contents[row])

    def name(self, row: int) -> str:
        return self.images.name_by_shard(self.indices[row])


@dataclass(eq=False)
class ShardedImages(Dataset):
    store: ShardReader
    shards: Shards
    classes: list[str]
    is_trained_on: bool
    own_labels: np.ndarray | None = None
    """For each sample, if they are not the stored ones: renumbered for another list of classes, or all 0."""
    groups: None = None

    def __len__(self) -> int:
        return len(self.shards)

    def __getitem__(self, index: int) -> tuple[Image.Image, Any]:
        return self.take([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[tuple[Image.Image, Any]]:
        batch = self.take(indices)
        return [batch[place] for place in range(len(batch))]

    def take(self, indices: Sequence[int]) -> ImageSet:
        """Those images, still encoded, in memory. Each of their shards is opened once."""
        numbers, places = self.shards.locate(indices)
        rows = np.asarray(indices) + self.shards.rows.start
        contents: list[Any] = [None] * len(indices)
        labels: list[Any] = [None] * len(indices)
        for number in np.unique(numbers).tolist():
            chosen = np.flatnonzero(numbers == number)
            found = self.shards.read(number, partial(self.store.read, places=places[chosen], rows=rows[chosen]))
            for at, content, label in zip(chosen.tolist(), *found, strict=True):
                contents[at], labels[at] = content, label
        chosen_labels = np.array(labels) if self.own_labels is None else self.own_labels[list(indices)]
        return ImageSet.whole(_Batch(self, indices, contents), chosen_labels, self.classes)

    @property
    def labels(self) -> np.ndarray:
        rows = self.shards.rows
        return self.store.labels()[rows.start : rows.stop] if self.own_labels is None else self.own_labels

    compact_labels = labels  # They are mapped from a file, and take no memory of their own.

    def sample_name(self, index: int) -> str:
        """A training set's list of names may be very long, and is not downloaded for this."""
        return self.name_by_shard(index) if self.is_trained_on else self.store.name(self.shards.rows[index])

    def name_by_shard(self, index: int) -> str:
        (number,), (place,) = self.shards.locate([index])
        return f"{self.shards.name(number)}[{place}]"

    def subset(self, indices: Any) -> Self:
        raise UsageError(
            f"The task chooses some of the images of {self.shards.place}, and data in shards is read whole, in an "
            "order of its own. Give a folder, or a pack without --shard-size."
        )

    def hold_out(self, fraction: float) -> tuple[Self, Self]:
        """The last images, so that an evaluation fetches only their shards. Training checks that they are fair."""
        kept = len(self) - min(max(1, round(len(self) * fraction)), len(self) - 1)
        return self._part(slice(kept), True), self._part(slice(kept, None), False)

    def numbered_as(self, classes: list[str], owner: str, are_tags: bool = False) -> Self:
        if classes == self.classes:
            return self
        store: Any = self.store
        renumbered = ImageSet(store, self.labels, self.classes, np.empty(0)).numbered_as(classes, owner, are_tags)
        return dataclasses.replace(self, classes=classes, own_labels=renumbered.labels)

    def without_labels(self) -> Self:
        return dataclasses.replace(self, classes=[], own_labels=np.broadcast_to(np.int64(0), len(self)))

    def fingerprint(self) -> str:
        return hashlib.blake2b(f"{self.store.digest} {self.shards.rows}".encode(), digest_size=8).hexdigest()

    origin = fingerprint

    def _part(self, part: slice, is_trained_on: bool) -> Self:
        labels = None if self.own_labels is None else self.own_labels[part]
        return dataclasses.replace(self, shards=self.shards.part(part), own_labels=labels, is_trained_on=is_trained_on)


def looks_shuffled(labels: np.ndarray, shards: int) -> bool:
    """Whether each stretch of the images, as long as a shard or a hold-out, has as many kinds as a random one."""
    kinds = strata(labels).astype(np.int64)
    stretches = np.arange(len(kinds)) * max(shards, 10) // len(kinds) * (kinds.max() + 1)
    found, at_random = (
        len(np.unique(stretches + each)) for each in (kinds, np.random.RandomState(0).permutation(kinds))
    )
    return found >= _LEAST_SHARE_OF_KINDS * at_random


def class_starts(labels: np.ndarray) -> list[int]:
    """Where the label changes, if it does so only a few times."""
    changes = np.flatnonzero(np.diff(strata(labels))) + 1
    return changes.tolist() if len(changes) <= _MOST_CLASS_STARTS else []
