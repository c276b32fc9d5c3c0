"""Noticing that the ranks no longer hold the same weights and state. Only rank 0's are saved."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn

from trainer.containers import named_leaves
from trainer.distributed import gather_objects

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def first_drifted(accelerator: Accelerator, models: Mapping[str, nn.Module], state: dict[str, Any]) -> str | None:
    """The name of a parameter, or of an entry of `self.state`, that differs between ranks. Every rank must call it."""
    if accelerator.num_processes == 1:
        return None
    values: dict[str, Any] = {path: p for name, model in models.items() for path, p in model.named_parameters(name)}
    values |= dict(named_leaves(state, "self.state"))
    checksums = {name: _checksum(value) for name, value in values.items()}
    on_device = [name for name, value in checksums.items() if isinstance(value, Tensor)]
    if on_device:  # They come to the host in one copy.
        sums = torch.stack([checksums[name].to(accelerator.device) for name in on_device]).tolist()
        checksums |= dict(zip(on_device, sums, strict=True))
    first, *others = gather_objects(accelerator, checksums)
    return next((name for other in others for name in first | other if first.get(name) != other.get(name)), None)


def _checksum(value: Any) -> Any:
    """For a tensor, the sum of its bits as integers, which is exact in any order."""
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if not isinstance(value, Tensor):
        return sorted(map(repr, value)) if isinstance(value, set | frozenset) else repr(value)
    tensor = value.detach()
    if tensor.layout != torch.strided:
        tensor = tensor.coalesce().values() if tensor.is_sparse else tensor.values()
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    bits = tensor.view(_INTEGERS[tensor.element_size()])
    return bits.sum(dtype=torch.int32 if bits.element_size() <= 4 else torch.int64).long()
