"""The base class of every Config, the roles that a setting can have, and the conversion of values to their types."""

import argparse
import dataclasses
import functools
import inspect
import json
import math
import os
import re
import types
import typing
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import jsonargparse
import yaml
from accelerate.utils import convert_file_size_to_int

from trainer.core.errors import UsageError, flag
from trainer.core.spelling import add_setting
from trainer.settings.other_trainers import refuse_unknown_settings

# A field's metadata gives its setting roles. A user's Config writes them as plain dicts.
MAY_CHANGE = {"may_change_on_resume": True}
"""A run is resumed even if the setting has changed."""
PER_NODE = {"may_differ_between_nodes": True}
"""The ranks need not have been given the same value."""
TRAINING_ONLY = {"training_only": True}
"""`load` ignores the stored value, because it describes the machine or how training began."""
NEW_RUN_ONLY = {"new_run_only": True}
"""The setting chooses the initial weights, so it is refused for a run that continues from a checkpoint."""
CHANGES_SCORES = {"changes_scores": True}
"""If the setting changes, earlier scores cannot be compared with later ones, so the best checkpoint is forgotten."""
# With {"alternative_to": [names]}, a flag for either side drops a recipe's value for the other.
# With {"belongs_to": name}, a flag that changes that setting drops a recipe's value for this one.
# With {"unread_if": reason}, a setting that was given, and that nothing reads, is reported with that reason.
FOR_OPTIMIZER = {"unread_if": "builds its own optimizer. Use self.optimizer(model), or read the setting there"}
FOR_SCHEDULE = {"unread_if": "has a torch scheduler, or overrides lr_factor. Use self.schedule(step, total) there"}
FOR_LOSS = {"unread_if": "has its own loss. Read the setting there"}
FOR_EMA = {"unread_if": "keeps no EMA. Give --model-ema"}
FOR_LENGTH = {"unread_if": "gives each phase a length"}


class DefaultInt(int):
    """A default that can be told from the same number given on purpose, because what is passed in may replace it."""


class DefaultStr(str):
    """The same for text."""


class Contradiction(str):
    """Says that a setting asks for another run than the one that is made. It is refused if the user has set it."""

    setting: str

    def __new__(cls, setting: str, message: str) -> Self:
        self = super().__new__(cls, message)
        self.setting = setting
        return self


for _dumper in yaml.Dumper, yaml.SafeDumper:  # Users write their Configs to YAML.
    _dumper.add_representer(DefaultInt, lambda dumper, value: dumper.represent_int(int(value)))
    _dumper.add_representer(DefaultStr, lambda dumper, value: dumper.represent_str(str(value)))


@dataclasses.dataclass(kw_only=True)
class Settings:
    """Each field is a flag, a recipe key and a line of `--help`, under the class that declares it."""

    __slots__ = "__dict__", "__weakref__", "_from_recipe", "_is_final"  # These two are kept out of `vars(config)`.

    def __new__(cls, *_: Any, **given: Any) -> Self:
        if given and not (signature := inspect.getfullargspec(cls.__init__)).varkw:
            refuse_unknown_settings(cls.__qualname__, given, [*signature.args[1:], *signature.kwonlyargs])
        return super().__new__(cls)

    def __post_init__(self) -> None:
        cls = type(self)
        if "__dataclass_fields__" not in vars(cls) and cls.__annotations__:
            raise UsageError(f"{cls.__qualname__} declares settings, so it needs the @dataclass decorator.")
        untouched = left_at_default(self)
        for name, value in self.as_dict().items():
            if name not in untouched:
                setattr(self, name, _convert(cls, name, value))

    def as_dict(self) -> dict[str, Any]:
        """The settings as plain JSON values."""
        return {name: _as_json_value(name, value) for name, value in _values(self).items()}

    def mark_used(self, role: Mapping[str, str]) -> None:
        """Say that the settings with a role such as `FOR_LOSS` are in use, whichever of them are read just now."""

    def refuse_writes(self, refuses: bool = True) -> None:
        object.__setattr__(self, "_is_final", refuses)

    def __setattr__(self, name: str, value: Any) -> None:
        if getattr(self, "_is_final", False) and name in self.__dataclass_fields__ and vars(self)[name] != value:
            raise UsageError(
                f"config.{name} cannot be changed once training has begun, because the run is stored and resumed by "
                "its settings. Keep a value that changes in self.state, or make a new Trainer."
            )
        object.__setattr__(self, name, value)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)  # A copy may be changed.

    def note_recipe(self, names: Collection[str]) -> None:
        """These settings have come from a recipe, so one flag may switch off a feature that they tune."""
        object.__setattr__(self, "_from_recipe", set(names))

    def set_by_user(self) -> set[str]:
        return changed_from_default(type(self), self.as_dict()) - getattr(self, "_from_recipe", set())

    def warnings_about_unused(self) -> Iterator[str]:
        """Yield a warning for each setting that was changed, but has no effect because of other settings."""
        yield from ()

    def changed_without(self, names: str, needed: object, wording: str, is_harmless: bool = False) -> Iterator[str]:
        """With `is_harmless`, the run is as the user asked all the same."""
        for field in dataclasses.fields(self):
            if not needed and field.name in names.split() and getattr(self, field.name) != default_of(field):
                message = f"{flag(field.name)} has no effect without {wording}."
                yield message if is_harmless else Contradiction(field.name, message)

    def overridden(self, name: str, by: str) -> Iterator[str]:
        if getattr(self, by) is not None and name in changed_from_default(type(self), self.as_dict()):
            yield f"{flag(name)} has no effect, as {flag(by)} overrides it."

    def require(self, names: str, holds: Callable[[Any], bool], wording: str) -> None:
        """Refuse any of the space-separated settings that is set to a value for which `holds` is false."""
        for name in names.split():
            value = getattr(self, name)
            if value is not None and not holds(value):
                raise UsageError(f"{flag(name)} is {value}, but must be {wording}.")


def check_config(config: Any, expected: type) -> None:
    """Accept a user's Config that adds settings, but refuse another task's, whose settings nothing would read."""
    if not isinstance(config, Settings):
        advice = "Give a model as model=, after the Config." if hasattr(config, "forward") else ""
        raise UsageError(f"Expected a {expected.__qualname__}, but got a {type(config).__name__}. {advice}".rstrip())
    if type(config).__qualname__.endswith(".Config") and not issubclass(expected, type(config)):
        raise UsageError(f"This task reads a {expected.__qualname__}, not a {type(config).__qualname__}.")


def settings_with(config: type, role: str) -> dict[str, Any]:
    """Map each setting that has the role to the role's value. A subclass that changes a default keeps the role."""
    values: dict[str, Any] = dict.fromkeys(setting_types(config))
    for owner in reversed(config.__mro__):
        fields = vars(owner).get("__dataclass_fields__", {})
        values |= {name: field.metadata[role] for name, field in fields.items() if role in field.metadata}
    return {name: value for name, value in values.items() if value}


def superseded_settings(config: type, given: Collection[str]) -> set[str]:
    """Both settings of each pair of alternatives, such as epochs and steps, of which at least one is `given`."""
    pairs = [{name, other} for name, others in settings_with(config, "alternative_to").items() for other in others]
    return {name for pair in pairs if not pair.isdisjoint(given) for name in pair}


def details_of(config: type, choices: Collection[str]) -> set[str]:
    """The settings that belong to any of `choices`, as the optimizer's arguments belong to the choice of optimizer."""
    return {name for name, choice in settings_with(config, "belongs_to").items() if choice in choices}


def seconds(duration: float | str) -> float:
    """Parse a number, 90s, 15m, 4h or 2d, or SLURM's [D-]HH:MM:SS or MM:SS. Anything else gives NaN."""
    text = str(duration)
    units = {"s": 1, "m": 60, "h": 3600, "d": 86400}
    if clock := re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d\d)", text):
        return sum(int(count or 0) * units[unit] for count, unit in zip(clock.groups(), "dhms", strict=True))
    amount = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?([smhd]?)", text)
    return float(amount[1]) * units[amount[2] or "s"] if amount else math.nan


def byte_count(size: int | str, what: str) -> int:
    """Parse a number of bytes, or a size such as 64MB or 1.5GiB."""
    with suppress(ValueError):  # Accelerate would take the b of 20gb for bits.
        if count := int(size) if str(size).isdecimal() else convert_file_size_to_int(str(size).upper()):
            return count
    raise UsageError(f"{what} is {size}, but must be a size such as 64MB or 20GB.")


def step_range(text: str) -> range:
    """The steps A:B, with both ends, or the step A. It is empty if the text is neither, or names step 0."""
    ends = re.fullmatch(r"([1-9]\d*)(?::(\d+))?", text.strip())
    return range(int(ends[1]), int(ends[2] or ends[1]) + 1) if ends else range(0)


def left_at_default(config: Settings) -> set[str]:
    """Of the settings whose default is a DefaultInt or a DefaultStr, those that were not given."""
    return {name for name, value in vars(config).items() if isinstance(value, DefaultInt | DefaultStr)}


def values_to_rebuild(config: Settings) -> dict[str, Any]:
    """Plain values for building the Config again in another process, where what was not given must stay so."""
    untouched = left_at_default(config)
    return {name: value for name, value in config.as_dict().items() if name not in untouched}


def _values(config: Settings) -> dict[str, Any]:
    """From `vars`, which does not count as reading the settings."""
    return {field.name: vars(config).get(field.name, field.default) for field in dataclasses.fields(config)}


def default_of(field: dataclasses.Field) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def changed_from_default(config: type, values: Mapping[str, Any]) -> set[str]:
    return {field.name for field in dataclasses.fields(config) if values[field.name] != default_of(field)}


def _as_json_value(name: str, value: Any) -> Any:
    def encode(item: Any) -> Any:
        if isinstance(item, os.PathLike):
            return os.fspath(item)
        if hasattr(item, "tolist"):  # numpy's numbers, as a sweep makes them
            return item.tolist()
        raise UsageError(f"{flag(name)} holds {item!r}. Settings are stored, so they must be plain JSON values.")

    return json.loads(json.dumps(value, default=encode))


@functools.cache
def setting_types(cls: type) -> dict[str, Any]:
    hints = typing.get_type_hints(cls)
    for owner in (owner for owner in cls.__mro__ if owner.__module__.startswith("trainer.")):
        for name, ours in inspect.get_annotations(owner).items():
            if name in hints and not _may_replace(hints[name], ours):
                raise UsageError(
                    f"{cls.__qualname__} declares {name} as {_describe_type(hints[name])}, but {flag(name)} is one of "
                    f"the Trainer's settings, and is {_describe_type(ours)}. Give yours another name."
                )
            if name in hints and type(None) in alternatives(ours):  # The tools and paired flags unset it.
                hints[name] |= None
    types_by_name = {field.name: hints[field.name] for field in dataclasses.fields(cls)}
    for name, hint in types_by_name.items():
        add_setting(name, bool in kinds(hint), choices_of(hint))
    return types_by_name


def choices_of(hint: Any) -> list[str]:
    literals = (member for member in alternatives(hint) if typing.get_origin(member) is typing.Literal)
    return [str(choice) for member in literals for choice in typing.get_args(member)]


def _may_replace(hint: Any, ours: Any) -> bool:
    """A subclass may declare a setting again to change its default, with a narrower or a wider type."""

    def plain_types(hint: Any) -> set[Any]:
        literals = (member for member in alternatives(hint) if typing.get_origin(member) is typing.Literal)
        found = kinds(hint) | {type(value) for member in literals for value in typing.get_args(member)}
        alike: dict[Any, Any] = {Path: str, tuple: list, Sequence: list, Mapping: dict}
        return {alike.get(kind, kind) for kind in found} - {typing.Literal, type(None)}

    theirs, own = plain_types(hint), plain_types(ours)
    return bool(Any in theirs or not theirs or theirs & own or (int in theirs and float in own))


def alternatives(hint: Any) -> tuple[Any, ...]:
    """The members of a union, or the type alone."""
    return typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)


def kinds(hint: Any) -> set[Any]:
    """The bare types that a setting may have: `list[int] | None` gives list and NoneType."""
    return {typing.get_origin(member) or member for member in alternatives(hint)}


@functools.cache
def _converter(hint: Any) -> jsonargparse.ArgumentParser:
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    # Given a type for a dict's values, jsonargparse would import any `class_path` that a stored run held.
    parser.add_argument("--value", type=dict if dict in kinds(hint) else hint)
    return parser


def _convert(cls: type, name: str, value: Any) -> Any:
    hint = setting_types(cls)[name]
    if type(value) in alternatives(hint):
        return value
    if str in kinds(hint) and type(value) is int and int not in kinds(hint):  # a folder named 2024, in YAML
        return str(value)
    if list in kinds(hint) and isinstance(value, int | float):
        value = [value]
    if list[str] in alternatives(hint) and isinstance(value, str | list) and value != "null":
        return [str(item) for item in (value if isinstance(value, list) else [value])]  # A layer may be named 0.
    if value is not None:
        with suppress(argparse.ArgumentError):
            return _converter(hint).parse_object({"value": value}).value
    raise UsageError(f"{flag(name)} is {value!r}, but must be {_describe_type(hint)}.")


def _describe_type(hint: Any) -> str:
    words = {int: "a whole number", float: "a number", bool: "true or false", str: "text", dict: "KEY=VALUE pairs"}

    def describe(member: Any) -> str:
        origin, inner = typing.get_origin(member), typing.get_args(member)
        if origin is typing.Literal:
            return "one of " + ", ".join(map(str, inner))
        if origin is list:
            return f"a list, each item {_describe_type(inner[0])}"
        return words.get(origin or member, str(member))

    return " or ".join(describe(member) for member in alternatives(hint) if member is not type(None))


def overlay(values: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Override `values` with `given`. A mapping, such as the model's arguments, is merged key by key."""
    mappings = [key for key in given if isinstance(given[key], dict) and isinstance(values.get(key), dict)]
    return values | given | {key: values[key] | given[key] for key in mappings}
