"""Quick checksums of tensors, arrays and samples. They tell accidental changes, and are the same on any machine."""

import re
import zlib
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from trainer.core.containers import named_leaves

WHOLE_BYTES = 2 << 30
_BLOCK_BYTES = 16 << 20
_PIECES_OF_SAMPLE = 256
# With spaces in it, a path must begin at a root or end in a file's extension.
_PATH = re.compile(r"\S+|([/~]|\.\.?/|[A-Za-z]:).*|.*\w\.\w+")


def checksum_of_array(array: Tensor | np.ndarray, budget: int = WHOLE_BYTES) -> int:
    """Of its shape and values, whatever its strides and device. Beyond `budget` bytes, of evenly spread pieces."""
    if isinstance(array, Tensor) and (array.layout != torch.strided or array.is_nested or array.is_quantized):
        return 0
    checksum = zlib.crc32(repr(tuple(array.shape)).encode())
    rows = array.detach() if isinstance(array, Tensor) else array
    if not rows.nbytes or getattr(rows, "is_meta", False):
        return checksum
    rows = rows[None] if rows.ndim == 0 else rows
    is_whole = rows.nbytes <= budget
    piece_bytes = _BLOCK_BYTES if is_whole else min(budget, 4 * _BLOCK_BYTES) // _PIECES_OF_SAMPLE
    length = max(1, piece_bytes * len(rows) // rows.nbytes)
    for start in range(0, len(rows), length if is_whole else max(length, len(rows) // _PIECES_OF_SAMPLE)):
        checksum = zlib.crc32(_bytes_of(rows[start : start + length]), checksum)
    return checksum


def checksum_of_sample(sample: Any, reads_images: bool = True) -> int:
    """Of its numbers, images and text in order. Keys do not count, and nor does any object of an unknown kind."""
    checksum = 0
    for _, leaf in named_leaves(sample, ""):
        if isinstance(leaf, Image.Image):
            leaf = leaf.tobytes() if reads_images else leaf.size  # Pillow reads a file only when it must.
        elif isinstance(leaf, Tensor) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc"):
            leaf = checksum_of_array(leaf)
        elif isinstance(leaf, np.number | np.bool_):
            leaf = leaf.item()
        elif isinstance(leaf, str | PurePath):
            leaf = without_folders(str(leaf))
        elif not isinstance(leaf, bytes | int | float):
            continue
        checksum = zlib.crc32(leaf if isinstance(leaf, bytes) else ascii(leaf).encode(), checksum)
    return checksum


def without_folders(text: str) -> str:
    """Data may move, so what has the form of a path counts only from its last slash on."""
    name = text[max(text.rfind("/"), text.rfind("\\")) + 1 :]
    return name if len(name) < len(text) and _PATH.fullmatch(text) else text


def _bytes_of(rows: Tensor | np.ndarray) -> Any:
    if isinstance(rows, np.ndarray):
        return np.ascontiguousarray(rows).reshape(-1).view(np.uint8)
    flat = rows.as_subclass(Tensor).resolve_conj().resolve_neg().cpu().contiguous().view(-1)
    return flat.as_strided((len(flat),), (1,)).view(torch.uint8).numpy()  # One element may have any stride.
