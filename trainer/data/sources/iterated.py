"""A user's iterable dataset: finding out what it allows, and dividing it among the micro-batches."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from itertools import count
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from trainer.core.containers import attributes_of, named_leaves
from trainer.core.errors import UsageError
from trainer.core.layout import Layout, check_micro_batch_count
from trainer.core.seeding import CPU, derive_seed, keep_generators
from trainer.data.generators import find_generators, search
from trainer.data.order import Job
from trainer.data.sources.iterable_readers import Lane, OneShot, Reader, Request, Route, digest_of, has_state
from trainer.data.sources.library_streams import ends_with_shortest_source, picks_by_position

Gather = Callable[[Any], list[Any]]
"""Gives every rank's value."""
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


class UserIterable:
    def __init__(self, iterable: Any) -> None:
        holders = {name: value for name, value in attributes_of(iterable).items() if not callable(value)}
        if any(search(holders, DataLoader)):
            raise UsageError(
                f"{type(iterable).__name__} holds a DataLoader, whose batches would be taken for samples and batched "
                "again. Give the dataset inside it, with no batching of its own."
            )
        self.is_one_shot = is_one_shot(iterable)
        self.iterable: Any = OneShot(iterable) if self.is_one_shot else iterable
        self.first: list[Any] = []
        """Its first samples, on which the checks before training are made."""
        self.fingerprint: str | None = None
        self.is_repeatable = self.differs_by_rank = self._was_examined = False
        self.division = cache(self._divide)
        """For that many micro-batches, what splits it into as many lanes, if anything does; and how to resume it."""

    def __getstate__(self) -> dict[str, Any]:
        return {"iterable": self.iterable, "first": self.first}

    def examine(self, name: str, gather: Gather, is_evaluated: bool) -> None:
        """Read its beginning twice, and compare the ranks'. Every rank must call it."""
        if not self._was_examined:
            self._was_examined = True
            peek = self.iterable.peek if self.is_one_shot else lambda size: first_samples(self.iterable, size)
            try:
                self.first = peek(_FIRST_SAMPLES)
            except ValueError as error:
                if "nodesplitter" not in str(error):
                    raise
                raise UsageError(
                    "The Trainer divides a WebDataset among the ranks. Give it nodesplitter=None."
                ) from error
            digests = gather((digest_of(self.first), digest_of(peek(_FIRST_SAMPLES))))
            self.is_repeatable = all(first == again for first, again in digests) and not _lacks_a_seed(self.iterable)
            self.differs_by_rank = len({first for first, _ in digests}) > 1
            if self.is_repeatable and not self.is_one_shot:
                self.fingerprint = digest_of(digests) if self.differs_by_rank else digests[0][0]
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

    def whole_pass(self, batch_size: int, seed: int, ranks: int, rank: int) -> Iterator[Job]:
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


class IterableStream:
    """The order in which training reads an iterable. A lane that has ended begins again."""

    def __init__(
        self, name: str, source: UserIterable, batch_size: int, layout: Layout, seed: int, steps: int | None
    ) -> None:
        """`steps` is the phase's length if that is given in steps. Without a `__len__`, it is then one epoch."""
        check_micro_batch_count(batch_size, layout.micro_batches, f"A {name} batch")
        self.batch_size = batch_size
        self.has_epochs = hasattr(source.iterable, "__len__") and not source.differs_by_rank
        self.steps_per_epoch = max(1, len(source.iterable) // batch_size) if self.has_epochs else steps or 0
        self.positions: dict[int, dict[str, Any]] = {}
        """Each reader's, by the first micro-batch that it reads."""
        self._name = name
        self._source = source
        self._layout = layout
        self._seed = derive_seed(seed, "stream", name)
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

    def note_position(self, number: int, position: dict[str, Any]) -> None:
        self.positions[self._routes[number].micro_batches[0][0]] = position

    def describe(self) -> tuple[str, str | None]:
        """For the start of a run: how it is read, and a warning if that loses a promise."""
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
        return f"{name} is read {how}, and {resuming[self._resumes_by]}", loss and f"the {name} stream {loss}"


class Positions:
    """The positions of all ranks' readers, for a checkpoint. Every rank must call `state_dict`."""

    def __init__(self, streams: Mapping[str, IterableStream], gather: Gather) -> None:
        self._streams = streams
        self._gather = gather

    def state_dict(self) -> dict[str, Any]:
        newest: dict[str, dict[int, Any]] = {name: {} for name in self._streams}
        for theirs in self._gather({name: stream.positions for name, stream in self._streams.items()}):
            for name, positions in theirs.items():
                for reader, position in positions.items():
                    if position["step"] > newest[name].get(reader, {"step": -1})["step"]:
                        newest[name][reader] = position
        return {name: dict(sorted(positions.items())) for name, positions in newest.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, stream in self._streams.items():
            stream.positions = dict(state.get(name, {}))
