"""FSDP2's private names. It has no hook before its collectives, so four methods of its groups are wrapped."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule


class Weight(NamedTuple):
    shard: Tensor
    gathered: Tensor | None
    """The whole weight, as the forward pass sees it. It is None until it has first been gathered."""
    layer: nn.Module
    name: str


class ParameterGroup:
    """The weights of one sharded module, which are gathered together, and whose gradients are summed together."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self._unshard = group.unshard

    @classmethod
    def of(cls, unit: FSDPModule) -> "ParameterGroup | None":
        group = unit._get_fsdp_state()._fsdp_param_group
        return None if group is None else cls(group)

    @property
    def weights(self) -> list[Weight]:
        weights = []
        for each in self._group.fsdp_params:
            gathered, place = getattr(each, "_unsharded_param", None), each._module_info
            weights.append(Weight(each.sharded_param, gathered, place.module, place.param_name))
        return weights

    def call_before(
        self,
        gathering: Callable[[], None],
        backward: Callable[[], None],
        summing: Callable[[], None],
        freeing: Callable[[], None],
    ) -> None:
        """Module hooks would miss the gathers that are made ahead of time, and all of the backward pass."""
        group = self._group

        def wrap(name: str, hook: Callable[[], None], is_due: Callable[[], bool] = lambda: True) -> None:
            method = getattr(group, name)

            def wrapped(*args: Any, **kwargs: Any) -> None:
                if is_due():
                    hook()
                method(*args, **kwargs)

            setattr(group, name, wrapped)

        wrap("unshard", gathering, lambda: not group.is_unsharded and group._all_gather_result is None)
        wrap("pre_backward", backward)
        wrap("post_backward", summing)
        wrap("reshard", freeing, lambda: group.is_unsharded)

    def gather_for_others(self) -> None:
        """Take part in a gather that only other ranks need."""
        self._unshard()
        self._group.wait_for_unshard()
        self._group.reshard()

    def forget_forward_passes(self) -> None:
        """FSDP2 prefetches for a backward pass by the forward passes so far, which differ between ranks."""
        self._group.comm_ctx.post_forward_order.clear()
        self._group._post_forward_indices.clear()


def hide_sharding(layer: nn.Module) -> None:
    """Told of FSDP, the `generate` of transformers would wait for ranks that have no batch left."""
    vars(layer).pop("_is_fsdp_managed_module", None)


@torch.inference_mode(False)
def find_incompatibility(shard: Callable[[nn.Module], FSDPModule], device: torch.device) -> str | None:
    """Every rank must call it. It runs a tiny layer through all of the above, and says what torch no longer does."""
    layer: Any = nn.Linear(1, 1, bias=False, device="meta")
    layer.weight = nn.Parameter(torch.zeros(1, 1, device=device))
    calls: list[str] = []
    try:
        group = ParameterGroup.of(shard(layer))
        if group is None:
            return "a sharded module has no group of parameters"
        expected = "gathering", "backward", "summing", "freeing"
        group.call_before(*(partial(calls.append, name) for name in expected))
        layer(torch.zeros(1, device=device)).backward()
        group.gather_for_others()
        group.forget_forward_passes()
        if group.weights[0].gathered is None:
            return "a gathered weight cannot be found"
    except (AttributeError, TypeError) as error:
        return str(error)
    return next((f"no hook was called before {name}" for name in expected if name not in calls), None)
