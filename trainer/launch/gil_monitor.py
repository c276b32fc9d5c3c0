"""A small process that ends a rank which hangs while holding the GIL, where the rank's watchdog thread cannot run.

`faulthandler.dump_traceback_later` would need no process, but its clock runs on while a job is suspended, so it would
kill a job that is resumed after Ctrl-Z. This file is run as a script, and imports nothing from the package.

Standard input carries one byte for each of the watchdog's heartbeats, and one for each signal that the rank receives.
A byte on standard output tells the watchdog that one of those was a stop signal.
"""

import os
import select
import signal
import sys
import threading
import time
from contextlib import suppress

# Each heartbeat byte says what to do if no more arrive. The values lie above all signal numbers, and above ASCII.
END, END_IF_SIGNALLED, WAIT = 0xFD, 0xFE, 0xFF
_TICK_SECONDS = 0.5
_DUMP_SECONDS = 1


def monitor(pid: int, timeout: float, stop_signals: set[int], message: str) -> None:
    for number in stop_signals:
        signal.signal(number, signal.SIG_IGN)
    action = WAIT
    signalled = False
    silence = 0.0
    written_before = None
    while os.getppid() == pid:
        # Silence is counted in ticks and not by the clock, so the time for which this process is frozen is left out.
        if not select.select([sys.stdin], [], [], _TICK_SECONDS)[0]:
            silence += _TICK_SECONDS
            if silence > _TICK_SECONDS * 3:
                suspended, written = _process_status(pid)
                # A library may hold the GIL for as long as it writes a checkpoint.
                if suspended or (written_before is not None and written > written_before):
                    silence = 0.0
                written_before = written
        elif received := os.read(sys.stdin.fileno(), 4096):
            if not signalled and stop_signals.intersection(received):
                signalled = True
                os.write(sys.stdout.fileno(), b"!")
            if heartbeats := [byte for byte in received if byte >= END]:
                action = heartbeats[-1]
                written_before = None
                silence = 0.0
        else:
            return
        if silence >= timeout and (action == END or (action == END_IF_SIGNALLED and signalled)):
            _report_and_kill(pid, message)
            return


def _process_status(pid: int) -> tuple[bool, int]:
    """Whether the process is suspended, and how many bytes it has written to files (0 if the system does not say)."""
    import psutil  # Most runs never get here, and need not pay for the import.

    suspended = False
    with suppress(psutil.Error, AttributeError, RuntimeError, ValueError):
        process = psutil.Process(pid)
        suspended = process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        return suspended, process.io_counters().write_bytes
    return suspended, 0


def _report_and_kill(pid: int, message: str) -> None:
    os.kill(pid, signal.SIGURG)  # The rank has faulthandler answer this with its stacks, which needs no GIL.
    time.sleep(_DUMP_SECONDS)
    os.set_blocking(sys.stdin.fileno(), False)
    stacks = (sys.stdin.buffer.read() or b"").decode("ascii", "ignore")
    # Report first, because Slurm and launchers clean up once the rank is gone. A blocked write must not stop the kill.
    report = f"{message}\n{stacks}".encode()
    writer = threading.Thread(target=os.write, args=(2, report), daemon=True)
    writer.start()
    writer.join(_DUMP_SECONDS)
    os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    with suppress(OSError):  # The rank has ended meanwhile.
        monitor(int(sys.argv[1]), float(sys.argv[2]), set(map(int, sys.argv[3].split(","))), sys.argv[4])
