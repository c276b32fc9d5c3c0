"""Reading only some rows of stored tensors, so that a rank that keeps a shard never holds the whole."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainer.core.shards import from_own_part, own_rows
from trainer.libraries.safetensors_internals import DTYPES

_Reader = Callable[[range], Tensor]


def open_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A safetensors file's tensors, each as a placeholder on the meta device for `read`; and its metadata.

    The library would map the whole file, which counts against a limit on the process's memory.
    """
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
    metadata = header.pop("__metadata__", None) or {}
    tensors = {}
    for key, entry in header.items():
        shape = entry["shape"]
        dtype: Any = DTYPES[entry["dtype"]]
        reader = partial(_read_rows, path, 8 + size + entry["data_offsets"][0], shape, dtype)
        tensors[key] = _placeholder(shape, dtype, reader, was_sharded=False)
    return tensors, metadata


def joined(shards: Sequence[Any]) -> Tensor:
    """One placeholder for those of a tensor's shards, in their order."""

    def read_rows(rows: range) -> Tensor:
        pieces, first = [], 0
        for shard in shards:
            pieces.append(shard.read_rows(range(len(shard))[max(0, rows.start - first) : max(0, rows.stop - first)]))
            first += len(shard)
        return torch.cat(pieces)

    return _placeholder([sum(map(len, shards)), *shards[0].shape[1:]], shards[0].dtype, read_rows, was_sharded=True)


def read(value: Any, mesh: Any = None) -> Any:
    """A placeholder's or a tensor's values: all of them, or with a mesh this rank's rows as a sharded tensor."""
    if not isinstance(value, Tensor) or (mesh is None and not hasattr(value, "read_rows")):
        return value
    if not value.ndim:
        return getattr(value, "read_rows", lambda _: value)(range(1)).reshape(())
    rows = range(len(value)) if mesh is None else own_rows(len(value), mesh)
    part = value.read_rows(rows) if hasattr(value, "read_rows") else value[rows.start : rows.stop].contiguous()
    return part if mesh is None else from_own_part(part, value.shape, mesh)


def _placeholder(shape: Sequence[int], dtype: torch.dtype, reader: _Reader, was_sharded: bool) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="meta")
    vars(tensor).update(read_rows=reader, was_sharded=was_sharded)
    return tensor


def _read_rows(path: Path, offset: int, shape: list[int], dtype: torch.dtype, rows: range) -> Tensor:
    tensor = torch.empty([len(rows), *shape[1:]], dtype=dtype, device="cpu")
    if tensor.numel():
        with path.open("rb") as file:
            file.seek(offset + rows.start * tensor[0].nbytes)
            if file.readinto(tensor.view(-1).view(torch.uint8).numpy().data) != tensor.nbytes:
                raise ValueError(f"{path} is cut short.")
    return tensor
