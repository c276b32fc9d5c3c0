"""Progress for a person: a bar on a terminal, and plain lines anywhere."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from time import perf_counter
from typing import Self

import rich.progress
import torch

from trainer.progress import Progress
from trainer.reporting.log import RunLog, format_metrics

_REDRAW_SECONDS = 0.25


class Display:
    """Times the steps of one phase, and says how they go."""

    def __init__(self, log: RunLog, progress: Progress, batch_size: int, device: torch.device) -> None:
        self._log, self._progress, self._batch_size = log, progress, batch_size
        self._last_step = progress.phase_start + progress.phase_length
        self._began = self._window = progress.step, perf_counter()
        self._device, self._waited = device, 0.0
        self._drawn, self._warming_up, self._loss = 0.0, True, ""
        self._live = log.console.is_interactive and not log.console.quiet
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn("step {task.completed:.0f}/{task.total:.0f}"),
            rich.progress.BarColumn(bar_width=None),
            rich.progress.TextColumn("{task.description}"),
            console=log.console,
            auto_refresh=False,  # Its thread could hold a lock at the moment that a worker is forked.
            transient=True,
            expand=True,
        )
        self._task = self._bar.add_task("", completed=progress.step, total=self._last_step)

    def __enter__(self) -> Self:
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._live:
            self._bar.stop()

    def advance(self) -> None:
        step, now = self._progress.step, perf_counter()
        if self._warming_up:  # The first step starts workers and compiles, which would spoil the ETA.
            self._began, self._warming_up = (step, now), False
        elif self._live and now - self._drawn > _REDRAW_SECONDS:
            self._drawn = now
            self._bar.update(self._task, completed=step, description=self._loss + self._pace(), refresh=True)

    def skipped(self, steps: list[int]) -> None:
        if steps:
            self._log.warning(f"skipped step {', '.join(map(str, steps))}: a loss or gradient was not finite.")

    def training_line(self, seconds_waited: float, keep: bool) -> None:
        """On a terminal the bar stands in for the line, unless it is one to `keep`."""
        metrics = dict(self._progress.metrics)
        if not metrics["train/skipped"]:
            del metrics["train/skipped"]
        self._loss = f"loss {metrics['train/loss']:.4g}  " if "train/loss" in metrics else ""
        steps, seconds = self._progress.step - self._window[0], perf_counter() - self._window[1]
        waiting = (seconds_waited - self._waited) / seconds
        timings = {"speed/samples_per_second": steps * self._batch_size / seconds, "speed/data_wait": 100 * waiting}
        self._log.record_timings(self._progress.step, {name: round(value, 2) for name, value in timings.items()})
        cost = f"{1000 * seconds / steps:,.1f} ms/step (data {waiting:.0%})"
        if self._device.type == "cuda":
            cost += f"  peak {torch.cuda.max_memory_allocated(self._device) / 2**30:.1f} GiB"
        figures = format_metrics(metrics).replace("train/", "")
        line = f"step {self._progress.step}/{self._last_step}  {figures}  {cost}  {self._pace()}"
        self._waited = seconds_waited
        if self._live and keep:  # The whole line would wrap in 80 columns.
            self._log.show(f"step {self._progress.step}  {format_metrics(_brief(metrics))}")
        (self._log.note if self._live else self._log.info)(line)
        self._window = self._progress.step, perf_counter()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Keep saving and evaluating out of the rate. They do count towards the time left."""
        began = perf_counter()
        yield
        self._window = self._window[0], self._window[1] + perf_counter() - began

    def _pace(self) -> str:
        step, now = self._progress.step, perf_counter()
        rate = (step - self._window[0]) * self._batch_size / (now - self._window[1])
        if step == self._began[0]:
            return f"{rate:,.0f} samples/s"
        left = (self._last_step - step) * (now - self._began[1]) / (step - self._began[0])
        return f"{rate:,.0f} samples/s  ETA {timedelta(seconds=round(left))}"


def _brief(metrics: dict[str, float]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if re.match("epoch|train/(loss|lr$|skipped)", name)}
