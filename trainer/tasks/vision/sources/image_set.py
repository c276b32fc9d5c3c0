"""Stores that read images by row, the labelled ImageSet built on a store, and the splits of a source."""

import dataclasses
import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import repeat
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image
from torch.utils.data import Dataset

from trainer.core.errors import UsageError
from trainer.tasks.vision.images.decode import (
    BadImageError,
    DecodeError,
    as_picture,
    as_pixels,
    decode_picture,
    decode_pixels,
)
from trainer.tasks.vision.sources.arrays import Ragged, in_blocks
from trainer.tasks.vision.sources.file_versions import version_of
from trainer.tasks.vision.sources.names import normalized
from trainer.tasks.vision.sources.sparse_labels import UNKNOWN, SparseLabels


class Store(ABC):
    place: str
    """The split's name in messages."""
    stored_keys: np.ndarray | None = None
    """Each row's key, if the store has the keys of the images that it was made from."""
    kind_of_keys = "source"
    """Keys of two kinds cannot be compared."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, row: int) -> bytes | np.ndarray:
        """An image file's bytes, or pixels as (height, width, 1 or 3)."""

    def name(self, row: int) -> str:
        return f"{self.place}[{row}]"

    def identity(self) -> bytes:
        """Bytes that tell this store from other data. They are quick to read, and do not change if the data moves."""
        sample = []
        for row in range(0, len(self), max(1, len(self) // 16)):
            with suppress(OSError, DecodeError):  # A bad image is reported when it is loaded.
                sample.append(bytes(self.read(row)))
        return b"".join(sample)

    def versions(self, rows: list[int]) -> Iterable[int]:
        """For each row, a number that is quick to find and changes with its image; or 0, if there is no such number."""
        return repeat(0, len(rows))

    def picture(self, row: int) -> Image.Image:
        with self._reading(row):
            content = self.read(row)
            return decode_picture(content) if isinstance(content, bytes) else as_picture(content)

    def pixels(self, row: int, channels: int | None, least_side: int | None = None) -> np.ndarray:
        """Pixels as (height, width, channels), possibly read-only. A large photo may be reduced to `least_side`."""
        with self._reading(row):
            content = self.read(row)
            if isinstance(content, bytes):
                return decode_pixels(content, channels, least_side)
            return content if channels in (None, content.shape[-1]) else as_pixels(as_picture(content), channels)

    @contextmanager
    def _reading(self, row: int) -> Iterator[None]:
        try:
            yield
        except DecodeError as error:
            raise BadImageError(self.name(row), str(error)) from error
        except (FileNotFoundError, PermissionError) as error:
            raise BadImageError(self.name(row), str(error.strerror)) from error


@dataclass(eq=False)
class Pixels(Store):
    """Images of one size, in memory."""

    place: str
    array: np.ndarray

    def __len__(self) -> int:
        return len(self.array)

    def read(self, row: int) -> np.ndarray:
        return self.array[row]


@dataclass(eq=False)
class Files(Store):
    """Image files under a folder, or inside tars."""

    place: str
    root: str
    names: Ragged
    """Each image's path relative to `root`, or its member name if it is inside a tar."""
    archives: Sequence[str]
    spans: np.ndarray
    """With `archives`, a row for each image: its archive's number, its offset there, and its size."""

    def __len__(self) -> int:
        return len(self.names.offsets) - 1

    def read(self, row: int) -> bytes:
        if not self.archives:
            with open(self.name(row), "rb", buffering=0) as file:
                return file.readall()
        archive, offset, size = self.spans[row]
        with open(f"{self.root}/{self.archives[archive]}", "rb", buffering=0) as file:
            file.seek(offset)
            return file.read(size)

    def name(self, row: int) -> str:
        folder = f"{self.root}/{self.archives[self.spans[row, 0]]}" if self.archives else self.root
        name = os.fsdecode(self.names.at(row).tobytes())
        return f"{folder}/{name}" if folder else name

    def identity(self) -> bytes:
        return self.names.content.tobytes() + super().identity()

    @cached_property
    def sizes(self) -> np.ndarray:
        """Of each image, in bytes. The index keeps them, so that a later start need not ask the disk."""

        def size_of(row: int) -> int:
            with suppress(OSError):  # A bad image is reported when it is loaded.
                return os.stat(self.name(row)).st_size
            return 0

        return self.spans[:, 2] if self.archives else np.fromiter(map(size_of, range(len(self))), np.int64, len(self))

    def versions(self, rows: list[int]) -> Iterable[int]:
        if not self.archives:
            return (version_of(self.name(row)) for row in rows)
        tars = [version_of(f"{self.root}/{archive}") for archive in self.archives]
        return (tars[tar] and hash((tars[tar], offset)) for tar, offset, _ in self.spans[rows].tolist())


@dataclass(eq=False)
class ImageSet(Dataset):
    """Gives (Pillow image, label). Arrays, unlike lists, stay shared with forked workers as they are read."""

    store: Store
    compact_labels: np.ndarray | SparseLabels
    """A class number for each sample; or a row of 1, 0 and UNKNOWN, kept sparse; or a row of float64 values and NaN."""
    classes: list[str]
    """The names of the classes, or of a row's columns."""
    rows: np.ndarray
    """Each sample's row in the store."""
    groups: np.ndarray | None = None
    """A number for each sample, which is the same for those that must stay in one split."""

    def __post_init__(self) -> None:
        if self.compact_labels.ndim == 2 and self.compact_labels.dtype == np.int8:
            self.compact_labels = SparseLabels.of(self.compact_labels)

    @cached_property
    def labels(self) -> np.ndarray:
        """The labels as an array. For multilabel it has samples × labels, so it is made only if it is asked for."""
        return np.asarray(self.compact_labels)

    @classmethod
    def whole(cls, store: Store, labels: ArrayLike, classes: list[str], groups: np.ndarray | None = None) -> Self:
        if not isinstance(labels, SparseLabels):
            labels = np.asarray(labels)
            labels = labels if labels.ndim == 2 else labels.astype(np.int64, copy=False)
        return cls(store, labels, classes, np.arange(len(store), dtype=np.int32), groups)

    @classmethod
    def unlabelled(cls, store: Store, rows: np.ndarray | None = None, groups: np.ndarray | None = None) -> Self:
        """Every label is 0."""
        rows = np.arange(len(store)) if rows is None else rows
        return cls(store, np.zeros(len(rows), np.int64), [], rows.astype(np.int32), groups)

    def __len__(self) -> int:
        return len(self.compact_labels)

    def __getitem__(self, index: int) -> tuple[Image.Image, Any]:
        return self.store.picture(int(self.rows[index])), self.targets_of([index])[0]

    def targets_of(self, indices: list[int]) -> list[Any]:
        """Class numbers, or float32 vectors with NaN for what is not known."""
        labels = np.asarray(self.compact_labels[indices])
        if labels.ndim == 1:
            return labels.tolist()
        return list((np.where(labels == UNKNOWN, np.nan, labels) if labels.dtype == np.int8 else labels).astype("f4"))

    def sample_name(self, index: int) -> str:
        return self.store.name(int(self.rows[index]))

    def subset(self, indices: np.ndarray | list[int]) -> Self:
        """Those images, with the same classes."""
        groups = None if self.groups is None else self.groups[indices]
        labels = self.compact_labels[indices]
        return dataclasses.replace(self, rows=self.rows[indices], compact_labels=labels, groups=groups)

    def without_labels(self) -> Self:
        return self.unlabelled(self.store, self.rows, self.groups)

    def numbered_as(self, classes: list[str], owner: str, are_tags: bool = False) -> Self:
        """The same images, with their labels in the order of `classes`. `owner` names that list's source in errors."""
        if classes == self.classes:  # Two classes may share a name, as ImageNet's cranes do.
            return self
        by_spelling = {name: number for number, name in enumerate(classes)}
        by_name = {normalized(name): number for number, name in enumerate(classes)}
        numbers = [by_spelling.get(name, by_name.get(normalized(name), -1)) for name in self.classes]
        if self.compact_labels.ndim == 2:
            return self._with_columns(numbers, classes, owner, are_tags)
        for label in np.unique(self.labels):
            if numbers[label] < 0:
                raise UsageError(
                    f'{self.store.place} has a class "{self.classes[label]}" that {owner} lacks. '
                    "Rename it to one of those classes, or remove it."
                )
        return dataclasses.replace(self, compact_labels=np.array(numbers)[self.labels], classes=classes)

    def _with_columns(self, numbers: list[int], classes: list[str], owner: str, are_tags: bool) -> Self:
        """A tag that no image has is absent from all. A column that the data lacks is unknown."""
        if not are_tags and max(numbers) < 0 and len(numbers) == len(classes):  # The columns only have other headings.
            numbers = list(range(len(classes)))
        for name in (name for name, number in zip(self.classes, numbers, strict=True) if number < 0):
            raise UsageError(
                f'{self.store.place} has a label "{name}" that {owner} lacks. Rename it to one of those, or remove it.'
            )
        own = self.compact_labels
        if are_tags and isinstance(own, SparseLabels):
            return dataclasses.replace(self, compact_labels=own.renumbered(numbers, len(classes)), classes=classes)
        labels = np.full((len(self), len(classes)), np.nan if own.dtype.kind == "f" else UNKNOWN, own.dtype)
        labels[:, numbers] = self.labels
        return dataclasses.replace(self, compact_labels=labels, classes=classes)

    def fingerprint(self) -> str:
        """A digest of every name and label, and of some images' bytes. Moving the data leaves it the same."""
        return self._digest(self.store.identity())

    def origin(self) -> str:
        """Like `fingerprint`, but without the names, which differ between `--data photos` and `--data photos/train`."""
        return self._digest(Store.identity(self.store))

    def digest_of_sizes(self) -> str | None:
        if not isinstance(self.store, Files):
            return None
        return hashlib.blake2b(self.store.sizes[self.rows].astype("<i8").data, digest_size=8).hexdigest()

    def digest_of_labels(self) -> str:
        return self._digest(b"")

    def _digest(self, identity: bytes) -> str:
        digest = hashlib.blake2b(identity, digest_size=8)
        digest.update(self.rows.astype("<i8").data)
        for block in in_blocks(self.compact_labels):
            digest.update((block.astype("<i8") if block.ndim == 1 else block).data)
        return digest.hexdigest()


@dataclass
class Splits:
    train: ImageSet | None = None
    """The training split; or everything, when the data is not split."""
    val: ImageSet | None = None
    test: ImageSet | None = None
    """A labelled test split, if there is also a validation split. Otherwise the test split becomes `val`."""
    notes: list[str] = field(default_factory=list)
    """What the user should be told about what was found."""
    defaults: dict[str, Any] = field(default_factory=dict)
    """The dataset's default preprocessing and augmentation, by setting name."""
    origin: str | None = None
    """`train.origin()` before any hold-out. A pack keeps its source's origin, with a suffix if it left images out."""
    short_side: int | None = None
    """For a pack, the short side that its images were reduced to."""
    label_columns: list[str] = field(default_factory=list)
    """The columns that a multilabel or regression target was read from."""
    group_column: str | None = None
    seen: dict[str, Any] = field(default_factory=dict)
    """If `train` was divided here, the facts that list the images on each side."""

    def __post_init__(self) -> None:
        if self.val is None:
            self.val, self.test = self.test, None

    @property
    def are_tags(self) -> bool:
        images = next(iter(self.named().values()))
        is_one_column = len(self.label_columns) == 1 and images.classes != self.label_columns
        return is_one_column and images.compact_labels.dtype == np.int8

    def without_labels(self) -> "Splits":
        train, val, test = (images and images.without_labels() for images in (self.train, self.val, self.test))
        origin = train.origin() if train and not val else None
        return dataclasses.replace(self, train=train, val=val, test=test, origin=origin, label_columns=[])

    def named(self) -> dict[str, ImageSet]:
        splits = {"train": self.train, "val": self.val, "test": self.test}
        return {name: images for name, images in splits.items() if images is not None}
