"""Finding the images that `--data` names, and their splits."""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from timm.utils import natural_key

from trainer.data.builtin import BUILTIN
from trainer.data.decode import EXTENSIONS
from trainer.data.image_set import ImageSet
from trainer.errors import UsageError

_TRAIN = ("train", "training")
_VALIDATION = ("val", "valid", "validation", "test")  # in order of preference


@dataclass
class Splits:
    train: ImageSet | None
    """The training split; or everything, when the data is not split."""
    val: ImageSet | None
    notes: list[str] = field(default_factory=list)
    """What the user should be told about what was found."""
    test: ImageSet | None = None
    """A labelled test split that stands beside a validation split."""


def find_splits(data: str) -> Splits:
    """The splits as they are stored."""
    if data in BUILTIN:
        return Splits(*BUILTIN[data]())
    root = Path(data).expanduser().resolve()
    if not root.is_dir():
        raise UsageError(
            f"--data is {data}, which is not a folder. Give a folder of class folders, or one of {', '.join(BUILTIN)}."
        )
    try:
        return _read_folder(root)
    except OSError as error:
        raise UsageError(f"{error.filename} cannot be read: {error.strerror}.") from error


def training_splits(data: str, val_fraction: float) -> Splits:
    """The splits in train's numbering, with validation held out of it if none is stored."""
    found = find_splits(data)
    if found.train is None:
        raise UsageError(f"{data} has a validation split but no train folder.")
    if len(found.train.classes) < 2:
        raise UsageError(f'{found.train.root} has only the class "{found.train.classes[0]}". Give each class a folder.')
    if found.val is not None or not val_fraction:
        classes, owner = found.train.classes, str(found.train.root)
        val, test = (split and split.numbered_as(classes, owner) for split in (found.val, found.test))
        return Splits(found.train, val, found.notes, test)
    train, val = found.train.hold_out(val_fraction)
    if not len(val):
        raise UsageError(
            f"{data} has one image in each class, so none can be held out. Add a val folder, or set --val-fraction 0."
        )
    note = f"{data} has no validation split: holding out a fixed {val_fraction:.0%} of each class, {len(val):,} images."
    return Splits(train, val, [*found.notes, note])


def evaluation_split(data: str, val_fraction: float, trained_on: Mapping[str, Any]) -> tuple[ImageSet, list[str]]:
    """The validation split; or the hold-out, if a run was trained on this very data; or else all of it."""
    found = find_splits(data)
    if found.val is not None:
        return found.val, found.notes
    assert found.train is not None
    train, held_out = found.train.hold_out(val_fraction) if val_fraction else (found.train, None)
    if train.fingerprint() == trained_on.get("train fingerprint"):
        if held_out is None:
            raise UsageError(f"The run trained on all of {data}, with --val-fraction 0. Give other images as --data.")
        return held_out, [*found.notes, f"{data} is the run's own data: scoring its {len(held_out):,} held-out images."]
    if str(Path(data).expanduser().resolve()) == trained_on.get("path"):
        raise UsageError(
            f"{data} has changed since the run trained on it, so its hold-out cannot be told from its training "
            "images. Restore it, or give other images as --data."
        )
    return found.train, [*found.notes, f"{data} has no validation split: scoring all {len(found.train):,} images."]


def _read_folder(root: Path) -> Splits:
    notes: list[str] = []
    folders = {folder.name.lower(): folder for folder in _folders(root)}
    train_folder = next((folders[name] for name in _TRAIN if name in folders), None)
    val_folders = [folders[name] for name in _VALIDATION if name in folders]
    only_splits = bool(folders) and folders.keys() <= {*_TRAIN, *_VALIDATION}
    # Among "bus" and "car", a "train" that holds images and no folders is a class.
    if not only_splits and not any(_folders(folder) for folder in [train_folder, *val_folders] if folder):
        return Splits(_read_classes(root, notes), None, notes)
    train = _read_classes(train_folder, notes) if train_folder else None
    labelled: list[ImageSet] = []
    for folder in val_folders:
        is_test, names = folder.name.lower() == "test", {inner.name for inner in _folders(folder)}
        if train and is_test and not names & set(train.classes):
            notes.append(f"{folder} has no class folders like train's, so it is not used.")
        elif not labelled or (train and is_test):
            labelled.append(_read_classes(folder, notes))
    val, test, *_ = *labelled, None, None
    return Splits(train, val, notes, test)


def _read_classes(root: Path, notes: list[str]) -> ImageSet:
    classes = [folder.name for folder in _folders(root)]
    others = Counter(path.suffix.lower() for path in root.iterdir() if _visible(path.name) and path.is_file())
    names: list[bytes] = []
    labels: list[int] = []
    for label, name in enumerate(classes):
        files = sorted(_files(root, name))
        images = [file for file in files if _extension(file) in EXTENSIONS]
        others.update(extension for extension in map(_extension, files) if extension not in EXTENSIONS)
        if not images:
            notes.append(f"{root / name} holds no images. It keeps its class number.")
        names += map(os.fsencode, images)
        labels += [label] * len(images)
    counts = ", ".join(f"{count:,} {extension or 'with no extension'}" for extension, count in others.most_common())
    if not names:
        raise UsageError(
            f"{root} has no class folders with images in them{f' (its files: {counts})' if counts else ''}. "
            f"Lay it out as {root.name}/CLASS/IMAGE.jpg."
        )
    if others:
        notes.append(f"Files in {root} that are not read, being of another kind or in no class folder: {counts}.")
    return ImageSet(np.array(names), np.array(labels), classes, root)


def _files(root: Path, folder: str) -> list[str]:
    """The files under a folder of `root`, at any depth, by their names from `root`."""
    found = []
    with os.scandir(root / folder) as entries:
        for entry in entries:
            if not _visible(entry.name):
                continue
            if not entry.is_dir():
                found.append(f"{folder}/{entry.name}")
            elif not (root / folder).resolve().is_relative_to(Path(entry).resolve()):  # not a link back up
                found += _files(root, f"{folder}/{entry.name}")
    return found


def _folders(root: Path) -> list[Path]:
    """Sorted as timm does it, with 2 before 10."""
    with os.scandir(root) as entries:
        names = [entry.name for entry in entries if entry.is_dir() and _visible(entry.name)]
    return [root / name for name in sorted(sorted(names), key=natural_key)]


def _visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "Thumbs.db", "desktop.ini")


def _extension(name: str) -> str:
    return os.path.splitext(name)[1].lower()
