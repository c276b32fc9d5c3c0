"""Messages on standard error, which may be closed or full without harm to the run."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

_QUIET_WAIT_SECONDS = 5


def write_or_drop(stream: TextIO | None, text: str) -> None:
    """Write the text, or lose it if the stream cannot take it."""
    if stream is None:  # The descriptor was closed before Python started.
        return
    try:
        stream.write(text)
        stream.flush()
    except (OSError, ValueError):
        # Python flushes what is left in the buffer when it exits, and a failure there makes the exit status 120.
        with suppress(OSError, ValueError), open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


@contextmanager
def announcing_wait(message: str) -> Iterator[None]:
    """Print the message if the block lasts more than a few seconds."""
    timer = threading.Timer(_QUIET_WAIT_SECONDS, lambda: write_or_drop(sys.stderr, f"{message}\n"))
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
