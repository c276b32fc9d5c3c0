"""The step of torch's fused SGD, Adam and AdamW as a call of their kernels.

Their `step` spends five times as long on finding its tensors as a small model's kernel takes.
"""

from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from trainer.libraries.torch_internals import FUSED_OPTIMIZER_KERNELS, foreach_add_, foreach_sub_

_FUSED_SGD, _FUSED_ADAM, _FUSED_ADAMW = FUSED_OPTIMIZER_KERNELS
_KIND = attrgetter("dtype", "is_cpu")
_GRADIENT = attrgetter("grad")


def step_fused(optimizer: Optimizer, rates: list[Any], skip: Tensor | None) -> bool:
    """Returns False, with nothing done, if `step` must first make the state or sort the tensors by dtype."""
    is_sgd, state = type(optimizer) is SGD, optimizer.state
    calls = []
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        if not (weights := [weight for weight in group["params"] if weight.grad is not None]):
            continue
        if len(set(map(_KIND, weights))) > 1 or group.get("amsgrad"):
            return False
        keys = ("momentum_buffer",) * bool(group["momentum"]) if is_sgd else ("exp_avg", "exp_avg_sq", "step")
        try:
            states = [state[weight] for weight in weights] if keys else []
            calls.append((group, rate, weights, [[each[key] for each in states] for key in keys]))
        except KeyError:
            return False
    steps = [] if is_sgd else [step for *_, moments in calls for step in moments[2]]
    with torch.no_grad():
        if steps:
            foreach_add_(steps, 1)
        for group, rate, weights, moments in calls:
            (_sgd if is_sgd else _adam)(group, rate, weights, moments, skip)
        if steps and skip is not None:
            foreach_sub_(steps, [skip] * len(steps))
    return True


def _sgd(group: dict[str, Any], rate: Any, weights: list[Tensor], moments: list[Any], skip: Tensor | None) -> None:
    _FUSED_SGD(
        weights,
        list(map(_GRADIENT, weights)),
        moments[0] if moments else [],
        weight_decay=group["weight_decay"],
        momentum=group["momentum"],
        lr=rate,
        dampening=group["dampening"],
        nesterov=group["nesterov"],
        maximize=group["maximize"],
        is_first_step=False,
        found_inf=skip,
    )


def _adam(group: dict[str, Any], rate: Any, weights: list[Tensor], moments: list[Any], skip: Tensor | None) -> None:
    averages, squares, steps = moments
    (_FUSED_ADAMW if group["decoupled_weight_decay"] else _FUSED_ADAM)(
        weights,
        list(map(_GRADIENT, weights)),
        averages,
        squares,
        [],
        steps,
        lr=rate,
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        amsgrad=False,
        maximize=group["maximize"],
        found_inf=skip,
    )
