"""One call of `fit`: bringing a task to where its run is, and equipping it for each phase."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from accelerate.utils import send_to_device

from trainer.checkpoint.optimizers import NamedOptimizer
from trainer.contract import Loaders, check_optimizers, check_phases
from trainer.data.streams import Streams
from trainer.errors import UsageError
from trainer.evaluation.scoring import Scoring
from trainer.hardware.precision import Precision
from trainer.progress import Phase
from trainer.run.folder import Run
from trainer.run.recorder import Recorder
from trainer.run.startup import announce, announce_phase
from trainer.seeding import derive_seed, seeded
from trainer.settings.references import reference_to
from trainer.step.ema import Ema
from trainer.step.skips import Skips
from trainer.step.stepper import Stepper
from trainer.step.update import Updater

if TYPE_CHECKING:
    from trainer.trainer import Trainer


class Session:
    """It uses only what is public of the task."""

    def __init__(self, task: "Trainer", run: Run, precision: Precision, streams: Loaders, scoring: Scoring) -> None:
        self.task, self.run = task, run
        self.ema: Ema | None = None
        self._precision, self._loaders, self._scoring = precision, streams, scoring
        self._config, self._skips = task.config, Skips(task.config.max_skips)

    def build_or_restore(self, load_initial_weights: Callable[[], object]) -> None:
        task, run, config = self.task, self.run, self._config
        self._read_run()
        task.progress = run.progress
        task.meters.reset()
        task.state.update(send_to_device(task.state, task.device))
        if run.resumed:
            run.progress.check_phases([phase.name for phase in task.phases()])
            run.checkpoints.load(run.resumed, self._saved_objects())
        elif config.initial_checkpoint:
            load_initial_weights()
        self.ema = self._scoring.ema = Ema(task.model, config.model_ema_decay) if config.model_ema else None
        if not run.resumed:
            self._begin_phase(0)
            return
        if run.changes or run.is_forking:
            self._replan()
        # The optimizers come last, as a task may build them from its restored state.
        optimizers = self._equip_phase()
        ema = self._saved_ema() if run.stored["settings"]["model_ema"] else {}
        run.checkpoints.load(run.resumed, optimizers | ema)
        for name in (name for name, optimizer in optimizers.items() if optimizer.started_afresh):
            task.log.warning(f"the saved {name} is another algorithm, so this one starts with no state.")

    def rehearse(self) -> None:
        """Say what is about to run, and find out now if its evaluation would fail."""
        task = self.task
        announce(task.log, self._config, self.run, task.device, task.models, task.loaders)
        self._announce_phase()
        if criterion := self._scoring.rehearse(self._config):
            task.log.info(f"Best       by {criterion}")

    def begin_next_phase(self) -> bool:
        if self.run.progress.phase + 1 == len(self.task.phases()):
            return False
        self._begin_phase(self.run.progress.phase + 1)
        self._announce_phase()
        return True

    def streams(self, phase: Phase) -> Streams:
        loaders = {name: self._loaders[name] for name in phase.streams or self._loaders}
        seed = derive_seed(self._config.seed, "phase", phase.name)
        return Streams(loaders, self._config.batch_size, self.run.layout, seed)

    def _read_run(self) -> None:
        task, run = self.task, self.run
        check_phases(task.phases(), self._loaders)
        data = task.describe_data()
        self._config.workers = self._config.workers or 0
        run.read(reference_to(type(task)), data, list(task.models), self._precision.is_our_choice)
        if task.progress.step and not run.resumed:
            raise UsageError(
                f"This Trainer has taken {task.progress.step} steps that no checkpoint holds. Make a new one."
            )
        for phase in task.phases():
            self.streams(phase)  # A stream that is too small is refused now, not when its phase comes.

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

    def _equip_phase(self) -> dict[str, NamedOptimizer]:
        """Build what a phase steps and records with. Returns its optimizers, under their names in a checkpoint."""
        task, config, streams = self.task, self._config, self.streams(self.task.phase)
        with self._seeded("optimizers"):
            optimizers = task.build_optimizers()
        check_optimizers(optimizers, task.models)
        sizes = streams.lead.batch_size, streams.lead.layout.micro_batches
        updater = Updater(task.accelerator, self._precision, list(task.models.values()), *sizes, config)
        self.stepper = Stepper(streams, optimizers, updater, task.progress, task.meters, self._skips, config.seed)
        saved = {f"optimizer.{name}": NamedOptimizer(each, task.models) for name, each in optimizers.items()}
        objects, hooks = self._saved_objects() | saved, (task.evaluate, task.end_evaluation)
        self.recorder = Recorder(self.run, task.log, config, self.stepper, objects, self._scoring, *hooks)
        return saved

    def _saved_objects(self) -> dict[str, Any]:
        loop = {"loop.meters": self.task.meters, "loop.skips": self._skips, "loop.scaler": self._precision}
        return {**self.task.models, **self._saved_ema(), "task.state": self.task.state, **loop}

    def _saved_ema(self) -> dict[str, Any]:
        return {f"{next(iter(self.task.models))}_ema": self.ema.module} if self.ema else {}

    def _announce_phase(self) -> None:
        announce_phase(self.task.log, self._config, self.run.progress, self.task.phases(), self.stepper.optimizers)

    def _seeded(self, *key: int | str) -> AbstractContextManager[None]:
        return seeded(derive_seed(self._config.seed, *key), self.task.device)
