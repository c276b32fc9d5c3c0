"""Giving each listed image its split and class, by its folder or by a table."""

import os
import re
import tarfile
from array import array
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np
from timm.data import ImageNetInfo

from trainer.core.errors import UsageError
from trainer.tasks.vision.settings import SourceSettings
from trainer.tasks.vision.sources.arrays import Ragged
from trainer.tasks.vision.sources.folder_metadata import check_metadata
from trainer.tasks.vision.sources.image_set import Files, ImageSet, Splits
from trainer.tasks.vision.sources.listing import Listing
from trainer.tasks.vision.sources.names import (
    SEVERAL_LABELS,
    SYNSET,
    LabelRules,
    extension,
    in_class_order,
    split_folders,
    split_in,
)
from trainer.tasks.vision.sources.table_files import UnreadableTableError
from trainer.tasks.vision.sources.tables import (
    TABLE_EXTENSIONS,
    Lookup,
    NoLabelsError,
    Row,
    Rows,
    Table,
    check_labels,
    read_table,
)

_SHARD_FOLDER = re.compile(r"(part|batch|shard|chunk|fold|images?|imgs?)[\W_]*\d+$", re.IGNORECASE)
KAGGLE_IMAGES = "ILSVRC/Data/CLS-LOC"
VAL_PREFIX = "ILSVRC2012_val_"
_KAGGLE_LABELS = "LOC_val_solution.csv"
DEVKIT = "ILSVRC2012_devkit_t12.tar.gz"
MISSING_LABELS = (
    f"ImageNet's flat validation folder needs its labels beside it: {_KAGGLE_LABELS}, {DEVKIT}, or a val.txt of \"file "
    'label" lines.'
)


class SplitGroup(NamedTuple):
    """The images in one split's folder, or all images if the data has no split folders."""

    prefix: str
    split: str
    classes: list[str]
    indices: Sequence[int]

    @property
    def has_classes(self) -> bool:
        """Whether the subfolders look like classes, and so may beat a table. A lone images/, or part_1/, does not."""
        return len(self.classes) > 1 and not all(map(_SHARD_FOLDER.search, self.classes))


def find_split_groups(listing: Listing) -> list[SplitGroup]:
    inside = defaultdict(list)
    for name in listing.folders:
        parent, _, child = name.rpartition("/")
        inside[parent].append(child)
    folders = split_folders(inside[""])
    others = [name for name in inside[""] if not split_in(name) and name.lower() != "meta"]
    # Among "bus" and "car", a "train" that holds images and no folders is a class.
    if not folders or (others and not any(inside[name] for name in folders.values())):
        return [SplitGroup("", "train", inside[""], range(len(listing.images)))]
    for first, second in combinations((listing.root / name for name in folders.values()), 2):
        if first.resolve() == second.resolve():
            raise UsageError(f"{first} and {second} are the same folder, so nothing is held out. Remove the link.")
    groups = []
    for split, name in folders.items():
        name = f"{name}/{name}" if inside[name] == [name] else name  # An archive may unpack to train/train/.
        indices = array("i", (at for at, image in enumerate(listing.images) if image.startswith(f"{name}/")))
        groups.append(SplitGroup(f"{name}/", split, inside[name], indices))
    return groups


class _Annotation(NamedTuple):
    """The label and split that a table gives an image. Rows that say the same share one instance, to save memory."""

    label: str
    split: str | None
    table: Path


def image_set(
    listing: Listing, place: str, labels: Mapping[int, str], rules: LabelRules, classes: Sequence[str] = ()
) -> ImageSet:
    """An ImageSet of the images whose listing indices are the keys of `labels`, sorted by class and then name."""
    class_names = rules.class_names([*classes, *set(labels.values())])
    classes = in_class_order(class_names.values())
    class_numbers = {name: number for number, name in enumerate(classes)}
    numbers = {label: class_numbers[name] for label, name in class_names.items()}
    places = sorted(labels, key=listing.images.__getitem__)
    places.sort(key=lambda at: numbers[labels[at]])
    return ImageSet.whole(store_of(listing, place, places), [numbers[labels[at]] for at in places], classes)


def store_of(listing: Listing, place: str, images: Sequence[int]) -> Files:
    names = Ragged.of(os.fsencode(listing.images[at]) for at in images)
    spans = np.array([listing.spans[at] for at in images] if listing.spans else [], np.int64)
    return Files(place, os.fspath(listing.root), names, listing.archives, spans)


def locate(listing: Listing, lookup: Lookup, cell: str, split: str | None, where: str) -> int:
    """The place in the listing of the image that a table's cell names."""
    names = listing.images
    found = lookup.find(cell)
    if len(found) > 1:  # Each split's folder may have its own 1.jpg.
        found = [at for at in found if split_in(names[at].rpartition("/")[0]) == (split or "train")] or found
    if not found:
        raise UsageError(f'{where} names "{cell}", and there is no such image in {listing.root}.')
    if len(found) > 1:
        raise UsageError(
            f'{where} names "{cell}", which may be {names[found[0]]} or {names[found[1]]}. Give its full path.'
        )
    return found[0]


def may_label(name: str, groups: Sequence[SplitGroup]) -> bool:
    """Whether the file's name and place are those of a table of labels."""
    folder, _, file = name.lower().rpartition("/")
    if extension(file) not in TABLE_EXTENSIONS or re.search("submission|predict", file):
        return False
    has_likely_name = extension(file) != ".txt" or split_in(file) or "label" in file
    return bool(has_likely_name) and folder in ("", "meta", *(group.prefix[:-1].lower() for group in groups))


class Labelling:
    """Builds a listing's splits. Labels come from tables if any apply, and otherwise from class folders."""

    def __init__(
        self,
        listing: Listing,
        settings: SourceSettings,
        rules: LabelRules,
        only_table: Path | None = None,
        skip_reasons: Sequence[str] = (),
    ) -> None:
        self._listing = listing
        self._settings = settings
        self._only_table = only_table
        self._rules = rules
        self._notes: list[str] = []
        self._skip_reasons = list(skip_reasons)
        """Why each table that was not used gave no labels."""
        self._groups = find_split_groups(listing)
        self._annotations: list[_Annotation | None] = [None] * len(listing.images)
        self._annotation_lines = array("q", [0]) * len(listing.images)
        """For each annotated image, the table row that annotated it."""
        self._tables: dict[Path, str | None] = {}
        """The tables that were used, each with the heading of its label column."""

    def splits(self) -> Splits:
        self._read_tables()
        labels: dict[str, dict[int, str]] = defaultdict(dict)
        classes: dict[str, list[str]] = defaultdict(list)
        for group in self._groups:
            annotated = 0
            for at in group.indices:
                if annotation := self._annotations[at]:
                    labels[annotation.split or group.split][at] = annotation.label
                    annotated += 1
            if annotated or self._only_table:
                if left := len(group.indices) - annotated:
                    self._notes.append(f"{left:,} images in {self._folder(group)} are in no table, and are not used.")
            elif (
                group.split != "test"
                or not labels
                or self._share_a_class(group.classes, {*classes["train"], *labels["train"].values()})
            ):
                labels[group.split] |= self._by_folder(group)
                classes[group.split] = group.classes
            else:
                self._notes.append(f"{self._folder(group)} has no class folders like train's, so it is not used.")
        if not self._rules.stored_classes and not self._only_table:  # A stored run keeps the labels that it had.
            check_metadata(self._listing, labels.values(), self._tables)
        unread = Counter(extension(name) for name in self._listing.others if self._path(name) not in self._tables)
        if unread:
            self._notes.append(f"Files in {self._listing.root} that are not read: {format_counts(unread)}.")
        used = {"meta", *(group.prefix.partition("/")[0] for group in self._groups)}
        if "" not in used and (beside := [n for n in self._listing.folders if "/" not in n and n not in used]):
            self._notes.append(f"Folders beside the splits that are not read: {', '.join(beside)}.")
        places = {group.split: str(self._folder(group)) for group in self._groups if group.prefix or len(labels) == 1}
        found = {
            split: image_set(
                self._listing, places.get(split, f"The {split} split"), labels[split], self._rules, classes[split]
            )
            for split in labels
            if labels[split]
        }
        if not found:
            raise NoLabelsError(" ".join([f"{self._listing.root} has no labelled images.", *self._skip_reasons]))
        return Splits(found.get("train"), found.get("val"), found.get("test"), self._notes + self._skip_reasons)

    def _share_a_class(self, first: Collection[str], second: Collection[str]) -> bool:
        return not set(map(self._rules.key, first)).isdisjoint(map(self._rules.key, second))

    def _by_folder(self, group: SplitGroup) -> dict[int, str]:
        folder = self._folder(group)
        start = len(group.prefix)
        names = self._listing.images
        labels = {at: names[at][start:cut] for at in group.indices if (cut := names[at].find("/", start)) > 0}
        if not labels:
            files = [names[at] for at in group.indices]
            files += [name for name in self._listing.others if name.startswith(group.prefix)]
            held = f" (its files: {format_counts(Counter(map(extension, files)))})" if files else ""
            advice = f"Lay it out as {folder.name}/CLASS/IMAGE.jpg, or add a table of files and labels."
            advice += " For a task that needs no labels, give --target none."
            advice = MISSING_LABELS if self._is_imagenet_val(group) else advice
            problem = f"{folder} has no class folders with images in them{held}."
            raise NoLabelsError(" ".join([problem, advice, *self._skip_reasons]))
        if not group.has_classes and group.split == "train" and self._skip_reasons:
            problem = f"The folders in {folder} do not look like classes: {', '.join(group.classes[:3])}."
            raise NoLabelsError(" ".join([problem, *self._skip_reasons]))
        for name in filter(self._rules.is_missing_class, in_class_order(labels.values())):
            raise UsageError(
                f'{folder / name} holds images with no label: "{name}" stands for a missing value. '
                "Move the images to their classes, or out of the data. If it is a class, rename the folder."
            )
        if loose := len(group.indices) - len(labels):
            self._notes.append(f"{loose:,} images in {folder} are in no class folder, and are not used.")
        for name in in_class_order({*group.classes} - {*labels.values()}):
            self._notes.append(f"{folder / name} holds no images. It keeps its class number.")
        return labels

    def _read_tables(self) -> None:
        listing = self._listing
        # Folders named for synsets need no table, which spares ImageNet a search of 1.3 million names.
        uncertain = [group for group in self._groups if self._only_table or not _are_synsets(group.classes)]
        candidates = (self._path(name) for name in listing.others if may_label(name, self._groups))
        paths = [self._only_table] if self._only_table else list(candidates)
        if not self._only_table and any(map(self._is_imagenet_val, uncertain)):
            paths = list(dict.fromkeys([*paths, *_imagenet_label_files(listing)]))
        if paths and uncertain:
            lookup = Lookup(listing.images, (at for group in uncertain for at in group.indices))
            for path in map(listing.watch, sorted(paths, key=lambda path: self._split_of(path) == "test")):
                try:
                    if path.name == DEVKIT:
                        table = read_devkit(path)
                    else:
                        table = read_table(path, lookup.__contains__, self._settings, self._rules)
                    self._apply_table(table, lookup)
                except NoLabelsError as reason:
                    self._skip_reasons.append(str(reason))
                except UnreadableTableError as reason:
                    if self._only_table or self._split_of(path) or not all(group.has_classes for group in uncertain):
                        raise
                    self._skip_reasons.append(f"The class folders give the labels. {reason}")
        if not self._tables and (self._settings.image_column or self._settings.label_column):
            problem = f"--image-column or --label-column is set, but no table in {listing.root} gives labels."
            raise NoLabelsError(" ".join([problem, *self._skip_reasons]))

    def _apply_table(self, table: Table, lookup: Lookup) -> None:
        path = table.path
        split = self._split_of(path)
        if not self._only_table and not self._settings.label_column and self._prefers_folders(table, split):
            raise NoLabelsError(f"The class folders give the labels, not {path}. To use that, give it as --data.")
        if split == "test" and self._tables and _holds_placeholders(table, self._tables.values()):
            raise NoLabelsError(f'The column "{table.column}" of {path} does not look like labels, and is not used.')
        check_labels(table)
        names = self._class_names(table, split)
        interned: dict[_Annotation, _Annotation] = {}
        for row in table.rows:
            where = f"{path}, row {row.line},"
            own_split = row.split or split
            if not row.label and own_split == "test":
                continue
            at = locate(self._listing, lookup, row.image, own_split, where)
            if not row.label:
                raise UsageError(f"{where} has no label for {row.image}. Add one, or remove the row.")
            annotation = _Annotation(names.get(row.label, row.label), own_split, path)
            if earlier := self._annotations[at]:
                earlier_where = f"{earlier.table}, row {self._annotation_lines[at]},"
                self._check_agreement(row.image, earlier, earlier_where, annotation, where)
            if not earlier or not earlier.split:
                self._annotations[at] = interned.setdefault(annotation, annotation)
                self._annotation_lines[at] = row.line
        self._tables[path] = table.column
        columns = f' "{table.column}" of the images "{table.image_column}"' if table.column else ""
        self._notes.append(f"The labels{columns} come from {path}{', as numbers of classes from 0' if names else ''}.")

    def _check_agreement(self, image: str, earlier: _Annotation, earlier_at: str, new: _Annotation, where: str) -> None:
        if self._rules.key(earlier.label) != self._rules.key(new.label):
            raise UsageError(
                f'{image} has several labels: {earlier_at} says "{earlier.label}", and {where} says '
                f'"{new.label}". {SEVERAL_LABELS}'
            )
        if earlier.split and new.split and earlier.split != new.split:
            raise UsageError(f"{image} is in two splits: {earlier_at} and {where} name it. Remove one.")

    def _split_of(self, table: Path) -> str | None:
        root = self._listing.root
        return split_in(table.relative_to(root).as_posix() if table.is_relative_to(root) else table.name)

    def _prefers_folders(self, table: Table, split: str | None) -> bool:
        """Whether the class folders give the labels, because the table only describes them, as an inventory does."""
        if table.rows.has_splits:
            return False
        if split:
            groups = (group for group in self._groups if group.split == split)
            return table.guessed and any(group.prefix and group.has_classes for group in groups)
        classes = {name for group in self._groups if group.has_classes for name in group.classes}
        return bool(classes) and (table.guessed or not classes.isdisjoint(table.rows.first_lines))

    def _class_names(self, table: Table, split: str | None) -> dict[str, str]:
        """Map class numbers to names, for a validation table that numbers the classes which train has as folders."""
        labels = set(table.rows.first_lines)
        train = self._groups[0]
        if split not in ("val", "test") or not all(label.isdecimal() for label in labels):
            return {}
        classes = train.classes if train.split == "train" and train.prefix else []
        if any(self._annotations[at] for at in train.indices[:1]) or labels & {*classes}:
            return {}
        if not classes and VAL_PREFIX in table.rows[0].image:
            classes = ImageNetInfo().label_names()
        if len(classes) < 2:
            return {}
        for row in table.rows:
            if int(row.label) >= len(classes):
                raise UsageError(
                    f"{table.path}, row {row.line}, has the label {row.label}, but the classes count from 0 to "
                    f"{len(classes) - 1}. Write their names instead."
                )
        return {label: classes[int(label)] for label in labels}

    def _is_imagenet_val(self, group: SplitGroup) -> bool:
        return any(VAL_PREFIX in self._listing.images[at] for at in group.indices[:1])

    def _folder(self, group: SplitGroup) -> Path:
        return self._path(group.prefix)

    def _path(self, name: str) -> Path:
        return self._listing.root / name


def _holds_placeholders(test: Table, other_headings: Collection[str | None]) -> bool:
    """A competition's test table has no labels: only some other column, or one value to be replaced."""
    labels = test.rows.first_lines
    return (test.guessed and test.column not in other_headings) or (len(test.rows) > 1 and len(labels) == 1)


def _are_synsets(names: list[str]) -> bool:
    return bool(names) and all(map(SYNSET.fullmatch, names))


def format_counts(extensions: Counter[str]) -> str:
    return ", ".join(f"{count:,} {kind or 'with no extension'}" for kind, count in extensions.most_common())


def _imagenet_label_files(listing: Listing) -> list[Path]:
    """Look for ImageNet's validation labels in and above the root. Kaggle's file is three folders above the splits."""
    for folder in [listing.root, *listing.root.parents][:5]:
        for name in _KAGGLE_LABELS, DEVKIT, "val.txt":
            if (folder / name).is_file():
                return [folder / name]
    return []


def read_devkit(path: Path) -> Table:
    """ImageNet's validation labels from the devkit, which numbers classes from 1 in an order given by a MATLAB file."""
    from scipy.io import loadmat

    try:
        with tarfile.open(path) as archive:
            files = {Path(member.name).name: archive.extractfile(member) for member in archive}
            records = loadmat(files["meta.mat"], squeeze_me=True)["synsets"]
            numbers = files["ILSVRC2012_validation_ground_truth.txt"].read().split()  # type: ignore[union-attr]
        synsets = {int(record["ILSVRC2012_ID"]): str(record["WNID"]) for record in records}
        labels = [synsets[int(number)] for number in numbers]
    except (tarfile.TarError, EOFError, KeyError, ValueError) as error:
        raise UsageError(f"{path} cannot be read as ImageNet's development kit: {error!r}.") from error
    rows = Rows(Row(line, f"{VAL_PREFIX}{line:08d}", label, "val") for line, label in enumerate(labels, 1))
    return Table(path, rows)
