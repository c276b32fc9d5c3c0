"""Recognising a user's dataset again, in another folder or on another machine.

Two things are noted: the numbers that it holds, before any sample is loaded; and a few dozen of its samples.
Attributes' names count for nothing, and nor does a single number or text, which may be a path or a counter.
"""

import math
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from torch import Tensor, nn
from torch.utils.data import Dataset, Subset, TensorDataset

from trainer.core.checksums import WHOLE_BYTES, checksum_of_array, checksum_of_sample, without_folders
from trainer.core.containers import attributes_of
from trainer.core.progress import heartbeat
from trainer.core.seeding import derive_seed
from trainer.data.fetching import Fetcher
from trainer.data.order import Fetched, Job
from trainer.libraries.datasets_internals import selected_rows

SAMPLES_COMPARED = 32
_FEWEST_ITEMS = 8  # A shorter list is more likely a setting than a column.
_MOST_ITEMS = 100_000
_MOST_TEXTS = 2_000_000
_MOST_COLUMNS = 64
_BYTES_ON_DISK = 256 << 20
_PIECES_OF_TABLE = 64


class Fingerprint(NamedTuple):
    held: list[int]
    """A checksum of each tensor, array, column and list."""
    samples: list[int | None]
    """None for one that fails to load. Empty if they do not load the same twice."""

    def difference_from(self, other: Self, has_same_arithmetic: bool) -> str | None:
        """Samples have been through the user's transforms, whose bits depend on the libraries and the processor."""
        # A new attribute, or one that is gone, says nothing about the samples. One that has been replaced does.
        if set(self.held) - set(other.held) and set(other.held) - set(self.held):
            return "holds other values, or another choice of samples"
        pairs = [pair for pair in zip(self.samples, other.samples, strict=False) if None not in pair]
        if has_same_arithmetic and (differing := sum(ours != theirs for ours, theirs in pairs)):
            return f"gives other samples, in {differing} of the {len(pairs)} that were compared"
        return None


class SampleProbe(Fetcher):
    """Its one job gives the checksums of those samples, and of what the dataset holds once they have been loaded."""

    def __init__(self, dataset: Any, like: Fetcher) -> None:
        super().__init__(dataset)
        self.prepare_sample, self.collate_fn = like.prepare_sample, partial(_checksum_of_batch, like.collate_fn)

    def fetch(self, job: Job) -> Fetched:
        def load(index: int) -> int | None:
            with suppress(Exception):  # Training reports that sample, or leaves it out.
                return Fetcher.fetch(self, Job(derive_seed(job.seed, index), [index])).batch
            return None

        first, again = ([load(index) for index in job.indices] for _ in range(2))
        held = None
        with suppress(RuntimeError):  # A worker cannot read a tensor on a GPU.
            held = None if holds_only_tensors(self.dataset) else Contents().of(self.dataset)
        # If one sample is random beyond our seeds, another may have been alike twice only by chance.
        return Fetched((first if first == again else [], held), 0)


def _checksum_of_batch(collate_fn: Callable[[list[Any]], Any] | None, samples: list[Any]) -> int:
    sums = [checksum_of_sample(samples)]
    if collate_fn:
        with suppress(Exception):  # It may need more than one sample.
            sums.append(checksum_of_sample(collate_fn(samples)))
    return checksum_of_sample(sums)


def holds_only_tensors(dataset: Any) -> bool:
    """Whether loading its samples cannot change it."""
    return holds_only_tensors(dataset.dataset) if type(dataset) is Subset else type(dataset) is TensorDataset


class Contents:
    """The checksums of what datasets hold. What several of them share, as two Subsets do, is read once."""

    def __init__(self) -> None:
        self._checksums: dict[int, tuple[Any, list[int]]] = {}

    def of(self, value: Any) -> list[int]:
        if id(value) not in self._checksums:
            self._checksums[id(value)] = value, []  # Objects may refer to each other.
            self._checksums[id(value)] = value, list(self._read(value))
            heartbeat()
        return self._checksums[id(value)][1]

    def _read(self, value: Any) -> Iterator[int]:
        if isinstance(value, nn.Module):  # It may be the model that is being trained.
            return
        if isinstance(value, Tensor | np.ndarray) and _is_of_numbers(value):
            if value.ndim:
                yield checksum_of_array(value, _BYTES_ON_DISK if isinstance(value, np.memmap) else WHOLE_BYTES)
        elif isinstance(value, list | tuple | range | np.ndarray):
            if getattr(value, "ndim", 1) and len(value) >= _FEWEST_ITEMS and not _is_dataset(value[0]):
                yield _checksum_of_items(value)
            elif not isinstance(value, np.ndarray):
                yield from (checksum for item in value for checksum in self.of(item))
        elif isinstance(value, dict):
            if len(value) <= _MOST_COLUMNS and all(isinstance(key, str) for key in value):  # Another may be a cache.
                yield from (checksum for item in value.values() for checksum in self.of(item))
        elif _is_instance(value, "pandas", "DataFrame"):
            yield from (checksum for _, column in value.items() for checksum in self.of(column))
        elif _is_instance(value, "pandas", "Series"):
            yield from self.of(value.to_numpy())
        elif _is_instance(value, "datasets.arrow_dataset", "Dataset"):
            # Its own fingerprint follows the paths and times of its files, and is random after some calls of `map`.
            tables = filter(None, (value.data, selected_rows(value)))
            yield from (_checksum_of_column(column) for table in tables for column in table.columns)
        elif type(value).__module__.startswith("trainer."):  # Of our own objects, only a wrapper leads to a user's.
            yield from (
                checksum for name in ("images", "dataset") for checksum in self.of(attributes_of(value).get(name))
            )
        elif isinstance(value, Subset):
            yield checksum_of_array(np.asarray(value.indices, np.int64))
            yield from self.of(value.dataset)
        elif _is_dataset(value):
            yield from (checksum for item in attributes_of(value).values() for checksum in self.of(item))


def _is_dataset(value: Any) -> bool:
    is_plain = isinstance(value, str | bytes | list | tuple | Mapping | Tensor | np.ndarray | np.generic | type)
    has_indices = hasattr(type(value), "__len__") and hasattr(type(value), "__getitem__")
    return isinstance(value, Dataset) or (has_indices and not is_plain)


def _is_instance(value: Any, module: str, name: str) -> bool:
    """It imports nothing. A user who has such an object has imported its library."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _is_of_numbers(array: Tensor | np.ndarray) -> bool:
    return isinstance(array, Tensor) or array.dtype.kind in "biufc"


def _checksum_of_items(items: Any) -> int:
    if isinstance(items[0], int | float | np.number):
        with suppress(ValueError, TypeError, OverflowError):
            if _is_of_numbers(numbers := np.asarray(items)):
                return checksum_of_array(numbers)
    if isinstance(items[0], str):  # A list that was made from a set has another order in each process.
        return sum(zlib.crc32(ascii(without_folders(str(item))).encode()) for item in items[:_MOST_TEXTS])
    sizes = (getattr(item, "nbytes", 8) for item in (items[0] if isinstance(items[0], list | tuple) else items[:1]))
    most = max(1, min(_MOST_ITEMS, WHOLE_BYTES // (1 + sum(sizes))))
    chosen = [items[place] for place in range(0, len(items), math.ceil(len(items) / most))]
    return checksum_of_sample(chosen, reads_images=False)


def _checksum_of_column(column: Any) -> int:
    """Of an Arrow column, however it is cut into chunks."""
    import pyarrow as pa
    import pyarrow.compute as pc

    def checksums(values: Any) -> Iterator[int]:
        kind = values.type
        if pa.types.is_struct(kind):
            for field in values.flatten():
                yield from checksums(field)
        elif pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
            yield from checksums(pc.list_value_length(values))
            yield from checksums(pc.list_flatten(values))
        elif pa.types.is_binary(kind) or pa.types.is_large_binary(kind):
            yield from checksums(pc.binary_length(values))
        elif pa.types.is_string(kind) or pa.types.is_large_string(kind):
            texts = (without_folders(text or "") for text in values.to_pylist())
            yield zlib.crc32("\n".join(texts).encode())
        elif pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
            yield checksum_of_array(values.drop_null().to_numpy())

    if column.nbytes > _BYTES_ON_DISK:
        starts = range(0, len(column), max(1, len(column) // _PIECES_OF_TABLE))
        column = pa.chunked_array([chunk for start in starts for chunk in column.slice(start, 16).chunks], column.type)
    return checksum_of_sample(list(checksums(column)))
