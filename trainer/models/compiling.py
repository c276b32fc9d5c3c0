"""Running models through torch.compile, and finding out in the first step whether that works."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from trainer.core.containers import map_tensors
from trainer.core.errors import UsageError
from trainer.libraries.compiler_internals import (
    compile_in_place,
    compiled_call,
    compiler_errors,
    count_compiled_graphs,
    set_compiled_call,
)
from trainer.settings.config import DeviceSettings


def uses_cuda_graphs(settings: DeviceSettings) -> bool:
    """Whether the mode asks for them. What they require is then done on any device, so that CPU tests cover it."""
    return settings.compile in ("reduce-overhead", "max-autotune")


def compile_model(model: nn.Module, settings: DeviceSettings) -> None:
    """In place, so that the model keeps its class and its keys."""
    compile_in_place(model, None if settings.compile is True else str(settings.compile))
    set_compiled_call(model, _CompiledCall(compiled_call(model), copies_outputs=uses_cuda_graphs(settings)))


class _CompiledCall:
    def __init__(self, function: Callable[..., Any], copies_outputs: bool) -> None:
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


@contextmanager
def checking_compilation(models: Iterable[nn.Module]) -> Iterator[None]:
    """Enclose the first step, in which torch compiles. Refuse the run if that fails, or if nothing is compiled."""
    calls = [call for model in models if isinstance(call := compiled_call(model), _CompiledCall)]
    for call in calls:
        call.was_called = False
    try:
        yield
    except compiler_errors() as error:
        reason = "\n".join(str(error).strip().splitlines()[:8])
        raise UsageError(f"--compile does not work here, so remove it. torch says:\n{reason}") from error
    if not any(call.was_called for call in calls):
        raise UsageError("--compile has compiled nothing. It applies when the task calls a whole model, as model(x).")
    if not count_compiled_graphs():
        raise UsageError(
            "--compile has compiled nothing, because TORCHDYNAMO_DISABLE, TORCH_COMPILE_DISABLE or "
            "torch.compiler.disable switches the compiler off. Remove that, or --compile."
        )
