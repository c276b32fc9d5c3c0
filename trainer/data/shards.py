"""A dataset that lies in many files, which are fetched when they are needed. Nothing is kept for each sample."""

import dataclasses
import hashlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import xxhash

from trainer.core.errors import UsageError
from trainer.data.mixing import Mixing, ends_fairly, measure_mixing
from trainer.data.shard_cache import ShardCache

T = TypeVar("T")

CHECKSUM_BYTES = 16
SHUFFLE_ONCE = "shuffle a local copy of the images once: trainer pack --shuffle --shard-size 64MB DATA DIR"
_POLL_SECONDS = 0.005


@dataclass(eq=False)
class Shards:
    """The samples are numbered through the files in order. The arrays have an item for each file."""

    place: str
    """The URL or the local folder that holds the files."""
    names: Sequence[str]
    counts: np.ndarray
    sizes: np.ndarray
    checksums: np.ndarray
    rows: range
    """The samples that this dataset is made of: all, or those on one side of a hold-out."""
    is_shuffled: bool
    """Whether the index says that each file is a fair sample of the whole. `mixing` looks more closely."""
    cache: ShardCache | None
    """None if the files are read where they are."""
    unpack: Callable[[Path, Path], None] | None = None
    """Turns a downloaded file into the one that is kept and read, which then has one of `unpacked_sizes`."""
    unpacked_sizes: np.ndarray | None = None
    class_starts: Sequence[int] = ()
    """If the samples are sorted into a few classes, the row at which each one but the first begins."""
    read_labels: Callable[[], np.ndarray] | None = None
    """Gives the labels of all the files. None if the samples were shuffled when the files were written."""
    open_at_once: int | None = None
    """How many files each micro-batch draws from, if the user has chosen."""
    claim: str | None = None
    """While a batch is being made, the name of the pass that fetches its files."""

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def ends(self) -> np.ndarray:
        return np.cumsum(self.counts)

    @cached_property
    def used(self) -> tuple[np.ndarray, np.ndarray]:
        """For each file with any of the dataset's samples, the index of the first one, and how many there are."""
        first, last = self.ends.searchsorted([self.rows.start, self.rows.stop - 1], side="right")
        ends = np.minimum(self.ends[first : last + 1], self.rows.stop) - self.rows.start
        counts = np.diff(ends, prepend=0).astype(np.int32)
        return (ends - counts)[counts > 0], counts[counts > 0]

    @property
    def mixing_by_index(self) -> Mixing:
        starts = np.array(self.class_starts, np.int64) - self.rows.start
        return Mixing(self.is_shuffled, starts[(starts > 0) & (starts < len(self))])

    @cached_property
    def mixing(self) -> Mixing:
        if not self.read_labels:
            return self.mixing_by_index
        return measure_mixing(self.read_labels()[self.rows.start : self.rows.stop], self.used[0], self.is_shuffled)

    @cached_property
    def leaves_fair_hold_out(self) -> bool:
        """Whether the samples that follow the dataset's own, if there are any, have the same mix of labels."""
        held_out = int(self.ends[-1]) - self.rows.stop
        if not (held_out and self.read_labels):
            return True
        return self.is_shuffled and ends_fairly(self.read_labels(), held_out)

    def part(self, part: slice) -> "Shards":
        shards = dataclasses.replace(self, rows=self.rows[part])
        shards.ends = self.ends  # It is as long as the list of files.
        return shards

    def locate(self, indices: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """The number of each sample's file, and its place in that file."""
        rows = np.asarray(indices, np.int64) + self.rows.start
        numbers = self.ends.searchsorted(rows, side="right")
        return numbers, rows - self.ends[numbers] + self.counts[numbers]

    def room(self, number: int) -> int:
        """The most that a file takes in the cache."""
        return int(self.sizes[number] + (0 if self.unpacked_sizes is None else self.unpacked_sizes[number]))

    @cached_property
    def largest(self) -> int:
        return int(self.sizes.max() + (0 if self.unpacked_sizes is None else self.unpacked_sizes.max()))

    def key(self, number: int) -> str:
        """The file's name in the cache, which any dataset with the same content shares."""
        unpacked = "" if self.unpacked_sizes is None else f"-{self.unpacked_sizes[number]}"
        return self.checksums[number].tobytes().hex() + unpacked

    def name(self, number: int) -> str:
        return f"{self.place}/{self.names[number]}"

    def read(self, number: int, read_file: Callable[[Path], T]) -> T:
        """Wait for the file, and read it. If it is evicted before it is opened, it is fetched and waited for again."""
        while True:
            file = self.cache.file(self.key(number)) if self.cache else Path(self.name(number))
            try:
                return read_file(file)
            except FileNotFoundError:
                if not self.cache:
                    raise UsageError(f"{file} is missing. Copy the data again.") from None
                if not self.claim:
                    raise NotFetchedError(
                        f"The data at {self.place} is streamed, so its samples cannot be read in any order. Give the "
                        "dataset to self.image_loader or self.loader as it is, or download the data."
                    ) from None
            while not file.exists():
                self.cache.check_claim(self.claim)
                time.sleep(_POLL_SECONDS)


class NotFetchedError(UsageError):
    pass


def shards_of(dataset: object) -> Shards | None:
    """A dataset in shards has them as its attribute `shards`."""
    shards = getattr(dataset, "__dict__", {}).get("shards")
    return shards if isinstance(shards, Shards) else None


def checksum_of(file: Path) -> bytes:
    """XXH3 finds damage as surely as SHA-256 does, in a tenth of the time, which the loader's cores would lose."""
    hasher: Any = xxhash.xxh3_128
    with file.open("rb") as content:
        return hashlib.file_digest(content, hasher).digest()
