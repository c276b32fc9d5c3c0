"""Normalising, erasing and mixing on the device. Images stay uint8 in the workers and during the copy."""

import math
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from timm.data import Mixup
from timm.data.mixup import mixup_target
from timm.data.random_erasing import RandomErasing
from torch import Tensor

from trainer.core.devices import is_asynchronous
from trainer.core.errors import UsageError
from trainer.reporting.log import Media
from trainer.tasks.vision.settings import ImageSettings, PreprocessingSettings

_CACHED_VALUES = 1 << 17  # the number of floats that fit in one core's cache
_PREVIEW_IMAGES = 32
_PREVIEW_SIDE = 112


class Normalize:
    """For a batch of (images, labels): normalise uint8, and in training erase and mix."""

    def __init__(
        self, settings: ImageSettings, classes: int | None, device: torch.device, dtype: torch.dtype, *, training: bool
    ) -> None:
        """`classes` is None if each label is a row of numbers."""
        self._has_rows = classes is None
        self._mean, self._std = (
            255 * torch.tensor(values, device=device, dtype=dtype).view(-1, 1, 1)
            for values in (settings.mean, settings.std)
        )
        self._is_asynchronous = is_asynchronous(device)
        self._memory = _MemoryPool(dtype)
        self._cutout = settings.cutout if training else 0
        self._erase = self._mix = None
        if training and settings.reprob:
            self._erase = RandomErasing(settings.reprob, mode=settings.remode, device=device)
        if training and (settings.mixup or settings.cutmix):
            chances = {"prob": settings.mixup_prob, "switch_prob": settings.mixup_switch_prob}
            self._mix = _AnySizeMixup(settings.mixup, settings.cutmix, num_classes=classes, **chances)

    def __call__(self, batch: list[Tensor]) -> tuple[Tensor, Tensor]:
        images, labels = batch
        if self._has_rows and isinstance(labels, list):  # torch collates lists into a tensor for each place.
            labels = torch.stack(labels, dim=1)
        if images.dtype == torch.uint8:
            images = torch.sub(images, self._mean).div_(self._std) if self._is_asynchronous else self._on_cpu(images)
        if self._cutout:
            images = _cut_out(images, self._cutout)
        if self._erase:
            images = self._erase(images)
        return self._mix(images, labels) if self._mix else (images, labels)

    def _on_cpu(self, images: Tensor) -> Tensor:
        """Normalise in chunks that fit in the CPU's cache, because memory traffic is the main cost.

        It uses numpy, which keeps to one thread. torch's threads would wait for cores that the workers are using.
        """
        result = self._memory.like(images)
        # With the statistics laid out like an image, the arithmetic is vectorised for channels-last too.
        mean, factor = (torch.empty_like(result[:1]).copy_(each).numpy() for each in (self._mean, 1 / self._std))
        source, target = images.numpy(), result.numpy()
        count = max(1, _CACHED_VALUES // math.prod(images.shape[1:]))
        for first in range(0, len(images), count):
            part = target[first : first + count]
            part[...] = source[first : first + count]
            part -= mean
            part *= factor
        return result


class _MemoryPool:
    """Reuses a batch's memory once nothing refers to it. Fresh memory is slow, as the system clears each page."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._free = deque[Tensor](maxlen=2)

    def like(self, images: Tensor) -> Tensor:
        memory = self._free.pop() if self._free else None
        if memory is None or len(memory) < images.numel():
            memory = torch.empty(images.numel(), dtype=self._dtype)
        array = memory[: images.numel()].numpy()  # The array lives as long as any tensor that is made from it.
        weakref.finalize(array, self._free.append, memory)
        return torch.from_numpy(array).as_strided(images.shape, torch.empty_like(images, device="meta").stride())


def _cut_out(images: Tensor, side: int) -> Tensor:
    inside = []
    for length in images.shape[2:]:
        first = torch.randint(length, (len(images), 1), device=images.device) - side // 2
        places = torch.arange(length, device=images.device)
        inside.append((first <= places) & (places < first + side))
    return images.masked_fill_(inside[0][:, None, :, None] & inside[1][:, None, None, :], 0)


class NormalizeViews:
    """Applies `Normalize` to each view in a batch of (views, labels)."""

    def __init__(self, views: list[ImageSettings], device: torch.device, dtype: torch.dtype, *, training: bool) -> None:
        if training and any(view.mixup or view.cutmix for view in views):
            raise UsageError("--mixup and --cutmix do not apply to several views of a sample. Unset them.")
        self._normalizers = [Normalize(view, 0, device, dtype, training=training) for view in views]

    def __call__(self, batch: list[Any]) -> tuple[list[Tensor], Tensor]:
        views, labels = batch
        return [normalize([view, labels])[0] for normalize, view in zip(self._normalizers, views, strict=True)], labels


class _AnySizeMixup(Mixup):
    """Mixup for any batch size. timm insists on an even one, but the middle image can simply mix with itself."""

    def __call__(self, x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        share = self._mix_batch(x)
        if self.num_classes is None:  # What is not known of either image is NaN, and stays so in their mix.
            return x, target if share == 1 else share * target.to(x.dtype) + (1 - share) * target.flip(0).to(x.dtype)
        return x, mixup_target(target, self.num_classes, share).to(x.dtype)  # The loss does the smoothing.


class Preview:
    """Wraps a loader's `on_device` function, and logs an image grid of the run's first batch."""

    def __init__(self, normalize: Callable[[Any], Any], settings: PreprocessingSettings, media: Media) -> None:
        self._normalize = normalize
        self._settings = settings
        self._media = media
        self._shown = False

    def __call__(self, batch: Any) -> Any:
        batch = self._normalize(batch)
        if not self._shown and self._media.folder:
            self._shown = True
            has_views = isinstance(batch[0], list)
            name = "augmented training views" if has_views else "augmented training images"
            if not any(self._media.folder.glob(f"{name}/step-*")):  # A resumed run has logged it already.
                self._show(name, batch[0] if has_views else [batch[0]])
        return batch

    def _show(self, name: str, views: list[torch.Tensor]) -> None:
        mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (self._settings.mean, self._settings.std))
        if views[0].ndim == 4 and len(views[0]) and {view.shape[1] for view in views} <= {len(mean), 3}:
            side = min(_PREVIEW_SIDE, views[0].shape[-1])
            count = _PREVIEW_IMAGES // len(views)
            small = [F.interpolate(view[:count].float().cpu(), (side, side), mode="area") for view in views]
            self._media.images(name, 0, (torch.stack(small, dim=1).flatten(0, 1) * std + mean).clamp(0, 1))
