"""Reading an iterable dataset, so that each micro-batch is a function of the seed, the step and its number.

A reader goes through one lane of the iterable, micro-batch after micro-batch, each under its own seed. To come back to
a step, it loads the iterable's `state_dict` if that is exact, and otherwise reads all the earlier steps again.
"""

import copy
import hashlib
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import IterableDataset

from trainer.core.containers import attributes_of, named_leaves
from trainer.core.errors import UsageError
from trainer.core.progress import heartbeat
from trainer.core.seeding import derive_seed, seed_generators
from trainer.data.generators import OwnGenerators, find_generators, seed_own_generators
from trainer.data.sources.library_streams import picks_by_position
from trainer.libraries.torch_internals import as_worker

_LARGE = 1000  # items


class Lane(NamedTuple):
    """The whole iterable; or one of its parts, by its `shard` method or as a DataLoader's worker would get it."""

    split_by: Literal["shard", "worker"] | None = None
    number: int = 0
    lanes: int = 1


class Route(NamedTuple):
    """All that decides what a reader gives."""

    lane: Lane
    seed: int
    micro_batches: tuple[tuple[int, int], ...]
    """The number and the size of each micro-batch that it reads in a step."""
    is_endless: bool = True
    """Whether it begins again at the iterable's end, as training does."""
    resumes_by: Literal["state", "replay"] | None = "replay"


class Request(NamedTuple):
    """One micro-batch of a route."""

    route: Route
    step: int
    number: int
    resume_at: tuple[int, dict[str, Any] | None] = (0, None)
    """The step at which this start of the run began, and the reader's saved position there."""


class OneShot:
    """An iterator, such as a generator, whose first samples can be looked at without losing them."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator = iterator

    def __iter__(self) -> Iterator[Any]:
        return self._iterator

    def peek(self, count: int) -> list[Any]:
        first = list(islice(self._iterator, count))
        self._iterator = chain(first, self._iterator)
        return first


def has_state(iterable: Any) -> bool:
    return hasattr(iterable, "state_dict") and hasattr(iterable, "load_state_dict")


class Reader:
    """It works on a copy of the iterable, so the user's own object stays as it was given."""

    def __init__(self, iterable: Any, route: Route) -> None:
        self._iterable = iterable
        self._route = route
        self.position: dict[str, Any] = {}
        """From which the step that was read last can be read again, and a digest by which to recognise it."""
        self.has_other_samples = False
        """Whether the step before the one that it resumed at was not as it had been saved."""
        self._rewind()

    def read(self, step: int, number: int) -> list[Any]:
        """The samples of that micro-batch. Those before it that have not been read are passed over."""
        while True:
            is_asked_for = (self._step, self._route.micro_batches[self._place][0]) == (step, number)
            samples = self._read_next()
            if is_asked_for or not samples:
                return samples

    def resume_at(self, step: int, saved: dict[str, Any] | None) -> None:
        """Read the step before again, and see whether it is the one that was trained on."""
        route = self._route
        saved = saved if saved and saved["route"] == self._describe_route() else None
        if not route.resumes_by:  # It begins again, and a `set_epoch` at least gives it a new order.
            self._step, self._passes = step, step
            return
        if saved and self.load(saved):
            return
        self._rewind()
        self.read(step - 1, route.micro_batches[0][0])
        self.has_other_samples = bool(saved and self.position["digest"] != saved["digest"])

    def load(self, saved: dict[str, Any]) -> bool:
        """Go to a saved position by the iterable's own state, and return whether that gave the same samples."""
        if saved["state"] is None:
            return False
        self._step, self._place, self._passes = saved["step"], 0, saved["passes"]
        self._begin_pass(saved["state"])
        self._read_next()
        return self.position["digest"] == saved["digest"]

    def _rewind(self) -> None:
        self._step = self._place = self._passes = 0
        self._copy: Any = None
        self._generators: OwnGenerators = []
        self._iterator: Iterator[Any] | None = None

    def _describe_route(self) -> str:
        return digest_of(self._route[:3])

    def _read_next(self) -> list[Any]:
        route = self._route
        number, size = route.micro_batches[self._place]
        if not self._place:
            has_begun = route.resumes_by == "state" and self._iterator is not None
            state = copy.deepcopy(self._copy.state_dict()) if has_begun else None
            start = {"route": self._describe_route(), "step": self._step, "passes": self._passes, "state": state}
        seed = derive_seed(route.seed, self._step, number, "read")
        self._seed(seed)
        samples: list[Any] = []
        has_more = True
        while has_more and len(samples) < size:
            has_more = self._extend(samples, size, seed)
        if not self._place and route.is_endless:
            self.position = start | {"digest": digest_of([samples[0], samples[-1]])}
        self._place = (self._place + 1) % len(route.micro_batches)
        self._step += not self._place
        heartbeat()
        return samples

    def _extend(self, samples: list[Any], size: int, seed: int) -> bool:
        """Add samples from this pass, or the first one of the next. Returns whether there may be more."""
        if self._iterator is not None:
            with self._as_worker():
                samples += islice(self._iterator, size - len(samples))
            if len(samples) == size or not self._route.is_endless:
                return False
            self._passes += 1
        iterator = self._begin_pass()
        with self._as_worker():
            first = list(islice(iterator, 1))
        self._seed(derive_seed(seed, "after pass", self._passes))
        if not first and self._route.is_endless:
            raise UsageError(
                f"The training stream has no samples left after {self._step} step(s), and gives none when it is begun "
                "again. Lower --steps, or give an object whose __iter__ starts anew, in place of a generator."
            )
        samples += first
        return bool(first)

    def _begin_pass(self, state: Any = None) -> Iterator[Any]:
        lane = self._route.lane
        if self._copy is None or has_state(self._copy):  # One that was loaded with a state might start there again.
            whole = _copy_of(self._iterable)
            self._copy = whole.shard(lane.lanes, lane.number) if lane.split_by == "shard" else whole
            # An iterable with a state keeps its generators there.
            self._generators = [] if has_state(whole) else find_generators({"iterable": self._copy})
        # A pass often begins by shuffling all the files before taking its own, so every lane gets the same seed here.
        self._seed(derive_seed(self._route.seed, "pass", self._passes))
        if hasattr(self._copy, "set_epoch") and not picks_by_position(self._copy):
            self._copy.set_epoch(self._passes)
        if state is not None:
            self._copy.load_state_dict(copy.deepcopy(state))
        with self._as_worker():
            self._iterator = iter(self._copy)
        return self._iterator

    def _seed(self, seed: int) -> None:
        seed_generators(seed)
        seed_own_generators(self._generators, seed)

    @contextmanager
    def _as_worker(self) -> Iterator[None]:
        """Make `get_worker_info` describe the lane. The real worker's would have the iterable split itself again."""
        lane = self._route.lane
        seed = derive_seed(self._route.seed, "worker") % 2**31 + lane.number
        info = SimpleNamespace(id=lane.number, num_workers=lane.lanes, seed=seed, dataset=self._copy)
        with as_worker(info if lane.split_by == "worker" else None):
            yield


def _copy_of(iterable: Any) -> Any:
    """A deep copy, since reading may change a counter or a generator anywhere inside. Large data is not copied."""
    shared: dict[int, Any] = {}
    for value in attributes_of(iterable).values():
        if isinstance(value, list | dict):
            shared |= {id(value): copy.copy(value)} if len(value) > _LARGE else {}
        elif isinstance(value, Tensor | np.ndarray):
            shared |= {id(value): value} if math.prod(value.shape) > _LARGE else {}
        elif isinstance(value, nn.Module) or (hasattr(value, "__len__") and hasattr(value, "__getitem__")):
            shared |= {} if isinstance(value, IterableDataset | tuple) else {id(value): value}  # such as a tokenizer
    if not isinstance(iterable, OneShot):
        with suppress(TypeError, RuntimeError):  # It holds something like an open file or a queue.
            return copy.deepcopy(iterable, shared)
    return copy.copy(iterable)


def digest_of(samples: Any) -> str:
    """Of an object of an unknown kind, only the type counts."""
    digest = hashlib.blake2b(digest_size=8)
    for name, leaf in named_leaves(samples, ""):
        if isinstance(leaf, Tensor):
            leaf = repr(leaf.detach().to_dense().flatten()[:: max(1, leaf.numel() // 1024)].tolist())
        elif isinstance(leaf, Image.Image) or (isinstance(leaf, np.ndarray | np.generic) and leaf.dtype != object):
            leaf = leaf.tobytes()
        elif not isinstance(leaf, bytes | str | int | float | None):
            leaf = type(leaf).__name__
        digest.update(name.encode() + (leaf if isinstance(leaf, bytes) else repr(leaf).encode()))
    return digest.hexdigest()
