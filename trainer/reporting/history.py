"""Reading back what a run has logged, and rewinding its logs. Nothing here imports torch."""

import json
import math
import os
import re
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, groupby
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import yaml

from trainer.core.errors import UsageError
from trainer.core.files import EVALUATION, METRICS, TIMINGS
from trainer.core.metric_names import is_lower_better
from trainer.core.ownership import OwnFiles
from trainer.reporting.differences import differences_of_runs
from trainer.reporting.step_record import incidents_in, read_steps

_MAY_DIFFER_BY_FOLD = "fold", "data", "stage", "workers", "device", "validation_batch_size", "time_limit"
_CHUNK_BYTES = 1 << 20
_OVERRIDDEN_BY = {"epochs": "steps", "warmup_epochs": "warmup_steps", "decay_milestones": "milestone_steps"}
_PLAIN_LINE = re.compile(rb'\{"step": (\d+),[^{\0]*+(?<=\}\n)')


class MediaFile(NamedTuple):
    step: int
    name: str
    path: Path


def read_chunks(file: Path) -> Iterator[list[dict[str, Any]]]:
    """Yield a log's records, a few thousand at a time. Lines that are blank, damaged or cut short are skipped."""
    with suppress(OSError), file.open("rb") as content:
        while lines := content.readlines(_CHUNK_BYTES):
            try:
                records = json.loads(b"[%b]" % b",".join(lines))  # twice as fast as line by line
            except (ValueError, RecursionError):
                records = map(_parse, lines)
            yield [record for record in records if _is_record(record)]


def read_lines(file: Path) -> Iterator[dict[str, Any]]:
    return chain.from_iterable(read_chunks(file))


def read_history(folder: Path) -> Iterator[dict[str, Any]]:
    """Yield each line of metrics.jsonl, merged with that step's timings."""
    timings = read_lines(folder / TIMINGS)
    timing = next(timings, None)
    for line in read_lines(folder / METRICS):
        while timing and timing["step"] <= line["step"]:
            if timing["step"] == line["step"]:
                line |= timing
            timing = next(timings, None)
        yield line


def rewind_log(files: OwnFiles, name: str, last_step: int) -> int:
    """Remove unreadable lines, and the lines after `last_step`. Returns how many unreadable lines held text."""
    damaged = 0
    with files.replacing(name) as draft, (files.folder / name).open("rb") as old, draft.open("wb") as new:
        for line in old:
            if plain := _PLAIN_LINE.fullmatch(line):  # Most lines match, and skipping the JSON parser is much faster.
                step = int(plain[1])
            elif _is_record(record := _parse(line)):
                step = record["step"]
                line = line.strip() + b"\n"
            else:
                damaged += line.endswith(b"\n") and not line.isspace()  # A kill may cut the last line short.
                continue
            if step <= last_step:
                new.write(line)
    return damaged


def seconds_after(folder: Path, step: int) -> float:
    """How long the logged steps after that one took. A run that resumes there takes them again."""
    seconds = 0.0
    for line in read_lines(folder / TIMINGS):
        if line["step"] > step:
            seconds += (line["step"] - step) * line.get("speed/ms_per_step", 0) / 1000
            step = line["step"]
    return seconds


def list_media(folder: Path) -> list[MediaFile]:
    """The files under a run's media/, oldest first."""
    files = (file for file in folder.rglob("step-*.*") if file.stem.removeprefix("step-").isdecimal())
    return sorted(MediaFile(int(file.stem[5:]), file.parent.relative_to(folder).as_posix(), file) for file in files)


def _parse(line: bytes) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(line)
    return None


def _is_record(value: Any) -> bool:
    return type(value) is dict and type(value.get("step")) in (int, float)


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
    """The evaluation.json of the best checkpoint."""
    incidents: list[dict[str, Any]]
    info: dict[str, Any]
    """The state.json of the newest checkpoint."""

    @classmethod
    def read(cls, folder: Path, name: str) -> Self:
        try:
            summary = json.loads((folder / "summary.json").read_bytes())
            settings = yaml.safe_load((folder / "config.yaml").read_bytes())
            best = summary["best"]
        except (OSError, ValueError, KeyError, TypeError, yaml.YAMLError) as error:
            raise UsageError(f"{folder} is not a run's folder, or is damaged: {error}") from error
        if isinstance(settings, dict):
            settings |= {unused: None for unused, name in _OVERRIDDEN_BY.items() if settings.get(name) is not None}
        evaluation = None
        with suppress(OSError, ValueError):  # The file is damaged, or a better checkpoint is replacing it.
            evaluation = best and json.loads((folder / best["checkpoint"] / EVALUATION).read_bytes())
        info = {}
        with suppress(OSError, ValueError, KeyError, TypeError):
            info = json.loads((folder / summary["last"]["checkpoint"] / "state.json").read_bytes())
        incidents = incidents_in(read_steps(folder))
        series = _read_series(folder / METRICS) | _read_series(folder / TIMINGS)
        starts = list(read_lines(folder / "provenance.jsonl"))
        media = {file.name: (file.step, file.path) for file in list_media(folder / "media")}
        return cls(name, summary, settings, series, starts, dict(sorted(media.items())), evaluation, incidents, info)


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
    """Convert to doubles. Text becomes NaN, and so does null, which stands for a value that was not finite."""
    try:
        return array("d", values)
    except TypeError:
        return array("d", (value if isinstance(value, int | float) else math.nan for value in values))


def read_records(folders: Sequence[Path], urls: Mapping[Path, str]) -> list[Record]:
    """Read several runs. Each is named by the end of its path, or of the URL that it came from, that tells it apart."""
    places = {folder.expanduser().resolve(): folder for folder in folders}
    shown = {
        path: Path("/", urls[folder].partition("://")[2]) if folder in urls else path for path, folder in places.items()
    }
    common = os.path.commonpath([each.parent for each in shown.values()])
    return sorted((Record.read(path, os.path.relpath(each, common)) for path, each in shown.items()), key=_BestFirst())


class _BestFirst:
    """A key for sorting. Runs that are scored by another metric follow, and last those that have no score."""

    def __init__(self) -> None:
        self._metrics: dict[str, int] = {}

    def __call__(self, record: Record) -> tuple[float, float]:
        best = record.summary["best"]
        if not best or best["score"] is None:
            return math.inf, 0
        metric = best["figure"].split("/")[1]
        is_lower = record.info.get("lower_is_better", record.settings.get("lower_is_better"))
        is_lower = is_lower_better(metric) if is_lower is None else is_lower
        return self._metrics.setdefault(metric, len(self._metrics)), best["score"] if is_lower else -best["score"]


def differing_parts(records: Sequence[Record]) -> dict[str, list[Any]]:
    """What differs in the data and in the program."""
    found = differences_of_runs([record.starts for record in records], [record.info for record in records])
    return {f"{cause}: {name}": values for cause in ("data", "program") for name, values in found[cause].items()}


def differing_settings(records: Sequence[Record]) -> dict[str, list[Any]]:
    names = sorted({name for record in records for name in record.settings})
    table = {name: [record.settings.get(name) for record in records] for name in names}
    return {name: values for name, values in table.items() if any(value != values[0] for value in values)}


class OverFolds(NamedTuple):
    title: str
    rows: list[dict[str, Any]]
    """For each metric, its "mean", its sample standard deviation as "std", its "min" and its "max"."""


def over_folds(records: Sequence[Record]) -> list[OverFolds]:
    """For each set of runs that differ in --fold alone, the spread of the metrics of their best checkpoints."""
    sets: dict[str, dict[int, Record]] = defaultdict(dict)
    for record in records:
        settings = record.settings
        if settings.get("folds") and isinstance(settings.get("fold"), int) and record.summary["best"]:
            others = {name: value for name, value in settings.items() if name not in _MAY_DIFFER_BY_FOLD}
            sets[json.dumps(others, sort_keys=True)].setdefault(settings["fold"], record)
    return [_over_one_set(list(runs.values())) for runs in sets.values() if len(runs) > 1]


def _over_one_set(runs: list[Record]) -> OverFolds:
    by_run = []
    for run in runs:
        best = run.summary["best"]
        ending = "_ema" if best["weights"] == "ema" else ""
        named = (name.partition("/")[::2] for name in best["metrics"] if "/" in name and not name.endswith("/samples"))
        own = ((owner, metric) for owner, metric in named if owner != "train" and not owner.endswith("_ema"))
        by_run.append({f"{owner}/{metric}": best["metrics"].get(f"{owner}{ending}/{metric}") for owner, metric in own})
    rows = []
    for metric in by_run[0]:
        values = np.array([metrics.get(metric) for metrics in by_run], float)
        figures = {"mean": values.mean(), "std": values.std(ddof=1), "min": values.min(), "max": values.max()}
        rows.append({"metric": metric} | {name: float(value) for name, value in figures.items()})
    names = ", ".join(run.name for run in runs)
    unfinished = sum(run.summary["status"] != "finished" for run in runs)
    note = f"; {unfinished} not finished" if unfinished else ""
    return OverFolds(
        f"{len(runs)} of {runs[0].settings['folds']} folds, each at its best checkpoint ({names}{note})", rows
    )
