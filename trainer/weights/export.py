"""A folder of weights for use without this package."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors import SafetensorError
from timm.models._hub import save_config_for_hf
from torch import nn

from trainer.checkpoint.manifest import write_info
from trainer.checkpoint.tensors import Snapshot
from trainer.errors import UsageError
from trainer.files import new_folder, replace_text, to_json, writing
from trainer.run.saved import Saved

_CONFIG = "config.json"
_KEPT = ("task", "settings", "data", "step", "progress", "models")


def write_export(folder: Path, models: Mapping[str, nn.Module], saved: Saved, card: dict[str, Any]) -> str:
    """`card` describes the first model, in the keys of timm's config.json. Returns how to load that one."""
    first, *others = models
    files = {first: "model"} | {name: f"{name}_2" if name == "model" else name for name in others}
    try:
        with writing(folder), new_folder(folder) as draft:
            if not draft:
                raise UsageError(f"{folder} is not empty. Give another folder, or remove it.")
            for name, model in models.items():
                Snapshot(name, model.state_dict()).write(draft / f"{files[name]}.safetensors")
            write_info(draft, {key: saved.info[key] for key in _KEPT} | {"weights": saved.weights, "exported": files})
            if (hindrance := _write_for_timm(draft, models[first], card)) is None:
                return f'Load it with timm.create_model("local-dir:{folder}", pretrained=True).'
            own = {"class": type(models[first]).__name__, **card, "layers": str(models[first]).splitlines()}
            replace_text(draft / _CONFIG, to_json(own, indent=2))
    except SafetensorError as error:
        raise UsageError(f"{folder} cannot be written: {error}.") from error
    task = saved.info["task"].rpartition(":")[2]
    return f"{hindrance}. Use {task}.load(DIR).model, or build the layers that {_CONFIG} lists for model.safetensors."


def _write_for_timm(folder: Path, model: Any, card: dict[str, Any]) -> str | None:
    """Says why not, unless timm then builds this very model from the folder."""
    if "architecture" not in getattr(model, "pretrained_cfg", {}) or "pretrained_cfg" not in card:
        return "The model is not one of timm's"
    channels, side, _ = card["pretrained_cfg"]["input_size"]
    sized = {"img_size": side} if model.pretrained_cfg.get("fixed_input_size") else {}
    try:
        path: Any = folder / _CONFIG  # timm declares a str, and its older releases need a Path.
        save_config_for_hf(model, path, model_args=card["model_args"] | sized | {"in_chans": channels})
        config = json.loads((folder / _CONFIG).read_bytes())
        # What is left of the pretrained model's own would override the run's preprocessing or classes.
        stale = ("test_", "label_", "min_input_size", "pool_size")
        usual = {key: value for key, value in config["pretrained_cfg"].items() if not key.startswith(stale)}
        config |= {"pretrained_cfg": usual | card["pretrained_cfg"], "label_names": card["label_names"]}
        replace_text(folder / _CONFIG, to_json(config, indent=2))
        theirs = timm.create_model(f"local-dir:{folder}", pretrained=True)
        images = torch.randn(2, channels, side, side, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
        with torch.no_grad():
            outputs = [each.cpu().float().eval()(images) for each in (theirs, copy.deepcopy(model))]
        torch.testing.assert_close(*outputs, rtol=1e-3, atol=1e-3)
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        return f"timm does not rebuild this model as the task has it ({str(error).partition(chr(10))[0]})"
    return None
