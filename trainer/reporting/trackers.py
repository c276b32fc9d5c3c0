"""Accelerate's trackers as mirrors of a run's files.

The files are the record. At each start a tracker is sent whatever it lacks of them, so it holds each step once,
however the run was killed and whenever the tracker was added.
"""

import json
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, filter_trackers
from PIL import Image

from trainer.errors import UsageError, suggestion
from trainer.reporting.history import MediaFile, list_media, read_history
from trainer.reporting.mirror import Mirror, RunFacts
from trainer.reporting.wandb_mirror import WandbMirror


class Trackers:
    """A tracker that fails is dropped with a warning, and training goes on."""

    def __init__(self, names: Iterable[str] | None, warn: Callable[[str], None]) -> None:
        is_awaited = os.environ.get("WANDB_SWEEP_ID") or getattr(sys.modules.get("wandb"), "run", None)
        self._names, self._warn = list(dict.fromkeys(["wandb"] if names is None and is_awaited else names or ())), warn
        self._mirrors: dict[str, Mirror] = {}
        self._waiting: dict[int, set[MediaFile]] = defaultdict(set)
        for name in self._names:
            if name not in LOGGER_TYPE_TO_CLASS:
                known = ", ".join(LOGGER_TYPE_TO_CLASS)
                raise UsageError(f"--tracker has {name}.{suggestion(name, LOGGER_TYPE_TO_CLASS)} Choose from {known}.")
            if not filter_trackers([name], logging_dir="."):
                raise UsageError(f"--tracker has {name}, which is not installed: pip install {name}")

    def start(self, run: RunFacts) -> None:
        kinds = {"wandb": WandbMirror, "tensorboard": _TensorBoardMirror}
        for name in self._names:
            with self._guarded(name):
                self._mirrors[name] = kinds.get(name, Mirror)(name, run)
        if self._mirrors:
            self.send([], list_media(run.folder / "media"))
            history = read_history(run.folder)
            while lines := list(islice(history, 10_000)):  # A long history is never all in memory.
                self.send(lines, [])

    def send(self, lines: Iterable[Mapping[str, Any]], media: Iterable[MediaFile]) -> None:
        """Media later than the last line wait for their own, so that a step goes out whole."""
        if not self._mirrors:
            return
        by_step = {line["step"]: line for line in lines}
        for file in media:
            self._waiting[file.step].add(file)
        last = max(by_step, default=0)
        for step in sorted(by_step.keys() | {step for step in self._waiting if step < last}):
            scalars = {name: value for name, value in by_step.get(step, {}).items() if name != "step"}
            files = sorted(self._waiting.pop(step, ()))
            for name, mirror in list(self._mirrors.items()):
                if step > mirror.last_step:
                    with self._guarded(name):
                        mirror.send(step, {key: np.nan if x is None else x for key, x in scalars.items()}, files)

    def finish(self, failed: bool) -> None:
        for name in list(self._mirrors):
            with self._guarded(name):
                self._mirrors.pop(name).finish(failed)

    @contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._warn(f"{name} has failed, and the run goes on without it: {type(error).__name__}: {error}")
            if mirror := self._mirrors.pop(name, None):
                with self._guarded(name):
                    mirror.finish(failed=True)


class _TensorBoardMirror(Mirror):
    def __init__(self, name: str, run: RunFacts) -> None:
        # TensorBoard drops all that earlier files hold from the `purge_step` on.
        self.tracker = LOGGER_TYPE_TO_CLASS[name](name, run.folder, purge_step=0)
        self.tracker.start()
        # Accelerate's own way of storing settings would add a run to the list at each start.
        self.tracker.log({"settings": "".join(f"    {key}: {x}\n" for key, x in run.settings.items())}, step=0)

    def send(self, step: int, scalars: Mapping[str, float], media: list[MediaFile]) -> None:
        for _, name, path in media:
            if path.suffix == ".png":
                self.tracker.log_images({name: np.array(Image.open(path))}, step, dataformats="HWC")
            elif path.suffix == ".json" and "counts" in (stored := json.loads(path.read_bytes())):
                edges = np.array(stored["edges"])
                if len(values := np.repeat((edges[:-1] + edges[1:]) / 2, stored["counts"])):
                    self.tracker.tracker.add_histogram(name, values, step, bins=edges)
        super().send(step, scalars, media)
