"""Convolutions whose output is one pixel high or wide, as at the end of a ResNet on small images."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_AVX2_FLOATS = 8


@contextmanager
def without_idle_taps() -> Iterator[None]:
    """In training on a CPU, leave out the taps of a filter that meet nothing but padding.

    In bf16, torch leaves their gradient uninitialised; and at 32 px they are over half of ResNet-18's weights.
    A torch function mode would be the polite way, but is not in force when a checkpointed pass is computed again.
    """
    before, F.conv2d = F.conv2d, _conv2d  # type: ignore[assignment]
    try:
        yield
    finally:
        F.conv2d = before


def _conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    if torch.is_grad_enabled() and input.is_cpu and not isinstance(padding, str):
        strides, padding, gaps = (
            [each] * 2 if isinstance(each, int) else [*each, *each][:2] for each in (stride, padding, dilation)
        )
        kept = [slice(None)] * 2
        for axis in -2, -1:
            size, taps, margin = input.shape[axis], weight.shape[axis], padding[axis]
            if gaps[axis] == 1 and 0 < margin < taps and 0 <= size + 2 * margin - taps < strides[axis]:
                used = min(size, taps - margin)
                input, kept[axis], padding[axis] = input.narrow(axis, 0, used), slice(margin, margin + used), 0
        if kept != [slice(None)] * 2:
            # A slice's gradient is laid out as the indexing is, and would then be transposed for channels-last.
            weight = (
                weight.permute(0, 2, 3, 1)[:, kept[0], kept[1]].permute(0, 3, 1, 2)
                if weight.stride(1) == 1
                else weight[:, :, kept[0], kept[1]]
            )
        if weight.shape[1] < _AVX2_FLOATS and weight.shape[2:] == (1, 1) and strides != [1, 1] and padding == [0, 0]:
            # With AVX2, oneDNN's backward pass of this convolution writes out of bounds for channels-last tensors.
            input, stride = input[..., :: strides[0], :: strides[1]], 1
    return torch.conv2d(input, weight, bias, stride, padding, dilation, groups)
