"""Where a run is, and the best that it has done."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from trainer.config import RunSettings
from trainer.errors import UsageError

_LOWER_IS_BETTER = re.compile(r"loss|error|perplexity|(\b|_)(err|nll|r?mse|mae|ppl|[wc]er|fid)(\b|_)", re.IGNORECASE)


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
    """For each phase by name: the "step", its "metrics", the "score" and the "weights" that earned it."""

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
    def phase_ended(self) -> bool:
        return self.ended_early or self.phase_step >= self.phase_length

    def begin_phase(self, number: int, length: int, steps_per_epoch: int) -> None:
        self.phase, self.phase_start, self.phase_length = number, self.step, length
        self.steps_per_epoch, self.ended_early = steps_per_epoch, False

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

    def update_best(self, phase: str, eval_set: str, settings: RunSettings) -> None:
        """Compare this step's figures, the model's and then its EMA's, with the phase's best."""
        figure, lower = deciding_figure(self.metrics, eval_set, settings)
        for weights, prefix in ("model", eval_set), ("ema", f"{eval_set}_ema"):
            score, loss = self.metrics.get(f"{prefix}/{figure}", math.nan), self.metrics.get(f"{prefix}/loss", 0)
            if not math.isfinite(score + loss):  # NaN logits still have a top-1.
                continue
            record = self.best.get(phase)
            if record is None or (score < record["score"] if lower else score > record["score"]):
                self.best[phase] = {"step": self.step, "weights": weights, "score": score, "metrics": self.metrics}


def deciding_figure(metrics: Mapping[str, Any], eval_set: str, settings: RunSettings) -> tuple[str, bool]:
    """The name of the figure that picks the best checkpoint, and whether lower is better."""
    figures = [name.removeprefix(f"{eval_set}/") for name in metrics if name.startswith(f"{eval_set}/")]
    figure = (settings.eval_metric or figures[0]).removeprefix(f"{eval_set}/")
    if figure not in figures:
        raise UsageError(f"--eval-metric is {figure}, but evaluation gives only {', '.join(figures)}.")
    by_name = bool(_LOWER_IS_BETTER.search(figure))
    return figure, by_name if settings.lower_is_better is None else settings.lower_is_better
