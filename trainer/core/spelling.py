"""Naming a setting as the caller does: `--batch-size 64` to a command, and `batch_size=64` to a script.

Messages are written with flags, and are translated when they are shown.
"""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager

# What stands in backticks is a command to type, and stays as it is.
_FLAG = re.compile(r"`[^`]*`|(?<![\w/-])--([a-z][a-z0-9-]*)(?:=(True|False)| (\d+(?:\.\d+)?\b|[a-z][\w/-]*))?")
_switches: set[str] = set()
_choices: dict[str, set[str]] = {}
_running_commands: list[object] = []


def add_setting(name: str, is_switch: bool, choices: Collection[str]) -> None:
    _choices.setdefault(name, set()).update(choices)
    _switches.update([name] * is_switch)


@contextmanager
def as_command() -> Iterator[None]:
    """The settings have come from a command line."""
    _running_commands.append(command := object())
    try:
        yield
    finally:
        _running_commands.remove(command)


def is_command() -> bool:
    return bool(_running_commands)


def for_caller(message: str) -> str:
    def translate(match: re.Match[str]) -> str:
        name, truth, word = (match[1] or "").replace("-", "_"), match[2], match[3] or ""
        if name not in _choices:
            return match[0]
        if truth or word[:1].isdigit():
            return f"{name}={truth or word}"
        if word in _choices[name] or (name == "eval_metric" and "/" in word):
            return f'{name}="{word}"'
        is_asked_for = name in _switches and word not in ("is", "was")
        return f"{name}={'True' * is_asked_for} {word}".rstrip()

    return message if _running_commands else _FLAG.sub(translate, message)
