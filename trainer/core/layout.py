"""How a global batch is cut into micro-batches, and which rank holds each one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from trainer.core.errors import UsageError


class MicroBatch(NamedTuple):
    """One loaded batch of a step, or of a pass over a dataset."""

    number: int
    """Its place among the batches of all ranks, counted from 0."""
    seed: int
    samples: int
    batch: Any
    indices: Sequence[int] = ()
    """The dataset indices of its samples."""
    continues: bool = False
    """In an evaluation, whether each row continues that row of the batch before."""
    carry: dict[str, Any] | None = None
    """In an evaluation, what the function that drew it has left in `self.carry`."""


@dataclass(frozen=True)
class Layout:
    """How every global batch is cut into micro-batches, and how the ranks share them."""

    micro_batches: int
    ranks: int
    rank: int
    consecutive: bool = False
    """Whether each rank holds a block of micro-batches, as --bitwise needs. Otherwise they are dealt out in turn."""

    @property
    def held(self) -> range:
        """The numbers of this rank's micro-batches. Micro-batch 0 is always rank 0's."""
        return self.held_by(self.rank)

    def held_by(self, rank: int) -> range:
        if self.consecutive:
            return _share(self.micro_batches, self.ranks, rank)
        return range(rank, self.micro_batches, self.ranks)

    def span(self, batch_size: int, number: int) -> range:
        """The positions of one micro-batch's samples in the global batch."""
        return _share(batch_size, self.micro_batches, number)

    def largest(self, batch_size: int) -> int:
        return len(self.span(batch_size, 0))


def _share(total: int, shares: int, number: int) -> range:
    """One of consecutive shares whose sizes differ by at most one, with the larger ones first."""
    size, extra = divmod(total, shares)
    start = number * size + min(number, extra)
    return range(start, start + size + (number < extra))


def count_micro_batches(batch_size: int, micro_batch_size: int | None, accumulation: int | None, ranks: int) -> int:
    by_ranks = ranks * (accumulation or 1)
    if micro_batch_size is None:
        return by_ranks
    count = math.ceil(batch_size / micro_batch_size)
    if accumulation is not None and count != by_ranks:
        raise UsageError(
            f"--micro-batch-size {micro_batch_size} cuts the batch of {batch_size} into {count}, but "
            f"--grad-accum-steps {accumulation} on {ranks} rank(s) cuts it into {by_ranks}. Give only one of them."
        )
    return count


def check_micro_batch_count(batch_size: int, micro_batches: int, what: str) -> None:
    if batch_size < micro_batches:
        raise UsageError(
            f"{what} of {batch_size} cannot be cut into {micro_batches} micro-batches. "
            "Raise --batch-size, or use fewer ranks or --grad-accum-steps."
        )
