"""Images inside tars, read in place: ImageNet's own, WebDataset shards, and tars of class folders."""

import os
import tarfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from trainer.core.errors import UsageError
from trainer.tasks.vision.settings import SourceSettings
from trainer.tasks.vision.sources.image_set import Splits
from trainer.tasks.vision.sources.labelling import Labelling, format_counts, image_set
from trainer.tasks.vision.sources.listing import Listing
from trainer.tasks.vision.sources.names import SPLITS, LabelRules, extension, split_folders, split_in
from trainer.tasks.vision.sources.records import Records, read_splits
from trainer.tasks.vision.sources.table_records import ListedRecord, as_records, table_records
from trainer.tasks.vision.sources.tables import TABLE_EXTENSIONS
from trainer.tasks.vision.sources.tar_samples import CLASS, read_tar

Fields = dict[int, dict[str, Any]]
"""The fields of WebDataset samples, by their image's place in the listing."""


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
    fields: Fields = {}
    unread: Counter[str] = Counter()
    tables = []
    for number, archive in enumerate(archives):
        path = outer.root / archive
        try:
            with next(files) if files else outer.watch(path).open("rb") as file:
                images, own_fields, others = read_tar(file, path, settings)
        except tarfile.TarError as error:
            raise UsageError(f"{path} cannot be read as an uncompressed tar: {error}.") from error
        fields |= {len(outer.images) + at: each for at, each in own_fields.items()}
        outer.images += [image.name for image in images]
        outer.spans += [(number, image.offset, image.size) for image in images]
        unread.update(map(extension, others))
        tables += [f"{path}/{name}" for name in others if extension(name) in TABLE_EXTENSIONS - {".txt"}]
    present = {name for sample in fields.values() for name in sample}
    if CLASS not in present and (settings.target == "class" or not present):
        _as_folders(outer)

    def read_classes() -> Splits:
        if CLASS in present:
            return _webdataset(outer, fields, rules)
        reasons = [f"{name} is not read inside its tar. If it has labels, copy it beside it." for name in tables[:3]]
        return Labelling(outer, settings, rules, None, reasons).splits()

    def read_records(columns: list[str], flag: str) -> tuple[dict[str, Records], list[str]]:
        if present.isdisjoint(columns):
            return table_records(outer, settings, None, columns, flag)
        for name in (name for name in columns if name not in present):
            raise UsageError(f"{flag} has {name}, but no sample in {outer.root} has such a file or JSON field.")
        return _webdataset_records(outer, fields, columns), []

    splits = read_splits(settings, rules, read_classes, read_records)
    if unread:
        splits.notes.insert(0, f"Files in the tars that are not read: {format_counts(unread)}.")
    return splits


def _webdataset(listing: Listing, fields: Fields, rules: LabelRules) -> Splits:
    splits = _splits_of(listing)
    labels: dict[str, dict[int, str]] = defaultdict(dict)
    for at, (name, (archive, _, _)) in enumerate(zip(listing.images, listing.spans, strict=True)):
        label = fields.get(at, {}).get(CLASS, "")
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
                'Each sample needs one image, and next to it a .cls file or a .json with "label". See --label-column.'
            )
    found = {split: image_set(listing, f"The {split} split", each, rules) for split, each in labels.items()}
    unlabelled = len(listing.images) - sum(map(len, labels.values()))
    notes = [f"{unlabelled:,} test images have no labels, and are not used."] if unlabelled else []
    return Splits(found.get("train"), found.get("val"), found.get("test"), notes)


def _webdataset_records(listing: Listing, fields: Fields, columns: list[str]) -> dict[str, Records]:
    splits = _splits_of(listing)
    listed = defaultdict(list)
    for at, (name, (archive, _, _)) in enumerate(zip(listing.images, listing.spans, strict=True)):
        cells = [fields.get(at, {}).get(column) for column in columns]
        listed[splits[archive]].append(ListedRecord(at, cells, f"{listing.root / listing.archives[archive]}/{name}"))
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
