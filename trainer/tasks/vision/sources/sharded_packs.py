"""Reading a pack in shards, from a folder or a URL. docs/formats.md describes its files."""

import os
import time
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from trainer.core.errors import UsageError
from trainer.core.files import is_url, writing
from trainer.core.ownership import Record
from trainer.core.stores import RemoteFolder, pause_after
from trainer.data.shard_cache import ShardCache
from trainer.data.shards import Shards, checksum_of
from trainer.settings.config import cache_limit, cache_root
from trainer.tasks.vision.settings import SourceSettings
from trainer.tasks.vision.sources.arrays import Ragged, map_arrays, start_of
from trainer.tasks.vision.sources.sharded_images import ReadImages, ShardedImages, ShardReader

_TRIES = 4
_OPEN_SHARDS = 128
_OPEN_SHARDS_IF_SORTED = 4096  # Each lane may read a shard of every class.
_MOST_LABELS_EXAMINED = 20_000_000


def shard_name(split: str, number: int) -> str:
    return f"{split}/{number:06d}.safetensors"


def table_name(split: str, table: str) -> str:
    return f"{split}.{table}.safetensors"


class _ShardNames(Sequence[str]):
    def __init__(self, split: str, count: int) -> None:
        self._split = split
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: Any) -> Any:
        return shard_name(self._split, range(self._count)[number])


class _PackReader(ShardReader):
    def __init__(self, pack: str, split: str, facts: dict[str, Any], is_raw: bool, cache: Path) -> None:
        self.place = f"{pack}/{split}"
        self.digest = facts["digest"]
        self.holds_plain_jpegs = not is_raw
        self._pack = pack
        self._is_local = not is_url(pack)
        self._split = split
        self._checksums = {table: facts[table] for table in ("index", "labels")}
        self._cache = cache
        self._open_shards = _OPEN_SHARDS if facts["shuffled"] else _OPEN_SHARDS_IF_SORTED

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_labels_and_names", "_layouts")}

    def read(self, file: Path, places: np.ndarray, rows: np.ndarray) -> ReadImages:
        try:
            with file.open("rb", buffering=0) as shard:
                offsets, shapes, labels = self._layouts(
                    file, os.fstat(shard.fileno()).st_mtime_ns if self._is_local else 0
                )
                contents: list[Any] = []
                for start, stop in zip(offsets[places].tolist(), offsets[places + 1].tolist(), strict=True):
                    shard.seek(start)
                    contents.append(shard.read(stop - start))
            if not self.holds_plain_jpegs:
                pairs = zip(contents, shapes[places].tolist(), strict=True)
                contents = [np.frombuffer(content, np.uint8).reshape(shape) for content, shape in pairs]
            return ReadImages(contents, labels[places])
        except (ValueError, KeyError, IndexError) as error:
            raise UsageError(f"{file} is cut short or damaged. Copy the pack again, or make it again.") from error

    def labels(self) -> np.ndarray:
        return self._labels_and_names["labels"]

    def name(self, row: int) -> str:
        names = Ragged(self._labels_and_names["names"], self._labels_and_names["name_offsets"])
        return f"{self._pack}/{names.at(row).tobytes().decode(errors='surrogateescape')}"

    @cached_property
    def _layouts(self) -> Callable[[Path, int], tuple[np.ndarray, np.ndarray, np.ndarray]]:
        return lru_cache(self._open_shards)(_layout_of)

    @cached_property
    def _labels_and_names(self) -> dict[str, np.ndarray]:
        return self.table("labels")

    def table(self, table: str) -> dict[str, np.ndarray]:
        """One of the split's two tables, verified. From a URL, it is downloaded once for each node."""
        name, checksum = table_name(self._split, table), self._checksums[table]
        file = self._cache / f"{checksum}.safetensors" if is_url(self._pack) else Path(self._pack, name)
        try:
            if is_url(self._pack):
                with writing(self._cache):
                    self._cache.mkdir(parents=True, exist_ok=True)
                with FileLock(self._cache / ".lock"):
                    self._download(name, file, checksum)
            if checksum_of(file).hex() != checksum:
                raise UsageError(f"{self._pack}/{name} is damaged. Copy the pack again, or make it again.")
        except FileNotFoundError:
            raise UsageError(f"{self._pack}/{name} is missing. Copy the pack again, or make it again.") from None
        return map_arrays(file)

    def _download(self, name: str, file: Path, checksum: str) -> None:
        for failures in range(_TRIES):
            if file.exists() and checksum_of(file).hex() == checksum:
                return
            time.sleep(failures and pause_after(failures))
            with Record(file.parent).replacing(file.name) as draft:
                RemoteFolder(self._pack, "--data").download(name, draft)


def _layout_of(shard: Path, version: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Where each image begins in the file, its shape and its label. A map would keep an evicted shard on the disk."""
    arrays = map_arrays(shard)
    return arrays["image_offsets"] + start_of(shard, "images"), arrays["shapes"].copy(), arrays["labels"].copy()


def read_sharded_split(pack: str, split: str, manifest: dict[str, Any], settings: SourceSettings) -> ShardedImages:
    facts, root = manifest["splits"][split], cache_root(settings)
    reader = _PackReader(pack, split, facts, manifest["format"] == "raw", root / "index")
    index = reader.table("index")
    # Release 1.1 did not record it. Its packs are examined, unless the table of labels would be a large download.
    was_permuted = facts.get("permuted", facts["shuffled"] and facts["images"] > _MOST_LABELS_EXAMINED)
    shards = Shards(
        pack,
        _ShardNames(split, len(index["counts"])),
        index["counts"],
        index["sizes"],
        index["checksums"],
        range(facts["images"]),
        facts["shuffled"],
        ShardCache(root, cache_limit(settings)) if is_url(pack) else None,
        class_starts=facts.get("class_starts", ()),
        read_labels=None if was_permuted else reader.labels,
        open_at_once=getattr(settings, "open_shards", None),
    )
    return ShardedImages(reader, shards, facts["classes"], is_trained_on=split == "train")
