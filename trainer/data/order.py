"""Which samples make up each micro-batch. It is all arithmetic on the seed and the step."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from trainer.core.errors import UsageError
from trainer.core.layout import Layout, check_micro_batch_count
from trainer.core.seeding import derive_seed

_WINDOW = 1 << 16


class Job(NamedTuple):
    """One batch to load: its samples, and the seed of everything random that is done to them."""

    seed: int
    indices: list[int]
    position: tuple[int, int] | None = None
    """In training, the step and the length of its phase."""
    number: int = 0
    """In a pass over a dataset, the batch's place in it."""
    is_padding: bool = False
    """Whether it only fills a step for which a batch sampler has too few batches left, and must not count."""
    samples_in_step: int | None = None
    """With a sampler, the size of the global batch that it is part of."""
    claim: str | None = None
    """For a dataset in shards, the name under which this pass has them fetched."""
    request: Any = None
    """For an iterable, what to read from it. Without one, `indices` are among its first samples."""
    samples: list[Any] | None = None
    """What has been read from an iterable, when the job is given to a `BatchDataset`."""


def check_enough_samples(name: str, samples: int, batch_size: int, layout: Layout) -> None:
    if samples < batch_size:
        raise UsageError(
            f"The {name} set has {samples} samples, fewer than one batch of {batch_size}. Lower --batch-size."
        )
    check_micro_batch_count(batch_size, layout.micro_batches, f"A {name} batch")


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
        check_enough_samples(name, samples, batch_size, layout)
        self.samples = samples
        self.batch_size = batch_size
        self.steps_per_epoch = samples // batch_size
        self._spans = {number: layout.span(batch_size, number) for number in layout.held}
        self._seed = derive_seed(seed, "stream", name)
        self._cumulative_weights = cumulative_weights
        self._repeats = repeats
        self._epoch = -1
        self._order = np.empty(0)
        self._window_start: int = 0

    def indices(self, step: int) -> list[int]:
        """The samples of the global batch of a step, counted from 0."""
        epoch, batch = divmod(step, self.steps_per_epoch)
        start = batch * self.batch_size
        if self._repeats == 1 and self._cumulative_weights is None:
            return self._shuffled(epoch)[start : start + self.batch_size].tolist()
        places = np.arange(start, start + self.batch_size)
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
        """The epoch's uniform draws from `start` to `stop`. Only a moving window of the draws is kept in memory."""
        if epoch != self._epoch or start < self._window_start:
            self._epoch = epoch
            self._random = self._generator(epoch)
            self._window_start = 0
            self._window = np.empty(0)
        while self._window_start + len(self._window) < stop:
            kept = self._window[start - self._window_start :]
            self._window_start += len(self._window) - len(kept)
            self._window = np.concatenate([kept, self._random.random_sample(min(self.samples, _WINDOW))])
        return self._window[start - self._window_start : stop - self._window_start]

    def jobs(self, steps: range) -> Iterator[Job]:
        """This rank's micro-batches of those steps, which run to the phase's end."""
        for step in steps:
            indices = self.indices(step)
            for number, span in self._spans.items():
                yield Job(derive_seed(self._seed, step, number), indices[span.start : span.stop], (step, steps.stop))


class FixedBatches:
    """For --overfit: a stream's first steps again and again, each with the same seeds and so the same augmentation."""

    def __init__(self, stream: Any, steps: int) -> None:
        self.batch_size = stream.batch_size
        self.steps_per_epoch = min(steps, stream.steps_per_epoch)
        self._indices = [stream.indices(step) for step in range(self.steps_per_epoch)]
        self._jobs = [list(stream.jobs(range(step, step + 1))) for step in range(self.steps_per_epoch)]

    def indices(self, step: int) -> list[int]:
        return self._indices[step % self.steps_per_epoch]

    def jobs(self, steps: range) -> Iterator[Job]:
        return (job._replace(position=None) for step in steps for job in self._jobs[step % self.steps_per_epoch])


@dataclass(frozen=True)
class _Pass(Sequence[Job]):
    """The jobs of one pass, made on demand, because lists of indices would take 36 bytes a sample."""

    samples: int
    layout: Layout
    seed: int

    def __len__(self) -> int:
        return len(self.layout.held)

    def __getitem__(self, place: Any) -> Any:
        number = self.layout.held[place]
        return Job(derive_seed(self.seed, number), list(self.layout.span(self.samples, number)), None, number)


def whole_pass(
    samples: int, batch_size: int, seed: int, ranks: int, rank: int, consecutive: bool = False
) -> Sequence[Job]:
    """This rank's share of one pass in order, with nothing padded or dropped.

    The batches are the same on any number of ranks, so a rank may get fewer than another, or none. Their sizes
    differ by at most one, which spares BatchNorm a last batch of a single sample.
    """
    return _Pass(samples, Layout(math.ceil(samples / batch_size), ranks, rank, consecutive), seed)


def trial_job(indices: Sequence[int], batch_size: int, seed: int) -> Job:
    """One batch from across those samples, so that it holds many classes even if the set is sorted."""
    return Job(seed, list(indices[:: max(1, len(indices) // batch_size)][:batch_size]))


def jobs_that_reveal_means(indices: Sequence[int], batch_size: int, seed: int) -> list[Job]:
    """Half a batch; the same with another seed; and a batch with each of those samples twice, whose sums double."""
    half = trial_job(indices, batch_size // 2, seed).indices
    return [Job(seed, half), Job(seed + 1, half), Job(seed, half * 2)]
