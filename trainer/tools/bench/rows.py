"""Which trials a benchmark runs, and their figures as flat rows."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import torch

from trainer.core.errors import UsageError
from trainer.core.layout import count_micro_batches
from trainer.core.ownership import Outputs
from trainer.run.provenance import describe_machine
from trainer.tools.bench.trial import MIN_WINDOWS, Plan, Timing, Trial, run_trial
from trainer.tools.bench.verdict import Rates, describe_bottleneck, fastest_size
from trainer.tools.subjects import Subject

MODES = {"loader": "loader alone", "step": "step alone", "together": "both together"}
_ROW_SETTINGS = ("img_size", "batch_size", "precision", "compile", "channels_last", "workers")
_SIZES_TRIED = 4
_SMALLEST_SIZE = 4
# The makers' figures for dense products in 16 bits, summed in float32. The first name that fits counts.
_PEAK_TERAFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
    "A10": 125,
    "T4": 65,
    "RTX 4090": 165,
    "RTX 3090": 71,
    "MI300X": 1307,
}


def measure(
    subjects: Sequence[Subject],
    plan: Plan,
    swept: Collection[str] = (),
    traces: Sequence[Path | None] = (None,),
    say: Callable[[str], None] = lambda line: None,
) -> tuple[list[dict[str, Any]], Rates]:
    """A row for each subject, which differ in the `swept` settings; and the last one's rates by micro-batch size."""
    if not 0 < plan.seconds < math.inf:
        raise UsageError("The seconds that a measurement takes must be above 0.")
    for file in filter(None, traces):
        if not file.parent.is_dir():
            raise UsageError(f"--profile is {file}, but must be a file in a folder that exists.")
        Outputs(file.parent).check(file.name)
    results = []
    for number, (subject, trace) in enumerate(zip(subjects, traces, strict=True), 1):
        say(f"Timing {number} of {len(subjects)}")
        trial = run_trial(subject, {}, dataclasses.replace(plan, profile=trace))
        results.append((trial, as_row(trial, swept)))
    for trial, row in results:
        others = set(swept) - {"micro_batch_size"}
        alike = [each for _, each in results if all(each[name] == row[name] for name in others)]
        rates = {each["micro_batch_size"]: each["step_samples_per_second"] for each in alike}
        if not swept:
            rates = _try_sizes(subjects[0], trial, Plan(plan.seconds / 2, plan.steps, step_only=True), rates, say)
        row |= {"fastest_micro_batch_size": fastest_size(rates) if not swept or len(alike) > 1 else None}
        has_spread = all(timing.windows >= MIN_WINDOWS for timing in trial.timings.values())
        row |= {"verdict": describe_bottleneck(row, trial.device, rates, has_spread)}
    return [row for _, row in results], rates


def _try_sizes(subject: Subject, trial: Trial, plan: Plan, known: Rates, say: Callable[[str], None]) -> Rates:
    """Time ever smaller micro-batches, halving a rank's share of the batch until a few sizes have fitted in memory."""
    rates = dict(known)
    batch = trial.settings["batch_size"]
    size = math.ceil(batch / trial.ranks)
    fitted = 0
    while fitted < _SIZES_TRIED and size >= (_SMALLEST_SIZE if any(rates.values()) else 1):
        if size not in rates:
            say(f"Timing micro-batches of {size}")
            try:
                other = run_trial(subject, {"micro_batch_size": size, "grad_accum_steps": None}, plan)
            except UsageError:  # The task does not take that size, as when it gathers the batch.
                break
            rates[size] = None if other.out_of_memory else batch / other.timings["step"].seconds
        fitted += bool(rates[size])
        size = size // 2 if size < 3 else math.ceil(size / 2)
    return dict(sorted(rates.items(), reverse=True))


def as_row(trial: Trial, swept: Collection[str]) -> dict[str, Any]:
    """Every row has the same keys. What was not measured is None."""
    settings, timings = trial.settings, trial.timings
    machine = describe_machine(trial.device)
    row: dict[str, Any] = {"model": settings.get("model") or trial.model, "data": settings.get("data")}
    row["resident"] = trial.is_resident
    row |= {name: settings.get(name) for name in (*_ROW_SETTINGS, *swept) if name not in row}
    if sides := settings.get("train_img_size"):
        row["img_size"] = sides[0]
    batch_size = settings["batch_size"]
    count = trial.micro_batches or count_micro_batches(
        batch_size, settings["micro_batch_size"], settings["grad_accum_steps"], trial.ranks
    )
    row["micro_batch_size"] = math.ceil(batch_size / count)
    row["status"] = "out of memory" if trial.out_of_memory else "ok"
    for mode in MODES:
        timing = timings.get(mode)
        row[f"{mode}_samples_per_second"] = timing and trial.samples.get(mode, batch_size) / timing.seconds
        row[f"{mode}_ms"] = timing and 1000 * timing.seconds
        row[f"{mode}_spread"] = timing and timing.spread
    row["unit"] = trial.unit
    if trial.unit:
        row[f"{trial.unit}_per_second"] = trial.units_in_step and trial.units_in_step / timings["together"].seconds
    row["peak_memory_bytes"] = trial.peak_memory
    flops = row["flops_per_second"] = trial.flops / timings["together"].seconds if trial.flops else None
    peak = peak_flops(machine["device"], settings["precision"])
    row["share_of_peak_flops"] = flops and peak and flops / (peak * trial.ranks)
    row |= _sharing(timings.get("step"), timings.get("unsynced"))
    busy = row["device_ms"] = trial.device_seconds and 1000 * trial.device_seconds
    row["host_ms"] = busy and max(0, row["step_ms"] - (row["communication_ms"] or 0) - busy)
    device = machine["cpu"] if trial.device.type == "cpu" else machine["device"]
    return row | {"device": device, "ranks": trial.ranks, "threads": machine["threads"], "torch": torch.__version__}


def peak_flops(device: str, precision: str) -> float | None:
    words = f" {device.replace('-', ' ')} "
    known = (1e12 * peak for name, peak in _PEAK_TERAFLOPS.items() if f" {name} " in words and "Laptop" not in words)
    return next(known, None) if precision in ("bf16", "fp16") else None


def _sharing(step: Timing | None, alone: Timing | None) -> dict[str, Any]:
    """`alone` is the step when no rank waits for another. A rank is the slowest only if it is so in every window."""
    names = "communication_ms", "communication_spread", "scaling_efficiency", "slowest_rank", "slowest_rank_ms"
    if not (step and alone):
        return dict.fromkeys(names)
    medians = list(map(statistics.median, alone.by_rank))
    slowest = medians.index(max(medians))
    others = [max(times) for rank, times in enumerate(alone.by_rank) if rank != slowest]
    is_clear = alone.windows >= MIN_WINDOWS and min(alone.by_rank[slowest]) > max(others)
    behind = (slowest, 1000 * (medians[slowest] - min(medians))) if is_clear else (None, None)
    efficiency = min(1, statistics.median_low(medians) / step.seconds)
    figures = 1000 * max(0, step.seconds - alone.seconds), alone.spread, efficiency, *behind
    return dict(zip(names, figures, strict=True))
