"""A user's sampler, batch sampler or DataLoader, made into a function of the run's seed and the step.

Each rank lists a whole epoch of a copy of the sampler, under the same seed, and then takes its own micro-batches.
"""

import copy
import hashlib
import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler, default_collate

from trainer.core.containers import attributes_of, sums_of_bits
from trainer.core.errors import UsageError
from trainer.core.layout import Layout
from trainer.core.progress import heartbeat
from trainer.core.seeding import CPU, derive_seed, seeded
from trainer.data.generators import find_generators, seed_own_generators
from trainer.data.order import Job, Order, OrderSettings
from trainer.data.sources.iterated import is_iterable
from trainer.data.sources.source import Source

_STATELESS = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    DistributedSampler,
)


def options_of(loader: DataLoader, given: dict[str, Any]) -> dict[str, Any]:
    """The `given` arguments of `Loader`, with what a DataLoader says about its dataset's batches."""
    if type(loader).__module__.startswith("accelerate."):
        raise UsageError("The DataLoader has been through accelerator.prepare. Pass it as it was before that.")
    if type(loader).__iter__ is not DataLoader.__iter__ and not type(loader).__module__.startswith("timm."):
        raise UsageError(
            f"{type(loader).__name__} overrides __iter__, which the Trainer would never call. Move what it does to a "
            "batch into collate_fn, or into on_device= of self.loader."
        )
    own: dict[str, Any] = {"batch_sampler": loader.batch_sampler, "worker_init_fn": loader.worker_init_fn}
    own |= {} if loader.collate_fn is default_collate else {"collate_fn": loader.collate_fn}
    if loader.batch_sampler is None:  # With batch_size=None, the dataset makes the batches.
        if not is_iterable(loader.dataset) and _gives_lists(loader):
            own |= {"batch_sampler": loader.sampler, "batched_by": "indices"}
        else:
            own |= {"batch_sampler": BatchSampler(loader.sampler, 1, drop_last=False), "batched_by": "item"}
    for name in (name for name in own if given.get(name) is not None):
        raise UsageError(f"self.loader was given {name}=, and a DataLoader that has its own. Give only one of them.")
    return given | own


def _gives_lists(loader: DataLoader) -> bool:
    """Whether its sampler does, so that the dataset is indexed by a whole batch's indices."""
    with seeded(0, CPU):
        first = next(iter(copy.deepcopy(loader.sampler, {id(loader.dataset): loader.dataset})), None)
    return isinstance(first, Sequence) or bool(getattr(first, "ndim", 0))


def dataset_of(source: Any) -> Any:
    return source.dataset if isinstance(source, DataLoader) else source


def with_dataset(source: Any, dataset: Any) -> Any:
    """The same DataLoader over a wrapped dataset; or that dataset alone, if `source` is no DataLoader."""
    if not isinstance(source, DataLoader):
        return dataset
    loader = copy.copy(source)
    vars(loader)["dataset"] = dataset  # A DataLoader refuses the assignment.
    return loader


class Epoch(NamedTuple):
    indices: np.ndarray
    starts: np.ndarray
    """Where each of a batch sampler's batches begins in `indices`, and where the last one ends."""


class Sampled(Source):
    """Lists the epochs of a sampler or a batch sampler. The user's own object is never iterated, and stays as it is."""

    def __init__(self, dataset: Any, sampler: Any, gives_batches: bool, limit: int | None = None) -> None:
        if isinstance(sampler, Iterator):
            raise UsageError("The sampler is an iterator, which gives one epoch only. Give an object with __iter__.")
        super().__init__(dataset)
        self.gives_batches = gives_batches
        self._limit = limit  # Each epoch ends after that many of the sampler's items.
        self._original = sampler
        self.name = type(_inner(sampler)).__name__
        self.is_stateless = type(_inner(sampler)) in _STATELESS or type(sampler) in (list, tuple, range)
        """Whether every epoch is as long, and can be listed without listing those before it."""
        self.fixed_batch_size: int | None = sampler.batch_size if type(sampler) is BatchSampler else None
        self._first_epochs: dict[int, Epoch] = {}
        self._attributes = self._read_attributes()
        self._pristine = self._copy(sampler)

    def epochs(self, seed: int, first: int = 0) -> Iterator[Epoch]:
        sampler = self._copy(self._pristine)
        generators = find_generators({"sampler": sampler})
        for number in range(first, 2**62):
            epoch_seed = derive_seed(seed, "sampler", number)
            with seeded(epoch_seed, CPU):
                seed_own_generators(generators, epoch_seed)
                if (part := next((each for each in _parts(sampler) if hasattr(each, "set_epoch")), None)) is not None:
                    part.set_epoch(number)
                epoch = self._listed(sampler)
            heartbeat()
            yield epoch

    def first_epoch(self, seed: int = 0) -> Epoch:
        if seed not in self._first_epochs:
            self._first_epochs[seed] = next(self.epochs(seed))
        return self._first_epochs[seed]

    def order(self, settings: OrderSettings) -> Order:
        return SampledOrder(self, settings)

    @property
    def sampled_batch_size(self) -> int | None:
        return (self.fixed_batch_size or int(np.diff(self.first_epoch().starts).max())) if self.gives_batches else None

    @property
    def indices(self) -> Sequence[int]:
        return self.chosen or super().indices

    @property
    def trial_indices(self) -> Sequence[int]:
        return max(self.own_batches, key=len) if self.own_batches else self.indices

    def whole_pass(self, batch_size: int, seed: int, ranks: int, rank: int, consecutive: bool) -> Iterable[Job]:
        if not (batches := self.own_batches):
            return super().whole_pass(batch_size, seed, ranks, rank, consecutive)
        held = Layout(len(batches), ranks, rank, consecutive).held
        return [Job(derive_seed(seed, number), batches[number], None, number) for number in held]

    def few_batches(self, count: int, batch_size: int) -> list[list[int]]:
        if batches := self.own_batches:
            return batches[:: max(1, len(batches) // count)][:count]
        return super().few_batches(count, batch_size)

    def shorten_epochs(self, samples: int, batches: int) -> None:
        self._limit = batches if self.gives_batches else samples

    def check(self, name: str, is_evaluated: bool) -> None:
        super().check(name, is_evaluated)
        if is_evaluated and self.chosen is None:
            raise UsageError(
                f"The {name} set's {self.name} draws some samples more than once, and in an evaluation each must "
                "count once. Remove it."
            )

    def fingerprints(self, name: str, is_trained_on: bool) -> dict[str, Any]:
        if not is_trained_on:
            return {}
        digest = hashlib.sha256(b"".join(part.tobytes() for part in self.first_epoch()))
        return {f"{name} sampler": f"{self.name} {digest.hexdigest()[:12]}"}

    @cached_property
    def chosen(self) -> list[int] | None:
        """The samples of an epoch with nothing dropped, in the dataset's order. None if it draws any of them twice."""
        inner = _inner(self._pristine)
        limit = self._limit and self._limit * (self.fixed_batch_size or 1)
        source = self if inner is self._pristine else Sampled(self.dataset, inner, False, limit)
        drawn = source.first_epoch().indices
        chosen = np.unique(drawn)
        return chosen.tolist() if len(chosen) == len(drawn) else None

    @cached_property
    def own_batches(self) -> list[list[int]] | None:
        """For an evaluation, the batches of a sampler that does not shuffle. They may group samples by their sizes."""
        if not self.gives_batches or self.chosen is None:
            return None
        if (size := self.fixed_batch_size) and self.is_stateless:
            inner = _inner(self._pristine)
            if type(inner) not in (data.SequentialSampler, list, tuple, range):
                return None
            in_order = list(islice(inner, len(self.chosen)))
            return [in_order[first : first + size] for first in range(0, len(in_order), size)]
        indices, starts = self.first_epoch()
        if len(indices) < len(self.chosen):  # A BatchSampler has dropped its last batch.
            return None
        return [batch.tolist() for batch in np.split(indices, starts[1:-1])]

    def changed_attribute(self) -> str | None:
        now = self._read_attributes()
        return next((name for name, value in self._attributes.items() if now.get(name) != value), None)

    def _read_attributes(self) -> dict[str, Any]:
        def summary(value: Any) -> Any:
            if isinstance(value, Tensor):
                return sums_of_bits([value])
            if isinstance(value, np.ndarray):
                return hash(value.tobytes())
            return len(value) if isinstance(value, list | dict) else value if isinstance(value, int | str) else None

        held = ((name, value) for part in _parts(self._original) for name, value in attributes_of(part).items())
        return {
            name: repr(value) if isinstance(value, float) else summary(value)
            for name, value in held
            if "epoch" not in name
        }

    def _copy(self, original: Any) -> Any:
        held = (value for part in _parts(original) for value in attributes_of(part).values())
        datasets = [self.dataset, *(value for value in held if isinstance(value, Dataset))]
        try:
            sampler = copy.deepcopy(original, {id(dataset): dataset for dataset in datasets})
        except (RuntimeError, TypeError) as error:
            raise UsageError(f"{self.name} must be copied for the run to resume, and cannot be: {error}") from error
        for part in _parts(sampler):
            if type(part) is DistributedSampler:  # The Trainer shares out the batches, so it is made to list them all.
                part.num_replicas, part.rank = 1, 0
                part.num_samples = part.total_size = len(part.dataset)  # type: ignore[arg-type]
            elif any(getattr(part, name, 1) not in (1, None) for name in ("num_replicas", "world_size")):
                raise UsageError(
                    f"{type(part).__name__} gives each rank a share of the data, and the Trainer does that itself. "
                    "Build it for one replica, with num_replicas=1 and rank=0."
                )
        return sampler

    def _listed(self, sampler: Any) -> Epoch:
        try:
            items = islice(sampler, self._limit)
            batches = [list(batch) for batch in items if len(batch)] if self.gives_batches else []
            indices = np.fromiter(chain.from_iterable(batches) if self.gives_batches else items, np.int64)
        except (TypeError, ValueError) as error:
            expected = "lists of indices" if self.gives_batches else "indices. For lists of them, use batch_sampler="
            raise UsageError(f"{self.name} must give {expected}. Listing it failed with: {error}") from error
        if not len(indices):
            raise UsageError(f"{self.name} gives no batch. Lower its batch size, or give it more samples.")
        return Epoch(indices, np.cumsum([0, *map(len, batches)]))


def _inner(sampler: Any) -> Any:
    return sampler.sampler if type(sampler) is BatchSampler else sampler


def _parts(sampler: Any) -> list[Any]:
    """A sampler and those that it wraps."""
    inner = getattr(sampler, "sampler", None)
    return [sampler] if inner is None else [sampler, *_parts(inner)]


class SampledOrder(Order):
    """The order in which a sampler has training visit a dataset.

    A batch sampler's batch is one micro-batch. A plain sampler's indices are cut into global batches, and the remainder
    is dropped. Epochs follow each other whole, even if a later one takes more or fewer steps than the first.
    """

    def __init__(self, source: Sampled, settings: OrderSettings) -> None:
        self.batch_size = settings.batch_size
        self._source = source
        self._name, self._warn, self._keeps_last_batches = settings.name, settings.warn, settings.may_pad
        self._layout, self._seed = settings.layout, settings.seed
        self._epoch = source.first_epoch(self._seed)
        self._number = 0
        self._later_epochs: Iterator[Epoch] | None = None
        self.steps_per_epoch = self._steps_in(self._epoch)
        self._first_steps = [0, self.steps_per_epoch]
        count = self._layout.micro_batches
        is_always_full = source.is_stateless and (len(self._epoch.starts) - 1) % count == 0
        self.may_pad = settings.may_pad and source.gives_batches and count > 1 and not is_always_full

    def indices(self, step: int) -> list[int]:
        return list(chain.from_iterable(self._micro_batches(step)))

    def jobs(self, steps: range) -> Iterator[Job]:
        for step in steps:
            batches = self._micro_batches(step)
            samples = sum(map(len, batches))
            for number in self._layout.held:
                # Every rank needs something to give to `train_step`, so a missing batch is a copy that does not count.
                is_padding = number >= len(batches)
                indices = batches[0 if is_padding else number]
                seed = derive_seed(self._seed, step, number)
                yield Job(seed, indices, (step, steps.stop), is_padding=is_padding, samples_in_step=samples)

    def _micro_batches(self, step: int) -> list[list[int]]:
        place = self._go_to(step)
        indices, starts = self._epoch
        count = self._layout.micro_batches
        if self._source.gives_batches:
            bounds = starts[place * count : (place + 1) * count + 1]
            return [part.tolist() for part in np.split(indices[bounds[0] : bounds[-1]], bounds[1:-1] - bounds[0])]
        batch = indices[place * self.batch_size : (place + 1) * self.batch_size]
        return [batch[self._layout.span(self.batch_size, number)].tolist() for number in range(count)]

    def _go_to(self, step: int) -> int:
        """Make the step's epoch the current one, and return the step's place in it."""
        if self._source.is_stateless:
            number, place = divmod(step, self.steps_per_epoch)
            if number != self._number:
                self._number, self._epoch = number, next(self._source.epochs(self._seed, number))
            return place
        # Any other sampler may keep state from one epoch to the next, so a resumed run lists them all again.
        while (number := bisect_right(self._first_steps, step) - 1) != self._number:
            if self._later_epochs is None or number < self._number:
                self._later_epochs, self._number = self._source.epochs(self._seed), -1
            self._epoch = next(self._later_epochs)
            self._number += 1
            if self._number + 1 == len(self._first_steps):
                self._note_length(self._steps_in(self._epoch))
        return step - self._first_steps[self._number]

    def _note_length(self, steps: int) -> None:
        were_alike = all(later - earlier == self.steps_per_epoch for earlier, later in pairwise(self._first_steps))
        if were_alike and steps != self.steps_per_epoch:
            self._warn(
                f"the {self._name} sampler's epochs differ in length: {self.steps_per_epoch} steps, and then {steps}. "
                "They are read whole, one after another, but --epochs and evaluations count in the first one's length."
            )
        self._first_steps.append(self._first_steps[-1] + steps)

    def _steps_in(self, epoch: Epoch) -> int:
        if self._source.gives_batches:
            rounded = math.ceil if self._keeps_last_batches else math.floor
            steps = rounded((len(epoch.starts) - 1) / self._layout.micro_batches)
        else:
            steps = len(epoch.indices) // self.batch_size
        if not steps:
            raise UsageError(
                f"The {self._name} sampler gives {len(epoch.indices)} samples, too few for a step. Lower --batch-size."
            )
        return steps
