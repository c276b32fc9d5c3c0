"""Passes of a loss over one micro-batch with some samples replaced, which leave the task as it is."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainer.core.containers import map_tensors
from trainer.core.layout import MicroBatch
from trainer.core.seeding import seed_generators
from trainer.fit.runtime import Runtime
from trainer.models.buffers import Buffers
from trainer.step.loss import as_loss


class Pass(NamedTuple):
    loss: float
    weight: float
    gradients: list[Tensor | None]
    is_finite: bool
    """Whether a step could be taken on it."""


class Passes:
    def __init__(self, runtime: Runtime, loss_fn: Callable[[Any], Any], parameters: list[nn.Parameter]) -> None:
        self._runtime = runtime
        self._loss_fn = loss_fn
        self.parameters = parameters
        self._models = list(runtime.models.by_name.values())
        self._buffers = Buffers(self._models)

    def run(self, micro_batch: MicroBatch) -> Pass:
        number, seed, samples, batch, *_ = micro_batch
        runtime, task = self._runtime, self._runtime.task
        were_finite = self.finite_buffers()
        seed_generators(seed, task.device)
        with self._buffers.preserved(), runtime.trial_state(), task.meters.paused():
            with runtime.precision.autocast(), runtime.carries.of_training(number):
                value, _, weight = as_loss(self._loss_fn(map_tensors(torch.clone, batch)))  # A loss may change it.
            if value.requires_grad:
                with Buffers(self._models).preserved():
                    value.backward(retain_graph=True)  # A function may have drawn the batch with gradients.
            is_finite = self.finite_buffers() >= were_finite
        gradients = [each.grad.to_dense() if each.grad is not None else None for each in self.parameters]
        for model in self._models:
            model.zero_grad()
        loss, weight = value.item(), samples if weight is None else float(weight)
        is_finite &= not weight or bool(torch.tensor([loss, distance(gradients)], dtype=value.dtype).isfinite().all())
        return Pass(loss if weight else 0, weight, gradients if weight else [None] * len(gradients), is_finite)

    def finite_buffers(self) -> set[tuple[nn.Module, str]]:
        layers = (layer for model in self._models for layer in model.modules())
        named = ((layer, *each) for layer in layers for each in layer.named_buffers(recurse=False))
        return {(layer, name) for layer, name, each in named if each.layout == torch.strided and each.isfinite().all()}


def distance(gradients: Sequence[Tensor | None], others: Sequence[Tensor | None] | None = None) -> float:
    """Between two gradients, or from zero."""
    pairs = zip(gradients, others or [None] * len(gradients), strict=True)
    parts = [a if b is None else b if a is None else a - b for a, b in pairs]
    norms = [torch.linalg.vector_norm(part).float() for part in parts if part is not None]
    return torch.linalg.vector_norm(torch.stack(norms)).item() if norms else 0.0
