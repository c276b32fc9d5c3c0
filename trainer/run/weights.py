"""Loading the matching tensors of any weights file into a model."""

import argparse
import json
import logging
import os
import pickle
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.core.containers import map_tensors
from trainer.core.errors import UsageError
from trainer.core.files import cache_folder, is_url
from trainer.core.shards import is_sharded, mesh_of, own_part
from trainer.run.checkpoints import unwrapped, with_versions
from trainer.run.frozen import has_base
from trainer.run.manifest import MANIFEST, DamagedError, read_info, verify
from trainer.run.remote.downloads import download_weights
from trainer.run.saved import find_saved
from trainer.run.stored_rows import read
from trainer.run.tensors import load_nested

_MIN_MATCHING_SHARE = 0.2
_WRAPPER_PREFIXES = re.compile(r"^(module\.|_orig_mod\.)+")
_COMMON_LOCATIONS = ("", "model", "state_dict", "model_state_dict", "model_state", "net")
Weights = dict[str, Any]
"""Tensors, and layers' extra state."""

_SCALAR = np.float64(0).__reduce__()[0]
_SAFE_GLOBALS: list[Any] = [
    argparse.Namespace,
    *((_SCALAR, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),  # before numpy 2, and since
    np.dtype,
    *{type(np.dtype(code)) for code in "?U" + np.typecodes["AllInteger"] + np.typecodes["Float"]},
]
_FILE_SUFFIXES = ".safetensors", ".pth", ".pt", ".tar", ".ckpt", ".bin", ".h5", ".hdf5"


@dataclass
class WeightsReport:
    """What `load_weights` has done, by the tensors' keys."""

    source: str
    loaded: list[str]
    """Filled from the file."""
    missing: list[str]
    """In the model, and not in the file."""
    unexpected: list[str]
    """In the file, and not in the model."""
    misshapen: dict[str, tuple[tuple[int, ...], tuple[int, ...]]]
    """The shape in the file, and the shape in the model. These tensors were not loaded."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The settings that the weights were trained with, if they come from a run."""
    data: dict[str, Any] = field(default_factory=dict)
    """The facts about that run's data."""

    def __str__(self) -> str:
        shapes = [f"{key} {list(theirs)} for {list(ours)}" for key, (theirs, ours) in self.misshapen.items()]
        total = len(self.loaded) + len(self.missing) + len(shapes)
        problems = {"missing": self.missing, "unexpected": self.unexpected, "misshapen": shapes}
        lines = [
            f"  {len(keys)} {kind}: {', '.join(keys[:6])}{', ...' if keys[6:] else ''}"
            for kind, keys in problems.items()
            if keys
        ]
        return "\n".join([f"{len(self.loaded)} of the model's {total} tensors match {self.source}.", *lines])


def load_weights(
    model: nn.Module,
    source: str | os.PathLike[str],
    *,
    weights: str | None = None,
    prefix: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
) -> WeightsReport:
    """Load the tensors whose names and shapes fit, from a run, a checkpoint, an export or a file.

    `weights` chooses among several sets: "ema", a model's name, or a key of the file. `prefix` is removed from the
    file's keys, as is `module.`. If under a fifth of the model's tensors fit, none is loaded and that is an error.
    Any that the model has and the source does not fill are logged. What a URL holds is downloaded to `cache_dir`.
    """
    report = load_matching_weights(model, source, weights, prefix, Path(cache_dir or cache_folder()))
    if report.missing or report.misshapen:
        logging.getLogger("trainer").warning("load_weights: %s", report)
    return report


def weights_info(source: str | os.PathLike[str], weights: str | None, cache: Path) -> dict[str, Any]:
    """What is stored beside the weights, read without a model: a Trainer's state.json, or timm's config.json.

    It is empty for a bare file.
    """
    if is_url(source):
        if os.fspath(source).lower().endswith(_FILE_SUFFIXES):  # A file comes alone, and would be downloaded twice.
            return {}
        source = download_weights(source, "The source of the weights", cache).path
    file, info = _locate(Path(source).expanduser(), weights)
    config = file.with_name("config.json")
    if info or file.name not in ("model.safetensors", "pytorch_model.bin") or not config.exists():
        return info
    try:
        return {**json.loads(config.read_bytes())}
    except (OSError, TypeError, ValueError) as error:
        raise UsageError(f"{config} cannot be read: {error}.") from error


def load_matching_weights(
    model: nn.Module, source: str | os.PathLike[str], weights: str | None, prefix: str | None, cache: Path
) -> WeightsReport:
    """`load_weights`, for a caller that reports the outcome itself."""
    if is_url(source):
        download = download_weights(source, "The source of the weights", cache)
        try:
            report = load_matching_weights(model, download.path, weights or download.best_weights, prefix, cache)
        except UsageError as error:
            error.args = (download.with_url(str(error)),)
            raise
        report.source = download.with_url(report.source)
        return report
    path = Path(source).expanduser()
    model = unwrapped(model)
    own = weights_in(model.state_dict())
    tensors = {key: value for key, value in own.items() if not is_extra_state(key)}
    file, info = _locate(path, weights)
    # A checkpoint without its frozen weights fills a model that has those already.
    bases = [base for base in info.get("frozen", {}).values() if has_base(model, base)]
    in_place = {key for base in bases for key in base["keys"]}
    lazily = any(map(is_sharded, own.values()))
    found = {location: _strip_prefixes(state, prefix, own) for location, state in read_weights(file, lazily).items()}
    location = _choose_state_dict(file, found, own, None if path.is_dir() else weights)
    theirs = found[location]
    matching = _matching_keys(theirs, own)
    filled = {_storage_id(own[key]) for key in (*matching, *in_place)}  # safetensors stores a tied weight once.
    report = WeightsReport(
        source=f"{file} ({location})" if location else str(file),
        loaded=matching,
        missing=[key for key in own if key not in theirs and _storage_id(own[key]) not in filled],
        unexpected=[key for key in theirs if key not in own],
        misshapen={
            key: (tuple(theirs[key].shape), tuple(own[key].shape))
            for key in tensors
            if key in theirs and theirs[key].shape != own[key].shape
        },
        settings=info.get("settings", {}),
        data=info.get("data", {}),
    )
    # Scalars do not count: BatchNorm's counter has the same shape in any network.
    non_scalar = {key for key, tensor in tensors.items() if tensor.ndim} - in_place
    if len(non_scalar.intersection(matching)) < _MIN_MATCHING_SHARE * len(non_scalar):
        raise UsageError(f"Only {report}\n{_mismatch_advice(theirs, own)}")
    state = {
        key: map_tensors(partial(read, mesh=mesh_of([own[key]])), theirs[key]) if lazily else theirs[key]
        for key in matching
    }
    model.load_state_dict(with_versions(state, model), strict=False)
    return report


def _storage_id(value: Any) -> int:
    """A number that is the same for tied tensors."""
    return (
        own_part(value).data_ptr() or id(value)
        if isinstance(value, Tensor) and value.layout == torch.strided
        else id(value)
    )


def _locate(path: Path, weights: str | None) -> tuple[Path, dict[str, Any]]:
    """The file to read, and the state.json of the checkpoint or export that it belongs to, if any."""
    if not path.exists():
        raise UsageError(f"There are no weights at {path}.")
    if path.is_dir():
        return _weights_file_in(path, weights)
    with suppress(DamagedError):
        if "progress" in (info := read_info(path.parent)) and path.name in info["files"]:
            return path, info
    return path, {}


def _weights_file_in(folder: Path, weights: str | None) -> tuple[Path, dict[str, Any]]:
    if (
        index := folder / "model.safetensors.index.json"
    ).exists():  # transformers keeps a large model in several files.
        return index, {}
    has_manifest = (folder / MANIFEST).exists()
    if "progress" not in read_info(folder) if has_manifest else (folder / "model.safetensors").exists():
        file = folder / f"{weights or 'model'}.safetensors"  # The folder is timm's, or from a user's own loop.
        if has_manifest:
            verify(folder, [file.stem])
        return file, {}
    wants_first = weights in (None, "model", "ema")
    saved = find_saved(folder, weights if wants_first else None)
    name = next(iter(saved.files.values())) if wants_first else saved.info.get("exported", {}).get(weights, weights)
    verify(saved.checkpoint, [name])
    return saved.checkpoint / f"{name}.safetensors", saved.info


def _strip_prefixes(state: Weights, prefix: str | None, own: Mapping[str, Tensor]) -> Weights:
    """Remove `prefix` and wrappers' prefixes from the keys. If two keys collide, the one that had `prefix` wins."""
    prefix = _WRAPPER_PREFIXES.sub("", prefix or "")
    renamed = {}
    for key in sorted(state, key=lambda key: _WRAPPER_PREFIXES.sub("", key).startswith(prefix)):
        short = key if key in own else _WRAPPER_PREFIXES.sub("", key)
        short = short.removeprefix(prefix).lstrip("./")
        for spelling in _WRAPPER_PREFIXES.sub("", short), short.replace("/", "."):
            short = spelling if short not in own and spelling in own else short
        renamed[short] = state[key]
    return renamed


def _matching_keys(theirs: Weights, own: Mapping[str, Tensor]) -> list[str]:
    return [key for key in own if key in theirs and (is_extra_state(key) or theirs[key].shape == own[key].shape)]


def _choose_state_dict(file: Path, found: dict[str, Weights], own: Mapping[str, Tensor], asked: str | None) -> str:
    locations = [location for location in found if not asked or location == asked]
    locations = locations or [location for location in found if asked in re.split("[_/]", location)]
    if not locations:
        raise UsageError(
            f"{file} has no weights named {asked}. It holds {', '.join(filter(None, found)) or 'one set'}."
        )
    scores = {
        location: (
            len(_matching_keys(found[location], own)),
            "ema" not in re.split("[_/]", location),
            location in _COMMON_LOCATIONS,
            len(found[location]),
        )
        for location in locations
    }
    best = [location for location in locations if scores[location] == max(scores.values())]
    if len(best) > 1 and scores[best[0]][0]:
        raise UsageError(f"{file} holds {' and '.join(best)}, which both fit. Choose with --initial-weights.")
    return best[0]


def _mismatch_advice(theirs: Weights, own: Mapping[str, Tensor]) -> str:
    starts = Counter(key[: dot.end()] for key in theirs for dot in re.finditer(r"[./]", key) if key[dot.end() :] in own)
    for prefix, count in starts.most_common(1):
        if count >= _MIN_MATCHING_SHARE * len(own):
            return f"Try --initial-prefix {prefix}"
    return "They seem to be another model's."


def read_weights(file: Path, lazily: bool = False) -> dict[str, Weights]:
    """Each state dict in the file, by its location: "" for the top level, else such as state_dict or models/student."""

    def read_indexed(index: Path) -> Weights:
        files = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        return {key: value for name in files for key, value in load_nested(index.with_name(name), lazily).items()}

    readers: dict[str, Callable[[Path], Any]] = {
        ".safetensors": partial(load_nested, lazily=lazily),
        ".json": read_indexed,
    }
    readers |= {".h5": _read_hdf5, ".hdf5": _read_hdf5}
    try:
        found = dict(_state_dicts(readers.get(file.suffix.lower(), _unpickle)(file), ""))
    except UsageError:
        raise
    except Exception as error:  # Given a file of another format, the readers raise many types of exception.
        raise UsageError(f"{file} cannot be read as weights: {type(error).__name__}: {error!s:.200}") from error
    if not found:
        raise UsageError(f"{file} holds no tensors by name.")
    return found


def _state_dicts(nest: Any, location: str) -> Iterator[tuple[str, Weights]]:
    entries = {key: value for key, value in nest.items() if isinstance(key, str)} if isinstance(nest, Mapping) else {}
    if weights := weights_in(entries):
        yield location, weights
    for key in (key for key in entries if key not in weights):
        yield from _state_dicts(entries[key], f"{location}/{key}" if location else key)


def weights_in(state: Mapping[str, Any]) -> Weights:
    return {key: value for key, value in state.items() if isinstance(value, Tensor) or is_extra_state(key)}


def is_extra_state(key: str) -> bool:
    """Whether the key is that of a layer's `get_extra_state`, which may be anything, of any shape."""
    return key.rpartition(".")[2] == "_extra_state"


def _unpickle(file: Path) -> Any:
    try:
        with torch.serialization.safe_globals(_SAFE_GLOBALS):
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        # torch's own message advises switching the check off.
        if needed := re.search(r"GLOBAL (\S+)|but got <class '(\S+)'>", str(error)):
            raise UsageError(
                f"{file} needs {needed[1] or needed[2]} to be unpickled, which could run any code. If you trust it, "
                "load it yourself and save only its state dict."
            ) from None
        raise UsageError(
            f"{file} is not a file of torch.save with its default protocol and format, safetensors or HDF5. Newer "
            "releases of torch cannot safely read the format from before PyTorch 1.6. If it is such a file and you "
            "trust it, load it yourself and save its state dict again."
        ) from None


def _read_hdf5(file: Path) -> Weights:
    try:
        import h5py
    except ImportError:
        raise UsageError(f'{file} needs the hdf5 extra: pip install "accel-trainer[hdf5]"') from None
    weights = {}

    def visit(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset) and item.dtype.kind in "biuf":
            # A slash opens a group in HDF5, so a slash within a key is written as a plus.
            weights[name.replace("/", ".").replace("+", "/")] = torch.as_tensor(item[()])

    with h5py.File(file) as opened:
        opened.visititems(visit)
    return weights
