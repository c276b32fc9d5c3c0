"""A task's torchmetrics objects, which see one rank's batches in an evaluation and then get the state of all."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from copy import copy
from itertools import chain
from typing import TYPE_CHECKING, Any, NoReturn, TypeGuard

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from trainer.core.containers import map_tensors
from trainer.core.distributed import gather_objects
from trainer.core.errors import UsageError
from trainer.libraries.torchmetrics_internals import note_new_state, note_synced_state, reductions, refusing_to_sync

if TYPE_CHECKING:
    from torchmetrics import Metric

_MOST_ITEMS = 100


def is_metric_object(value: Any) -> bool:
    torchmetrics = sys.modules.get("torchmetrics")  # A task that has one has imported the package.
    return torchmetrics is not None and isinstance(value, torchmetrics.Metric | torchmetrics.MetricCollection)


class MetricObjects:
    """Those that an evaluation can reach from some named values, through dicts, lists and modules."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._values: Mapping[str, Any] = {}
        self._named: dict[int, tuple[tuple[str, ...], Any]] = {}
        """Each object, with the names that lead to it."""
        self._updated: set[int] = set()
        self._ways_to_sync: dict[int, Callable[[], bool]] = {}
        self.directions: dict[str, bool] = {}
        """Whether a higher value is better, by the name of each object that has said so."""
        self.were_used = False

    @contextmanager
    def emptied(self, values: Mapping[str, Any], keeps_results: bool) -> Iterator[None]:
        """They start empty, and do not wait for other ranks. Afterwards each gets back the state that it had.

        With `keeps_results`, one that was updated keeps the whole set's state instead, and so has no need to sync.
        """
        self._values = values
        before = {id(part): (_state_of(part), part.update_count) for part in self._find_parts()}
        for part in self._find_parts():
            part.to(self._accelerator.device).reset()
        may_wait = self._accelerator.num_processes > 1 and "torchmetrics" in sys.modules
        try:
            with refusing_to_sync(_refuse_syncing) if may_wait else nullcontext():
                yield
        finally:
            for part in self._find_parts():
                part.distributed_available_fn = self._ways_to_sync[id(part)]
                if keeps_results and id(part) in self._updated:
                    note_synced_state(part)
                elif id(part) in before:
                    _set_state(part, *before[id(part)])
                else:
                    part.reset()
            self._values, self._named, self._updated, self._ways_to_sync = {}, {}, set(), {}

    def without_objects(self, results: Any) -> Any:
        """An `eval_step` that updates such objects may return nothing, or return them under their metrics' names."""
        if not isinstance(results, Mapping):
            return {} if results is None and self._find_parts() else results
        self._named |= {id(value): ((name,), value) for name, value in results.items() if is_metric_object(value)}
        return {name: value for name, value in results.items() if not is_metric_object(value)}

    def pool(self) -> None:
        """Give the objects the state of all ranks'. torchmetrics' own way needs every rank to have had a batch."""
        parts = self._find_parts()
        if parts and self._accelerator.num_processes > 1:
            own = [map_tensors(Tensor.cpu, _state_of(part)) if part.update_count else None for part in parts]
            for part, *states in zip(parts, *gather_objects(self._accelerator, own), strict=True):
                if states := [state for state in states if state is not None]:
                    reducers = reductions(part)
                    pooled = {name: _reduce([each[name] for each in states], reducers[name]) for name in states[0]}
                    _set_state(part, pooled, len(states))
        self._updated = {id(part) for part in parts if part.update_count}
        self.were_used |= bool(self._updated)
        for prefix, name, metric in self._updated_objects():
            for key, member in _members(name, metric).items():
                if member.higher_is_better is not None:
                    self.directions[prefix + key] = member.higher_is_better

    def results(self) -> dict[str, Any]:
        """The numbers and vectors of those that the evaluation has given a batch. Matrices and curves are left out."""
        return {
            prefix + key: value
            for prefix, name, metric in self._updated_objects()
            for key, value in computed(name, metric).items()
            if isinstance(value, Tensor) and value.ndim < 2
        }

    def _updated_objects(self) -> Iterator[tuple[str, str, Any]]:
        """Each with a prefix and its name. If two would log the same name, the prefix is the way to each."""
        objects = [
            (path, metric)
            for path, metric in self._named.values()
            if any(part.update_count for part in metric.modules() if _has_state(part))
        ]
        uses = Counter(key for path, metric in objects for key in _members(path[-1], metric))
        for path, metric in objects:
            way = path[:-1] if _has_state(metric) else path
            is_ambiguous = any(uses[key] > 1 for key in _members(path[-1], metric))
            yield "".join(f"{name}_" for name in way if is_ambiguous and name[0] != "_"), path[-1], metric

    def _find_parts(self) -> list["Metric"]:
        """Each object that has a state, also inside a collection. `eval_step` may have created some since.

        From here to the end of the evaluation, none of them waits for the other ranks.
        """
        if "torchmetrics" not in sys.modules:
            return []
        for name, value in self._values.items():
            for path, metric in _search((name,), value, depth=3):
                self._named.setdefault(id(metric), (path, metric))
        modules = (part for _, metric in self._named.values() for part in metric.modules())
        parts = {id(part): part for part in modules if _has_state(part)}
        for key, part in parts.items():
            self._ways_to_sync.setdefault(key, part.distributed_available_fn)
            part.distributed_available_fn = _is_never_distributed
        return list(parts.values())


def computed(name: str, metric: Any) -> dict[str, Any]:
    """A collection's values keep their own names, and those of any other object begin with `name`."""
    result = metric.compute()
    if not isinstance(result, Mapping):
        return {name: result}
    is_collection = not _has_state(metric)
    return {key if is_collection or key.startswith(name) else f"{name}_{key}": value for key, value in result.items()}


def _has_state(value: Any) -> TypeGuard["Metric"]:
    """A collection has none of its own."""
    return isinstance(value, sys.modules["torchmetrics"].Metric)


def _is_never_distributed() -> bool:
    return False


def _refuse_syncing() -> NoReturn:
    raise UsageError(
        "A torchmetrics object that the Trainer has not found would wait for the other ranks in compute(), and they "
        "do not call it. Create it before the evaluation, as an attribute of the task or of a model. The Trainer then "
        "joins the ranks' states for it."
    )


def _set_state(part: "Metric", state: dict[str, Any], count: int) -> None:
    for name, value in map_tensors(lambda tensor: tensor.to(part.device), state).items():
        setattr(part, name, value)
    note_new_state(part, count)


def _members(name: str, metric: Any) -> dict[str, Any]:
    return {name: metric} if _has_state(metric) else dict(metric.items())


def _search(path: tuple[str, ...], value: Any, depth: int) -> Iterator[tuple[tuple[str, ...], Any]]:
    if is_metric_object(value):
        yield path, value
    elif isinstance(value, nn.Module):
        for attribute, child in value.named_children():
            inner = (*path[:-1], f"{path[-1]}_{attribute}") if attribute.isdecimal() else (*path, attribute)
            yield from _search(inner, child, depth)
    elif depth and isinstance(value, dict | list | tuple) and len(value) <= _MOST_ITEMS:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            inner = (*path, key) if isinstance(key, str) and key else (*path[:-1], f"{path[-1]}_{key}")
            yield from _search(inner, item, depth - 1)


def _state_of(metric: "Metric") -> dict[str, Any]:
    """A copy, because `reset` works in place."""
    return {
        name: value.clone() if isinstance(value, Tensor) else copy(value) for name, value in metric.metric_state.items()
    }


def _reduce(values: list[Any], reduction: Any) -> Any:
    if isinstance(values[0], list):
        return list(chain.from_iterable(values))
    return reduction(torch.stack(values)) if reduction else torch.stack(values)
