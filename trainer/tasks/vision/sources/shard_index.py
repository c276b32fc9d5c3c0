"""Streaming WebDataset tars and parquet files, by an index that is made in one pass over them and then kept.

The labels are read by the same code as those of local files. The index adds each shard's checksum, and where each
image lies in its shard, so that training never parses a shard again.
"""

import gzip
import hashlib
import json
import os
import re
import shutil
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from braceexpand import braceexpand
from rich.filesize import decimal

from trainer.core.errors import UsageError
from trainer.core.files import is_url, writing
from trainer.core.ownership import Record, discard, temporary_folder
from trainer.core.stores import Entry, RemoteFolder, StoreError, check_url, in_parallel
from trainer.data.shard_cache import ShardCache
from trainer.data.shards import CHECKSUM_BYTES, Shards, checksum_of
from trainer.settings.config import cache_limit, cache_root
from trainer.tasks.vision.settings import SourceSettings
from trainer.tasks.vision.sources.archives import read_archives
from trainer.tasks.vision.sources.arrays import ArrayWriter, Ragged, map_arrays
from trainer.tasks.vision.sources.image_set import Files, Splits
from trainer.tasks.vision.sources.listing import Listing
from trainer.tasks.vision.sources.names import LabelRules, extension, visible
from trainer.tasks.vision.sources.sharded_images import (
    ReadImages,
    ShardedImages,
    ShardReader,
    class_starts,
    looks_shuffled,
)

_VERSION = 2  # Raise it when the same shards would give another index.
_KINDS = ".parquet", ".tar"
_DOWNLOADS_AHEAD = 4
_FOLDER_IN_STORE = ".accel-trainer"


class ShardIndex:
    """The shards that --data names, and the file that indexes them."""

    def __init__(self, data: str, settings: SourceSettings) -> None:
        self._settings = settings
        self._store, self._entries = _list_shards(data if is_url(data) else f"file://{data}")
        columns = [settings.image_column, settings.label_columns, settings.target]
        key = hashlib.sha256(json.dumps([_VERSION, self._store.url, self._entries, columns]).encode()).hexdigest()
        self.name = f"shard-index-{key[:24]}.safetensors"
        self._name_in_store = f"{_FOLDER_IN_STORE}/{self.name}.gz"
        self._file = cache_root(settings) / "index" / self.name

    def file(self, say: Callable[[str], None], run: Path | None = None) -> Path:
        """From this node's cache, the store or the run's folder; or else made now, and offered to the store."""
        with writing(self._file):
            self._file.parent.mkdir(parents=True, exist_ok=True)
            if not self._file.exists() and run and (run / self.name).exists():
                with Record(self._file.parent).replacing(self.name) as draft:
                    shutil.copyfile(run / self.name, draft)
            if not self._file.exists() and not self._download():
                total = decimal(sum(entry.size for entry in self._entries.values()))
                say(f"Reading {len(self._entries):,} shard(s) of {self._store.url}, {total}, once to index them.")
                self._make()
                with suppress(StoreError):  # The store may be one that can only be read.
                    self._store.impatient().write(self._name_in_store, gzip.compress(self._file.read_bytes(), 1))
        return self._file

    def is_in_store(self) -> bool:
        with suppress(FileNotFoundError, StoreError):
            return bool(self._store.impatient().entry(self._name_in_store))
        return False

    def splits(self, say: Callable[[str], None]) -> Splits:
        arrays = map_arrays(file := self.file(say))
        facts = json.loads(arrays["facts"].tobytes())
        names, settings = list(self._entries), self._settings
        cache = ShardCache(cache_root(settings), cache_limit(settings))
        found: dict[str, Any] = {}
        for split, about in facts["splits"].items():
            reader = _SpanReader(file, split, self._store.url, names, about["digest"])
            shards = Shards(
                self._store.url,
                names,
                np.bincount(arrays[f"{split}/spans"][:, 0], minlength=len(names)),
                arrays["sizes"],
                arrays["checksums"],
                range(len(arrays[f"{split}/labels"])),
                about["shuffled"],
                cache,
                read_labels=reader.labels,
                open_at_once=getattr(settings, "open_shards", None),
            )
            if not shards.is_shuffled:
                shards.class_starts = class_starts(reader.labels())
            if column := facts["image column"]:
                shards.unpack, shards.unpacked_sizes = partial(_unpack_parquet, column), arrays["unpacked sizes"]
            found[split] = ShardedImages(reader, shards, about["classes"], is_trained_on=False)
        return Splits(found.get("train"), found.get("val"), found.get("test"), facts["notes"])

    def _download(self) -> bool:
        with suppress(StoreError, gzip.BadGzipFile, EOFError, zlib.error):  # gzip has a checksum of its own.
            if content := self._store.read(self._name_in_store):
                with Record(self._file.parent).replacing(self.name) as draft:
                    draft.write_bytes(gzip.decompress(content))
        return self._file.exists()

    def _make(self) -> None:
        names, url = list(self._entries), self._store.url
        checksums: list[bytes] = []
        column = None
        with closing(self._each_shard(checksums)) as files:
            try:
                if extension(names[0]) == ".tar":
                    splits = read_archives(Listing(Path(url)), names, self._settings, LabelRules(()), files)
                else:
                    from trainer.tasks.vision.sources import hugging_face  # This import takes a second.

                    splits, column = hugging_face.from_parquet_shards(url, names, files, self._settings)
            except UsageError as error:  # pathlib has taken a slash from the URL.
                raise UsageError(str(error).replace(str(Path(url)), url)) from error
        sizes = np.array([entry.size for entry in self._entries.values()])
        unpacked = np.zeros(len(names), np.int64)
        about = {}
        with Record(self._file.parent).replacing(self.name) as draft, closing(ArrayWriter(draft)) as writer:
            for split, images in splits.named().items():
                store = images.store
                assert isinstance(store, Files)
                np.maximum.at(unpacked, store.spans[:, 0], store.spans[:, 1] + store.spans[:, 2])
                order = np.lexsort(store.spans[images.rows, 1::-1].T)
                rows, labels = images.rows[order], images.labels[order]
                spans, members = store.spans[rows], Ragged.of(store.names.at(row).tobytes() for row in rows)
                parts = {"spans": spans, "labels": labels, "names": members.content, "offsets": members.offsets}
                for name, array in parts.items():
                    writer.add(f"{split}/{name}", array)
                own = [checksums[number] for number in np.unique(spans[:, 0])]
                digest = hashlib.sha256(b"".join([*own, spans[:, 1:].tobytes(), labels.tobytes()])).hexdigest()
                is_shuffled = looks_shuffled(labels, len(own))
                about[split] = {"classes": images.classes, "digest": digest, "shuffled": is_shuffled}
            writer.add("sizes", sizes)
            writer.add("unpacked sizes", unpacked)
            writer.add("checksums", np.frombuffer(b"".join(checksums), np.uint8).reshape(-1, CHECKSUM_BYTES))
            notes = [note.replace(str(Path(url)), url) for note in splits.notes]
            writer.append("facts", json.dumps({"splits": about, "notes": notes, "image column": column}).encode())

    def _each_shard(self, checksums: list[bytes]) -> Any:
        """Each shard as an open file, in order, while the next few are downloaded. It adds to `checksums`."""

        def download(name: str, file: Path) -> tuple[Path, bytes]:
            self._store.download(name, file)
            if self._entries[name].size not in (0, file.stat().st_size):
                raise UsageError(f"{self._store.url_of(name)} has changed while it was being indexed. Start again.")
            return file, checksum_of(file)

        def take_oldest() -> Iterator[IO[bytes]]:
            file, checksum = pending.popleft().result()
            checksums.append(checksum)
            with file.open("rb") as content:
                yield content
            discard(file)

        largest = max(1, *(entry.size for entry in self._entries.values()))
        ahead = min(_DOWNLOADS_AHEAD, max(1, (cache_limit(self._settings) or 2**62) // largest))
        pending: deque[Future[tuple[Path, bytes]]] = deque()
        with temporary_folder(self._file.parent) as scratch, ThreadPoolExecutor(ahead) as pool:
            for number, name in enumerate(self._entries):
                pending.append(pool.submit(download, name, Path(scratch, str(number))))
                if len(pending) == ahead:
                    yield from take_oldest()
            while pending:
                yield from take_oldest()


def _list_shards(url: str) -> tuple[RemoteFolder, dict[str, Entry]]:
    """The folder that holds the shards, and each one's size by name. The URL is a folder, a file or a brace pattern."""
    is_folder = "{" not in url and extension(url) not in _KINDS
    root = url if is_folder else url.partition("{")[0].rpartition("/")[0]
    store = RemoteFolder(root, "--data")
    if is_folder:
        listed = {name: entry for name, entry in store.entries().items() if all(map(visible, name.split("/")))}
        for kind in _KINDS:
            if shards := {name: entry for name, entry in listed.items() if extension(name) == kind}:
                return store, shards
        found = f"It holds {next(iter(listed))}" if listed else "It is empty, or its bucket does not exist"
        raise UsageError(
            f"--data is {url}, where there is no pack, .tar or .parquet file. {found}. To stream a folder of images, "
            "pack it: trainer pack FOLDER URL --shard-size 64MB"
        )
    check_url(url, "--data")  # The rest of the pattern may hold a query.
    if "*" in url:
        raise UsageError(f"--data is {url}, and * is not expanded. Give the folder, or write train-{{000..099}}.tar.")
    try:
        names = list(dict.fromkeys(braceexpand(url.removeprefix(f"{root}/"), escape=False)))
    except ValueError:
        raise UsageError(f"--data is {url}, whose braces do not match. Write as in train-{{000..099}}.tar.") from None
    if len(kinds := set(map(extension, names))) > 1 or not kinds <= set(_KINDS):
        raise UsageError(f"--data is {url}, but a pattern must name uncompressed .tar files alone, or .parquet files.")

    def entry_of(name: str) -> Entry:
        try:
            return store.entry(name)
        except FileNotFoundError:
            raise UsageError(f"--data names {store.url_of(name)}, which does not exist.") from None

    return store, dict(zip(names, in_parallel(entry_of, names), strict=True))


def is_pattern(data: str) -> bool:
    return bool(re.search(r"\{.*(\.\.|,).*\}", data)) and not os.path.exists(os.path.expanduser(data))


class _SpanReader(ShardReader):
    def __init__(self, index: Path, split: str, url: str, shard_names: Sequence[str], digest: str) -> None:
        self._arguments = index, split, url, shard_names, digest
        self.place = f"The {split} split of {url}"
        self.digest = digest
        self._url = url
        self._shard_names = shard_names
        arrays = map_arrays(index)
        self._spans, self._labels = arrays[f"{split}/spans"], arrays[f"{split}/labels"]
        self._names = Ragged(arrays[f"{split}/names"], arrays[f"{split}/offsets"])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments  # A spawned worker maps the index again.

    def read(self, file: Path, places: np.ndarray, rows: np.ndarray) -> ReadImages:
        contents = []
        with file.open("rb", buffering=0) as shard:
            for _, offset, size in self._spans[rows].tolist():
                shard.seek(offset)
                contents.append(shard.read(size))
        return ReadImages(contents, self._labels[rows])

    def labels(self) -> np.ndarray:
        return self._labels

    def name(self, row: int) -> str:
        return f"{self._url}/{self._shard_names[self._spans[row, 0]]}/{os.fsdecode(self._names.at(row).tobytes())}"


def _unpack_parquet(column: str, shard: Path, images: Path) -> None:
    """Parquet has no random access, so the cache keeps a shard's encoded images laid end to end."""
    from trainer.tasks.vision.sources.parquet_images import encoded_images

    with shard.open("rb") as source, images.open("wb") as file:
        for batch in encoded_images(source, column):
            file.writelines(batch.to_pylist())
