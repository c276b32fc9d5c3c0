"""Turning jobs into batches on the device."""

import pickle
import re
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from accelerate.utils import recursively_apply
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, default_collate, get_worker_info

from trainer.data.plan import Job
from trainer.errors import TrainerError, UsageError
from trainer.seeding import derive_seed, seed_generators

_NO_SHARED_MEMORY = (
    "The loader's workers ran out of shared memory. Enlarge /dev/shm (for Docker, --shm-size), "
    "or lower --workers; --workers 0 needs none."
)


class Loader:
    """A map-style dataset, and how its samples become a batch on the device.

    A batch depends on its job alone, so workers, ranks and earlier batches make no difference to it.
    Loading seeds the global generators.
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
        batch_size: int | None = None,
    ) -> None:
        check_dataset(dataset)
        self.dataset, self.device, self.workers, self.batch_size = dataset, device, workers, batch_size
        self.weights = None if weights is None else _probabilities(weights, len(dataset))
        self._dtype, self._channels_last, self._on_device = dtype, channels_last, on_device
        self._fetch = _Fetch(dataset, collate_fn)
        self._idle: list[DataLoader] = []
        self._copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def load(self, jobs: Iterable[Job], *, ahead: bool = True) -> Generator[Any, None, None]:
        """The jobs' batches, in order. With `ahead`, the workers prepare them while the caller computes."""
        for seed, batch in self._from_workers(jobs) if ahead and self.workers else map(self._fetch.__getitem__, jobs):
            if isinstance(batch, TrainerError):
                raise batch
            batch = recursively_apply(self._to_device, batch)
            if self._on_device:
                seed_generators(derive_seed(seed, "on device"), self.device)
                batch = self._on_device(batch)
            yield batch

    def close(self) -> None:
        """End the workers that wait for another pass."""
        self._idle.clear()

    def _from_workers(self, jobs: Iterable[Job]) -> Iterator[tuple[int, Any]]:
        # Workers that finished a pass are used again. Two passes that are open at once each get their own.
        pool = self._idle.pop() if self._idle else self._new_pool()
        pool.sampler.jobs = jobs  # type: ignore[attr-defined]
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Got pickle error")
                batches = iter(pool)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise UsageError(
                f"Workers are spawned here, so the dataset must be pickled, and it cannot be: {error}. "
                "Define it at the top level of a module, or set workers=0."
            ) from error
        try:
            yield from batches
        except RuntimeError as error:
            if re.search("shared memory|</torch_", f"{error} {error.__cause__}"):  # or torch's name for a piece of it
                raise UsageError(_NO_SHARED_MEMORY) from error
            raise
        self._idle.append(pool)

    def _new_pool(self) -> DataLoader:
        return DataLoader(
            self._fetch,
            batch_size=None,
            sampler=_Jobs(),
            collate_fn=tuple,  # leaves a (seed, batch) pair as it is
            num_workers=self.workers,
            persistent_workers=True,
            pin_memory=self.device.type == "cuda",
            generator=torch.Generator(),  # Otherwise `iter` draws from the global one.
        )

    def _to_device(self, tensor: Tensor) -> Tensor:
        if self._copy_stream is not None and tensor.is_cpu:
            # The host runs ahead of the GPU, so a copy on its own stream overlaps the previous step.
            compute = torch.cuda.current_stream(self.device)
            with torch.cuda.stream(self._copy_stream):
                tensor = tensor.pin_memory().to(self.device, non_blocking=True)  # Workers' batches come pinned.
            compute.wait_stream(self._copy_stream)
            tensor.record_stream(compute)
        tensor = tensor.to(self.device)
        if self._dtype == torch.float64 and tensor.is_floating_point():
            tensor = tensor.double()
        if self._channels_last and tensor.ndim == 4:
            tensor = tensor.contiguous(memory_format=torch.channels_last)
        return tensor


def check_dataset(dataset: Any) -> None:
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
        self.dataset, self.collate_fn = dataset, collate_fn

    def __getitem__(self, job: Job) -> tuple[int, Any]:
        try:
            batch = self._collate(job)
        except TrainerError as error:  # Were it raised, DataLoader would add a traceback to the message.
            return job.seed, error
        if get_worker_info() is not None:
            try:  # Left to the queue's thread, a failure would lose the batch and hang the run.
                recursively_apply(Tensor.share_memory_, batch)
            except RuntimeError:
                return job.seed, UsageError(_NO_SHARED_MEMORY)
        return job.seed, batch

    def _collate(self, job: Job) -> Any:
        if type(self.dataset) is TensorDataset and self.collate_fn is None:
            return list(self.dataset[torch.tensor(job.indices)])
        seed_generators(job.seed)
        if hasattr(self.dataset, "__getitems__"):
            samples = self.dataset.__getitems__(job.indices)
        else:
            samples = [self.dataset[index] for index in job.indices]
        return (self.collate_fn or default_collate)(samples)


def _probabilities(weights: Sequence[float] | Tensor, samples: int) -> np.ndarray:
    values = torch.as_tensor(weights, dtype=torch.float64, device="cpu").numpy()
    if values.shape != (samples,) or not np.isfinite(values).all() or (values < 0).any() or not values.any():
        raise UsageError(f"weights must be {samples} finite numbers, one a sample, none negative and not all 0.")
    return values / values.sum()
