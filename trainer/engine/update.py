"""One update: the gradient of the whole global batch, whoever holds its parts, and the optimizers' step."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from math import inf, nan
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.core.distributed import reduce
from trainer.core.errors import DivergedError, TrainerError, UsageError, blame_size
from trainer.core.seeding import seed_generators
from trainer.core.settings.config import TrainerSettings
from trainer.data.order import Part
from trainer.engine.buffers import Buffers
from trainer.engine.gradients import Gradients
from trainer.engine.optimizers import step_if, takes_sparse_gradients
from trainer.engine.precision import Precision

_SAMPLES_NAMED = 16


class Loss(NamedTuple):
    """One micro-batch's loss. A loss function may also return just `value`, or `(value, logs)`."""

    value: Tensor
    """The mean over the micro-batch."""
    logs: Mapping[str, Tensor | float] = {}
    """Further means, to be logged under train/."""
    weight: Tensor | float | None = None
    """How many things the mean is over: tokens, pixels, summed class weights. Unset, the samples."""


def as_loss(result: Any) -> Loss:
    loss = Loss(*result) if isinstance(result, tuple) and 1 <= len(result) <= 3 else Loss(result)
    if not isinstance(loss.value, Tensor) or loss.value.numel() != 1 or not isinstance(loss.logs, Mapping):
        got = f"shape {tuple(loss.value.shape)}" if isinstance(result, Tensor) else type(result).__name__
        raise UsageError(
            f"A loss function returned {got}. It must return a scalar tensor, (loss, {{name: value}}), "
            "or Loss(loss, logs, weight)."
        )
    return loss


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
        self._accelerator, self._precision = accelerator, precision
        self._batch_size, self._is_cut, self._clip_grad = batch_size, micro_batches > 1, settings.clip_grad
        self._buffers = Buffers(models)
        # A forward pass that is computed again would count twice in BatchNorm's statistics.
        self._around_backward: Any = Buffers(models).kept if settings.grad_checkpointing else nullcontext
        self.gradients = Gradients(accelerator, models)
        self.loss_is_collective = False
        """Whether ranks wait for each other inside the loss, so that a rank must run it even with no samples."""

    def update(
        self,
        label: str,
        optimizers: Sequence[Optimizer],
        loss_fn: Callable[[Any], Any],
        parts: Sequence[Part],
        after_backward: Callable[[], None],
        shared_seed: int,
    ) -> Outcome:
        scaler = self._precision.scaler
        parameters = [p for o in optimizers for group in o.param_groups for p in group["params"] if p.requires_grad]
        if not parameters:
            raise UsageError(f"Every parameter of the optimizer {label!r} is frozen, so it has nothing to update.")
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                for parameter in group["params"]:  # One that has been frozen would keep stepping on its last gradient.
                    parameter.grad = None
        self._buffers.remember()
        usual = self._precision.usual_weights.get(label, self._batch_size)
        losses = self._accumulate(parameters, loss_fn, parts, usual)
        gradients = _gradients(parameters)
        if any(gradient.is_sparse for gradient in gradients):
            _prepare_sparse_gradients(optimizers)
            gradients = _gradients(parameters)
        is_scaled = scaler.is_enabled() and bool(gradients)
        for optimizer in optimizers if is_scaled else ():
            scaler.unscale_(optimizer)
        loss = losses[0].value
        if self._is_cut:
            loss, weight = self._weigh(losses, gradients, usual)
            if scaler.is_enabled():
                self._precision.usual_weights[label] = torch.where(weight > 0, weight, usual)
        # From here on every rank works on the same gradient, so a hook or an optimizer must also draw the same.
        seed_generators(shared_seed, self._accelerator.device)
        after_backward()

        gradients = _gradients(parameters)
        grad_norm = _total_norm(gradients, loss)
        # Both figures are the same on every rank, so all ranks take the step, or all skip it.
        ok = self._buffers.settle(self._accelerator, (loss + grad_norm).abs_() < inf)
        if self._clip_grad is not None and gradients:
            torch._foreach_mul_(gradients, (self._clip_grad / (grad_norm + 1e-6)).clamp_(max=1.0))
        step_if(ok, optimizers)

        scale_can_fall: Tensor | bool = False
        if is_scaled:
            scale_can_fall = loss.isfinite() & (scaler.scale(torch.ones_like(loss)) > 1)
            scaler.update()
        return Outcome(losses, loss, grad_norm, ok, scale_can_fall)

    def _accumulate(
        self, parameters: list[nn.Parameter], loss_fn: Callable[[Any], Any], parts: Sequence[Part], usual: Tensor | int
    ) -> list[Weighed]:
        """Leave Σ weight · gradient / `usual` in the parameters, as the mean over the ranks.

        The true Σ weight is known only afterwards. What stands in for it must not depend on the layout, or
        fp16 would overflow at other steps.
        """
        losses: list[Weighed] = []

        def forward() -> Tensor:
            with self._precision.autocast():
                value, logs, weight = as_loss(loss_fn(part.batch)) if part.samples else self._empty_loss(loss_fn, part)
            if value.ndim or value.dtype.itemsize < 4:
                value = value.reshape(()).to(torch.promote_types(value.dtype, torch.float32))
            weight = part.samples if weight is None else weight
            if isinstance(weight, Tensor):
                weight = weight.item() if weight.is_cpu else weight.detach().reshape(()).to(value)
            losses.append(Weighed(value.detach(), logs, weight))
            if not value.requires_grad and weight != 0:
                raise UsageError(
                    "The loss has no gradient: it was detached, computed under no_grad, or uses no parameter that "
                    "learns. To leave a micro-batch out, return Loss(loss, weight=0)."
                )
            if self._is_cut:
                value = value * (weight / usual)
            elif isinstance(weight, Tensor) or weight == 0:
                value = value * (weight != 0)
            return self._precision.scaler.scale(value)

        # Last to first, so that the buffers which the main rank is left with are micro-batch 0's.
        for part in reversed(parts):
            if losses:
                self._buffers.restore()
            seed_generators(part.seed, self._accelerator.device)
            with blame_size("a micro-batch", part.samples, "--micro-batch-size"):
                self.gradients.backward(parameters, forward, self._around_backward, is_last=part is parts[0])
        return losses

    def _empty_loss(self, loss_fn: Callable[[Any], Any], part: Part) -> Loss:
        """For a micro-batch whose samples have all been left out."""
        if not self.loss_is_collective:
            return Loss(torch.full((), nan, dtype=self._precision.dtype, device=self._accelerator.device))
        try:
            return as_loss(loss_fn(part.batch))
        except (RuntimeError, ValueError, IndexError) as error:
            if isinstance(error, TrainerError):
                raise
            raise UsageError(
                "A micro-batch has lost all its images to --skip-bad-images. Its rank must still run the loss, which "
                f"the others wait for, and that fails on no samples: {error}. Use flatten(1) for view(n, -1), or "
                "remove the images in bad_images.txt."
            ) from error

    def _weigh(self, losses: list[Weighed], gradients: list[Tensor], usual: Tensor | int) -> tuple[Tensor, Tensor]:
        """Turn the gradients into those of Σ weight · loss / Σ weight. Returns that mean, and Σ weight.

        If Σ weight is 0, the gradients are 0, and the loss is finite if the micro-batches' are, as for an uncut batch.
        """
        terms = []
        for value, _, weight in losses:
            weight = weight if isinstance(weight, Tensor) else torch.full_like(value, weight)
            weighed = torch.where(weight != 0, value * weight, 0)  # A mean of nothing is NaN.
            terms.append(torch.stack([weighed, weight, value.isfinite().to(value)]).to(self._precision.dtype))
        total, weight, finite_losses = reduce(self._accelerator, torch.stack(terms).sum(0), "sum")
        divisor = torch.where(weight != 0, weight, 1)
        if gradients:
            torch._foreach_mul_(gradients, self._accelerator.num_processes * usual / divisor)
        return torch.where((weight != 0) | (finite_losses > 0), total / divisor, nan), weight


def _prepare_sparse_gradients(optimizers: Sequence[Optimizer]) -> None:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            for parameter in (each for each in group["params"] if each.grad is not None and each.grad.is_sparse):
                gradient = parameter.grad.coalesce()
                parameter.grad = gradient if takes_sparse_gradients(optimizer, group) else gradient.to_dense()


def _gradients(parameters: list[nn.Parameter]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def _total_norm(gradients: list[Tensor], like: Tensor) -> Tensor:
    """Without the sorting by device and dtype that takes most of `get_total_norm`'s time for a small model."""
    if not gradients:
        return torch.zeros_like(like)
    gradients = [each.coalesce().values() if each.is_sparse else each for each in gradients]
    if like.is_cpu:  # There, the norm of a channels-last tensor begins by transposing it.
        gradients = [each.permute(0, 2, 3, 1) if each.ndim == 4 and each.stride(1) == 1 else each for each in gradients]
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))


class Skips:
    """Verdicts stay on the device until `settle` reads them, at a log line or a save."""

    def __init__(self, limit: int) -> None:
        self.total = 0
        self._limit = limit
        self._streaks: dict[str, int] = {}
        self._unread: list[tuple[int, str, Tensor | bool, Tensor | bool]] = []

    def note(self, step: int, update: str, ok: Tensor | bool, excused: Tensor | bool) -> None:
        """`excused` says that fp16's scale can still fall, which may be all that is needed."""
        self._unread.append((step, update, ok, excused))

    def settle(self, samples_of: Callable[[int], dict[str, list[str]]]) -> list[int]:
        """The steps skipped since the last call. Raises if too many came in a row."""
        unread, self._unread = self._unread, []
        skipped = []
        for step, update, ok, excused in unread:
            if ok:
                self._streaks[update] = 0
                continue
            skipped.append(step)
            self._streaks[update] = self._streaks.get(update, 0) + (not excused)
            if self._streaks[update] >= self._limit:
                samples = samples_of(step)
                names = next(iter(samples.values()))
                listed = ", ".join(names[:_SAMPLES_NAMED]) + (", ..." if len(names) > _SAMPLES_NAMED else "")
                raise DivergedError(
                    f"The loss or its gradient was not finite in {self._limit} steps in a row, up to step {step}, "
                    f"whose samples are {listed}. Those steps were skipped, so the checkpoints are sound. "
                    "Check the data, or try a lower --lr, a warm-up, or --precision fp32.",
                    samples,
                )
        self.total += len(skipped)
        return skipped

    def state_dict(self) -> dict[str, Any]:
        return {"total": self.total, "streaks": self._streaks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.total, self._streaks, self._unread = state["total"], state["streaks"], []
