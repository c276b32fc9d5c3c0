"""Saving any nested structure of tensors and plain values as one safetensors file, and loading it back."""

import functools
import json
import warnings
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from trainer.core.containers import map_tensors
from trainer.core.errors import UsageError
from trainer.core.files import apply_umask, flush_to_disk
from trainer.core.shards import is_sharded, own_part, place_in_group
from trainer.libraries.torch_internals import indices_and_values, layer_versions
from trainer.run.stored_rows import joined, open_tensors, read

_SKELETON_KEY = "nest"  # the metadata key of the JSON that says how the tensors and values fit together
_TYPES: dict[str, Any] = {
    kind.__name__: kind for kind in (Counter, OrderedDict, torch.Size, dict, float, frozenset, int, list, set, str)
}
"""The only types that a file can ask for by name."""
_COMPRESSED_BY_ROW = (torch.sparse_csr, torch.sparse_bsr)


class Snapshot:
    """A copy in CPU memory of a nested structure, which stays unchanged while training goes on.

    A model's tensors keep their keys, and need no metadata to be read.
    """

    def __init__(self, name: str, nest: Any, earlier: Self | None = None, *, copy: bool = True) -> None:
        """Reuses the memory of the `earlier` snapshot, because touching fresh memory costs several times the copy.

        Without `copy`, the snapshot only refers to the tensors, which is enough to compare them or check them.
        """
        self._name = name
        self._tensors: dict[str, Tensor] = {}
        self._rows: dict[str, Tensor] = {}
        """This rank's rows of the tensors that are sharded."""
        self._skeleton = json.dumps(self._encode(nest, ""))
        # safetensors sorts its keys. Only a module's state dict can do without the skeleton that keeps their order.
        is_module_state = layer_versions(nest) is not None
        self._is_flat = is_module_state and all(self._tensors.get(key) is value for key, value in nest.items())
        if copy:
            self._copy_into(earlier or type(self)(name, {}, copy=False))

    def _copy_into(self, earlier: Self) -> None:
        self._tensors = {key: _dense_copy(tensor, earlier._tensors.get(key)) for key, tensor in self._tensors.items()}
        self._rows = {key: _dense_copy(rows, earlier._rows.get(key)) for key, rows in self._rows.items()}

    def write(self, path: Path) -> None:
        save_file(self._tensors, path, metadata=None if self._is_flat else {_SKELETON_KEY: self._skeleton})
        apply_umask(path)  # safetensors writes 0600.
        flush_to_disk(path)

    def write_shard(self, path: Path, number: int, count: int) -> Path | None:
        """Write this rank's rows beside the file at `path`, if there are any."""
        if not self._rows:
            return None
        file = shard_file(path, number, count)
        save_file(self._rows, file)
        apply_umask(file)
        flush_to_disk(file)
        return file

    def matches(self, nest: Any) -> bool:
        """Whether `nest` equals this snapshot, bit for bit."""
        now = Snapshot(self._name, nest, copy=False)
        return now._skeleton == self._skeleton and all(
            _same_bits(tensor, copies[key])
            for tensors, copies in ((now._tensors, self._tensors), (now._rows, self._rows))
            for key, tensor in tensors.items()
        )

    def _encode(self, value: Any, key: str) -> Any:
        prefix = f"{key}/" if key else ""
        if isinstance(value, Tensor):
            return self._encode_tensor(value, key)
        if isinstance(value, Mapping):
            pairs = [[self._encode(name, key), self._encode(item, f"{prefix}{name}")] for name, item in value.items()]
            return {"dict": pairs, **self._describe_type(value, dict, key)}
        if isinstance(value, list | tuple | deque | set | frozenset):
            ordered = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
            items = [self._encode(item, f"{prefix}{index}") for index, item in enumerate(ordered)]
            if isinstance(value, tuple):
                return {"tuple": items, **self._describe_type(value, tuple, key)}
            kind = self._describe_type(value, list, key)
            return {"list": items, **kind} if kind else items
        if isinstance(value, torch.dtype):
            return {"dtype": str(value).removeprefix("torch.")}
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            array = torch.from_numpy(np.array(value, value.dtype.newbyteorder("="), order="C"))
            return {"numpy": self._encode_tensor(array, key), "scalar": isinstance(value, np.generic)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        raise UsageError(
            f"{key!r} in {self._name} is a {type(value).__name__}, which cannot be saved without a pickle. "
            "Keep only tensors, arrays, numbers, text, lists and dicts there."
        )

    def _encode_tensor(self, tensor: Tensor, key: str) -> Any:
        if tensor.is_quantized or tensor.is_nested:
            raise UsageError(f"{key!r} in {self._name} is a quantized or nested tensor, which safetensors cannot hold.")
        if is_sharded(tensor):
            while key in self._rows:
                key += "'"
            self._rows[key] = own_part(tensor)
            return {"rows": key, "shards": place_in_group(tensor.device_mesh)[1]}  # type: ignore[attr-defined]
        if tensor.layout != torch.strided:
            parts = self._encode(_sparse_parts(tensor.detach()), key)
            return {"sparse": parts, "layout": str(tensor.layout).removeprefix("torch."), "shape": list(tensor.shape)}
        if tensor.is_complex() and tensor.dtype != torch.complex64:  # safetensors has no other complex type.
            return {"complex": self._encode_tensor(torch.view_as_real(tensor.detach().resolve_conj()), key)}
        while key in self._tensors or key == "__metadata__":
            key += "'"
        self._tensors[key] = tensor
        return {"tensor": key}

    def _describe_type(self, value: Any, plain: type, key: str) -> dict[str, Any]:
        """The JSON fields that are needed to turn a plain dict, list or tuple back into this type of container."""
        kind = type(value)
        if kind is plain:
            return {}
        if kind in _TYPES.values():
            return {"type": kind.__name__}
        if kind is defaultdict and value.default_factory in _TYPES.values():
            return {"default": value.default_factory.__name__}
        if kind is deque:
            return {"maxlen": value.maxlen}
        if plain is tuple and hasattr(value, "_fields"):
            return {"name": kind.__name__, "fields": value._fields}
        warnings.warn(
            f"{key!r} in {self._name} is a {kind.__name__}, and a resumed run will have a {plain.__name__} there.",
            stacklevel=1,
        )
        return {}


def _sparse_parts(tensor: Tensor) -> list[Any]:
    if tensor.is_sparse:  # Coalescing it would change the order of later sums.
        return [*indices_and_values(tensor), tensor.is_coalesced()]
    if tensor.layout in _COMPRESSED_BY_ROW:
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


def _dense_copy(tensor: Tensor, memory: Tensor | None) -> Tensor:
    """Copy to contiguous CPU memory, because safetensors refuses tensors that are tied or channels-last."""
    if memory is None or (memory.shape, memory.dtype) != (tensor.shape, tensor.dtype):
        memory = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    return memory.copy_(tensor.detach())


def _same_bits(tensor: Tensor, copy: Tensor) -> bool:
    if (tensor.shape, tensor.dtype) != (copy.shape, copy.dtype):
        return False
    return torch.equal(*(each.flatten().view(torch.uint8) for each in (_dense_copy(tensor, None), copy)))


def shard_file(path: Path, number: int, count: int) -> Path:
    return path.with_suffix(f".shard-{number}-of-{count}.safetensors")


def load_nested(path: Path, lazily: bool = False) -> Any:
    """Load the structure that a `Snapshot` wrote, with its tensors on the CPU, or `lazily` as placeholders."""
    if lazily:
        tensors, metadata = open_tensors(path)
    else:
        with safe_open(path, framework="pt") as file:
            # Without a copy, a tensor would stay mapped to a file that is later deleted.
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
            metadata = file.metadata() or {}
    skeleton = metadata.get(_SKELETON_KEY)

    @functools.cache
    def shards(count: int) -> list[dict[str, Tensor]]:
        return [open_tensors(shard_file(path, number, count))[0] for number in range(count)]

    def decode_now(value: Any) -> Any:
        return map_tensors(read, decode(value))

    def decode(value: Any) -> Any:
        match value:
            case {"tensor": key}:
                return tensors[key]
            case {"rows": key, "shards": count}:
                tensor = joined([shard[key] for shard in shards(count)])
                return tensor if lazily else read(tensor)
            case {"complex": pairs}:
                return torch.view_as_complex(decode_now(pairs))
            case {"sparse": parts, "layout": "sparse_coo", "shape": shape}:
                indices, values, is_coalesced = decode_now(parts)
                return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=is_coalesced, check_invariants=True)
            case {"sparse": parts, "layout": layout, "shape": shape}:
                options = {"size": shape, "layout": getattr(torch, layout), "check_invariants": True}
                return torch.sparse_compressed_tensor(*decode_now(parts), **options)
            case {"numpy": tensor, "scalar": is_scalar}:
                return decode_now(tensor).numpy()[() if is_scalar else ...]
            case {"dict": pairs}:
                return _with_type({decode(name): decode(item) for name, item in pairs}, value)
            case {"tuple": items}:
                return _with_type(tuple(map(decode, items)), value)
            case {"list": items}:
                return _with_type(decode(items), value)
            case {"dtype": name}:
                return getattr(torch, name)
            case list():
                return list(map(decode, value))
        return value

    return tensors if skeleton is None else decode(json.loads(skeleton))


def _with_type(plain: Any, description: dict[str, Any]) -> Any:
    match description:
        case {"type": name}:
            return _TYPES[name](plain)
        case {"default": name}:
            return defaultdict(_TYPES[name], plain)
        case {"maxlen": length}:
            return deque(plain, length)
        case {"name": name, "fields": fields}:
            return namedtuple(name, fields, rename=True)(*plain)
    return plain
