"""What a user's code refers to, read from its bytecode without running it."""

import dis
import functools
import inspect
import os
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__))
_LIBRARY_FOLDERS = (*{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")}, _PACKAGE_FOLDER)


def is_user_code(definition: Any) -> bool:
    """Whether a function, class or module is the user's own, and not Python's, ours or an installed library's."""
    module = definition if isinstance(definition, ModuleType) else sys.modules.get(str(definition.__module__))
    if (file := getattr(module, "__file__", None)) is None:  # It is built in, or was typed at a prompt.
        return getattr(module, "__name__", "__main__") == "__main__"
    return not file.startswith(tuple(folder + os.sep for folder in _LIBRARY_FOLDERS))


@functools.cache
def names_in(code: CodeType) -> tuple[str, ...]:
    """The globals and attributes that the code and its lambdas read. Attributes of `self` are given as self.NAME."""
    names: list[str] = []
    previous: Any = None
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            is_own = previous == "self" and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD")
            names.append(f"self.{instruction.argval}" if is_own else instruction.argval)
        elif isinstance(instruction.argval, CodeType):
            names += names_in(instruction.argval)
        if instruction.opname != "EXTENDED_ARG":
            loads_two = isinstance(instruction.argval, tuple) and "LOAD_FAST" in instruction.opname
            previous = instruction.argval[-1] if loads_two else instruction.argval
    return tuple(names)


def global_variables(function: FunctionType) -> dict[str, Any]:
    return {name: function.__globals__[name] for name in names_in(function.__code__) if name in function.__globals__}


class Subclassing:
    """How a task's own classes differ from the base classes that we ship."""

    def __init__(self, task_class: type, attributes: Mapping[str, Any], bases: Collection[type]) -> None:
        """`attributes` are those of the task instance, because assigning one can also override a method."""
        classes = (cls for cls in task_class.__mro__ if cls is not object)
        # `trainer check` wraps a task in a subclass, which is not the task's own.
        self._classes = [cls for cls in classes if not cls.__module__.startswith("trainer.cli.")]
        self._callables = {name: value for name, value in attributes.items() if callable(value)}
        self._bases = bases

    def overrides(self, method: str) -> bool:
        return bool(self._overrides(method))

    def defines(self, method: str) -> bool:
        """Whether any class but the Trainer itself has the method."""
        return self.overrides(method) or sum(method in vars(base) for base in self._bases) > 1

    def reaches_base(self, method: str) -> bool:
        """Whether the base implementation may run: every override of the method calls a method of the same name."""
        return all(method in _names_read(override) for override in self._overrides(method))

    def mentions(self, *names: str, within: Iterable[str] | None = None) -> bool:
        """Whether the task's own methods, or the functions that they call, read any of those names."""
        if within is not None:
            overrides = (each for method in within for each in self._overrides(method))
            return any(not _names_read(each).isdisjoint(names) for each in overrides)
        return any(name in names for function in self._functions for name in names_in(function.__code__))

    def may_read(self, setting: str) -> bool:
        """Whether the task may read the setting. If it hands its whole Config to a library, it may read any."""
        spellings = {"lr": ["peak_lr"], "class_weights": ["self.class_weights"]}.get(setting, [])
        return self.mentions(setting, *spellings, "as_dict", "asdict", "vars", "optimizer_kwargs", "scheduler_kwargs")

    def holds(self, value: Any, *attributes: str) -> bool:
        """Whether the task, or its code, has a callable, such as a criterion, with that value as an attribute."""
        used = (each for function in self._functions for each in _values_used(function))
        objects = [*self._callables.values(), *used]
        layers = (each for each in objects if callable(each) and not isinstance(each, type))
        return any(getattr(each, "__dict__", {}).get(name) == value for each in layers for name in attributes)

    def variables(self) -> dict[str, Any]:
        """The attributes of the task's own classes, and the global and enclosing variables that its code names."""
        found = {name: value for cls in self._classes if cls not in self._bases for name, value in vars(cls).items()}
        for function in self._functions:
            found |= global_variables(function) | dict(enclosing_variables(function))
        return dict(sorted(found.items(), key=lambda item: item[0]))

    @functools.cached_property
    def _functions(self) -> set[FunctionType]:
        own = (cls for cls in self._classes if cls not in self._bases)
        return {function for cls in own for member in vars(cls).values() for function in _reachable_functions(member)}

    def _overrides(self, method: str) -> list[Any]:
        found = [self._callables[method]] if method in self._callables else []
        for cls in (cls for cls in self._classes if method in vars(cls)):
            if cls in self._bases:
                break
            found.append(vars(cls)[method])
        return found


def methods_that_mention(cls: type, name: str) -> set[str]:
    """The methods that read the name, themselves or in the user's functions that they call. torch's are left out."""
    owners = (owner for owner in cls.__mro__ if not owner.__module__.startswith("torch."))
    members = (item for owner in owners for item in vars(owner).items())
    methods = ((key, member) for key, member in members if isinstance(member, FunctionType | staticmethod))
    return {key for key, member in methods if not key.startswith("__") and name in _names_read(member)}


def _names_read(member: Any) -> set[str]:
    return {name for function in _reachable_functions(member) for name in names_in(function.__code__)}


def _reachable_functions(member: Any) -> set[FunctionType]:
    """A method or property, and the user's functions and classes that it refers to, directly or through a module."""
    pending = [member]
    reached: set[FunctionType] = set()
    while pending:
        function = _function_of(pending.pop())
        if function is None or function in reached:
            continue
        reached.add(function)
        for each in _values_used(function):
            if isinstance(each, FunctionType | type) and is_user_code(each):
                pending += vars(each).values() if isinstance(each, type) else [each]
    return reached


def _values_used(function: FunctionType) -> list[Any]:
    # Calling `super()` puts the class itself in the closure. That does not count as a reference.
    enclosed = [value for name, value in enclosing_variables(function) if name != "__class__"]
    values = [*global_variables(function).values(), *enclosed]
    for value in values:  # The list grows during the loop, so that package.module.function is found too.
        if isinstance(value, ModuleType) and is_user_code(value):
            named = (vars(value)[name] for name in names_in(function.__code__) if name in vars(value))
            values += [each for each in named if not any(each is known for known in values)]
    return values


def enclosing_variables(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has not been assigned yet.
            yield name, cell.cell_contents


def _function_of(member: Any) -> FunctionType | None:
    if isinstance(member, property):
        member = member.fget
    elif isinstance(member, functools.cached_property | functools.partial):
        member = member.func
    elif isinstance(member, classmethod | staticmethod | MethodType):
        member = member.__func__
    function = inspect.unwrap(member) if isinstance(member, FunctionType) else None
    return function if isinstance(function, FunctionType) else None
