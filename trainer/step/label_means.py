"""Finding a loss that is torch's mean over labels, and comes without their count.

Such a mean divides by the labels that are not ignored, or by their class weights. Batches that differ in that sum
cannot be put together by their numbers of samples. The loss is run and watched, and its code is never read.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trainer.step.loss import Loss

Finding = tuple[int, int, str, list[float]]
"""Of a batch whose loss was such a mean: its update's number, its size, `_Mean.total`, and its samples' weights."""


class _Mean(NamedTuple):
    value: Tensor
    weights: Tensor
    """Of each label."""
    total: str
    """Their sum, as a user would write it."""


class LabelMeans(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.smoothings: set[float] = set()
        """The label smoothing of each cross-entropy that has been called."""
        self.found: list[Finding] = []
        self.updates = 0
        self._means: list[_Mean] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if (func is F.cross_entropy or func is F.nll_loss) and not torch.compiler.is_compiling():
            self._note_call(result, args[1], **kwargs)
        return result

    def _note_call(self, result: Tensor, labels: Tensor, **options: Any) -> None:
        self.smoothings.add(options.get("label_smoothing", 0.0))
        if options["reduction"] != "mean" or labels.is_floating_point():
            return
        class_weights, ignored = options["weight"], options["ignore_index"]
        counts = labels != ignored
        if class_weights is None:
            self._means.append(_Mean(result, counts, f"(labels != {ignored}).sum()"))
        else:
            weights = class_weights[labels.long() * counts] * counts
            self._means.append(_Mean(result, weights, f"class_weights[labels[labels != {ignored}]].sum()"))

    def note_loss(self, loss: Loss, samples: int) -> None:
        """Call it with what the watched function has returned for a batch."""
        means, self._means = self._means, []
        for mean in means if loss.weight is None and samples else ():
            if torch.allclose(mean.value.float(), loss.value.float().to(mean.value.device), 0, 0, equal_nan=True):
                weights = mean.weights.detach().cpu().double().flatten()
                by_sample = weights.view(samples, -1).sum(1) if len(weights) % samples == 0 else weights.sum() / samples
                self.found.append((self.updates, samples, mean.total, by_sample.unique().flatten().tolist()))


def problem_with_means(found: list[Finding]) -> str | None:
    """Only batches of one size are compared, as a loss that couples samples may have a label for each pair."""
    weights: dict[tuple[int, int, str], list[float]] = defaultdict(list)
    for update, samples, count, of_samples in found:
        weights[update, samples, count] += of_samples
    for (*_, count), of_samples in weights.items():
        if max(of_samples) - min(of_samples) > 1e-6 * max(of_samples):
            return (
                "The loss is torch's mean over the labels that count, and samples differ in those, so batches that are "
                "put together by their sizes would give a wrong mean. Return the count with it, as "
                f"trainer.Loss(loss, weight={count}). As loss_fn=, nn.CrossEntropyLoss and nn.NLLLoss need no count."
            )
    return None
