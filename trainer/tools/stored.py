"""A run that a tool reads, on this disk or in a store. Nothing in it is changed."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from trainer.core.errors import UsageError
from trainer.core.files import is_url, local_path
from trainer.core.run_files import read_summary
from trainer.core.stores import RemoteFolder
from trainer.reporting.history import read_lines
from trainer.reporting.step_record import read_steps
from trainer.run.checkpoints import saved_checkpoints, step_number
from trainer.run.remote.downloads import checkpoint_name, complete_steps, download_for_report


class StoredRun:
    def __init__(self, place: str, cache: Path) -> None:
        self.place = place.rstrip("/") if is_url(place) else str(local_path(place, "The run"))
        self.folder = download_for_report(self.place, cache) if is_url(place) else Path(self.place)
        self.summary = read_summary(self.folder)
        if not self.summary or not (self.folder / "config.yaml").is_file():
            raise UsageError(f"There is no run in {place}.")
        self.starts = list(read_lines(self.folder / "provenance.jsonl"))

    @cached_property
    def settings(self) -> dict[str, Any]:
        return yaml.safe_load((self.folder / "config.yaml").read_bytes())

    @cached_property
    def rows(self) -> np.ndarray:
        return read_steps(self.folder)

    @cached_property
    def checkpoints(self) -> dict[int, str]:
        """Their paths or URLs by step, oldest first."""
        if is_url(self.place):
            steps = complete_steps(RemoteFolder(self.place, "The run").entries("checkpoints"))
        else:
            steps = list(map(step_number, saved_checkpoints(self.folder / "checkpoints")))
        return {step: f"{self.place}/{checkpoint_name(step)}" for step in steps}

    def last_fact(self, name: str) -> Any:
        """Of the latest start that has recorded it."""
        return next((start[name] for start in reversed(self.starts) if name in start), None)
