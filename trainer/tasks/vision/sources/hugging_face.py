"""Hugging Face `datasets`: from the hub, from `save_to_disk`, and from parquet files."""

import os
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import IO, Any, NamedTuple

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from datasets.utils.file_utils import is_local_path, xopen

from trainer.core.errors import UsageError
from trainer.tasks.vision.images.decode import DecodeError
from trainer.tasks.vision.settings import SourceSettings
from trainer.tasks.vision.sources.arrays import Ragged
from trainer.tasks.vision.sources.class_labels import all_names, by_name, concatenated, named_values, names_of
from trainer.tasks.vision.sources.file_versions import version_of
from trainer.tasks.vision.sources.image_set import Files, ImageSet, Splits, Store
from trainer.tasks.vision.sources.names import (
    LABEL_COLUMNS,
    MEASUREMENTS,
    SEVERAL_LABELS,
    SPLITS,
    LabelRules,
    in_class_order,
    plain,
    split_in,
)
from trainer.tasks.vision.sources.parquet_images import encoded_images, holds_images
from trainer.tasks.vision.sources.records import Records, read_splits

_MAX_OPEN_ZIPS = 64


class _ImageColumn(Store):
    """The encoded images of a memory-mapped dataset. We decode them ourselves, to match every other source."""

    def __init__(self, place: str, dataset: datasets.Dataset, column: str) -> None:
        self.place = place
        self.dataset = dataset
        self._column = column
        self._cells = dataset.data.column(column)
        # `xopen` would read a zip's whole directory again for each image.
        self._open_zip = lru_cache(_MAX_OPEN_ZIPS)(_open_zip)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.place, self.dataset, self._column)  # A dataset pickles as its files' names.

    def __len__(self) -> int:
        return len(self.dataset)

    def read(self, row: int) -> bytes:
        cell = self._cells[row].as_py()
        if isinstance(cell, dict):
            return cell["bytes"] or (self._read_path(cell["path"]) if cell["path"] else b"")
        return cell or b""

    def versions(self, rows: list[int]) -> Iterable[int]:
        files = [version_of(file["filename"]) for file in self.dataset.cache_files]
        if not files or not all(files):
            return super().versions(rows)
        version = hash((*files, zlib.crc32(self._column.encode())))
        return (hash((version, row)) for row in rows)

    def _read_path(self, path: str) -> bytes:
        """`datasets` keeps a local path, a URL, or a member of an archive, as in zip://cat/1.jpg::/data/train.zip."""
        if is_local_path(path):
            return Path(path).read_bytes()
        member, _, archive = path.partition("::")
        try:
            if member.startswith("zip://") and archive:
                return self._open_zip(archive, os.getpid()).read(member.removeprefix("zip://").lstrip("/"))
            with xopen(path, "rb") as file:
                return file.read()
        except (FileNotFoundError, KeyError) as error:
            raise DecodeError(f"there is no file {path}") from error
        except (zipfile.BadZipFile, zlib.error) as error:
            raise DecodeError(f"{path} is damaged ({error})") from error
        except Exception as error:  # Each protocol has its own errors. A failed download is not a bad image to skip.
            raise UsageError(f"{self.place} has the image {path}, which cannot be fetched: {error}") from error


def _open_zip(archive: str, process: int) -> zipfile.ZipFile:
    """`process` is only a cache key: a forked worker must not share its parent's position in the file."""
    return zipfile.ZipFile(xopen(archive, "rb"))


def from_hub(name: str, settings: SourceSettings, rules: LabelRules) -> Splits:
    repository, _, subset = name.partition(":")
    try:
        found = datasets.load_dataset(repository, subset or None)
    except Exception as error:  # The hub's clients raise many kinds of exception.
        raise UsageError(
            f"--data is {name}, which is not a folder here, and cannot be downloaded from the Hugging Face hub: {error}"
        ) from error
    return _splits(name, found, settings, rules)


def from_disk(folder: Path, settings: SourceSettings, rules: LabelRules) -> Splits:
    try:
        found = datasets.load_from_disk(folder)
    except (OSError, ValueError, KeyError) as error:
        raise UsageError(f"{folder} cannot be read as a saved dataset: {error}") from error
    except RecursionError:
        raise UsageError(f"A JSON file in {folder} is nested too deeply to be read. Save the dataset again.") from None
    return _splits(str(folder), found if isinstance(found, Mapping) else {"train": found}, settings, rules)


def from_parquet(root: Path, files: list[str], settings: SourceSettings, rules: LabelRules) -> Splits:
    """Parquet has no random access, so `datasets` makes an Arrow copy in its cache, once."""
    named = {split: [str(root / name) for name in names] for split, names in _by_split(str(root), files).items()}
    try:  # Unlike `load_dataset`, this does not call the hub.
        found = {split: _read_parquet(paths, settings) for split, paths in named.items()}
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"The parquet files in {root} cannot be read: {error.__cause__ or error}") from error
    splits = _splits(str(root), found, settings, rules)
    splits.notes.append(f"The parquet files are read from a copy in {datasets.config.HF_DATASETS_CACHE}.")
    return splits


def _read_parquet(paths: list[str], settings: SourceSettings) -> datasets.Dataset:
    """Neighbouring files are read together if they have the same columns, and name their classes alike."""

    def class_names(path: str) -> dict[str, list[str]]:
        features = datasets.Features.from_arrow_schema(pq.read_schema(path))
        return {column: names_of(feature) for column, feature in features.items()}

    runs = (list(run) for _, run in groupby(paths, class_names))
    return concatenated({run[0]: datasets.Dataset.from_parquet(run) for run in runs}, settings.label_columns)


def from_parquet_shards(
    url: str, names: list[str], files: Iterable[IO[bytes]], settings: SourceSettings
) -> tuple[Splits, str]:
    """The splits, and the column of their images. Each image's span is in its shard's images laid end to end."""
    groups = _by_split(url, names)
    parts, spans = {}, {}
    for number, (name, file) in enumerate(zip(names, files, strict=True)):
        try:
            shard = pq.ParquetFile(file)
            schema = shard.schema_arrow
            pictures = [field.name for field in schema if holds_images(field.type)]
            column = _choose_column(f"{url}/{name}", pictures, settings.image_column, pictures, "image")
            others = shard.read([each for each in schema.names if each not in pictures])
            sizes = [size for batch in encoded_images(file, column) for size in pc.binary_length(batch).to_pylist()]
        except (pa.ArrowException, OSError) as error:
            raise UsageError(f"{url}/{name} cannot be read: {error}") from error
        if not all(sizes):
            raise UsageError(f"{url}/{name} has an image that is missing, or is only a path. Embed the images in it.")
        cells = [pa.nulls(len(sizes), each.type) if each.name in pictures else others[each.name] for each in schema]
        parts[name] = datasets.Dataset(pa.Table.from_arrays(cells, schema=schema), fingerprint=f"shard-{number}")
        spans[name] = np.stack([np.full(len(sizes), number), np.cumsum(sizes) - sizes, sizes], axis=1).astype(np.int64)
    try:
        found = {
            split: concatenated({f"{url}/{name}": parts[name] for name in shards}, settings.label_columns)
            for split, shards in groups.items()
        }
    except (pa.ArrowException, ValueError, TypeError) as error:
        raise UsageError(f"The parquet files at {url} do not all have the same columns: {error}") from error
    splits = _splits(url, found, settings, LabelRules(()))
    for images in splits.named().values():
        assert isinstance(images.store, _ImageColumn)
        shards = next(groups[split] for split, dataset in found.items() if dataset is images.store.dataset)
        rows = Ragged.of(f"row {row}".encode() for name in shards for row in range(len(spans[name])))
        images.store = Files(images.store.place, url, rows, names, np.concatenate([spans[name] for name in shards]))
    return splits, column


def _by_split(root: str, files: list[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in files:
        groups[split_in(name)].append(name)
    for names in groups.values():
        if len({Path(name).name for name in names}) < len(names):
            subsets = ", ".join(sorted({str(Path(name).parent) for name in names}))
            raise UsageError(f"{root} holds several datasets: {subsets}. Give one of those folders as --data.")
    return {split or ("train" if len(groups) == 1 else "unnamed"): names for split, names in groups.items()}


def _splits(place: str, found: Mapping[Any, datasets.Dataset], settings: SourceSettings, rules: LabelRules) -> Splits:
    rows: dict[Any, np.ndarray] = {}
    if len(found) == 1 and "split" in (only := next(iter(found.values()))).features:
        cells = np.array([str(cell).strip().lower() for cell in by_name(only.data["split"], only.features["split"])])
        if any(SPLITS.get(cell) == "train" for cell in set(cells)):
            rows = {str(name): np.flatnonzero(cells == name) for name in np.unique(cells)}
            found = dict.fromkeys(rows, only)
    names = {str(name).lower(): name for name in found}
    chosen: dict[str, Any] = {}
    for word, split in SPLITS.items():
        if word in names:
            chosen.setdefault(split, names[word])
    if not chosen and len(found) > 1:
        raise UsageError(f"{place} has the splits {', '.join(names)}, and none is train, validation or test.")
    chosen = chosen or {"train": next(iter(found))}
    notes = [f"The {name} split of {place} is not used." for name in found if name not in chosen.values()]
    parts = {split: _Part(f"{place}:{name}", found[name], rows.get(name)) for split, name in chosen.items()}

    def read_classes() -> Splits:
        columns = {split: _columns(part.place, part.dataset, split, settings) for split, part in parts.items()}
        sets = {split: pair and _image_set(*parts[split], split, *pair, rules) for split, pair in columns.items()}
        notes = [f"The {chosen[s]} split of {place} has no labels, so it is not used." for s in sets if not sets[s]]
        notes += {f'The labels "{c[1]}" of the images "{c[0]}" come from {place}.' for c in columns.values() if c}
        return Splits(sets.get("train"), sets.get("val"), sets.get("test"), notes)

    def read_records(columns: list[str], flag: str) -> tuple[dict[str, Records], list[str]]:
        named = {name: all_names(part.dataset.features.get(name) for part in parts.values()) for name in columns}
        return {split: _records(part, settings, named, flag, split) for split, part in parts.items()}, []

    splits = read_splits(settings, rules, read_classes, read_records)
    splits.notes[:0] = notes
    return splits


class _Part(NamedTuple):
    place: str
    dataset: datasets.Dataset
    rows: np.ndarray | None
    """The split's rows, if the dataset holds other splits too."""


def _records(part: _Part, settings: SourceSettings, columns: dict[str, list[str]], flag: str, split: str) -> Records:
    """`columns` has each column's class names, of all the splits."""
    place, dataset, rows = part
    images = [name for name in dataset.features if holds_images(dataset.data.schema.field(name).type)]
    store = _ImageColumn(place, dataset, _choose_column(place, images, settings.image_column, images, "image"))
    if not len(store):
        raise UsageError(f"{place} is empty.")
    for name in (name for name in columns if name not in dataset.features and split != "test"):
        raise UsageError(f"{flag} has {name}, but {place} has {', '.join(dataset.features)}.")
    values = [
        named_values(dataset.data.column(name), dataset.features[name], columns[name])
        if name in dataset.features
        else len(store) * [None]
        for name in columns
    ]
    kept = list(range(len(store))) if rows is None else rows.tolist()
    return Records(store, kept, [[each[row] for each in values] for row in kept], lambda at: store.name(kept[at]))


def _columns(place: str, dataset: datasets.Dataset, split: str, settings: SourceSettings) -> tuple[str, str] | None:
    """The names of the image column and the label column, or None for a test split that has no labels."""
    features, schema = dataset.features, dataset.data.schema
    images = [name for name in features if holds_images(schema.field(name).type)]
    image = _choose_column(place, images, settings.image_column, images, "image")
    # A list of ClassLabel counts too, so that it is later refused for holding several labels.
    typed = [name for name, feature in features.items() if names_of(feature) and name != "split"]
    others = [name for name in features if name not in images]
    label_headings = {*LABEL_COLUMNS, plain(settings.class_column or "")}
    if split == "test" and not typed and label_headings.isdisjoint(map(plain, others)):
        return None
    likely = typed or [name for name in others if plain(name) in LABEL_COLUMNS]
    return image, _choose_column(place, likely, settings.class_column, others, "label")


def _image_set(
    place: str,
    dataset: datasets.Dataset,
    rows: np.ndarray | None,
    split: str,
    image: str,
    label: str,
    rules: LabelRules,
) -> ImageSet | None:
    column = dataset.data.column(label)
    if pa.types.is_nested(column.type):
        raise UsageError(f'The column "{label}" of {place} holds several labels for an image. {SEVERAL_LABELS}')
    if pa.types.is_floating(column.type):
        raise UsageError(f'The column "{label}" of {place} holds measurements, not classes. {MEASUREMENTS}')
    values = column.to_pylist()
    declared = getattr(dataset.features[label], "names", None)
    classes, numbers = _declared_classes(declared, rules) if declared else _found_classes(values, rules)
    labels = [numbers.get(value, -1) for value in values]
    images = ImageSet.whole(_ImageColumn(place, dataset, image), labels, classes)
    images = images if rows is None else images.subset(rows)
    if split != "train" and (images.labels < 0).all():
        return None
    if not len(images):
        raise UsageError(f"{place} is empty.")
    if images.labels.min() < 0:
        row = int(images.rows[images.labels.argmin()])
        value = dict(enumerate(declared or ())).get(values[row], values[row])
        raise UsageError(
            f'{images.store.name(row)} has no label: its "{label}" is {value!r}. Label the row, or filter it out.'
        )
    return images


def _declared_classes(names: list[str], rules: LabelRules) -> tuple[list[str], dict[Any, int]]:
    """A ClassLabel's classes in its own order, and the class of each value. A missing value has no class."""
    class_names = rules.class_names(names)
    kept = [value for value, name in enumerate(names) if class_names[name] == name]
    classes = [names[value] for value in kept]
    numbers = {value: number for number, value in enumerate(kept)}  # ImageNet's two cranes share a name.
    numbers |= {value: classes.index(class_names[name]) for value, name in enumerate(names) if value not in numbers}
    return classes, {value: number for value, number in numbers.items() if not rules.is_missing_class(names[value])}


def _found_classes(values: list[Any], rules: LabelRules) -> tuple[list[str], dict[Any, int]]:
    """Like `_declared_classes`, for a column of plain strings or numbers."""
    labels = {value: str(value) for value in {*values} - {None, -1} if not rules.is_missing(str(value))}
    class_names = rules.class_names(labels.values())
    classes = in_class_order(class_names.values())
    numbers = {name: number for number, name in enumerate(classes)}
    return classes, {value: numbers[class_names[label]] for value, label in labels.items()}


def _choose_column(place: str, likely: list[str], asked: str | None, possible: list[str], what: str) -> str:
    if asked in possible or (not asked and len(likely) == 1):
        return asked or likely[0]
    if not possible:
        raise UsageError(f"{place} has no column of {what}s.")
    start = f"--{what}-column is {asked}" if asked else f"Name the {what}s' column with --{what}-column"
    raise UsageError(f"{start}: {place} has {', '.join(possible if asked else likely or possible)}.")
