"""Counting the updates that were skipped, and ending a run that has diverged."""

from collections.abc import Callable
from typing import Any

from trainer.core.errors import DivergedError, first_few
from trainer.core.progress import Progress

_SAMPLES_NAMED = 16
_MOST_SHARE = 0.1
SamplesOf = Callable[[int], dict[str, list[str]]]


class SkippedUpdates:
    """Counts the updates that were not finite. On a GPU, that is known only at a log line or a save.

    A skip does not count towards a limit while fp16's scale can still fall, which may be the cure.
    """

    def __init__(self, limit: int) -> None:
        self.total = 0
        self.is_known_to_have_skipped = False
        """Whether one was noted as skipped since `collect`."""
        self._limit = limit
        self._counted = 0
        self._streaks: dict[str, int] = {}
        self._unread: list[tuple[int, str, bool, bool]] = []

    def note(self, step: int, update: str, was_taken: bool, scale_can_fall: bool) -> None:
        self._unread.append((step, update, was_taken, scale_can_fall))
        self.is_known_to_have_skipped |= not was_taken

    def collect(self, progress: Progress, examine: Callable[[int], None], samples_of: SamplesOf) -> list[int]:
        """The steps skipped since the last call. It raises if there are too many.

        Each step that counts is first given to `examine`.
        """
        unread, self._unread, self.is_known_to_have_skipped = self._unread, [], False
        skipped, counted = [], set()
        for step, update, was_taken, scale_can_fall in unread:
            if was_taken:
                self._streaks[update] = 0
                continue
            skipped.append(step)
            self._streaks[update] = self._streaks.get(update, 0) + (not scale_can_fall)
            if not scale_can_fall and step not in counted:
                counted.add(step)
                self._counted += 1
                examine(step)
            if self._streaks[update] >= self._limit:
                raise _diverged(f"{self._limit} steps in a row, up to step {step}", samples_of(step))
            is_most_of_run = self._counted > (progress.phase_start + progress.phase_length) / 2
            if step in counted and (self._counted > max(self._limit, _MOST_SHARE * step) or is_most_of_run):
                raise _diverged(f"{self._counted} of the steps up to step {step}", samples_of(step))
        self.total += len(skipped)
        return skipped

    def state_dict(self) -> dict[str, Any]:
        return {"total": self.total, "streaks": self._streaks} | ({"counted": self._counted} if self._counted else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.total, self._streaks, self._counted = state["total"], state["streaks"], state.get("counted", 0)
        self._unread = []


def _diverged(steps: str, samples: dict[str, list[str]]) -> DivergedError:
    listed = first_few(next(iter(samples.values())), _SAMPLES_NAMED)
    return DivergedError(
        f"The loss or its gradient was not finite in {steps}, whose samples are {listed}. Those steps were skipped, so "
        "the checkpoints are intact. Check the data, or try a lower --lr, a warm-up, or --precision fp32. "
        "--max-skips allows more.",
        samples,
    )
