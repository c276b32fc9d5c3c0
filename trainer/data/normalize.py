"""The device's part for images, which stay uint8 through the workers and the copy."""

import math
import weakref
from collections import deque
from typing import Any

import torch
from timm.data import Mixup
from timm.data.mixup import mixup_target
from timm.data.random_erasing import RandomErasing
from torch import Tensor

from trainer.data.image_settings import ImageSettings
from trainer.errors import UsageError

_CACHED_VALUES = 1 << 17  # what a core's own cache holds, as floats


class Normalize:
    """For a batch of (images, labels): normalise uint8, and in training erase and mix."""

    def __init__(
        self, settings: ImageSettings, classes: int, device: torch.device, dtype: torch.dtype, *, training: bool
    ) -> None:
        self._mean, self._std = (
            255 * torch.tensor(values, device=device, dtype=dtype).view(-1, 1, 1)
            for values in (settings.mean, settings.std)
        )
        self._memory = _Recycled(dtype)
        self._cutout = settings.cutout if training else 0
        self._erase = self._mix = None
        if training and settings.reprob:
            self._erase = RandomErasing(settings.reprob, mode=settings.remode, device=device)
        if training and (settings.mixup or settings.cutmix):
            chances = {"prob": settings.mixup_prob, "switch_prob": settings.mixup_switch_prob}
            self._mix = _AnySizeMixup(settings.mixup, settings.cutmix, num_classes=classes, **chances)

    def __call__(self, batch: list[Tensor]) -> tuple[Tensor, Tensor]:
        images, labels = batch
        if images.dtype == torch.uint8:
            images = self._on_cpu(images) if images.is_cpu else torch.sub(images, self._mean).div_(self._std)
        if self._cutout:
            images = _cut_out(images, self._cutout)
        if self._erase:
            images = self._erase(images)
        return self._mix(images, labels) if self._mix else (images, labels)

    def _on_cpu(self, images: Tensor) -> Tensor:
        """The cost is in touching memory, so each part is done while it is cached.

        numpy keeps to one thread. torch's would wait for each other on cores that the workers are using.
        """
        result = self._memory.like(images)
        # Laid out as an image, they let the arithmetic be vectorised for channels-last too.
        mean, factor = (torch.empty_like(result[:1]).copy_(each).numpy() for each in (self._mean, 1 / self._std))
        source, target, count = images.numpy(), result.numpy(), max(1, _CACHED_VALUES // math.prod(images.shape[1:]))
        for first in range(0, len(images), count):
            part = target[first : first + count]
            part[...] = source[first : first + count]
            part -= mean
            part *= factor
        return result


class _Recycled:
    """Memory for batches, taken again once nothing refers to it. The system clears each fresh page, which is slow."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype, self._free = dtype, deque[Tensor](maxlen=2)

    def like(self, images: Tensor) -> Tensor:
        memory = self._free.pop() if self._free else None
        if memory is None or len(memory) < images.numel():
            memory = torch.empty(images.numel(), dtype=self._dtype)
        loan = memory[: images.numel()].numpy()  # It lives as long as any tensor that is made from it.
        weakref.finalize(loan, self._free.append, memory)
        return torch.from_numpy(loan).as_strided(images.shape, torch.empty_like(images, device="meta").stride())


def _cut_out(images: Tensor, side: int) -> Tensor:
    inside = []
    for length in images.shape[2:]:
        first = torch.randint(length, (len(images), 1), device=images.device) - side // 2
        places = torch.arange(length, device=images.device)
        inside.append((first <= places) & (places < first + side))
    return images.masked_fill_(inside[0][:, None, :, None] & inside[1][:, None, None, :], 0)


class NormalizeViews:
    """The same for a batch of (views, labels)."""

    def __init__(self, views: list[ImageSettings], device: torch.device, dtype: torch.dtype, *, training: bool) -> None:
        if training and any(view.mixup or view.cutmix for view in views):
            raise UsageError("--mixup and --cutmix do not apply to several views of a sample. Unset them.")
        self._each = [Normalize(view, 0, device, dtype, training=training) for view in views]

    def __call__(self, batch: list[Any]) -> tuple[list[Tensor], Tensor]:
        views, labels = batch
        return [finish([view, labels])[0] for finish, view in zip(self._each, views, strict=True)], labels


class _AnySizeMixup(Mixup):
    """timm insists on an even batch, though the middle image of an odd one simply mixes with itself."""

    def __call__(self, x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        share = self._mix_batch(x)
        return x, mixup_target(target, self.num_classes, share).to(x.dtype)  # The loss does the smoothing.
