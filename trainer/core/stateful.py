"""Objects with a `state_dict`, among plain values in dicts and lists, such as a task's `self.state`."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from trainer.core.containers import map_tensors
from trainer.core.errors import UsageError

_MARKER = "__state_dict__"


def is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict") and not isinstance(value, type)


def stateful_objects(nest: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Each such object, with the Python expression that reaches it."""
    if is_stateful(nest):
        yield path, nest
    for key, item in _entries(nest):
        yield from stateful_objects(item, f"{path}[{key!r}]")


def as_states(nest: Any) -> Any:
    """The same structure with each such object replaced by its state. A container without any is not copied."""
    if is_stateful(nest):
        state = nest.state_dict()
        if type(state) is dict:  # A scheduler's may hold its functions, which the rebuilt object has already.
            state = {key: value for key, value in state.items() if is_stateful(value) or not callable(value)}
        return {_MARKER: as_states(state)}
    return _with_changes(nest, lambda key, item: as_states(item))


def with_objects(saved: Any, live: Any, path: str, load: Callable[[Any, Any], None]) -> Any:
    """The saved structure, with each state loaded into the object that `live` has in its place, and replaced by it."""
    if type(saved) is dict and saved.keys() == {_MARKER}:
        if not is_stateful(live):
            raise UsageError(
                f"{path} was saved from an object, which this start has not created. Create it in __init__."
            )
        load(live, with_objects(saved[_MARKER], live.state_dict(), path, load))
        return live
    places = dict(_entries(live))
    return _with_changes(saved, lambda key, item: with_objects(item, places.get(key), f"{path}[{key!r}]", load))


def placed_on(device: torch.device, nest: Any) -> Any:
    """The same structure with its tensors and modules on the device. Such objects are never replaced by copies."""
    if is_stateful(nest):
        return nest.to(device) if isinstance(nest, nn.Module) else nest
    if any(stateful_objects(nest, "")):
        return _with_changes(nest, lambda key, item: placed_on(device, item))
    return map_tensors(lambda tensor: tensor.to(device), nest)


def _entries(nest: Any) -> list[tuple[Any, Any]]:
    if isinstance(nest, dict):
        return list(nest.items())
    is_of_numbers = isinstance(nest, list) and nest and isinstance(nest[0], int | float | str)  # It may be long.
    return list(enumerate(nest)) if isinstance(nest, list) and not is_of_numbers else []


def _with_changes(nest: Any, change: Callable[[Any, Any], Any]) -> Any:
    changes = {key: new for key, item in _entries(nest) if (new := change(key, item)) is not item}
    result = copy.copy(nest) if changes else nest
    for key, item in changes.items():
        result[key] = item
    return result
