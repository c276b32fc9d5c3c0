"""Images inside tars, read in place: ImageNet's own, WebDataset shards, and tars of class folders."""

import json
import os
import re
import tarfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

from trainer.core.errors import UsageError
from trainer.tasks.vision.images.decode import EXTENSIONS
from trainer.tasks.vision.settings import SourceSettings
from trainer.tasks.vision.sources.image_set import Splits
from trainer.tasks.vision.sources.labelling import Labelling, image_set
from trainer.tasks.vision.sources.listing import Listing
from trainer.tasks.vision.sources.names import (
    SEVERAL_LABELS,
    SPLITS,
    SYNSET,
    LabelRules,
    extension,
    split_folders,
    split_in,
    visible,
)
from trainer.tasks.vision.sources.records import Records, read_splits
from trainer.tasks.vision.sources.table_records import ListedRecord, as_records, table_records
from trainer.tasks.vision.sources.tables import TABLE_EXTENSIONS


def read_archives(
    outer: Listing,
    archives: list[str],
    settings: SourceSettings,
    rules: LabelRules,
    files: Iterator[IO[bytes]] | None = None,
) -> Splits:
    """Index the tars. `outer` lists the folder that holds them, and is changed into a listing of their content.

    Tars that are not in that folder are given as `files`, each open in its turn.
    """
    outer.images, outer.folders = [], []
    outer.archives = archives
    outer.others = [name for name in outer.others if name not in archives]
    sidecars: dict[tuple[int, str], str] = {}
    fields: dict[tuple[int, str], dict[str, Any]] = defaultdict(dict)
    wanted = [*(settings.label_columns if settings.target != "class" else ()), *filter(None, [settings.group_column])]
    tables = []
    for number, archive in enumerate(archives):
        path = outer.root / archive
        try:
            with next(files) if files else outer.watch(path).open("rb") as file:
                for name, offset, size in _members(file, 0, PurePosixPath(archive).stem):
                    if extension(name) in EXTENSIONS:
                        outer.images.append(name)
                        outer.spans.append((number, offset, size))
                        continue
                    key = number, _sample_key(name)
                    read = partial(_read_fields, file, f"{path}/{name}", offset, size)
                    if wanted and (found := read(wanted)):
                        fields[key] |= found
                    if settings.target == "class" and (
                        label := _class_in(f"{path}/{name}", read, settings.class_column)
                    ):
                        if extension(name) != ".json" or key not in sidecars:
                            sidecars[key] = label
                    elif extension(name) in TABLE_EXTENSIONS - {".txt"}:
                        tables.append(f"{path}/{name} is not read inside its tar. If it has labels, copy it beside it.")
        except tarfile.TarError as error:
            raise UsageError(f"{path} cannot be read as an uncompressed tar: {error}.") from error
    if not (sidecars or (fields and settings.target != "class")):
        keys = (
            [(span[0], _sample_key(name)) for name, span in zip(outer.images, outer.spans, strict=True)]
            if fields
            else []
        )
        _as_folders(outer)
        fields = {(outer.spans[at][0], _sample_key(outer.images[at])): fields[key] for at, key in enumerate(keys)}

    def read_classes() -> Splits:
        if sidecars:
            return _webdataset(outer, sidecars, rules)
        return Labelling(outer, settings, rules, None, tables[:3]).splits()

    def read_records(columns: list[str], flag: str) -> tuple[dict[str, Records], list[str]]:
        if any(name in sample for sample in fields.values() for name in columns):
            return _webdataset_records(outer, fields, columns, flag), []
        return table_records(outer, settings, None, columns, flag)

    return read_splits(settings, rules, read_classes, read_records)


def _members(file: IO[bytes], start: int, stem: str) -> Iterator[tuple[str, int, int]]:
    """Each file's name, offset and size. A tar that is named for a synset stands for that class's folder."""
    file.seek(start)
    archive = tarfile.open(fileobj=file, mode="r:")  # noqa: SIM115 (The file is the caller's.)
    members = {member.name: member for member in archive.getmembers()}
    file.seek(archive.offset)
    if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile misses a truncation between members.
        raise tarfile.ReadError("it is cut short")
    for member in members.values():
        name = PurePosixPath(member.name)
        if member.isdir() or not all(map(visible, name.parts)):
            continue
        content = members.get(member.linkname, member) if member.islnk() else member
        if not content.isfile() and extension(name.name) in EXTENSIONS:
            raise tarfile.ReadError(f"{name} is only a link. Make it again with tar --dereference")
        if name.suffix == ".tar":
            yield from _members(file, content.offset_data, name.stem)
        else:
            yield f"{stem}/{name.name}" if SYNSET.fullmatch(stem) else str(name), content.offset_data, content.size


def _read_fields(
    file: IO[bytes], name: str, offset: int, size: int, wanted: list[str], ending: str | None = None
) -> dict[str, Any]:
    """Those of a WebDataset sample's fields that this file has: those in its JSON, or the one that it is named for.

    That name is `ending`, or else all that follows the first dot.
    """
    own = name.rpartition("/")[2].partition(".")[2] if ending is None else ending
    if extension(name) != ".json" and own not in wanted:
        return {}
    file.seek(offset)
    try:
        text = file.read(size).decode()
        record = json.loads(text) if extension(name) == ".json" else {own: text.strip()}
    except ValueError as error:
        raise UsageError(f"{name} cannot be read: {error}.") from error
    except RecursionError:
        raise UsageError(f"{name} is nested too deeply to be read. Flatten it, or remove the sample.") from None
    return {field: record[field] for field in wanted if field in record} if isinstance(record, dict) else {}


def _class_in(name: str, read: Callable[[list[str], str], dict[str, Any]], column: str | None) -> str | None:
    """The label in a WebDataset sample's .cls file, or in a field of its .json. None for any other file."""
    field = column or ("label" if extension(name) == ".json" else "cls")
    label = read([field], extension(name)[1:]).get(field)
    if isinstance(label, list) or re.fullmatch(r"\d+([\s,]+\d+)+\s*", str(label)):
        raise UsageError(f"{name} has several labels. {SEVERAL_LABELS}")
    return None if label is None else str(label).strip()


def _sample_key(name: str) -> str:
    """WebDataset files belong to one sample if their paths agree up to the first dot of the file name."""
    folder, _, file = name.rpartition("/")
    return f"{folder}/{file.partition('.')[0]}"


def _webdataset(listing: Listing, sidecars: dict[tuple[int, str], str], rules: LabelRules) -> Splits:
    splits = _splits_of(listing)
    labels: dict[str, dict[int, str]] = defaultdict(dict)
    for at, (name, (archive, _, _)) in enumerate(zip(listing.images, listing.spans, strict=True)):
        label = sidecars.pop((archive, _sample_key(name)), "")
        if not rules.is_missing(label):
            labels[splits[archive]][at] = label
        elif splits[archive] != "test":
            sample = f"{listing.root / listing.archives[archive]}/{name}"
            if label:
                raise UsageError(
                    f'{sample} has no label: "{label}" stands for a missing value. Label the sample, or remove it.'
                )
            raise UsageError(
                f"{sample} has no label of its own. "
                'Each sample needs one image, and a .cls file or a .json with "label". See --label-column.'
            )
    found = {split: image_set(listing, f"The {split} split", each, rules) for split, each in labels.items()}
    return Splits(found.get("train"), found.get("val"), found.get("test"))


def _webdataset_records(
    listing: Listing, fields: dict[tuple[int, str], dict[str, Any]], columns: list[str], flag: str
) -> dict[str, Records]:
    for name in (name for name in columns if not any(name in sample for sample in fields.values())):
        raise UsageError(f"{flag} has {name}, but no sample in {listing.root} has such a file or JSON field.")
    splits = _splits_of(listing)
    listed = defaultdict(list)
    for at, (name, (archive, _, _)) in enumerate(zip(listing.images, listing.spans, strict=True)):
        sample = fields.get((archive, _sample_key(name)), {})
        source = f"{listing.root / listing.archives[archive]}/{name}"
        listed[splits[archive]].append(ListedRecord(at, [sample.get(column) for column in columns], source))
    return {split: as_records(listing, f"The {split} split", records) for split, records in listed.items()}


def _splits_of(listing: Listing) -> list[str]:
    """The split of each shard. A shard whose name gives no split is train, unless other shards are named train."""
    named = [split_in(archive) for archive in listing.archives]
    if None in named and "train" in named:
        unnamed = listing.root / listing.archives[named.index(None)]
        raise UsageError(f"{unnamed} names no split, as the other tars do. Rename it, or move it away.")
    return [split or "train" for split in named]


def _as_folders(listing: Listing) -> None:
    """Name the members as if each tar were unpacked into its split's folder."""
    by_archive = defaultdict(list)
    for at, (archive, _, _) in enumerate(listing.spans):
        by_archive[archive].append(at)
    folders: set[str] = set()
    for archive, indices in by_archive.items():
        parents = {listing.images[at].rpartition("/")[0] for at in indices}
        shared = Path(os.path.commonpath(parents)).parts  # the folder that was packed, unless it is a class
        shared = shared[:-1] if len(parents) == 1 and shared and shared[-1].lower() not in SPLITS else shared
        has_splits = len(split_folders({[*Path(parent).parts, ""][len(shared)] for parent in parents})) > 1
        split = None if has_splits else split_in("/".join([listing.archives[archive], *shared]))
        for at in indices:
            parts = [*([split] if split else []), *listing.images[at].split("/")[len(shared) :]]
            listing.images[at] = "/".join(parts)
            folders.update("/".join(parts[:depth]) for depth in range(1, len(parts)))
    listing.folders = sorted(folders)
