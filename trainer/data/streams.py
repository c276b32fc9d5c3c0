"""The training data of one phase: each step's micro-batches, from one set or several."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from itertools import islice
from time import perf_counter
from typing import Any

from trainer.core.errors import explaining_size_errors
from trainer.core.labels import labelled
from trainer.core.rows import name_of_sample
from trainer.data.loader import Loader, Loaders
from trainer.data.order import Fetched, Job, Order, OrderSettings
from trainer.data.sources.drawn import Drawn
from trainer.data.sources.source import Gather


class Streams:
    """Several sets are read in step with each other."""

    def __init__(self, loaders: Loaders, settings: OrderSettings) -> None:
        self.loaders = loaders
        self.orders = {
            name: loader.order(settings._replace(name=name, may_pad=settings.may_pad and not place))
            for place, (name, loader) in enumerate(loaders.items())
        }
        # The first stream decides the length of an epoch, and the size that a batch is said to have.
        first = next(iter(self.orders.values()))
        self.steps_per_epoch = first.steps_per_epoch
        self.has_epochs = first.has_epochs
        self.can_go_back = all(loader.source.can_go_back for loader in loaders.values())
        drawn = [loader.source for loader in loaders.values() if isinstance(loader.source, Drawn)]
        self.is_drawn = bool(drawn)
        self._around_step = drawn[0].draws.in_step if drawn else nullcontext
        self._samples_in_item = next(iter(loaders.values())).samples_in_item
        self.batch_size = first.batch_size * self._samples_in_item
        self.samples_in_step = self.batch_size
        """Of the first stream on all ranks, in the step that was loaded last."""
        self.step_costs = next(iter(loaders.values())).step_costs
        may_drop = settings.layout.ranks > 1 and any(loader.may_drop_samples for loader in loaders.values())
        self.may_leave_ranks_empty = may_drop or first.may_pad
        """Whether a micro-batch may only pad a step, or may have no sample that can be read."""
        self.layout = settings.layout
        self.held = self.layout.held
        """The numbers of this rank's micro-batches."""
        self.seconds_waited = 0.0
        """How long the host has waited for batches, since the session last took this."""

    @contextmanager
    def batches(self, steps: range) -> Iterator[Iterator[tuple[list[Any], list[int]]]]:
        """For each step, this rank's micro-batches and their sizes. With several streams, each is a dict by name."""
        for loader in self.loaders.values():  # All of the next step's micro-batches load while this one computes.
            loader.prefetch_at_least(len(self.held))
        with ExitStack() as stack:
            largest = self.layout.largest(self.batch_size)
            stack.enter_context(explaining_size_errors("a micro-batch", largest, "--micro-batch-size"))
            sources = []
            for name, order in self.orders.items():
                batches = self.loaders[name].load(order.jobs(steps), readers=order.readers)
                sources.append(order.taking(stack.enter_context(closing(batches))))
            together = (_by_name(self.loaders, fetched) for fetched in zip(*sources, strict=True))
            source = together if len(sources) > 1 else sources[0]
            yield (self._next_step(source) for _ in steps)

    def describe(self) -> list[tuple[str, str | None]]:
        return [each for name, order in self.orders.items() for each in order.describe(self.loaders[name].workers)]

    def _next_step(self, source: Iterator[Fetched]) -> tuple[list[Any], list[int]]:
        began = perf_counter()
        with labelled("data"), self._around_step():
            fetched = list(islice(source, len(self.held)))
        self.seconds_waited += perf_counter() - began
        self.samples_in_step = (fetched[0].samples_in_step or 0) * self._samples_in_item or self.batch_size
        return [each.batch for each in fetched], [each.samples for each in fetched]

    def first_jobs(self, steps: range) -> dict[str, Job]:
        """Each stream's first micro-batch on this rank."""
        return {name: order.first_job(steps) for name, order in self.orders.items()}

    def first_epoch_as_a_set(self) -> Loader:
        """The first stream's very micro-batches, to be evaluated on. The layout must be that of a single rank."""
        name, order = next(iter(self.orders.items()))
        jobs = order.jobs(range(self.steps_per_epoch))
        return self.loaders[name].with_only([Job(job.seed, job.indices) for job in jobs if not job.is_padding])

    def indices(self, step: int) -> dict[str, list[int]]:
        """Each stream's global batch."""
        return {name: order.indices(step) for name, order in self.orders.items()}

    def part_of(self, name: str, batches: list[Any]) -> list[Any]:
        """One stream's share of a step's micro-batches."""
        return [batch[name] for batch in batches] if len(self.loaders) > 1 else batches

    def held_indices(self, name: str, step: int) -> list[list[int]]:
        """The samples in each of this rank's micro-batches of a stream. An iterable's are counted as they come."""
        order = self.orders[name]
        if self.loaders[name].source.has_indices:
            return [job.indices for job in order.jobs(range(step, step + 1))]
        spans = (self.layout.span(order.batch_size, number) for number in self.held)
        return [order.indices(step)[span.start : span.stop] for span in spans]

    def load_again(self, name: str, step: int) -> list[Any]:
        """This rank's micro-batches of an earlier step, from a stream with indices."""
        jobs = self.orders[name].jobs(range(step, step + 1))
        return [fetched.batch for fetched in self.loaders[name].load(jobs, trial=True)]

    def sample_names(self, step: int) -> dict[str, list[str]]:
        """The same by file name, if a dataset has a `sample_name`."""
        return {
            name: [name_of_sample(self.loaders[name].dataset, index) for index in indices]
            for name, indices in self.indices(step).items()
        }


class Positions:
    """The positions of all ranks' readers, for a checkpoint. Every rank must call `state_dict`."""

    def __init__(self, orders: Mapping[str, Order], gather: Gather) -> None:
        self.orders = {name: order for name, order in orders.items() if order.positions is not None}
        self._gather = gather

    def state_dict(self) -> dict[str, Any]:
        newest: dict[str, dict[int, Any]] = {name: {} for name in self.orders}
        for theirs in self._gather({name: order.positions for name, order in self.orders.items()}):
            for name, positions in theirs.items():
                for reader, position in positions.items():
                    if position["step"] > newest[name].get(reader, {"step": -1})["step"]:
                        newest[name][reader] = position
        return {name: dict(sorted(positions.items())) for name, positions in newest.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, order in self.orders.items():
            order.positions = dict(state.get(name, {}))


def _by_name(names: Iterable[str], fetched: Sequence[Fetched]) -> Fetched:
    """A micro-batch that has lost all of a stream's samples cannot be computed on."""
    batch = {name: each.batch for name, each in zip(names, fetched, strict=True)}
    samples = fetched[0].samples if all(each.samples for each in fetched) else 0
    return Fetched(batch, samples, samples_in_step=fetched[0].samples_in_step)
