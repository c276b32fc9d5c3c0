"""Writing a pack from any source: its images resized and encoded into a safetensors file for each split, or shards."""

import hashlib
import io
import math
import os
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast

import numpy as np
import torch
from PIL import Image
from rich.console import Console
from rich.filesize import decimal
from rich.progress import MofNCompleteColumn, Progress

from trainer.core.console import SafeStream, printable
from trainer.core.errors import UsageError
from trainer.core.files import check_disk_space, is_url, to_json
from trainer.core.ownership import discard, new_folder, temporary_folder
from trainer.core.seeding import keep_generators
from trainer.core.stores import RemoteFolder, open_new_folder
from trainer.data.loader import Loader
from trainer.data.order import whole_pass
from trainer.data.shards import checksum_of
from trainer.launch.accelerator import cores_per_rank
from trainer.settings.base import byte_count
from trainer.tasks.vision.images.batches import tiny_shape
from trainer.tasks.vision.images.decode import BadImageError, as_picture
from trainer.tasks.vision.settings import SourceSettings
from trainer.tasks.vision.sources.arrays import ArrayWriter, Ragged
from trainer.tasks.vision.sources.find import find_splits, local_path
from trainer.tasks.vision.sources.image_keys import keys_of
from trainer.tasks.vision.sources.image_set import ImageSet, Splits, Store
from trainer.tasks.vision.sources.packs import FORMAT_VERSION, MANIFEST
from trainer.tasks.vision.sources.shard_index import is_pattern
from trainer.tasks.vision.sources.sharded_images import class_starts, looks_shuffled
from trainer.tasks.vision.sources.sharded_packs import shard_name, table_name

_ESTIMATE_SAMPLES = 100  # images of each split from which the size is estimated
_LONGEST_JPEG_SIDE = 65_500
_UPLOADS_AT_ONCE = 4


@dataclass(kw_only=True)
class PackSettings(SourceSettings):
    """Packing"""

    format: Literal["jpeg", "raw"] | None = None
    """How the images are stored. raw reads fastest, and is about nine times as large. The default is jpeg, or raw for
    images of up to 64 px."""
    size: int = 256
    """Images with a longer short side are resized to this one. Smaller images are not enlarged."""
    quality: int = 90
    """The quality of the JPEGs, from 1 to 100."""
    workers: int | None = None
    """Processes that decode and resize. The default is one for each core."""
    shard_size: int | str | None = None
    """Cut each split into shards of about this size, such as 64MB, for streaming. DIR may then be a URL."""
    shuffle: bool = True
    """With --shard-size, mix the training images over the shards, so that training needs few of them at once."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("size", lambda side: side > 0, "above 0")
        self.require("quality", lambda quality: 1 <= quality <= 100, "from 1 to 100")
        self.require("workers", lambda count: count >= 0, "at least 0")
        self.require("shuffle", lambda shuffle: shuffle or self.shard_size is not None, "unset without --shard-size")
        if self.shard_size is not None:
            byte_count(self.shard_size, "--shard-size")
            self.require("group_column", lambda _: False, "unset with --shard-size, whose hold-out ignores groups")


class _Entry(NamedTuple):
    content: bytes
    shape: tuple[int, ...]
    digest: bytes


@dataclass
class _EncodedSplit:
    """A dataset of a split's encoded images. For an image that cannot be read, it gives the error instead."""

    images: ImageSet
    settings: PackSettings
    raw: bool

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> _Entry | BadImageError:
        size = self.settings.size
        try:
            image = as_picture(self.images.store.pixels(int(self.images.rows[index]), None, least_side=2 * size))
        except BadImageError as error:
            return error
        if (short := min(image.size)) > size:  # Rounds like torchvision's Resize, so evaluation need not resize.
            image = image.resize((image.width * size // short, image.height * size // short), Image.Resampling.BICUBIC)
        if self.raw:
            content = image.tobytes()
        elif max(image.size) > _LONGEST_JPEG_SIDE:
            reason = f"a JPEG cannot hold its {image.width}×{image.height} pixels, so it needs --format raw"
            return BadImageError(self.images.sample_name(index), reason)
        else:
            image.save(file := io.BytesIO(), "JPEG", quality=self.settings.quality)
            content = file.getvalue()
        return _Entry(content, (image.height, image.width, len(image.getbands())), hashlib.sha256(content).digest())


def write_pack(settings: PackSettings, place: str | Path) -> None:
    """`place` is a folder, or for a pack in shards also a URL."""
    console = Console(file=cast(Any, SafeStream()), markup=False, highlight=False, soft_wrap=True)
    folder = None if is_url(place) else Path(place)
    if folder is None and settings.shard_size is None:
        raise UsageError("A pack at a URL is streamed, and needs shards. Add --shard-size 64MB.")
    store = None if folder else open_new_folder(place, "DIR")
    if folder and (folder.is_file() or any(folder.glob("*"))):
        raise UsageError(f"{folder} exists, and is not an empty folder. Give another, or remove it.")
    is_streamed = is_url(settings.data) or is_pattern(settings.data or "")
    found = Splits() if is_streamed else find_splits(settings, console.print)
    if is_streamed or not all(isinstance(images, ImageSet) for images in found.named().values()):
        raise UsageError("Packing reads the images in any order, so DATA cannot be streamed. Give a local folder.")
    source = local_path(settings.data or "")
    if source and folder and folder.is_relative_to(source) and source.is_dir():
        raise UsageError(f"{folder} lies inside the data, where it could be taken for a class. Put it elsewhere.")
    for note in found.notes:
        console.print(printable(note))
    first = next(iter(found.named().values()))
    kind = settings.format or ("raw" if tiny_shape(first.store, 3) else "jpeg")
    if kind == "raw" and settings.quality != PackSettings.quality:
        raise UsageError("--quality is for --format jpeg, and this pack is raw.")
    is_shuffled = settings.shard_size is not None and settings.shuffle
    if is_shuffled and found.train:
        found.train = found.train.subset(np.random.RandomState(0).permutation(len(found.train)))
    splits = {name: _EncodedSplit(images, settings, kind == "raw") for name, images in found.named().items()}
    size = sum(map(_estimate_bytes, splits.values()))
    count = sum(map(len, splits.values()))
    console.print(
        f"Packing {count:,} images as {kind}, with a short side of at most {settings.size}: about {decimal(size)}."
    )
    try:
        with new_folder(folder) if folder else temporary_folder() as made:
            if not made:
                raise UsageError(f"Another process has made {folder} meanwhile.")
            draft = Path(made)
            if folder:
                check_disk_space(draft, size)
            with closing(_Uploads(store, draft)) as uploads:
                if settings.shard_size is None:
                    facts = {name: _write_split(draft, name, each, console) for name, each in splits.items()}
                else:
                    facts = {name: _write_shards(uploads, name, each, console) for name, each in splits.items()}
                (draft / MANIFEST).write_text(
                    to_json(_manifest(settings, found, kind, facts), indent=2), encoding="utf-8"
                )
                uploads.wait()
                uploads.add(MANIFEST)  # It comes last, and marks the pack as whole.
                uploads.wait()
            written = uploads.size if store else sum(file.stat().st_size for file in draft.rglob("*.*"))
    except OSError as error:
        raise UsageError(f"{place} could not be written: {error.strerror}.") from error
    console.print(f"Wrote {decimal(written)} to {place}. Pass it as --data.")


def _manifest(settings: PackSettings, found: Splits, kind: str, facts: dict[str, Any]) -> dict[str, Any]:
    has_shards = settings.shard_size is not None
    version = FORMAT_VERSION if has_shards else 1 if settings.target == "class" else 2
    manifest: dict[str, Any] = {"format_version": version, "format": kind, "size": settings.size}
    manifest |= {"target": settings.target, "label_columns": found.label_columns} if version > 1 else {}
    manifest |= {"group_column": found.group_column} if found.group_column and not has_shards else {}
    manifest |= {"quality": None if kind == "raw" else settings.quality, "usual": found.defaults}
    # A pack that has shards or lacks images holds out different ones than its source, so its origin must differ.
    holds_out_others = has_shards or any(each["left_out"] for each in facts.values())
    suffix = f"-{next(iter(facts.values()))['digest'][:16]}" if holds_out_others else ""
    return manifest | {"origin": found.origin and found.origin + suffix, "splits": facts}


class _Uploads:
    """Moves finished files from the draft folder to a store, if there is one, so that the disk holds only a few."""

    def __init__(self, store: RemoteFolder | None, folder: Path) -> None:
        self.folder = folder
        self.size = 0
        self._store = store
        self._pool = ThreadPoolExecutor(_UPLOADS_AT_ONCE)
        self._pending: deque[Future[None]] = deque()

    def add(self, name: str) -> bytes:
        """Returns the file's checksum."""
        checksum = checksum_of(self.folder / name)
        self.size += (self.folder / name).stat().st_size
        if self._store:
            self._pending.append(self._pool.submit(self._move, self._store, name))
            self.wait(_UPLOADS_AT_ONCE)
        return checksum

    def wait(self, until_left: int = 0) -> None:
        while len(self._pending) > until_left:
            self._pending.popleft().result()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _move(self, store: RemoteFolder, name: str) -> None:
        store.upload(self.folder / name, name)
        discard(self.folder / name)


def _estimate_bytes(encoded: _EncodedSplit) -> int:
    chosen = np.random.RandomState(0).permutation(len(encoded))[:_ESTIMATE_SAMPLES]
    sizes = [len(entry.content) for index in chosen if isinstance(entry := encoded[index], _Entry)]
    overhead = 40 + encoded.images.labels[0].nbytes + len(_short_name(encoded.images, 0))  # 40 for offsets and a shape
    return round(len(encoded) * (overhead + sum(sizes) / max(1, len(sizes))))


def _write_split(folder: Path, split: str, encoded: _EncodedSplit, console: Console) -> dict[str, Any]:
    images = encoded.images
    digest = hashlib.sha256()
    left_out: list[str] = []
    file = folder / f"{split}.safetensors"
    with closing(ArrayWriter(file)) as writer, closing(_readable(encoded, split, console, left_out)) as entries:
        kept, arrays = _write_images(writer, entries, images, digest)
        arrays |= {} if images.groups is None else {"groups": images.groups[kept]}
        for name, array in (arrays | _names(images, kept)).items():
            writer.add(name, array)
            digest.update(array.tobytes())
        if images.store.kind_of_keys == Store.kind_of_keys:
            writer.add("keys", keys_of(images, console.print)[kept])
    return {"images": len(kept), "digest": digest.hexdigest(), "left_out": left_out, "classes": images.classes}


def _write_shards(uploads: _Uploads, split: str, encoded: _EncodedSplit, console: Console) -> dict[str, Any]:
    images, settings, folder = encoded.images, encoded.settings, uploads.folder
    limit = byte_count(settings.shard_size or 0, "--shard-size")
    left_out: list[str] = []
    kept, sizes, checksums = [], [], []
    (folder / split).mkdir()
    with closing(_readable(encoded, split, console, left_out)) as entries:
        for number, first in enumerate(entries):  # Each shard takes its other images from the same iterator.
            file = folder / shard_name(split, number)
            with closing(ArrayWriter(file)) as writer:
                indices, arrays = _write_images(writer, chain([first], entries), images, hashlib.sha256(), limit)
                for name, array in arrays.items():
                    writer.add(name, array)
            kept.append(np.array(indices))
            sizes.append(file.stat().st_size)
            checksums.append(uploads.add(shard_name(split, number)))
    everything = np.concatenate(kept)
    labels = images.labels[everything]
    index = {"counts": np.array(list(map(len, kept))), "sizes": np.array(sizes)}
    index["checksums"] = np.frombuffer(b"".join(checksums), np.uint8).reshape(len(kept), -1)
    was_permuted = settings.shuffle and split == "train"
    is_shuffled = was_permuted or looks_shuffled(labels, len(kept))
    tables = {}
    for table, arrays in ("index", index), ("labels", {"labels": labels} | _names(images, everything.tolist())):
        with closing(ArrayWriter(folder / table_name(split, table))) as writer:
            for name, array in arrays.items():
                writer.add(name, array)
        tables[table] = uploads.add(table_name(split, table)).hex()
    facts = {"images": len(everything), "digest": tables["index"], "left_out": left_out, "classes": images.classes}
    return facts | {
        "permuted": was_permuted,
        "shuffled": is_shuffled,
        **({} if is_shuffled else {"class_starts": class_starts(labels)}),
        **tables,
    }


def _write_images(
    writer: ArrayWriter, entries: Iterable[tuple[int, _Entry]], images: ImageSet, digest: Any, limit: float = math.inf
) -> tuple[list[int], dict[str, np.ndarray]]:
    """Write images until there are `limit` bytes of them. Returns their indices, and the arrays that go with them."""
    kept, shapes, offsets = [], [], [0]
    for index, entry in entries:
        writer.append("images", entry.content)
        digest.update(entry.digest)
        kept.append(index)
        shapes.append(entry.shape)
        offsets.append(offsets[-1] + len(entry.content))
        if offsets[-1] >= limit:
            break
    return kept, {"image_offsets": np.array(offsets), "shapes": np.array(shapes), "labels": images.labels[kept]}


def _names(images: ImageSet, indices: list[int]) -> dict[str, np.ndarray]:
    names = Ragged.of(_short_name(images, index) for index in indices)
    return {"name_offsets": names.offsets, "names": names.content}


def _readable(
    encoded: _EncodedSplit, split: str, console: Console, left_out: list[str]
) -> Generator[tuple[int, _Entry], None, None]:
    """Each image that can be read, with its index. The names of the others are added to `left_out`."""
    with closing(_entries(encoded, split, console)) as entries:
        for index, entry in enumerate(entries):
            if isinstance(entry, _Entry):
                yield index, entry
            elif encoded.settings.skip_bad_images:
                console.print(printable(f"warning: left out {entry.name}: {entry.reason}."))
                left_out.append(entry.name)
            else:
                raise entry
    if len(left_out) == len(encoded):
        raise UsageError(f"No image of {encoded.images.store.place} can be read.")


def _entries(encoded: _EncodedSplit, split: str, console: Console) -> Generator[_Entry | BadImageError, None, None]:
    workers = cores_per_rank() if encoded.settings.workers is None else encoded.settings.workers
    device = torch.device("cpu")
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    # A refreshing thread could hold a lock at the moment that a worker is forked.
    with Progress(*columns, console=console, auto_refresh=False) as bar, keep_generators(device):
        task = bar.add_task(split, total=len(encoded))
        with closing(Loader(encoded, device, workers=workers, collate_fn=list)) as loader:
            for loaded in loader.load(whole_pass(len(encoded), 64, seed=0, ranks=1, rank=0)):
                yield from loaded.batch
                bar.update(task, advance=loaded.samples, refresh=True)


def _short_name(images: ImageSet, index: int) -> bytes:
    """The sample's name without the folders above the data, which mean nothing on another machine."""
    name = images.sample_name(index)
    above = getattr(images.store, "root", os.path.dirname(images.store.place))
    return os.fsencode(name.removeprefix(f"{above}/"))
