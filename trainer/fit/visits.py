"""Which samples a run visits in each step."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from trainer.core.errors import UsageError
from trainer.data.streams import Streams
from trainer.fit.plan import QUICK_STEPS, Plan
from trainer.reporting.step_record import read_steps

if TYPE_CHECKING:
    from trainer.trainer import Trainer


class Visits:
    """A phase that has ended may have done so early, which the record shows. Any other is taken to run its length."""

    def __init__(self, plan: Plan, task: "Trainer", folder: Path) -> None:
        self.folder = folder
        self._progress, self._config = task.progress, task.config
        self._phases = [(phase, plan.reading_of(phase)) for phase in task.phases()]
        self._streams: dict[int, Streams] = {}
        self._starts: dict[int, int] = {}

    def samples_at(self, step: int) -> dict[str, list[int]]:
        start = 0
        for number in range(len(self._phases)):
            end = self._end_of(number, start)
            if start < step <= end:
                return self._streams_of(number).indices(step - start - 1)
            start = end
        raise UsageError(f"The run has the steps 1 to {start}, and no step {step}.")

    def _end_of(self, number: int, start: int) -> int:
        progress = self._progress
        if number == progress.phase:
            return progress.step if progress.phase_ended else progress.phase_start + progress.phase_length
        if number + 1 == progress.phase:
            return progress.phase_start
        if number < progress.phase and number + 1 not in self._starts:
            rows = read_steps(self.folder)
            self._starts = {
                int(rows["phase"][at + 1]): int(rows["step"][at]) for at in np.flatnonzero(np.diff(rows["phase"]))
            }
        epoch = self._streams_of(number).steps_per_epoch
        length = min(epoch, QUICK_STEPS) if self._config.quick else self._phases[number][0].length(self._config, epoch)
        return self._starts.get(number + 1, start + length)

    def _streams_of(self, number: int) -> Streams:
        if number not in self._streams:
            self._streams[number] = Streams(*self._phases[number][1])
        return self._streams[number]
