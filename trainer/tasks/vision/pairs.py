"""Datasets and streams of Hugging Face's that a user passes in, as (image, label) pairs."""

import copy
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import Dataset, IterableDataset

from trainer.core.errors import UsageError
from trainer.data.sources.iterated import first_samples, is_one_shot
from trainer.tasks.vision.settings import SourceSettings
from trainer.tasks.vision.sources.cells import Column, read_labels
from trainer.tasks.vision.sources.image_set import ImageSet, Pixels
from trainer.tasks.vision.sources.names import LABEL_COLUMNS, MEASUREMENTS, SEVERAL_LABELS, in_class_order

_IMAGE_KEYS = ("pixel_values", "image", "img")
_MOST_ROWS_CHECKED = 32
_NO_IMAGES = Pixels("The dataset", np.empty(0))


class HuggingFacePairs(Dataset):
    """A Hugging Face dataset as (image, label) pairs. Its own selection, order, format and transform all apply."""

    def __init__(self, dataset: Any, settings: SourceSettings, classes: list[str] | None, like: Any = None) -> None:
        """If `classes` is given, each label is the index of its name in that list. `like` is the training set."""
        self.dataset = dataset
        features = dataset.features
        keys = list(dataset[0]) if len(dataset) else list(features)
        images = [key for key in keys if type(features.get(key)).__name__ == "Image"]
        by_name = [key for key in _IMAGE_KEYS if key in keys]
        is_transformed = "pixel_values" in keys
        likely_images = by_name[:1] if is_transformed else images or by_name
        self._image = _choose_column(settings.image_column, likely_images, keys, "image")
        if settings.target == "class":
            self._labelled = self._with_classes(settings, classes)
        else:
            self._labelled = self._with_rows(
                settings, classes, like.dataset if isinstance(like, HuggingFacePairs) else dataset
            )
        self.classes = self._labelled.classes
        self.compact_labels = self._labelled.compact_labels

    @property
    def labels(self) -> np.ndarray:
        return self._labelled.labels

    def __len__(self) -> int:
        return len(self._labelled)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        return self.dataset[int(index)][self._image], self._labelled.targets_of([index])[0]

    def _column(self, name: str) -> Any:
        return self.dataset.with_format("arrow", columns=[name])[:].column(name)

    def _with_rows(self, settings: SourceSettings, known: list[str] | None, train: Any) -> ImageSet:
        from trainer.tasks.vision.sources.class_labels import named_values, names_of

        features = self.dataset.features
        if settings.target == "none":
            return ImageSet.unlabelled(_NO_IMAGES, np.arange(len(self.dataset)))
        names = [_choose_column(name, [], list(features), "label") for name in settings.label_columns or [""]]
        columns = []
        for name in names:
            cells = named_values(self._column(name), features[name], names_of(train.features.get(name)))
            columns.append(Column(name, cells, "Row {} of the dataset".format))
        labels = read_labels(settings.target, columns, known or ())
        images = ImageSet(_NO_IMAGES, labels.values, labels.names, np.arange(len(labels.values)))
        return images.numbered_as(known, "the training data", labels.are_tags) if known else images

    def _with_classes(self, settings: SourceSettings, classes: list[str] | None) -> ImageSet:
        features = self.dataset.features
        typed = [name for name, feature in features.items() if hasattr(feature, "names")]
        named_like_labels = [name for name in LABEL_COLUMNS if name in features]
        label = _choose_column(settings.class_column, typed or named_like_labels[:1], list(features), "label")

        values = self._column(label).to_pylist()
        self._check_transform(label, values)
        names = getattr(features[label], "names", None)
        for row, value in enumerate(values):
            if not isinstance(value, int | str) or value == "" or (isinstance(value, int) and value < 0):
                advice = {list: f" {SEVERAL_LABELS}", float: f" {MEASUREMENTS}"}.get(type(value), "")
                raise UsageError(
                    f'Row {row} of the dataset has {value!r} in "{label}", which is not one class.{advice}'
                )
        if names is None and all(isinstance(value, int) for value in values):
            names = classes or [str(number) for number in range(max(values, default=-1) + 1)]
        if names is not None:
            values = [names[value] if value < len(names) else str(value) for value in values]
        classes = classes or list(names or in_class_order(values))
        numbers = {name: number for number, name in enumerate(classes)}
        for name in sorted(set(values) - numbers.keys()):
            raise UsageError(f'The validation data has a class "{name}" that the training data lacks. Remove it.')
        return ImageSet(
            _NO_IMAGES, np.array([numbers[value] for value in values], np.int64), classes, np.arange(len(values))
        )

    def _check_transform(self, label: str, values: list[Any]) -> None:
        """The labels are read from the column, all at once, so a transform that changed them would have no effect."""
        rows = {str(value): row for row, value in enumerate(values)} if self.dataset.format["type"] == "custom" else {}
        for row in list(rows.values())[:_MOST_ROWS_CHECKED]:
            given = np.asarray(self.dataset[row].get(label, values[row])).tolist()
            if type(given) is type(values[row]) and given != values[row]:
                raise UsageError(
                    f'The dataset\'s transform changes "{label}" of row {row} from {values[row]!r} to {given!r}. '
                    "Change the labels with map instead."
                )


class HuggingFaceStream(IterableDataset):
    """A stream of `datasets` as (image, class number) pairs. It is sharded and resumed as the stream itself is."""

    def __init__(self, stream: Any, settings: SourceSettings, classes: list[str] | None) -> None:
        settings.require("target", lambda target: target in ("class", "none"), "class or none for a stream of datasets")
        self.dataset = stream
        self.num_shards = stream.num_shards
        (sample,) = peek(stream, 1)
        keys, features = list(sample), stream.features or {}
        images = [key for key in keys if isinstance(sample[key], Image.Image)] or [
            key for key in _IMAGE_KEYS if key in keys
        ]
        self._image = _choose_column(
            settings.image_column, ["pixel_values"] if "pixel_values" in keys else images, keys, "image"
        )
        self._label = None
        if settings.target == "class":
            typed = [key for key in keys if hasattr(features.get(key), "names")]
            likely = typed or [name for name in LABEL_COLUMNS if name in keys][:1]
            self._label = _choose_column(settings.class_column, likely, keys, "label")
        self.classes = getattr(features.get(self._label), "names", None)
        if self.classes and classes and self.classes != classes:
            raise UsageError("The streams list other classes, or in another order. Cast both to the same ClassLabel.")

    def __iter__(self) -> Iterator[tuple[Any, int]]:
        for sample in self.dataset:
            label = sample[self._label] if self._label else 0
            if isinstance(label, str | list | float | None):
                raise UsageError(f'The stream has {label!r} in "{self._label}", where a class number is needed.')
            yield sample[self._image], label

    def shard(self, num_shards: int, index: int) -> "HuggingFaceStream":
        part = copy.copy(self)
        part.dataset = self.dataset.shard(num_shards, index)
        return part

    def set_epoch(self, epoch: int) -> None:
        self.dataset.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return self.dataset.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.dataset.load_state_dict(state)


def as_pairs(dataset: Any, settings: SourceSettings, classes: list[str] | None = None, like: Any = None) -> Any:
    """Wrap a Hugging Face dataset so that it gives (image, label). Any other dataset is returned as it is."""
    if isinstance(dataset, getattr(sys.modules.get("datasets.iterable_dataset"), "IterableDataset", ())):
        return HuggingFaceStream(dataset, settings, classes)
    return HuggingFacePairs(dataset, settings, classes, like) if is_hugging_face(dataset) else dataset


def is_hugging_face(dataset: Any) -> bool:
    """Avoids the slow import of `datasets`, which is imported already if the user has one of its datasets."""
    return isinstance(dataset, getattr(sys.modules.get("datasets.arrow_dataset"), "Dataset", ()))


def _choose_column(asked: str | None, likely: list[str], possible: list[str], what: str) -> str:
    if asked in possible or (asked is None and len(likely) == 1):
        return asked or likely[0]
    raise UsageError(f"The dataset has the columns {', '.join(possible)}. Name that of the {what}s as {what}_column.")


def peek(iterable: Any, count: int) -> list[Any]:
    if is_one_shot(iterable):
        raise UsageError(
            "An ImageClassifier cannot take an iterator, such as a generator. Give an object with __iter__."
        )
    if not (samples := first_samples(iterable, count)):
        raise UsageError("An iterable of images is empty.")
    return samples
