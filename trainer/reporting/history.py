"""Reading back what a run has logged. Nothing here imports torch."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

METRICS, TIMINGS = "metrics.jsonl", "timings.jsonl"
EVALUATION = "evaluation.json"
"""In a best checkpoint: the per-class scores, confusions and mistakes."""


class MediaFile(NamedTuple):
    step: int
    name: str
    path: Path


def read_lines(file: Path) -> list[dict[str, Any]]:
    """Without a last line that is still being written, or that a kill cut short."""
    return [json.loads(line) for line in file.read_bytes().split(b"\n")[:-1]] if file.exists() else []


def read_history(folder: Path) -> list[dict[str, Any]]:
    """Each line of the metrics, with that step's timings."""
    timings = defaultdict(dict, {line["step"]: line for line in read_lines(folder / TIMINGS)})
    return [line | timings[line["step"]] for line in read_lines(folder / METRICS)]


def list_media(folder: Path) -> list[MediaFile]:
    """The files under a run's media/, oldest first."""
    files = (file for file in folder.rglob("step-*.*") if file.stem.removeprefix("step-").isdecimal())
    return sorted(MediaFile(int(file.stem[5:]), file.parent.relative_to(folder).as_posix(), file) for file in files)
