"""Giving values to a model that was built on the meta device, one block at a time."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainer.core.seeding import CPU, derive_seed, seeded
from trainer.libraries.torch_internals import own_buffers, own_parameters
from trainer.libraries.transformers_internals import weight_initializer


class Slot(NamedTuple):
    """The place of a parameter or a buffer in a layer."""

    tensors: dict[str, Any]
    name: str
    layer: nn.Module

    def get(self) -> Tensor:
        return self.tensors[self.name]

    def set(self, tensor: Tensor) -> None:
        self.tensors[self.name] = tensor


def slots_of(module: nn.Module) -> list[Slot]:
    return [
        Slot(tensors, name, layer)
        for layer in module.modules()
        for tensors in (own_parameters(layer), own_buffers(layer))
        for name, tensor in tensors.items()
        if tensor is not None
    ]


def is_on_meta(model: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))


def like(tensor: Tensor, values: Tensor) -> Tensor:
    """The values as a parameter or a buffer that can take the tensor's place."""
    result = nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values
    vars(result).update(vars(tensor))
    return result


def fill_in_turn(model: nn.Module, blocks: Sequence[nn.Module], seed: int, unset: set[str]) -> Iterator[nn.Module]:
    """Yields each block once its tensors are on the CPU with their first values, and last the model, for the rest.

    The model's own methods give the values. While they run, all else is on the meta device, where they do nothing.
    Each part has its own seed, so the values do not depend on what the caller does with the others. The names of the
    tensors that no method has set are added to `unset`.
    """
    slots = slots_of(model)
    paths = {layer: f"{path}." if path else "" for path, layer in model.named_modules()}
    stand_ins = [like(slot.get(), torch.empty_like(slot.get(), device="meta")) for slot in slots]
    for part in *(block for block in blocks if block in paths), model:
        layers = set(part.modules())
        live = [slot.get() for slot in slots]
        empty = [slot.layer in layers and tensor.is_meta for slot, tensor in zip(slots, live, strict=True)]
        made: dict[Tensor, Tensor] = {}
        for slot, tensor, stand_in, is_empty in zip(slots, live, stand_ins, empty, strict=True):
            if is_empty and tensor not in made:  # Tied weights stay tied.
                made[tensor] = like(tensor, torch.full(tensor.shape, _mark(tensor), dtype=tensor.dtype, device="cpu"))
            slot.set(made[tensor] if is_empty else stand_in)
        with torch.no_grad(), seeded(derive_seed(seed, paths[part]), CPU):
            _initialize(model, {slot.layer for slot, is_empty in zip(slots, empty, strict=True) if is_empty})
        for slot, tensor, is_empty in zip(slots, live, empty, strict=True):
            if not is_empty:
                slot.set(tensor)
            elif slot.get().is_meta or _has_mark(slot.get()):
                slot.set(made[tensor])
                unset.add(paths[slot.layer] + slot.name)
        yield part


def _initialize(model: nn.Module, layers: set[nn.Module]) -> None:
    """Each layer's own default, and then the model's `_init_weights` or `init_weights`."""

    def visit(layer: Any, owner: nn.Module | None) -> None:
        if layers.isdisjoint(layer.modules()):
            return
        arguments = _count_arguments(weight_initializer(layer))
        if arguments == 1 and (hasattr(layer, "config_class") or not hasattr(layer, "init_weights")):
            owner = layer
        for child in layer.children():
            visit(child, owner)
        if layer in layers:
            for name in "reset_parameters", "_reset_parameters":
                getattr(layer, name, lambda: None)()
        if arguments == 0:
            weight_initializer(layer)()
        if owner is not None:
            weight_initializer(owner)(layer)
        elif hasattr(layer, "init_weights"):
            layer.init_weights()

    visit(model, None)


def _count_arguments(method: Any) -> int | None:
    """Those that have no default."""
    return method and sum(each.default is each.empty for each in inspect.signature(method).parameters.values())


def _mark(tensor: Tensor) -> float | int | bool:
    """A value that shows that nothing has been written."""
    if tensor.is_floating_point() or tensor.is_complex():
        return torch.nan
    return False if tensor.dtype == torch.bool else torch.iinfo(tensor.dtype).max


def _has_mark(tensor: Tensor) -> bool:
    if tensor.dtype == torch.bool:
        return not tensor.any()
    return bool((tensor.isnan() | (tensor == _mark(tensor))).any())
