"""Raising the learning rate step by step, and suggesting one from where the loss was lowest."""

import math
import tempfile
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from trainer.core.errors import UsageError
from trainer.core.files import writing
from trainer.core.ownership import Outputs
from trainer.fit.loop import take_step
from trainer.fit.runtime import runtime_of
from trainer.fit.session import open_session
from trainer.launch.lifetime import is_main_rank
from trainer.tools.subjects import NO_OUTPUTS, Subject

_SMOOTHING = 0.8


def find_rate(subject: Subject, start: float, end: float, steps: int, plot: Path | None) -> dict[str, Any]:
    if not 0 < start < end < math.inf or steps < 10:
        raise UsageError("The first rate must be above 0 and below the last, and there must be at least 10 steps.")
    if plot and (plot.suffix != ".png" or not plot.parent.is_dir()):
        raise UsageError(f"The plot is {plot}, but must be a .png file in a folder that exists.")
    if plot:
        Outputs(plot.parent).check(plot.name)
    if subject.settings.get("fork"):
        raise UsageError("lr-find starts a new optimizer. Give the weights as --initial-checkpoint, not as --fork.")

    rates = np.geomspace(start, end, steps).tolist()
    losses: list[float] = []
    with closing(_losses(subject, rates)) as found:
        for loss in found:
            losses.append(loss)
            smoothed = _smoothed(losses)
            lowest = np.nanmin([*smoothed, math.inf])
            if not smoothed[-1] - lowest <= 3 * max(abs(lowest), smoothed[0] - lowest) and len(losses) >= 10:
                break
    rates = rates[: len(losses)]
    if np.isnan(smoothed).all():
        raise UsageError("No step had a finite loss. Lower the first rate, or look for NaN in the data.")
    first = max(2, len(rates) // 10)  # The average of the first few losses is too noisy to be the lowest.
    place = first + int(np.nan_to_num(smoothed[first:], nan=math.inf).argmin())
    early = _without_spikes(losses)[: 2 * first]
    has_fallen = smoothed[place] < np.nanmean(early) - np.nanstd(early) / 2
    suggestion = float(f"{rates[place] / 10:.2g}") if has_fallen else None
    if plot and is_main_rank():
        _draw(rates, losses, place, suggestion, plot)
    finite = [loss if math.isfinite(loss) else None for loss in losses]
    found_rates = {"suggestion": suggestion, "lowest_at": rates[place], "rates": rates}
    return found_rates | {"losses": finite, "plot": plot and str(plot)}


def _losses(subject: Subject, rates: list[float]) -> Generator[float, None, None]:
    """The training loss before each step of the first phase. It is NaN for a step that was skipped."""

    class RangeTest:
        def build_schedulers(self) -> dict[str, Any]:
            return {}

        def lr_factor(self: Any, optimizer: str) -> float:
            """A rate stands for --lr, so groups with a multiple of it keep that multiple."""
            highest = max(group["initial_lr"] for group in next(iter(self.optimizers.values())).param_groups)
            if not (peak := self.config.lr if runtime_of(self).has_built_optimizer else highest):
                raise UsageError("lr-find scales the optimizer's learning rate, which is 0. Give any other.")
            return rates[self.progress.phase_step] / peak

    changes = NO_OUTPUTS | {"model_ema": False, "skip_steps": None}
    with tempfile.TemporaryDirectory() as folder, subject.task(changes | {"output": folder}, RangeTest) as task:
        runtime_of(task).given.scheduler = None
        with open_session(task) as session:
            task.progress.phase_length = len(rates)
            with session.stage.steps() as steps:
                for step in steps:
                    take_step(session.stage, step)
                    name, loss = next(iter(session.stage.take_metrics().items()))
                    yield loss if name.startswith("train/loss") else math.nan


def _without_spikes(losses: list[float]) -> np.ndarray:
    """One bad batch is no divergence, so no loss counts as higher than both of its neighbours."""
    padded = np.pad(np.nan_to_num(losses, nan=math.inf, posinf=math.inf), 1, "reflect")
    capped = np.minimum(padded[1:-1], np.maximum(padded[:-2], padded[2:]))
    return np.where(np.isfinite(capped), capped, math.nan)


def _smoothed(losses: list[float]) -> np.ndarray:
    """An exponential moving average that is corrected for its start. A skipped step is NaN, and is left out of it."""
    total = weight = 0.0
    averages = []
    for loss in _without_spikes(losses):
        if math.isfinite(loss):
            total, weight = _SMOOTHING * total + loss, _SMOOTHING * weight + 1
        averages.append(total / weight if math.isfinite(loss) else math.nan)
    return np.array(averages)


def _draw(rates: list[float], losses: list[float], lowest: int, suggestion: float | None, plot: Path) -> None:
    from trainer.reporting.page import Chart, Line, colour_of, save_png  # matplotlib takes a while to import.

    bottom, top = float(np.nanmin(losses)), float(np.nanmax(_without_spikes(losses)[: lowest + 1]))
    chart = Chart("Loss against the learning rate", x="--lr", y="loss", is_logarithmic=True)
    chart.y_limits = bottom - 0.1 * (top - bottom), top + 0.5 * (top - bottom) + 1e-6
    chart.lines.append(Line("each step", np.stack([rates, losses], axis=1), "#bbbbbb"))
    chart.lines.append(Line("smoothed", np.stack([rates, _smoothed(losses)], axis=1), colour_of(0)))
    if suggestion:
        chart.lines.append(
            Line(f"suggested: {suggestion:g}", [[suggestion, y] for y in (bottom, top)], colour_of(3), "dashed")
        )
    with writing(plot), Outputs(plot.parent).replacing(plot.name) as draft:
        save_png([chart], draft)
