"""Putting a run on its device: precision, memory format, kernels."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from timm.layers import convert_sync_batchnorm
from torch import Tensor, nn

from trainer.config import DeviceSettings
from trainer.distributed import agree, copy_from_main, rank_group
from trainer.errors import UsageError
from trainer.launch import launcher_precision

_AUTOCAST = {"fp32": None, "fp64": None, "bf16": torch.bfloat16, "fp16": torch.float16}


class Precision:
    """One Trainer's autocast and fp16 scaler.

    Accelerate keeps its own for the whole process, so a second Trainer could not have another
    precision; and on a CPU it runs fp16 as fp32 without a word.
    """

    def __init__(self, asked: str | None, device: torch.device) -> None:
        self.is_our_choice = asked == "auto" and not launcher_precision()
        if asked is None or asked == "auto":
            asked = launcher_precision() or (_fastest_native(device) if asked else "fp32")
        if asked not in _AUTOCAST:
            raise UsageError(f"The launcher asks for {asked}. Use one of {', '.join(_AUTOCAST)}.")
        if asked == "fp64" and device.type == "mps":
            raise UsageError("MPS has no float64. Use --device cpu with --precision fp64.")
        self.name = asked
        self.device = device
        self.dtype = torch.float64 if asked == "fp64" else torch.float32
        self.scaler = torch.amp.GradScaler(device.type, enabled=asked == "fp16")
        self.usual_weights: dict[str, Tensor] = {}
        """Under fp16, each update's last Σ weight: dividing by it keeps a loss over many pixels in range."""

    def state_dict(self) -> dict[str, Any]:
        return {"scaler": self.scaler.state_dict(), "usual_weights": self.usual_weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["scaler"]:  # It is empty if the run was in another precision.
            self.scaler.load_state_dict(state["scaler"])
        self.usual_weights = {label: weight.to(self.device) for label, weight in state["usual_weights"].items()}

    def autocast(self) -> torch.autocast:
        dtype = _AUTOCAST[self.name]
        # A weight that was first cast under `no_grad` would stay in the cache, and get no gradient.
        return torch.autocast(self.device.type, dtype, enabled=dtype is not None, cache_enabled=False)


def _fastest_native(device: torch.device) -> str:
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"
    if device.type == "cpu" and any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16"))):
        return "bf16"
    return "fp32"


@contextmanager
def noting_bf16_hazards(model: nn.Module) -> Iterator[list[str]]:
    """The padded, strided convolutions that are given a map of one pixel meanwhile.

    On a CPU with native bf16, torch leaves the gradient of their outer taps uninitialised.
    """
    found: list[str] = []

    def note(name: str, layer: nn.Conv2d, inputs: tuple[Tensor, ...]) -> None:
        if inputs and min(inputs[0].shape[-2:]) == 1 and max(layer.stride) > 1 and max(layer.kernel_size) > 1:
            found.append(name)

    with ExitStack() as hooks:
        for name, layer in model.named_modules():
            if isinstance(layer, nn.Conv2d):
                hooks.enter_context(layer.register_forward_pre_hook(partial(note, name)))
        yield found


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
        model.compile()
    return model


@contextmanager
def kernel_choice(deterministic: bool, *, autotune: bool) -> Iterator[None]:
    """Whether torch may use only repeatable kernels, and whether cuDNN times its own to take the fastest."""
    cudnn = torch.backends.cudnn
    before = cudnn.benchmark, cudnn.deterministic, torch.are_deterministic_algorithms_enabled()
    cudnn.benchmark = autotune and not deterministic
    # cuDNN's choices are cached by this flag, so an evaluation never inherits the ones that timing made.
    cudnn.deterministic = not cudnn.benchmark
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.deterministic = before[:2]
        if deterministic:
            torch.use_deterministic_algorithms(before[2])


def anything_was_compiled() -> bool:
    return bool(torch._dynamo.utils.counters["stats"]["unique_graphs"])
