"""Console output that cannot crash a run, and tables formatted as text or CSV."""

import csv
import io
import os
import re
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any

from rich.cells import cell_len

_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_QUIET_WAIT_SECONDS = 5
Table = Sequence[Mapping[str, Any]]


class SafeStream:
    """Wraps a stream, escaping characters that it cannot encode. Text is dropped if the stream is closed or full."""

    _target: Any = None

    def __init__(self, stream: Any = None) -> None:
        """With no stream, it writes to whatever `sys.stdout` is at that moment."""
        self._target = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        if not isinstance(text, str):  # This is how click tells a text stream from a binary one.
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        with self._ignoring_write_errors():
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        with self._ignoring_write_errors():
            self._stream.flush()

    @property
    def _stream(self) -> Any:
        # A progress bar routes `sys.stdout` back to its console.
        return self._target or getattr(sys.stdout, "rich_proxied_file", sys.stdout)

    rich_proxied_file = property(lambda self: self, doc="Keeps Rich from writing past this wrapper.")

    @contextmanager
    def _ignoring_write_errors(self) -> Iterator[None]:
        try:
            yield
        except (BlockingIOError, ValueError, AttributeError):  # The stream is busy, has been closed, or is None.
            pass
        except OSError:
            # Python flushes once more as it exits, and a failure there would change the exit status.
            with suppress(OSError, ValueError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def safe_printing() -> Iterator[None]:
    """Wrap `sys.stdout` and `sys.stderr` in SafeStreams, which covers the `print` calls of tasks and libraries."""
    output, errors = (stream and SafeStream(stream) for stream in (sys.stdout, sys.stderr))
    with redirect_stdout(output), redirect_stderr(errors):
        yield


def printable(text: str) -> str:
    """Escape control characters, so that a name from the data cannot send commands to the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def write_or_drop(stream: Any, text: str) -> None:
    """Write the text if possible. `stream` is None if its descriptor was closed before Python started."""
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


def as_csv(rows: Table) -> str:
    """Format rows as CSV. Text is quoted, and gets a leading apostrophe if a spreadsheet would run it as a formula."""

    def cell(value: Any) -> Any:
        value = value.item() if hasattr(value, "item") else value
        return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r")) else value

    text = io.StringIO()
    columns = _columns(rows)
    lines: list[list[Any]] = [columns, *([row.get(name) for name in columns] for row in rows)]
    csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC).writerows(map(cell, line) for line in lines)
    return text.getvalue().encode(errors="backslashreplace").decode()  # A file name may hold non-UTF-8 bytes.


def as_text(rows: Table) -> str:
    """Format rows as aligned columns. Nothing is cut or wrapped, so that lines can be searched and paths copied."""

    def cell(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:#.4g}".rstrip(".")
        text = "" if value is None else str(value)
        return text if text.isprintable() else repr(text)[1:-1]

    def aligned(name: str) -> list[str]:
        cells = [name, *(cell(row.get(name)) for row in rows)]
        width = max(map(cell_len, cells))
        is_text = any(isinstance(row.get(name), str) for row in rows)
        gaps = [" " * (width - cell_len(text)) for text in cells]
        return [text + gap if is_text else gap + text for text, gap in zip(cells, gaps, strict=True)]

    return "\n".join("  ".join(line).rstrip() for line in zip(*map(aligned, _columns(rows)), strict=True))


def _columns(rows: Table) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))
