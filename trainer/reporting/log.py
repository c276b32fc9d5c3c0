"""The console, log.txt, metrics.jsonl and the trackers, written by the main rank alone."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from rich.console import Console

from trainer.files import append_text, replace_text, to_json
from trainer.reporting.history import METRICS, TIMINGS, read_lines
from trainer.reporting.media import Media
from trainer.reporting.trackers import Trackers


class RunLog:
    """Prints lines and, given a folder, keeps them and the metrics there. Any rank may call it."""

    def __init__(self, accelerator: Accelerator, folder: str | os.PathLike[str] | None = None) -> None:
        self.console = Console(quiet=not accelerator.is_main_process, force_jupyter=False)
        self.media = Media()
        self.trackers = Trackers((), self.warning)
        self._timings: dict[str, Any] = {}
        self._is_main = accelerator.is_main_process
        self._folder: Path | None = None
        self._unwritten: list[str] = []
        if folder is not None:
            self.open(folder)

    def open(self, folder: str | os.PathLike[str]) -> None:
        """Keep files in this folder from now on, with the lines that came before."""
        if self._is_main:
            self._folder = Path(folder)
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / METRICS).touch()
            self.media.folder = self._folder / "media"
            self.note()

    def info(self, *lines: str, style: str | None = None) -> None:
        """Print, in a style of Rich's such as "bold", and add to log.txt."""
        self.show(*lines, style=style)
        self.note(*lines)

    def show(self, *lines: str, style: str | None = None) -> None:
        """Print without adding to log.txt."""
        for line in lines:
            self.console.print(line, style=style, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def warning(self, line: str) -> None:
        self.info(f"warning: {line}", style="yellow")

    def note(self, *lines: str) -> None:
        """Add to log.txt without printing."""
        if self._is_main:
            self._unwritten += [f"{time.strftime('%Y-%m-%d %H:%M:%S')}  {line}\n" for line in lines]
        if self._folder:
            append_text(self._folder / "log.txt", "".join(self._unwritten))
            self._unwritten.clear()

    def record(self, step: int, metrics: Mapping[str, Any], *, show: bool = True) -> None:
        """Add a step's line to metrics.jsonl, and print it."""
        metrics = {name: value.item() if hasattr(value, "item") else value for name, value in metrics.items()}
        if self._folder:
            append_text(self._folder / METRICS, to_json(line := {"step": step, **metrics}))
            timings = self._timings if self._timings.get("step") == step else {}
            self.trackers.send([line | timings], self.media.take_fresh())
        if show:
            self.info(f"step {step}  {format_metrics(metrics)}")

    def record_timings(self, step: int, timings: Mapping[str, float]) -> None:
        """Before that step's `record`. They have a file of their own, so that the same run has the same metrics."""
        if self._folder:
            self._timings = {"step": step, **timings}
            append_text(self._folder / TIMINGS, to_json(self._timings))

    def rewind(self, step: int, *, repeat: bool = False) -> None:
        """Drop what was logged after this step; and with `repeat` its own metrics, which will be recorded again."""
        self.media.rewind(step)
        for name, last in (METRICS, step - repeat), (TIMINGS, step):
            if self._folder and (file := self._folder / name).exists():
                replace_text(file, "".join(to_json(line) for line in read_lines(file) if line["step"] <= last))


def format_metrics(metrics: Mapping[str, Any]) -> str:
    """For a line of text. A name with two slashes, such as train/slack/conv1, is detail for the files alone."""
    shown = {name: value for name, value in metrics.items() if name.count("/") < 2}
    return "  ".join(f"{name} {value:{'.4g' if isinstance(value, float) else ''}}" for name, value in shown.items())


def evaluation_lines(figures: Mapping[str, Any], deciding: str) -> list[str]:
    """A line for each set, without the figures that few read unless one of those decides."""
    minor = {"samples", "balanced_accuracy", "macro_f1"} - {deciding.partition("/")[2]}
    sets: dict[str, dict[str, Any]] = {}
    for name, value in figures.items():
        if name.partition("/")[2] not in minor:
            sets.setdefault(name.partition("/")[0], {})[name] = value
    return list(map(format_metrics, sets.values()))
