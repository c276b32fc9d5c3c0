"""The Trainer: the training loop, the methods that a task overrides, and those that it calls.

One idea makes runs exact. A step's global batch is cut into micro-batches, and each one's samples and random numbers
are a function of the seed, the step and its number. Ranks only share out the micro-batches, so any number of ranks
makes the same update, and a checkpoint needs no generator or loader state, but for the position in an iterable.

Private names here avoid those that subclasses like to use, such as `_step` or `_criterion`.
"""

import copy
import dataclasses
import math
import os
import sys
import time
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from enum import Enum, auto
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, default_collate

from trainer.core import distributed
from trainer.core.console import announcing_wait, safe_printing
from trainer.core.containers import map_tensors
from trainer.core.devices import one_thread
from trainer.core.errors import DivergedError, UsageError, check_names, explaining_failures
from trainer.core.files import is_url
from trainer.core.introspection import Subclassing
from trainer.core.launch.accelerator import create_accelerator, launcher_block_classes, launcher_sharding
from trainer.core.launch.command import run_command, tune_allocator
from trainer.core.layout import Layout, MicroBatch, count_micro_batches
from trainer.core.narrow_weights import refuse_narrow_weights, widen_weights
from trainer.core.progress import Criterion, Phase, Progress, check_phases
from trainer.core.seeding import derive_seed, keep_generators, seed_generators, seeded
from trainer.core.settings.base import check_config, left_at_default, seconds
from trainer.core.settings.config import TrainerSettings, cache_root, download_folder
from trainer.core.settings.flags import parse_config, split_recipe
from trainer.core.settings.mixins import composed_config
from trainer.core.settings.references import reference_to
from trainer.core.stateful import placed_on, stateful_objects
from trainer.core.stores import absolute
from trainer.data.checks import check_loader, check_loaders, fingerprints_of_orders
from trainer.data.iterables import Positions
from trainer.data.loader import BatchDataset, Loader, Loaders
from trainer.data.order import Job, jobs_that_reveal_means, trial_job
from trainer.data.samplers import dataset_of, options_of
from trainer.data.streams import Streams
from trainer.engine.buffers import share_state
from trainer.engine.classification import classification_loss, classification_sums, classify, mean_metrics
from trainer.engine.compiling import checking_compilation
from trainer.engine.ema import Ema, ShardedEma
from trainer.engine.evaluation import Evaluator
from trainer.engine.evaluation_point import EvaluationPoint
from trainer.engine.given import GivenParts
from trainer.engine.loss_function import LossFunction
from trainer.engine.meters import Meters
from trainer.engine.models import LayerFlags, check_finite, group_sync_batchnorm, prepare_models
from trainer.engine.optimizers import check_optimizers, create_optimizer, draws_nothing, schedule_factor
from trainer.engine.outputs import as_rows, call_model, joined_outputs
from trainer.engine.pitfalls import Bypassed, Pitfalls, bypassed_settings, refuse_schedulers
from trainer.engine.precision import Precision, kernel_choice
from trainer.engine.predictions import Predictions
from trainer.engine.schedulers import Schedulers
from trainer.engine.sharding.blocks import find_blocks
from trainer.engine.sharding.filling import is_on_meta
from trainer.engine.sharding.placement import Placement
from trainer.engine.sizing import find_accumulation
from trainer.engine.update import SkippedUpdates, Updater, as_loss
from trainer.reporting.display import Display, announce_end, announce_phase, announce_run
from trainer.reporting.log import RunLog
from trainer.reporting.trackers import RunInfo, Trackers
from trainer.run import resuming
from trainer.run.checkpoints import check_savable
from trainer.run.exports import Export, ModelsExport, write_export
from trainer.run.folder import RunFolder
from trainer.run.frozen import StoredModels
from trainer.run.initial_weights import refuse_partial_weights
from trainer.run.optimizer_state import NamedOptimizer
from trainer.run.saved import Saved, find_saved
from trainer.run.stops import StopRequests
from trainer.run.weights import WeightsReport, load_matching_weights

if TYPE_CHECKING:
    from trainer.engine.sharding.sharded_models import ShardedModels

_SET_UP_TIMEOUT_SECONDS = 24 * 3600  # A rank may be indexing, downloading or staging the data.
_QUICK_STEPS = 2  # of each phase, and batches of each evaluation
_STEP_HOOKS = "train_step", "update", "after_backward", "after_step", "lr_factor", "schedule", "end_epoch"
_HOOKS_WITH_WEIGHTS = (
    "start_phase",
    "train_step",
    "update",
    "after_backward",
    "after_step",
    "end_epoch",
    "end_evaluation",
)


class Origin(Enum):
    """How a Trainer was made."""

    CONSTRUCTED = auto()
    LOADED_RUN = auto()
    LOADED_PRETRAINED = auto()


class _Replaceable:
    """A property that a subclass may assign to, as one from before it was added may do with the same name."""

    def __init__(self, getter: Callable[[Any], Any]) -> None:
        self._getter = getter
        self.__doc__ = getter.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else self._getter(instance)


class Trainer:
    """Trains a classifier on (input, label) pairs as it is. Any other task overrides a few methods.

    >>> Trainer(Trainer.Config(epochs=5), model=net, train_data=train_set, val_data=val_set).fit()
    """

    @dataclasses.dataclass(kw_only=True)
    class Config(TrainerSettings):
        pass

    # `fit` sets these for the whole run,
    _run_on_disk: RunFolder
    _evaluator: Evaluator
    _stop_requests: StopRequests
    _starting_point: resuming.StartingPoint
    _skipped_updates: SkippedUpdates
    _layer_flags: LayerFlags
    _best_criterion: Criterion | None
    # these for each phase,
    _phase_streams: Streams
    _phase_optimizers: dict[str, Optimizer]
    _phase_updater: Updater
    _named_optimizers: dict[str, NamedOptimizer]
    _phase_schedulers: Schedulers
    _stream_positions: dict[str, Positions]
    _has_step_hooks: bool
    _calls_after_step: bool
    # and these for each step.
    _sizes_in_step: list[int]
    _updates_in_step: int

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if config := composed_config(cls):
            cls.Config = config  # type: ignore[assignment, misc]

    def __init__(
        self,
        config: Config | None = None,
        *,
        model: nn.Module | None = None,
        train_data: Any = None,
        val_data: Any = None,
        test_data: Any = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        loss_fn: Callable[[Any, Any], Any] | None = None,
        optimizer: Optimizer | Callable[[nn.Module], Optimizer] | None = None,
        scheduler: LRScheduler | Callable[[Optimizer], LRScheduler] | None = None,
    ) -> None:
        given = config or self.Config()
        check_config(given, self.Config)
        # The Config is copied, because its unset values get filled in. See `_resolve_unset_settings`.
        self.config = (type(given) if isinstance(given, self.Config) else self.Config)(
            **given.as_dict() | launcher_sharding()
        )
        self._given_settings = self.config.as_dict()
        self._has_batch_size = "batch_size" not in left_at_default(given) or self.config.batch_size != given.batch_size
        if optimizer is not None and "sched" in left_at_default(given):
            self.config.sched = "constant"  # as in the script that it comes from
        if self.config.is_quick:
            self.config.tracker = []
        self.accelerator = create_accelerator(self.config.device, self.config.least_used_gpu)
        self.device: torch.device = self.accelerator.device
        self._precision = Precision(self.config.precision, self.device)
        self.dtype = self._precision.dtype
        """The dtype of the weights: float64 under fp64, and float32 otherwise."""
        self.config.precision = self._precision.name  # type: ignore[assignment]
        self.config.lr = self.config.peak_lr
        self._shared_settings = resuming.shared_settings(self.config, self.device)

        self.given_model = model
        self.train_data = train_data
        self.val_data = val_data
        self._given_parts = GivenParts(test_data, collate_fn, loss_fn, optimizer, scheduler)
        self._given_loss = None if loss_fn is None else LossFunction(loss_fn, self.device, self.dtype)
        self.log = RunLog(self.accelerator)
        self.meters = Meters(self.accelerator)
        """Whatever is added here is logged under train/."""
        self.state: dict[str, Any] = {}
        """The task's own tensors, plain values and objects with a `state_dict`. They are saved and restored."""
        self.progress = Progress()
        self.trained_on: dict[str, Any] | None = None
        """After `load`, what `describe_data` gave when the run was trained."""

        self._trainer_origin = Origin.CONSTRUCTED
        self._saved: Saved | None = None
        self._prepared_models: dict[str, nn.Module] | None = None
        self._checked_loaders: tuple[Loaders, Loaders] | None = None
        self._short_evaluation_sets: Loaders = {}
        self._sharded_models: ShardedModels | None = None
        self._model_placement = Placement(self.accelerator, self.config, self._given_parts)
        self._weight_average: Ema | None = None
        self._evaluation_point = EvaluationPoint(())
        self._pitfalls = Pitfalls(self.accelerator, self.config, self._given_settings, self.log.warning)
        self._predictions_by_set: dict[str, Predictions] = {}
        self._set_being_evaluated = ""
        self._is_set_up = self._models_are_shared = self._fit_has_started = self._built_an_optimizer = False
        distributed.set_timeout(self.accelerator, _SET_UP_TIMEOUT_SECONDS)

    # ---- The training loop ----

    def fit(self) -> dict[str, Any]:
        """Train, resuming from the newest checkpoint if `output` has one. Returns the content of summary.json."""
        with self._holding_run_folder():
            self._set_up()
            self._start_or_resume()
            run = self._run_on_disk
            if run.status == "finished":
                tested = " Its test metrics are the stored ones." if self._test_set else ""
                self.log.info(f"{run.place} has finished already, at step {self.progress.step}.{tested}")
                run.wait_for_upload()
                return run.summary()
            self._check_before_training()
            with self._running():
                if self._starting_point.checkpoint:  # The run's own, or that of the run which it forks.
                    self._conclude_resumed_step()
                self._train_to_end_of_phase()
                while self.progress.phase + 1 < len(self.phases()) and not self._stop_requests.reason:
                    self._begin_next_phase()
                    self._announce_and_check_phase()
                    self._train_to_end_of_phase()
                if self._test_set and not self._stop_requests.reason:
                    self._score_test_set(self._test_set)
            return run.summary()

    def _train_to_end_of_phase(self) -> None:
        """Take steps until the phase ends, or a signal or the time limit stops the run."""
        progress = self.progress
        first_step = progress.step + 1
        display = Display(self.log, progress, self.device, self._costs_of_steps())
        with display, self._phase_streams.batches(progress.steps_left) as source:
            while not (progress.phase_ended or self._stop_requests.reason):
                batches, sizes = next(source)
                self._take_training_step(batches, sizes)
                if progress.epoch_ended:
                    self.end_epoch()
                if progress.step == first_step:
                    self._pitfalls.check_modes(self.models)
                self._log_save_and_evaluate(display)

    def _take_training_step(self, batches: list[Any], sizes: list[int]) -> None:
        """One step on this rank's micro-batches: set the learning rates, update the weights, and then the EMA."""
        self._sizes_in_step = sizes
        self._updates_in_step = 0
        self._seed_all_ranks_alike("task")
        schedulers = self._phase_schedulers
        for name, learning_rates in self._phase_updater.learning_rates.items():
            if name not in schedulers.by_name:
                learning_rates.set(self.lr_factor(name))
        if self._evaluation_point.optimizers:  # Schedule-free ones train at other weights than they are saved at.
            self._evaluation_point.train()
        is_compiling = self.config.compile and self._is_first_step
        with checking_compilation(self.models.values()) if is_compiling else nullcontext():
            self.train_step(batches)  # It calls `update`, once by default.
        self.progress.step += 1  # A step counts even if its update was skipped.
        if self._calls_after_step:
            self.after_step()
        if schedulers.by_name:
            schedulers.step(self.progress.phase_step)
        if self._weight_average:
            self._weight_average.update(self.model, step=self.progress.phase_step)

    def update(self, optimizers: str | Sequence[str], loss_fn: Callable[[Any], Any], batches: list[Any]) -> Tensor:
        """Step the named optimizers on `loss_fn`'s gradient over the global batch, and return the mean loss."""
        names: list[Any] = list(optimizers) if isinstance(optimizers, list | tuple) else [optimizers]
        micro_batches = self._as_micro_batches(batches, "update", self._updates_in_step)
        # Forward and backward on each micro-batch, each under its own seed and from the same buffers. Afterwards every
        # rank holds the gradient of the global batch.
        gradient = self._phase_updater.accumulate_gradient(names, loss_fn, micro_batches)
        self._seed_all_ranks_alike("global gradient")
        self.after_backward(names)
        # Keep micro-batch 0's buffers, clip and step. If anything is not finite, every rank skips the update.
        self._phase_updater.step_optimizers(gradient, self.progress.step + 1)
        self._updates_in_step += 1
        self._seed_all_ranks_alike("task")
        return gradient.loss

    def _log_save_and_evaluate(self, display: Display) -> None:
        """Do whichever is due after a step. When nothing is, the host does not wait for the device."""
        config, progress, stops = self.config, self.progress, self._stop_requests
        is_evaluation_step = progress.is_multiple(config.eval_every) if config.eval_every else progress.epoch_ended
        is_milestone = is_evaluation_step or progress.phase_ended
        should_log = is_milestone or progress.is_multiple(config.log_every)
        should_save = is_milestone or progress.is_multiple(config.save_every)
        # The ranks agree here on signals and timers, which request a save: at once if they wait anyway, and otherwise a
        # step late. If a background write has failed, a save is requested too, so that its error is raised now.
        has_failed_write = self._run_on_disk.checkpoints.failure is not None
        should_save |= stops.poll(wants_save=has_failed_write, may_wait=should_log or should_save)
        display.advance(self._phase_streams.samples_in_step)
        if not (should_log or should_save):
            return

        display.warn_of_skips(self._collect_skipped_steps())
        progress.metrics = {"epoch": progress.epoch, **self._phase_updater.take_metrics()} if should_log else {}
        progress.evaluation_due = is_milestone and self._best_criterion is not None
        if should_log:
            display.show_training_metrics(self._phase_streams.seconds_waited, is_milestone)
        with display.paused():
            if should_save:
                self._evaluation_point.eval()
                self._check_before_saving()
                self._run_on_disk.save(self._objects_to_save())  # It takes a copy, which a thread then writes.
            if stops.reason and progress.evaluation_due:
                return  # There may be only seconds left, so the evaluation is left to the resumed run.
            self._conclude_step(was_saved=should_save)

    def _conclude_step(self, was_saved: bool) -> None:
        """What follows a step's checkpoint: the evaluation, the line in metrics.jsonl, and pruning old checkpoints."""
        progress = self.progress
        if progress.evaluation_due:
            self._evaluate_and_keep_best()
        if progress.metrics:
            self.log.record(progress.step, progress.metrics, show=False)
        if was_saved:
            self._run_on_disk.prune()
        self.log.refresh_report_if_due()

    def _evaluate_and_keep_best(self) -> None:
        """Evaluate, compare with the best so far, and add the outcome to this step's checkpoint."""
        progress, criterion = self.progress, self._best_criterion
        # The hooks then draw the same on every rank, and in a resumed run that does this evaluation.
        seed_generators(derive_seed(self.config.seed, "evaluation hooks", progress.step), self.device)
        metrics = self.evaluate() if self._evaluation_sets else {}
        progress.metrics = progress.metrics | metrics
        progress.evaluation_due = False
        best_set = criterion.update_best(progress) if criterion else None
        self._phase_schedulers.step_plateaus(criterion, progress.metrics)
        with self._stop_requests.deferring_pruning():
            self.end_evaluation()
        details = self._details_for_report(best_set) if best_set and self.accelerator.is_main_process else None
        self._run_on_disk.save_evaluation(self._objects_that_evaluation_may_change(), details)
        self.log.show_evaluation(progress, metrics, criterion)

    def _score_test_set(self, loader: Loader) -> None:
        with self._best_weights() as saved:
            metrics = self._run_on_disk.test_metrics = self._evaluate_sets({"test": loader})
        self.log.info(f"The test set is scored by the {saved.label} weights of step {saved.info['step']}.")
        self.log.record(self.progress.step, metrics)

    # ---- Starting and resuming ----

    def _set_up(self) -> None:
        """Build the models and loaders, and make sure that all ranks have the same."""
        if self._is_set_up:
            return
        self._meet_ranks()
        self._find_data()
        self._share_models()
        for loaders, is_evaluated in zip(self._build_loaders_once(), (False, True), strict=True):
            self._examine_iterables(loaders, is_evaluated)
        with announcing_wait(f"Rank {self.accelerator.process_index} is waiting for the others to prepare their data."):
            distributed.barrier(self.accelerator)
        distributed.set_timeout(self.accelerator, seconds(self.config.hang_timeout))
        self._is_set_up = True

    def _start_or_resume(self) -> None:
        """Find the checkpoint to go on from, refuse it if it is another run's, and restore it. With none, begin."""
        config, run = self.config, self._run_on_disk
        check_phases(self.phases(), self._training_sets)
        self._short_evaluation_sets = {}
        self._check_given_parts()
        self._check_iterators()
        data = self.describe_data() | fingerprints_of_orders(self._training_sets, self._evaluation_sets)
        with self._allowing_long_wait(is_url(config.fork)):
            checkpoint, stored = run.find_checkpoint(data)  # The newest one that passes its checksums.
        self._choose_starting_point(checkpoint, stored, data)
        if self.progress.step and not checkpoint:
            raise UsageError(
                f"This Trainer has taken {self.progress.step} steps that no checkpoint holds. Make a new one."
            )
        for phase in self.phases():
            self._streams_of_phase(phase)  # A set that is too small is refused now, and not when its phase comes.
        if config.is_quick and self._test_set:
            self._test_set = self._test_set.shortened(_QUICK_STEPS, *self._size_and_seed("test", self._test_set))

        test_samples = len(self._test_set.indices) if self._test_set else None
        self.progress = run.start_from(self._starting_point, test_samples)
        self.meters.reset()
        self.state.update(placed_on(self.device, self.state))
        self._pitfalls.note_objects_in_state(self.state)
        self._skipped_updates = SkippedUpdates(config.max_skips)
        self._layer_flags = LayerFlags(self.models)
        self._named_optimizers = {}
        self._stream_positions = {}
        self._phase_schedulers = Schedulers({}, {}, metric_is_named=False)
        self._evaluation_point = EvaluationPoint(())
        self._weight_average = self._best_criterion = None
        self._fit_has_started = True
        if checkpoint:
            self._restore_run()
        else:
            self._begin_new_run()
        if config.micro_batch_size == "auto" and not checkpoint:
            self._find_micro_batch_size(data)
        self._shorten_evaluation(on_training_batches=bool(config.fixed_batches))

    def _choose_starting_point(self, checkpoint: Path | None, stored: dict[str, Any], data: dict[str, Any]) -> None:
        """Decide how the batch is cut, and refuse a checkpoint whose run had other settings or data."""
        config = self.config
        layout = self._choose_layout(stored)
        with self._seeded("optimizers"):
            given = self._given_parts.describe(self.model)
        self._resolve_unset_settings(layout, given)
        task, bases = reference_to(type(self)), self._stored_models.bases
        identity = resuming.identify(task, config, data, list(self.models), layout, self.device, stored, given, bases)
        changes = resuming.find_changes(stored, identity, config, self._given_settings)
        if self._precision.was_chosen_automatically:
            changes.allow_precision_change(self.log.warning)
        step = stored.get("step", 0)
        self._starting_point = resuming.StartingPoint(checkpoint, stored, step, layout, identity, changes)
        self._starting_point.check(config, self._run_on_disk.place)

    def _choose_layout(self, stored: Mapping[str, Any]) -> Layout:
        """A run keeps its stored number of micro-batches, which is why it can go on with another number of ranks."""
        size = next(iter(self._training_sets.values())).sampled_batch_size
        if size is None:
            return resuming.choose_layout(self.accelerator, self.config, stored)
        layout = resuming.layout_of_sampled_batches(self.accelerator, self.config, stored, size, self._has_batch_size)
        self.config.batch_size = layout.micro_batches * size
        return layout

    def _begin_new_run(self) -> None:
        if self.config.initial_checkpoint:
            report = self._initial_weights_report
            if not self.config.partial_weights:
                refuse_partial_weights(self.model, report)
        self._build_ema()
        self._begin_next_phase()
        for problem in self._pitfalls.late_objects_in_state(self.state):
            raise UsageError(problem)
        check_savable(self._objects_to_save())

    def _restore_run(self) -> None:
        """`self.progress` already holds the checkpoint's step, from which the batches and the seeds follow."""
        start, run = self._starting_point, self._run_on_disk
        self.progress.check_phases([phase.name for phase in self.phases()])
        self._stored_models.check_bases(start.stored)
        run.restore(self._objects_to_save())  # The optimizers and the EMA do not exist yet, and follow below.
        self._build_ema()
        if start.changes or start.is_forking:
            is_last_phase = self.phase == self.phases()[-1]
            start.replan(self.progress, self.phase, self.config, self._steps_per_epoch_of(self.phase), is_last_phase)
        # The optimizers come after the rest, because a task may build them from its restored state.
        self._build_phase_updater()
        ema = self._stored_models.views(self._ema_by_name()) if start.stored["settings"]["model_ema"] else {}
        others = {"loop.schedulers": self._phase_schedulers, "loop.training_point": self._evaluation_point}
        run.restore(self._named_optimizers | ema | others | self._stream_positions)
        self._phase_schedulers.check_resumed(self.progress.phase_step, self.config.accept_changes or start.is_forking)
        self._layer_flags.restore_later_changes()
        for name, optimizer in self._named_optimizers.items():
            if optimizer.started_afresh:
                self.log.warning(f"the saved {name} is another algorithm, so this one starts with no state.")

    def _build_ema(self) -> None:
        if self.config.model_ema:
            parts = self.model, self.config.model_ema_decay, self._stored_models.frozen_in_first
            copy_for_ema = self._sharded_models.copy_for_ema if self._sharded_models else None
            self._weight_average = Ema(*parts) if copy_for_ema is None else ShardedEma(*parts, copy_for_ema)

    def _conclude_resumed_step(self) -> None:
        """A checkpoint is written before its step is concluded, so do that again. The logs have been cut back."""
        if self.progress.evaluation_due:  # What its hooks change is found by comparing with a copy, and then saved.
            self._run_on_disk.checkpoints.remember(self._objects_that_evaluation_may_change())
        self._conclude_step(was_saved=True)

    def _begin_next_phase(self) -> None:
        number = len(self.progress.phase_names)
        phase = self.phases()[number]
        steps_per_epoch = self._steps_per_epoch_of(phase)
        length = steps_per_epoch if self.config.is_quick else phase.length(self.config, steps_per_epoch)
        self.progress.begin_phase(phase.name, length, steps_per_epoch)
        with self._seeded("phase", number):
            self.start_phase(phase)
        self._build_phase_updater()

    def _build_phase_updater(self) -> None:
        """Build the current phase's optimizers, schedulers and streams of batches, when it begins or is resumed."""
        streams = self._phase_streams = self._streams_of_phase(self.phase)
        positions = Positions(streams.iterables, partial(distributed.gather_objects, self.accelerator))
        self._stream_positions = {"loop.streams": positions} if streams.iterables else {}
        self._layer_flags.before_building_optimizers()
        with self._seeded("optimizers"):
            optimizers = self.build_optimizers()
        check_optimizers(optimizers, self.models)
        refuse_narrow_weights(optimizers.values())
        optimizers = self._phase_optimizers = dict(optimizers)
        # A task from before `build_schedulers` and `after_step` may have methods of those names, which it calls itself.
        subclassing = self._subclassing
        self._calls_after_step = not subclassing.mentions("self.after_step")
        self._has_step_hooks = any(map(subclassing.defines, _STEP_HOOKS))
        with self._seeded("schedulers"):
            schedulers = {} if subclassing.mentions("self.build_schedulers") else self.build_schedulers()
        interval = self.progress.steps_per_epoch if self.config.scheduler_interval == "epoch" else 1
        self._phase_schedulers = Schedulers(schedulers, optimizers, bool(self.config.eval_metric), interval)
        refuse_schedulers({n: each for n, each in optimizers.items() if n not in schedulers}, vars(self), subclassing)
        self._phase_updater = Updater(
            self.accelerator,
            self.config,
            self._precision,
            list(self.models.values()),
            optimizers,
            self.meters,
            self._skipped_updates,
            streams.layout,
            streams.batch_size,
            subclassing,
            self._stop_requests.flag,
            self._sharded_models,
        )
        self._evaluation_point = EvaluationPoint(optimizers.values())
        # These note each group's options, so they come after the Updater has added the peak learning rate to those.
        self._named_optimizers = {
            f"optimizer.{name}": NamedOptimizer(optimizer, self.models) for name, optimizer in optimizers.items()
        }

    def _objects_to_save(self) -> dict[str, Any]:
        """Everything that a checkpoint holds beside `self.progress`, by the name of its file."""
        return {
            **self._stored_models.views(self.models | self._ema_by_name()),
            "task.state": self.state,
            "loop.meters": self.meters,
            "loop.skips": self._skipped_updates,
            "loop.scaler": self._precision,
            "loop.layers": self._layer_flags,
            **self._named_optimizers,
            **self._stream_positions,
            **({"loop.schedulers": self._phase_schedulers} if self._phase_schedulers.by_name else {}),
            **({"loop.training_point": self._evaluation_point} if self._evaluation_point.optimizers else {}),
        }

    def _objects_that_evaluation_may_change(self) -> dict[str, Any]:
        """Comparing the weights takes as long as saving them, so they are left out where no hook could change them."""
        objects = self._objects_to_save()
        if any(map(self._subclassing.overrides, ("evaluate", "compute_metrics", "end_evaluation"))):
            return objects
        return {name: item for name, item in objects.items() if name in ("task.state", "loop.schedulers")}

    def _resolve_unset_settings(self, layout: Layout, given: Mapping[str, Any]) -> None:
        """Fill in what is still unset. The run is stored, and compared on resuming, by the result.

        The constructor has filled in the precision and the learning rate, and the task what it chose while it built
        its models and loaders.
        """
        config = self.config
        config.channels_last = bool(config.channels_last)
        config.workers = config.workers or next(iter(self._training_sets.values())).workers
        if "optimizer" in given and self._given_settings["lr"] is None:  # --min-lr and --warmup-lr refer to it.
            config.lr = max(given["optimizer's lr"])
        config.validation_batch_size = config.validation_batch_size or layout.largest(config.batch_size)
        config.fork = config.fork and absolute(config.fork, "--fork")

    # ---- What a task may override ----

    def build_models(self) -> dict[str, nn.Module]:
        """Every model by name. The first is `self.model`, and the one that has an EMA."""
        if self.given_model is None:
            raise UsageError(f"{type(self).__name__} has no model. Pass one as model=, or override build_models.")
        if not self.given_model.training and not self._trainer_was_loaded:
            self.log.info("The model came in eval mode, and is switched to training mode.")
            self.given_model.train()
        return {"model": self.given_model}

    def build_loaders(self) -> tuple[Loaders, Loaders]:
        """The training streams and the evaluation sets, each by name and from `self.loader`."""
        streams = {} if self.train_data is None else {"train": self.loader(self.train_data)}
        return streams, {} if self.val_data is None else {"val": self.loader(self.val_data)}

    def build_optimizers(self) -> dict[str, Optimizer]:
        """Every optimizer by name, afresh for each phase. By default, one for each model that can learn."""
        learners = {name: m for name, m in self.models.items() if any(p.requires_grad for p in m.parameters())}
        first = next(iter(self.models))
        if self._given_parts.optimizer is None:
            return {name: self.optimizer(model) for name, model in learners.items()}
        given = self._given_parts.optimizer_for(self.model)
        held = {parameter for group in given.param_groups for parameter in group["params"]}
        others = {name: m for name, m in learners.items() if name != first and held.isdisjoint(m.parameters())}
        return {first: given} | {name: self.optimizer(model) for name, model in others.items()}

    def build_schedulers(self) -> dict[str, LRScheduler]:
        """torch's schedulers, by the names in `self.optimizers`. An optimizer without one follows `lr_factor`."""
        name, optimizer = next(iter(self.optimizers.items()))
        return {} if self._given_parts.scheduler is None else {name: self._given_parts.scheduler_for(optimizer)}

    def compute_loss(self, batch: Any) -> Any:
        """One micro-batch's mean loss: a tensor, `(loss, values to log)`, or a `Loss` with a weight."""
        if self._given_loss:
            return self._given_loss.loss(self.model, batch)
        return classification_loss(*classify(self.model, batch, self._is_first_step), self.config)

    def train_step(self, batches: list[Any]) -> None:
        """One step, given this rank's micro-batches. Override it to make several updates."""
        self.update(list(self.optimizers), self.compute_loss, batches)

    def after_backward(self, optimizers: list[str]) -> None:
        """Called when the gradients are those of the global batch, before clipping and the step."""

    def after_step(self) -> None:
        """Called when the optimizers have stepped and the step is counted, before the EMA is updated."""

    def lr_factor(self, optimizer: str) -> float:
        """The share of its peak learning rate that this optimizer uses in the coming step."""
        return self.schedule(self.progress.phase_step, self.progress.phase_length)

    def end_epoch(self) -> None:
        """Called after an epoch's last step, before that step is saved or evaluated."""

    def phases(self) -> list[Phase]:
        """The rounds or stages of the run."""
        return [Phase("train")]

    def start_phase(self, phase: Phase) -> None:
        """Called once before a phase's optimizers are built, and not again on resuming inside it."""

    def eval_step(self, batch: Any) -> Mapping[str, Any]:
        """Sums over one batch, or `Rows`. By default a classifier's, or an overridden `compute_loss`'s."""
        if type(self).compute_loss is not Trainer.compute_loss:
            return self._evaluator.weighted_sums(as_loss(self.compute_loss(batch)))
        if self._given_loss:
            return self._given_loss.sums(self.model, batch, self._evaluator.weighted_sums)
        return classification_sums(*classify(self.model, batch, check_values=True))

    def compute_metrics(self, totals: dict[str, Any]) -> Mapping[str, Any]:
        """Metrics from the whole set's totals, which include "samples". It runs on rank 0 alone."""
        metrics = self._given_loss.metrics(totals) if self._given_loss else mean_metrics(totals)
        return metrics | self._evaluator.metric_objects.results()

    def predict_step(self, batch: Any) -> Any:
        """For `predict`: a tensor or list with an item for each sample, or a dict or tuple of those."""
        return call_model(self.model, batch)

    def end_evaluation(self) -> None:
        """Called in training when `self.progress` holds an evaluation's metrics and the best so far."""

    def describe_data(self) -> dict[str, Any]:
        """JSON facts that are stored with the run. If any but "path" changes, it is not resumed."""
        return {f"{name} samples": len(each.dataset) for name, each in self.loaders.items() if not each.iterable}

    def blocks_to_shard(self, model: nn.Module) -> list[nn.Module]:
        """With --shard, the parts of a model whose weights are gathered only while they are called."""
        return find_blocks(model, launcher_block_classes())

    def export_models(self) -> dict[str, nn.Module]:
        """What `export` writes, by name. Given the same structure, `load` must be able to call it too."""
        return self.models

    # ---- What a task may call, beside `update` ----

    def loader(
        self,
        dataset: Any,
        *,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        weights: Sequence[float] | Tensor | None = None,
        repeats: int = 1,
        batch_size: int | None = None,
        on_device: Callable[[Any], Any] | None = None,
        sampler: Any = None,
        batch_sampler: Any = None,
    ) -> Loader:
        """For `build_loaders`, from a dataset, an iterable or a DataLoader. `on_device` transforms a copied batch.

        Training draws samples by `weights` or a sampler. A DataLoader's or batch sampler's batch is one micro-batch.
        """
        options: dict[str, Any] = {"collate_fn": collate_fn, "batch_sampler": batch_sampler}
        workers = self.config.workers or 0
        if isinstance(dataset, DataLoader):
            options = options_of(dataset, options)
            workers = dataset.num_workers if self._given_settings["workers"] is None else workers
        if options["collate_fn"] is None and not isinstance(dataset_of(dataset), BatchDataset):
            options["collate_fn"] = self._default_collate_fn()
        loader = Loader(
            dataset_of(dataset),
            self.device,
            workers=workers,
            dtype=self.dtype,
            channels_last=bool(self.config.channels_last),
            on_device=on_device,
            weights=weights,
            repeats=repeats,
            batch_size=batch_size,
            sampler=sampler,
            **options,
        )
        if self.accelerator.is_main_process:
            loader.warn = self.log.warning
        return loader

    def optimizer(self, trained: Any, **overrides: Any) -> Optimizer:
        """The Config's optimizer over a module or parameters, for `build_optimizers`."""
        self._built_an_optimizer = True
        return create_optimizer(trained, self.config, self.device, **overrides)

    def measure(self, function: Callable[[Any], Any], batches: list[Any] | Loader) -> Any:
        """The exact mean of a tensor, or of a dict of them, over a step's batches or a whole loader.

        There are no gradients, and buffers are left alone. Within a step, each call draws the same dropout.
        """
        if not isinstance(batches, Loader):
            return self._evaluator.step_mean(function, self._as_micro_batches(batches, "measure"))
        self._share_models()
        self._examine_iterables({"measured": batches}, is_evaluated=True)
        size = self._eval_batch_size
        if self._fit_has_started:  # Models in training mode must see micro-batches of the size that they train on.
            size = self._starting_point.layout.largest(self.config.batch_size)
        size = batches.sampled_batch_size or size
        seed = derive_seed(self.config.seed, "measure", self.progress.step)
        return self._evaluator.mean(function, batches.whole_pass(self.accelerator, size, seed, self.config.bitwise))

    def gather(self, rows: Any) -> Any:
        """Inside a loss: the rows of the whole global batch, with gradients, as a contrastive loss needs."""
        if self._evaluator.active:  # Ranks have unequal numbers of batches there, and would wait for ever.
            return rows
        if self.config.bitwise:
            raise UsageError(
                "--bitwise cannot be used with self.gather, which ties the run to one number of ranks. Use "
                "--deterministic, with which it resumes bit for bit on that number."
            )
        layout = self._starting_point.layout
        if layout.micro_batches != layout.ranks:
            raise UsageError(
                f"self.gather needs one micro-batch on each rank, but there are {layout.micro_batches} on "
                f"{layout.ranks}. Unset --micro-batch-size and --grad-accum-steps."
            )
        return distributed.gather(self.accelerator, rows)

    def schedule(self, step: int, total: int) -> float:
        """The Config's warm-up and decay at a step of `total`, as a share of the peak, for `lr_factor`."""
        return schedule_factor(self.config, step, total, self.progress.steps_per_epoch, self.progress.plateaus)

    def restore_best(self, phase: str) -> None:
        """Give `self.model` the weights, its own or its EMA's, that scored best in a phase, if any did."""
        if best := self.progress.best.get(phase):
            name = next(iter(self.models)) + ("_ema" if best["weights"] == "ema" else "")
            checkpoints = self._run_on_disk.checkpoints
            checkpoints.load(checkpoints.path(best["step"]), self._stored_models.views({name: self.model}))

    def end_phase(self) -> None:
        """Make this step the phase's last. Call it on every rank."""
        self.progress.ended_early = True

    @property
    def rng(self) -> torch.Generator:
        """A new generator that depends on the seed and step alone: equal for all ranks and micro-batches."""
        return torch.Generator().manual_seed(derive_seed(self.config.seed, "rng", self.progress.step))

    @property
    def models(self) -> dict[str, nn.Module]:
        """Unwrapped, and on the device. Reading them before `fit` builds them, and waits for no other rank."""
        return self._build_models_once()

    @models.setter
    def models(self, models: dict[str, nn.Module]) -> None:
        self._prepared_models = models

    @property
    def model(self) -> nn.Module:
        return next(iter(self.models.values()))

    @_Replaceable
    def ema(self) -> nn.Module | None:
        """With --model-ema and once training has begun, the averaged copy of `self.model`, in eval mode."""
        return self._weight_average.module if self._weight_average else None

    @property
    def loaders(self) -> Loaders:
        return self._training_sets | self._evaluation_sets

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        return self._phase_optimizers

    @property
    def phase(self) -> Phase:
        return self.phases()[self.progress.phase]

    @property
    def eval_set(self) -> str:
        """In `eval_step` and `compute_metrics`, the name that the metrics will go under, such as val_ema."""
        return self._set_being_evaluated

    # ---- Evaluating, loading and exporting ----

    def evaluate(self, data: Any = None) -> dict[str, float]:
        """The metrics of every evaluation set, as val/top1, and those of the EMA, as val_ema/top1.

        Given a dataset or a DataLoader, its metrics instead, as eval/top1.
        """
        if data is None:
            self._set_up()
        sets = self._evaluation_sets if data is None else {"eval": self._checked_loader_to_score("eval", data)}
        if not sets:
            raise UsageError("There is nothing to evaluate on. Pass val_data=, or give data with a validation split.")
        if self._saved and "loss_fn" in self._saved.info.get("given", {}) and not self._given_loss:
            raise UsageError("The run was trained with a loss_fn, and is evaluated by it. Give load that loss_fn= too.")
        with self._evaluation_point.evaluating():
            self._check_eval_step_sums(sets, is_trial=False)
            metrics = self._evaluate_sets(sets)
            if self._weight_average:
                with self._weight_average.swapped_in():
                    metrics |= self._evaluate_sets(sets, suffix="_ema")
        return metrics

    def predict(self, data: Any) -> Any:
        """What `predict_step` gives for each sample of a dataset or DataLoader, in the dataset's order, on the CPU."""
        loader = self._checked_loader_to_score("prediction", data)
        size, seed = self._size_and_seed("predict", loader)
        with closing(loader), self._evaluation_point.evaluating():
            batches = loader.whole_pass(self.accelerator, size, seed)
            totals = self._evaluator.totals(lambda batch: as_rows(self.predict_step(batch)), batches, seed)
        return distributed.on_main(self.accelerator, partial(joined_outputs, totals))

    def _evaluate_sets(self, sets: Loaders, suffix: str = "", is_trial: bool = False) -> dict[str, float]:
        """Each sample is scored once, on one rank. A trial scores a single batch, if that is enough for the metrics."""
        all_metrics: dict[str, float] = {}
        for name, loader in sets.items():
            size, seed = self._size_and_seed(name, loader)
            score = partial(self._evaluator.score, self.eval_step, self.compute_metrics, seed=seed)
            metrics = None
            if is_trial:
                with self._scoring(name, is_trial):
                    one_batch = loader.micro_batches([trial_job(loader.trial_indices, size, seed)], trial=True)
                    metrics, totals = score(one_batch, may_fail=True)
            if metrics is None:
                with self._scoring(name + suffix, is_trial):
                    metrics, totals = score(loader.whole_pass(self.accelerator, size, seed, self.config.bitwise))
            all_metrics |= {f"{name}{suffix}/{metric}": value for metric, value in (metrics or {}).items()}
            if found := self._predictions_in(totals, loader.dataset):
                self._predictions_by_set[name + suffix] = found
        return all_metrics

    @contextmanager
    def _scoring(self, name: str, is_trial: bool) -> Iterator[None]:
        """For one pass of `eval_step` over a set, which the task's torchmetrics objects begin empty."""
        self._set_being_evaluated = name
        subclassing = self._subclassing
        reachable = ChainMap(vars(self), subclassing.variables())
        keeps_results = not is_trial and not name.endswith("_ema") and subclassing.overrides("eval_step")
        with self._evaluator.metric_objects.emptied(reachable, keeps_results):
            yield

    @contextmanager
    def _best_weights(self) -> Iterator[Saved]:
        """Lend the models, and `self.state`, what `load` would give them: the best checkpoint's, or else the last's."""
        run = self._run_on_disk
        run.checkpoints.wait()
        saved = distributed.on_main(self.accelerator, partial(find_saved, run.path))
        views = self._stored_models.views(self.models)
        to_host = Tensor.detach if self._sharded_models else Tensor.cpu  # A shard stays on its device.
        current = {name: copy.deepcopy(map_tensors(to_host, view.state_dict())) for name, view in views.items()}
        try:
            with self._trial_state():
                run.checkpoints.load(saved.checkpoint, saved.objects(views, self.state))
                yield saved
        finally:
            for name, view in views.items():
                view.load_state_dict(current[name])

    @property
    def predictions(self) -> Mapping[str, Predictions]:
        """After `evaluate`, what a classifier said of each set, by names such as val and val_ema."""
        return self._predictions_by_set

    @classmethod
    def load(
        cls, source: str | os.PathLike[str], *, weights: str | None = None, val_data: Any = None, **settings: Any
    ) -> Self:
        """A run's best checkpoint, or the checkpoint or export named, in eval mode.

        `weights` is "model" or "ema", and by default whichever scored best. `settings` override the stored
        ones. A model that was passed as `model=`, or named as file.py:Class, must be given again, and so must a
        `collate_fn=` and a `loss_fn=`.
        """
        saved = find_saved(source, weights, download_folder(cls.Config, settings))
        model = settings.pop("model") if isinstance(settings.get("model"), nn.Module) else None
        functions = {name: settings.pop(name) for name in ("collate_fn", "loss_fn") if callable(settings.get(name))}
        config = saved.config(cls.Config, settings, has_model=model is not None)
        self = cls(config, model=model, val_data=val_data, **functions)
        self._load_saved(saved)
        for warning in saved.warnings:
            self.log.warning(warning)
        self.log.info(f"Loaded the {saved.label} weights of {saved.place}.")
        return self

    def export(self, folder: str | os.PathLike[str]) -> None:
        """After `load`, write the weights to a new folder: for timm if it can rebuild the model, else with JSON."""
        if self._saved is None:
            raise UsageError("export is for a run that was loaded, as in Trainer.load(RUN).export(DIR).")
        if self._sharded_models:
            raise UsageError(
                "An export holds whole models. Load the run without --shard, in one process, to export it."
            )
        models = self.models if self._saved.is_export else self.export_models()
        check_names("export_models", models, nn.Module)
        # Only rank 0 checks the export, and a task's `build_models` may wait for the other ranks.
        can_build = self.given_model is None and self.accelerator.num_processes == 1
        formats = self._export_formats(models, self._saved, self._models_of_export if can_build else None)
        with self._allowing_long_wait():
            self.log.info(write_export(self.accelerator, folder, *formats))

    def _load_saved(self, saved: Saved) -> None:
        self._trainer_origin = Origin.LOADED_RUN
        self._saved = saved
        self.trained_on = saved.info["data"]
        self.progress = saved.progress
        self._build_models_once()
        if saved.is_export:
            self.models = self.export_models()
        if self._shards_models:
            self._share_models()
        self._stored_models.check_bases(saved.info)
        saved.restore(self._stored_models.views(self.models), self.state, self.device)
        for each in self.models.values():
            each.eval()

    def _models_of_export(self, export: Saved) -> dict[str, nn.Module]:
        """New models, as `load` gives them."""
        config = export.config(self.Config, export.settings_to_give(self.config), has_model=False)
        loaded = type(self)(config, model=None, val_data=self.val_data)
        loaded._given_parts, loaded._given_loss = self._given_parts, self._given_loss
        loaded._load_saved(export)
        return loaded.models

    @classmethod
    def main(cls, arguments: Sequence[str] | None = None) -> None:
        """Train from a command line of `[RECIPE] [flags]`."""

        def train() -> None:
            recipe, flags = split_recipe(sys.argv[1:] if arguments is None else arguments)
            recipe, _ = resuming.inherit_from_fork(recipe, flags)
            task = cls(parse_config(cls.Config, recipe, flags, Path(sys.argv[0]).name))
            tune_allocator(task.device, task.config.memory_is_short)
            task.fit()

        run_command(train)

    # ---- The run's folder and reports ----

    @contextmanager
    def _holding_run_folder(self) -> Iterator[None]:
        """Lock the run's folder, and leave the process as it was found for the next thing that a notebook runs."""
        if self._trainer_was_loaded:
            raise UsageError("This Trainer was loaded to evaluate. To resume a run, fit a new one with its output.")
        config = self.config
        self._meet_ranks()
        run = self._run_on_disk = RunFolder(self.accelerator, config, self.log.warning)
        config.output = str(run.path)  # A task writes its own files there, also if the run is mirrored to a URL.
        self._stop_requests = StopRequests(self.accelerator, config)
        self.log.trackers = Trackers(config.tracker, self.log.warning)
        self._is_set_up = self._models_are_shared = False  # One rank may have changed its weights since.
        with safe_printing(), keep_generators(self.device), kernel_choice(config, autotune=True):
            try:
                with run.locked(), explaining_failures(config.hang_timeout):
                    resuming.check_number_of_ranks(self.accelerator, config, run.checkpoints.folder)
                    yield
            finally:
                config.output = run.place
                for loaders in *(self._checked_loaders or ()), self._short_evaluation_sets:
                    for loader in loaders.values():
                        loader.close()
                vars(self).pop("_test_set", None)  # This ends its workers.

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Handle stop signals, open the folder and the trackers, and cut the logs back to the starting step.

        However the block ends, summary.json gets the run's status, and a stop signal then ends the program. Until
        this point nothing is written, so a refused run is left as it was, except that damaged checkpoints are renamed.
        """
        run, stops, start = self._run_on_disk, self._stop_requests, self._starting_point
        began = time.monotonic()
        with stops.listening(on_hang=[run.record_failure, self.log.record_failure]):
            provenance = run.open()
            info = RunInfo(run.path, start.identity["settings"], start.step, run.was_resumed, bool(start.changes))
            with self.log.recording_run(info, provenance, run.check_ownership), run.recording_failure():
                yield
                status = "pruned" if stops.pruning else "stopped" if stops.reason else "finished"
                if status == "finished":
                    stops.poll()  # A signal that came during the last evaluation must be passed on too.
                run.close(status)
            run.wait_for_upload()
            announce_end(self.log, run.summary(), time.monotonic() - began, stops.reason)
            run.wait_for_upload()  # for those lines of log.txt
            distributed.barrier(self.accelerator)  # The launcher ends the other ranks when the first one exits.
        stops.pass_signal_on()

    def _collect_skipped_steps(self) -> list[int]:
        """The steps skipped since the last call. After too many in a row, keep the evidence and end the run."""
        try:
            return self._skipped_updates.collect(self._phase_streams.sample_names, self.progress.phase_start)
        except DivergedError as error:
            models = self._stored_models.views(self.models | self._ema_by_name())
            dump = self._run_on_disk.save_diverged(models, error.samples)
            raise DivergedError(f"{error} The weights and all those samples are in {dump}.", error.samples) from None

    def _details_for_report(self, best_set: str) -> dict[str, Any] | None:
        """A classifier's confusions and mistakes on that set; or on the first one, if a training metric decides."""
        name = best_set if best_set in self.predictions else next(iter(self.predictions), "")
        loader = self._evaluation_sets.get(name) or self._evaluation_sets.get(name.removesuffix("_ema"))
        if not loader:
            return None
        return {"set": name, **self.predictions[name].details(partial(self._thumbnails_of_samples, loader))}

    # ---- --micro-batch-size auto, --quick and --overfit ----

    def _find_micro_batch_size(self, data: dict[str, Any]) -> None:
        """The run has begun with one micro-batch for each rank, so that the task's loss has all that it may read."""
        config, subclassing, ranks = self.config, self._subclassing, self.accelerator.num_processes
        has_one_loss = subclassing.reaches_base("train_step") or subclassing.mentions("self.compute_loss")
        if not has_one_loss or subclassing.mentions("self.gather") or config.sync_bn:
            raise UsageError(
                "--micro-batch-size auto tries compute_loss on each rank alone, so it cannot be used with self.gather, "
                "--sync-bn, or a train_step with other losses. Give a number; `trainer bench` shows which sizes fit."
            )

        def load(accumulation: int) -> Any:
            count = ranks * accumulation
            with self._streams_of_phase(self.phase, Layout(count, count, 0)).batches(range(1)) as source:
                return next(source)[0][0]

        def compute_loss(batch: Any) -> Tensor:
            with self._trial_state(), self.meters.paused(), self._precision.autocast():
                return as_loss(self.compute_loss(batch)).value

        most = max(1, config.batch_size // ranks)
        config.grad_accum_steps = find_accumulation(self.accelerator, self.models.values(), most, load, compute_loss)
        config.micro_batch_size = None
        config.validation_batch_size = self._given_settings["validation_batch_size"]
        for loader in self._training_sets.values():
            loader.close()  # Their workers were started under a limit on memory.
        self._choose_starting_point(None, {}, data)
        self._run_on_disk.start_from(self._starting_point, None)
        self._build_phase_updater()
        size = self._starting_point.layout.largest(config.batch_size)
        self.log.info(f"Micro-batches of {size} fit in memory. The run keeps that size when it is resumed.")

    def _shorten_evaluation(self, on_training_batches: bool) -> None:
        sets = self._build_loaders_once()[1]
        if on_training_batches:
            whole = Layout(self._starting_point.layout.micro_batches, 1, 0)
            loader = self._streams_of_phase(self.phases()[0], whole).first_epoch_as_a_set()
            self._short_evaluation_sets = {next(iter(sets), "val"): loader}
            try:
                with self._trial_state():
                    self._evaluate_sets(self._short_evaluation_sets, is_trial=True)
                self.log.info("With --overfit, evaluations score the very batches that are trained on.")
                return
            except Exception as error:  # They may have another form, such as several views.
                self.log.warning(f"--overfit cannot evaluate the training batches ({error}), and scores a few others.")
        if on_training_batches or self.config.is_quick:
            self._short_evaluation_sets = {
                name: each.shortened(_QUICK_STEPS, *self._size_and_seed(name, each)) for name, each in sets.items()
            }

    # ---- Checks before training ----

    def _check_before_training(self) -> None:
        """Say what is about to run, and find out now what would fail later or have no effect."""
        config, start = self.config, self._starting_point
        loaders = self.loaders | ({"test": self._test_set} if self._test_set else {})
        sizes = {name: None if loader.iterable else len(loader.indices) for name, loader in loaders.items()}
        with self._stop_requests.watching_for_hangs():
            announce_run(
                self.log,
                config,
                start.describe(self._run_on_disk.place),
                str(start.changes),
                start.layout,
                self.device,
                self.models,
                sizes,
                batches_are_sampled=next(iter(loaders.values())).sampled_batch_size is not None,
            )
            if config.is_sharded and not self._sharded_models:
                self.log.info("--shard has nothing to split over a single rank.")
            self._pitfalls.check_layout(start.layout, is_new_run=not start.checkpoint)
            self._announce_and_check_phase()
            self._check_task()
            with self._trial_state():
                metrics = self._evaluate_sets(self._evaluation_sets, is_trial=True)
            objects = self._evaluator.metric_objects
            own_sizes = [loader.sampled_batch_size for loader in self._evaluation_sets.values()]
            self._pitfalls.check_evaluation(own_sizes, objects.were_used)
            has_ema = self._weight_average is not None
            criterion = self._best_criterion = Criterion.choose(metrics, has_ema, config, objects.directions)
            if criterion:
                self.log.info(f"Best       by {criterion}")
                self._pitfalls.check_criterion(criterion)
            for name in self._phase_schedulers.watched_metrics(criterion, metrics):
                self.log.info(f"Plateau    of {name}, at each evaluation")

    def _check_given_parts(self) -> None:
        loaders = [*self.loaders.values(), *([self._test_set] if self._test_set else [])]
        self._given_parts.refuse_unused(self._subclassing, [each.collate_fn for each in loaders], len(self.phases()))
        if self._test_set and "test" in self.loaders:
            raise UsageError("test_data= was given, but the data has a test set of its own. Give only one of them.")

    def _check_iterators(self) -> None:
        for name in (name for name, each in self._training_sets.items() if each.iterable and each.iterable.is_one_shot):
            readers = [phase for phase in self.phases() if name in (phase.streams or [name])]
            if len(readers) > 1 or self.config.micro_batch_size == "auto":
                raise UsageError(
                    f"{name} is an iterator, which can be read only once, so it cannot serve several phases or "
                    "--micro-batch-size auto. Give an object with __iter__."
                )

    def _announce_and_check_phase(self) -> None:
        progress, schedulers = self.progress, self._phase_schedulers
        announce_phase(self.log, self.config, progress, self.phases(), self.optimizers, schedulers.by_name)
        for line, loss in self._phase_streams.describe_iterables():
            self.log.info(f"Stream     {line}")
            if loss:
                self.log.warning(loss)
        for warning in schedulers.check_length(progress.phase_length, progress.steps_per_epoch):
            if not self.config.is_quick:
                self.log.warning(warning)
        self._pitfalls.check_optimizer_modes(self._evaluation_point.optimizers, self.models)
        if not progress.phase_ended:
            for name, job in self._phase_streams.first_jobs(progress.steps_left).items():
                self._check_repeatable_loading(name, job)

    def _check_task(self) -> None:
        subclassing, phases = self._subclassing, self.phases()
        bypassed = bypassed_settings(
            subclassing,
            self.config,
            self.optimizers,
            self._built_an_optimizer,
            len(phases),
            self._phase_schedulers.by_name,
            has_loss_fn=self._given_loss is not None,
        )
        has_metrics = bool(self._evaluation_sets or self.config.eval_metric)
        self._pitfalls.check_settings(subclassing, bypassed | self._bypassed_settings(), phases, has_metrics)
        for name, loader in self._evaluation_sets.items():
            self._check_repeatable_loading(name, trial_job(loader.trial_indices, *self._size_and_seed(name, loader)))
        self._check_eval_step_sums(self._evaluation_sets, is_trial=True)

    def _check_before_saving(self) -> None:
        step = self.progress.step
        check_finite((self.models | self._ema_by_name()).values(), step)
        self._pitfalls.check_before_saving(self.models, self.state, self._layer_flags, self.optimizers, step)
        for name, loader in self._training_sets.items():
            if loader.sampling:
                self._pitfalls.check_sampler(name, loader.sampling.changed_attribute())

    def _check_repeatable_loading(self, name: str, job: Job) -> None:
        if self.loaders[name].runs_user_code:
            with self._trial_state():
                self._pitfalls.check_repeatable(name, self.loaders[name].load_twice(job))

    def _check_eval_step_sums(self, sets: Loaders, is_trial: bool) -> None:
        """Look for an `eval_step` that returns a batch's means where sums are needed."""
        for name in self._pitfalls.sets_that_may_give_means(self._subclassing, sets, is_trial):
            loader = sets[name]
            size, seed = self._size_and_seed(name, loader)
            if size > 1:
                batches = loader.micro_batches(jobs_that_reveal_means(loader.trial_indices, size, seed), trial=True)
                with self._trial_state(), self._scoring(name, is_trial=True):
                    outcome = self._evaluator.look_for_means(
                        self.eval_step, self.compute_metrics, batches, seed, is_trained=self.progress.step > 0
                    )
                self._pitfalls.report_means(name, outcome)

    @contextmanager
    def _trial_state(self) -> Iterator[None]:
        """Lend a trial a copy of `self.state`. It runs at every start, so what it left would change a resumed run."""
        original = self.state
        self.state = copy.deepcopy(map_tensors(Tensor.detach, original))
        try:
            yield
        finally:
            self.state = original

    @property
    def _subclassing(self) -> Subclassing:
        shipped_bases = [cls for cls in type(self).__mro__ if "_bypassed_settings" in vars(cls)]
        return Subclassing(type(self), vars(self), shipped_bases)

    # ---- Models, data and seeds ----

    def _meet_ranks(self) -> None:
        distributed.set_timeout(self.accelerator, _SET_UP_TIMEOUT_SECONDS)
        rank = self.accelerator.process_index
        with announcing_wait(f"Rank {rank} is waiting for the others, which must all call fit or evaluate."):
            distributed.check_same_on_all_ranks(self.accelerator, self._shared_settings)

    @contextmanager
    def _allowing_long_wait(self, is_slow: bool = True) -> Iterator[None]:
        """While a rank downloads or exports, the others may wait for longer than --hang-timeout."""
        if is_slow:
            distributed.set_timeout(self.accelerator, _SET_UP_TIMEOUT_SECONDS)
        yield
        if is_slow and self._is_set_up:
            distributed.barrier(self.accelerator)
            distributed.set_timeout(self.accelerator, seconds(self.config.hang_timeout))

    def _build_models_once(self) -> dict[str, nn.Module]:
        if self._prepared_models is None:
            with self._seeded("models"):
                self._prepared_models = prepare_models(self._build_models_for_training, self.accelerator, self.config)
            for name, model in self._prepared_models.items():
                if widen_weights(model, self._precision.is_mixed):
                    self.log.info(f"The 16-bit weights of {name!r} are cast to float32, which keeps small updates.")
            for _, item in stateful_objects(self.state, "self.state"):
                if isinstance(item, nn.Module) and self.dtype == torch.float64:
                    item.double()
            if not self._shards_models and any(map(is_on_meta, self._prepared_models.values())):
                self._model_placement.fill(self._prepared_models, self.blocks_to_shard, self._trainer_was_loaded)
        return self._prepared_models

    def _share_models(self) -> None:
        """Build the models, and give every rank the weights of rank 0."""
        if self._models_are_shared:
            return
        was_built_early = self._prepared_models is not None and not self._trainer_was_loaded
        self._build_models_once()
        self._pitfalls.check_early_copies(self.models, was_built_early)
        if self._shards_models and not self._sharded_models:
            self._shard_models()
        for model in self.models.values():
            share_state(self.accelerator, model)
        if self.config.sync_bn_group:
            group_sync_batchnorm(self.accelerator, self.models.values(), self.config.sync_bn_group)
        self._evaluator = Evaluator(
            self.accelerator, self.config, self._precision, self.models.values(), self.meters, self._sharded_models
        )
        self._models_are_shared = True

    @property
    def _trainer_was_loaded(self) -> bool:
        return self._trainer_origin is not Origin.CONSTRUCTED

    @property
    def _shards_models(self) -> bool:
        return self.config.is_sharded and self.accelerator.num_processes > 1

    def _shard_models(self) -> None:
        sharded = self._model_placement.shard(self.models, self.blocks_to_shard, self._trainer_was_loaded)
        self._sharded_models = sharded
        for name in filter(self._subclassing.defines, _HOOKS_WITH_WEIGHTS):
            setattr(self, name, sharded.as_hook(getattr(self, name)))
        self.log.info(f"Sharded    {sharded.description}")
        if not sharded.block_count:
            self.log.warning("no blocks were found, so each pass gathers the whole model. Override blocks_to_shard.")

    def _build_loaders_once(self) -> tuple[Loaders, Loaders]:
        if self._checked_loaders is None:
            self._build_models_once()  # A model may decide how its inputs are prepared.
            with self._seeded("loaders"):
                self._checked_loaders = check_loaders(self.build_loaders())
        return self._checked_loaders

    @property
    def _training_sets(self) -> Loaders:
        return self._build_loaders_once()[0]

    @property
    def _evaluation_sets(self) -> Loaders:
        return self._short_evaluation_sets or self._build_loaders_once()[1]

    @cached_property
    def _test_set(self) -> Loader | None:
        data = self._given_parts.test_data
        return None if data is None else self._checked_loader_to_score("test", data)

    def _checked_loader_to_score(self, name: str, data: Any) -> Loader:
        self._share_models()
        with self._seeded("loaders"):
            loader = data if isinstance(data, Loader) else self._loader_to_score(data)
        self._examine_iterables({name: loader}, is_evaluated=True)
        return check_loader(name, loader, is_evaluated=True)

    def _examine_iterables(self, loaders: Loaders, is_evaluated: bool) -> None:
        for name, loader in loaders.items():
            if loader.iterable:
                with self._seeded("loaders"):
                    loader.iterable.examine(name, partial(distributed.gather_objects, self.accelerator), is_evaluated)

    @cached_property
    def _stored_models(self) -> StoredModels:
        """It notes the frozen weights as they are built, which is with the initial checkpoint's, if there is one."""
        if self.config.initial_checkpoint and not self.config.save_frozen:
            _ = self._initial_weights_report
        return self._choose_stored_weights()

    @cached_property
    def _initial_weights_report(self) -> WeightsReport:
        """Reading it loads them, once. `load` waits for no other rank."""
        return self._read_initial_checkpoint() if self._trainer_was_loaded else self._load_initial_weights()

    def _streams_of_phase(self, phase: Phase, layout: Layout | None = None) -> Streams:
        config = self.config
        loaders = {name: self._training_sets[name] for name in phase.streams or self._training_sets}
        seed = derive_seed(config.seed, "phase", (self.phases()[0] if config.fixed_batches else phase).name)
        may_pad = not self._subclassing.mentions("self.gather")  # The padding's rows would count in the others' loss.
        layout = layout or self._starting_point.layout
        steps = None if phase.is_counted_in_epochs(config) else phase.length(config, 0)
        as_in_1_1 = resuming.reads_shards_as_in_1_1(self._starting_point.identity)
        streams = Streams(
            loaders, config.batch_size, layout, seed, may_pad, self.log.warning, config.fixed_batches, steps, as_in_1_1
        )
        if not streams.has_epochs:
            config.refuse_epochs(f"{next(iter(loaders))} is an iterable without a length", has_steps=steps is not None)
        return streams

    def _steps_per_epoch_of(self, phase: Phase) -> int:
        steps = self._streams_of_phase(phase).steps_per_epoch
        return min(steps, _QUICK_STEPS) if self.config.is_quick else steps

    def _as_micro_batches(self, batches: list[Any], *purpose: int | str) -> list[MicroBatch]:
        """This rank's batches of the step, each with its size and its seed for that purpose."""
        numbers = self._phase_streams.held
        if not isinstance(batches, list) or len(batches) != len(numbers):
            raise UsageError(f"Expected the list of this rank's {len(numbers)} micro-batch(es), as train_step gets it.")
        seed = derive_seed(self.config.seed, self.progress.step, *purpose)
        return [
            MicroBatch(number, derive_seed(seed, number), size, batch)
            for number, size, batch in zip(numbers, self._sizes_in_step, batches, strict=True)
        ]

    def _seed_all_ranks_alike(self, purpose: str) -> None:
        """What a hook or an optimizer draws outside the loss is then the same on every rank, and after a resume."""
        # Seeding takes a tenth of a small model's step, so it is left out if only code that draws nothing follows.
        if self._has_step_hooks or not all(map(draws_nothing, self.optimizers.values())):
            seed = derive_seed(self.config.seed, self.progress.step, purpose, self._updates_in_step)
            seed_generators(seed, self.device)

    @contextmanager
    def _seeded(self, *key: int | str) -> Iterator[None]:
        """For building something, which may happen before `fit`. An orthogonal matrix, say, depends on the threads."""
        with (
            seeded(derive_seed(self.config.seed, *key), self.device),
            one_thread() if self.config.bitwise else nullcontext(),
        ):
            yield

    def _size_and_seed(self, eval_set: str, loader: Loader) -> tuple[int, int]:
        size = loader.batch_size or loader.sampled_batch_size or self._eval_batch_size
        return size, derive_seed(self.config.seed, "evaluate", eval_set)

    @property
    def _eval_batch_size(self) -> int:
        config, ranks = self.config, self.accelerator.num_processes
        if config.validation_batch_size:
            return config.validation_batch_size
        count = count_micro_batches(config.batch_size, config.micro_batch_limit, config.grad_accum_steps, ranks)
        return math.ceil(config.batch_size / count)

    def _ema_by_name(self) -> dict[str, Any]:
        return {f"{next(iter(self.models))}_ema": self._weight_average} if self._weight_average else {}

    @property
    def _is_first_step(self) -> bool:
        """Whether checks that wait for the device are due, as they are in the first step of a `fit` and before it."""
        return not self._fit_has_started or self.progress.step == self._starting_point.step

    # ---- What the tasks that we ship override ----

    def _choose_stored_weights(self) -> StoredModels:
        return StoredModels(self.models, self.config.save_frozen)

    def _build_models_for_training(self) -> dict[str, nn.Module]:
        with torch.device("meta") if self.config.init_on_meta else nullcontext():
            return self.build_models()

    def _costs_of_steps(self) -> Sequence[float]:
        """For the time left, the relative cost of a step in each equal share of a phase."""
        return [1]

    def _default_collate_fn(self) -> Callable[[list[Any]], Any] | None:
        return self._given_parts.collate_fn

    def _loader_to_score(self, data: Any) -> Loader:
        """Its batches are made as those of the first evaluation set are, unless it is a DataLoader with its own way."""
        like = next(iter(self._evaluation_sets.values()), None)
        collate_fn = next((each.collate_fn for each in (like, *self._training_sets.values()) if each), None)
        if self._given_parts.collate_fn or getattr(data, "collate_fn", default_collate) is not default_collate:
            collate_fn = None
        size = None if isinstance(data, DataLoader) or not like else like.batch_size or like.sampled_batch_size
        return self.loader(data, collate_fn=collate_fn, on_device=like.on_device if like else None, batch_size=size)

    def _find_data(self) -> None:
        """For work that the ranks should do one after another, such as indexing a folder."""

    def _read_initial_checkpoint(self) -> WeightsReport:
        config = self.config
        choice = config.initial_weights, config.initial_prefix
        return load_matching_weights(self.model, config.initial_checkpoint or "", *choice, cache_root(config))

    def _load_initial_weights(self) -> WeightsReport:
        load = self._read_initial_checkpoint
        with self._allowing_long_wait(is_url(self.config.initial_checkpoint)):
            # With --shard, each rank reads its own rows.
            report = load() if self._sharded_models else distributed.on_main(self.accelerator, load)
        self._model_placement.refuse_unset_tensors(
            next(iter(self.models)), self.model.state_dict().keys() - {*report.missing, *report.misshapen}
        )
        share_state(self.accelerator, self.model)
        self.log.info(*str(report).splitlines())
        return report

    def _bypassed_settings(self) -> Bypassed:
        """Those of this class's own settings that a subclass's overrides leave without effect."""
        return {}

    def _predictions_in(self, totals: dict[str, Any], dataset: Any) -> Any:
        """Every rank calls it with an evaluation's totals, and gets the same."""
        return Predictions.of(totals, self._class_names(), dataset) if Predictions.are_in(totals) else None

    def _class_names(self) -> list[str] | None:
        names = getattr(dataset_of(self.val_data), "classes", None)
        return None if names is None else [str(name) for name in names]

    def _thumbnails_of_samples(self, loader: Loader, indices: np.ndarray) -> Sequence[str | None]:
        """For the report, a base64 JPEG of each of those samples that has one."""
        return [None] * len(indices)

    def _export_formats(self, models: dict[str, nn.Module], saved: Saved, load_again: Any) -> list[Export]:
        """The formats that `export` tries in turn."""
        return [ModelsExport(models, saved, load_again)]
