"""The training data of one phase: each step's micro-batches, from one set or several."""

import math
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import chain, cycle, islice
from time import perf_counter
from typing import Any

from trainer.core.errors import UsageError, explaining_size_errors
from trainer.core.launch import watchdog
from trainer.core.launch.lifetime import local_ranks
from trainer.core.layout import Layout
from trainer.data.loader import Fetched, Loader, Loaders
from trainer.data.order import FixedBatches, Job, Stream
from trainer.data.prefetching import check_cache_size
from trainer.data.shards import SHUFFLE_ONCE
from trainer.data.sources.iterated import IterableStream
from trainer.data.sources.lanes import LaneStream
from trainer.data.sources.sampled import SampledStream


class Streams:
    """Several sets are read in step with each other."""

    def __init__(
        self,
        loaders: Loaders,
        batch_size: int,
        layout: Layout,
        seed: int,
        may_pad: bool = True,
        warn: Callable[[str], None] = warnings.warn,
        fixed_steps: int | None = None,
        steps: int | None = None,
        as_in_1_1: bool = False,
    ) -> None:
        """Unless the first stream `may_pad`, a batch sampler's last batches are dropped if they do not fill a step.

        `steps` is the phase's length, if that is given in steps. A run that release 1.1 began reads shards `as_in_1_1`.
        """
        self.iterables: dict[str, IterableStream] = {}
        self._loaders = loaders
        self._orders: dict[str, Stream | LaneStream | IterableStream | SampledStream | FixedBatches] = {}
        for name, loader in loaders.items():
            size = loader.batch_size or layout.micro_batches * (loader.sampled_batch_size or 0) or batch_size
            if loader.sampling:
                pads = may_pad and not self._orders
                self._orders[name] = SampledStream(name, loader.sampling, size, layout, seed, pads, warn)
            elif loader.iterable:
                if fixed_steps:
                    raise UsageError(f"--overfit needs a dataset with indices, and {name} is an iterable. Give a list.")
                order = IterableStream(name, loader.iterable, size, layout, seed, steps)
                self._orders[name] = self.iterables[name] = order
            else:
                self._orders[name] = order_of(name, loader, size, layout, seed, as_in_1_1)
            if fixed_steps:
                self._orders[name] = FixedBatches(self._orders[name], fixed_steps)
        # The first stream decides the length of an epoch, and the size that a batch is said to have.
        first = next(iter(self._orders.values()))
        self.steps_per_epoch = first.steps_per_epoch
        self.has_epochs = getattr(first, "has_epochs", True)
        self.batch_size = first.batch_size
        self.samples_in_step = self.batch_size
        """Of the first stream on all ranks, in the step that was loaded last."""
        self.step_costs = next(iter(loaders.values())).step_costs
        may_drop = layout.ranks > 1 and any(loader.may_drop_samples for loader in loaders.values())
        self.may_leave_ranks_empty = may_drop or getattr(first, "may_pad", False)
        """Whether a micro-batch may only pad a step, or may have no sample that can be read."""
        self.layout = layout
        self.held = layout.held
        """The numbers of this rank's micro-batches."""
        self.seconds_waited = 0.0
        """How long the host has waited for batches so far."""

    @contextmanager
    def batches(self, steps: range) -> Iterator[Iterator[tuple[list[Any], list[int]]]]:
        """For each step, this rank's micro-batches and their sizes. With several streams, each is a dict by name."""
        for loader in self._loaders.values():  # All of the next step's micro-batches load while this one computes.
            loader.prefetch_at_least(len(self.held))
        with ExitStack() as stack:
            largest = self.layout.largest(self.batch_size)
            stack.enter_context(explaining_size_errors("a micro-batch", largest, "--micro-batch-size"))
            sources = [stack.enter_context(closing(self._load(name, steps))) for name in self._loaders]
            together = (_by_name(self._loaders, fetched) for fetched in zip(*sources, strict=True))
            source = together if len(sources) > 1 else sources[0]
            yield (self._next_step(source) for _ in steps)

    def _load(self, name: str, steps: range) -> Generator[Fetched, None, None]:
        jobs = self._orders[name].jobs(steps)
        return self._load_iterable(name, jobs) if name in self.iterables else self._loaders[name].load(jobs)

    def _load_iterable(self, name: str, jobs: Iterator[Job]) -> Generator[Fetched, None, None]:
        """The workers read ahead, so a position counts only when its batch is taken."""
        stream = self.iterables[name]
        with closing(self._loaders[name].load(jobs, readers=stream.readers)) as batches:
            with watchdog.paused():  # A replay may take long.
                first = list(islice(batches, len(self.held)))
            for number, fetched in zip(cycle(self.held), chain(first, batches)):
                if fetched.position:
                    stream.note_position(number, fetched.position)
                yield fetched

    def describe_iterables(self) -> Iterator[tuple[str, str | None]]:
        """For each, how it is read, and a warning if that loses a promise."""
        for name, stream in self.iterables.items():
            line, warning = stream.describe()
            loader = self._loaders[name]
            if (used := loader.workers_for(stream.readers)) < loader.workers:
                line += f". It uses {used} of the {loader.workers} workers, as a lane is read by one process"
            yield line, warning

    def _next_step(self, source: Iterator[Fetched]) -> tuple[list[Any], list[int]]:
        began = perf_counter()
        fetched = list(islice(source, len(self.held)))
        self.seconds_waited += perf_counter() - began
        self.samples_in_step = fetched[0].samples_in_step or self.batch_size
        return [each.batch for each in fetched], [each.samples for each in fetched]

    def first_jobs(self, steps: range) -> dict[str, Job]:
        """Each stream's first micro-batch on this rank."""
        jobs = {name: next(order.jobs(steps)) for name, order in self._orders.items()}
        for name in self.iterables:  # Reading must not begin yet, so these are its first samples.
            jobs[name] = Job(jobs[name].seed, list(self._loaders[name].indices[: len(jobs[name].indices)]))
        return jobs

    def first_epoch_as_a_set(self) -> Loader:
        """The first stream's very micro-batches, to be evaluated on. The layout must be that of a single rank."""
        name, order = next(iter(self._orders.items()))
        jobs = order.jobs(range(self.steps_per_epoch))
        return self._loaders[name].with_only([Job(job.seed, job.indices) for job in jobs if not job.is_padding])

    def indices(self, step: int) -> dict[str, list[int]]:
        """Each stream's global batch."""
        return {name: order.indices(step) for name, order in self._orders.items()}

    def sample_names(self, step: int) -> dict[str, list[str]]:
        """The same by file name, if a dataset has a `sample_name`."""
        return {
            name: list(map(getattr(self._loaders[name].dataset, "sample_name", str), indices))
            for name, indices in self.indices(step).items()
        }


def order_of(
    name: str, loader: Loader, batch_size: int, layout: Layout, seed: int, as_in_1_1: bool = False
) -> Stream | LaneStream:
    """The order of a loader that has no sampler of its own."""
    if not loader.shards:
        return Stream(name, len(loader.dataset), batch_size, layout, seed, loader.cumulative_weights, loader.repeats)
    if not as_in_1_1 and not loader.shards.leaves_fair_hold_out:
        raise UsageError(
            f"{loader.shards.place} has no validation split, and its labels are not evenly spread, so its last images "
            "would not be a representative hold-out. Add shards with val in their names, set --val-fraction 0, or "
            f"{SHUFFLE_ONCE}"
        )
    order = LaneStream(name, loader.shards, batch_size, layout, seed, loader.repeats, as_in_1_1)
    lanes_on_node = min(layout.micro_batches, math.ceil(layout.micro_batches / layout.ranks) * local_ranks())
    check_cache_size(loader.shards, order.shards_in_use(lanes_on_node), order.is_shuffled)
    loader.shards_in_use = order.shards_in_use(len(layout.held))
    return order


def _by_name(names: Iterable[str], fetched: Sequence[Fetched]) -> Fetched:
    """A micro-batch that has lost all of a stream's samples cannot be computed on."""
    batch = {name: each.batch for name, each in zip(names, fetched, strict=True)}
    samples = fetched[0].samples if all(each.samples for each in fetched) else 0
    return Fetched(batch, samples, samples_in_step=fetched[0].samples_in_step)
