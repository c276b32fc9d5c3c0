"""The console, log.txt and metrics.jsonl, written by the main rank alone."""

import json
import os
import time
from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from rich.console import Console

from trainer.files import append_text, replace_text, to_json
from trainer.reporting.media import Media


class RunLog:
    """Prints lines and, given a folder, keeps them and the metrics there. Any rank may call it."""

    def __init__(self, accelerator: Accelerator, folder: str | os.PathLike[str] | None = None) -> None:
        self.console = Console(quiet=not accelerator.is_main_process, force_jupyter=False)
        self.media = Media()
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
            (self._folder / "metrics.jsonl").touch()
            self.media.folder = self._folder / "media"
            self.note()

    def info(self, *lines: str, style: str | None = None) -> None:
        for line in lines:
            self.console.print(line, style=style, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self.note(*lines)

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
            append_text(self._folder / "metrics.jsonl", to_json({"step": step, **metrics}))
        if show:
            self.info(f"step {step}  {format_metrics(metrics)}")

    def rewind(self, step: int) -> None:
        """Drop the metrics of steps after this one, which a resumed run is about to give again."""
        if self._folder:
            file = self._folder / "metrics.jsonl"
            lines = file.read_text(encoding="utf-8").splitlines(keepends=True)
            whole = takewhile(lambda line: line.endswith("\n") and json.loads(line)["step"] <= step, lines)
            replace_text(file, "".join(whole))


def format_metrics(metrics: Mapping[str, Any]) -> str:
    """For a line of text. A name with two slashes, such as train/slack/conv1, is detail for the files alone."""
    shown = {name: value for name, value in metrics.items() if name.count("/") < 2}
    return "  ".join(f"{name} {value:{'.4g' if isinstance(value, float) else ''}}" for name, value in shown.items())
