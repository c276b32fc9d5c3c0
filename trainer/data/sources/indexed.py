"""A dataset with indices, which is shuffled anew each epoch or drawn from by weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.core.errors import UsageError
from trainer.core.seeding import derive_seed
from trainer.data.order import CutOrder, Order, OrderSettings
from trainer.data.sources.source import Source

_WINDOW = 1 << 16


class Indexed(Source):
    def __init__(self, dataset: Any, weights: Sequence[float] | Tensor | None = None, repeats: int = 1) -> None:
        super().__init__(dataset)
        self.cumulative_weights = None if weights is None else _cumulative(weights, len(dataset))
        """They rise to 1. With them, samples are drawn with replacement."""
        self.repeats = repeats
        self.kept: list[int] = []

    def order(self, settings: OrderSettings) -> Order:
        return IndexedOrder(self, settings)

    @property
    def indices(self) -> Sequence[int]:
        return self.kept or super().indices

    def shorten_epochs(self, samples: int, batches: int) -> None:
        weights = None if self.cumulative_weights is None else np.diff(self.cumulative_weights, prepend=0)
        usable = self.indices if weights is None else np.flatnonzero(weights)
        if len(usable) >= samples:
            self.kept = [int(usable[place * len(usable) // samples]) for place in range(samples)]
            self.cumulative_weights = None if weights is None else _cumulative(weights[self.kept], samples)


class IndexedOrder(CutOrder):
    """An epoch's remainder is dropped."""

    def __init__(self, source: Indexed, settings: OrderSettings) -> None:
        self.samples = len(source.indices)
        super().__init__(settings)
        self.steps_per_epoch = settings.steps_in(self.samples)
        self._kept, self._cumulative_weights, self._repeats = source.kept, source.cumulative_weights, source.repeats
        self._epoch = -1
        self._order = np.empty(0)
        self._window_start: int = 0

    def indices(self, step: int) -> list[int]:
        drawn = self._draw(step).tolist()
        return [self._kept[place] for place in drawn] if self._kept else drawn

    def _draw(self, step: int) -> np.ndarray:
        epoch, batch = divmod(step, self.steps_per_epoch)
        start = batch * self.batch_size
        if self._repeats == 1 and self._cumulative_weights is None:
            return self._shuffled(epoch)[start : start + self.batch_size]
        places = np.arange(start, start + self.batch_size)
        # First copies first, so that the copies of a sample fall in different micro-batches.
        draws = places[np.argsort(places % self._repeats, kind="stable")] // self._repeats
        if self._cumulative_weights is None:
            return self._shuffled(epoch)[draws]
        uniform = self._uniform(epoch, draws.min(), draws.max() + 1)[draws - draws.min()]
        return self._cumulative_weights.searchsorted(uniform, side="right")

    def _generator(self, epoch: int) -> np.random.RandomState:
        # numpy keeps RandomState's sequence the same in every version, which it does not for Generator.
        return np.random.RandomState(derive_seed(self._seed, "order", epoch) >> 31)

    def _shuffled(self, epoch: int) -> np.ndarray:
        if epoch != self._epoch:
            self._order = np.empty(0)  # Two epochs' orders are never in memory together.
            self._order = np.arange(self.samples, dtype=np.min_scalar_type(self.samples))
            self._generator(epoch).shuffle(self._order)
            self._epoch = epoch
        return self._order

    def _uniform(self, epoch: int, start: int, stop: int) -> np.ndarray:
        """The epoch's uniform draws from `start` to `stop`. Only a moving window of the draws is kept in memory."""
        if epoch != self._epoch or start < self._window_start:
            self._epoch = epoch
            self._random = self._generator(epoch)
            self._window_start = 0
            self._window = np.empty(0)
        while self._window_start + len(self._window) < stop:
            kept = self._window[start - self._window_start :]
            self._window_start += len(self._window) - len(kept)
            self._window = np.concatenate([kept, self._random.random_sample(min(self.samples, _WINDOW))])
        return self._window[start - self._window_start : stop - self._window_start]


def _cumulative(weights: Sequence[float] | Tensor | np.ndarray, samples: int) -> np.ndarray:
    """The cumulative distribution, rounded as in `RandomState.choice`, but computed in place."""
    values = (
        weights.detach().to("cpu", torch.float64, copy=True).numpy()
        if isinstance(weights, Tensor)
        else np.array(weights, np.float64)
    )
    if values.shape != (samples,) or not 0 < values.sum() < np.inf or values.min() < 0:
        raise UsageError(f"weights must be {samples} finite numbers, one a sample, none negative and not all 0.")
    values /= values.sum()
    np.cumsum(values, out=values)
    values /= values[-1]
    return values
