"""The private names of torch.compile. The compiler takes a while to import, so each function does that itself."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn


def compiler_options(**options: Any) -> AbstractContextManager[None]:
    """`torch.compiler.config` has only a few of them."""
    return torch._dynamo.config.patch(**options)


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
