"""The training data of one phase: each step's micro-batches, from one set or several."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import islice
from time import perf_counter
from typing import Any

from trainer.core.errors import explaining_size_errors
from trainer.core.layout import Layout
from trainer.data.loader import Fetched, Loader, Loaders
from trainer.data.order import FixedBatches, Job, Stream
from trainer.data.samplers import SampledStream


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
    ) -> None:
        """Unless the first stream `may_pad`, a batch sampler's last batches are dropped if they do not fill a step."""
        self._loaders = loaders
        self._orders: dict[str, Stream | SampledStream | FixedBatches] = {}
        for name, loader in loaders.items():
            size = loader.batch_size or layout.micro_batches * (loader.sampled_batch_size or 0) or batch_size
            if loader.sampling:
                pads = may_pad and not self._orders
                self._orders[name] = SampledStream(name, loader.sampling, size, layout, seed, pads, warn)
            else:
                weights = loader.cumulative_weights
                self._orders[name] = Stream(name, len(loader.dataset), size, layout, seed, weights, loader.repeats)
            if fixed_steps:
                self._orders[name] = FixedBatches(self._orders[name], fixed_steps)
        # The first stream decides the length of an epoch, and the size that a batch is said to have.
        first = next(iter(self._orders.values()))
        self.steps_per_epoch = first.steps_per_epoch
        self.batch_size = first.batch_size
        self.samples_in_step = self.batch_size
        """Of the first stream on all ranks, in the step that was loaded last."""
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
        self.samples_in_step = fetched[0].samples_in_step or self.batch_size
        return [each.batch for each in fetched], [each.samples for each in fetched]

    def first_jobs(self, steps: range) -> dict[str, Job]:
        """Each stream's first micro-batch on this rank."""
        return {name: next(order.jobs(steps)) for name, order in self._orders.items()}

    def first_epoch_as_a_set(self) -> Loader:
        """The first stream's very micro-batches, to be evaluated on. The layout must be that of a single rank."""
        name, order = next(iter(self._orders.items()))
        jobs = order.jobs(range(self.steps_per_epoch))
        return self._loaders[name].with_only([Job(job.seed, job.indices) for job in jobs if not job.is_padding])

    def sample_names(self, step: int) -> dict[str, list[str]]:
        """Each stream's global batch, by file name if its dataset has a `sample_name`, else by index."""
        return {
            name: list(map(getattr(loader.dataset, "sample_name", str), self._orders[name].indices(step)))
            for name, loader in self._loaders.items()
        }


def _by_name(names: Iterable[str], fetched: Sequence[Fetched]) -> Fetched:
    """A micro-batch that has lost all of a stream's samples cannot be computed on."""
    batch = {name: each.batch for name, each in zip(names, fetched, strict=True)}
    samples = fetched[0].samples if all(each.samples for each in fetched) else 0
    return Fetched(batch, samples, samples_in_step=fetched[0].samples_in_step)
