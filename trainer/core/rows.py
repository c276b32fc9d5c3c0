"""Single samples: their names, and their rows along the first dimension of a batch that has been made already."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Subset

from trainer.core.containers import map_tensors, named_leaves


def name_of_sample(dataset: Any, index: int) -> str:
    """By the dataset's `sample_name`, also through a Subset; or else its index."""
    subsets = []
    while isinstance(dataset, Subset) and not hasattr(dataset, "sample_name"):
        subsets.append(dataset)
        dataset = dataset.dataset
    if not hasattr(dataset, "sample_name"):
        return str(index)
    for subset in subsets:
        index = int(subset.indices[index])
    return str(dataset.sample_name(index))


def lengths_in(batch: Any) -> list[int]:
    leaves = (leaf for _, leaf in named_leaves(batch, ""))
    return [leaf.size(0) for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim]


def with_rows(batch: Any, samples: int, rows: list[int]) -> Any:
    """A batch of those of its samples. What has no item for each sample stays as it is."""
    if isinstance(batch, Mapping) and hasattr(batch, "__setitem__"):
        changed: Any = copy.copy(batch)
        changed.update({key: with_rows(item, samples, rows) for key, item in batch.items()})
        return changed
    if has_item_per_sample(batch, samples):
        return type(batch)(batch[row] for row in rows)
    if isinstance(batch, list | tuple):
        items = [with_rows(item, samples, rows) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)

    def rows_of(tensor: Tensor) -> Tensor:
        return tensor[rows] if tensor.layout == torch.strided and tensor.shape[:1] == (samples,) else tensor

    return map_tensors(rows_of, batch)


def has_item_per_sample(nest: Any, samples: int) -> bool:
    """Whether this is a list of names or of unstacked tensors, rather than a few batched things."""
    if not isinstance(nest, list | tuple) or len(nest) != samples or hasattr(nest, "_fields"):
        return False
    return not all(isinstance(item, list | tuple) or getattr(item, "shape", [0])[:1] == (samples,) for item in nest)
