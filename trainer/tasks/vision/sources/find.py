"""Detecting what kind of data `--data` names, choosing its splits, and listing images to predict on."""

import copy
import dataclasses
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trainer.core import files
from trainer.core.errors import UsageError, suggestion
from trainer.core.stores import RemoteFolder
from trainer.tasks.vision.images.decode import HEIC, NEEDS_HEIC, can_read_heic
from trainer.tasks.vision.settings import DataSettings, SourceSettings
from trainer.tasks.vision.sources.archives import read_archives
from trainer.tasks.vision.sources.arrays import Ragged
from trainer.tasks.vision.sources.builtin import BUILTIN, read_builtin
from trainer.tasks.vision.sources.earlier_run import EarlierRun
from trainer.tasks.vision.sources.hold_out import check_own_validation, hold_out
from trainer.tasks.vision.sources.image_keys import Say
from trainer.tasks.vision.sources.image_set import Files, ImageSet, Splits
from trainer.tasks.vision.sources.labelling import KAGGLE_IMAGES, Labelling
from trainer.tasks.vision.sources.listing import Listing, indexed, list_folder
from trainer.tasks.vision.sources.names import LabelRules, extension, notes_on_classes
from trainer.tasks.vision.sources.packs import MANIFEST, is_pack, read_pack, stage
from trainer.tasks.vision.sources.records import read_splits
from trainer.tasks.vision.sources.scored_images import images_to_score
from trainer.tasks.vision.sources.shard_index import ShardIndex, is_pattern
from trainer.tasks.vision.sources.table_records import table_records
from trainer.tasks.vision.sources.tables import TABLE_EXTENSIONS, NoLabelsError

KINDS = f"a folder of images, a pack, a URL of shards, a hub dataset as OWNER/NAME, or one of {', '.join(BUILTIN)}"
_MOST_STRAY_IMAGES = 10


def local_path(data: str) -> Path | None:
    """The path that --data names, or None for a URL or a name. A folder of that name wins, unless it is a run."""
    if files.is_url(data):
        return None
    path = Path(data).expanduser()
    if data in BUILTIN:
        return path.resolve() if path.is_dir() and not (path / "summary.json").exists() else None
    is_hub_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(:.+)?", data) and not Path(path.parts[0]).exists()
    return None if is_hub_name else path.resolve()


def shard_index(settings: SourceSettings, trained_on: Mapping[str, Any] | None = None) -> ShardIndex | None:
    """If --data names tars or parquet files to stream: by a URL, or by a brace pattern."""
    data = settings.data or ""
    if _pack_json_at(data) if files.is_url(data) else not is_pattern(data):
        return None
    settings = copy.copy(settings)
    settings.label_column = settings.label_column or (trained_on or {}).get("label columns")
    settings.check_source()
    settings.require("group_column", lambda _: False, "unset for data that is streamed")
    return ShardIndex(data if files.is_url(data) else os.path.abspath(os.path.expanduser(data)), settings)


def _pack_json_at(url: str) -> bytes | None:
    names_files = "{" in url or extension(url) in (".tar", ".parquet")
    return None if names_files else RemoteFolder(url, "--data").read(MANIFEST)


def find_splits(
    settings: SourceSettings, say: Say = print, stage_in: str | None = None, stored_classes: Sequence[str] = ()
) -> Splits:
    """The splits as they are stored. `say` is called with a message about any slow work.

    `stored_classes` are the classes of a run that is resumed or evaluated. They are never merged with each other,
    or treated as missing labels.
    """
    if not (data := settings.data):
        raise UsageError(f"--data is required: {KINDS}.")
    path = local_path(data)
    packed = path is not None and is_pack(path)
    if stage_in and files.is_url(data):
        raise UsageError("--stage copies a local pack. Shards from a URL are kept in --cache-dir. Remove --stage.")
    if stage_in and not packed:
        raise UsageError(f"--stage copies a pack, and {data} is not one. Make one with: trainer pack {data} DIR")
    settings.check_source()
    try:
        if path and packed:
            return read_pack(stage(path, Path(stage_in).expanduser(), say) if stage_in else path, settings)
        if files.is_url(data) and (pack_json := _pack_json_at(data)):
            return read_pack(data.rstrip("/"), settings, pack_json)
        index = shard_index(settings)
        found = index.splits(say) if index else _read(data, path, settings, LabelRules(stored_classes), say)
        found.origin = found.train.origin() if found.train and not found.val else None
    except OSError as error:
        raise UsageError(f"{error.filename or data} cannot be read: {error.strerror or error}.") from error
    found.label_columns = settings.label_columns if settings.target != "class" else []
    found.group_column = settings.group_column
    return found


def training_splits(
    settings: DataSettings, say: Say = print, stored_classes: Sequence[str] = (), earlier: EarlierRun | None = None
) -> Splits:
    """The splits, all with train's class numbers. If there is no validation split, one is held out of train."""
    found = find_splits(settings, say, settings.stage, stored_classes)
    data = settings.data
    fraction = settings.val_fraction
    if found.train is None:
        raise UsageError(f"{data} has a validation split but no train split.")
    classes = found.train.classes
    owner = found.train.store.place
    if len(classes) < 2 and settings.target == "class":
        raise UsageError(
            f'{owner} has only the class "{classes[0]}". Give each class a folder, or add a table of labels.'
        )
    found.notes += notes_on_classes(classes)
    found.val, found.test = (split and split.numbered_as(classes, owner) for split in (found.val, found.test))
    earlier = earlier or EarlierRun()
    if settings.folds:
        return _with_fold(found, settings, earlier, say)
    if found.val is not None:
        check_own_validation(found.val, earlier, say)
        return found
    found = hold_out(found, settings, earlier, say)
    if not fraction:
        return found
    if not (val := found.val):
        raise UsageError(
            f"{data} has one image in each class, not counting identical copies, so none can be held out. "
            "Add a val folder, or set --val-fraction 0."
        )
    is_by_class = settings.target == "class" and val.groups is None and isinstance(val, ImageSet)
    share = f"{fraction:.0%} of {'each class' if is_by_class else 'the images'}"
    note = f"{data} has no validation split: holding out a fixed {share}, {_count(val, found.group_column)}."
    return dataclasses.replace(found, notes=[*found.notes, note])


def _with_fold(found: Splits, settings: DataSettings, earlier: EarlierRun, say: Say) -> Splits:
    """Only the training split is divided, so that the data's own held-out images stay unseen by every fold."""
    assert found.train
    found.origin = found.origin or found.train.origin()
    folded = hold_out(found, settings, earlier, say)
    assert folded.val
    notes = [f"Validating on fold {settings.fold} of {settings.folds}, {_count(folded.val, found.group_column)}."]
    if found.val:
        fate = "is not used" if found.test else "is scored as test"
        notes.append(f"{found.val.store.place} is in no fold, and {fate}.")
    return dataclasses.replace(folded, test=found.test or found.val, notes=folded.notes + notes)


def _count(images: ImageSet, group_column: str | None) -> str:
    groups = "" if images.groups is None else f' in {len(np.unique(images.groups)):,} whole groups by "{group_column}"'
    return f"{len(images):,} images{groups}"


def evaluation_splits(
    settings: DataSettings, trained_on: Mapping[str, Any], say: Say = print, wants_train: bool = False
) -> Splits:
    """The validation and test splits. Without them, the hold-out if this is the run's own data, or else all images."""
    settings = copy.copy(settings)
    data = settings.data
    path = local_path(data or "")
    if not (
        is_pack(path) if path else data and files.is_url(data) and _pack_json_at(data)
    ):  # Other data is taken to have the run's columns, unless flags name others.
        settings.label_column = settings.label_column or trained_on.get("label columns")
    read = partial(find_splits, settings, say, settings.stage, trained_on.get("classes") or ())
    found = read()
    run, groups = EarlierRun(trained_on), trained_on.get("group column")
    if groups not in (None, found.group_column) and run.has_origin(found):
        settings.group_column = groups
        found = read()
    settings.data = str(path or data)
    return images_to_score(found, settings, run, wants_train, say)


def _read(data: str, path: Path | None, settings: SourceSettings, rules: LabelRules, say: Say) -> Splits:
    if path is None and data in BUILTIN:
        if settings.image_column or settings.label_column or settings.group_column:
            raise UsageError(
                f"{data} has no columns to choose from. Remove --image-column, --label-column and --group-column."
            )
        settings.require("target", lambda target: target in ("class", "none"), f"class or none for {data}")
        return read_builtin(data) if settings.target == "class" else read_builtin(data).without_labels()
    if path is None or any((path / name).is_file() for name in ("dataset_dict.json", "dataset_info.json")):
        from trainer.tasks.vision.sources import hugging_face  # This import takes a second.

        return hugging_face.from_disk(path, settings, rules) if path else hugging_face.from_hub(data, settings, rules)
    if not path.exists():
        raise UsageError(f"--data is {data}, which does not exist.{suggestion(data, BUILTIN)} Give {KINDS}.")
    path = path / KAGGLE_IMAGES if (path / KAGGLE_IMAGES).is_dir() else path
    key = [str(path), settings.image_column, settings.label_column, settings.target, settings.group_column]
    key += sorted(rules.exceptions if settings.target == "class" else rules.stored_classes)
    return indexed(key, lambda: _scan(path, settings, rules, say))


def _scan(path: Path, settings: SourceSettings, rules: LabelRules, say: Say) -> tuple[Splits, Listing]:
    table = path if path.is_file() and extension(path.name) in TABLE_EXTENSIONS else None
    if path.is_file() and not table:
        listing = Listing(path.parent, others=[path.name])
        if found := _read_containers(listing, settings, rules, say):
            return found, listing
        raise UsageError(f"--data is the file {path}, which is not a table of labels, a parquet file or a tar.")
    listing = list_folder(path.parent if table else path, say)
    if (photos := sum(extension(name) in HEIC for name in listing.images)) and not can_read_heic():
        raise UsageError(f"{path} has {photos:,} .heic or .heif files. {NEEDS_HEIC}")
    try:
        read_records = partial(table_records, listing, settings, table)
        labelled = read_splits(
            settings, rules, lambda: Labelling(listing, settings, rules, table).splits(), read_records
        )
    except NoLabelsError:
        if not table and (found := _read_containers(listing, settings, rules, say)):
            return found, listing
        raise
    # One folder of pictures beside parquet files or tars, such as a README's, is not the data.
    is_stray = False
    if not table and not labelled.val and (images := labelled.train):
        is_stray = {"class": len(images.classes) == 1, "none": len(images) <= _MOST_STRAY_IMAGES}.get(
            settings.target, False
        )
    return (is_stray and _read_containers(listing, settings, rules, say)) or labelled, listing


def _read_containers(listing: Listing, settings: SourceSettings, rules: LabelRules, say: Say) -> Splits | None:
    if parquet := [name for name in listing.others if extension(name) == ".parquet"]:
        from trainer.tasks.vision.sources import hugging_face

        return hugging_face.from_parquet(listing.root, parquet, settings, rules)
    if tars := [name for name in listing.others if extension(name) == ".tar"]:
        say(f"Listing the images in {len(tars):,} tar file(s).")
        return read_archives(listing, tars, settings, rules)
    for name in listing.others:
        if re.search(r"\.(tar\.\w+|tgz)$", name) and "devkit" not in name:
            raise UsageError(
                f"{listing.root / name} is compressed, so it cannot be read in place. Decompress it to a .tar."
            )
    return None


def loose_images(paths: Iterable[str | os.PathLike[str]]) -> ImageSet:
    """The files, and the images anywhere under the folders, named as they were given. Every label is 0."""
    names: list[str] = []
    for path in (files.local_path(path, "An image to predict on") for path in paths):
        if not path.exists():
            raise UsageError(f"There is no file or folder {path}.")
        names += [str(path / name) for name in _images_under(path)] if path.is_dir() else [str(path)]
    if not names:
        raise UsageError("There is nothing to predict. Give image files, or folders of them.")
    store = Files("the images", "", Ragged.of(map(os.fsencode, names)), (), np.empty(0))
    return ImageSet.unlabelled(store)


def _images_under(folder: Path) -> list[str]:
    listing = Listing(folder)
    pending = [""]
    try:
        while pending:
            pending += [f"{name}/" for name in listing.add(pending.pop())]
    except OSError as error:
        raise UsageError(f"{error.filename} cannot be read: {error.strerror}.") from error
    if not listing.images:
        raise UsageError(f"There are no images under {folder}.")
    return sorted(listing.images)
