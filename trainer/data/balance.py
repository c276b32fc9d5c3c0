"""Evening out classes of unequal size."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
from torch.utils.data import Subset, TensorDataset

from trainer.data.loader import read_in_workers
from trainer.errors import UsageError
from trainer.settings.base import Settings


@dataclass(kw_only=True)
class BalanceSettings(Settings):
    """Classes of unequal size"""

    class_weights: Literal["balanced"] | list[float] | None = None
    """Each class's weight in the training loss, in the order of the classes; or balanced, for equal totals."""
    balanced_sampling: bool = False
    """Draw each class equally often, with replacement. An epoch keeps its length."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.class_weights, list):
            self.require("class_weights", lambda weights: all(0 < each < np.inf for each in weights), "above 0")
        if self.balanced_sampling and self.class_weights == "balanced":
            raise UsageError("--balanced-sampling and --class-weights balanced would correct twice. Give one.")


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


def _label(dataset: Any, index: int) -> Any:
    return np.asarray(dataset[index][1]).tolist()


def balancing_weights(labels: np.ndarray, classes: int = 0) -> np.ndarray:
    """For each class, what gives all an equal total and the samples a mean of 1. A class with no samples gets 0."""
    counts = np.bincount(labels, minlength=classes)
    return np.where(counts, len(labels) / np.count_nonzero(counts) / counts.clip(min=1), 0)
