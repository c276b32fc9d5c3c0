"""The files under a folder, with a record by which any change to them is noticed."""

import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from trainer.data.decode import EXTENSIONS
from trainer.data.sources.names import extension, split_folders, visible

_COARSEST_CLOCK_NS = 2 * 10**9


def stamp(path: str | Path) -> list[int]:
    """Changes when a file is written, or when a folder gains, loses or renames an entry."""
    status = os.stat(path)
    return [status.st_mtime_ns, status.st_ctime_ns, status.st_size]


@dataclass
class Listing:
    """All names are from `root`, with forward slashes."""

    root: Path
    images: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    stamps: dict[str, list[int]] = field(default_factory=dict)
    """Of everything that was listed or read."""
    settled: bool = True
    """False if something is so new that a further change might leave its stamp as it is."""
    archives: list[str] = field(default_factory=list)
    spans: list[tuple[int, int, int]] = field(default_factory=list)
    """For images inside `archives`: the archive's number, the offset and the size."""

    def watch(self, path: Path) -> Path:
        """Call this before reading."""
        self.stamps[str(path)] = stamp(path)
        self.settled &= abs(time.time_ns() - self.stamps[str(path)][0]) > _COARSEST_CLOCK_NS
        return path

    def add(self, folder: str) -> list[str]:
        """List a folder, named with a closing slash or as "". Returns the folders in it."""
        with os.scandir(self.watch(self.root / folder)) as entries:
            found = sorted((entry.name, entry.is_dir()) for entry in entries if visible(entry.name))
        inner = []
        for name, is_folder in found:
            if not is_folder:
                (self.images if extension(name) in EXTENSIONS else self.others).append(folder + name)
            elif not (self.root / folder).resolve().is_relative_to((self.root / folder / name).resolve()):
                inner.append(folder + name)  # It is not a link back up.
        self.folders += inner
        return inner


def list_folder(root: Path, say: Callable[[str], None]) -> Listing:
    """Beside split folders that hold folders, others are not entered: they may be large, or hold runs."""
    listing, say_at = Listing(root), time.monotonic() + 3

    def enter(folders: list[str]) -> None:
        nonlocal say_at
        for name in folders:
            if time.monotonic() > say_at:
                say(f"Listing the files in {root}. Later starts will use an index.")
                say_at = math.inf
            enter(listing.add(f"{name}/"))

    top = listing.add("")
    splits = split_folders(top).values()
    first = [name for name in top if name in splits or name.lower() == "meta"]
    enter(first)
    if not any(name.partition("/")[0] in splits for name in listing.folders if "/" in name):
        enter([name for name in top if name not in first])
    return listing
