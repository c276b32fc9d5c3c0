"""Whether a loss is the same for a batch as for its two halves."""

import random
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.evaluation import eval_mode
from trainer.losses import as_loss
from trainer.seeding import CPU, keep_generators
from trainer.step.buffers import Buffers


class _UncuttableError(Exception):
    pass


def whole_and_halves(
    loss_fn: Callable[[Any], Any], batch: Any, samples: int, models: Iterable[nn.Module]
) -> tuple[float, float] | str:
    """The loss of the batch, and the weighted mean of its halves' losses; or why they cannot be compared."""
    models = list(models)
    buffers = Buffers(models)
    buffers.remember()
    try:
        pieces = [_piece(batch, samples, *share) for share in ((0, 2), (0, 1), (1, 2))]
    except _UncuttableError:
        return "the samples do not lie along the first dimension of every tensor in the batch"
    losses = []
    with eval_mode(models), keep_generators(CPU):
        before = _generator_states()
        for piece, size in zip(pieces, (samples, samples // 2, samples // 2), strict=True):
            value, _, weight = as_loss(loss_fn(piece))
            losses.append((value.item(), size if weight is None else float(weight)))
            buffers.restore()
        if _generator_states() != before:
            return "the loss draws random numbers"
    (whole, _), *halves = losses
    total = sum(weight for _, weight in halves)
    return (whole, sum(value * weight for value, weight in halves if weight) / total) if total else "its weight is 0"


def _piece(nest: Any, samples: int, start: int, stop: int) -> Any:
    """Halves `start` to `stop` of the rows. A second stream may have several rows for each sample."""
    if isinstance(nest, Mapping):
        return {key: _piece(item, samples, start, stop) for key, item in nest.items()}
    is_rows = isinstance(nest, list | tuple) and len(nest) == samples and not isinstance(nest[0], list | tuple)
    if is_rows or (isinstance(nest, Tensor) and nest.ndim):
        if len(nest) % samples or samples % 2:
            raise _UncuttableError
        rows = nest[len(nest) * start // 2 : len(nest) * stop // 2]
        return rows.clone() if isinstance(rows, Tensor) else rows
    if isinstance(nest, list | tuple):
        items = [_piece(item, samples, start, stop) for item in nest]
        return type(nest)(*items) if hasattr(nest, "_fields") else items
    if nest is None or isinstance(nest, Tensor | int | float | str):
        return nest
    raise _UncuttableError


def _generator_states() -> tuple[Any, ...]:
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2], torch.get_rng_state().numpy().tobytes()
