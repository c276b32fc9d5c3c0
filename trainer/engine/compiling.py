"""Running models through torch.compile, and finding out at the start whether that works."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from trainer.core.containers import map_tensors
from trainer.core.errors import UsageError
from trainer.core.settings.config import DeviceSettings


def uses_cuda_graphs(settings: DeviceSettings) -> bool:
    """Whether the mode asks for them. What they require is then done on any device, so that CPU tests cover it."""
    return settings.compile in ("reduce-overhead", "max-autotune")


def compile_model(model: nn.Module, settings: DeviceSettings, device: torch.device) -> None:
    """In place, so that the model keeps its class and its keys."""
    _check_compiler(device)
    # Without a frame around it, torch 2.11 skips a `forward` of its own, such as nn.Sequential's.
    with torch._dynamo.config.patch(wrap_top_frame=type(model).forward.__module__.startswith("torch.")):
        model.compile(mode=None if settings.compile is True else settings.compile)
    model._compiled_call_impl = _CompiledCall(model._compiled_call_impl, copies_outputs=uses_cuda_graphs(settings))


class _CompiledCall:
    def __init__(self, function: Any, copies_outputs: bool) -> None:
        self.was_called = False
        self._function = function
        self._copies_outputs = copies_outputs

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # One compiled model is a part of another.
            return self._function(*args, **kwargs)
        self.was_called = True
        outputs = self._function(*args, **kwargs)
        # A CUDA graph's next run overwrites its outputs, and a task may keep them for a later update or for its logs.
        return map_tensors(Tensor.clone, outputs) if self._copies_outputs else outputs


def _check_compiler(device: torch.device) -> None:
    from torch._inductor import cpp_builder, exc
    from torch.utils._triton import has_triton

    if device.type == "cuda" and not has_triton():
        raise UsageError("--compile needs Triton, and a GPU that Triton supports. Install it, or remove --compile.")
    if device.type == "cpu":
        try:
            cpp_builder.get_cpp_compiler()
        except exc.InvalidCxxCompiler as error:
            raise UsageError(
                "--compile needs a C++ compiler on a CPU, and torch finds none. Install g++, set CXX to another "
                "compiler, or remove --compile."
            ) from error


@contextmanager
def checking_compilation(models: Iterable[nn.Module]) -> Iterator[None]:
    """Enclose the first step, in which torch compiles. Refuse the run if that fails, or if nothing is compiled."""
    from torch._dynamo.exc import BackendCompilerFailed, InternalTorchDynamoError, Unsupported

    calls = [call for model in models if isinstance(call := model._compiled_call_impl, _CompiledCall)]
    for call in calls:
        call.was_called = False
    try:
        yield
    except (BackendCompilerFailed, InternalTorchDynamoError, Unsupported) as error:
        reason = "\n".join(str(error).strip().splitlines()[:8])
        raise UsageError(f"--compile does not work here, so remove it. torch says:\n{reason}") from error
    if not any(call.was_called for call in calls):
        raise UsageError("--compile has compiled nothing. It applies when the task calls a whole model, as model(x).")
    if not torch._dynamo.utils.counters["stats"]["unique_graphs"]:
        raise UsageError(
            "--compile has compiled nothing, because TORCHDYNAMO_DISABLE, TORCH_COMPILE_DISABLE or "
            "torch.compiler.disable switches the compiler off. Remove that, or --compile."
        )
