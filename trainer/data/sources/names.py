"""What the names of files, folders and splits say."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import product

from timm.utils import natural_key

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
"""In order of preference."""
SYNSET = re.compile(r"n\d{8}")
LABEL_COLUMNS = ("label", "labels", "classname", "class", "classes", "category", "target", "tags", "species", "breed")
"""In order of preference, as `plain` writes them."""
SEVERAL_LABELS = 'A classifier takes one. For several, see "Several labels" in docs/data.md.'


def split_in(path: str) -> str | None:
    """train, val or test, if a part of the path says so: the last, as in train_data/val.csv. train_val says neither."""
    for part in reversed(path.lower().split("/")):
        if said := {SPLITS[word] for word in re.findall("[a-z]+", part) if word in SPLITS}:
            return said.pop() if len(said) == 1 else None
    return None


def split_folders(names: Iterable[str]) -> dict[str, str]:
    """The folder of each split: by its bare name, or in a set such as seg_train and seg_test.

    Alone, bullet_train or test_tube is a class.
    """
    sets: dict[str, dict[str, str]] = defaultdict(dict)
    for word, name in product(SPLITS, sorted(names, key=len)):
        if word in (words := re.findall("[a-z]+", name.lower())) and split_in(name):
            sets[" ".join(other for other in words if other != word)].setdefault(SPLITS[word], name)
    return sets.get("") or next((found for found in sets.values() if len(found) > 1), {})


def plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())


def extension(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "Thumbs.db", "desktop.ini")


def in_class_order(names: Iterable[str]) -> list[str]:
    """As timm sorts them, with 2 before 10."""
    return sorted(sorted(set(names)), key=natural_key)
