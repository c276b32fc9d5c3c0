"""The precision that a run computes in."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from trainer.errors import UsageError
from trainer.launch.accelerator import launcher_precision

_AUTOCAST = {"fp32": None, "fp64": None, "bf16": torch.bfloat16, "fp16": torch.float16}


class Precision:
    """One Trainer's autocast and fp16 scaler.

    Accelerate keeps its own for the whole process, so a second Trainer could not have another
    precision; and on a CPU it runs fp16 as fp32 without a word.
    """

    def __init__(self, asked: str | None, device: torch.device) -> None:
        self.is_our_choice = asked == "auto" and not launcher_precision()
        if asked is None or asked == "auto":
            asked = launcher_precision() or (fastest_precision(device) if asked else "fp32")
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

    def autocast(self) -> AbstractContextManager[Any]:
        dtype = _AUTOCAST[self.name]
        if dtype is None and not torch.is_autocast_enabled(self.device.type):
            return nullcontext()
        # A weight that was first cast under `no_grad` would stay in the cache, and get no gradient.
        return torch.autocast(self.device.type, dtype, enabled=dtype is not None, cache_enabled=False)


def fastest_precision(device: torch.device) -> str:
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"
    if device.type == "cpu" and any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16"))):
        return "bf16"
    return "fp32"
