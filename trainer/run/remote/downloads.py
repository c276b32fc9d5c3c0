"""Reading a run, a checkpoint or an export from a store: the parts that are needed are downloaded, and verified."""

import hashlib
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from trainer.core.errors import UsageError
from trainer.core.files import EVALUATION, is_url, local_path, writing
from trainer.core.ownership import RECORD, OwnFiles, Record, temporary_folder
from trainer.core.run_files import run_entries, stored_record
from trainer.core.stores import RemoteFolder, in_parallel, pause_after
from trainer.run.checkpoints import newest_info, step_name
from trainer.run.manifest import MANIFEST, DamagedError, best_steps, read_info, sha256

_TRIES = 4  # for a file that arrives damaged
_STEP_FOLDER = re.compile(r"checkpoints/step-(\d{8,})(?=/|$)")
_NOT_LOGS = "checkpoints/", "diverged/", "quick/", "."
_TRAINING_STATE = "optimizer.", "loop.", "after_evaluation."


def checkpoint_name(step: int) -> str:
    return f"checkpoints/{step_name(step)}"


def step_of(name: str) -> int | None:
    """The step of the checkpoint that a file belongs to."""
    found = _STEP_FOLDER.match(name)
    return int(found[1]) if found else None


def complete_steps(names: Iterable[str]) -> list[int]:
    """Those of the checkpoints that have their state.json, which is uploaded last."""
    return sorted(step for name in names if (step := step_of(name)) is not None and name.endswith(f"/{MANIFEST}"))


def is_log(name: str) -> bool:
    """Whether a file of a run is one of those beside its checkpoints that a new machine downloads."""
    return not name.startswith(_NOT_LOGS) and "/." not in name


def check_inside(store: RemoteFolder, name: str) -> None:
    if ".." in Path(name).parts or Path(name).is_absolute():
        raise UsageError(f"{store.url} names the file {name}, which would lie outside its folder.")


class RemoteRun:
    """A run in a store, and the local folder that its files are downloaded to."""

    def __init__(self, store: RemoteFolder, copies: OwnFiles) -> None:
        self.store = store
        self.copies = copies
        self.folder = copies.folder

    def steps(self) -> list[int]:
        return complete_steps(self.store.entries("checkpoints"))

    def fetch_logs(self) -> None:
        """What the run wrote beside its checkpoints."""
        names = list(filter(is_log, stored_record(self.store, run_entries(self.store))))
        self.copies.remove(filter(is_log, self.copies.names.keys() - names))
        in_parallel(self.fetch, names)

    def remove_copy(self, checkpoint: str) -> None:
        self.copies.remove([name for name in self.copies.names if name.startswith(f"{checkpoint}/")])

    def fetch_checkpoint(self, name: str, wanted: Callable[[str], bool] = lambda file: True) -> dict[str, Any]:
        """Download state.json and the wanted files of the checkpoint with that name, or raise a DamagedError."""
        prefix = f"{name}/" if name else ""
        info = self._until_intact(prefix + MANIFEST, lambda file: read_info(file.parent))

        def fetch_file(file_name: str) -> None:
            def check(file: Path) -> None:
                if sha256(file) != info["files"][file_name]:
                    raise DamagedError(f"{file} is damaged: it does not match its checksum.")

            file = self.folder / prefix / file_name
            if not file.exists() or sha256(file) != info["files"][file_name]:
                self._until_intact(prefix + file_name, check)

        in_parallel(fetch_file, filter(wanted, info["files"]))
        return info

    def fetch_newest(
        self, wanted: Callable[[str], bool] = lambda file: True
    ) -> tuple[dict[str, Any], dict[int, DamagedError]]:
        """The state.json of the newest intact checkpoint, if there is one; and the error of each newer one."""
        damaged: dict[int, DamagedError] = {}
        for step in reversed(self.steps()):
            try:
                return self.fetch_checkpoint(checkpoint_name(step), wanted), damaged
            except DamagedError as error:
                damaged[step] = error
                self.remove_copy(checkpoint_name(step))
        if damaged:
            causes = " ".join(map(str, damaged.values()))
            raise UsageError(f"No checkpoint in {self.store.url} is intact. {causes} To start again, remove the run.")
        return {}, {}

    def fetch_best(self, info: dict[str, Any]) -> None:
        """The best checkpoints that a state.json names, with their details for the report. A lost one is left out."""
        for name in map(checkpoint_name, best_steps(info)):
            try:
                self.fetch_checkpoint(name)
                self.fetch(f"{name}/{EVALUATION}")
            except DamagedError:
                self.remove_copy(name)

    def fetch(self, name: str) -> bool:
        """Download a file that has no checksum. Returns whether the store has it."""
        check_inside(self.store, name)
        with writing(self.folder / name), suppress(FileNotFoundError), self.copies.replacing(name) as draft:
            self.store.download(name, draft)
            return True
        return False

    def _until_intact(self, name: str, check: Callable[[Path], Any]) -> Any:
        failures = 0
        while self.fetch(name):
            try:
                return check(self.folder / name)
            except DamagedError as error:
                failures += 1
                if failures == _TRIES:
                    raise DamagedError(str(error).replace(str(self.folder), self.store.url)) from None
                time.sleep(pause_after(failures))
        raise DamagedError(f"{self.store.url_of(name)} is missing.")


def _run_and_checkpoint(url: str | os.PathLike[str]) -> tuple[str, str]:
    """The URL of a run, and the name of the checkpoint within it if the URL goes on to one."""
    text = os.fspath(url).rstrip("/")
    found = re.fullmatch(r"(.+)/(checkpoints/step-\d{8,})", text)
    return (found[1], found[2]) if found else (text, "")


def folder_for(url: str, parent: Path) -> Path:
    """It ends in the URL's own last part, which reports and trackers show as the run's name."""
    return parent / hashlib.sha256(url.encode()).hexdigest()[:16] / url.rpartition("/")[2]


@contextmanager
def _downloading(url: str | os.PathLike[str], what: str, cache: Path) -> Iterator[tuple[RemoteRun, str]]:
    """The ranks of a node take turns, and each uses what the others have downloaded."""
    run_url, checkpoint = _run_and_checkpoint(url)
    store, folder = RemoteFolder(run_url, what), folder_for(run_url, cache / "downloads/urls")
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.parent / ".lock"):
        run = RemoteRun(store, Record(folder))
        if earlier := {step for step in map(step_of, run.copies.names) if step is not None}:
            for pruned in earlier.difference(run.steps()):
                run.remove_copy(checkpoint_name(pruned))
        yield run, checkpoint


class Download(NamedTuple):
    path: Path
    url: str
    """What `path` is a copy of."""
    best_weights: str | None
    """For a run, which of its weights scored best."""
    warnings: list[str]

    def with_url(self, text: str) -> str:
        """The text with the URL in place of the local copy's path, which means nothing to the user."""
        return text.replace(str(self.path), self.url)


def download_weights(url: str | os.PathLike[str], what: str, cache: Path) -> Download:
    """Download a file of weights, an export, or a checkpoint without its optimizers. Of a run, that is the best one."""

    def is_wanted(file: str) -> bool:
        return not file.startswith(_TRAINING_STATE)

    with _downloading(url, what, cache) as (run, name):
        if name:
            run.fetch_checkpoint(name, is_wanted)
            return Download(run.folder / name, run.store.url_of(name), None, [])
        newest, damaged = run.fetch_newest(wanted=lambda file: False)
        if not newest:
            return Download(_download_all(run, what), run.store.url, None, [])
        warnings = [f"{error} That checkpoint is skipped." for error in damaged.values()]
        step, weights = newest["step"], None
        for record in list(newest.get("progress", {}).get("best", {}).values())[-1:]:
            if record["step"] in run.steps():
                step, weights = record["step"], record["weights"]
            else:
                best = run.store.url_of(checkpoint_name(record["step"]))
                warnings.append(f"{best} was the best checkpoint, and is gone.")
        name = checkpoint_name(step)
        run.fetch_checkpoint(name, is_wanted)
        return Download(run.folder / name, run.store.url_of(name), weights, warnings)


def _download_all(run: RemoteRun, what: str) -> Path:
    """One file, or the files of a folder without its subfolders."""
    names = [name for name in run.store.entries() if "/" not in name and name != RECORD]
    if not names or "summary.json" in names:
        raise UsageError(f"{what} was not found: {run.store.url} has no checkpoint, export or file of weights.")
    if names == [""]:
        file = run.folder / run.folder.name
        with writing(file), run.copies.replacing(file.name) as draft:
            run.store.download("", draft)
        return file
    run.copies.remove(run.copies.names.keys() - names)
    verified = run.fetch_checkpoint("")["files"] if MANIFEST in names else {}
    in_parallel(run.fetch, [name for name in names if name not in verified])
    return run.folder


def download_for_fork(url: str, cache: Path) -> Path:
    """The local copy of the checkpoint that --fork names, or of the run's newest, with its logs and best ones."""
    with _downloading(url, "--fork", cache) as (run, name):
        if name or run.store.read(MANIFEST):
            info = run.fetch_checkpoint(name)
        elif info := run.fetch_newest()[0]:
            name = checkpoint_name(info["step"])
        else:
            raise UsageError(f"--fork is {url}, which is not a checkpoint, or a run that has saved one.")
        if name:
            run.fetch_best(info)
            run.fetch_logs()
        return run.folder / name


def download_for_report(url: str, cache: Path) -> Path:
    with _downloading(url, "RUN", cache) as (run, _):
        if not run.store.read("summary.json"):
            raise UsageError(f"There is no run at {url}.")
        run.fetch_logs()
        wanted = EVALUATION, MANIFEST
        in_parallel(run.fetch, [name for name in run.store.entries("checkpoints") if name.endswith(wanted)])
        return run.folder


def newest_info_at(place: str | os.PathLike[str], what: str) -> dict[str, Any]:
    """The state.json of a checkpoint, or a run's newest one, here or in a store. Empty if there is none."""
    if not is_url(place):
        path = local_path(place, what)
        return read_info(path) if (path / MANIFEST).exists() else newest_info(path / "checkpoints")
    with temporary_folder() as scratch:
        run = RemoteRun(RemoteFolder(place, what), OwnFiles(scratch))
        if run.store.read(MANIFEST):
            return run.fetch_checkpoint("", wanted=lambda file: False)
        return run.fetch_newest(wanted=lambda file: False)[0]
