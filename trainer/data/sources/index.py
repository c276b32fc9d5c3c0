"""A folder's splits, kept in the user's cache until anything that they were read from changes."""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from trainer.data.arrays import Ragged, map_arrays, write_arrays
from trainer.data.image_set import ImageSet, Splits
from trainer.data.sources.listing import Listing, stamp
from trainer.data.stores import Files
from trainer.files import cache_folder, replacing

_RULES = 2  # Raise it when the same files would be labelled differently.
_LEAST_IMAGES = 1000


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
