"""Telling the user which images `--skip-bad-images` has left out."""

import sys
from contextlib import suppress
from pathlib import Path

from trainer.errors import BadImageError


class BadImages:
    """Each rank reports those that it meets, so no rank waits for another."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def add(self, error: BadImageError, run: str | None = None) -> None:
        line = f"{error.name}: {error.reason}\n"
        if line not in self._said:
            self._said.add(line)
            print(f"warning: left out {line}", end="", file=sys.stderr, flush=True)
        if run:
            path = Path(run, "bad_images.txt")
            # A trial evaluation comes before the folder does, and the real one then meets the image again.
            with suppress(FileNotFoundError), path.open("a+", encoding="utf-8", errors="surrogateescape") as file:
                file.seek(0)
                if line not in file.readlines():
                    file.write(line)
