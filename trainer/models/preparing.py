"""Preparing a task's models for training, and following which of their parts learn."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any

import torch
from accelerate import Accelerator
from timm.layers import convert_sync_batchnorm
from torch import nn
from torch.optim import Optimizer

from trainer.core.containers import in_double_precision
from trainer.core.distributed import rank_group
from trainer.core.errors import (
    ALREADY_SHARDED,
    DivergedError,
    OutOfMemory,
    UsageError,
    is_out_of_memory,
    suggestion,
)
from trainer.core.shards import is_sharded, on_all_shards, own_part
from trainer.libraries.torch_internals import BatchNorm, convert_tensors
from trainer.models.meta_device import fill_in_turn, is_on_meta
from trainer.settings.config import TrainerSettings

Flags = dict[str, bool]


@contextmanager
def explaining_large_models() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        advice = "Choose a smaller one, or split it over several ranks with --shard and --init-on-meta."
        raise OutOfMemory(f"Out of memory while building the model: {error}. {advice}") from error


def apply_settings(
    models: dict[str, nn.Module], accelerator: Accelerator, settings: TrainerSettings, will_be_sharded: bool
) -> dict[str, nn.Module]:
    """Freeze and convert the models, and move them to the device. They stay unwrapped, with their own keys."""
    if any(is_sharded(weight) for model in models.values() for weight in model.parameters()):
        raise UsageError(ALREADY_SHARDED)
    if settings.freeze:
        _freeze(next(iter(models.values())), settings.freeze, settings.unfreeze or ())
    if settings.grad_checkpointing:
        _enable_checkpointing(models.values())
    return {name: _place(accelerator, model, settings, will_be_sharded) for name, model in models.items()}


def check_finite(models: Iterable[nn.Module], step: int) -> None:
    """Refuse to save weights that have diverged."""
    parameters = [weight for model in models for weight in model.parameters()]
    weights = [part for weight in parameters if (part := own_part(weight.detach())).numel()]
    real = (torch.view_as_real(weight) if weight.is_complex() else weight for weight in weights)
    # On a CPU this is ten times as fast as an infinity norm.
    extremes = [extreme.float() for weight in real for extreme in (weight.amin(), weight.amax())]
    if not all(on_all_shards([not extremes or bool(torch.stack(extremes).isfinite().all())], parameters)):
        raise DivergedError(f"The weights are not finite at step {step}, so they are not saved. Lower --lr.")


def _place(accelerator: Accelerator, model: nn.Module, settings: TrainerSettings, waits: bool) -> nn.Module:
    """A model that `waits` is moved later, one block at a time."""
    if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        raise UsageError(f"{type(model).__name__} has lazy layers. Run one batch through it first, to size them.")
    if settings.sync_bn:
        if accelerator.num_processes > 1 and accelerator.device.type != "cuda":
            raise UsageError("--sync-bn works across GPUs only, and these ranks are on the CPU. Remove it.")
        model = convert_sync_batchnorm(model)  # torch's converter drops timm's fused activations.
    if not (waits or is_on_meta(model)):
        model.to(accelerator.device)
    if settings.precision == "fp64":
        convert_tensors(model, in_double_precision)  # `double` leaves complex tensors as they are.
    for tensor in *model.parameters(), *model.buffers():
        if tensor.layout == torch.strided and 0 in tensor.stride():  # An expanded tensor cannot be written to.
            tensor.data = tensor.data.contiguous()
    if settings.channels_last and not waits:  # Shards must be contiguous. Convolutions still follow their inputs.
        _to_channels_last(model)
    return model


def fill_whole(
    model: nn.Module, blocks: Sequence[nn.Module], seed: int, unset: set[str], device: torch.device, channels_last: bool
) -> None:
    """Give a model on the meta device the values that it would get with --shard."""
    for part in fill_in_turn(model, blocks, seed, unset):
        part.to(device)
    if channels_last:
        _to_channels_last(model)


def _to_channels_last(model: nn.Module) -> None:
    for weight in model.parameters():
        if weight.ndim == 4:  # `Module.to` would raise on a 3D convolution.
            weight.data = weight.data.to(memory_format=torch.channels_last)


def sync_batchnorm_layers(models: Iterable[nn.Module]) -> list[nn.SyncBatchNorm]:
    return [layer for model in models for layer in model.modules() if isinstance(layer, nn.SyncBatchNorm)]


def group_sync_batchnorm(accelerator: Accelerator, models: Iterable[nn.Module], size: int) -> None:
    """Have SyncBatchNorm pool over this many consecutive ranks. Every rank must call it."""
    group = rank_group(accelerator, size)
    for layer in sync_batchnorm_layers(models):
        layer.process_group = layer.process_group or group


def _enable_checkpointing(models: Iterable[nn.Module]) -> None:
    layers = [layer for model in models for layer in model.modules()]
    capable = [layer for layer in layers if hasattr(layer, "set_grad_checkpointing")]
    of_transformers: list[Any] = [
        layer for layer in layers if getattr(type(layer), "supports_gradient_checkpointing", 0)
    ]
    if not capable and not of_transformers:
        raise UsageError(
            "--grad-checkpointing needs a model with set_grad_checkpointing(), as timm's have, or one of transformers "
            "that supports it."
        )
    for layer in of_transformers:  # The method was renamed during version 5.
        enable = getattr(layer, "activation_checkpointing_enable", None) or layer.gradient_checkpointing_enable
        enable({"use_reentrant": False})
    for layer in capable:
        try:
            layer.set_grad_checkpointing(True)  # type: ignore[operator]
        except AssertionError as error:
            raise UsageError(f"--grad-checkpointing does not work with {type(layer).__name__}: {error}") from error


def _freeze(model: nn.Module, patterns: Sequence[str], but: Sequence[str]) -> None:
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
        layer.training &= not isinstance(layer, BatchNorm)


def _matching(model: nn.Module, patterns: Sequence[str], flag: str) -> set[nn.Parameter]:
    named = dict(model.named_parameters(remove_duplicate=False))
    found: set[nn.Parameter] = set()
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
    """Which layers are in training mode, and which parameters learn. Hooks change both, and no `state_dict` has them.

    Only the differences from how the models were built are saved, so that a new --freeze still applies on resuming.
    """

    def __init__(self, models: Mapping[str, nn.Module]) -> None:
        self._models = models
        self._built = self._read()
        self.built_keys = {name: set(model.state_dict()) for name, model in models.items()}
        self._before_optimizers: Flags = {}
        self._saved: Flags = {}

    def before_building_optimizers(self) -> None:
        """Optimizers are built over the parameters that learn at this moment, also when a run is resumed."""
        self._before_optimizers = self._changes()

    def restore_later_changes(self) -> None:
        """After `load_state_dict` and the building of the optimizers: what hooks changed later in the phase."""
        self._write(self._built | self._saved)

    def left_out(self, optimizers: Iterable[Optimizer]) -> list[str]:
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
        return sorted(names)

    def reset(self) -> None:
        self._write(self._built)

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
