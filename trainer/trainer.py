"""The Trainer: the methods that a task overrides, and those that it calls. The loop itself is in fit/loop.py."""

import dataclasses
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, default_collate

from trainer.core import distributed
from trainer.core.errors import UsageError, check_names
from trainer.core.progress import Phase, Progress
from trainer.core.seeding import derive_seed
from trainer.data.fetching import BatchDataset
from trainer.data.loader import Loader, Loaders
from trainer.data.sources.contiguous import Contiguous
from trainer.data.sources.drawn import Drawn, is_function
from trainer.data.sources.sampled import dataset_of, options_of
from trainer.evaluation.classification import classification_loss, classification_sums, classify, mean_metrics
from trainer.evaluation.loss_function import LossFunction
from trainer.evaluation.outputs import as_rows, call_model, joined_outputs
from trainer.evaluation.predictions import Predictions
from trainer.fit import loop, scoring
from trainer.fit.models import Models
from trainer.fit.runtime import RUNTIME, Runtime, overrides, runtime_of
from trainer.launch.accelerator import launcher_block_classes
from trainer.launch.command import run_command, tune_allocator
from trainer.models.given import GivenParts, Scheduler
from trainer.parallel.fsdp.blocks import find_blocks
from trainer.reporting.log import RunLog
from trainer.run.exports import Export, ModelsExport, write_export
from trainer.run.forks import inherit_from_fork
from trainer.run.saved import Saved, find_saved
from trainer.settings.config import TrainerSettings, download_folder
from trainer.settings.flags import parse_config, split_recipe
from trainer.settings.mixins import composed_config
from trainer.settings.other_trainers import advice_for_constructor, advice_for_fit, explaining_arguments
from trainer.step.learning_rates import schedule_factor
from trainer.step.loss import as_loss
from trainer.step.meters import Meters
from trainer.step.optimizers import create_optimizer
from trainer.tools.bench.rows import measure
from trainer.tools.bench.trial import Plan
from trainer.tools.check.comparisons import SHORT_RUN, check_task
from trainer.tools.explain import replay
from trainer.tools.lr_find import find_rate
from trainer.tools.subjects import Instance


class Trainer:
    """Trains a classifier on (input, label) pairs as it is. Any other task overrides a few methods.

    The data may be datasets, iterables, DataLoaders, or functions from a size to a micro-batch. `test_data` is scored
    once, at the end, with the best weights. `loss_fn(output, target)` gives a mean. `optimizer` may be a function of
    the model, and `scheduler` a function of the optimizer. An argument that the task would ignore is refused.

    >>> Trainer(Trainer.Config(epochs=5), model=net, train_data=train_set, val_data=val_set).fit()
    """

    @dataclasses.dataclass(kw_only=True)
    class Config(TrainerSettings):
        """A task's settings, as a dataclass. Each field is also a flag and a key of a recipe."""

    config: Config
    """The Trainer's own copy, with the unset values filled in. From the first step on, it takes no writes."""
    gathers = False
    """Whether the loss waits for the other ranks, so that a rank must run it even when it has no samples."""
    fixed_shapes = False
    """Whether training's inputs have few shapes, so that it pays to let cuDNN time its kernels for each."""
    unit: str | None = None
    """What a `Loss`'s weight counts, such as "tokens". The logs then have their total and their rate."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if config := composed_config(cls):
            cls.Config = config  # type: ignore[assignment, misc]

    @explaining_arguments(advice_for_constructor)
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
        scheduler: Scheduler | Callable[[Optimizer], Scheduler] | None = None,
    ) -> None:
        given = GivenParts(test_data, collate_fn, loss_fn, optimizer, scheduler)
        runtime = self.__runtime = Runtime(self, Trainer, config or self.Config(), given)
        self.accelerator = runtime.accelerator
        """Accelerate's own, with the run's precision and trackers. Leave `prepare` and `backward` to the Trainer."""
        self.device: torch.device = self.accelerator.device
        """This rank's device."""
        self.dtype = runtime.precision.dtype
        """The dtype of the weights: float64 under fp64, and float32 otherwise."""
        self.given_model = model
        """What was passed as `model=`."""
        self.given_collate_fn = collate_fn
        """What was passed as `collate_fn=`."""
        self.given_loss = None if loss_fn is None else LossFunction(loss_fn, self.device, self.dtype)
        """None without `loss_fn=`."""
        self.train_data = train_data
        """What was passed as `train_data=`."""
        self.val_data = val_data
        """What was passed as `val_data=`."""
        self.log = RunLog(self.accelerator)
        """A `RunLog`, for lines of text, and through `media` for pictures, tables and samples."""
        self.meters = Meters(self.accelerator)
        """Whatever is added here is logged under train/."""
        self.state: dict[str, Any] = {}
        """The task's own tensors, plain values and objects with a `state_dict`. They are saved and restored."""
        self.progress = Progress()
        """A `Progress`: the step, the epoch, the metrics and the best so far."""
        self.trained_on: dict[str, Any] | None = None
        """After `load`, what `describe_data` gave when the run was trained. Otherwise None."""
        self.loaded_from: Saved | None = None
        """After `load`, the checkpoint or export that was read."""

    # ---- What a program calls ----

    @explaining_arguments(advice_for_fit)
    def fit(self) -> dict[str, Any]:
        """Train, resuming from the newest checkpoint if `output` has one. Returns the content of summary.json.

        It raises `UsageError` for a setting or an input that cannot be used, and `DivergedError` if steps keep being
        skipped. After a stop signal it saves, and then raises `KeyboardInterrupt` or `SystemExit`.
        """
        return loop.fit(self)

    def evaluate(self, data: Any = None) -> dict[str, float]:
        """The metrics of every evaluation set, as val/top1, and those of the EMA, as val_ema/top1.

        Given a dataset or a DataLoader, its metrics instead, as eval/top1.
        """
        with self.__runtime.accelerator.as_current():
            return scoring.evaluate(self.__runtime, data)

    def predict(self, data: Any) -> Any:
        """What `predict_step` gives for each sample of a dataset or DataLoader, in the dataset's order, on the CPU."""
        with self.__runtime.accelerator.as_current():
            totals = scoring.totals(self.__runtime, lambda batch: as_rows(self.predict_step(batch)), data)
        return distributed.on_main(self.accelerator, partial(joined_outputs, totals))

    @classmethod
    def load(
        cls, source: str | os.PathLike[str], *, weights: str | None = None, val_data: Any = None, **settings: Any
    ) -> Self:
        """A run's best checkpoint, or the checkpoint or export named, in eval mode.

        `weights` is "model" or "ema", and by default whichever scored best. `settings` override the stored
        ones. A model that was passed as `model=`, or named as file.py:Class, must be given again, and so must a
        `collate_fn=` and a `loss_fn=`. It raises `UsageError` if the source is missing, is damaged or does not fit.
        """
        saved = find_saved(source, weights, download_folder(settings))
        model = settings.pop("model") if isinstance(settings.get("model"), nn.Module) else None
        functions = {name: settings.pop(name) for name in ("collate_fn", "loss_fn") if callable(settings.get(name))}
        config = saved.config(cls.Config, settings, has_model=model is not None)
        self = cls(config, model=model, val_data=val_data, **functions)
        self.__runtime.load(saved)
        for warning in saved.warnings:
            self.log.warning(warning)
        self.log.info(f"Loaded the {saved.label} weights of {saved.place}.")
        return self

    def export(self, folder: str | os.PathLike[str]) -> None:
        """After `load`, write the weights to a new folder: for timm if it can rebuild the model, else with JSON."""
        if self.loaded_from is None:
            raise UsageError("export is for a run that was loaded, as in Trainer.load(RUN).export(DIR).")
        with self.__runtime.accelerator.as_current(), self.__runtime.allowing_long_wait():
            models = self.models if self.loaded_from.is_export else self.export_models()
            check_names("export_models", models, nn.Module)
            self.log.info(write_export(self.accelerator, folder, *self.export_formats(models)))

    def explain(self, step: int | None = None) -> dict[str, Any]:
        """Go back to a step of the run, by default its first incident, and rank that step's samples by blame.

        This and the next three give what their commands' --json prints, and leave the Trainer and its run as they are.
        """
        return replay.explain(Instance(self, "explain"), self.__runtime.place, step, None, self.log.show)

    def bench(self, seconds: float = 3) -> list[dict[str, Any]]:
        """Time the loader, the step and both together, each for about so many seconds, and say what limits them."""
        return measure([Instance(self, "bench")], Plan(seconds))[0]

    def check(self) -> dict[str, Any]:
        """Train a few steps in several ways, in new processes, and say whether the task keeps the promises."""
        return check_task(Instance(self, "check"), SHORT_RUN)

    def lr_find(
        self, start_lr: float = 1e-7, end_lr: float = 10, steps: int = 100, plot: str | os.PathLike[str] | None = None
    ) -> dict[str, Any]:
        """Raise the learning rate step by step, and suggest one. `plot` is a PNG file to draw the losses in."""
        return find_rate(Instance(self, "lr_find"), start_lr, end_lr, steps, Path(plot) if plot else None)

    def samples_at(self, step: int) -> dict[str, list[int]]:
        """The indices in a step's global batch, by the stream's name. Steps count from 1, as in the log."""
        runtime = self.__runtime
        runtime.visits = runtime.visits or replay.visits_of(Instance(self, "samples_at"))
        return runtime.visits.samples_at(step)

    @classmethod
    def main(cls, arguments: Sequence[str] | None = None) -> None:
        """Train from a command line of `[RECIPE] [flags]`."""

        def train() -> None:
            recipe, flags = split_recipe(sys.argv[1:] if arguments is None else arguments)
            recipe, _ = inherit_from_fork(recipe, flags)
            task = cls(parse_config(cls.Config, recipe, flags, Path(sys.argv[0]).name))
            tune_allocator(task.device, task.config.memory_is_short)
            task.fit()

        run_command(train)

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
        first = next(iter(self.models))
        if self.__runtime.given.optimizer is None:
            return {name: self.optimizer(model) for name, model in learners.items()}
        given = self.__runtime.given.take_optimizer(self.model)
        held = {parameter for group in given.param_groups for parameter in group["params"]}
        others = {name: m for name, m in learners.items() if name != first and held.isdisjoint(m.parameters())}
        return {first: given} | {name: self.optimizer(model) for name, model in others.items()}

    def build_schedulers(self) -> dict[str, Scheduler]:
        """torch's or timm's, by the names in `self.optimizers`. An optimizer without one follows `lr_factor`."""
        name, optimizer = next(iter(self.optimizers.items()))
        given = self.__runtime.given
        return {} if given.scheduler is None else {name: given.take_scheduler(optimizer)}

    def compute_loss(self, batch: Any) -> Any:
        """One micro-batch's mean loss: a tensor, `(loss, values to log)`, or a `Loss` with a weight."""
        self.__runtime.default_loss_was_called = True
        if self.given_loss:
            return self.given_loss.loss(self.model, batch)
        return classification_loss(*classify(self.model, batch, self.progress.is_first_step), self.config)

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

    def start_evaluation(self, name: str) -> None:
        """Called before each pass of `eval_step` over a set, also before the short trials, in eval mode."""

    def eval_step(self, batch: Any) -> Mapping[str, Any]:
        """Sums over one batch, or `Rows`. By default a classifier's, or an overridden `compute_loss`'s."""
        if overrides(self, Trainer, "compute_loss"):
            return self.loss_sums(self.compute_loss(batch))
        if self.given_loss:
            return self.given_loss.sums(self.model, batch, self.loss_sums)
        return classification_sums(*classify(self.model, batch, check_values=True))

    def compute_metrics(self, totals: dict[str, Any]) -> Mapping[str, Any]:
        """Metrics from the whole set's totals, which include "samples". It runs on rank 0 alone."""
        metrics = self.given_loss.metrics(totals) if self.given_loss else mean_metrics(totals)
        return metrics | self.__runtime.models.evaluator.metric_objects.results()

    def predict_step(self, batch: Any) -> Any:
        """For `predict`: a tensor or list with an item for each sample, or a dict or tuple of those."""
        return call_model(self.model, batch)

    def end_evaluation(self) -> None:
        """Called in training when `self.progress` holds an evaluation's metrics, with the models in eval mode."""

    def describe_data(self) -> dict[str, Any]:
        """JSON facts that are stored with the run. If any but "path" changes, it is not resumed."""
        return {f"{name} samples": len(each.dataset) for name, each in self.loaders.items() if each.source.has_indices}

    def blocks_to_shard(self, model: nn.Module) -> list[nn.Module]:
        """With --shard, the parts of a model whose weights are gathered only while they are called."""
        return find_blocks(model, launcher_block_classes())

    def export_models(self) -> dict[str, nn.Module]:
        """What `export` writes, by name. Given the same structure, `load` must be able to call it too."""
        return self.models

    # ---- What a new kind of task may override, as ImageClassifier and TransformersTrainer do ----

    def find_data(self) -> None:
        """Called on every rank before anything is built, for work that they share, such as indexing a folder."""

    def prepare_models(self, models: dict[str, nn.Module]) -> None:
        """Called with what `build_models` gave, also if a subclass has replaced that."""

    def after_loading(self, data: dict[str, Any]) -> None:
        """Called when `load` or --initial-checkpoint has set the weights, with what their `describe_data` gave."""

    def loader_to_score(self, data: Any) -> Loader:
        """For `evaluate(data)`, `predict` and `test_data`. By default it loads as the first evaluation set does."""
        sets = self.__runtime.data
        like = next(iter(sets.evaluation.values()), None)
        patterns = [each for each in (like, *sets.training.values()) if each][:1]
        collate_fn = next((each.collate_fn for each in patterns), None)
        has_own_way = is_function(data) or getattr(data, "collate_fn", default_collate) is not default_collate
        if self.given_collate_fn or has_own_way or any(each.source.fetcher.batched_by for each in patterns):
            collate_fn = None
        size = None if isinstance(data, DataLoader) or not like else like.batch_size or like.sampled_batch_size
        options: dict[str, Any] = {"on_device": like.on_device if like else None, "batch_size": size}
        if like and isinstance(like.source, Drawn) and is_function(data):
            options["batches"] = like.source.batches
        elif any(isinstance(each.source, Contiguous) for each in patterns) and not is_function(data):
            options["contiguous"] = True
        return self.loader(data, collate_fn=collate_fn, **options)

    def describe_predictions(self, totals: dict[str, Any], loader: Loader) -> Any:
        """What `predictions` holds for a set, or None. Every rank calls it, and must get the same."""
        names = getattr(dataset_of(self.val_data), "classes", None) if Predictions.are_in(totals) else None
        return Predictions.of(totals, None if names is None else [str(name) for name in names], loader.dataset)

    def warnings_before_training(self) -> Iterator[str]:
        """Warnings about settings that the task's models or data leave without effect."""
        yield from ()

    def export_formats(self, models: dict[str, nn.Module]) -> list[Export]:
        """The formats that `export` tries in turn."""
        if self.__runtime.parallel.splits_weights:
            raise UsageError(
                "An export holds whole models. Load the run without --shard, in one process, to export it."
            )

        def load_again(export: Saved) -> dict[str, nn.Module]:
            config = export.config(self.Config, export.settings_to_give(self.config), has_model=False)
            loaded = type(self)(config, model=None, val_data=self.val_data)
            loaded.given_loss, loaded.given_collate_fn = self.given_loss, self.given_collate_fn
            runtime_of(loaded).load(export)
            return loaded.models

        assert self.loaded_from
        # Only rank 0 checks the export, and a task's `build_models` may wait for the other ranks.
        can_build = self.given_model is None and self.accelerator.num_processes == 1
        return [ModelsExport(models, self.loaded_from, load_again if can_build else None)]

    # ---- What a task may call ----

    def update(self, optimizers: str | Sequence[str], loss_fn: Callable[[Any], Any], batches: list[Any]) -> Tensor:
        """Step the named optimizers on `loss_fn`'s gradient over the global batch, and return the mean loss."""
        names: list[Any] = list(optimizers) if isinstance(optimizers, list | tuple) else [optimizers]
        return loop.update(self.__runtime.session_for("update").stage, names, loss_fn, batches)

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
        contiguous: bool = False,
        batches: int | None = None,
    ) -> Loader:
        """For `build_loaders`, from a dataset, an iterable, a DataLoader or a function of a micro-batch's size.

        Training draws samples by `weights` or a sampler. A DataLoader's or batch sampler's batch is one micro-batch.
        With `contiguous`, each row of a batch continues that row of the batch before. An evaluation draws `batches`
        from a function, by default 100. `repeats` uses each drawn sample so many times in a step. `batch_size` takes
        the place of the Config's, and `on_device` transforms a batch once it is on the device.
        """
        options: dict[str, Any] = {"collate_fn": collate_fn, "batch_sampler": batch_sampler}
        workers = self.config.workers or 0
        if isinstance(dataset, DataLoader):
            options = options_of(dataset, options)
            workers = dataset.num_workers if self.__runtime.given_settings["workers"] is None else workers
        if options["collate_fn"] is None and not (
            is_function(dataset) or isinstance(dataset_of(dataset), BatchDataset)
        ):
            options["collate_fn"] = self.given_collate_fn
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
            contiguous=contiguous,
            batches=batches,
            may_reside=not self.config.memory_is_short,
            **options,
        )
        self.__runtime.connect(loader)
        if self.accelerator.is_main_process:
            loader.warn = self.log.warning
        return loader

    def optimizer(self, trained: Any, **overrides: Any) -> Optimizer:
        """The Config's optimizer over a module or parameters, for `build_optimizers`."""
        self.__runtime.has_built_optimizer = True
        return create_optimizer(trained, self.config, self.device, **overrides)

    @torch.compiler.disable
    def measure(self, function: Callable[[Any], Any], batches: list[Any] | Loader) -> Any:
        """The exact mean of a tensor, or of a dict of them, over a step's batches or a whole loader.

        There are no gradients, and buffers are left alone. Within a step, each call draws the same dropout.
        """
        runtime = self.__runtime
        if isinstance(batches, Loader):
            with runtime.accelerator.as_current():
                return scoring.measure(runtime, function, batches)
        stage = runtime.session_for("measure on a step's batches").stage
        stage.updater.check_collective("self.measure")
        return runtime.models.evaluator.step_mean(function, stage.step.micro_batches(batches, "measure"))

    def totals_of(self, function: Callable[[Any], Any], data: Any) -> dict[str, Any]:
        """The sums and `Rows` that a function like `eval_step` gives over a dataset or a loader, on every rank."""
        with self.__runtime.accelerator.as_current():
            totals = scoring.totals(self.__runtime, function, data)
            return distributed.on_main(self.accelerator, lambda: totals)

    def loss_sums(self, loss: Any) -> dict[str, Any]:
        """In `eval_step`, a batch's mean loss in any of the forms of `compute_loss`, as sums."""
        return self.__runtime.models.evaluator.weighted_sums(as_loss(loss))

    @torch.compiler.disable
    def gather(self, rows: Any) -> Any:
        """Inside a loss: the rows of the whole global batch, with gradients, as a contrastive loss needs."""
        runtime = self.__runtime
        if runtime.models.evaluator.active:  # Ranks have unequal numbers of batches there, and would wait for ever.
            return rows
        stage = runtime.session_for("gather").stage
        stage.updater.check_gather(stage.streams.may_leave_ranks_empty)
        return distributed.gather(self.accelerator, rows)

    def schedule(self, step: int, total: int) -> float:
        """The Config's warm-up and decay at a step of `total`, as a share of the peak, for `lr_factor`."""
        return schedule_factor(self.config, step, total, self.progress.steps_per_epoch, self.progress.plateaus)

    def restore_best(self, phase: str) -> None:
        """Give `self.model` the weights, its own or its EMA's, that scored best in a phase, if any did."""
        if best := self.progress.best.get(phase):
            name = next(iter(self.models)) + ("_ema" if best["weights"] == "ema" else "")
            checkpoints = self.__runtime.run.checkpoints
            checkpoints.load(checkpoints.path(best["step"]), self.__runtime.stored_models.views({name: self.model}))

    def best_weights(self) -> AbstractContextManager[Saved]:
        """After `fit`, a block in which the models, `self.state` and `loaded_from` are as `load` would give them."""
        return self.__runtime.best_weights()

    def end_phase(self) -> None:
        """Make this step the phase's last. Call it on every rank."""
        self.progress.ended_early = True

    # ---- What a task may read ----

    @property
    @torch.compiler.disable
    def rng(self) -> torch.Generator:
        """A new generator that depends on the seed and step alone: equal for all ranks and micro-batches."""
        return torch.Generator().manual_seed(derive_seed(self.config.seed, "rng", self.progress.step))

    @property
    @torch.compiler.disable
    def carry(self) -> dict[str, Any]:
        """What the current micro-batch hands on to itself in the next step, such as a recurrent model's state.

        Its tensors come back detached. It is saved, and is empty at the start of an epoch and of an evaluation set.
        """
        carries = self.__runtime.carries
        return vars(self)["carry"] if "carry" in vars(self) and not carries.is_declared else carries.current

    @carry.setter
    @torch.compiler.disable
    def carry(self, value: Any) -> None:
        if RUNTIME in vars(self) and self.__runtime.carries.is_declared:
            self.__runtime.carries.assign(value)
        else:  # The task has an attribute of its own by this name.
            vars(self)["carry"] = value

    @property
    def models(self) -> dict[str, nn.Module]:
        """Unwrapped, and on the device. Reading them before `fit` builds them, and waits for no other rank."""
        return self.__runtime.models.by_name

    @models.setter
    def models(self, models: dict[str, nn.Module]) -> None:
        self.__runtime.models = Models(self.__runtime, models)

    @property
    def model(self) -> nn.Module:
        """The first of `models`."""
        return next(iter(self.models.values()))

    @property
    def ema(self) -> nn.Module | None:
        """With --model-ema and once training has begun, the averaged copy of `self.model`, in eval mode."""
        ema = self.__runtime.has_models and self.__runtime.models.ema
        return ema.module if ema else None

    @property
    def loaders(self) -> Loaders:
        """The training streams and the evaluation sets, by name."""
        return self.__runtime.data.training | self.__runtime.data.evaluation

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        """Those of the current phase, by name."""
        return self.__runtime.optimizers

    @property
    def phase(self) -> Phase:
        """The current one of `phases()`."""
        return self.phases()[self.progress.phase]

    @property
    def eval_set(self) -> str:
        """In `eval_step` and `compute_metrics`, the name that the metrics will go under, such as val_ema."""
        return self.__runtime.eval_set

    @property
    def predictions(self) -> Mapping[str, Predictions]:
        """After `evaluate`, what a classifier said of each set, by names such as val and val_ema."""
        return self.__runtime.predictions
