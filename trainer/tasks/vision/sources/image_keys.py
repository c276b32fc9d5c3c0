"""An image's key: a short digest of its bytes, by which it is known under any name, label or folder."""

import hashlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from trainer.core.files import cache_folder
from trainer.core.ownership import ForeignFileError, Record
from trainer.tasks.vision.images.decode import DecodeError
from trainer.tasks.vision.sources.arrays import ArrayWriter, map_arrays
from trainer.tasks.vision.sources.image_set import ImageSet, Store

Say = Callable[[str], None]
KEY_BYTES = 5
"""Every checkpoint lists the keys. Two images that share one by chance are only kept on the same side."""
_IMAGES_FOR_A_THREAD = 256
_MANY_IMAGES = 10_000


def keys_of(images: ImageSet, say: Say) -> np.ndarray:
    """Each sample's key. The cache keeps them, so that only new and changed files are read."""
    store = images.store
    if store.stored_keys is not None:
        return store.stored_keys[images.rows]
    versions = np.fromiter(store.versions(images.rows.tolist()), np.int64, len(images))
    file = cache_folder() / "index" / f"keys-{hashlib.sha256(os.fsencode(store.place)).hexdigest()}.safetensors"
    keys = _cached_keys(file, versions)
    unread = np.flatnonzero(keys < 0)
    if len(unread) >= _MANY_IMAGES:
        say(f"Reading {len(unread):,} images of {store.place} to find identical ones. Later starts will use an index.")
    keys[unread] = _read_keys(store, images.rows[unread])
    is_lasting = (versions != 0) & (keys != 0)
    if is_lasting[unread].any():
        with suppress(OSError, ForeignFileError):  # Without a cache they are read again.
            _write_cache(file, versions[is_lasting], keys[is_lasting])
    return keys


def _read_keys(store: Store, rows: np.ndarray) -> list[int]:
    def key(row: int) -> int:
        try:
            return int.from_bytes(hashlib.sha256(bytes(store.read(row))).digest()[:KEY_BYTES])
        except (FileNotFoundError, PermissionError, DecodeError):  # A bad image is reported when it is loaded.
            return 0

    parts = np.array_split(rows, len(rows) // _IMAGES_FOR_A_THREAD + 1)
    with ThreadPoolExecutor() as pool:
        return [each for keys in pool.map(lambda part: list(map(key, part.tolist())), parts) for each in keys]


def _cached_keys(file: Path, versions: np.ndarray) -> np.ndarray:
    """-1 for each version that the cache lacks."""
    with suppress(OSError, ValueError, KeyError, IndexError, RecursionError):  # The cache is absent or damaged.
        cached = map_arrays(file)
        places = np.searchsorted(cached["versions"], versions) % len(cached["versions"])
        return np.where(cached["versions"][places] == versions, cached["keys"][places], -1)
    return np.full(len(versions), -1)


def _write_cache(file: Path, versions: np.ndarray, keys: np.ndarray) -> None:
    order = np.argsort(versions)
    file.parent.mkdir(parents=True, exist_ok=True)
    with Record(file.parent).replacing(file.name) as draft, closing(ArrayWriter(draft)) as writer:
        writer.add("versions", versions[order])
        writer.add("keys", keys[order])
