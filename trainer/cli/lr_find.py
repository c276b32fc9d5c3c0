"""`trainer lr-find`: raise the learning rate step by step, and suggest one from where the loss was lowest."""

import math
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from trainer.cli.arguments import resolve_task
from trainer.core.console import emit
from trainer.core.errors import UsageError
from trainer.core.files import to_json, writing
from trainer.core.ownership import Outputs
from trainer.fit.loop import take_step
from trainer.fit.runtime import runtime_of
from trainer.fit.session import open_session
from trainer.launch.lifetime import is_main_rank
from trainer.reporting.page import Chart, Line, colour_of, save_png
from trainer.run.resuming import DEFAULT_TASK
from trainer.settings.base import values_to_rebuild
from trainer.settings.flags import Parser, combine, split_recipe
from trainer.trainer import Trainer

_ABOUT = (
    "Train for --steps steps (100) while --lr rises from --start-lr to --end-lr, and stop when the loss diverges. "
    "The suggestion is a tenth of the rate with the lowest smoothed loss. No run is kept."
)
_STEPS = 100
_SMOOTHING = 0.8
_NO_RUN: dict[str, Any] = {"report": False, "tracker": [], "model_ema": False, "quick": False, "fork": None}


def main(arguments: Sequence[str]) -> None:
    recipe, flags = split_recipe(arguments)
    task = resolve_task(recipe.get("task", DEFAULT_TASK))
    parser = Parser("trainer lr-find", "[RECIPE] [flags]", _ABOUT)
    parser.add_argument("--start-lr", metavar="X", type=float, default=1e-7, help="the first rate (default: 1e-7)")
    parser.add_argument("--end-lr", metavar="X", type=float, default=10.0, help="the last rate (default: 10)")
    parser.add_argument("--plot", metavar="FILE.png", type=Path, default=Path("lr-find.png"), help="where to draw")
    parser.add_argument(
        "--json", action="store_true", help="write only JSON, with the rates and losses, to standard output"
    )
    parser.add_settings(task.Config)
    given = parser.parse(flags)
    start, end, plot, as_json = (given.pop(name) for name in ("start_lr", "end_lr", "plot", "json"))
    config = combine(task.Config, recipe, given)
    steps = config.steps if "steps" in given else _STEPS
    if not 0 < start < end < math.inf or steps < 10:
        raise UsageError("--start-lr must be above 0 and below --end-lr, and --steps at least 10.")
    if plot.suffix != ".png" or not plot.parent.is_dir():
        raise UsageError(f"--plot is {plot}, but must be a .png file in a folder that exists.")
    Outputs(plot.parent).check(plot.name)
    if config.fork:
        raise UsageError("lr-find starts a new optimizer. Give the weights as --initial-checkpoint, not as --fork.")

    rates = np.geomspace(start, end, steps).tolist()
    losses: list[float] = []
    with redirect_stdout(sys.stderr):
        for loss in _losses(task, values_to_rebuild(config), rates):
            losses.append(loss)
            smoothed = _smoothed(losses)
            lowest = np.nanmin([*smoothed, math.inf])
            if not smoothed[-1] - lowest <= 3 * max(abs(lowest), smoothed[0] - lowest) and len(losses) >= 10:
                break
    if is_main_rank():
        _show(rates[: len(losses)], losses, plot, as_json)


def _losses(task: Any, settings: dict[str, Any], rates: list[float]) -> Iterator[float]:
    """The training loss before each step of the first phase. It is NaN for a step that was skipped."""

    class RangeTest(task):
        def build_schedulers(self) -> dict[str, Any]:
            return {}

        def lr_factor(self, optimizer: str) -> float:
            """A rate stands for --lr, so groups with a multiple of it keep that multiple."""
            groups = next(iter(self.optimizers.values())).param_groups
            peak = (
                self.config.lr if runtime_of(self).has_built_optimizer else max(group["initial_lr"] for group in groups)
            )
            if not peak:
                raise UsageError("lr-find scales the optimizer's learning rate, which is 0. Give any other.")
            return rates[self.progress.phase_step] / peak

    with tempfile.TemporaryDirectory() as folder:
        trainer: Trainer = RangeTest(task.Config(**settings | _NO_RUN | {"output": folder}))
        with open_session(trainer) as session:
            trainer.progress.phase_length = len(rates)
            with session.stage.steps() as steps:
                for step in steps:
                    take_step(session.stage, step)
                    name, loss = next(iter(session.stage.take_metrics().items()))
                    yield loss if name.startswith("train/loss") else math.nan


def _smoothed(losses: list[float]) -> np.ndarray:
    """An exponential moving average that is corrected for its start. A skipped step is NaN, and is left out of it."""
    total = weight = 0.0
    averages = []
    for loss in losses:
        if math.isfinite(loss):
            total, weight = _SMOOTHING * total + loss, _SMOOTHING * weight + 1
        averages.append(total / weight if math.isfinite(loss) else math.nan)
    return np.array(averages)


def _show(rates: list[float], losses: list[float], plot: Path, as_json: bool) -> None:
    smoothed = _smoothed(losses)
    if np.isnan(smoothed).all():
        raise UsageError("No step had a finite loss. Lower --start-lr, or look for NaN in the data.")
    first = max(2, len(rates) // 10)  # The average of the first few losses is too noisy to be the lowest.
    lowest = first + int(np.nan_to_num(smoothed[first:], nan=math.inf).argmin())
    has_fallen = smoothed[lowest] < np.nanmean(losses[: 2 * first]) - np.nanstd(losses[: 2 * first]) / 2
    suggestion = float(f"{rates[lowest] / 10:.2g}") if has_fallen else None

    bottom, top = float(np.nanmin(losses)), float(np.nanmax(losses[: lowest + 1]))
    chart = Chart("Loss against the learning rate", x="--lr", y="loss", is_logarithmic=True)
    chart.y_limits = bottom - 0.1 * (top - bottom), top + 0.5 * (top - bottom) + 1e-6
    chart.lines.append(Line("each step", np.stack([rates, losses], axis=1), "#bbbbbb"))
    chart.lines.append(Line("smoothed", np.stack([rates, smoothed], axis=1), colour_of(0)))
    if suggestion:
        chart.lines.append(
            Line(f"suggested: {suggestion:g}", [[suggestion, y] for y in (bottom, top)], colour_of(3), "dashed")
        )
    with writing(plot), Outputs(plot.parent).replacing(plot.name) as draft:
        save_png([chart], draft)

    if as_json:
        emit(to_json({"suggestion": suggestion, "rates": rates, "losses": losses, "plot": str(plot)}))
    elif suggestion is None:
        emit(f"The loss did not fall at any rate, so there is no suggestion. Try more --steps, or see {plot}.")
    else:
        is_open = " It was still falling there, so try a higher --end-lr." if lowest == len(rates) - 1 else ""
        emit(f"The loss was lowest at {rates[lowest]:.2g}.{is_open} Suggested: --lr {suggestion:g}. See {plot}.")
