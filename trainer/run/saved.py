"""Choosing the checkpoint, weights and settings to load from a run, checkpoint or export folder."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from trainer.core.errors import UsageError
from trainer.core.files import cache_folder, is_url
from trainer.core.progress import Progress
from trainer.run.checkpoints import newest_intact, restore, step_name
from trainer.run.manifest import MANIFEST, read_info, verify
from trainer.run.private_paths import with_remembered_paths, without_paths
from trainer.run.remote.downloads import download_weights
from trainer.settings.base import details_of, overlay, setting_types, settings_with
from trainer.settings.references import is_reference


@dataclass
class Saved:
    checkpoint: Path
    weights: str
    info: dict[str, Any]
    progress: Progress
    warnings: list[str]
    url: str | None = None
    """What `checkpoint` was downloaded from."""

    @property
    def place(self) -> str:
        """Where the user keeps the checkpoint."""
        return self.url or str(self.checkpoint)

    @property
    def is_export(self) -> bool:
        return "exported" in self.info

    @property
    def label(self) -> str:
        return "EMA" if self.weights == "ema" else "model"

    @property
    def files(self) -> dict[str, str]:
        """For each model by name, the stem of the file that holds the chosen weights."""
        first, *others = self.info["models"]
        own = {first: f"{first}_ema" if self.weights == "ema" else first} | {name: name for name in others}
        return self.info.get("exported", own)

    def config(self, config_class: Any, overrides: dict[str, Any], has_model: bool) -> Any:
        """The run's own settings, precision and preprocessing included, with the overrides."""
        known = setting_types(config_class).keys() - settings_with(config_class, "training_only").keys()
        if "frozen" in self.info:  # The frozen weights must come from where they first did.
            known |= settings_with(config_class, "new_run_only").keys()
        if "data" in overrides:  # The run's columns are those of its own data.
            known -= details_of(config_class, ["data"])
        if has_model:
            known -= {"model", "pretrained", *details_of(config_class, ["model"])}
        stored = stored_settings(self.info, has_model or "model" in overrides)
        return config_class(**overlay({name: value for name, value in stored.items() if name in known}, overrides))

    def settings_to_give(self, config: Any) -> dict[str, Any]:
        """What `load` must be given to make that Config from this export: its paths, and a model of the user's."""
        stored, skipped = self.info["settings"], settings_with(type(config), "training_only")
        return {
            name: value
            for name, value in config.as_dict().items()
            if name not in skipped
            and (stored.get(name) == without_paths(value) != value or (name == "model" and is_reference(value or "")))
        }

    def objects(self, models: Mapping[str, Any], state: dict[str, Any]) -> dict[str, Any]:
        """The models, and a run's `state`, each by the stem of the file to load it from."""
        objects: dict[str, Any] = {self.files.get(name, name): model for name, model in models.items()}
        return objects if self.is_export else objects | {"task.state": state}

    def restore(self, models: Mapping[str, Any], state: dict[str, Any], device: torch.device) -> None:
        """Load the chosen weights. It waits for no other rank."""
        objects = self.objects(models, state)
        verify(self.checkpoint, objects)
        restore(self.checkpoint, objects, device)


def stored_settings(info: Mapping[str, Any], has_model: bool) -> dict[str, Any]:
    read_progress(info)
    if is_reference(model := info["settings"].get("model") or "") and not has_model:
        raise UsageError(f"The run's model is your code, which is never imported automatically. Add --model {model}")
    return info["settings"]


def find_saved(source: str | os.PathLike[str], weights: str | None = None, cache: Path | None = None) -> Saved:
    """Given a checkpoint, choose its model. Given a run, choose its best checkpoint and weights, or else its last.

    What a URL holds is downloaded to `cache`.
    """
    url = best_weights = None
    warnings: list[str] = []
    if is_url(source):
        checkpoint, url, best_weights, warnings = download_weights(source, "The run", cache or cache_folder())
    else:
        checkpoint = Path(source).expanduser()
    if not (checkpoint / MANIFEST).exists():
        newest, damaged = newest_intact(checkpoint / "checkpoints")
        if not newest:
            raise UsageError(f"{source} is not a checkpoint, an export, or a run that has saved a checkpoint.")
        checkpoint = newest
        warnings = [f"{error} That checkpoint is skipped." for error in damaged.values()]
        for record in list(read_progress(read_info(newest)).best.values())[-1:]:
            if (best := newest.with_name(step_name(record["step"]))).exists():
                checkpoint = best
                best_weights = record["weights"]
            else:
                warnings.append(f"{best} was the best checkpoint, and is gone.")
    info = read_info(checkpoint)
    if "exported" in info:
        info = with_remembered_paths(info)
    progress = read_progress(info)
    if weights not in (None, "model", "ema"):
        raise UsageError(f"--weights is {weights}, but must be model or ema.")
    if weights == "ema" and not info["settings"]["model_ema"]:
        raise UsageError(f"{source} was trained without --model-ema, so it has no EMA weights.")
    if weights and info.get("weights", weights) != weights:
        raise UsageError(f"{source} is an export of the {info['weights']} weights, and holds no others.")
    return Saved(checkpoint, weights or info.get("weights", best_weights or "model"), info, progress, warnings, url)


def read_progress(info: Mapping[str, Any]) -> Progress:
    if "progress" not in info:
        raise UsageError("That checkpoint was not written by a Trainer. Load it with Checkpoints.load.")
    return Progress(**info["progress"])
