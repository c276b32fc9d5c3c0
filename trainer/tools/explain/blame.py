"""How much each sample of a micro-batch is to blame for its step.

A sample's own loss misleads: under BatchNorm a huge image flattens the others, and may have the lowest. So each is
taken out in turn. Another takes its place, which keeps the shapes, and with them the other samples' dropout.
"""

import math
from collections.abc import Callable, Collection
from itertools import cycle
from statistics import median

import numpy as np

from trainer.tools.explain.passes import Pass, distance

Run = Callable[[list[int]], Pass]
"""A pass with those samples of the micro-batch in their places."""

_MOST_TRIED_SINGLY = 32
_GROUPS_REFINED = 3
_ORDINARY_TIMES_MEDIAN = 10
_DECADES_FOR_FULL_BLAME = 3


class Changes:
    """What a micro-batch's loss and gradient lose without each sample, each times the micro-batch's weight."""

    def __init__(self, run: Run, far_out: list[float]) -> None:
        self._run = run
        self._size = len(far_out)
        self._by_ordinariness = sorted(range(self._size), key=far_out.__getitem__)
        self.of_loss, self.of_gradient = np.zeros(self._size), np.zeros(self._size)
        self.fatal: list[int] = []
        """The samples without which a pass that was not finite is so."""
        self.loss = self.norm = 0.0
        """The micro-batch's, without those samples."""
        self.is_beyond_repair = False

    def measure(self, whole: Pass) -> None:
        if not whole.is_finite:
            self._find_fatal()
            if self.is_beyond_repair or len(self.fatal) == self._size:
                return
            whole = self._without(self.fatal)
        self.loss, self.norm = whole.weight * abs(whole.loss), whole.weight * distance(whole.gradients)
        others = [place for place in range(self._size) if place not in self.fatal]
        if len(others) == 1:
            self.of_loss[others], self.of_gradient[others] = self.loss, self.norm
            return
        # Of many samples, groups are tried first, and then the members of the worst groups.
        count = len(others) if len(others) <= _MOST_TRIED_SINGLY else math.isqrt(len(others))
        groups = [others[first::count] for first in range(count)]
        shares = [self._try(group, whole) for group in groups]
        worst = sorted(range(count), key=lambda number: -shares[number])[:_GROUPS_REFINED]
        for place in (place for number in worst if len(groups[number]) > 1 for place in groups[number]):
            self._try([place], whole)

    def _try(self, group: list[int], whole: Pass) -> float:
        found = self._without([*self.fatal, *group])
        if not found.is_finite:
            return 0
        # A rise is no blame. It shows that the culprit has stood in.
        of_loss = whole.weight * max(0, whole.loss - found.loss)
        has_fallen = whole.weight * distance(found.gradients) < self.norm
        of_gradient = whole.weight * distance(whole.gradients, found.gradients) if has_fallen else 0
        self.of_loss[group], self.of_gradient[group] = of_loss / len(group), of_gradient / len(group)
        return share(of_loss, self.loss) + share(of_gradient, self.norm)

    def _without(self, absent: Collection[int]) -> Pass:
        """The stand-ins are ordinary samples, and differ from one absent sample to the next."""
        present = [place for place in self._by_ordinariness if place not in absent]
        ordinary = present[: max(1, len(present) - len(present) // 4)]
        return self._run([ordinary[place % len(ordinary)] if place in absent else place for place in range(self._size)])

    def _find_fatal(self) -> None:
        """Begin with some samples that are sound together, and add the others by halves."""
        everyone = self._by_ordinariness
        if self._size == 1:
            self.fatal = [0]
            return
        parts = (everyone[first::step] for step in (2, 4, 8, 16) for first in range(min(step, self._size)))
        sound = next((part for part in (everyone[: self._size // 2], *parts) if self._is_sound(part)), None)
        if sound is None:
            self.is_beyond_repair = True
            return
        doubtful = [[place for place in everyone if place not in sound]]
        while doubtful:
            part = doubtful.pop()
            if self._is_sound(sound + part):
                sound = sound + part
            elif len(part) == 1:
                self.fatal += part
            else:
                doubtful += part[len(part) // 2 :], part[: len(part) // 2]

    def _is_sound(self, present: list[int]) -> bool:
        stand_ins = cycle(present)
        return self._run([place if place in present else next(stand_ins) for place in range(self._size)]).is_finite


def share(change: float, total: float) -> float:
    return change / max(change, total) if change else 0.0


def how_far_out(sizes: list[float], among: list[float]) -> list[float]:
    """From 0 for an input of up to ten times the median size, to 1 for one of 10,000 times, or that is not finite."""
    usual = median([size for size in among if math.isfinite(size)] or [0])

    def of(size: float) -> float:
        if not math.isfinite(size):
            return 0 if all(not math.isfinite(each) for each in among) and len(among) > 1 else 1  # All may have masks.
        times = size / (_ORDINARY_TIMES_MEDIAN * usual) if usual else 0
        return min(1, math.log10(max(1, times)) / _DECADES_FOR_FULL_BLAME)

    return list(map(of, sizes))
