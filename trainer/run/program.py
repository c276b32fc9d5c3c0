"""What a checkpoint keeps of the program that trained it, and how a later start is compared with that.

Only behaviour is kept, so a comment or a renamed variable changes nothing. A difference counts only where nothing but
the program can explain it, because a job that is requeued on another machine must not be refused.
"""

import math
import platform
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib import metadata
from itertools import product, zip_longest
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from trainer.core.containers import named_leaves
from trainer.core.devices import describe_arithmetic
from trainer.libraries.torch_internals import BatchNorm, parts_of_scheduler

_OPTIONS = "lr", "initial_lr", "weight_decay", "momentum", "betas", "eps"
_WITHOUT_BEHAVIOUR = nn.Module, nn.Identity, nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList
# A model that was passed in is the same one when a notebook's cell is run again, though hooks may have changed it.
_AS_FIRST_SEEN: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()


def describe_environment(device: torch.device) -> dict[str, str]:
    """The kind of device, and the version of every library that has been imported."""
    modules = {name: module for name, module in sys.modules.copy().items() if "." not in name and name[:1] != "_"}
    versions = {name: getattr(module, "__dict__", {}).get("__version__") for name, module in modules.items()}
    own = next((found.version for found in metadata.distributions(name="accel-trainer")), None)
    versions |= {"Python": platform.python_version(), "accel-trainer": own}
    known = {f"the version of {name}": str(version) for name, version in versions.items() if isinstance(version, str)}
    return describe_arithmetic(device) | dict(sorted(known.items()))


def first_difference(before: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    """Among the facts that both have. A library that only one start has imported is no difference."""
    name = next((name for name in now if before.get(name, now[name]) != now[name]), None)
    return name and f"{name} was {before[name]} and is now {now[name]}"


# ---- Layers ----


def describe_layers(models: Mapping[str, nn.Module], is_new_run: bool) -> dict[str, str]:
    """The type and settings of each of torch's layers, with the paths that have them. A class of yours has no entry."""
    paths: dict[str, list[str]] = {}
    for name, model in models.items():
        for path, layer in model.named_modules(prefix=name):
            if description := _describe_layer(layer):
                if is_new_run or layer not in _AS_FIRST_SEEN:
                    _AS_FIRST_SEEN[layer] = description
                paths.setdefault(_AS_FIRST_SEEN[layer], []).append(path)
    return {description: " ".join(each) for description, each in paths.items()}


def _describe_layer(layer: nn.Module) -> str | None:
    kind = next(each for each in type(layer).__mro__ if each.__module__.startswith("torch.nn.modules."))
    if kind in _WITHOUT_BEHAVIOUR:
        return None
    values = {name: getattr(layer, name, None) for name in getattr(kind, "__constants__", ()) if name != "inplace"}
    settings = [f"{name}={value}" for name, value in values.items() if isinstance(value, int | float | str | tuple)]
    # A script may convert to SyncBatchNorm only when it has several ranks.
    return f"{'BatchNorm' if isinstance(layer, BatchNorm) else kind.__name__}({', '.join(settings)})"


def replaced_layers(before: Mapping[str, str], now: Mapping[str, str]) -> dict[str, list[str]]:
    """The first layer that has another type or setting in the same place, unless the layers have only changed names."""
    old, new = ({path: kind for kind, paths in each.items() for path in paths.split()} for each in (before, now))
    changed = [path for path in new if old.get(path, new[path]) != new[path]]
    is_replaced = _count(before) - _count(now) and _count(now) - _count(before)
    return {f"the layer {path}": [old[path], new[path]] for path in changed[:1] if is_replaced}


def other_layers(before: Mapping[str, str], now: Mapping[str, str]) -> dict[str, list[int]]:
    """The first kind of layer of which there are more or fewer. A function may stand in for one, as F.relu does."""
    old, new = _count(before), _count(now)
    return {f"the number of layers {kind}": [old[kind], new[kind]] for kind in [*(old - new), *(new - old)][:1]}


def _count(layers: Mapping[str, str]) -> Counter[str]:
    return Counter({kind: len(paths.split()) for kind, paths in layers.items()})


# ---- The step that follows a checkpoint ----


class Update(NamedTuple):
    """What one update of that step gave. None stands for a number that is not finite."""

    losses: Sequence[float | None]
    """Of each micro-batch of all ranks, in order."""
    weights: Sequence[float | None]
    gradient_norm: float | None = None


def describe_optimizers(optimizers: Mapping[str, Optimizer], schedulers: Mapping[str, object]) -> dict[str, float]:
    """The options with which a step begins, and some values that a schedule's function has had until then."""
    facts = {}
    for name, optimizer in optimizers.items():
        for number, group in enumerate(optimizer.param_groups):
            for path, value in named_leaves({key: group.get(key) for key in _OPTIONS}, ""):
                if isinstance(value, int | float | Tensor):
                    option = path.replace("['", "").replace("']", "")
                    facts[f"the {option} of group {number} of the optimizer {name!r}"] = float(value)
    for name, scheduler in schedulers.items():
        for place, part in enumerate(parts_of_scheduler(scheduler) if isinstance(scheduler, LRScheduler) else ()):
            steps = sorted({max(0, part.last_epoch) * share // 8 for share in range(1, 9)})
            for (number, function), step in product(enumerate(getattr(part, "lr_lambdas", ())), steps):
                with suppress(Exception):  # MultiplicativeLR's may have no value for step 0.
                    facts[f"the scheduler {name!r}, in function {place + number} at {step},"] = float(function(step))
    return {name: float(f"{value:.9g}") for name, value in facts.items() if math.isfinite(value)}


def differences_of_steps(
    before: list[Update], now: list[Update], tolerance: float, floor: float = 0
) -> Iterator[tuple[str, list[Any]]]:
    """Each quantity that differs by more than that share of its size or of `floor`, with both its values."""

    def differs(old: float | None, new: float | None) -> bool:
        if old is None or new is None:
            return old is not new
        return not math.isclose(old, new, rel_tol=tolerance, abs_tol=tolerance * floor)

    if len(before) != len(now):
        yield "the number of updates", [len(before), len(now)]
    for number, (old, new) in enumerate(zip(before, now, strict=False), 1):
        pairs = {
            "loss": zip_longest(old.losses, new.losses),
            "loss's weight": zip_longest(old.weights, new.weights),
            "gradient's norm": [(old.gradient_norm, new.gradient_norm)],
        }
        for name, values in pairs.items():
            for pair in (pair for pair in values if differs(*pair)):
                rounded = [value and float(f"{value:.7g}") for value in pair]
                yield f"the {name}{f' of update {number}' if len(before) > 1 else ''}", rounded
