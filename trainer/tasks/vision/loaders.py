"""Image loaders for a plain Accelerate loop, and the dataset helpers that they share with ImageClassifier.

The helpers report unreadable images, and count and balance classes.
"""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from trainer.core.console import emit
from trainer.core.distributed import main_ranks_first
from trainer.core.errors import UsageError
from trainer.core.layout import Layout
from trainer.core.ownership import RECORD, ForeignFileError, Record
from trainer.core.seeding import CPU, derive_seed, keep_generators
from trainer.data.loader import Loader
from trainer.data.order import Job, OrderSettings, whole_pass
from trainer.data.sources.iterated import is_iterable
from trainer.launch.accelerator import check_ranks, cores_per_rank
from trainer.reporting.log import RunLog
from trainer.settings.config import CacheSettings
from trainer.tasks.vision.images.batches import ImageBatches
from trainer.tasks.vision.images.decode import BadImageError
from trainer.tasks.vision.images.normalize import Normalize
from trainer.tasks.vision.pairs import HuggingFacePairs, peek
from trainer.tasks.vision.settings import DataSettings, ImageSettings
from trainer.tasks.vision.sources.find import training_splits
from trainer.tasks.vision.sources.image_set import ImageSet
from trainer.tasks.vision.sources.sharded_images import ShardedImages
from trainer.tasks.vision.sources.sparse_labels import SparseLabels

T = TypeVar("T")

_READS_PER_JOB = 256


def default_workers(device: torch.device) -> int:
    """Enough workers to feed an accelerator. On a CPU there are few, because they take cores from the model."""
    cores = cores_per_rank()
    return min(16, cores // 4 if device.type == "cpu" else max(1, cores - 1))


@dataclass(kw_only=True)
class _Settings(DataSettings, ImageSettings, CacheSettings):
    pass


class ImageLoader:
    """This rank's batches of (normalised images, labels) on the device. It needs no `prepare`."""

    def __init__(self, loader: Loader, classes: list[str], length: int, jobs: Callable[[range], Iterable[Job]]) -> None:
        """`jobs` gives those of a range of steps, of which an epoch has `length`."""
        self.dataset = loader.dataset
        self.classes = classes
        """The names of the classes, in the order of their numbers."""
        self._loader = loader
        self._length = length
        self._jobs = jobs
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that the next iteration gives, as on resuming. Left alone, it counts up from 0."""
        self._epoch = epoch

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        steps = range(self._epoch * len(self), (self._epoch + 1) * len(self))
        self._epoch += 1
        return self._load(self._jobs(steps))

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
    config.require(
        "train_img_size", lambda sides: len(sides) == 1, "one size here, because the length of the run is not known"
    )
    log = RunLog(accelerator)
    found = main_ranks_first(accelerator, lambda: training_splits(config, log.info))
    train, val = found.train, found.val
    assert train and val
    log.info(*found.notes)
    config.fill_preprocessing(found.defaults)
    config.fill_augmentation(found.defaults)
    device = accelerator.device
    ranks, rank = accelerator.num_processes, accelerator.process_index

    def build(images: ImageSet, training: bool) -> Loader:
        skip_bad = config.skip_bad_images
        loader = Loader(
            ImageBatches(images, config, training=training, channels_last=channels_last, skip_bad=skip_bad),
            device,
            workers=default_workers(device) if workers is None else workers,
            channels_last=channels_last,
            on_device=Normalize(
                config,
                len(images.classes) if config.target in ("class", "none") else None,
                device,
                torch.float32,
                training=training,
            ),
            repeats=config.aug_repeats if training else 1,
        )
        loader.on_drop = BadImages().add
        return loader

    layout = Layout(ranks, ranks, rank)
    train_loader, val_loader = build(train, training=True), build(val, training=False)
    size = validation_batch_size or layout.largest(batch_size)
    val_jobs = partial(val_loader.source.whole_pass, size, derive_seed(seed, "val"), ranks, rank, consecutive=False)
    order = train_loader.order(OrderSettings(batch_size, layout, seed))
    return (
        ImageLoader(train_loader, train.classes, order.steps_per_epoch, order.jobs),
        ImageLoader(val_loader, val.classes, sum(1 for _ in val_jobs()), lambda steps: val_jobs()),
    )


class BadImages:
    """Reports the unreadable images that were skipped. Each rank reports its own, so no rank waits for another."""

    def __init__(self) -> None:
        self._reported: set[str] = set()

    def add(self, error: BadImageError, run: str | None = None) -> None:
        line = f"{error.name}: {error.reason}\n"
        if line not in self._reported:
            self._reported.add(line)
            emit(f"warning: left out {line}", as_error=True)
        # The trial evaluation runs before the run's folder exists. The real evaluation meets the image again.
        if run and Path(run, RECORD).exists():
            with (
                suppress(OSError, ForeignFileError),
                Record(Path(run))
                .claim("bad_images.txt")
                .open("a+", encoding="utf-8", errors="surrogateescape") as file,
            ):
                file.seek(0)
                if line not in file.readlines():
                    file.write(line)


def read_in_workers(read: Callable[[int], T], count: int, workers: int) -> list[T]:
    """`read` of each number below `count`, for a look at a user's dataset that leaves this process untouched."""
    loader = Loader(_Reads(read, count), CPU, workers=min(workers, math.ceil(count / _READS_PER_JOB)), collate_fn=list)
    with closing(loader), keep_generators(CPU):
        return [each for fetched in loader.load(whole_pass(count, _READS_PER_JOB, 0, 1, 0)) for each in fetched.batch]


@dataclass
class _Reads:
    read: Callable[[int], Any]
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Any:
        return self.read(index)


def labels_of(dataset: Any, workers: int) -> np.ndarray:
    """Every sample's class, without loading the samples if the dataset lists them as torchvision's do."""
    _refuse_iterable(dataset)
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


def label_rows_of(dataset: Any, workers: int, count: int | None = None) -> np.ndarray | SparseLabels:
    """The labels of a multilabel or regression dataset as rows, of all samples or of the first `count`."""
    if isinstance(dataset, ImageSet | ShardedImages | HuggingFacePairs):
        return dataset.compact_labels[:count]
    if isinstance(dataset, TensorDataset):
        listed: Any = dataset.tensors[1][:count].cpu()
    elif is_iterable(dataset) and count:
        listed = [np.asarray(label).tolist() for _, label in peek(dataset, count)]
    else:
        _refuse_iterable(dataset)
        listed = read_in_workers(partial(_label, dataset), count or len(dataset), workers)
    try:
        return np.asarray(listed, np.float64).reshape(len(listed), -1)
    except (TypeError, ValueError) as error:
        raise UsageError(f"Each sample's label must be a number, or a row of numbers of one length: {error}") from error


def _refuse_iterable(dataset: Any) -> None:
    if is_iterable(dataset):
        raise UsageError(
            "Balancing classes, and scaling a regression's values, need every label before training, which an iterable "
            "cannot give. Give a dataset with indices, or shards as --data; or list the --class-weights."
        )


def _label(dataset: Any, index: int) -> Any:
    return np.asarray(dataset[index][1]).tolist()


def balancing_weights(labels: np.ndarray, classes: int = 0) -> np.ndarray:
    """Class weights that give each class the same total, and the samples a mean of 1. An empty class gets 0."""
    counts = np.bincount(labels, minlength=classes)
    return np.where(counts, len(labels) / np.count_nonzero(counts) / counts.clip(min=1), 0)
