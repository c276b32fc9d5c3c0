"""References to classes, written as `file.py:Class` or `module:Class`."""

import functools
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from trainer.core.errors import UsageError, suggestion

_TIMM_SOURCES = ("hf-hub:", "hf_hub:", "local-dir:", "timm:")


def is_reference(text: str) -> bool:
    return ":" in text and not text.startswith(_TIMM_SOURCES)


def resolve(reference: str) -> Any:
    where, _, name = reference.rpartition(":")
    if not where:
        raise UsageError(f"{reference!r} does not name a class. Write file.py:Class or module:Class.")
    module = _import_file(Path(where).resolve()) if where.endswith(".py") else _import_module(where)
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise UsageError(f"{where} defines no {name}.{suggestion(name, dir(module))}") from None


def reference_to(cls: type) -> str:
    """The name under which a run records its task."""
    if cls.__module__.startswith("trainer."):
        return f"trainer:{cls.__qualname__}"
    module = sys.modules.get(cls.__module__)
    file = getattr(module, "__file__", None)
    return f"{Path(file).resolve() if file and '.' not in cls.__module__ else cls.__module__}:{cls.__qualname__}"


def _import_module(name: str) -> ModuleType:
    if "" not in sys.path:  # `python -m trainer` looks in the working folder; the `trainer` script should too.
        sys.path.append("")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UsageError(f"There is no module {name}. For a file, write {name}.py:Class.") from None


@functools.cache
def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UsageError(f"There is no file {path}.")
    sys.path.append(str(path.parent))  # for its own imports, and for workers that are spawned
    known = importlib.util.find_spec(path.stem) if path.stem.isidentifier() else None
    if known and known.origin and Path(known.origin).resolve() == path:
        return importlib.import_module(path.stem)
    # Another module has the file's name, or the name is not one that `import` accepts.
    spec = importlib.util.spec_from_file_location(f"_file_{len(sys.modules)}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
