"""Habits from plain PyTorch, Lightning and Hugging Face that would go wrong here in silence."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.core.containers import named_leaves, sums_of_bits
from trainer.core.distributed import gather_objects
from trainer.core.errors import UsageError
from trainer.core.seeding import keep_generators
from trainer.core.shards import is_sharded
from trainer.core.stateful import as_states, stateful_objects
from trainer.data.loader import Loader
from trainer.data.order import Job
from trainer.data.sources.drawn import TAKES_A_SIZE
from trainer.evaluation.batch_means import MeansCheck
from trainer.evaluation.metric_objects import is_metric_object
from trainer.models.preparing import LayerFlags

_MOST_TRIALS = 5  # of an `eval_step` whose results are still 0, and so could be sums or means


class Pitfalls:
    """Stops a run whose result would be wrong, as soon as that can be known. What may be meant gets one warning."""

    def __init__(self, accelerator: Accelerator, warn: Callable[[str], None], stops: bool) -> None:
        self._accelerator = accelerator
        self._warn = warn
        self._stops = stops
        self._warned: set[str] = set()
        self.problems: list[str] = []
        """What has been found wrong with the task. `trainer check` fails on them."""
        self._checked_loaders: WeakSet[Loader] = WeakSet()
        self._trials_for_means: Counter[str] = Counter()
        self._objects_in_state: set[str] = set()

    # ---- Before training ----

    def check_early_copies(self, models: Mapping[str, nn.Module], were_built_early: bool) -> None:
        """Call it before rank 0's weights are shared. A copy that another rank has made keeps that rank's weights."""
        accelerator = self._accelerator
        is_at_risk = any(gather_objects(accelerator, were_built_early and not accelerator.is_main_process))
        if is_at_risk and (name := first_drifted(accelerator, models, {})):
            self.warn_once(
                f"the model was read before training, while {name} still differed between the ranks. They now all get "
                "rank 0's weights, but a copy that you have made keeps its own. Seed torch before you build the model."
            )

    def check_optimizer_modes(self, optimizers: Collection[Optimizer], models: Mapping[str, nn.Module]) -> None:
        """`optimizers` are those that are evaluated at other weights than they train."""
        layers = (layer for model in models.values() for layer in model.modules() if layer.training)
        if optimizers and any(getattr(layer, "track_running_stats", False) for layer in layers):
            self.warn_once(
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

    def refuse_late_objects_in_state(self, state: dict[str, Any]) -> None:
        for path, _ in stateful_objects(state, "self.state"):
            if path not in self._objects_in_state:
                self.refuse(
                    f"{path} has a state_dict, but is created too late for a resumed run to load it. Create it in "
                    "__init__ or build_models."
                )

    def check_repeatable(self, name: str, loader: Loader, job: Job, is_evaluated: bool) -> None:
        if loader in self._checked_loaders:
            return
        self._checked_loaders.add(loader)
        if loader.source.is_drawn and _ignores_size(loader, job):
            self._checked_loaders.remove(loader)
            raise UsageError(f"The {name} function gives a batch of one shape, whatever its argument. {TAKES_A_SIZE}")
        same_batch_twice = loader.load_twice(job)
        first, second = (
            {path: _digest(leaf) for path, leaf in named_leaves(batch, "batch")} for batch in same_batch_twice
        )
        path = next((path for path in first | second if first.get(path) != second.get(path)), None)
        if loader.source.is_drawn and not is_evaluated:
            own, *others = gather_objects(self._accelerator, path and first)
            if own and own in others:
                self._checked_loaders.remove(loader)
                raise UsageError(
                    f"The {name} function goes through its data by itself, and gives every rank the same batches. "
                    "Draw the samples at random, or give the data as a dataset, which the ranks share out."
                )
        if path:
            finding = f"{name} data is not repeatable: {path} differs between two loads of the same batch."
            remedy = (
                "Draw from the global generators of torch, numpy or random, or from one that the dataset keeps; not "
                "from the clock, a counter or a new generator."
            )
            if loader.source.is_drawn:
                remedy += " A function may keep its position in self.carry."
            if is_evaluated:
                self._checked_loaders.remove(loader)
                self.refuse(f"The {finding} The saved weights would not give the figure that is logged. {remedy}")
            else:
                effect = "So the run depends on its workers and ranks, and will not resume bit for bit."
                self.report(f"the {finding} {effect} {remedy}")

    def may_give_means(self, eval_set: str) -> bool:
        """Whether it is still open if `eval_step` returns sums."""
        return self._trials_for_means[eval_set] < _MOST_TRIALS

    def report_means(self, eval_set: str, outcome: MeansCheck) -> None:
        if outcome.problem and outcome.is_certain:
            raise UsageError(outcome.problem)
        if outcome.problem:
            self.report(outcome.problem)
        self._trials_for_means[eval_set] += _MOST_TRIALS if outcome.problem or outcome.is_certain else 1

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
                self.report(message)
            else:  # A part of a model is often kept so on purpose.
                self.warn_once(message)

    def check_ranks_agree(self, models: Mapping[str, nn.Module], state: dict[str, Any], step: int) -> None:
        if name := first_drifted(self._accelerator, models, state):
            self.refuse(
                f"The ranks have drifted apart: {name} differs between them at step {step}, which is not saved. Make "
                "each change on every rank, from what all of them share, such as the results of self.update and "
                "self.measure. `trainer check` finds the first difference.",
                key="drift",
            )

    def check_models(
        self, models: Mapping[str, nn.Module], flags: LayerFlags, optimizers: Mapping[str, Optimizer]
    ) -> None:
        if left_out := flags.left_out(optimizers.values()):
            self.refuse(
                f"{left_out[0]}{' and others' if left_out[1:] else ''} was unfrozen after the optimizers were built, "
                "and is in none of them, so it is not trained. Unfreeze it in start_phase, or call add_param_group."
            )
        for name, model in models.items():
            if keys := model.state_dict().keys() ^ flags.built_keys[name]:
                self.refuse(
                    f"{name!r} has gained or lost {min(keys)} since it was built, so its checkpoints would not load. "
                    "Give the model all its parameters and buffers in build_models."
                )

    def check_sampler(self, name: str, changed_attribute: str | None) -> None:
        if changed_attribute:
            self.refuse(
                f"The {name} sampler's {changed_attribute} has been changed during the run, which has no effect: the "
                "Trainer reads a copy of it. Derive such changes from the epoch, in the sampler's set_epoch."
            )

    def refuse(self, problem: str, key: str | None = None) -> None:
        """Every rank must have found it. The checkpoints that are there stay as they are."""
        if self._stops:
            raise UsageError(problem)
        self.report(problem, key)

    def report(self, problem: str, key: str | None = None) -> None:
        if self.warn_once(problem, key):
            self.problems.append(problem)

    def warn_once(self, warning: str, key: str | None = None) -> bool:
        """Warnings with one `key` count as the same. Returns whether this is the first."""
        is_new = (key or warning) not in self._warned
        if is_new:
            self._warned.add(key or warning)
            self._warn(warning)
        return is_new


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


def _ignores_size(loader: Loader, job: Job) -> bool:
    """nanoGPT's get_batch(split) would take the size for the name of a split, and give the validation data."""

    def shapes_for(indices: list[int]) -> dict[str, Any]:
        with keep_generators(loader.device):
            (fetched,) = loader.load([job._replace(indices=indices)], trial=True)
        return {path: getattr(leaf, "shape", None) for path, leaf in named_leaves(fetched.batch, "")}

    asked = shapes_for(job.indices)
    try:
        doubled = shapes_for(2 * job.indices)
    except Exception:  # It depends on the size, then.
        return False
    return any(asked.values()) and asked == doubled
