"""Copying a batch to the device, in the run's precision and memory format."""

from typing import Any

import torch
from torch import Tensor

from trainer.core.containers import in_double_precision, map_tensors


class Placer:
    def __init__(self, device: torch.device, dtype: torch.dtype, channels_last: bool) -> None:
        self.device = device
        self._dtype = dtype
        self.channels_last = channels_last
        self.converts = dtype == torch.float64 or channels_last
        self._stays_on_cpu = device.type == "cpu"
        self._copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def to_device(self, batch: Any) -> Any:
        if type(batch) is list:  # the usual batch, for which the general walk costs as much as loading it
            return [self._place(item) if isinstance(item, Tensor) else self.to_device(item) for item in batch]
        return map_tensors(self._place, batch, self.device)

    def _place(self, tensor: Tensor) -> Tensor:
        if tensor.requires_grad and not torch.is_grad_enabled():  # An evaluation may differentiate by its inputs.
            with torch.enable_grad():
                return self._place(tensor)
        tensor = unexpanded(tensor)
        if self._copy_stream is not None and tensor.is_cpu and tensor.layout == torch.strided:
            # The host runs ahead of the GPU, so a copy on its own stream overlaps the previous step.
            compute = torch.cuda.current_stream(self.device)
            with torch.cuda.stream(self._copy_stream):
                tensor = tensor.pin_memory().to(self.device, non_blocking=True)  # Workers' batches come pinned.
            compute.wait_stream(self._copy_stream)
            tensor.record_stream(compute)
        if not (tensor.is_cpu and self._stays_on_cpu):
            tensor = tensor.to(self.device)
        if self._dtype == torch.float64:
            tensor = in_double_precision(tensor)
        if self.channels_last and tensor.ndim == 4 and tensor.layout == torch.strided:
            # `contiguous` would drop torchvision's types.
            is_laid_out = tensor.is_contiguous(memory_format=torch.channels_last)
            tensor = tensor if is_laid_out else tensor.clone(memory_format=torch.channels_last)
        return tensor


def unexpanded(tensor: Tensor) -> Tensor:
    """The elements of an expanded tensor share their memory, so it can be neither written to nor pinned."""
    if tensor.layout != torch.strided or tensor.is_nested or 0 not in tensor.stride():
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)  # Unlike `contiguous`, it keeps torchvision's types.
