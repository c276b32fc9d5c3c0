"""Putting a regression's scale into the weights of an export, and taking it out again when that is loaded."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainer.libraries.torch_internals import forward_hooks
from trainer.tasks.vision.targets import to_own_units

UNITS_IN_HEAD = "target units are in the head"
"""A fact of an export's data: the names of the layers that hold the scale. Release 1.1 wrote true for the last."""
UNITS_IN_BUFFERS = "target units are in buffers"
_BUFFERS = "_target_mean", "_target_std"


@torch.no_grad()
def with_units_in_weights(model: Any, images: Tensor) -> tuple[nn.Module, dict[str, Any]]:
    """A copy whose state dict has all that gives the labels' units, and the facts that say where.

    They go into the layers that give the outputs, so that timm and plain PyTorch need no further step. A model
    that ends in another way keeps them as buffers, and its bare layers then refuse to load the file.
    """
    expected = model(images)
    heads = _possible_heads(model)
    for names in [*([name] for name in reversed(heads)), list(heads)]:  # A distilled model averages two heads.
        folded = copy.deepcopy(model)
        for key in [key for key, hook in forward_hooks(folded).items() if hook is to_own_units]:
            del forward_hooks(folded)[key]
        for head in map(folded.get_submodule, names):
            head.weight.movedim(0, -1).mul_(model._target_std)
            head.bias.mul_(model._target_std).add_(model._target_mean)
        if not isinstance(expected, Tensor):  # Outputs of another form are a task's own, and are not scaled.
            break
        if ((folded(images) - expected).abs() <= 1e-3 * model._target_std + 1e-5 * expected.abs()).all():
            return folded, {UNITS_IN_HEAD: names}
    keep_units_in_state(kept := copy.deepcopy(model))
    return kept, {UNITS_IN_BUFFERS: True}


def keep_units_in_state(model: nn.Module) -> None:
    for name in _BUFFERS:
        model.register_buffer(name, model.get_buffer(name), persistent=True)


@torch.no_grad()
def take_units_out_of_head(model: Any, facts: Mapping[str, Any]) -> None:
    """For a model that applies the scale itself. In bf16, a layer in the labels' units cannot tell 2001 from 2004."""
    heads, folded = _possible_heads(model), facts.get(UNITS_IN_HEAD) or []
    if folded is True:
        folded = [name for name, layer in heads.items() if isinstance(layer, nn.Linear)][-1:]
    for name, head in heads.items():
        if any(f".{each}".endswith(f".{name}") for each in folded):  # --initial-prefix shortens the names.
            head.weight.movedim(0, -1).div_(model._target_std)
            head.bias.sub_(model._target_mean).div_(model._target_std)


def _possible_heads(model: Any) -> dict[str, Any]:
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)}
    return {name: each for name, each in layers.items() if getattr(each.bias, "shape", None) == model._target_std.shape}
