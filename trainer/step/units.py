"""Counting what the losses' weights count, such as tokens, over the whole run."""

import math
from collections.abc import Callable, Mapping
from typing import Any


class Units:
    """Every rank must call `take_total` and `state_dict`."""

    def __init__(self, name: str, gather: Callable[[Any], list[Any]], is_new_run: bool) -> None:
        self.name = name
        self.own = 0.0
        """This rank's that are not yet in the total."""
        self.is_whole = is_new_run
        """False for a run that began without counting."""
        self._total = 0.0
        self._gather = gather

    def take_total(self) -> float:
        self._total += math.fsum(self._gather(self.own))
        self.own = 0.0
        return int(self._total) if self._total.is_integer() else self._total

    def state_dict(self) -> dict[str, Any]:
        return {"total": float(self.take_total()), "is_whole": self.is_whole}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._total, self.is_whole, self.own = state["total"], state["is_whole"], 0.0
