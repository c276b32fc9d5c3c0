"""Refusing initial weights that leave part of a model as it was drawn."""

from typing import Any

from torch import nn

from trainer.core.errors import UsageError
from trainer.run.weights import WeightsReport


def refuse_partial_weights(model: nn.Module, report: WeightsReport) -> None:
    """Only the head may be left unfilled. BatchNorm's counter, which older files lack, changes no output."""
    head = _keys_of_head(model)
    keys = [key for key in (*report.missing, *report.misshapen) if key.rpartition(".")[2] != "num_batches_tracked"]
    if unfilled := [key for key in keys if key not in head]:
        raise UsageError(
            f"--initial-checkpoint leaves {len(unfilled)} tensor(s) outside the head unfilled: "
            f"{', '.join(unfilled[:6])}{', ...' if unfilled[6:] else ''}. {report}\n"
            "Check the model, --initial-weights and --initial-prefix. If that is intended, add --partial-weights."
        )


def _keys_of_head(model: Any) -> set[str]:
    """The head that a model of timm or transformers declares, or else the last layer that has parameters."""
    if hasattr(model, "get_classifier"):
        declared = model.get_classifier()
        layers = set(nn.ModuleList([declared] if isinstance(declared, nn.Module) else declared).modules())
    elif hasattr(model, "base_model_prefix"):
        pretrained = model.get_base_model() if hasattr(model, "get_base_model") else model  # inside peft's wrapper
        layers = set(pretrained.modules()) - set(pretrained.base_model.modules())
    else:
        layers = set([layer for layer in model.modules() if list(layer.parameters(recurse=False))][-1:])
    paths = {path for path, layer in model.named_modules(remove_duplicate=False) if layer in layers}
    return {key for key in model.state_dict() if key.rpartition(".")[0] in paths}
