"""A folder of checkpoints. Each is written atomically, so it is either complete or absent."""

import json
import math
import os
import re
import uuid
import warnings
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from safetensors import SafetensorError
from torch import nn
from torch.optim import Optimizer

from trainer.core.containers import map_tensors, named_leaves
from trainer.core.distributed import gather_objects, on_main
from trainer.core.errors import AnotherRunError, UsageError
from trainer.core.files import cache_folder, flush_to_disk, local_path, to_json
from trainer.core.ownership import OwnFiles, discard, discard_drafts, move
from trainer.core.shards import is_sharded, is_split_by_rows, mesh_of, whole
from trainer.core.stateful import as_states, placed_on, with_objects
from trainer.launch import watchdog
from trainer.libraries.compiler_internals import without_compile_wrapper
from trainer.libraries.torch_internals import layer_versions, set_layer_versions
from trainer.run.between_nodes import readable_everywhere
from trainer.run.manifest import MANIFEST, DamagedError, own_files, read_info, sha256, verify, write_info
from trainer.run.optimizer_state import NamedOptimizer, restore_optimizer
from trainer.run.shard_writer import ShardWriter
from trainer.run.stored_rows import read
from trainer.run.tensors import Snapshot, load_nested

_PATIENCE_SECONDS = 20
_RECEIPT_SECONDS = 120  # for the files that another rank has written to appear on a network disk
_UNFINISHED = ".unfinished-"
AFTER_EVALUATION = "after_evaluation."
"""The file name prefix for an object that changed after its checkpoint was written, during the evaluation."""


class Checkpoints:
    """Saves named objects under `folder/step-N/`, a safetensors file each, beside a `state.json`.

    An object is a model (bare or prepared), an optimizer, anything else with `state_dict` and
    `load_state_dict`, or a dict of tensors and plain values. Every rank calls every method, and rank 0 writes.
    Of sharded tensors, each rank writes its own rows, and rank 0 completes the checkpoint when all have.
    The folder is on rank 0's disk, which the other nodes need not share.

    With `background`, `save` returns once it has copied the objects, and a thread writes the files. A failure is then
    raised by the next `save`, `load` or `wait`.
    """

    def __init__(self, accelerator: Accelerator, folder: str | os.PathLike[str], *, background: bool = False) -> None:
        self._accelerator = accelerator
        self._in_background = background
        self.folder = local_path(folder, "The folder for checkpoints")
        self.before_writing: Callable[[], None] = lambda: None
        """Called before anything in the folder is changed. It may raise to prevent the change."""
        self.scratch = cache_folder()
        """Where a node that does not share rank 0's disk keeps files while they are on their way."""
        self.failure: Exception | None = None
        """The error of the background thread, until it is raised."""
        self._thread: ThreadPoolExecutor | None = None
        self._snapshots: dict[str, Snapshot] = {}
        self._known_intact: set[Path] = set()
        self._shards: ShardWriter | None = None

    def path(self, step: int) -> Path:
        return self.folder / step_name(step)

    def latest(self, warn: Callable[[str], object] = warnings.warn) -> Path | None:
        """The newest intact checkpoint, if there is any. Newer, damaged ones are renamed to damaged-step-N."""

        def find() -> Path | None:
            self._join_thread()
            intact, damaged = newest_intact(self.folder)
            for path, error in damaged.items():
                with _writing(path):
                    aside = set_aside(path, "damaged")
                warn(f"{error} That checkpoint is now {aside.name}, and {intact} is used instead.")
            self._known_intact |= {intact} if intact else set()
            return intact

        return on_main(self._accelerator, find)

    def save(
        self,
        step: int,
        objects: Mapping[str, Any],
        info: Mapping[str, Any] | None = None,
        *,
        flush: Path | list[Path] | None = None,
    ) -> Path:
        """Save the objects, and `info` as JSON. `flush` has log files to sync first, to survive if they do."""
        states = _states(objects)
        final = self.path(step)
        draft = self.folder / f"{_UNFINISHED}{final.name}"
        self._shards = self._shards or ShardWriter.for_states(states, self._accelerator, self.folder, self.scratch)
        self.wait()

        def begin() -> None:
            self.before_writing()
            if final.exists():
                raise UsageError(f"{final} exists already. Load it and go on from there, or save to another folder.")
            if self._shards:  # The other ranks write into the draft too.
                with _writing(final):
                    discard_drafts(self.folder)
                    draft.mkdir(parents=True)

        self._on_writers(begin, lambda: self._take_snapshots(states))
        info_copy = json.loads(to_json({**(info or {}), "step": step, "files": None}))
        self._write_shards(draft, self._snapshots)
        if flush:
            self.after_writing(lambda: list(map(_flush_log, [flush] if isinstance(flush, Path) else flush)))
        self.after_writing(lambda: self._write(draft, final, info_copy))
        return final

    def load(self, checkpoint: str | os.PathLike[str], objects: Mapping[str, Any]) -> dict[str, Any]:
        """Restore the objects in place, and return `info` with the "step"."""
        self.wait()
        folder = local_path(checkpoint, "The checkpoint")
        with readable_everywhere(self._accelerator, folder, list(objects), self.scratch) as readable:
            restore(readable, objects, self._accelerator.device)
            return read_info(readable)

    def remember(self, objects: Mapping[str, Any]) -> None:
        """Call after `load` to take the snapshots that `save` would have taken, for `amend` to compare with."""
        states = _states(objects)
        self._shards = self._shards or ShardWriter.for_states(states, self._accelerator, self.folder, self.scratch)
        self._on_writers(lambda: None, lambda: self._take_snapshots(states))

    def amend(self, step: int, objects: Mapping[str, Any], change_info: Callable[[Path, dict[str, Any]], None]) -> None:
        """Add to the last checkpoint the objects that have changed since, and let `change_info` edit its info.

        Existing files are not touched, and state.json is replaced last, so the checkpoint is intact at every moment.
        """
        states = _states(objects)
        folder = self.path(step)
        draft = self.folder / f"{_UNFINISHED}changes-{folder.name}"
        names: list[str] = []
        changed: dict[str, Snapshot] = {}

        def compare() -> None:
            snapshots = self._snapshots
            names.extend(name for name in states if name not in snapshots or not snapshots[name].matches(states[name]))

        def copy() -> None:
            changed.update(
                {f"{AFTER_EVALUATION}{name}": Snapshot(name, states[name]) for name in states if name in names}
            )

        def write() -> None:
            info = read_info(folder)
            # A killed job may have written these files already, without listing them in state.json.
            for name, snapshot in changed.items():
                file = folder / f"{name}.safetensors"
                with OwnFiles(folder, [file.name]).replacing(file.name) as unfinished:
                    snapshot.write(unfinished)
                info["files"][file.name] = sha256(file)
            if self._shards and names:
                for name, checksum in self._shards.checksums_of_all(draft).items():
                    OwnFiles(folder, [name]).put(name, draft / name)
                    info["files"][name] = checksum
                discard(draft)
                flush_to_disk(folder)
            change_info(folder, info)
            write_info(folder, info)

        self._on_writers(lambda: None, compare)
        if self._shards:
            names = [name for each in gather_objects(self._accelerator, names) for name in each]
        if self._is_writer:
            copy()
        if names:
            self._write_shards(draft, changed)
        self.after_writing(write)

    def add_info(self, step: int, facts: Mapping[str, Any]) -> None:
        """Add JSON facts to a checkpoint's state.json, unless it is gone."""

        def write() -> None:
            with suppress(DamagedError):
                write_info(self.path(step), {**read_info(self.path(step)), **facts})

        self.after_writing(write)

    def prune(self, keep: int, spare: Collection[int] = ()) -> None:
        """Remove old checkpoints. A `keep` of 0 keeps them all.

        Pruning keeps the newest `keep` checkpoints, those of the steps in `spare`, and the newest one that passes its
        checksum. It leaves the files that others have put into a checkpoint, and a checkpoint that is a link.
        """
        spared = set(map(self.path, spare))

        def remove() -> None:
            present = saved_checkpoints(self.folder)
            newest_valid = next((path for path in reversed(present) if self._is_intact(path)), None)
            for path in (path for path in present[:-keep] if path != newest_valid and path not in spared):
                remove_checkpoint(path)

        self.after_writing(remove)

    def after_writing(self, job: Callable[[], object]) -> None:
        """Run the job on rank 0 once all earlier writes are on disk. It is skipped if one of them fails."""
        if not self._in_background:
            on_main(self._accelerator, partial(self._run, job))
        elif self._accelerator.is_main_process:
            self._submit(job)

    def wait(self) -> None:
        """Wait until everything is written."""
        if self._shards:  # Rank 0's thread may be waiting for shards that another rank has failed to write.
            failure = None
            try:
                if not self._accelerator.is_main_process:
                    self._join_thread()
            except Exception as error:
                failure = str(error)
            for message in filter(None, gather_objects(self._accelerator, failure)):
                self.abandon(patience=0)
                raise UsageError(message)
            self._shards.give_up_after(_RECEIPT_SECONDS)
        on_main(self._accelerator, self._join_thread)
        if self._shards:
            self._shards.give_up_after(math.inf)

    def abandon(self, patience: float = _PATIENCE_SECONDS) -> None:
        """After an error, wait for the background writes to end, without waiting long for other ranks or raising."""
        if self._shards:
            self._shards.give_up_after(patience)
        with suppress(Exception):
            self._join_thread()

    @property
    def _is_writer(self) -> bool:
        return self._shards.is_writer if self._shards else self._accelerator.is_main_process

    def _on_writers(self, first: Callable[[], None], copy: Callable[[], None]) -> None:
        """Run `first` on rank 0, and then `copy` on each rank that writes. The others learn of rank 0's errors."""

        def on_rank_0() -> None:
            first()
            if not self._shards:
                copy()

        on_main(self._accelerator, on_rank_0)
        if self._shards and self._is_writer:
            copy()

    def _take_snapshots(self, states: Mapping[str, Any]) -> None:
        self._snapshots = {name: Snapshot(name, state, self._snapshots.get(name)) for name, state in states.items()}

    def _write_shards(self, draft: Path, snapshots: Mapping[str, Snapshot]) -> None:
        if self._shards and self._is_writer:
            self._submit(partial(self._shards.write, draft, snapshots))
        if self._shards and not self._in_background:
            self.wait()

    def _run(self, job: Callable[[], object]) -> None:
        self.before_writing()
        with _writing(self.folder):
            job()

    def _submit(self, job: Callable[[], object]) -> None:
        @watchdog.paused()
        def in_background() -> None:
            try:
                if self.failure is None:
                    self._run(job)
            except Exception as error:
                self.failure = error

        self._thread = self._thread or ThreadPoolExecutor(1, "checkpoints")
        self._thread.submit(in_background)

    def _join_thread(self) -> None:
        if self._thread:
            self._thread.shutdown()
        self._thread = None
        failure, self.failure = self.failure, None
        if failure:
            raise failure

    def _write(self, draft: Path, final: Path, info: dict[str, Any]) -> None:
        try:
            with _writing(final):
                if not self._shards:
                    discard_drafts(self.folder)
                    draft.mkdir(parents=True)
                files = {}
                for name, snapshot in self._snapshots.items():
                    snapshot.write(file := draft / f"{name}.safetensors")
                    files[file.name] = sha256(file)
                files |= self._shards.checksums_of_all(draft) if self._shards else {}
                write_info(draft, info | {"files": dict(sorted(files.items()))})
                flush_to_disk(draft)
                self.before_writing()
                move(draft, final)
                flush_to_disk(self.folder)
        finally:
            discard(draft)  # On a full disk, this frees room for the summary.
        self._known_intact.add(final)

    def _is_intact(self, path: Path) -> bool:
        with suppress(DamagedError):
            return path in self._known_intact or bool(verify(path))
        return False


def step_name(step: int) -> str:
    return f"step-{step:08d}"


def step_number(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def step_folders(folder: Path) -> list[Path]:
    """The checkpoints, oldest first."""
    found = (path for path in folder.glob("step-*") if re.fullmatch(r"step-\d{8,}", path.name))
    return sorted(found, key=step_number)


def saved_checkpoints(folder: Path) -> list[Path]:
    """The same, without the folders in which pruning has left only other people's files."""
    return [path for path in step_folders(folder) if (path / MANIFEST).exists()]


def newest_intact(
    folder: Path, check: Callable[[Path], object] = verify
) -> tuple[Path | None, dict[Path, DamagedError]]:
    """The newest checkpoint that passes the check, and the error of each newer one."""
    damaged: dict[Path, DamagedError] = {}
    for path in reversed(step_folders(folder)):
        try:
            check(path)
            return path, damaged
        except DamagedError as error:
            damaged[path] = error
    if damaged:
        causes = " ".join(map(str, damaged.values()))
        raise UsageError(f"No checkpoint in {folder} is intact. {causes} To start again, remove the run.")
    return None, {}


def newest_info(folder: Path) -> dict[str, Any]:
    """The newest state.json that can be read; empty if there is no checkpoint."""
    newest, _ = newest_intact(folder, read_info)
    return read_info(newest) if newest else {}


def remove_checkpoint(path: Path) -> None:
    """Without a readable state.json it is not known which files are the checkpoint's, so all of them stay."""
    with suppress(DamagedError):
        OwnFiles(path, own_files(read_info(path))).remove_all()


def set_aside(path: Path, prefix: str) -> Path:
    """Rename a checkpoint's folder, so that a run can come to that step again."""
    return move(path, path.with_name(f"{prefix}-{path.name}-{uuid.uuid4().hex[:4]}"))


def _states(objects: Mapping[str, Any]) -> dict[str, Any]:
    """A task may keep a tensor that is spread over the ranks in another way than by rows. It is made whole."""

    def storable(tensor: torch.Tensor) -> torch.Tensor:
        return whole(tensor) if is_sharded(tensor) and not is_split_by_rows(tensor) else tensor

    return {
        name: map_tensors(storable, as_states(item)) if isinstance(item, dict) else unwrapped(item).state_dict()
        for name, item in objects.items()
    }


def _flush_log(file: Path) -> None:
    with suppress(OSError):  # A log that has been removed, or cannot be written, must not cost the checkpoint.
        flush_to_disk(file)


def check_savable(objects: Mapping[str, Any]) -> None:
    """Raise now the error that the first save would raise."""
    for name, state in _states(objects).items():
        Snapshot(name, state, copy=False)


def restore(folder: Path, objects: Mapping[str, Any], device: torch.device) -> None:
    """Load the objects from files that have been verified."""
    mesh = mesh_of(each for item in objects.values() for each in _sharded_tensors(unwrapped(item)).values())
    for name, wrapped in objects.items():
        file = folder / f"{name}.safetensors"
        item = unwrapped(wrapped)
        state = load_nested(file) if mesh is None else _own_rows_of(load_nested(file, lazily=True), item, mesh)
        try:
            if isinstance(item, dict):
                state = with_objects(state, item, name.replace("task.", "self."), partial(_load_beside, device))
                item.clear()
                item.update(placed_on(device, state))
            else:
                _load_into(item, state)
        except (RuntimeError, ValueError) as error:
            raise AnotherRunError(f"{file} does not fit the {name} that was built: {error!s:.1000}") from error


def _sharded_tensors(item: Any) -> dict[str, Any]:
    """Those of a model by key, or those that an optimizer trains by name."""
    if isinstance(item, dict):
        return {}
    tensors = item.parameters_by_name if isinstance(item, NamedOptimizer) else item.state_dict()
    return {key: value for key, value in tensors.items() if is_sharded(value)}


def _own_rows_of(state: Any, item: Any, mesh: Any) -> Any:
    """Read a state's placeholders. What belongs to a sharded weight is sharded, however it was stored."""
    sharded = _sharded_tensors(item)
    if isinstance(item, NamedOptimizer):
        for number, name in enumerate(state["built"]["parameters"]):
            for key, value in state["state"].get(number, {}).items() if name in sharded else ():
                if getattr(value, "shape", None) == sharded[name].shape:
                    state["state"][number][key] = read(value, mesh)
    else:
        state.update({key: read(state[key], mesh) for key in sharded if key in state})
    return map_tensors(lambda each: read(each, mesh if getattr(each, "was_sharded", False) else None), state)


def _load_into(item: Any, state: Any) -> None:
    if isinstance(item, Optimizer):
        restore_optimizer(item, state)
    else:
        item.load_state_dict(with_versions(state, item) if isinstance(item, nn.Module) else state)


def _load_beside(device: torch.device, item: Any, state: Any) -> None:
    """An object may simply keep the tensors that it is given, so they go to the device if its own are there."""
    devices = {leaf.device.type for _, leaf in named_leaves(item.state_dict(), "") if isinstance(leaf, torch.Tensor)}
    _load_into(item, state if devices == {"cpu"} else map_tensors(lambda tensor: tensor.to(device), state))


def with_versions(state: Mapping[str, Any], model: nn.Module) -> Mapping[str, Any]:
    """Add the layers' version numbers, which a file lacks. Without them, some layers assume an old format."""
    versioned = OrderedDict(state)
    set_layer_versions(versioned, layer_versions(model.state_dict()))
    return versioned


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise UsageError(f"{path} could not be written: {error}. Earlier checkpoints are intact.") from error


def unwrapped(item: Any) -> Any:
    """The object inside DDP, compile and optimizer wrappers. Accelerate's `unwrap_model` would alter the wrapper."""
    if isinstance(item, nn.parallel.DistributedDataParallel):
        return unwrapped(item.module)
    if isinstance(item, AcceleratedOptimizer):
        return item.optimizer
    if isinstance(item, nn.Module) and (inner := without_compile_wrapper(item)) is not item:
        return unwrapped(inner)
    return item
