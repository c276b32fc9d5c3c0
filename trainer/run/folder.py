"""A run's folder: locking it, finding the checkpoint to resume, saving checkpoints, and keeping summary.json."""

import dataclasses
import json
import math
import shutil
import socket
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from accelerate import Accelerator

from trainer.core.console import announcing_wait
from trainer.core.distributed import check_same_on_all_ranks, gather_objects, on_main
from trainer.core.errors import UsageError, is_pruning
from trainer.core.files import EVALUATION, METRICS, STEPS, TIMINGS, is_url, local_path, to_json, writing
from trainer.core.ownership import OwnFiles, discard_drafts
from trainer.core.progress import Progress, heartbeat, without_layers
from trainer.core.run_files import (
    CURVES,
    JOB,
    REPORT,
    SUMMARY,
    has_checkpoints,
    is_quick_recipe,
    read_summary,
    run_files,
)
from trainer.core.stores import absolute
from trainer.launch import watchdog
from trainer.run.checkpoints import (
    AFTER_EVALUATION,
    Checkpoints,
    newest_info,
    remove_checkpoint,
    step_folders,
    step_name,
    step_number,
)
from trainer.run.clock import Clock
from trainer.run.forks import copy_parent, find_parent, is_fork_of
from trainer.run.holding import JobToken, RunLock
from trainer.run.manifest import read_info
from trainer.run.provenance import describe_start
from trainer.run.remote.downloads import folder_for
from trainer.run.remote.mirror import Mirror
from trainer.run.removal import remove_run
from trainer.run.resuming import DEFAULT_TASK, SEEN_IMAGES, StartingPoint, data_facts
from trainer.run.saved import read_progress
from trainer.settings.base import seconds
from trainer.settings.config import TrainerSettings, cache_root

_ALWAYS_WRITTEN = "config.yaml", "log.txt", METRICS, TIMINGS, STEPS, "provenance.jsonl", SUMMARY
_OPTIONAL = "loop.layers", "loop.schedulers", "loop.streams", "loop.training_point", "loop.carry", "loop.units"
"""A checkpoint may lack these."""
_POLL_SECONDS = 1
_INCIDENTS_LISTED = 20


class RunFolder:
    """The folder of one run. Nothing on disk changes before `open`, except that a damaged checkpoint is renamed."""

    _start: StartingPoint

    def __init__(self, accelerator: Accelerator, config: TrainerSettings, warn: Callable[[str], None]) -> None:
        self._accelerator = accelerator
        self._config = config
        self._output_as_given = config.output
        self._warn = warn
        self.url = _choose_url(config)
        self.path, token = on_main(accelerator, lambda: (_choose_folder(config, self.url), uuid.uuid4().hex))
        if config.quick:
            self._output_as_given = str(self.path)
        self._token = token
        self._mirror: Mirror | None = None
        self._lock = RunLock(self.path, warn)
        self._job = JobToken(self.path, token)
        self.check_ownership = self._job.check
        self.checkpoints = Checkpoints(accelerator, self.path / "checkpoints", background=True)
        self.checkpoints.before_writing = self._check_before_saving
        self.checkpoints.scratch = cache_root(config)
        self.status = "running"
        self.test_metrics: dict[str, float] | None = None
        self.test_fingerprint: str | None = None
        self.incidents: list[dict[str, Any]] = []
        """Rank 0 knows them. A fork's are those of its own steps."""
        self._before_incident: int | None = None
        self.clock = Clock()
        self._seconds: dict[str, float] | None = None
        self._job_has_begun = False
        self._progress = Progress()
        self._last_saved: dict[str, Any] | None = None
        self._steps_saved: deque[int] = deque(maxlen=4)

    # ---- Starting ----

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other jobs out. A folder that is not yet a run's is locked when it becomes one."""
        was_interrupted = False
        try:
            if self.url:
                on_main(self._accelerator, partial(self._attach_mirror, self.url))
            on_main(self._accelerator, lambda: self._lock.take() if read_summary(self.path) else None)
            on_main(self._accelerator, lambda: run_files(self.path).check(JOB, *_ALWAYS_WRITTEN))
            yield
        except KeyboardInterrupt:
            was_interrupted = True
            raise
        finally:
            if self._mirror:
                self._mirror.close(may_wait=self.status == "running" and not was_interrupted)
            self._job.is_watched = False
            self._lock.release()

    def find_checkpoint(self, data: Mapping[str, Any]) -> tuple[Path | None, dict[str, Any]]:
        """The newest intact checkpoint on rank 0's disk, or else the one to fork, with its state.json."""
        accelerator, fork = self._accelerator, self._config.fork
        checkpoint = self.checkpoints.latest(self._warn)
        check_same_on_all_ranks(accelerator, data_facts(data))
        stored = on_main(accelerator, lambda: read_info(checkpoint) if checkpoint else {})
        if not self.url:
            self._refuse_newer_run_elsewhere(stored.get("step", -1))
        if not stored:
            on_main(accelerator, self._refuse_run_without_checkpoints)
        if fork:
            parent = absolute(fork, "--fork")
            if not stored:
                return on_main(accelerator, partial(find_parent, parent, cache_root(self._config)))
            if not on_main(accelerator, partial(is_fork_of, stored, Path(parent))):
                raise UsageError(f"{self.place} holds a run that is not a fork of {parent}. Give another --output.")
        if stored:
            read_progress(stored)  # It refuses a checkpoint that no Trainer wrote.
        return checkpoint, stored

    @property
    def place(self) -> str:
        """Where the user finds the run."""
        return self.url or str(self.path)

    def start_from(self, start: StartingPoint) -> Progress:
        """Return the Progress at the starting point. Checkpoints and the summary record that object from now on."""
        self._start = start
        if start.checkpoint:
            self._progress = read_progress(start.stored)
            self._note_saved()
        self._progress.patience = self._config.patience
        return self._progress

    def note_if_finished(self, has_test_set: bool) -> None:
        """A run is not finished until it has scored the very test set that is given."""
        start, summary = self._start, on_main(self._accelerator, lambda: read_summary(self.path))
        if self.was_resumed:
            self._seconds = summary.get("seconds")
            self.clock.add(self._seconds or {})
            self.incidents = summary.get("incidents", [])
            self._before_incident = summary.get("before_incident", {}).get("step")
        has_ended = (summary.get("status"), summary.get("step")) == ("finished", start.step) and not start.changes
        is_scored = self.test_fingerprint is not None and summary.get("test_fingerprint") == self.test_fingerprint
        if has_ended and (is_scored or not has_test_set):
            self.status = "finished"
            self.test_metrics, self.test_fingerprint = summary.get("test"), summary.get("test_fingerprint")

    def restore(self, objects: Mapping[str, Any]) -> None:
        """Load each object as it was after the current step's evaluation, whose hooks may have changed it."""
        checkpoint = self.checkpoints.path(self._progress.step) if self._job_has_begun else self._start.checkpoint
        assert checkpoint
        self.checkpoints.wait()
        files = on_main(self._accelerator, lambda: list(read_info(checkpoint)["files"]))
        saved = {file.removesuffix(".safetensors") for file in files}
        by_file = {}
        for name, item in objects.items():
            if f"{AFTER_EVALUATION}{name}" in saved:
                by_file[f"{AFTER_EVALUATION}{name}"] = item
            elif name in saved or name not in _OPTIONAL:
                by_file[name] = item
        self.checkpoints.load(checkpoint, by_file)

    @property
    def was_resumed(self) -> bool:
        """Whether the run continues from a checkpoint of its own, and not from a parent's."""
        return self._start.checkpoint is not None and self._start.checkpoint.parent == self.checkpoints.folder

    def open(self, attachments: Mapping[str, Path]) -> dict[str, Any]:
        """Create or reopen the folder, and copy those files into it. Returns this start's line of provenance.jsonl."""
        start = self._start
        provenance = describe_start(self._accelerator, start.identity["task"])
        on_main(self._accelerator, partial(self._create_files, attachments))
        self._job_has_begun = True
        self._job.watch(is_main=self._accelerator.is_main_process)
        with suppress(OSError):  # On a node with a disk of its own, the task may still write to `config.output`.
            self.path.mkdir(parents=True, exist_ok=True)
        return provenance | {
            "step": start.step,
            "data": {name: fact for name, fact in start.identity["data"].items() if name != SEEN_IMAGES},
            "changes": start.changes.before_and_now | start.changes.without_values,
            "parent": start.identity["parent"],
            "micro_batches": start.identity["micro_batches"],
        }

    # ---- Saving ----

    def save(self, objects: Mapping[str, Any]) -> None:
        info = {**self._start.identity, "progress": dataclasses.asdict(self._progress), "has_details": False}
        self.checkpoints.save(self._progress.step, objects, info, flush=[self.path / METRICS, self.path / STEPS])
        self._note_saved()
        self._write_summary_later()

    def save_evaluation(self, objects: Mapping[str, Any], details: dict[str, Any] | None) -> None:
        """Add the metrics to the checkpoint that they were measured on, which may have older settings.

        Those of the `objects` that the evaluation's hooks have changed are added too.
        """
        names = "metrics", "best", "evaluations_since_best", "plateaus", "ended_early", "evaluation_due"
        outcome = json.loads(to_json({name: getattr(self._progress, name) for name in names}))

        def add_outcome(checkpoint: Path, info: dict[str, Any]) -> None:
            if details:
                OwnFiles(checkpoint, [EVALUATION]).write_text(EVALUATION, to_json(details))
                info["has_details"] = True
            info["progress"] |= outcome
            info.pop("witness", None)  # It was taken before the evaluation's hooks.

        self.checkpoints.amend(self._progress.step, objects, add_outcome)
        self._note_saved()

    def save_witness(self, step: int, witness: dict[str, Any]) -> None:
        self.checkpoints.add_info(step, {"witness": witness})
        if self._mirror:
            self.checkpoints.after_writing(self._mirror.request)

    def save_diverged(self, models: Mapping[str, Any], samples: dict[str, list[str]]) -> Path:
        """Keep the models of a run that has diverged, and the samples that showed it, apart from its checkpoints."""
        folder = self.path / "diverged"
        on_main(self._accelerator, self.check_ownership)
        on_main(self._accelerator, lambda: list(map(remove_checkpoint, step_folders(folder))))
        return Checkpoints(self._accelerator, folder).save(self._progress.step, models, {"samples": samples})

    def prune(self) -> None:
        """Point the summary at the newest checkpoints, and only then remove the old ones."""
        self._write_summary_later()
        best = [record["step"] for record in self._progress.best.values()] + [self._before_incident or 0]
        self.checkpoints.prune(self._config.keep, [*best, *(self._mirror.steps_in_use if self._mirror else ())])

    # ---- Ending ----

    def close(self, status: str) -> None:
        with self.clock.counting("saves"):
            self.checkpoints.wait()
        self._write_summary_later(status)
        self.checkpoints.wait()
        shared = on_main(self._accelerator, lambda: (self._seconds, self.incidents, self._before_incident))
        self._seconds, self.incidents, self._before_incident = shared
        self.status = status

    def wait_for_upload(self) -> None:
        """Wait while the store takes what is left, and in an outage for up to --hang-timeout."""
        failing_since = math.inf

        def request(mirror: Mirror) -> None:
            mirror.start(self._progress.step)
            mirror.request()

        def is_uploaded(mirror: Mirror) -> bool:
            nonlocal failing_since
            is_done = mirror.wait(_POLL_SECONDS)
            failing_since = min(failing_since, time.monotonic()) if mirror.outage else math.inf
            if not is_done and time.monotonic() - failing_since > seconds(self._config.hang_timeout):
                raise UsageError(
                    f"{mirror.outage} The run is safe in {self.path}, and the same command on this machine uploads it."
                )
            return is_done

        if self.url:
            mirror: Any = self._mirror
            on_main(self._accelerator, partial(request, mirror))
            waiting = (
                announcing_wait(f"Waiting for the upload to {self.url}. Press Ctrl-C twice to stop waiting.")
                if mirror
                else nullcontext()
            )
            with waiting:  # The ranks meet every second, so that a long upload is not taken for a hang.
                while not on_main(self._accelerator, partial(is_uploaded, mirror)):
                    heartbeat()

    @contextmanager
    def recording_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.record_failure(error)
            raise

    def record_failure(self, error: BaseException) -> None:
        """Record the failure in summary.json. Any rank may, because the launcher may kill rank 0 before it knows."""
        self.checkpoints.abandon()
        status = "stopped" if isinstance(error, KeyboardInterrupt | SystemExit) else "failed"
        status = "pruned" if is_pruning(error) else status
        incidents = {"incidents": self.incidents[:_INCIDENTS_LISTED]} if self.incidents else {}
        with suppress(OSError, UsageError):
            self.check_ownership()
            # The summary on disk names only checkpoints that were written.
            if self._job.is_watched and (on_disk := read_summary(self.path)):
                _write_summary(self.path, on_disk | {"status": status, "step": self._progress.step} | incidents)

    def summary(self, status: str | None = None) -> dict[str, Any]:
        """The content of summary.json."""

        def with_path(record: dict[str, Any]) -> dict[str, Any]:
            return {**record, "checkpoint": f"checkpoints/{step_name(record['step'])}"}

        best_by_phase = {phase: with_path(best) for phase, best in self._progress.best.items()}
        summary = {
            "status": status or self.status,
            "step": self._progress.step,
            "output": self.place,
            "last": self._last_saved and with_path(self._last_saved),
            "best": next(reversed(best_by_phase.values()), None),
            "incidents": self.incidents[:_INCIDENTS_LISTED],
        }
        if self._before_incident:
            summary["before_incident"] = with_path({"step": self._before_incident})
        if self._seconds:
            summary["seconds"] = self._seconds
        if len(best_by_phase) > 1:
            summary["phases"] = best_by_phase
        if self.test_metrics:
            summary |= {"test": self.test_metrics, "test_fingerprint": self.test_fingerprint}
        return json.loads(to_json(summary))

    def _attach_mirror(self, url: str) -> None:
        self._mirror = Mirror(url, self.path, self._token, self._config.keep, self._warn)
        self._mirror.attach(self._config.quick)

    def _check_before_saving(self) -> None:
        self.check_ownership()
        if self._mirror:
            self._mirror.check()

    def _refuse_newer_run_elsewhere(self, step: int) -> None:
        """Only rank 0's disk counts. If the nodes have changed places, the run would silently begin again."""
        own = Path(self._output_as_given or self.path, "checkpoints").expanduser()
        newest = max(map(step_number, step_folders(own)), default=-1)
        found = gather_objects(self._accelerator, (newest, socket.gethostname(), own.parent))
        for rank, (their_step, host, folder) in enumerate(found):
            if their_step > step:
                raise UsageError(
                    f"Rank {rank} on {host} has step {their_step} in {folder}, which rank 0 lacks. The run is kept on "
                    "rank 0's disk, so launch that node as the first, or copy the run to the node that is."
                )

    def _refuse_run_without_checkpoints(self) -> None:
        if last := read_summary(self.path).get("last"):
            raise UsageError(
                f"{self.place} holds a run that reached step {last['step']}, but its checkpoints are gone. Starting "
                "again would erase its metrics and its summary. Give another --output, or remove the run."
            )

    @watchdog.paused()
    def _create_files(self, attachments: Mapping[str, Path]) -> None:
        start = self._start
        with writing(f"--output {self.path}"):
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.take()
            if not self.was_resumed and step_folders(self.checkpoints.folder):
                raise UsageError(f"Another job has trained in {self.path} meanwhile. Start again to resume it.")
            discard_drafts(self.checkpoints.folder)
            discard_drafts(self.path)
            if start.checkpoint and not self.was_resumed:
                self._claim(self.summary() | {"last": None, "best": None})  # No checkpoint is here yet.
                copy_parent(start.checkpoint, start.stored, self.path)
            self._claim(self.summary())
            files = run_files(self.path)
            task = {} if start.identity["task"] == DEFAULT_TASK else {"task": start.identity["task"]}
            files.write_text("config.yaml", yaml.safe_dump(task | start.settings_as_used, default_flow_style=None))
            for name, file in attachments.items():
                with files.replacing(name) as draft:
                    shutil.copyfile(file, draft)
        if self._mirror:
            self._mirror.start(start.step)

    def _claim(self, summary: dict[str, Any]) -> None:
        self._job.claim()
        _write_summary(self.path, summary)

    def _note_saved(self) -> None:
        self._last_saved = {"step": self._progress.step, "metrics": without_layers(self._progress.metrics)}
        self._steps_saved.append(self._progress.step)

    def _note_checkpoint_before_incident(self) -> None:
        """It is kept for `explain`, and for a fork. On a new machine it may be only in the store."""
        first = self.incidents[0]["step"] if self.incidents else 0
        known = [*self._steps_saved, self._before_incident or 0]
        self._before_incident = max((step for step in known if 0 < step < first), default=None)

    def _write_summary_later(self, status: str = "running") -> None:
        self._seconds = self.clock.totals()
        self._note_checkpoint_before_incident()
        summary = self.summary(status)
        self.checkpoints.after_writing(lambda: _write_summary(self.path, summary))
        if self._mirror:
            self.checkpoints.after_writing(self._mirror.request)


def _choose_url(config: TrainerSettings) -> str | None:
    if not is_url(config.output):
        return None
    url = str(config.output).rstrip("/")
    return f"{url}/quick" if config.quick and not url.endswith("/quick") else url


def _choose_folder(config: TrainerSettings, url: str | None) -> Path:
    if url:
        return folder_for(url, cache_root(config) / "runs")
    # The jobs of a sweep start in the same second, so the time alone would not tell them apart.
    name = f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
    folder = local_path(config.output or name, "--output").resolve()
    if config.quick:
        folder = _new_quick_folder(folder if folder.name == "quick" else folder / "quick")
    taken = [name for name in (*_ALWAYS_WRITTEN, REPORT, CURVES) if (folder / name).exists()]
    if taken and not read_summary(folder) and not has_checkpoints(folder):
        raise UsageError(f"{folder} is not a run's folder, and its {taken[0]} would be lost. Choose another --output.")
    return folder


def _new_quick_folder(folder: Path) -> Path:
    """It is apart from the real run, which the same command without --quick makes. An earlier quick run is removed."""
    if read_summary(folder) or has_checkpoints(folder):
        if not _is_quick_run(folder):
            raise UsageError(f"--quick would replace {folder}, which holds a real run. Give another --output.")
        with writing(folder):
            remove_run(folder)
    return folder


def _is_quick_run(folder: Path) -> bool:
    if info := newest_info(folder / "checkpoints"):
        return info.get("settings", {}).get("quick") is True
    recipe = folder / "config.yaml"
    return is_quick_recipe(recipe.read_bytes()) if recipe.exists() else not read_summary(folder)["last"]


def _write_summary(folder: Path, summary: dict[str, Any]) -> None:
    run_files(folder).write_text(SUMMARY, to_json(summary, indent=2))
