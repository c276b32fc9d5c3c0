"""The loss and scores of a classifier."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from timm.utils import accuracy
from torch import Tensor, nn

from trainer.errors import UsageError
from trainer.evaluation.evaluator import Rows, means
from trainer.evaluation.predictions import IGNORED, MOST_GUESSES, Predictions, as_rows
from trainer.settings.config import OptimizerSettings
from trainer.step.losses import Loss


def classify(model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
    """The logits and targets of a batch of (inputs, targets)."""
    if not isinstance(batch, list | tuple) or len(batch) != 2 or not isinstance(batch[1], Tensor):
        raise UsageError(
            f"The Trainer trains a classifier on (input, label) pairs, but a batch is a {type(batch).__name__} "
            "of another form. For other data, subclass it and override compute_loss."
        )
    logits, targets = model(batch[0]), batch[1]
    if not isinstance(logits, Tensor):
        raise UsageError(
            f"{type(model).__name__} returns a {type(logits).__name__}, not a tensor of logits. "
            "Override compute_loss and eval_step to say what to do with its parts."
        )
    if targets.is_floating_point() and targets.shape != logits.shape:
        raise UsageError(
            f"The labels are floats of shape {tuple(targets.shape)}, for logits of shape {tuple(logits.shape)}. "
            "A classifier needs whole numbers or a probability for each class; for another task, override compute_loss."
        )
    return logits, targets if targets.is_floating_point() else targets.long()


def classification_loss(
    logits: Tensor, targets: Tensor, settings: OptimizerSettings, class_weights: Tensor | None = None
) -> Loss:
    """Against labels, of which -100 is ignored, or against probabilities."""
    smoothing, is_soft, classes = settings.smoothing, targets.is_floating_point(), logits.shape[1]
    if class_weights is None and not settings.bce_loss:
        value = F.cross_entropy(logits, targets, label_smoothing=smoothing)
        return Loss(value, weight=None if is_soft else (targets != IGNORED).sum())
    logits = logits.movedim(1, -1).flatten(0, -2).to(torch.promote_types(logits.dtype, torch.float32))
    shares = targets.movedim(1, -1) if is_soft else targets[..., None] == torch.arange(classes, device=targets.device)
    shares = shares.flatten(0, -2).to(logits.dtype)
    smoothed = shares * (1 - smoothing) + smoothing / classes
    if settings.bce_loss:  # timm's does not smooth mixed targets, nor ignore a label.
        losses = F.binary_cross_entropy_with_logits(logits, smoothed, reduction="none").mean(1)
    else:
        losses = F.cross_entropy(logits, smoothed, reduction="none")
    # A sample counts by its own class. torch also weighs the smoothed part by the class that it lands on, and the
    # best answer to every sample is then the rarest class.
    weights = (shares if class_weights is None else shares * class_weights).sum(1)
    total = weights.sum()
    return Loss((losses * weights).sum() / torch.where(total > 0, total, 1), weight=total)


def classification_sums(logits: Tensor, targets: Tensor) -> dict[str, Any]:
    """What `eval_step` returns to get top1 and top5 in percent, and the loss. Top-5 needs six classes.

    With one label for each sample, it also has the "predictions" from which the per-class figures come.
    """
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    labels = (targets.argmax(1) if targets.is_floating_point() else targets).flatten()
    rows = logits.movedim(1, -1).flatten(0, -2)
    ranks = (1, 5) if rows.shape[1] > 5 else (1,)
    guesses = min(MOST_GUESSES, rows.shape[1])  # `topk` breaks ties by k, so top-1 and the predictions share one.
    # timm gives a percentage in float32; rounding recovers the exact count.
    hits = [(percent * len(labels) / 100).round().long() for percent in accuracy(rows, labels, topk=(1, guesses))]
    return {
        **{f"top{rank}": 100 * count for rank, count in zip(ranks, hits, strict=False)},
        "loss": F.cross_entropy(logits, targets, reduction="sum"),
        "weight": (labels != IGNORED).sum(),
        **({"predictions": Rows(as_rows(logits, labels, guesses))} if logits.ndim == 2 else {}),
    }


def mean_figures(totals: Mapping[str, Any]) -> dict[str, Any]:
    """The mean of each sum; and from a classifier's predictions, balanced accuracy and macro-F1."""
    sums = {name: total for name, total in totals.items() if name not in ("predictions", "indices")}
    predictions = Predictions.of(totals)
    return means(sums) | (predictions.averages() if predictions else {})
