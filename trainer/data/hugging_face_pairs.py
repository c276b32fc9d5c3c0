"""A Hugging Face `datasets.Dataset` that is passed in from Python, as a dataset of (image, label)."""

import sys
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from trainer.data.image_settings import SourceSettings
from trainer.data.sources.names import LABEL_COLUMNS, in_class_order
from trainer.errors import UsageError

_IMAGE_KEYS = ("pixel_values", "image", "img")


class Pairs(Dataset):
    """Samples come through the dataset itself, so its selection, order, format and transform all apply."""

    def __init__(self, dataset: Any, settings: SourceSettings, classes: list[str] | None) -> None:
        """With `classes`, labels are numbered by their names' places there."""
        self.dataset, features = dataset, dataset.features
        keys = list(dataset[0]) if len(dataset) else list(features)
        images = [key for key in keys if type(features.get(key)).__name__ == "Image"]
        named_so = [key for key in _IMAGE_KEYS if key in keys]
        is_transformed = "pixel_values" in keys
        self._image = _column(
            settings.image_column, named_so[:1] if is_transformed else images or named_so, keys, "image"
        )
        typed = [name for name, feature in features.items() if hasattr(feature, "names")]
        usual = [name for name in LABEL_COLUMNS if name in features]
        label = _column(settings.label_column, typed or usual[:1], list(features), "label")

        values = dataset.with_format("arrow", columns=[label])[:].column(label).to_pylist()
        names = getattr(features[label], "names", None)
        for row, value in enumerate(values):
            if not isinstance(value, int | str) or value == "" or (isinstance(value, int) and value < 0):
                raise UsageError(f'Row {row} of the dataset has {value!r} in "{label}", which is not one class.')
        if names is None and all(isinstance(value, int) for value in values):
            names = classes or [str(number) for number in range(max(values, default=-1) + 1)]
        if names is not None:
            values = [names[value] if value < len(names) else str(value) for value in values]
        self.classes = classes or list(names or in_class_order(values))
        numbers = {name: number for number, name in enumerate(self.classes)}
        for name in sorted(set(values) - numbers.keys()):
            raise UsageError(f'The validation data has a class "{name}" that the training data lacks. Remove it.')
        self.labels = np.array([numbers[value] for value in values], np.int64)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.dataset[int(index)][self._image], int(self.labels[index])


def as_pairs(dataset: Any, settings: SourceSettings, classes: list[str] | None = None) -> Any:
    """Any other kind of dataset stays as it is."""
    return Pairs(dataset, settings, classes) if is_hugging_face(dataset) else dataset


def is_hugging_face(dataset: Any) -> bool:
    """The library takes a second to import, and has been imported if the user has one of its datasets."""
    return isinstance(dataset, getattr(sys.modules.get("datasets.arrow_dataset"), "Dataset", ()))


def _column(asked: str | None, likely: list[str], possible: list[str], what: str) -> str:
    if asked in possible or (asked is None and len(likely) == 1):
        return asked or likely[0]
    raise UsageError(f"The dataset has the columns {', '.join(possible)}. Name that of the {what}s as {what}_column.")
