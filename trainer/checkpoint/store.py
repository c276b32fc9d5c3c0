"""A folder of checkpoints, each whole or absent."""

import json
import os
import re
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import send_to_device
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.checkpoint.tensors import load_nest, save_nest
from trainer.distributed import on_main
from trainer.errors import UsageError
from trainer.files import flush_to_disk, replace_text, to_json

FORMAT_VERSION = 1
_UNFINISHED = ".unfinished-"


class Checkpoints:
    """Saves named objects under `folder/step-N/`, a safetensors file each, beside a `state.json`.

    An object is a model (bare or prepared), an optimizer, anything else with `state_dict` and
    `load_state_dict`, or a dict of tensors and plain values. Every rank calls every method; the main
    rank writes.
    """

    def __init__(self, accelerator: Accelerator, folder: str | os.PathLike[str]) -> None:
        self._accelerator, self.folder = accelerator, Path(folder)

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"

    def latest(self) -> Path | None:
        """The newest checkpoint, if there is one."""
        steps = on_main(self._accelerator, self._steps)
        return self.path(steps[-1]) if steps else None

    def save(self, step: int, objects: Mapping[str, Any], info: Mapping[str, Any] | None = None) -> Path:
        """Save the objects, and `info` as JSON."""
        states = {name: item if isinstance(item, dict) else _bare(item).state_dict() for name, item in objects.items()}

        def write() -> None:
            final = self.path(step)
            if final.exists():
                raise UsageError(f"{final} exists already. Load it and go on from there, or save to another folder.")
            with _writing(final):
                for leftover in self.folder.glob(f"{_UNFINISHED}*"):
                    shutil.rmtree(leftover)
                draft = self.folder / f"{_UNFINISHED}{step}"
                draft.mkdir(parents=True)
                for name, state in states.items():
                    save_nest(draft / f"{name}.safetensors", state)
                    flush_to_disk(draft / f"{name}.safetensors")
                _write_info(draft, step, info or {})
                flush_to_disk(draft)
                draft.rename(final)
                flush_to_disk(self.folder)

        on_main(self._accelerator, write)
        return self.path(step)

    def replace_info(self, step: int, info: Mapping[str, Any]) -> None:
        """Change what `state.json` says, as when a step is evaluated after it was saved."""

        def write() -> None:
            with _writing(self.path(step)):
                _write_info(self.path(step), step, info)

        on_main(self._accelerator, write)

    def load(self, checkpoint: str | os.PathLike[str], objects: Mapping[str, Any]) -> dict[str, Any]:
        """Restore the objects in place, and return `info` with the "step"."""
        info = read_info(Path(checkpoint))
        for name, item in objects.items():
            file = Path(checkpoint) / f"{name}.safetensors"
            try:
                state = load_nest(file)
            except (OSError, SafetensorError) as error:
                raise UsageError(
                    f"{file} cannot be read ({error}). If it is damaged, remove its folder to use an earlier one."
                ) from error
            try:
                _restore(_bare(item), state, self._accelerator.device)
            except (RuntimeError, ValueError) as error:
                raise UsageError(f"{file} does not fit the {name} that was built: {error}") from error
        return info

    def prune(self, keep: int, spare: Collection[int] = ()) -> None:
        """Remove all but the `keep` newest checkpoints and those of the steps in `spare`. 0 keeps all."""

        def remove() -> None:
            for step in set(self._steps()[:-keep]) - set(spare):
                # Renamed first, so that a kill leaves no part of it under a checkpoint's name.
                shutil.rmtree(self.path(step).rename(self.folder / f"{_UNFINISHED}old-{step}"))

        on_main(self._accelerator, remove)

    def _steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d{8,})", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)


def read_info(checkpoint: Path) -> dict[str, Any]:
    try:
        info = json.loads((checkpoint / "state.json").read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise UsageError(f"{checkpoint} is not a readable checkpoint: {error}") from error
    if info.get("format_version") != FORMAT_VERSION:
        raise UsageError(
            f"{checkpoint} has format version {info.get('format_version')}, and this release reads version "
            f"{FORMAT_VERSION}. Upgrade accel-trainer."
        )
    return info


def _write_info(checkpoint: Path, step: int, info: Mapping[str, Any]) -> None:
    replace_text(checkpoint / "state.json", to_json({**info, "format_version": FORMAT_VERSION, "step": step}, indent=2))


@contextmanager
def _writing(checkpoint: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise UsageError(f"{checkpoint} could not be written: {error}. Earlier checkpoints are whole.") from error


def _bare(item: Any) -> Any:
    """Without wrappers' prefixes in its keys. `unwrap_model` would alter the live wrapper."""
    if isinstance(item, nn.parallel.DistributedDataParallel):
        return _bare(item.module)
    if isinstance(item, AcceleratedOptimizer):
        return item.optimizer
    return _bare(item._orig_mod) if isinstance(item, nn.Module) and hasattr(item, "_orig_mod") else item


def _restore(item: Any, state: Any, device: torch.device) -> None:
    if isinstance(item, dict):
        item.clear()
        item.update(send_to_device(state, device))
        return
    item.load_state_dict(state)
    if not isinstance(item, Optimizer):
        return
    # Fused optimizers assume that state has the parameter's strides, and `load_state_dict` has also cast
    # it to the parameter's dtype.
    parameters = [parameter for group in item.param_groups for parameter in group["params"]]
    numbers = [number for group in state["param_groups"] for number in group["params"]]
    for parameter, number in zip(parameters, numbers, strict=True):
        for key, saved in state["state"].get(number, {}).items():
            live = item.state[parameter].get(key)
            if isinstance(saved, Tensor) and isinstance(live, Tensor):
                like = parameter if saved.ndim and saved.shape == parameter.shape else live
                item.state[parameter][key] = torch.empty_like(like, dtype=saved.dtype).copy_(saved)
