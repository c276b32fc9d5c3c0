"""Optimizers with `train()` and `eval()`, such as schedule-free ones, which are evaluated at other weights."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainer.core.containers import sums_of_bits


class EvaluationPoint:
    """Moves the weights between the point that is trained and the point that is evaluated, saved and exported.

    An optimizer's own way back has rounding errors, so the training point is kept, and put back as it was.
    """

    def __init__(self, optimizers: Iterable[Optimizer]) -> None:
        self.optimizers: list[Any] = [each for each in optimizers if hasattr(each, "train") and hasattr(each, "eval")]
        self._is_training = False
        self._training_point: list[Tensor] = []
        self._sums_at_evaluation: list[int] = []

    def train(self) -> None:
        if self._is_training:
            return
        was_left_alone = bool(self._training_point) and sums_of_bits(self._parameters()) == self._sums_at_evaluation
        for optimizer in self.optimizers:
            optimizer.train()
        if was_left_alone:  # Otherwise a hook has changed the weights, and the optimizer goes on from those.
            for parameter, weights in zip(self._parameters(), self._training_point, strict=True):
                parameter.detach().copy_(weights)
        self._training_point = []
        self._is_training = True

    @torch.no_grad()
    def eval(self) -> None:
        if not self._is_training:
            return
        before = [parameter.clone() for parameter in self._parameters()]
        for optimizer in self.optimizers:
            optimizer.eval()
        # If nothing has moved, the task has called `eval` itself, and these are not the training point's weights.
        self._training_point = [] if all(map(torch.equal, before, self._parameters())) else before
        self._sums_at_evaluation = sums_of_bits(self._parameters())
        self._is_training = False

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        was_training = self._is_training
        self.eval()
        try:
            yield
        finally:
            if was_training:
                self.train()

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self._training_point, "sums": self._sums_at_evaluation}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._training_point = state["weights"]
        self._sums_at_evaluation = state["sums"]

    def _parameters(self) -> list[Tensor]:
        groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
        return [parameter for group in groups for parameter in group["params"] if parameter.requires_grad]
