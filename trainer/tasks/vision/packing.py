"""Writing a pack from any source: its images resized and encoded into one safetensors file for each split."""

import hashlib
import io
import os
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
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
from trainer.core.files import check_disk_space, new_folder, to_json
from trainer.core.launch.accelerator import cores_per_rank
from trainer.core.seeding import keep_generators
from trainer.data.loader import Loader
from trainer.data.order import whole_pass
from trainer.tasks.vision.images.batches import tiny_shape
from trainer.tasks.vision.images.decode import BadImageError, as_picture
from trainer.tasks.vision.settings import SourceSettings
from trainer.tasks.vision.sources.arrays import ArrayWriter, Ragged
from trainer.tasks.vision.sources.find import find_splits, local_path
from trainer.tasks.vision.sources.image_set import ImageSet
from trainer.tasks.vision.sources.packs import FORMAT_VERSION, MANIFEST

_ESTIMATE_SAMPLES = 100  # images of each split from which the size is estimated
_LONGEST_JPEG_SIDE = 65_500


@dataclass(kw_only=True)
class PackSettings(SourceSettings):
    """Packing"""

    format: Literal["jpeg", "raw"] | None = None
    """raw reads fastest, and is about nine times as large. Unset, jpeg, or raw for images of up to 64 px."""
    size: int = 256
    """Images with a longer short side are resized to this one. None is enlarged."""
    quality: int = 90
    """Of the JPEGs."""
    workers: int | None = None
    """Processes that decode and resize. Unset, one for each core."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("size", lambda side: side > 0, "above 0")
        self.require("quality", lambda quality: 1 <= quality <= 100, "from 1 to 100")
        self.require("workers", lambda count: count >= 0, "at least 0")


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


def write_pack(settings: PackSettings, folder: Path) -> None:
    console = Console(file=cast(Any, SafeStream()), markup=False, highlight=False, soft_wrap=True)
    if folder.is_file() or any(folder.glob("*")):
        raise UsageError(f"{folder} exists, and is not an empty folder. Give another, or remove it.")
    found = find_splits(settings, console.print)
    source = local_path(settings.data or "")
    if source and folder.is_relative_to(source) and source.is_dir():
        raise UsageError(f"{folder} lies inside the data, where it could be taken for a class. Put it elsewhere.")
    for note in found.notes:
        console.print(printable(note))
    first = next(iter(found.named().values()))
    kind = settings.format or ("raw" if tiny_shape(first.store, 3) else "jpeg")
    if kind == "raw" and settings.quality != PackSettings.quality:
        raise UsageError("--quality is for --format jpeg, and this pack is raw.")
    splits = {name: _EncodedSplit(images, settings, kind == "raw") for name, images in found.named().items()}
    size = sum(map(_estimate_bytes, splits.values()))
    count = sum(map(len, splits.values()))
    console.print(
        f"Packing {count:,} images as {kind}, with a short side of at most {settings.size}: about {decimal(size)}."
    )
    try:
        with new_folder(folder) as draft:
            if not draft:
                raise UsageError(f"Another process has made {folder} meanwhile.")
            check_disk_space(draft, size)
            facts = {name: _write_split(draft / f"{name}.safetensors", each, console) for name, each in splits.items()}
            is_complete = not any(each["left_out"] for each in facts.values())
            version = 1 if settings.target == "class" else FORMAT_VERSION
            manifest: dict[str, Any] = {"format_version": version, "format": kind, "size": settings.size}
            manifest |= {"target": settings.target, "label_columns": found.label_columns} if version > 1 else {}
            manifest |= {"group_column": found.group_column} if found.group_column else {}
            manifest |= {"quality": None if kind == "raw" else settings.quality, "usual": found.defaults}
            # A pack that lacks images holds out different ones than its source, so its origin must differ.
            suffix = "" if is_complete else f"-{next(iter(facts.values()))['digest'][:16]}"
            manifest |= {"origin": found.origin and found.origin + suffix, "splits": facts}
            (draft / MANIFEST).write_text(to_json(manifest, indent=2), encoding="utf-8")
    except OSError as error:
        raise UsageError(f"{folder} could not be written: {error.strerror}.") from error
    written = decimal(sum(file.stat().st_size for file in folder.iterdir()))
    console.print(f"Wrote {written} to {folder}. Give it as --data.")


def _estimate_bytes(encoded: _EncodedSplit) -> int:
    chosen = np.random.RandomState(0).permutation(len(encoded))[:_ESTIMATE_SAMPLES]
    sizes = [len(entry.content) for index in chosen if isinstance(entry := encoded[index], _Entry)]
    overhead = 40 + encoded.images.labels[0].nbytes + len(_short_name(encoded.images, 0))  # 40 for offsets and a shape
    return round(len(encoded) * (overhead + sum(sizes) / max(1, len(sizes))))


def _write_split(file: Path, encoded: _EncodedSplit, console: Console) -> dict[str, Any]:
    images = encoded.images
    digest = hashlib.sha256()
    kept, shapes, left_out = [], [], []
    offsets = [0]
    with closing(ArrayWriter(file)) as writer, closing(_entries(encoded, file.stem, console)) as entries:
        for index, entry in enumerate(entries):
            if isinstance(entry, _Entry):
                writer.append("images", entry.content)
                digest.update(entry.digest)
                kept.append(index)
                shapes.append(entry.shape)
                offsets.append(offsets[-1] + len(entry.content))
            elif encoded.settings.skip_bad_images:
                console.print(printable(f"warning: left out {entry.name}: {entry.reason}."))
                left_out.append(entry.name)
            else:
                raise entry
        if not kept:
            raise UsageError(f"No image of {images.store.place} can be read.")
        names = Ragged.of(_short_name(images, index) for index in kept)
        arrays = {"image_offsets": np.array(offsets), "shapes": np.array(shapes), "labels": images.labels[kept]}
        arrays |= {} if images.groups is None else {"groups": images.groups[kept]}
        for name, array in (arrays | {"name_offsets": names.offsets, "names": names.content}).items():
            writer.add(name, array)
            digest.update(array.tobytes())
    return {"images": len(kept), "digest": digest.hexdigest(), "left_out": left_out, "classes": images.classes}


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
