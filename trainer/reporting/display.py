"""A run's console output: the summary at the start, the progress bar and metrics, and the closing lines."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from itertools import pairwise
from time import perf_counter
from typing import Any, Self

import rich.progress
import torch
from torch import nn
from torch.optim import Optimizer

from trainer.core.layout import Layout
from trainer.core.progress import Phase, Progress, warmup_length
from trainer.core.spelling import for_caller
from trainer.launch.accelerator import cpu_ranks_were_asked_for
from trainer.reporting.log import RunLog, format_metrics
from trainer.settings.config import TrainerSettings

_REDRAW_SECONDS = 0.25


class Display:
    """Times the steps of one phase, and shows their progress and metrics."""

    def __init__(
        self, log: RunLog, progress: Progress, device: torch.device, step_costs: Sequence[float], has_epochs: bool
    ) -> None:
        """`step_costs` has the relative cost of a step in each equal share of the phase."""
        self._log = log
        self._step_costs = step_costs
        self._has_epochs = has_epochs
        self._progress = progress
        self._device = device
        self._last_step = progress.phase_start + progress.phase_length
        # The ETA is measured since steps began to cost what they do, and the rate since the last line of metrics.
        self._start_step = self._window_step = progress.step
        self._start_time = self._window_time = perf_counter()
        self._window_samples = 0
        self._drawn_at = 0.0
        self._current_cost = 0.0
        self._loss = self._unit_rate = ""
        self.units_counted = 0.0
        """Of the task's `unit`, up to the last line of metrics."""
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

    def advance(self, samples: int) -> None:
        self._window_samples += samples
        step = self._progress.step
        now = perf_counter()
        cost = self._step_costs[len(self._step_costs) * (self._progress.phase_step - 1) // self._progress.phase_length]
        if cost != self._current_cost:  # The first such step starts workers or compiles, which would spoil the ETA.
            self._start_step = step
            self._start_time = now
            self._current_cost = cost
        elif self._live and now - self._drawn_at > _REDRAW_SECONDS:
            self._drawn_at = now
            self._bar.update(self._task, completed=step, description=self._loss + self._rate_and_eta(), refresh=True)

    def show_training_metrics(self, seconds_waited: float, is_milestone: bool, units: Mapping[str, float]) -> None:
        """On a terminal, the bar replaces the line, except at an evaluation or at the end of an epoch or phase."""
        metrics = {name: value for name, value in self._progress.metrics.items() if not _is_highest_loss(name)}
        if not metrics["train/skipped"]:
            del metrics["train/skipped"]
        if not self._has_epochs:
            del metrics["epoch"]
        self._loss = f"loss {metrics['train/loss']:.4g}  " if "train/loss" in metrics else ""
        steps = self._progress.step - self._window_step
        seconds = perf_counter() - self._window_time
        waiting = seconds_waited / seconds
        timings = {"speed/samples_per_second": self._window_samples / seconds, "speed/data_wait": 100 * waiting}
        timings["speed/ms_per_step"] = 1000 * seconds / steps
        self._unit_rate = ""
        for unit, total in units.items():
            rate = timings[f"speed/{unit}_per_second"] = (total - self.units_counted) / seconds
            self.units_counted, self._unit_rate = total, f"{rate:,.0f} {unit}/s"
        self._log.record_timings(self._progress.step, {name: round(value, 2) for name, value in timings.items()})
        cost = f"{1000 * seconds / steps:,.1f} ms/step (data {waiting:.0%})"
        if self._device.type == "cuda":
            cost += f"  peak {torch.cuda.max_memory_allocated(self._device) / 2**30:.1f} GiB"
        values = format_metrics(metrics).replace("train/", "")
        line = f"step {self._progress.step}/{self._last_step}  {values}  {cost}  {self._rate_and_eta()}"
        if self._live and is_milestone:  # The whole line would wrap in 80 columns.
            self._log.show(f"step {self._progress.step}  {format_metrics(_main_metrics(metrics))}")
        (self._log.note if self._live else self._log.info)(line)
        self._window_step = self._progress.step
        self._window_samples = 0
        self._window_time = perf_counter()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the time for saving and evaluating out of the rate. That time still counts towards the ETA."""
        began = perf_counter()
        yield
        self._window_time = self._window_time + perf_counter() - began

    def _rate_and_eta(self) -> str:
        step = self._progress.step
        now = perf_counter()
        rate = self._unit_rate or f"{self._window_samples / (now - self._window_time):,.0f} samples/s"
        if step == self._start_step:
            return rate
        left = self._cost_left() / self._current_cost * (now - self._start_time) / (step - self._start_step)
        return f"{rate}  ETA {timedelta(seconds=round(left))}"

    def _cost_left(self) -> float:
        done, length, shares = self._progress.phase_step, self._progress.phase_length, len(self._step_costs)
        ends = [max(done, math.ceil(length * share / shares)) for share in range(shares + 1)]
        return sum(cost * (end - start) for cost, (start, end) in zip(self._step_costs, pairwise(ends), strict=True))


def _is_highest_loss(name: str) -> bool:
    return name.startswith("train/loss") and name.endswith("_max")


def _main_metrics(metrics: dict[str, float]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if re.match("epoch|train/(loss|lr$|skipped)", name)}


def announce_run(
    log: RunLog,
    config: TrainerSettings,
    run: str,
    changes: str,
    layout: Layout,
    device: torch.device,
    models: Mapping[str, nn.Module],
    set_sizes: Mapping[str, int | str],
    batches_are_sampled: bool,
    is_resident: bool,
) -> None:
    counted = ", ".join(f"{name} {size:,}" for name, size in set_sizes.items() if isinstance(size, int))
    streams = [f"{name} is {size}" for name, size in set_sizes.items() if isinstance(size, str)]
    sizes = ", ".join([f"{counted} samples"] * bool(counted) + streams)
    sampled = " at most; each micro-batch is one of the loader's batches" if batches_are_sampled else ""
    loading = "resident on the device" if is_resident else f"{_count(config.workers or 0, 'worker')} a rank"
    log.info(
        f"Run        {run}",
        *([for_caller(f"Changes    {changes}")] if changes else []),
        f"Devices    {_describe_devices(config, device, layout.ranks)}",
        f"Batch      {_describe_batch(config.batch_size, layout)}{sampled}",
        f"Data       {sizes}; {loading}",
        f"Model      {_describe_models(models, config.model_ema_decay if config.model_ema else None)}",
    )
    if layout.micro_batches % layout.ranks:
        log.warning(f"{layout.ranks} ranks do not divide {layout.micro_batches} micro-batches, so some wait each step.")
    if layout.ranks == 1 and cpu_ranks_were_asked_for():
        log.warning("accelerate launch --cpu starts one process only. For more, see launch_configs/cpu_2_ranks.yaml.")


def announce_phase(
    log: RunLog,
    config: TrainerSettings,
    progress: Progress,
    phases: list[Phase],
    optimizers: Mapping[str, Optimizer],
    schedulers: Mapping[str, object],
    has_epochs: bool,
) -> None:
    if len(phases) > 1:
        log.info(f"Phase      {progress.phase + 1} of {len(phases)}: {phases[progress.phase].name}")
    follows_config = len(schedulers) < len(optimizers)
    shapes = [type(scheduler).__name__ for scheduler in schedulers.values()]
    shapes += [_describe_schedule(config, progress)] if follows_config else []
    steps, per_epoch = progress.phase_length, progress.steps_per_epoch
    length = _count(steps, "step") + (f" = {_count(steps / per_epoch, 'epoch')} of {per_epoch}" if has_epochs else "")
    log.info(f"Optimizer  {_describe_optimizers(optimizers)}", f"Schedule   {length}; {', '.join(shapes)}")
    if progress.phase == 0 and follows_config:
        for warning in _schedule_warnings(config, progress):
            log.warning(warning)


def announce_end(log: RunLog, summary: Mapping[str, Any], seconds: float, stop_reason: str | None) -> None:
    total = sum(summary["seconds"].values())
    shares = {kind: share for kind, spent in summary["seconds"].items() if (share := spent / total) >= 0.005}
    log.info(f"Time       {', '.join(f'{kind} {share:.0%}' for kind, share in shares.items())}")
    where = f"at step {summary['step']}, after {timedelta(seconds=round(seconds))}, in {summary['output']}."
    if summary["status"] == "stopped":
        resuming = "The same command with that --output resumes it."
        log.info(for_caller(f"Saved and stopped by {stop_reason} {where} {resuming}"))
        return
    log.info(f"{summary['status'].capitalize()} {where}")
    if best := summary["best"]:
        weights = "EMA" if best["weights"] == "ema" else "model"
        log.info(f"Best: {best['figure']} {best['score']:.4g}, by the {weights} of step {best['step']}.")


def _schedule_warnings(config: TrainerSettings, progress: Progress) -> Iterator[str]:
    if config.quick:  # No schedule fits its few steps.
        return
    length, per_epoch = progress.phase_length, progress.steps_per_epoch
    decays: dict[str, dict[Any, float]] = {
        "--decay-epochs": {config.decay_epochs: config.decay_epochs * per_epoch} if config.decay_epochs else {},
        "--decay-milestones": {epoch: epoch * per_epoch for epoch in config.decay_milestones or ()},
        "--milestone-steps": {step: step for step in config.milestone_steps or ()},
    }
    for name, steps in decays.items():
        if late := [f"{given:g}" for given, step in steps.items() if step > length - 1]:
            yield f"{name} {' '.join(late)} has no effect: the run ends first, after {_count(length, 'step')}."
    if warmup_length(config, per_epoch) >= length:
        yield "the warm-up does not end before the run does, so --lr is never reached."


def _describe_devices(config: TrainerSettings, device: torch.device, ranks: int) -> str:
    name = device.type
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    elif device.type == "cpu":
        name = f"CPU ({_count(torch.get_num_threads(), 'thread')})"
    names = "channels_last", "compile", "grad_checkpointing", "deterministic", "bitwise", "sync_bn"
    values = {key.replace("_", "-"): getattr(config, key) for key in names}
    switches = [key if value is True else f"{key} {value}" for key, value in values.items() if value]
    return ", ".join([f"{ranks} × {name}", str(config.precision), *switches])


def _describe_batch(batch_size: int, layout: Layout) -> str:
    count, ranks = layout.micro_batches, layout.ranks
    return (
        f"{batch_size} = {_count(ranks, 'rank')} × {_size_range(count, ranks)} "
        f"micro-batch{'es' if count > ranks else ''} × {_size_range(batch_size, count)} samples"
    )


def _describe_models(models: Mapping[str, nn.Module], ema_decay: float | None) -> str:
    def describe(name: str, model: nn.Module) -> str:
        total = sum(parameter.numel() for parameter in model.parameters())
        frozen = sum(parameter.numel() for parameter in model.parameters() if not parameter.requires_grad)
        kind = getattr(model, "pretrained_cfg", {}).get("architecture", type(model).__name__)
        label = kind if len(models) == 1 else f"{name}: {kind}"
        return f"{label}, {total:,} parameters" + (f" ({frozen:,} frozen)" if frozen else "")

    lines = [describe(name, model) for name, model in models.items()]
    return "; ".join(lines + ([] if ema_decay is None else [f"EMA with decay {ema_decay}"]))


def _describe_optimizers(optimizers: Mapping[str, Optimizer]) -> str:
    def describe(name: str, optimizer: Optimizer) -> str:
        peaks = {group.get("max_lr", group.get("initial_lr")) or 0 for group in optimizer.param_groups}
        decay = max(group.get("weight_decay", 0) for group in optimizer.param_groups)
        is_fused = all(group.get("fused") for group in optimizer.param_groups)
        kind = f"{'fused ' if is_fused else ''}{type(optimizer).__name__}"
        rate = f"lr {max(peaks):g}, " if any(peaks) else ""
        if len(peaks) > 1:
            rate = f"lr {min(peaks):g} to {max(peaks):g} by parameter group (the highest is logged), "
        return f"{kind if len(optimizers) == 1 else f'{name}: {kind}'}, {rate}weight decay {decay:g}"

    return "; ".join(describe(name, optimizer) for name, optimizer in optimizers.items())


def _describe_schedule(config: TrainerSettings, progress: Progress) -> str:
    warmup = warmup_length(config, progress.steps_per_epoch)
    return f"{_count(warmup, 'step')} of warm-up, then {config.sched}" if warmup else config.sched


def _count(number: float, noun: str) -> str:
    return f"{round(number, 2):,.12g} {noun}{'' if number == 1 else 's'}"


def _size_range(total: int, parts: int) -> str:
    least, most = total // parts, math.ceil(total / parts)
    return str(most) if least == most else f"{least}–{most}"
