"""Readying a model for its device."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from accelerate import Accelerator
from timm.layers import convert_sync_batchnorm
from torch import nn
from torch.optim import Optimizer

from trainer.core.containers import in_double_precision
from trainer.core.distributed import rank_group
from trainer.core.errors import UsageError, suggestion
from trainer.core.settings.config import DeviceSettings

Flags = dict[str, bool]


def place_model(accelerator: Accelerator, model: nn.Module, settings: DeviceSettings) -> nn.Module:
    """Ready a model for training, without waiting for any other rank. It stays bare, with its own keys."""
    if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        raise UsageError(f"{type(model).__name__} has lazy layers. Run one batch through it first, to size them.")
    if settings.sync_bn:
        if accelerator.num_processes > 1 and accelerator.device.type != "cuda":
            raise UsageError("--sync-bn works across GPUs only, and these ranks are on the CPU. Remove it.")
        model = convert_sync_batchnorm(model)  # torch's converter drops timm's fused activations.
    model.to(accelerator.device)
    if settings.precision == "fp64":
        model._apply(in_double_precision)  # `double` leaves complex tensors as they are.
    for tensor in *model.parameters(), *model.buffers():
        if tensor.layout == torch.strided and 0 in tensor.stride():  # An expanded tensor cannot be written to.
            tensor.data = tensor.data.contiguous()
    if settings.channels_last:
        for weight in model.parameters():
            if weight.ndim == 4:  # `Module.to` would raise on a 3D convolution.
                weight.data = weight.data.to(memory_format=torch.channels_last)
    if settings.compile:
        # Without a frame around it, torch 2.11 skips a `forward` of its own, such as nn.Sequential's.
        with torch._dynamo.config.patch(wrap_top_frame=type(model).forward.__module__.startswith("torch.")):
            model.compile()
    return model


def group_sync_batchnorm(accelerator: Accelerator, models: Iterable[nn.Module], size: int) -> None:
    """Have SyncBatchNorm pool over this many consecutive ranks. Every rank must call it."""
    group = rank_group(accelerator, size)
    for layer in (layer for model in models for layer in model.modules() if isinstance(layer, nn.SyncBatchNorm)):
        layer.process_group = layer.process_group or group


def recompute_activations(models: Iterable[nn.Module]) -> None:
    able = [layer for model in models for layer in model.modules() if hasattr(layer, "set_grad_checkpointing")]
    if not able:
        raise UsageError("--grad-checkpointing needs a model with set_grad_checkpointing(), as timm's have.")
    for layer in able:
        try:
            layer.set_grad_checkpointing(True)  # type: ignore[operator]
        except AssertionError as error:
            raise UsageError(f"--grad-checkpointing does not work with {type(layer).__name__}: {error}") from error


def freeze(model: nn.Module, patterns: Sequence[str], but: Sequence[str]) -> None:
    """A norm layer whose parameters are all frozen keeps its running statistics too."""
    frozen = _matching(model, patterns, "--freeze") - _matching(model, but, "--unfreeze")
    for parameter in frozen:
        parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UsageError("--freeze leaves nothing to train. Name fewer layers, or exempt some with --unfreeze.")
    for layer in model.modules():
        own = set(layer.parameters(recurse=False))
        if getattr(layer, "track_running_stats", False) and own and own <= frozen:
            layer.training = False


def freeze_statistics(model: nn.Module) -> None:
    for layer in model.modules():
        layer.training &= not isinstance(layer, nn.modules.batchnorm._BatchNorm)


def _matching(model: nn.Module, patterns: Sequence[str], flag: str) -> set[nn.Parameter]:
    named, found = dict(model.named_parameters(remove_duplicate=False)), set()
    for pattern in patterns:
        names = [name for name in named if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]
        if not names:
            depth = 1 if len(list(model.children())) > 1 else 2  # to see inside a wrapper
            parts = ", ".join(dict.fromkeys(".".join(name.split(".")[:depth]) for name in named))
            advice = suggestion(pattern, [*named, *dict(model.named_modules())])
            raise UsageError(f"{flag} has {pattern}, which names no parameter.{advice} The model has {parts:.300}.")
        found |= {named[name] for name in names}
    return found


class LayerFlags:
    """Saves how the flags differ from those that the models were built with, so that a new --freeze still applies."""

    def __init__(self, models: Mapping[str, nn.Module]) -> None:
        self._models = models
        self._built = self._read()
        self._before_optimizers: Flags = {}
        self._saved: Flags = {}
        self._reported: set[str] = set()

    def before_building_optimizers(self) -> None:
        """Optimizers are built over the parameters that learn at this moment, also when a run is resumed."""
        self._before_optimizers = self._changes()

    def restore_rest(self) -> None:
        """After `load_state_dict` and the building of the optimizers: what hooks changed later in the phase."""
        self._write(self._built | self._saved)

    def newly_left_out(self, optimizers: Iterable[Optimizer]) -> list[str]:
        """The parameters that were unfrozen after the optimizers were built, and are in none of them."""
        held = {id(p) for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
        before = self._built | self._before_optimizers
        names = {
            key.removesuffix(".requires_grad")
            for key, (owner, attribute) in self._slots().items()
            if attribute == "requires_grad"
            and owner.requires_grad
            and before.get(key) is False
            and id(owner) not in held
        }
        new, self._reported = sorted(names - self._reported), self._reported | names
        return new

    def state_dict(self) -> dict[str, Flags]:
        return {"before_optimizers": self._before_optimizers, "now": self._changes()}

    def load_state_dict(self, state: Mapping[str, Flags]) -> None:
        self._saved = state["now"]
        # The models may not be as they were built, if they have trained before in this process.
        self._built |= {key: not flag for key, flag in (state["before_optimizers"] | state["now"]).items()}
        self._write(self._built | state["before_optimizers"])

    def _slots(self) -> dict[str, tuple[Any, str]]:
        slots: dict[str, tuple[Any, str]] = {}
        for name, model in self._models.items():
            slots |= {f"{path}.training": (layer, "training") for path, layer in model.named_modules(prefix=name)}
            slots |= {f"{path}.requires_grad": (p, "requires_grad") for path, p in model.named_parameters(name)}
        return slots

    def _read(self) -> Flags:
        return {key: getattr(*slot) for key, slot in self._slots().items()}

    def _changes(self) -> Flags:
        return {key: flag for key, flag in self._read().items() if flag != self._built.get(key, flag)}

    def _write(self, flags: Flags) -> None:
        for key, (owner, attribute) in self._slots().items():
            if key in flags and getattr(owner, attribute) != flags[key]:
                setattr(owner, attribute, flags[key])
