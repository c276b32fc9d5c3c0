"""The datasets that `--data` knows by name."""

import gzip
from collections.abc import Callable
from pathlib import Path

import numpy as np
from torchvision.datasets import FashionMNIST

from trainer.data.image_set import ImageSet
from trainer.errors import UsageError

_DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
_DOWNLOADS = Path("~/.cache/accel-trainer")


def digits() -> tuple[ImageSet, None]:
    from sklearn.datasets import load_digits

    found = load_digits()
    pixels = np.rint(found.images * 255 / 16).astype(np.uint8)
    return ImageSet(pixels, found.target, [str(name) for name in found.target_names]), None


def fashion_mnist() -> tuple[ImageSet, ImageSet]:
    """From Debian's dataset-fashion-mnist if that is installed; else downloaded once, by torchvision."""
    folder = _DEBIAN_FASHION_MNIST
    if not folder.is_dir():
        try:
            folder = Path(FashionMNIST(_DOWNLOADS.expanduser(), download=True).raw_folder)
        except (OSError, RuntimeError) as error:
            raise UsageError(
                f"Fashion-MNIST could not be downloaded ({error}). Install Debian's dataset-fashion-mnist, or put "
                f"its four .gz files in {_DOWNLOADS}/FashionMNIST/raw."
            ) from error

    def split(name: str) -> ImageSet:
        pixels, labels = (_read_idx(folder / f"{name}-{part}-ubyte.gz") for part in ("images-idx3", "labels-idx1"))
        return ImageSet(pixels, labels.astype(np.int64), list(FashionMNIST.classes))

    return split("train"), split("t10k")


def _read_idx(file: Path) -> np.ndarray:
    """The format's fourth byte counts the dimensions, whose big-endian sizes come before the values."""
    try:
        content = gzip.decompress(file.read_bytes())
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)
    except (OSError, EOFError, ValueError, IndexError) as error:
        raise UsageError(f"{file} cannot be read as an IDX file: {error}") from error


BUILTIN: dict[str, Callable[[], tuple[ImageSet, ImageSet | None]]] = {"digits": digits, "fashion_mnist": fashion_mnist}
