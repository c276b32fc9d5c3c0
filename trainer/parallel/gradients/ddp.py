"""Summing gradients over the ranks with Accelerate's DDP, whose last bucket also carries the statistics.

DDP's `find_unused_parameters` costs a collective in every step, so it is off. Instead every parameter is made part of
every loss, and the ranks count in that last bucket which ones had no gradient.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from trainer.core.distributed import gather, gather_objects, reduce
from trainer.core.labels import labelled
from trainer.libraries.torch_internals import gradient_hooks, is_profiling
from trainer.parallel.gradients.local import (
    Forward,
    GradientReducer,
    ReducerSetup,
    TrainedSet,
    count_as_missing,
    drop_unused_gradients,
    has_sparse_gradient,
    missing_gradients,
)


class DDPReducer(GradientReducer["_Workspace"]):
    """Has a DDP module for each set of parameters that an update trains."""

    def __init__(self, setup: ReducerSetup) -> None:
        super().__init__(setup)
        layers = (layer for model in setup.models for layer in model.modules())
        self._sparse = {id(layer.weight) for layer in layers if has_sparse_gradient(layer)}
        # This warning is about the strides of dimensions of size 1, which make no difference. `catch_warnings` around
        # each backward pass would have the task's own warnings shown again in every step.
        warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
        self._filter = warnings.filters[0]

    def close(self) -> None:
        super().close()
        if self._filter in warnings.filters:
            cast(list[object], warnings.filters).remove(self._filter)

    def backward(self, number: int, forward: Forward) -> None:
        trained = self._trained
        module, buckets, sparse = trained.workspace
        is_shared = number == self._last_to_run and self.is_synced

        def loss_for_ddp() -> Tensor:
            loss = self._run_forward(forward)
            trained.inspect(loss)
            if not (trained.has_unusual_graph or sparse):
                return loss
            # DDP cannot follow this graph. Its hooks are idle until this function returns, and then find the gradients.
            with torch.autocast(loss.device.type, enabled=False):  # Accelerate runs this function under autocast.
                self._run_backward(loss)
            for parameter in buckets.parameters:
                if parameter.grad is not None and parameter.grad.is_sparse:
                    parameter.grad = parameter.grad.to_dense()
            return loss.detach()

        with nullcontext() if is_shared else self._setup.accelerator.no_sync(module):
            loss = module(loss_for_ddp)
        if is_shared:
            buckets.statistics = self._own_statistics()
            loss = _reaching(loss, [*buckets.parameters, buckets.carrier])
        with _hooks_only_with_gradients(buckets.parameters) if is_shared else nullcontext():
            self._run_backward(loss, [buckets.carrier])
        self._protect_gradients(number)

    def finish(self) -> Tensor | None:
        if not self.is_synced:
            return super().finish()
        _, buckets, sparse = self._trained.workspace
        for parameter in sparse:
            self._sum_sparse(parameter)
        return buckets.finish(self._setup.layout.ranks)

    def _new_set(self, parameters: list[nn.Parameter]) -> TrainedSet["_Workspace"]:
        trained = super()._new_set(parameters)
        dense = [parameter for parameter in trained.parameters if id(parameter) not in self._sparse]
        buckets = _Buckets(dense, self._setup.no_statistics)
        in_order = [buckets.carrier, *dense]
        module = self._setup.accelerator.prepare(_Forward(in_order))
        module.register_comm_hook(buckets, _Buckets.start_sum)
        # DDP lays its buckets out in the order in which the first backward pass reaches the parameters. A real loss
        # would give a resumed run another order of sums, so a dummy one goes through the models from back to front.
        loss = module(lambda: buckets.carrier.new_zeros(()))
        for parameter in in_order:
            loss = _reaching(loss, [parameter])
        with _hooks_only_with_gradients(dense):
            loss.backward()
        buckets.finish(self._setup.layout.ranks)
        trained.workspace = _Workspace(module, buckets, [p for p in trained.parameters if id(p) in self._sparse])
        return trained

    def _release_sets(self) -> None:
        self._setup.accelerator.free_memory()  # It keeps each module that it has prepared.

    def _sum_sparse(self, parameter: nn.Parameter) -> None:
        """DDP fails on a sparse gradient that is missing or dense on some rank, and NCCL cannot add sparse tensors."""
        accelerator, gradient = self._setup.accelerator, parameter.grad
        are_sparse = gather_objects(accelerator, None if gradient is None else gradient.is_sparse)
        if False in are_sparse:  # It is tied to a dense layer.
            dense = torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
            parameter.grad = reduce(accelerator, dense, "sum")
        elif True in are_sparse:
            mine = parameter.detach()[:0].to_sparse(1) if gradient is None else gradient.coalesce()
            rows, values = gather(accelerator, [mine.indices()[0], mine.values()])
            parameter.grad = torch.sparse_coo_tensor(rows[None], values, parameter.shape, check_invariants=False)


class _Buckets:
    """Sums DDP's buckets over the ranks. It must not refer to the DDP module, or neither would ever be freed."""

    def __init__(self, parameters: list[nn.Parameter], no_statistics: Tensor) -> None:
        self.parameters = parameters
        self.statistics = no_statistics
        """This rank's own, which must be set before the backward pass."""
        self.carrier = nn.Parameter(no_statistics.new_zeros(len(no_statistics) + len(parameters)))
        """A parameter of no model. Its gradient's place in a bucket holds the statistics and the missing gradients."""
        self._sizes = [len(no_statistics), len(parameters)]
        self._missing: list[int] = []
        self._carried: Sequence[Tensor] = ()
        self._separate_sum: dist.Work | None = None

    def start_sum(self, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        """DDP calls this for each bucket in turn, as soon as the backward pass has filled it."""
        if bucket.is_last():
            has_carrier = bucket.parameters()[-1] is self.carrier  # With several dtypes, another bucket may be last.
            carried = bucket.buffer()[-len(self.carrier) :] if has_carrier else torch.zeros_like(self.carrier)
            statistics, counts = self._carried = carried.split_with_sizes(self._sizes)
            statistics.copy_(self.statistics)
            self._missing = missing_gradients(self.parameters)
            count_as_missing(counts, self._missing)
            self._separate_sum = None if has_carrier else dist.all_reduce(carried, async_op=True)
        with labelled("sums"):
            work = dist.all_reduce(summed := bucket.buffer(), async_op=True)
            if not (bucket.is_last() and summed.is_cpu and is_profiling()):
                return work.get_future().then(lambda done: done.value()[0])
            work.wait()  # Otherwise DDP waits, and a profile counts that towards the backward pass.
        finished: torch.futures.Future[Tensor] = torch.futures.Future()
        finished.set_result(summed)
        return finished

    def finish(self, ranks: int) -> Tensor:
        """After the backward pass, the statistics of all ranks."""
        if self._separate_sum:
            self._separate_sum.wait()
        self.carrier.grad = None
        statistics, counts = self._carried
        drop_unused_gradients(self.parameters, self._missing, counts, ranks)
        return statistics


class _Workspace(NamedTuple):
    module: DistributedDataParallel
    buckets: _Buckets
    sparse: list[nn.Parameter]


class _Forward(nn.Module):
    """Makes a whole loss function the forward of one DDP module.

    So tasks hold unwrapped models and may call them any number of times, which DDP forbids of a wrapped one.
    """

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(parameters)

    def forward(self, compute: Callable[[], Tensor]) -> Tensor:
        return compute()


def _reaching(loss: Tensor, parameters: list[nn.Parameter]) -> Tensor:
    """The same loss, whose backward pass has DDP take up all those parameters. An unused one's gradient stays None."""
    return _Reaching.apply(loss, *parameters)


class _Reaching(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, *parameters: Tensor) -> Tensor:
        return loss.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * (len(ctx.needs_input_grad) - 1)


@contextmanager
def _hooks_only_with_gradients(parameters: list[nn.Parameter]) -> Iterator[None]:
    """For one backward pass. Plain PyTorch calls no hook of a parameter that the loss has not used."""
    arrived: set[Tensor] = set()  # `grad` does not tell, as an earlier micro-batch may have left one.

    def note_arrival(parameter: Tensor, gradient: Tensor | None) -> None:
        if gradient is not None:
            arrived.add(parameter)

    with ExitStack() as stack:
        for parameter in parameters:
            on_gradient, after_accumulation = gradient_hooks(parameter)
            if on_gradient:
                stack.enter_context(_only_if(on_gradient, lambda gradient: gradient is not None))
            if after_accumulation:
                stack.enter_context(parameter.register_hook(partial(note_arrival, parameter)))
                stack.enter_context(_only_if(after_accumulation, arrived.__contains__))
        yield


@contextmanager
def _only_if(hooks: dict[int, Any], condition: Callable[[Tensor | None], bool]) -> Iterator[None]:
    def call(hook: Callable[[Tensor | None], Tensor | None], tensor: Tensor | None) -> Tensor | None:
        return hook(tensor) if condition(tensor) else None

    originals = dict(hooks)
    hooks.update({key: partial(call, hook) for key, hook in originals.items()})
    try:
        yield
    finally:
        hooks.update({key: hook for key, hook in originals.items() if key in hooks})  # A hook may remove itself.
