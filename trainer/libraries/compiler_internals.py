"""The private names of torch.compile. The compiler takes a while to import, so each function does that itself."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn


def compile_in_place(model: nn.Module, mode: str | None) -> None:
    # Without a frame around it, torch 2.11 skips a `forward` of its own, such as nn.Sequential's.
    with torch._dynamo.config.patch(wrap_top_frame=type(model).forward.__module__.startswith("torch.")):
        model.compile(mode=mode)


def compiled_call(model: nn.Module) -> Any:
    """What a call of the model runs once it has been compiled in place, and None before."""
    return model._compiled_call_impl


def set_compiled_call(model: nn.Module, call: Callable[..., Any]) -> None:
    """A forward hook would be compiled with the model. A replaced `forward` would tie each copy to the original."""
    model._compiled_call_impl = call


def without_compile_wrapper(module: nn.Module) -> nn.Module:
    """The module that was given to `torch.compile`, if this is what that returned."""
    return getattr(module, "_orig_mod", module)


def compiler_errors() -> tuple[type[Exception], ...]:
    """Those that mean that compiling has failed, and not the model."""
    from torch._dynamo.exc import BackendCompilerFailed, InternalTorchDynamoError, Unsupported
    from torch._inductor.exc import GPUTooOldForTriton, InvalidCxxCompiler, TritonMissing

    lacks_tools = GPUTooOldForTriton, InvalidCxxCompiler, TritonMissing
    return BackendCompilerFailed, InternalTorchDynamoError, Unsupported, *lacks_tools


def count_compiled_graphs() -> int:
    """A compiler that has been switched off gives no other sign."""
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]
