"""`trainer bench`: which trials to run, and how to show them."""

import itertools
import math
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch

from trainer.cli.arguments import resolve_task
from trainer.cli.bench.trial import Plan, Trial, run_trial
from trainer.core.console import as_text, emit
from trainer.core.devices import fastest_precision
from trainer.core.errors import UsageError
from trainer.core.files import to_json
from trainer.core.layout import count_micro_batches
from trainer.core.ownership import Outputs
from trainer.launch.accelerator import cores_per_rank
from trainer.launch.lifetime import is_main_rank
from trainer.run.provenance import describe_machine
from trainer.run.resuming import DEFAULT_TASK
from trainer.settings.base import values_to_rebuild
from trainer.settings.flags import Parser, combine, split_recipe
from trainer.tasks.vision.sources.packs import is_pack
from trainer.trainer import Trainer

_ABOUT = (
    "Time the loader alone, the step alone and both together. A flag that takes one value may be given several, as in "
    "--model resnet18 resnet50 --precision fp32,bf16, and each combination is a row. With no --data, images are "
    "synthetic. --steps is the number of steps to time, in place of --seconds."
)
_PATH_SETTINGS = ("data", "output", "stage", "initial_checkpoint")  # A comma in these is part of the path.
_SIZES_TRIED = 4
_SMALLEST_SIZE = 4
_MODES = {"loader": "loader alone", "step": "step alone", "together": "both together"}
_ROW_SETTINGS = ("img_size", "batch_size", "precision", "compile", "channels_last", "workers")
_BOTTLENECK_SHARE = 0.15  # The loader or communication limits a run if it takes more than this share of the time.
_MIN_SPEEDUP = 1.1  # A smaller gain may be noise.


def main(arguments: Sequence[str]) -> None:
    recipe, flags = split_recipe(arguments)
    task = resolve_task(recipe.get("task", DEFAULT_TASK))
    parser = Parser("trainer bench", "[RECIPE] [flags]", _ABOUT)
    parser.add_argument("--json", action="store_true", help="write only JSON, a list of rows, to standard output")
    parser.add_argument("--seconds", metavar="X", type=float, default=3.0, help="about how long each measurement takes")
    parser.add_argument(
        "--profile", metavar="FILE", type=Path, nargs="?", const=Path("trace.json"), help="write a trace of three steps"
    )
    parser.add_settings(task.Config, several=True)
    given = parser.parse(flags)
    as_json, seconds, profile = (given.pop(name) for name in ("json", "seconds", "profile"))
    if not 0 < seconds < math.inf or (profile and not profile.parent.is_dir()):
        raise UsageError("--seconds must be above 0, and --profile a file in a folder that exists.")
    columns = given.get("label_column")
    if isinstance(columns, list) and given.get("target", recipe.get("target", "class")) == "class":
        given["label_column"] = tuple(columns)  # One class has one column, so these are to be compared.
    choices = {name: _choices(name, value) for name, value in given.items()}
    swept = {name: values for name, values in choices.items() if len(values) > 1}
    combinations = [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]
    configs = [combine(task.Config, recipe, each) for each in combinations]  # All are checked before any is run.
    traces = [
        profile.with_stem(f"{profile.stem}-{n}") if profile and swept else profile for n in range(1, len(configs) + 1)
    ]
    for trace in filter(None, traces):
        Outputs(trace.parent).check(trace.name)

    results = []
    with redirect_stdout(sys.stderr):
        for number, (config, trace) in enumerate(zip(configs, traces, strict=True), 1):
            _print_status(f"Timing {number} of {len(configs)}")
            plan = Plan(seconds, config.steps if "steps" in given else None, profile=trace)
            trial = run_trial(task, values_to_rebuild(config), plan)
            results.append((trial, as_row(trial, swept)))
        for trial, row in results:
            others = swept.keys() - {"micro_batch_size"}
            alike = [each for _, each in results if all(each[name] == row[name] for name in others)]
            rates = {each["micro_batch_size"]: each["step_samples_per_second"] for each in alike}
            if not swept:
                rates = _try_sizes(task, trial, Plan(seconds / 2, plan.steps, step_only=True), rates)
            row |= {"fastest_micro_batch_size": _fastest_size(rates) if not swept or len(alike) > 1 else None}
            row |= {"verdict": describe_bottleneck(row, trial.device, rates)}
    rows = [row for _, row in results]
    if is_main_rank():
        if as_json:
            emit(to_json(rows, indent=2))
        else:
            emit(_as_table(rows, swept) if swept else _as_detailed_text(rows[0], rates))
        _print_status(f"Wrote {profile}{' and so on, numbered by row' if swept else ''}." if profile else "")


def _choices(name: str, value: Any) -> list[Any]:
    if not isinstance(value, tuple):
        return [value]
    return [part for word in value for part in ([word] if name in _PATH_SETTINGS else word.split(","))] or [True]


def _try_sizes(task: type[Trainer], trial: Trial, plan: Plan, known: dict[int, Any]) -> dict[int, float | None]:
    """Time ever smaller micro-batches, halving a rank's share of the batch until a few sizes have fitted in memory."""
    rates = dict(known)
    batch = trial.settings["batch_size"]
    size = math.ceil(batch / trial.ranks)
    fitted = 0
    while fitted < _SIZES_TRIED and size >= (_SMALLEST_SIZE if any(rates.values()) else 1):
        if size not in rates:
            _print_status(f"Timing micro-batches of {size}")
            try:
                other = run_trial(task, trial.settings | {"micro_batch_size": size, "grad_accum_steps": None}, plan)
            except UsageError:  # The task does not take that size, as when it gathers the batch.
                break
            rates[size] = None if other.out_of_memory else batch / other.timings["step"].seconds
        fitted += bool(rates[size])
        size = size // 2 if size < 3 else math.ceil(size / 2)
    return dict(sorted(rates.items(), reverse=True))


def _hardware(row: dict[str, Any]) -> str:
    data = " The images are synthetic: they are augmented, but not read or decoded." * (row["data"] == "synthetic")
    return f"{row['ranks']} × {row['device']}, {row['threads']} thread(s) each, torch {row['torch']}.{data}"


def _as_detailed_text(row: dict[str, Any], rates: dict[int, float | None]) -> str:
    size = f" at {row['img_size']} px" if row["img_size"] else ""
    batch = f"batch {row['batch_size']} in micro-batches of {row['micro_batch_size']}"
    lines = [_hardware(row), f"{row['model']}{size}, {row['precision']}, {batch}, {row['workers']} worker(s).", ""]
    if row["status"] == "ok":
        modes = [
            {"": words, "samples/s": row[f"{mode}_samples_per_second"], "ms/step": row[f"{mode}_ms"]}
            | {"spread": f"{row[f'{mode}_spread']:6.0%}"}
            for mode, words in _MODES.items()
        ]
        lines += [as_text(modes), ""]
        if row["peak_memory_bytes"]:
            lines.append(f"Peak memory    {row['peak_memory_bytes'] / 2**30:.2f} GiB a rank")
        if row["flops_per_second"]:
            lines.append(f"Achieved       {row['flops_per_second'] / 1e9:,.1f} GFLOP/s")
        if row["communication_ms"] is not None:
            lines.append(f"Communication  {row['communication_ms']:,.1f} ms a step")
    tried = ", ".join(f"{size}: {f'{rate:,.0f}' if rate else 'out of memory'}" for size, rate in rates.items())
    lines.append(
        f"Micro-batch    {row['fastest_micro_batch_size'] or 'none'} is the fastest that fits (samples/s at {tried})"
    )
    return "\n".join([*lines, "", row["verdict"]])


def _as_table(rows: list[dict[str, Any]], swept: dict[str, Any]) -> str:
    def brief(row: dict[str, Any]) -> dict[str, Any]:
        columns = {mode: row[f"{mode}_samples_per_second"] for mode in _MODES}
        columns["spread %"] = row["together_spread"] and round(100 * row["together_spread"])
        columns["GiB"] = row["peak_memory_bytes"] and row["peak_memory_bytes"] / 2**30
        columns["GFLOP/s"] = row["flops_per_second"] and row["flops_per_second"] / 1e9
        columns |= {"comm ms": row["communication_ms"]} if row["ranks"] > 1 else {}
        is_fastest = row["status"] == "ok" and row["micro_batch_size"] == row["fastest_micro_batch_size"]
        columns["status"] = "fastest size" if is_fastest else row["status"]
        return {name: row[name] for name in swept} | columns

    best = max(rows, key=lambda row: row["together_samples_per_second"] or 0)
    which = ", ".join(f"{name} {best[name]}" for name in swept)
    ending = f"The fastest row has {which}. {best['verdict']}" if best["status"] == "ok" else best["verdict"]
    table = as_text(list(map(brief, rows)))
    return "\n".join([_hardware(best), "Rates are in samples a second.", "", table, "", ending])


def _print_status(line: str) -> None:
    if line and is_main_rank():
        emit(line, as_error=True)


def as_row(trial: Trial, swept: Mapping[str, Any]) -> dict[str, Any]:
    """Every row has the same keys. What was not measured is None."""
    settings, timings = trial.settings, trial.timings
    machine = describe_machine(trial.device)
    row = {
        "model": settings.get("model") or trial.model,
        "data": "synthetic" if trial.synthetic else settings.get("data"),
    }
    row |= {name: settings.get(name) for name in (*_ROW_SETTINGS, *swept) if name not in row}
    if sides := settings.get("train_img_size"):
        row["img_size"] = sides[0]
    batch_size = settings["batch_size"]
    count = count_micro_batches(batch_size, settings["micro_batch_size"], settings["grad_accum_steps"], trial.ranks)
    row["micro_batch_size"] = math.ceil(batch_size / (trial.micro_batches or count))
    row["status"] = "out of memory" if trial.out_of_memory else "ok"
    for mode in _MODES:
        timing = timings.get(mode)
        row[f"{mode}_samples_per_second"] = timing and trial.samples.get(mode, batch_size) / timing.seconds
        row[f"{mode}_ms"] = timing and 1000 * timing.seconds
        row[f"{mode}_spread"] = timing and timing.spread
    row["peak_memory_bytes"] = trial.peak_memory
    row["flops_per_second"] = trial.flops / timings["together"].seconds if trial.flops else None
    unsynced = timings.get("unsynced")
    row["communication_ms"] = unsynced and 1000 * max(0.0, timings["step"].seconds - unsynced.seconds)
    device = machine["cpu"] if trial.device.type == "cpu" else machine["device"]
    return row | {"device": device, "ranks": trial.ranks, "threads": machine["threads"], "torch": torch.__version__}


def describe_bottleneck(row: Mapping[str, Any], device: torch.device, step_rates: Mapping[int, float | None]) -> str:
    """Say what limits the run. `step_rates` maps each micro-batch size tried to its rate, or None if out of memory."""
    best = _fastest_size(step_rates)
    if row["status"] != "ok":
        advice = f"--micro-batch-size {best}" if best else "a smaller --micro-batch-size"
        return f"Memory limits this run: try {advice}."
    waiting = 1 - row["step_ms"] / row["together_ms"]
    if min(waiting, row["loader_ms"] / row["together_ms"]) > _BOTTLENECK_SHARE:
        return f"The loader limits this run, adding {waiting:.0%} of its time: try {_loader_advice(row, device)}."
    if (share := (row["communication_ms"] or 0) / row["step_ms"]) > _BOTTLENECK_SHARE:
        return f"Communication limits this run, at {share:.0%} of a step: try a larger --batch-size."
    if row["precision"] in ("fp32", "fp64") and fastest_precision(device) != row["precision"]:
        advice = f"--precision {fastest_precision(device)}"
    elif best and (step_rates[best] or 0) > _MIN_SPEEDUP * row["step_samples_per_second"]:
        advice = f"--micro-batch-size {best}"
    elif row["img_size"] and not row["channels_last"]:
        advice = "--channels-last"
    elif not row["compile"] and (device.type == "cuda" or not row["img_size"]):
        advice = "--compile"
    else:
        advice = "a smaller --train-img-size early in the run" if row["img_size"] else "a larger --batch-size"
    return f"The model's step limits this run: try {advice}."


def _fastest_size(step_rates: Mapping[int, float | None]) -> int | None:
    rates = {size: rate for size, rate in step_rates.items() if rate}
    return max(rates, key=lambda size: rates[size], default=None)


def _loader_advice(row: Mapping[str, Any], device: torch.device) -> str:
    idle = cores_per_rank() - (row["threads"] if device.type == "cpu" else 1)
    if row["workers"] < idle:
        return f"--workers {idle}"
    if row["img_size"] and (folder := Path(row["data"] or "synthetic")).is_dir() and not is_pack(folder):
        return "--data with a pack from `trainer pack`"
    return f"--workers {2 * row['workers'] or 1}, with more cores"
