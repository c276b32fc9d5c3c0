"""The command, versions and hardware of each start of a run. The environment is left out, as it holds secrets."""

import platform
import socket
import subprocess
import sys
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch
from accelerate import Accelerator

from trainer.core.distributed import gather_objects
from trainer.core.stores import without_credentials

_PACKAGES = (
    "accel-trainer",
    "torch",
    "torchvision",
    "simplejpeg",
    "accelerate",
    "timm",
    "safetensors",
    "numpy",
    "pillow",
)


def describe_start(accelerator: Accelerator, task: str) -> dict[str, Any]:
    """Every rank must call this. Rank 0 gets the description, and the others an empty dict."""
    machines = gather_objects(accelerator, describe_machine(accelerator.device))
    if not accelerator.is_main_process:
        return {}
    source = Path(task.rpartition(":")[0])
    versions = {name: found.version for name in _PACKAGES for found in metadata.distributions(name=name)}
    return {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": list(map(without_credentials, sys.orig_argv)),
        "folder": str(Path.cwd()),
        "git": _git_state(source.parent if source.suffix == ".py" else Path.cwd()),
        "versions": {"python": platform.python_version(), **versions, "cuda": torch.version.cuda},
        "hardware": [each | {"ranks": machines.count(each)} for each in {str(m): m for m in machines}.values()],
    }


def describe_machine(device: torch.device) -> dict[str, Any]:
    return {
        "host": socket.gethostname(),
        "system": platform.platform(),
        "cpu": torch.cpu.get_capabilities().get("cpu_name"),
        "cores": psutil.cpu_count(),
        "memory": psutil.virtual_memory().total,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "threads": torch.get_num_threads(),
    }


def _git_state(folder: Path) -> dict[str, Any] | None:
    """Files that git does not track, such as the run itself, do not make a tree dirty."""

    def git(*words: str) -> str:
        command = ["git", "--no-optional-locks", *words]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True, timeout=30).stdout

    with suppress(OSError, subprocess.SubprocessError):
        return {"commit": git("rev-parse", "HEAD").strip(), "dirty": bool(git("status", "--porcelain", "-uno"))}
    return None
