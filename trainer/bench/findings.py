"""From a trial's measurements to a flat row, and to a sentence about what limits it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from trainer.bench.trial import Trial
from trainer.data.packs.format import is_pack
from trainer.hardware.precision import fastest_precision
from trainer.launch.accelerator import cores_per_rank
from trainer.run.provenance import describe_machine

WAYS = {"loader": "loader alone", "step": "step alone", "together": "both together"}
_SHOWN = ("img_size", "batch_size", "precision", "compile", "channels_last", "workers")
_MATTERS, _BEYOND_NOISE = 0.15, 1.1


def as_row(trial: Trial, swept: Mapping[str, Any], micro_batch_size: int) -> dict[str, Any]:
    """Every row has the same keys. What was not measured is None."""
    settings, timings, machine = trial.settings, trial.timings, describe_machine(trial.device)
    row = {
        "model": settings.get("model") or trial.model,
        "data": "synthetic" if trial.synthetic else settings.get("data"),
    }
    row |= {name: settings.get(name) for name in (*_SHOWN, *swept) if name not in row}
    if sides := settings.get("train_img_size"):
        row["img_size"] = sides[0]
    row |= {"micro_batch_size": micro_batch_size, "status": "out of memory" if trial.out_of_memory else "ok"}
    for way in WAYS:
        timing = timings.get(way)
        row[f"{way}_samples_per_second"] = timing and settings["batch_size"] / timing.seconds
        row[f"{way}_ms"] = timing and 1000 * timing.seconds
        row[f"{way}_spread"] = timing and timing.spread
    row["peak_memory_bytes"] = trial.peak_memory
    row["flops_per_second"] = trial.flops / timings["together"].seconds if trial.flops else None
    unsynced = timings.get("unsynced")
    row["communication_ms"] = unsynced and 1000 * max(0.0, timings["step"].seconds - unsynced.seconds)
    device = machine["cpu"] if trial.device.type == "cpu" else machine["device"]
    return row | {"device": device, "ranks": trial.ranks, "threads": machine["threads"], "torch": torch.__version__}


def verdict(row: Mapping[str, Any], device: torch.device, step_rates: Mapping[int, float | None]) -> str:
    """`step_rates` are those of the micro-batch sizes that were tried, with None for out of memory."""
    best = fastest(step_rates)
    if row["status"] != "ok":
        return (
            f"Memory limits this run: try {f'--micro-batch-size {best}' if best else 'a smaller --micro-batch-size'}."
        )
    waiting = 1 - row["step_ms"] / row["together_ms"]
    if min(waiting, row["loader_ms"] / row["together_ms"]) > _MATTERS:
        return f"The loader limits this run, adding {waiting:.0%} of its time: try {_for_the_loader(row, device)}."
    if (share := (row["communication_ms"] or 0) / row["step_ms"]) > _MATTERS:
        return f"Communication limits this run, at {share:.0%} of a step: try a larger --batch-size."
    if row["precision"] in ("fp32", "fp64") and fastest_precision(device) != row["precision"]:
        advice = f"--precision {fastest_precision(device)}"
    elif best and (step_rates[best] or 0) > _BEYOND_NOISE * row["step_samples_per_second"]:
        advice = f"--micro-batch-size {best}"
    elif row["img_size"] and not row["channels_last"]:
        advice = "--channels-last"
    elif not row["compile"] and (device.type == "cuda" or not row["img_size"]):
        advice = "--compile"
    else:
        advice = "a smaller --train-img-size early in the run" if row["img_size"] else "a larger --batch-size"
    return f"The model's step limits this run: try {advice}."


def fastest(step_rates: Mapping[int, float | None]) -> int | None:
    return max(
        (size for size, rate in step_rates.items() if rate), key=lambda size: step_rates[size] or 0, default=None
    )


def _for_the_loader(row: Mapping[str, Any], device: torch.device) -> str:
    idle = cores_per_rank() - (row["threads"] if device.type == "cpu" else 1)
    if row["workers"] < idle:
        return f"--workers {idle}"
    if row["img_size"] and (folder := Path(row["data"] or "synthetic")).is_dir() and not is_pack(folder):
        return "--data with a pack from `trainer pack`"
    return f"--workers {2 * row['workers'] or 1}, with more cores"
