"""A function as the data. It is called for each micro-batch, under that micro-batch's seed."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils.data import default_convert

from trainer.core.checksums import checksum_of_sample
from trainer.core.containers import named_leaves
from trainer.core.devices import torch_threads
from trainer.core.errors import UsageError
from trainer.core.layout import Layout
from trainer.core.seeding import CPU, derive_seed, keep_generators, seed_generators
from trainer.data.fetching import Fetcher
from trainer.data.generators import OwnGenerators, find_generators, seed_own_generators
from trainer.data.order import CutOrder, Fetched, Job, Order, OrderSettings
from trainer.data.sources.iterated import is_iterable, is_map_style
from trainer.data.sources.source import Source

_SAMPLES_COMPARED = 16
BATCHES = 100
"""How many an evaluation draws by default."""
TAKES_A_SIZE = (
    "A function that is given as data is called with one argument, the size of the micro-batch to return. For one "
    'such as get_batch(split), add that argument, and give lambda size: get_batch("train", size).'
)


def is_function(data: Any) -> bool:
    return callable(data) and not (isinstance(data, type) or is_map_style(data) or is_iterable(data))


def _takes_size(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind(1)
    except TypeError:
        return False
    except ValueError:  # It is built in, as torch.randn is, and has no signature.
        pass
    return True


class Drawn(Source):
    has_indices = has_random_access = False
    is_drawn = True

    def __init__(self, function: Callable[[int], Any], batches: int | None) -> None:
        if batches is not None and batches < 1:
            raise UsageError(f"batches is {batches}, but must be at least 1.")
        if not _takes_size(function):
            raise UsageError(TAKES_A_SIZE)
        self.draws = _Draws(function)
        super().__init__(function, self.draws)
        self.batches = batches
        self.checksums: list[int | None] | None = None
        """Of what it draws for an evaluation, if that has been looked at. Empty if it says nothing of the data."""

    def order(self, settings: OrderSettings) -> Order:
        return DrawnOrder(settings)

    @property
    def indices(self) -> Sequence[int]:
        return range(1 << 30)

    def whole_pass(self, batch_size: int, seed: int, ranks: int, rank: int, consecutive: bool) -> Iterable[Job]:
        for number in Layout(self.batches or BATCHES, ranks, rank, consecutive).held:
            indices = range(number * batch_size, (number + 1) * batch_size)
            yield Job(derive_seed(seed, number), list(indices), None, number)

    def check(self, name: str, is_evaluated: bool) -> None:
        if self.batches and not is_evaluated:
            raise UsageError(f"batches= is for an evaluation, and {name} is trained on. Remove it, and give --steps.")


class _Draws(Fetcher):
    def __init__(self, function: Callable[[int], Any]) -> None:
        super().__init__(function)
        self.device: torch.device = CPU
        self.in_step: Callable[[], AbstractContextManager[object]] = nullcontext
        """Surrounds a step's calls. All ranks enter it equally often, though their numbers of calls may differ."""
        self.in_training: Callable[[int], AbstractContextManager[None]] = lambda number: nullcontext()
        """Surrounds the call for the micro-batch of that number."""
        self.in_evaluation: Callable[[], AbstractContextManager[Any]] = nullcontext
        """Surrounds a call for an evaluation, and gives its carry."""
        self._own: OwnGenerators | None = None

    def fetch(self, job: Job) -> Fetched:
        if self._own is None:
            self._own = find_generators({"function": self.dataset})
        # An evaluation draws the same batches in every run, so that runs with other seeds can be compared.
        seed = job.seed if job.position else derive_seed("evaluation batch", job.indices[0])
        with self.in_training(job.number) if job.position else self.in_evaluation() as carry:
            seed_generators(seed, self.device)
            seed_own_generators(self._own, seed)
            batch = self.dataset(len(job.indices))
        if batch is None or isinstance(batch, Iterator):
            raise UsageError(
                f"A function that is given as data must return one micro-batch of the size that it is given, but gave "
                f"{'None' if batch is None else 'a generator. For one that yields samples, give an IterableDataset'}."
            )
        return _with_its_size(batch, job.indices)._replace(carry=carry)

    def checksums(self, models: Iterable[nn.Module]) -> list[int | None]:
        """Of a small evaluation batch. There are none if it depends on a model, or is not the same twice."""
        job, watcher = Job(0, list(range(_SAMPLES_COMPARED))), _ModelsInUse(models)
        # It may take only some sizes, or need what a later hook sets up.
        with keep_generators(self.device), torch_threads(1), suppress(Exception):
            with watcher, register_module_forward_pre_hook(watcher.note_call):
                first, again = (checksum_of_sample(self.fetch(job).batch) for _ in range(2))
            return [first] if first == again and not watcher.has_seen_one else []
        return []


class _ModelsInUse(TorchFunctionMode):
    def __init__(self, models: Iterable[nn.Module]) -> None:
        super().__init__()
        self.has_seen_one = False
        self._buffers = {id(buffer) for model in models for buffer in model.buffers()}

    def note_call(self, *_: Any) -> None:
        self.has_seen_one = True

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = (leaf for _, leaf in named_leaves((args, kwargs), ""))
        self.has_seen_one |= any(isinstance(leaf, nn.Parameter) or id(leaf) in self._buffers for leaf in leaves)
        return function(*args, **kwargs or {})


def _with_its_size(batch: Any, indices: list[int]) -> Fetched:
    """A function may give another number of rows than it was asked for, as when it lays episodes end to end."""
    leaves = [leaf for _, leaf in named_leaves(batch, "")]
    shapes = [leaf.shape for leaf in leaves if isinstance(leaf, Tensor | np.ndarray) and leaf.ndim]
    if any(isinstance(leaf, np.ndarray) for leaf in leaves):
        batch = default_convert(batch)  # as a DataLoader does
    size, rows = len(indices), {shape[0] for shape in shapes}
    if len(rows) != 1 or any(size in shape for shape in shapes):
        return Fetched(batch, size)
    (count,) = rows
    return Fetched(batch, count, kept=[indices[row * size // count] for row in range(count)])


class DrawnOrder(CutOrder):
    """The whole phase is one epoch. Samples have no indices, and are counted as they come."""

    has_epochs = False

    def __init__(self, settings: OrderSettings) -> None:
        super().__init__(settings)
        self.steps_per_epoch = settings.steps or 0

    def indices(self, step: int) -> list[int]:
        return list(range(step * self.batch_size, (step + 1) * self.batch_size))
