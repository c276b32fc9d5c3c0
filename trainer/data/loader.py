"""Loading the batches that the order of samples asks for, in workers, and copying them to the device."""

import math
import pickle
import re
import warnings
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import islice
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, default_collate, get_worker_info

from trainer.core.containers import in_double_precision, map_tensors
from trainer.core.errors import (
    NO_SHARED_MEMORY,
    TrainerError,
    UsageError,
    explaining_dead_workers,
    explaining_size_errors,
)
from trainer.core.launch.lifetime import follow_parent_signals, starting_workers
from trainer.core.layout import Layout, MicroBatch
from trainer.core.progress import heartbeat
from trainer.core.seeding import CPU, derive_seed, keep_generators, seed_generators
from trainer.data.generators import OwnGenerators, find_generators, seed_own_generators
from trainer.data.order import Job, Stream, whole_pass

_FEWEST_PREFETCHED = 2  # batches that each worker prepares beside the one in use
_READS_PER_JOB = 256  # in one job of `read_in_workers`

T = TypeVar("T")
Allocate = Callable[[int], Tensor]
"""Gives that many bytes, as a flat uint8 tensor."""


class Fetched(NamedTuple):
    batch: Any
    samples: int
    dropped: Sequence[TrainerError] = ()
    """Why each sample that could not be read was left out."""
    kept: Sequence[int] = ()
    """If any was dropped, the indices of the others."""


class BatchDataset(ABC):
    """A dataset that builds whole batches in memory that the worker reuses, so `on_device` must copy them."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def fetch(self, job: Job, allocate: Allocate) -> Fetched: ...


class Loader:
    """A map-style dataset, and how its samples become a batch on the device.

    A batch depends on its job alone, so workers, ranks and earlier batches make no difference to it.
    Loading seeds the global generators, and those that the dataset and the functions hold.

    With workers, only they read a user's dataset: a file that it opened here on first use would be shared by all
    the workers that are forked later, and they would move each other's position in it.
    """

    def __init__(
        self,
        dataset: Any,
        device: torch.device,
        *,
        workers: int = 0,
        dtype: torch.dtype = torch.float32,
        channels_last: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        on_device: Callable[[Any], Any] | None = None,
        weights: Sequence[float] | Tensor | None = None,
        repeats: int = 1,
        batch_size: int | None = None,
    ) -> None:
        check_dataset(dataset)
        if repeats < 1:
            raise UsageError(f"repeats is {repeats}, but must be at least 1.")
        self.dataset = dataset
        self.device = device
        self.workers = workers
        self.batch_size = batch_size
        self.repeats = repeats
        self.on_drop: Callable[[Any], None] = lambda error: None
        """Called here, and not in a worker, with the error of each sample that a `BatchDataset` left out."""
        self.cumulative_weights = None if weights is None else _cumulative(weights, len(dataset))
        self.runs_user_code = type(dataset) is not TensorDataset or collate_fn is not None
        """False if loading is known to be repeatable, and to be safe outside a worker."""
        self._dtype = dtype
        self._channels_last = channels_last
        self._on_device = on_device
        self._fetch = _Fetch(dataset, collate_fn)
        self._device_generators = find_generators({"on_device": on_device})
        self._idle: list[DataLoader] = []
        self._stays_on_cpu = device.type == "cpu"
        self._pins_memory = device.type == "cuda"
        self._copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def load(self, jobs: Iterable[Job], *, trial: bool = False) -> Generator[Fetched, None, None]:
        """The jobs' batches, in order. The workers prepare them while the caller computes.

        A `trial` is a few batches before training, for which no more workers are started than are needed.
        """
        # While a worker's memory is held here it stays mapped, and costs no page faults when it comes again.
        # For a GPU the batch is a pinned copy instead, which there is no reason to hold.
        is_reused = isinstance(self.dataset, BatchDataset) and not self._pins_memory
        held: deque[Any] = deque(maxlen=(self._fetch.prefetched + 1) * self.workers if is_reused else 0)
        for seed, fetched in self._fetched(jobs, trial):
            heartbeat()
            held.append(fetched)
            for error in fetched.dropped:
                self.on_drop(error)
            batch = self._to_device(fetched.batch)
            if self._on_device:
                seed_generators(derive_seed(seed, "on device"), self.device)
                seed_own_generators(self._device_generators, seed)
                batch = self._on_device(batch)
            yield Fetched(batch, *fetched[1:])

    def whole_pass(
        self, accelerator: Accelerator, batch_size: int, seed: int, consecutive: bool = False
    ) -> Iterator[MicroBatch]:
        """This rank's share of all the samples."""
        ranks, rank = accelerator.num_processes, accelerator.process_index
        return self.micro_batches(whole_pass(len(self.dataset), batch_size, seed, ranks, rank, consecutive))

    def micro_batches(self, jobs: Sequence[Job], *, trial: bool = False) -> Iterator[MicroBatch]:
        """The jobs' batches for an evaluation. One that has lost all its samples is left out."""
        size = len(jobs[0].indices) if jobs else 0
        with explaining_size_errors("an evaluation batch", size, "--validation-batch-size or --micro-batch-size"):
            for job, fetched in zip(jobs, self.load(jobs, trial=trial), strict=True):
                if fetched.samples:
                    indices = fetched.kept or job.indices
                    yield MicroBatch(job.number, job.seed, fetched.samples, fetched.batch, indices)

    def load_twice(self, job: Job) -> Iterator[Any]:
        """The same batch twice, to see whether it repeats."""
        with keep_generators(self.device), explaining_size_errors("a batch", len(job.indices), "--micro-batch-size"):
            yield from (fetched.batch for fetched in self.load([job, job], trial=True))

    def prefetch_at_least(self, batches: int) -> None:
        """Have the workers together prepare that many batches ahead."""
        if self.workers and batches > self.workers * self._fetch.prefetched:
            self._fetch.prefetched = math.ceil(batches / self.workers)
            self.close()

    def close(self) -> None:
        """End the workers that wait for another pass."""
        self._idle.clear()

    def _fetched(self, jobs: Iterable[Job], trial: bool) -> Iterator[tuple[int, Fetched]]:
        in_workers = self.workers and (self.runs_user_code or not trial)
        for seed, fetched in self._from_workers(jobs, trial) if in_workers else map(self._fetch.__getitem__, jobs):
            if isinstance(fetched, TrainerError):
                raise fetched
            yield seed, fetched

    def _from_workers(self, jobs: Iterable[Job], trial: bool) -> Iterator[tuple[int, Any]]:
        # Workers that finished a pass are used again. Two passes that are open at once each get their own.
        pool = self._idle.pop() if self._idle and not trial else self._new_pool(1 if trial else self.workers)
        pool.sampler.jobs = jobs  # type: ignore[attr-defined]
        try:
            with warnings.catch_warnings(), starting_workers():
                warnings.filterwarnings("ignore", "Got pickle error")
                batches = iter(pool)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise UsageError(
                f"Workers are spawned here, so the dataset must be pickled, and it cannot be: {error}. "
                "Define it at the top level of a module, or set workers=0."
            ) from error
        try:
            with explaining_dead_workers():
                yield from batches
        except RuntimeError as error:
            if re.search("shared memory|</torch_", f"{error} {error.__cause__}"):  # or torch's name for a piece of it
                raise UsageError(NO_SHARED_MEMORY) from error
            raise
        if not trial:
            self._idle.append(pool)

    def _new_pool(self, workers: int) -> DataLoader:
        return DataLoader(
            self._fetch,
            batch_size=None,
            sampler=_Jobs(),
            collate_fn=tuple,  # leaves a (seed, batch) pair as it is
            num_workers=workers,
            prefetch_factor=self._fetch.prefetched,
            persistent_workers=True,
            worker_init_fn=follow_parent_signals,
            pin_memory=self._pins_memory,
            generator=torch.Generator(),  # Otherwise `iter` draws from the global one.
        )

    def _to_device(self, batch: Any) -> Any:
        if type(batch) is list:  # the usual batch, for which the general walk costs as much as loading it
            return [self._place(item) if isinstance(item, Tensor) else self._to_device(item) for item in batch]
        return map_tensors(self._place, batch, self.device)

    def _place(self, tensor: Tensor) -> Tensor:
        if self._copy_stream is not None and tensor.is_cpu and tensor.layout == torch.strided:
            # The host runs ahead of the GPU, so a copy on its own stream overlaps the previous step.
            compute = torch.cuda.current_stream(self.device)
            with torch.cuda.stream(self._copy_stream):
                tensor = tensor.pin_memory().to(self.device, non_blocking=True)  # Workers' batches come pinned.
            compute.wait_stream(self._copy_stream)
            tensor.record_stream(compute)
        if not (tensor.is_cpu and self._stays_on_cpu):
            tensor = tensor.to(self.device)
        if self._dtype == torch.float64:
            tensor = in_double_precision(tensor)
        if self._channels_last and tensor.ndim == 4 and tensor.layout == torch.strided:
            tensor = tensor.contiguous(memory_format=torch.channels_last)
        return tensor


Loaders = dict[str, Loader]


def check_loaders(built: Any) -> tuple[Loaders, Loaders]:
    if not isinstance(built, tuple) or len(built) != 2 or not all(isinstance(part, dict) for part in built):
        raise UsageError('build_loaders must return two dicts of self.loader(dataset), as in {"train": a}, {"val": b}.')
    for name, loader in (*built[0].items(), *built[1].items()):
        if not isinstance(loader, Loader):
            raise UsageError(
                f"build_loaders gave a {type(loader).__name__} as {name!r}, which cannot be shared out or resumed "
                "exactly. Use self.loader(dataset, collate_fn=, weights=)."
            )
        if not len(loader.dataset):
            raise UsageError(f"The {name} set is empty.")
    for name in built[1].keys() & {"train", *built[0]}:
        raise UsageError(f"An evaluation set is named {name!r}, which training uses. Give it another name.")
    return built


def read_in_workers(read: Callable[[int], T], count: int, workers: int) -> list[T]:
    """`read` of each number below `count`, for a look at a user's dataset that leaves this process untouched."""
    loader = Loader(_Reads(read, count), CPU, workers=min(workers, math.ceil(count / _READS_PER_JOB)), collate_fn=list)
    with closing(loader), keep_generators(CPU):
        return [each for fetched in loader.load(whole_pass(count, _READS_PER_JOB, 0, 1, 0)) for each in fetched.batch]


@dataclass
class _Reads:
    read: Callable[[int], Any]
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Any:
        return self.read(index)


def check_dataset(dataset: Any) -> None:
    if isinstance(dataset, BatchDataset):
        return
    if isinstance(dataset, DataLoader):
        raise UsageError(
            "Got a DataLoader, which cannot be shared out or resumed exactly. Give its dataset instead, "
            "or in build_loaders use self.loader(dataset, collate_fn=, weights=)."
        )
    if isinstance(dataset, IterableDataset) or not all(hasattr(dataset, a) for a in ("__len__", "__getitem__")):
        raise UsageError(
            f"{type(dataset).__name__} is not a map-style dataset, and iterable datasets are not supported. "
            "It needs __len__ and __getitem__."
        )


class _Jobs:
    """A sampler whose jobs can be replaced while the workers live on."""

    jobs: Iterable[Job] = ()

    def __iter__(self) -> Iterator[Job]:
        return iter(self.jobs)


class _Fetch(Dataset):
    """The part of loading that runs in a worker: one job gives one whole batch."""

    def __init__(self, dataset: Any, collate_fn: Callable[[list[Any]], Any] | None) -> None:
        self.dataset = dataset
        self.collate_fn = collate_fn
        self.prefetched = _FEWEST_PREFETCHED
        self._shared: deque[list[Tensor]] = deque()
        self._generators: OwnGenerators | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_generators": None}  # A transform may make new ones as it is unpickled.

    def __getitem__(self, job: Job) -> tuple[int, Fetched | TrainerError]:
        if len(self._shared) <= self.prefetched:
            self._shared.append([])
        self._shared.rotate()
        try:
            fetched = self._fetch_first(job) if self._generators is None else self._fetch(job, self._generators)
            if get_worker_info() is not None:  # Left to the queue's thread, a failure would hang the run.
                map_tensors(_share, fetched.batch)
        except TrainerError as error:  # Were it raised, DataLoader would add a traceback to the message.
            return job.seed, error
        return job.seed, fetched

    def _fetch_first(self, job: Job) -> Fetched:
        """A dataset may make a generator on first use, or draw something that it keeps from one, such as a split.

        So the first batch is made with its generators untouched; and if it has any, again with them seeded.
        """
        owners = {"dataset": self.dataset, "collate_fn": self.collate_fn}
        before = find_generators(owners)
        fetched = self._fetch(job, [])
        after = find_generators(owners)
        self._generators = after if len(after) > len(before) else before
        return self._fetch(job, self._generators) if self._generators else fetched

    def _fetch(self, job: Job, generators: OwnGenerators) -> Fetched:
        if type(self.dataset) is TensorDataset and self.collate_fn is None:
            indices = torch.from_numpy(np.array(job.indices))
            batch = [
                each.index_select(0, indices if each.is_cpu else indices.to(each.device))
                for each in self.dataset.tensors
            ]
            return Fetched(batch, len(job.indices))
        seed_generators(job.seed)
        if generators:
            seed_own_generators(generators, job.seed)
        if isinstance(self.dataset, BatchDataset):
            return self.dataset.fetch(job, self._allocator())
        if hasattr(self.dataset, "__getitems__"):
            samples = self.dataset.__getitems__(job.indices)
        else:
            samples = [self.dataset[index] for index in job.indices]
        return Fetched((self.collate_fn or default_collate)(samples), len(job.indices))

    def _allocator(self) -> Allocate:
        """New shared memory costs as much as resizing the images, so a worker reuses the memory of its oldest batch.

        DataLoader sends a job only when the caller asks for the next batch, so the caller is done with the oldest.
        """
        old_blocks = iter(self._shared[0])
        self._shared[0] = []

        def allocate(size: int) -> Tensor:
            memory = next(old_blocks, None)
            if memory is None or len(memory) < size:
                memory = torch.empty(size, dtype=torch.uint8)
            if get_worker_info() is not None:
                self._shared[0].append(_share(memory))
            return memory[:size]

        return allocate


def _share(tensor: Tensor) -> Tensor:
    try:
        return tensor.share_memory_() if tensor.layout == torch.strided else tensor
    except RuntimeError as error:
        raise UsageError(NO_SHARED_MEMORY) from error


def _cumulative(weights: Sequence[float] | Tensor, samples: int) -> np.ndarray:
    """The cumulative distribution, rounded as in `RandomState.choice`, but computed in place."""
    values = (
        weights.detach().to("cpu", torch.float64, copy=True).numpy()
        if isinstance(weights, Tensor)
        else np.array(weights, np.float64)
    )
    if values.shape != (samples,) or not 0 < values.sum() < np.inf or values.min() < 0:
        raise UsageError(f"weights must be {samples} finite numbers, one a sample, none negative and not all 0.")
    values /= values.sum()
    np.cumsum(values, out=values)
    values /= values[-1]
    return values


class Streams:
    """The training data of one phase: one set or several, read in step with each other."""

    def __init__(self, loaders: Loaders, batch_size: int, layout: Layout, seed: int) -> None:
        self._loaders = loaders
        self._orders = {}
        for name, loader in loaders.items():
            size = loader.batch_size or batch_size
            weights = loader.cumulative_weights
            self._orders[name] = Stream(name, len(loader.dataset), size, layout, seed, weights, loader.repeats)
        # The first stream decides the length of an epoch, and the size that a batch is said to have.
        first = next(iter(self._orders.values()))
        self.steps_per_epoch = first.steps_per_epoch
        self.batch_size = first.batch_size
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
            sources = [
                stack.enter_context(closing(loader.load(self._orders[name].jobs(steps))))
                for name, loader in self._loaders.items()
            ]
            together = (_by_name(self._loaders, fetched) for fetched in zip(*sources, strict=True))
            source = together if len(sources) > 1 else sources[0]
            yield (self._next_step(source) for _ in steps)

    def _next_step(self, source: Iterator[Fetched]) -> tuple[list[Any], list[int]]:
        began = perf_counter()
        fetched = list(islice(source, len(self.held)))
        self.seconds_waited += perf_counter() - began
        return [each.batch for each in fetched], [each.samples for each in fetched]

    def first_jobs(self, steps: range) -> dict[str, Job]:
        """Each stream's first micro-batch on this rank."""
        return {name: next(order.jobs(steps)) for name, order in self._orders.items()}

    def sample_names(self, step: int) -> dict[str, list[str]]:
        """Each stream's global batch, by file name if its dataset has a `sample_name`, else by index."""
        return {
            name: list(map(getattr(loader.dataset, "sample_name", str), self._orders[name].indices(step)))
            for name, loader in self._loaders.items()
        }


def _by_name(names: Iterable[str], fetched: Sequence[Fetched]) -> Fetched:
    """A micro-batch that has lost all of a stream's samples cannot be computed on."""
    batch = {name: each.batch for name, each in zip(names, fetched, strict=True)}
    return Fetched(batch, fetched[0].samples if all(each.samples for each in fetched) else 0)
