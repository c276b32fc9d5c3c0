"""Stepping an optimizer, or skipping its step without waiting for the device."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Adam, Optimizer, SparseAdam

from trainer.core.devices import is_asynchronous
from trainer.core.errors import UsageError
from trainer.libraries.torch_internals import count_step_hooks
from trainer.step.optimizers import FUSABLE, is_fused
from trainer.step.rollback import Rollback, can_roll_back


class SkippableStep:
    """Steps one optimizer unless a flag is false. Where it can, it leaves a flag that is a tensor to the device."""

    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        _refuse_closure(optimizer)
        self._optimizer = optimizer
        self._rollback = Rollback(optimizer) if is_asynchronous(device) and can_roll_back(optimizer) else None

    def __call__(self, ok: Tensor | bool) -> None:
        optimizer = self._optimizer
        if ok is True:
            optimizer.step()
        elif is_fused(optimizer):  # This is how torch's GradScaler tells a fused kernel to do nothing.
            optimizer.found_inf = (~torch.as_tensor(ok)).float()  # type: ignore[attr-defined]
            optimizer.step()
            del optimizer.found_inf  # type: ignore[attr-defined]
        elif isinstance(ok, Tensor) and self._rollback and count_step_hooks(optimizer) == 1:
            # That one hook is the rollback's own. A user's would see the weights before they are put back.
            self._rollback.step_if(ok)
        elif ok:
            optimizer.step()


def takes_sparse_gradients(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """Most of torch's and timm's optimizers need dense gradients. Any other gets what plain PyTorch would give it."""
    if isinstance(optimizer, SGD | Adagrad):
        return not group.get("fused") and not group["weight_decay"]
    is_from_library = type(optimizer).__module__.startswith(("torch.", "timm."))
    return isinstance(optimizer, SparseAdam) or not (is_from_library or isinstance(optimizer, Adam))


def draws_nothing(optimizer: Optimizer) -> bool:
    """Whether a step is known to use no random numbers. Kron's does, and so may a hook that adds noise."""
    return type(optimizer) in FUSABLE and not count_step_hooks(optimizer)


def _refuse_closure(optimizer: Optimizer) -> None:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if (closure and closure.default is closure.empty) or hasattr(optimizer, "second_step"):
        raise UsageError(
            f"{type(optimizer).__name__} needs a closure, to compute the loss several times in a step, and the Trainer "
            "computes it once. Choose another optimizer."
        )
