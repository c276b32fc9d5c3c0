"""What happens between two steps: logging, saving and evaluating, whichever are due."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from trainer.core.errors import DivergedError, UsageError
from trainer.core.seeding import derive_seed, seed_generators
from trainer.core.settings.config import TrainerSettings
from trainer.engine.precision import anything_was_compiled
from trainer.evaluation.scoring import Scoring
from trainer.reporting.display import Display
from trainer.reporting.log import RunLog, evaluation_lines
from trainer.run.folder import Run
from trainer.run.stops import Stopped
from trainer.step.stepper import Stepper


@dataclass
class Recorder:
    """Serves one phase."""

    run: Run
    log: RunLog
    config: TrainerSettings
    stepper: Stepper
    objects: Callable[[], dict[str, Any]]
    """Gives everything that a checkpoint holds, by name."""
    objects_of_hooks: Callable[[], dict[str, Any]]
    """Gives those of them that an evaluation's hooks may change."""
    after_first_step: Callable[[], None]
    before_saving: Callable[[], None]
    scoring: Scoring
    evaluate: Callable[[], dict[str, float]]
    end_evaluation: Callable[[], None]
    _has_stepped: bool = False

    def after_step(self, display: Display) -> None:
        """On a step where nothing is due, nothing waits for the device."""
        config, progress = self.config, self.run.progress
        if not self._has_stepped:
            self._has_stepped = True
            self.after_first_step()
        milestone = progress.phase_ended or (
            progress.is_multiple(config.eval_every) if config.eval_every else progress.epoch_ended
        )
        log = milestone or progress.is_multiple(config.log_every)
        # A save that has failed in the background is raised by the next, so that one comes at once.
        save = self.run.stops.save_is_due(self.run.checkpoints.failed)
        save |= milestone or progress.is_multiple(config.save_every)
        display.advance()
        if not (log or save):
            return
        if config.compile and not anything_was_compiled():
            raise UsageError(
                "--compile has compiled nothing. It applies when the task calls a whole model, as model(x)."
            )
        display.skipped(self._check_skips())
        progress.metrics = {"epoch": progress.epoch, **self.stepper.close_window()} if log else {}
        progress.evaluation_due = milestone and self.scoring.criterion is not None
        if log:
            display.training_line(self.stepper.seconds_waited, keep=milestone)
        with display.paused():
            if save:
                self._refuse_broken_weights()
                self.before_saving()
                self.run.save(self.objects())
            if self.run.stops.reason and progress.evaluation_due:  # There may be only seconds left.
                raise Stopped
            self.conclude_step(save)
        if self.run.stops.reason:
            raise Stopped

    def conclude_resumed_step(self) -> None:
        if self.run.progress.evaluation_due:
            self.run.checkpoints.remember(self.objects_of_hooks())
        self.conclude_step(saved=True)

    def conclude_step(self, saved: bool) -> None:
        """What comes after a step's checkpoint, and so is done again by a run that resumes from it."""
        progress = self.run.progress
        if progress.evaluation_due:
            self._evaluate()
        if progress.metrics:
            self.log.record(progress.step, progress.metrics, show=False)
        if saved:
            self.run.tidy()
        self.run.report.refresh_if_due()

    def _evaluate(self) -> None:
        progress, criterion = self.run.progress, self.scoring.criterion
        # Whatever the hooks draw is then the same on every rank, and when the evaluation is left to a resumed run.
        seed_generators(derive_seed(self.config.seed, "evaluation hooks", progress.step), self.stepper.streams.device)
        figures = self.evaluate() if self.scoring.sets else {}
        progress.metrics, progress.evaluation_due = progress.metrics | figures, False
        winner = criterion and criterion.judge(progress)
        self.end_evaluation()
        details = self.scoring.details(winner) if winner and self.run.is_main else None
        self.run.save_evaluation(self.objects_of_hooks(), details)
        for line in evaluation_lines(figures, criterion.figure if criterion else ""):
            self.log.info(f"step {progress.step}  {line}", style="bold")
        if names := criterion and criterion.not_finite(progress.metrics):
            self.log.warning(
                f"{' and '.join(names)} at step {progress.step} is not finite, so that evaluation can neither be the "
                "best nor count towards --patience. Look for NaN or infinity in the evaluation data."
            )
        if progress.out_of_patience:
            self.log.info(f"Stopping early: {progress.patience} evaluation(s) have not beaten the best.")

    def _check_skips(self) -> list[int]:
        try:
            return self.stepper.check_skips()
        except DivergedError as error:
            dump = self.run.dump(self._models(), error.samples)
            raise DivergedError(f"{error} The weights and all those samples are in {dump}.", error.samples) from None

    def _refuse_broken_weights(self) -> None:
        weights = [weight.detach() for model in self._models().values() for weight in model.parameters()]
        # On a CPU this is ten times as fast as an infinity norm.
        real = (torch.view_as_real(weight) if weight.is_complex() else weight for weight in weights if weight.numel())
        ends = [end.float() for weight in real for end in (weight.amin(), weight.amax())]
        if not torch.stack(ends).isfinite().all():
            step = self.run.progress.step
            raise DivergedError(f"The weights are not finite at step {step}, so they are not saved. Lower --lr.")

    def _models(self) -> dict[str, nn.Module]:
        return {name: item for name, item in self.objects().items() if isinstance(item, nn.Module)}
