"""Running means of training metrics, which are exact across ranks."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Literal

import torch
from accelerate import Accelerator
from torch import Tensor

from trainer.core.distributed import gather_objects
from trainer.core.errors import UsageError
from trainer.step.readings import Number, Readings

Terms = dict[str, list[tuple[float, float]]]
"""For each name, its values with their weights."""


class Meters:
    """Named values, each with a weight, collected since the last `reset`.

    `update` neither waits for the device nor talks to other ranks. `compute` and `state_dict` do both,
    so every rank must call them.
    """

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._terms: Terms = defaultdict(list)  # It is replaced and never cleared, as unread numbers refer to it.
        self._readings = Readings(accelerator.device)

    @torch.compiler.disable
    def update(self, values: Mapping[str, Number], weight: Number = 1) -> None:
        """Add means over `weight` things, usually a batch's samples. A weight of 0 leaves them out."""
        check_numbers([*values.items(), ("weight", weight)])
        self._readings.add([*values.values(), weight], partial(_add_terms, self._terms, list(values)))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Drop what is added meanwhile, as by a loss function that is run for an evaluation."""
        before = self._terms, self._readings
        self._terms, self._readings = defaultdict(list), Readings(self._accelerator.device)
        try:
            yield
        finally:
            self._terms, self._readings = before

    def compute(self, statistic: Literal["mean", "median", "max"] = "mean") -> dict[str, float]:
        """Each name's weighted mean, weighted median or maximum, over all ranks."""
        measure = {"mean": _mean, "median": _median, "max": lambda terms: terms[-1][0]}[statistic]
        return {name: measure(terms) for name, terms in self.state_dict().items()}

    def reset(self) -> None:
        """Forget all values."""
        self._terms = defaultdict(list)

    def state_dict(self) -> dict[str, list[tuple[float, float]]]:
        """All ranks' terms, sorted, so that their sum does not depend on who held which."""
        self._readings.read()
        pooled: Terms = defaultdict(list)
        for theirs in gather_objects(self._accelerator, dict(self._terms)):
            for name, terms in theirs.items():
                pooled[name] += [(value, weight) for value, weight in terms if weight]
        return {name: sorted(terms) for name, terms in sorted(pooled.items()) if terms}

    def load_state_dict(self, state: Mapping[str, list[tuple[float, float]]]) -> None:
        """Go on from what `state_dict` gave, on any number of ranks."""
        self.reset()
        if self._accelerator.is_main_process:
            self._terms.update({name: list(terms) for name, terms in state.items()})


def books_of(meters: Meters) -> tuple[Terms, Readings]:
    """For the loop, which adds a step's results as terms once it has read whether the step was taken."""
    return meters._terms, meters._readings  # noqa: SLF001


def check_numbers(named: Iterable[tuple[str, Number]]) -> None:
    for name, value in named:
        if isinstance(value, Tensor) and value.numel() != 1:
            shape = tuple(value.shape)
            raise UsageError(f"The logged value {name!r} has shape {shape}. Log one number, such as its mean.")


def _add_terms(terms: Terms, names: list[str], numbers: list[float]) -> None:
    *values, weight = numbers
    for name, value in zip(names, values, strict=True):
        terms[name].append((value, weight))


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
