"""Images stay uint8 through the workers and the copy, and become floats on the device."""

from collections.abc import Callable
from typing import Any

import torch
from PIL import Image
from timm.data import Mixup, str_to_interp_mode
from timm.data.mixup import mixup_target
from timm.data.random_erasing import RandomErasing
from timm.data.transforms_factory import transforms_imagenet_eval, transforms_imagenet_train
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms import RandomCrop, Resize

from trainer.data.image_settings import ImageSettings
from trainer.errors import UsageError


class Cropped(Dataset):
    """A dataset of (Pillow image, label) as (uint8 tensor, label): augmented, or cropped for evaluation.

    Given a list of settings, it gives a list of views: one decoded image, augmented by each in turn.
    """

    def __init__(self, images: Any, settings: ImageSettings | list[ImageSettings], *, training: bool) -> None:
        self.images = images
        self.sample_name = getattr(images, "sample_name", str)
        self._several = isinstance(settings, list)
        views = settings if isinstance(settings, list) else [settings]
        self._mode = "L" if views[0].in_chans == 1 else "RGB"
        self._transforms = [_image_transform(view, augment=training and not view.no_aug) for view in views]

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor | list[Tensor], int]:
        image, label = self.images[index]
        image = image if image.mode == self._mode else image.convert(self._mode)
        views = [transform(image) for transform in self._transforms]
        return views if self._several else views[0], label


def _image_transform(settings: ImageSettings, augment: bool) -> Callable[[Image.Image], Tensor]:
    assert settings.img_size and settings.mean and settings.in_chans
    shared: dict[str, Any] = {
        "img_size": settings.img_size,
        "interpolation": settings.interpolation,
        "mean": settings.mean * (settings.in_chans // len(settings.mean)),  # the colour of any border
        "normalize": False,
    }
    if not augment:
        return transforms_imagenet_eval(crop_pct=settings.crop_pct, crop_mode=settings.crop_mode, **shared)
    same_names = {name: getattr(settings, name) for name in ("scale", "ratio", "hflip", "vflip")}
    # timm drops the jitter beside a policy, even when it was asked for.
    jitter: dict[str, Any] = {"color_jitter": settings.color_jitter or None, "force_color_jitter": True}
    try:
        steps = transforms_imagenet_train(auto_augment=settings.aa, **same_names, **jitter, **shared)
    except (AssertionError, ValueError) as error:
        raise UsageError(f"--aa is {settings.aa}, which is not one of timm's policies: {error}") from error
    if settings.crop_padding is not None:
        resize = Resize(settings.img_size, str_to_interp_mode(settings.interpolation))
        steps.transforms[:1] = resize, RandomCrop(settings.img_size, settings.crop_padding, padding_mode="reflect")
    return steps


class Normalize:
    """The device's part for a batch of (images, labels): normalise uint8, and in training erase and mix."""

    def __init__(
        self, settings: ImageSettings, classes: int, device: torch.device, dtype: torch.dtype, *, training: bool
    ) -> None:
        self._mean, self._std = (
            255 * torch.tensor(values, device=device, dtype=dtype).view(-1, 1, 1)
            for values in (settings.mean, settings.std)
        )
        self._erase = self._mix = None
        if training and settings.reprob:
            self._erase = RandomErasing(settings.reprob, mode=settings.remode, device=device)
        if training and (settings.mixup or settings.cutmix):
            chances = {"prob": settings.mixup_prob, "switch_prob": settings.mixup_switch_prob}
            self._mix = _AnySizeMixup(settings.mixup, settings.cutmix, num_classes=classes, **chances)

    def __call__(self, batch: list[Tensor]) -> tuple[Tensor, Tensor]:
        images, labels = batch
        if images.dtype == torch.uint8:
            images = torch.sub(images, self._mean).div_(self._std)
        if self._erase:
            images = self._erase(images)
        return self._mix(images, labels) if self._mix else (images, labels)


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
