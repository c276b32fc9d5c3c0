"""The files of a mirrored run other than its checkpoints: its logs, what its task writes, and what people add.

Either side may change them, so this machine remembers how each looked here and in the store when the two were last
equal. Only a change is copied to the other side, and never over a change that was made there.
"""

import json
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from trainer.core.ownership import RECORD, OwnFiles, move, temporary_folder
from trainer.core.run_files import SUMMARY, run_files, stored_record
from trainer.core.stores import Entry, RemoteFolder, in_parallel
from trainer.run.manifest import MANIFEST
from trainer.run.remote.downloads import check_inside, is_log
from trainer.run.removal import listed_in, stored_checkpoints

_STATE = ".accel-trainer-synced"
_COMPARED_BYTES = 1 << 20


class _Synced(NamedTuple):
    here: tuple[int, int]
    """The local file's time and size."""
    there: Entry | None
    """None for one of the run's own files, which it may replace in any case."""
    was_uploaded: bool


class MirroredFiles:
    def __init__(self, folder: Path, warn: Callable[[str], None]) -> None:
        self._folder = folder
        self._warn = warn
        self._synced: dict[str, _Synced] = {}
        self.uploaded_steps: set[int] = set()
        """The checkpoints that the store has had whole. One that it lacks now has been removed on purpose."""
        self._own: set[str] = set()
        """The files in the store that the run wrote."""
        self._targets: dict[str, str] = {}
        """For each upload that has begun and not ended, or that had to take another name, the name in the store."""
        self._saved = ""
        with suppress(FileNotFoundError):
            self._saved = (folder.parent / _STATE).read_text(encoding="utf-8")
            state = json.loads(self._saved)
            self.uploaded_steps = set(state["steps"])
            for name, (here, there, was_uploaded) in state["files"].items():
                self._synced[name] = _Synced((here[0], here[1]), there and Entry(*there), was_uploaded)

    @property
    def has_state(self) -> bool:
        return bool(self._saved)

    def save(self) -> None:
        state = json.dumps({"steps": sorted(self.uploaded_steps), "files": self._synced})
        if state != self._saved:
            OwnFiles(self._folder.parent, [_STATE]).write_text(_STATE, state)
            self._saved = state

    # ---- Starting ----

    def find_own(self, store: RemoteFolder, entries: Mapping[str, Entry]) -> list[str]:
        """Returns the files in the store that the run's record lists."""
        recorded = stored_record(store, entries)
        self._own = {RECORD, *recorded}
        for dump in stored_checkpoints(entries, "diverged/"):
            self._own.update(listed_in(store.read(f"{dump}/{MANIFEST}") or b"", dump))
        return recorded

    def forget(self) -> None:
        self._synced, self.uploaded_steps = {}, set()

    def note_download(self) -> None:
        """Call when the run's own files have been fetched. The local record may be newer than the store's."""
        for name, here in self._local_files().items():
            if name in self._own and name != RECORD:
                self._synced[name] = _Synced(here, None, was_uploaded=False)

    def take_changes(self, store: RemoteFolder, entries: Mapping[str, Entry]) -> None:
        """Bring this machine's copy up to date with what people have done in the store since it last ran."""
        record, here = run_files(self._folder), self._local_files()
        for name in filter(is_log, sorted({*entries, *self._synced})):
            synced, there = self._synced.get(name), entries.get(name)
            is_changed_here = name in here and (synced is None or synced.here != here[name])
            if name in self._own or record.owns(name):
                if there and record.owns(name) and name not in here:
                    self._download(store, name, None, is_changed_here=False)
            elif there is None:
                del self._synced[name]
                OwnFiles(self._folder, [] if is_changed_here else [name]).remove([name])
            elif name not in here or synced is None or synced.there != there:
                self._download(store, name, there, is_changed_here)

    def _download(self, store: RemoteFolder, name: str, there: Entry | None, is_changed_here: bool) -> None:
        check_inside(store, name)
        file = self._folder / name
        # The file may have been removed since it was listed, or be a link to one that has.
        with suppress(FileNotFoundError), temporary_folder(self._folder.parent) as scratch:
            store.download(name, theirs := scratch / "download")
            if is_changed_here and _begins_with(file, theirs):  # A job was killed before it had noted its upload.
                self._synced[name] = _Synced((0, 0), there, was_uploaded=True)
                return
            if is_changed_here or file.is_symlink():
                aside = move(file, file.with_name(_other_name(file.name)))
                self._warn(f"{name} has changed both in {store.url} and here. This machine's is now {aside.name}.")
            file.parent.mkdir(parents=True, exist_ok=True)
            OwnFiles(self._folder, [name]).put(name, theirs)
            self._synced[name] = _Synced(_time_and_size(file), there, was_uploaded=False)

    # ---- Uploading ----

    def upload_changes(self, store: RemoteFolder) -> None:
        """The store's record must always list the run's files there, so it goes after removals and before uploads."""
        here = self._local_files()
        record = run_files(self._folder)

        def remove(name: str) -> None:
            synced = self._synced.get(name)
            if name in self._own or (synced and synced.was_uploaded and synced.there == _entry(store, name)):
                store.remove(name)
            self._own.discard(name)
            self._synced.pop(name, None)

        def upload(name: str) -> None:
            with suppress(FileNotFoundError):
                self._upload(store, name, here[name], is_own=name in self._own or record.owns(name))

        # Resuming removes the pictures of later steps, and a task may remove files of its own.
        gone = {name for name in self._own if name.startswith("media/")} | (self._synced.keys() - self._own)
        in_parallel(remove, [name for name in gone if name not in here and not record.owns(name)])
        changed = [name for name in here if name not in self._synced or self._synced[name].here != here[name]]
        in_parallel(upload, [name for name in changed if name == RECORD])
        in_parallel(upload, [name for name in changed if name not in (RECORD, SUMMARY)])
        self.save()

    def _upload(self, store: RemoteFolder, name: str, here: tuple[int, int], is_own: bool) -> None:
        synced = self._synced.get(name)
        if name not in self._own and name not in self._targets:
            is_free = _entry(store, name) in (None, synced and synced.there)
            self._targets[name] = name if is_free else _other_name(name)
            if not is_free:
                self._warn(f"{store.url_of(name)} was written by somebody else. The run's is {self._targets[name]}.")
        target = self._targets.get(name, name)
        store.upload(self._folder / name, target)
        if target != name:
            self._synced[name] = _Synced(here, None, was_uploaded=False)
            return
        self._synced[name] = _Synced(here, None if is_own else store.entry(name), was_uploaded=True)
        self._targets.pop(name, None)
        if is_own:
            self._own.add(name)

    def _local_files(self) -> dict[str, tuple[int, int]]:
        """Those outside the checkpoints, but for what wandb has sent to its own server."""
        files = {}
        for file in self._folder.rglob("*"):
            name = file.relative_to(self._folder).as_posix()
            is_left_out = name != RECORD and (name.startswith((".", "checkpoints/")) or "/." in name)
            is_left_out |= name.startswith("wandb/run-") and name != "wandb/run-id"
            with suppress(FileNotFoundError):
                if not is_left_out and file.is_file() and not file.is_symlink():
                    files[name] = _time_and_size(file)
        return files


def _time_and_size(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_mtime_ns, status.st_size


def _entry(store: RemoteFolder, name: str) -> Entry | None:
    with suppress(FileNotFoundError):
        return store.entry(name)
    return None


def _other_name(name: str) -> str:
    return f"{name}.conflict-{uuid.uuid4().hex[:8]}"


def _begins_with(file: Path, start: Path) -> bool:
    with file.open("rb") as whole, start.open("rb") as part:
        return all(whole.read(len(piece)) == piece for piece in iter(lambda: part.read(_COMPARED_BYTES), b""))
