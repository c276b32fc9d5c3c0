"""How much memory is free, and making a process that takes too much fail with an error instead of being killed."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from trainer.launch.lifetime import local_ranks

_CONTROL_GROUP = Path("/sys/fs/cgroup")


@contextmanager
def limited_memory(device: torch.device) -> Iterator[int]:
    """Yields the bytes that this rank may still allocate. A GPU raises beyond them, and on Linux so does a CPU."""
    if device.type == "cuda":
        yield torch.cuda.mem_get_info(device)[0]
        return
    share = _available_on_host() // local_ranks()
    if device.type != "cpu" or sys.platform != "linux":
        yield share
        return
    process = psutil.Process()
    used = process.memory_info()
    before = process.rlimit(psutil.RLIMIT_DATA)
    for limit, taken in (before[0], used.data), (process.rlimit(psutil.RLIMIT_AS)[0], used.vms):
        share = share if limit == psutil.RLIM_INFINITY else max(0, min(share, limit - taken))
    process.rlimit(psutil.RLIMIT_DATA, (used.data + share, before[1]))
    try:
        yield share
    finally:
        process.rlimit(psutil.RLIMIT_DATA, before)


def _available_on_host() -> int:
    """A container's limit is not in the system's own figures."""
    available = psutil.virtual_memory().available
    with suppress(OSError, ValueError, KeyError):  # There is no control group, or its limit is "max".
        statistics = dict(map(str.split, (_CONTROL_GROUP / "memory.stat").read_text().splitlines()))
        return min(available, int((_CONTROL_GROUP / "memory.max").read_text()) - int(statistics["anon"]))
    return available
