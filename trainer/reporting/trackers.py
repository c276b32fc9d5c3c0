"""Accelerate's trackers as mirrors of a run's files.

The files are the source of truth. At each start, a tracker is sent whatever it lacks of them. It therefore holds each
step once, however the run was killed and whenever the tracker was added.
"""

import csv
import html
import json
import os
import shlex
import subprocess
import sys
import textwrap
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, WandBTracker, filter_trackers
from PIL import Image

from trainer.core.errors import UsageError, suggestion
from trainer.core.run_files import run_files
from trainer.reporting.history import MediaFile, list_media, read_history

DEFAULT_PROJECT = "accel-trainer"
_CONNECT_SECONDS, _UPLOAD_SECONDS = 15, 60


class RunInfo(NamedTuple):
    folder: Path
    settings: dict[str, Any]
    step: int
    """The step from which this start continues."""
    resumed: bool
    has_changed: bool
    """Whether the settings have changed, so that what was logged earlier for later steps no longer holds."""


class Mirror:
    """Sends the settings and scalars to any of Accelerate's trackers. Each start opens a new run in the tracker."""

    last_step = -1
    """The last step that the tracker already held when it was opened."""

    def __init__(self, name: str, run: RunInfo, log_info: Callable[[str], None]) -> None:
        kind = LOGGER_TYPE_TO_CLASS[name]
        place = [run.folder / name] if kind.requires_logging_directory else []
        self.tracker = kind(run.settings["project"] or DEFAULT_PROJECT, *place)
        self.tracker.start()
        plain = {key: x if isinstance(x, int | float) else str(x) for key, x in run.settings.items()}
        self.tracker.store_init_configuration(plain)

    def send(self, step: int, scalars: Mapping[str, float], media: list[MediaFile]) -> None:
        if scalars:
            self.tracker.log(dict(scalars), step=step)

    def finish(self, failed: bool) -> None:
        self.tracker.finish()


class Trackers:
    """All of a run's trackers. One that fails is dropped with a warning, and training goes on."""

    def __init__(self, names: Iterable[str] | None, warn: Callable[[str], None]) -> None:
        wandb_expected = os.environ.get("WANDB_SWEEP_ID") or getattr(sys.modules.get("wandb"), "run", None)
        self._names = list(dict.fromkeys(["wandb"] if names is None and wandb_expected else names or ()))
        self._warn = warn
        self._mirrors: dict[str, Mirror] = {}
        self._pending_media: dict[int, set[MediaFile]] = defaultdict(set)
        for name in self._names:
            if name not in LOGGER_TYPE_TO_CLASS:
                known = ", ".join(LOGGER_TYPE_TO_CLASS)
                raise UsageError(f"--tracker has {name}.{suggestion(name, LOGGER_TYPE_TO_CLASS)} Choose from {known}.")
            if not filter_trackers([name], logging_dir="."):
                raise UsageError(f"--tracker has {name}, which is not installed: pip install {name}")

    @property
    def of_accelerate(self) -> list[Any]:
        """For `accelerator.log` and `accelerator.get_tracker`."""
        return [mirror.tracker for mirror in self._mirrors.values()]

    def start(self, run: RunInfo, log_info: Callable[[str], None]) -> None:
        kinds = {"wandb": WandbMirror, "tensorboard": _TensorBoardMirror}
        for name in self._names:
            with self._dropping_on_failure(name):
                self._mirrors[name] = kinds.get(name, Mirror)(name, run, log_info)
        if self._mirrors:
            self.send([], list_media(run.folder / "media"))
            history = read_history(run.folder)
            while lines := list(islice(history, 10_000)):  # A long history is never all in memory.
                self.send(lines, [])

    def send(self, lines: Iterable[Mapping[str, Any]], media: Iterable[MediaFile]) -> None:
        """Media for a step after the last line wait for that step's line, so that each step is sent all at once."""
        if not self._mirrors:
            return
        by_step: dict[int, dict[str, Any]] = defaultdict(dict)
        for line in lines:  # The test set's metrics are a second line of the last step.
            by_step[line["step"]] |= line
        for file in media:
            self._pending_media[file.step].add(file)
        last = max(by_step, default=0)
        for step in sorted(by_step.keys() | {step for step in self._pending_media if step < last}):
            scalars = {name: value for name, value in by_step.get(step, {}).items() if name != "step"}
            files = sorted(self._pending_media.pop(step, ()))
            for name, mirror in list(self._mirrors.items()):
                if step > mirror.last_step:
                    with self._dropping_on_failure(name):
                        mirror.send(step, {key: np.nan if x is None else x for key, x in scalars.items()}, files)

    def finish(self, failed: bool) -> None:
        for name in list(self._mirrors):
            with self._dropping_on_failure(name):
                self._mirrors.pop(name).finish(failed)

    @contextmanager
    def _dropping_on_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._warn(f"{name} has failed, and the run goes on without it: {type(error).__name__}: {error}")
            if mirror := self._mirrors.pop(name, None):
                with self._dropping_on_failure(name):
                    mirror.finish(failed=True)


class _TensorBoardMirror(Mirror):
    def __init__(self, name: str, run: RunInfo, log_info: Callable[[str], None]) -> None:
        # TensorBoard discards the events in earlier files from `purge_step` on.
        self.tracker = LOGGER_TYPE_TO_CLASS[name](name, run.folder, purge_step=0)
        self.tracker.start()
        # Accelerate's own way of storing settings would add a run to the list at each start.
        self.tracker.log({"settings": "".join(f"    {key}: {x}\n" for key, x in run.settings.items())}, step=0)

    def send(self, step: int, scalars: Mapping[str, float], media: list[MediaFile]) -> None:
        for _, name, path in media:
            if path.suffix == ".png":
                self.tracker.log_images({name: np.array(Image.open(path))}, step, dataformats="HWC")
            elif path.suffix == ".txt":  # It is shown as Markdown, in which indented lines stay as they are.
                self.tracker.log({name: textwrap.indent(path.read_text(encoding="utf-8"), "    ")}, step=step)
            elif path.suffix == ".json" and "counts" in (stored := json.loads(path.read_bytes())):
                edges = np.array(stored["edges"])
                if len(values := np.repeat((edges[:-1] + edges[1:]) / 2, stored["counts"])):
                    self.tracker.tracker.add_histogram(name, values, step, bins=edges)
        super().send(step, scalars, media)


class WandbMirror(Mirror):
    def __init__(self, name: str, run: RunInfo, log_info: Callable[[str], None]) -> None:
        import wandb

        self._wandb = wandb
        self._joined = wandb.run is not None  # The user has opened a wandb run already.
        self._defined: set[str] = set()
        self.tracker = WandBTracker(DEFAULT_PROJECT)
        id_file = run.folder / "wandb/run-id"
        earlier_id = id_file.read_text() if run.resumed and id_file.exists() else None
        if self._joined:
            self.tracker.run = wandb.run
        else:
            self._open(run, earlier_id, log_info)
        opened = self.tracker.run
        # A sweep's own values are locked, and setting one again draws a warning.
        settings = {key: x for key, x in run.settings.items() if opened.config.get(key, ...) != x}
        self.tracker.store_init_configuration(settings)
        if opened.id == earlier_id:
            self.last_step = (
                _last_offline_step(id_file.parent, opened.id) if opened.offline else opened.summary.get("step", -1)
            )
        if run.has_changed and self.last_step > run.step:
            log_info(f"wandb also keeps the earlier settings' points, up to step {self.last_step}.")
            self.last_step = run.step
        id_file.parent.mkdir(exist_ok=True)
        run_files(run.folder).write_text("wandb/run-id", opened.id)

    def send(self, step: int, scalars: Mapping[str, float], media: list[MediaFile]) -> None:
        values = {**scalars, **{file.name: self._convert(file) for file in media}}
        # wandb's own step counts calls, and drops a point that comes with a lower one.
        for name in values.keys() - self._defined:
            self.tracker.run.define_metric(name, step_metric="step")
        self._defined |= values.keys()
        self.tracker.log(values | {"step": step})

    def finish(self, failed: bool) -> None:
        if not self._joined:
            self.tracker.run.finish(exit_code=int(failed))

    def _open(self, run: RunInfo, earlier_id: str | None, log_info: Callable[[str], None]) -> None:
        wandb = self._wandb
        folder = run.folder / "wandb"
        options: dict[str, Any] = {"dir": run.folder, "resume": "allow"}
        project = None  # A sweep sets this, and the run's id and name.
        if not os.environ.get("WANDB_SWEEP_ID"):
            project = run.settings["project"] or os.environ.get("WANDB_PROJECT") or DEFAULT_PROJECT
            options["id"] = os.environ.get("WANDB_RUN_ID") or earlier_id or uuid.uuid4().hex[:8]
            options["name"] = os.environ.get("WANDB_NAME") or run.folder.name

        def start(**mode: str) -> None:
            limits = wandb.Settings(init_timeout=_CONNECT_SECONDS, finish_timeout=_UPLOAD_SECONDS, quiet=True)
            self.tracker = WandBTracker(project, settings=limits, **options, **mode)
            self.tracker.start()

        cause = ""
        try:
            is_offline = wandb.setup().settings.mode in ("offline", "dryrun", "disabled")
            if is_offline or wandb.login(prompt=False, verify=False):
                start()
            else:
                cause = "has no API key, and "
        except wandb.Error as error:
            cause = f"could not connect ({str(error).partition('. ')[0]}), and "
            wandb.teardown()  # Its service would keep trying, and hold on to the id.
        if cause:
            start(mode="offline")
        if self.tracker.run.offline:
            log_info(f"wandb {cause}records offline. To upload: wandb sync {shlex.quote(str(folder))}/offline-run-*")

    def _convert(self, file: MediaFile) -> Any:
        wandb = self._wandb
        if file.path.suffix == ".png":
            return wandb.Image(file.path)
        text = file.path.read_text(encoding="utf-8")
        if file.path.suffix == ".txt":
            return wandb.Html(f"<pre>{html.escape(text)}</pre>")
        if file.path.suffix == ".csv":
            columns, *rows = csv.reader(text.splitlines(keepends=True))
            return wandb.Table(columns, rows)
        stored = json.loads(text)
        if "counts" in stored:
            return wandb.Histogram(np_histogram=(stored["counts"], stored["edges"]))
        rows = [[label, *point] for label, line in stored["lines"].items() for point in line]
        return wandb.Table(["line", stored["x"], stored["y"]], rows)


def _last_offline_step(folder: Path, run_id: str) -> int:
    """The last step that wandb recorded. It buffers what it is sent, so after a kill only its own files can tell."""
    for file in sorted(folder.glob(f"*run-*-*/run-{run_id}.wandb"), key=os.path.getmtime, reverse=True):
        command = [sys.executable, "-m", "wandb", "leet", "history", str(file), "--keys", "step", "--last", "1"]
        result = subprocess.run(command, capture_output=True, timeout=120, check=False)
        if not result.returncode and (rows := json.loads(result.stdout)["rows"]):
            return rows[-1]["step"]
    return -1
