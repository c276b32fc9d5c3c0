"""One call of `fit`: beginning or resuming the run, and the saves, evaluations and logs between its steps.

A resume builds the task exactly as a new run does, and then loads the newest checkpoint into it. The checkpoint's step
is all that the batches, the seeds and the learning rates need. It is refused if the settings, the data or the layers
are not the stored ones, which the Plan sees, or if a step gives another loss than it did, which the Witness sees.
"""

import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import count, filterfalse
from typing import TYPE_CHECKING, Any, NamedTuple

from trainer.core import distributed
from trainer.core.console import safe_printing
from trainer.core.errors import AnotherRunError, UsageError, explaining_failures
from trainer.core.labels import labelled
from trainer.core.progress import Criterion
from trainer.core.seeding import derive_seed, keep_generators, seed_generators
from trainer.core.spelling import for_caller
from trainer.core.stateful import placed_on
from trainer.fit import checks, scoring, trials
from trainer.fit.hooks import as_in_evaluation, between_steps
from trainer.fit.not_finite import NotFinite
from trainer.fit.plan import Plan
from trainer.fit.profiled_steps import ProfiledSteps
from trainer.fit.recording import Recorder
from trainer.fit.restarting import Restart
from trainer.fit.runtime import Runtime, runtime_of
from trainer.fit.snapshot import Snapshot
from trainer.fit.stage import Stage, Step
from trainer.fit.visits import Visits
from trainer.fit.witness import Witness
from trainer.models.precision import allowing_tf32, kernel_choice
from trainer.models.preparing import LayerFlags
from trainer.reporting.display import Display, announce_end
from trainer.reporting.history import seconds_after
from trainer.reporting.trackers import RunInfo, Trackers
from trainer.run import resuming
from trainer.run.checkpoints import check_savable
from trainer.run.folder import RunFolder
from trainer.run.initial_weights import checksum_of_weights
from trainer.run.stops import StopRequests
from trainer.step.units import Units

if TYPE_CHECKING:
    from trainer.trainer import Trainer

_fit_numbers = count(1)


class Due(NamedTuple):
    """What follows a step."""

    log: bool
    save: bool
    evaluate: bool
    stop: bool
    is_milestone: bool
    """Whether it ends an epoch, an interval of --eval-every or a phase."""


@contextmanager
def open_session(task: "Trainer") -> Iterator["Session"]:
    """Lock the run's folder, and leave the process as it was found for the next thing that a notebook runs."""
    runtime = runtime_of(task)
    if runtime.was_loaded:
        raise UsageError("This Trainer was loaded to evaluate. To resume a run, fit a new one with its output.")
    if not (runtime.origin or runtime.is_under_examination):
        runtime.origin = Snapshot(runtime, is_kept=True)
    runtime.fit_number = 0 if runtime.is_under_examination else next(_fit_numbers)
    restart = Restart(runtime) if task.config.restart else None
    with ExitStack() as stack:
        try:
            session = stack.enter_context(_opened(runtime, restart))
        except AnotherRunError:
            if not (restart and restart.has_moved_run):
                raise
            restart.reset_task()
            session = stack.enter_context(_opened(runtime, None))
        restart = None  # It holds a copy of the weights.
        yield session


@contextmanager
def _opened(runtime: Runtime, restart: Restart | None) -> Iterator["Session"]:
    task, config = runtime.task, runtime.task.config
    runtime.meet_ranks()
    runtime.keep_stored_precision()
    with runtime.accelerator.as_current(), ExitStack() as stack:
        run = RunFolder(task.accelerator, config, task.log.warning)
        stops = StopRequests(task.accelerator, config)
        task.log.trackers = Trackers(config.tracker, task.log.warning)
        stack.enter_context(runtime.working_in(run))
        stack.enter_context(safe_printing())  # A task's `print` to a console that has closed must not end the run.
        stack.enter_context(keep_generators(task.device))
        stack.enter_context(kernel_choice(config, autotune=task.fixed_shapes or None))
        stack.enter_context(run.locked())
        stack.enter_context(explaining_failures(config.hang_timeout))
        try:
            resuming.check_number_of_ranks(task.accelerator, config, run.checkpoints.folder)
            runtime.set_up()
            session = Session(runtime, run, stops, stack, restart)
        except AnotherRunError as error:
            if restart:
                restart.move_aside(run.path, error)
            raise
        restart = None
        yield session


class Session:
    stage: Stage
    """That of the current phase."""
    initial_weights: str
    """In a new run, their checksum."""
    _display: Display
    _profiled: ProfiledSteps | None = None
    _first_step_of_stage: int

    def __init__(
        self, runtime: Runtime, run: RunFolder, stops: StopRequests, at_end: ExitStack, restart: Restart | None
    ) -> None:
        task = self.task = runtime.task
        self.runtime = runtime
        self.run = run
        self.stops = stops
        self.test_set = runtime.test_set()
        at_end.callback(self._close)
        # This finds the newest checkpoint that passes its checksums, and refuses it if it is another run's.
        self.plan = Plan.choose(runtime, run, self.test_set)
        at_end.enter_context(allowing_tf32(task.config.tf32))  # The plan may have taken it from the checkpoint.
        if task.config.quick and self.test_set:
            self.test_set = trials.shortened(runtime, "test", self.test_set)
        self.progress = task.progress = run.start_from(self.plan.start)
        task.meters.reset()
        task.state.update(placed_on(task.device, task.state))
        runtime.pitfalls.note_objects_in_state(task.state)
        self.recorder = Recorder(weakref.proxy(self))
        unit = runtime.unit
        gather = partial(distributed.gather_objects, task.accelerator)
        self.units = Units(unit, gather, is_new_run=not self.plan.start.checkpoint) if unit else None
        self._not_finite = NotFinite(weakref.proxy(self))
        self._layer_flags = LayerFlags(runtime.models.by_name)
        self._criterion: Criterion | None = None
        self._seconds_waited = 0.0  # for data, since the last line of metrics
        self.witness = Witness(weakref.proxy(self))
        steps = task.config.profile_steps
        self._profiled = ProfiledSteps(weakref.proxy(self), steps) if steps else None
        runtime.attributes.note_start()
        runtime.session = self  # The task's hooks are called from here on, and may ask for it.

        if self.plan.start.checkpoint:
            if restart:
                restart.before_loading()
            self._resume()
        else:
            self._begin_run()
        self.plan.start.identity["used"] = checks.settings_as_used(self)
        run.note_if_finished(has_test_set=bool(self.test_set))
        trials.shorten_evaluation(runtime, self.plan)
        runtime.visits = Visits(self.plan, task, run.path)

    # ---- Beginning and resuming ----

    def _begin_run(self) -> None:
        runtime, task = self.runtime, self.task
        runtime.start_from_initial_weights()
        self.initial_weights = checksum_of_weights(task.models.values())
        runtime.build_ema()
        self._begin_phase()
        runtime.given.refuse_unused_optimizer()
        runtime.pitfalls.refuse_late_objects_in_state(task.state)
        check_savable(self.objects_to_save())
        if task.config.micro_batch_size == "auto":  # The stage has let the task's loss find all that it may read.
            self.plan = trials.plan_that_fits_in_memory(self)
            self.run.start_from(self.plan.start)
            self.stage = self._build_stage()

    def _resume(self) -> None:
        """The models and `self.state` are loaded first, as a task may build its optimizers from them."""
        runtime, start = self.runtime, self.plan.start
        self.progress.check_phases([phase.name for phase in self.task.phases()])
        runtime.stored_models.check_bases(start.stored)
        try:
            self.run.restore(self._objects_of_run(runtime.models.by_name, self.task.state))
        except AnotherRunError as error:
            raise AnotherRunError(error.finding, "Build it as before, or give --restart to begin anew.") from error
        runtime.attributes.take_from_state()
        runtime.build_ema()
        self.plan.adjust_to_changes(self.progress)
        stage = self.stage = self._build_stage()
        ema = runtime.stored_models.views(runtime.models.named_ema) if start.stored["settings"]["model_ema"] else {}
        self.run.restore(stage.objects_to_save() | ema | {"loop.schedulers": stage.schedulers})
        self._layer_flags.restore_later_changes()
        runtime.attributes.apply_loaded()  # Building the optimizers may have set some of them again.
        with self.stops.noting_signals(), self.stops.watching_for_hangs():
            self.witness.verify()
        self.plan.adjust_to_changes(self.progress)  # The witness may have found some that are accepted.

    def reload(self, state: dict[str, Any] | None, with_optimizers: bool) -> None:
        """For the witness, to undo a step that was only tried."""
        objects = self._objects_of_run(self.runtime.models.by_name, state) | self.stage.objects_to_save()
        unchanged = ["loop.meters", "loop.skips", "loop.streams", "loop.units", *["task.state"] * (state is None)]
        unchanged += [] if with_optimizers else [*self.stage.named_optimizers, "loop.schedulers"]
        self.run.restore({name: item for name, item in objects.items() if name not in unchanged})
        self._layer_flags.restore_later_changes()

    def _begin_phase(self) -> None:
        number = len(self.progress.phase_names)
        phase = self.task.phases()[number]
        self.progress.begin_phase(phase.name, *self.plan.length_and_epoch_of(phase))
        with self.runtime.seeded("phase", number), between_steps(self.runtime, "start_phase"):
            self.runtime.hook("start_phase")(phase)
        self.stage = self._build_stage()

    def _build_stage(self) -> Stage:
        streams = self.plan.streams_of(self.task.phase)
        self._layer_flags.before_building_optimizers()
        with self.runtime.attributes.rebuilt_at_each_start():
            return Stage(self.runtime, streams, self._not_finite.skipped, self.recorder, self.units, self.stops.flag)

    @property
    def has_finished(self) -> bool:
        return self.run.status == "finished"

    def stored_summary(self) -> dict[str, Any]:
        tested = " Its test metrics are the stored ones." if self.test_set else ""
        self.task.log.info(f"{self.run.place} has finished already, at step {self.progress.step}.{tested}")
        if reason := self.witness.why_not_verified:
            self.task.log.info(for_caller(f"Its program is not verified, as {reason}."))
        self.run.wait_for_upload()
        self.stops.poll()
        self.stops.pass_signal_on()
        return self.run.summary()

    def check(self) -> None:
        """Say what is about to run, and try a batch and an evaluation, so that a mistake shows at once."""
        with self.stops.watching_for_hangs():
            self._criterion = checks.check_before_training(self)
        if self._criterion:
            self.plan.start.identity["lower_is_better"] = self._criterion.lower_is_better
        self.runtime.attributes.apply_loaded()  # The trial evaluation must not count on a resume.

    @contextmanager
    def running(self) -> Iterator[None]:
        """Handle stop signals, open the folder and the trackers, and cut the logs back to the starting step.

        However the block ends, summary.json gets the run's status, and a stop signal then ends the program. Until
        this point nothing is written, so a refused run is left as it was, except that damaged checkpoints are renamed.
        """
        task, run, stops, start = self.task, self.run, self.stops, self.plan.start
        began = time.monotonic()
        task.config.refuse_writes()
        with stops.listening(on_hang=[run.record_failure, task.log.record_failure]):
            provenance = run.open(task.log.attachments)
            if start.checkpoint:
                reason = self.witness.why_not_verified
                provenance["program"] = f"not verified, as {reason}" if reason else "verified"
            else:
                provenance["initial_weights"] = self.initial_weights
            if run.was_resumed and not start.is_forking and task.accelerator.is_main_process:
                run.clock.add({"repeated": seconds_after(run.path, start.step)})
            info = RunInfo(run.path, start.settings_as_used, start.step, run.was_resumed, bool(start.changes))
            with task.log.recording_run(info, provenance, run.check_ownership), run.recording_failure():
                distributed.on_main(task.accelerator, self.recorder.open)
                with closing(self.recorder):
                    yield
                status = "pruned" if stops.pruning else "stopped" if stops.reason else "finished"
                if self._profiled:
                    self._profiled.close(has_finished=status == "finished")
                if status == "finished":
                    stops.poll()  # A signal that came during the last evaluation must be passed on too.
                run.close(status)
            run.wait_for_upload()
            announce_end(task.log, run.summary(), time.monotonic() - began, stops.reason)
            run.wait_for_upload()  # for those lines of log.txt
            distributed.barrier(task.accelerator)  # The launcher ends the other ranks when the first one exits.
        stops.pass_signal_on()

    def conclude_resumed_step(self) -> None:
        """A checkpoint is written before its step is evaluated and logged, so a resumed run may have to do both."""
        if not self.plan.start.checkpoint:
            return
        if self.progress.evaluation_due:  # What its hooks change is found by comparing with a copy, and then saved.
            self.run.checkpoints.remember(self._objects_that_evaluation_may_change())
            self.evaluate()
            if not self.plan.start.is_forking:
                self.witness.watch_next_step()
        self.log(may_prune=True)

    # ---- Stages and steps ----

    def stages(self) -> Iterator[Stage]:
        yield self.stage
        while self.progress.phase + 1 < len(self.task.phases()) and not self.stops.reason:
            self.stage.close()
            self._begin_phase()
            checks.check_stage(self)
            yield self.stage

    @contextmanager
    def steps_of(self, stage: Stage) -> Iterator[Iterator[Step]]:
        progress = self.progress

        def until_the_end(steps: Iterator[Step]) -> Iterator[Step]:
            while not (progress.phase_ended or self.stops.reason):
                if self._profiled:
                    self._profiled.before_step()
                yield next(steps)

        self._first_step_of_stage = next(filterfalse(stage.is_left_out, count(progress.step + 1)))
        streams = stage.streams
        streams.seconds_waited = 0  # A resume has loaded a step before the clock began.
        self._display = Display(self.task.log, progress, self.task.device, streams.step_costs, streams.has_epochs)
        self._display.units_counted = self.units.take_total() if self.units else 0
        with self._display, self.run.clock.counting("steps"), stage.steps() as steps:
            yield until_the_end(steps)

    @property
    def is_ending(self) -> bool:
        """After a stage's steps: whether the run is stopping, or has no other phase."""
        return bool(self.stops.reason) or self.progress.phase + 1 == len(self.task.phases())

    def due(self) -> Due:
        """Call it after each step. It also makes the checks that end a run at once."""
        config, progress = self.task.config, self.progress
        if progress.step == self._first_step_of_stage:
            checks.check_first_step(self, self._layer_flags)
        if self._not_finite.skipped.is_known_to_have_skipped or progress.step == self._first_step_of_stage:
            self._not_finite.check_steps()
        self._display.advance(self.stage.step.samples)
        is_evaluation_step = progress.is_multiple(config.eval_every) if config.eval_every else progress.epoch_ended
        is_milestone = is_evaluation_step or progress.phase_ended
        log = is_milestone or progress.is_multiple(config.log_every)
        save = is_milestone or progress.is_multiple(config.save_every)
        # The ranks agree here on signals and timers, which request a save: at once if they wait anyway, and otherwise a
        # step late. If a background write has failed, a save is requested too, so that its error is raised now.
        save |= self.stops.poll(wants_save=self.run.checkpoints.failure is not None, may_wait=log or save)
        return Due(log, save, is_milestone and self._criterion is not None, bool(self.stops.reason), is_milestone)

    @contextmanager
    def pausing(self, due: Due) -> Iterator[None]:
        """Put the training metrics into `progress`, which is saved with the step, and stop the steps' clock."""
        progress = self.progress
        self._not_finite.check_steps()
        self._not_finite.note_skips()
        progress.metrics = {"epoch": progress.epoch, **self.stage.take_metrics()} if due.log else {}
        progress.evaluation_due = due.evaluate
        waited, self.stage.streams.seconds_waited = self.stage.streams.seconds_waited, 0
        self.run.clock.add({"data": waited, "steps": -waited})
        self._seconds_waited += waited
        if due.log:
            counted = self._count_units()
            self._display.show_training_metrics(self._seconds_waited, due.is_milestone, counted)
            self._seconds_waited = 0
        with self._display.paused():
            yield

    def _count_units(self) -> dict[str, float]:
        """Add the total to the metrics, and return it. A loss without a weight counts samples, and so gives none."""
        units = self.units
        if not (units and any(distributed.gather_objects(self.task.accelerator, self.stage.updater.has_seen_weight))):
            return {}
        total = units.take_total()
        if units.is_whole:
            self.progress.metrics[f"train/{units.name}"] = total
        return {units.name: total}

    # ---- Saving, evaluating and logging ----

    def save(self) -> None:
        """It takes a copy of everything, which a thread then writes."""
        with labelled("save"), self.run.clock.counting("saves"):
            self.runtime.models.evaluation_point.eval()
            checks.check_before_saving(self, self._layer_flags)
            self.run.save(self.objects_to_save())
        self.witness.watch_next_step()  # That step's losses are added to the checkpoint.

    def evaluate(self) -> None:
        """Evaluate, compare with the best so far, and add the outcome to this step's checkpoint."""
        with labelled("evaluation"), self.run.clock.counting("evaluations"):
            self._evaluate()

    def _evaluate(self) -> None:
        task, progress, criterion = self.task, self.progress, self._criterion
        # The hooks then draw the same on every rank, and in a resumed run that does this evaluation.
        seed_generators(derive_seed(task.config.seed, "evaluation hooks", progress.step), task.device)
        with between_steps(self.runtime, "evaluate", "start_evaluation", "compute_metrics"):
            metrics = task.evaluate() if self.runtime.data.evaluation else {}
        progress.metrics = progress.metrics | metrics
        for name in criterion.not_finite(progress.metrics)[:1] if criterion else ():
            self._not_finite.check_metric(name)
        progress.evaluation_due = False
        best_set = criterion.update_best(progress) if criterion else None
        self.stage.schedulers.step_plateaus(criterion, progress.metrics)
        if self.runtime.overrides("end_evaluation"):
            self._end_evaluation()
        details = scoring.details_for_report(self.runtime, best_set) if best_set else None
        self.run.save_evaluation(self._objects_that_evaluation_may_change(), details)
        task.log.show_evaluation(progress, metrics, criterion)

    def _end_evaluation(self) -> None:
        runtime = self.runtime
        with between_steps(runtime, "end_evaluation"), as_in_evaluation(runtime), self.stops.deferring_pruning():
            runtime.hook("end_evaluation")()

    def log(self, may_prune: bool) -> None:
        """Write the step's line of metrics.jsonl. Old checkpoints are pruned only now, when the best one is known."""
        if self.progress.metrics:
            self.task.log.record(self.progress.step, self.progress.metrics, show=False)
        if may_prune:
            self.run.prune()
        self.task.log.refresh_report_if_due()

    def score_test_set(self) -> None:
        if self.test_set and not self.stops.reason:
            with self.run.clock.counting("evaluations"), self.runtime.best_weights() as saved:
                metrics = self.run.test_metrics = scoring.score_sets(self.runtime, {"test": self.test_set})
            self.task.log.info(f"The test set is scored by the {saved.label} weights of step {saved.info['step']}.")
            self.task.log.record(self.progress.step, metrics)

    def objects_to_save(self) -> dict[str, Any]:
        """Everything that a checkpoint holds beside `progress`, by the name of its file."""
        state = self.runtime.attributes.with_state()
        return self._objects_of_run(self.runtime.models.with_ema, state) | self.stage.objects_to_save()

    def _objects_of_run(self, models: dict[str, Any], state: dict[str, Any] | None) -> dict[str, Any]:
        return {
            **self.runtime.stored_models.views(models),
            "task.state": state,
            "loop.meters": self.task.meters,
            "loop.skips": self._not_finite.skipped,
            "loop.scaler": self.runtime.precision,
            "loop.layers": self._layer_flags,
            **({"loop.units": self.units} if self.units else {}),
        }

    def _objects_that_evaluation_may_change(self) -> dict[str, Any]:
        """Comparing the weights takes as long as saving them, so they are left out where no hook could change them."""
        objects = self.objects_to_save()
        if self.runtime.overrides("evaluate", "start_evaluation", "end_evaluation") or self.runtime.is_users(
            "compute_metrics"
        ):
            return objects
        return {name: item for name, item in objects.items() if name in ("task.state", "loop.schedulers")}

    def _close(self) -> None:
        if self._profiled:
            self._profiled.abandon()
        if "stage" in vars(self):
            self.stage.close()
        if self.test_set:
            self.test_set.close()
