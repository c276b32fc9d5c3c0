"""Process-wide set-up for a command: reporting failures, exit statuses, and tuning the memory allocator."""

import ctypes
import os
import platform
import sys
import traceback
from collections.abc import Callable

import torch
import torch.distributed as dist

from trainer.core.errors import TrainerError
from trainer.core.spelling import as_command
from trainer.launch.cluster import set_ranks_from_slurm
from trainer.launch.rendezvous import exiting_if_a_peer_fails, print_once

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # mallopt's parameters
_MMAP_THRESHOLD = -3


@as_command()
def run_command(command: Callable[[], object]) -> None:
    """Run the body of a command. A failure is printed once, however many ranks it takes down."""
    try:
        set_ranks_from_slurm()
        with exiting_if_a_peer_fails():
            command()
    except KeyboardInterrupt:
        sys.exit(130)
    except TrainerError as error:
        print_once(f"error: {error}\n")
        sys.exit(error.exit_status)
    except Exception:
        print_once(traceback.format_exc())
        sys.exit(1)
    if dist.is_initialized():  # Only after success: this waits for all ranks, and after a failure some may be gone.
        dist.destroy_process_group()


def tune_allocator(device: torch.device, memory_is_short: bool = False) -> None:
    """Have glibc keep the memory of freed CPU tensors. Otherwise the kernel zeroes each large new one, page by page.

    If `memory_is_short`, large ones are given back at once instead, as the gaps between them can double what is needed.
    This cannot be undone, so only the command line does it. An allocator that the user has tuned is left alone.
    """
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if device.type == "cpu" and _is_glibc() and not is_tuned:
        library = ctypes.CDLL(None)
        if memory_is_short:
            library.mallopt(_MMAP_THRESHOLD, 1 << 18)
        else:
            library.mallopt(_MMAP_MAX, 0)
            library.mallopt(_TRIM_THRESHOLD, -1)


def release_free_memory() -> None:
    if _is_glibc():
        ctypes.CDLL(None).malloc_trim(0)


def _is_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"
