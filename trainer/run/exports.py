"""Writing an export. It is kept only if it gives the run's tensors and outputs when it is loaded as users load it."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from safetensors import SafetensorError
from torch import Tensor, nn

from trainer.core.distributed import on_main
from trainer.core.errors import TrainerError, UsageError
from trainer.core.files import to_json, writing
from trainer.core.ownership import new_folder, replace_text
from trainer.core.seeding import CPU, keep_generators
from trainer.core.stores import absolute, write_folder
from trainer.run.manifest import read_info, write_info
from trainer.run.private_paths import remember_paths, without_paths
from trainer.run.saved import Saved, find_saved
from trainer.run.tensors import Snapshot, load_nested

TOLERANCE = 1e-3
"""For outputs, which another library may round in its own way. Tensors must be equal."""
_EXPORT_FOLDER = "The folder for the export"
_EXPORTED_KEYS = "task", "settings", "data", "step", "progress", "models", "averaged"
Models = Mapping[str, nn.Module]


class NotTheRunError(UsageError):
    """What was written cannot be loaded, or gives something other than the run does."""

    def __str__(self) -> str:
        reader, cause, remedy = self.args
        return f"The export is not kept, because {reader} does not rebuild the run's model from it: {cause}\n{remedy}"


class Comparison(NamedTuple):
    name: str
    of_run: Any
    of_export: Any
    """None if the export lacks it."""
    tolerance: float = 0.0
    """Relative to a value's own size and the usual size in its tensor."""


class Export(ABC):
    """One format in which a model goes out."""

    reader: str
    """What users load it with."""
    remedy = "All that decides a model's outputs must be in its state dict, or be set when it is built."
    saved: Saved | None = None
    """The run that the export's state.json describes, if it has one."""

    @abstractmethod
    def write(self, folder: Path) -> None: ...

    @abstractmethod
    def read_back(self, folder: Path) -> Iterator[Comparison]:
        """Load the folder with the `reader`, and yield all that must be as it is in the run."""

    @abstractmethod
    def how_to_load(self, place: str) -> str: ...


def write_export(accelerator: Accelerator, folder: str | os.PathLike[str], *formats: Export) -> str:
    """Write a new folder in the first of the formats that holds the run. Returns what to tell the user.

    Every rank must call it.
    """
    place = absolute(folder, _EXPORT_FOLDER)

    def write_on_main() -> str:
        notes = [f"Wrote {place}."]
        for export in formats:
            try:
                write_folder(place, _EXPORT_FOLDER, partial(_write_and_check, export))
                break
            except NotTheRunError as error:
                if export is formats[-1]:
                    raise
                notes.append(f"{export.reader} does not rebuild this model as the task has it: {error.args[1]}")
        return " ".join([*notes, export.how_to_load(place)])

    return on_main(accelerator, write_on_main)


def _write_and_check(export: Export, folder: Path) -> None:
    with writing(folder), new_folder(folder) as draft, keep_generators(CPU), torch.no_grad():
        if not draft:
            raise UsageError(f"{folder} is not empty. Give another folder, or remove it.")
        try:
            export.write(draft)
        except SafetensorError as error:
            raise UsageError(f"{folder} cannot be written: {error}.") from error
        try:
            cause = next(filter(None, map(difference, export.read_back(draft))), None)
        except Exception as error:  # The libraries, and a user's own models, raise many kinds of exception.
            text = str(error) if isinstance(error, TrainerError) else f"{type(error).__name__}: {error}"
            cause = " ".join(text.replace(str(draft), str(folder)).split())[:400]
            raise NotTheRunError(export.reader, cause, export.remedy) from error
        if cause:
            raise NotTheRunError(export.reader, cause, export.remedy)
        if export.saved:
            remember_paths(read_info(draft), _exported_parts(export.saved))


def difference(comparison: Comparison) -> str | None:
    """A sentence on how the two differ, or None if they do not."""
    name, expected, actual, tolerance = comparison
    if not isinstance(expected, Tensor) or not isinstance(actual, Tensor):
        if Snapshot(name, expected, copy=False).matches(actual):
            return None
        return f"it lacks {name}." if actual is None else f"{name} is {actual!s:.80}, and {expected!s:.80} in the run."
    if expected.shape != actual.shape:
        return f"{name} has shape {tuple(actual.shape)}, and {tuple(expected.shape)} in the run."
    dtype = torch.promote_types(expected.dtype, actual.dtype)
    expected, actual = (each.cpu().to_dense().to(dtype) for each in (expected, actual))
    if torch.equal(expected, actual):
        return None
    expected, actual = (each.to(torch.promote_types(dtype, torch.float32)) for each in (expected, actual))
    usual = float(expected.nan_to_num(0, 0, 0).abs().mean())
    if torch.allclose(actual, expected, rtol=tolerance, atol=tolerance * usual, equal_nan=True):
        return None
    return f"{name} differs from the run's by up to {float((actual - expected).abs().max()):.3g}."


def compare_states(of_run: Mapping[str, Any], of_export: Mapping[str, Any]) -> Iterator[Comparison]:
    for key in dict.fromkeys([*of_run, *of_export]):
        yield Comparison(key, of_run.get(key), of_export.get(key))


def exported_info(saved: Saved, files: Mapping[str, str]) -> dict[str, Any]:
    """An export's state.json. `files` has the stem of each model's file."""
    info = without_paths(_exported_parts(saved))
    if "classes" in info["data"]:  # A class may be named like a path, as Open Images' /m/01g317 is.
        info["data"]["classes"] = saved.info["data"]["classes"]
    return info | {"weights": saved.weights, "exported": files}


def _exported_parts(saved: Saved) -> dict[str, Any]:
    return {key: saved.info[key] for key in _EXPORTED_KEYS if key in saved.info}


@dataclass
class ModelsExport(Export):
    """A safetensors file for each of a task's models, which the task's `load` reads."""

    models: Models
    saved: Saved = field()  # Otherwise the base's None would be its default.
    load_again: Callable[[Saved], Models] | None
    """Builds new models as `load` does. Without it, they cannot be built again, and the files' tensors are compared."""

    reader = "load"

    def write(self, folder: Path) -> None:
        first, *others = self.models
        files = {first: "model"} | {name: f"{name}_2" if name == "model" else name for name in others}
        for name, model in self.models.items():
            Snapshot(name, model.state_dict()).write(folder / f"{files[name]}.safetensors")
        write_info(folder, exported_info(self.saved, files))
        replace_text(folder / "config.json", to_json(self.describe(), indent=2))

    def describe(self) -> dict[str, Any]:
        """The content of config.json."""
        return {"class": type(self.model).__name__, "layers": str(self.model).splitlines()}

    def read_back(self, folder: Path) -> Iterator[Comparison]:
        exported = find_saved(folder)
        loaded = self.load_again(exported) if self.load_again else {}
        for name, model in self.models.items():
            file = folder / f"{exported.files[name]}.safetensors"
            yield from compare_states(model.state_dict(), loaded[name].state_dict() if loaded else load_nested(file))
        if loaded:
            yield from self.compare_outputs(next(iter(loaded.values())))

    def compare_outputs(self, loaded: nn.Module) -> Iterator[Comparison]:
        """For a format that knows what the first model takes."""
        yield from ()

    def how_to_load(self, place: str) -> str:
        task = self.saved.info["task"].rpartition(":")[2]
        return (
            f"Use {task}.load(DIR).model, with model= if you passed one to the Trainer; or build the layers that "
            "config.json lists, and load model.safetensors into them."
        )

    @property
    def model(self) -> nn.Module:
        return next(iter(self.models.values()))
