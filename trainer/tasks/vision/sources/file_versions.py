"""Telling that a file has changed without reading it."""

import os
import time
import zlib
from pathlib import Path

_COARSEST_CLOCK_NS = 2 * 10**9


def stamp(path: str | Path) -> list[int]:
    """Changes when a file is written, or when a folder gains, loses or renames an entry."""
    status = os.stat(path)
    return [status.st_mtime_ns, status.st_ctime_ns, status.st_size]


def is_settled(stamped: list[int]) -> bool:
    """False for the stamp of a change so recent that a further change might leave it the same."""
    return abs(time.time_ns() - stamped[0]) > _COARSEST_CLOCK_NS


def version_of(path: str) -> int:
    """A number that stands for the file's path and stamp, or 0 if it has no settled stamp."""
    try:
        stamped = stamp(path)
    except OSError:
        return 0
    return hash((zlib.crc32(os.fsencode(path)), *stamped)) if is_settled(stamped) else 0
