"""Learning rates as a function of the step. torch's own schedulers are in schedulers.py."""

import math
from typing import Literal

from torch.optim import Optimizer

from trainer.core.errors import UsageError
from trainer.core.progress import warmup_length
from trainer.libraries.torch_internals import has_scheduler
from trainer.settings.base import FOR_SCHEDULE
from trainer.settings.config import TrainerSettings
from trainer.step.optimizers import prepare_optimizer

_SCHEDULE_ADVICE = (
    "The Trainer sets the learning rate before every step, and would overwrite that. Return a torch scheduler from "
    "build_schedulers, and leave stepping it to the Trainer; or use --sched, or override lr_factor."
)


class LearningRates:
    """Sets one optimizer's rates before each step, and refuses to overwrite those that a scheduler or hook has set."""

    def __init__(self, name: str, optimizer: Optimizer) -> None:
        self._name = name
        self._optimizer = optimizer
        self._as_set: list[float] = []
        self._as_used: list[float] = []
        self._peaks: list[float] = []
        self._has_stepped = False
        prepare_optimizer(optimizer)
        self._groups = len(optimizer.param_groups)

    @property
    def highest(self) -> float:
        """The highest rate that the last step used."""
        rates = self._as_used or [group["lr"] for group in self._optimizer.param_groups]
        return float(max(filter(None, rates), default=0))

    def set(self, factor: float) -> None:
        """Give every group `factor` times its own peak."""
        groups = self._optimizer.param_groups
        if len(groups) != self._groups:  # A hook has added one.
            prepare_optimizer(self._optimizer)
            self._groups = len(groups)
        if groups[0]["initial_lr"] is None:  # It chooses its own rate, as the Adafactor of transformers does.
            if factor != 1:
                raise UsageError(f"The optimizer {self._name!r} has lr=None, so it cannot follow --sched. Give it one.")
            return
        # timm's layer decay only leaves an `lr_scale` for the schedule to apply.
        rates = [group["initial_lr"] * group.get("lr_scale", 1.0) * factor for group in groups]
        if self._has_stepped:
            self._refuse_changes(rates)
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate
        self._as_set = self._as_used = rates
        self._peaks = [group["initial_lr"] for group in groups]
        self._has_stepped = False

    def _refuse_changes(self, rates: list[float]) -> None:
        """A task that has also changed a group's `initial_lr` has rescaled its schedule, which is honoured."""
        groups = self._optimizer.param_groups
        for group, rate, as_set, as_used, peak in zip(
            groups, rates, self._as_set, self._as_used, self._peaks, strict=False
        ):
            found = group["lr"]
            if (
                found is as_used
                or found in (as_set, as_used)
                or math.isclose(found, rate)
                or group["initial_lr"] != peak
            ):
                continue
            raise UsageError(
                f"The learning rate of the optimizer {self._name!r} was changed to {float(found):g} after its step, "
                f"by a scheduler or a hook. {_SCHEDULE_ADVICE}"
            )

    def note_step(self) -> None:
        """A task may set another rate between `set` and the step, and then that one is used and logged."""
        self._as_used = [group["lr"] for group in self._optimizer.param_groups]
        self._has_stepped = True


def refuse_scheduler(name: str, optimizer: Optimizer) -> None:
    """`LearningRates` notices one that cannot be seen here, when it changes a rate."""
    if has_scheduler(optimizer):
        raise UsageError(f"The optimizer {name!r} has a learning-rate scheduler. {_SCHEDULE_ADVICE}")


def schedule_factor(settings: TrainerSettings, step: int, total: int, steps_per_epoch: int, plateaus: int = 0) -> float:
    """The share of the peak rate that a step uses, counted from 0 of `total`."""
    settings.mark_used(FOR_SCHEDULE)
    peak = (settings.lr or 1.0) if settings.warmup_lr or settings.min_lr else 1.0
    first = settings.warmup_lr / peak
    floor = settings.min_lr / peak
    warmup = warmup_length(settings, steps_per_epoch)
    if settings.sched == "onecycle":  # Unless the settings say otherwise, this is OneCycleLR with its defaults.
        first, top = first or 1 / 25, warmup or 0.3 * total - 1
        if step < top:
            return 1 + (first - 1) * fade(step, 0, top, "cosine")
        floor = floor or first / 1e4
        return floor + (1 - floor) * fade(step, top, total - 1, "cosine")
    if step < warmup:
        return first + (1 - first) * step / warmup
    if settings.sched in ("cosine", "linear"):  # It begins where the warm-up ends; timm's by default jumps down there.
        return floor + (1 - floor) * fade(step, warmup, total, settings.sched)
    if settings.sched == "wsd":
        return floor + (1 - floor) * fade(step, max(warmup, total * (1 - settings.decay_fraction)), total)
    rates = settings.decay_rate
    if settings.sched == "plateau":
        return max(floor, rates[0] ** plateaus)
    if settings.decay_epochs:
        return max(floor, rates[0] ** (step // (settings.decay_epochs * steps_per_epoch)))
    by_epoch = [epoch * steps_per_epoch for epoch in settings.decay_milestones or ()]
    milestones = settings.milestone_steps or by_epoch
    return max(floor, math.prod(rates[n % len(rates)] for n, milestone in enumerate(milestones) if step >= milestone))


def fade(position: float, start: float, end: float, shape: Literal["linear", "cosine"] = "linear") -> float:
    """1 up to `start`, 0 from `end` on, and falling between them. `1 - fade(...)` is a ramp."""
    if position >= end:
        return 0.0
    done = max(0.0, (position - start) / (end - start)) if end > start else 0.0
    return (1 + math.cos(math.pi * done)) / 2 if shape == "cosine" else 1 - done
