"""Running means of training metrics, which are exact across ranks."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Literal, NamedTuple

import torch
from accelerate import Accelerator
from torch import Tensor

from trainer.core.devices import is_asynchronous
from trainer.core.distributed import gather_objects
from trainer.core.errors import UsageError

Number = Tensor | float

_FIRST_CAPACITY = 1024


class _Stored(NamedTuple):
    """A number that lies at this index of the meters' tensor on the device."""

    index_on_device: int


class Meters:
    """Named values, each with a weight, collected since the last `reset`.

    `update` neither waits for the device nor talks to other ranks. `compute` and `state_dict` do both,
    so every rank must call them.
    """

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._terms: dict[str, list[tuple[float | _Stored, float | _Stored]]] = defaultdict(list)
        device = accelerator.device
        self._asynchronous_type = device.type if is_asynchronous(device) else None
        self._on_device = torch.empty(0, dtype=torch.float32 if device.type == "mps" else torch.float64, device=device)
        self._stored = 0

    def update(self, values: Mapping[str, Number], weight: Number = 1) -> None:
        """Add means over `weight` things, usually a batch's samples. A weight of 0 leaves them out."""
        held_weight = self._hold("weight", weight)
        for name, value in values.items():
            self._terms[name].append((self._hold(name, value), held_weight))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Drop what is added meanwhile, as by a loss function that is run for an evaluation."""
        before = self._terms, self._on_device, self._stored
        self._terms = defaultdict(list)
        self._on_device = self._on_device.new_empty(0)
        self._stored = 0
        try:
            yield
        finally:
            self._terms, self._on_device, self._stored = before

    def compute(self, statistic: Literal["mean", "median", "max"] = "mean") -> dict[str, float]:
        """Each name's weighted mean, weighted median or maximum, over all ranks."""
        measure = {"mean": _mean, "median": _median, "max": lambda terms: terms[-1][0]}[statistic]
        return {name: measure(terms) for name, terms in self.state_dict().items()}

    def reset(self) -> None:
        self._terms.clear()
        self._stored = 0

    def state_dict(self) -> dict[str, list[tuple[float, float]]]:
        """All ranks' terms, sorted, so that their sum does not depend on who held which."""
        stored = self._on_device[: self._stored].tolist()

        def read(number: float | _Stored) -> float:
            return stored[number.index_on_device] if isinstance(number, _Stored) else float(number)

        mine = {name: [(read(value), read(weight)) for value, weight in terms] for name, terms in self._terms.items()}
        pooled: dict[str, list[tuple[float, float]]] = defaultdict(list)
        for theirs in gather_objects(self._accelerator, mine):
            for name, terms in theirs.items():
                pooled[name] += [(value, weight) for value, weight in terms if weight]
        return {name: sorted(terms) for name, terms in sorted(pooled.items()) if terms}

    def load_state_dict(self, state: Mapping[str, list[tuple[float, float]]]) -> None:
        self.reset()
        if self._accelerator.is_main_process:
            self._terms.update({name: list(terms) for name, terms in state.items()})

    def _hold(self, name: str, value: Number) -> float | _Stored:
        """The value as it is now, without its graph. One on a GPU stays there, so that nothing waits for it."""
        if not isinstance(value, Tensor):
            return float(value)
        if value.numel() != 1:
            shape = tuple(value.shape)
            raise UsageError(f"The logged value {name!r} has shape {shape}. Log one number, such as its mean.")
        if self._asynchronous_type is None or value.device.type != self._asynchronous_type:
            return float(value.item())
        if self._stored == len(self._on_device):
            with torch.inference_mode(False):  # A tensor that is made in that mode cannot be written to outside it.
                room = self._on_device.new_empty(max(_FIRST_CAPACITY, self._stored))
                self._on_device = torch.cat([self._on_device, room])
        self._on_device[self._stored] = value.detach().reshape(())
        self._stored += 1
        return _Stored(self._stored - 1)


def _mean(terms: list[tuple[float, float]]) -> float:
    # A hook adds its values once on each rank. Leaving out the copies keeps the rounding the same on any number.
    copies = math.gcd(*Counter(terms).values())
    terms = terms[::copies]
    return sum(value * weight for value, weight in terms) / sum(weight for _, weight in terms)


def _median(terms: list[tuple[float, float]]) -> float:
    left = sum(weight for _, weight in terms) / 2
    for value, weight in terms:
        left -= weight
        if left <= 0:
            return value
    return math.nan
