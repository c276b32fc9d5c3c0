"""How one view of an image is cut out: at the centre for an evaluation, and at random for training."""

import copy
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageFilter
from timm.data import DEFAULT_CROP_PCT
from timm.data.transforms_factory import transforms_imagenet_eval, transforms_imagenet_train
from torchvision.transforms import InterpolationMode, RandomGrayscale, TrivialAugmentWide

from trainer.core.errors import UsageError
from trainer.data.order import Job
from trainer.tasks.vision.images.crops import copy_flipped, random_box, resize, shift, shorten_for_evaluation
from trainer.tasks.vision.images.decode import as_picture
from trainer.tasks.vision.settings import ImageSettings

CropWriter = Callable[[np.ndarray, int], None]
"""Crops images of one size, and writes them into a micro-batch starting at the given position."""


def views_by_size(settings: ImageSettings, training: bool) -> list["View"]:
    """One view for each image size that the run goes through, in order."""
    kind = RandomView if training and not settings.no_aug else CentreView
    return [kind(_resized(settings, side)) for side in (training and settings.train_img_size) or [0]]


def views_at(job: Job, by_size: list[list["View"]]) -> list["View"]:
    step, length = job.position or (-1, 1)  # A pass outside training takes the last size.
    return [views[max(-1, len(views) * step // length)] for views in by_size]


def _resized(settings: ImageSettings, side: int) -> ImageSettings:
    changed = copy.copy(settings)
    changed.img_size = side or settings.img_size
    return changed


class View(ABC):
    least_side = 0
    """A photo may be reduced to this short side and still give every crop at full detail. 0 means never reduce."""
    policy: Callable[[Image.Image], Image.Image] | None = None

    def __init__(self, settings: ImageSettings) -> None:
        assert settings.img_size and settings.mean and settings.in_chans and settings.interpolation
        self.size = settings.img_size
        self.settings = settings
        self.interpolation = settings.interpolation
        self._timm_options: dict[str, Any] = {
            "img_size": settings.img_size,
            "interpolation": settings.interpolation,
            "mean": settings.mean * (settings.in_chans // len(settings.mean)),  # the colour of any border
            "use_prefetcher": True,
        }

    @abstractmethod
    def crop_writer(self, batch: np.ndarray) -> CropWriter:
        """Draw the micro-batch's random numbers, and return the function that writes crops into `batch`."""


class CentreView(View):
    """Uses timm's own evaluation transform, so that metrics equal timm's to the last digit."""

    def __init__(self, settings: ImageSettings) -> None:
        super().__init__(settings)
        shape: dict[str, Any] = {"crop_pct": settings.crop_pct, "crop_mode": settings.crop_mode}
        self._transform = transforms_imagenet_eval(**shape, **self._timm_options)
        self._resized_side = math.floor(self.size / (settings.crop_pct or DEFAULT_CROP_PCT))

    def crop_writer(self, batch: np.ndarray) -> CropWriter:
        def write(pixels: np.ndarray, first: int) -> None:
            if self.settings.crop_pct != 1 or pixels.shape[1:] != batch.shape[1:]:
                pixels = np.stack([self._crop(each) for each in pixels]).transpose(0, 2, 3, 1)
            batch[first : first + len(pixels)] = pixels

        return write

    def _crop(self, image: np.ndarray) -> torch.Tensor:
        crop_mode = self.settings.crop_mode or "center"
        image = shorten_for_evaluation(image, self._resized_side, self.size, crop_mode, self.interpolation)
        return self._transform(as_picture(image))


class RandomView(View):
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
            policy.transforms.insert(0, TrivialAugmentWide(interpolation=InterpolationMode(self.interpolation)))
        if settings.grayscale_prob:
            policy.transforms.append(RandomGrayscale(settings.grayscale_prob))
        if settings.gaussian_blur_prob:
            policy.transforms.append(partial(_blur, settings.gaussian_blur_prob))
        self.policy = policy if policy.transforms else None

    def draw(self, count: int) -> tuple[random.Random, np.ndarray, np.ndarray]:
        """For that many images: the generator of their boxes, and by axis their shifts and whether they are flipped."""
        rng = random.Random(random.getrandbits(64))
        shifts = np.random.random_sample((count, 2))
        return rng, shifts, np.random.random_sample((count, 2)) < np.array([self.settings.vflip, self.settings.hflip])

    def crop_writer(self, batch: np.ndarray) -> CropWriter:
        settings = self.settings
        size = self.size
        rng, shifts, flips = self.draw(len(batch))

        def write_resized_crops(pixels: np.ndarray, first: int) -> None:
            assert settings.scale and settings.ratio
            for place, image in enumerate(pixels, first):
                top, left, rows, columns = random_box(len(image), image.shape[1], settings.scale, settings.ratio, rng)
                crop = resize(image[None, top : top + rows, left : left + columns], size, size, self.interpolation)
                copy_flipped(batch[place : place + 1], crop, *flips[place].tolist())

        def write_shifted(pixels: np.ndarray, first: int) -> None:
            places = slice(first, first + len(pixels))
            crops = shift(pixels, size, settings.crop_padding or 0, shifts[places], self.interpolation)
            for axis, chosen in enumerate(flips[places].T, 1):
                crops[chosen] = np.flip(crops[chosen], axis)
            batch[places] = crops

        return write_resized_crops if settings.crop_padding is None else write_shifted


def _blur(chance: float, picture: Image.Image) -> Image.Image:
    """Pillow's blur is much faster than torchvision's, and needs no kernel that fits in the image."""
    return picture.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2))) if random.random() < chance else picture
