"""The part of loading that runs in a worker: one job gives one whole batch."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset, default_collate, get_worker_info

from trainer.core.containers import map_tensors
from trainer.core.errors import NO_SHARED_MEMORY, TrainerError, UsageError, first_few
from trainer.core.rows import lengths_in, name_of_sample
from trainer.core.seeding import seed_generators
from trainer.data.generators import OwnGenerators, find_generators, seed_own_generators
from trainer.data.order import Fetched, Job
from trainer.data.placing import Placer, unexpanded
from trainer.data.resident import Resident

_SAMPLES_NAMED = 64
BatchedBy = Literal["item", "indices"]
"""How a dataset makes its own batches: each item is one, or it is indexed by a list."""
Allocate = Callable[[int], Tensor]
"""Gives that many bytes, as a flat uint8 tensor."""


class BatchDataset(ABC):
    """A dataset that builds whole batches in memory that the worker reuses, so `on_device` must copy them."""

    iterable: Any = None
    """If its samples come from an iterable. They are then read for it, and given with each job."""
    images: Any = None
    """The dataset whose samples it makes batches of."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def fetch(self, job: Job, allocate: Allocate) -> Fetched: ...

    def resident(self, placer: Placer, workers: int) -> Resident | None:
        """If it can make the same batches on the device."""
        return None


class Fetcher(Dataset):
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.collate_fn: Callable[[list[Any]], Any] | None = None
        self.prepare_sample: Callable[[Any], Any] | None = None
        self.batched_by: BatchedBy | None = None
        self.prefetched = 2
        """How many batches each worker prepares beside the one in use."""
        self._random_dataset = dataset  # the one whose generators are seeded for each batch
        self._shared: deque[list[Tensor]] = deque()
        self._generators: OwnGenerators | None = None
        self._untouched: OwnGenerators | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_generators": None, "_untouched": None}  # A transform may make new ones when unpickled.

    def note_generators(self) -> None:
        """Call it before anything else loads a sample in this process, as their first states decide their seeds."""
        self._untouched = find_generators({"dataset": self._random_dataset, "collate_fn": self.collate_fn})

    def for_new_pass(self) -> Self:
        return self

    def __getitem__(self, job: Job) -> tuple[int, Fetched | TrainerError]:
        if len(self._shared) <= self.prefetched:
            self._shared.append([])
        self._shared.rotate()
        try:
            fetched = self.fetch(job)
            if get_worker_info() is not None:  # Left to the queue's thread, a failure would hang the run.
                fetched = fetched._replace(batch=map_tensors(_share, fetched.batch))
        except TrainerError as error:  # Were it raised, DataLoader would add a traceback to the message.
            return job.seed, error
        if job.samples_in_step:
            fetched = fetched._replace(
                samples=fetched.samples * (not job.is_padding), samples_in_step=job.samples_in_step
            )
        return job.seed, fetched

    def fetch(self, job: Job) -> Fetched:
        """A dataset may make a generator on first use, or draw something that it keeps from one, such as a split.

        So the first batch is made with its generators untouched; and if it has any, again with them seeded.
        """
        if self._generators is not None:
            return self._fetch(job, self._generators)
        owners = {"dataset": self._random_dataset, "collate_fn": self.collate_fn}
        before = find_generators(owners) if self._untouched is None else self._untouched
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
        if self.batched_by:
            return self._own_batch(job)
        samples = job.samples or self._samples_at(job.indices)
        if self.prepare_sample:
            samples = list(map(self.prepare_sample, samples))
        try:
            return Fetched((self.collate_fn or default_collate)(samples), len(job.indices))
        except Exception as error:
            names = [_name_of(self.dataset, index) for index in job.indices]
            error.add_note(f"This was raised in making a batch of the samples {first_few(names, _SAMPLES_NAMED)}.")
            raise

    def _own_batch(self, job: Job) -> Fetched:
        assert self.collate_fn
        if self.batched_by == "indices":
            return Fetched(self.collate_fn(self.dataset[job.indices]), len(job.indices))
        batch = self.collate_fn((job.samples or self._samples_at(job.indices[:1]))[0])
        rows = next(iter(lengths_in(batch)), 1)
        return Fetched(batch, rows, kept=job.indices[:1] * rows)

    def _samples_at(self, indices: list[int]) -> list[Any]:
        dataset = self.dataset
        if hasattr(dataset, "__getitems__"):
            try:
                return dataset.__getitems__(indices)
            except Exception as error:
                for index in indices:
                    try:
                        dataset.__getitems__([index])
                    except type(error):
                        name_sample(error, dataset, index)
                        break
                raise
        samples: list[Any] = []
        try:
            for index in indices:
                samples.append(dataset[index])
        except Exception as error:
            name_sample(error, dataset, index)
            raise
        return samples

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


def name_sample(error: Exception, dataset: Any, index: int) -> None:
    error.add_note(f"This was raised in loading sample {_name_of(dataset, index)} of {type(dataset).__name__}.")


def _name_of(dataset: Any, index: int) -> str:
    with suppress(Exception):
        if (name := name_of_sample(dataset, index)) != str(index):
            return f"{index} ({name})"
    return str(index)


def _share(tensor: Tensor) -> Tensor:
    """DataLoader pins what it gets from a worker before it is placed."""
    tensor = unexpanded(tensor)
    try:
        if tensor.layout == torch.strided:
            tensor.share_memory_()
    except RuntimeError as error:
        raise UsageError(NO_SHARED_MEMORY) from error
    return tensor
