"""Finding the first module of a pass whose input, output or gradient is not finite."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from trainer.reporting.layers import float_tensors, forward_hooks_on, named_modules
from trainer.tools.explain.passes import Pass, Passes


@dataclass
class _Call:
    name: str
    module: nn.Module
    not_finite: set[str] = field(default_factory=set)


def first_not_finite(models: Mapping[str, nn.Module], passes: Passes, run: Callable[[], Pass]) -> dict[str, str]:
    """Modules are seen as they end, so an inner one comes before the one that holds it."""
    calls: list[_Call] = []
    were_finite = passes.finite_buffers()

    def note(name: str, module: nn.Module, inputs: Any, outputs: Any) -> None:
        calls.append(call := _Call(name, module))
        for kind, tensors in ("input", float_tensors(inputs)), ("output", float_tensors(outputs)):
            for tensor in tensors:
                _check(call, kind, tensor)
                if tensor.requires_grad and not isinstance(tensor, nn.Parameter):
                    tensor.register_hook(lambda gradient, kind=kind: _check(call, f"{kind}'s gradient", gradient))
        for key, buffer in module.named_buffers(recurse=False):
            if (module, key) in were_finite:
                _check(call, "buffer", buffer)

    with forward_hooks_on(named_modules(models), note):
        found = run()
    for parameter, gradient in zip(passes.parameters, found.gradients, strict=True):
        for call in calls if gradient is not None and not gradient.isfinite().all() else ():
            if any(parameter is own for own in call.module.parameters(recurse=False)):
                call.not_finite.add("input's gradient")

    def first(has: str, lacks: str = "") -> _Call | None:
        return next((call for call in calls if has in call.not_finite and lacks not in call.not_finite), None)

    loss_is_finite = abs(found.loss) < float("inf")
    if failed := first("output") or first("buffer"):
        return {"module": failed.name, "where": "input" if "input" in failed.not_finite else "forward"}
    if loss_is_finite and (failed := first("input's gradient", lacks="output's gradient")):
        return {"module": failed.name, "where": "backward"}
    return {"module": "loss", "where": "backward" if loss_is_finite else "forward"}


def _check(call: _Call, kind: str, tensor: Tensor | None) -> None:
    if tensor is not None and not tensor.to_dense().isfinite().all():
        call.not_finite.add(kind)
