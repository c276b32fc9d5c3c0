"""What a tool examines: a task that it can have as often as it likes, with some settings changed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trainer.fit.runtime import runtime_of

if TYPE_CHECKING:
    from trainer.trainer import Trainer

NO_OUTPUTS: dict[str, Any] = {"report": False, "tracker": [], "quick": False, "restart": False, "profile_steps": None}


class Subject(ABC):
    settings: dict[str, Any]

    @abstractmethod
    def task(self, changes: dict[str, Any], mixin: type | None = None) -> AbstractContextManager["Trainer"]:
        """The task before its `fit`, with the mixin's methods ahead of its own."""


@dataclass
class Recipe(Subject):
    """A task that is built from its settings alone."""

    kind: type["Trainer"]
    settings: dict[str, Any]
    prepare: Callable[["Trainer"], None] | None = None

    @contextmanager
    def task(self, changes: dict[str, Any], mixin: type | None = None) -> Iterator["Trainer"]:
        kind = with_mixin(self.kind, mixin)
        task = kind(kind.Config(**self.settings | changes))
        runtime_of(task).is_under_examination = True
        if self.prepare:
            self.prepare(task)
        yield task


def with_mixin(kind: type["Trainer"], mixin: type | None) -> type["Trainer"]:
    """It has the task's name, under which a run is stored."""
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return type(kind.__name__, (mixin, kind), names) if mixin else kind
