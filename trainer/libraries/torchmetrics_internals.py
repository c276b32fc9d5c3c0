"""The private names of torchmetrics. It is not imported here: a task that has one of its objects has done that."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from torchmetrics import Metric


def reductions(metric: "Metric") -> dict[str, Any]:
    """The function that joins each state of several ranks. The public `merge_state` refuses some metrics."""
    return metric._reductions


def note_new_state(metric: "Metric", updates: int) -> None:
    """After its state has been assigned. `compute` would otherwise warn that it is empty, or give its last result."""
    metric._update_count = updates
    metric._computed = None


def note_synced_state(metric: "Metric") -> None:
    """It has the state of all ranks, so `compute` must not sync it again. Its next `forward` undoes this."""
    metric._to_sync = False


@contextmanager
def refusing_to_sync(refuse: Callable[[], NoReturn]) -> Iterator[None]:
    """Inside, an object that is about to wait for the other ranks calls `refuse`.

    It changes the class, because it is for the objects that cannot be found, such as those that are yet to be made.
    """
    metric_class = sys.modules["torchmetrics"].Metric
    sync = metric_class._sync_dist
    metric_class._sync_dist = lambda *_, **__: refuse()
    try:
        yield
    finally:
        metric_class._sync_dist = sync
