"""A folder of checkpoints, each whole or absent."""

import json
import os
import re
import shutil
import uuid
import warnings
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from safetensors import SafetensorError
from torch import nn
from torch.optim import Optimizer

from trainer.core.containers import map_tensors
from trainer.core.distributed import on_main
from trainer.core.errors import UsageError
from trainer.core.files import flush_to_disk, local_path, replacing, to_json
from trainer.core.launch import watchdog
from trainer.run.manifest import DamagedError, read_info, sha256, verify, write_info
from trainer.run.optimizer_state import restore_optimizer
from trainer.run.tensors import Snapshot, load_nest

_UNFINISHED = ".unfinished-"
AFTER_EVALUATION = "after_evaluation."
"""Begins the file name of an object that was changed after its checkpoint had been written and evaluated."""


class Checkpoints:
    """Saves named objects under `folder/step-N/`, a safetensors file each, beside a `state.json`.

    An object is a model (bare or prepared), an optimizer, anything else with `state_dict` and
    `load_state_dict`, or a dict of tensors and plain values. Every rank calls every method; the main
    rank writes.

    With `background`, `save` returns once it has a copy, and the files are written meanwhile. A failure is then
    raised by the next `save`, `load` or `wait`.
    """

    def __init__(self, accelerator: Accelerator, folder: str | os.PathLike[str], *, background: bool = False) -> None:
        self._accelerator = accelerator
        self._in_background = background
        self.folder = local_path(folder, "The folder for checkpoints")
        self.before_writing: Callable[[], None] = lambda: None
        """Called before anything in the folder is changed, which it may prevent by raising."""
        self.failure: Exception | None = None
        """On rank 0, what has gone wrong in the background, until it is raised."""
        self._thread: ThreadPoolExecutor | None = None
        self._snapshots: dict[str, Snapshot] = {}
        self._sound: set[Path] = set()

    def path(self, step: int) -> Path:
        return self.folder / step_name(step)

    def latest(self, warn: Callable[[str], object] = warnings.warn) -> Path | None:
        """The newest checkpoint that is whole, if there is any. Damaged ones after it become damaged-step-N."""

        def find() -> Path | None:
            self._join_thread()
            sound, damaged = newest_sound(self.folder)
            for path, error in damaged.items():
                with _writing(path):
                    aside = path.rename(path.with_name(f"damaged-{path.name}-{uuid.uuid4().hex[:4]}"))
                warn(f"{error} That checkpoint is now {aside.name}, and {sound} is used instead.")
            self._sound |= {sound} if sound else set()
            return sound

        return on_main(self._accelerator, find)

    def save(
        self, step: int, objects: Mapping[str, Any], info: Mapping[str, Any] | None = None, *, flush: Path | None = None
    ) -> Path:
        """Save the objects, and `info` as JSON. `flush` is a log that must survive any power cut that they do."""
        states = _states(objects)
        final = self.path(step)

        def copy() -> None:
            self._join_thread()
            self.before_writing()
            if final.exists():
                raise UsageError(f"{final} exists already. Load it and go on from there, or save to another folder.")
            self._snapshots = {name: Snapshot(name, state, self._snapshots.get(name)) for name, state in states.items()}

        on_main(self._accelerator, copy)
        frozen = json.loads(to_json({**(info or {}), "step": step, "files": None}))
        if flush:
            self.after_writing(lambda: _flush_log(flush))
        self.after_writing(lambda: self._write(final, frozen))
        return final

    def load(self, checkpoint: str | os.PathLike[str], objects: Mapping[str, Any]) -> dict[str, Any]:
        """Restore the objects in place, and return `info` with the "step"."""
        self.wait()
        folder = local_path(checkpoint, "The checkpoint")
        info = on_main(self._accelerator, lambda: verify(folder, objects))
        restore(folder, objects, self._accelerator.device)
        return info

    def remember(self, objects: Mapping[str, Any]) -> None:
        """After `load`: take the copies that `save` would have, for `amend` to compare with."""
        states = _states(objects)
        if self._accelerator.is_main_process:
            self._snapshots = {name: Snapshot(name, state) for name, state in states.items()}

    def amend(self, step: int, objects: Mapping[str, Any], change_info: Callable[[Path, dict[str, Any]], None]) -> None:
        """Add to the last checkpoint those of the objects that have changed since, and let `change_info` edit its info.

        The files that it has stay as they are, and state.json is replaced last, so it is whole at every moment.
        """
        states = _states(objects)
        folder = self.path(step)
        changed: dict[str, Snapshot] = {}

        def copy() -> None:
            for name, state in states.items():
                if name not in self._snapshots or not self._snapshots[name].matches(state):
                    changed[f"{AFTER_EVALUATION}{name}.safetensors"] = Snapshot(name, state)

        def write() -> None:
            info = read_info(folder)
            for file, snapshot in changed.items():
                with replacing(folder / file) as draft:
                    snapshot.write(draft)
                info["files"][file] = sha256(folder / file)
            change_info(folder, info)
            write_info(folder, info)

        on_main(self._accelerator, copy)
        self.after_writing(write)

    def prune(self, keep: int, spare: Collection[int] = ()) -> None:
        """Remove old checkpoints. A `keep` of 0 keeps them all.

        Pruning keeps the newest `keep` checkpoints, those of the steps in `spare`, and the newest one that passes its
        checksum.
        """
        spared = set(map(self.path, spare))

        def remove() -> None:
            present = listed(self.folder)
            newest_whole = next((path for path in reversed(present) if self._is_sound(path)), None)
            for path in (path for path in present[:-keep] if path != newest_whole and path not in spared):
                # Renamed first, so that a kill leaves no part of it under a checkpoint's name.
                shutil.rmtree(path.rename(self.folder / f"{_UNFINISHED}old-{path.name}"))

        self.after_writing(remove)

    def after_writing(self, job: Callable[[], object]) -> None:
        """Have rank 0 do something once all that came before is on disk, and never if that fails."""

        def explained() -> None:
            self.before_writing()
            with _writing(self.folder):
                job()

        @watchdog.paused()
        def in_background() -> None:
            try:
                if self.failure is None:
                    explained()
            except Exception as error:
                self.failure = error

        if not self._in_background:
            on_main(self._accelerator, explained)
        elif self._accelerator.is_main_process:
            self._thread = self._thread or ThreadPoolExecutor(1, "checkpoints")
            self._thread.submit(in_background)

    def wait(self) -> None:
        """Wait until everything is written."""
        on_main(self._accelerator, self._join_thread)

    def abandon(self) -> None:
        """After an error, let the writing end, without waiting for other ranks or raising."""
        with suppress(Exception):
            self._join_thread()

    def _join_thread(self) -> None:
        if self._thread:
            self._thread.shutdown()
        self._thread = None
        failure, self.failure = self.failure, None
        if failure:
            raise failure

    def _write(self, final: Path, info: dict[str, Any]) -> None:
        draft = self.folder / f"{_UNFINISHED}{final.name}"
        remove_unfinished(self.folder)
        try:
            with _writing(final):
                draft.mkdir(parents=True)
                for name, snapshot in self._snapshots.items():
                    snapshot.write(draft / f"{name}.safetensors")
                write_info(draft, info)
                flush_to_disk(draft)
                self.before_writing()
                draft.rename(final)
                flush_to_disk(self.folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)  # which leaves a full disk room for the summary
        self._sound.add(final)

    def _is_sound(self, path: Path) -> bool:
        with suppress(DamagedError):
            return path in self._sound or bool(verify(path))
        return False


def step_name(step: int) -> str:
    return f"step-{step:08d}"


def listed(folder: Path) -> list[Path]:
    """The checkpoints, oldest first."""
    found = (path for path in folder.glob("step-*") if re.fullmatch(r"step-\d{8,}", path.name))
    return sorted(found, key=lambda path: (len(path.name), path.name))


def newest_sound(
    folder: Path, check: Callable[[Path], object] = verify
) -> tuple[Path | None, dict[Path, DamagedError]]:
    """The newest checkpoint that passes the check, and what is wrong with each one after it."""
    damaged: dict[Path, DamagedError] = {}
    for path in reversed(listed(folder)):
        try:
            check(path)
            return path, damaged
        except DamagedError as error:
            damaged[path] = error
    if damaged:
        causes = " ".join(map(str, damaged.values()))
        raise UsageError(f"No checkpoint in {folder} is whole. {causes} To start again, remove that folder.")
    return None, {}


def newest_info(folder: Path) -> dict[str, Any]:
    """The newest state.json that can be read; empty if there is no checkpoint."""
    newest, _ = newest_sound(folder, read_info)
    return read_info(newest) if newest else {}


def remove_unfinished(folder: Path) -> None:
    for leftover in folder.glob(f"{_UNFINISHED}*"):
        shutil.rmtree(leftover)


def _states(objects: Mapping[str, Any]) -> dict[str, Any]:
    return {name: item if isinstance(item, dict) else unwrapped(item).state_dict() for name, item in objects.items()}


def _flush_log(file: Path) -> None:
    with suppress(OSError):  # A log that has been removed, or cannot be written, must not cost the checkpoint.
        flush_to_disk(file)


def check_savable(objects: Mapping[str, Any]) -> None:
    """Refuse now what the first save would."""
    for name, state in _states(objects).items():
        Snapshot(name, state, copy=False)


def restore(folder: Path, objects: Mapping[str, Any], device: torch.device) -> None:
    """Load the objects from files that have been verified."""
    for name, wrapped in objects.items():
        file = folder / f"{name}.safetensors"
        item = unwrapped(wrapped)
        state = load_nest(file)
        try:
            if isinstance(item, dict):
                item.clear()
                item.update(map_tensors(lambda tensor: tensor.to(device), state))
            elif isinstance(item, Optimizer):
                restore_optimizer(item, state)
            else:
                item.load_state_dict(with_versions(state, item) if isinstance(item, nn.Module) else state)
        except (RuntimeError, ValueError) as error:
            raise UsageError(f"{file} does not fit the {name} that was built: {error!s:.1000}") from error


def with_versions(state: Mapping[str, Any], model: nn.Module) -> Mapping[str, Any]:
    """A file lacks the layers' version numbers. Without them, some layers take its keys for an old format's."""
    versioned: Any = OrderedDict(state)
    versioned._metadata = getattr(model.state_dict(), "_metadata", None)
    return versioned


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise UsageError(f"{path} could not be written: {error}. Earlier checkpoints are whole.") from error


def unwrapped(item: Any) -> Any:
    """Without wrappers' prefixes in its keys. `unwrap_model` would alter the live wrapper."""
    if isinstance(item, nn.parallel.DistributedDataParallel):
        return unwrapped(item.module)
    if isinstance(item, AcceleratedOptimizer):
        return item.optimizer
    return unwrapped(item._orig_mod) if isinstance(item, nn.Module) and hasattr(item, "_orig_mod") else item
