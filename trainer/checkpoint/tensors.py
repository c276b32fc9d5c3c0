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

_NEST = "nest"  # the metadata key of the JSON that says how the tensors and values fit together


def save_nest(path: Path, nest: Any) -> None:
    """A flat mapping of tensors, such as a model's state, keeps its keys and needs no metadata to be read."""
    tensors: dict[str, Tensor] = {}

    def encode(value: Any, key: str) -> Any:
        if isinstance(value, Tensor):
            while key in tensors:
                key += "'"
            # A fresh dense copy: safetensors refuses tensors that are tied or channels-last.
            tensors[key] = value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            return {"tensor": key}
        inside = f"{key}/" if key else ""
        if isinstance(value, Mapping):
            return {"dict": [[encode(name, key), encode(item, f"{inside}{name}")] for name, item in value.items()]}
        if isinstance(value, list | tuple):
            items = [encode(item, f"{inside}{place}") for place, item in enumerate(value)]
            return {"tuple": items} if isinstance(value, tuple) else items
        if isinstance(value, torch.dtype):
            return {"dtype": str(value).removeprefix("torch.")}
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        raise UsageError(
            f"{key!r} in {path.stem} is a {type(value).__name__}, which cannot be saved without a pickle. "
            "Keep only tensors, numbers, text, lists and dicts there."
        )

    skeleton = encode(nest, "")
    flat = isinstance(nest, Mapping) and list(nest) == list(tensors)
    save_file(tensors, path, metadata=None if flat else {_NEST: json.dumps(skeleton)})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors writes 0600, whatever the umask.


def load_nest(path: Path) -> Any:
    """What `save_nest` was given, with its tensors on the CPU."""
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
