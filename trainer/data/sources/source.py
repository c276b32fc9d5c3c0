"""All that training, evaluations and trials ask of a source. The defaults suit a dataset with indices."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from trainer.core.errors import UsageError
from trainer.data.fetching import Fetcher
from trainer.data.order import Job, Order, OrderSettings, trial_job, whole_pass

Results = Iterator[tuple[int, Any]]
"""For each job, its seed, and what was fetched or the error."""
Fetch = Callable[[Iterable[Job]], Results]
Gather = Callable[[Any], list[Any]]
"""Gives every rank's value."""


class Source(ABC):
    has_indices = True
    """Whether its samples can be counted, and any one of them can be read again."""
    has_random_access = True
    """Whether any sample can be read at once, with nothing to fetch first."""
    is_same_everywhere = True
    """Whether every rank and every start must find the same samples."""
    is_drawn = False
    """Whether a function makes each batch, in this process, from the models as they then are."""
    is_one_shot = False
    """Whether it can be read only once, and only in this process."""

    def __init__(self, dataset: Any, fetcher: Fetcher | None = None) -> None:
        self.dataset = dataset
        self.fetcher = fetcher or Fetcher(dataset)

    @abstractmethod
    def order(self, settings: OrderSettings) -> Order:
        """The order in which one phase trains on it."""

    @property
    def sampled_batch_size(self) -> int | None:
        """The size of the largest batch of a DataLoader or a batch sampler."""
        return None

    @property
    def indices(self) -> Sequence[int]:
        """The samples of one pass. Of an iterable, only its first few."""
        return range(len(self.dataset))

    @property
    def trial_indices(self) -> Sequence[int]:
        """Samples that may be put together in a batch."""
        return self.indices

    def whole_pass(self, batch_size: int, seed: int, ranks: int, rank: int, consecutive: bool) -> Iterable[Job]:
        """This rank's share of an evaluation."""
        indices = self.indices
        jobs = whole_pass(len(indices), batch_size, seed, ranks, rank, consecutive)
        if len(indices) == len(self.dataset):
            return jobs
        return (job._replace(indices=[indices[place] for place in job.indices]) for job in jobs)

    def few_batches(self, count: int, batch_size: int) -> list[list[int]]:
        """From across the set, for a shortened evaluation."""
        chosen = trial_job(self.trial_indices, count * batch_size, 0).indices
        return [chosen[first::count] for first in range(min(count, len(chosen)))]

    def shorten_epochs(self, samples: int, batches: int) -> None:  # noqa: B027
        """If it can, keep only that many samples, or of a batch sampler's batches. Call it before any is read."""

    @property
    def can_go_back(self) -> bool:
        """Whether any step's batches can be loaded without those before it."""
        return self.has_indices or self.is_drawn

    def fetching(
        self, jobs: Iterable[Job], fetch: Fetch, warn: Callable[[str], None]
    ) -> AbstractContextManager[Results]:
        """For as long as a pass lasts."""
        return nullcontext(fetch(jobs))

    def workers_for(self, workers: int, readers: int) -> int:
        return workers

    def check(self, name: str, is_evaluated: bool) -> None:
        if self.has_indices and not len(self.dataset):
            raise UsageError(f"The {name} set is empty.")

    def examine(self, name: str, gather: Gather, is_evaluated: bool) -> None:  # noqa: B027
        """The checks that need all ranks. Each must call it before the source is used."""

    def fingerprints(self, name: str, is_trained_on: bool) -> dict[str, Any]:
        """They are stored with the run, which is resumed only with the same ones."""
        return {}

    def changed_attribute(self) -> str | None:
        """The name of an attribute of a user's sampler that has been changed since it was copied."""
        return None
