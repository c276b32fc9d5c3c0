"""A Stage holds what one phase trains with, and a Step is one of its steps."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, Protocol, Self

from torch.optim import Optimizer

from trainer.core.distributed import SharedFlag, gather_objects
from trainer.core.errors import UsageError
from trainer.core.labels import labelled
from trainer.core.layout import MicroBatch
from trainer.core.narrow_weights import refuse_narrow_weights
from trainer.core.seeding import derive_seed, seed_generators
from trainer.data.streams import Positions, Streams
from trainer.fit.hooks import between_steps
from trainer.fit.recording import Recorder
from trainer.fit.runtime import Runtime
from trainer.fit.watching import LayerWatch
from trainer.models.compiling import Compiler
from trainer.run.optimizer_state import NamedOptimizer
from trainer.settings.base import step_range
from trainer.settings.reads import UnreadSettings
from trainer.step.carries import SavedCarries
from trainer.step.evaluation_point import EvaluationPoint
from trainer.step.learning_rates import LearningRates, refuse_scheduler
from trainer.step.meters import Terms, books_of, check_numbers
from trainer.step.optimizers import check_optimizers
from trainer.step.readings import Number
from trainer.step.schedulers import Schedulers
from trainer.step.skips import SkippedUpdates
from trainer.step.stepping import draws_nothing
from trainer.step.units import Units
from trainer.step.update import Outcome, Updater

_STEP_HOOKS = "train_step", "update", "after_backward", "after_step", "lr_factor", "schedule", "end_epoch"


class Step(NamedTuple):
    """This rank's share of one step. All that is random in it follows from `seed` and `number`."""

    number: int
    """How many steps of the run come before it."""
    seed: int
    held: Sequence[int]
    """The numbers of this rank's micro-batches among those of all ranks."""
    batches: list[Any]
    sizes: list[int]
    samples: int
    """In the global batch."""

    def micro_batches(self, batches: list[Any], *purpose: int | str) -> list[MicroBatch]:
        """The step's batches, or what a task has made of them, each with its size and its seed for that purpose."""
        if not isinstance(batches, list) or len(batches) != len(self.held):
            raise UsageError(
                f"Expected the list of this rank's {len(self.held)} micro-batch(es), as train_step gets it."
            )
        seed = derive_seed(self.seed, self.number, *purpose)
        return [
            MicroBatch(number, derive_seed(seed, number), size, batch)
            for number, size, batch in zip(self.held, self.sizes, batches, strict=True)
        ]


class Watcher(Protocol):
    def before_updates(self, stage: "Stage") -> None: ...

    def after_updates(self, outcomes: list[Outcome]) -> None: ...


class Stage:
    """The optimizers, rates and streams of batches of the current phase. It is built when that begins or resumes."""

    step: Step
    """The one that is being taken, or was last."""

    def __init__(
        self,
        runtime: Runtime,
        streams: Streams,
        skipped: SkippedUpdates,
        recorder: Recorder,
        units: Units | None,
        stop_flag: SharedFlag,
    ) -> None:
        task, models = runtime.task, runtime.models
        config = task.config
        self._task = task
        self._models = models
        self._seed, self._device, self._progress, self._meters = config.seed, task.device, task.progress, task.meters
        self._skipped = skipped
        self._recorder = recorder
        self._units = units
        self._carries = runtime.carries
        self._carries.kept = {}
        self._epochs_of_carry = [order.steps_per_epoch for order in streams.orders.values() if order.is_contiguous][:1]
        self._left_out = list(map(step_range, config.skip_steps or ()))
        self.streams = streams
        unread = UnreadSettings(config, ("opt", "lr", "weight_decay", "momentum"))
        try:
            self.optimizers = runtime.optimizers = _build_optimizers(runtime)
        finally:
            self.settings_left_unread = list(unread.end())
            """Those of the Config's optimizer that the task has built its own without."""
        self.schedulers = _build_schedulers(runtime, streams.has_epochs)
        self.rates = {name: LearningRates(name, optimizer) for name, optimizer in self.optimizers.items()}
        self._follow_lr_factor = [name for name in self.optimizers if name not in self.schedulers.by_name]
        self.updater = Updater(
            runtime.parallel,
            runtime.precision,
            list(models.by_name.values()),
            self.optimizers,
            task.meters,
            streams.layout,
            streams.batch_size,
            stop_flag,
            task.gathers,
            runtime.carries if runtime.carries.is_declared else None,
        )
        models.evaluation_point = EvaluationPoint(self.optimizers.values())
        # These note each group's options, so they come after `LearningRates` has added the peak rate to those.
        self.named_optimizers = {
            f"optimizer.{name}": NamedOptimizer(each, models.by_name) for name, each in self.optimizers.items()
        }
        gather = partial(gather_objects, task.accelerator)
        self._positions = Positions(streams.orders, gather)
        self._saved_carries = SavedCarries(runtime.carries, streams.layout, streams.batch_size, task.device, gather)

        self._train_step = runtime.hook("train_step", also="update")
        self.after_backward = runtime.hook("after_backward")
        self._after_step = runtime.hook("after_step")
        self._end_epoch = runtime.hook("end_epoch")
        self._around_end_of_epoch = partial(between_steps, runtime, "end_epoch")
        self._has_hooks = self._may_draw = runtime.overrides(*_STEP_HOOKS)
        self.compiler = Compiler(models.by_name.values(), config) if config.compile else None
        self.watch = LayerWatch(task, self.updater) if config.watch else None
        self.updates_in_step = 0
        self.outcomes: list[Outcome] = []
        self.watcher: Watcher | None = None
        """It sees the next step, and no other."""
        self._loading = ExitStack()
        self._steps: Iterator[Step] | None = None

    @contextmanager
    def steps(self) -> Iterator[Iterator[Step]]:
        """The steps that are left, which workers load ahead."""
        with self._loading:
            yield self._open_steps()

    def look_ahead(self) -> Step:
        """The step that `steps` will give next. It is loaded only once, as an iterable may take long to get there."""
        steps = self._open_steps()
        step = next(steps)
        self._steps = chain([step], steps)
        return step

    def _open_steps(self) -> Iterator[Step]:
        if self._steps is None:
            streams, progress, seed = self.streams, self._progress, self._seed
            loaded = self._loading.enter_context(streams.batches(progress.steps_left))
            self._steps = (Step(progress.step, seed, streams.held, *each, streams.samples_in_step) for each in loaded)
            self._loading.callback(setattr, self, "_steps", None)
        return self._steps

    def for_trial(self) -> Self:
        """A stage for a step that will be undone."""
        trial = copy.copy(self)
        trial.outcomes, trial.watch = [], None
        trial.rates = {name: LearningRates(name, optimizer) for name, optimizer in self.optimizers.items()}
        return trial

    def close(self) -> None:
        self._loading.close()
        self.updater.close()
        self.watcher = None

    def prepare(self, step: Step) -> None:
        self.step = step
        self.updates_in_step = 0
        # Seeding takes a tenth of a small model's step, so it is left out if only code that draws nothing follows.
        self._may_draw = self._has_hooks or not all(map(draws_nothing, self.optimizers.values()))
        self.seed_all_ranks_alike("task")
        for name in self._follow_lr_factor:
            self.rates[name].set(self._task.lr_factor(name))
        self.updater.write_rates()
        for length in self._epochs_of_carry:
            if self._progress.phase_step % length == 0:
                self._carries.kept = {}
        if self._models.evaluation_point.optimizers:  # Schedule-free ones train at other weights than they save.
            self._models.evaluation_point.train()
        if self.watcher:
            self.watcher.before_updates(self)

    def train_step(self, batches: list[Any]) -> list[Outcome]:
        """On a GPU this only queues kernels, which leave the outcomes there."""
        if self.is_left_out(self._progress.step + 1):
            if self._epochs_of_carry:  # The next batch does not continue the one that it came from.
                self._carries.kept = {}
            return []
        if self.compiler or self.watch:
            watching = self.watch.watching() if self.watch and self.watch.will_be_logged() else nullcontext()
            with watching, self.compiler.step() if self.compiler else nullcontext():
                self._train_step(batches)
        else:
            self._train_step(batches)
        outcomes, self.outcomes = self.outcomes, []
        return outcomes

    def is_left_out(self, step: int) -> bool:
        """By --skip-steps."""
        return bool(self._left_out) and any(step in steps for steps in self._left_out)

    def note_update(self, outcome: Outcome) -> None:
        self.outcomes.append(outcome)
        self.updates_in_step += 1
        for name in outcome.optimizer_names:
            self.rates[name].note_step()

    def record(self, outcomes: list[Outcome]) -> None:
        self._progress.step += 1
        if self.watcher:
            self.watcher.after_updates(outcomes)
            self.watcher = None
        self._keep(outcomes, first=0)
        if not outcomes:
            step, phase = self._progress.step, self._progress.phase
            self._skipped.total += self.is_left_out(step)
            books_of(self._meters)[1].add([], lambda _: self._recorder.add_step_without_update(step, phase))

    def finish(self) -> None:
        progress, ema = self._progress, self._models.ema
        with labelled("after the step"):
            self._after_step()
            if self.schedulers.by_name:
                self.schedulers.step(progress.phase_step)
            if ema:
                ema.update(self._models.first, step=progress.phase_step)
            if progress.epoch_ended:
                with self._around_end_of_epoch():
                    self._end_epoch()
        if self.outcomes:  # One of those hooks has made an update.
            self._keep(self.outcomes, first=self.updates_in_step - len(self.outcomes))
            self.outcomes = []

    def seed_all_ranks_alike(self, purpose: str) -> None:
        """What a hook or an optimizer draws outside the loss is then the same on every rank, and after a resume."""
        if self._may_draw:
            seed_generators(derive_seed(self._seed, self.step.number, purpose, self.updates_in_step), self._device)

    def take_metrics(self) -> dict[str, float]:
        """The training metrics since the last call, with the losses first."""
        metrics = dict(sorted(self._meters.compute().items(), key=lambda item: not item[0].startswith("loss")))
        self._meters.reset()
        for name, rates in self.rates.items():
            metrics["lr" if len(self.optimizers) == 1 else f"lr_{name}"] = rates.highest
        metrics["skipped"] = self._skipped.total
        layers = self.watch.take_metrics() if self.watch else {}
        return {f"train/{name}": value for name, value in metrics.items()} | layers

    def objects_to_save(self) -> dict[str, Any]:
        """By the names of their files in a checkpoint."""
        point = self._models.evaluation_point
        return {
            **self.named_optimizers,
            **({"loop.streams": self._positions} if self._positions.orders else {}),
            **({"loop.schedulers": self.schedulers} if self.schedulers.by_name else {}),
            **({"loop.carry": self._saved_carries} if self._carries.is_declared else {}),
            **({"loop.training_point": point} if point.optimizers else {}),
        }

    def _keep(self, outcomes: list[Outcome], first: int) -> None:
        """Their numbers are copied with one kernel, and read at the next log line."""
        terms, readings = books_of(self._meters)
        step, phase = self._progress.step, self._progress.phase
        for update, outcome in enumerate(outcomes, first):
            names, losses, loss, grad_norm, was_skipped, scale_can_fall, variance = outcome
            rate = self.rates[names[0]].highest
            numbers: list[Number] = [was_skipped, scale_can_fall, loss, grad_norm, variance, rate]
            for value, logs, weight in losses:
                check_numbers(logs.items())
                numbers += weight, value, *logs.values()
            logged = [list(each.logs) for each in losses]
            readings.add(numbers, partial(self._note, terms, (step, phase, update), names, logged))

    def _note(
        self, terms: Terms, place: tuple[int, int, int], names: list[str], logged: list[list[str]], numbers: list[float]
    ) -> None:
        was_skipped, scale_can_fall, loss, grad_norm, variance, rate, *rest = numbers
        label = "+".join(names)
        self._skipped.note(place[0], label, not was_skipped, bool(scale_can_fall))
        self._recorder.add(*place, loss, grad_norm, variance, rate, not was_skipped, bool(scale_can_fall))
        suffix = "" if len(names) == len(self.optimizers) else f"_{label}"
        values = iter(rest)
        for logs in logged:
            weight, named = next(values), dict(zip([f"loss{suffix}", *logs], values, strict=False))
            if self._units and place[2] == 0:  # A step's further updates see the same ones.
                self._units.own += weight
            for name, value in () if was_skipped else named.items():
                terms[name].append((value, weight))
        if self.streams.layout.rank == 0 and not was_skipped:
            terms[f"grad_norm{suffix}"].append((grad_norm, 1.0))
            highest = terms[f"loss{suffix}_max"]  # It has one term, which is so its mean.
            if not highest or loss > highest[0][0]:
                highest[:] = [(loss, 1.0)]


def _build_optimizers(runtime: Runtime) -> dict[str, Optimizer]:
    with runtime.seeded("optimizers"):
        optimizers: Mapping[str, Optimizer] = runtime.task.build_optimizers()
    check_optimizers(optimizers, runtime.models.by_name)
    refuse_narrow_weights(optimizers.values())
    return dict(optimizers)


def _build_schedulers(runtime: Runtime, has_epochs: bool) -> Schedulers:
    task, optimizers = runtime.task, runtime.optimizers
    with runtime.seeded("schedulers"):
        built = task.build_schedulers()
    interval = task.progress.steps_per_epoch if task.config.scheduler_interval == "epoch" else 1
    epoch = task.progress.steps_per_epoch if has_epochs else None
    schedulers = Schedulers(built, optimizers, bool(task.config.eval_metric), interval, epoch)
    if not runtime.overrides("lr_factor"):  # which may be how the task reads a scheduler of its own
        for name in optimizers.keys() - schedulers.by_name.keys():
            refuse_scheduler(name, optimizers[name])
    return schedulers
