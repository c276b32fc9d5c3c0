"""Runs that are cut to size before they train: --micro-batch-size auto, --quick and --overfit."""

import copy
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

from trainer.core.errors import UsageError
from trainer.core.layout import Layout, MicroBatch
from trainer.data.loader import Loader
from trainer.fit import scoring
from trainer.fit.plan import QUICK_STEPS, Plan
from trainer.fit.runtime import Runtime
from trainer.fit.sizing import find_accumulation
from trainer.fit.stage import Step
from trainer.models.precision import Precision
from trainer.step.loss import as_loss
from trainer.step.update import Gradient, Updater

if TYPE_CHECKING:
    from trainer.fit.session import Session


def plan_that_fits_in_memory(session: "Session") -> Plan:
    """Try the task's `train_step` on ever smaller micro-batches, with updates that do not step."""
    runtime, task, stage = session.runtime, session.task, session.stage
    config, ranks = task.config, task.accelerator.num_processes
    if config.sync_bn or task.gathers:
        _refuse_in_memory_trial("--sync-bn" if config.sync_bn else "self.gather")
    trial = copy.copy(stage)
    trial.updater = cast(Updater, UpdatesThatDoNotStep(runtime.precision, ranks))
    trial.after_backward = trial.note_update = lambda _: None  # type: ignore[assignment, method-assign]

    def load(accumulation: int) -> Step:
        count = ranks * accumulation
        streams = session.plan.streams_of(task.phase, Layout(count, count, 0))
        with runtime.trial_state(), streams.batches(range(1)) as loaded:
            batches, sizes = next(loaded)
        return Step(0, config.seed, [0], batches, sizes, config.batch_size)

    def run(step: Step) -> None:
        trial.step = step
        with runtime.trial_state(), task.meters.paused(), runtime.carries.using({}):
            task.train_step(step.batches)

    session.stage = trial
    try:
        with runtime.lent_weights():  # The task may change them itself.
            most = max(1, config.batch_size // ranks)
            config.grad_accum_steps = find_accumulation(task.accelerator, task.models.values(), most, load, run)
    finally:
        session.stage = stage
    stage.close()
    config.micro_batch_size = None
    config.validation_batch_size = runtime.given_settings["validation_batch_size"]
    for loader in runtime.data.training.values():
        loader.close()  # Their workers were started under a limit on memory.
    plan = Plan(runtime, session.run.place, session.plan.data, None, {})
    size = plan.layout.largest(config.batch_size)
    task.log.info(f"Micro-batches of {size} fit in memory. The run keeps that size when it is resumed.")
    return plan


class UpdatesThatDoNotStep:
    """Stands in for the Updater. Each rank tries alone, so that one which runs out of memory keeps none waiting."""

    def __init__(self, precision: Precision, ranks: int) -> None:
        self._ranks = ranks
        self._precision = precision

    def accumulate_gradient(
        self, names: list[str], loss_fn: Callable[[Any], Any], micro_batches: Sequence[MicroBatch]
    ) -> Gradient:
        with self._precision.autocast():
            loss = as_loss(loss_fn(micro_batches[0].batch)).value
        loss.backward()
        return Gradient(names, [], [], loss.detach(), was_scaled=False)

    def step_optimizers(self, gradient: Gradient, again: object) -> None:
        pass

    def check_collective(self, call: str) -> None:
        if self._ranks > 1:
            _refuse_in_memory_trial(call)

    def check_gather(self, may_be_empty: bool) -> None:
        _refuse_in_memory_trial("self.gather")


def _refuse_in_memory_trial(what: str) -> None:
    raise UsageError(
        f"--micro-batch-size auto tries a step on each rank alone, so it cannot be used with {what}. Give a number; "
        "`trainer bench` shows which sizes fit."
    )


def shorten_evaluation(runtime: Runtime, plan: Plan) -> None:
    task, data = runtime.task, runtime.data
    if task.config.overfit:
        loader = plan.streams_of(task.phases()[0], Layout(plan.layout.micro_batches, 1, 0)).first_epoch_as_a_set()
        data.evaluation = {next(iter(data.whole_evaluation), "val"): loader}
        try:
            with runtime.trial_state():
                scoring.score_sets(runtime, data.evaluation, is_trial=True)
            task.log.info("With --overfit, evaluations score the very batches that are trained on.")
            return
        except Exception as error:  # They may have another form, such as several views.
            task.log.warning(f"--overfit cannot evaluate the training batches ({error}), and scores a few others.")
    if task.config.overfit or task.config.quick:
        data.evaluation = {name: shortened(runtime, name, each) for name, each in data.whole_evaluation.items()}


def shortened(runtime: Runtime, name: str, loader: Loader) -> Loader:
    return loader.shortened(QUICK_STEPS, *scoring.size_and_seed(runtime, name, loader))
