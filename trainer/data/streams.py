"""The training data of one phase: one stream or several, read in step with each other."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from itertools import islice
from typing import Any

from trainer.data.loader import Fetched, Loader
from trainer.data.plan import Job, Layout, Stream


class Streams:
    def __init__(self, loaders: Mapping[str, Loader], batch_size: int, layout: Layout, seed: int) -> None:
        self._loaders = loaders
        self._plans = {
            name: Stream(
                name,
                len(each.dataset),
                each.batch_size or batch_size,
                layout,
                seed,
                each.cumulative_weights,
                each.repeats,
            )
            for name, each in loaders.items()
        }
        first = next(iter(loaders))
        self.lead, self.device = self._plans[first], loaders[first].device
        """The first stream decides the length of an epoch, and the size that a micro-batch is said to have."""

    def batches(self, steps: range) -> Generator[tuple[list[Any], list[int]], None, None]:
        """For each step, this rank's micro-batches and their sizes. With several streams, each is a dict by name."""
        with ExitStack() as stack:
            sources = {
                name: stack.enter_context(closing(loader.load(self._plans[name].jobs(steps))))
                for name, loader in self._loaders.items()
            }
            together = zip(*sources.values(), strict=True)
            micro_batches = (_named(sources, each) for each in together) if len(sources) > 1 else sources.popitem()[1]
            count = len(self.lead.layout.held)
            for _ in steps:
                held = list(islice(micro_batches, count))
                yield [each.batch for each in held], [each.samples for each in held]

    def first_jobs(self, steps: range) -> dict[str, Job]:
        """Each stream's first micro-batch on this rank."""
        return {name: next(plan.jobs(steps)) for name, plan in self._plans.items()}

    def sample_names(self, step: int) -> dict[str, list[str]]:
        """Each stream's global batch, by file name if its dataset has a `sample_name`, else by index."""
        return {
            name: list(map(getattr(loader.dataset, "sample_name", str), self._plans[name].indices(step)))
            for name, loader in self._loaders.items()
        }


def _named(names: Iterable[str], fetched: Sequence[Fetched]) -> Fetched:
    """A micro-batch that has lost all of a stream's samples cannot be computed on."""
    batch = {name: each.batch for name, each in zip(names, fetched, strict=True)}
    return Fetched(batch, fetched[0].samples if all(each.samples for each in fetched) else 0)
