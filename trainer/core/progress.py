"""Where a run is, and the best that it has done."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from trainer.core.errors import UsageError, suggestion
from trainer.core.settings.config import RunSettings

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


@dataclass(frozen=True)
class Criterion:
    figure: str
    """Its whole name, as val/top1. The EMA competes with its own figure of that set."""
    lower_is_better: bool

    @classmethod
    def choose(cls, evaluated: Mapping[str, Any], settings: RunSettings) -> Self | None:
        """Given the figures of a trial evaluation. None if nothing is scored."""
        asked = settings.eval_metric or next(iter(evaluated), None)
        if asked is None:
            if settings.patience:
                raise UsageError("--patience needs something to evaluate on, or --eval-metric train/loss.")
            return None
        first_set = next(iter(evaluated), "").partition("/")[0]
        spellings = (name for each in (asked, asked.replace("-", "_")) for name in (f"{first_set}/{each}", each))
        figure = asked if asked.startswith("train/") else next((name for name in spellings if name in evaluated), None)
        if figure is None:
            known = ", ".join(name.removeprefix(f"{first_set}/") for name in evaluated)
            cause = f"evaluation gives only {known}" if known else "there is nothing to evaluate on"
            raise UsageError(f"--eval-metric is {asked}, but {cause}.")
        by_name = bool(_LOWER_IS_BETTER.search(figure.partition("/")[2]))
        return cls(figure, by_name if settings.lower_is_better is None else settings.lower_is_better)

    def __str__(self) -> str:
        return f"the {'lowest' if self.lower_is_better else 'highest'} {self.figure}"

    def judge(self, progress: Progress) -> str | None:
        """Compare this step's figures with the phase's best. If they beat it, returns the set that did, as val_ema."""
        metrics, phase, winner = progress.metrics, progress.phase_names[-1], None
        if self.figure not in metrics and phase not in progress.best and not metrics["train/skipped"]:
            raise UsageError(f"--eval-metric is {self.figure}, which is not logged.{suggestion(self.figure, metrics)}")
        name = self.figure.partition("/")[2]
        candidates = [prefix for prefix in self._sets(metrics) if not self._not_finite(metrics, prefix)]
        for prefix in candidates:
            score, record = metrics[f"{prefix}/{name}"], progress.best.get(phase)
            if record is None or (score < record["score"] if self.lower_is_better else score > record["score"]):
                weights, winner = "ema" if prefix.endswith("_ema") else "model", prefix
                progress.best[phase] = {"step": progress.step, "weights": weights, "figure": f"{prefix}/{name}"}
                progress.best[phase] |= {"score": score, "metrics": metrics}
        if candidates:
            progress.evaluations_since_best = 0 if winner else progress.evaluations_since_best + 1
        return winner

    def not_finite(self, metrics: Mapping[str, Any]) -> list[str]:
        """The metrics that keep the model, or its EMA, from being judged."""
        return [name for prefix in self._sets(metrics) for name in self._not_finite(metrics, prefix)]

    def _sets(self, metrics: Mapping[str, Any]) -> list[str]:
        own_set, _, name = self.figure.partition("/")
        return [prefix for prefix in (own_set, f"{own_set}_ema") if f"{prefix}/{name}" in metrics]

    def _not_finite(self, metrics: Mapping[str, Any], prefix: str) -> list[str]:
        names = dict.fromkeys(
            [f"{prefix}/{self.figure.partition('/')[2]}", f"{prefix}/loss"]
        )  # NaN logits have a top-1.
        return [name for name in names if (value := metrics.get(name, 0)) is None or not math.isfinite(value)]
