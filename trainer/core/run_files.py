"""Whether a folder is a run's, and which of the files in it the run wrote. Its checkpoints list their own."""

import json
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from trainer.core.files import METRICS, STEPS
from trainer.core.ownership import RECORD, Record, names_in_record
from trainer.core.stores import Entry, RemoteFolder

SUMMARY = "summary.json"
JOB = ".job"
"""It identifies the job that trains the run. In a store it names the machine first."""
STEPS_MARK = b"accel-trainer steps "
REPORT, CURVES = "report.html", "curves.png"

# Releases 1.0 and 1.1 kept no record. These are the names that they gave to a log's files, and to a run's others.
_LOG_FILES = re.compile(r"log\.txt|(metrics|timings)\.jsonl|media/.+/step-\d{8,}\.(png|csv|json)")
_FIRST_METRICS = re.compile(rb'\{"step": \d+, "epoch": [\d.e-]+, "train/')
_OTHER_FILES = re.compile(
    r"\.job|config\.yaml|summary\.json|provenance\.jsonl|report\.html|curves\.png|bad_images\.txt|wandb/run-id"
    r"|shard-index-[0-9a-f]{24}\.safetensors"
)


def run_files(folder: Path) -> Record:
    """The record of a run's folder, or of a `RunLog`'s. One that has outlived its run, as after `rm *`, is void."""
    has_summary, has_log = bool(read_summary(folder)), _has_log(folder)
    has_token = is_job_token(_start_of(folder / JOB))
    if (folder / RECORD).exists() and (has_summary or has_log or has_checkpoints(folder)):
        return Record(folder)
    found = (file for pattern in ("*", "wandb/run-id", "media/**/*") for file in folder.glob(pattern))
    names = [file.relative_to(folder).as_posix() for file in found]
    steps = [STEPS] * (_start_of(folder / STEPS) or b"").startswith(STEPS_MARK)
    if has_summary or (has_token and has_checkpoints(folder)):
        return Record(folder, written_without_record(names) + steps)
    # The checkpoints and the metrics are all that it takes to go on, so people copy only those.
    has_metrics = has_checkpoints(folder) and bool(_FIRST_METRICS.match(_start_of(folder / METRICS) or b""))
    logs = [name for name in names if _LOG_FILES.fullmatch(name)] if has_log else [METRICS] * has_metrics
    return Record(folder, logs + [JOB] * has_token + steps)


def run_entries(store: RemoteFolder) -> dict[str, Entry]:
    """The files in a run's store, without those of a folder that a user has linked there, such as the data."""
    return store.entries(links_in=("checkpoints", "media"))


def stored_record(store: RemoteFolder, names: Collection[str]) -> list[str]:
    """Of the `names` in a run's store, those outside its checkpoints that the run wrote."""
    if RECORD not in names:
        return written_without_record(names)
    return [name for name in names_in_record(store.read(RECORD) or b"") if name in names]


def written_without_record(names: Iterable[str]) -> list[str]:
    """Of the files of a run that an earlier release made, those that it wrote."""
    own = [name for name in names if _LOG_FILES.fullmatch(name) or _OTHER_FILES.fullmatch(name)]
    return [name for name in own if name != CURVES or REPORT in own]


def read_summary(folder: Path) -> dict[str, Any]:
    """The content of summary.json. Empty if there is none, or if a Trainer did not write it."""
    with suppress(OSError):
        return parse_summary((folder / SUMMARY).read_bytes())
    return {}


def parse_summary(content: bytes | None) -> dict[str, Any]:
    with suppress(ValueError, AttributeError):
        summary = json.loads(content or b"")
        return summary if summary.keys() >= {"status", "last", "best"} else {}
    return {}


def is_job_token(content: bytes | None) -> bool:
    return bool(re.fullmatch(rb"[0-9a-f]{32}( [0-9a-f]{32})?", content or b""))


def is_quick_recipe(content: bytes) -> bool:
    with suppress(yaml.YAMLError, AttributeError):
        return yaml.safe_load(content).get("quick") is True
    return False


def has_checkpoints(folder: Path) -> bool:
    return any(folder.glob("checkpoints/step-*/state.json"))


def _has_log(folder: Path) -> bool:
    """A `RunLog` makes both files at once, and begins each of their lines in its own way."""
    log, metrics = _start_of(folder / "log.txt"), _start_of(folder / METRICS)
    if log is None or metrics is None:
        return False
    return bool(re.match(rb"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d  |$", log) and re.match(rb'\{"step": |$', metrics))


def _start_of(file: Path) -> bytes | None:
    with suppress(OSError), file.open("rb") as content:
        return content.read(100)
    return None
