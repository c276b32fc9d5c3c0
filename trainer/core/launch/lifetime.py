"""Tying each process's life to that of the one that started it. Nothing here imports torch."""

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


def is_main_rank() -> bool:
    """For where there is no Accelerator to ask."""
    return os.environ.get("RANK", "0") == "0"


def follow_launcher() -> None:
    """A launcher that is killed cannot tell its ranks, and they would train on. So have the kernel send SIGTERM."""
    if sys.platform == "linux" and has_launcher():
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGTERM)


def seconds_since_launch() -> float:
    """A launcher outlasts the ranks that it restarts. With none, this is 0."""
    return time.time() - psutil.Process(os.getppid()).create_time() if has_launcher() else 0.0


@contextmanager
def starting_workers() -> Iterator[None]:
    """Processes that start meanwhile have the stop signals blocked, and must call `follow_parent_signals`."""
    if sys.platform != "linux":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def follow_parent_signals(worker: int) -> None:
    """A signal to the whole job must leave the workers running, as the step that is to be saved needs its batch.

    Ignoring SIGTERM would not do: it is also how the parent ends them.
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
