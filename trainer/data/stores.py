"""Where a split's images lie, each known by its row."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from PIL import Image

from trainer.data.arrays import Ragged
from trainer.data.decode import DecodeError, as_picture, as_pixels, decode_picture, decode_pixels
from trainer.errors import BadImageError


class Store(ABC):
    place: str
    """How a message names the split."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, row: int) -> bytes | np.ndarray:
        """An image file's bytes, or pixels as (height, width, 1 or 3)."""

    def name(self, row: int) -> str:
        return f"{self.place}[{row}]"

    def identity(self) -> bytes:
        """Enough to tell it from other data, quickly, and the same wherever it is moved."""
        sample = []
        for row in range(0, len(self), max(1, len(self) // 16)):
            try:
                sample.append(bytes(self.read(row)))
            except (OSError, DecodeError):  # It is reported when its turn comes.
                continue
        return b"".join(sample)

    def picture(self, row: int) -> Image.Image:
        with self._reading(row):
            content = self.read(row)
            return decode_picture(content) if isinstance(content, bytes) else as_picture(content)

    def pixels(self, row: int, channels: int | None, least_side: int | None = None) -> np.ndarray:
        """As (height, width, channels). It may be read-only, and a large photo may be reduced to `least_side`."""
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
    """From `root`; inside a tar, the member's own."""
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
