"""The default loss and metrics, which are those of a classifier with any kind of input."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.core.devices import is_asynchronous
from trainer.core.errors import UsageError
from trainer.evaluation.evaluator import Rows, means
from trainer.evaluation.predictions import IGNORED, MOST_GUESSES, Predictions, as_rows
from trainer.settings.base import FOR_LOSS
from trainer.settings.config import OptimizerSettings
from trainer.step.loss import Loss

_FOR_OTHER_TASKS = (
    "subclass the Trainer and override compute_loss, with F.binary_cross_entropy_with_logits or F.mse_loss for "
    "example, and for metrics eval_step."
)
_SUM_TOLERANCE = 0.1
_FEW_LABELS = 256


def logits_of(model: nn.Module, inputs: Any) -> Tensor:
    logits = model(inputs)
    if not isinstance(logits, Tensor):
        raise UsageError(
            f"{type(model).__name__} returns a {type(logits).__name__}, not a tensor of logits. "
            "Override compute_loss and eval_step to say what to do with its parts."
        )
    return logits


def classify(model: nn.Module, batch: Any, check_values: bool = False) -> tuple[Tensor, Tensor]:
    """The logits and targets of a batch of (inputs, targets). `check_values` waits for the device."""
    if not isinstance(batch, list | tuple) or len(batch) != 2 or not isinstance(batch[1], Tensor):
        raise UsageError(
            f"The Trainer trains a classifier on (input, label) pairs, but a batch is a {type(batch).__name__} "
            "of another form. For other data, subclass it and override compute_loss."
        )
    logits = logits_of(model, batch[0])
    targets = _class_targets(logits, batch[1])
    if check_values:
        _check_values(logits, targets)
    return logits, targets


def _class_targets(logits: Tensor, targets: Tensor) -> Tensor:
    """Class numbers with one dimension fewer than the logits, or probabilities of their shape."""
    if logits.ndim < 2 or logits.shape[1] < 2:
        raise UsageError(
            f"The model's output has shape {tuple(logits.shape)}, and a classifier needs a logit for each class in "
            "the second dimension. For two classes, give it two outputs, and the labels 0 and 1 as whole numbers. "
            f"To keep one output, for a binary label or a regression, {_FOR_OTHER_TASKS}"
        )
    if targets.shape == logits.shape:
        return targets if targets.is_floating_point() else targets.to(torch.promote_types(logits.dtype, torch.float32))
    if targets.is_floating_point():
        raise UsageError(
            f"The labels are floats of shape {tuple(targets.shape)}, for logits of shape {tuple(logits.shape)}. "
            "A classifier needs whole numbers or a probability for each class; for another task, override compute_loss."
        )
    labels = targets.squeeze(1) if targets.ndim == logits.ndim else targets
    if labels.shape != (expected := (logits.shape[0], *logits.shape[2:])):
        raise UsageError(
            f"The labels have shape {tuple(targets.shape)}, and logits of shape {tuple(logits.shape)} need {expected}. "
            "The classes must be the logits' second dimension; for another task, override compute_loss."
        )
    return labels.long()


@torch.compiler.disable
def _check_values(logits: Tensor, targets: Tensor) -> None:
    classes = logits.shape[1]
    if not targets.is_floating_point():
        for label in targets[(targets != IGNORED) & ((targets < 0) | (targets >= classes))][:1].tolist():
            raise UsageError(
                f"A label is {label}, but the model has {classes} outputs, for the classes 0 to {classes - 1}. "
                f"Number the classes from 0, or give the model more outputs. The label {IGNORED} leaves a sample out."
            )
        return
    sums = targets.sum(1)
    are_wrong = ((sums - 1).abs() > _SUM_TOLERANCE) & (sums != 0)  # A row of zeros is an unlabelled pixel or sample.
    for row in targets.movedim(1, -1)[are_wrong | (targets < 0).any(1)][:1].tolist():
        shown = ", ".join(f"{value:.3g}" for value in row[:8]) + (", ..." if len(row) > 8 else "")
        raise UsageError(
            f"A target is [{shown}], and a classifier's must be a class number, or probabilities that add up to 1. "
            f"For several labels on one sample, or for a regression, {_FOR_OTHER_TASKS}"
        )


def as_samples(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each token or pixel as a sample. On a GPU, torch's loss for more dimensions has no deterministic kernel."""
    if logits.ndim == 2:
        return logits, targets
    are_probabilities = targets.ndim == logits.ndim
    rows = logits.movedim(1, -1).flatten(0, -2)
    return rows, targets.movedim(1, -1).flatten(0, -2) if are_probabilities else targets.flatten()


def classification_loss(
    logits: Tensor, targets: Tensor, settings: OptimizerSettings, class_weights: Tensor | None = None
) -> Loss:
    """The targets are class numbers, of which -100 is ignored, or class probabilities."""
    settings.mark_used(FOR_LOSS)
    try:
        return _classification_loss(logits, targets, settings, class_weights)
    except (IndexError, RuntimeError):
        # On a GPU, a label out of range fails an assertion, and the device is lost.
        if not is_asynchronous(targets.device):
            _check_values(logits, targets)
        raise


def _classification_loss(
    logits: Tensor, targets: Tensor, settings: OptimizerSettings, class_weights: Tensor | None
) -> Loss:
    smoothing = settings.smoothing
    is_soft = targets.is_floating_point()
    classes = logits.shape[1]
    logits, targets = as_samples(logits, targets)
    if class_weights is None and not settings.bce_loss:
        value = F.cross_entropy(logits, targets, label_smoothing=smoothing)
        return Loss(value, weight=None if is_soft else _count_labels(targets, value.dtype))
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if is_soft:
        shares = targets.to(logits.dtype)
    else:  # `scatter_` fails on a label out of range, which a comparison would pass over.
        labels = targets.reshape(-1, 1)
        counts = labels != IGNORED
        shares = torch.zeros_like(logits).scatter_(1, labels * counts, counts.to(logits.dtype))
    smoothed = shares * (1 - smoothing) + smoothing / classes
    if settings.bce_loss:  # timm's does not smooth mixed targets, nor ignore a label.
        if settings.bce_target_thresh is not None:
            smoothed = (smoothed > settings.bce_target_thresh).to(smoothed)
        losses = F.binary_cross_entropy_with_logits(logits, smoothed, reduction="none").mean(1)
    else:
        losses = F.cross_entropy(logits, smoothed, reduction="none")
    # Each sample is weighted by its own class. torch also weights the smoothed targets by their classes, which
    # rewards predicting the rarest class for every sample.
    weights = (shares if class_weights is None else shares * class_weights).sum(1)
    total = weights.sum()
    return Loss((losses * weights).sum() / torch.where(total > 0, total, 1), weight=total)


def _count_labels(targets: Tensor, dtype: torch.dtype) -> Tensor | int:
    if targets.numel() <= _FEW_LABELS and not (is_asynchronous(targets.device) or torch.compiler.is_compiling()):
        labels = targets.tolist()  # Python counts a few in a fifth of torch's time.
        return len(labels) - labels.count(IGNORED)
    return targets.ne(IGNORED).sum(dtype=torch.float64 if dtype == torch.float64 else torch.float32)


def classification_sums(logits: Tensor, targets: Tensor) -> dict[str, Any]:
    """What `eval_step` returns to get top1 and top5 in percent, and the loss. Top-5 needs six classes.

    With one label for each sample, it also has the "predictions" from which the per-class metrics come.
    """
    targets = _class_targets(logits, targets)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    rows, targets = as_samples(logits, targets)
    labels = targets.argmax(1) if targets.is_floating_point() else targets
    guesses = min(MOST_GUESSES, rows.shape[1])  # `topk` breaks ties by k, so top-1 and the predictions share one.
    hits = rows.topk(guesses).indices == labels[:, None]
    return {
        "top1": 100 * hits[:, 0].sum(),
        **({"top5": 100 * hits.sum()} if rows.shape[1] > 5 else {}),
        "loss": F.cross_entropy(rows, targets, reduction="sum"),
        "weight": (labels != IGNORED).sum(),
        **({"predictions": Rows(as_rows(logits, labels, guesses))} if logits.ndim == 2 else {}),
    }


def mean_metrics(totals: Mapping[str, Any]) -> dict[str, Any]:
    """The mean of each sum; and from a classifier's predictions, balanced accuracy and macro-F1."""
    sums = {name: total for name, total in totals.items() if name not in ("predictions", "indices")}
    predictions = Predictions.of(totals)
    return means(sums) | (predictions.averages() if predictions else {})
