"""Recognising splits from file and folder names, and turning labels into class names."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import product

from timm.utils import natural_key

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
"""The split that each word stands for, in order of preference."""
SYNSET = re.compile(r"n\d{8}")
LABEL_COLUMNS = ("label", "labels", "classname", "class", "classes", "category", "target", "tags", "species", "breed")
"""Headings of label columns, in order of preference and in the form that `plain` returns."""
SEVERAL_LABELS = "For several labels on an image, give --target multilabel, and name their columns with --label-column."
MEASUREMENTS = "To predict numbers, give --target regression. To choose another column, give --label-column."
_MISSING = re.compile(
    r"""
    NA | NaN | nan | NaT | NULL | null | <NA> | -nan | -NaN | \\N | -?1\.\#(IND|QNAN)  # R, pandas, SQL and C
    | (?i: n/a | n\.a\.? )  # as people type it
    | \#(NA | NV | N/[AD] | N/A\ N/A) | Err:\d{3}  # spreadsheets
    | \#[¡¿]?[A-ZÀ-ÞА-Я/]{2,}0?[!?]  # Excel's errors in any of its languages, such as DIV/0! and WERT!
    """,
    re.VERBOSE,
)
_PERHAPS_MISSING = {"-", "--", "?", "–", "—"}


def split_in(path: str) -> str | None:
    """The split named by the last path component that names any: val for train_data/val.csv, None for train_val."""
    for part in reversed(path.lower().split("/")):
        if said := {SPLITS[word] for word in re.findall("[a-z]+", part) if word in SPLITS}:
            return said.pop() if len(said) == 1 else None
    return None


def split_folders(names: Iterable[str]) -> dict[str, str]:
    """The folder of each split: by its bare name, or in a set such as seg_train and seg_test.

    A name such as bullet_train or test_tube that has no counterpart for another split is a class.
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
    """The distinct names in timm's natural order, with 2 before 10."""
    return sorted(sorted(set(names)), key=natural_key)


def normalized(name: str) -> str:
    """Names that look the same are equal in this form. macOS stores an accent apart from its letter."""
    return " ".join(unicodedata.normalize("NFC", name).split())


class LabelRules:
    """Turns labels into classes. A class of a stored run stays a class, whatever its name."""

    def __init__(self, stored_classes: Iterable[str] = ()) -> None:
        names = self.stored_classes = frozenset(stored_classes)
        spellings = Counter(map(normalized, names))
        self.exceptions = frozenset(name for name in names if _is_missing(name) or spellings[normalized(name)] > 1)
        """The stored classes that would otherwise be refused or merged."""

    def is_missing(self, label: str) -> bool:
        return _is_missing(label) and label not in self.exceptions

    def is_missing_class(self, name: str) -> bool:
        """Like `is_missing`, for a declared class such as a folder's name, where a word like NA or nan may be real."""
        return self.is_missing(name) and not name.isalpha()

    def key(self, label: str) -> tuple[str, bool]:
        """A key that is equal for all the labels of one class."""
        return (label, True) if label in self.exceptions else (normalized(label), False)

    def class_names(self, labels: Iterable[str]) -> dict[str, str]:
        """Each label's class. It keeps the data's spelling, and prefers the normalized one if there are several."""
        distinct = sorted(set(labels), key=lambda label: (label != normalized(label), label))
        names: dict[tuple[str, bool], str] = {}
        return {label: names.setdefault(self.key(label), label) for label in distinct}


def notes_on_classes(classes: Sequence[str]) -> list[str]:
    """Point out the classes that may not have been meant as classes."""
    notes = []
    if doubtful := [f'"{name}"' for name in classes if _is_missing(name) or name in _PERHAPS_MISSING]:
        notes.append(f"These names are used as classes, but may stand for missing labels: {', '.join(doubtful)}.")
    look_alikes: dict[str, set[str]] = defaultdict(set)
    for name in classes:
        visible = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", normalized(name))))
        look_alikes[visible.casefold().rstrip(".")].add(name)
    if groups := [" and ".join(map(repr, sorted(names))) for names in look_alikes.values() if len(names) > 1]:
        listed = "; ".join(groups[:3]) + (f"; and {len(groups) - 3:,} more" if len(groups) > 3 else "")
        notes.append(f"These names look alike, but are separate classes: {listed}.")
    return notes


def _is_missing(label: str) -> bool:
    label = label.strip()
    return not label or _MISSING.fullmatch(label) is not None
