"""Printing that cannot end a run, whatever the text and whatever has become of the console."""

import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any

_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_QUIET_WAIT_SECONDS = 5


class SafeStream:
    """Writes to a stream, with escapes for what its encoding lacks. If it is closed or full, the text is dropped."""

    _given: Any = None

    def __init__(self, stream: Any = None) -> None:
        """With no stream, it writes to whatever `sys.stdout` is at that moment."""
        self._given = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        if not isinstance(text, str):  # This is how click tells a text stream from a binary one.
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        with self._dropping():
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        with self._dropping():
            self._stream.flush()

    @property
    def _stream(self) -> Any:
        # A progress bar routes `sys.stdout` back to its console.
        return self._given or getattr(sys.stdout, "rich_proxied_file", sys.stdout)

    rich_proxied_file = property(lambda self: self, doc="Keeps Rich from writing past this wrapper.")

    @contextmanager
    def _dropping(self) -> Iterator[None]:
        try:
            yield
        except (BlockingIOError, ValueError, AttributeError):  # It is busy, has been closed, or is None.
            pass
        except OSError:
            # Python flushes once more as it exits, and a failure there would change the exit status.
            with suppress(OSError, ValueError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def safe_printing() -> Iterator[None]:
    """Extends that to the `print` calls of a task and of libraries."""
    output, errors = (stream and SafeStream(stream) for stream in (sys.stdout, sys.stderr))
    with redirect_stdout(output), redirect_stderr(errors):
        yield


def printable(text: str) -> str:
    """With control characters as escapes, so that a name from the data cannot command the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def write_or_drop(stream: Any, text: str) -> None:
    """The stream is None if its descriptor was closed before Python started."""
    if stream is not None:
        print(text, end="", file=SafeStream(stream), flush=True)


def emit(text: str, *, as_error: bool = False) -> None:
    """Print a line to standard output, or to standard error."""
    write_or_drop(sys.stderr if as_error else sys.stdout, printable(text.rstrip("\n")) + "\n")


@contextmanager
def announcing_wait(message: str) -> Iterator[None]:
    """Print the message if the block lasts more than a few seconds."""
    timer = threading.Timer(_QUIET_WAIT_SECONDS, lambda: emit(message, as_error=True))
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
