"""What a report reads of one run."""

import json
import math
import os
from array import array
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, Self

import numpy as np
import yaml

from trainer.errors import UsageError
from trainer.reporting.history import EVALUATION, METRICS, TIMINGS, list_media, read_chunks, read_lines


@dataclass
class Record:
    name: str
    summary: dict[str, Any]
    settings: dict[str, Any]
    series: dict[str, np.ndarray]
    """For each logged name, rows of a step and a value."""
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
            best = summary["best"]
        except (OSError, ValueError, KeyError, TypeError, yaml.YAMLError) as error:
            raise UsageError(f"{folder} is not a run's folder, or is damaged: {error}") from error
        evaluation = None
        with suppress(OSError, ValueError):  # It is damaged, or a better checkpoint is taking its place.
            evaluation = best and json.loads((folder / best["checkpoint"] / EVALUATION).read_bytes())
        series = _read_series(folder / METRICS) | _read_series(folder / TIMINGS)
        starts = list(read_lines(folder / "provenance.jsonl"))
        media = {file.name: (file.step, file.path) for file in list_media(folder / "media")}
        return cls(name, summary, settings, series, starts, dict(sorted(media.items())), evaluation)


def _read_series(file: Path) -> dict[str, np.ndarray]:
    pieces = defaultdict(list)
    for chunk in read_chunks(file):
        for names, run in groupby(chunk, key=tuple):  # Neighbouring lines mostly have the same names.
            columns = dict(zip(names, zip(*map(dict.values, run), strict=True), strict=True))
            steps = array("d", columns["step"])
            for name in (name for name in names if "/" in name):
                pieces[name].append((steps, _as_numbers(columns[name])))
    return {
        name: np.stack([np.frombuffer(b"".join(column)) for column in zip(*parts, strict=True)], axis=1)
        for name, parts in pieces.items()
    }


def _as_numbers(values: Sequence[Any]) -> array:
    """With NaN for null, which stands for a value that was not finite, and for text."""
    try:
        return array("d", values)
    except TypeError:
        return array("d", (value if isinstance(value, int | float) else math.nan for value in values))


def read_records(folders: Sequence[Path]) -> list[Record]:
    """Each is named by the end of its path that tells it from the others."""
    paths = list(dict.fromkeys(folder.expanduser().resolve() for folder in folders))
    common = os.path.commonpath([path.parent for path in paths])
    return [Record.read(path, os.path.relpath(path, common)) for path in paths]


def differing_settings(records: Sequence[Record]) -> dict[str, list[Any]]:
    names = sorted({name for record in records for name in record.settings})
    table = {name: [record.settings.get(name) for record in records] for name in names}
    return {name: values for name, values in table.items() if any(value != values[0] for value in values)}
