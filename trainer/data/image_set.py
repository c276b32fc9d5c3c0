"""A labelled set of images."""

import dataclasses
import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image
from torch.utils.data import Dataset

from trainer.data.decode import read_image
from trainer.errors import UsageError


@dataclass(eq=False)
class ImageSet(Dataset):
    """Gives (Pillow image, label). Arrays, unlike lists, stay shared with forked workers as they are read."""

    items: np.ndarray
    """File names under `root`, as bytes; with no root, the pixels themselves."""
    labels: np.ndarray
    classes: list[str]
    root: Path | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        image = read_image(Path(self.sample_name(index))) if self.root else Image.fromarray(self.items[index])
        return image, int(self.labels[index])

    def sample_name(self, index: int) -> str:
        return str(self.root / os.fsdecode(self.items[index]) if self.root else index)

    def subset(self, chosen: np.ndarray) -> Self:
        return dataclasses.replace(self, items=self.items[chosen], labels=self.labels[chosen])

    def hold_out(self, fraction: float) -> tuple[Self, Self]:
        """Split off that share of each class for validation. The choice depends on no seed."""
        held = np.zeros(len(self), dtype=bool)
        random = np.random.RandomState(0)
        for label in np.unique(self.labels):
            members = np.flatnonzero(self.labels == label)
            count = min(max(1, round(len(members) * fraction)), len(members) - 1)
            held[random.permutation(members)[:count]] = True
        return self.subset(~held), self.subset(held)

    def numbered_as(self, classes: list[str], owner: str) -> Self:
        """The same images, labelled by their class's place among `owner`'s classes."""
        numbers = {name: number for number, name in enumerate(classes)}
        for name in (self.classes[label] for label in np.unique(self.labels)):
            if name not in numbers:
                raise UsageError(
                    f'{self.root or "The data"} has a class "{name}" that {owner} lacks. '
                    "Rename its folder to one of those classes, or remove it."
                )
        table = np.array([numbers.get(name, -1) for name in self.classes])
        return dataclasses.replace(self, labels=table[self.labels], classes=classes)

    def fingerprint(self) -> str:
        """A digest of every name and label, and of some files' bytes. Moving the folder leaves it the same."""
        digest = hashlib.blake2b(self.items.tobytes() + self.labels.astype("<i8").tobytes(), digest_size=8)
        for index in range(0, len(self), max(1, len(self) // 16)) if self.root else ():
            try:
                digest.update(Path(self.sample_name(index)).read_bytes())
            except OSError as error:
                raise UsageError(f"{error.filename} cannot be read: {error.strerror}.") from error
        return digest.hexdigest()
