"""Data that is put on the device once, so that a batch is only an index into it, and needs no worker.

A resident batch has the very values that a worker would give. So it may depend on the memory whether data is resident.
"""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from trainer.core.devices import is_asynchronous
from trainer.data.order import Job
from trainer.data.placing import Placer
from trainer.libraries.torch_internals import count_changes

_SHARE_OF_FREE_MEMORY = 0.1
_MOST_BYTES_ON_CPU = 1 << 30


class Resident(ABC):
    @abstractmethod
    def batch(self, job: Job) -> Any:
        """On the device; or None, if this one must be loaded in the ordinary way."""

    @abstractmethod
    def release(self) -> None:
        """Free the device's memory, until the next batch is asked for."""


def fits_well(size: int, device: torch.device) -> bool:
    if device.type == "cpu":
        return size <= _MOST_BYTES_ON_CPU
    module = torch.get_device_module(device)
    return hasattr(module, "mem_get_info") and size <= _SHARE_OF_FREE_MEMORY * module.mem_get_info(device)[0]


class ResidentTensors(Resident):
    """A TensorDataset, or a Subset of one. A tensor that a hook changes or replaces is copied again."""

    def __init__(self, subsets: list[Subset], dataset: TensorDataset, placer: Placer) -> None:
        self._subsets = [(subset, subset.dataset) for subset in subsets]
        self._dataset = dataset
        self._placer = placer
        self._needs_copies = is_asynchronous(placer.device)
        self._copies: dict[int, tuple[Tensor, int, Tensor]] = {}
        """By its place in a sample: a tensor, how often it had been changed, and its copy."""

    @classmethod
    def of(cls, dataset: Any, placer: Placer) -> "ResidentTensors | None":
        subsets = []
        while type(dataset) is Subset:
            subsets.append(dataset)
            dataset = dataset.dataset
        if type(dataset) is not TensorDataset or any(each.layout != torch.strided for each in dataset.tensors):
            return None
        size = sum(each.nbytes for each in dataset.tensors if each.is_cpu)
        is_at_hand = not is_asynchronous(placer.device)
        return cls(subsets, dataset, placer) if is_at_hand or fits_well(size, placer.device) else None

    def batch(self, job: Job) -> list[Tensor] | None:
        tensors, rows = self._dataset.tensors, job.indices
        for subset, inner in self._subsets:
            if subset.dataset is not inner:  # A hook has replaced it.
                return None
            chosen = subset.indices
            rows = np.asarray(chosen)[rows] if isinstance(chosen, Tensor | np.ndarray) else [chosen[n] for n in rows]
        array = np.asarray(rows, np.int64)
        if array.ndim != 1:
            return None
        if (self._subsets or self._needs_copies) and not 0 <= array.min() <= array.max() < len(tensors[0]):
            return None  # On a GPU, such an index would fail an assertion, and the device would be lost.
        index = torch.from_numpy(array)
        if not self._needs_copies:
            batch = [each.index_select(0, index) if each.is_cpu else each[index].cpu() for each in tensors]
            return self._placer.to_device(batch) if self._placer.converts else batch
        on_device = self._placer.to_device(index)
        sources = (self._copy_of(place, each) for place, each in enumerate(tensors))
        return self._placer.to_device([each.index_select(0, index if each.is_cpu else on_device) for each in sources])

    def release(self) -> None:
        self._copies.clear()

    def _copy_of(self, place: int, tensor: Tensor) -> Tensor:
        # Memory that numpy shares cannot be resized. A change through such an array would not be seen.
        is_watched = tensor.untyped_storage().resizable() and not (tensor.requires_grad or tensor.is_inference())
        if not (tensor.is_cpu and is_watched):
            return tensor
        original, changes, _ = self._copies.get(place, (None, 0, None))
        if original is not tensor or changes != count_changes(tensor):
            self._copies[place] = tensor, count_changes(tensor), tensor.to(self._placer.device, copy=True)
        return self._copies[place][2]
