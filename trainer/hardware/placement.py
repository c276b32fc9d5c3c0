"""Readying a model for its device."""

from collections.abc import Iterable

import torch
from accelerate import Accelerator
from timm.layers import convert_sync_batchnorm
from torch import nn

from trainer.distributed import agree, copy_from_main, rank_group
from trainer.errors import UsageError
from trainer.settings.config import DeviceSettings


def place_model(accelerator: Accelerator, model: nn.Module, settings: DeviceSettings) -> nn.Module:
    """Ready a model for training. It stays bare, with its own keys, and is equal on all ranks."""
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise UsageError(f"{type(model).__name__} has lazy layers. Run one batch through it first, to size them.")
    if settings.sync_bn:
        if accelerator.num_processes > 1 and accelerator.device.type != "cuda":
            raise UsageError("--sync-bn works across GPUs only, and these ranks are on the CPU. Remove it.")
        group = rank_group(accelerator, settings.sync_bn_group) if settings.sync_bn_group else None
        model = convert_sync_batchnorm(model, group)  # torch's converter drops timm's fused activations.
    model.to(accelerator.device)
    if settings.precision == "fp64":
        model.double()
    if settings.channels_last:
        for weight in model.parameters():
            if weight.ndim == 4:  # `Module.to` would raise on a 3D convolution.
                weight.data = weight.data.to(memory_format=torch.channels_last)
    tensors = [*model.parameters(), *model.buffers()]
    agree(accelerator, {"the model's size": sum(tensor.numel() for tensor in tensors)})
    copy_from_main(accelerator, tensors)
    if settings.compile:
        # Without a frame around it, torch 2.11 skips a `forward` of its own, such as nn.Sequential's.
        with torch._dynamo.config.patch(wrap_top_frame=type(model).forward.__module__.startswith("torch.")):
            model.compile()
    return model


def recompute_activations(models: Iterable[nn.Module]) -> None:
    able = [layer for model in models for layer in model.modules() if hasattr(layer, "set_grad_checkpointing")]
    if not able:
        raise UsageError("--grad-checkpointing needs a model with set_grad_checkpointing(), as timm's have.")
    for layer in able:
        try:
            layer.set_grad_checkpointing(True)  # type: ignore[operator]
        except AssertionError as error:
            raise UsageError(f"--grad-checkpointing does not work with {type(layer).__name__}: {error}") from error
