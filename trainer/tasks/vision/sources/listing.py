"""The files under a folder, with a record by which any change to them is noticed."""

import hashlib
import json
import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from trainer.core.files import cache_folder, replacing
from trainer.tasks.vision.images.decode import EXTENSIONS
from trainer.tasks.vision.sources.arrays import Ragged, map_arrays, write_arrays
from trainer.tasks.vision.sources.image_set import Files, ImageSet, Splits
from trainer.tasks.vision.sources.names import extension, split_folders, visible

_COARSEST_CLOCK_NS = 2 * 10**9
_RULES = 2  # Raise it when the same files would be labelled differently.
_LEAST_IMAGES = 1000


def stamp(path: str | Path) -> list[int]:
    """Changes when a file is written, or when a folder gains, loses or renames an entry."""
    status = os.stat(path)
    return [status.st_mtime_ns, status.st_ctime_ns, status.st_size]


@dataclass
class Listing:
    """All names are from `root`, with forward slashes."""

    root: Path
    images: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    stamps: dict[str, list[int]] = field(default_factory=dict)
    """Of everything that was listed or read."""
    settled: bool = True
    """False if something is so new that a further change might leave its stamp as it is."""
    archives: list[str] = field(default_factory=list)
    spans: list[tuple[int, int, int]] = field(default_factory=list)
    """For images inside `archives`: the archive's number, the offset and the size."""

    def watch(self, path: Path) -> Path:
        """Call this before reading."""
        self.stamps[str(path)] = stamp(path)
        self.settled &= abs(time.time_ns() - self.stamps[str(path)][0]) > _COARSEST_CLOCK_NS
        return path

    def add(self, folder: str) -> list[str]:
        """List a folder, named with a closing slash or as "". Returns the folders in it."""
        with os.scandir(self.watch(self.root / folder)) as entries:
            found = sorted((entry.name, entry.is_dir()) for entry in entries if visible(entry.name))
        inner = []
        for name, is_folder in found:
            if not is_folder:
                (self.images if extension(name) in EXTENSIONS else self.others).append(folder + name)
            elif not (self.root / folder).resolve().is_relative_to((self.root / folder / name).resolve()):
                inner.append(folder + name)  # It is not a link back up.
        self.folders += inner
        return inner


def list_folder(root: Path, say: Callable[[str], None]) -> Listing:
    """Beside split folders that hold folders, others are not entered: they may be large, or hold runs."""
    listing, say_at = Listing(root), time.monotonic() + 3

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


def indexed(key: list[str | None], scan: Callable[[], tuple[Splits, Listing]]) -> Splits:
    file = cache_folder() / "index" / f"{hashlib.sha256(json.dumps([_RULES, key]).encode()).hexdigest()}.safetensors"
    with suppress(OSError, ValueError, KeyError, RecursionError):  # absent, damaged, or about something that is gone
        if known := _read(file):
            return known
    splits, listing = scan()
    stores = [images.store for images in splits.named().values()]
    if listing.settled and sum(map(len, stores)) >= _LEAST_IMAGES and isinstance(stores[0], Files):
        try:
            _write(file, splits, listing)
        except OSError as error:
            splits.notes.append(f"The index cannot be kept in {file.parent}: {error.strerror}. See XDG_CACHE_HOME.")
    return splits


def _read(file: Path) -> Splits | None:
    arrays = map_arrays(file)
    facts = json.loads(arrays["facts"].tobytes())
    if any(stamp(path) != known for path, known in facts["stamps"].items()):
        return None
    splits = {}
    for name, (place, classes) in facts["splits"].items():
        names, offsets, spans, labels = (arrays[f"{name}/{part}"] for part in ("names", "offsets", "spans", "labels"))
        store = Files(place, facts["root"], Ragged(names, offsets), facts["archives"], spans)
        splits[name] = ImageSet.whole(store, labels, classes)
    return Splits(splits.get("train"), splits.get("val"), splits.get("test"), facts["notes"])


def _write(file: Path, splits: Splits, listing: Listing) -> None:
    arrays: dict[str, np.ndarray] = {}
    about = {}
    for name, images in splits.named().items():
        store = images.store
        assert isinstance(store, Files)
        about[name] = store.place, images.classes
        parts = {"names": store.names.content, "offsets": store.names.offsets, "spans": store.spans}
        arrays |= {f"{name}/{part}": array for part, array in (parts | {"labels": images.labels}).items()}
    facts = {"root": os.fspath(listing.root), "archives": listing.archives, "stamps": listing.stamps}
    text = json.dumps(facts | {"splits": about, "notes": splits.notes})
    file.parent.mkdir(parents=True, exist_ok=True)
    with replacing(file) as draft:
        write_arrays(draft, arrays | {"facts": np.frombuffer(text.encode(), np.uint8)})
