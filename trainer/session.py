"""One call of `fit`: bringing a task to where its run is, and equipping it for each phase."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from torch import nn

from trainer.contract import Loaders, check_optimizers, check_phases
from trainer.core.containers import map_tensors
from trainer.core.errors import UsageError
from trainer.core.introspection import Subclassing
from trainer.core.progress import Phase
from trainer.core.seeding import derive_seed, seeded
from trainer.core.settings.references import reference_to
from trainer.data.loader import Streams
from trainer.engine.ema import Ema
from trainer.engine.models import LayerFlags
from trainer.engine.pitfalls import Advisor, refuse_schedulers
from trainer.engine.precision import Precision
from trainer.engine.update import Skips, Updater
from trainer.evaluation.scoring import Scoring
from trainer.reporting.display import announce, announce_phase
from trainer.run.checkpoints import AFTER_EVALUATION, check_savable
from trainer.run.folder import Run
from trainer.run.optimizer_state import NamedOptimizer
from trainer.run.recorder import Recorder
from trainer.step.stepper import Stepper

if TYPE_CHECKING:
    from trainer.trainer import Trainer


class Session:
    """It uses only what is public of the task."""

    def __init__(
        self,
        task: "Trainer",
        run: Run,
        precision: Precision,
        streams: Loaders,
        scoring: Scoring,
        subclassing: Subclassing,
        advisor: Advisor,
    ) -> None:
        self.task, self.run = task, run
        self.ema: Ema | None = None
        self._precision, self._loaders, self._scoring = precision, streams, scoring
        self._config, self._skips = task.config, Skips(task.config.max_skips)
        self._subclassing, self._layer_flags = subclassing, LayerFlags(task.models)
        self._optimizers: dict[str, NamedOptimizer] = {}
        self._built_keys = {name: set(model.state_dict()) for name, model in task.models.items()}
        self._advisor = advisor

    def build_or_restore(self, given_settings: Mapping[str, Any], load_initial_weights: Callable[[], object]) -> None:
        task, run, config = self.task, self.run, self._config
        self._read_run(given_settings)
        task.progress = run.progress
        task.meters.reset()
        task.state.update(map_tensors(lambda tensor: tensor.to(task.device), task.state))
        if run.resumed:
            run.progress.check_phases([phase.name for phase in task.phases()])
            objects = self.saved_objects()
            if not any(name.endswith("loop.layers.safetensors") for name in run.stored["files"]):
                del objects["loop.layers"]  # Release 1.0 did not save it.
            self._restore(objects)
        elif config.initial_checkpoint:
            load_initial_weights()
        self.ema = self._scoring.ema = Ema(task.model, config.model_ema_decay) if config.model_ema else None
        if not run.resumed:
            self._begin_phase(0)
            check_savable(self.saved_objects())
            return
        if run.changes or run.is_forking:
            self._replan()
        # The optimizers come last, as a task may build them from its restored state.
        self._equip_phase()
        self._restore(self._optimizers | (self._saved_ema() if run.stored["settings"]["model_ema"] else {}))
        self._layer_flags.restore_rest()
        for name in (name for name, optimizer in self._optimizers.items() if optimizer.started_afresh):
            task.log.warning(f"the saved {name} is another algorithm, so this one starts with no state.")

    def rehearse(self, check_task: Callable[[], None]) -> None:
        """Say what is about to run, and find out now what would fail or have no effect."""
        task = self.task
        announce(task.log, self._config, self.run, task.device, task.models, task.loaders)
        self._announce_phase()
        check_task()
        with self._advisor.trial():
            if criterion := self._scoring.rehearse(self._config):
                task.log.info(f"Best       by {criterion}")

    def begin_next_phase(self) -> bool:
        if self.run.progress.phase + 1 == len(self.task.phases()):
            return False
        self._begin_phase(self.run.progress.phase + 1)
        self._announce_phase()
        return True

    def saved_objects(self) -> dict[str, Any]:
        """Everything that a checkpoint holds, by name."""
        task = self.task
        loop = {"meters": task.meters, "skips": self._skips, "scaler": self._precision, "layers": self._layer_flags}
        objects = {**task.models, **self._saved_ema(), "task.state": task.state}
        return objects | {f"loop.{name}": item for name, item in loop.items()} | self._optimizers

    def streams(self, phase: Phase) -> Streams:
        loaders = {name: self._loaders[name] for name in phase.streams or self._loaders}
        seed = derive_seed(self._config.seed, "phase", phase.name)
        return Streams(loaders, self._config.batch_size, self.run.layout, seed)

    def _read_run(self, given_settings: Mapping[str, Any]) -> None:
        task, run = self.task, self.run
        check_phases(task.phases(), self._loaders)
        data = task.describe_data()
        self._config.workers = self._config.workers or 0
        run.read(reference_to(type(task)), given_settings, data, list(task.models), self._precision.is_our_choice)
        if task.progress.step and not run.resumed:
            raise UsageError(
                f"This Trainer has taken {task.progress.step} steps that no checkpoint holds. Make a new one."
            )
        for phase in task.phases():
            self.streams(phase)  # A stream that is too small is refused now, not when its phase comes.

    def _restore(self, objects: dict[str, Any]) -> None:
        """Each object as it was after the checkpoint's evaluation, whose hooks may have changed it."""
        assert self.run.resumed
        changed = {name for name in objects if f"{AFTER_EVALUATION}{name}.safetensors" in self.run.stored["files"]}
        by_file = {f"{AFTER_EVALUATION}{name}" if name in changed else name: item for name, item in objects.items()}
        self.run.checkpoints.load(self.run.resumed, by_file)

    def _replan(self) -> None:
        """Fit a run that goes on with other settings to its new length."""
        progress, phase = self.run.progress, self.task.phase
        if self.run.changes:  # It would score these settings, and the checkpoint holds the old ones.
            progress.evaluation_due = False
        progress.replan_phase(*self._plan(phase))
        if self.run.scores_differently:
            progress.best.pop(phase.name, None)
            progress.evaluations_since_best = 0
        if progress.phase_ended and phase == self.task.phases()[-1] and not progress.evaluation_due:
            limit = "--patience" if progress.out_of_patience else "--epochs or --steps"
            raise UsageError(f"The run ends at step {progress.step}, where it is. Raise {limit}.")

    def _begin_phase(self, number: int) -> None:
        phase = self.task.phases()[number]
        self.run.progress.begin_phase(phase.name, *self._plan(phase)[:2])
        with self._seeded("phase", number):
            self.task.start_phase(phase)
        self._equip_phase()

    def _plan(self, phase: Phase) -> tuple[int, int, bool]:
        """Its steps, the steps of its epoch, and whether its length is given in epochs."""
        per_epoch = self.streams(phase).lead.steps_per_epoch
        lengths = phase if phase.steps or phase.epochs else self._config
        return lengths.steps or (lengths.epochs or 0) * per_epoch, per_epoch, not lengths.steps

    def _equip_phase(self) -> None:
        """Build what a phase steps and records with."""
        task, config, streams = self.task, self._config, self.streams(self.task.phase)
        self._layer_flags.before_building_optimizers()
        with self._seeded("optimizers"):
            optimizers = task.build_optimizers()
        check_optimizers(optimizers, task.models)
        refuse_schedulers(optimizers, vars(task), self._subclassing)
        models = list(task.models.values())
        sizes = streams.lead.batch_size, streams.lead.layout.micro_batches
        updater = Updater(task.accelerator, self._precision, models, *sizes, config)
        has_sync_bn = any(isinstance(layer, nn.SyncBatchNorm) for model in models for layer in model.modules())
        gathers = self._subclassing.mentions("self.gather", "all_gather", "all_reduce")
        updater.loss_is_collective = task.accelerator.num_processes > 1 and (has_sync_bn or gathers)
        self.stepper = Stepper(streams, optimizers, updater, task.progress, task.meters, self._skips, config.seed)
        self._optimizers = {f"optimizer.{name}": NamedOptimizer(each, task.models) for name, each in optimizers.items()}
        self.recorder = Recorder(
            self.run,
            task.log,
            config,
            self.stepper,
            self.saved_objects,
            self._objects_of_hooks,
            self._advisor.check_modes,
            self._check_before_saving,
            self._scoring,
            task.evaluate,
            task.end_evaluation,
        )

    def _objects_of_hooks(self) -> dict[str, Any]:
        """Comparing the weights takes as long as saving them, so it is left out where no hook could change them."""
        if any(map(self._subclassing.overrides, ("evaluate", "compute_metrics", "end_evaluation"))):
            return self.saved_objects()
        return {"task.state": self.task.state}

    def _saved_ema(self) -> dict[str, Any]:
        return {f"{next(iter(self.task.models))}_ema": self.ema} if self.ema else {}

    def _announce_phase(self) -> None:
        task, progress = self.task, self.run.progress
        announce_phase(task.log, self._config, progress, task.phases(), self.stepper.optimizers)
        if not progress.phase_ended:
            steps = range(progress.phase_step, progress.phase_length)
            self._advisor.check_repeatable(self._loaders, self.stepper.streams.first_jobs(steps))

    def _check_before_saving(self) -> None:
        left_out = self._layer_flags.newly_left_out(self.stepper.optimizers.values())
        self._advisor.check_before_saving(left_out, self._built_keys)

    def _seeded(self, *key: int | str) -> AbstractContextManager[None]:
        return seeded(derive_seed(self._config.seed, *key), self.task.device)
