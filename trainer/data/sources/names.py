"""What the names of files, folders and splits say."""

import os
import re
from collections.abc import Iterable

from timm.utils import natural_key

SPLITS = {"train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
"""In order of preference."""
SYNSET = re.compile(r"n\d{8}")
LABEL_COLUMNS = ("label", "labels", "classname", "class", "classes", "category", "target", "tags", "species", "breed")
"""In order of preference, as `plain` writes them."""
SEVERAL_LABELS = 'A classifier takes one. For several, see "Several labels" in docs/data.md.'


def split_in(path: str) -> str | None:
    """train, val or test, if a word of the path says so: the last, as in train_data/val.csv."""
    words = [word for word in re.findall("[a-z]+", path.lower()) if word in SPLITS]
    return SPLITS[words[-1]] if words else None


def plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())


def extension(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "Thumbs.db", "desktop.ini")


def in_class_order(names: Iterable[str]) -> list[str]:
    """As timm sorts them, with 2 before 10."""
    return sorted(sorted(set(names)), key=natural_key)
