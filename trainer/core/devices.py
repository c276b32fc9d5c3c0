"""What the kind of device means for a step: whether the host runs ahead of it, and what its arithmetic depends on."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from accelerate.utils import patch_environment
from threadpoolctl import threadpool_limits

SYNCHRONOUS_DEVICES = {"cpu"}
"""Tests empty this set, so that a CPU takes all the branches that a GPU takes."""

_LIBRARIES = "torch", "torchvision", "timm", "numpy", "PIL"
_THREAD_VARIABLES = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"


def is_asynchronous(device: torch.device) -> bool:
    """Whether the host only queues the device's work, so that reading a tensor makes it wait for all that is queued."""
    return device.type not in SYNCHRONOUS_DEVICES


def fastest_precision(device: torch.device) -> str:
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        if major >= 8:
            return "bf16"
        return "fp16" if major == 7 else "fp32"
    if device.type == "cpu" and any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16"))):
        return "bf16"
    return "fp32"


def describe_arithmetic(device: torch.device) -> dict[str, str]:
    """What must be the same on two machines for their kernels to give the same bits."""
    facts = {f"the version of {name}": str(importlib.import_module(name).__version__) for name in _LIBRARIES}
    facts["the CPU's instruction set"] = torch.backends.cpu.get_cpu_capability()
    if device.type == "cuda":
        facts["the version of cuDNN"] = str(torch.backends.cudnn.version())
        return facts | {"the device": torch.cuda.get_device_name(device)}
    return facts | {"the device": str(torch.cpu.get_capabilities().get("cpu_name", device.type))}


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def one_thread() -> Iterator[None]:
    """A kernel on a CPU splits its sums among its threads, and launchers set their number by the number of ranks."""
    # The limit reaches numpy and scikit-learn if they are loaded, and the variables reach what is imported later.
    with torch_threads(1), threadpool_limits(1), patch_environment(**dict.fromkeys(_THREAD_VARIABLES, 1)):
        yield
