"""Habits from plain PyTorch, Lightning and Hugging Face that would go wrong here in silence."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.core.containers import named_leaves, sums_of_bits
from trainer.core.distributed import gather_objects
from trainer.core.errors import UsageError, flag
from trainer.core.introspection import Subclassing
from trainer.core.layout import Layout
from trainer.core.progress import Criterion, Phase
from trainer.core.settings.base import changed_from_default, setting_types, settings_with
from trainer.core.settings.config import OptimizerSettings, ScheduleSettings, TrainerSettings
from trainer.core.shards import is_sharded
from trainer.core.stateful import as_states, stateful_objects
from trainer.engine.batch_means import MeansCheck
from trainer.engine.compiling import uses_cuda_graphs
from trainer.engine.metric_objects import is_metric_object
from trainer.engine.models import LayerFlags
from trainer.engine.optimizers import SCHEDULE_ADVICE

Bypassed = dict[str, list[str]]
"""Settings that only our own code reads, under the way in which the task replaces that code."""

_MOST_TRIALS = 5  # of an `eval_step` whose results are still 0, and so could be sums or means
_MUTATORS = ("add", "add_batch", "append", "extend", "update")


class Pitfalls:
    """Gives each warning once, at the first moment when the problem can be known."""

    def __init__(
        self,
        accelerator: Accelerator,
        settings: TrainerSettings,
        given_settings: Mapping[str, Any],
        warn: Callable[[str], None],
    ) -> None:
        self._accelerator = accelerator
        self._settings = settings
        self._warn = warn
        self.given = changed_from_default(type(settings), given_settings)
        """The settings that the user has set."""
        if settings.fork:  # It inherits the rate that was filled in for its parent.
            self.given.discard("lr")
        self.problems: list[str] = []
        """The warnings about the task itself that have been given. `trainer check` fails on them."""
        self._checked_loaders: set[str] = set()
        self._trials_for_means: Counter[str] = Counter()
        self._has_drifted = False
        self._objects_in_state: set[str] = set()

    # ---- Before training ----

    def check_early_copies(self, models: Mapping[str, nn.Module], were_built_early: bool) -> None:
        """Call it before rank 0's weights are shared. A copy that another rank has made keeps that rank's weights."""
        accelerator = self._accelerator
        is_at_risk = any(gather_objects(accelerator, were_built_early and not accelerator.is_main_process))
        if is_at_risk and (name := first_drifted(accelerator, models, {})):
            self._warn(
                f"the model was read before training, while {name} still differed between the ranks. They now all get "
                "rank 0's weights, but a copy that you have made keeps its own. Seed torch before you build the model."
            )

    def check_layout(self, layout: Layout, is_new_run: bool) -> None:
        settings = self._settings
        if settings.bitwise and is_new_run and not settings.micro_batch_limit:
            self._warn(
                f"the number of ranks has decided that the batch is cut into {layout.micro_batches} micro-batch(es). "
                "For --bitwise to give these bits from a start on another number of ranks, give --micro-batch-size "
                f"{layout.largest(settings.batch_size)} with --batch-size {settings.batch_size}."
            )

    def check_settings(
        self, subclassing: Subclassing, bypassed: Bypassed, phases: list[Phase], has_metrics: bool
    ) -> None:
        self._report(*self._ignored(subclassing, bypassed))
        notes = [*self._settings.changed_without("eval_every lower_is_better", has_metrics, "something to evaluate on")]
        if all(phase.steps or phase.epochs for phase in phases):
            notes += self._ignored(subclassing, {"gives each phase a length": ["epochs", "steps"]})
        if uses_cuda_graphs(self._settings) and self._accelerator.device.type != "cuda":
            notes.append(f"--compile {self._settings.compile} records CUDA graphs on a GPU only, and here gives none.")
        wraps_loss = subclassing.overrides("compute_loss") and subclassing.reaches_base("compute_loss")
        if wraps_loss and has_metrics and not subclassing.defines("eval_step"):
            notes.append(
                "compute_loss is overridden, so evaluation reports that loss and no top-1. For top-1, override "
                "eval_step to return classification_sums(self.model(batch[0]), batch[1])."
            )
        for note in notes:
            self._warn(note)

    def check_criterion(self, criterion: Criterion) -> None:
        if criterion.is_guessed:
            self._warn(
                f"is a higher or a lower {criterion.metric} better? Its name does not say, so the highest is taken for "
                "the best. Give --lower-is-better=True or --lower-is-better=False."
            )

    def check_evaluation(self, batch_sizes: Iterable[int | None], uses_torchmetrics: bool) -> None:
        """`batch_sizes` are those of the evaluation sets' own DataLoaders."""
        asked = self._settings.validation_batch_size
        if "validation_batch_size" in self.given and any(size not in (None, asked) for size in batch_sizes):
            self._warn("--validation-batch-size has no effect on a DataLoader, whose own batches are used.")
        if uses_torchmetrics and self._settings.bitwise:
            self._warn("torchmetrics sums each rank's batches separately, so --bitwise does not hold for its values.")

    def check_optimizer_modes(self, optimizers: Collection[Any], models: Mapping[str, nn.Module]) -> None:
        """`optimizers` are those that are evaluated at other weights than they train."""
        layers = (layer for model in models.values() for layer in model.modules() if layer.training)
        if optimizers and any(getattr(layer, "track_running_stats", False) for layer in layers):
            self._warn(
                "the optimizer is evaluated at other weights than it trains, and BatchNorm's running statistics are "
                "those of the training weights. Evaluations may be poor until the two are close."
            )

    def note_objects_in_state(self, state: dict[str, Any]) -> None:
        """Call it when `self.state` holds what a resumed run's would, before the checkpoint is loaded into it."""
        for path in (path for path, item in stateful_objects(state, "self.state") if is_metric_object(item)):
            raise UsageError(
                f"{path} is a torchmetrics object, whose state differs between the ranks and would not be saved. Keep "
                "it in an attribute for evaluations, and log training metrics with self.meters.update."
            )
        self._objects_in_state = {path for path, _ in stateful_objects(state, "self.state")}

    def late_objects_in_state(self, state: dict[str, Any]) -> Iterator[str]:
        for path, _ in stateful_objects(state, "self.state"):
            if path not in self._objects_in_state:
                yield (
                    f"{path} has a state_dict, but is created too late for a resumed run to load it, so the run cannot "
                    "resume. Create it in __init__ or build_models."
                )

    def check_repeatable(self, name: str, same_batch_twice: Iterable[Any]) -> None:
        if name in self._checked_loaders:
            return
        self._checked_loaders.add(name)
        first, second = (
            {path: _digest(leaf) for path, leaf in named_leaves(batch, "batch")} for batch in same_batch_twice
        )
        if path := next((path for path in first | second if first.get(path) != second.get(path)), None):
            self._report(
                f"the {name} data is not repeatable: {path} differs between two loads of the same batch. So the run "
                "depends on its workers and ranks, and will not resume exactly. Draw from the global generators of "
                "torch, numpy or random, or from one that the dataset keeps; not from the clock, a counter or a new "
                "generator."
            )

    def sets_that_may_give_means(self, subclassing: Subclassing, names: Iterable[str], is_trial: bool) -> list[str]:
        """The evaluation sets for which it is still open whether `eval_step` returns sums.

        An `eval_step` that may accumulate state, as a metric object does, is checked only in the trial evaluation.
        """
        if not subclassing.overrides("eval_step"):
            return []
        keeps_state = subclassing.overrides("compute_metrics") or subclassing.mentions(*_MUTATORS, within=["eval_step"])
        return [name for name in names if self._trials_for_means[name] < _MOST_TRIALS and (is_trial or not keeps_state)]

    def report_means(self, name: str, outcome: MeansCheck) -> None:
        if outcome.problem and outcome.is_certain and not self._trials_for_means[name]:
            raise UsageError(outcome.problem)
        if outcome.problem:
            self._report(outcome.problem)
        self._trials_for_means[name] += _MOST_TRIALS if outcome.problem or outcome.is_certain else 1

    # ---- During training ----

    def check_modes(self, models: Mapping[str, nn.Module]) -> None:
        """Warn of models that learn in eval mode. Call it after a phase's first step, whose gradients show which do."""
        for path in _learning_in_eval_mode(models):
            message = (
                f"{path!r} is being trained, but is entirely in eval mode, as from_pretrained leaves a model: its "
                "dropout is off, and its BatchNorm statistics are fixed. Call .train() on it in build_models, and then "
                ".eval() on only those layers that you want to stay in eval mode."
            )
            if path in models:
                self._report(message)
            else:  # A part of a model is often kept so on purpose.
                self._warn(message)

    def check_before_saving(
        self,
        models: Mapping[str, nn.Module],
        state: dict[str, Any],
        flags: LayerFlags,
        optimizers: Mapping[str, Optimizer],
        step: int,
    ) -> None:
        if not self._has_drifted and (name := first_drifted(self._accelerator, models, state)):
            self._has_drifted = True
            self._warn(
                f"the ranks have drifted apart: {name} differs between them at step {step}, and only "
                "rank 0's is saved. Make each change on every rank, from what all of them share, such as the results "
                "of self.update and self.measure. `trainer check` finds the first difference."
            )
        self._report(*self.late_objects_in_state(state))
        if left_out := flags.newly_left_out(optimizers.values()):
            self._report(
                f"{left_out[0]}{' and others' if left_out[1:] else ''} was unfrozen after the optimizers were built, "
                "and is in none of them, so it is not trained. Unfreeze it in start_phase, or call add_param_group."
            )
        for name, model in models.items():
            if keys := model.state_dict().keys() ^ flags.built_keys[name]:
                self._report(
                    f"{name!r} has gained or lost {min(keys)} since it was built, so its checkpoints will not load. "
                    "Give the model all its parameters and buffers in build_models."
                )

    def check_sampler(self, name: str, changed_attribute: str | None) -> None:
        if changed_attribute:
            self._report(
                f"the {name} sampler's {changed_attribute} has been changed during the run, which has no effect: the "
                "Trainer reads a copy of it. Derive such changes from the epoch, in the sampler's set_epoch."
            )

    def _ignored(self, subclassing: Subclassing, bypassed: Bypassed) -> Iterator[str]:
        for reason, names in bypassed.items():
            for name in names:
                if name in self.given and not subclassing.may_read(name):
                    yield f"{flag(name)} has no effect, as the task {reason}."

    def _report(self, *problems: str) -> None:
        for problem in problems:
            if problem not in self.problems:
                self.problems.append(problem)
                self._warn(problem)


def bypassed_settings(
    subclassing: Subclassing,
    settings: TrainerSettings,
    optimizers: Mapping[str, Optimizer],
    built_an_optimizer: bool,
    phases: int,
    scheduled: Collection[str],
    has_loss_fn: bool,
) -> Bypassed:
    bypassed = {}
    # Another phase may build its optimizers in another way.
    may_build_one = phases > 1 and subclassing.mentions("self.optimizer", "build_optimizers")
    if not (built_an_optimizer or may_build_one):
        names = [*_not_in_optimizers(settings, optimizers), *settings_with(type(settings), "read_by_optimizer")]
        bypassed["builds its own optimizer. Use self.optimizer(model), or read the setting there"] = names
    schedule = [name for name in setting_types(ScheduleSettings) if name != "scheduler_interval"]
    if not subclassing.reaches_base("lr_factor") and not subclassing.mentions("self.schedule"):
        bypassed["overrides lr_factor. Use self.schedule(step, total) there"] = schedule
    if optimizers.keys() <= set(scheduled):
        bypassed["has a torch scheduler"] = schedule
    if not scheduled and phases == 1:
        bypassed["has no torch scheduler"] = ["scheduler_interval"]
    calls_the_loss = subclassing.reaches_base("train_step") or subclassing.mentions("self.compute_loss")
    if has_loss_fn or not (calls_the_loss and subclassing.reaches_base("compute_loss")):
        names = ["bce_loss", "bce_target_thresh", *settings_with(type(settings), "read_by_loss")]
        if not subclassing.holds(settings.smoothing, "label_smoothing", "smoothing"):
            names.append("smoothing")
        bypassed["has its own loss. Read the setting there"] = names
    return bypassed


def _not_in_optimizers(settings: OptimizerSettings, optimizers: Mapping[str, Optimizer]) -> list[str]:
    """The optimizer's settings, except those whose values the task's own optimizer also has."""
    groups = [group for optimizer in optimizers.values() for group in optimizer.param_groups]
    kinds = {type(optimizer).__name__.lower() for optimizer in optimizers.values()}
    in_use = {
        "opt": settings.opt.lower().replace("momentum", "sgd") in kinds,
        "lr": any(group["initial_lr"] == settings.lr for group in groups),
        "weight_decay": any(group.get("weight_decay") == settings.weight_decay for group in groups),
        "momentum": any(group.get("momentum") == settings.momentum for group in groups),
        "opt_kwargs": False,
        "layer_decay": False,
    }
    return [name for name, is_in_use in in_use.items() if not is_in_use]


def refuse_schedulers(
    optimizers: Mapping[str, Optimizer], attributes: Mapping[str, Any], subclassing: Subclassing
) -> None:
    """Most of torch's schedulers mark the optimizer. Any other is looked for among the task's `attributes`."""
    if subclassing.overrides("lr_factor"):  # which may be how the task reads its scheduler
        return
    held = list(attributes.values())
    held += [item for each in held if isinstance(each, dict) and len(each) < 100 for item in each.values()]
    held += [item for each in held if isinstance(each, list | tuple) and len(each) < 100 for item in each]
    schedulers = [each for each in held if any(name.endswith("Scheduler") for name in _class_names(each))]
    if subclassing.mentions("step_update", within=("train_step", "after_backward")):
        # timm's have no state, so one that is applied before the update works. The next step refuses any other use.
        schedulers = [each for each in schedulers if not hasattr(each, "step_update")]
    for name, optimizer in optimizers.items():
        is_scheduled = any(getattr(scheduler, "optimizer", None) is optimizer for scheduler in schedulers)
        if is_scheduled or hasattr(optimizer.step, "_wrapped_by_lr_sched"):
            raise UsageError(f"The optimizer {name!r} has a learning-rate scheduler. {SCHEDULE_ADVICE}")


def _class_names(value: Any) -> list[str]:
    return [cls.__name__ for cls in type(value).__mro__]


def _learning_in_eval_mode(models: Mapping[str, nn.Module]) -> Iterator[str]:
    """After a step, the paths of the largest modules that got gradients and are wholly in eval mode.

    A single layer, or a norm layer with its activation, is taken to have been switched on purpose.
    """

    def search(path: str, module: nn.Module, is_whole_model: bool) -> Iterator[str]:
        if any(layer.training for layer in module.modules()):
            for name, child in module.named_children():
                yield from search(f"{path}.{name}", child, is_whole_model=False)
            return
        parts = [module] if is_whole_model else module.children()
        if any(p.grad is not None for part in parts for p in part.parameters()):
            yield path

    for name, model in models.items():
        yield from search(name, model, is_whole_model=True)


def _digest(value: Any) -> Any:
    """None for what cannot be compared, such as an object that is new in each batch."""
    if isinstance(value, Tensor) and value.layout == torch.strided and not (value.is_nested or value.is_quantized):
        dense = torch.empty(value.shape, dtype=value.dtype, device="cpu").copy_(value.detach())
        value = dense.flatten().view(torch.uint8).numpy()
    if isinstance(value, np.ndarray) and value.dtype != object:
        return hashlib.blake2b(value.tobytes()).digest()
    is_comparable = isinstance(value, str | int | np.integer) or (isinstance(value, float) and not math.isnan(value))
    return value if is_comparable else None


def first_drifted(accelerator: Accelerator, models: Mapping[str, nn.Module], state: dict[str, Any]) -> str | None:
    """The name of a parameter, or of an entry of `self.state`, that differs between ranks. Every rank must call it."""
    if accelerator.num_processes == 1:
        return None
    values: dict[str, Any] = {path: p for name, model in models.items() for path, p in model.named_parameters(name)}
    values |= dict(named_leaves(as_states(state), "self.state"))
    values = {
        name: value for name, value in values.items() if not (is_sharded(value) or getattr(value, "is_meta", False))
    }
    tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
    checksums = {name: None if name in tensors else _comparable(value) for name, value in values.items()}
    checksums |= zip(tensors, sums_of_bits(list(tensors.values())), strict=True)
    first, *others = gather_objects(accelerator, checksums)
    return next((name for other in others for name in first | other if first.get(name) != other.get(name)), None)


def _comparable(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.tobytes()
    return sorted(map(repr, value)) if isinstance(value, set | frozenset) else repr(value)
