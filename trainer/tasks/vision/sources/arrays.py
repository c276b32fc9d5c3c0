"""Arrays that forked workers share, and safetensors files that are memory-mapped instead of read."""

import array
import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

_DTYPES = {"U8": "u1", "I8": "i1", "I64": "<i8", "F64": "<f8"}
_HEADER_BYTES = 4096
_VALUES_IN_BLOCK = 1 << 20


class Ragged(NamedTuple):
    """Byte strings laid end to end. Each worker would copy a list, since reading it changes reference counts."""

    content: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of(cls, items: Iterable[bytes]) -> Self:
        content = bytearray()
        offsets = array.array("q", [0])
        for item in items:
            content += item
            offsets.append(len(content))
        return cls(np.frombuffer(content, np.uint8), np.frombuffer(offsets, np.int64))

    def at(self, row: int) -> np.ndarray:
        return self.content[self.offsets[row] : self.offsets[row + 1]]


def in_blocks(values: Any) -> Iterator[np.ndarray]:
    """The rows of an array, or of SparseLabels, as small contiguous arrays."""
    step = max(1, _VALUES_IN_BLOCK // max(1, math.prod(values.shape[1:])))
    return (np.ascontiguousarray(values[start : start + step]) for start in range(0, len(values), step))


def map_arrays(path: Path) -> dict[str, np.ndarray]:
    """Map a safetensors file, or raise ValueError if it is truncated. The library's private mapping counts as RAM."""
    file = np.memmap(path, mode="r").view(np.ndarray)
    start = 8 + int(file[:8].view("<u8")[0])
    arrays = {}
    for name, entry in json.loads(bytes(file[8 : min(start, 8 + _HEADER_BYTES)])).items():
        first, last = entry["data_offsets"]
        arrays[name] = file[start + first : start + last].view(_DTYPES[entry["dtype"]]).reshape(entry["shape"])
    return arrays


def start_of(path: Path, name: str) -> int:
    """The offset in a safetensors file at which that array begins."""
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        return 8 + size + json.loads(file.read(min(size, _HEADER_BYTES)))[name]["data_offsets"][0]


class ArrayWriter:
    """Writes a safetensors file of numpy arrays. The library would need them all in memory at once."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("wb")
        self._file.seek(8 + _HEADER_BYTES)
        self._entries: dict[str, dict] = {}
        self._size = 0

    def append(self, name: str, content: bytes) -> None:
        """Append to the most recent byte array, or start a new array if the name is new."""
        first = self._entries[name]["data_offsets"][0] if name in self._entries else self._size
        self._size += self._file.write(content)
        self._entries[name] = {"dtype": "U8", "shape": [self._size - first], "data_offsets": [first, self._size]}

    def add(self, name: str, values: Any) -> None:
        """Add an array, or SparseLabels as the array that they stand for."""
        kind = next((kind for kind, dtype in _DTYPES.items() if values.dtype == dtype), "I64")
        if kind.endswith("64") and self._size % 8:  # The format allows no gaps, and numbers must be aligned.
            self.append(f"padding before {name}", bytes(-self._size % 8))
        self.append(name, b"")
        for block in in_blocks(values):
            self.append(name, block.astype(_DTYPES[kind]).tobytes())
        self._entries[name] |= {"dtype": kind, "shape": values.shape}

    def close(self) -> None:
        with self._file:
            self._file.seek(0)
            self._file.write(_HEADER_BYTES.to_bytes(8, "little"))
            self._file.write(json.dumps(self._entries).ljust(_HEADER_BYTES).encode())
