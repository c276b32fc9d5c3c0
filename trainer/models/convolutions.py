"""Training convolutions on a CPU without wasted work, and around two faults of torch's."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from trainer.libraries.torch_internals import CONVOLVE

_AVX2_FLOATS = 8
_BACKWARD = "aten::convolution_backward"
# torch takes one such kernel at a time, and removes it when nothing refers to its library any more.
_registered: WeakValueDictionary[str, torch.library.Library] = WeakValueDictionary()


class CpuConvolutions:
    """While it exists, every convolution gets the right gradient, whatever calls it.

    While it is entered, the models' plain layers also save work through `conv2d`. At other times they are unchanged.
    """

    def __init__(self, models: Iterable[nn.Module]) -> None:
        layers = dict.fromkeys(layer for model in models for layer in model.modules())
        self._methods = {layer: partial(_convolve, layer) for layer in layers if _is_plain_convolution(layer)}
        self._library = _registered.get(_BACKWARD) or _register_backward()

    def __enter__(self) -> None:
        for layer, method in self._methods.items():
            vars(layer).setdefault(CONVOLVE, method)  # The user may have overridden it on the instance.

    def __exit__(self, *error: object) -> None:
        for layer, method in self._methods.items():
            if vars(layer).get(CONVOLVE) is method:
                del vars(layer)[CONVOLVE]


def _is_plain_convolution(layer: nn.Module) -> bool:
    return getattr(type(layer), CONVOLVE, None) is getattr(nn.Conv2d, CONVOLVE) and layer.padding_mode == "zeros"


def _convolve(layer: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    stride = layer.stride
    # With any padding, a larger input gives an output of several pixels.
    may_save = isinstance(input, Tensor) and min(input.shape[-2:]) < max(weight.shape[2:]) + max(stride) - 2
    convolve = conv2d if may_save else torch.conv2d
    return convolve(input, weight, bias, stride, layer.padding, layer.dilation, layer.groups)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Tensor:
    """torch's convolution, with the same values and gradients."""
    if not torch.is_grad_enabled() or not isinstance(input, Tensor) or isinstance(padding, str):
        return torch.conv2d(input, weight, bias, stride, padding, dilation, groups)
    stride, padding, dilation = _pair(stride), _pair(padding), _pair(dilation)
    # If the output is one pixel high or wide, some taps of the filter meet only padding. At 32 px they are over half of
    # ResNet-18's weights, so they are left out.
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
    return torch.conv2d(input, weight, bias, stride, padding, dilation, groups)


def _pair(value: int | Sequence[int]) -> list[int]:
    return [value, value] if isinstance(value, int) else [*value, *value][:2]


def _register_backward() -> torch.library.Library:
    """Both faults are in this one kernel, which losses, recomputed blocks and compiled models all reach."""
    library = _registered[_BACKWARD] = torch.library.Library("aten", "IMPL")
    kernel = partial(_backward, torch.library.get_kernel(_BACKWARD, "CPU"))
    library.impl(_BACKWARD, kernel, "CPU", with_keyset=True)
    return library


def _backward(kernel: Any, keys: torch.DispatchKeySet, *arguments: Any) -> tuple[Tensor | None, ...]:
    """The gradients of the input, the weight and the bias, from torch's `kernel`, in ways that it gets right."""
    weight = arguments[2]
    if weight.ndim != 4 or (weight.itemsize > 2 and weight.size(1) >= _AVX2_FLOATS):
        return kernel.call_boxed(keys, *arguments)
    gradient, input, _, bias_shape, stride, padding, dilation, is_transposed, *others, are_wanted = arguments
    if is_transposed or not any(are_wanted[1:]):
        return kernel.call_boxed(keys, *arguments)

    def run(tensors: Sequence[Tensor], stride: list[int], are_wanted: list[bool]) -> tuple[Any, ...]:
        return kernel.call_boxed(keys, *tensors, bias_shape, stride, padding, dilation, False, *others, are_wanted)

    stride, padding = _pair(stride), _pair(padding)
    if weight.shape[1] < _AVX2_FLOATS and weight.shape[2:] == (1, 1) and stride != [1, 1] and padding == [0, 0]:
        # With AVX2, oneDNN writes out of bounds for the weight's gradient if the tensors are channels-last.
        of_input = run([gradient, input, weight], stride, [True, False, False])[0] if are_wanted[0] else None
        subsampled = input[..., :: stride[0], :: stride[1]]
        return of_input, *run([gradient, subsampled, weight], [1, 1], [False, *are_wanted[1:]])[1:]
    if weight.dtype.itemsize == 2 and any(gradient.shape[axis] == 1 and padding[axis] for axis in (-2, -1)):
        # In 16 bits, oneDNN leaves the gradient of the taps that meet only padding uninitialised.
        widened = run([gradient.float(), input.float(), weight.float()], stride, are_wanted)
        return tuple(None if each is None else each.to(weight.dtype) for each in widened)
    return kernel.call_boxed(keys, *arguments)
