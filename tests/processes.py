"""Real ranks for tests. They are forked from a server that has done the imports, so they start at once."""

import ctypes
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist

from trainer import cli
from trainer.core.spelling import as_command
from trainer.tools.check.ranks import started_ranks

ROOT = Path(__file__).parent.parent
TIMEOUT = 300
PRELOAD = [*(f"trainer.cli.{name}" for name in cli.COMMANDS), "pytest", "sklearn.datasets"]


@dataclass
class Ended:
    statuses: list[int]
    results: list[Any]
    out: str
    err: str


def start(ranks, function, *args, env=None, **kwargs):
    """Run the function on that many ranks, with the environment and store that torchrun gives them."""
    with tempfile.TemporaryDirectory() as folder:
        work = partial(function, *args, **kwargs)
        works = [partial(_rank, Path(folder), rank, env or {}, work) for rank in range(ranks)]
        with started_ranks(works, PRELOAD) as processes:
            deadline = time.monotonic() + TIMEOUT
            for process in processes:
                process.join(max(0, deadline - time.monotonic()))
            hung = [process for process in processes if process.is_alive()]
        out, err = (Path(folder, name).read_text(errors="replace") for name in ("out", "err"))
        assert not hung, f"ranks hung\n{out}\n{err}"
        files = [Path(folder, str(rank)) for rank in range(ranks)]
        results = [pickle.loads(file.read_bytes()) if file.exists() else None for file in files]
        return Ended([process.exitcode for process in processes], results, out, err)


def on_ranks(ranks, function, *args, **kwargs):
    """Each rank's result. All must succeed."""
    ended = start(ranks, function, *args, **kwargs)
    assert ended.statuses == [0] * ranks, ended.out + ended.err
    return ended.results


def command(*arguments, ranks=1, env=None):
    """The `trainer` command."""
    return start(ranks, cli.main, [str(argument) for argument in arguments], env=env)


def launch(*arguments, env=None, timeout=TIMEOUT):
    """A fresh interpreter, for the real launchers."""
    arguments = [sys.executable, *map(str, arguments)]
    return subprocess.run(arguments, capture_output=True, text=True, timeout=timeout, env=os.environ | (env or {}))


def _rank(folder, rank, variables, work):
    os.environ.update({name: str(value) for name, value in variables.items()})
    multiprocessing.set_start_method("fork", force=True)
    for descriptor, name in (1, "out"), (2, "err"):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    stays_open = as_command()  # as in conftest.py, and also while an error is printed
    stays_open.__enter__()
    (folder / str(rank)).write_bytes(pickle.dumps(work()))
    if dist.is_initialized():
        dist.destroy_process_group()


def as_node_with_own_disk(folder="disk"):
    """Make this rank a node, on which `folder` is a disk that no other has. Seen from outside, it is disks/RANK."""
    own = Path("disks", os.environ.get("RANK", "0"))
    for each in own, Path(folder):
        each.mkdir(parents=True, exist_ok=True)
    libc = ctypes.CDLL(None, use_errno=True)
    new_namespace, recursive, private, bind = 0x20000, 0x4000, 0x40000, 0x1000
    if (
        libc.unshare(new_namespace)
        or libc.mount(None, b"/", None, recursive | private, None)
        or libc.mount(bytes(own), folder.encode(), None, bind, None)
    ):
        raise OSError(ctypes.get_errno(), "no mount namespace")
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", XDG_CACHE_HOME=os.path.abspath(f"{folder}/cache"))


def can_mount():
    return (
        bool(shutil.which("unshare")) and not subprocess.run(["unshare", "-m", "true"], capture_output=True).returncode
    )
