"""Optimizers that hold others, as SAM does, and putting an optimizer back as it was."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from trainer.core.containers import map_tensors


def inner_optimizers(optimizer: Optimizer) -> dict[str, Optimizer]:
    """By the names of their attributes."""
    return {
        name: each for name, each in vars(optimizer).items() if isinstance(each, Optimizer) and each is not optimizer
    }


def remember_optimizer(optimizer: Optimizer) -> Callable[[], None]:
    """The result puts it back in place. `load_state_dict` would part its groups from those of one that it holds."""
    inner = list(map(remember_optimizer, inner_optimizers(optimizer).values()))
    groups = [
        (group, _copy_of(group, but="params") | {"params": list(group["params"])}) for group in optimizer.param_groups
    ]
    state = {key: _copy_of(value) for key, value in optimizer.state.items()}

    def put_back() -> None:
        for restore in inner:
            restore()
        optimizer.param_groups[:] = [group for group, _ in groups]
        for group, values in groups:
            group.clear()
            group.update(_copy_of(values, but="params") | {"params": list(values["params"])})
        optimizer.state.clear()
        optimizer.state.update({key: _copy_of(value) for key, value in state.items()})

    return put_back


def has_same_groups(one: Optimizer, other: Optimizer) -> bool:
    return list(map(id, one.param_groups)) == list(map(id, other.param_groups))


def _copy_of(value: object, but: str | None = None) -> Any:
    if but and isinstance(value, dict):
        value = {key: item for key, item in value.items() if key != but}
    return copy.deepcopy(map_tensors(Tensor.detach, value))
