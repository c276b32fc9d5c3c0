"""What the product may delete or replace: only files that it wrote. Every removal and replacement is made here.

A file is known to be ours in one of four ways:

- `Record`: its folder has a list of the files that we wrote there.
- `OwnFiles`: the caller has such a list, as a checkpoint has in its state.json.
- `Outputs`: a command wrote it at a place that the user chose, and the cache holds a receipt for that very content.
- It is temporary, and has the name that only we give to such files.

A link is never ours. Writes are atomic: a kill or a power cut leaves the old content or the new, never a mix.
"""

import filecmp
import hashlib
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from trainer.core.errors import UsageError
from trainer.core.files import cache_folder, flush_to_disk

RECORD = ".accel-trainer-files"
TEMPORARY = ".accel-trainer-tmp"
"""The ending of a temporary file or folder. Only a checkpoint that is being written has another form of name."""
_UNFINISHED_CHECKPOINT = r"\.unfinished-(old-|changes-)?step-\d{8,}"
_TEMPORARY_NAME = re.compile(rf".*{re.escape(TEMPORARY)}|{_UNFINISHED_CHECKPOINT}")
_DRAFT_NAME = re.compile(rf"\..*\.[0-9a-f]{{12}}{re.escape(TEMPORARY)}|{_UNFINISHED_CHECKPOINT}")


class ForeignFileError(UsageError):
    def __init__(self, place: object) -> None:
        super().__init__(place)

    def __str__(self) -> str:
        return (
            f"{self.args[0]} would be lost: there is no record that accel-trainer wrote it as it is. "
            "Move it away, or choose another place to write to."
        )


class OwnFiles:
    """The files that we wrote under a folder, by their relative names with forward slashes."""

    def __init__(self, folder: Path, names: Iterable[str] = ()) -> None:
        self.folder = folder
        self.names = dict.fromkeys(names)

    def owns(self, name: str) -> bool:
        return name in self.names

    def check(self, *names: str) -> None:
        """Refuse if writing one of these files would cost somebody else's."""
        for name in names:
            path = self.folder / name
            holds_something = path.exists() and not (path.is_file() and path.stat().st_size == 0)
            if not is_temporary(path) and (path.is_symlink() or (holds_something and not self.owns(name))):
                raise ForeignFileError(path)

    @contextmanager
    def replacing(self, name: str) -> Iterator[Path]:
        """Yield a temporary file to write, which then takes the place of the named one."""
        draft = draft_of(self.folder / name)
        try:
            yield draft
            flush_to_disk(draft)
            self.put(name, draft)
        finally:
            discard(draft)

    def write_text(self, name: str, text: str) -> None:
        with self.replacing(name) as draft:
            draft.write_text(text, encoding="utf-8")

    def put(self, name: str, draft: Path) -> None:
        """Give a finished temporary file that name. A file with the very same content is no loss."""
        path = self.folder / name
        try:
            self.check(name)
        except ForeignFileError:
            if path.is_symlink() or not filecmp.cmp(path, draft, shallow=False):
                raise
        self._note(name, draft)
        draft.replace(path)

    def remove(self, names: Iterable[str]) -> None:
        """Remove those of the files that are ours, in that order, and the subfolders that this leaves empty."""
        for name in names:
            if self._is_removable(name):
                (self.folder / name).unlink(missing_ok=True)
                with suppress(OSError):
                    for parent in Path(name).parents[:-1]:
                        (self.folder / parent).rmdir()
            self.names.pop(name, None)

    def remove_all(self) -> None:
        """If the folder holds nothing else, it goes too, and in one step, so that a kill leaves no part of it."""
        if self.folder.is_symlink() or not self.folder.is_dir():
            return
        if all(self._is_removable(entry.name) or is_temporary(Path(entry.name)) for entry in self.folder.iterdir()):
            discard(move(self.folder, draft_of(self.folder)))
        else:
            self.remove(list(self.names))

    def _is_removable(self, name: str) -> bool:
        path = self.folder / name
        is_inside = not Path(name).is_absolute() and ".." not in Path(name).parts
        return is_inside and path.is_file() and not path.is_symlink() and self.owns(name)

    def _note(self, name: str, draft: Path) -> None:
        self.names[name] = None


class Record(OwnFiles):
    """The names are listed in a file in the folder, each before its file is written. Any process may add to it."""

    def __init__(self, folder: Path, starting_with: Iterable[str] | None = None) -> None:
        """`starting_with` takes the place of the folder's own list, from the first change on."""
        self._file = folder / RECORD
        self._is_stored = starting_with is None
        super().__init__(folder, self._read() if starting_with is None else starting_with)

    def owns(self, name: str) -> bool:
        if name not in self.names and self._is_stored:  # Another process may have written it just now.
            self.names |= dict.fromkeys(self._read())
        return name in self.names

    def claim(self, name: str) -> Path:
        """The path of a file to append to."""
        self.check(name)
        self._note(name, self.folder / name)
        return self.folder / name

    def remove(self, names: Iterable[str]) -> None:
        """No other process may add to the list meanwhile."""
        if names := list(names):
            self.names |= dict.fromkeys(self._read() if self._is_stored else ())
            super().remove(names)
            self.store()

    def store(self) -> None:
        OwnFiles(self.folder, [RECORD]).write_text(RECORD, record_lines(self.names))
        self._is_stored = True

    def _note(self, name: str, draft: Path) -> None:
        if not self._is_stored:
            self.store()
        if name not in self.names:
            with self._file.open("a", encoding="utf-8") as file:
                file.write(record_lines([name]))
            flush_to_disk(self._file)
            self.names[name] = None

    def _read(self) -> list[str]:
        with suppress(FileNotFoundError, NotADirectoryError):
            return names_in_record(self._file.read_bytes())
        return []


def record_lines(names: Iterable[str]) -> str:
    """Each line begins with its line break, so that a line that a kill has cut short spoils no later one."""
    return "".join(f"\n{json.dumps(name)}" for name in names)


def names_in_record(content: bytes) -> list[str]:
    names = []
    for line in content.splitlines():
        with suppress(ValueError):
            names.append(str(json.loads(line)))
    return names


class Outputs(OwnFiles):
    """A command's outputs, in a folder that is the user's. One that has been edited since is the user's too."""

    def owns(self, name: str) -> bool:
        file = self.folder / name
        return file.is_file() and has_receipt(str(file.resolve()), file)

    def _note(self, name: str, draft: Path) -> None:
        keep_receipt(str((self.folder / name).resolve()), draft)


def has_receipt(place: str, content: Path) -> bool:
    """Whether we once wrote the content of that file to that path or URL."""
    return _receipt(place, content).exists()


def keep_receipt(place: str, content: Path) -> None:
    receipt = _receipt(place, content)
    with suppress(OSError):  # Without a cache the output is still written, but not replaced later.
        receipt.parent.mkdir(parents=True, exist_ok=True)
        receipt.touch()


def _receipt(place: str, content: Path) -> Path:
    with content.open("rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.sha256(os.fsencode(place) + b"\0"))
    return cache_folder() / "outputs" / digest.hexdigest()


# ---- New and temporary files ----


def replace_text(path: Path, text: str) -> None:
    """Write a file that is new, or that lies in a temporary folder."""
    OwnFiles(path.parent).write_text(path.name, text)


def is_temporary(path: Path) -> bool:
    return any(map(_TEMPORARY_NAME.fullmatch, path.parts))


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:12]}{TEMPORARY}")


@contextmanager
def temporary_folder(parent: Path | None = None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(TEMPORARY, dir=parent) as folder:
        yield Path(folder)


def discard(path: Path) -> None:
    """Remove a temporary file or folder, if it is there."""
    if not is_temporary(path):
        raise ValueError(f"{path} is not temporary.")
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def discard_drafts(folder: Path) -> None:
    """Remove what a killed process was writing or removing in a folder that this process now has to itself."""
    for path in folder.glob(".*"):
        if _DRAFT_NAME.fullmatch(path.name):
            discard(path)


def move(path: Path, new_path: Path) -> Path:
    """Rename a file or a folder, but never onto another."""
    if os.path.lexists(new_path):
        raise ForeignFileError(new_path)
    return path.rename(new_path)


@contextmanager
def new_folder(path: Path) -> Iterator[Path | None]:
    """Yield a temporary folder to fill, which is then renamed to `path`. Yields None if `path` already has content.

    Processes that want the same folder take turns under a lock. Each removes what a killed process left behind.
    """
    path = path.resolve()  # An empty folder may be a link to another disk.
    draft, lock = (path.with_name(f".{path.name}{kind}{TEMPORARY}") for kind in ("", ".lock"))
    if any(path.glob("*")):
        yield None
        return
    with FileLock(lock):
        try:
            discard(draft)
            if any(path.glob("*")):
                yield None
                return
            draft.mkdir()
            yield draft
            for file in [*draft.rglob("*"), draft]:
                flush_to_disk(file)
            if path.exists():
                path.rmdir()
            draft.rename(path)
        finally:
            discard(draft)
            with suppress(OSError):  # A process that waits for the lock notices that it is gone, and makes another.
                discard(lock)
