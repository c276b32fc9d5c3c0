"""The precision that a run computes in, and which of torch's kernels it may use."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

from trainer.core.devices import one_thread
from trainer.launch.accelerator import choose_precision, launcher_precision
from trainer.settings.config import DeviceSettings


class Precision:
    """The Accelerator's autocast and fp16 scaler, and what a checkpoint keeps of them."""

    def __init__(self, asked: str | None, accelerator: Accelerator) -> None:
        self.device = accelerator.device
        self.was_chosen_automatically = asked == "auto" and not launcher_precision()
        self.follow(choose_precision(asked, self.device), accelerator)

    def follow(self, name: str, accelerator: Accelerator) -> None:
        """Take up the precision that the Accelerator has been given."""
        device, self.name = self.device, name
        self.dtype = torch.float64 if self.name == "fp64" else torch.float32
        self.scaler = accelerator.scaler or torch.amp.GradScaler(device.type, enabled=False)
        self.is_mixed = accelerator.mixed_precision != "no"
        self.autocast = accelerator.autocast if self.is_mixed else partial(torch.autocast, device.type, enabled=False)
        """Without mixed precision, it switches off an autocast that the caller has entered."""
        self.last_total_weights: dict[str, Tensor] = {}
        """Under fp16, the total weight of each update's last batch. Dividing by it keeps a sum over pixels in range."""

    def state_dict(self) -> dict[str, Any]:
        return {"scaler": self.scaler.state_dict(), "usual_weights": self.last_total_weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["scaler"]:  # It is empty if the run was in another precision.
            self.scaler.load_state_dict(state["scaler"])
        self.last_total_weights = {label: weight.to(self.device) for label, weight in state["usual_weights"].items()}


@contextmanager
def allowing_tf32(allowed: bool | None) -> Iterator[None]:
    if allowed is None:
        yield
        return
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
def kernel_choice(settings: DeviceSettings, autotune: bool | None) -> Iterator[None]:
    """Whether torch may use TF32 or only repeatable kernels, on how many threads, and whether cuDNN autotunes.

    A switch that no setting names is left as the script has it, and with an `autotune` of None so is cuDNN's choice.
    """
    cudnn = torch.backends.cudnn
    deterministic = settings.deterministic
    before = cudnn.benchmark, cudnn.deterministic, torch.are_deterministic_algorithms_enabled()
    if deterministic or autotune is False:
        # cuDNN's choices are cached by these flags, so an evaluation never inherits the ones that timing made.
        cudnn.benchmark, cudnn.deterministic = False, True
    elif autotune and not (cudnn.deterministic or before[2]):
        cudnn.benchmark = True
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    try:
        with allowing_tf32(settings.tf32), one_thread() if settings.bitwise else nullcontext():
            yield
    finally:
        cudnn.benchmark, cudnn.deterministic = before[:2]
        if deterministic:
            torch.use_deterministic_algorithms(before[2])
