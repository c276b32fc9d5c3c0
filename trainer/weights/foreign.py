"""Reading the weights in a file: safetensors, HDF5, or a pickle that needs no code to be run."""

import argparse
import pickle
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.checkpoint.tensors import load_nest
from trainer.errors import UsageError

Weights = dict[str, Any]
"""Tensors, and layers' extra state."""

_SCALAR = np.float64(0).__reduce__()[0]
_HARMLESS: list[Any] = [
    argparse.Namespace,
    *((_SCALAR, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),  # before numpy 2, and since
    np.dtype,
    *{type(np.dtype(code)) for code in "?U" + np.typecodes["AllInteger"] + np.typecodes["Float"]},
]


def read_weights(file: Path) -> dict[str, Weights]:
    """Each state dict in the file, by where it lies: "" at the top, else as state_dict or models/student."""
    readers: dict[str, Callable[[Path], Any]] = {".safetensors": load_nest, ".h5": _read_hdf5, ".hdf5": _read_hdf5}
    try:
        found = dict(_state_dicts(readers.get(file.suffix.lower(), _unpickle)(file), ""))
    except UsageError:
        raise
    except Exception as error:  # On a file of another kind, the readers raise a dozen kinds.
        raise UsageError(f"{file} cannot be read as weights: {type(error).__name__}: {error!s:.200}") from error
    if not found:
        raise UsageError(f"{file} holds no tensors by name.")
    return found


def _state_dicts(nest: Any, place: str) -> Iterator[tuple[str, Weights]]:
    entries = {key: value for key, value in nest.items() if isinstance(key, str)} if isinstance(nest, Mapping) else {}
    if weights := weights_in(entries):
        yield place, weights
    for key in (key for key in entries if key not in weights):
        yield from _state_dicts(entries[key], f"{place}/{key}" if place else key)


def weights_in(state: Mapping[str, Any]) -> Weights:
    return {key: value for key, value in state.items() if isinstance(value, Tensor) or is_extra_state(key)}


def is_extra_state(key: str) -> bool:
    """Whether the key is that of a layer's `get_extra_state`, which may be anything, of any shape."""
    return key.rpartition(".")[2] == "_extra_state"


def _unpickle(file: Path) -> Any:
    try:
        with torch.serialization.safe_globals(_HARMLESS):
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        # torch's own message advises switching the check off.
        if needed := re.search(r"GLOBAL (\S+)|but got <class '(\S+)'>", str(error)):
            raise UsageError(
                f"{file} needs {needed[1] or needed[2]} to be unpickled, which could run any code. If you trust it, "
                "load it yourself and save its state dict alone."
            ) from None
        raise UsageError(
            f"{file} is not a file of torch.save with its default protocol, safetensors or HDF5."
        ) from None


def _read_hdf5(file: Path) -> Weights:
    try:
        import h5py
    except ImportError:
        raise UsageError(f'{file} needs the hdf5 extra: pip install "accel-trainer[hdf5]"') from None
    weights = {}

    def visit(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset) and item.dtype.kind in "biuf":
            # A slash opens a group in HDF5, so a key's own is written as a plus.
            weights[name.replace("/", ".").replace("+", "/")] = torch.as_tensor(item[()])

    with h5py.File(file) as opened:
        opened.visititems(visit)
    return weights
