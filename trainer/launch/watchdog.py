"""A watchdog that ends a rank which makes no progress, and prints its stack.

A collective's timeout fires only if one rank keeps another waiting. The watchdog also works if every rank hangs.
"""

import faulthandler
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from torch.distributed import DistError, Store

from trainer.core.console import write_or_drop
from trainer.core.errors import TrainerError
from trainer.core.progress import count_heartbeats, heartbeat
from trainer.launch import gil_monitor
from trainer.launch.lifetime import signals_to_handle, starting_workers

_TICK_SECONDS = 0.5
_LONGEST_TICK_SECONDS = 2  # A longer tick means that the process was suspended, which is not a hang.
_GRACE_SECONDS = 5
_REPORT_AFTER_SIGNAL_SECONDS = 20  # Slurm and torchrun follow SIGTERM with SIGKILL after 30 seconds.
# A thread inside one of these modules is at a breakpoint or is compiling. "torch.distributed" is for its breakpoint().
_SLOW_MODULES = {"bdb", "pdb", "torch.distributed", "torch._dynamo.convert_frame", "torch._inductor.compile_fx"}
_ADVICE = "The same command resumes the run. If a step or a hook really takes that long, raise --hang-timeout."

_pauses: list[object] = []
_watchdogs: list["Watchdog"] = []
_stores: list[Store] = []


@contextmanager
def paused() -> Iterator[None]:
    """Pause the watchdog for work that may take any time, such as writing a checkpoint. Any thread may use this."""
    _pauses.append(pause := object())
    try:
        yield
    finally:
        _pauses.remove(pause)
        heartbeat()


@contextmanager
def sharing_progress(store: Store) -> Iterator[None]:
    """Inside, a rank that makes no progress does not hang while another makes some: it may be waiting for that one."""
    _stores.append(store)
    try:
        yield
    finally:
        _stores.remove(store)


def report_if_stalled() -> None:
    """Print this rank's stack if it seems to hang. Call this before ending the rank because another has failed."""
    for watchdog in _watchdogs:
        watchdog.report_if_stalled()


class Watchdog:
    """Watches the thread that enters `watching`.

    After `timeout` seconds without progress it prints that thread's stack, calls each `on_hang`, and ends the process.
    With `warn_only` it prints the stack and lets the process go on, unless a stop signal has come.
    """

    def __init__(self, timeout: float, *, warn_only: bool, on_hang: Sequence[Callable[[TrainerError], None]]) -> None:
        self._timeout = timeout
        self._warn_only = warn_only
        self._on_hang = on_hang
        self._has_peers = int(os.environ.get("WORLD_SIZE", 1)) > 1
        self._name = f"Rank {os.environ.get('RANK', 0)} on {socket.gethostname()}"
        self._watched_thread = threading.get_ident()
        self._monitor: subprocess.Popen[bytes] | None = None
        self._done = threading.Event()
        self._stalled_seconds = 0.0
        self._busy_ticks = 0
        self._signalled = False
        self._ending = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        with ExitStack() as stack:
            if hasattr(signal, "SIGURG"):
                with suppress(OSError):  # Without the monitor, only hangs that hold the GIL go undetected.
                    self._start_gil_monitor(stack)
            thread.start()
            _watchdogs.append(self)
            try:
                yield
            except RuntimeError as error:
                # A collective's timeout may fire just before ours. This rank should then print its stack too.
                if "Timed out waiting" in str(error) and not self._ending:
                    self._print(f"{self._name} was waiting for another rank.", traceback.format_tb(error.__traceback__))
                raise
            finally:
                _watchdogs.remove(self)
                self._done.set()
                thread.join(_GRACE_SECONDS)

    def note_stop_signal(self) -> None:
        self._signalled = True

    def report_if_stalled(self) -> None:
        if not self._ending and self._stalled_seconds > self._timeout / 2:
            self._print(self._stall_message(), self._stack())

    def _send_heartbeat(self, action: int) -> None:
        if self._monitor and self._monitor.stdin:
            with suppress(OSError, ValueError):
                self._monitor.stdin.write(bytes([action]))

    def _watch(self) -> None:
        seen = count_heartbeats()
        warned = False
        ticked_at = time.monotonic()
        while not self._done.wait(_TICK_SECONDS):
            elapsed = time.monotonic() - ticked_at
            ticked_at += elapsed
            excused = _has_ide_debugger() or (seen == count_heartbeats() and _is_in_slow_module())
            is_busy = bool(excused or _pauses or seen != count_heartbeats())
            if self._is_any_rank_busy(is_busy):
                seen = count_heartbeats()
                warned = False
                self._stalled_seconds = 0.0
            else:
                self._stalled_seconds += min(elapsed, _LONGEST_TICK_SECONDS)
            if self._monitor and self._monitor.stdout and self._monitor.stdout.read(1):
                self.note_stop_signal()
            self._send_heartbeat(gil_monitor.WAIT if excused else self._action)

            timed_out = self._stalled_seconds >= self._timeout
            if timed_out and self._action == gil_monitor.END:
                self._end_process()
            elif timed_out and not warned:
                warned = True
                self._warn("A single process is not ended by default. To have it ended, set --hang-timeout.")
            elif self._signalled and self._stalled_seconds >= _REPORT_AFTER_SIGNAL_SECONDS and not warned:
                warned = True
                self._warn("It saves and stops when the step ends, or else is ended at --hang-timeout.")

    def _is_any_rank_busy(self, is_busy: bool) -> bool:
        before = self._busy_ticks
        for store in _stores[-1:]:
            with suppress(DistError):
                self._busy_ticks = store.add("ticks in which a rank was busy", int(is_busy))
        return is_busy or self._busy_ticks != before

    @property
    def _action(self) -> int:
        return gil_monitor.END_IF_SIGNALLED if self._warn_only and not self._signalled else gil_monitor.END

    def _end_process(self) -> None:
        self._ending = True
        error = TrainerError(f"{self._stall_message()} {_ADVICE}")
        stack = self._stack()

        def report() -> None:
            self._print(f"error: {error}", stack)
            if os.isatty(2):
                write_or_drop(sys.__stderr__, "\x1b[?25h")  # The progress bar has hidden the cursor.
            for record in self._on_hang:
                record(error)

        # The console or the run's folder may be the very thing that hangs.
        reporter = threading.Thread(target=report, daemon=True)
        reporter.start()
        reporter.join(_GRACE_SECONDS)
        # The launcher kills all ranks once one exits, so give the others time to print their stacks.
        if self._has_peers and self._done.wait(_GRACE_SECONDS):
            return
        os._exit(1)

    def _stall_message(self) -> str:
        return f"{self._name} has made no progress for {self._stalled_seconds:.0f} seconds."

    def _stack(self) -> list[str]:
        return traceback.format_stack(sys._current_frames()[self._watched_thread])

    def _warn(self, consequence: str) -> None:
        self._print(f"warning: {self._stall_message()} {consequence}", self._stack())

    def _print(self, message: str, stack: list[str]) -> None:
        # The progress bar replaces sys.stderr with an object whose lock the hanging thread may hold.
        write_or_drop(sys.__stderr__, f"{message}\nIts stack (most recent call last):\n{''.join(stack)}")

    def _start_gil_monitor(self, stack: ExitStack) -> None:
        message = f"error: {self._name} has been stuck for over {self._timeout:g} seconds, holding the GIL. {_ADVICE}"
        stop_signals = ",".join(str(int(number)) for number in signals_to_handle())
        arguments = [str(os.getpid()), str(self._timeout + _GRACE_SECONDS), stop_signals, message]
        command = [sys.executable, "-P", gil_monitor.__file__, *arguments]
        with starting_workers():
            monitor = subprocess.Popen(
                command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
            )
        stack.enter_context(monitor)
        stack.callback(monitor.kill)
        assert monitor.stdin and monitor.stdout
        os.set_blocking(monitor.stdin.fileno(), False)
        os.set_blocking(monitor.stdout.fileno(), False)
        faulthandler.register(signal.SIGURG, monitor.stdin)
        stack.callback(faulthandler.unregister, signal.SIGURG)
        # Python runs no signal handler while the main thread is in C code, but it writes to this descriptor at once.
        if threading.current_thread() is threading.main_thread():
            previous = signal.set_wakeup_fd(monitor.stdin.fileno(), warn_on_full_buffer=False)
            stack.callback(signal.set_wakeup_fd, previous)
            if previous != -1:  # An event loop is using the wakeup descriptor, so give it back.
                signal.set_wakeup_fd(previous)
        self._monitor = monitor
        self._send_heartbeat(gil_monitor.WAIT if _has_ide_debugger() else self._action)


def _has_ide_debugger() -> bool:
    """The debugger of PyCharm and VS Code stops every thread at a breakpoint, the watchdog's included."""
    pydevd = sys.modules.get("pydevd")
    # A notebook's kernel imports the module whether or not it is being debugged.
    return bool(pydevd and getattr(pydevd, "get_global_debugger", lambda: None)())


def _is_in_slow_module() -> bool:
    frames = (frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
    return any(frame.f_globals.get("__name__") in _SLOW_MODULES for frame in frames)
