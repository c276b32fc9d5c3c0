"""Reading the YAML of recipes and flags. Repeated keys are refused, and text that looks like a number is kept."""

import typing
from typing import Any, NamedTuple

import jsonargparse
import yaml

from trainer.core.errors import UsageError
from trainer.core.settings.base import alternatives

_load_yaml = jsonargparse.get_loader("yaml")  # Unlike PyYAML's own, it reads 1e-3 as a number.


class Ambiguous(NamedTuple):
    """A recipe's value, such as 001, 1.10 or no, whose meaning depends on the type of its setting."""

    value: Any
    text: Any


def read_value(text: str, where: object) -> Any:
    try:
        value = _load_yaml(text)
        _refuse_repeated_keys(yaml.compose(text, yaml.SafeLoader), where)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        if isinstance(error, UsageError):
            raise
        raise UsageError(f"{where} is not valid YAML: {error}") from None
    return value


def read_text(text: str, where: object) -> Any:
    """Like `read_value`, but every scalar except null stays the text that was written."""
    return _as_written(read_value(text, where), yaml.load(text, yaml.BaseLoader))


def read_recipe(text: str, where: object) -> dict[str, Any]:
    """The recipe's values by setting name. Each value must then go through `for_setting`."""
    values = read_value(text, where) or {}
    if not isinstance(values, dict):
        raise UsageError(f"{where} is not a recipe. Write one setting a line, as in `lr: 0.1`.")
    written = yaml.load(text, yaml.BaseLoader)
    recipe = {}
    for key, value in values.items():
        name = str(key).replace("-", "_")
        if name in recipe:
            raise UsageError(f"{where} sets {name} twice, once with dashes. Remove one of them.")
        as_text = _as_written(value, written.get(key, value))
        recipe[name] = value if as_text == value else Ambiguous(value, as_text)
    return recipe


def for_setting(value: Any, hint: Any) -> Any:
    """A recipe's value as text if the setting takes nothing else, and otherwise as YAML reads it."""

    def is_text(member: Any) -> bool:
        if typing.get_origin(member) is typing.Literal:
            return all(isinstance(choice, str) for choice in typing.get_args(member))
        return member in (str, list[str], type(None))

    if not isinstance(value, Ambiguous):
        return value
    return value.text if all(map(is_text, alternatives(hint))) else value.value


def _as_written(value: Any, written: Any) -> Any:
    if isinstance(value, list):
        return list(map(_as_written, value, written))
    return written if isinstance(value, int | float) else value


def _refuse_repeated_keys(node: yaml.Node | None, where: object) -> None:
    if isinstance(node, yaml.MappingNode):
        lines: dict[str, int] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if key.value in lines:
                raise UsageError(f"{where} sets {key.value} twice, in lines {lines[key.value]} and {line}. Remove one.")
            lines[key.value] = line
            _refuse_repeated_keys(value, where)
