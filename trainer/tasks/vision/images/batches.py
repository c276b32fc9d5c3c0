"""What a loader worker does for images: it turns a micro-batch's indices into cropped and augmented uint8 pixels."""

import copy
import math
import mmap
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from PIL import Image, ImageFilter
from timm.data import DEFAULT_CROP_PCT
from timm.data.transforms_factory import transforms_imagenet_eval, transforms_imagenet_train
from torch.utils.data import default_collate
from torchvision.transforms import InterpolationMode, RandomGrayscale, TrivialAugmentWide

from trainer.core.errors import UsageError
from trainer.data.fetching import Allocate, BatchDataset
from trainer.data.order import Fetched, Job
from trainer.data.sources.iterated import is_iterable
from trainer.tasks.vision.images.crops import copy_flipped, random_box, resize, shift, shorten_for_evaluation
from trainer.tasks.vision.images.decode import BadImageError, as_picture, as_pixels
from trainer.tasks.vision.settings import ImageSettings
from trainer.tasks.vision.sources.image_set import ImageSet, Pixels, Store
from trainer.tasks.vision.sources.sharded_images import ShardedImages

_THUMBNAIL_SIDE = 160

CropWriter = Callable[[np.ndarray, int], None]
"""Crops images of one size, and writes them into a micro-batch starting at the given position."""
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
        self.sample_name = getattr(images, "sample_name", str)
        self.shards = images.shards if isinstance(images, ShardedImages) else None
        self.iterable = images if is_iterable(images) else None
        self._has_views = isinstance(settings, list)
        self._channels_last = channels_last
        self._skip_bad = skip_bad
        view_settings = settings if isinstance(settings, list) else [settings]
        self._views_by_size = [_views_by_size(view, training) for view in view_settings]
        self._channels = view_settings[0].in_chans or 3
        self._cache = PixelCache.if_tiny(images.store, self._channels) if isinstance(images, ImageSet) else None

    def __len__(self) -> int:
        return len(self.images)

    def _empty_images(self, allocate: Allocate, count: int, side: int) -> torch.Tensor:
        memory = allocate(count * self._channels * side * side)
        if self._channels_last:
            return memory.view(count, side, side, self._channels).permute(0, 3, 1, 2)
        return memory.view(count, self._channels, side, side)

    def fetch(self, job: Job, allocate: Allocate) -> Fetched:
        step, length = job.position or (-1, 1)  # A pass outside training takes the last size.
        indices = job.indices
        views = [by_size[max(-1, len(by_size) * step // length)] for by_size in self._views_by_size]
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
        image, label = images[index]
        return as_pixels(image, self._channels), label


def _views_by_size(settings: ImageSettings, training: bool) -> list["_View"]:
    """One view for each image size that the run goes through, in order."""
    kind = _RandomView if training and not settings.no_aug else _CentreView
    return [kind(_resized(settings, side)) for side in (training and settings.train_img_size) or [0]]


def _resized(settings: ImageSettings, side: int) -> ImageSettings:
    changed = copy.copy(settings)
    changed.img_size = side or settings.img_size
    return changed


class _View(ABC):
    least_side = 0
    """A photo may be reduced to this short side and still give every crop at full detail. 0 means never reduce."""
    policy: Callable[[Image.Image], Image.Image] | None = None

    def __init__(self, settings: ImageSettings) -> None:
        assert settings.img_size and settings.mean and settings.in_chans and settings.interpolation
        self.size = settings.img_size
        self._settings = settings
        self._interpolation = settings.interpolation
        self._timm_options: dict[str, Any] = {
            "img_size": settings.img_size,
            "interpolation": settings.interpolation,
            "mean": settings.mean * (settings.in_chans // len(settings.mean)),  # the colour of any border
            "use_prefetcher": True,
        }

    @abstractmethod
    def crop_writer(self, batch: np.ndarray) -> CropWriter:
        """Draw the micro-batch's random numbers, and return the function that writes crops into `batch`."""


class _CentreView(_View):
    """Uses timm's own evaluation transform, so that metrics equal timm's to the last digit."""

    def __init__(self, settings: ImageSettings) -> None:
        super().__init__(settings)
        shape: dict[str, Any] = {"crop_pct": settings.crop_pct, "crop_mode": settings.crop_mode}
        self._transform = transforms_imagenet_eval(**shape, **self._timm_options)
        self._resized_side = math.floor(self.size / (settings.crop_pct or DEFAULT_CROP_PCT))

    def crop_writer(self, batch: np.ndarray) -> CropWriter:
        def write(pixels: np.ndarray, first: int) -> None:
            if self._settings.crop_pct != 1 or pixels.shape[1:] != batch.shape[1:]:
                pixels = np.stack([self._crop(each) for each in pixels]).transpose(0, 2, 3, 1)
            batch[first : first + len(pixels)] = pixels

        return write

    def _crop(self, image: np.ndarray) -> torch.Tensor:
        crop_mode = self._settings.crop_mode or "center"
        image = shorten_for_evaluation(image, self._resized_side, self.size, crop_mode, self._interpolation)
        return self._transform(as_picture(image))


class _RandomView(_View):
    def __init__(self, settings: ImageSettings) -> None:
        super().__init__(settings)
        self.least_side = self.size
        if settings.crop_padding is None:
            assert settings.scale and settings.ratio
            narrowest = settings.scale[0] * min(settings.ratio[0], 1 / settings.ratio[1])
            self.least_side = math.ceil(self.size / min(1, math.sqrt(narrowest)))
        # Unless forced, timm drops colour jitter when a policy is set, even if jitter was asked for.
        colour: dict[str, Any] = {"color_jitter": settings.color_jitter or None, "force_color_jitter": True}
        aa = None if settings.aa == "trivial" else settings.aa
        try:
            _, policy, _ = transforms_imagenet_train(auto_augment=aa, separate=True, **colour, **self._timm_options)
        except (AssertionError, ValueError) as error:
            raise UsageError(f"--aa is {settings.aa}, which is not one of timm's policies: {error}") from error
        if settings.aa == "trivial":
            policy.transforms.insert(0, TrivialAugmentWide(interpolation=InterpolationMode(self._interpolation)))
        if settings.grayscale_prob:
            policy.transforms.append(RandomGrayscale(settings.grayscale_prob))
        if settings.gaussian_blur_prob:
            policy.transforms.append(partial(_blur, settings.gaussian_blur_prob))
        self.policy = policy if policy.transforms else None

    def crop_writer(self, batch: np.ndarray) -> CropWriter:
        settings = self._settings
        size = self.size
        rng = random.Random(random.getrandbits(64))
        shifts = np.random.random_sample((len(batch), 2))
        flips = np.random.random_sample((len(batch), 2)) < np.array([settings.vflip, settings.hflip])

        def write_resized_crops(pixels: np.ndarray, first: int) -> None:
            assert settings.scale and settings.ratio
            for place, image in enumerate(pixels, first):
                top, left, rows, columns = random_box(len(image), image.shape[1], settings.scale, settings.ratio, rng)
                crop = resize(image[None, top : top + rows, left : left + columns], size, size, self._interpolation)
                copy_flipped(batch[place : place + 1], crop, *flips[place].tolist())

        def write_shifted(pixels: np.ndarray, first: int) -> None:
            places = slice(first, first + len(pixels))
            crops = shift(pixels, size, settings.crop_padding or 0, shifts[places], self._interpolation)
            for axis, chosen in enumerate(flips[places].T, 1):
                crops[chosen] = np.flip(crops[chosen], axis)
            batch[places] = crops

        return write_resized_crops if settings.crop_padding is None else write_shifted


def _blur(chance: float, picture: Image.Image) -> Image.Image:
    """Pillow's blur is much faster than torchvision's, and needs no kernel that fits in the image."""
    return picture.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2))) if random.random() < chance else picture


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
        self._store, self._shape = store, shape
        if isinstance(store, Pixels) and store.array.shape[1:] == shape:
            self._is_cached = np.ones(len(store), bool)
            self._pixels = store.array
            return
        memory = np.frombuffer(mmap.mmap(-1, len(store) * (1 + math.prod(shape))), np.uint8)
        self._is_cached = memory[: len(store)].view(bool)
        self._pixels = memory[len(store) :].reshape(-1, *shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._store, self._shape)

    @classmethod
    def if_tiny(cls, store: Store, channels: int) -> Self | None:
        shape = tiny_shape(store, channels)
        return cls(store, shape) if shape and len(store) * math.prod(shape) <= _MAX_CACHE_BYTES else None

    def take(self, rows: Sequence[int] | np.ndarray) -> np.ndarray | None:
        """Those images as one array; or None, if any is unreadable or of another size."""
        for row in np.asarray(rows)[~self._is_cached[rows]].tolist():
            try:
                pixels = self._store.pixels(row, self._shape[-1])
            except BadImageError:
                return None
            if pixels.shape != self._shape:
                return None
            self._pixels[row] = pixels
            self._is_cached[row] = True
        return self._pixels[rows]
