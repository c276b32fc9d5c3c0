"""A labelled set of images, and the splits of a source."""

import dataclasses
import hashlib
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image
from torch.utils.data import Dataset

from trainer.data.class_names import normalized
from trainer.data.stores import Store
from trainer.errors import UsageError


@dataclass(eq=False)
class ImageSet(Dataset):
    """Gives (Pillow image, label). Arrays, unlike lists, stay shared with forked workers as they are read."""

    store: Store
    labels: np.ndarray
    classes: list[str]
    rows: np.ndarray
    """Each sample's place in the store."""

    @classmethod
    def whole(cls, store: Store, labels: ArrayLike, classes: list[str]) -> Self:
        return cls(store, np.asarray(labels, np.int64), classes, np.arange(len(store), dtype=np.int32))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        return self.store.picture(int(self.rows[index])), int(self.labels[index])

    def sample_name(self, index: int) -> str:
        return self.store.name(int(self.rows[index]))

    def subset(self, indices: np.ndarray | list[int]) -> Self:
        return dataclasses.replace(self, rows=self.rows[indices], labels=self.labels[indices])

    def hold_out(self, fraction: float) -> tuple[Self, Self]:
        """Split off that share of each class for validation. The choice depends on no seed."""
        held = np.zeros(len(self), dtype=bool)
        random = np.random.RandomState(0)
        for members in np.split(np.argsort(self.labels, kind="stable"), np.bincount(self.labels).cumsum()):
            count = min(max(1, round(len(members) * fraction)), len(members) - 1)
            held[random.permutation(members)[:count]] = True
        return self.subset(~held), self.subset(held)

    def numbered_as(self, classes: list[str], owner: str) -> Self:
        """The same images, labelled by their class's place among `owner`'s classes."""
        if classes == self.classes:  # Two classes may share a name, as ImageNet's cranes do.
            return self
        by_spelling = {name: number for number, name in enumerate(classes)}
        by_name = {normalized(name): number for number, name in enumerate(classes)}
        numbers = [by_spelling.get(name, by_name.get(normalized(name), -1)) for name in self.classes]
        for label in np.unique(self.labels):
            if numbers[label] < 0:
                raise UsageError(
                    f'{self.store.place} has a class "{self.classes[label]}" that {owner} lacks. '
                    "Rename it to one of those classes, or remove it."
                )
        return dataclasses.replace(self, labels=np.array(numbers)[self.labels], classes=classes)

    def fingerprint(self) -> str:
        """A digest of every name and label, and of some images' bytes. Moving the data leaves it the same."""
        return self._digest(self.store.identity())

    def origin(self) -> str:
        """The same without the names, which differ between `--data photos` and `--data photos/train`."""
        return self._digest(Store.identity(self.store))

    def _digest(self, identity: bytes) -> str:
        digest = hashlib.blake2b(identity, digest_size=8)
        digest.update(np.stack([self.rows, self.labels]).astype("<i8", copy=False).data)
        return digest.hexdigest()


@dataclass
class Splits:
    train: ImageSet | None = None
    """The training split; or everything, when the data is not split."""
    val: ImageSet | None = None
    test: ImageSet | None = None
    """A labelled test split that stands beside a validation split."""
    notes: list[str] = field(default_factory=list)
    """What the user should be told about what was found."""
    usual: dict[str, Any] = field(default_factory=dict)
    """The preprocessing and augmentation that this data is usually given, by the names of their settings."""
    origin: str | None = None
    """That of `train` before anything was held out of it. A pack has its source's, with a suffix if it lacks images."""
    short_side: int | None = None
    """For a pack, what its images were reduced to."""

    def __post_init__(self) -> None:
        if self.val is None:
            self.val, self.test = self.test, None

    def named(self) -> dict[str, ImageSet]:
        splits = {"train": self.train, "val": self.val, "test": self.test}
        return {name: images for name, images in splits.items() if images is not None}
