"""The methods' networks: a wrapper that runs a CNN at several bit widths, and the adversarial autoencoder's parts."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from trainer.libraries.torch_internals import CONVOLVE

FULL = 32


def quantize(values: Tensor, bits: int) -> Tensor:
    """Round values in 0 to 1 to 2^bits levels. The gradient passes straight through."""
    if bits == FULL:
        return values
    levels = 2**bits - 1
    wide = values.detach().to(torch.promote_types(values.dtype, torch.float32))
    rounded = ((wide * levels).round() / levels).to(values)
    return rounded + (values - values.detach())


@dataclass
class _ForwardState:
    """What the layers share during one forward pass."""

    bits: int = FULL
    activations: dict[str, Tensor] = field(default_factory=dict)


class _QuantizedConv(nn.Module):
    """DoReFa's scheme: inputs are clipped to 0 to 1, and weights squashed to -1 to 1, before rounding."""

    def __init__(self, conv: nn.Conv2d, name: str, shared: _ForwardState) -> None:
        super().__init__()
        self.conv = conv
        self.name = name
        self.shared = shared

    def forward(self, x: Tensor) -> Tensor:
        bits = self.shared.bits
        weight = self.conv.weight
        x = self.shared.activations[self.name] = quantize(x.clamp(0, 1), bits)
        squashed = weight.tanh()
        signed = 2 * quantize(squashed / (2 * squashed.abs().max()) + 0.5, bits) - 1
        return getattr(self.conv, CONVOLVE)(x, signed * weight.detach().abs().mean(), self.conv.bias)


class _NormForEachWidth(nn.ModuleDict):
    def __init__(self, norm: nn.Module, widths: Sequence[int], shared: _ForwardState) -> None:
        super().__init__({str(bits): copy.deepcopy(norm) for bits in widths})
        self.shared = shared

    def forward(self, x: Tensor) -> Tensor:
        return self[str(self.shared.bits)](x)


class AnyWidth(nn.Module):
    """Quantizes every convolution of a network but its first, and gives each width its own BatchNorm."""

    def __init__(self, network: nn.Module, widths: Sequence[int]) -> None:
        super().__init__()
        self.network = network
        self._shared = _ForwardState()
        layers = dict(network.named_modules())
        self.layer_names = [name for name, layer in layers.items() if isinstance(layer, nn.Conv2d)][1:]
        for name, layer in layers.items():
            if name in self.layer_names and isinstance(layer, nn.Conv2d):
                network.set_submodule(name, _QuantizedConv(layer, name, self._shared))
            elif isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
                network.set_submodule(name, _NormForEachWidth(layer, widths, self._shared))

    def forward(self, images: Tensor, bits: int = FULL) -> tuple[Tensor, list[Tensor]]:
        """The logits at that width, and the activation that enters each of `layer_names`."""
        self._shared.bits = bits
        logits = self.network(images)
        unused = images.new_zeros(())  # stands in for a layer that this forward pass did not run
        return logits, [self._shared.activations.pop(name, unused) for name in self.layer_names]


def encoder(channels: int, size: int, width: int, code_size: int) -> nn.Module:
    def down(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    layers = [*down(channels, width, 1), *down(width, 2 * width, 2), *down(2 * width, 4 * width, 2)]
    # Without centring, one large offset would make every cosine 1, and all codes would gather in one Gaussian.
    head = nn.Linear(4 * width * (size // 4) ** 2, code_size, bias=False), nn.BatchNorm1d(code_size, affine=False)
    return nn.Sequential(*layers, nn.Flatten(), *head)


def decoder(channels: int, size: int, width: int, code_size: int) -> nn.Module:
    def up(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.ConvTranspose2d(inputs, outputs, 4, 2, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    stem = nn.Linear(code_size, 4 * width * (size // 4) ** 2), nn.Unflatten(1, (4 * width, size // 4, size // 4))
    layers = [*stem, nn.ReLU(), *up(4 * width, 2 * width), *up(2 * width, width)]
    return nn.Sequential(*layers, nn.Conv2d(width, channels, 3, padding=1))


def discriminator(code_size: int, width: int = 256) -> nn.Module:
    hidden = nn.Linear(code_size, width), nn.LeakyReLU(0.2), nn.Linear(width, width), nn.LeakyReLU(0.2)
    return nn.Sequential(*hidden, nn.Linear(width, 1))
