"""What a loader worker does for images: it turns a micro-batch's indices into cropped and augmented uint8 pixels."""

import math
import mmap
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch.utils.data import default_collate

from trainer.core.rows import name_of_sample
from trainer.data.fetching import Allocate, BatchDataset, name_sample
from trainer.data.order import Fetched, Job
from trainer.data.placing import Placer
from trainer.data.sources.iterated import is_iterable
from trainer.tasks.vision.images.decode import BadImageError, as_picture, as_pixels
from trainer.tasks.vision.images.resident import ResidentImages
from trainer.tasks.vision.images.views import views_at, views_by_size
from trainer.tasks.vision.settings import ImageSettings
from trainer.tasks.vision.sources.image_set import ImageSet, Pixels, Store
from trainer.tasks.vision.sources.sharded_images import ShardedImages

_THUMBNAIL_SIDE = 160

TINY_SIDE = 64
_MAX_CACHE_BYTES = 2 << 30


class ImageBatches(BatchDataset):
    """A dataset of (Pillow image, label) as batches of (uint8 images, labels).

    Given a list of settings, it gives a list of views: each image is decoded once, and augmented by each in turn.
    """

    def __init__(
        self,
        images: Any,
        settings: ImageSettings | list[ImageSettings],
        *,
        training: bool,
        channels_last: bool,
        skip_bad: bool,
    ) -> None:
        self.images = images
        self.sample_name = partial(name_of_sample, images)
        self.shards = images.shards if isinstance(images, ShardedImages) else None
        self.iterable = images if is_iterable(images) else None
        self._has_views = isinstance(settings, list)
        self._channels_last = channels_last
        self._skip_bad = skip_bad
        view_settings = settings if isinstance(settings, list) else [settings]
        self._views_by_size = [views_by_size(view, training) for view in view_settings]
        self._channels = view_settings[0].in_chans or 3
        self._cache = PixelCache.if_tiny(images.store, self._channels) if isinstance(images, ImageSet) else None

    def __len__(self) -> int:
        return len(self.images)

    def resident(self, placer: Placer, workers: int) -> ResidentImages | None:
        if not self._cache:
            return None
        shape, take = self._cache.shape, self._cache.take
        images = ResidentImages(self.images, shape, take, self._views_by_size, self._has_views, placer, workers)
        return images if images.is_possible() else None

    def _empty_images(self, allocate: Allocate, count: int, side: int) -> torch.Tensor:
        memory = allocate(count * self._channels * side * side)
        if self._channels_last:
            return memory.view(count, side, side, self._channels).permute(0, 3, 1, 2)
        return memory.view(count, self._channels, side, side)

    def fetch(self, job: Job, allocate: Allocate) -> Fetched:
        indices = job.indices
        views = views_at(job, self._views_by_size)
        sides = [view.least_side for view in views]
        outputs = [self._empty_images(allocate, len(indices), view.size) for view in views]
        slots = [output.numpy().transpose(0, 2, 3, 1) for output in outputs]
        writers = [view.crop_writer(slot) for view, slot in zip(views, slots, strict=True)]

        # Both branches give the same pixels, so a batch does not depend on which of its images were cached.
        labels: list[Any] = []
        dropped: dict[int, BadImageError] = {}
        taken: Any = self.images.take(indices) if self.shards else job.samples
        images, places = (taken, list(range(len(indices)))) if taken else (self.images, indices)
        if (stacked := self._as_one_array(images, places)) is not None:
            for write in writers:
                write(stacked, 0)
            labels = images.targets_of(places)
        else:
            for index, place in zip(indices, places, strict=True):
                try:
                    pixels, label = self._read(images, place, max(sides) if all(sides) else None)
                except BadImageError as error:
                    if not self._skip_bad:
                        raise
                    dropped[index] = error
                    continue
                for write in writers:
                    write(pixels[None], len(labels))
                labels.append(label)

        for view, slot in zip(views, slots, strict=True):
            for place in range(len(labels)) if view.policy else ():
                slot[place] = as_pixels(view.policy(as_picture(slot[place])), None)  # type: ignore[misc]
        kept = [output[: len(labels)] for output in outputs]
        targets = default_collate(labels) if labels else torch.empty(0, dtype=torch.long)
        survivors = [index for index in indices if index not in dropped] if dropped else ()
        return Fetched([kept if self._has_views else kept[0], targets], len(labels), list(dropped.values()), survivors)

    def _as_one_array(self, images: Any, places: list[int]) -> np.ndarray | None:
        """Tiny images of one size are cropped together. They come from the cache, or from the shards of a raw pack."""
        if not self.shards:
            return self._cache.take(images.rows[places]) if self._cache else None
        contents = list(map(images.store.read, places))
        shape, *others = {getattr(content, "shape", ()) for content in contents}
        is_tiny = not others and shape[2:] == (self._channels,) and max(shape) <= TINY_SIDE
        return np.stack(contents) if is_tiny else None

    def thumbnail(self, index: int) -> Image.Image:
        picture = as_picture(self._read(self.images, index, _THUMBNAIL_SIDE)[0])
        picture.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
        return picture

    def _read(self, images: Any, index: int, least_side: int | None) -> tuple[np.ndarray, Any]:
        if isinstance(images, ImageSet):
            least_side = None if self._cache else least_side
            pixels = images.store.pixels(int(images.rows[index]), self._channels, least_side)
            return pixels, images.targets_of([index])[0]
        try:
            image, label = images[index]
        except Exception as error:
            name_sample(error, images, index)
            raise
        return as_pixels(image, self._channels), label


def tiny_shape(store: Store, channels: int | None) -> tuple[int, ...] | None:
    """The images' shape, if a few samples from across the store all share it and it is tiny. Otherwise None."""
    shapes = set()
    for row in range(0, len(store), max(1, len(store) // 4)):
        with suppress(BadImageError):
            shapes.add(store.pixels(row, channels).shape)
            if len(shapes) > 1 or max(next(iter(shapes))) > TINY_SIDE:
                return None
    return next(iter(shapes), None)


class PixelCache:
    """Caches each image's pixels when it is first decoded, in memory that forked workers share."""

    def __init__(self, store: Store, shape: tuple[int, ...]) -> None:
        self._store, self.shape = store, shape
        if isinstance(store, Pixels) and store.array.shape[1:] == shape:
            self._is_cached = np.ones(len(store), bool)
            self._pixels = store.array
            return
        memory = np.frombuffer(mmap.mmap(-1, len(store) * (1 + math.prod(shape))), np.uint8)
        self._is_cached = memory[: len(store)].view(bool)
        self._pixels = memory[len(store) :].reshape(-1, *shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._store, self.shape)

    @classmethod
    def if_tiny(cls, store: Store, channels: int) -> Self | None:
        shape = tiny_shape(store, channels)
        return cls(store, shape) if shape and len(store) * math.prod(shape) <= _MAX_CACHE_BYTES else None

    def take(self, rows: Sequence[int] | np.ndarray) -> np.ndarray | None:
        """Those images as one array; or None, if any is unreadable or of another size."""
        for row in np.asarray(rows)[~self._is_cached[rows]].tolist():
            try:
                pixels = self._store.pixels(row, self.shape[-1])
            except BadImageError:
                return None
            if pixels.shape != self.shape:
                return None
            self._pixels[row] = pixels
            self._is_cached[row] = True
        return self._pixels[rows]
