"""Reading and writing a checkpoint's state.json, whose checksums detect damage."""

import functools
import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from trainer.core.errors import UsageError
from trainer.core.files import EVALUATION, to_json
from trainer.core.ownership import OwnFiles

FORMAT_VERSION = 2
"""Only a checkpoint with shards has this version. Any other is written as version 1."""
MANIFEST = "state.json"


class DamagedError(UsageError):
    """A checkpoint is not as it was written."""


def write_info(folder: Path, info: Mapping[str, Any]) -> None:
    """Write state.json. The checksums of the files are computed now, unless `info` already has them as "files"."""
    files = info.get("files") or {file.name: sha256(file) for file in sorted(folder.glob("*.safetensors"))}
    version = FORMAT_VERSION if any(".shard-" in name for name in files) else 1
    content = json.loads(to_json({**info, "format_version": version, "files": files}))
    OwnFiles(folder, [MANIFEST]).write_text(MANIFEST, to_json(content | {"checksum": _checksum(content)}, indent=2))


def read_info(folder: Path) -> dict[str, Any]:
    try:
        return parse_info((folder / MANIFEST).read_bytes(), folder)
    except (FileNotFoundError, NotADirectoryError):
        raise DamagedError(f"{folder} has no {MANIFEST}.") from None
    except OSError as error:
        raise UsageError(f"{folder / MANIFEST} cannot be read: {error.strerror}.") from error


def parse_info(content: bytes, folder: Path) -> dict[str, Any]:
    try:
        info = json.loads(content)
        is_newer = info["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamagedError(f"{folder / MANIFEST} is damaged: {error!r}.") from error
    # If the checksum matches with a known version number put back, the file is not newer: its version is damaged.
    known_versions = range(1, FORMAT_VERSION + 1)
    if is_newer and all(info.get("checksum") != _checksum(info | {"format_version": n}) for n in known_versions):
        raise UsageError(
            f"{folder} has format version {info['format_version']}, and this release reads up to version "
            f"{FORMAT_VERSION}. Upgrade accel-trainer."
        )
    if info.get("checksum") != _checksum(info):
        raise DamagedError(f"{folder / MANIFEST} is damaged: it does not match its checksum.")
    return info


def verify(folder: Path, names: Iterable[str] | None = None) -> dict[str, Any]:
    """Check the files of the named objects, or all files, against their checksums. Returns state.json's content."""
    info = read_info(folder)
    for name in info["files"] if names is None else files_of(info, names):
        if name not in info["files"]:
            held = ", ".join(file.removesuffix(".safetensors") for file in info["files"] if ".shard-" not in file)
            raise UsageError(f"{folder} has no {name}. It holds {held}.")
        try:
            status = (folder / name).stat()
            version = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            if _cached_sha256((folder / name).absolute(), version) != info["files"][name]:
                raise DamagedError(f"{folder / name} is damaged: it does not match its checksum.")
        except FileNotFoundError:
            raise DamagedError(f"{folder / name} is missing.") from None
        except OSError as error:  # The disk may be back in a minute, so this does not count as damage.
            raise UsageError(f"{folder / name} cannot be read: {error.strerror}.") from error
    return info


def best_steps(info: Mapping[str, Any]) -> list[int]:
    return [record["step"] for record in info.get("progress", {}).get("best", {}).values()]


def own_files(info: Mapping[str, Any]) -> list[str]:
    """Every file that was written for the checkpoint, with state.json last."""
    has_details = info.get("has_details", info.get("step") in best_steps(info))  # Releases up to 1.1 did not say.
    return [*info["files"], *[EVALUATION] * has_details, MANIFEST]


def files_of(info: Mapping[str, Any], names: Iterable[str]) -> list[str]:
    """The files of the named objects, with their shards."""
    stems = list(names)
    shards = (file for file in info["files"] if file.partition(".shard-")[0] in stems)
    return [*(f"{stem}.safetensors" for stem in stems), *shards]


@functools.lru_cache(maxsize=64)
def _cached_sha256(file: Path, version: tuple[int, ...]) -> str:
    """Cached, because a checkpoint is verified several times as it is loaded. `version` changes when the file does."""
    return sha256(file)


def sha256(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def _checksum(info: Mapping[str, Any]) -> str:
    content = {key: value for key, value in info.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
