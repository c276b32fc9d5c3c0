"""Compact digests of a task's tensors and attributes, which are used to compare two runs."""

import hashlib
import random
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from trainer.core.containers import named_leaves
from trainer.core.shards import whole
from trainer.libraries.torch_internals import own_buffers, own_parameters, unsaved_buffers

_VALUES_KEPT = 2048
_LIBRARIES = ("trainer", "torch", "torchvision", "accelerate", "timm", "numpy", "builtins", "typing", "pathlib")
_MODULE_INTERNALS = vars(nn.Module()).keys() - {"training"}
GENERATOR, LENGTH = "generator", "length"


class Digest(NamedTuple):
    exact: str
    """A hash, which is equal only for values that are equal bit for bit."""
    numbers: np.ndarray
    """Evenly spaced values and the mean, for comparing up to rounding."""
    kind: str = "value"

    def distance(self, other: "Digest") -> float:
        """The largest difference, relative for values above 1. Infinite if the two cannot be compared as numbers."""
        if self.exact == other.exact:
            return 0.0
        if self.numbers.shape != other.numbers.shape or not self.numbers.size:
            return np.inf
        mine, theirs = np.nan_to_num(self.numbers), np.nan_to_num(other.numbers)
        return float((np.abs(mine - theirs) / np.maximum(1, np.abs(mine))).max())


def digest(value: Any, kind: str = "value") -> Digest:
    if not isinstance(value, Tensor | int | float | np.number):
        content = value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode()
        return Digest(hashlib.blake2b(content).hexdigest(), np.empty(0), kind)
    if isinstance(value, Tensor):
        value = _dense(whole(value))
        value = torch.view_as_real(value.resolve_conj()) if value.is_complex() else value
    flat = torch.as_tensor(value, dtype=torch.float64).detach().flatten().contiguous().numpy()
    numbers = np.append(flat[:: flat.size // _VALUES_KEPT + 1], flat.sum() / max(1, flat.size))
    return Digest(hashlib.blake2b(flat.tobytes()).hexdigest(), numbers, kind)


def _dense(tensor: Tensor) -> Tensor:
    """The tensor itself, or only its values if it is sparse."""
    return tensor if tensor.layout == torch.strided else tensor.detach().to_sparse().coalesce().values()


def containers(nest: Any, name: str) -> Iterator[tuple[str, Digest]]:
    """The type of each container in a task's state, and the order of its keys."""
    if isinstance(nest, Mapping | list | tuple | deque):
        keys = list(nest) if isinstance(nest, Mapping) else range(len(nest))
        yield f"the type or order of {name}", digest((type(nest).__name__, keys))
        for key in keys:
            yield from containers(nest[key], f"{name}[{key!r}]")


def leaves(nest: Any, name: str) -> Iterator[tuple[str, Digest]]:
    """A digest of every value in a state dict, with its path."""
    for path, leaf in named_leaves(nest, name):
        yield path, digest(sorted(map(repr, leaf)) if isinstance(leaf, set | frozenset) else leaf)


def attributes(task: Any) -> dict[str, Digest]:
    """Digest what no checkpoint holds: attributes of the task, its layers, datasets, classes and their modules."""
    walker = _Walker({id(layer) for model in task.models.values() for layer in model.modules()})
    for name, model in task.models.items():
        walker.walk(model, name, depth=0)
    for name, loader in task.loaders.items():
        dataset = loader.dataset
        while type(dataset).__module__.startswith(("trainer.", "torch.")) and (inner := _wrapped(dataset)) is not None:
            dataset = inner
        walker.walk(dataset, f"the {name} dataset", depth=0)
    for name, value in vars(task).items():
        if name != "state":
            walker.walk(value, f"self.{name}", depth=0)
    for cls in type(task).__mro__[1:]:
        if not _is_library(cls):
            for owner, prefix in (cls, f"{cls.__name__}."), (sys.modules[cls.__module__], "the global "):
                for name, value in list(vars(owner).items()):
                    if not name.startswith("__"):
                        walker.walk(value, prefix + name, depth=0)
    # A dataset's generators are left out, because the loader seeds them.
    seeded = tuple(f"the {name} dataset" for name in task.loaders)
    return {
        name: each for name, each in walker.found.items() if not (each.kind == GENERATOR and name.startswith(seeded))
    }


def _wrapped(dataset: Any) -> Any:
    return vars(dataset).get("dataset", vars(dataset).get("images"))


def _is_library(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in _LIBRARIES


class _Walker:
    def __init__(self, saved_layers: set[int]) -> None:
        self.found: dict[str, Digest] = {}
        self._saved_layers = saved_layers
        self._seen: set[int] = set()

    def walk(self, value: Any, name: str, depth: int) -> None:
        if isinstance(value, torch.Generator):
            self.found[name] = digest(value.get_state(), GENERATOR)
        elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            self.found[name] = digest(value.getstate(), GENERATOR)
        elif isinstance(value, np.random.Generator | np.random.RandomState):
            state = value.bit_generator.state if isinstance(value, np.random.Generator) else value.get_state(False)
            self.found[name] = digest([each.exact for _, each in leaves(state, "")], GENERATOR)
        elif isinstance(value, Tensor | np.ndarray):
            flat = (_dense(value) if isinstance(value, Tensor) else value).reshape(-1)  # It may be a whole dataset.
            self.found[name] = digest(flat[:: len(flat) // 65536 + 1])
        elif value is None or isinstance(value, int | float | str | np.number):
            self.found[name] = digest(value)
        elif id(value) not in self._seen and depth < 4:
            self._seen.add(id(value))
            for inner_name, inner, is_layer in self._children(value, name):
                self.walk(inner, inner_name, depth + (not is_layer))

    def _children(self, value: Any, name: str) -> Iterator[tuple[str, Any, bool]]:
        if isinstance(value, Mapping | list | tuple | deque | set):
            self.found[name] = digest(len(value), LENGTH)
            items = list(value.items() if isinstance(value, Mapping) else enumerate(value))
            yield from ((f"{name}[{key!r}]", item, False) for key, item in items[-16:] if not isinstance(value, set))
        elif isinstance(value, nn.Module):
            plain = {key: item for key, item in vars(value).items() if key not in _MODULE_INTERNALS}
            unsaved = {key: getattr(value, key) for key in unsaved_buffers(value)}
            if id(value) not in self._saved_layers:
                unsaved |= own_parameters(value) | own_buffers(value)
            yield from ((f"{name}.{key}", item, False) for key, item in (plain | unsaved).items())
            yield from ((f"{name}.{key}", layer, True) for key, layer in value.named_children())
        elif not isinstance(value, type | ModuleType) and not _is_library(type(value)):
            yield from ((f"{name}.{key}", item, False) for key, item in getattr(value, "__dict__", {}).items())
