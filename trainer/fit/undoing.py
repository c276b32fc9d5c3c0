"""Putting Python objects back as they were, after code of a user's has been run only to try it."""

import copy
from collections import deque
from collections.abc import Callable, Collection, Iterable
from functools import cached_property, partial
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.core.shards import is_sharded
from trainer.libraries.torch_internals import forward_hooks, forward_pre_hooks, own_buffers, unsaved_buffers

MOST_BYTES = 64 << 20
"""A larger tensor is most likely data, and is not copied."""
_MOST_ITEMS = 10_000
_BOOKKEEPING = set(vars(nn.Module()))  # What a checkpoint holds of that is loaded from it.


class Memory:
    """What some objects' attributes are now, and what the containers and tensors among them hold."""

    def __init__(self, copied_at_any_size: Collection[Any] = (), room: int = 4 * MOST_BYTES) -> None:
        self._large = set(map(id, copied_at_any_size))
        self._room = room
        self._seen: set[int] = set()
        self._undo: list[Callable[[], object]] = []

    def put_back(self) -> None:
        for undo in self._undo:
            undo()

    def add_object(self, owner: Any, but: Collection[str] = ()) -> None:
        def is_ours(name: str) -> bool:
            return name not in but and not isinstance(getattr(type(owner), name, None), cached_property)

        def put_back() -> None:
            for name in list(filter(is_ours, vars(owner).keys() - before.keys())):
                del vars(owner)[name]
            vars(owner).update(before)

        before = {name: value for name, value in vars(owner).items() if is_ours(name)}
        self._undo.append(put_back)
        for value in before.values():
            self.add_value(value)

    def add_layers(self, models: Iterable[nn.Module]) -> None:
        """All but their `state_dict`: plain attributes, hooks, and buffers that are not persistent."""
        for layer in (layer for model in models for layer in model.modules()):
            self.add_object(layer, but=_BOOKKEEPING)
            self.add_value(forward_hooks(layer))
            self.add_value(forward_pre_hooks(layer))
            buffers = {name: own_buffers(layer).get(name) for name in unsaved_buffers(layer)}
            self._undo.append(partial(own_buffers(layer).update, buffers))
            self.add_value(buffers)

    def add_value(self, value: Any) -> None:
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor | np.ndarray):
            if is_plain_array(value) and (value.nbytes <= min(MOST_BYTES, self._room) or id(value) in self._large):
                self._room -= value.nbytes * (id(value) not in self._large)
                self._undo.append(partial(fill, value, copy_of(value)))
        elif isinstance(value, dict | list | deque | set | tuple):
            items = list(value.values() if isinstance(value, dict) else value)
            if not isinstance(value, tuple):
                self._undo.append(partial(_refill, value, list(value), items))
            for item in items if len(items) <= _MOST_ITEMS else ():
                self.add_value(item)


def is_plain_array(value: Any) -> bool:
    if isinstance(value, Tensor):
        is_dense = value.layout == torch.strided and not (value.is_nested or value.is_quantized or value.is_meta)
        return is_dense and not (isinstance(value, nn.Parameter) or is_sharded(value))
    return type(value) is np.ndarray and value.dtype.kind in "biuf"


def copy_of(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else copy.copy(value)


def fill(live: Any, values: Any) -> bool:
    """Give an array those values in place, as something else may refer to it too. Returns whether it could."""
    if not is_plain_array(live) or type(live) is not type(values):
        return False
    if any(getattr(live, name, None) != getattr(values, name, None) for name in ("shape", "dtype", "device")):
        return False
    if isinstance(live, np.ndarray):
        if live.flags.writeable:
            live[...] = values
        return live.flags.writeable
    if torch.equal(live, values):  # It may be expanded, or be needed for a gradient.
        return True
    if 0 in live.stride() or live.is_inference():
        return False
    live.detach().copy_(values)
    return True


def _refill(container: Any, keys: list[Any], items: list[Any]) -> None:
    now = container.values() if isinstance(container, dict) else container
    if len(now) != len(items) or not all(map(is_, now, items)):
        container.clear()
        if isinstance(container, dict):
            for key, item in zip(keys, items, strict=True):
                container[key] = item
        else:
            (container.update if isinstance(container, set) else container.extend)(items)
