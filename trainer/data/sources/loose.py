"""Image files with no labels, for prediction."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from trainer.data.arrays import Ragged
from trainer.data.image_set import ImageSet
from trainer.data.sources.listing import Listing
from trainer.data.stores import Files
from trainer.errors import UsageError


def loose_images(paths: Iterable[str | os.PathLike[str]]) -> ImageSet:
    """The files, and the images anywhere under the folders, named as they were given. Every label is 0."""
    names: list[str] = []
    for path in (Path(path).expanduser() for path in paths):
        if not path.exists():
            raise UsageError(f"There is no file or folder {path}.")
        names += [str(path / name) for name in _images_under(path)] if path.is_dir() else [str(path)]
    if not names:
        raise UsageError("There is nothing to predict. Give image files, or folders of them.")
    store = Files("the images", "", Ragged.of(map(os.fsencode, names)), (), np.empty(0))
    return ImageSet.whole(store, np.zeros(len(names)), [])


def _images_under(folder: Path) -> list[str]:
    listing, left = Listing(folder), [""]
    try:
        while left:
            left += [f"{name}/" for name in listing.add(left.pop())]
    except OSError as error:
        raise UsageError(f"{error.filename} cannot be read: {error.strerror}.") from error
    if not listing.images:
        raise UsageError(f"There are no images under {folder}.")
    return sorted(listing.images)
