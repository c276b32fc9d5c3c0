"""Which samples make up each micro-batch, and which rank holds it. All of it is arithmetic on the step."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from trainer.core.errors import UsageError
from trainer.core.seeding import derive_seed

_WINDOW = 1 << 16


class Job(NamedTuple):
    """One batch to load: its samples, and the seed of everything random that is done to them."""

    seed: int
    indices: list[int]
    position: tuple[int, int] | None = None
    """In training, the step and the length of its phase."""


class Part(NamedTuple):
    """One loaded batch of a step or a pass."""

    place: int
    """Sorts the batches of all ranks."""
    seed: int
    samples: int
    batch: Any
    indices: Sequence[int] = ()
    """Of its samples in the dataset."""


@dataclass(frozen=True)
class Layout:
    """How every global batch is cut into micro-batches, and how the ranks share them."""

    micro_batches: int
    ranks: int
    rank: int

    @property
    def held(self) -> range:
        """The numbers of this rank's micro-batches. Micro-batch 0 is always the main rank's."""
        return range(self.rank, self.micro_batches, self.ranks)

    def span(self, batch_size: int, number: int) -> range:
        """The places in the global batch of one micro-batch. Their sizes differ by at most one."""
        size, extra = divmod(batch_size, self.micro_batches)
        start = number * size + min(number, extra)
        return range(start, start + size + (number < extra))

    def largest(self, batch_size: int) -> int:
        return len(self.span(batch_size, 0))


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


def check_cut(batch_size: int, micro_batches: int, what: str) -> None:
    if batch_size < micro_batches:
        raise UsageError(
            f"{what} of {batch_size} cannot be cut into {micro_batches} micro-batches. "
            "Raise --batch-size, or use fewer ranks or --grad-accum-steps."
        )


class Stream:
    """The order in which training visits a dataset: shuffled anew each epoch, the remainder dropped."""

    def __init__(
        self,
        name: str,
        samples: int,
        batch_size: int,
        layout: Layout,
        seed: int,
        cumulative_weights: np.ndarray | None = None,
        repeats: int = 1,
    ) -> None:
        """`cumulative_weights` rise to 1. With them, samples are drawn with replacement."""
        if samples < batch_size:
            raise UsageError(
                f"The {name} set has {samples} samples, fewer than one batch of {batch_size}. Lower --batch-size."
            )
        check_cut(batch_size, layout.micro_batches, f"A {name} batch")
        self.samples, self.batch_size, self.layout = samples, batch_size, layout
        self.steps_per_epoch, self._repeats = samples // batch_size, repeats
        self._seed, self._cumulative_weights = derive_seed(seed, "stream", name), cumulative_weights
        self._epoch, self._order = -1, np.empty(0)
        self._window_start: int = 0

    def indices(self, step: int) -> list[int]:
        """The samples of the global batch of a step, counted from 0."""
        epoch, batch = divmod(step, self.steps_per_epoch)
        places = np.arange(batch * self.batch_size, (batch + 1) * self.batch_size)
        # First copies first, so that the copies of a sample fall in different micro-batches.
        draws = places[np.argsort(places % self._repeats, kind="stable")] // self._repeats
        if self._cumulative_weights is None:
            return self._shuffled(epoch)[draws].tolist()
        uniform = self._uniform(epoch, draws.min(), draws.max() + 1)[draws - draws.min()]
        return self._cumulative_weights.searchsorted(uniform, side="right").tolist()

    def _generator(self, epoch: int) -> np.random.RandomState:
        # numpy keeps RandomState's sequence the same in every version, which it does not for Generator.
        return np.random.RandomState(derive_seed(self._seed, "order", epoch) >> 31)

    def _shuffled(self, epoch: int) -> np.ndarray:
        if epoch != self._epoch:
            self._order = np.empty(0)  # Two epochs' orders are never in memory together.
            self._order = np.arange(self.samples, dtype=np.min_scalar_type(self.samples))
            self._generator(epoch).shuffle(self._order)
            self._epoch = epoch
        return self._order

    def _uniform(self, epoch: int, start: int, stop: int) -> np.ndarray:
        """Those of the epoch's uniform draws. Only a window of them is held, which moves on as the steps do."""
        if epoch != self._epoch or start < self._window_start:
            self._epoch, self._random = epoch, self._generator(epoch)
            self._window_start, self._window = 0, np.empty(0)
        while self._window_start + len(self._window) < stop:
            kept = self._window[start - self._window_start :]
            self._window_start += len(self._window) - len(kept)
            self._window = np.concatenate([kept, self._random.random_sample(min(self.samples, _WINDOW))])
        return self._window[start - self._window_start : stop - self._window_start]

    def jobs(self, steps: range) -> Iterator[Job]:
        """This rank's micro-batches of those steps, which run to the phase's end."""
        spans = [(number, self.layout.span(self.batch_size, number)) for number in self.layout.held]
        for step in steps:
            indices = self.indices(step)
            for number, span in spans:
                yield Job(derive_seed(self._seed, step, number), indices[span.start : span.stop], (step, steps.stop))


@dataclass(frozen=True)
class _Pass(Sequence[Job]):
    """Makes each job when it is asked for: as lists of numbers, they would take 36 bytes a sample."""

    samples: int
    layout: Layout
    seed: int

    def __len__(self) -> int:
        return len(self.layout.held)

    def __getitem__(self, place: Any) -> Any:
        number = self.layout.held[place]
        return Job(derive_seed(self.seed, number), list(self.layout.span(self.samples, number)))


def whole_pass(samples: int, batch_size: int, seed: int, ranks: int, rank: int) -> Sequence[Job]:
    """This rank's share of one pass in order, with nothing padded or dropped.

    The batches are the same on any number of ranks, so a rank may get fewer than another, or none. Their sizes
    differ by at most one, which spares BatchNorm a last batch of a single sample.
    """
    return _Pass(samples, Layout(math.ceil(samples / batch_size), ranks, rank), seed)
