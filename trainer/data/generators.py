"""The random generators that a dataset or its transforms hold, as albumentations' do."""

import functools
import inspect
import os
import random
import sysconfig
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from trainer.core.containers import attributes_of
from trainer.core.seeding import derive_seed
from trainer.libraries.numpy_internals import bit_generator

_KINDS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_PLAIN = (str, bytes, int, float, type(None), np.ndarray, np.generic, torch.Tensor, ModuleType, type)
_LIBRARIES_WITHOUT_ANY = {"accelerate", "logging", "numpy", "pandas", "pathlib", "PIL", "pyarrow", "rich"}
_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))
# The search must stay quick, though a dataset may hold millions of samples.
_MOST_ITEMS = 100
_MOST_OBJECTS = 20_000

OwnGenerators = list[tuple[str, Any]]
"""Each generator, with the name from which its seed is derived."""


def find_generators(owners: Mapping[str, Any]) -> OwnGenerators:
    """The generators that can be reached from those objects' attributes, closures and globals."""
    # Generators in the same state are meant to draw alike, as for an image and its mask, and so share a seed.
    first_with_state: dict[str, str] = {}
    found = ((path, each) for path, each in search(owners, _KINDS) if not isinstance(each, random.SystemRandom))
    return [(first_with_state.setdefault(_state_of(generator), path), generator) for path, generator in found]


def seed_own_generators(generators: OwnGenerators, seed: int) -> None:
    for path, generator in generators:
        own_seed = derive_seed(seed, "own generator", path)
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(own_seed).state
        elif isinstance(generator, np.random.RandomState):
            generator.set_state(np.random.RandomState(type(bit_generator(generator))(own_seed)).get_state(False))
        elif isinstance(generator, torch.Generator):
            _seed_torch(generator, own_seed)
        else:
            generator.seed(own_seed)


def remember_generators(owners: Mapping[str, Any]) -> Callable[[], None]:
    """The result puts the generators that those objects hold back as they are now."""
    undo: list[Callable[[], object]] = []
    for _, each in find_generators(owners):
        if isinstance(each, np.random.Generator):
            undo.append(functools.partial(setattr, each.bit_generator, "state", each.bit_generator.state))
        elif isinstance(each, random.Random):
            undo.append(functools.partial(each.setstate, each.getstate()))
        else:
            state = each.get_state() if isinstance(each, torch.Generator) else each.get_state(legacy=False)
            undo.append(functools.partial(each.set_state, state))

    def put_back() -> None:
        for restore in undo:
            restore()

    return put_back


def _seed_torch(generator: torch.Generator, seed: int) -> None:
    """A CPU generator keeps its `initial_seed`, from which a dataset may derive a fixed seed for each sample."""
    before = generator.get_state()
    generator.manual_seed(seed)
    if generator.device.type == "cpu":
        generator.set_state(torch.cat([before[:8], generator.get_state()[8:]]))


def _state_of(generator: Any) -> str:
    if isinstance(generator, torch.Generator):
        return generator.get_state()[8 if generator.device.type == "cpu" else 0 :].numpy().tobytes().hex()
    if isinstance(generator, random.Random):
        return repr(generator.getstate())
    return repr(bit_generator(generator).state)


def search(owners: Mapping[str, Any], kinds: Any) -> Iterator[tuple[str, Any]]:
    """Each object of those kinds with the shortest path to it, which is the same in every process."""
    global_generators = np.random.random.__self__, random.random.__self__, torch.default_generator  # type: ignore[attr-defined]
    seen = {id(each): each for each in global_generators}
    waiting = deque(owners.items())
    while waiting and len(seen) < _MOST_OBJECTS:
        path, value = waiting.popleft()
        if isinstance(value, _PLAIN) or id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, kinds):
            yield path, value
        else:
            waiting += ((f"{path}.{name}", item) for name, item in _references(value))


def _references(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict):
        keys = (key if isinstance(key, str | int) else place for place, key in enumerate(value))
        yield from islice(zip(keys, value.values(), strict=True), _MOST_ITEMS)
    elif isinstance(value, list | tuple):
        yield from enumerate(islice(value, _MOST_ITEMS))
    elif isinstance(value, functools.partial):
        yield from {"func": value.func, "args": value.args, **value.keywords}.items()
    elif isinstance(value, MethodType) or inspect.isbuiltin(value):  # such as `generator.normal`
        yield from (("self", value.__self__), ("func", getattr(value, "__func__", None)))
    elif isinstance(value, FunctionType):
        yield from _variables(value)
    elif _package(type(value)) not in _LIBRARIES_WITHOUT_ANY:
        if _package(type(value)) == "trainer":  # Of our own objects, only a dataset's wrapper leads to a user's.
            yield from ((name, getattr(value, name, None)) for name in ("images", "dataset"))
            return
        yield from attributes_of(value).items()
        for owner in type(value).__mro__:
            if _package(owner) not in ("builtins", "torch", "trainer", "typing"):
                yield from vars(owner).items()


def _variables(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """A function's defaults, and the enclosing and global variables that it names."""
    if _package(function) in (*_LIBRARIES_WITHOUT_ANY, "torch", "trainer"):
        return
    yield "defaults", (function.__defaults__, function.__kwdefaults__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has not been assigned yet.
            yield name, cell.cell_contents
    # Following all of an installed package's globals would lead through the whole of it.
    is_installed = function.__code__.co_filename.startswith(_LIBRARY_FOLDERS)
    for name in _names_in(function.__code__):
        if name in function.__globals__ and (not is_installed or isinstance(function.__globals__[name], _KINDS)):
            yield name, function.__globals__[name]


def _names_in(code: CodeType) -> Iterator[str]:
    """`inspect.getclosurevars` misses the names that only a lambda or a comprehension uses."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _package(definition: Any) -> str:
    return str(definition.__module__).partition(".")[0]
