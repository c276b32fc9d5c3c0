"""The processes that fetch a loader's batches, which are those of torch's DataLoader."""

import pickle
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, cast

import torch
from torch.utils.data import DataLoader, get_worker_info

from trainer.core.errors import NO_SHARED_MEMORY, UsageError, explaining_dead_workers
from trainer.data.fetching import Fetcher
from trainer.data.order import Job
from trainer.launch.lifetime import follow_parent_signals, starting_workers
from trainer.libraries.torch_internals import set_dataset_of_worker


class Pools:
    """Workers that finished a pass are used again. Two passes that are open at once each get their own."""

    def __init__(self, pins_memory: bool, worker_init_fn: Callable[[int], None] | None) -> None:
        self.pins_memory = pins_memory
        self.idle: list[DataLoader] = []
        self._worker_init_fn = worker_init_fn

    def fetch(self, fetcher: Fetcher, jobs: Iterable[Job], workers: int, reuses: bool) -> Iterator[tuple[int, Any]]:
        pool = self.idle.pop() if self.idle and reuses else self._new_pool(fetcher, workers)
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
        if reuses:
            self.idle.append(pool)

    def _new_pool(self, fetcher: Fetcher, workers: int) -> DataLoader:
        return DataLoader(
            fetcher,
            batch_size=None,
            sampler=_Jobs(),
            collate_fn=tuple,  # leaves a (seed, batch) pair as it is
            num_workers=workers,
            prefetch_factor=fetcher.prefetched,
            persistent_workers=True,
            worker_init_fn=partial(_start_worker, self._worker_init_fn),
            pin_memory=self.pins_memory,
            generator=torch.Generator(),  # Otherwise `iter` draws from the global one.
        )


class _Jobs:
    """A sampler whose jobs can be replaced while the workers live on."""

    jobs: Iterable[Job] = ()

    def __iter__(self) -> Iterator[Job]:
        return iter(self.jobs)


def _start_worker(worker_init_fn: Callable[[int], None] | None, worker: int) -> None:
    follow_parent_signals(worker)
    if worker_init_fn:
        info = get_worker_info()
        assert info
        set_dataset_of_worker(cast(Fetcher, info.dataset).dataset)  # Such a function looks for its own dataset there.
        worker_init_fn(worker)
