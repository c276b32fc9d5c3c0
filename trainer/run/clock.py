"""How a run's time has been divided, over all its starts."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from time import perf_counter
from typing import Literal, get_args

Kind = Literal["start", "steps", "data", "evaluations", "saves", "repeated"]


class Clock:
    """Each second counts towards one kind of work."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = dict.fromkeys(get_args(Kind), 0.0)
        self._kind: Kind = "start"
        self._since = perf_counter()

    @contextmanager
    def counting(self, kind: Kind) -> Iterator[None]:
        before = self._switch(kind)
        try:
            yield
        finally:
            self._switch(before)

    def add(self, seconds: Mapping[str, float]) -> None:
        for kind in self._seconds:
            self._seconds[kind] += seconds.get(kind, 0)

    def totals(self) -> dict[str, float]:
        self._switch(self._kind)
        return {kind: round(seconds, 3) for kind, seconds in self._seconds.items()}

    def _switch(self, kind: Kind) -> Kind:
        now = perf_counter()
        self._seconds[self._kind] += now - self._since
        before, self._kind, self._since = self._kind, kind, now
        return before
