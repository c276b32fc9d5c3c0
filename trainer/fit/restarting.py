"""For --restart: moving aside a run that is another one, and putting the task back as `fit` found it."""

import copy
from collections.abc import Callable
from functools import partial
from itertools import count
from os.path import lexists
from pathlib import Path
from typing import Any

from torch import Tensor

from trainer.core.containers import map_tensors
from trainer.core.distributed import on_main
from trainer.core.errors import AnotherRunError, UsageError
from trainer.core.files import writing
from trainer.core.ownership import move
from trainer.core.run_files import has_checkpoints
from trainer.core.stateful import as_states, with_objects
from trainer.fit.runtime import Runtime
from trainer.fit.undoing import Memory
from trainer.models.preparing import LayerFlags


class Restart:
    """That the run is another may be seen only when its checkpoint has been loaded into the user's own objects."""

    def __init__(self, runtime: Runtime) -> None:
        task = runtime.task
        self._runtime = runtime
        self._attributes, self._settings, self._built = dict(vars(task)), dict(vars(task.config)), set(vars(runtime))
        self._before_building = Memory()
        self._before_building.add_object(task)
        self.undo_loading: list[Callable[[], object]] = []
        self.has_moved_run = False

    def before_loading(self) -> None:
        runtime, state = self._runtime, self._runtime.task.state
        self.undo_loading = [
            runtime.remember_weights(),
            runtime.given.remember(),
            runtime.attributes.remember(),
            LayerFlags(runtime.models.by_name).reset,
            partial(_put_back, state, copy.deepcopy(map_tensors(Tensor.detach, as_states(state)))),
        ]

    def move_aside(self, folder: Path, error: AnotherRunError) -> None:
        """Call it while the run is locked. A folder without checkpoints is not what the error is about."""
        task = self._runtime.task
        needed = [
            Path.cwd(),
            *(Path(each).resolve() for each in (task.config.initial_checkpoint, task.config.fork) if each),
        ]
        if aside := on_main(task.accelerator, lambda: has_checkpoints(folder) and _move_aside(folder, needed)):
            task.log.info(f"{error.finding} It has been moved to {aside}, and this run begins anew.")
            self.has_moved_run = True

    def reset_task(self) -> None:
        runtime, task = self._runtime, self._runtime.task
        for undo in self.undo_loading:
            undo()
        runtime.attributes.forget()
        task.progress = self._attributes["progress"]
        # What the task has built may follow the stored run, as a hold-out of images does. But a model that was
        # passed in may have been changed in place, and must not be built on twice.
        is_built_anew = task.given_model is None and "models" not in self._built and not runtime.parallel.splits_weights
        if is_built_anew or not runtime.has_models:
            self._before_building.put_back()
            vars(task).clear()
            vars(task).update(self._attributes)
            for name in vars(runtime).keys() - self._built:
                delattr(runtime, name)
            vars(task.config).update(self._settings)
        task.config.tf32 = self._settings["tf32"]
        runtime.use_precision(self._settings["precision"])


def _put_back(state: dict[str, Any], saved: dict[str, Any]) -> None:
    restored = with_objects(saved, state, "self.state", lambda item, values: item.load_state_dict(values))
    state.clear()
    state.update(restored)


def _move_aside(folder: Path, needed: list[Path]) -> Path:
    for path in (path for path in needed if path.is_relative_to(folder)):
        raise UsageError(f"--restart cannot move {folder}, as the new run needs {path}. Give another --output.")
    names = (folder.with_name(f"{folder.name}.{number}") for number in count(1))
    with writing(folder):
        return move(folder, next(name for name in names if not lexists(name)))
