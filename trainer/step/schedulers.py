"""torch's and timm's learning-rate schedulers: stepping them, saving them, and giving a plateau its metric."""

import copy
import inspect
import math
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from typing import Any
from weakref import WeakKeyDictionary

from timm.scheduler import PlateauLRScheduler
from timm.scheduler.scheduler import Scheduler as TimmScheduler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ExponentialLR, LRScheduler, MultiStepLR, ReduceLROnPlateau, StepLR

from trainer.core.containers import named_leaves
from trainer.core.errors import UsageError, suggestion
from trainer.core.optimizer_parts import inner_optimizers
from trainer.core.progress import Criterion
from trainer.core.stateful import as_states, with_objects
from trainer.libraries.torch_internals import parts_of_scheduler
from trainer.models.given import SCHEDULERS, Scheduler

_SCHEDULED = "lr", "momentum", "betas"
_NAME_THE_INTERVAL = (
    "To step it after each epoch, give --scheduler-interval epoch. If it is meant so, give --scheduler-interval step."
)
_STEEP_DECAY = 0.6
_TINY_SHARE = 0.0101  # Two decays by a tenth count too.
# A scheduler that was passed in is the same one when `fit` is called again, though it has been stepped since.
_AS_FIRST_SEEN: WeakKeyDictionary[Scheduler, str] = WeakKeyDictionary()


class Schedulers:
    """A phase's schedulers, by the names of their optimizers. Those optimizers do not follow --sched."""

    def __init__(
        self,
        schedulers: Any,
        optimizers: Mapping[str, Optimizer],
        metric_is_named: bool,
        interval: int,
        epoch: int | None,
    ) -> None:
        """torch's are stepped once in every `interval` training steps. `epoch` is its length, if the run has any."""
        _check(schedulers, optimizers)
        self._interval = interval
        self.by_name: dict[str, Scheduler] = dict(schedulers)
        self._metric_is_named = metric_is_named
        self._plateaus = [each for each in schedulers.values() if isinstance(each, ReduceLROnPlateau)]
        self._stepped = [each for each in schedulers.values() if isinstance(each, LRScheduler)]
        self._stepped = [each for each in self._stepped if each not in self._plateaus]
        self._of_timm = [each for each in schedulers.values() if isinstance(each, TimmScheduler)]
        self._epoch = epoch
        for each in self._of_timm:
            _check_timms(each, epoch, interval)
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
        for each in self._of_timm:  # as timm's train.py does. Each follows only the call that `t_in_epochs` names.
            each.step_update(steps_done)
            if self._epoch and steps_done % self._epoch == 0:
                each.step(steps_done // self._epoch)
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

    def check_length(self, steps: int, steps_per_epoch: int, interval_is_unset: bool) -> Iterator[str]:
        """Refuse a schedule that is written in epochs. Yields a warning for one that is sized for another length."""
        count, unit = math.ceil(steps / self._interval), "epochs" if self._interval > 1 else "steps"
        stepped = f"but is stepped once for each of the run's {count} {unit}"
        for each in self._of_timm:
            length, counted = (math.ceil(steps / steps_per_epoch), "epochs") if each.t_in_epochs else (steps, "steps")
            sized = getattr(each, "get_cycle_length", lambda: None)()
            if sized and not length / 2 <= sized <= length:  # Some cool down at the lowest rate.
                yield f"{type(each).__name__} is sized for {sized} {counted}, by t_in_epochs, and the run has {length}."
        for whole in self._stepped:
            kind, total = type(whole).__name__, getattr(whole, "total_steps", None)
            if isinstance(total, int) and total < count:
                raise UsageError(f"{kind} has total_steps={total}, {stepped}. Size it for those.")
            if interval_is_unset and steps_per_epoch > 1:
                if any(
                    _counts_epochs(part, steps / steps_per_epoch, steps_per_epoch) for part in parts_of_scheduler(whole)
                ):
                    raise UsageError(f"{kind} seems to be sized in epochs, {stepped}. {_NAME_THE_INTERVAL}")
                if step := _step_of_collapse(whole, steps):
                    raise UsageError(
                        f"{kind} is stepped after every step, and so keeps the learning rate below 1% of its peak from "
                        f"step {step} of {steps} on. {_NAME_THE_INTERVAL}"
                    )
            if (total := total or getattr(whole, "T_max", count)) != count:
                yield f"{kind} is sized for {total} steps, {stepped}."
            elif interval_is_unset and steps > steps_per_epoch and _decay_in(whole, steps_per_epoch) < _STEEP_DECAY:
                yield f"{kind} decays steeply within an epoch, as it is stepped after every step. {_NAME_THE_INTERVAL}"

    def state_dict(self) -> dict[str, Any]:
        """A plateau changes the rates after the optimizers have been saved, so those are kept here too."""
        return {"built": self._built, "states": as_states(self.by_name), "values": self._values()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """If these schedulers were built in another way than the saved ones, they are left for `catch_up`."""
        self._built_when_saved = saved["built"]
        if saved["built"] == self._built:
            states = copy.deepcopy(saved["states"])  # Some schedulers take items out of what they load.
            with_objects(states, self.by_name, "The scheduler", lambda each, state: each.load_state_dict(state))
            self._apply(saved["values"])
            self._counts = self._read_counts()

    @property
    def differ_from_saved(self) -> bool:
        return self._built_when_saved != self._built

    def catch_up(self, steps_done: int) -> None:
        """Step schedulers that were not loaded from their start."""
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
        warnings.filterwarnings("ignore", r"Seems like `optimizer\.step\(\)` has been")  # It is a copy, in a check.
        yield


def _counts_epochs(scheduler: LRScheduler, epochs: float, steps_per_epoch: int) -> bool:
    if isinstance(scheduler, MultiStepLR):
        return max(scheduler.milestones, default=math.inf) <= epochs
    restart = getattr(scheduler, "T_0", 0)  # One that is a whole number of epochs is in steps.
    return getattr(scheduler, "T_max", math.inf) <= epochs or bool(restart <= epochs and restart % steps_per_epoch)


def _decay_in(scheduler: LRScheduler, steps: int) -> float:
    is_geometric = isinstance(scheduler, StepLR | ExponentialLR)
    return vars(scheduler)["gamma"] ** (steps // getattr(scheduler, "step_size", 1)) if is_geometric else 1


def _step_of_collapse(scheduler: LRScheduler, steps: int) -> int | None:
    """Run a copy of it dry. The step from which the rate stays tiny, if that is in the first half of the run."""
    optimizer = object.__new__(type(scheduler.optimizer))
    groups = [group | {"lr": copy.deepcopy(group["lr"])} for group in scheduler.optimizer.param_groups]
    vars(optimizer).update(vars(scheduler.optimizer), param_groups=groups)
    parts = [scheduler, *parts_of_scheduler(scheduler)]
    # A function may be a method of the task, which must not be copied with it.
    shared = {id(leaf): leaf for part in parts for _, leaf in named_leaves(vars(part), "") if inspect.ismethod(leaf)}
    peak, last_useful = 0.0, 0
    with suppress(Exception), warnings.catch_warnings(action="ignore"):  # What cannot be run dry is left to the run.
        twin = copy.deepcopy(scheduler, shared | {id(scheduler.optimizer): optimizer})
        for step in range(1, steps + 1):
            rate = max(float(group["lr"]) for group in groups)
            peak = max(peak, rate)
            last_useful = step if rate >= _TINY_SHARE * peak else last_useful
            if last_useful > steps / 2:
                return None
            twin.step()
        return last_useful + 1
    return None


def _check(schedulers: Any, optimizers: Mapping[str, Optimizer]) -> None:
    if not isinstance(schedulers, Mapping):
        raise UsageError(f"build_schedulers must return a dict by optimizer name, not a {type(schedulers).__name__}.")
    for name, scheduler in schedulers.items():
        if name not in optimizers:
            known = ", ".join(optimizers)
            raise UsageError(
                f"build_schedulers has {name!r}, but the optimizers are {known}.{suggestion(name, optimizers)}"
            )
        if not isinstance(scheduler, SCHEDULERS):
            raise UsageError(
                f"The scheduler is a {type(scheduler).__name__}, not one of torch's or timm's. For any other function "
                "of the step, use LambdaLR or override lr_factor. Of what timm's create_scheduler_v2 gives, take [0]."
            )
        if scheduler.optimizer not in (optimizers[name], *inner_optimizers(optimizers[name]).values()):
            raise UsageError(
                f"The {type(scheduler).__name__} belongs to another optimizer than the one named {name!r}. Pass its "
                "optimizer as optimizer=, or give a function that builds the scheduler from the optimizer."
            )
        is_scaled = any(group.get("lr_scale", 1) != 1 for group in scheduler.optimizer.param_groups)
        if is_scaled and isinstance(scheduler, LRScheduler):
            raise UsageError(
                "A torch scheduler would ignore --layer-decay and --head-lr-scale. Use --sched with those."
            )


def _check_timms(scheduler: TimmScheduler, epoch: int | None, interval: int) -> None:
    kind = type(scheduler).__name__
    if isinstance(scheduler, PlateauLRScheduler):
        raise UsageError(f"{kind} cannot save its state, so a run could not resume. Use torch's ReduceLROnPlateau.")
    if scheduler.t_in_epochs and not epoch:
        raise UsageError(f"{kind} counts epochs, and the run has none. Size it in steps, with t_in_epochs=False.")
    if interval > 1 and not scheduler.t_in_epochs:
        raise UsageError(f"{kind} has t_in_epochs=False, and --scheduler-interval is epoch. Remove one of them.")
