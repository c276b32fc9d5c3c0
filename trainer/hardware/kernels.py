"""Which of torch's kernels a run uses."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from trainer.hardware.allocator import keep_freed_memory
from trainer.hardware.small_maps import without_idle_taps
from trainer.settings.config import DeviceSettings


@contextmanager
def tuned_for_training(settings: DeviceSettings, device: torch.device) -> Iterator[None]:
    if device.type == "cpu":
        keep_freed_memory()
    with kernel_choice(settings, autotune=True), without_idle_taps() if device.type == "cpu" else nullcontext():
        yield


@contextmanager
def _tf32(allowed: bool) -> Iterator[None]:
    # Reading the older switches raises if someone has set the newer, and the compiler reads the older.
    products, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = products.fp32_precision == "tf32", cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    products.allow_tf32 = cudnn.allow_tf32 = allowed
    try:
        yield
    finally:
        products.allow_tf32, cudnn.allow_tf32 = before


@contextmanager
def kernel_choice(settings: DeviceSettings, *, autotune: bool) -> Iterator[None]:
    """Whether torch may use TF32 or only repeatable kernels, and whether cuDNN times its own to take the fastest."""
    cudnn, deterministic = torch.backends.cudnn, settings.deterministic
    before = cudnn.benchmark, cudnn.deterministic, torch.are_deterministic_algorithms_enabled()
    cudnn.benchmark = autotune and not deterministic
    # cuDNN's choices are cached by this flag, so an evaluation never inherits the ones that timing made.
    cudnn.deterministic = not cudnn.benchmark
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    try:
        with _tf32(settings.tf32):
            yield
    finally:
        cudnn.benchmark, cudnn.deterministic = before[:2]
        if deterministic:
            torch.use_deterministic_algorithms(before[2])


def anything_was_compiled() -> bool:
    return bool(torch._dynamo.utils.counters["stats"]["unique_graphs"])
