"""`trainer bench`: which trials to run, and how to show them."""

import itertools
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

from trainer.cli.arguments import resolve_task
from trainer.cli.examined import examine_script, names_script, tool_parser
from trainer.core.console import as_text, emit
from trainer.core.files import to_json
from trainer.fit.runtime import overrides
from trainer.launch.command import tune_allocator
from trainer.launch.lifetime import is_main_rank
from trainer.run.resuming import DEFAULT_TASK
from trainer.settings.base import values_to_rebuild
from trainer.settings.flags import Parser, combine, split_recipe
from trainer.tasks.vision.classifier import ImageClassifier
from trainer.tasks.vision.sources.builtin import synthetic_images
from trainer.tools.bench.rows import MODES, measure
from trainer.tools.bench.trial import Plan
from trainer.tools.bench.verdict import Rates, is_clearly_faster
from trainer.tools.subjects import Recipe, Subject
from trainer.trainer import Trainer

_ABOUT = (
    "Time the loader alone, the step alone and both together. A flag that takes one value may be given several, as in "
    "--model resnet18 resnet50 --precision fp32,bf16, and each combination is a row. With no --data, images are "
    "synthetic. --steps is the number of steps to time, in place of --seconds."
)
_PATH_SETTINGS = ("data", "output", "stage", "initial_checkpoint")  # A comma in these is part of the path.


def main(arguments: Sequence[str]) -> None:
    parser = tool_parser("bench", _ABOUT)
    parser.add_argument("--seconds", metavar="X", type=float, default=3.0, help="about how long each measurement takes")
    parser.add_argument(
        "--profile", metavar="FILE", type=Path, nargs="?", const=Path("trace.json"), help="write a trace of three steps"
    )
    swept: dict[str, Any] = {}
    if names_script(arguments):
        (rows, rates), flags = examine_script(parser, arguments, _time_script)
    else:
        rows, rates, flags, swept = _time_recipe(parser, arguments)
    if is_main_rank():
        if flags["json"]:
            emit(to_json(rows, indent=2))
        else:
            emit(_as_table(rows, swept) if swept else _as_detailed_text(rows[0], rates))
        if profile := flags["profile"]:
            _print_status(f"Wrote {profile}{' and so on, numbered by row' if swept else ''}.")


def _time_script(subject: Subject, flags: dict[str, Any]) -> tuple[list[dict[str, Any]], Rates]:
    return measure([subject], Plan(flags["seconds"]), (), [flags["profile"]], _print_status)


def _time_recipe(
    parser: Parser, arguments: Sequence[str]
) -> tuple[list[dict[str, Any]], Rates, dict[str, Any], dict[str, Any]]:
    """Beside what was measured, the command's own flags, and the settings that have several values."""
    recipe, words = split_recipe(arguments)
    reference = recipe.get("task", DEFAULT_TASK)
    task = resolve_task(reference)
    parser.add_settings(task.Config, several=True)
    given = parser.parse(words)
    flags = {name: given.pop(name) for name in ("json", "seconds", "profile")}
    profile = flags["profile"]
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
    without_data: list[bool] = []
    subjects = [Recipe(reference, values_to_rebuild(config), partial(_prepare, without_data)) for config in configs]
    with redirect_stdout(sys.stderr):
        plan = Plan(flags["seconds"], configs[0].steps if "steps" in given else None)
        rows, rates = measure(subjects, plan, swept, traces, _print_status)
    for row in rows if any(without_data) else ():
        row["data"] = row["data"] or "synthetic"
    return rows, rates, flags, swept


def _prepare(without_data: list[bool], task: Trainer) -> None:
    tune_allocator(task.device, task.config.memory_is_short)
    if isinstance(task, ImageClassifier) and not task.config.data and task.train_data is None:
        config = task.config
        task.train_data = synthetic_images(config.img_size, config.in_chans, config.num_classes, config.batch_size)
        without_data.append(not overrides(task, ImageClassifier, "build_loaders"))


def _choices(name: str, value: Any) -> list[Any]:
    if not isinstance(value, tuple):
        return [value]
    return [part for word in value for part in ([word] if name in _PATH_SETTINGS else word.split(","))] or [True]


def _hardware(row: dict[str, Any]) -> str:
    data = " The images are synthetic: they are augmented, but not read or decoded." * (row["data"] == "synthetic")
    return f"{row['ranks']} × {row['device']}, {row['threads']} thread(s) each, torch {row['torch']}.{data}"


def _as_detailed_text(row: dict[str, Any], rates: dict[int, float | None]) -> str:
    size = f" at {row['img_size']} px" if row["img_size"] else ""
    batch = f"batch {row['batch_size']} in micro-batches of {row['micro_batch_size']}"
    loading = "resident data" if row["resident"] else f"{row['workers']} worker(s)"
    lines = [_hardware(row), f"{row['model']}{size}, {row['precision']}, {batch}, {loading}.", ""]
    if row["status"] == "ok":
        modes = [
            {"": words, "samples/s": row[f"{mode}_samples_per_second"], "ms/step": row[f"{mode}_ms"]}
            | {"spread": f"{row[f'{mode}_spread']:6.0%}"}
            for mode, words in MODES.items()
        ]
        lines += [as_text(modes), ""]
        if rate := row.get(f"{row['unit']}_per_second"):
            lines.append(f"Together       {rate:,.0f} {row['unit']}/s")
        if row["peak_memory_bytes"]:
            lines.append(f"Peak memory    {row['peak_memory_bytes'] / 2**30:.2f} GiB a rank")
        if row["device_ms"]:
            lines.append(f"Step alone     {row['device_ms']:,.2f} ms in kernels, and {row['host_ms']:,.2f} on the host")
        if row["flops_per_second"]:
            share = f", {row['share_of_peak_flops']:.0%} of the peak" if row["share_of_peak_flops"] else ""
            lines.append(f"Achieved       {row['flops_per_second'] / 1e9:,.1f} GFLOP/s{share}")
        if row["communication_ms"] is not None:
            slowest = "no rank is clearly the slowest"
            if row["slowest_rank"] is not None:
                slowest = f"rank {row['slowest_rank']} is the slowest, by {row['slowest_rank_ms']:,.1f} ms"
            lines.append(f"Communication  {row['communication_ms']:,.1f} ms a step")
            lines.append(
                f"Scaling        {row['scaling_efficiency']:.0%} of {row['ranks']} ranks that work alone; {slowest}"
            )
    tried = ", ".join(f"{size}: {f'{rate:,.0f}' if rate else 'out of memory'}" for size, rate in rates.items())
    best, second, *_ = *sorted(filter(None, rates.values()), reverse=True), None, None
    fastest = f"{row['fastest_micro_batch_size'] or 'none'} is the fastest that fits"
    if best and not is_clearly_faster(best, second, row["step_spread"] or 0):
        fastest = "no size is clearly the fastest"
    lines.append(f"Micro-batch    {fastest} (samples/s at {tried})")
    return "\n".join([*lines, "", row["verdict"]])


def _as_table(rows: list[dict[str, Any]], swept: dict[str, Any]) -> str:
    def brief(row: dict[str, Any]) -> dict[str, Any]:
        columns = {mode: row[f"{mode}_samples_per_second"] for mode in MODES}
        columns |= {f"{row['unit']}/s": row[f"{row['unit']}_per_second"]} if row["unit"] else {}
        columns["spread %"] = row["together_spread"] and round(100 * row["together_spread"])
        columns["GiB"] = row["peak_memory_bytes"] and row["peak_memory_bytes"] / 2**30
        columns["GFLOP/s"] = row["flops_per_second"] and row["flops_per_second"] / 1e9
        columns |= {"comm ms": row["communication_ms"]} if row["ranks"] > 1 else {}
        is_fastest = row["status"] == "ok" and row["micro_batch_size"] == row["fastest_micro_batch_size"]
        columns["status"] = "fastest size" if is_fastest else row["status"]
        return {name: row[name] for name in swept} | columns

    best = max(rows, key=lambda row: row["together_samples_per_second"] or 0)
    which = ", ".join(f"{name} {best[name]}" for name in swept)
    rate, spread = best["together_samples_per_second"], best["together_spread"] or 0
    others = [(row["together_samples_per_second"], row["together_spread"] or 0) for row in rows if row is not best]
    is_clear = all(is_clearly_faster(rate, other, (spread + its_spread) / 2) for other, its_spread in others)
    lead = f"The fastest row has {which}." if is_clear else f"The row with {which} leads, within the spread or 10%."
    ending = f"{lead} {best['verdict']}" if best["status"] == "ok" else best["verdict"]
    table = as_text(list(map(brief, rows)))
    return "\n".join([_hardware(best), "Rates are in samples a second.", "", table, "", ending])


def _print_status(line: str) -> None:
    if line and is_main_rank():
        emit(line, as_error=True)
