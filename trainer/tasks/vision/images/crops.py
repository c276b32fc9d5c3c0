"""The geometry of crops. Pixels are uint8 arrays of (images, height, width, channels)."""

import math
from collections.abc import Sequence
from random import Random

import numpy as np
import torch
import torch.nn.functional as F
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from trainer.tasks.vision.images.decode import as_picture, as_pixels

_LONGEST_ASPECT_RATIO = 100
"""An image that is more elongated is never enlarged whole: 20000×1 would become 5120000×256."""
_FILTER_REACH = 4
"""When enlarging, no filter reads more pixels than this on either side."""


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
    """Resize a batch of images, with antialiasing."""
    if pixels.shape[1:3] == (height, width):
        return pixels
    if interpolation not in ("bilinear", "bicubic"):
        return np.stack([_resize_with_pillow(each, height, width, interpolation) for each in pixels])
    # On dense channels-last uint8, torch's filter is several times as fast as Pillow's, and differs only in rounding.
    return _as_array(F.interpolate(_as_tensor(pixels.copy()), (height, width), mode=interpolation, antialias=True))


def shift(pixels: np.ndarray, size: int, padding: int, draws: np.ndarray, interpolation: str) -> np.ndarray:
    """Crop a square from each image after reflect padding. `draws` places it, by two numbers from 0 to 1 an image."""
    height, width = (side * size // min(pixels.shape[1:3]) for side in pixels.shape[1:3])
    if _is_elongated(*pixels.shape[1:3]) and height > pixels.shape[1]:
        corners = (draws * (np.array([height, width]) + 2 * padding - size + 1)).astype(int) - padding
        crops = (
            _enlarged_window(image, (height, width), corner, (size, size), interpolation)
            for image, corner in zip(pixels, corners.tolist(), strict=True)
        )
        return np.stack(list(crops))
    border = (0, 0), (padding, padding), (padding, padding), (0, 0)
    padded = np.pad(resize(pixels, height, width, interpolation), border, mode="reflect")
    windows = sliding_window_view(padded, (size, size, pixels.shape[3]), axis=(1, 2, 3))
    top, left = (draws * windows.shape[1:3]).astype(int).T
    return windows[np.arange(len(pixels)), top, left, 0]


def resizing_weights(length: int, size: int, interpolation: str) -> torch.Tensor:
    """The float64 matrix of (size, length) by which `resize` multiplies one axis, before it rounds half up.

    On uint8, torch's filter has weights of 16 bits, with as many of those after the point as the largest allows.
    """
    unit_rows = torch.eye(length, dtype=torch.float64, device="cpu")[None, None]
    weights = F.interpolate(unit_rows, (length, size), mode=interpolation, antialias=True)[0, 0].T
    largest = weights.max().item()
    scale = next((2**bits for bits in range(22) if int(0.5 + largest * 2 ** (bits + 1)) >= 2**15), 2**22)
    return (weights * scale + weights.sign() / 2).trunc() / scale


def shorten_for_evaluation(image: np.ndarray, side: int, size: int, crop_mode: str, interpolation: str) -> np.ndarray:
    """Do the resizing of timm's evaluation transform where timm's own would fail or run out of memory.

    timm resizes to `side`, and then crops a square of `size`. An image of any ordinary shape is returned as it is.
    """
    height, width = image.shape[:2]
    short, long = sorted((height, width))
    if crop_mode == "center" and _is_elongated(height, width) and short < side:
        length = long * side // short
        kept = side + size
        start = round((length - size) / 2) - round((kept - size) / 2)  # The centre crop then takes the same pixels.
        if height == short:
            return _enlarged_window(image, (side, length), (0, start), (side, kept), interpolation)
        return _enlarged_window(image, (length, side), (start, 0), (kept, side), interpolation)
    if crop_mode == "squash" and _is_elongated(height, width) and width < side < height:
        # Pillow resizes the width first, and would widen every one of the rows.
        return _resize_with_pillow(image, side, width, interpolation)
    if crop_mode == "border" and 2 * short * side <= long:  # timm would round the short side to 0.
        return _resize_with_pillow(image, *((1, side) if height == short else (side, 1)), interpolation)
    return image


def copy_flipped(target: np.ndarray, pixels: np.ndarray, vertical: bool, horizontal: bool) -> None:
    """Copy with flips. numpy flips for free into channels-first memory, but into channels-last 3 bytes at a time."""
    if horizontal and target.flags.c_contiguous:
        pixels = _as_array(_as_tensor(np.require(pixels, requirements="W")).flip(3))
    elif horizontal:
        pixels = pixels[:, :, ::-1]
    target[...] = pixels[:, ::-1] if vertical else pixels


def _is_elongated(height: int, width: int) -> bool:
    return max(height, width) > _LONGEST_ASPECT_RATIO * min(height, width)


def _enlarged_window(
    image: np.ndarray, resized: tuple[int, int], corner: Sequence[int], shape: tuple[int, int], interpolation: str
) -> np.ndarray:
    """A window on the image, as if the image had been enlarged to `resized` and mirrored at its edges."""
    rows, columns = (mirrored(corner[axis] + np.arange(shape[axis]), resized[axis]) for axis in (0, 1))
    first = np.array([rows.min(), columns.min()])
    last = np.array([rows.max(), columns.max()]) + 1
    start, end = (edge * image.shape[:2] / resized for edge in (first, last))
    # Pillow takes the box in float32, which is too coarse far along a strip. So the box is measured within a crop.
    origin = np.maximum(start.astype(int) - _FILTER_REACH, 0)
    limit = end.astype(int) + _FILTER_REACH + 1
    nearby = image[origin[0] : limit[0], origin[1] : limit[1]]
    (top, left), (bottom, right) = start - origin, end - origin
    height, width = (last - first).tolist()
    part = _resize_with_pillow(nearby, height, width, interpolation, box=(left, top, right, bottom))
    return part[np.ix_(rows - first[0], columns - first[1])]


def mirrored(positions: np.ndarray, length: int) -> np.ndarray:
    """Positions beyond either end are reflected back, as by numpy's "reflect" padding."""
    period = max(1, 2 * (length - 1))
    return np.minimum(positions % period, -positions % period)


def _resize_with_pillow(
    image: np.ndarray, height: int, width: int, interpolation: str, box: tuple[float, float, float, float] | None = None
) -> np.ndarray:
    return as_pixels(as_picture(image).resize((width, height), Image.Resampling[interpolation.upper()], box), None)


def _as_tensor(pixels: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(pixels.transpose(0, 3, 1, 2))


def _as_array(images: torch.Tensor) -> np.ndarray:
    return images.numpy().transpose(0, 2, 3, 1)
