"""The precision that a run computes in, and which of torch's kernels it may use."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trainer.core.devices import one_thread
from trainer.core.errors import UsageError
from trainer.core.launch.accelerator import launcher_precision
from trainer.core.settings.config import DeviceSettings

_AUTOCAST = {"fp32": None, "fp64": None, "bf16": torch.bfloat16, "fp16": torch.float16}


class Precision:
    """One Trainer's autocast and fp16 scaler.

    Accelerate keeps its own for the whole process, so a second Trainer could not have another
    precision; and on a CPU it runs fp16 as fp32 without a word.
    """

    def __init__(self, asked: str | None, device: torch.device) -> None:
        self.was_chosen_automatically = asked == "auto" and not launcher_precision()
        if asked is None:
            asked = launcher_precision() or "fp32"
        elif asked == "auto":
            asked = launcher_precision() or fastest_precision(device)
        if asked not in _AUTOCAST:
            raise UsageError(f"The launcher asks for {asked}. Use one of {', '.join(_AUTOCAST)}.")
        if asked == "fp64" and device.type == "mps":
            raise UsageError("MPS has no float64. Use --device cpu with --precision fp64.")
        self.name = asked
        self.device = device
        self.dtype = torch.float64 if asked == "fp64" else torch.float32
        self.scaler = torch.amp.GradScaler(device.type, enabled=asked == "fp16")
        self.is_mixed = _AUTOCAST[asked] is not None
        # A weight that was first cast under `no_grad` would stay in autocast's cache, and get no gradient.
        self.autocast = partial(torch.autocast, device.type, _AUTOCAST[asked], self.is_mixed, cache_enabled=False)
        self.last_total_weights: dict[str, Tensor] = {}
        """Under fp16, the total weight of each update's last batch. Dividing by it keeps a sum over pixels in range."""

    def state_dict(self) -> dict[str, Any]:
        return {"scaler": self.scaler.state_dict(), "usual_weights": self.last_total_weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["scaler"]:  # It is empty if the run was in another precision.
            self.scaler.load_state_dict(state["scaler"])
        self.last_total_weights = {label: weight.to(self.device) for label, weight in state["usual_weights"].items()}


def fastest_precision(device: torch.device) -> str:
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        if major >= 8:
            return "bf16"
        return "fp16" if major == 7 else "fp32"
    if device.type == "cpu" and any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16"))):
        return "bf16"
    return "fp32"


@contextmanager
def _tf32(allowed: bool) -> Iterator[None]:
    # `allow_tf32` raises when it is read after someone has set `fp32_precision`, but it is what the compiler reads.
    matmul = torch.backends.cuda.matmul
    cudnn = torch.backends.cudnn
    before = matmul.fp32_precision == "tf32", cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    matmul.allow_tf32 = cudnn.allow_tf32 = allowed
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before


@contextmanager
def kernel_choice(settings: DeviceSettings, *, autotune: bool) -> Iterator[None]:
    """Whether torch may use TF32 or only repeatable kernels, on how many threads, and whether cuDNN autotunes."""
    cudnn = torch.backends.cudnn
    deterministic = settings.deterministic
    before = cudnn.benchmark, cudnn.deterministic, torch.are_deterministic_algorithms_enabled()
    cudnn.benchmark = autotune and not deterministic
    # cuDNN's choices are cached by this flag, so an evaluation never inherits the ones that timing made.
    cudnn.deterministic = not cudnn.benchmark
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    try:
        with _tf32(settings.tf32), one_thread() if settings.bitwise else nullcontext():
            yield
    finally:
        cudnn.benchmark, cudnn.deterministic = before[:2]
        if deterministic:
            torch.use_deterministic_algorithms(before[2])
