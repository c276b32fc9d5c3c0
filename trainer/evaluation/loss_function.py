"""A `loss_fn(output, target)` that was passed to the constructor: its weight in a batch's mean, and its metrics."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.core.containers import in_double_precision
from trainer.core.errors import UsageError
from trainer.evaluation.classification import as_samples, classification_sums, mean_metrics
from trainer.evaluation.predictions import IGNORED
from trainer.libraries.torch_internals import convert_tensors
from trainer.step.loss import Loss, as_loss

_OVER_LABELS = nn.CrossEntropyLoss, nn.NLLLoss, F.cross_entropy, F.nll_loss


class LossFunction:
    def __init__(self, function: Callable[[Any, Any], Any], device: torch.device, dtype: torch.dtype) -> None:
        def placed(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            return in_double_precision(value.to(device)) if dtype == torch.float64 else value.to(device)

        if isinstance(function, nn.Module):
            if any(parameter.requires_grad for parameter in function.parameters()):
                raise UsageError(
                    f"loss_fn is a {type(function).__name__} with parameters, which would not be trained or saved. "
                    "Return it from build_models, and call it in compute_loss."
                )
            function = convert_tensors(copy.deepcopy(function), placed)
        elif isinstance(function, partial):
            function = partial(function, **{name: placed(value) for name, value in function.keywords.items()})
        self.function = function
        self.was_called = False
        names = "reduction", "weight", "ignore_index"
        options = getattr(function, "keywords", {name: getattr(function, name, None) for name in names})
        if (reduction := options.get("reduction")) in ("sum", "none"):
            raise UsageError(f"loss_fn has reduction={reduction!r}, and must give a mean. Use reduction='mean'.")
        # These divide by the labels that count, or by their class weights, and not by the samples.
        self.is_over_labels = type(function) in _OVER_LABELS or getattr(function, "func", function) in _OVER_LABELS
        self._class_weights = options.get("weight")
        self._ignored = IGNORED if options.get("ignore_index") is None else options["ignore_index"]

    def loss(self, model: nn.Module, batch: Any) -> Loss:
        return self.of(*_output_and_target(model, batch))

    def sums(self, model: nn.Module, batch: Any, weighted_sums: Callable[[Loss], dict[str, Any]]) -> dict[str, Any]:
        """The loss; and if the output has a logit for each class and the target is a class, a classifier's sums."""
        output, target = _output_and_target(model, batch)
        sums = weighted_sums(self.of(output, target))
        if not _are_logits_and_labels(output, target):
            return sums
        is_class = (target >= 0) & (target < output.shape[1]) & (target != self._ignored)
        counts = classification_sums(output, target.where(is_class, IGNORED))
        return counts | {"loss": sums["loss"], "weight of the loss": sums["weight"]}

    def metrics(self, totals: Mapping[str, Any]) -> dict[str, Any]:
        totals = dict(totals)
        weight = totals.pop("weight of the loss", None)
        return mean_metrics(totals) | ({} if weight is None else {"loss": totals["loss"] / weight})

    def of(self, output: Any, target: Any) -> Loss:
        self.was_called = True
        if self.is_over_labels and _are_logits_and_labels(output, target):
            output, target = as_samples(output, target)
        loss = as_loss(self.function(output, target))
        if not self.is_over_labels or target.is_floating_point():
            return loss
        counts = target != self._ignored
        weights = counts if self._class_weights is None else self._class_weights[target * counts] * counts
        return Loss(loss.value, weight=weights.sum())


def _output_and_target(model: nn.Module, batch: Any) -> tuple[Any, Any]:
    if not isinstance(batch, list | tuple) or len(batch) != 2:
        raise UsageError(
            f"With loss_fn, a batch must be a pair of (input, target), but it is a {type(batch).__name__} of another "
            "form. For other data, subclass the Trainer and override compute_loss."
        )
    return model(batch[0]), batch[1]


def _are_logits_and_labels(output: Any, target: Any) -> bool:
    if not (isinstance(output, Tensor) and isinstance(target, Tensor)):
        return False
    has_classes = output.ndim >= 2 and output.shape[1] >= 2
    return has_classes and target.dtype == torch.int64 and target.shape == (len(output), *output.shape[2:])
