"""Whether a loss is the same for a batch as for its two halves."""

import random
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.evaluation.evaluator import eval_mode
from trainer.seeding import CPU, keep_generators
from trainer.step.buffers import Buffers
from trainer.step.losses import as_loss

UNSTEADY = "the loss changes from one call to the next"


class _UncuttableError(Exception):
    pass


def whole_and_halves(
    loss_fn: Callable[[Any], Any], batch: Any, samples: int, models: Iterable[nn.Module]
) -> tuple[float, float] | str:
    """The loss of the batch, and the weighted mean of its halves' losses; or why they cannot be compared."""
    if samples % 2:
        return "the micro-batch has an odd size"
    try:
        pieces = [_piece(batch, samples, *share) for share in ((0, 2), (0, 2), (0, 1), (1, 2))]
    except _UncuttableError:
        return "the samples do not lie along the first dimension of every tensor in the batch"
    models = list(models)
    buffers, losses = Buffers(models), []
    buffers.remember()
    with eval_mode(models), keep_generators(CPU):
        before = _generator_states()
        for piece in pieces:
            try:
                value, _, weight = as_loss(loss_fn(piece))
            except Exception as error:  # such as a model with an auxiliary head in training only
                return f"the loss fails in eval mode or on half a batch ({type(error).__name__})"
            finally:
                buffers.restore()
            losses.append((value.item(), 1 if weight is None else float(weight)))
        if _generator_states() != before:
            return "the loss draws random numbers"
    (whole, _), (again, _), *halves = losses
    total = sum(weight for _, weight in halves)
    if not total:
        return "its weight is 0"
    return (whole, sum(value * weight for value, weight in halves if weight) / total) if whole == again else UNSTEADY


def _piece(nest: Any, samples: int, start: int, stop: int) -> Any:
    """Halves `start` to `stop` of the rows. A second stream may have several rows for each sample."""
    if isinstance(nest, Mapping):
        return {key: _piece(item, samples, start, stop) for key, item in nest.items()}
    if _is_one_for_each(nest, samples) or (isinstance(nest, Tensor) and nest.ndim):
        if len(nest) % samples:
            raise _UncuttableError
        rows = nest[len(nest) * start // 2 : len(nest) * stop // 2]
        return rows.clone() if isinstance(rows, Tensor) else rows
    if isinstance(nest, list | tuple):
        items = [_piece(item, samples, start, stop) for item in nest]
        return type(nest)(*items) if hasattr(nest, "_fields") else items
    if nest is None or isinstance(nest, Tensor | int | float | str):
        return nest
    raise _UncuttableError


def _is_one_for_each(nest: Any, samples: int) -> bool:
    """Whether this is a list of names or of unstacked tensors, rather than a few batched things."""
    if not isinstance(nest, list | tuple) or len(nest) != samples:
        return False
    return not all(isinstance(item, list | tuple) or getattr(item, "shape", [0])[:1] == (samples,) for item in nest)


def _generator_states() -> tuple[Any, ...]:
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2], torch.get_rng_state().numpy().tobytes()
