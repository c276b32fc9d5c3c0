"""What a loss function returns, and the loss and scores of a classifier."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from timm.utils import accuracy
from torch import Tensor, nn

from trainer.errors import UsageError

_IGNORED = -100  # cross_entropy's label for "leave this one out"


class Loss(NamedTuple):
    """One micro-batch's loss. A loss function may also return just `value`, or `(value, logs)`."""

    value: Tensor
    """The mean over the micro-batch."""
    logs: Mapping[str, Tensor | float] = {}
    """Further means, to be logged under train/."""
    weight: Tensor | float | None = None
    """How many things the mean is over: tokens, pixels, summed class weights. Unset, the samples."""


def as_loss(result: Any) -> Loss:
    loss = Loss(*result) if isinstance(result, tuple) and 1 <= len(result) <= 3 else Loss(result)
    if not isinstance(loss.value, Tensor) or loss.value.numel() != 1 or not isinstance(loss.logs, Mapping):
        got = f"shape {tuple(loss.value.shape)}" if isinstance(result, Tensor) else type(result).__name__
        raise UsageError(
            f"A loss function returned {got}. It must return a scalar tensor, (loss, {{name: value}}), "
            "or Loss(loss, logs, weight)."
        )
    return loss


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


def classification_loss(logits: Tensor, targets: Tensor, smoothing: float) -> Loss:
    """Cross-entropy against labels, of which -100 is ignored, or against probabilities."""
    value = F.cross_entropy(logits, targets, label_smoothing=smoothing)
    return Loss(value, weight=None if targets.is_floating_point() else (targets != _IGNORED).sum())


def classification_sums(logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """What `eval_step` returns to get top1 and top5 in percent, and the loss. Top-5 needs six classes."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    labels = (targets.argmax(1) if targets.is_floating_point() else targets).flatten()
    rows = logits.movedim(1, -1).flatten(0, -2)
    ranks = (1, 5) if rows.shape[1] > 5 else (1,)
    # timm gives a percentage in float32; rounding recovers the exact count.
    hits = [(percent * len(labels) / 100).round().long() for percent in accuracy(rows, labels, topk=ranks)]
    return {
        **{f"top{rank}": 100 * count for rank, count in zip(ranks, hits, strict=True)},
        "loss": F.cross_entropy(logits, targets, reduction="sum"),
        "weight": (labels != _IGNORED).sum(),
    }
