"""Readying a model for its device."""

from collections.abc import Iterable

import torch
from accelerate import Accelerator
from timm.layers import convert_sync_batchnorm
from torch import nn

from trainer.containers import in_double_precision
from trainer.distributed import rank_group
from trainer.errors import UsageError
from trainer.settings.config import DeviceSettings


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
