"""Keeping the record of every step, and naming the incidents in it. Rank 0 does both."""

import math
import shlex
import sys
from bisect import bisect_left, bisect_right
from collections import defaultdict
from typing import TYPE_CHECKING, Any

import numpy as np

from trainer.core.run_files import run_files
from trainer.core.spelling import is_command
from trainer.core.stores import without_credentials
from trainer.models.buffers import largest_variance
from trainer.reporting.step_record import (
    INCIDENTS,
    LOSS_SPIKE,
    NO_UPDATE,
    NORM_SPIKE,
    NOT_FINITE,
    TAKEN,
    VARIANCE_SPIKE,
    StepWriter,
    incidents_in,
    read_steps,
)
from trainer.settings.references import is_reference
from trainer.step.spikes import FIRST, RECENT, Range

if TYPE_CHECKING:
    from trainer.fit.session import Session

_QUIET_STEPS = 20  # A step that is flagged within so many of another is part of the same incident.
_INCIDENTS_SHOWN = 3


class Recorder:
    """It knows only the record and the models, so a resumed run finds the incidents that an unbroken one does."""

    def __init__(self, session: "Session") -> None:
        self._session = session
        self._writer: StepWriter | None = None
        self._rows: list[tuple[Any, ...]] = []
        self._ranges: dict[tuple[int, int], Range] = defaultdict(Range)
        self._last_incident = -_QUIET_STEPS
        self._unreported: list[tuple[int, int, str]] = []
        self._reported = 0
        self._variance = 0.0

    def open(self) -> None:
        """Cut the record back to the starting step."""
        run, progress = self._session.run, self._session.progress
        rows = read_steps(run.path)
        rows = rows[: bisect_right(rows["step"], progress.step)]
        self._writer = StepWriter(run_files(run.path), rows, self._session.task.log.warning)
        self._variance = largest_variance(self._session.task.models.values())
        found = incidents_in(rows)
        self._last_incident = found[-1]["step"] if found else self._last_incident
        parent = self._session.plan.start.identity["parent"]
        run.incidents = [each for each in found if not parent or each["step"] > parent["step"]]
        rows = rows[bisect_left(rows["phase"], progress.phase) :]
        was_taken = rows["flags"] & TAKEN > 0
        for update in range(int(rows["update"].max(initial=0)) + 1):
            places = np.flatnonzero(was_taken & (rows["update"] == update))
            for loss, norm in rows[np.r_[places[:FIRST], places[FIRST:][-RECENT:]]][["loss", "grad_norm"]].tolist():
                self._ranges[progress.phase, update].add(loss, norm)

    def add(
        self,
        step: int,
        phase: int,
        update: int,
        loss: float,
        norm: float,
        variance: float,
        lr: float,
        was_taken: bool,
        is_meant: bool,
    ) -> None:
        """A skip `is_meant` while fp16 is finding its scale."""
        if not self._writer:
            return
        if was_taken:
            recent, flags = self._ranges[phase, update], TAKEN
            if recent.is_spike_of_loss(loss):
                flags |= self._flag(step, LOSS_SPIKE, f"its loss is {loss:.4g}, after at most {max(recent.losses):.4g}")
            elif recent.is_spike_of_norm(norm):
                finding = f"its gradient's norm is {norm:.4g}, after at most {max(recent.norms):.4g}"
                flags |= self._flag(step, NORM_SPIKE, finding)
            elif recent.is_spike_of_variance(variance, self._variance):
                finding = f"a norm layer's running variance is {variance:.4g}, after at most {self._variance:.4g}"
                flags |= self._flag(step, VARIANCE_SPIKE, finding)
            recent.add(loss, norm)
            self._variance = variance
        else:
            flags = (
                0 if is_meant else self._flag(step, NOT_FINITE, "a loss or gradient was not finite, so it was skipped")
            )
        self._rows.append((loss, step, norm, lr, phase, update % 256, flags))

    def add_step_without_update(self, step: int, phase: int) -> None:
        if self._writer:
            self._rows.append((math.nan, step, math.nan, 0, phase, 0, NO_UPDATE))

    def flush(self) -> None:
        """Write the rows that have been read, and name the new incidents."""
        if self._writer and self._rows:
            rows, self._rows = self._rows, []
            self._writer.write(rows)
        unreported, self._unreported = self._unreported, []
        for step, flag, finding in unreported:
            session = self._session
            session.run.incidents.append({"step": step, "kind": INCIDENTS[flag]})
            self._reported += 1
            line = f"incident in step {step}: {finding}. To see why, run `{self._command(step)}`."
            line += " Later ones go only to log.txt." * (self._reported == _INCIDENTS_SHOWN)
            (session.task.log.warning if self._reported <= _INCIDENTS_SHOWN else session.task.log.note)(line)

    def close(self) -> None:
        if self._writer:
            self._writer.write(self._rows)
            self._writer.close()

    def _flag(self, step: int, flag: int, finding: str) -> int:
        if step - self._last_incident < _QUIET_STEPS:
            return 0
        self._last_incident = step
        self._unreported.append((step, flag, finding))
        return flag

    def _command(self, step: int) -> str:
        session = self._session
        task, model = session.plan.start.identity["task"], getattr(session.task.config, "model", None)
        if is_command():
            words = [session.run.place, *["--task", task] * (not task.startswith("trainer:"))]
            words += ["--model", model] * (isinstance(model, str) and is_reference(model))
        elif script := getattr(sys.modules["__main__"], "__file__", None):
            words = [sys.argv[0] if sys.argv[0].endswith(".py") else script, *map(without_credentials, sys.argv[1:])]
            words += ["--run", session.run.place] * (not session.runtime.given_settings["output"])
            words += ["--fit-number", str(number)] if (number := session.runtime.fit_number) > 1 else []
        else:
            return f"trainer.explain({step})"
        return shlex.join(["trainer", "explain", *words, "--step", str(step)])
