"""The numbers and tensors that a task keeps in plain attributes. Those that change in training are saved."""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.core.checksums import checksum_of_array
from trainer.core.distributed import gather_objects
from trainer.core.shards import is_sharded

if TYPE_CHECKING:
    from trainer.trainer import Trainer

_KEY = "__attributes__"  # in the saved `self.state`
_CONTAINERS = list, dict, set, deque
_MOST_BYTES = 64 << 20  # Of a larger tensor, which is most likely data, only a sample is looked at.


class Attributes:
    """A flag is not saved: it often says that something has been set up, which a new process must do again."""

    def __init__(self, task: Callable[[], "Trainer"]) -> None:
        self._task = task
        self._at_start: dict[str, Any] = {}
        self._changed: set[str] = set()
        self._loaded: dict[str, Any] = {}

    def note_start(self) -> None:
        """What the task has at this moment, any start gives it."""
        self._at_start = {name: _mark(value) for name, value in self._values().items()}

    @contextmanager
    def rebuilt_at_each_start(self) -> Iterator[None]:
        """For a hook that a resumed run calls too, such as `build_optimizers`."""
        self._note_changes()
        yield
        self.note_start()

    def with_state(self) -> dict[str, Any]:
        """`self.state`, and each rank's changed attributes if there are any. Every rank must call it."""
        task = self._task()
        self._note_changes()
        values = self._values()
        own = {name: values[name] for name in sorted(self._changed) if name in values}
        portable = {name: (_on_cpu(value), getattr(value, "is_cpu", True)) for name, value in own.items()}
        by_rank = gather_objects(task.accelerator, portable)
        marks = [{name: _mark(value) for name, (value, _) in theirs.items()} for theirs in by_rank]
        are_alike = all(theirs == marks[0] for theirs in marks)
        return task.state | {_KEY: by_rank[:1] if are_alike else by_rank} if any(by_rank) else task.state

    def take_from_state(self) -> None:
        """Call it when `self.state` has been loaded. On another number of ranks, each gets rank 0's values."""
        task = self._task()
        by_rank = task.state.pop(_KEY, [{}])
        own = task.accelerator.process_index if len(by_rank) == task.accelerator.num_processes else 0
        self._loaded = by_rank[own]
        self._changed |= self._loaded.keys()
        self.apply_loaded()

    def apply_loaded(self) -> None:
        """Call it again after whatever a start runs that may change them, such as the trial evaluation."""
        task = self._task()
        for name, (value, was_on_cpu) in self._loaded.items():
            value = value.to("cpu" if was_on_cpu else task.device) if isinstance(value, Tensor) else value
            vars(task)[name] = _filled(vars(task).get(name), value)

    def remember(self, with_containers: bool = True) -> Callable[[], None]:
        """The result puts back the attributes that the task has now, and what its lists, dicts and sets hold."""
        task = self._task()
        before = self._values()
        copies = {name: _copy_of(value) for name, value in before.items()}
        containers = [each for each in vars(task).values() if with_containers and type(each) in _CONTAINERS]
        contents = list(map(copy.copy, containers))

        def put_back() -> None:
            for name, value in before.items():
                now = getattr(task, name, None)
                # Where None has given way to an object, the task has set something up, and may not do so twice.
                if (restored := _filled(value, copies[name])) is not now and _is_kept(now):
                    vars(task)[name] = restored
            for container, items in zip(containers, contents, strict=True):
                container.clear()
                (container.extend if isinstance(container, list | deque) else container.update)(items)

        return put_back

    def forget(self) -> None:
        """For a run that begins anew."""
        self._changed, self._loaded = set(), {}

    def _note_changes(self) -> None:
        unset = _mark(None)
        values = self._values()
        self._changed |= {name for name, value in values.items() if _mark(value) != self._at_start.get(name, unset)}

    def _values(self) -> dict[str, Any]:
        task = self._task()
        found: dict[str, Any] = {}
        for owner in (*reversed(type(task).__mro__), task):
            found |= {name: value for name, value in vars(owner).items() if not name.startswith("__")}
        buffers = {id(buffer) for model in task.models.values() for buffer in model.buffers()}
        return {
            name: value
            for name, value in found.items()
            if _is_kept(value)
            and id(value) not in buffers
            and not isinstance(getattr(type(task), name, None), cached_property)
        }


def _is_kept(value: Any) -> bool:
    if isinstance(value, Tensor):
        is_dense = value.layout == torch.strided and not (value.is_nested or value.is_quantized or value.is_meta)
        return is_dense and not (isinstance(value, nn.Parameter) or is_sharded(value))
    if type(value) is np.ndarray or isinstance(value, np.number):
        return value.dtype.kind in "biuf"
    return value is None or type(value) in (int, float)


def _mark(value: Any) -> Any:
    return checksum_of_array(value, _MOST_BYTES) if isinstance(value, Tensor | np.ndarray) else repr(value)


def _on_cpu(value: Any) -> Any:
    return value.detach().as_subclass(Tensor).cpu() if isinstance(value, Tensor) else value


def _copy_of(value: Any) -> Any:
    if getattr(value, "nbytes", 0) > _MOST_BYTES:
        return value
    return value.detach().clone() if isinstance(value, Tensor) else copy.copy(value)


def _filled(live: Any, value: Any) -> Any:
    """`live` with those values, where it can hold them, as something else may refer to it too."""
    if live is value or _mark(live) == _mark(value):
        return live
    is_alike = type(live) is type(value) is Tensor and (live.shape, live.dtype) == (value.shape, value.dtype)
    if is_alike and live.is_contiguous() and live.grad_fn is None and not live.is_inference():
        live.detach().copy_(value)
        return live
    return _copy_of(value)
