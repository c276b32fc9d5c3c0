"""Reaching the tensors inside any container, such as a batch or a task's state."""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import Dataset

_OPAQUE = (str, bytes, int, float, type(None), np.ndarray, np.generic, type, ModuleType, nn.Module, Dataset)


def map_tensors(function: Callable[[Tensor], Tensor], value: Any, device: torch.device | None = None) -> Any:
    """The same containers, with their types and attributes, around `function` of each tensor.

    A container is copied only if something in it is replaced. With a `device`, an object that has a `to` method
    is moved there by that method, and `function` sees only the tensors that the method has moved.
    """
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, _OPAQUE):
        return value
    if isinstance(value, PackedSequence):  # torch needs its batch sizes on the CPU.
        data, order, inverse = map_tensors(function, (value.data, value.sorted_indices, value.unsorted_indices))
        return type(value)(data, value.batch_sizes, order, inverse)
    is_collection = isinstance(value, Mapping | list | tuple | deque)
    if not is_collection and device is not None and device.type != "cpu" and callable(getattr(value, "to", None)):
        moved = value.to(device)
        moved = value if moved is None else moved
        return map_tensors(lambda tensor: function(tensor) if tensor.device.type == device.type else tensor, moved)

    def mapped(entries: Mapping[Any, Any]) -> dict[Any, Any]:
        results = ((key, item, map_tensors(function, item, device)) for key, item in entries.items())
        return {key: result for key, item, result in results if result is not item}

    if is_collection:
        changes = mapped(value if isinstance(value, Mapping) else dict(enumerate(value)))
        return _with_items(value, changes) if changes else value
    if changes := mapped(_tensor_attributes(value)):
        value = copy.copy(value)
        for name, item in changes.items():
            object.__setattr__(value, name, item)  # A dataclass may be frozen.
    return value


def named_leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Everything that is not itself a container, each under the expression that reaches it."""
    if isinstance(value, Mapping | list | tuple | deque):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from named_leaves(item, f"{name}[{key!r}]")
    elif not isinstance(value, (Tensor, *_OPAQUE)) and (attributes := _tensor_attributes(value)):
        for key, item in attributes.items():
            yield from named_leaves(item, f"{name}.{key}")
    else:
        yield name, value


def attributes_of(value: Any) -> dict[str, Any]:
    """An instance's own attributes, from its `__dict__` and its slots."""
    state = object.__getstate__(value)
    parts = state if isinstance(state, tuple) else (state,)
    return {name: item for part in parts if isinstance(part, dict) for name, item in part.items()}


def _tensor_attributes(value: Any) -> dict[str, Any]:
    """Empty for an object that does not look like a container, as a tokenizer or a Pillow image does not.

    Of a plain object, only tensors and lists or dicts of them are taken: its other attributes may lead back to it.
    """
    attributes = attributes_of(value)
    if dataclasses.is_dataclass(value):
        return attributes

    def holds_tensors(item: Any) -> bool:
        if isinstance(item, Mapping | list | tuple):
            return any(map(holds_tensors, item.values() if isinstance(item, Mapping) else item))
        return isinstance(item, Tensor)

    return {name: item for name, item in attributes.items() if holds_tensors(item)}


def _with_items(container: Any, changes: dict[Any, Any]) -> Any:
    if isinstance(container, tuple):
        items = [changes.get(place, item) for place, item in enumerate(container)]
        with suppress(TypeError):  # which torch's own result types raise
            result = tuple.__new__(type(container), items)
            getattr(result, "__dict__", {}).update(getattr(container, "__dict__", {}))
            return result
        return type(container)(items)
    if isinstance(container, Mapping) and not isinstance(container, MutableMapping):
        return type(container)({**container, **changes})  # type: ignore[call-arg]
    result = copy.copy(container)
    for key, item in changes.items():
        result[key] = item
    return result


def in_double_precision(tensor: Tensor) -> Tensor:
    return (
        tensor.to(torch.complex128)
        if tensor.is_complex()
        else tensor.double()
        if tensor.is_floating_point()
        else tensor
    )
