"""Image loaders for a plain Accelerate loop, and the dataset helpers that they share with ImageClassifier.

The helpers report unreadable images, count and balance classes, and adapt Hugging Face datasets.
"""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor
from torch.utils.data import Dataset, Subset, TensorDataset

from trainer.core.console import emit
from trainer.core.distributed import main_ranks_first
from trainer.core.errors import UsageError
from trainer.core.launch.accelerator import check_ranks, cores_per_rank
from trainer.core.layout import Layout
from trainer.core.seeding import derive_seed, keep_generators
from trainer.data.loader import Loader, read_in_workers
from trainer.data.order import Job, Stream, whole_pass
from trainer.reporting.log import RunLog
from trainer.tasks.vision.images.batches import ImageBatches
from trainer.tasks.vision.images.decode import BadImageError
from trainer.tasks.vision.images.normalize import Normalize
from trainer.tasks.vision.settings import DataSettings, ImageSettings, SourceSettings
from trainer.tasks.vision.sources.cells import Column, read_labels
from trainer.tasks.vision.sources.find import training_splits
from trainer.tasks.vision.sources.image_set import ImageSet, Pixels
from trainer.tasks.vision.sources.names import LABEL_COLUMNS, MEASUREMENTS, SEVERAL_LABELS, in_class_order

_IMAGE_KEYS = ("pixel_values", "image", "img")
_NO_IMAGES = Pixels("The dataset", np.empty(0))


def default_workers(device: torch.device) -> int:
    """Enough workers to feed an accelerator. On a CPU there are few, because they take cores from the model."""
    cores = cores_per_rank()
    return min(16, cores // 4 if device.type == "cpu" else max(1, cores - 1))


@dataclass(kw_only=True)
class _Settings(DataSettings, ImageSettings):
    pass


class ImageLoader:
    """This rank's batches of (normalised images, labels) on the device. It needs no `prepare`."""

    def __init__(self, loader: Loader, classes: list[str], plan: Stream | Sequence[Job]) -> None:
        self.dataset = loader.dataset
        self.classes = classes
        self._loader = loader
        self._plan = plan
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that the next iteration gives, as on resuming. Left alone, it counts up from 0."""
        self._epoch = epoch

    def __len__(self) -> int:
        return self._plan.steps_per_epoch if isinstance(self._plan, Stream) else len(self._plan)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        steps = range(self._epoch * len(self), (self._epoch + 1) * len(self))
        self._epoch += 1
        return self._load(self._plan.jobs(steps) if isinstance(self._plan, Stream) else self._plan)

    def _load(self, jobs: Iterable[Job]) -> Iterator[tuple[Tensor, Tensor]]:
        batches = self._loader.load(jobs)
        while True:
            with keep_generators(self._loader.device):  # Loading must not disturb the loop's random numbers.
                fetched = next(batches, None)
            if fetched is None:
                return
            yield fetched.batch


def image_loaders(
    accelerator: Accelerator,
    data: str | os.PathLike[str],
    *,
    batch_size: int = 128,
    img_size: int = 224,
    workers: int | None = None,
    validation_batch_size: int | None = None,
    val_fraction: float = 0.1,
    channels_last: bool = False,
    seed: int = 0,
    **settings: Any,
) -> tuple[ImageLoader, ImageLoader]:
    """The training and validation loaders of anything that `--data` takes.

    `batch_size` is global: each rank gets its share. `settings` are the data, preprocessing and augmentation
    flags, such as `in_chans=`, `aa=` or `stage=`. A named dataset brings its statistics and augmentation.

    Validation gives each image once over all ranks, so ranks may get unequal numbers of batches:
    run it through the unwrapped model, and pool with `Meters`.
    """
    check_ranks(accelerator)
    if not 0 < val_fraction < 1:
        raise UsageError(f"val_fraction is {val_fraction}, but must be above 0 and below 1.")
    config = _Settings(data=os.fspath(data), img_size=img_size, val_fraction=val_fraction, **settings)
    config.require("train_img_size", lambda sides: len(sides) == 1, "one size here, where no run's length is known")
    log = RunLog(accelerator)
    found = main_ranks_first(accelerator, lambda: training_splits(config, log.info))
    train, val = found.train, found.val
    assert train and val
    log.info(*found.notes)
    config.fill_preprocessing(found.defaults)
    config.fill_augmentation(found.defaults)
    device = accelerator.device
    ranks, rank = accelerator.num_processes, accelerator.process_index

    def build(images: ImageSet, plan: Stream | Sequence[Job]) -> ImageLoader:
        training = isinstance(plan, Stream)
        skip_bad = config.skip_bad_images
        loader = Loader(
            ImageBatches(images, config, training=training, channels_last=channels_last, skip_bad=skip_bad),
            device,
            workers=default_workers(device) if workers is None else workers,
            channels_last=channels_last,
            on_device=Normalize(
                config,
                len(images.classes) if images.labels.ndim == 1 else None,
                device,
                torch.float32,
                training=training,
            ),
        )
        loader.on_drop = BadImages().add
        return ImageLoader(loader, images.classes, plan)

    layout = Layout(ranks, ranks, rank)
    stream = Stream("train", len(train), batch_size, layout, seed, repeats=config.aug_repeats)
    size = validation_batch_size or layout.largest(batch_size)
    return build(train, stream), build(val, whole_pass(len(val), size, derive_seed(seed, "val"), ranks, rank))


class BadImages:
    """Reports the unreadable images that were skipped. Each rank reports its own, so no rank waits for another."""

    def __init__(self) -> None:
        self._reported: set[str] = set()

    def add(self, error: BadImageError, run: str | None = None) -> None:
        line = f"{error.name}: {error.reason}\n"
        if line not in self._reported:
            self._reported.add(line)
            emit(f"warning: left out {line}", as_error=True)
        if run:
            path = Path(run, "bad_images.txt")
            # The trial evaluation runs before the run's folder exists. The real evaluation meets the image again.
            with suppress(OSError), path.open("a+", encoding="utf-8", errors="surrogateescape") as file:
                file.seek(0)
                if line not in file.readlines():
                    file.write(line)


def labels_of(dataset: Any, workers: int) -> np.ndarray:
    """Every sample's class, without loading the samples if the dataset lists them as torchvision's do."""
    if isinstance(dataset, Subset):
        return labels_of(dataset.dataset, workers)[list(dataset.indices)]
    listed = dataset.tensors[1] if isinstance(dataset, TensorDataset) else getattr(dataset, "labels", None)
    if listed is None and getattr(dataset, "target_transform", None) is None:
        listed = getattr(dataset, "targets", None)
    labels = np.asarray(read_in_workers(partial(_label, dataset), len(dataset), workers) if listed is None else listed)
    labels = labels[:, 0] if labels.shape == (len(dataset), 1) else labels
    if labels.shape != (len(dataset),) or labels.dtype.kind not in "iu" or (labels < 0).any():
        raise UsageError("The classes cannot be counted, as the labels are not one class number for each sample.")
    return labels


def label_rows_of(dataset: Any, workers: int, count: int | None = None) -> np.ndarray:
    """The labels of a multilabel or regression dataset as rows, of all samples or of the first `count`."""
    if isinstance(dataset, ImageSet | HuggingFacePairs):
        return dataset.labels[:count]
    if isinstance(dataset, TensorDataset):
        listed: Any = dataset.tensors[1][:count].cpu()
    else:
        listed = read_in_workers(partial(_label, dataset), count or len(dataset), workers)
    try:
        return np.asarray(listed, np.float64).reshape(len(listed), -1)
    except (TypeError, ValueError) as error:
        raise UsageError(f"Each sample's label must be a number, or a row of numbers of one length: {error}") from error


def _label(dataset: Any, index: int) -> Any:
    return np.asarray(dataset[index][1]).tolist()


def balancing_weights(labels: np.ndarray, classes: int = 0) -> np.ndarray:
    """Class weights that give each class the same total, and the samples a mean of 1. An empty class gets 0."""
    counts = np.bincount(labels, minlength=classes)
    return np.where(counts, len(labels) / np.count_nonzero(counts) / counts.clip(min=1), 0)


class HuggingFacePairs(Dataset):
    """A Hugging Face dataset as (image, label) pairs. Its own selection, order, format and transform all apply."""

    def __init__(self, dataset: Any, settings: SourceSettings, classes: list[str] | None) -> None:
        """If `classes` is given, each label is the index of its name in that list."""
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
            self._labelled = self._with_rows(settings, classes)
        self.classes = self._labelled.classes
        self.labels = self._labelled.labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        return self.dataset[int(index)][self._image], self._labelled.targets_of([index])[0]

    def _column(self, name: str) -> Any:
        return self.dataset.with_format("arrow", columns=[name])[:].column(name)

    def _with_rows(self, settings: SourceSettings, known: list[str] | None) -> ImageSet:
        from trainer.tasks.vision.sources.hugging_face import named_values

        features = self.dataset.features
        if settings.target == "none":
            return ImageSet.unlabelled(_NO_IMAGES, np.arange(len(self.dataset)))
        names = [_choose_column(name, [], list(features), "label") for name in settings.label_columns or [""]]
        columns = [
            Column(name, named_values(self._column(name), features[name]), "Row {} of the dataset".format)
            for name in names
        ]
        labels = read_labels(settings.target, columns, known or ())
        images = ImageSet(_NO_IMAGES, labels.values, labels.names, np.arange(len(labels.values)))
        return images.numbered_as(known, "the training data", labels.are_tags) if known else images

    def _with_classes(self, settings: SourceSettings, classes: list[str] | None) -> ImageSet:
        features = self.dataset.features
        typed = [name for name, feature in features.items() if hasattr(feature, "names")]
        named_like_labels = [name for name in LABEL_COLUMNS if name in features]
        label = _choose_column(settings.class_column, typed or named_like_labels[:1], list(features), "label")

        values = self._column(label).to_pylist()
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


def as_pairs(dataset: Any, settings: SourceSettings, classes: list[str] | None = None) -> Any:
    """Wrap a Hugging Face dataset so that it gives (image, label). Any other dataset is returned as it is."""
    return HuggingFacePairs(dataset, settings, classes) if is_hugging_face(dataset) else dataset


def is_hugging_face(dataset: Any) -> bool:
    """Avoids the slow import of `datasets`, which is imported already if the user has one of its datasets."""
    return isinstance(dataset, getattr(sys.modules.get("datasets.arrow_dataset"), "Dataset", ()))


def _choose_column(asked: str | None, likely: list[str], possible: list[str], what: str) -> str:
    if asked in possible or (asked is None and len(likely) == 1):
        return asked or likely[0]
    raise UsageError(f"The dataset has the columns {', '.join(possible)}. Name that of the {what}s as {what}_column.")
