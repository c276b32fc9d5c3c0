"""Keeping the paths and URLs of a user's machines, which may name people and hosts, out of an export.

The machine that wrote an export keeps them in its cache, so that there `trainer eval EXPORT` still finds the data.
"""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer.core.files import cache_folder, is_url, to_json
from trainer.core.ownership import Record

LEFT_OUT = "<a path that the export leaves out>"
# One name after a slash may be a word, as in the prompt /think. It counts as a path only if it exists.
_PATH = re.compile(r"(\w+=)?(/+[^/\s][^/]*/|~[\w.-]*/|\.\./|[A-Za-z]:\\|\\\\\w)")
_CLASS_IN_FILE = re.compile(r"[^/\\]+\.py:[\w.<>]+$")


def is_private_path(text: str) -> bool:
    """Whether it is a URL, or a path that leads out of the working folder."""
    return bool(is_url(text) or _PATH.match(text) or (text.startswith("/") and text != "/" and os.path.exists(text)))


def without_paths(value: Any) -> Any:
    """JSON values with a note in place of each private path. A reference to a class keeps the name of its file."""
    if isinstance(value, dict):
        return {without_paths(key): without_paths(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(without_paths, value))
    if not isinstance(value, str) or not is_private_path(value):
        return value
    reference = _CLASS_IN_FILE.search(value)
    return reference[0] if reference else LEFT_OUT


def remember_paths(exported: Mapping[str, Any], whole: Mapping[str, Any]) -> None:
    """Keep the parts of an export's state.json that had paths. The export is complete without them."""
    parts = {key: value for key, value in whole.items() if without_paths(value) != value}
    with suppress(OSError):
        _record_of(exported).parent.mkdir(parents=True, exist_ok=True)
        record = _record_of(exported)
        Record(record.parent).write_text(record.name, to_json(parts))


def with_remembered_paths(exported: dict[str, Any]) -> dict[str, Any]:
    try:
        return exported | json.loads(_record_of(exported).read_bytes())
    except (OSError, ValueError):  # It was written elsewhere, or the cache has been cleared.
        return exported


def _record_of(exported: Mapping[str, Any]) -> Path:
    return cache_folder() / "exports" / f"{exported['checksum']}.json"
