"""Listing the files under a folder, and caching its splits in an index that is valid until the files change."""

import hashlib
import json
import math
import os
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from trainer.core.files import cache_folder
from trainer.core.ownership import ForeignFileError, Record
from trainer.tasks.vision.images.decode import EXTENSIONS
from trainer.tasks.vision.sources.arrays import ArrayWriter, Ragged, map_arrays
from trainer.tasks.vision.sources.file_versions import is_settled, stamp
from trainer.tasks.vision.sources.image_set import Files, ImageSet, Splits
from trainer.tasks.vision.sources.names import extension, split_folders, visible
from trainer.tasks.vision.sources.sparse_labels import as_arrays, from_arrays

_INDEX_VERSION = 3  # Raise it when the same files would be labelled differently.
_MIN_IMAGES_TO_INDEX = 1000


@dataclass
class Listing:
    """The files and folders under `root`. All names are relative to it, with forward slashes."""

    root: Path
    images: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    stamps: dict[str, list[int]] = field(default_factory=dict)
    """The `stamp` of every folder that was listed and every file that was read."""
    is_cacheable: bool = True
    """False if something changed so recently that a further change might leave its stamp the same."""
    archives: list[str] = field(default_factory=list)
    spans: list[tuple[int, int, int]] = field(default_factory=list)
    """For images inside `archives`: the archive's number, the offset and the size."""

    def watch(self, path: Path) -> Path:
        """Record the path's stamp. Call this before reading the path."""
        self.stamps[str(path)] = stamp(path)
        self.is_cacheable &= is_settled(self.stamps[str(path)])
        return path

    def add(self, folder: str) -> list[str]:
        """List a folder, whose name ends in a slash or is "" for the root. Returns its subfolders."""
        with os.scandir(self.watch(self.root / folder)) as entries:
            found = sorted((entry.name, entry.is_dir()) for entry in entries if visible(entry.name))
        inner = []
        for name, is_folder in found:
            if not is_folder:
                (self.images if extension(name) in EXTENSIONS else self.others).append(folder + name)
            elif not (self.root / folder).resolve().is_relative_to((self.root / folder / name).resolve()):
                inner.append(folder + name)  # A link back to a parent folder is left out.
        self.folders += inner
        return inner


def list_folder(root: Path, say: Callable[[str], None]) -> Listing:
    """List recursively. If split folders have subfolders, their siblings are skipped: they may be large, or runs."""
    listing = Listing(root)
    say_at = time.monotonic() + 3

    def enter(folders: list[str]) -> None:
        nonlocal say_at
        for name in folders:
            if time.monotonic() > say_at:
                say(f"Listing the files in {root}. Later starts will use an index.")
                say_at = math.inf
            enter(listing.add(f"{name}/"))

    top = listing.add("")
    splits = split_folders(top).values()
    first = [name for name in top if name in splits or name.lower() == "meta"]
    enter(first)
    if not any(name.partition("/")[0] in splits for name in listing.folders if "/" in name):
        enter([name for name in top if name not in first])
    return listing


def indexed(key: list[Any], scan: Callable[[], tuple[Splits, Listing]]) -> Splits:
    """The splits from the cached index if it is still valid, and otherwise from `scan`."""
    digest = hashlib.sha256(json.dumps([_INDEX_VERSION, key]).encode()).hexdigest()
    file = cache_folder() / "index" / f"{digest}.safetensors"
    with suppress(OSError, ValueError, KeyError, RecursionError):  # The index is absent, damaged or stale.
        if known := _read_index(file):
            return known
    splits, listing = scan()
    sets = splits.named().values()
    are_whole_files = all(isinstance(images.store, Files) and len(images) == len(images.store) for images in sets)
    if listing.is_cacheable and sum(map(len, sets)) >= _MIN_IMAGES_TO_INDEX and are_whole_files:
        try:
            _write_index(file, splits, listing)
        except OSError as error:
            splits.notes.append(f"The index cannot be kept in {file.parent}: {error.strerror}. See XDG_CACHE_HOME.")
        except ForeignFileError as error:
            splits.notes.append(f"The index cannot be kept. {error}")
    return splits


def _read_index(file: Path) -> Splits | None:
    arrays = map_arrays(file)
    facts = json.loads(arrays["facts"].tobytes())
    if any(stamp(path) != known for path, known in facts["stamps"].items()):
        return None
    splits = {}
    for name, (place, classes) in facts["splits"].items():
        names, offsets, spans = (arrays[f"{name}/{part}"] for part in ("names", "offsets", "spans"))
        labels = from_arrays(arrays, name, len(classes))
        store = Files(place, facts["root"], Ragged(names, offsets), facts["archives"], spans)
        store.sizes = arrays[f"{name}/sizes"]
        splits[name] = ImageSet.whole(store, labels, classes, arrays.get(f"{name}/groups"))
    return Splits(splits.get("train"), splits.get("val"), splits.get("test"), facts["notes"])


def _write_index(file: Path, splits: Splits, listing: Listing) -> None:
    arrays: dict[str, np.ndarray] = {}
    about = {}
    for name, images in splits.named().items():
        store = images.store
        assert isinstance(store, Files)
        about[name] = store.place, images.classes
        parts = {"names": store.names.content, "offsets": store.names.offsets, "spans": store.spans}
        parts["sizes"] = np.ascontiguousarray(store.sizes)
        parts |= {} if images.groups is None else {"groups": images.groups}
        arrays |= {f"{name}/{part}": array for part, array in (parts | as_arrays(images.compact_labels)).items()}
    facts = {"root": os.fspath(listing.root), "archives": listing.archives, "stamps": listing.stamps}
    text = json.dumps(facts | {"splits": about, "notes": splits.notes})
    file.parent.mkdir(parents=True, exist_ok=True)
    with Record(file.parent).replacing(file.name) as draft, closing(ArrayWriter(draft)) as writer:
        for name, array in arrays.items():
            writer.add(name, array)
        writer.append("facts", text.encode())
