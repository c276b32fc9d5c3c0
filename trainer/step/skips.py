"""Counting the updates that were skipped for not being finite."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from trainer.errors import DivergedError

_SAMPLES_NAMED = 16


class Skips:
    """Verdicts stay on the device until `settle` reads them, at a log line or a save."""

    def __init__(self, limit: int) -> None:
        self.total = 0
        self._limit = limit
        self._streaks: dict[str, int] = {}
        self._unread: list[tuple[int, str, Tensor | bool, Tensor | bool]] = []

    def note(self, step: int, update: str, ok: Tensor | bool, excused: Tensor | bool) -> None:
        """`excused` says that fp16's scale can still fall, which may be all that is needed."""
        self._unread.append((step, update, ok, excused))

    def settle(self, samples_of: Callable[[int], dict[str, list[str]]]) -> list[int]:
        """The steps skipped since the last call. Raises if too many came in a row."""
        unread, self._unread = self._unread, []
        skipped = []
        for step, update, ok, excused in unread:
            if ok:
                self._streaks[update] = 0
                continue
            skipped.append(step)
            self._streaks[update] = self._streaks.get(update, 0) + (not excused)
            if self._streaks[update] >= self._limit:
                samples = samples_of(step)
                names = next(iter(samples.values()))
                listed = ", ".join(names[:_SAMPLES_NAMED]) + (", ..." if len(names) > _SAMPLES_NAMED else "")
                raise DivergedError(
                    f"The loss or its gradient was not finite in {self._limit} steps in a row, up to step {step}, "
                    f"whose samples are {listed}. Those steps were skipped, so the checkpoints are sound. "
                    "Check the data, or try a lower --lr, a warm-up, or --precision fp32.",
                    samples,
                )
        self.total += len(skipped)
        return skipped

    def state_dict(self) -> dict[str, Any]:
        return {"total": self.total, "streaks": self._streaks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.total, self._streaks, self._unread = state["total"], state["streaks"], []
