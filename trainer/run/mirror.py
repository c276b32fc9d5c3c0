"""For --output URL: the run works in a local folder, and a thread of rank 0 keeps the store equal to it.

The thread is not the one that writes checkpoints, so an outage delays nothing but the mirror. A checkpoint's state.json
is uploaded last, and after the logs, so that whatever the store holds can be resumed.
"""

import json
import shutil
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from trainer.core.errors import UsageError
from trainer.core.files import EVALUATION, new_folder, replace_text, writing
from trainer.core.stores import Outage, RemoteFolder, StoreError, in_parallel
from trainer.run.checkpoints import newest_intact, step_folders, step_number
from trainer.run.lease import Lease
from trainer.run.manifest import MANIFEST
from trainer.run.remote import RemoteRun, best_steps, checkpoint_name, complete_steps, step_of

_OWNER = ".job"  # It names the machine and the job that last trained the run.
_SUMMARY = "summary.json"
_LOG_SECONDS = 60
_TRIES = 4  # for each request, before the whole round of uploads is begun again
_LOCK_TIMEOUT_SECONDS = 5
_SECONDS_AFTER_FAILURE = 20


class Mirror:
    def __init__(self, url: str, folder: Path, job: str, keep: int, warn: Callable[[str], None]) -> None:
        self._store = RemoteFolder(url, "--output")
        self._folder = folder
        self._job = job
        self._keep = keep
        self._warn = warn
        self._lock = FileLock(folder.parent / ".lock", _LOCK_TIMEOUT_SECONDS)
        self._lease: Lease | None = None
        self._owner = b""
        self._sent: dict[str, Any] = {}
        """What the store holds: for each file, its checksum, its content, or its time and size here."""
        self._incomplete: set[Path] = set()
        self.steps_in_use: list[int] = []
        """The checkpoints that are being uploaded, and must not be pruned."""
        self._thread = threading.Thread(target=self._keep_up, name="mirror", daemon=True)
        self._changed = threading.Condition()
        self._requests = self._requests_done = 0
        self._is_closed = False
        self._failure: Exception | None = None
        self._outage = Outage(
            warn,
            f"Training goes on, checkpoints are saved in {folder}, and the upload is tried again.",
            f"{url} accepts uploads again, and is being brought up to date.",
        )

    # ---- Starting ----

    def attach(self, is_quick: bool) -> None:
        """Keep other jobs out, and make the local folder at least as new as the store."""
        with writing(f"--cache-dir {self._folder.parent}"):
            machine = self._lock_this_machine()
            self._owner = f"{machine} {self._job}".encode()
            self._lease = Lease(self._store, machine, self._job, self._warn)
            self._lease.take()
            if is_quick:
                self._remove_quick_run()
            owner = self._store.read(_OWNER)
            if owner and self._lease.has_replaced_another:  # That job must not go on while this one prepares.
                self._store.write(_OWNER, owner.partition(b" ")[0])
            names = [name for name in self._store.entries() if not name.startswith((".", "quick/"))]
            if names and not (owner or _SUMMARY in names or complete_steps(names)):
                raise UsageError(f"{self._store.url} is not a run, and holds {names[0]}. Choose an empty --output.")
            newest = max(complete_steps(names), default=-1)
            if not ((owner or b"").startswith(machine.encode()) and self._newest_local_step() >= newest):
                self._download(newest)
            self._note_what_is_there()

    def start(self, step: int) -> None:
        """Make the run this job's, and begin to upload. `step` is the one that it goes on from."""
        if self._thread.ident:
            return
        if max(complete_steps(self._store.entries("checkpoints")), default=0) > step:
            raise UsageError(f"Another job has trained in {self._store.url} meanwhile. Start again to resume it.")
        self._store.write(_OWNER, self._owner)
        self._thread.start()
        self.request()

    def _lock_this_machine(self) -> str:
        """Returns a name that stands for this machine's copy of the run."""
        self._folder.parent.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise UsageError(
                f"Another job is running in {self._store.url}. End it, or give another --output."
            ) from None
        file = self._folder.parent / ".machine"
        if not file.exists():
            replace_text(file, uuid.uuid4().hex)
        return file.read_text(encoding="utf-8")

    def _remove_quick_run(self) -> None:
        if b"quick: true" not in (self._store.read("config.yaml") or b"quick: true"):
            raise UsageError(f"--quick would replace {self._store.url}, which holds a real run. Give another --output.")
        if self._store.read(_OWNER):
            in_parallel(self._store.remove, [name for name in self._store.entries() if not name.startswith(".lease")])
        shutil.rmtree(self._folder, ignore_errors=True)

    def _newest_local_step(self) -> int:
        with suppress(UsageError):
            if newest := newest_intact(self._folder / "checkpoints")[0]:
                return step_number(newest)
        return -1

    def _download(self, newest: int) -> None:
        """Replace the local folder with the store's logs, its newest checkpoint and its best ones."""
        if (step := self._newest_local_step()) > newest:
            aside = self._folder.with_name(f"{self._folder.name}-set-aside")
            shutil.rmtree(aside, ignore_errors=True)
            self._folder.rename(aside)
            self._warn(
                f"{self._store.url} has been removed, or trained by another machine, since this one reached step "
                f"{step}. The store's copy is used, and this machine's copy is now {aside}."
            )
        shutil.rmtree(self._folder, ignore_errors=True)
        with new_folder(self._folder) as draft:
            assert draft
            run = RemoteRun(self._store, draft)
            info, damaged = run.fetch_newest()
            run.fetch_best(info)
            run.fetch_logs()
        for step, error in damaged.items():
            name = checkpoint_name(step)
            new_name = name.replace("step-", "damaged-step-") + f"-{uuid.uuid4().hex[:4]}"
            for file in self._store.entries(name):
                self._store.move(file, file.replace(name, new_name))
            self._warn(f"{error} That checkpoint is now {new_name}, and step {info['step']} is used instead.")

    def _note_what_is_there(self) -> None:
        entries = self._store.entries()
        self._sent = {name: None for name in entries if step_of(name) is not None}
        for step in complete_steps(entries):
            name = checkpoint_name(step)
            if (self._folder / name).exists():
                manifest = self._sent[f"{name}/{MANIFEST}"] = self._store.read(f"{name}/{MANIFEST}") or b""
                with suppress(ValueError, KeyError):
                    self._sent |= {f"{name}/{file}": each for file, each in json.loads(manifest)["files"].items()}
        # The small files at the top may have changed here without changing their size.
        for name, (modified, size) in self._logs().items():
            if name in entries:
                self._sent[name] = (modified, size) if "/" in name and entries[name].size == size else None

    # ---- What the run calls ----

    def request(self) -> None:
        """Upload what has changed, in the background."""
        with self._changed:
            self._requests += 1
            self._changed.notify_all()

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def wait(self, seconds: float) -> bool:
        """Whether all that was requested has been uploaded, after waiting at most that long."""
        with self._changed:
            self._changed.wait_for(lambda: self._requests_done == self._requests or self._failure, seconds)
        self.check()
        return self._requests_done == self._requests

    @property
    def outage(self) -> StoreError | None:
        return self._outage.error

    def close(self, may_wait: bool) -> None:
        """After a failure there may be a checkpoint that the store lacks, which is worth a short wait."""
        if self._thread.is_alive() and may_wait:
            self.request()
            with suppress(Exception):
                self.wait(_SECONDS_AFTER_FAILURE)
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        if self._lease:
            self._lease.release()
        self._lock.release()

    # ---- The thread ----

    def _keep_up(self) -> None:
        self._store = self._store.impatient(_TRIES)
        while not (self._is_closed or self._failure):
            requests, pause = self._requests, 0.0
            try:
                self._outage.begin_attempt()
                if self._upload_changes():
                    self._outage.note_success()
                    self.steps_in_use = []
                    with self._changed:
                        self._requests_done = requests
                        self._changed.notify_all()
                        self._changed.wait_for(
                            lambda: self._requests > self._requests_done or self._is_closed, _LOG_SECONDS
                        )
            except FileNotFoundError as error:
                self._note_missing(Path(error.filename))
            except StoreError as error:
                pause = self._outage.note_failure(error)
            except Exception as error:
                self._failure = error
            time.sleep(pause)

    def _upload_changes(self) -> bool:
        """The newest checkpoint comes first, and then at most one older one. Returns whether nothing is left."""
        if not (self._folder / _SUMMARY).exists():
            raise UsageError(f"{self._folder} has been removed while the run was working in it.")
        summary = (self._folder / _SUMMARY).read_bytes()  # It names only checkpoints that exist by now.
        folders = step_folders(self._folder / "checkpoints")
        local = [step_number(folder) for folder in folders if folder not in self._incomplete]
        self._check_owner()
        best: list[int] = []
        if local:
            manifest = self._manifest_of(local[-1])
            best = best_steps(json.loads(manifest))
            self.steps_in_use = [*best, local[-1]]
            for step in (step for step in best if step in local[:-1]):
                self._upload_checkpoint(step, self._manifest_of(step))
            self._upload_checkpoint(local[-1], manifest)
        self._upload_logs()
        self._write_if_changed(_SUMMARY, summary)

        stored = complete_steps(self._sent)
        self._remove_checkpoints_but({*stored[-self._keep :], *best}, before=max(stored, default=0))
        missing = [step for step in sorted({*stored, *local})[-self._keep :] if step not in stored]
        for step in missing[-1:]:
            self.steps_in_use = [step]
            self._upload_checkpoint(step, self._manifest_of(step))
        return not missing

    def _note_missing(self, file: Path) -> None:
        """Most often its checkpoint was pruned just before the upload began, and there is a newer one."""
        if file.parent in step_folders(self._folder / "checkpoints"):
            self._incomplete.add(file.parent)
            with suppress(UsageError):
                self._warn(f"{file} is missing, so that checkpoint is not uploaded.")

    def _manifest_of(self, step: int) -> bytes:
        return (self._folder / checkpoint_name(step) / MANIFEST).read_bytes()

    def _upload_checkpoint(self, step: int, manifest: bytes) -> None:
        """An evaluation adds files to a checkpoint and replaces its state.json, so this uploads the one given."""
        folder = checkpoint_name(step)
        if self._sent.get(f"{folder}/{MANIFEST}") != manifest:
            files = {f"{folder}/{name}": checksum for name, checksum in json.loads(manifest)["files"].items()}
            if (details := self._folder / folder / EVALUATION).exists():
                files[f"{folder}/{EVALUATION}"] = details.stat().st_mtime_ns
            in_parallel(lambda name: self._upload_if_changed(name, files[name]), files)
            self._upload_logs()
            self._check_owner()
            self._write_if_changed(f"{folder}/{MANIFEST}", manifest)

    def _upload_logs(self) -> None:
        logs = self._logs()

        def upload(name: str) -> None:
            with suppress(FileNotFoundError):
                self._upload_if_changed(name, logs[name])

        in_parallel(upload, [name for name in logs if name != _SUMMARY and self._sent.get(name) != logs[name]])
        # Resuming removes the pictures of later steps.
        in_parallel(
            self._remove, [name for name in self._sent if step_of(name) is None and "/" in name and name not in logs]
        )

    def _logs(self) -> dict[str, tuple[int, int]]:
        """The time and size of each file outside the checkpoints, but for what wandb has sent to its own server."""
        logs = {}
        for file in self._folder.rglob("*"):
            name = file.relative_to(self._folder).as_posix()
            is_left_out = name.startswith((".", "checkpoints/")) or "/." in name
            is_left_out |= name.startswith("wandb/run-") and name != "wandb/run-id"
            with suppress(FileNotFoundError):
                if not is_left_out and file.is_file() and not file.is_symlink():
                    status = file.stat()
                    logs[name] = status.st_mtime_ns, status.st_size
        return logs

    def _remove_checkpoints_but(self, kept: set[int], before: int) -> None:
        """Also what a killed job left of an upload. Each state.json goes first, so that no part passes for a whole."""
        names = [
            name for name in self._sent if (step := step_of(name)) is not None and step not in kept and step < before
        ]
        if names:
            self._check_owner()
            in_parallel(self._remove, [name for name in names if name.endswith(MANIFEST)])
            in_parallel(self._remove, [name for name in names if not name.endswith(MANIFEST)])

    def _upload_if_changed(self, name: str, version: Any) -> None:
        if self._sent.get(name) != version:
            self._store.upload(self._folder / name, name)
            self._sent[name] = version
            self._outage.note_success()

    def _write_if_changed(self, name: str, content: bytes) -> None:
        if self._sent.get(name) != content:
            self._store.write(name, content)
            self._sent[name] = content

    def _remove(self, name: str) -> None:
        self._store.remove(name)
        del self._sent[name]

    def _check_owner(self) -> None:
        """A lease can run out during an outage. A job that has been replaced meanwhile must write nothing more."""
        if self._is_closed or self._store.read(_OWNER) != self._owner:
            raise UsageError(
                f"{self._store.url} has been removed, or taken over by another job, while this one was running. This "
                f"job stops, and writes nothing more there. Its own checkpoints are in {self._folder}."
            )
