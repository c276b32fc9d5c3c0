"""Where two runs part: what differs in how they were made, then the first step, and then the first tensor."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.core.containers import named_leaves
from trainer.core.files import METRICS, is_url
from trainer.fit.witness import TOLERANCES
from trainer.reporting.differences import Table, differences_of_runs
from trainer.reporting.history import read_lines
from trainer.reporting.step_record import NO_UPDATE, TAKEN
from trainer.run.manifest import read_info
from trainer.run.remote.downloads import download_weights, newest_info_at
from trainer.run.tensors import load_nested
from trainer.tools.stored import StoredRun

_QUANTITIES = {"loss": "loss", "grad_norm": "gradient norm", "lr": "learning rate"}
_OF_ARITHMETIC = {"device", "compile", "channels_last", "deterministic", "shard", "shard_group", "tf32"}


def diff(runs: list[StoredRun], without_effect: set[str], cache: Path) -> dict[str, Any]:
    """The settings `without_effect` may change when a run is resumed."""
    infos = [newest_info_at(run.place, "The run") for run in runs]
    differences = {"settings": _settings_that_differ(runs, infos)} | differences_of_runs(
        [r.starts for r in runs], infos
    )
    for name in list(differences["settings"]):
        if name in _OF_ARITHMETIC or name in without_effect:
            values = differences["settings"].pop(name)
            differences["arithmetic"] |= {name: values} if name in _OF_ARITHMETIC else {}
    step = _first_step(runs)
    tensor = _first_tensor(runs, step["step"] if step else None, cache)
    causes = [cause for cause, table in differences.items() if table]
    if not (step or tensor):  # Other ranks or versions have made no difference.
        causes = [cause for cause in causes if cause != "arithmetic"]
    elif not set(causes) - {"arithmetic"}:
        # Nothing stored shows an edit to a loss or a hook. Rounding alone begins with a small difference.
        is_small = not step or step["share"] <= TOLERANCES[runs[0].settings.get("precision") or "fp32"]
        is_small |= "compile" in differences["arithmetic"]  # The compiler draws other random numbers.
        if not causes and is_small and any(_is_unrepeatable(run) for run in runs):
            differences["arithmetic"]["kernels"] = ["not deterministic"] * 2
            causes = ["arithmetic"]
        elif not (causes and is_small):
            causes.insert(0, "program")
    return {
        "same": not (causes or step or tensor),
        "first_step": step and step["step"],
        "causes": causes,
        "differences": {cause: table for cause, table in differences.items() if table},
        "step": step,
        "tensor": tensor,
        "steps": [run.summary["step"] for run in runs],
    }


def _settings_that_differ(runs: list[StoredRun], infos: list[dict[str, Any]]) -> Table:
    """A setting that only one release has is at its default in the other."""
    one, other = (run.settings | ({"epochs": None} if run.settings.get("steps") else {}) for run in runs)
    for settings, run, info in zip((one, other), runs, infos, strict=True):
        settings["micro-batches"] = info.get("micro_batches") or run.last_fact("micro_batches")
    names = [name for name in one if name in other and name != "task"]
    return {name: [one[name], other[name]] for name in names if one[name] != other[name]}


def _is_unrepeatable(run: StoredRun) -> bool:
    on_gpu = any(machine["device"] != "cpu" for machine in run.last_fact("hardware") or ())
    return bool(run.settings.get("compile")) or (on_gpu and not run.settings.get("deterministic"))


def _first_step(runs: list[StoredRun]) -> dict[str, Any] | None:
    """Among the steps that both have recorded. Before those, as for a run of release 1.1, the logs are compared."""
    first = max(int(run.rows["step"][0]) if len(run.rows) else 2**32 for run in runs)
    if first > 1 and (logged := _first_logged_step(runs, before=first)):
        return logged
    one, other = (run.rows[run.rows["step"] >= first] for run in runs)
    one, other = one[: len(other)], other[: len(one)]
    columns = {
        "skipping": [rows["flags"] & (TAKEN | NO_UPDATE) for rows in (one, other)],
        **{words: [rows[name] for rows in (one, other)] for name, words in _QUANTITIES.items()},
        "number of updates": [rows["step"] for rows in (one, other)],
    }
    unequal = {words: (a != b) & ((a == a) | (b == b)) for words, (a, b) in columns.items()}
    found = [(int(each.argmax()), words) for words, each in unequal.items() if each.any()]
    if not found:
        return None
    row, words = min(found, key=lambda pair: pair[0])
    step = int(min(one["step"][row], other["step"][row]))
    if one["step"][row] != other["step"][row]:
        return _step(step, "number of updates", [int(np.sum(run.rows["step"] == step)) for run in runs])
    values = [column[row].item() for column in columns[words]]
    return _step(step, words, [each != TAKEN for each in values] if words == "skipping" else values)


def _first_logged_step(runs: list[StoredRun], before: int) -> dict[str, Any] | None:
    """A line is the mean since the line before, so this holds only for as long as both have logged the same steps."""
    for one, other in zip(*(read_lines(run.folder / METRICS) for run in runs), strict=False):
        if one["step"] != other["step"] or one["step"] >= before:
            return None
        for name in (name for name in one if name.startswith("train/") and one[name] != other.get(name, one[name])):
            return _step(one["step"], f"logged {name}", [one[name], other[name]])
    return None


def _step(step: int, quantity: str, values: list[Any]) -> dict[str, Any]:
    one, other = (math.nan if value is None else value for value in values)
    share = abs(one - other) / max(abs(one), abs(other), 1e-2)
    return {"step": step, "quantity": quantity, "values": values, "share": share if math.isfinite(share) else 1}


def _first_tensor(runs: list[StoredRun], step: int | None, cache: Path) -> dict[str, Any] | None:
    """In the first checkpoint that both have from that step on, or else in the last that both have."""
    common = [number for number in runs[0].checkpoints if number in runs[1].checkpoints]
    if not common:
        return None
    number = next((number for number in common if step and number >= step), common[-1])
    places = [run.checkpoints[number] for run in runs]
    folders = [download_weights(each, "The run", cache).path if is_url(each) else Path(each) for each in places]
    for name, one, other in _tensors_in(folders):
        if other is None or (one.shape, one.dtype) != (other.shape, other.dtype):
            return {"step": number, "name": name, "largest_difference": None}
        one, other = one.to_dense(), other.to_dense()
        if not bool(((one == other) | (one.isnan() & other.isnan())).all()):
            wide = torch.complex128 if one.is_complex() else torch.float64
            largest = (one.to(wide) - other.to(wide)).abs().nan_to_num(0, math.inf).max().item()
            return {"step": number, "name": name, "largest_difference": largest}
    return None


def _tensors_in(folders: list[Path]) -> Iterator[tuple[str, Tensor, Tensor | None]]:
    """Those of the models, by their names. Layer 2 comes before layer 10."""
    infos = list(map(read_info, folders))
    for model in (name for name in infos[0]["models"] if name in infos[1]["models"]):
        one, other = (load_nested(folder / f"{model}.safetensors") for folder in folders)
        for key in sorted(
            one, key=lambda key: [part.zfill(9) if part.isdecimal() else part for part in key.split(".")]
        ):
            theirs = dict(named_leaves(other.get(key), ""))
            for path, leaf in named_leaves(one[key], ""):
                if isinstance(leaf, Tensor):
                    yield f"{model}.{key}{path}", leaf, theirs.get(path)
