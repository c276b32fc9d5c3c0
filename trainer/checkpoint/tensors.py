"""Any nest of tensors and plain values as one safetensors file."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from trainer.errors import UsageError
from trainer.files import flush_to_disk

_NEST = "nest"  # the metadata key of the JSON that says how the tensors and values fit together


class Snapshot:
    """A copy in the host's memory, which stays as it is while training goes on.

    A flat mapping of tensors, such as a model's state, keeps its keys and needs no metadata to be read.
    """

    def __init__(self, name: str, nest: Any, earlier: "Snapshot | None" = None) -> None:
        """It takes over the memory of `earlier`: touching fresh memory costs several times the copy."""
        self._name, self._spare = name, earlier._tensors if earlier else {}
        self._tensors: dict[str, Tensor] = {}
        skeleton = self._encode(nest, "")
        flat = isinstance(nest, Mapping) and list(nest) == list(self._tensors)
        self._metadata, self._spare = None if flat else {_NEST: json.dumps(skeleton)}, {}

    def write(self, path: Path) -> None:
        save_file(self._tensors, path, metadata=self._metadata)
        path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors writes 0600, whatever the umask.
        flush_to_disk(path)

    def _encode(self, value: Any, key: str) -> Any:
        if isinstance(value, Tensor):
            while key in self._tensors or key == "__metadata__":
                key += "'"
            self._tensors[key] = self._copy(value.detach(), self._spare.get(key))
            return {"tensor": key}
        inside = f"{key}/" if key else ""
        if isinstance(value, Mapping):
            return {"dict": [[self._encode(name, key), self._encode(value[name], f"{inside}{name}")] for name in value]}
        if isinstance(value, list | tuple):
            items = [self._encode(item, f"{inside}{place}") for place, item in enumerate(value)]
            return {"tuple": items} if isinstance(value, tuple) else items
        if isinstance(value, torch.dtype):
            return {"dtype": str(value).removeprefix("torch.")}
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        raise UsageError(
            f"{key!r} in {self._name} is a {type(value).__name__}, which cannot be saved without a pickle. "
            "Keep only tensors, numbers, text, lists and dicts there."
        )

    @staticmethod
    def _copy(tensor: Tensor, memory: Tensor | None) -> Tensor:
        """A dense one of its own: safetensors refuses tensors that are tied or channels-last."""
        if memory is None or (memory.shape, memory.dtype) != (tensor.shape, tensor.dtype):
            memory = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        return memory.copy_(tensor)


def load_nest(path: Path) -> Any:
    """What a `Snapshot` was made of, with its tensors on the CPU."""
    with safe_open(path, framework="pt") as file:
        # Without a copy, a tensor would stay mapped to a file that is later deleted.
        tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        skeleton = (file.metadata() or {}).get(_NEST)

    def decode(value: Any) -> Any:
        match value:
            case {"tensor": key}:
                return tensors[key]
            case {"dict": pairs}:
                return {decode(name): decode(item) for name, item in pairs}
            case {"tuple": items}:
                return tuple(map(decode, items))
            case {"dtype": name}:
                return getattr(torch, name)
            case list():
                return list(map(decode, value))
        return value

    return tensors if skeleton is None else decode(json.loads(skeleton))
