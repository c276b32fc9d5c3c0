"""The datasets that `--data` knows by name."""

import gzip
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from torchvision import datasets

from trainer.core.errors import UsageError
from trainer.core.files import cache_folder
from trainer.tasks.vision.sources.image_set import ImageSet, Pixels, Splits

_DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
_DIGITS = [str(digit) for digit in range(10)]

Arrays = tuple[np.ndarray, Any, list[str]]  # pixels, labels and classes


def read_builtin(name: str) -> Splits:
    read, defaults = BUILTIN[name]
    train, val = (
        arrays and ImageSet.whole(Pixels(f"{name}:{split}", arrays[0]), arrays[1], arrays[2])
        for split, arrays in (("train", read(True)), ("test", read(False)))
    )
    return Splits(train, val, defaults={"in_chans": len(defaults["mean"]), "crop_pct": 1.0, **defaults})


def _digits(train: bool) -> Arrays | None:
    from sklearn.datasets import load_digits

    found = load_digits()
    return (np.rint(found.images[..., None] * 255 / 16).astype(np.uint8), found.target, _DIGITS) if train else None


def _mnist(train: bool) -> Arrays:
    found = _download(datasets.MNIST, train=train)
    return found.data.numpy()[..., None], found.targets.numpy(), _DIGITS


def _fashion_mnist(train: bool) -> Arrays:
    folder = _DEBIAN_FASHION_MNIST
    if not folder.is_dir():
        folder = Path(_download(datasets.FashionMNIST, train=train).raw_folder)
    prefix = "train" if train else "t10k"
    pixels, labels = (_read_idx(folder / f"{prefix}-{part}-ubyte.gz") for part in ("images-idx3", "labels-idx1"))
    return pixels[..., None], labels, list(datasets.FashionMNIST.classes)


def _svhn(train: bool) -> Arrays:
    found = _download(datasets.SVHN, split="train" if train else "test")
    return np.ascontiguousarray(found.data.transpose(0, 2, 3, 1)), found.labels, _DIGITS


def _cifar(kind: type, train: bool) -> Arrays:
    found = _download(kind, train=train)
    return np.ascontiguousarray(found.data), found.targets, found.classes


def _download(kind: type, **split: Any) -> Any:
    """torchvision fetches what is missing, and checks its MD5. The lock is for jobs that start together."""
    folder = cache_folder() / "downloads"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / f"{kind.__name__}.lock"), redirect_stdout(sys.stderr):
            return kind(folder, download=True, **split)
    except (OSError, RuntimeError, EOFError) as error:
        raise UsageError(
            f"{kind.__name__} could not be downloaded: {str(error).strip()}\nWithout a network, run "
            f"torchvision.datasets.{kind.__name__}(FOLDER, download=True) elsewhere, "
            f"and copy FOLDER's content to {folder}."
        ) from error


def _read_idx(file: Path) -> np.ndarray:
    """The format's fourth byte counts the dimensions, whose big-endian sizes come before the values."""
    try:
        content = gzip.decompress(file.read_bytes())
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)
    except (OSError, EOFError, ValueError, IndexError) as error:
        raise UsageError(f"{file} cannot be read as an IDX file: {error}") from error


def _defaults(size: int, mean: list[float], std: list[float], **augmentation: Any) -> dict[str, Any]:
    return {"img_size": size, "mean": mean, "std": std, **augmentation}


BUILTIN: dict[str, tuple[Callable[[bool], Arrays | None], dict[str, Any]]] = {
    "digits": (_digits, _defaults(32, [0.31], [0.38], scale=[0.8, 1.0], hflip=0.0)),
    "mnist": (_mnist, _defaults(28, [0.1307], [0.3081], crop_padding=2, hflip=0.0)),
    "fashion_mnist": (_fashion_mnist, _defaults(28, [0.2860], [0.3530], crop_padding=2)),
    "svhn": (_svhn, _defaults(32, [0.4377, 0.4438, 0.4728], [0.1980, 0.2010, 0.1970], crop_padding=4, hflip=0.0)),
    "cifar10": (
        partial(_cifar, datasets.CIFAR10),
        _defaults(32, [0.4914, 0.4822, 0.4465], [0.2470, 0.2435, 0.2616], crop_padding=4),
    ),
    "cifar100": (
        partial(_cifar, datasets.CIFAR100),
        _defaults(32, [0.5071, 0.4865, 0.4409], [0.2673, 0.2564, 0.2762], crop_padding=4),
    ),
}


class _SyntheticPixels(Pixels):
    pass


def synthetic_images(side: int | None, channels: int | None, classes: int | None, batch_size: int) -> ImageSet:
    """Random images for timing. They are cropped and augmented like real ones, but need no reading or decoding."""
    side = side or 224
    classes = classes or 1000
    pixels = np.random.RandomState(0).randint(256, size=(16, side, side, channels or 3), dtype=np.uint8)
    samples = np.arange(max(200_000, 16 * batch_size))
    names = list(map(str, range(classes)))
    return ImageSet(_SyntheticPixels("synthetic", pixels), samples % classes, names, samples % len(pixels))
