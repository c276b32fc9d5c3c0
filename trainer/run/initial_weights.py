"""Refusing initial weights that leave part of a model as it was drawn."""

import hashlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from trainer.core.containers import sums_of_bits
from trainer.core.errors import UsageError
from trainer.core.shards import is_sharded, mesh_of, own_part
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


def checksum_of_weights(models: Iterable[nn.Module]) -> str:
    """Of the parameters and buffers, whatever their layout and however they are sharded. Every rank must call it."""
    tensors = [each for model in models for each in (*model.parameters(), *model.buffers()) if not each.is_meta]
    tensors = [each for each in tensors if is_sharded(each) or type(each) in (torch.Tensor, nn.Parameter)]
    sums = sums_of_bits([own_part(each) for each in tensors if not each.is_quantized])
    if mesh := mesh_of(tensors):
        by_rank: list[Any] = [None] * mesh.size(mesh.ndim - 1)
        torch.distributed.all_gather_object(by_rank, sums, mesh.get_group(mesh.ndim - 1))
        sums = [sum(parts) if is_sharded(each) else parts[0] for each, *parts in zip(tensors, *by_rank, strict=True)]
    return hashlib.sha256(repr([each % 2**32 for each in sums]).encode()).hexdigest()[:16]
