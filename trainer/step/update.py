"""One update: the gradient of the whole global batch, whoever holds its parts, and the optimizers' step."""

import functools
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from math import inf, nan
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from accelerate.utils import DistributedDataParallelKwargs
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.data.plan import Part
from trainer.distributed import reduce
from trainer.errors import blame_size
from trainer.hardware.precision import Precision
from trainer.optim import step_if
from trainer.seeding import seed_generators
from trainer.settings.config import TrainerSettings
from trainer.step.buffers import Buffers
from trainer.step.losses import as_loss


class Weighed(NamedTuple):
    """A micro-batch's `Loss`, detached and with its weight filled in."""

    value: Tensor
    logs: Mapping[str, Tensor | float]
    weight: Tensor | float


class Outcome(NamedTuple):
    """What an update came to. Its tensors are on the device, and nothing has waited for them."""

    losses: list[Weighed]
    """Of this rank's micro-batches."""
    loss: Tensor
    """The weighted mean over the global batch."""
    grad_norm: Tensor
    ok: Tensor
    """False if the update was skipped."""
    scale_can_fall: Tensor | bool
    """Whether a skip may be no more than fp16's scale finding its level."""


class _Forward(nn.Module):
    """Makes a whole loss function the forward of one DDP module.

    So tasks hold bare models and may call them any number of times, which DDP forbids of a wrapped one.
    """

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(parameters)

    def forward(self, compute: Callable[[], Tensor]) -> Tensor:
        return compute()


@functools.cache
def _quieten_ddp() -> None:
    """Spare the user two warnings that they can do nothing about."""
    # This one is about the strides of dimensions of size 1, which make no difference.
    warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
    # The advice to turn `find_unused_parameters` off comes from C++, once a process: draw it out unseen.
    accelerator = Accelerator(kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)])
    weight = nn.Parameter(torch.zeros(1, device=accelerator.device))
    wrapper = accelerator.prepare_model(_Forward([weight]))
    stderr = os.dup(2)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            wrapper(weight.sum).backward()
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)


class Updater:
    def __init__(
        self,
        accelerator: Accelerator,
        precision: Precision,
        models: Sequence[nn.Module],
        batch_size: int,
        micro_batches: int,
        settings: TrainerSettings,
    ) -> None:
        self._accelerator, self._precision, self._models = accelerator, precision, models
        self._batch_size, self._is_cut, self._clip_grad = batch_size, micro_batches > 1, settings.clip_grad
        self._buffers = Buffers(models)
        # A forward pass that is computed again would count twice in BatchNorm's statistics.
        self._after_forward = Buffers(models) if settings.grad_checkpointing else None
        self._wrappers: dict[tuple[int, ...], tuple[nn.Module, bool]] = {}
        self._stale: set[tuple[int, ...]] = set()
        if accelerator.use_distributed:
            accelerator.free_memory()  # It holds on to earlier phases' wrappers, each with a copy of the gradients.
            _quieten_ddp()

    def update(
        self,
        label: str,
        optimizers: Sequence[Optimizer],
        loss_fn: Callable[[Any], Any],
        parts: Sequence[Part],
        after_backward: Callable[[], None],
    ) -> Outcome:
        scaler = self._precision.scaler
        parameters = [p for o in optimizers for group in o.param_groups for p in group["params"] if p.requires_grad]
        for parameter in parameters:
            parameter.grad = None
        self._buffers.remember()
        usual = self._precision.usual_weights.get(label, self._batch_size)
        losses = self._accumulate(parameters, loss_fn, parts, usual)
        for optimizer in optimizers:
            scaler.unscale_(optimizer)
        loss = losses[0].value
        if self._is_cut:
            loss, weight = self._weigh(losses, parameters, usual)
            if scaler.is_enabled():
                self._precision.usual_weights[label] = torch.where(weight > 0, weight, usual)
        after_backward()

        grad_norm = _total_norm(_gradients(parameters), loss)
        # Both figures are the same on every rank, so all ranks take the step, or all skip it.
        ok = self._buffers.settle(self._accelerator, (loss + grad_norm).abs_() < inf)
        if self._clip_grad is not None:
            nn.utils.clip_grads_with_norm_(parameters, self._clip_grad, grad_norm)
        step_if(ok, optimizers)

        scale_can_fall: Tensor | bool = False
        if scaler.is_enabled():
            scale_can_fall = loss.isfinite() & (scaler.scale(torch.ones_like(loss)) > 1)
            scaler.update()
        return Outcome(losses, loss, grad_norm, ok, scale_can_fall)

    @contextmanager
    def unsynced(self) -> Iterator[None]:
        """Ranks keep their gradients to themselves, which is only of use for timing what sharing them costs."""
        with ExitStack() as stack:
            for wrapper, _ in self._wrappers.values():
                stack.enter_context(self._accelerator.no_sync(wrapper))
            yield

    def _accumulate(
        self, parameters: list[nn.Parameter], loss_fn: Callable[[Any], Any], parts: Sequence[Part], usual: Tensor | int
    ) -> list[Weighed]:
        """Leave Σ weight · gradient / `usual` in the parameters, as DDP's mean over the ranks.

        The true Σ weight is known only afterwards. What stands in for it must not depend on the layout, or
        fp16 would overflow at other steps.
        """
        wrapper, others_train = self._wrapper(parameters)
        losses: list[Weighed] = []

        def forward() -> Tensor:
            with self._precision.autocast():
                value, logs, weight = as_loss(loss_fn(part.batch) if part.samples else parameters[0].new_full((), nan))
            if value.ndim or value.dtype.itemsize < 4:
                value = value.reshape(()).to(torch.promote_types(value.dtype, torch.float32))
            weight = part.samples if weight is None else weight
            if isinstance(weight, Tensor):
                weight = weight.item() if weight.is_cpu else weight.detach().reshape(()).to(value)
            losses.append(Weighed(value.detach(), logs, weight))
            if not value.requires_grad and weight == 0:  # An empty micro-batch must still join the other ranks.
                value = 0 * parameters[0].sum()
            if self._is_cut:
                value = value * (weight / usual)
            return self._precision.scaler.scale(value)

        # Last to first, so that the buffers which the main rank is left with are micro-batch 0's.
        for part in reversed(parts):
            if losses:
                self._buffers.restore()
            seed_generators(part.seed, self._accelerator.device)
            sync = nullcontext() if part is parts[0] else self._accelerator.no_sync(wrapper)
            with sync, blame_size("a micro-batch", part.samples, "--micro-batch-size"):
                loss = wrapper(forward)
                with self._after_forward.kept() if self._after_forward else nullcontext():
                    loss.backward(inputs=parameters if others_train else None)
        return losses

    def _weigh(
        self, losses: list[Weighed], parameters: list[nn.Parameter], usual: Tensor | int
    ) -> tuple[Tensor, Tensor]:
        """Turn the gradients into those of Σ weight · loss / Σ weight. Returns that mean, and Σ weight."""
        terms = []
        for value, _, weight in losses:
            weight = weight if isinstance(weight, Tensor) else torch.full_like(value, weight)
            weighed = torch.where(weight != 0, value * weight, 0)  # A mean of nothing is NaN.
            terms.append(torch.stack([weighed, weight]))
        total, weight = reduce(self._accelerator, torch.stack(terms).sum(0), "sum")
        if gradients := _gradients(parameters):
            torch._foreach_mul_(gradients, self._accelerator.num_processes * usual / weight)
        return total / weight, weight

    def _wrapper(self, parameters: list[nn.Parameter]) -> tuple[nn.Module, bool]:
        """The DDP module over these parameters, and whether there are others to keep the gradient from."""
        key = tuple(map(id, parameters))  # A task may freeze or thaw parameters as it goes.
        if key not in self._wrappers:
            trainable = {id(p) for model in self._models for p in model.parameters() if p.requires_grad}
            wrapper = self._accelerator.prepare_model(_Forward(parameters), device_placement=False)
            self._wrappers[key] = wrapper, not trainable.issubset(key)
        wrapper, others_train = self._wrappers[key]
        if key in self._stale:
            # Its hooks fired in an update that shares parameters with it, so it takes those for used until
            # it has finished a backward pass of its own.
            wrapper(lambda: torch.stack([parameter.sum() for parameter in parameters]).sum()).backward()
            wrapper.zero_grad()
        if len(self._wrappers) > 1 and self._accelerator.use_distributed:
            self._stale |= {other for other in self._wrappers if not set(other).isdisjoint(key)}
            self._stale.remove(key)
        return wrapper, others_train


def _gradients(parameters: list[nn.Parameter]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def _total_norm(gradients: list[Tensor], like: Tensor) -> Tensor:
    """Without the sorting by device and dtype that takes most of `get_total_norm`'s time for a small model."""
    if not gradients:
        return torch.zeros_like(like)
    if like.is_cpu:  # There, the norm of a channels-last tensor begins by transposing it.
        gradients = [each.permute(0, 2, 3, 1) if each.ndim == 4 and each.stride(1) == 1 else each for each in gradients]
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
