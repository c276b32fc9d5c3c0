"""The numbers and tensors that a task keeps in plain attributes. Those that change in training are saved."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from trainer.core.checksums import checksum_of_array
from trainer.core.distributed import gather_objects
from trainer.fit.undoing import MOST_BYTES, Memory, copy_of, fill, is_plain_array

if TYPE_CHECKING:
    from trainer.trainer import Trainer

_KEY = "__attributes__"  # in the saved `self.state`
_COLLECTIONS = list, dict, set


class Attributes:
    """A value may only say that something has been set up, which a new process must do again.

    So a flag is never saved, and nothing is saved for a task that has put an object into an attribute in training.
    """

    def __init__(self, task: Callable[[], "Trainer"]) -> None:
        self._task = task
        self._at_start: dict[str, Any] = {}
        self._changed: set[str] = set()
        self._has_set_up_an_object = False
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
        own = {} if self._has_set_up_an_object else self._changed_values()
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
        device = self._task().device
        self._set(
            {
                name: value.to("cpu" if was_on_cpu else device) if isinstance(value, Tensor) else value
                for name, (value, was_on_cpu) in self._loaded.items()
            }
        )

    def _set(self, values: dict[str, Any]) -> None:
        attributes = vars(self._task())
        for name, value in values.items():
            if not fill(attributes.get(name), value):
                attributes[name] = copy_of(value)

    def remember(self) -> Callable[[], None]:
        """The result puts back all the attributes that the task has now."""
        task = self._task()
        memory = Memory(self._changed_values().values())
        memory.add_object(task, but=["state", "train_data", "val_data"])
        return memory.put_back

    def remember_changed(self) -> Callable[[], None]:
        """The result puts back those that a checkpoint would hold now."""
        copies = {name: copy_of(value) for name, value in self._changed_values().items()}
        return lambda: self._set(copies)

    def forget(self) -> None:
        """For a run that begins anew."""
        self._changed, self._loaded, self._has_set_up_an_object = set(), {}, False

    def _changed_values(self) -> dict[str, Any]:
        values = self._values() if self._changed else {}
        return {name: values[name] for name in sorted(self._changed & values.keys()) if _is_saved(values[name])}

    def _note_changes(self) -> None:
        for name, value in self._values().items():
            if _mark(value) != self._at_start.get(name, _mark(None)):
                self._changed.add(name)
                self._has_set_up_an_object |= not _is_saved(value)

    def _values(self) -> dict[str, Any]:
        """Without those that our own classes declare, and without the models' buffers."""
        task = self._task()
        found: dict[str, Any] = {}
        for owner in (*reversed(type(task).__mro__), task):
            found |= {name: value for name, value in vars(owner).items() if owner is task or _is_saved(value)}
        ours = {name for owner in type(task).__mro__ if owner.__module__.startswith("trainer.") for name in vars(owner)}
        ours -= {"carry", "unit"}  # A task that has no use for ours may keep a number under such a name.
        buffers = {id(buffer) for model in task.models.values() for buffer in model.buffers()}
        return {
            name: value
            for name, value in found.items()
            if not (name in ours or name.startswith("__") or isinstance(value, bool | str) or id(value) in buffers)
            and not isinstance(getattr(type(task), name, None), cached_property)
            and not type(value).__module__.startswith(("trainer.", "torchmetrics."))
        }


def _is_saved(value: Any) -> bool:
    return value is None or type(value) in (int, float) or isinstance(value, np.number) or is_plain_array(value)


def _mark(value: Any) -> Any:
    """It changes with the value. A list that gives way to another is a task's notes, and no object that it sets up."""
    if is_plain_array(value):
        return checksum_of_array(value, MOST_BYTES)
    return repr(value) if _is_saved(value) else type(value) if isinstance(value, _COLLECTIONS) else id(value)


def _on_cpu(value: Any) -> Any:
    return value.detach().as_subclass(Tensor).cpu() if isinstance(value, Tensor) else value
