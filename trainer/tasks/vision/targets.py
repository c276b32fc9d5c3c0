"""What `--target` changes in an ImageClassifier: the loss, the metrics, and the meaning of the model's outputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.core.errors import UsageError
from trainer.evaluation.classification import classification_loss, classification_sums, classify, logits_of
from trainer.evaluation.evaluator import Rows
from trainer.evaluation.predictions import Predictions
from trainer.libraries.torch_internals import forward_hooks
from trainer.settings.config import OptimizerSettings
from trainer.step.loss import Loss
from trainer.tasks.vision.loaders import balancing_weights
from trainer.tasks.vision.sources.sparse_labels import SparseLabels
from trainer.tasks.vision.vector_predictions import (
    ROWS,
    LabelPredictions,
    Outputs,
    ValuePredictions,
    VectorPredictions,
)


class Target:
    """One class for each image. The other kinds of label override what differs."""

    name = "class"
    noun = "classes"
    activation: str | None = "softmax"
    """What turns the outputs into probabilities."""
    unused_settings: Sequence[str] = ()
    """These have no effect, and draw a warning."""
    refused_settings: Sequence[str] = ()

    def forward(self, model: nn.Module, batch: Any, check_values: bool) -> tuple[Tensor, Tensor]:
        """The outputs and the targets. `check_values` waits for the device."""
        return classify(model, batch, check_values)

    def loss(self, outputs: Tensor, targets: Tensor, settings: OptimizerSettings, weights: Tensor | None) -> Loss:
        return classification_loss(outputs, targets, settings, weights)

    def sums(self, outputs: Tensor, targets: Tensor) -> dict[str, Any]:
        return classification_sums(outputs, targets)

    def predictions(self, totals: Mapping[str, Any], names: Sequence[str] | None = None, dataset: Any = None) -> Any:
        return Predictions.of(totals, names, dataset)

    def balanced_weights(self, labels: np.ndarray, classes: int) -> np.ndarray:
        return balancing_weights(labels, classes)

    def prepare(self, model: nn.Module) -> None:
        """Give a model what it needs to predict this kind of label."""

    def facts(self) -> dict[str, Any]:
        """What a run must store to build this object again."""
        return {}


class _VectorTarget(Target):
    """A label is a row of numbers, with NaN for those that are not known."""

    predictions_class: type[VectorPredictions]

    def forward(self, model: nn.Module, batch: Any, check_values: bool) -> tuple[Tensor, Tensor]:
        outputs = logits_of(model, batch[0])
        outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
        targets = batch[1].to(outputs.dtype)
        outputs, targets = (each[:, None] if each.ndim == 1 else each for each in (outputs, targets))
        if outputs.shape != targets.shape:
            raise UsageError(
                f"With --target {self.name}, the model needs an output for each of the {self.noun}, but its outputs "
                f"have shape {tuple(outputs.shape)}, and the {self.noun} {tuple(targets.shape)}."
            )
        return outputs, targets

    def sums(self, outputs: Tensor, targets: Tensor) -> dict[str, Any]:
        loss = self.loss(outputs, targets, OptimizerSettings(), None)
        return {"loss": loss.value * loss.weight, "weight": loss.weight} | self.rows(outputs, targets)  # type: ignore[operator]

    def rows(self, outputs: Tensor, targets: Tensor) -> dict[str, Any]:
        return {ROWS: Rows(torch.stack([outputs, targets], dim=1))}

    def predictions(self, totals: Mapping[str, Any], names: Sequence[str] | None = None, dataset: Any = None) -> Any:
        return self.predictions_class.of(totals, names, dataset)


def _mean_of_known(values: Tensor, is_known: Tensor) -> Tensor:
    return values.where(is_known, 0).sum() / is_known.sum().clamp(min=1)


class Multilabel(_VectorTarget):
    name = "multilabel"
    noun = "labels"
    activation = "sigmoid"
    predictions_class = LabelPredictions

    def forward(self, model: nn.Module, batch: Any, check_values: bool) -> tuple[Tensor, Tensor]:
        outputs, targets = super().forward(model, batch, check_values)
        if check_values and ((targets < 0) | (targets > 1)).any():
            raise UsageError("With --target multilabel, each label must be from 0 to 1, or NaN if it is not known.")
        return outputs, targets

    def loss(self, outputs: Tensor, targets: Tensor, settings: OptimizerSettings, weights: Tensor | None) -> Loss:
        is_known = ~targets.isnan()
        targets = targets.nan_to_num() * (1 - settings.smoothing) + settings.smoothing / 2
        if settings.bce_loss and settings.bce_target_thresh is not None:
            targets = (targets > settings.bce_target_thresh).to(targets.dtype)
        losses = F.binary_cross_entropy_with_logits(outputs, targets, reduction="none", pos_weight=weights)
        return Loss(_mean_of_known(losses, is_known), weight=is_known.sum())

    def rows(self, outputs: Tensor, targets: Tensor) -> dict[str, Any]:
        return super().rows(outputs, targets.round())

    def balanced_weights(self, labels: np.ndarray | SparseLabels, classes: int) -> np.ndarray:
        positives, negatives = SparseLabels.of(labels).counts()
        return np.where((positives > 0) & (negatives > 0), negatives / positives.clip(min=1), 1)


class Regression(_VectorTarget):
    """The model's layers learn standardised values, and a hook turns those into the data's own units."""

    name = "regression"
    noun = "values"
    activation = None
    unused_settings = "smoothing", "bce_loss"
    refused_settings = "class_weights", "balanced_sampling"
    predictions_class = ValuePredictions

    def __init__(self, mean: Sequence[float], std: Sequence[float], device: torch.device) -> None:
        self._mean = torch.tensor(mean, dtype=torch.float32)
        self._std = torch.tensor(std, dtype=torch.float32)
        self._std_on_device = self._std.to(device)

    @classmethod
    def of_labels(cls, labels: np.ndarray, names: Sequence[str] | None, device: torch.device) -> "Regression":
        for place in np.flatnonzero(np.isnan(labels).all(0)).tolist():
            raise UsageError(f'No training image has a value under "{names[place] if names else place}". Leave it out.')
        std = np.nanstd(labels, axis=0)
        return cls(np.nanmean(labels, axis=0).tolist(), np.where(std > 0, std, 1).tolist(), device)

    def loss(self, outputs: Tensor, targets: Tensor, settings: OptimizerSettings, weights: Tensor | None) -> Loss:
        is_known = ~targets.isnan()
        errors = (outputs - targets.nan_to_num()) / self._std_on_device
        return Loss(_mean_of_known(errors.square(), is_known), weight=is_known.sum())

    def prepare(self, model: nn.Module) -> None:
        model.register_buffer("_target_mean", self._mean.clone(), persistent=False)
        model.register_buffer("_target_std", self._std.clone(), persistent=False)
        if to_own_units not in forward_hooks(model).values():
            model.register_forward_hook(to_own_units)

    def facts(self) -> dict[str, Any]:
        return {"target mean": self._mean.tolist(), "target std": self._std.tolist()}


def to_own_units(model: Any, inputs: Any, outputs: Any) -> Any:
    """Outputs of another form, such as a mean and a variance, are a task's own, and are left as they are."""
    if not isinstance(outputs, Tensor) or outputs.ndim > 2 or outputs[:1].numel() != len(model._target_std):
        return outputs
    return outputs * model._target_std + model._target_mean  # This also widens a 16-bit output.


def scale_of(model: Any) -> dict[str, list[float]]:
    """For config.json, the scale that a model's hook applies, and that its weights alone therefore lack."""
    if to_own_units not in forward_hooks(model).values():
        return {}
    return {"target_mean": model._target_mean.tolist(), "target_std": model._target_std.tolist()}


class Unlabelled(_VectorTarget):
    """The task brings its own loss. What can be predicted is the model's output, such as an embedding."""

    name = "none"
    noun = "outputs"
    activation = None
    unused_settings = "smoothing", "bce_loss"
    refused_settings = "class_weights", "balanced_sampling", "mixup", "cutmix"
    predictions_class = Outputs

    def forward(self, model: nn.Module, batch: Any, check_values: bool) -> tuple[Tensor, Tensor]:
        raise UsageError(
            "With --target none there is no default loss. Override compute_loss, as docs/examples/simclr.py does. A "
            "task that overrides only train_step also needs an eval_step, or --val-fraction 0."
        )


TARGETS: dict[str, type[Target]] = {kind.name: kind for kind in (Target, Multilabel, Regression, Unlabelled)}
