"""A run's folder, from opening it to its closing status."""

import dataclasses
import errno
import json
import math
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import yaml
from accelerate import Accelerator
from filelock import FileLock, Timeout

from trainer.core.distributed import agree, barrier, on_main
from trainer.core.errors import UsageError
from trainer.core.files import local_path, remove_drafts, replace_text, to_json, writing
from trainer.core.launch import watchdog
from trainer.core.progress import Progress
from trainer.core.settings.config import TrainerSettings
from trainer.data.order import Layout, check_cut, count_micro_batches
from trainer.reporting.history import EVALUATION
from trainer.reporting.log import Refresher, RunLog
from trainer.reporting.trackers import RunFacts, Trackers
from trainer.run import resuming as identity
from trainer.run.checkpoints import Checkpoints, listed, newest_info, remove_unfinished, step_name
from trainer.run.manifest import read_info
from trainer.run.provenance import describe_start
from trainer.run.resuming import copy_parent, is_fork_of, read_parent
from trainer.run.saved import read_progress
from trainer.run.stops import Stopped, Stops

_OUR_NAMES = (
    *("config.yaml", "log.txt", "metrics.jsonl", "timings.jsonl", "provenance.jsonl", "summary.json"),
    *("report.html", "curves.png"),
    *("checkpoints", "media", "diverged"),
)
_PATIENCE_SECONDS = 5  # for a job that is on its way out


class Run:
    """Changes no run before `running`, so a refusal leaves it as it was."""

    def __init__(self, accelerator: Accelerator, log: RunLog, config: TrainerSettings) -> None:
        self._accelerator, self._log, self._config = accelerator, log, config
        self._as_given, self.is_main = config.output, accelerator.is_main_process
        self.folder, token = on_main(accelerator, lambda: (_choose_folder(config.output), uuid.uuid4().hex))
        config.output = str(self.folder)
        self.checkpoints = Checkpoints(accelerator, self.folder / "checkpoints", background=True)
        self._ownership = Ownership(self.folder, token)
        self.checkpoints.before_writing = self._ownership.check
        self.stops = Stops(accelerator, config)
        self._lock = RunLock(self.folder, log.warning)
        self.report = Refresher(self.folder, config.report and accelerator.is_main_process, log.warning)
        log.trackers = Trackers(config.tracker, log.warning)
        self.status, self.first_step = "running", 0

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep other jobs out. A folder that is no run's yet is locked when it becomes one."""
        try:
            on_main(self._accelerator, lambda: self._lock.take() if read_summary(self.folder) else None)
            yield
        finally:
            self._ownership.is_watched = False
            self._lock.release()

    def check_ranks(self) -> None:
        """Refuse too many ranks before any data is indexed, as far as the settings alone can tell."""
        config, ranks = self._config, self._accelerator.num_processes
        resumed = on_main(self._accelerator, lambda: bool(listed(self.checkpoints.folder)))
        if config.micro_batch_size:
            count = count_micro_batches(config.batch_size, config.micro_batch_size, config.grad_accum_steps, ranks)
            identity.check_layout(Layout(count, ranks, 0), config, resumed)
        elif not resumed and not config.fork:
            check_cut(config.batch_size, ranks * (config.grad_accum_steps or 1), "A batch")

    def read(
        self, task: str, given: Mapping[str, Any], data: dict[str, Any], models: list[str], precision_is_auto: bool
    ) -> None:
        """Find where to go on from, and settle the micro-batches and the settings that follow from them.

        `given` are the settings before any was filled in.
        """
        accelerator, config = self._accelerator, self._config
        self.resumed = self.checkpoints.latest(self._log.warning)
        agree(accelerator, identity.data_facts(data) | {"the newest checkpoint in --output": self._seen_here()})
        self.stored = self._read_start()
        """The state.json of the checkpoint that this start goes on from; empty for a new run."""
        self.progress = read_progress(self.stored) if self.stored else Progress()
        self.first_step = self.progress.step
        self.progress.patience = config.patience
        self._last = self._current() if self.stored else None

        count = identity.settle_micro_batches(config, self.stored, accelerator.num_processes)
        self.layout = Layout(count, accelerator.num_processes, accelerator.process_index)
        config.validation_batch_size = config.validation_batch_size or self.layout.largest(config.batch_size)
        self._identity = identity.identify(task, config, data, self.layout, self.stored)
        self._identity |= {"models": models, "parent": self.stored.get("parent")}
        self.changes = identity.changes_between(self.stored, self._identity) if self.stored else {}
        self.changes |= identity.changes_in_new_settings(self.stored, type(config), given) if self.stored else {}
        if precision_is_auto and self.changes.get("--precision", ["fp64"])[0] != "fp64":
            self._log.warning(
                "--precision auto was {} before, and is {} here.".format(*self.changes.pop("--precision"))
            )
        # Until a fork saves, its newest checkpoint is the parent's, with the parent's settings.
        self.is_forking = bool(config.fork) and self.stored["parent"]["step"] == self.progress.step
        if self.changes and not (config.accept_changes or self.is_forking):
            raise UsageError(
                f"{self.folder} holds another run: {identity.in_words(self.changes)}. Give the same settings to "
                "resume it, --accept-changes to go on with these, or another --output, with --fork to start from it."
            )
        identity.refuse_new_start(self.changes)
        identity.check_layout(self.layout, config, resumed=bool(self.stored) and not self.is_forking)
        summary = on_main(accelerator, lambda: read_summary(self.folder))
        if (summary.get("status"), summary.get("step")) == ("finished", self.progress.step) and not self.changes:
            self.status = "finished"

    @property
    def scores_differently(self) -> bool:
        """Whether the changes make earlier scores no measure of later ones."""
        return any(re.search(r"eval-metric|lower-is-better|data's (?!train)", name) for name in self.changes)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Create or reopen the folder, and keep its status true whatever happens."""
        start = describe_start(self._accelerator, self._identity["task"])
        began, status = time.monotonic(), "finished"
        with self.stops.listening(on_hang=self._note_failure):
            on_main(self._accelerator, lambda: self._open(start))
            self._ownership.is_watched = True
            try:
                try:
                    yield
                    self.stops.save_is_due()  # for a signal that came during the last evaluation
                except Stopped:
                    status = "stopped"
                self._publish(status)
                self.checkpoints.wait()
            except BaseException as error:
                self._note_failure(error)
                self._close_reports(failed=True)
                raise
            self._close_reports(failed=False)
            self.status = status
            self._log.info(*self._closing_line(time.monotonic() - began).splitlines())
            barrier(self._accelerator)  # The first rank to exit has the launcher end the others.
        self.stops.pass_signal_on()

    def save(self, objects: Mapping[str, Any]) -> None:
        info = {**self._identity, "progress": dataclasses.asdict(self.progress)}
        self.checkpoints.save(self.progress.step, objects, info, flush=self.folder / "metrics.jsonl")
        self._last = self._current()
        self._publish()

    def save_evaluation(self, objects: Mapping[str, Any], details: dict[str, Any] | None) -> None:
        """Add the figures to the checkpoint that they were measured on, which may have older settings.

        Those of the `objects` that the evaluation's hooks have changed are added too.
        """
        names = "metrics", "best", "evaluations_since_best", "ended_early", "evaluation_due"
        figures = json.loads(to_json({name: getattr(self.progress, name) for name in names}))

        def add_figures(checkpoint: Path, info: dict[str, Any]) -> None:
            if details:
                replace_text(checkpoint / EVALUATION, to_json(details))
            info["progress"] |= figures

        self.checkpoints.amend(self.progress.step, objects, add_figures)
        self._last = self._current()

    def dump(self, models: Mapping[str, Any], samples: dict[str, list[str]]) -> Path:
        """Keep the models of a run that has diverged, and the samples that showed it, apart from its checkpoints."""
        folder = self.folder / "diverged"
        on_main(self._accelerator, self._ownership.check)
        on_main(self._accelerator, lambda: shutil.rmtree(folder, ignore_errors=True))
        return Checkpoints(self._accelerator, folder).save(self.progress.step, models, {"samples": samples})

    def tidy(self) -> None:
        """Point the summary at the newest checkpoints, and only then remove the old."""
        self._publish()
        self.checkpoints.prune(self._config.keep, [record["step"] for record in self.progress.best.values()])

    def summary(self, status: str | None = None) -> dict[str, Any]:
        return summarize(self.folder, status or self.status, self.progress, self._last)

    def _seen_here(self) -> str | None:
        """Each rank looks under its own --output, on its own node."""
        info = newest_info(Path(self._as_given or self.folder, "checkpoints").expanduser())
        return f"step {info['step']} ({info['checksum'][:8]})" if info else None

    def _read_start(self) -> dict[str, Any]:
        config = self._config
        stored = read_info(self.resumed) if self.resumed else {}
        if config.fork:
            config.fork = str(parent := local_path(config.fork, "--fork").resolve())
            if not stored:
                self.resumed, stored = parent, on_main(self._accelerator, lambda: read_parent(parent))
            elif not is_fork_of(stored, parent):
                raise UsageError(f"{self.folder} holds a run that is no fork of {parent}. Give another --output.")
        return stored

    @watchdog.paused()
    def _open(self, start: dict[str, Any]) -> None:
        task = {} if self._identity["task"] == identity.DEFAULT_TASK else {"task": self._identity["task"]}
        is_own = self.resumed and self.resumed.parent == self.checkpoints.folder
        with writing(f"--output {self.folder}"):
            self.folder.mkdir(parents=True, exist_ok=True)
            self._lock.take()
            if not is_own and listed(self.checkpoints.folder):
                raise UsageError(f"Another job has trained in {self.folder} meanwhile. Start again to resume it.")
            self._ownership.claim()
            remove_unfinished(self.checkpoints.folder)
            remove_drafts(self.folder)
            write_summary(self.folder, self.summary())
            if self.resumed and not is_own:
                copy_parent(self.resumed, self.stored, self.folder)
            recipe = yaml.safe_dump({**task, **self._identity["settings"]}, default_flow_style=None)
            replace_text(self.folder / "config.yaml", recipe)
            start |= {"step": self.progress.step, "data": self._identity["data"], "changes": self.changes}
            self._log.open(self.folder, self._ownership.check)
            self._log.append("provenance.jsonl", to_json(start | {"parent": self._identity["parent"]}))
            self._log.rewind(self.progress.step, repeat=True)  # The checkpoint holds its own step's line.
        settings, changed_after = self._identity["settings"], self.progress.step if self.changes else math.inf
        self._log.trackers.start(RunFacts(self.folder, settings, bool(is_own), changed_after, self._log.info))

    @watchdog.paused()
    def _close_reports(self, failed: bool) -> None:
        with suppress(UsageError):
            self._ownership.check()
            self.report.refresh()
        self._log.trackers.finish(failed)

    def _current(self) -> dict[str, Any]:
        return {"step": self.progress.step, "metrics": self.progress.metrics}

    def _publish(self, status: str = "running") -> None:
        summary = self.summary(status)
        self.checkpoints.then(lambda: write_summary(self.folder, summary))

    def _note_failure(self, error: BaseException) -> None:
        """Any rank may write this, as the launcher may kill the main rank before it knows."""
        self.checkpoints.abandon()
        status = "stopped" if isinstance(error, KeyboardInterrupt | SystemExit) else "failed"
        with suppress(OSError, UsageError):
            self._ownership.check()
            if on_disk := read_summary(self.folder):  # It names only checkpoints that were written.
                write_summary(self.folder, on_disk | {"status": status, "step": self.progress.step})
        with suppress(UsageError):
            self._log.note(f"{type(error).__name__}: {error}")

    def _closing_line(self, seconds: float) -> str:
        where = f"at step {self.progress.step}, after {timedelta(seconds=round(seconds))}, in {self.folder}."
        if self.status == "stopped":
            return f"Saved and stopped by {self.stops.reason} {where} The same command with that --output resumes it."
        if best := self.summary()["best"]:
            weights = "EMA" if best["weights"] == "ema" else "model"
            where += f"\nBest: {best['score']:.4g}, by the {weights} of step {best['step']}."
        return f"Finished {where}"


def _choose_folder(output: str | None) -> Path:
    # The jobs of a sweep start in the same second, so the time alone would not tell them apart.
    name = f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
    folder = local_path(output or name, "--output").resolve()
    taken = [name for name in _OUR_NAMES if (folder / name).exists()]
    if taken and not read_summary(folder) and not any(folder.glob("checkpoints/step-*/state.json")):
        raise UsageError(f"{folder} is not a run's folder, and its {taken[0]} would be lost. Choose another --output.")
    return folder


def summarize(folder: Path, status: str, progress: Progress, last: dict[str, Any] | None) -> dict[str, Any]:
    def entry(record: dict[str, Any]) -> dict[str, Any]:
        return {**record, "checkpoint": f"checkpoints/{step_name(record['step'])}"}

    bests = {phase: entry(record) for phase, record in progress.best.items()}
    summary = {"status": status, "step": progress.step, "output": str(folder)}
    summary |= {"last": last and entry(last), "best": next(reversed(bests.values()), None)}
    return json.loads(to_json(summary | ({"phases": bests} if len(bests) > 1 else {})))


def write_summary(folder: Path, summary: dict[str, Any]) -> None:
    replace_text(folder / "summary.json", to_json(summary, indent=2))


def read_summary(folder: Path) -> dict[str, Any]:
    """Empty unless the folder has a summary.json of ours."""
    with suppress(OSError, ValueError, AttributeError):
        summary = json.loads((folder / "summary.json").read_text(encoding="utf-8"))
        return summary if summary.keys() >= {"status", "last", "best"} else {}
    return {}


class RunLock:
    """The kernel holds it, so it ends with its process, however that ends."""

    def __init__(self, folder: Path, warn: Callable[[str], None]) -> None:
        self._folder, self._warn, self._tried = folder, warn, False
        self._lock = FileLock(folder / ".lock", _PATIENCE_SECONDS, fallback_to_soft=False)

    def take(self) -> None:
        if self._tried:
            return
        self._tried = True
        try:
            self._lock.acquire()
        except Timeout:
            raise UsageError(f"Another job is running in {self._folder}. End it, or give another --output.") from None
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EROFS):  # Nor can the run be written, which is said if it is.
                self._warn(f"{self._folder} cannot be locked ({error.strerror}), so a second job would not be refused.")

    def release(self) -> None:
        self._lock.release()


class Ownership:
    """Tells a job that its folder has been removed, moved, or given to another job, none of which a lock prevents."""

    def __init__(self, folder: Path, token: str) -> None:
        """Every rank has the job's `token`."""
        self._file, self._token = folder / ".job", token
        self.is_watched = False

    def claim(self) -> None:
        replace_text(self._file, self._token)

    def check(self) -> None:
        if self.is_watched and not self._is_ours():
            raise UsageError(
                f"{self._file.parent} has been removed, moved, or taken over by another job while this one was "
                "running. This job stops, and writes nothing more there."
            )

    def _is_ours(self) -> bool:
        try:
            return self._file.read_text(encoding="utf-8") == self._token
        except OSError as error:  # Any other failure may be a passing one, and says nothing about the folder.
            return error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)
