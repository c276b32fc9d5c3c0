"""The parts of a user's script that were passed to the constructor, beside the model and its data."""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from timm.scheduler.scheduler import Scheduler as TimmScheduler
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from trainer.core.errors import UsageError
from trainer.core.optimizer_parts import inner_optimizers, remember_optimizer
from trainer.libraries.torch_internals import own_buffers

Scheduler = LRScheduler | TimmScheduler
SCHEDULERS = LRScheduler, TimmScheduler
_KERNEL_OPTIONS = "fused", "foreach", "capturable"


@dataclass
class GivenParts:
    test_data: Any
    collate_fn: Callable[[list[Any]], Any] | None
    loss_fn: Callable[[Any, Any], Any] | None
    optimizer: Optimizer | Callable[[nn.Module], Optimizer] | None
    scheduler: Scheduler | Callable[[Optimizer], Scheduler] | None

    def __post_init__(self) -> None:
        self._taken: set[str] = set()
        self._optimizer_facts: dict[str, Any] | None = None
        for name, example in (
            ("collate_fn", "a function from a list of samples to a batch"),
            ("loss_fn", "a function of (output, target), such as nn.CrossEntropyLoss()"),
            ("optimizer", "an optimizer, or a function such as lambda model: AdamW(model.parameters())"),
            ("scheduler", "one of torch's or timm's schedulers, or a function from the optimizer to one"),
        ):
            value = getattr(self, name)
            if type(value).__module__.startswith("accelerate."):
                raise UsageError(f"The {name} has been through accelerator.prepare. Pass it as it was before that.")
            is_usable = isinstance(value, (Optimizer, *SCHEDULERS)) or callable(value)
            is_bare_class = isinstance(value, type) and issubclass(value, Optimizer | nn.Module)
            if value is not None and (is_bare_class or not is_usable):
                raise UsageError(f"{name}= is {value!r:.80}. Give {example}.")

    def check(self, collate_fns: Iterable[Any], phases: int) -> None:
        if self.collate_fn is not None and self.collate_fn not in collate_fns:
            raise UsageError("collate_fn= would be ignored, as each loader has its own way to make a batch. Remove it.")
        if phases > 1 and (isinstance(self.optimizer, Optimizer) or isinstance(self.scheduler, SCHEDULERS)):
            raise UsageError(
                "Each phase needs a new optimizer and scheduler, so give them as functions that build one."
            )

    def refuse_unused_optimizer(self) -> None:
        """Call it when the first optimizers and schedulers have been built."""
        for name in "optimizer", "scheduler":
            if getattr(self, name) is not None and name not in self._taken:
                raise UsageError(
                    f"{name}= would be ignored, as the task overrides build_{name}s. Give only one of them."
                )

    def take_optimizer(self, model: nn.Module) -> Optimizer:
        self._taken.add("optimizer")
        return self._optimizer_for(model)

    def _optimizer_for(self, model: nn.Module) -> Optimizer:
        assert self.optimizer is not None
        if not isinstance(self.optimizer, Optimizer):
            built = self.optimizer(model)
            if not isinstance(built, Optimizer):
                raise UsageError(
                    f"The function given as optimizer= returned a {type(built).__name__}, not an optimizer."
                )
            return built
        if self.optimizer.state and not inner_optimizers(self.optimizer):
            # Adagrad's exists from the start. This moves it to where the model is now.
            self.optimizer.load_state_dict(self.optimizer.state_dict())
        return self.optimizer

    def follow_parameters(self, replacements: Mapping[Tensor, Tensor]) -> None:
        """Sharding and filling a model replace its parameters, and an optimizer that was passed in has the old ones."""
        if isinstance(self.optimizer, Optimizer):
            if self.optimizer.state:
                raise UsageError(
                    "The optimizer has state already, so it cannot be sharded. Give a function that builds it."
                )
            for group in self.optimizer.param_groups:
                group["params"] = [replacements.get(parameter, parameter) for parameter in group["params"]]

    def take_scheduler(self, optimizer: Optimizer) -> Scheduler:
        assert self.scheduler is not None
        self._taken.add("scheduler")
        return self.scheduler if isinstance(self.scheduler, SCHEDULERS) else self.scheduler(optimizer)

    def remember(self) -> Callable[[], None]:
        """The result puts an optimizer and a scheduler that were passed in back as they are now."""
        undo = [remember_optimizer(self.optimizer)] if isinstance(self.optimizer, Optimizer) else []
        if isinstance(scheduler := self.scheduler, SCHEDULERS):
            undo.append(partial(scheduler.load_state_dict, copy.deepcopy(scheduler.state_dict())))

        def put_back() -> None:
            for restore in undo:
                restore()

        return put_back

    def describe(self, model: nn.Module) -> dict[str, Any]:
        """Facts that must be the same for a run to resume, as settings must."""
        facts: dict[str, Any] = {}
        if self.loss_fn is not None:
            facts["loss_fn"] = getattr(self.loss_fn, "__name__", type(self.loss_fn).__name__)
            facts |= _describe_loss_options(self.loss_fn)
        if self.optimizer is not None:
            self._optimizer_facts = self._optimizer_facts or _describe_optimizer(self._optimizer_for(model))
        return facts | (self._optimizer_facts or {})


def _describe_loss_options(function: Any) -> dict[str, Any]:
    """Those of torch's own losses, and of a `partial`. Another object's attributes may be state that changes."""
    options = dict(getattr(function, "keywords", {}))
    if type(function).__module__.startswith("torch.nn"):
        options = {**vars(function), **own_buffers(function), "training": None}
    return {
        f"loss_fn's {name}": value.tolist() if isinstance(value, Tensor) else value
        for name, value in options.items()
        if name[0] != "_" and isinstance(value, Tensor | int | float | str | None)
    }


def _describe_optimizer(optimizer: Optimizer) -> dict[str, Any]:
    groups = optimizer.param_groups
    defaults = {name: value for name, value in optimizer.defaults.items() if name not in _KERNEL_OPTIONS}
    options: dict[str, Any] = {
        name: value for name, value in defaults.items() if isinstance(value, int | float | str | tuple | list)
    }
    options["lr"] = [float(group.get("initial_lr", group["lr"]) or 0) for group in groups]
    options["weight_decay"] = [group.get("weight_decay") for group in groups]
    return {"optimizer": type(optimizer).__name__} | {f"optimizer's {name}": value for name, value in options.items()}
