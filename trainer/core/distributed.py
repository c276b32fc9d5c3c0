"""Collectives that take the Accelerator. Every rank must call them, in the same order."""

import io
import pickle
import socket
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import Any, Literal, TypeVar
from weakref import WeakSet

import numpy as np
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list, gather_object, recursively_apply
from torch import Tensor

from trainer.core.console import announcing_wait
from trainer.core.devices import is_asynchronous
from trainer.core.errors import TrainerError, UsageError

T = TypeVar("T")

_OPERATIONS = {
    "mean": dist.ReduceOp.SUM,
    "sum": dist.ReduceOp.SUM,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
}


def reduce(accelerator: Accelerator, values: Any, op: Literal["mean", "sum", "min", "max"] = "mean") -> Any:
    """Reduce a tensor, a number, or a nested container of them over all ranks. Every rank gets the result.

    Ranks count equally in a mean; for one that is weighted by samples, use `Meters`.
    """
    # `accelerator.reduce` takes any name that it does not know for "sum".
    if op not in _OPERATIONS:
        raise UsageError(f"reduce has no operation {op!r}. Use one of {', '.join(_OPERATIONS)}.")

    def combine(value: Tensor | float) -> Tensor | float:
        if not isinstance(value, Tensor):
            numbers = gather_objects(accelerator, value)
            if op in ("min", "max"):
                return min(numbers) if op == "min" else max(numbers)
            return sum(numbers) / len(numbers) if op == "mean" else sum(numbers)
        result = value.detach().to(accelerator.device, memory_format=torch.contiguous_format, copy=True)
        if accelerator.num_processes > 1:
            dist.all_reduce(result, _OPERATIONS[op])
        return result / accelerator.num_processes if op == "mean" else result

    return recursively_apply(
        combine, values, test_type=lambda leaf: isinstance(leaf, Tensor | int | float), error_on_other_type=True
    )


def gather(accelerator: Accelerator, rows: Any) -> Any:
    """Concatenate all ranks' rows in rank order, for a tensor or a nested container of tensors.

    Ranks may hold different numbers of rows, or none. Gradients flow back to the rank that gave the rows.
    """

    def join(local_rows: Tensor) -> Tensor:
        local_rows = torch.atleast_1d(local_rows).to(accelerator.device)
        if accelerator.num_processes == 1:
            return local_rows
        return _Gather.apply(local_rows, gather_objects(accelerator, len(local_rows)), accelerator.process_index)

    return recursively_apply(join, rows, error_on_other_type=True)


class _Gather(torch.autograd.Function):
    """A differentiable all-gather. `accelerator.gather` drops gradients, and hangs on unequal lengths."""

    @staticmethod
    def forward(ctx: Any, local_rows: Tensor, lengths: list[int], rank: int) -> Tensor:
        ctx.lengths, ctx.rank = lengths, rank
        padded = local_rows.new_zeros(max(lengths), *local_rows.shape[1:])
        padded[: len(local_rows)] = local_rows
        parts = [torch.empty_like(padded) for _ in lengths]
        dist.all_gather(parts, padded)
        return torch.cat([part[:length] for part, length in zip(parts, lengths, strict=True)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total.split(ctx.lengths)[ctx.rank], None, None


def rank_group(accelerator: Accelerator, size: int) -> dist.ProcessGroup | None:
    """This rank's group of `size` consecutive ranks. If that is every rank, None, which is torch's default group."""
    if accelerator.num_processes % size:
        raise UsageError(f"{accelerator.num_processes} rank(s) cannot be split into groups of {size}.")
    if size == accelerator.num_processes:
        return None
    group = dist.new_subgroups(size)[0]
    shared_timeout.extend_to([group])
    return group


class _CompactPickler(pickle.Pickler):
    """A tensor is pickled with all of its storage, which for a view may be far more than its own elements."""

    def reducer_override(self, value: Any) -> Any:
        is_plain = type(value) is Tensor and value.layout == torch.strided and not value.is_nested
        if is_plain and value.untyped_storage().nbytes() > value.nbytes:
            return value.detach().clone().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented


def _pickled(value: Any) -> bytes:
    _CompactPickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def gather_objects(accelerator: Accelerator, value: T) -> list[T]:
    """Each rank's value, in rank order."""
    if accelerator.num_processes == 1:
        return [value]
    return list(map(pickle.loads, gather_object([_pickled(value)])))


def barrier(accelerator: Accelerator) -> None:
    """Wait for all ranks. Before 1.16, Accelerate's barrier names a device, which CPU ranks on a Mac do not have."""
    gather_objects(accelerator, None)


def gather_on_main(accelerator: Accelerator, items: list[T]) -> list[T]:
    """Return all ranks' items on rank 0, and an empty list on the others. With several ranks, `items` is emptied.

    Each round sends one item from each rank, which limits the memory that pickling takes.
    """
    if accelerator.num_processes == 1:
        return items
    is_main = accelerator.is_main_process
    received = items.copy() if is_main else []
    if is_main:
        items.clear()
    for _ in range(max(gather_objects(accelerator, len(items)))):
        arrivals: list[Any] | None = [None] * accelerator.num_processes if is_main else None
        dist.gather_object([_pickled(items.pop())] if items else [], arrivals, dst=0)
        received += [pickle.loads(item) for arrival in arrivals or () for item in arrival]
    return received


def copy_from_main(accelerator: Accelerator, tensors: Iterable[Tensor]) -> None:
    """Overwrite the tensors, in place, with those of rank 0."""
    if accelerator.num_processes > 1:
        for tensor in tensors:
            dense = tensor.detach().contiguous()
            dist.broadcast(dense, src=0)
            if not tensor.is_contiguous():
                tensor.detach().copy_(dense)


def on_main(accelerator: Accelerator, work: Callable[[], T]) -> T:
    """Run `work` on rank 0 while the others wait. Every rank returns its result, or raises its TrainerError."""
    outcome: Any
    if accelerator.is_main_process:
        try:
            outcome = work()
        except TrainerError as error:
            outcome = error
        if accelerator.num_processes > 1:
            broadcast_object_list([_pickled(outcome)])
    else:
        outcome = pickle.loads(broadcast_object_list([None])[0])
    if isinstance(outcome, TrainerError):
        raise outcome
    return outcome


def main_ranks_first(accelerator: Accelerator, work: Callable[[], T]) -> T:
    """Run `work` on rank 0, then on each other node's first rank, then on the rest, which can use what those cached.

    Each rank returns its own result. If any rank raises a TrainerError, every rank raises the first one.
    """
    later_turn = 1 if accelerator.is_local_main_process else 2
    own_turn = 0 if accelerator.is_main_process else later_turn
    for turn in range(3):
        failure = None
        try:
            if turn == own_turn:
                result = work()
        except TrainerError as error:
            failure = error
        with announcing_wait(f"Rank {accelerator.process_index} is waiting for another rank to index the data."):
            failures = gather_objects(accelerator, failure)
        for first_failure in filter(None, failures):
            raise first_failure
    return result


def check_same_on_all_ranks(accelerator: Accelerator, facts: Mapping[str, Any]) -> None:
    """Raise a UsageError if any rank's `facts` differ from those of rank 0."""
    (main_host, main), *others = gather_objects(accelerator, (socket.gethostname(), facts))
    for rank, (host, theirs) in enumerate(others, 1):
        differences = [
            f"{name} is {theirs.get(name)!s:.60} against {main.get(name)!s:.60}"
            for name in {**main, **theirs}
            if str(theirs.get(name)) != str(main.get(name))
        ]
        if differences:
            raise UsageError(
                f"Rank {rank} on {host} disagrees with rank 0 on {main_host}: {'; '.join(differences)}. "
                "Every node needs the same command, code and data."
            )


class _SharedTimeout:
    """One timeout for several groups. torch gives a new group its backend's default, and not its parent's."""

    def __init__(self) -> None:
        self.timeout = dist.default_pg_timeout
        self._groups: WeakSet[dist.ProcessGroup] = WeakSet()

    def extend_to(self, groups: Iterable[dist.ProcessGroup]) -> None:
        self._groups.update(groups)
        for group in self._groups:
            group.set_timeout(self.timeout)


shared_timeout = _SharedTimeout()


def set_timeout(accelerator: Accelerator, seconds: float) -> None:
    """From now on, a collective fails after waiting this long: in the default group, and in those that share it."""
    if accelerator.num_processes > 1:
        assert dist.group.WORLD
        shared_timeout.timeout = timedelta(seconds=seconds)
        shared_timeout.extend_to([dist.group.WORLD])


class SharedFlag:
    """Tells every rank, at most a step late, whether any rank has raised it. No host waits for a collective of its own.

    On a CPU, the flag is summed along with the next step's gradients. Reading that sum would make the host wait for a
    GPU, so there the hosts sum their flags over gloo, in the background.
    """

    def __init__(self, device: torch.device) -> None:
        self.is_raised = False
        self._is_sent_with_gradients = not is_asynchronous(device)
        self._was_raised_anywhere: bool | None = False
        self._count = np.zeros(1, np.int64)
        self._sending: dist.Work | None = None

    def send(self, is_raised: bool, group: dist.ProcessGroup) -> None:
        self.is_raised = is_raised
        self._was_raised_anywhere = None
        if not self._is_sent_with_gradients:
            self._count[0] = is_raised
            self._sending = dist.all_reduce(torch.from_numpy(self._count), group=group, async_op=True)

    def receive(self, count: Tensor | float) -> None:
        """For an update to call, with the sum of `is_raised` over the ranks."""
        if self._is_sent_with_gradients:
            self._was_raised_anywhere = bool(count)

    def may_be_raised(self) -> bool:
        """What the ranks sent last. After a step without an update that is unknown, and the answer is yes."""
        if self._sending:
            sending, self._sending = self._sending, None
            sending.wait()
            self._was_raised_anywhere = bool(self._count[0])
        return self._was_raised_anywhere is not False

    def lower(self) -> None:
        """Call it on every rank in place of `send`, when all have just learned what the flag stood for."""
        self.is_raised = False
        self._was_raised_anywhere = False
