"""Skipping a step of timm's LAMB or Muon without waiting for the device: the step is taken, and undone there."""

from typing import Any

import torch
from timm.optim import Lamb, Muon
from torch import Tensor
from torch.optim import Optimizer

from trainer.libraries.torch_internals import foreach_add_, foreach_copy_, foreach_mul_

# Beyond this, the copy of the weights and the state costs more than a wait, which is short beside such a model's step.
_MOST_PARAMETERS = 100_000_000


def can_roll_back(optimizer: Optimizer) -> bool:
    """Of these two it is known that their state is tensors that start at zero, and counters named "step"."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    is_small = sum(parameter.numel() for parameter in parameters) <= _MOST_PARAMETERS
    return type(optimizer) in (Lamb, Muon) and is_small and all(p.element_size() >= 4 for p in parameters)


class Rollback:
    """Steps one optimizer, and puts its weights and state back if a flag on the device is false.

    The step counters lie on the host, so they are put back later: before the next step, or a save. The device has the
    next backward pass queued by then, and does not run idle while the host reads the old flag.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._copies: list[Tensor] = []
        self._unread: tuple[Tensor, Any, list[dict[str, Any]]] | None = None
        optimizer.register_step_pre_hook(lambda *_: self._correct_counters())
        optimizer.register_state_dict_pre_hook(lambda _: self._correct_counters())

    def step_if(self, ok: Tensor) -> None:
        optimizer = self._optimizer
        parameters = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        before = self._bits(parameters)
        if [(each.shape, each.stride()) for each in before] != [(each.shape, each.stride()) for each in self._copies]:
            self._copies = [torch.empty_like(each) for each in before]
        if before:
            foreach_copy_(self._copies, before)
        optimizer.step()
        if before:
            # As integers, the new values can be multiplied by 0 even if they are NaN. There is no foreach `where`.
            was_taken = ok.int()
            foreach_mul_(self._bits(parameters), was_taken)  # State that this step has made becomes zero.
            foreach_mul_(self._copies, 1 - was_taken)
            foreach_add_(before, self._copies)

        holders = [*optimizer.param_groups, *(optimizer.state[parameter] for parameter in parameters)]
        on_host = ok.to("cpu", non_blocking=True, copy=True)
        has_arrived = torch.get_device_module(ok.device).Event()
        has_arrived.record()
        self._unread = on_host, has_arrived, [holder for holder in holders if "step" in holder]

    def _correct_counters(self) -> None:
        if self._unread:
            (was_taken, has_arrived, holders), self._unread = self._unread, None
            has_arrived.synchronize()
            for holder in () if was_taken else holders:
                holder["step"] -= 1

    def _bits(self, parameters: list[Tensor]) -> list[Tensor]:
        """The parameters and their state, viewed as integers."""
        states = (self._optimizer.state[parameter] for parameter in parameters)
        moments = [
            value for state in states for key, value in state.items() if key != "step" and torch.is_tensor(value)
        ]
        return [_as_integers(tensor.detach()) for tensor in (*parameters, *moments)]


def _as_integers(tensor: Tensor) -> Tensor:
    return (tensor if tensor.element_size() == 4 else tensor.unsqueeze(-1)).view(torch.int32)
