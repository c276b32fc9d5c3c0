"""Stepping an optimizer, or skipping its step without waiting for the device."""

from math import isfinite
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Adam, Optimizer, SparseAdam

from trainer.core.devices import is_asynchronous
from trainer.libraries.torch_internals import count_step_hooks, flag_if_not_finite
from trainer.step.closures import takes_closure
from trainer.step.fused import step_fused
from trainer.step.optimizers import FUSABLE, is_fused
from trainer.step.rollback import Rollback, can_roll_back

# CUDA's fused kernels read a rate that is a tensor as float32.
_RATE_DTYPES = {"cuda": torch.float32, "cpu": torch.float64}


class FiniteCheck:
    """Says whether any of some tensors is not finite: on a CPU as a bool, and otherwise as a 1 or 0 on the device."""

    def __init__(self, device: torch.device) -> None:
        self._one = torch.ones((), dtype=torch.float32, device=device) if is_asynchronous(device) else None

    def __call__(self, tensors: list[Tensor]) -> Tensor | bool:
        if self._one is None:
            return False in [bool(each.isfinite().all()) if each.ndim else isfinite(each.item()) for each in tensors]
        flag = torch.zeros_like(self._one)
        flag_if_not_finite([each if each.itemsize >= 4 else each.float() for each in tensors], flag, self._one)
        return flag


class SkippableStep:
    """Steps one optimizer unless a flag is raised. Where it can, it leaves a flag that is a tensor to the device.

    A fused optimizer then reads its rates from the device too, so that each step runs the very same kernels.
    """

    def __init__(self, optimizer: Optimizer, device: torch.device, dtype: torch.dtype) -> None:
        self.takes_closure = takes_closure(optimizer)
        self._optimizer = optimizer
        self._device = device
        self._rollback = Rollback(optimizer) if is_asynchronous(device) and can_roll_back(optimizer) else None
        rate_dtype = _RATE_DTYPES.get(device.type) if is_asynchronous(device) and is_fused(optimizer) else None
        self._rate_dtype = rate_dtype if rate_dtype and rate_dtype.itemsize >= dtype.itemsize else None
        self._written: list[float] = []
        self._rates: list[Tensor] = []

    def write_rates(self) -> list[Any]:
        """Each group's rate as a kernel takes it. Those on the device are copied there if they have changed."""
        rates = [group["lr"] for group in self._optimizer.param_groups]
        if not self._rate_dtype or any(isinstance(rate, Tensor) for rate in rates):
            return rates
        if len(rates) != len(self._written):
            self._on_host = torch.empty(len(rates), dtype=self._rate_dtype, device="cpu")
            self._as_array = self._on_host.numpy()
            self._on_device = torch.empty_like(self._on_host, device=self._device)
            self._rates = list(self._on_device.unbind())
        if rates != self._written:
            self._as_array[:] = self._written = rates
            self._on_device.copy_(self._on_host, non_blocking=True)  # Memory that is not pinned is read at once.
        return self._rates

    def __call__(self, skip: Tensor | bool) -> None:
        optimizer = self._optimizer
        if is_fused(optimizer):
            flag = skip if isinstance(skip, Tensor) else torch.ones((), dtype=torch.float32) if skip else None
            self._step_fused(flag)
        elif isinstance(skip, Tensor) and self._rollback and count_step_hooks(optimizer) == 1:
            # That one hook is the rollback's own. A user's would see the weights before they are put back.
            self._rollback.step_if(skip == 0)
        elif not skip:
            optimizer.step()

    def _step_fused(self, skip: Tensor | None) -> None:
        optimizer: Any = self._optimizer
        if not count_step_hooks(optimizer) and step_fused(optimizer, self.write_rates(), skip):
            return
        optimizer.found_inf = skip  # This is how torch's GradScaler tells a fused kernel to do nothing.
        try:
            optimizer.step()
        finally:
            del optimizer.found_inf


def takes_sparse_gradients(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """Most of torch's and timm's optimizers need dense gradients. Any other gets what plain PyTorch would give it."""
    if isinstance(optimizer, SGD | Adagrad):
        return not group.get("fused") and not group["weight_decay"]
    is_from_library = type(optimizer).__module__.startswith(("torch.", "timm."))
    return isinstance(optimizer, SparseAdam) or not (is_from_library or isinstance(optimizer, Adam))


def draws_nothing(optimizer: Optimizer) -> bool:
    """Whether a step is known to use no random numbers. Kron's does, and so may a hook that adds noise."""
    return type(optimizer) in FUSABLE and not count_step_hooks(optimizer)
