"""The private names of Hugging Face's datasets."""

from collections.abc import Iterator
from typing import Any


def operations_of(stream: Any) -> Iterator[Any]:
    """The chain of operations that an IterableDataset stands for. Nothing public says how it shuffles or mixes."""
    waiting = [stream._ex_iterable]
    while waiting:
        yield (step := waiting.pop())
        waiting += [step.ex_iterable] if hasattr(step, "ex_iterable") else getattr(step, "ex_iterables", ())


def selected_rows(dataset: Any) -> Any:
    """The table of row numbers that `select`, `shuffle` or `filter` has left, or None. It has no public name."""
    return dataset._indices
