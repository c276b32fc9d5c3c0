"""The geometry of training images. Pixels are uint8 arrays of (images, height, width, channels)."""

import math
from collections.abc import Sequence
from random import Random

import numpy as np
import torch
import torch.nn.functional as F
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from trainer.data.decode import as_picture, as_pixels


def random_box(
    height: int, width: int, scale: Sequence[float], ratio: Sequence[float], random: Random
) -> tuple[int, int, int, int]:
    """Top, left, height and width, distributed as by torchvision's RandomResizedCrop, in a tenth of its time."""
    for _ in range(10):
        area = height * width * random.uniform(*scale)
        aspect = math.exp(random.uniform(math.log(ratio[0]), math.log(ratio[1])))
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            break
    else:  # the largest centred box of an allowed shape
        rows, columns = max(1, min(height, round(width / ratio[0]))), max(1, min(width, round(height * ratio[1])))
        return (height - rows) // 2, (width - columns) // 2, rows, columns
    return int(random.random() * (height - rows + 1)), int(random.random() * (width - columns + 1)), rows, columns


def resize(pixels: np.ndarray, height: int, width: int, interpolation: str) -> np.ndarray:
    """With antialiasing."""
    if pixels.shape[1:3] == (height, width):
        return pixels
    if interpolation not in ("bilinear", "bicubic"):
        resample = Image.Resampling[interpolation.upper()]
        return np.stack([as_pixels(as_picture(each).resize((width, height), resample), None) for each in pixels])
    # On dense channels-last uint8, torch's filter is several times as fast as Pillow's, and differs only in rounding.
    return _as_array(F.interpolate(_as_tensor(pixels.copy()), (height, width), mode=interpolation, antialias=True))


def shift(pixels: np.ndarray, size: int, padding: int, draws: np.ndarray, interpolation: str) -> np.ndarray:
    """Squares from the images with a mirrored border. `draws` holds two numbers from 0 to 1 for each."""
    height, width = (side * size // min(pixels.shape[1:3]) for side in pixels.shape[1:3])
    border = (0, 0), (padding, padding), (padding, padding), (0, 0)
    padded = np.pad(resize(pixels, height, width, interpolation), border, mode="reflect")
    windows = sliding_window_view(padded, (size, size, pixels.shape[3]), axis=(1, 2, 3))
    top, left = (draws * windows.shape[1:3]).astype(int).T
    return windows[np.arange(len(pixels)), top, left, 0]


def copy_flipped(target: np.ndarray, pixels: np.ndarray, vertical: bool, horizontal: bool) -> None:
    """Into planes, numpy flips for free as it copies. Into channels-last, it would move three bytes at a time."""
    if horizontal and target.flags.c_contiguous:
        pixels = _as_array(_as_tensor(np.require(pixels, requirements="W")).flip(3))
    elif horizontal:
        pixels = pixels[:, :, ::-1]
    target[...] = pixels[:, ::-1] if vertical else pixels


def _as_tensor(pixels: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(pixels.transpose(0, 3, 1, 2))


def _as_array(images: torch.Tensor) -> np.ndarray:
    return images.numpy().transpose(0, 2, 3, 1)
