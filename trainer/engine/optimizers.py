"""timm's optimizers, fused where torch can, and learning rates as a function of the step."""

import copy
import inspect
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal

import timm.optim
import torch
from torch import Tensor, nn
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer, SparseAdam
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from trainer.core.containers import named_leaves
from trainer.core.devices import is_asynchronous
from trainer.core.errors import UsageError, check_names, suggestion
from trainer.core.progress import warmup_length
from trainer.core.settings.base import FOR_OPTIMIZER, FOR_SCHEDULE
from trainer.core.settings.config import OptimizerSettings, TrainerSettings
from trainer.core.shards import is_sharded
from trainer.engine.rollback import Rollback, can_roll_back

_FUSABLE = (SGD, Adam, AdamW)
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
        raise UsageError(f"--opt is {name}, which timm does not have.{suggestion(base, map(str, known))}")
    if timm.optim.get_optimizer_info(base).second_order:
        raise UsageError(f"--opt {name} needs second derivatives, which cannot be accumulated or shared by ranks.")
    try:
        fusable = name == base and timm.optim.get_optimizer_class(base, bind_defaults=False) in _FUSABLE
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
    keys = {"lr": "initial_lr", "weight_decay": "weight_decay", "momentum": "momentum"}
    names = {name for name, key in keys.items() if any(group.get(key) == getattr(settings, name) for group in groups)}
    return names | ({"opt"} if settings.opt.lower().replace("momentum", "sgd") in kinds else set())


def refuse_scheduler(name: str, optimizer: Optimizer) -> None:
    """Most of torch's schedulers mark their optimizer. `LearningRates` notices any other when it changes a rate."""
    if hasattr(optimizer.step, "_wrapped_by_lr_sched"):
        raise UsageError(f"The optimizer {name!r} has a learning-rate scheduler. {SCHEDULE_ADVICE}")


def refuse_closure(optimizer: Optimizer) -> None:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if (closure and closure.default is closure.empty) or hasattr(optimizer, "second_step"):
        raise UsageError(
            f"{type(optimizer).__name__} needs a closure, to compute the loss several times in a step, and the Trainer "
            "computes it once. Choose another optimizer."
        )


def _listed(trained: Iterable[Any]) -> list[Any]:
    """Parameters or groups of them, without any generator that could be read only once."""

    def listed(group: dict[str, Any]) -> dict[str, Any]:
        return group if isinstance(group["params"], Tensor) else group | {"params": list(group["params"])}

    return [listed(each) if isinstance(each, dict) else each for each in trained]


def _parameters(trained: nn.Module | list[Any]) -> Iterable[Tensor]:
    if isinstance(trained, nn.Module):
        return trained.parameters()
    return (leaf for _, leaf in named_leaves(trained, "") if isinstance(leaf, Tensor))


def takes_sparse_gradients(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """Most of torch's and timm's optimizers need dense gradients. Any other gets what plain PyTorch would give it."""
    if isinstance(optimizer, SGD | Adagrad):
        return not group.get("fused") and not group["weight_decay"]
    is_from_library = type(optimizer).__module__.startswith(("torch.", "timm."))
    return isinstance(optimizer, SparseAdam) or not (is_from_library or isinstance(optimizer, Adam))


def is_fused(optimizer: Optimizer) -> bool:
    return type(optimizer) in _FUSABLE and all(group.get("fused") for group in optimizer.param_groups)


def draws_nothing(optimizer: Optimizer) -> bool:
    """Whether a step is known to use no random numbers. Kron's does, and so may a hook that adds noise."""
    return type(optimizer) in _FUSABLE and not _count_step_hooks(optimizer)


def _count_step_hooks(optimizer: Optimizer) -> int:
    own = len(optimizer._optimizer_step_pre_hooks) + len(optimizer._optimizer_step_post_hooks)
    is_patched = "step" in vars(optimizer) and not hasattr(optimizer.step, "_wrapped_by_lr_sched")
    return own + len(_global_optimizer_pre_hooks) + len(_global_optimizer_post_hooks) + is_patched


def prepare_optimizer(optimizer: Optimizer) -> None:
    """Prepare any optimizer, ours or a task's own, for schedules and skipped steps."""
    for group in optimizer.param_groups:
        group.setdefault("initial_lr", copy.copy(group["lr"]))
        for parameter in group["params"]:
            # Optimizers from outside torch may `view` a weight, which fails on a channels-last one.
            # The convolutions still follow their channels-last inputs.
            if not type(optimizer).__module__.startswith("torch.optim") and not parameter.is_contiguous():
                parameter.data = parameter.data.contiguous()
            # Fused SGD would allocate this uninitialised, and then read it if its first step were skipped.
            if type(optimizer) is SGD and is_fused(optimizer) and group["momentum"]:
                optimizer.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))


class SkippableStep:
    """Steps one optimizer unless a flag is false. Where it can, it leaves a flag that is a tensor to the device."""

    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        refuse_closure(optimizer)
        self._optimizer = optimizer
        self._rollback = Rollback(optimizer) if is_asynchronous(device) and can_roll_back(optimizer) else None

    def __call__(self, ok: Tensor | bool) -> None:
        optimizer = self._optimizer
        if ok is True:
            optimizer.step()
        elif is_fused(optimizer):
            optimizer.found_inf = (~torch.as_tensor(ok)).float()  # type: ignore[attr-defined]
            optimizer.step()
            del optimizer.found_inf  # type: ignore[attr-defined]
        elif isinstance(ok, Tensor) and self._rollback and _count_step_hooks(optimizer) == 1:
            # That one hook is the rollback's own. A user's would see the weights before they are put back.
            self._rollback.step_if(ok)
        elif ok:
            optimizer.step()


SCHEDULE_ADVICE = (
    "The Trainer sets the learning rate before every step, and would overwrite that. Return a torch scheduler from "
    "build_schedulers, and leave stepping it to the Trainer; or use --sched, or override lr_factor."
)


class LearningRates:
    """Sets one optimizer's rates before each step, and refuses to overwrite those that a scheduler or hook has set."""

    def __init__(self, name: str, optimizer: Optimizer) -> None:
        self._name = name
        self._optimizer = optimizer
        self._as_set: list[float] = []
        self._as_used: list[float] = []
        self._peaks: list[float] = []
        self._has_stepped = False
        prepare_optimizer(optimizer)
        self._groups = len(optimizer.param_groups)

    @property
    def highest(self) -> float:
        """The highest rate that the last step used."""
        return float(
            max(rate or 0 for rate in self._as_used or [group["lr"] for group in self._optimizer.param_groups])
        )

    def set(self, factor: float) -> None:
        """Give every group `factor` times its own peak."""
        groups = self._optimizer.param_groups
        if len(groups) != self._groups:  # A hook has added one.
            prepare_optimizer(self._optimizer)
            self._groups = len(groups)
        if groups[0]["initial_lr"] is None:  # It chooses its own rate, as the Adafactor of transformers does.
            if factor != 1:
                raise UsageError(f"The optimizer {self._name!r} has lr=None, so it cannot follow --sched. Give it one.")
            return
        # timm's layer decay only leaves an `lr_scale` for the schedule to apply.
        rates = [group["initial_lr"] * group.get("lr_scale", 1.0) * factor for group in groups]
        if self._has_stepped:
            self._refuse_changes(rates)
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate
        self._as_set = self._as_used = rates
        self._peaks = [group["initial_lr"] for group in groups]
        self._has_stepped = False

    def _refuse_changes(self, rates: list[float]) -> None:
        """A task that has also changed a group's `initial_lr` has rescaled its schedule, which is honoured."""
        groups = self._optimizer.param_groups
        for group, rate, as_set, as_used, peak in zip(
            groups, rates, self._as_set, self._as_used, self._peaks, strict=False
        ):
            found = group["lr"]
            if (
                found is as_used
                or found in (as_set, as_used)
                or math.isclose(found, rate)
                or group["initial_lr"] != peak
            ):
                continue
            raise UsageError(
                f"The learning rate of the optimizer {self._name!r} was changed to {float(found):g} after its step, "
                f"by a scheduler or a hook. {SCHEDULE_ADVICE}"
            )

    def note_step(self) -> None:
        """A task may set another rate between `set` and the step, and then that one is used and logged."""
        self._as_used = [group["lr"] for group in self._optimizer.param_groups]
        self._has_stepped = True


def schedule_factor(settings: TrainerSettings, step: int, total: int, steps_per_epoch: int, plateaus: int = 0) -> float:
    """The share of the peak rate that a step uses, counted from 0 of `total`."""
    settings.mark_used(FOR_SCHEDULE)
    peak = (settings.lr or 1.0) if settings.warmup_lr or settings.min_lr else 1.0
    first = settings.warmup_lr / peak
    floor = settings.min_lr / peak
    warmup = warmup_length(settings, steps_per_epoch)
    if settings.sched == "onecycle":  # Unless the settings say otherwise, this is OneCycleLR with its defaults.
        first, top = first or 1 / 25, warmup or 0.3 * total - 1
        if step < top:
            return 1 + (first - 1) * fade(step, 0, top, "cosine")
        floor = floor or first / 1e4
        return floor + (1 - floor) * fade(step, top, total - 1, "cosine")
    if step < warmup:
        return first + (1 - first) * step / warmup
    if settings.sched in ("cosine", "linear"):  # It begins where the warm-up ends; timm's by default jumps down there.
        return floor + (1 - floor) * fade(step, warmup, total, settings.sched)
    if settings.sched == "wsd":
        return floor + (1 - floor) * fade(step, max(warmup, total * (1 - settings.decay_fraction)), total)
    rates = settings.decay_rate
    if settings.sched == "plateau":
        return max(floor, rates[0] ** plateaus)
    if settings.decay_epochs:
        return max(floor, rates[0] ** (step // (settings.decay_epochs * steps_per_epoch)))
    by_epoch = [epoch * steps_per_epoch for epoch in settings.decay_milestones or ()]
    milestones = settings.milestone_steps or by_epoch
    return max(floor, math.prod(rates[n % len(rates)] for n, milestone in enumerate(milestones) if step >= milestone))


def fade(position: float, start: float, end: float, shape: Literal["linear", "cosine"] = "linear") -> float:
    """1 up to `start`, 0 from `end` on, and falling between them. `1 - fade(...)` is a ramp."""
    if position >= end:
        return 0.0
    done = max(0.0, (position - start) / (end - start)) if end > start else 0.0
    return (1 + math.cos(math.pi * done)) / 2 if shape == "cosine" else 1 - done
