"""Running means of training metrics, which are exact across ranks."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Literal

from accelerate import Accelerator
from torch import Tensor

from trainer.core.distributed import gather_objects
from trainer.core.errors import UsageError

Number = Tensor | float


class Meters:
    """Named values, each with a weight, collected since the last `reset`.

    `update` neither waits for the device nor talks to other ranks. `compute` and `state_dict` do both,
    so every rank must call them.
    """

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._terms: dict[str, list[tuple[Number, Number]]] = defaultdict(list)

    def update(self, values: Mapping[str, Number], weight: Number = 1) -> None:
        """Add means over `weight` things, usually a batch's samples. A weight of 0 leaves them out."""
        weight = _hold("weight", weight)
        for name, value in values.items():
            self._terms[name].append((_hold(name, value), weight))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Drop what is added meanwhile, as by a loss function that is run for an evaluation."""
        terms, self._terms = self._terms, defaultdict(list)
        try:
            yield
        finally:
            self._terms = terms

    def compute(self, statistic: Literal["mean", "median", "max"] = "mean") -> dict[str, float]:
        """Each name's weighted mean, weighted median or maximum, over all ranks."""
        measure = {"mean": _mean, "median": _median, "max": lambda terms: terms[-1][0]}[statistic]
        return {name: measure(terms) for name, terms in self.state_dict().items()}

    def reset(self) -> None:
        self._terms.clear()

    def state_dict(self) -> dict[str, list[tuple[float, float]]]:
        """All ranks' terms, sorted, so that their sum does not depend on who held which."""
        mine = {name: [(float(v), float(w)) for v, w in terms] for name, terms in self._terms.items()}
        pooled: dict[str, list[tuple[float, float]]] = defaultdict(list)
        for theirs in gather_objects(self._accelerator, mine):
            for name, terms in theirs.items():
                pooled[name] += [(value, weight) for value, weight in terms if weight]
        return {name: sorted(terms) for name, terms in sorted(pooled.items()) if terms}

    def load_state_dict(self, state: Mapping[str, list[tuple[float, float]]]) -> None:
        self.reset()
        if self._accelerator.is_main_process:
            self._terms.update({name: list(terms) for name, terms in state.items()})


def _hold(name: str, value: Number) -> Number:
    """The value as it is now, without its graph. One on a GPU stays there, so that nothing waits for it."""
    if not isinstance(value, Tensor):
        return float(value)
    if value.numel() != 1:
        raise UsageError(f"The logged value {name!r} has shape {tuple(value.shape)}. Log one number, such as its mean.")
    return value.item() if value.is_cpu else value.detach().clone()


def _mean(terms: list[tuple[float, float]]) -> float:
    return sum(value * weight for value, weight in terms) / sum(weight for _, weight in terms)


def _median(terms: list[tuple[float, float]]) -> float:
    left = sum(weight for _, weight in terms) / 2
    for value, weight in terms:
        left -= weight
        if left <= 0:
            return value
    return math.nan
