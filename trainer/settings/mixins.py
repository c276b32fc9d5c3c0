"""One Config for a task that inherits from several classes, each with a Config of its own."""

import copy
import dataclasses
import inspect
import typing
from typing import Any

from trainer.core.errors import UsageError
from trainer.settings.base import Settings


def composed_config(task: type) -> type | None:
    """A Config with the settings of the task and of all its mixins. None if the one that it inherits has them all."""
    for base in (vars(cls).get("Config") for cls in task.__mro__[1:]):
        if isinstance(base, type) and inspect.get_annotations(base) and not dataclasses.is_dataclass(base):
            raise UsageError(f"{base.__qualname__} declares settings, so it needs the @dataclass decorator.")
    found = [vars(cls)["Config"] for cls in task.__mro__ if dataclasses.is_dataclass(vars(cls).get("Config"))]
    bases = [config for config in dict.fromkeys(found) if not any(config in each.__mro__[1:] for each in found)]
    if bases == found[:1] or len(task.__bases__) == 1:
        return None
    # A mixin's Config may be a plain dataclass, whose checks call no others. Those go last, and are called one by one.
    plain = [base for base in bases if not issubclass(base, Settings)]
    ordered = *(base for base in bases if base not in plain), *plain

    def post_init(self: Any) -> None:
        super(config, self).__post_init__()  # type: ignore[arg-type]
        for base in plain:
            if hasattr(base, "__post_init__"):
                base.__post_init__(self)

    namespace = {"__module__": task.__module__, "__post_init__": post_init}
    config = dataclasses.make_dataclass("Config", _redeclared(bases), bases=ordered, namespace=namespace, kw_only=True)
    config.__module__ = task.__module__
    config.__qualname__ = f"{task.__qualname__}.Config"
    return config


def _redeclared(bases: list[Any]) -> list[tuple[str, Any, Any]]:
    """The fields that the bases disagree on. Left to `dataclass`, one base's inherited default would undo another's."""
    owners = type("Order", tuple(bases), {}).__mro__
    fields = []
    for name in dict.fromkeys(name for base in bases for name in base.__dataclass_fields__):
        if len({id(base.__dataclass_fields__[name]) for base in bases if name in base.__dataclass_fields__}) > 1:
            owner: Any = next(cls for cls in owners if name in inspect.get_annotations(cls))
            fields.append((name, typing.get_type_hints(owner)[name], copy.copy(owner.__dataclass_fields__[name])))
    return fields
