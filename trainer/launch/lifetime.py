"""Tying each process's lifetime to its parent's, and the signals that stop a run. Nothing here imports torch."""

import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1", "SIGHUP") if hasattr(signal, name)]
_SET_PARENT_DEATH_SIGNAL = 1  # for prctl


def signals_to_handle() -> list[signal.Signals]:
    """The stop signals, without SIGHUP if it is ignored, as it is under nohup."""
    return [each for each in STOP_SIGNALS if each.name != "SIGHUP" or signal.getsignal(each) != signal.SIG_IGN]


def has_launcher() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ or "ACCELERATE_DYNAMO_BACKEND" in os.environ


def local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def launched_ranks() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def is_main_rank() -> bool:
    """Whether this is rank 0, for code that has no Accelerator to ask."""
    return os.environ.get("RANK", "0") == "0"


def follow_launcher() -> None:
    """Have the kernel send SIGTERM when the launcher dies. Otherwise the ranks of a killed launcher would train on."""
    if sys.platform == "linux" and has_launcher():
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGTERM)


def seconds_since_launch() -> float:
    """The age of the launcher, which outlasts the ranks that it restarts. It is 0 if there is no launcher."""
    return time.time() - psutil.Process(os.getppid()).create_time() if has_launcher() else 0.0


@contextmanager
def starting_workers() -> Iterator[None]:
    """Processes started in this block have the stop signals blocked, and must call `follow_parent_signals`."""
    if sys.platform != "linux":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def follow_parent_signals(worker: int) -> None:
    """Make a loader worker obey only its parent's SIGTERM, and exit when the parent dies.

    A signal to the whole job must leave the workers running, because the step that is to be saved needs its batch.
    Simply ignoring SIGTERM would not do, because the parent also uses it to end its workers.
    """

    def watch(parent: int, owner: multiprocessing.process.BaseProcess) -> None:
        while os.getppid() == parent and owner.is_alive():
            received = signal.sigtimedwait(STOP_SIGNALS, 0.25)
            if received and received.si_signo == signal.SIGTERM and received.si_pid == owner.pid:
                os._exit(0)
        os._exit(1)

    if sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        threading.Thread(target=watch, args=(os.getppid(), multiprocessing.parent_process()), daemon=True).start()
