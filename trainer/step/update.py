"""One update: the gradient of the whole global batch, summed over micro-batches and ranks, and the optimizers' step."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from math import inf, nan
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.core.containers import map_tensors, named_leaves
from trainer.core.devices import is_asynchronous
from trainer.core.distributed import SharedFlag
from trainer.core.errors import TrainerError, UsageError, explain_size_error, suggestion
from trainer.core.labels import labelled
from trainer.core.layout import Layout, MicroBatch
from trainer.core.seeding import seed_generators
from trainer.libraries.torch_internals import foreach_mul_, foreach_norm
from trainer.models.buffers import Buffers
from trainer.models.compiling import uses_cuda_graphs
from trainer.models.convolutions import CpuConvolutions
from trainer.models.precision import Precision
from trainer.models.preparing import sync_batchnorm_layers
from trainer.parallel.gradients.local import ReducerSetup, nodes_behind
from trainer.parallel.kinds import Parallel
from trainer.step.carries import Carries
from trainer.step.closures import Closure
from trainer.step.label_means import LabelMeans
from trainer.step.loss import Loss, as_loss
from trainer.step.meters import Meters
from trainer.step.stepping import FiniteCheck, SkippableStep, takes_sparse_gradients
from trainer.step.weighting import Statistics, divide_by_total_weight, pack_statistics, unpack_statistics

_NOTHING = nullcontext()
_GRADIENT = attrgetter("grad")
_IS_SPARSE = attrgetter("is_sparse")


class WeightedLoss(NamedTuple):
    """A micro-batch's `Loss`, detached and with its weight filled in."""

    value: Tensor
    logs: Mapping[str, Tensor | float]
    weight: Tensor | float


class Gradient(NamedTuple):
    """A gradient of the global batch that lies in the parameters, and waits for the optimizers' step."""

    optimizer_names: list[str]
    parameters: list[nn.Parameter]
    losses: list[WeightedLoss]
    """Those of this rank's micro-batches."""
    loss: Tensor
    """The weighted mean over the global batch. It is on the device, and nothing has waited for it."""
    was_scaled: bool


class Outcome(NamedTuple):
    """What an update leaves for the logs. On a GPU its tensors are there, and nothing has waited for them."""

    optimizer_names: list[str]
    losses: list[WeightedLoss]
    loss: Tensor
    grad_norm: Tensor
    was_skipped: Tensor | bool
    scale_can_fall: Tensor | bool
    variance: Tensor | float = 0.0
    """The largest running variance of any norm layer."""


class Updater:
    """Makes the updates of one stage."""

    def __init__(
        self,
        parallel: Parallel,
        precision: Precision,
        models: Sequence[nn.Module],
        optimizers: dict[str, Optimizer],
        meters: Meters,
        layout: Layout,
        batch_size: int,
        flag: SharedFlag,
        gathers: bool,
        carries: Carries | None,
    ) -> None:
        accelerator, settings = parallel.accelerator, parallel.settings
        self.optimizers = optimizers
        self._parallel = parallel
        self._gathers = gathers
        self._carries = carries
        self._batch_needs_weights = False
        self.has_seen_weight = False
        """Whether a loss has come with one."""
        self.is_padding = False
        """Whether the pass that is running only keeps this rank in step with the others."""
        self.label_means: LabelMeans | None = None
        """In a run's first step, it watches the losses."""
        self._accelerator = accelerator
        self._device = accelerator.device
        self._device_type = self._device.type
        self._is_asynchronous = is_asynchronous(self._device)
        self._steps: dict[str, SkippableStep] = {}
        self._is_not_finite = FiniteCheck(self._device)
        self._flag = flag
        self._precision = precision
        self._meters = meters
        self._layout = layout
        self._batch_size = batch_size
        self._clip_grad = settings.clip_grad
        self._buffers = Buffers(models)
        self._buffers_after = Buffers(models)
        self._uses_cuda_graphs = uses_cuda_graphs(settings)
        setup = ReducerSetup(
            accelerator,
            models,
            layout,
            # A forward pass that is computed again would count twice in BatchNorm's statistics.
            around_backward=Buffers(models).preserved if settings.grad_checkpointing else nullcontext,
            no_statistics=torch.zeros(len(Statistics._fields), dtype=precision.dtype, device=self._device),
            sets_kept=2 * len(optimizers),
            gradients_are_overwritten=self._uses_cuda_graphs,
        )
        self.reducer = parallel.reducer(setup)
        self._convolutions = CpuConvolutions(models) if self._device_type == "cpu" else nullcontext()
        has_sync_bn = bool(sync_batchnorm_layers(models))
        if has_sync_bn and layout.micro_batches % layout.ranks:
            raise UsageError(
                "SyncBatchNorm, the model's own or that of --sync-bn, needs every rank to hold as many micro-batches, "
                f"and {layout.ranks} ranks do not divide {layout.micro_batches}. Change --micro-batch-size or the "
                "number of ranks."
            )
        # If the ranks wait for each other inside the loss, a rank must run it even when it has no samples.
        self.loss_is_collective = layout.ranks > 1 and (has_sync_bn or gathers or parallel.splits_weights)

    def write_rates(self) -> None:
        """Call it before a step, so that the step itself copies nothing to the device."""
        for step in self._steps.values():
            step.write_rates()

    def accumulate_gradient(
        self, names: list[str], loss_fn: Callable[[Any], Any], micro_batches: Sequence[MicroBatch]
    ) -> Gradient:
        """Give the named optimizers' parameters the gradient of the weighted mean loss of the global batch."""
        parameters = self._reset_gradients(names)
        self.reducer.keeps_graph = False
        if any(self._steps[name].takes_closure for name in names):  # Each pass must find the batch as it came.
            tensors = (leaf for each in micro_batches for _, leaf in named_leaves(each.batch, ""))
            nodes = list(nodes_behind(each for each in tensors if isinstance(each, Tensor)))
            self.reducer.keeps_graph = bool(nodes)
            self._batch_needs_weights = not set(parameters).isdisjoint(getattr(n, "variable", None) for n in nodes)
            micro_batches = [each._replace(batch=map_tensors(_copy_for_a_pass, each.batch)) for each in micro_batches]
        self._buffers.remember()
        if self.label_means:
            self.label_means.updates += 1
        # The batch's total weight is known only afterwards. What stands in for it must not depend on the number of
        # ranks, or fp16 would overflow at other steps.
        expected_weight = self._precision.last_total_weights.get("+".join(names), self._batch_size)
        self.reducer.begin(parameters)
        with self._convolutions:
            losses = self._forward_and_backward(loss_fn, micro_batches, expected_weight)
        with labelled("sums"):
            return self._finish_gradient(names, parameters, losses, expected_weight)

    def _finish_gradient(
        self, names: list[str], parameters: list[nn.Parameter], losses: list[WeightedLoss], expected: Tensor | int
    ) -> Gradient:
        statistics = self.reducer.finish()
        gradients = _gradients(parameters)
        if any(map(_IS_SPARSE, gradients)):
            _prepare_sparse_gradients([self.optimizers[name] for name in names])
            gradients = _gradients(parameters)
        scaler = self._precision.scaler
        was_scaled = scaler.is_enabled() and bool(gradients)
        if was_scaled:
            with self.reducer.stepping():
                for name in names:
                    scaler.unscale_(self.optimizers[name])
        loss = losses[0].value
        if statistics is not None:
            total = unpack_statistics(statistics, self._is_asynchronous)
            self._flag.receive(total.raised_flags)
            loss = divide_by_total_weight(self.reducer.own_parts(gradients), total, expected, self._precision.dtype)
            if scaler.is_enabled():
                weight = torch.as_tensor(total.weight, dtype=self._precision.dtype)
                self._precision.last_total_weights["+".join(names)] = torch.where(weight > 0, weight, expected)
        return Gradient(names, parameters, losses, loss, was_scaled)

    def step_optimizers(self, gradient: Gradient, again: Callable[[list[str]], Gradient]) -> Outcome:
        """Clip the gradient and step. If the loss, the gradient or a buffer is not finite, nothing changes.

        `again` computes the gradient anew, for an optimizer that asks for that through its closure.
        """
        names, parameters, losses, loss, was_scaled = gradient
        reducer = self.reducer
        with labelled("optimizer"):
            gradients = _gradients(parameters)
            grad_norm = self.norm(gradients) if gradients else torch.zeros_like(loss)
            # Both values are the same on every rank, so either all ranks take the step or all skip it.
            ranks = self._accelerator if self._layout.ranks > 1 and reducer.is_synced else None
            was_skipped = self._buffers.share_or_roll_back(ranks, self._is_not_finite, [loss, grad_norm])
            if self._clip_grad is not None and gradients:
                self._clip(gradients, grad_norm, self._clip_grad)
            others = []
            for name in names:  # Those with a closure come first, while the other weights are as they were.
                if not self._steps[name].takes_closure:
                    others.append(self._steps[name])
                elif not was_skipped:
                    closure = Closure(self.optimizers[name], loss, partial(self._compute_again, name, again))
                    with reducer.stepping():
                        self.optimizers[name].step(closure=closure)  # type: ignore[arg-type]
            with reducer.stepping():
                for step in others:
                    step(was_skipped)
            if self._carries:
                self._carries.keep(was_skipped)

            scale_can_fall: Tensor | bool = False
            if was_scaled:
                scaler = self._precision.scaler
                scale_can_fall = loss.isfinite() & (scaler.scale(torch.ones_like(loss)) > 1)
                scaler.update()
        return Outcome(names, losses, loss, grad_norm, was_skipped, scale_can_fall, self._buffers.largest_variance())

    def _clip(self, gradients: list[Tensor], norm: Tensor, most: float) -> None:
        foreach_mul_(self.reducer.own_parts(gradients), (most / (norm + 1e-6)).clamp_(max=1.0))

    def _compute_again(self, name: str, again: Callable[[list[str]], Gradient]) -> Tensor:
        """With the same draws and from the same buffers. The buffers and the logs keep what the first pass gave.

        What is not finite becomes an infinite loss with no gradient, from which a line search turns back.
        """
        if self._precision.scaler.is_enabled():
            raise UsageError(
                f"{type(self.optimizers[name]).__name__} computes the loss again within its step, which fp16's scaler "
                "does not allow. Use --precision bf16 or fp32."
            )
        if self._batch_needs_weights:
            raise UsageError(
                f"{type(self.optimizers[name]).__name__} computes the loss again at other weights, and the batch holds "
                "the model's outputs with their gradients, which would stay as they are. Draw the batch under "
                "torch.no_grad(), and compute outputs such as log-probabilities in compute_loss."
            )
        with self._buffers_after.preserved(), self._meters.paused():
            self._buffers.restore()
            _, parameters, _, loss, _ = again([name])
        if gradients := _gradients(parameters):
            norm = self.norm(gradients)
            if self._is_not_finite([loss, norm]):
                for gradient in gradients:
                    gradient.zero_()
                return torch.full_like(loss, inf)
            if self._clip_grad is not None:
                self._clip(gradients, norm, self._clip_grad)
        return loss.clone()

    def norm(self, tensors: list[Tensor]) -> Tensor:
        """Of weights or gradients as a whole. If they are sharded, every rank must call it."""
        return self.reducer.total_norm(tensors, self._total_norm)

    def check_collective(self, call: str) -> None:
        """Refuse a call that waits for the other ranks, if they may not make it. In a real update they do."""

    def check_gather(self, may_be_empty: bool) -> None:
        self._parallel.check_gather(self._layout)
        if may_be_empty and not self._gathers:
            raise UsageError(
                "self.gather waits for every rank, and this data can leave a rank without samples: its loader's "
                "batches may not fill an epoch's last step, or unreadable images are skipped. Set `gathers = True` "
                "in the task's class."
            )

    def close(self) -> None:
        self.reducer.close()
        self._convolutions = nullcontext()  # torch gets its own kernel back.

    def _reset_gradients(self, names: list[str]) -> list[nn.Parameter]:
        """Returns the named optimizers' parameters that learn."""
        parameters = []
        for name in names:
            if name not in self.optimizers:
                known = ", ".join(self.optimizers)
                raise UsageError(
                    f"update takes names of optimizers ({known}), not {name!r}.{suggestion(str(name), self.optimizers)}"
                )
            if name not in self._steps:  # A task may step another optimizer itself.
                self._steps[name] = SkippableStep(self.optimizers[name], self._device, self._precision.dtype)
            for group in self.optimizers[name].param_groups:
                for parameter in group["params"]:
                    parameter.grad = None  # One that has been frozen would keep stepping on its last gradient.
                    if parameter.requires_grad:
                        parameters.append(parameter)
        if not parameters:
            label = "+".join(names)
            raise UsageError(f"Every parameter of the optimizer {label!r} is frozen, so it has nothing to update.")
        return parameters

    def _forward_and_backward(
        self, loss_fn: Callable[[Any], Any], micro_batches: Sequence[MicroBatch], expected_weight: Tensor | int
    ) -> list[WeightedLoss]:
        """Give the reducer each micro-batch's loss, times its share of the expected weight."""
        losses: list[WeightedLoss] = []

        def forward() -> tuple[Tensor, Tensor | None, Tensor | None]:
            with self._carries.of_training(micro_batch.number) if self._carries else _NOTHING:
                value, logs, weight = self._compute_loss(loss_fn, micro_batch)
            losses.append(WeightedLoss(detached := value.detach(), logs, weight))
            if self._layout.micro_batches > 1:
                dtype = self._precision.dtype
                statistics = pack_statistics(detached, weight, self._flag.is_raised, dtype, self._is_asynchronous)
                return value * (weight / expected_weight), None, statistics
            if isinstance(weight, Tensor):  # A weight of 0 leaves no gradient.
                return value, weight.sign(), None
            return value if weight else value * 0, None, None

        for _ in range(self.reducer.padding):
            self.is_padding = True
            seed_generators(micro_batches[0].seed, self._device)
            carries = self._carries
            with (
                self._meters.paused(),
                carries.using(carries.copy_of(micro_batches[0].number)) if carries else _NOTHING,
            ):
                self.reducer.backward(-1, lambda: (0 * self._compute_loss(loss_fn, micro_batches[0])[0], None, None))
            self._buffers.restore()
            self.is_padding = False

        # Each micro-batch starts from the same buffers. They run last to first, so that rank 0 is left with the
        # buffers of micro-batch 0, which all ranks then keep.
        for micro_batch in reversed(micro_batches):
            if losses:
                self._buffers.restore()
            seed_generators(micro_batch.seed, self._device)
            if self._uses_cuda_graphs:
                torch.compiler.cudagraph_mark_step_begin()
            try:
                self.reducer.backward(micro_batch.number, forward)
            except (MemoryError, RuntimeError, ValueError) as error:
                explain_size_error(error, "a micro-batch", micro_batch.samples, "--micro-batch-size")
                raise
        return losses

    def _compute_loss(self, loss_fn: Callable[[Any], Any], micro_batch: MicroBatch) -> tuple[Tensor, Any, Any]:
        """The loss as a scalar of at least float32, the values to log, and its weight."""
        # Entering a disabled autocast takes time, and is needed only to switch off one that the caller has entered.
        needs_autocast = self._precision.is_mixed or torch.is_autocast_enabled(self._device_type)
        with self._precision.autocast() if needs_autocast else _NOTHING:
            if not micro_batch.samples:
                value, logs, weight = self._loss_of_no_samples(loss_fn, micro_batch.batch)
            elif self.label_means is None:
                value, logs, weight = as_loss(loss_fn(micro_batch.batch))
            else:
                with self.label_means:
                    value, logs, weight = loss = as_loss(loss_fn(micro_batch.batch))
                self.label_means.note_loss(loss, micro_batch.samples)
        if value.ndim or value.dtype.itemsize < 4:
            value = value.reshape(()).to(torch.promote_types(value.dtype, torch.float32))
        self.has_seen_weight |= weight is not None
        if weight is None or not micro_batch.samples:
            weight = micro_batch.samples
        elif isinstance(weight, Tensor):
            if not (self._is_asynchronous and weight.device == value.device):
                weight = weight.item()
            elif weight.requires_grad or weight.ndim or weight.dtype != value.dtype:
                weight = weight.detach().reshape(()).to(value)
        if not value.requires_grad and weight != 0:
            raise UsageError(
                "The loss has no gradient: it was detached, computed under no_grad, or uses no trainable "
                "parameter. To leave a micro-batch out, return Loss(loss, weight=0)."
            )
        return value, logs, weight

    def _loss_of_no_samples(self, loss_fn: Callable[[Any], Any], batch: Any) -> Loss:
        """For a micro-batch that only pads an epoch's last step, or none of whose samples could be read."""
        if not self.loss_is_collective:
            return Loss(torch.full((), nan, dtype=self._precision.dtype, device=self._device))
        try:
            return as_loss(loss_fn(batch))
        except (RuntimeError, ValueError, IndexError) as error:
            if isinstance(error, TrainerError):
                raise
            raise UsageError(
                "A micro-batch has lost all its samples, as none could be read. Its rank must still run the loss, "
                f"which the others wait for, and that fails on no samples: {error}. Use flatten(1) for view(n, -1), or "
                "remove the samples that were left out."
            ) from error

    def _total_norm(self, gradients: list[Tensor]) -> Tensor:
        """Without the sorting by device and dtype that takes most of `get_total_norm`'s time for a small model."""
        if any(map(_IS_SPARSE, gradients)):
            gradients = [each.coalesce().values() if each.is_sparse else each for each in gradients]
        if not self._is_asynchronous:  # On a CPU, the norm of a channels-last tensor begins by transposing it.
            gradients = [
                each.permute(0, 2, 3, 1) if each.ndim == 4 and each.stride(1) == 1 else each for each in gradients
            ]
        return torch.linalg.vector_norm(torch.stack(foreach_norm(gradients)))


def _prepare_sparse_gradients(optimizers: Sequence[Optimizer]) -> None:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            for parameter in (each for each in group["params"] if each.grad is not None and each.grad.is_sparse):
                gradient = parameter.grad.coalesce()
                parameter.grad = gradient if takes_sparse_gradients(optimizer, group) else gradient.to_dense()


def _copy_for_a_pass(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.grad_fn else tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _gradients(parameters: list[nn.Parameter]) -> list[Tensor]:
    return [gradient for gradient in map(_GRADIENT, parameters) if gradient is not None]
