"""What a tool examines: a task that it can have as often as it likes, with some settings changed."""

import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.core.errors import UsageError
from trainer.data.sources.sampled import dataset_of
from trainer.fit.runtime import runtime_of
from trainer.fit.snapshot import Snapshot
from trainer.run.saved import find_saved
from trainer.settings.references import resolve

if TYPE_CHECKING:
    from trainer.trainer import Trainer

NO_OUTPUTS: dict[str, Any] = {"report": False, "tracker": [], "quick": False, "restart": False}
NO_OUTPUTS |= {"profile_steps": None, "watch": None, "time_limit": None, "save_interval": 0}


class Subject(ABC):
    settings: dict[str, Any]

    @abstractmethod
    def task(self, changes: dict[str, Any], mixin: type | None = None) -> AbstractContextManager["Trainer"]:
        """The task before its `fit`, with the mixin's methods ahead of its own."""

    def for_other_processes(self) -> "Subject":
        return self

    def loaded(self, checkpoint: Path, weights: str, changes: dict[str, Any], mixin: type) -> "Trainer":
        """As `load` gives it. It is for a process that does nothing else."""
        task = self.task(changes, mixin).__enter__()
        runtime_of(task).load(find_saved(checkpoint, weights))
        return task


@dataclass
class Recipe(Subject):
    """A task that is built from its settings alone."""

    reference: str
    settings: dict[str, Any]
    prepare: Callable[["Trainer"], None] | None = None

    @contextmanager
    def task(self, changes: dict[str, Any], mixin: type | None = None) -> Iterator["Trainer"]:
        kind = _with_mixin(resolve(self.reference), mixin)
        task = kind(kind.Config(**self.settings | changes))
        runtime_of(task).is_under_examination = True
        if self.prepare:
            self.prepare(task)
        yield task

    def loaded(self, checkpoint: Path, weights: str, changes: dict[str, Any], mixin: type) -> "Trainer":
        settings = self.settings | changes
        again = {name: settings[name] for name in ("device", "workers", "model") if settings.get(name) is not None}
        task = _with_mixin(resolve(self.reference), mixin).load(checkpoint, weights=weights, **again)
        runtime_of(task).is_under_examination = True
        return task


class _Parts(NamedTuple):
    """What the Trainer's constructor is given again. The task's own is not run a second time."""

    base: type["Trainer"]
    config: type
    given: dict[str, Any]
    models: dict[str, nn.Module] | None


class Instance(Subject):
    """A Trainer that a program has made. Its hooks may refer to it or its model by any name, so it is not copied.

    It is set back to how its first `fit` found it, lent, and then put back as it was.
    """

    def __init__(self, task: "Trainer", call: str) -> None:
        runtime = runtime_of(task)
        if runtime.session or runtime.was_loaded:
            raise UsageError(f"{call} is for a Trainer that could fit: not one that is training, or was loaded.")
        for data in map(dataset_of, (task.train_data, task.val_data)):
            if isinstance(data, Iterator):
                raise UsageError(f"{call} would use up data that is an iterator. Give an object with __iter__.")
        self._task, self._call = task, call
        self.settings = (runtime.origin and runtime.origin.settings) or runtime.settings_to_rebuild(vars(task.config))

    @contextmanager
    def task(self, changes: dict[str, Any], mixin: type | None = None) -> Iterator["Trainer"]:
        with self._lent(is_sharded=bool((self.settings | changes).get("shard"))) as parts:
            yield _construct(self._task, parts, self.settings | changes, mixin)

    def for_other_processes(self) -> Subject:
        import cloudpickle  # Unlike pickle, it takes the classes and functions of a script or a notebook.

        class Pickler(cloudpickle.Pickler):
            def reducer_override(self, value: Any) -> Any:
                """An optimizer would leave out its own attributes. A scheduler has wrapped its `step`."""
                if not isinstance(value, Optimizer):
                    return super().reducer_override(value)
                return object.__new__, (type(value),), {key: vars(value)[key] for key in vars(value).keys() - {"step"}}

        module: Any = SimpleNamespace(__name__="cloudpickle", Pickler=Pickler)
        with self._lent(is_sharded=False) as parts:
            try:
                torch.save((self._task, parts), content := io.BytesIO(), pickle_module=module)
            except Exception as error:
                raise UsageError(
                    f"{self._call} sends the task to other processes, and it holds something that cannot be sent: "
                    f"{error}. Open files and connections on first use."
                ) from error
        return _Sent(content.getvalue(), self.settings)

    @contextmanager
    def _lent(self, is_sharded: bool) -> Iterator[_Parts]:
        task = self._task
        runtime, kind, attributes = runtime_of(task), type(task), dict(vars(task))
        now = Snapshot(runtime, is_kept=False)
        origin = runtime.origin or now
        is_sharded = is_sharded or (runtime.parallel.splits_weights and origin is not now)
        if is_sharded and task.accelerator.num_processes > 1 and origin.has_modules:
            raise UsageError(
                f"{self._call} cannot undo the sharding of a model that was passed in or built early. Build it in "
                "build_models, or call this on a new Trainer without --shard."
            )
        try:
            origin.put_back()
            vars(task).clear()
            vars(task).update(origin.attributes)
            yield _Parts(runtime.base, origin.config, origin.parts, origin.models)
        finally:
            task.__class__ = kind
            vars(task).clear()
            vars(task).update(attributes)
            now.put_back()


@dataclass
class _Sent(Subject):
    content: bytes
    settings: dict[str, Any]

    @contextmanager
    def task(self, changes: dict[str, Any], mixin: type | None = None) -> Iterator["Trainer"]:
        task, parts = torch.load(io.BytesIO(self.content), "cpu", weights_only=False)
        if changes.get("precision") == "fp64":  # Its own constructor, which made these, ran in another precision.
            for name, value in vars(task).items():
                if isinstance(value, nn.Module) or (isinstance(value, Tensor) and value.is_floating_point()):
                    vars(task)[name] = value.double()
        yield _construct(task, parts, self.settings | changes, mixin)


def _construct(task: "Trainer", parts: _Parts, settings: dict[str, Any], mixin: type | None) -> "Trainer":
    own = dict(vars(task))
    task.__class__ = _with_mixin(type(task), mixin)
    parts.base.__init__(task, parts.config(**settings), **parts.given)
    vars(task).update(own)
    runtime = runtime_of(task)
    runtime.is_under_examination, runtime.built_models = True, parts.models
    return task


def _with_mixin(kind: type["Trainer"], mixin: type | None) -> type["Trainer"]:
    """It has the task's name, under which a run is stored."""
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "Config": kind.Config}
    return type(kind.__name__, (mixin, kind), names) if mixin else kind
