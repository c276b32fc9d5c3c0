"""Training convolutions on a CPU without wasted work, and around two faults of torch's."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_AVX2_FLOATS = 8


class CpuConvolutions:
    """While it is entered, the models' own layers call `conv2d` below. At other times they are unchanged."""

    def __init__(self, models: Iterable[nn.Module]) -> None:
        self._overrides: list[tuple[nn.Module, str, Callable[..., Any]]] = []
        layers = dict.fromkeys(layer for model in models for layer in model.modules())
        for layer in layers:
            if _is_plain_convolution(layer):
                self._overrides.append((layer, "_conv_forward", partial(_conv_forward, layer)))
            elif _may_convolve(layer):
                # A mode around the whole loss would end before activations are recomputed.
                self._overrides.append((layer, "forward", partial(call_with_our_conv2d, layer.forward)))
        self._applied: list[tuple[nn.Module, str]] = []

    def __len__(self) -> int:
        return len(self._overrides)

    def __enter__(self) -> None:
        for layer, name, method in self._overrides:
            if vars(layer).setdefault(name, method) is method:  # The user may have overridden it on the instance.
                self._applied.append((layer, name))

    def __exit__(self, *error: object) -> None:
        for layer, name in self._applied:
            del vars(layer)[name]
        self._applied.clear()


def _is_plain_convolution(layer: nn.Module) -> bool:
    is_inherited = (
        getattr(type(layer), name, None) is getattr(nn.Conv2d, name) for name in ("forward", "_conv_forward")
    )
    return all(is_inherited) and layer.padding_mode == "zeros"


def _may_convolve(layer: nn.Module) -> bool:
    """Whether it has a filter of its own, as timm's StdConv2d has."""
    tensors = *layer.parameters(recurse=False), *layer.buffers(recurse=False)
    return isinstance(layer, nn.Conv2d) or any(tensor.ndim == 4 for tensor in tensors)


def _conv_forward(layer: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return conv2d(input, weight, bias, layer.stride, layer.padding, layer.dilation, layer.groups)


def call_with_our_conv2d(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _OurConv2d():
        return function(*args, **kwargs)


class _OurConv2d(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (conv2d if function is torch.conv2d else function)(*args, **(kwargs or {}))


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """torch's convolution, with the same values and gradients."""
    if not torch.is_grad_enabled() or not isinstance(input, Tensor) or isinstance(padding, str):
        return torch.conv2d(input, weight, bias, stride, padding, dilation, groups)
    stride, padding, dilation = _pair(stride), _pair(padding), _pair(dilation)
    # If the output is one pixel high or wide, some taps of the filter meet only padding. In bf16, torch leaves their
    # gradient uninitialised; and at 32 px they are over half of ResNet-18's weights. So they are left out.
    kept = [slice(None)] * 2
    for axis in -2, -1:
        size, taps, margin = input.shape[axis], weight.shape[axis], padding[axis]
        if dilation[axis] == 1 and 0 < margin < taps and 0 <= size + 2 * margin - taps < stride[axis]:
            used = min(size, taps - margin)
            input = input.narrow(axis, 0, used)
            kept[axis] = slice(margin, margin + used)
            padding[axis] = 0
    if kept != [slice(None)] * 2:
        if weight.stride(1) == 1:  # A slice's gradient is laid out as it is indexed, so this keeps it channels-last.
            weight = weight.permute(0, 2, 3, 1)[:, kept[0], kept[1]].permute(0, 3, 1, 2)
        else:
            weight = weight[:, :, kept[0], kept[1]]
    if weight.shape[1] < _AVX2_FLOATS and weight.shape[2:] == (1, 1) and stride != [1, 1] and padding == [0, 0]:
        # With AVX2, oneDNN's backward pass of this convolution writes out of bounds for channels-last tensors.
        input = input[..., :: stride[0], :: stride[1]]
        stride = 1
    return torch.conv2d(input, weight, bias, stride, padding, dilation, groups)


def _pair(value: Any) -> list[int]:
    return [value, value] if isinstance(value, int) else [*value, *value][:2]
