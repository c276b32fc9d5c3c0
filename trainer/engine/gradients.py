"""How gradients are summed over the ranks. Nothing outside this file knows that it is by DDP."""

import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from accelerate import Accelerator
from accelerate.utils import DistributedDataParallelKwargs
from torch import Tensor, nn

from trainer.core.distributed import gather, gather_objects, reduce
from trainer.core.errors import UsageError


class GradientReducer(Protocol):
    """One way of summing gradients over micro-batches and ranks."""

    divisor: int
    """After the last micro-batch, each rank's parameters hold the sum over all micro-batches divided by this."""

    def backward(
        self,
        parameters: list[nn.Parameter],
        forward: Callable[[], Tensor],
        around_backward: Callable[[], AbstractContextManager[Any]],
        is_last: bool,
    ) -> None:
        """Add the gradient of `forward()` to the parameters'. After a rank's last micro-batch, sum over the ranks."""

    def sum_terms(self, terms: list[Tensor]) -> Tensor:
        """The sum over all ranks of a tensor for each micro-batch, such as its loss and its weight."""

    def unsynced(self) -> AbstractContextManager[None]:
        """Ranks keep their gradients to themselves, which is only of use for timing what sharing them costs."""


def create_reducer(accelerator: Accelerator, models: Sequence[nn.Module]) -> GradientReducer:
    return DDPReducer(accelerator, models)


class _Forward(nn.Module):
    """Makes a whole loss function the forward of one DDP module.

    So tasks hold unwrapped models and may call them any number of times, which DDP forbids of a wrapped one.
    """

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(parameters)

    def forward(self, compute: Callable[[], Tensor]) -> Tensor:
        return compute()


class _NoGradient(torch.autograd.Function):
    """A zero whose backward pass sets DDP to work, and leaves the parameter's gradient as it is, even if None."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor) -> Tensor:
        return torch.zeros((), device=parameter.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> None:
        return None


@dataclass
class _Wrapper:
    """A DDP module over one set of parameters, and what is known of the losses that it has run."""

    module: nn.Module
    dense: list[nn.Parameter]
    """The parameters that DDP averages."""
    others: list[nn.Parameter]
    """The models' other trainable parameters, which must get no gradient."""
    losses_to_inspect: int = 8
    """Walking a graph takes a while, so only the first few are looked at."""
    is_stale: bool = False
    runs_backward_first: bool = False
    """The loss has a graph that DDP cannot follow, so it is given the gradients once they are complete."""


class DDPReducer:
    """DistributedDataParallel through Accelerate, with a wrapper for each set of parameters that an update trains."""

    def __init__(self, accelerator: Accelerator, models: Sequence[nn.Module]) -> None:
        self.divisor = accelerator.num_processes
        self._accelerator = accelerator
        self._models = models
        self._wrappers: dict[tuple[int, ...], _Wrapper] = {}
        self._sparse = {id(layer.weight) for model in models for layer in model.modules() if _is_sparse(layer)}
        # `find_unused_parameters` also stops DDP from rebuilding its buckets after the first backward pass, which
        # would give a resumed run another order of sums.
        options = DistributedDataParallelKwargs(find_unused_parameters=True, gradient_as_bucket_view=True)
        accelerator.ddp_handler = options
        if accelerator.use_distributed:
            accelerator.free_memory()  # It holds on to earlier phases' wrappers, each with a copy of the gradients.
            # This warning is about the strides of dimensions of size 1, which make no difference.
            warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")

    def backward(
        self,
        parameters: list[nn.Parameter],
        forward: Callable[[], Tensor],
        around_backward: Callable[[], AbstractContextManager[Any]],
        is_last: bool,
    ) -> None:
        wrapper = self._wrapper(parameters)

        def loss_for_ddp() -> Tensor:
            loss = forward()
            may_need_backward_first = bool(wrapper.others) or self._accelerator.use_distributed
            if wrapper.losses_to_inspect and loss.requires_grad and may_need_backward_first:
                wrapper.losses_to_inspect -= 1
                wrapper.runs_backward_first |= _is_beyond_ddp(loss)
            if loss.requires_grad and (wrapper.runs_backward_first or len(wrapper.dense) < len(parameters)):
                with around_backward():
                    self._backward_first(loss, wrapper)
            elif loss.requires_grad:
                return loss
            return _NoGradient.apply((wrapper.dense or parameters)[0])

        with nullcontext() if is_last else self._accelerator.no_sync(wrapper.module), _explaining_reentrant_backward():
            loss = wrapper.module(loss_for_ddp)
            with around_backward():
                loss.backward(inputs=parameters if wrapper.others else None)
        if is_last and self._sparse and self._accelerator.use_distributed:
            for parameter in (each for each in parameters if id(each) in self._sparse):
                self._average_sparse(parameter)

    def sum_terms(self, terms: list[Tensor]) -> Tensor:
        total = torch.stack(terms).sum(0)
        return reduce(self._accelerator, total, "sum") if self._accelerator.use_distributed else total

    @contextmanager
    def unsynced(self) -> Iterator[None]:
        with ExitStack() as stack:
            for wrapper in self._wrappers.values():
                stack.enter_context(self._accelerator.no_sync(wrapper.module))
            yield

    def _backward_first(self, loss: Tensor, wrapper: _Wrapper) -> None:
        """Inside DDP's forward, where its hooks only note which parameters are used."""
        # Reentrant checkpointing rejects `backward(inputs=...)`. Frozen for the moment, the others get nothing either.
        # Their old gradients are put aside, or the DDP modules that own them would take them for used.
        others = [(parameter, parameter.grad) for parameter in wrapper.others if parameter.requires_grad]
        for parameter, _ in others:
            parameter.requires_grad, parameter.grad = False, None
        try:
            loss.backward()
        finally:
            for parameter, gradient in others:
                parameter.requires_grad, parameter.grad = True, gradient
        for parameter in wrapper.dense if self._accelerator.use_distributed else ():
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()

    def _average_sparse(self, parameter: nn.Parameter) -> None:
        """DDP fails on a sparse gradient that is missing or dense on some rank, and NCCL cannot add sparse tensors."""
        accelerator, gradient = self._accelerator, parameter.grad
        are_sparse = gather_objects(accelerator, None if gradient is None else gradient.is_sparse)
        if False in are_sparse:  # It is tied to a dense layer.
            dense = torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
            parameter.grad = reduce(accelerator, dense, "mean")
        elif True in are_sparse:
            mine = parameter.detach()[:0].to_sparse(1) if gradient is None else gradient.coalesce()
            rows, values = gather(accelerator, [mine.indices()[0], mine.values() / accelerator.num_processes])
            parameter.grad = torch.sparse_coo_tensor(rows[None], values, parameter.shape, check_invariants=False)

    def _wrapper(self, parameters: list[nn.Parameter]) -> _Wrapper:
        key = tuple(map(id, parameters))  # A task may freeze or thaw parameters as it goes.
        if key not in self._wrappers:
            members = set(key)
            others = [
                p for model in self._models for p in model.parameters() if p.requires_grad and id(p) not in members
            ]
            dense = [parameter for parameter in parameters if id(parameter) not in self._sparse]
            module = _Forward(dense)
            module = self._accelerator.prepare_model(module, device_placement=False) if dense else module
            self._wrappers[key] = _Wrapper(module, dense, others)
        wrapper = self._wrappers[key]
        if wrapper.is_stale and wrapper.dense:
            # Another update ran backward through parameters that this DDP wrapper also owns, so its reducer still
            # marks them as used. A dummy backward pass resets it.
            wrapper.module(lambda: torch.stack([parameter.sum().real for parameter in wrapper.dense]).sum()).backward()
            wrapper.module.zero_grad()
        if len(self._wrappers) > 1 and self._accelerator.use_distributed:
            for other_key, other in self._wrappers.items():
                other.is_stale = other is not wrapper and (other.is_stale or not set(other_key).isdisjoint(key))
        return wrapper


def _is_sparse(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse


def _is_beyond_ddp(loss: Tensor) -> bool:
    """Whether the graph runs backward passes of its own, which hide their parameters, or has sparse gradients."""
    seen = set()
    waiting = [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if re.search("Checkpoint|Reversible", node.name()):
            return True
        if getattr(node, "_saved_sparse", False) or getattr(node, "_saved_sparse_grad", False):
            return True
        waiting += [parent for parent, _ in node.next_functions]
    return False


@contextmanager
def _explaining_reentrant_backward() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if re.search("ready only once|use_reentrant=True.*incompatible", str(error)):
            raise UsageError(
                "The loss runs a backward pass of its own, as reentrant checkpointing does, and did not in its first "
                "step. Pass use_reentrant=False to torch.utils.checkpoint, or switch checkpointing on from the start."
            ) from error
        raise
