"""Reading a pack: a pack.json, and a safetensors file for each split, or shards."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from rich.filesize import decimal

from trainer.core.errors import UsageError
from trainer.core.files import check_disk_space
from trainer.core.ownership import new_folder
from trainer.tasks.vision.images.decode import decode_plain_jpeg
from trainer.tasks.vision.settings import SourceSettings
from trainer.tasks.vision.sources.arrays import Ragged, map_arrays
from trainer.tasks.vision.sources.image_set import ImageSet, Splits, Store
from trainer.tasks.vision.sources.sharded_packs import read_sharded_split

FORMAT_VERSION = 3
"""A pack has the lowest version that can hold it: 1 for classes, 2 for other kinds of label, and 3 for shards."""
MANIFEST = "pack.json"


class _PackStore(Store):
    def __init__(self, file: Path, raw: bool, digest: str) -> None:
        self.place = str(file)
        self._raw = raw
        self._digest = digest
        arrays = map_arrays(file)
        self._images = Ragged(arrays["images"], arrays["image_offsets"])
        self._names = Ragged(arrays["names"], arrays["name_offsets"])
        self._shapes = arrays["shapes"]
        self.labels = arrays["labels"]
        self.groups = arrays.get("groups")
        self.stored_keys = arrays.get("keys")
        if self.stored_keys is None:  # Releases 1.0 and 1.1 stored none, and a packed image has other bytes.
            self.kind_of_keys = f"pack {digest}"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (Path(self.place), self._raw, self._digest)  # A spawned worker maps the file again.

    def __len__(self) -> int:
        return len(self.labels)

    def read(self, row: int) -> bytes | np.ndarray:
        content = self._images.at(row)
        return content.reshape(self._shapes[row]) if self._raw else content.tobytes()

    def pixels(self, row: int, channels: int | None, least_side: int | None = None) -> np.ndarray:
        if self._raw or channels != 3:
            return super().pixels(row, channels)
        with self._reading(row):  # We encoded this JPEG, so its header needs no check.
            return decode_plain_jpeg(self._images.at(row))

    def name(self, row: int) -> str:
        return f"{self.place}/{os.fsdecode(self._names.at(row).tobytes())}"

    def versions(self, rows: list[int]) -> Iterable[int]:
        version = int(self._digest[:15], 16)
        return (hash((version, row)) for row in rows)

    def identity(self) -> bytes:
        return self._digest.encode()


def is_pack(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def is_in_shards(manifest: dict[str, Any]) -> bool:
    return manifest["format_version"] >= 3


def read_manifest(folder: Path | str, content: bytes | None = None) -> dict[str, Any]:
    try:
        manifest = json.loads(content or Path(folder, MANIFEST).read_bytes())
        version = manifest["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{folder}/{MANIFEST} is not a pack's: {error!r}.") from error
    except RecursionError:
        raise UsageError(f"{folder}/{MANIFEST} is nested too deeply to be a pack's. Make the pack again.") from None
    if version not in range(1, FORMAT_VERSION + 1):
        raise UsageError(
            f"{folder} is a pack of format version {version}, and this release reads up to version {FORMAT_VERSION}. "
            "Upgrade accel-trainer."
        )
    if missing := {"format", "size", "usual", "origin", "splits"} - manifest.keys():
        raise UsageError(f"{folder}/{MANIFEST} lacks {', '.join(sorted(missing))}. Make the pack again.")
    if not isinstance(manifest["splits"], dict) or not isinstance(manifest["usual"], dict):
        raise UsageError(f'{folder}/{MANIFEST} is damaged: "splits" and "usual" must be objects. Make the pack again.')
    return manifest


def read_pack(folder: Path | str, settings: SourceSettings, pack_json: bytes | None = None) -> Splits:
    """For a pack at a URL, the caller has read its pack.json."""
    manifest = read_manifest(folder, pack_json)
    if pack_json and not is_in_shards(manifest):
        raise UsageError(f"{folder} is a pack without shards. Download it, or make it again with --shard-size 64MB.")
    target, columns = manifest.get("target", "class"), manifest.get("label_columns", [])
    group_column = manifest.get("group_column")
    if settings.target not in (target, "none"):
        raise UsageError(f"{folder} was packed with --target {target}, and --target is {settings.target} here.")
    if settings.image_column or settings.label_columns not in ([], columns):
        raise UsageError(f"{folder} has no columns to choose from. Remove --image-column and --label-column.")
    if settings.group_column not in (None, group_column):
        raise UsageError(f"{folder} lacks those groups. Make the pack with --group-column {settings.group_column}.")
    found: dict[str, Any] = {}
    for split, facts in manifest["splits"].items():
        file = f"{folder}/{MANIFEST}" if is_in_shards(manifest) else f"{folder}/{split}.safetensors"
        try:
            if is_in_shards(manifest):
                found[split] = read_sharded_split(str(folder), split, manifest, settings)
            else:
                store = _PackStore(Path(file), manifest["format"] == "raw", facts["digest"])
                found[split] = ImageSet.whole(store, store.labels, facts["classes"], store.groups)
        except UsageError:
            raise
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise UsageError(f"{file} is cut short or damaged. Copy the pack again, or make it again.") from error
    train, val, test = (found.get(split) for split in ("train", "val", "test"))
    splits = Splits(
        train, val, test, [], manifest["usual"], manifest["origin"], manifest["size"], columns, group_column
    )
    return splits if settings.target == target else splits.without_labels()


def stage(pack: Path, disk: Path, say: Callable[[str], None]) -> Path:
    """Copy a pack to `disk` unless it is there already, and return the copy, which is named after its content."""
    manifest = read_manifest(pack)
    if is_in_shards(manifest):
        raise UsageError(f"--stage copies a pack without shards. To cache these shards, give --data file://{pack}")
    files = [pack / MANIFEST, *(pack / f"{split}.safetensors" for split in manifest["splits"])]
    copy = disk / f"pack-{hashlib.sha256(files[0].read_bytes()).hexdigest()[:16]}"
    size = sum(file.stat().st_size for file in files)
    try:
        with new_folder(copy) as draft:
            if draft:
                check_disk_space(draft, size)
                say(f"Copying {pack} ({decimal(size)}) to {copy}.")
                for file in files:
                    shutil.copyfile(file, draft / file.name)
    except OSError as error:
        raise UsageError(f"--stage {disk} cannot take the pack: {error.strerror}.") from error
    return copy
