"""A user's iterable dataset: finding out what it allows, and dividing it among the micro-batches."""

import copy
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import chain, count, cycle, islice
from typing import Any, Self

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from trainer.core.containers import attributes_of, named_leaves
from trainer.core.errors import UsageError
from trainer.core.seeding import CPU, derive_seed, keep_generators
from trainer.data.fetching import Fetcher
from trainer.data.generators import find_generators, search
from trainer.data.order import Fetched, Job, Order, OrderSettings
from trainer.data.sources.iterable_readers import Lane, OneShot, Reader, Request, Route, digest_of, has_state
from trainer.data.sources.library_streams import ends_with_shortest_source, picks_by_position
from trainer.data.sources.source import Gather, Source
from trainer.launch import watchdog

_FIRST_SAMPLES = 64
_STATE_TRIAL = (7, 5)  # samples in a step, and steps
_STORABLE = bool, int, float, str, type(None), Tensor, np.ndarray, np.generic


def is_map_style(dataset: Any) -> bool:
    return hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")


def is_iterable(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or (not is_map_style(dataset) and hasattr(dataset, "__iter__"))


def is_one_shot(iterable: Any) -> bool:
    return isinstance(iterable, Iterator) and not isinstance(iterable, IterableDataset)


def first_samples(iterable: Any, size: int, lane: Lane | None = None) -> list[Any]:
    with keep_generators(CPU):
        return Reader(iterable, Route(lane or Lane(), 0, ((0, size),), is_endless=False)).read(0, 0)


class Iterated(Source):
    has_indices = has_random_access = False

    def __init__(self, dataset: Any, iterable: Any, batch_size: int | None, is_batched: bool) -> None:
        """`batch_size` is that of the DataLoader which it came in, if any."""
        holders = {name: value for name, value in attributes_of(iterable).items() if not callable(value)}
        if not is_batched and any(search(holders, DataLoader)):
            raise UsageError(
                f"{type(iterable).__name__} holds a DataLoader, whose batches would be taken for samples and batched "
                "again. Give the dataset inside it; or, to keep its batches, give DataLoader(data, batch_size=None)."
            )
        self.is_one_shot = is_one_shot(iterable)
        self.iterable: Any = OneShot(iterable) if self.is_one_shot else iterable
        self._first: list[Any] = []  # Its first samples, on which the checks before training are made.
        super().__init__(dataset, _IterableFetcher(dataset, self.iterable, self._first))
        self._batch_size = batch_size
        self._fingerprint: str | None = None
        self.is_repeatable = self.differs_by_rank = self._was_examined = False
        self.division = cache(self._divide)
        """For that many micro-batches, what splits it into as many lanes, if anything does; and how to resume it."""

    def order(self, settings: OrderSettings) -> Order:
        if settings.fixed_steps:
            raise UsageError(
                f"--overfit needs a dataset with indices, and {settings.name} is an iterable. Give a list."
            )
        return IteratedOrder(self, settings)

    @property
    def sampled_batch_size(self) -> int | None:
        return self._batch_size

    @property
    def indices(self) -> Sequence[int]:
        return range(len(self._first))

    def workers_for(self, workers: int, readers: int) -> int:
        """DataLoader gives jobs to its workers in turn, and each reader must stay with one of them."""
        return max((used for used in range(1, workers + 1) if readers % used == 0), default=0)

    def fingerprints(self, name: str, is_trained_on: bool) -> dict[str, Any]:
        return {f"{name} stream": self._fingerprint} if self._fingerprint else {}

    def examine(self, name: str, gather: Gather, is_evaluated: bool) -> None:
        """Read its beginning twice, and compare the ranks'."""
        if not self._was_examined:
            self._was_examined = True
            peek = self.iterable.peek if self.is_one_shot else lambda size: first_samples(self.iterable, size)
            try:
                self._first[:] = peek(_FIRST_SAMPLES)
            except ValueError as error:
                if "nodesplitter" not in str(error):
                    raise
                raise UsageError(
                    "The Trainer divides a WebDataset among the ranks. Give it nodesplitter=None."
                ) from error
            digests = gather((digest_of(self._first), digest_of(peek(_FIRST_SAMPLES))))
            self.is_repeatable = all(first == again for first, again in digests) and not _lacks_a_seed(self.iterable)
            self.differs_by_rank = len({first for first, _ in digests}) > 1
            self.is_same_everywhere = self.is_repeatable and not (self.differs_by_rank or self.is_one_shot)
            if self.is_repeatable and not self.is_one_shot:
                self._fingerprint = digest_of(digests) if self.differs_by_rank else digests[0][0]
            if all(first == digest_of([]) for first, _ in digests):
                raise UsageError(f"The {name} set is empty.")
        if is_evaluated and self.is_one_shot:
            raise UsageError(
                f"The {name} set is an iterator, which can be read only once. Give a list, or an object with __iter__."
            )
        if is_evaluated and not self.is_repeatable:
            raise UsageError(
                f"The {name} set gives other samples each time that it is read, so an evaluation cannot count each "
                "once. Have its __iter__ start anew, with no shuffling or with a seed."
            )

    def whole_pass(self, batch_size: int, seed: int, ranks: int, rank: int, consecutive: bool) -> Iterator[Job]:
        """Without end: the loader stops at the first empty batch. Each rank reads it all, and keeps its own batches."""
        route = Route(Lane(), seed, ((0, batch_size),), is_endless=False)
        for turn, number in enumerate(count(rank, ranks)):
            indices = list(range(number * batch_size, (number + 1) * batch_size))
            request = Request(route, turn if self.differs_by_rank else number, 0)
            yield Job(derive_seed(seed, number), indices, None, number, request=request)

    def _divide(self, lanes: int) -> tuple[Any, Any]:
        split_by = None if lanes == 1 or self.is_one_shot or self.differs_by_rank else self._way_to_split(lanes)
        if not self.is_repeatable:
            return split_by, None
        is_exact = has_state(self.iterable) and self._has_exact_state(Lane(split_by, 0, lanes if split_by else 1))
        return split_by, "state" if is_exact else "replay"

    def _way_to_split(self, lanes: int) -> Any:
        iterable = self.iterable
        if picks_by_position(iterable) or ends_with_shortest_source(iterable):
            return None
        if callable(getattr(iterable, "shard", None)):
            return "shard" if getattr(iterable, "num_shards", lanes) >= lanes else None
        if not (self.is_repeatable and isinstance(iterable, IterableDataset)):
            return None
        try:
            beginnings = [first_samples(iterable, 8, Lane("worker", number, lanes)) for number in range(lanes)]
        except Exception:  # It has been read whole already, so it only has too few files for that many workers.
            return None
        return "worker" if all(beginnings) and len(set(map(digest_of, beginnings))) == lanes else None

    def _has_exact_state(self, lane: Lane) -> bool:
        """A state often leaves out a shuffling buffer, or text that waits to be packed."""
        size, steps = _STATE_TRIAL
        route = Route(lane, 0, ((0, size),), resumes_by="state")
        with keep_generators(CPU), _without_log_warnings():
            reader, read = Reader(self.iterable, route), []
            for step in range(steps):
                read.append((digest_of(reader.read(step, 0)), reader.position))
            for step in 1, steps - 2:
                if not all(isinstance(leaf, _STORABLE) for _, leaf in named_leaves(read[step][1], "")):
                    return False
                resumed = Reader(self.iterable, route)
                if not resumed.load(read[step][1]) or digest_of(resumed.read(step + 1, 0)) != read[step + 1][0]:
                    return False
        return True


@contextmanager
def _without_log_warnings() -> Iterator[None]:
    """`datasets` warns when a state is loaded that lacks its buffer, which is what the trial is there to find."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


def _lacks_a_seed(iterable: Any) -> bool:
    """A stream that was shuffled without one repeats itself within this process, and not in the next."""
    generators = find_generators({"iterable": iterable}) if has_state(iterable) else []
    sequences = (getattr(getattr(each, "bit_generator", None), "seed_seq", None) for _, each in generators)
    return any(isinstance(entropy := getattr(each, "entropy", None), int) and entropy >= 2**64 for each in sequences)


class _IterableFetcher(Fetcher):
    def __init__(self, dataset: Any, iterable: Any, first: list[Any]) -> None:
        super().__init__(dataset)
        self._iterable, self._first = iterable, first
        self._random_dataset = None  # A reader seeds the generators of its own copy.
        self._readers: dict[Route, Reader] = {}

    def for_new_pass(self) -> Self:
        fetcher: Self = copy.copy(self)
        fetcher._readers = {}
        return fetcher

    def fetch(self, job: Job) -> Fetched:
        samples, position = self._read(job)
        if not samples:
            return Fetched(None, 0)
        job = job._replace(indices=job.indices[: len(samples)], samples=samples)
        return super().fetch(job)._replace(position=position)

    def _read(self, job: Job) -> tuple[list[Any], dict[str, Any] | None]:
        if (request := job.request) is None:
            return copy.deepcopy([self._first[index] for index in job.indices]), None
        if (reader := self._readers.get(request.route)) is None:
            reader = self._readers[request.route] = Reader(self._iterable, request.route)
            if request.resume_at[0]:
                reader.resume_at(*request.resume_at)
        samples = reader.read(request.step, request.number)
        return samples, reader.position | ({"has other samples": True} if reader.has_other_samples else {})


class IteratedOrder(Order):
    """A lane that has ended begins again. Without a `__len__`, the whole phase is one epoch."""

    positions: dict[int, dict[str, Any]]

    def __init__(self, source: Iterated, settings: OrderSettings) -> None:
        batch_size = self.batch_size = settings.batch_size
        layout = self._layout = settings.layout
        self.has_epochs = hasattr(source.iterable, "__len__") and not source.differs_by_rank
        self.steps_per_epoch = max(1, len(source.iterable) // batch_size) if self.has_epochs else settings.steps or 0
        self.positions = {}
        self._source, self._name, self._seed = source, settings.name, settings.seed
        lanes = layout.micro_batches
        self._split_by, self._resumes_by = source.division(lanes)
        self._routes = {}
        for number in layout.held:
            read = [number] if self._split_by else layout.held if source.differs_by_rank else range(lanes)
            sizes = tuple((each, len(layout.span(batch_size, each))) for each in read)
            lane = Lane(self._split_by, number, lanes) if self._split_by else Lane()
            self._routes[number] = Route(lane, self._seed, sizes, resumes_by=self._resumes_by)
        self.readers = len(set(self._routes.values()))

    def jobs(self, steps: range) -> Iterator[Job]:
        saved = dict(self.positions)
        for step in steps:
            for number, route in self._routes.items():
                request = Request(route, step, number, (steps.start, saved.get(route.micro_batches[0][0])))
                indices = list(range(len(self._layout.span(self.batch_size, number))))
                yield Job(derive_seed(self._seed, step, number), indices, (step, steps.stop), request=request)

    def indices(self, step: int) -> list[int]:
        return list(range(step * self.batch_size, (step + 1) * self.batch_size))

    def first_job(self, steps: range) -> Job:
        job = next(self.jobs(steps))  # Reading must not begin yet, so it gets the first samples.
        return Job(job.seed, list(self._source.indices[: len(job.indices)]))

    def taking(self, batches: Iterator[Fetched]) -> Iterator[Fetched]:
        """The workers read ahead, so a position counts only when its batch is taken."""
        with watchdog.paused():  # A replay may take long.
            first = list(islice(batches, len(self._routes)))
        for route, fetched in zip(cycle(self._routes.values()), chain(first, batches)):
            if fetched.position:
                self.has_other_samples |= fetched.position.pop("has other samples", False)
                self.positions[route.micro_batches[0][0]] = fetched.position
            yield fetched

    def describe(self, workers: int) -> Iterator[tuple[str, str | None]]:
        source, name, lanes = self._source, self._name, self._layout.micro_batches
        if self._split_by:
            how = (
                f"in {lanes} lanes, by its {'shard method' if self._split_by == 'shard' else 'use of get_worker_info'}"
            )
        elif source.differs_by_rank:
            how = "as each rank gives it"
        else:
            how = "whole" + (" by every rank, which keeps its own micro-batches" if self._layout.ranks > 1 else "")
        resuming = {
            "state": "resumed by its state_dict",
            "replay": "resumed by replay: the earlier steps' samples are read again",
            None: "begun again on resuming",
        }
        loss = None
        if not source.is_repeatable:
            loss = (
                "gives other samples each time that it is read, so resuming is not exact, and another number of ranks "
                "makes another run. Give its shuffling a seed, or use the global generators, which the Trainer seeds."
            )
            if source.differs_by_rank:
                loss += " Until then, ranks may train on the same samples, unless the stream splits itself by rank."
        elif source.differs_by_rank:
            loss = (
                "gives each rank other samples, so another number of ranks makes another run, and only this number "
                "resumes it exactly. Remove its splitting by rank, which the Trainer does itself; a WebDataset then "
                "needs nodesplitter=None."
            )
        elif source.is_one_shot:
            loss = (
                "is an iterator, which cannot be checked by reading it twice. Resuming is exact only if a new one "
                "gives the same samples. Give an object with __iter__ instead."
            )
        line = f"{name} is read {how}, and {resuming[self._resumes_by]}"
        if (used := source.workers_for(workers, self.readers)) < workers:
            line += f". It uses {used} of the {workers} workers, as a lane is read by one process"
        yield line, loss and f"the {name} stream {loss}"
