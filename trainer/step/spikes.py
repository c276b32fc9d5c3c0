"""Telling whether an update's loss, gradient norm or running variance lies far outside its recent range."""

from collections import deque
from statistics import median

RECENT = 100
FIRST = 20
"""Before a phase has had so many updates, it has no range yet, and only an enormous jump counts."""

_ENORMOUS = 100
_WIDTHS_OF_RANGE = 3
_SHARE_OF_FIRST_LOSSES = 0.5
_TIMES_THE_NORM = 10
_TIMES_THE_VARIANCE = 100


class Range:
    """The values of one update in one phase.

    Once a model fits its data, they are tiny, and one hard sample is many times as large. So a spike must also be
    large beside the phase's first values.
    """

    def __init__(self) -> None:
        self.losses: deque[float] = deque(maxlen=RECENT)
        self.norms: deque[float] = deque(maxlen=RECENT)
        self._least_jump = self._least_norm = 0.0

    def add(self, loss: float, norm: float) -> None:
        self.losses.append(loss)
        self.norms.append(norm)
        if len(self.losses) == FIRST:
            self._least_jump = _SHARE_OF_FIRST_LOSSES * median(map(abs, self.losses))
            self._least_norm = _TIMES_THE_NORM * median(self.norms)

    def is_spike_of_loss(self, loss: float) -> bool:
        losses = self.losses
        if len(losses) < FIRST:
            return 0 < _ENORMOUS * max(map(abs, losses), default=0) < loss > _ENORMOUS
        # The first comparison only spares most steps the others.
        return loss - losses[-1] > self._least_jump and loss - max(losses) > max(
            self._least_jump, _WIDTHS_OF_RANGE * (max(losses) - min(losses))
        )

    def is_spike_of_variance(self, variance: float, before: float) -> bool:
        """BatchNorm hides a huge input from the loss, and then spoils evaluations. The first update sets its scale."""
        return bool(self.losses) and 0 < _TIMES_THE_VARIANCE * before < variance

    def is_spike_of_norm(self, norm: float) -> bool:
        norms = self.norms
        if len(norms) < FIRST:
            return 0 < _ENORMOUS * _TIMES_THE_NORM * max(norms, default=0) < norm > _ENORMOUS
        return norm > self._least_norm and 0 < _TIMES_THE_NORM * max(norms) < norm
