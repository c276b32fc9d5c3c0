"""A sum whose rounding depends only on its terms' numbers, and not on who adds them or when."""

import math
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Subtree(NamedTuple):
    """The `2 ** level` terms that begin at the term `position * 2 ** level`."""

    level: int
    position: int


class TreeSum(Generic[T]):
    """Adds terms 0 and 1, 2 and 3, and so on; then those sums in pairs; and so on up to the total.

    Two sums are added as soon as both are there. So of N consecutive terms, at most 2 log N sums are held, and
    another TreeSum can take those over and finish the tree.
    """

    def __init__(self, add: Callable[[T, T], T], count: float = math.inf) -> None:
        """`add` is given the earlier sum first. Knowing the `count` of terms only lets the last be added sooner."""
        self.sums: dict[Subtree, T] = {}
        self._add = add
        self._count = count

    def add_term(self, number: int, value: T) -> None:
        self.add_subtree(Subtree(0, number), value)

    def add_subtree(self, subtree: Subtree, value: T) -> None:
        """Values that are given for the same subtree are added in the order of their arrival."""
        while True:
            if subtree in self.sums:
                value = self._add(self.sums.pop(subtree), value)
            level, position = subtree
            sibling = Subtree(level, position ^ 1)
            if sibling in self.sums:
                other = self.sums.pop(sibling)
                value = self._add(other, value) if sibling < subtree else self._add(value, other)
            elif position == 0 or sibling.position << level < self._count:
                self.sums[subtree] = value
                return
            subtree = Subtree(level + 1, position // 2)

    def total(self) -> T:
        """The sum of all that has been given, which must be at least one term. Missing terms are left out."""
        while len(self.sums) > 1:
            lowest = min(self.sums)
            self.add_subtree(Subtree(lowest.level + 1, lowest.position // 2), self.sums.pop(lowest))
        (total,) = self.sums.values()
        return total
