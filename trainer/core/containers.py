"""Finding and replacing the tensors inside any container, such as a batch or a task's state."""

import copy
import dataclasses
from collections import UserDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from itertools import islice
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import Dataset

_OPAQUE = (str, bytes, int, float, type(None), np.ndarray, np.generic, type, ModuleType, nn.Module, Dataset)
_ITEMS_INSPECTED = 16
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def map_tensors(function: Callable[[Tensor], Tensor], value: Any, device: torch.device | None = None) -> Any:
    """Apply `function` to each tensor inside `value`. Containers keep their types and attributes.

    A container is copied only if something in it is replaced. With a `device`, an object that has a `to` method
    is moved there by that method, and `function` sees only the tensors that the method has moved.
    """
    return _map(function, value, device, {})


def _map(function: Callable[[Tensor], Tensor], value: Any, device: torch.device | None, visited: dict[int, Any]) -> Any:
    """`visited` maps the id of each object seen so far to its result, because objects may refer to each other."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, _OPAQUE):
        return value
    if isinstance(value, PackedSequence):  # torch needs its batch sizes on the CPU.
        data, order, inverse = map_tensors(function, (value.data, value.sorted_indices, value.unsorted_indices))
        return type(value)(data, value.batch_sizes, order, inverse)
    is_plain = isinstance(value, dict | UserDict | list | tuple | deque)
    if not is_plain and device is not None and device.type != "cpu" and callable(getattr(value, "to", None)):
        moved = value.to(device)
        moved = value if moved is None else moved
        return map_tensors(lambda tensor: function(tensor) if tensor.device.type == device.type else tensor, moved)

    def changes_in(entries: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
        results = ((key, item, _map(function, item, device, visited)) for key, item in entries)
        return {key: result for key, item, result in results if result is not item}

    if is_plain or isinstance(value, Mapping):
        changes = changes_in(value.items() if isinstance(value, Mapping) else enumerate(value))
        return _with_items(value, changes) if changes else value
    if id(value) not in visited:
        visited[id(value)] = value
        if changes := changes_in(_tensor_attributes(value).items()):
            visited[id(value)] = copy.copy(value)
            for name, item in changes.items():
                object.__setattr__(visited[id(value)], name, item)  # A dataclass may be frozen.
    return visited[id(value)]


def named_leaves(value: Any, name: str, _visited: set[int] | None = None) -> Iterator[tuple[str, Any]]:
    """Yield each value that is not itself a container, with the Python expression that reaches it."""
    visited = set() if _visited is None else _visited
    if isinstance(value, Mapping | list | tuple | deque):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from named_leaves(item, f"{name}[{key!r}]", visited)
    elif isinstance(value, (Tensor, *_OPAQUE)) or not (attributes := _tensor_attributes(value)):
        yield name, value
    elif id(value) not in visited:
        visited.add(id(value))
        for key, item in attributes.items():
            yield from named_leaves(item, f"{name}.{key}", visited)


def attributes_of(value: Any) -> dict[str, Any]:
    """An instance's own attributes, from its `__dict__` and its slots."""
    state = object.__getstate__(value)
    parts = state if isinstance(state, tuple) else (state,)
    return {name: item for part in parts if isinstance(part, dict) for name, item in part.items()}


def _tensor_attributes(value: Any) -> dict[str, Any]:
    """The attributes to search for tensors. Empty for a non-container, such as a tokenizer or a Pillow image.

    Of a plain object, only tensors and lists or dicts of tensors are taken: other attributes may refer to anything.
    """
    attributes = attributes_of(value)
    is_dataclass = dataclasses.is_dataclass(value)

    def holds_tensors(item: Any, depth: int) -> bool:
        if isinstance(item, Mapping | list | tuple):  # Only the first items of a long container are inspected.
            items = islice(item.values() if isinstance(item, Mapping) else item, _ITEMS_INSPECTED)
            return depth > 0 and any(holds_tensors(each, depth - 1) for each in items)
        return isinstance(item, Tensor)

    return {name: item for name, item in attributes.items() if is_dataclass or holds_tensors(item, depth=3)}


def _with_items(container: Any, changes: dict[Any, Any]) -> Any:
    if isinstance(container, tuple):
        items = [changes.get(index, item) for index, item in enumerate(container)]
        with suppress(TypeError):  # torch's own result types raise it.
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
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.to(torch.float64) if tensor.is_floating_point() else tensor  # `double` drops torchvision's types.


def sums_of_bits(tensors: list[Tensor]) -> list[int]:
    """A cheap checksum of each tensor: the sum of its bits as integers, which is exact in any order."""
    sums = []
    for tensor in map(Tensor.detach, tensors):
        if tensor.layout != torch.strided:
            tensor = tensor.coalesce().values() if tensor.is_sparse else tensor.values()
        tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
        bits = tensor.view(_INTEGERS[tensor.element_size()])
        sums.append(bits.sum(dtype=torch.int32 if bits.element_size() <= 4 else torch.int64).long())
    return torch.stack([each.to(sums[0].device) for each in sums]).tolist() if sums else []  # One copy to the host.
