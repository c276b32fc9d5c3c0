"""What must not be done to a stream of `datasets`, or to an iterable that wraps one, lest it give other samples."""

import sys
from collections.abc import Iterator
from typing import Any

from trainer.data.generators import search
from trainer.libraries.datasets_internals import operations_of


def picks_by_position(iterable: Any) -> bool:
    """Whether it has been through `take`, `skip` or a function `with_indices`, as for a validation split.

    The positions change if the stream is sharded, or if its epoch is set, which reorders its files.
    """
    return any(
        hasattr(step, "split_when_sharding") or getattr(step, "with_indices", False) for step in _steps(iterable)
    )


def ends_with_shortest_source(iterable: Any) -> bool:
    """Whether it interleaves sources until one ends. Each shard of it would end with its own shortest part."""
    return any(getattr(step, "stopping_strategy", None) == "first_exhausted" for step in _steps(iterable))


def _steps(iterable: Any) -> Iterator[Any]:
    kind = getattr(sys.modules.get("datasets.iterable_dataset"), "IterableDataset", None)
    for _, stream in search({"iterable": iterable}, kind) if kind else ():
        yield from operations_of(stream)
