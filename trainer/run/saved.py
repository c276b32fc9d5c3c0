"""What a run, checkpoint or export folder stands for when it is loaded."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.core.errors import UsageError
from trainer.core.files import local_path
from trainer.core.progress import Progress
from trainer.core.settings.base import overlay, setting_types
from trainer.core.settings.config import DETAILS
from trainer.core.settings.references import is_reference
from trainer.run.checkpoints import newest_sound, step_name
from trainer.run.manifest import MANIFEST, read_info

# Settings that were about the machine or the start of training, and so are not taken over.
_LEFT_BEHIND = {
    *("device", "least_used_gpu", "workers", "compile", "grad_checkpointing", "sync_bn", "sync_bn_group", "stage"),
    *("pretrained", "initial_checkpoint", "initial_weights", "initial_prefix", "fork", "freeze", "unfreeze"),
}


@dataclass
class Saved:
    checkpoint: Path
    weights: str
    info: dict[str, Any]
    progress: Progress
    warnings: list[str]

    @property
    def is_export(self) -> bool:
        return "exported" in self.info

    @property
    def files(self) -> dict[str, str]:
        """For each model by name, the stem of the file that holds the chosen weights."""
        first, *others = self.info["models"]
        own = {first: f"{first}_ema" if self.weights == "ema" else first} | {name: name for name in others}
        return self.info.get("exported", own)

    def config(self, config_class: Any, overrides: dict[str, Any], has_model: bool) -> Any:
        """The run's own settings, precision and preprocessing included, with the overrides."""
        known = setting_types(config_class).keys() - _LEFT_BEHIND
        known -= DETAILS["data"] if "data" in overrides else set()  # The run's columns are those of its own data.
        known -= {"model", "model_kwargs"} if has_model else set()
        stored = own_settings(self.info, has_model or "model" in overrides)
        return config_class(**overlay({name: value for name, value in stored.items() if name in known}, overrides))


def own_settings(info: Mapping[str, Any], has_model: bool) -> dict[str, Any]:
    read_progress(info)
    if is_reference(model := info["settings"].get("model") or "") and not has_model:
        raise UsageError(f"The run's model is your code, which a run never imports by itself. Add --model {model}")
    return info["settings"]


def find_saved(source: str | os.PathLike[str], weights: str | None = None) -> Saved:
    """A checkpoint's model; or a run's best checkpoint (else its last), and the weights that earned it."""
    checkpoint, earned, warnings = local_path(source, "The run"), "model", []
    if not (checkpoint / MANIFEST).exists():
        newest, damaged = newest_sound(checkpoint / "checkpoints")
        if not newest:
            raise UsageError(f"{source} is not a checkpoint, an export, or a run that has saved a checkpoint.")
        checkpoint, warnings = newest, [f"{error} That checkpoint is passed over." for error in damaged.values()]
        for record in list(read_progress(read_info(newest)).best.values())[-1:]:
            if (best := newest.with_name(step_name(record["step"]))).exists():
                checkpoint, earned = best, record["weights"]
            else:
                warnings.append(f"{best} was the best checkpoint, and is gone.")
    info = read_info(checkpoint)
    progress = read_progress(info)
    if weights not in (None, "model", "ema"):
        raise UsageError(f"--weights is {weights}, but must be model or ema.")
    if weights == "ema" and not info["settings"]["model_ema"]:
        raise UsageError(f"{source} was trained without --model-ema, so it has no EMA weights.")
    if weights and info.get("weights", weights) != weights:
        raise UsageError(f"{source} is an export of the {info['weights']} weights, and holds no others.")
    return Saved(checkpoint, weights or info.get("weights", earned), info, progress, warnings)


def read_progress(info: Mapping[str, Any]) -> Progress:
    if "progress" not in info:
        raise UsageError("That checkpoint was not written by a Trainer. Load it with Checkpoints.load.")
    return Progress(**info["progress"])
