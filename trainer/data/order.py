"""Which samples make up each micro-batch. It is all arithmetic on the seed and the step."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from trainer.core.errors import TrainerError, UsageError
from trainer.core.layout import Layout
from trainer.core.seeding import derive_seed


class Job(NamedTuple):
    """One batch to load: its samples, and the seed of everything random that is done to them."""

    seed: int
    indices: list[int]
    position: tuple[int, int] | None = None
    """In training, the step and the length of its phase."""
    number: int = 0
    """The batch's place in its pass over a dataset, or in its step."""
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
    continues: bool = False
    """In a pass over a contiguous dataset, whether each row continues that row of the batch before."""


class Fetched(NamedTuple):
    batch: Any
    samples: int
    dropped: Sequence[TrainerError] = ()
    """Why each sample that could not be read was left out."""
    kept: Sequence[int] = ()
    """If they are not the job's, as when some were dropped, the index of each sample."""
    samples_in_step: int | None = None
    position: dict[str, Any] | None = None
    """For an iterable, that of the reader which gave the batch."""
    carry: dict[str, Any] | None = None
    """In an evaluation, what the function that drew it has left in `self.carry`."""


class OrderSettings(NamedTuple):
    """All that decides the order of one stream in one phase, beside its source."""

    batch_size: int
    layout: Layout
    phase_seed: int
    name: str = "train"
    steps: int | None = None
    """The phase's length, if that is given in steps."""
    fixed_steps: int | None = None
    """With --overfit, how many steps are repeated."""
    may_pad: bool = True
    """If not, a batch sampler's last batches are dropped when they do not fill a step."""
    as_in_1_1: bool = False
    """A run that release 1.1 began keeps its order, which opens 16 shards however many classes are sorted."""
    warn: Callable[[str], None] = warnings.warn

    @property
    def seed(self) -> int:
        return derive_seed(self.phase_seed, "stream", self.name)

    def steps_in(self, samples: int) -> int:
        if samples < self.batch_size:
            raise UsageError(
                f"The {self.name} set has {samples} samples, fewer than one batch of {self.batch_size}. "
                "Lower --batch-size."
            )
        return samples // self.batch_size


class Order(Protocol):
    """How training visits a source in one phase. The defaults suit an order that follows from the step alone."""

    batch_size: int
    steps_per_epoch: int
    has_epochs: bool = True
    may_pad: bool = False
    """Whether a micro-batch may only fill its step."""
    is_contiguous: bool = False
    readers: int = 1
    """How many readers of an iterable the jobs go to in turn."""
    positions: dict[int, dict[str, Any]] | None = None
    """For a checkpoint, where each of those is, by the first micro-batch that it reads."""
    has_other_samples: bool = False
    """Whether a reader that has resumed did not find the samples that were trained on."""

    def indices(self, step: int) -> list[int]:
        """The samples of the global batch of a step, counted from 0."""

    def jobs(self, steps: range) -> Iterator[Job]:
        """This rank's micro-batches of those steps, which run to the phase's end."""

    def first_job(self, steps: range) -> Job:
        """For a trial, which must leave the source as it is."""
        return next(self.jobs(steps))

    def taking(self, batches: Iterator[Fetched]) -> Iterator[Fetched]:
        """The batches of `jobs`, as training takes them."""
        return batches

    def describe(self, workers: int) -> Iterable[tuple[str, str | None]]:
        """If it is not plain how the source is read: a line on that, and a warning if it loses a promise."""
        return ()


class CutOrder(Order):
    """Each step has a list of `indices`, which is cut into its micro-batches."""

    def __init__(self, settings: OrderSettings) -> None:
        self.batch_size = settings.batch_size
        self._spans = {number: settings.layout.span(self.batch_size, number) for number in settings.layout.held}
        self._seed = settings.seed

    def jobs(self, steps: range) -> Iterator[Job]:
        for step in steps:
            indices = self.indices(step)
            for number, span in self._spans.items():
                seed = derive_seed(self._seed, step, number)
                yield Job(seed, indices[span.start : span.stop], (step, steps.stop), number)


class FixedBatches(Order):
    """For --overfit: a stream's first steps again and again, each with the same seeds and so the same augmentation."""

    def __init__(self, stream: Order, steps: int) -> None:
        self.batch_size = stream.batch_size
        self.is_contiguous = stream.is_contiguous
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
