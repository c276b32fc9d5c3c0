"""torch's learning-rate schedulers: stepping them, saving them, and giving a plateau its metric."""

import copy
import math
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ExponentialLR, LRScheduler, MultiStepLR, ReduceLROnPlateau, StepLR

from trainer.core.containers import named_leaves
from trainer.core.errors import UsageError, suggestion
from trainer.core.progress import Criterion
from trainer.core.stateful import as_states, with_objects
from trainer.libraries.torch_internals import parts_of_scheduler

_SCHEDULED = "lr", "momentum", "betas"
_BY_EPOCH = "To step it after each epoch, give --scheduler-interval epoch."
# A scheduler that was passed in is the same one when `fit` is called again, though it has been stepped since.
_AS_FIRST_SEEN: WeakKeyDictionary[LRScheduler, str] = WeakKeyDictionary()


class Schedulers:
    """A phase's schedulers, by the names of their optimizers. Those optimizers do not follow --sched."""

    def __init__(
        self, schedulers: Any, optimizers: Mapping[str, Optimizer], metric_is_named: bool, interval: int = 1
    ) -> None:
        """They are stepped once in every `interval` training steps."""
        _check(schedulers, optimizers)
        self._interval = interval
        self.by_name: dict[str, LRScheduler] = dict(schedulers)
        self._metric_is_named = metric_is_named
        self._plateaus = [each for each in schedulers.values() if isinstance(each, ReduceLROnPlateau)]
        self._stepped = [each for each in schedulers.values() if each not in self._plateaus]
        self._first_values = self._values()
        self._built = {}
        for name, scheduler in schedulers.items():
            description = [type(scheduler).__name__, *named_leaves(as_states(scheduler), ""), self._first_values[name]]
            self._built[name] = _AS_FIRST_SEEN.setdefault(scheduler, repr(description))
        self._built_when_saved: Mapping[str, str] = {}
        self._counts = self._read_counts()

    def step(self, steps_done: int) -> None:
        """After each training step, also one that was skipped."""
        self._refuse_other_steps()
        if steps_done % self._interval:
            return
        with _allowing_skipped_update() if steps_done == self._interval else nullcontext():
            for scheduler in self._stepped:
                scheduler.step()
        self._counts = self._read_counts()

    def step_plateaus(self, criterion: Criterion | None, metrics: Mapping[str, Any]) -> None:
        """After each evaluation."""
        self._refuse_other_steps()
        for scheduler, name in zip(self._plateaus, self.watched_metrics(criterion, metrics), strict=True):
            if metrics.get(name) is not None:
                scheduler.step(metrics[name])
        self._counts = self._read_counts()

    def watched_metrics(self, criterion: Criterion | None, known: Collection[str]) -> Iterator[str]:
        """For each plateau: the metric that picks the best checkpoint, or the loss if only that suits its mode."""
        for scheduler in self._plateaus:
            if criterion is None:
                raise UsageError("ReduceLROnPlateau needs something to evaluate on, or --eval-metric train/loss.")
            loss = f"{criterion.metric.partition('/')[0]}/loss"
            if (scheduler.mode == "min") == criterion.lower_is_better:
                yield criterion.metric
            elif scheduler.mode == "min" and loss in known and not self._metric_is_named:
                yield loss
            else:
                raise UsageError(
                    f"ReduceLROnPlateau has mode={scheduler.mode!r}, but the best checkpoint is picked by {criterion}. "
                    "Change its mode, or --eval-metric."
                )

    def check_length(self, steps: int, steps_per_epoch: int) -> Iterator[str]:
        """Yields a warning for each scheduler that has been sized for another number of steps, or in other units."""
        count, unit = math.ceil(steps / self._interval), "epochs" if self._interval > 1 else "steps"
        stepped = f"but is stepped once for each of the run's {count} {unit}"
        remedy = _BY_EPOCH if self._interval == 1 else "Size it for those."
        for scheduler in chain.from_iterable(map(parts_of_scheduler, self._stepped)):
            kind = type(scheduler).__name__
            is_whole = scheduler in self._stepped
            total = getattr(scheduler, "total_steps", None)
            if is_whole and isinstance(total, int) and total < count:
                raise UsageError(f"{kind} has total_steps={total}, {stepped}. Size it for those.")
            if is_whole and (total := total or getattr(scheduler, "T_max", count)) != count:
                yield f"{kind} is sized for {total} steps, {stepped}. {remedy}"
            elif steps_per_epoch > self._interval and _counts_epochs(scheduler, steps, steps_per_epoch):
                yield f"{kind} seems to be sized in epochs, {stepped}. {remedy}"

    def state_dict(self) -> dict[str, Any]:
        """A plateau changes the rates after the optimizers have been saved, so those are kept here too."""
        return {"built": self._built, "states": as_states(self.by_name), "values": self._values()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """If these schedulers were built in another way than the saved ones, they are left for `check_resumed`."""
        self._built_when_saved = saved["built"]
        if saved["built"] == self._built:
            states = copy.deepcopy(saved["states"])  # Some schedulers take items out of what they load.
            with_objects(states, self.by_name, "The scheduler", lambda each, state: each.load_state_dict(state))
            self._apply(saved["values"])
            self._counts = self._read_counts()

    def check_resumed(self, steps_done: int, may_differ: bool) -> None:
        """Schedulers that have changed are refused, or else stepped from their start."""
        if self._built_when_saved == self._built:
            return
        if not may_differ:
            raise UsageError(
                "The scheduler, or its optimizer's learning rate, is not the one that the run was saved with. Build "
                "them as before to resume it, give --accept-changes to go on with these, or give another --output."
            )
        self._apply(self._first_values)
        with warnings.catch_warnings(action="ignore"):
            for step in range(steps_done):
                self.step(step + 1)

    def _refuse_other_steps(self) -> None:
        if self._read_counts() != self._counts:
            raise UsageError("The task has stepped a scheduler that the Trainer steps too. Remove its call of step().")

    def _read_counts(self) -> list[int | None]:
        return [getattr(scheduler, "last_epoch", None) for scheduler in self.by_name.values()]

    def _values(self) -> dict[str, list[dict[str, Any]]]:
        groups = {name: scheduler.optimizer.param_groups for name, scheduler in self.by_name.items()}
        return {
            name: [{key: copy.copy(group[key]) for key in _SCHEDULED if key in group} for group in groups[name]]
            for name in groups
        }

    def _apply(self, values: Mapping[str, list[dict[str, Any]]]) -> None:
        for name, scheduler in self.by_name.items():
            for group, saved in zip(scheduler.optimizer.param_groups, values[name], strict=False):
                group.update(saved)


@contextmanager
def _allowing_skipped_update() -> Iterator[None]:
    """torch warns if the optimizer has not stepped before a scheduler's first step."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step\(\)` before")
        yield


def _counts_epochs(scheduler: LRScheduler, steps: int, steps_per_epoch: int) -> bool:
    epochs = steps / steps_per_epoch
    if isinstance(scheduler, StepLR | ExponentialLR):
        period = getattr(scheduler, "step_size", 1)
        in_an_epoch, in_the_run = (scheduler.gamma ** (length // period) for length in (steps_per_epoch, steps))
        return period <= epochs and (in_the_run < 1e-3 or (epochs > 1 and in_an_epoch < 0.6))
    if isinstance(scheduler, MultiStepLR):
        return max(scheduler.milestones, default=steps) <= epochs
    return any(getattr(scheduler, name, steps) <= epochs for name in ("T_max", "T_0"))


def _check(schedulers: Any, optimizers: Mapping[str, Optimizer]) -> None:
    if not isinstance(schedulers, Mapping):
        raise UsageError(f"build_schedulers must return a dict by optimizer name, not a {type(schedulers).__name__}.")
    for name, scheduler in schedulers.items():
        if name not in optimizers:
            known = ", ".join(optimizers)
            raise UsageError(
                f"build_schedulers has {name!r}, but the optimizers are {known}.{suggestion(name, optimizers)}"
            )
        if not isinstance(scheduler, LRScheduler):
            raise UsageError(
                f"The scheduler is a {type(scheduler).__name__}, not one of torch.optim.lr_scheduler. For timm's "
                "schedules use --sched, and for any other function of the step use LambdaLR or override lr_factor."
            )
        if scheduler.optimizer is not optimizers[name]:
            raise UsageError(
                f"The {type(scheduler).__name__} belongs to another optimizer than the one named {name!r}. Pass its "
                "optimizer as optimizer=, or give a function that builds the scheduler from the optimizer."
            )
        if any(group.get("lr_scale", 1) != 1 for group in scheduler.optimizer.param_groups):
            raise UsageError(
                "A torch scheduler would ignore --layer-decay and --head-lr-scale. Use --sched with those."
            )
