"""Turning the sum over a batch's micro-batches into their weighted mean, once the total weight is known.

Each function has two ways, with the same result: in tensors, so that a GPU is not waited for, and in Python's numbers,
which are many times as fast on a CPU.
"""

from math import inf, isfinite, nan
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.libraries.torch_internals import foreach_mul_


class Statistics(NamedTuple):
    """What is summed over the micro-batches beside their gradients. It travels as one tensor."""

    weighted_loss: Tensor | float
    weight: Tensor | float
    finite_losses: Tensor | float
    raised_flags: Tensor | float


def pack_statistics(
    loss: Tensor, weight: Tensor | float, flag: bool, dtype: torch.dtype, is_asynchronous: bool
) -> Tensor:
    """One micro-batch's. A mean over nothing is NaN, and must not reach the sum."""
    if not is_asynchronous:
        value = loss.item()
        return torch.tensor([value * weight if weight else 0, weight, isfinite(value), flag], dtype=dtype, device="cpu")
    loss = loss.to(dtype)
    weight = weight.to(dtype) if isinstance(weight, Tensor) else torch.full_like(loss, weight)
    weighted = torch.where(weight != 0, loss * weight, 0)
    return torch.stack([weighted, weight, loss.abs() < inf, torch.full_like(loss, flag)])


def unpack_statistics(total: Tensor, is_asynchronous: bool) -> Statistics:
    return Statistics(*(total.unbind() if is_asynchronous else total.tolist()))


def divide_by_total_weight(
    gradients: list[Tensor], total: Statistics, expected_weight: Tensor | int, dtype: torch.dtype
) -> Tensor:
    """Turn gradients that were divided by the expected weight into those of the weighted mean loss, and return it.

    If the total weight is 0, the gradients are 0. The loss is then finite if any micro-batch's loss is.
    """
    weight = total.weight
    if not isinstance(weight, Tensor):
        if gradients and weight and weight != expected_weight:
            foreach_mul_(gradients, float(expected_weight) / weight)
        loss = float(total.weighted_loss) / (weight or 1) if weight or total.finite_losses else nan
        return torch.full((), loss, dtype=dtype, device="cpu")
    has_weight = weight != 0
    divisor = torch.where(has_weight, weight, 1)
    if gradients:
        foreach_mul_(gradients, expected_weight / divisor)
    return torch.where(has_weight | (total.finite_losses > 0), total.weighted_loss / divisor, nan)
