"""What a run or checkpoint folder stands for when it is loaded."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.checkpoint.store import read_info
from trainer.config import DETAILS
from trainer.errors import UsageError
from trainer.progress import Progress
from trainer.references import is_reference
from trainer.run import read_progress
from trainer.settings import setting_types

# Settings that were about the machine or the start of training, and so are not taken over.
_LEFT_BEHIND = {"device", "least_used_gpu", "workers", "compile", "sync_bn", "sync_bn_group", "pretrained", "stage"}


@dataclass
class Saved:
    checkpoint: Path
    weights: str
    info: dict[str, Any]
    progress: Progress

    def config(self, config_class: Any, overrides: dict[str, Any], has_model: bool) -> Any:
        """The run's own settings, precision and preprocessing included, with the overrides."""
        known = setting_types(config_class).keys() - _LEFT_BEHIND
        settings = {name: value for name, value in self.info["settings"].items() if name in known}
        if "data" in overrides:  # The run's columns are those of its own data.
            settings = {name: value for name, value in settings.items() if name not in DETAILS["data"]}
        if has_model:
            settings = {name: value for name, value in settings.items() if name not in ("model", "model_kwargs")}
        elif is_reference(settings.get("model") or "") and "model" not in overrides:
            raise UsageError(
                f"The run's model is your code, which a run never imports by itself. Add --model {settings['model']}"
            )
        return config_class(**settings | overrides)


def find_saved(source: Path, weights: str | None = None) -> Saved:
    """A checkpoint's model; or a run's best checkpoint (else its last), and the weights that earned it."""
    checkpoint, earned = source, "model"
    if not (source / "state.json").exists():
        checkpoints = sorted(source.glob("checkpoints/step-*"))
        if not checkpoints:
            raise UsageError(f"{source} is neither a checkpoint nor a run that has saved one.")
        checkpoint = checkpoints[-1]
        for record in read_progress(read_info(checkpoint)).best.values():
            checkpoint, earned = checkpoint.with_name(f"step-{record['step']:08d}"), record["weights"]
    info = read_info(checkpoint)
    progress = read_progress(info)
    if weights not in (None, "model", "ema"):
        raise UsageError(f"--weights is {weights}, but must be model or ema.")
    if weights == "ema" and not info["settings"]["model_ema"]:
        raise UsageError(f"{source} was trained without --model-ema, so it has no EMA weights.")
    return Saved(checkpoint, weights or earned, info, progress)
