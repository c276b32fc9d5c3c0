"""Printing that cannot end a run, whatever the text and whatever has become of the console."""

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


def as_csv(rows: Table) -> str:
    """Text is quoted, and where a spreadsheet would run it as a formula, it begins with an apostrophe."""

    def cell(value: Any) -> Any:
        value = value.item() if hasattr(value, "item") else value
        return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r")) else value

    text, columns = io.StringIO(), _columns(rows)
    lines: list[list[Any]] = [columns, *([row.get(name) for name in columns] for row in rows)]
    csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC).writerows(map(cell, line) for line in lines)
    return _encodable(text.getvalue())


def as_text(rows: Table) -> str:
    """Nothing is cut or wrapped, so that a line can be searched for and a path copied."""

    def cell(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:#.4g}".rstrip(".")
        text = "" if value is None else str(value)
        return text if text.isprintable() else repr(text)[1:-1]

    def aligned(name: str) -> list[str]:
        cells = [name, *(cell(row.get(name)) for row in rows)]
        width, is_text = max(map(cell_len, cells)), any(isinstance(row.get(name), str) for row in rows)
        gaps = [" " * (width - cell_len(text)) for text in cells]
        return [text + gap if is_text else gap + text for text, gap in zip(cells, gaps, strict=True)]

    return "\n".join("  ".join(line).rstrip() for line in zip(*map(aligned, _columns(rows)), strict=True))


def _columns(rows: Table) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def _encodable(text: str) -> str:
    """A file's name may hold bytes that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()
