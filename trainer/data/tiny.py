"""Sets of tiny images, which cost more to open than to train on."""

import math
import mmap
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

import numpy as np

from trainer.data.stores import Pixels, Store
from trainer.errors import BadImageError

TINY_SIDE = 64
_MOST_BYTES = 2 << 30


def tiny_shape(store: Store, channels: int | None) -> tuple[int, ...] | None:
    """The shape that a few images from across the store all have, if it is tiny."""
    shapes = set()
    for row in range(0, len(store), max(1, len(store) // 4)):
        with suppress(BadImageError):
            shapes.add(store.pixels(row, channels).shape)
            if len(shapes) > 1 or max(next(iter(shapes))) > TINY_SIDE:
                return None
    return next(iter(shapes), None)


class DecodedOnce:
    """Keeps each image's pixels from its first reading, in memory that forked workers share."""

    def __init__(self, store: Store, shape: tuple[int, ...]) -> None:
        self._store, self._shape = store, shape
        if isinstance(store, Pixels) and store.array.shape[1:] == shape:
            self._known, self._pixels = np.ones(len(store), bool), store.array
            return
        memory = np.frombuffer(mmap.mmap(-1, len(store) * (1 + math.prod(shape))), np.uint8)
        self._known, self._pixels = memory[: len(store)].view(bool), memory[len(store) :].reshape(-1, *shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._store, self._shape)

    @classmethod
    def if_tiny(cls, store: Store, channels: int) -> Self | None:
        shape = tiny_shape(store, channels)
        return cls(store, shape) if shape and len(store) * math.prod(shape) <= _MOST_BYTES else None

    def take(self, rows: Sequence[int] | np.ndarray) -> np.ndarray | None:
        """Those images as one array; or None, if any is unreadable or of another size."""
        for row in np.asarray(rows)[~self._known[rows]].tolist():
            try:
                pixels = self._store.pixels(row, self._shape[-1])
            except BadImageError:
                return None
            if pixels.shape != self._shape:
                return None
            self._pixels[row] = pixels
            self._known[row] = True
        return self._pixels[rows]
