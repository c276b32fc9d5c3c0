"""The Trainer: what a task may override, what it may call, and `fit`."""

import dataclasses
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.contract import Loaders, check_config, check_loaders, check_names
from trainer.core import distributed
from trainer.core.console import announcing_wait, safe_printing
from trainer.core.errors import UsageError, blame_model_size, blame_other_ranks, explain_dead_workers
from trainer.core.files import local_path
from trainer.core.introspection import Subclassing
from trainer.core.launch.accelerator import create_accelerator
from trainer.core.launch.command import run_command
from trainer.core.progress import Phase, Progress
from trainer.core.seeding import derive_seed, keep_generators, seeded
from trainer.core.settings.base import seconds
from trainer.core.settings.config import TrainerSettings
from trainer.core.settings.flags import parse_config, split_recipe
from trainer.data.loader import Loader
from trainer.data.order import count_micro_batches
from trainer.engine import optimizers as optim
from trainer.engine.buffers import share_state
from trainer.engine.classification import classification_loss, classification_sums, classify, mean_figures
from trainer.engine.evaluation import Evaluator, Finding, trial_job
from trainer.engine.meters import Meters
from trainer.engine.models import freeze, group_sync_batchnorm, place_model, recompute_activations
from trainer.engine.pitfalls import Advisor, Bypassed
from trainer.engine.precision import Precision, tuned_for_training
from trainer.engine.predictions import Predictions
from trainer.engine.update import as_loss
from trainer.evaluation.scoring import Scoring
from trainer.reporting.display import Display
from trainer.reporting.log import RunLog
from trainer.run.checkpoints import restore
from trainer.run.folder import Run
from trainer.run.manifest import verify
from trainer.run.resuming import inherit, shared_settings
from trainer.run.saved import Saved, find_saved
from trainer.run.weights import WeightsReport, load_weights, write_export
from trainer.session import Session

_SET_UP_SECONDS = 24 * 3600  # how long ranks wait for one that indexes, downloads or stages


class Trainer:
    """Trains a classifier on (input, label) pairs as it is. Any other task overrides a few methods.

    >>> Trainer(Trainer.Config(epochs=5), model=net, train_data=train_set, val_data=val_set).fit()
    """

    @dataclasses.dataclass(kw_only=True)
    class Config(TrainerSettings):
        pass

    def __init__(
        self,
        config: Config | None = None,
        *,
        model: nn.Module | None = None,
        train_data: Any = None,
        val_data: Any = None,
    ) -> None:
        given = config or self.Config()
        check_config(given, self.Config)
        # A copy, as unset values get filled in.
        self.config = (type(given) if isinstance(given, self.Config) else self.Config)(**given.as_dict())
        self._given_settings = self.config.as_dict()
        self.accelerator = create_accelerator(self.config.device, self.config.least_used_gpu)
        self.device: torch.device = self.accelerator.device
        self.given_model, self.train_data, self.val_data = model, train_data, val_data
        self.log = RunLog(self.accelerator)
        self.meters = Meters(self.accelerator)
        """Whatever is added here is logged under train/."""
        self.state: dict[str, Any] = {}
        """The task's own tensors and plain values: saved and restored, never averaged."""
        self.progress = Progress()
        self.trained_on: dict[str, Any] | None = None
        """After `load`, what `describe_data` gave when the run was trained."""
        self._saved: Saved | None = None
        self._precision = Precision(self.config.precision, self.device)
        self.config.precision = self._precision.name  # type: ignore[assignment]
        self.dtype = self._precision.dtype
        """Of the weights: float64 under fp64, else float32."""
        self.config.lr = self.config.peak_lr
        self._shared_settings = shared_settings(self.config.as_dict())
        self._is_set_up = self._models_are_shared = self._built_an_optimizer = False
        distributed.set_patience(self.accelerator, _SET_UP_SECONDS)

    def fit(self) -> dict[str, Any]:
        """Train, going on from the newest checkpoint if `output` has one. Returns summary.json's content."""
        with self._workspace() as run:
            self._set_up()
            session = self._session = self._open_session(run)
            session.build_or_restore(self._given_settings, self._load_initial_weights)
            progress = run.progress
            if run.status == "finished":
                self.log.info(f"{run.folder} has finished already, at step {progress.step}.")
                return run.summary()
            with run.stops.watching_for_hangs():
                session.rehearse(self._check_task)
            with run.running():
                if run.resumed:
                    session.recorder.conclude_resumed_step()
                while not progress.phase_ended or session.begin_next_phase():
                    display = Display(self.log, progress, self.config.batch_size, self.device)
                    with display, session.stepper.steps(self.lr_factor) as steps:
                        for batches in steps:
                            self.train_step(batches)
                            progress.step += 1
                            if session.ema:
                                session.ema.update(self.model, step=progress.phase_step)
                            if progress.epoch_ended:
                                self.end_epoch()
                            session.recorder.after_step(display)
            return run.summary()

    # ---- What a task may override ----

    def build_models(self) -> dict[str, nn.Module]:
        """Every model by name. The first is `self.model`, and the one that has an EMA."""
        if self.given_model is None:
            raise UsageError(f"{type(self).__name__} has no model. Pass one as model=, or override build_models.")
        if not self.given_model.training and self.trained_on is None:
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
        return {name: self.optimizer(model) for name, model in learners.items()}

    def compute_loss(self, batch: Any) -> Any:
        """One micro-batch's mean loss: a tensor, `(loss, values to log)`, or a `Loss` with a weight."""
        return classification_loss(*classify(self.model, batch, self._is_first_step), self.config)

    def train_step(self, batches: list[Any]) -> None:
        """One step, given this rank's micro-batches. Override it to make several updates."""
        self.update(list(self.optimizers), self.compute_loss, batches)

    def after_backward(self, optimizers: list[str]) -> None:
        """Called when the gradients are those of the global batch, before clipping and the step."""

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
        if type(self).compute_loss is Trainer.compute_loss:
            return classification_sums(*classify(self.model, batch, check_values=True))
        return self._evaluator.weighted_sums(as_loss(self.compute_loss(batch)))

    def compute_metrics(self, totals: dict[str, Any]) -> Mapping[str, Any]:
        """Figures from the whole set's totals, which include "samples". Runs on the main rank alone."""
        return mean_figures(totals)

    def end_evaluation(self) -> None:
        """Called in training when `self.progress` holds an evaluation's figures and the best so far."""

    def describe_data(self) -> dict[str, Any]:
        """JSON facts that are stored with the run. If any but "path" changes, it is not resumed."""
        return {f"{name} samples": len(loader.dataset) for name, loader in self.loaders.items()}

    def export_models(self) -> dict[str, nn.Module]:
        """What `export` writes, by name. Given the same structure, `load` must be able to call it too."""
        return self.models

    # ---- What a task may call ----

    def loader(
        self,
        dataset: Any,
        *,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        weights: Sequence[float] | Tensor | None = None,
        repeats: int = 1,
        batch_size: int | None = None,
        on_device: Callable[[Any], Any] | None = None,
    ) -> Loader:
        """For `build_loaders`. Training draws samples by `weights`; `on_device` transforms a batch after the copy."""
        return Loader(
            dataset,
            self.device,
            workers=self.config.workers or 0,
            dtype=self.dtype,
            channels_last=bool(self.config.channels_last),
            collate_fn=collate_fn,
            on_device=on_device,
            weights=weights,
            repeats=repeats,
            batch_size=batch_size,
        )

    def optimizer(self, trained: Any, **overrides: Any) -> Optimizer:
        """The Config's optimizer over a module or parameters, for `build_optimizers`."""
        self._built_an_optimizer = True
        return optim.create_optimizer(trained, self.config, self.device, **overrides)

    def update(self, optimizers: str | Sequence[str], loss_fn: Callable[[Any], Any], batches: list[Any]) -> Tensor:
        """Step the named optimizers on `loss_fn`'s gradient over the global batch, and return its mean."""
        names = list(optimizers) if isinstance(optimizers, list | tuple) else [optimizers]
        return self._session.stepper.update(names, loss_fn, batches, lambda: self.after_backward(names))  # type: ignore[arg-type]

    def measure(self, function: Callable[[Any], Any], batches: list[Any] | Loader) -> Any:
        """The exact mean of a tensor, or of a dict of them, over a step's batches or a whole loader.

        There are no gradients, and buffers are left alone. Within a step, each call draws the same dropout.
        """
        if not isinstance(batches, Loader):
            return self._evaluator.step_mean(function, self._session.stepper.parts(batches, "measure"))
        self._share_models()
        # Models in training mode must see micro-batches of the size that they train on.
        size = (
            self._session.run.layout.largest(self.config.batch_size)
            if hasattr(self, "_session")
            else self._eval_batch_size
        )
        seed = derive_seed(self.config.seed, "measure", self.progress.step)
        return self._evaluator.mean(function, self._evaluator.whole(batches, size, seed))

    def gather(self, rows: Any) -> Any:
        """Inside a loss: the rows of the whole global batch, with gradients, as a contrastive loss needs."""
        if self._evaluator.active:  # Ranks have unequal numbers of batches there, and would wait for ever.
            return rows
        layout = self._session.run.layout
        if layout.micro_batches != layout.ranks:
            raise UsageError(
                f"self.gather needs one micro-batch on each rank, but there are {layout.micro_batches} on "
                f"{layout.ranks}. Unset --micro-batch-size and --grad-accum-steps."
            )
        return distributed.gather(self.accelerator, rows)

    def schedule(self, step: int, total: int) -> float:
        """The Config's warm-up and decay at a step of `total`, as a share of the peak, for `lr_factor`."""
        return optim.schedule_factor(self.config, step, total, self.progress.steps_per_epoch)

    def restore_best(self, phase: str) -> None:
        """Give `self.model` the weights, its own or its EMA's, that scored best in a phase, if any did."""
        if best := self.progress.best.get(phase):
            name = next(iter(self.models)) + ("_ema" if best["weights"] == "ema" else "")
            self._session.run.checkpoints.load(self._session.run.checkpoints.path(best["step"]), {name: self.model})

    def end_phase(self) -> None:
        """Make this step the phase's last. Call it on every rank."""
        self.progress.ended_early = True

    @property
    def rng(self) -> torch.Generator:
        """A new generator that depends on the seed and step alone: equal for all ranks and micro-batches."""
        return torch.Generator().manual_seed(derive_seed(self.config.seed, "rng", self.progress.step))

    @cached_property
    def models(self) -> dict[str, nn.Module]:
        """Bare, and on the device. Like every property, it waits for no other rank: `fit` makes the ranks' equal."""
        with self._seeded("models"), blame_model_size():
            built = self.build_models()
        check_names("build_models", built, nn.Module)
        if self.config.freeze:
            freeze(next(iter(built.values())), self.config.freeze, self.config.unfreeze or ())
        if self.config.grad_checkpointing:
            recompute_activations(built.values())
        self.config.channels_last = bool(self.config.channels_last)
        return {name: place_model(self.accelerator, model, self.config) for name, model in built.items()}

    @property
    def model(self) -> nn.Module:
        return next(iter(self.models.values()))

    @property
    def loaders(self) -> Loaders:
        streams, eval_sets = self._loaders
        return streams | eval_sets

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        return self._session.stepper.optimizers

    @property
    def phase(self) -> Phase:
        return self.phases()[self.progress.phase]

    @property
    def eval_set(self) -> str:
        """In `eval_step` and `compute_metrics`, the name that the figures will go under, such as val_ema."""
        return self._scoring.current_set

    # ---- Using a trained model ----

    def evaluate(self) -> dict[str, float]:
        """The figures of every evaluation set, as val/top1, and of the EMA, as val_ema/top1."""
        self._set_up()
        if not self._loaders[1]:
            raise UsageError("There is nothing to evaluate on. Pass val_data=, or give data with a validation split.")
        self._check_evaluation(is_trial=False)
        return self._scoring.evaluate()

    @property
    def predictions(self) -> Mapping[str, Predictions]:
        """After `evaluate`, what a classifier said of each set, by names such as val and val_ema."""
        return self._scoring.predictions

    @classmethod
    def load(
        cls, source: str | os.PathLike[str], *, weights: str | None = None, val_data: Any = None, **settings: Any
    ) -> Self:
        """A run's best checkpoint, or the checkpoint or export named, in eval mode.

        `weights` is "model" or "ema"; unset, those that earned the place. `settings` override the stored
        ones. A model that was passed as `model=`, or named as file.py:Class, must be given again.
        """
        saved = find_saved(source, weights)
        model = settings.pop("model") if isinstance(settings.get("model"), nn.Module) else None
        self = cls(saved.config(cls.Config, settings, has_model=model is not None), model=model, val_data=val_data)
        self._saved, self.trained_on, self.progress = saved, saved.info["data"], saved.progress
        if saved.is_export:
            self.models = self.export_models()
        files = {saved.files.get(name, name): model.eval() for name, model in self.models.items()}
        objects = files if saved.is_export else {**files, "task.state": self.state}
        verify(saved.checkpoint, objects)
        restore(saved.checkpoint, objects, self.device)
        for warning in saved.warnings:
            self.log.warning(warning)
        self.log.info(f"Loaded the {'EMA' if saved.weights == 'ema' else 'model'} weights of {saved.checkpoint}.")
        return self

    def export(self, folder: str | os.PathLike[str]) -> None:
        """After `load`, write the weights to a new folder: for timm if it can rebuild the model, else with JSON."""
        if self._saved is None:
            raise UsageError("export is for a run that was loaded, as in Task.load(RUN).export(DIR).")
        path, saved = local_path(folder, "The folder for the export").resolve(), self._saved
        models = self.models if saved.is_export else self.export_models()
        check_names("export_models", models, nn.Module)
        advice = distributed.on_main(self.accelerator, lambda: write_export(path, models, saved, self._model_card()))
        self.log.info(f"Wrote {path}. {advice}")

    @classmethod
    def main(cls, arguments: Sequence[str] | None = None) -> None:
        """Train from a command line of `[RECIPE] [flags]`."""

        def train() -> None:
            recipe, flags = split_recipe(sys.argv[1:] if arguments is None else arguments)
            cls(parse_config(cls.Config, inherit(recipe, flags)[0], flags, Path(sys.argv[0]).name)).fit()

        run_command(train)

    # ---- Private ----

    def _open_session(self, run: Run) -> Session:
        return Session(self, run, self._precision, self._loaders[0], self._scoring, self._subclassing, self._advisor)

    def _set_up(self) -> None:
        """Build the models and loaders, unless a property has, and make sure that all ranks have the same."""
        if self._is_set_up:
            return
        self._meet_ranks()
        self._find_data()
        self._share_models()
        self._loaders  # noqa: B018 (The slowest rank's must be built before the shorter timeout starts.)
        with announcing_wait(f"Rank {self.accelerator.process_index} is waiting for the others to prepare their data."):
            distributed.barrier(self.accelerator)
        distributed.set_patience(self.accelerator, seconds(self.config.hang_timeout))
        self._is_set_up = True

    def _meet_ranks(self) -> None:
        distributed.set_patience(self.accelerator, _SET_UP_SECONDS)
        rank = self.accelerator.process_index
        with announcing_wait(f"Rank {rank} is waiting for the others, which must all call fit or evaluate."):
            distributed.agree(self.accelerator, self._shared_settings)

    def _find_data(self) -> None:
        """For work that the ranks should do in turn, such as indexing a folder."""

    def _share_models(self) -> None:
        if self._models_are_shared:
            return
        self._advisor.check_early_reading("models" in vars(self) and self.trained_on is None)
        for model in self.models.values():
            share_state(self.accelerator, model)
        if self.config.sync_bn_group:
            group_sync_batchnorm(self.accelerator, self.models.values(), self.config.sync_bn_group)
        self._models_are_shared = True

    def _check_task(self) -> None:
        is_scored = bool(self._loaders[1] or self.config.eval_metric)
        self._advisor.check_settings(self._built_an_optimizer, self._bypassed_settings(), is_scored)
        self._check_evaluation(is_trial=True)

    def _check_evaluation(self, is_trial: bool) -> None:
        sets = self._loaders[1]

        def look_for_means(name: str) -> Finding:
            self._scoring.current_set = name
            size, seed = self._size_and_seed(name)
            is_trained = self.progress.step > 0
            return self._evaluator.check_sums(self.eval_step, self.compute_metrics, sets[name], size, seed, is_trained)

        if is_trial:
            self._advisor.check_repeatable(
                sets, {name: trial_job(sets[name], *self._size_and_seed(name)) for name in sets}
            )
        self._advisor.check_sums(sets, look_for_means, is_trial)

    def _bypassed_settings(self) -> Bypassed:
        """Each base class that we ship defines this, for the settings that it adds."""
        return {}

    @cached_property
    def _subclassing(self) -> Subclassing:
        return Subclassing(self, bases=[cls for cls in type(self).__mro__ if "_bypassed_settings" in vars(cls)])

    @cached_property
    def _advisor(self) -> Advisor:
        return Advisor(self, self._subclassing, self._given_settings)

    @property
    def _is_first_step(self) -> bool:
        """Whether checks that wait for the device are due: in the first step of a `fit`, and outside one."""
        return not hasattr(self, "_session") or self.progress.step == self._session.run.first_step

    def _load_initial_weights(self) -> WeightsReport:
        config = self.config

        def load() -> WeightsReport:
            source = config.initial_checkpoint or ""
            return load_weights(self.model, source, weights=config.initial_weights, prefix=config.initial_prefix)

        report = distributed.on_main(self.accelerator, load)
        share_state(self.accelerator, self.model)
        self.log.info(*str(report).splitlines())
        return report

    def _model_card(self) -> dict[str, Any]:
        """What an export says of the first model."""
        return {}

    @contextmanager
    def _workspace(self) -> Iterator[Run]:
        """Hold the run's folder. Leave the process as it was found, for the next thing that a notebook runs."""
        if self.trained_on is not None:
            raise UsageError("This Trainer was loaded to evaluate. To resume a run, fit a new one with its output.")
        config = self.config
        self._meet_ranks()
        run = Run(self.accelerator, self.log, config)
        self._is_set_up = self._models_are_shared = False  # One rank may have changed its weights since.
        with safe_printing(), keep_generators(self.device), tuned_for_training(config, self.device), run.held():
            try:
                with blame_other_ranks(config.hang_timeout), explain_dead_workers():
                    run.check_ranks()
                    yield run
            finally:
                for built in self.__dict__.get("_loaders", ()):
                    for loader in built.values():
                        loader.close()

    def _seeded(self, *key: int | str) -> Any:
        return seeded(derive_seed(self.config.seed, *key), self.device)

    @cached_property
    def _loaders(self) -> tuple[Loaders, Loaders]:
        self.models  # noqa: B018 (How images are prepared may depend on the model.)
        with self._seeded("loaders"):
            built = self.build_loaders()
        return check_loaders(built)

    @cached_property
    def _evaluator(self) -> Evaluator:
        return Evaluator(self.accelerator, self._precision, self.models.values(), self.meters, self.config)

    @cached_property
    def _scoring(self) -> Scoring:
        return Scoring(self._evaluate_on, self._loaders[1], self._class_names())

    def _evaluate_on(self, name: str, loader: Loader, trial: bool) -> tuple[dict[str, float], dict[str, Any]]:
        size, seed = self._size_and_seed(name)
        return self._evaluator.figures(self.eval_step, self.compute_metrics, loader, size, seed, trial)

    def _size_and_seed(self, eval_set: str) -> tuple[int, int]:
        size = self._loaders[1][eval_set].batch_size or self._eval_batch_size
        return size, derive_seed(self.config.seed, "evaluate", eval_set)

    def _class_names(self) -> list[str] | None:
        names = getattr(self.val_data, "classes", None)
        return None if names is None else [str(name) for name in names]

    @property
    def _eval_batch_size(self) -> int:
        config, ranks = self.config, self.accelerator.num_processes
        if config.validation_batch_size:
            return config.validation_batch_size
        count = count_micro_batches(config.batch_size, config.micro_batch_size, config.grad_accum_steps, ranks)
        return math.ceil(config.batch_size / count)
