"""Where a run is, and the best that it has done."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from trainer.errors import UsageError


@dataclass(frozen=True)
class Phase:
    """A round or stage of a run, with its own optimizers, schedule and best checkpoint."""

    name: str
    epochs: int | None = None
    steps: int | None = None
    """With neither length, the phase takes the Config's."""
    streams: Sequence[str] | None = None
    """The training streams that it reads; unset, all. The first decides the length of an epoch."""


@dataclass
class Progress:
    """Stored in each checkpoint. Tasks may read it."""

    step: int = 0
    """Steps done, over all phases."""
    phase: int = 0
    phase_names: list[str] = field(default_factory=list)
    """Of those begun."""
    phase_start: int = 0
    phase_length: int = 0
    """As planned, in steps."""
    ended_early: bool = False
    steps_per_epoch: int = 1
    metrics: dict[str, Any] = field(default_factory=dict)
    """This step's line of metrics.jsonl, if it has one."""
    evaluation_due: bool = False
    """A step is saved before it is evaluated, so a resumed run may have that left to do."""
    best: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each phase by name: the "step", its "metrics", the "score", and the "figure" and "weights" behind it."""
    evaluations_since_best: int = 0
    patience: int | None = None

    @property
    def phase_step(self) -> int:
        return self.step - self.phase_start

    @property
    def epoch(self) -> float:
        """Epochs done in this phase."""
        return self.phase_step / self.steps_per_epoch

    @property
    def epoch_ended(self) -> bool:
        return self.phase_step % self.steps_per_epoch == 0

    @property
    def out_of_patience(self) -> bool:
        return self.patience is not None and self.evaluations_since_best >= self.patience

    @property
    def phase_ended(self) -> bool:
        return self.ended_early or self.out_of_patience or self.phase_step >= self.phase_length

    def begin_phase(self, name: str, length: int, steps_per_epoch: int) -> None:
        self.phase, self.phase_start, self.phase_length = len(self.phase_names), self.step, length
        self.phase_names.append(name)
        self.steps_per_epoch, self.ended_early, self.evaluations_since_best = steps_per_epoch, False, 0

    def check_phases(self, names: list[str]) -> None:
        if names[: self.phase + 1] != self.phase_names:
            raise UsageError(
                f"The run has been through the phases {', '.join(self.phase_names)}, and would now begin with "
                f"{', '.join(names[: self.phase + 1])}. Fork a checkpoint from before they differ."
            )

    def replan_phase(self, length: int, steps_per_epoch: int, by_epochs: bool) -> None:
        """After a change of settings. If an epoch now has other steps, the phase keeps its place in epochs."""
        if by_epochs:
            self.phase_start = self.step - round(self.epoch * steps_per_epoch)
        self.phase_length, self.steps_per_epoch = length, steps_per_epoch
        if self.phase_step > length:
            raise UsageError(
                f"The run has taken {self.phase_step} steps of what would now be {length}. Raise --epochs or --steps, "
                "or fork an earlier checkpoint."
            )

    def is_multiple(self, every: int | None) -> bool:
        return every is not None and self.step % every == 0
