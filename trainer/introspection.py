"""What a user's code refers to, read from its bytecode without running it."""

import dis
import functools
import inspect
from collections.abc import Collection, Iterable, Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

_LIBRARIES = ("accelerate", "numpy", "timm", "torch", "torchvision", "trainer")


def names_in(code: CodeType) -> Iterator[str]:
    """The global variables and attributes that it reads, also in its lambdas. Those of `self` come as self.NAME."""
    previous: Any = None
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            is_own = previous == "self" and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD")
            yield f"self.{instruction.argval}" if is_own else instruction.argval
        elif isinstance(instruction.argval, CodeType):
            yield from names_in(instruction.argval)
        if instruction.opname != "EXTENDED_ARG":
            loads_two = isinstance(instruction.argval, tuple) and "LOAD_FAST" in instruction.opname
            previous = instruction.argval[-1] if loads_two else instruction.argval


def global_variables(function: FunctionType) -> dict[str, Any]:
    return {name: function.__globals__[name] for name in names_in(function.__code__) if name in function.__globals__}


class Subclassing:
    """How a task's own classes differ from the base classes that we ship."""

    def __init__(self, task: object, bases: Collection[type]) -> None:
        self._task, self._bases = task, bases
        self._classes = [cls for cls in type(task).__mro__ if cls is not object]

    def overrides(self, method: str) -> bool:
        return bool(self._overrides(method))

    def reaches_base(self, method: str) -> bool:
        """Whether our implementation may run: each override, if there is any, calls a method of that name."""
        return all(method in _names(override) for override in self._overrides(method))

    def mentions(self, *names: str, within: Iterable[str] | None = None) -> bool:
        """Whether the task's own methods, or the functions that they call, read any of those names."""
        if within is not None:
            return any(not _names(each).isdisjoint(names) for method in within for each in self._overrides(method))
        return not self._all_names.isdisjoint(names)

    def may_read(self, setting: str) -> bool:
        """It errs towards yes: a task that hands its whole Config to a library may read any setting."""
        spellings = {"lr": ["peak_lr"], "class_weights": ["self.class_weights"]}.get(setting, [])
        return self.mentions(setting, *spellings, "as_dict", "asdict", "vars", "optimizer_kwargs", "scheduler_kwargs")

    @functools.cached_property
    def _all_names(self) -> set[str]:
        own = (cls for cls in self._classes if cls not in self._bases and not _is_harness(cls))
        return {name for cls in own for member in vars(cls).values() for name in _names(member)}

    def _overrides(self, method: str) -> list[Any]:
        found = [vars(self._task)[method]] if callable(vars(self._task).get(method)) else []
        for cls in (cls for cls in self._classes if method in vars(cls) and not _is_harness(cls)):
            if cls in self._bases:
                break
            found.append(vars(cls)[method])
        return found


def _is_harness(cls: type) -> bool:
    """`trainer check` and `trainer bench` wrap a task in a subclass of their own."""
    return cls.__module__.startswith(("trainer.check.", "trainer.bench."))


def _names(member: Any) -> set[str]:
    """Of a method or property, and of the user's functions and classes that it refers to."""
    names: set[str] = set()
    waiting, seen = [member], set[FunctionType]()
    while waiting:
        function = _function_of(waiting.pop())
        if function is None or function in seen:
            continue
        seen.add(function)
        names.update(names_in(function.__code__))
        for called in [*global_variables(function).values(), *_enclosed(function)]:
            if isinstance(called, FunctionType | type) and str(called.__module__).partition(".")[0] not in _LIBRARIES:
                waiting += vars(called).values() if isinstance(called, type) else [called]
    return names


def _enclosed(function: FunctionType) -> Iterator[Any]:
    """Such as the method inside a decorator's wrapper. `super()` encloses the class, which is not meant."""
    return (value for name, value in enclosing_variables(function) if name != "__class__")


def enclosing_variables(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # It has not been assigned yet.
            continue


def _function_of(member: Any) -> FunctionType | None:
    if isinstance(member, property):
        member = member.fget
    elif isinstance(member, functools.cached_property | functools.partial):
        member = member.func
    elif isinstance(member, classmethod | staticmethod | MethodType):
        member = member.__func__
    function = inspect.unwrap(member) if isinstance(member, FunctionType) else None
    return function if isinstance(function, FunctionType) else None
