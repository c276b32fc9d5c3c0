"""Loading the batches that the order of samples asks for, in workers, and copying them to the device."""

import copy
import math
import pickle
import re
import warnings
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import tee
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate, get_worker_info

from trainer.core.console import emit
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
from trainer.data.order import Job, trial_job, whole_pass
from trainer.data.prefetching import Prefetcher
from trainer.data.shards import shards_of
from trainer.data.sources.iterable_readers import Reader, Route
from trainer.data.sources.iterated import UserIterable, is_iterable, is_map_style
from trainer.data.sources.sampled import Sampling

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
    samples_in_step: int | None = None
    position: dict[str, Any] | None = None
    """For an iterable, that of the reader which gave the batch."""


class BatchDataset(ABC):
    """A dataset that builds whole batches in memory that the worker reuses, so `on_device` must copy them."""

    iterable: Any = None
    """If its samples come from an iterable. They are then read for it, and given with each job."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def fetch(self, job: Job, allocate: Allocate) -> Fetched: ...


class Loader:
    """A dataset, and how its samples become a batch on the device.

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
        sampler: Any = None,
        batch_sampler: Any = None,
        worker_init_fn: Callable[[int], None] | None = None,
    ) -> None:
        check_dataset(dataset)
        iterable = iterable_in(dataset)
        self.iterable = None if iterable is None else UserIterable(iterable)
        self._own_batch_size = None
        if self.iterable:
            self._own_batch_size = _batch_size_of_iterable(sampler, batch_sampler, weights, repeats)
            batch_sampler = None
            workers = 0 if self.iterable.is_one_shot else workers
        _refuse_two_orders(sampler, batch_sampler, weights, repeats, batch_size)
        if repeats < 1:
            raise UsageError(f"repeats is {repeats}, but must be at least 1.")
        self.shards = shards_of(dataset)
        if self.shards and any(each is not None for each in (sampler, batch_sampler, weights)):
            raise UsageError(
                "Data in shards is read in an order of its own, and cannot take a sampler, a DataLoader or weights. "
                "Give self.loader the dataset alone, or make a pack without --shard-size."
            )
        self.shards_in_use: int | None = None
        """How many shards this rank reads at once, if it trains on them."""
        self.warn: Callable[[str], None] = lambda message: emit(f"warning: {message}", as_error=True)
        self.dataset = dataset
        self.device = device
        self.workers = workers
        self.batch_size = batch_size
        self.repeats = repeats
        self.collate_fn = collate_fn
        self.on_device = on_device
        chooser = sampler if batch_sampler is None else batch_sampler
        self.sampling = None if chooser is None else Sampling(chooser, dataset, gives_batches=sampler is None)
        self.on_drop: Callable[[Any], None] = lambda error: None
        """Called here, and not in a worker, with the error of each sample that a `BatchDataset` left out."""
        self.may_drop_samples = False
        self.step_costs: Sequence[float] = [1]
        """For the time that is left, the relative cost of a step in each equal share of a phase."""
        self.cumulative_weights = None if weights is None else _cumulative(weights, len(dataset))
        self.runs_user_code = type(dataset) is not TensorDataset or collate_fn is not None
        """False if loading is known to be repeatable, and to be safe outside a worker."""
        self._dtype = dtype
        self._channels_last = channels_last
        self._worker_init_fn = worker_init_fn
        self._fetch = _Fetch(dataset, collate_fn, self.iterable)
        self._device_generators = find_generators({"on_device": on_device})
        self._idle: list[DataLoader] = []
        self._only_jobs: list[Job] = []
        self._stays_on_cpu = device.type == "cpu"
        self._pins_memory = device.type == "cuda"
        self._copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def load(self, jobs: Iterable[Job], *, trial: bool = False, readers: int = 1) -> Generator[Fetched, None, None]:
        """The jobs' batches, in order. The workers prepare them while the caller computes.

        A `trial` is a few batches before training, for which no more workers are started than are needed.
        The jobs for an iterable go to that many `readers` in turn.
        """
        # While a worker's memory is held here it stays mapped, and costs no page faults when it comes again.
        # For a GPU the batch is a pinned copy instead, which there is no reason to hold.
        is_reused = isinstance(self.dataset, BatchDataset) and not self._pins_memory
        held: deque[Any] = deque(maxlen=(self._fetch.prefetched + 1) * self.workers if is_reused else 0)
        for seed, fetched in self._fetched(jobs, trial, readers):
            heartbeat()
            held.append(fetched)
            for error in fetched.dropped:
                self.on_drop(error)
            batch = self._to_device(fetched.batch)
            if self.on_device and batch is not None:
                seed_generators(derive_seed(seed, "on device"), self.device)
                seed_own_generators(self._device_generators, seed)
                batch = self.on_device(batch)
            yield Fetched(batch, *fetched[1:])

    @property
    def indices(self) -> Sequence[int]:
        """The samples of one pass: all, or those that a sampler chooses. Of an iterable, only its first few."""
        if self._only_jobs:
            return [index for job in self._only_jobs for index in job.indices]
        if self.iterable:
            return range(len(self.iterable.first))
        return (self.sampling and self.sampling.chosen) or range(len(self.dataset))

    @property
    def trial_indices(self) -> Sequence[int]:
        """Samples that may be put together in a batch."""
        batches = [job.indices for job in self._only_jobs] or (self.sampling and self.sampling.own_batches)
        if self.shards and not batches:  # Samples from across the set would need all its shards.
            firsts, counts = self.shards.used
            shard = counts[:2].argmax()  # A hold-out may begin with the last few samples of a shard.
            return range(firsts[shard], firsts[shard] + counts[shard])
        return max(batches, key=len) if batches else self.indices

    @property
    def sampled_batch_size(self) -> int | None:
        """The size of the largest batch of a DataLoader or a batch sampler."""
        return self.sampling.largest_batch if self.sampling and self.sampling.gives_batches else self._own_batch_size

    def whole_pass(
        self, accelerator: Accelerator, batch_size: int, seed: int, consecutive: bool = False
    ) -> Iterator[MicroBatch]:
        """This rank's share of all the samples."""
        ranks, rank = accelerator.num_processes, accelerator.process_index
        if self._only_jobs:
            held = Layout(len(self._only_jobs), ranks, rank, consecutive).held
            return self.micro_batches([self._only_jobs[number] for number in held])
        if self.iterable:
            return self._until_the_end(self.iterable.whole_pass(batch_size, seed, ranks, rank), batch_size)
        if batches := self.sampling and self.sampling.own_batches:
            held = Layout(len(batches), ranks, rank, consecutive).held
            return self.micro_batches([Job(derive_seed(seed, n), batches[n], None, n) for n in held])
        indices = self.indices
        jobs = whole_pass(len(indices), batch_size, seed, ranks, rank, consecutive or bool(self.shards))
        if len(indices) < len(self.dataset):
            jobs = [job._replace(indices=[indices[place] for place in job.indices]) for job in jobs]
        return self.micro_batches(jobs)

    def with_only(self, jobs: Sequence[Job]) -> "Loader":
        """A loader whose whole pass is those batches."""
        loader = copy.copy(self)
        loader._idle = []
        loader._only_jobs = [job._replace(number=number) for number, job in enumerate(jobs)]
        return loader

    def shortened(self, batches: int, batch_size: int, seed: int) -> "Loader":
        """A loader whose whole pass is a few batches from across the set."""
        chosen = trial_job(self.trial_indices if self.shards else self.indices, batches * batch_size, seed).indices
        own = self.sampling and self.sampling.own_batches
        parts = own[:batches] if own else [chosen[first::batches] for first in range(min(batches, len(chosen)))]
        return self.with_only([Job(derive_seed(seed, number), part) for number, part in enumerate(parts)])

    def micro_batches(self, jobs: Sequence[Job], *, trial: bool = False) -> Iterator[MicroBatch]:
        """The jobs' batches for an evaluation. One that has lost all its samples is left out."""
        size = len(jobs[0].indices) if jobs else 0
        with explaining_size_errors("an evaluation batch", size, "--validation-batch-size or --micro-batch-size"):
            for job, fetched in zip(jobs, self.load(jobs, trial=trial), strict=True):
                if fetched.samples:
                    indices = fetched.kept or job.indices
                    yield MicroBatch(job.number, job.seed, fetched.samples, fetched.batch, indices)

    def _until_the_end(self, jobs: Iterator[Job], size: int) -> Iterator[MicroBatch]:
        sent, returned = tee(jobs)
        flags = "--validation-batch-size or --micro-batch-size"
        with explaining_size_errors("an evaluation batch", size, flags), closing(self.load(sent)) as batches:
            for job, fetched in zip(returned, batches, strict=True):
                if not (fetched.samples or fetched.dropped):
                    return
                if fetched.samples:
                    indices = fetched.kept or job.indices[: fetched.samples]
                    yield MicroBatch(job.number, job.seed, fetched.samples, fetched.batch, indices)

    def load_twice(self, job: Job) -> Iterator[Any]:
        """The same batch twice, to see whether it repeats."""
        with keep_generators(self.device), explaining_size_errors("a batch", len(job.indices), "--micro-batch-size"):
            yield from (fetched.batch for fetched in self.load([job, job], trial=True))

    def prepare_samples_with(self, function: Callable[[Any], Any]) -> None:
        """Apply it to each sample before the batch is made."""
        self._fetch.prepare_sample = function

    def prefetch_at_least(self, batches: int) -> None:
        """Have the workers together prepare that many batches ahead."""
        if self.workers and batches > self.workers * self._fetch.prefetched:
            self._fetch.prefetched = math.ceil(batches / self.workers)
            self.close()

    def close(self) -> None:
        """End the workers that wait for another pass."""
        self._idle.clear()

    def _fetched(self, jobs: Iterable[Job], trial: bool, readers: int) -> Iterator[tuple[int, Fetched]]:
        in_workers = self.workers and (self.runs_user_code or not trial)
        prefetcher = self.shards and Prefetcher(self.shards, jobs, self.shards_in_use, self.warn)
        jobs = prefetcher.jobs() if prefetcher else jobs
        fetcher = self._fetch.for_new_pass() if self.iterable else self._fetch
        results = self._from_workers(fetcher, jobs, trial, readers) if in_workers else map(fetcher.__getitem__, jobs)
        try:
            for seed, fetched in results:
                if prefetcher:
                    prefetcher.finish_job()
                if isinstance(fetched, TrainerError):
                    raise fetched
                yield seed, fetched
        finally:
            if prefetcher:  # Workers that wait for a shard then give up, and can be ended.
                prefetcher.close()

    def workers_for(self, readers: int) -> int:
        """DataLoader gives jobs to its workers in turn, and each reader of an iterable must stay with one of them."""
        return max((count for count in range(1, self.workers + 1) if readers % count == 0), default=0)

    def _from_workers(
        self, fetcher: "_Fetch", jobs: Iterable[Job], trial: bool, readers: int
    ) -> Iterator[tuple[int, Any]]:
        # Workers that finished a pass are used again. Two passes that are open at once each get their own.
        is_reusable = not (trial or self.iterable)
        workers = 1 if trial else self.workers_for(readers) if self.iterable else self.workers
        pool = self._idle.pop() if self._idle and is_reusable else self._new_pool(fetcher, workers)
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
        if is_reusable:
            self._idle.append(pool)

    def _new_pool(self, fetcher: "_Fetch", workers: int) -> DataLoader:
        return DataLoader(
            fetcher,
            batch_size=None,
            sampler=_Jobs(),
            collate_fn=tuple,  # leaves a (seed, batch) pair as it is
            num_workers=workers,
            prefetch_factor=self._fetch.prefetched,
            persistent_workers=True,
            worker_init_fn=partial(_start_worker, self._worker_init_fn),
            pin_memory=self._pins_memory,
            generator=torch.Generator(),  # Otherwise `iter` draws from the global one.
        )

    def _to_device(self, batch: Any) -> Any:
        if type(batch) is list:  # the usual batch, for which the general walk costs as much as loading it
            return [self._place(item) if isinstance(item, Tensor) else self._to_device(item) for item in batch]
        return map_tensors(self._place, batch, self.device)

    def _place(self, tensor: Tensor) -> Tensor:
        tensor = _unexpanded(tensor)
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
            # `contiguous` would drop torchvision's types.
            is_laid_out = tensor.is_contiguous(memory_format=torch.channels_last)
            tensor = tensor if is_laid_out else tensor.clone(memory_format=torch.channels_last)
        return tensor


def _refuse_two_orders(sampler: Any, batch_sampler: Any, weights: Any, repeats: int, batch_size: int | None) -> None:
    given = {"sampler=": sampler, "a DataLoader or batch_sampler=": batch_sampler}
    if names := [name for name, value in given.items() if value is not None]:
        names += ["weights= or --balanced-sampling"] * (weights is not None)
        names += ["repeats= or --aug-repeats"] * (repeats != 1)
        names += ["batch_size="] * (batch_sampler is not None and batch_size is not None)
    if len(names) > 1:
        raise UsageError(f"A loader was given {names[0]}, and also {names[1]}. Give only one of them.")


def _batch_size_of_iterable(sampler: Any, batch_sampler: Any, weights: Any, repeats: int) -> int | None:
    """That of the DataLoader which it came in, if any."""
    is_in_data_loader = type(getattr(batch_sampler, "sampler", None)).__name__ == "_InfiniteConstantSampler"
    if sampler is not None or weights is not None or repeats != 1 or not (batch_sampler is None or is_in_data_loader):
        raise UsageError(
            "An iterable gives its samples in its own order, and cannot take a sampler, weights or repeats."
        )
    return batch_sampler.batch_size if is_in_data_loader else None


def _start_worker(worker_init_fn: Callable[[int], None] | None, worker: int) -> None:
    follow_parent_signals(worker)
    if worker_init_fn:
        info = get_worker_info()
        assert info
        # Such a function looks for its own dataset in the info, which is frozen.
        object.__setattr__(info, "dataset", cast(_Fetch, info.dataset).dataset)
        worker_init_fn(worker)


Loaders = dict[str, Loader]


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


def iterable_in(dataset: Any) -> Any:
    """The iterable that its samples come from, or None if they are read by index."""
    if isinstance(dataset, BatchDataset):
        return dataset.iterable
    return dataset if is_iterable(dataset) else None


def check_dataset(dataset: Any) -> None:
    if not (is_map_style(dataset) or is_iterable(dataset) or isinstance(dataset, BatchDataset)):
        raise UsageError(f"{type(dataset).__name__} is not a dataset. It needs __len__ and __getitem__, or __iter__.")


class _Jobs:
    """A sampler whose jobs can be replaced while the workers live on."""

    jobs: Iterable[Job] = ()

    def __iter__(self) -> Iterator[Job]:
        return iter(self.jobs)


class _Fetch(Dataset):
    """The part of loading that runs in a worker: one job gives one whole batch."""

    def __init__(
        self, dataset: Any, collate_fn: Callable[[list[Any]], Any] | None, source: UserIterable | None
    ) -> None:
        self.dataset = dataset
        self._source = source
        self._readers: dict[Route, Reader] = {}
        self.collate_fn = collate_fn
        self.prepare_sample: Callable[[Any], Any] | None = None
        self.prefetched = _FEWEST_PREFETCHED
        self._shards = shards_of(dataset)
        self._shared: deque[list[Tensor]] = deque()
        self._generators: OwnGenerators | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_generators": None}  # A transform may make new ones as it is unpickled.

    def for_new_pass(self) -> "_Fetch":
        """Each pass over an iterable has readers of its own."""
        fetcher = copy.copy(self)
        fetcher._readers = {}
        return fetcher

    def __getitem__(self, job: Job) -> tuple[int, Fetched | TrainerError]:
        if len(self._shared) <= self.prefetched:
            self._shared.append([])
        self._shared.rotate()
        if self._shards:
            self._shards.claim = job.claim
        try:
            position = None
            if self._source:
                samples, position = self._read(self._source, job)
                if not samples:
                    return job.seed, Fetched(None, 0)
                job = job._replace(indices=job.indices[: len(samples)], samples=samples)
            fetched = self._fetch_first(job) if self._generators is None else self._fetch(job, self._generators)
            if get_worker_info() is not None:  # Left to the queue's thread, a failure would hang the run.
                fetched = fetched._replace(batch=map_tensors(_share, fetched.batch))
        except TrainerError as error:  # Were it raised, DataLoader would add a traceback to the message.
            return job.seed, error
        finally:
            if self._shards:
                self._shards.claim = None
        if job.samples_in_step:
            fetched = fetched._replace(
                samples=fetched.samples * (not job.is_padding), samples_in_step=job.samples_in_step
            )
        return job.seed, fetched._replace(position=position) if position else fetched

    def _read(self, source: UserIterable, job: Job) -> tuple[list[Any], dict[str, Any] | None]:
        if (request := job.request) is None:
            return copy.deepcopy([source.first[index] for index in job.indices]), None
        if (reader := self._readers.get(request.route)) is None:
            reader = self._readers[request.route] = Reader(source.iterable, request.route)
            if request.resume_at[0]:
                reader.resume_at(*request.resume_at)
        return reader.read(request.step, request.number), reader.position

    def _fetch_first(self, job: Job) -> Fetched:
        """A dataset may make a generator on first use, or draw something that it keeps from one, such as a split.

        So the first batch is made with its generators untouched; and if it has any, again with them seeded.
        """
        owners = {"dataset": None if self._source else self.dataset, "collate_fn": self.collate_fn}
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
        if job.samples:
            samples = job.samples
        elif hasattr(self.dataset, "__getitems__"):
            samples = self.dataset.__getitems__(job.indices)
        else:
            samples = [self.dataset[index] for index in job.indices]
        if self.prepare_sample:
            samples = list(map(self.prepare_sample, samples))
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


def _unexpanded(tensor: Tensor) -> Tensor:
    """The elements of an expanded tensor share their memory, so it can be neither written to nor pinned."""
    if tensor.layout != torch.strided or tensor.is_nested or 0 not in tensor.stride():
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)  # Unlike `contiguous`, it keeps torchvision's types.


def _share(tensor: Tensor) -> Tensor:
    """DataLoader pins what it gets from a worker before `_place` sees it."""
    tensor = _unexpanded(tensor)
    try:
        if tensor.layout == torch.strided:
            tensor.share_memory_()
    except RuntimeError as error:
        raise UsageError(NO_SHARED_MEMORY) from error
    return tensor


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
