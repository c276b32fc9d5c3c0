"""One benchmark: timing a task's loader, its training step, and both together."""

import math
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from trainer.cli.bench.measuring import Clock, Timing, flop_counter, watching_memory
from trainer.core.distributed import gather_objects, reduce
from trainer.core.errors import is_out_of_memory
from trainer.core.launch.command import keep_freed_memory
from trainer.reporting.display import Display
from trainer.tasks.vision.classifier import ImageClassifier
from trainer.tasks.vision.sources.builtin import is_synthetic, synthetic_images
from trainer.trainer import Trainer

_ENDLESS = 10**9
_WARM_UP_STEPS = 2
_PROFILED_STEPS = 3
_BENCH_SETTINGS: dict[str, Any] = {
    "eval_every": _ENDLESS,
    "max_skips": _ENDLESS,
    "save_interval": 0,
    "report": False,
    "tracker": [],
    **dict.fromkeys(("save_every", "time_limit", "patience", "fork")),
}


@dataclass
class Plan:
    seconds: float
    steps: int | None = None
    step_only: bool = False
    profile: Path | None = None


@dataclass
class Trial:
    """What was measured before the end, or before memory ran out."""

    settings: dict[str, Any]
    device: torch.device
    ranks: int
    model: str | None = None
    synthetic: bool = False
    out_of_memory: bool = False
    was_timed: bool = False
    """Whether the timings are complete. Counting FLOPs comes later, is never compiled, and may need more memory."""
    timings: dict[str, Timing] = field(default_factory=dict)
    flops: int = 0
    """The FLOPs of one step, summed over all ranks."""
    peak_memory: int | None = None


def run_trial(task: type[Trainer], settings: dict[str, Any], plan: Plan) -> Trial:
    if sides := settings.get("train_img_size"):  # An endless run would stay at the first size, so time the largest.
        settings = settings | {"train_img_size": [max(sides)]}
    if settings.get("compile"):  # An earlier trial's shapes would make these dynamic, or use up the recompilations.
        torch.compiler.reset()
    with tempfile.TemporaryDirectory() as folder:
        trainer = task(task.Config(**{**settings, **_BENCH_SETTINGS, "output": folder}))
        trainer.log.console.quiet = True
        keep_freed_memory(trainer.device)
        trial = Trial({}, trainer.device, trainer.accelerator.num_processes)
        if isinstance(trainer, ImageClassifier) and not trainer.config.data and trainer.train_data is None:
            config = trainer.config
            trainer.train_data = synthetic_images(
                config.img_size, config.in_chans, config.num_classes, config.batch_size
            )
        with watching_memory(trainer.device, int(os.environ.get("LOCAL_WORLD_SIZE", 1))) as peak_memory:
            try:
                with trainer._holding_run_folder():
                    trainer._set_up()
                    trainer._start_or_resume()
                    trainer.progress.phase_length = _ENDLESS
                    with trainer._recording_run(), suppress(_StoppedError):
                        _measure(trainer, plan, trial, peak_memory)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                trial.out_of_memory = not trial.was_timed
    trial.out_of_memory = any(gather_objects(trainer.accelerator, trial.out_of_memory))
    trial.settings = trainer.config.as_dict()
    return trial


class _StoppedError(Exception):
    """A stop signal has arrived. The Trainer passes it on once the run is closed."""


def _measure(trainer: Trainer, plan: Plan, trial: Trial, peak_memory: Callable[[], int | None]) -> None:
    accelerator = trainer.accelerator
    streams = trainer._phase_streams
    timings = trial.timings
    clock = Clock(accelerator, plan.seconds, plan.steps)
    display = Display(trainer.log, trainer.progress, trainer.config.batch_size, trainer.device)
    loader = next(iter(trainer.loaders.values()))
    trial.model = type(trainer.model).__name__
    trial.synthetic = is_synthetic(getattr(loader.dataset, "images", None))
    burst = math.ceil(max(1, loader.workers) / (streams.layout.micro_batches // trial.ranks))

    def step(batches: list[Any], sizes: list[int]) -> None:
        trainer._take_training_step(batches, sizes)
        trainer._log_save_and_evaluate(display)
        if trainer._stop_requests.reason:
            raise _StoppedError

    def load_and_step() -> None:
        step(*next(source))

    with streams.batches(trainer.progress.steps_left) as source:
        step_on_held_batch = partial(step, *next(source))
        timings["step"] = clock.time(step_on_held_batch, _WARM_UP_STEPS)
        if plan.step_only:
            return
        # Each warm-up uses up the batches that the workers have prefetched.
        timings["loader"] = clock.time(partial(next, source), 3 * burst, burst)
        if timings["loader"].seconds <= timings["step"].seconds / 2:
            burst = 1
        timings["together"] = clock.time(load_and_step, burst, burst)
        peak = peak_memory()
        trial.peak_memory = peak and reduce(accelerator, peak, "max")
        if plan.profile:
            _profile(load_and_step, plan.profile if accelerator.is_main_process else None)
        trial.was_timed = True
        with torch.compiler.set_stance("force_eager"), flop_counter() as counter:
            step_on_held_batch()
        trial.flops = reduce(accelerator, counter.get_total_flops(), "sum")
        if trial.ranks > 1:  # This comes last, because the ranks' weights drift apart.
            with trainer._phase_updater.reducer.unsynced():
                timings["unsynced"] = clock.time(step_on_held_batch, 1)


def _profile(step: Callable[[], None], file: Path | None) -> None:
    with torch.profiler.profile(record_shapes=True, acc_events=True) as profiler:
        for _ in range(_PROFILED_STEPS):
            with torch.profiler.record_function("training step"):
                step()
    if file:
        profiler.export_chrome_trace(str(file))
