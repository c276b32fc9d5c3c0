"""Habits from plain PyTorch, Lightning and Hugging Face that would go wrong here in silence, found before training."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.containers import named_leaves
from trainer.data.loader import Loader
from trainer.data.plan import Job
from trainer.errors import UsageError, blame_size
from trainer.introspection import Subclassing
from trainer.optim import SCHEDULE_ADVICE
from trainer.seeding import keep_generators
from trainer.settings.config import OptimizerSettings


def not_in_optimizers(settings: OptimizerSettings, optimizers: Mapping[str, Optimizer]) -> list[str]:
    """The optimizer's settings, but for those whose values a script has also handed to an optimizer of its own."""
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


def learning_in_eval_mode(models: Mapping[str, nn.Module]) -> Iterator[str]:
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


def unrepeatable(name: str, loader: Loader, job: Job) -> Iterator[str]:
    """Load one batch twice, and give a warning if it differs."""
    if not loader.runs_user_code:
        return
    with keep_generators(loader.device), blame_size("a batch", len(job.indices), "--micro-batch-size"):
        first, second = (
            {path: _digest(leaf) for path, leaf in named_leaves(fetched.batch, "batch")}
            for fetched in loader.load([job, job], trial=True)
        )
    for path in [path for path in first | second if first.get(path) != second.get(path)][:1]:
        yield (
            f"the {name} data is not repeatable: {path} differs between two loads of the same batch. So the run "
            "depends on its workers and ranks, and will not resume exactly. Draw from the global generators of torch, "
            "numpy or random, or from one that the dataset keeps; not from the clock, a counter or a new generator."
        )


def _digest(value: Any) -> Any:
    """None for what cannot be compared, such as an object that is new in each batch."""
    if isinstance(value, Tensor) and value.layout == torch.strided and not (value.is_nested or value.is_quantized):
        dense = torch.empty(value.shape, dtype=value.dtype, device="cpu").copy_(value.detach())
        value = dense.flatten().view(torch.uint8).numpy()
    if isinstance(value, np.ndarray) and value.dtype != object:
        return hashlib.blake2b(value.tobytes()).digest()
    is_comparable = isinstance(value, str | int | np.integer) or (isinstance(value, float) and not math.isnan(value))
    return value if is_comparable else None
