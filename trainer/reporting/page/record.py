"""What a report reads of one run."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml

from trainer.errors import UsageError
from trainer.reporting.history import EVALUATION, list_media, read_history, read_lines


@dataclass
class Record:
    name: str
    summary: dict[str, Any]
    settings: dict[str, Any]
    history: list[dict[str, Any]]
    starts: list[dict[str, Any]]
    media: dict[str, tuple[int, Path]]
    """The newest file of each name, with its step."""
    evaluation: dict[str, Any] | None
    """Of the best checkpoint."""

    @classmethod
    def read(cls, folder: Path, name: str) -> Self:
        try:
            summary = json.loads((folder / "summary.json").read_bytes())
            settings = yaml.safe_load((folder / "config.yaml").read_bytes())
            history, starts, best = read_history(folder), read_lines(folder / "provenance.jsonl"), summary["best"]
        except (OSError, ValueError, KeyError, yaml.YAMLError) as error:
            raise UsageError(f"{folder} is not a run's folder, or is damaged: {error}") from error
        evaluation = None
        with suppress(FileNotFoundError):  # A better one may be taking its place.
            evaluation = best and json.loads((folder / best["checkpoint"] / EVALUATION).read_bytes())
        media = {file.name: (file.step, file.path) for file in list_media(folder / "media")}
        return cls(name, summary, settings, history, starts, dict(sorted(media.items())), evaluation)


def read_records(folders: Sequence[Path]) -> list[Record]:
    """Each is named by the end of its path that tells it from the others."""
    paths = list(dict.fromkeys(folder.expanduser().resolve() for folder in folders))
    common = os.path.commonpath([path.parent for path in paths])
    return [Record.read(path, os.path.relpath(path, common)) for path in paths]


def differing_settings(records: Sequence[Record]) -> dict[str, list[Any]]:
    names = sorted({name for record in records for name in record.settings})
    table = {name: [record.settings.get(name) for record in records] for name in names}
    return {name: values for name, values in table.items() if any(value != values[0] for value in values)}
