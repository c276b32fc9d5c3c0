"""What limits a run, and the flag that helps. A share counts only as far as it lies beyond the timings' spread."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from trainer.core.devices import fastest_precision
from trainer.launch.accelerator import cores_per_rank

Rates = dict[int, float | None]
"""For each micro-batch size that was tried, its samples a second; or None, if it ran out of memory."""

_BOTTLENECK_SHARE = 0.15
_HOST_SHARE_ON_CPU = 0.5  # There the host never runs ahead, so it always takes some share.
_MIN_SPEEDUP = 1.1
_PACK = "pack.json"


def describe_bottleneck(row: Mapping[str, Any], device: torch.device, rates: Rates, has_spread: bool = True) -> str:
    best = fastest_size(rates)
    if row["status"] != "ok":
        advice = f"--micro-batch-size {best}" if best else "a smaller --micro-batch-size"
        return f"Memory limits this run: try {advice}."
    if not has_spread:
        return "Fewer than 3 steps have no spread, and cannot show what limits this run: time more of them."
    step, together, spread = row["step_ms"], row["together_ms"], row["step_spread"]
    waiting = 1 - step / together
    may_wait = row["loader_ms"] * (1 + row["loader_spread"] / 2) / together > _BOTTLENECK_SHARE
    communication, lag = ((row[name] or 0) / step for name in ("communication_ms", "slowest_rank_ms"))
    host = (row["host_ms"] or 0) / step
    # Each has a share, the doubt in it, the share from which it limits the run, and what is then said.
    suspects = [
        (
            waiting if may_wait else -1,
            (spread * step / together + row["together_spread"]) / 2,
            _BOTTLENECK_SHARE,
            f"The loader limits this run, adding {waiting:.0%} of its time: try {_loader_advice(row, device)}.",
        ),
        (
            lag or -1,
            0,
            _BOTTLENECK_SHARE,
            f"Rank {row['slowest_rank']} limits this run, as the others wait {lag:.0%} of a step for it: look at its "
            "device, and choose a --micro-batch-size that gives every rank as many micro-batches.",
        ),
        (
            communication if row["ranks"] > 1 else -1,
            (spread + (row["communication_spread"] or 0) * (1 - communication)) / 2,
            _BOTTLENECK_SHARE,
            f"Communication limits this run, at {communication:.0%} of a step: try a larger --batch-size.",
        ),
        (
            host or -1,
            0 if device.type == "cpu" else spread / 2 * (1 - host),  # A CPU's is a share of one profile.
            _HOST_SHARE_ON_CPU if device.type == "cpu" else _BOTTLENECK_SHARE,
            f"The host limits this run, as no kernel runs in {host:.0%} of a step: try {_host_advice(row, device)}.",
        ),
    ]
    for share, doubt, limit, verdict in suspects:
        if share - doubt > limit:
            return verdict
    if any(share + doubt > limit for share, doubt, limit, _ in suspects if share > -1):
        widest = max(spread, row["together_spread"], row["communication_spread"] or 0)
        return f"With a spread of {widest:.0%}, it cannot be told what limits this run: time it for more --seconds."
    return f"The model's kernels limit this run: try {_kernel_advice(row, device, rates)}."


def fastest_size(rates: Rates) -> int | None:
    fitting = {size: rate for size, rate in rates.items() if rate}
    return max(fitting, key=fitting.__getitem__, default=None)


def is_clearly_faster(rate: float | None, other: float | None, spread: float) -> bool:
    return (rate or 0) > (other or 0) * max(_MIN_SPEEDUP, 1 + spread)


def _kernel_advice(row: Mapping[str, Any], device: torch.device, rates: Rates) -> str:
    best = fastest_size(rates)
    if row["precision"] in ("fp32", "fp64") and fastest_precision(device) != row["precision"]:
        return f"--precision {fastest_precision(device)}"
    if best and is_clearly_faster(rates[best], row["step_samples_per_second"], row["step_spread"]):
        return f"--micro-batch-size {best}"
    if row["img_size"] and not row["channels_last"]:
        return "--channels-last"
    if not row["compile"] and (device.type == "cuda" or not row["img_size"]):
        return "--compile"
    return "a smaller --train-img-size early in the run" if row["img_size"] else "a larger --batch-size"


def _host_advice(row: Mapping[str, Any], device: torch.device) -> str:
    if row["micro_batch_size"] * row["ranks"] < row["batch_size"]:
        return "a larger --micro-batch-size"
    if device.type == "cuda" and row["compile"] not in ("reduce-overhead", "max-autotune"):
        return "--compile reduce-overhead"
    return "a larger --batch-size"


def _loader_advice(row: Mapping[str, Any], device: torch.device) -> str:
    if row["resident"]:  # Workers have no part in it.
        return "a larger --micro-batch-size"
    idle = cores_per_rank() - (row["threads"] if device.type == "cpu" else 1)
    if row["workers"] < idle:
        return f"--workers {idle}"
    if row["img_size"] and row["data"] and Path(row["data"]).is_dir() and not Path(row["data"], _PACK).exists():
        return "--data with a pack from `trainer pack`"
    return f"--workers {2 * row['workers'] or 1}, with more cores"
