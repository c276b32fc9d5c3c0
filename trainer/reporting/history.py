"""Reading back what a run has logged. Nothing here imports torch."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from trainer.files import replacing

METRICS, TIMINGS = "metrics.jsonl", "timings.jsonl"
EVALUATION = "evaluation.json"
"""In a best checkpoint: the per-class scores, confusions and mistakes."""

_CHUNK_BYTES = 1 << 20
_PLAIN_LINE = re.compile(rb'\{"step": (\d+),[^{\0]*+(?<=\}\n)')


class MediaFile(NamedTuple):
    step: int
    name: str
    path: Path


def read_chunks(file: Path) -> Iterator[list[dict[str, Any]]]:
    """A log's records, a few thousand at a time. Lines that are blank, damaged or cut short are passed over."""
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
    """Each line of the metrics, with that step's timings."""
    timings = read_lines(folder / TIMINGS)
    timing = next(timings, None)
    for line in read_lines(folder / METRICS):
        while timing and timing["step"] <= line["step"]:
            if timing["step"] == line["step"]:
                line |= timing
            timing = next(timings, None)
        yield line


def rewind_log(file: Path, last_step: int) -> int:
    """Remove the lines of later steps, and those that cannot be read. Returns how many of the latter held text."""
    damaged = 0
    with replacing(file) as draft, file.open("rb") as old, draft.open("wb") as new:
        for line in old:
            if plain := _PLAIN_LINE.fullmatch(line):  # It is kept unparsed, which is most of the speed.
                step = int(plain[1])
            elif _is_record(record := _parse(line)):
                step, line = record["step"], line.strip() + b"\n"
            else:
                damaged += line.endswith(b"\n") and not line.isspace()  # A kill may cut the last line short.
                continue
            if step <= last_step:
                new.write(line)
    return damaged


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
