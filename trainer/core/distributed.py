"""Collectives that take the Accelerator. Every rank must call them, in the same order."""

import socket
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list, gather_object, recursively_apply
from torch import Tensor

from trainer.core.console import announcing_wait
from trainer.core.errors import TrainerError, UsageError

T = TypeVar("T")

_OPERATIONS = {
    "mean": dist.ReduceOp.SUM,
    "sum": dist.ReduceOp.SUM,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
}


def reduce(accelerator: Accelerator, values: Any, op: Literal["mean", "sum", "min", "max"] = "mean") -> Any:
    """Combine a tensor, a number or a nest of them over the ranks. Every rank gets the result.

    Ranks count equally in a mean; for one that is weighted by samples, use `Meters`.
    """
    # `accelerator.reduce` takes any name that it does not know for "sum".
    if op not in _OPERATIONS:
        raise UsageError(f"reduce has no operation {op!r}. Use one of {', '.join(_OPERATIONS)}.")

    def combine(value: Tensor | float) -> Tensor | float:
        if not isinstance(value, Tensor):
            numbers = gather_objects(accelerator, value)
            total = min(numbers) if op == "min" else max(numbers) if op == "max" else sum(numbers)
            return total / len(numbers) if op == "mean" else total
        result = value.detach().to(accelerator.device, memory_format=torch.contiguous_format, copy=True)
        if accelerator.num_processes > 1:
            dist.all_reduce(result, _OPERATIONS[op])
        return result / accelerator.num_processes if op == "mean" else result

    return recursively_apply(
        combine, values, test_type=lambda leaf: isinstance(leaf, Tensor | int | float), error_on_other_type=True
    )


def gather(accelerator: Accelerator, rows: Any) -> Any:
    """Join each rank's rows in rank order, for a tensor or a nest of them.

    Ranks may hold different numbers of rows, or none. Gradients flow back to the rank that gave the rows.
    """

    def join(mine: Tensor) -> Tensor:
        mine = torch.atleast_1d(mine).to(accelerator.device)
        if accelerator.num_processes == 1:
            return mine
        return _Gather.apply(mine, gather_objects(accelerator, len(mine)), accelerator.process_index)

    return recursively_apply(join, rows, error_on_other_type=True)


class _Gather(torch.autograd.Function):
    """`accelerator.gather` drops gradients, and hangs on unequal lengths."""

    @staticmethod
    def forward(ctx: Any, mine: Tensor, lengths: list[int], rank: int) -> Tensor:
        ctx.lengths, ctx.rank = lengths, rank
        padded = mine.new_zeros(max(lengths), *mine.shape[1:])
        padded[: len(mine)] = mine
        parts = [torch.empty_like(padded) for _ in lengths]
        dist.all_gather(parts, padded)
        return torch.cat([part[:length] for part, length in zip(parts, lengths, strict=True)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total.split(ctx.lengths)[ctx.rank], None, None


def rank_group(accelerator: Accelerator, size: int) -> dist.ProcessGroup | None:
    """This rank's group of `size` consecutive ranks; None, which torch takes for all, if that is all of them."""
    if accelerator.num_processes % size:
        raise UsageError(f"{accelerator.num_processes} rank(s) cannot be split into groups of {size}.")
    return None if size == accelerator.num_processes else dist.new_subgroups(size)[0]


def gather_objects(accelerator: Accelerator, value: T) -> list[T]:
    """Each rank's value, in rank order."""
    return gather_object([value]) if accelerator.num_processes > 1 else [value]


def barrier(accelerator: Accelerator) -> None:
    """Before 1.16, Accelerate's own names a device, which CPU ranks on a Mac do not have."""
    gather_objects(accelerator, None)


def gather_on_main(accelerator: Accelerator, parcels: list[T]) -> list[T]:
    """All ranks' parcels on the main rank, and none on the others. The list that is given is emptied.

    They travel one from each rank at a time, so pickling never holds more than that.
    """
    if accelerator.num_processes == 1:
        return parcels
    is_main = accelerator.is_main_process
    received = parcels.copy() if is_main else []
    if is_main:
        parcels.clear()
    for _ in range(max(gather_objects(accelerator, len(parcels)))):
        arrivals: list[Any] | None = [None] * accelerator.num_processes if is_main else None
        dist.gather_object([parcels.pop()] if parcels else [], arrivals, dst=0)
        received += [parcel for arrival in arrivals or () for parcel in arrival]
    return received


def copy_from_main(accelerator: Accelerator, tensors: Iterable[Tensor]) -> None:
    """Overwrite the tensors, in place, with the main rank's."""
    if accelerator.num_processes > 1:
        for tensor in tensors:
            dense = tensor.detach().contiguous()
            dist.broadcast(dense, src=0)
            tensor.detach().copy_(dense)


def on_main(accelerator: Accelerator, work: Callable[[], T]) -> T:
    """Do the work on the main rank while the others wait. All get its result, or its refusal."""
    outcome: list[Any] = [None]
    if accelerator.is_main_process:
        try:
            outcome[0] = work()
        except TrainerError as error:
            outcome[0] = error
    if accelerator.num_processes > 1:
        broadcast_object_list(outcome)
    if isinstance(outcome[0], TrainerError):
        raise outcome[0]
    return outcome[0]


def main_ranks_first(accelerator: Accelerator, work: Callable[[], T]) -> T:
    """Do the work on the main rank, then on each other node's first, then on the rest, which find what those cached.

    Each rank gets its own result; all get the first refusal.
    """
    mine = 0 if accelerator.is_main_process else 1 if accelerator.is_local_main_process else 2
    for turn in range(3):
        refusal = None
        try:
            if turn == mine:
                result = work()
        except TrainerError as error:
            refusal = error
        with announcing_wait(f"Rank {accelerator.process_index} is waiting for another to find the data."):
            refusals = gather_objects(accelerator, refusal)
        for theirs in filter(None, refusals):
            raise theirs
    return result


def check_same_on_all_ranks(accelerator: Accelerator, facts: Mapping[str, Any]) -> None:
    """Refuse to go on if any rank has other facts than the main one."""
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
                "Every node needs the same command, code and data, and one shared --output."
            )


def set_timeout(accelerator: Accelerator, seconds: float) -> None:
    """From now on, a collective fails after waiting this long."""
    if accelerator.num_processes > 1:
        assert dist.group.WORLD
        dist.group.WORLD.set_timeout(timedelta(seconds=seconds))
