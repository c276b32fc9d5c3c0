"""Training only some of a model, and evening out classes of unequal size."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Literal

import numpy as np
from torch import nn
from torch.utils.data import Subset, TensorDataset

from trainer.errors import UsageError, suggestion
from trainer.settings import Settings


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


def freeze(model: nn.Module, patterns: Sequence[str], but: Sequence[str]) -> None:
    """A norm layer whose parameters are all frozen keeps its running statistics too."""
    frozen = _matching(model, patterns, "--freeze") - _matching(model, but, "--unfreeze")
    for parameter in frozen:
        parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UsageError("--freeze leaves nothing to train. Name fewer layers, or exempt some with --unfreeze.")
    for layer in model.modules():
        own = set(layer.parameters(recurse=False))
        if getattr(layer, "track_running_stats", False) and own and own <= frozen:
            layer.training = False


def _matching(model: nn.Module, patterns: Sequence[str], flag: str) -> set[nn.Parameter]:
    named, found = dict(model.named_parameters(remove_duplicate=False)), set()
    for pattern in patterns:
        names = [name for name in named if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]
        if not names:
            depth = 1 if len(list(model.children())) > 1 else 2  # to see inside a wrapper
            parts = ", ".join(dict.fromkeys(".".join(name.split(".")[:depth]) for name in named))
            advice = suggestion(pattern, [*named, *dict(model.named_modules())])
            raise UsageError(f"{flag} has {pattern}, which names no parameter.{advice} The model has {parts:.300}.")
        found |= {named[name] for name in names}
    return found


def labels_of(dataset: Any) -> np.ndarray:
    """Every sample's class, without loading the samples if the dataset lists them as torchvision's do."""
    if isinstance(dataset, Subset):
        return labels_of(dataset.dataset)[list(dataset.indices)]
    listed = dataset.tensors[1] if isinstance(dataset, TensorDataset) else getattr(dataset, "labels", None)
    if listed is None and getattr(dataset, "target_transform", None) is None:
        listed = getattr(dataset, "targets", None)
    labels = np.asarray([dataset[index][1] for index in range(len(dataset))] if listed is None else listed)
    if labels.shape != (len(dataset),) or labels.dtype.kind not in "iu" or (labels < 0).any():
        raise UsageError("The classes cannot be counted, as the labels are not one class number for each sample.")
    return labels


def balancing_weights(labels: np.ndarray, classes: int = 0) -> np.ndarray:
    """For each class, what gives all an equal total and the samples a mean of 1. A class with no samples gets 0."""
    counts = np.bincount(labels, minlength=classes)
    return np.where(counts, len(labels) / np.count_nonzero(counts) / counts.clip(min=1), 0)
