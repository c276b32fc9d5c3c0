"""One wandb run across all of a run's starts, online if that is possible."""

import csv
import json
import os
import shlex
import subprocess
import sys
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from accelerate.tracking import WandBTracker

from trainer.files import replace_text
from trainer.reporting.history import MediaFile
from trainer.reporting.mirror import DEFAULT_PROJECT, Mirror, RunFacts

_CONNECT_SECONDS, _UPLOAD_SECONDS = 15, 60


class WandbMirror(Mirror):
    def __init__(self, name: str, run: RunFacts) -> None:
        import wandb

        self._wandb, self._joined, self._defined = wandb, wandb.run is not None, set[str]()
        self.tracker = WandBTracker(DEFAULT_PROJECT)
        if self._joined:
            self.tracker.run = wandb.run
        else:
            self._open(run)
        opened = self.tracker.run
        # A sweep's own values are locked, and setting one again draws a warning.
        settings = {key: x for key, x in run.settings.items() if opened.config.get(key, ...) != x}
        self.tracker.store_init_configuration(settings)
        id_file = run.folder / "wandb/run-id"
        if run.resumed and id_file.exists() and id_file.read_text() == opened.id:
            self.last_step = (
                _last_on_disk(id_file.parent, opened.id) if opened.offline else opened.summary.get("step", -1)
            )
        if self.last_step > run.changed_after:
            run.say(f"wandb also keeps the earlier settings' points, up to step {self.last_step}.")
            self.last_step = int(run.changed_after)
        id_file.parent.mkdir(exist_ok=True)
        replace_text(id_file, opened.id)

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

    def _open(self, run: RunFacts) -> None:
        wandb, folder = self._wandb, run.folder / "wandb"
        options: dict[str, Any] = {"dir": run.folder, "resume": "allow"}
        project = None  # A sweep sets this, and the run's id and name.
        if not os.environ.get("WANDB_SWEEP_ID"):
            project = run.settings["project"] or os.environ.get("WANDB_PROJECT") or DEFAULT_PROJECT
            earlier = (folder / "run-id").read_text() if run.resumed and (folder / "run-id").exists() else None
            options["id"] = os.environ.get("WANDB_RUN_ID") or earlier or uuid.uuid4().hex[:8]
            options["name"] = os.environ.get("WANDB_NAME") or run.folder.name

        def start(**mode: str) -> None:
            limits = wandb.Settings(init_timeout=_CONNECT_SECONDS, finish_timeout=_UPLOAD_SECONDS, quiet=True)
            self.tracker = WandBTracker(project, settings=limits, **options, **mode)
            self.tracker.start()

        cause = ""
        try:
            if wandb.setup().settings.mode in ("offline", "dryrun", "disabled") or wandb.login(
                prompt=False, verify=False
            ):
                start()
            else:
                cause = "has no API key, and "
        except wandb.Error as error:
            cause = f"could not connect ({str(error).partition('. ')[0]}), and "
            wandb.teardown()  # Its service would keep trying, and hold on to the id.
        if cause:
            start(mode="offline")
        if self.tracker.run.offline:
            run.say(f"wandb {cause}records offline. To upload: wandb sync {shlex.quote(str(folder))}/offline-run-*")

    def _convert(self, file: MediaFile) -> Any:
        wandb = self._wandb
        if file.path.suffix == ".png":
            return wandb.Image(file.path)
        text = file.path.read_text(encoding="utf-8")
        if file.path.suffix == ".csv":
            columns, *rows = csv.reader(text.splitlines(keepends=True))
            return wandb.Table(columns, rows)
        stored = json.loads(text)
        if "counts" in stored:
            return wandb.Histogram(np_histogram=(stored["counts"], stored["edges"]))
        rows = [[label, *point] for label, line in stored["lines"].items() for point in line]
        return wandb.Table(["line", stored["x"], stored["y"]], rows)


def _last_on_disk(folder: Path, run_id: str) -> int:
    """wandb buffers what it is sent, so after a kill only its own files can tell."""
    for file in sorted(folder.glob(f"*run-*-*/run-{run_id}.wandb"), key=os.path.getmtime, reverse=True):
        ask = [sys.executable, "-m", "wandb", "leet", "history", str(file), "--keys", "step", "--last", "1"]
        answer = subprocess.run(ask, capture_output=True, timeout=120, check=False)
        if not answer.returncode and (rows := json.loads(answer.stdout)["rows"]):
            return rows[-1]["step"]
    return -1
