"""Building timm's optimizers, fused where torch can, and the checks of those that a task has built."""

import copy
from collections.abc import Collection, Iterable, Mapping
from operator import methodcaller
from typing import Any

import timm.optim
import torch
from torch import Tensor, nn
from torch.optim import LBFGS, SGD, Adam, AdamW, Optimizer

from trainer.core.containers import named_leaves
from trainer.core.errors import UsageError, check_names, suggestion
from trainer.core.shards import is_sharded
from trainer.settings.base import FOR_OPTIMIZER
from trainer.settings.config import OptimizerSettings

FUSABLE = (SGD, Adam, AdamW)
_IS_FUSED = methodcaller("get", "fused")
_SHARDABLE = "SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "RMSpropTF", "Adadelta", "Adagrad", "Lion"


def create_optimizer(
    trained: nn.Module | Iterable[Any], settings: OptimizerSettings, device: torch.device, **overrides: Any
) -> Optimizer:
    settings.mark_used(FOR_OPTIMIZER)
    options = {"opt": settings.opt, "lr": settings.peak_lr, "weight_decay": settings.weight_decay}
    options |= {"momentum": settings.momentum, **settings.opt_kwargs, **overrides}
    if settings.layer_decay is not None:
        options.setdefault("layer_decay", settings.layer_decay)
    if options.get("layer_decay") is not None and not hasattr(trained, "group_matcher"):
        raise UsageError("--layer-decay needs a model that groups its layers with group_matcher(), as timm's do.")
    name = str(options["opt"]).lower()
    if name == "sgd" and not options["momentum"]:  # timm's sgd is Nesterov's, which needs a momentum.
        options["opt"] = "momentum"
    base = name.removeprefix("lookahead_")
    known = timm.optim.list_optimizers()
    if base not in known:
        hint = suggestion(base, map(str, known)) or " In Python, any other can be passed as optimizer=."
        raise UsageError(f"--opt is {name}, which timm does not have.{hint}")
    if timm.optim.get_optimizer_info(base).second_order:
        raise UsageError(f"--opt {name} needs second derivatives, which cannot be accumulated or shared by ranks.")
    try:
        fusable = name == base and timm.optim.get_optimizer_class(base, bind_defaults=False) in FUSABLE
        trained = trained if isinstance(trained, nn.Module) else _listed(trained)
        fusable = fusable and not any(map(torch.is_complex, _parameters(trained)))
        if fusable and device.type != "mps" and not options.keys() & {"foreach", "dampening", "differentiable"}:
            options.setdefault("fused", True)
        return timm.optim.create_optimizer_v2(trained, **options)  # type: ignore[arg-type]
    except (AssertionError, ImportError, TypeError, ValueError) as error:
        raise UsageError(f"--opt {name} cannot be built: {error}") from error


def check_optimizers(optimizers: Any, models: Mapping[str, nn.Module]) -> None:
    check_names("build_optimizers", optimizers, Optimizer)
    saved = {id(parameter) for model in models.values() for parameter in model.parameters()}
    for name, optimizer in optimizers.items():
        for stray in (p for group in optimizer.param_groups for p in group["params"] if id(p) not in saved):
            raise UsageError(
                f"The optimizer {name!r} trains a tensor of shape {tuple(stray.shape)} that is in no model, so it "
                "would never be saved. Put it in a module that build_models returns, such as an nn.ParameterDict."
            )
        if any(is_sharded(p) for group in optimizer.param_groups for p in group["params"]):
            kind = type(optimizer)
            if kind.__name__ not in _SHARDABLE or not kind.__module__.startswith(("torch.optim", "timm.optim")):
                raise UsageError(
                    f"--shard cannot be used with {kind.__name__}, which is not known to work on a part of each "
                    f"weight. Use one of {', '.join(_SHARDABLE)}."
                )


def settings_in_use(settings: OptimizerSettings, optimizers: Collection[Optimizer]) -> set[str]:
    """Those whose values the optimizers have, as when a script has built its own from the Config."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    kinds = {type(optimizer).__name__.lower() for optimizer in optimizers}
    values = {name: getattr(settings, name) for name in ("lr", "weight_decay", "momentum")}
    names = {name for name, value in values.items() if any(value in _values_of(group, name) for group in groups)}
    options = {
        key: [value, tuple(value)] if isinstance(value, list) else [value] for key, value in settings.opt_kwargs.items()
    }
    if all(any(group.get(key) in spellings for group in groups) for key, spellings in options.items()):
        names.add("opt_kwargs")
    kind = {"momentum": "sgd", "nesterov": "sgd"}.get(settings.opt.lower(), settings.opt.lower())
    return names | ({"opt"} if kind in kinds else set())


def _values_of(group: Mapping[str, Any], setting: str) -> list[Any]:
    keys = {"lr": ("initial_lr", "max_lr"), "momentum": ("momentum", "max_momentum")}.get(setting, (setting,))
    first_beta = list(group.get("betas", ()))[:1] if setting == "momentum" else []
    return [group[key] for key in keys if group.get(key) is not None] + first_beta


def settings_of(optimizers: Collection[Optimizer]) -> dict[str, Any]:
    """What a task's own optimizers have, in the Config's words. Of several groups' values, it is the highest."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    found: dict[str, Any] = {"opt": "+".join(dict.fromkeys(type(each).__name__.lower() for each in optimizers))}
    for name in "lr", "weight_decay", "momentum":
        if values := [float(value) for group in groups for value in _values_of(group, name)]:
            found[name] = max(values)
    return found


def _listed(trained: Iterable[Any]) -> list[Any]:
    """Parameters or groups of them, without any generator that could be read only once."""

    def listed(group: dict[str, Any]) -> dict[str, Any]:
        return group if isinstance(group["params"], Tensor) else group | {"params": list(group["params"])}

    return [listed(each) if isinstance(each, dict) else each for each in trained]


def _parameters(trained: nn.Module | list[Any]) -> Iterable[Tensor]:
    if isinstance(trained, nn.Module):
        return trained.parameters()
    return (leaf for _, leaf in named_leaves(trained, "") if isinstance(leaf, Tensor))


def is_fused(optimizer: Optimizer) -> bool:
    return type(optimizer) in FUSABLE and all(map(_IS_FUSED, optimizer.param_groups))


def prepare_optimizer(optimizer: Optimizer) -> None:
    """Prepare any optimizer, ours or a task's own, for schedules and skipped steps."""
    may_view = isinstance(optimizer, LBFGS) or not type(optimizer).__module__.startswith("torch.optim")
    for group in optimizer.param_groups:
        group.setdefault("initial_lr", copy.copy(group["lr"]))
        for parameter in group["params"]:
            # L-BFGS and optimizers from outside torch may `view` a weight, which fails on a channels-last one.
            # The convolutions still follow their channels-last inputs.
            if may_view and not parameter.is_contiguous():
                parameter.data = parameter.data.contiguous()
            # Fused SGD would allocate this uninitialised, and then read it if its first step were skipped.
            if type(optimizer) is SGD and is_fused(optimizer) and group["momentum"]:
                optimizer.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))
