"""A run's phases and progress, the metric that picks its best checkpoint, and the heartbeat for the watchdog."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from trainer.core.errors import AnotherRunError, UsageError, suggestion
from trainer.core.metric_names import is_lower_better
from trainer.settings.base import FOR_LENGTH
from trainer.settings.config import BatchSettings, ScheduleSettings, TrainerSettings


@dataclass(frozen=True)
class Phase:
    """A round or stage of a run, with its own optimizers, schedule and best checkpoint."""

    name: str
    """It must differ from the other phases' names."""
    epochs: int | None = None
    """Its length in epochs."""
    steps: int | None = None
    """Its length in steps. If neither this nor `epochs` is set, the Config gives the length."""
    streams: Sequence[str] | None = None
    """The training streams that the phase reads; all if unset. The first one decides the length of an epoch."""

    def length(self, settings: BatchSettings, steps_per_epoch: int) -> int:
        """The phase's length in steps."""
        if self.steps or self.epochs:
            return self.steps or (self.epochs or 0) * steps_per_epoch
        settings.mark_used(FOR_LENGTH)
        return settings.steps or settings.epochs * steps_per_epoch

    def is_counted_in_epochs(self, settings: BatchSettings) -> bool:
        return not self.steps and bool(self.epochs or not settings.steps)


def warmup_length(settings: ScheduleSettings, steps_per_epoch: int) -> int:
    """The number of steps that each phase warms up for."""
    return round(settings.warmup_epochs * steps_per_epoch) if settings.warmup_steps is None else settings.warmup_steps


def check_phases(phases: list[Phase], streams: Mapping[str, object]) -> None:
    if not streams:
        raise UsageError("There is nothing to train on. Pass train_data=, or override build_loaders.")
    if not phases or len({phase.name for phase in phases}) < len(phases):
        raise UsageError("phases must return at least one Phase, and each needs a name of its own.")
    for phase in phases:
        if any(length is not None and length < 1 for length in (phase.steps, phase.epochs)):
            raise UsageError(f"The phase {phase.name!r} has a length below 1. Leave it out instead.")
        for name in set(phase.streams or ()) - streams.keys():
            raise UsageError(f"The phase {phase.name!r} reads {name!r}, but the streams are {', '.join(streams)}.")


@dataclass
class Progress:
    """How far a run has come. It is stored in each checkpoint, and tasks may read it."""

    step: int = 0
    """Steps done, over all phases."""
    phase: int = 0
    """The current phase's place in `phases()`, from 0."""
    phase_names: list[str] = field(default_factory=list)
    """The names of the phases that have begun."""
    phase_start: int = 0
    phase_length: int = 0
    """The planned length of the phase, in steps."""
    ended_early: bool = False
    steps_per_epoch: int = 1
    """In this phase. Data without a length has one epoch, which is the whole phase."""
    metrics: dict[str, Any] = field(default_factory=dict)
    """This step's line of metrics.jsonl, if it has one."""
    evaluation_due: bool = False
    """A step is saved before it is evaluated, so a resumed run may still have to evaluate it."""
    best: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each phase by name: the best "step", its "metrics", "score" and "weights", and the metric as "figure"."""
    evaluations_since_best: int = 0
    patience: int | None = None
    plateaus: int = 0
    """How often --sched plateau has lowered the rate in this phase."""

    def __post_init__(self) -> None:
        self.first_step = self.step
        """The steps that were done when this process took the run up."""

    @property
    def is_first_step(self) -> bool:
        """Whether checks that wait for the device are due, as they are in the first step of a `fit` and before it."""
        return self.step == self.first_step

    @property
    def phase_step(self) -> int:
        """Steps done in this phase."""
        return self.step - self.phase_start

    @property
    def steps_left(self) -> range:
        """The steps that the phase has yet to take, counted from its start."""
        return range(self.phase_step, self.phase_length)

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
        self.phase = len(self.phase_names)
        self.phase_names.append(name)
        self.phase_start = self.step
        self.phase_length = length
        self.steps_per_epoch = steps_per_epoch
        self.ended_early = False
        self.evaluations_since_best = 0
        self.plateaus = 0

    def check_phases(self, names: list[str]) -> None:
        if names[: self.phase + 1] != self.phase_names:
            raise AnotherRunError(
                f"The run has been through the phases {', '.join(self.phase_names)}, and would now begin with "
                f"{', '.join(names[: self.phase + 1])}.",
                "Fork a checkpoint from before they differ, or give --restart to begin anew.",
            )

    def replan_phase(self, length: int, steps_per_epoch: int, by_epochs: bool) -> None:
        """Apply changed settings. With `by_epochs`, the phase stays at the same epoch even if epochs change length."""
        if by_epochs:
            self.phase_start = self.step - round(self.epoch * steps_per_epoch)
        self.phase_length = length
        self.steps_per_epoch = steps_per_epoch
        if self.phase_step > length:
            raise UsageError(
                f"The run has taken {self.phase_step} steps of what would now be {length}. Raise --epochs or --steps, "
                "or fork an earlier checkpoint."
            )

    def is_multiple(self, every: int | None) -> bool:
        return every is not None and self.step % every == 0


@dataclass(frozen=True)
class Criterion:
    """The metric that picks the best checkpoint."""

    metric: str
    """The full name, such as val/top1. The EMA competes with the same metric on that set, as val_ema/top1."""
    lower_is_better: bool
    plateau_patience: int | None = None

    @classmethod
    def choose(
        cls, trial_metrics: Mapping[str, Any], has_ema: bool, settings: TrainerSettings, higher: Mapping[str, bool]
    ) -> Self | None:
        """Choose among the metrics of a trial evaluation. Returns None if there is nothing to score.

        `higher` says, of the metrics that know it themselves, whether a higher value is better.
        """
        names = [*trial_metrics, *(name.replace("/", "_ema/", 1) for name in trial_metrics if has_ema)]
        asked = settings.eval_metric or next((name for name in names if not name.endswith("/samples")), None)
        if asked is None:
            if settings.patience or settings.sched == "plateau":
                needs = "--patience" if settings.patience else "--sched plateau"
                raise UsageError(f"{needs} needs something to evaluate on, or --eval-metric train/loss.")
            return None
        first_set = next(iter(names), "").partition("/")[0]
        spellings = (name for each in (asked, asked.replace("-", "_")) for name in (f"{first_set}/{each}", each))
        metric = asked if asked.startswith("train/") else next((name for name in spellings if name in names), None)
        if metric is None:
            known = ", ".join(name.removeprefix(f"{first_set}/") for name in names)
            cause = f"evaluation gives only {known}" if known else "there is nothing to evaluate on"
            raise UsageError(f"--eval-metric is {asked}, but {cause}.")
        name = metric.split("/")[1]  # A vector's entries follow it, as in val/recall/0.
        patience = settings.plateau_patience if settings.sched == "plateau" else None
        if settings.lower_is_better is not None:
            return cls(metric, settings.lower_is_better, patience)
        if name in higher:
            return cls(metric, not higher[name], patience)
        if (is_lower := is_lower_better(name)) is None:
            raise UsageError(
                f"{metric} picks the best checkpoint, and it is not known whether a lower or a higher value is better. "
                "Give --lower-is-better=True or --lower-is-better=False, or name another metric as --eval-metric."
                + suggestion(metric, ["train/loss"] * metric.startswith("train/"))
            )
        return cls(metric, is_lower, patience)

    def __str__(self) -> str:
        return f"the {'lowest' if self.lower_is_better else 'highest'} {self.metric}"

    def update_best(self, progress: Progress) -> str | None:
        """Update the phase's best from this step's metrics. Returns the set that beat it, such as val_ema, or None."""
        metrics = progress.metrics
        phase = progress.phase_names[-1]
        if self.metric not in metrics and phase not in progress.best and not metrics["train/skipped"]:
            raise UsageError(f"--eval-metric is {self.metric}, which is not logged.{suggestion(self.metric, metrics)}")
        candidates = [name for name in self._sets(metrics) if not self._not_finite(metrics, name)]
        best_set, is_better = None, False
        for name in candidates:
            metric = self._on_set(name)
            score = metrics[metric]
            best = progress.best.get(phase)
            wins = best is None or (score < best["score"] if self.lower_is_better else score > best["score"])
            is_better |= wins
            if wins or (best and score == best["score"] and _has_lower_loss(metrics, name, best)):
                best_set = name
                weights = "ema" if name.endswith("_ema") else "model"
                record = {"step": progress.step, "weights": weights, "figure": metric, "score": score}
                progress.best[phase] = record | {"metrics": without_layers(metrics)}
        if candidates:
            progress.evaluations_since_best = 0 if is_better else progress.evaluations_since_best + 1
            if self.plateau_patience is not None and not is_better:
                progress.plateaus += progress.evaluations_since_best % (self.plateau_patience + 1) == 0
        return best_set

    def not_finite(self, metrics: Mapping[str, Any]) -> list[str]:
        """The names of non-finite metrics that keep the model, or its EMA, from being compared with the best."""
        return [metric for name in self._sets(metrics) for metric in self._not_finite(metrics, name)]

    def _on_set(self, name: str) -> str:
        return f"{name}/{self.metric.partition('/')[2]}"

    def _sets(self, metrics: Mapping[str, Any]) -> list[str]:
        own_set = self.metric.partition("/")[0]
        return [name for name in (own_set, f"{own_set}_ema") if self._on_set(name) in metrics]

    def _not_finite(self, metrics: Mapping[str, Any], name: str) -> list[str]:
        # The loss counts too, because logits that are NaN still have a top-1.
        values = {metric: metrics.get(metric, 0) for metric in (self._on_set(name), f"{name}/loss")}
        return [metric for metric, value in values.items() if value is None or not math.isfinite(value)]


def _has_lower_loss(metrics: Mapping[str, Any], name: str, best: Mapping[str, Any]) -> bool:
    """It breaks a tie. On a few images, the least trained model would otherwise keep the best accuracy for ever."""
    loss, of_best = metrics.get(f"{name}/loss"), best["metrics"].get(best["figure"].partition("/")[0] + "/loss")
    return loss is not None and of_best is not None and loss < of_best


def without_layers(metrics: dict[str, Any]) -> dict[str, Any]:
    """Those of --watch are too many for a summary."""
    return {name: value for name, value in metrics.items() if not name.startswith("layers/")}


_heartbeats = 0


def heartbeat() -> None:
    """Tell the watchdog that this process is not hanging. It is cheap enough to call for every batch."""
    global _heartbeats
    _heartbeats += 1


def count_heartbeats() -> int:
    return _heartbeats
