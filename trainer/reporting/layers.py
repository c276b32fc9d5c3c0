"""The norms of each layer's weights, gradients and outputs."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainer.core.containers import named_leaves
from trainer.libraries.torch_internals import is_in_backward

Norm = Callable[[list[Tensor]], Tensor]


def named_modules(models: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """By their paths, which begin with the model's name if there are several models."""
    named = (each.named_modules(prefix=name if len(models) > 1 else "") for name, each in models.items())
    first_names = {module: path or name for name, found in zip(models, named, strict=True) for path, module in found}
    return {path: module for module, path in first_names.items()}


def norms_by_layer(
    models: Mapping[str, nn.Module], norm: Norm, gradients_of: Collection[Tensor] | None = None
) -> dict[str, Tensor]:
    """Over the parameters that each layer holds itself; or over the gradients of those among `gradients_of`."""
    norms = {}
    for name, layer in named_modules(models).items():
        weights = [each for each in layer.parameters(recurse=False) if each.is_floating_point() or each.is_complex()]
        if gradients_of is None:
            tensors = [weight.detach() for weight in weights]
        else:
            tensors = [weight.grad for weight in weights if weight in gradients_of and weight.grad is not None]
        if tensors:
            norms[name] = norm(tensors)
    return norms


def float_tensors(nest: Any) -> list[Tensor]:
    tensors = (leaf for _, leaf in named_leaves(nest, "") if isinstance(leaf, Tensor))
    return [
        each for each in tensors if each.is_floating_point() and each.layout == torch.strided and not each.is_nested
    ]


@contextmanager
def forward_hooks_on(
    modules: Mapping[str, nn.Module], hook: Callable[[str, nn.Module, Any, Any], None]
) -> Iterator[None]:
    """The hook is given a module's name, the module, its inputs and its outputs. A recomputed pass is left out."""

    def call(name: str, module: nn.Module, args: Any, kwargs: Any, outputs: Any) -> None:
        if not is_in_backward():
            hook(name, module, (args, kwargs), outputs)

    with ExitStack() as stack:
        for name, module in modules.items():
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_hook(partial(call, name), with_kwargs=True))
        yield


class Activations:
    """The norm of all that each innermost layer gives, in any number of calls on any ranks."""

    def __init__(self, models: Mapping[str, nn.Module], is_left_out: Callable[[], bool] = lambda: False) -> None:
        self._is_left_out = is_left_out
        self._layers = {name: each for name, each in named_modules(models).items() if not list(each.children())}
        self._norms: dict[str, list[Tensor]] = defaultdict(list)

    def measuring(self) -> AbstractContextManager[None]:
        return forward_hooks_on(self._layers, self._note)

    def take(self, gather: Callable[[Any], list[Any]]) -> dict[str, float]:
        own = {name: torch.stack(norms).tolist() for name, norms in self._norms.items()}
        self._norms.clear()
        by_rank = gather(own)
        # Sorted, their sum does not depend on which rank held which.
        pooled = {name: sorted(norm for theirs in by_rank for norm in theirs.get(name, ())) for name in self._layers}
        return {name: math.hypot(*norms) for name, norms in pooled.items() if norms}

    def _note(self, name: str, layer: nn.Module, inputs: Any, outputs: Any) -> None:
        for each in () if self._is_left_out() else float_tensors(outputs):
            dtype = torch.promote_types(each.dtype, torch.float32)
            self._norms[name].append(torch.linalg.vector_norm(each.detach(), dtype=dtype))
