"""Where a loader's samples come from. One source is chosen when the loader is made, and nothing else asks which."""

from typing import Any

from torch.utils.data import SequentialSampler

from trainer.core.errors import UsageError
from trainer.data.fetching import BatchDataset
from trainer.data.shards import shards_of
from trainer.data.sources.contiguous import Contiguous
from trainer.data.sources.drawn import Drawn, is_function
from trainer.data.sources.indexed import Indexed
from trainer.data.sources.iterated import Iterated, is_iterable, is_map_style
from trainer.data.sources.lanes import Lanes
from trainer.data.sources.sampled import Sampled
from trainer.data.sources.source import Source
from trainer.libraries.torch_internals import is_sampler_of_iterable


def choose_source(
    dataset: Any,
    sampler: Any,
    batch_sampler: Any,
    weights: Any,
    repeats: int,
    batch_size: int | None,
    *,
    contiguous: bool = False,
    batches: int | None = None,
    is_batched: bool = False,
) -> Source:
    """With `is_batched`, each of the dataset's items is a whole batch."""
    chooses_samples = sampler is not None or weights is not None or repeats != 1
    if is_function(dataset):
        if chooses_samples or contiguous or batch_sampler is not None:
            raise UsageError("A function draws its own samples, and takes no sampler, weights, repeats or contiguous=.")
        return Drawn(dataset, batches)
    check_dataset(dataset)
    if batches is not None:
        raise UsageError("batches= is for a function. To evaluate on a part of a dataset, give a Subset of it.")
    if contiguous:
        in_order = batch_sampler is None or type(getattr(batch_sampler, "sampler", None)) is SequentialSampler
        has_indices = is_map_style(dataset) and not (is_iterable(dataset) or shards_of(dataset))
        if chooses_samples or not (in_order and has_indices):
            raise UsageError(
                "contiguous=True reads a dataset with indices in its order. Give no iterable, shuffle, sampler, "
                "weights or repeats. A list will do."
            )
        return Contiguous(dataset, getattr(batch_sampler, "batch_size", None))
    if repeats < 1:
        raise UsageError(f"repeats is {repeats}, but must be at least 1.")
    given = {"sampler=": sampler, "a DataLoader or batch_sampler=": batch_sampler}
    samplers = [name for name, value in given.items() if value is not None]
    others = ["weights= or --balanced-sampling"] * (weights is not None) + ["repeats= or --aug-repeats"] * (repeats > 1)
    iterable = dataset.iterable if isinstance(dataset, BatchDataset) else dataset if is_iterable(dataset) else None
    if iterable is not None:
        is_in_data_loader = is_sampler_of_iterable(getattr(batch_sampler, "sampler", None))
        if others or sampler is not None or not (batch_sampler is None or is_in_data_loader):
            raise UsageError(
                "An iterable gives its samples in its own order, and cannot take a sampler, weights or repeats."
            )
        return Iterated(dataset, iterable, batch_sampler.batch_size if is_in_data_loader else None, is_batched)
    if shards := shards_of(dataset):
        if samplers or weights is not None:
            raise UsageError(
                "Data in shards is read in an order of its own, and cannot take a sampler, a DataLoader or weights. "
                "Give self.loader the dataset alone, or make a pack without --shard-size."
            )
        return Lanes(dataset, shards, repeats)
    if not samplers:
        return Indexed(dataset, weights, repeats)
    if len(names := samplers + others + ["batch_size="] * (batch_sampler is not None and batch_size is not None)) > 1:
        raise UsageError(f"A loader was given {names[0]}, and also {names[1]}. Give only one of them.")
    return Sampled(dataset, batch_sampler if sampler is None else sampler, gives_batches=sampler is None)


def check_dataset(dataset: Any) -> None:
    if not (is_map_style(dataset) or is_iterable(dataset) or isinstance(dataset, BatchDataset)):
        raise UsageError(f"{type(dataset).__name__} is not a dataset. It needs __len__ and __getitem__, or __iter__.")
