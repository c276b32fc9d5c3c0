"""Paths, disks and JSON. Files are replaced and removed in ownership.py."""

import errno
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from trainer.core.errors import UsageError

# The files of a run that are written in one layer and read in another.
METRICS = "metrics.jsonl"
TIMINGS = "timings.jsonl"
STEPS = "steps.bin"
EVALUATION = "evaluation.json"  # in a best checkpoint, with the per-class scores, confusions and mistakes

# The errors that Windows, and SMB, FUSE and object-store mounts, give for a call that they do not support.
_UNSUPPORTED = {errno.EACCES, errno.EBADF, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM}


def is_url(path: str | os.PathLike[str] | None) -> bool:
    """True also for one that has been through pathlib, which makes s3:/bucket of s3://bucket."""
    return bool(path and re.match(r"[a-zA-Z][\w+.-]+:(/|:\w)", os.fspath(path)))


def local_path(path: str | os.PathLike[str], what: str) -> Path:
    """The path with `~` expanded. A URL is refused, because pathlib would take s3://bucket for a folder named s3:."""
    if is_url(path):
        raise UsageError(f"{what} must be a local path, and URLs are not supported there.")
    return Path(path).expanduser()


def flush_to_disk(path: Path) -> None:
    """Call fsync on a file or a folder, if its file system supports that."""
    try:
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def apply_umask(file: Path) -> None:
    """Give a file its folder's permissions, without the execute bits. Mounts with fixed permissions are left alone."""
    try:
        file.chmod(file.parent.stat().st_mode & 0o666)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


@contextmanager
def writing(what: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"{what} cannot be written: {error.strerror or error}.") from error


def check_disk_space(folder: Path, size: int) -> None:
    if size > (free := shutil.disk_usage(folder).free):
        raise OSError(errno.ENOSPC, f"it needs {decimal(size)}, and the disk has {decimal(free)} free")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "accel-trainer"


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, which has no NaN or infinity: they become null."""
    strict = json.loads(json.dumps(value), parse_constant=lambda _: None)
    return json.dumps(strict, indent=indent) + "\n"
