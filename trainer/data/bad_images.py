"""Telling the user which images `--skip-bad-images` has left out."""

from contextlib import suppress
from pathlib import Path

from trainer.console import emit
from trainer.errors import BadImageError


class BadImages:
    """Each rank reports those that it meets, so no rank waits for another."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def add(self, error: BadImageError, run: str | None = None) -> None:
        line = f"{error.name}: {error.reason}\n"
        if line not in self._said:
            self._said.add(line)
            emit(f"warning: left out {line}", as_error=True)
        if run:
            path = Path(run, "bad_images.txt")
            # A trial evaluation comes before the folder does, and the real one then meets the image again.
            with suppress(OSError), path.open("a+", encoding="utf-8", errors="surrogateescape") as file:
                file.seek(0)
                if line not in file.readlines():
                    file.write(line)
