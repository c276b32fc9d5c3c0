"""Counting the updates that were skipped, and ending a run that has diverged."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trainer.core.errors import DivergedError

_SAMPLES_NAMED = 16


class SkippedUpdates:
    """Counts the updates that were not finite. Whether one was stays on the device until a log line or a save."""

    def __init__(self, limit: int) -> None:
        self.total = 0
        self._limit = limit
        self._streaks: dict[str, int] = {}
        self._unread: list[tuple[int, str, Tensor | bool, Tensor | bool]] = []

    def note(self, step: int, update: str, was_taken: Tensor | bool, scale_can_fall: Tensor | bool) -> None:
        """A skip does not count towards the limit while fp16's scale can still fall, which may be the cure."""
        self._unread.append((step, update, was_taken, scale_can_fall))

    def collect(self, sample_names: Callable[[int], dict[str, list[str]]], phase_start: int) -> list[int]:
        """The steps skipped since the last call. It waits for the device, and raises if too many came in a row."""
        unread, self._unread = self._unread, []
        on_device = [flag for _, _, *flags in unread for flag in flags if isinstance(flag, Tensor)]
        read = iter(torch.stack(on_device).tolist() if on_device else ())
        skipped = []
        for step, update, *flags in unread:
            was_taken, scale_can_fall = (next(read) if isinstance(flag, Tensor) else flag for flag in flags)
            if was_taken:
                self._streaks[update] = 0
                continue
            skipped.append(step)
            self._streaks[update] = self._streaks.get(update, 0) + (not scale_can_fall)
            if self._streaks[update] >= self._limit:
                samples = sample_names(step - 1 - phase_start)
                names = next(iter(samples.values()))
                listed = ", ".join(names[:_SAMPLES_NAMED]) + (", ..." if len(names) > _SAMPLES_NAMED else "")
                raise DivergedError(
                    f"The loss or its gradient was not finite in {self._limit} steps in a row, up to step {step}, "
                    f"whose samples are {listed}. Those steps were skipped, so the checkpoints are intact. "
                    "Check the data, or try a lower --lr, a warm-up, or --precision fp32.",
                    samples,
                )
        self.total += len(skipped)
        return skipped

    def state_dict(self) -> dict[str, Any]:
        return {"total": self.total, "streaks": self._streaks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.total = state["total"]
        self._streaks = state["streaks"]
        self._unread = []
