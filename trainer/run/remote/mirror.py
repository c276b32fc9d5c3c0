"""For --output URL: the run works in a local folder, and a thread of rank 0 keeps the store equal to it.

The thread is not the one that writes checkpoints, so an outage delays nothing but the mirror. A checkpoint's state.json
is uploaded last, and after the logs, so that whatever the store holds can be resumed.
"""

import itertools
import json
import threading
import time
import uuid
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from trainer.core.errors import UsageError
from trainer.core.files import EVALUATION, writing
from trainer.core.ownership import OwnFiles, Record, move, replace_text
from trainer.core.run_files import (
    JOB,
    SUMMARY,
    is_job_token,
    is_quick_recipe,
    parse_summary,
    run_entries,
    written_without_record,
)
from trainer.core.stores import Outage, RemoteFolder, StoreError, in_parallel
from trainer.run.checkpoints import newest_intact, saved_checkpoints, step_folders, step_number
from trainer.run.manifest import MANIFEST, best_steps
from trainer.run.remote.downloads import RemoteRun, checkpoint_name, complete_steps, is_log, step_of
from trainer.run.remote.lease import Lease
from trainer.run.remote.mirrored_files import MirroredFiles
from trainer.run.removal import (
    UNFINISHED,
    listed_in,
    remove_run,
    remove_stored_checkpoint,
    remove_stored_run,
    stored_checkpoints,
)

_LOG_SECONDS = 60
_TRIES = 4  # for each request, before the whole round of uploads is begun again
_LOCK_TIMEOUT_SECONDS = 5
_SECONDS_AFTER_FAILURE = 20


class Mirror:
    _files: MirroredFiles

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
        """What the store holds of the checkpoints and the summary: for each file, its checksum, content or time."""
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
            self._files = MirroredFiles(self._folder, self._warn)
            self._refuse_what_is_not_a_run(is_quick)
            self._lease = Lease(self._store, machine, self._job, self._warn)
            self._lease.take()
            if is_quick:
                self._remove_quick_run()
            owner = self._store.read(JOB) or b""
            if owner and self._lease.has_replaced_another:  # That job must not go on while this one prepares.
                self._store.write(JOB, owner.partition(b" ")[0])
            entries = run_entries(self._store)
            recorded = self._files.find_own(self._store, entries)
            newest = max(complete_steps(entries), default=-1)
            self._set_aside_unlisted(entries, after=newest)
            if not (owner.startswith(machine.encode()) and self._is_local_copy_current(newest)):
                self._remove_local_copy(newest)
                self._download(entries, recorded)
            self._files.take_changes(self._store, entries)
            self._note_checkpoints_in_store()

    def start(self, step: int) -> None:
        """Make the run this job's, and begin to upload. `step` is the one that it goes on from."""
        if self._thread.ident:
            return
        if max(complete_steps(self._store.entries("checkpoints")), default=0) > step:
            raise UsageError(f"Another job has trained in {self._store.url} meanwhile. Start again to resume it.")
        self._store.write(JOB, self._owner)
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

    def _refuse_what_is_not_a_run(self, is_quick: bool) -> None:
        """Where a run has been removed, by --quick or by `rm *`, other people's files may lie under other names."""
        store = self._store
        owner, entries = store.read(JOB), run_entries(store)
        had_run = is_job_token(owner)
        if had_run and (SUMMARY in entries or stored_checkpoints(entries, "checkpoints/")):
            return
        if owner is None and parse_summary(store.read(SUMMARY)):
            return
        manifests = (store.read(f"{checkpoint_name(step)}/{MANIFEST}") for step in complete_steps(entries))
        if owner is None and SUMMARY not in entries and any(listed_in(each or b"", "") for each in manifests):
            return
        names = [name for name in entries if not name.startswith((".", "quick/")) or (name == JOB and not had_run)]
        if is_quick or had_run:
            names = written_without_record(names)
        if names:
            raise UsageError(f"{store.url} is not a run, and holds {names[0]}. Choose an empty --output.")

    def _remove_quick_run(self) -> None:
        recipe = self._store.read("config.yaml")
        if not is_quick_recipe(recipe) if recipe else complete_steps(self._store.entries("checkpoints")):
            raise UsageError(f"--quick would replace {self._store.url}, which holds a real run. Give another --output.")
        remove_stored_run(self._store)
        remove_run(self._folder)

    def _is_local_copy_current(self, newest: int) -> bool:
        """For a run that this machine trained last. If its newest checkpoint was removed there, the store counts."""
        step = self._newest_local_step()
        if step > newest:
            return step not in self._files.uploaded_steps
        return step == newest and self._files.has_state and (self._folder / SUMMARY).exists()

    def _newest_local_step(self) -> int:
        with suppress(UsageError):
            if newest := newest_intact(self._folder / "checkpoints")[0]:
                return step_number(newest)
        return -1

    def _remove_local_copy(self, newest: int) -> None:
        """Steps that the store lacks are kept under another name. So are files that it is not known to have had."""
        step = self._newest_local_step()
        if step > newest:
            self._set_local_copy_aside(
                f"has been removed, or trained by another machine, since this one reached step {step}"
            )
        remove_run(self._folder)
        if not self._files.has_state and any(self._folder.glob("*")):
            self._set_local_copy_aside("may lack some of the files that this machine has")

    def _set_local_copy_aside(self, reason: str) -> None:
        names = (f"{self._folder.name}-set-aside{f'-{number}' if number else ''}" for number in itertools.count())
        aside = move(self._folder, next(path for path in map(self._folder.with_name, names) if not path.exists()))
        self._warn(f"{self._store.url} {reason}. The store's copy is used, and this machine's copy is now {aside}.")
        self._files.forget()

    def _download(self, entries: Collection[str], recorded: list[str]) -> None:
        """Fetch the newest checkpoint, the best ones and the logs. The summary shows that all has arrived."""
        self._folder.mkdir(exist_ok=True)
        self._files.uploaded_steps.clear()
        self._files.save()
        Record(self._folder, recorded).store()
        run = RemoteRun(self._store, OwnFiles(self._folder, recorded))
        info, damaged = run.fetch_newest()
        run.fetch_best(info)
        if info or SUMMARY in entries:  # Otherwise the very first upload was cut short, and the run begins anew.
            in_parallel(run.fetch, [name for name in recorded if is_log(name) and name != SUMMARY])
            run.fetch(SUMMARY)
        self._files.note_download()
        for step, error in damaged.items():
            new_name = self._set_aside(step)
            self._warn(f"{error} That checkpoint is now {new_name}, and step {info['step']} is used instead.")

    def _set_aside_unlisted(self, names: Collection[str], after: int) -> None:
        """The run may come to these steps again, and nothing says that it wrote the files that are there."""
        steps = {step for name in names if (step := step_of(name)) is not None and step > after}
        for step in sorted(steps):
            if f"{checkpoint_name(step)}/{UNFINISHED}" not in names:
                new_name = self._set_aside(step)
                self._warn(f"{self._store.url_of(checkpoint_name(step))} has no {MANIFEST}, and is now {new_name}.")

    def _set_aside(self, step: int) -> str:
        name = checkpoint_name(step)
        new_name = name.replace("step-", "damaged-step-") + f"-{uuid.uuid4().hex[:4]}"
        self._store.move_folder(name, new_name)
        return new_name

    def _note_checkpoints_in_store(self) -> None:
        entries = self._store.entries("checkpoints")
        self._sent = {name: None for name in entries if step_of(name) is not None}
        for step in complete_steps(entries):
            name = checkpoint_name(step)
            if (self._folder / name).exists():
                manifest = self._sent[f"{name}/{MANIFEST}"] = self._store.read(f"{name}/{MANIFEST}") or b""
                with suppress(ValueError, KeyError):
                    self._sent |= {f"{name}/{file}": each for file, each in json.loads(manifest)["files"].items()}
                self._files.uploaded_steps.add(step)
        self._files.save()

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
        if not (self._folder / SUMMARY).exists():
            raise UsageError(f"{self._folder} has been removed while the run was working in it.")
        summary = (self._folder / SUMMARY).read_bytes()  # It names only checkpoints that exist by now.
        folders = saved_checkpoints(self._folder / "checkpoints")
        removed = self._files.uploaded_steps.difference(complete_steps(self._sent))
        local = [
            step for each in folders if each not in self._incomplete and (step := step_number(each)) not in removed
        ]
        self._files.uploaded_steps.intersection_update(map(step_number, folders))
        self._check_owner()
        best: list[int] = []
        if local:
            manifest = self._manifest_of(local[-1])
            before_incident = parse_summary(summary).get("before_incident", {}).get("step")
            best = [*best_steps(json.loads(manifest)), *filter(None, [before_incident])]
            self.steps_in_use = [*best, local[-1]]
            for step in (step for step in best if step in local[:-1]):
                self._upload_checkpoint(step, self._manifest_of(step))
            self._upload_checkpoint(local[-1], manifest)
        else:  # Without a checkpoint, only the summary shows that the logs beside it are a run's.
            self._write_if_changed(SUMMARY, summary)
        self._files.upload_changes(self._store)
        self._write_if_changed(SUMMARY, summary)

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
            details = self._folder / folder / EVALUATION
            if f"{folder}/{EVALUATION}" in listed_in(manifest, folder) and details.exists():
                files[f"{folder}/{EVALUATION}"] = details.stat().st_mtime_ns
            self._write_if_changed(f"{folder}/{UNFINISHED}", manifest)
            in_parallel(lambda name: self._upload_if_changed(name, files[name]), files)
            self._files.upload_changes(self._store)
            self._check_owner()
            self._write_if_changed(f"{folder}/{MANIFEST}", manifest)
            self._files.uploaded_steps.add(step)
            self._files.save()
        if f"{folder}/{UNFINISHED}" in self._sent:
            self._store.remove(f"{folder}/{UNFINISHED}")
            del self._sent[f"{folder}/{UNFINISHED}"]

    def _remove_checkpoints_but(self, kept: set[int], before: int) -> None:
        steps = {step for name in self._sent if (step := step_of(name)) is not None and step < before} - kept
        if steps:
            self._check_owner()
            in_parallel(lambda step: remove_stored_checkpoint(self._store, checkpoint_name(step)), steps)
            self._sent = {name: version for name, version in self._sent.items() if step_of(name) not in steps}
            self._files.uploaded_steps -= steps

    def _upload_if_changed(self, name: str, version: Any) -> None:
        if self._sent.get(name) != version:
            self._store.upload(self._folder / name, name)
            self._sent[name] = version
            self._outage.note_success()

    def _write_if_changed(self, name: str, content: bytes) -> None:
        if self._sent.get(name) != content:
            self._store.write(name, content)
            self._sent[name] = content

    def _check_owner(self) -> None:
        """A lease can run out during an outage. A job that has been replaced meanwhile must write nothing more."""
        if self._is_closed or self._store.read(JOB) != self._owner:
            raise UsageError(
                f"{self._store.url} has been removed, or taken over by another job, while this one was running. This "
                f"job stops, and writes nothing more there. Its own checkpoints are in {self._folder}."
            )
