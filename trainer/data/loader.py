"""A Loader turns jobs into batches on the device. Its source says what the jobs are, and workers fetch them."""

import copy
import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import cached_property
from itertools import tee
from typing import Any, Self

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from trainer.core.console import emit
from trainer.core.devices import torch_threads
from trainer.core.errors import TrainerError, UsageError, explaining_size_errors
from trainer.core.layout import Layout, MicroBatch, check_micro_batch_count
from trainer.core.progress import heartbeat
from trainer.core.seeding import derive_seed, keep_generators, seed_generators
from trainer.data.fetching import BatchDataset, BatchedBy
from trainer.data.fingerprints import SAMPLES_COMPARED, Contents, Fingerprint, SampleProbe
from trainer.data.generators import find_generators, search, seed_own_generators
from trainer.data.order import Fetched, FixedBatches, Job, Order, OrderSettings, trial_job
from trainer.data.placing import Placer
from trainer.data.resident import Resident, ResidentTensors
from trainer.data.sources import choose_source
from trainer.data.workers import Pools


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
        may_reside: bool = True,
        contiguous: bool = False,
        batches: int | None = None,
        batched_by: BatchedBy | None = None,
    ) -> None:
        kind: dict[str, Any] = {"contiguous": contiguous, "batches": batches, "is_batched": batched_by == "item"}
        self.source = choose_source(dataset, sampler, batch_sampler, weights, repeats, batch_size, **kind)
        if self.source.is_drawn and collate_fn is not None:
            raise UsageError("A function gives whole micro-batches, so collate_fn= would be ignored. Remove it.")
        self.source.fetcher.batched_by = batched_by
        self._items_are_batches = batched_by == "item"
        self.dataset = dataset
        """What it loads from."""
        self.device = device
        self.workers = 0 if self.source.is_one_shot or self.source.is_drawn else workers
        self.batch_size = batch_size
        self.collate_fn = self.source.fetcher.collate_fn = collate_fn
        self.on_device = on_device
        self.warn: Callable[[str], None] = lambda message: emit(f"warning: {message}", as_error=True)
        self.on_drop: Callable[[Any], None] = lambda error: None
        """Called here, and not in a worker, with the error of each sample that a `BatchDataset` left out."""
        self.may_drop_samples = False
        self.step_costs: Sequence[float] = [1]
        """For the time that is left, the relative cost of a step in each equal share of a phase."""
        self.runs_user_code = type(dataset) is not TensorDataset or collate_fn is not None
        """False if loading is known to be repeatable, and to be safe outside a worker."""
        self._pools = Pools(device.type == "cuda", worker_init_fn)
        self._placer = Placer(device, dtype, channels_last)
        self._resident: Resident | None = None
        if may_reside and collate_fn is None and self.source.has_indices and self.source.has_random_access:
            is_batched = isinstance(dataset, BatchDataset)
            self._resident = (
                dataset.resident(self._placer, workers) if is_batched else ResidentTensors.of(dataset, self._placer)
            )
        self._device_generators = find_generators({"on_device": on_device})
        self._only_jobs: list[Job] = []
        self._held: list[int] = []
        self._fingerprint: Fingerprint | None = None

    def load(self, jobs: Iterable[Job], *, trial: bool = False, readers: int = 1) -> Generator[Fetched, None, None]:
        """The jobs' batches, in order. The workers prepare them while the caller computes.

        A `trial` is a few batches before training, for which no more workers are started than are needed.
        The jobs for an iterable go to that many `readers` in turn.
        """
        if self._resident and not trial:
            return self._cut(self._resident, jobs)
        in_workers = bool(self.workers) and (self.runs_user_code or not trial)
        return self._fetch(jobs, in_workers, trial, readers)

    @property
    def is_resident(self) -> bool:
        return self._resident is not None

    def _cut(self, resident: Resident, jobs: Iterable[Job]) -> Generator[Fetched, None, None]:
        for job in jobs:
            if (batch := resident.batch(job)) is None:
                yield from self._fetch([job], in_workers=False, trial=False, readers=1)
                continue
            heartbeat()
            samples = 0 if job.is_padding else len(job.indices)
            yield Fetched(self._transform(batch, job.seed), samples, (), (), job.samples_in_step)

    def _transform(self, batch: Any, seed: int) -> Any:
        if self.on_device and batch is not None:
            seed_generators(derive_seed(seed, "on device"), self.device)
            seed_own_generators(self._device_generators, seed)
            return self.on_device(batch)
        return batch

    def _fetch(
        self, jobs: Iterable[Job], in_workers: bool, trial: bool, readers: int
    ) -> Generator[Fetched, None, None]:
        source, fetcher = self.source, self.source.fetcher.for_new_pass()

        def fetch(jobs: Iterable[Job]) -> Iterator[tuple[int, Any]]:
            if not in_workers:
                return map(fetcher.__getitem__, jobs)
            workers = 1 if trial else source.workers_for(self.workers, readers)
            return self._pools.fetch(fetcher, jobs, workers, reuses=not trial and fetcher is source.fetcher)

        # While a worker's memory is held here it stays mapped, and costs no page faults when it comes again.
        # For a GPU the batch is a pinned copy instead, which there is no reason to hold.
        is_reused = isinstance(self.dataset, BatchDataset) and not self._pools.pins_memory
        held: deque[Any] = deque(maxlen=(fetcher.prefetched + 1) * self.workers if is_reused else 0)
        with source.fetching(jobs, fetch, self.warn) as results:
            for seed, fetched in results:
                if isinstance(fetched, TrainerError):
                    raise fetched
                heartbeat()
                held.append(fetched)
                for error in fetched.dropped:
                    self.on_drop(error)
                yield Fetched(self._transform(self._placer.to_device(fetched.batch), seed), *fetched[1:])

    def order(self, settings: OrderSettings) -> Order:
        size = (
            self.batch_size
            or settings.layout.micro_batches * (self.source.sampled_batch_size or 0)
            or settings.batch_size
        )
        check_micro_batch_count(size, settings.layout.micro_batches, f"A {settings.name} batch")
        order = self.source.order(settings._replace(batch_size=size))
        return FixedBatches(order, settings.fixed_steps) if settings.fixed_steps else order

    @property
    def indices(self) -> Sequence[int]:
        return [index for job in self._only_jobs for index in job.indices] or self.source.indices

    @property
    def trial_indices(self) -> Sequence[int]:
        return max((job.indices for job in self._only_jobs), key=len, default=None) or self.source.trial_indices

    @property
    def sampled_batch_size(self) -> int | None:
        size = self.source.sampled_batch_size
        return size and size * self.samples_in_item

    @cached_property
    def samples_in_item(self) -> int:
        """For a dataset whose items are batches, the size of the first. Its source counts in items."""
        if not self._items_are_batches:
            return 1
        with keep_generators(self.device), closing(self.load([Job(0, [0])], trial=True)) as loaded:
            return next(loaded).samples

    @property
    def makes_own_batches(self) -> bool:
        """Whether a batch cannot be put together from chosen samples."""
        return self._items_are_batches or self.source.is_drawn

    def whole_pass(
        self, accelerator: Accelerator, batch_size: int, seed: int, consecutive: bool = False
    ) -> Iterator[MicroBatch]:
        """This rank's share of all the samples."""
        ranks, rank = accelerator.num_processes, accelerator.process_index
        if self._only_jobs:
            held = Layout(len(self._only_jobs), ranks, rank, consecutive).held
            return self.micro_batches([self._only_jobs[number] for number in held])
        size = 1 if self._items_are_batches else batch_size
        return self.micro_batches(self.source.whole_pass(size, seed, ranks, rank, consecutive))

    def with_only(self, jobs: Sequence[Job]) -> Self:
        """A loader whose whole pass is those batches."""
        loader: Self = copy.copy(self)
        loader._only_jobs = [job._replace(number=number) for number, job in enumerate(jobs)]
        return loader

    def shortened(self, batches: int, batch_size: int, seed: int) -> "Loader":
        parts = self.source.few_batches(batches, 1 if self._items_are_batches else batch_size)
        return self.with_only([Job(derive_seed(seed, number), part) for number, part in enumerate(parts)])

    def micro_batches(self, jobs: Iterable[Job], *, trial: bool = False) -> Generator[MicroBatch, None, None]:
        """The jobs' batches for an evaluation. One that has lost all its samples is left out."""
        sent, returned = tee(jobs)
        size = len(next(copy.copy(sent), Job(0, [])).indices)
        flags, batches = "--validation-batch-size or --micro-batch-size", self.load(sent, trial=trial)
        with explaining_size_errors("an evaluation batch", size, flags), closing(batches):
            for job, fetched in zip(returned, batches, strict=True):
                if fetched.samples:
                    indices = fetched.kept or job.indices[: fetched.samples]
                    yield MicroBatch(
                        job.number, job.seed, fetched.samples, fetched.batch, indices, job.continues, fetched.carry
                    )
                elif not fetched.dropped:  # An iterable has ended.
                    return

    def load_twice(self, job: Job) -> Iterator[Any]:
        """The same batch twice, to see whether it repeats."""
        with keep_generators(self.device), explaining_size_errors("a batch", len(job.indices), "--micro-batch-size"):
            yield from (fetched.batch for fetched in self.load([job, job], trial=True))

    @property
    def holds_user_data(self) -> bool:
        return self.runs_user_code or type(self.dataset) is TensorDataset

    @property
    def _user_dataset(self) -> Any:
        """None for data that we have read, which its task describes, for a function, and for an unrepeatable stream."""
        if self.source.is_drawn or not (self.holds_user_data and self.source.is_same_everywhere):
            return None
        return self.dataset.images if isinstance(self.dataset, BatchDataset) else self.dataset

    def note_contents(self, contents: Contents) -> None:
        """Call it before `fingerprint`. Both look only once, since loading may change the dataset."""
        if self._fingerprint is None:
            self._held = contents.of(self._user_dataset)

    def fingerprint(self, models: Iterable[nn.Module]) -> Fingerprint:
        if self._fingerprint is None:
            dataset = self._user_dataset
            has_samples = dataset is not None and self.source.has_random_access
            has_samples &= self.source.fetcher.batched_by != "indices"
            # Samples that come from a model which is being trained are not the same at each start.
            layers = {id(layer) for model in models for layer in model.modules()}
            if has_samples and not any(id(each) in layers for _, each in search({"dataset": dataset}, nn.Module)):
                samples, held_later = self._probe(dataset)
                caches = set() if held_later is None else set(self._held) - set(held_later)
                self._fingerprint = Fingerprint([each for each in self._held if each not in caches], samples)
            else:
                self._fingerprint = Fingerprint(self._held, [])
        return self._fingerprint

    def _probe(self, dataset: Any) -> tuple[list[int | None], list[int] | None]:
        probe, job = SampleProbe(dataset, self.source.fetcher), trial_job(range(len(dataset)), SAMPLES_COMPARED, 0)
        with keep_generators(self.device):
            if self.workers and self.runs_user_code:
                ((_, fetched),) = self._pools.fetch(probe, [job], 1, reuses=False)
                return fetched.batch
            self.source.fetcher.note_generators()
            with torch_threads(1):  # as in a worker
                return probe.fetch(job).batch

    def prepare_samples_with(self, function: Callable[[Any], Any]) -> None:
        """Apply it to each sample before the batch is made."""
        self.source.fetcher.prepare_sample = function
        self._resident = None

    def prefetch_at_least(self, batches: int) -> None:
        """Have the workers together prepare that many batches ahead."""
        if self.workers and batches > self.workers * self.source.fetcher.prefetched:
            self.source.fetcher.prefetched = math.ceil(batches / self.workers)
            self.close()

    def close(self) -> None:
        """End the workers that wait for another pass, and take resident data off the device."""
        self._pools.idle.clear()
        if self._resident:
            self._resident.release()


Loaders = dict[str, Loader]
