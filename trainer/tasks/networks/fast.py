"""A small network that learns 32 px images in few epochs, in the manner of Keller Jordan's airbench."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class _Whitening(nn.Module):
    """Nearly whitens each 2×2 patch, with nothing to learn.

    In photos, the principal components of such patches are close to Haar wavelets of brightness and of two colour
    differences, so only their scales need measuring.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        colours = torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]] if channels == 3 else [[1.0]])
        haar = torch.tensor([[1.0, 1], [1, -1]]) / 2
        filters = torch.einsum("ac,by,dx->abdcyx", F.normalize(colours), haar, haar).flatten(0, 2)
        self.register_buffer("filters", filters, persistent=False)
        self.norm = nn.BatchNorm2d(len(filters), eps=5e-4, momentum=0.4, affine=False)

    def forward(self, images: Tensor) -> Tensor:
        white = self.norm(F.conv2d(images, self.get_buffer("filters")))
        return torch.cat([white, -white], dim=1).relu_()


def _layer(inputs: int, outputs: int, pool: bool = False) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    nn.init.dirac_(convolution.weight.data[:inputs])
    norm = nn.BatchNorm2d(outputs, momentum=0.4)
    norm.weight.requires_grad_(False)
    return [convolution, *([nn.MaxPool2d(2)] if pool else []), norm, nn.GELU()]


class FastNet(nn.Module):
    """Three groups of `depth` convolutions, each at half the size of the last.

    With `mirror`, evaluation averages the logits of an image and of its mirror image.
    """

    def __init__(
        self,
        num_classes: int,
        in_chans: int = 3,
        widths: Sequence[int] = (64, 128, 256),
        depth: int = 2,
        scale: float = 0.2,
        mirror: bool = False,
    ) -> None:
        super().__init__()
        self.whiten, layers, channels = _Whitening(in_chans), [], 8 * in_chans
        for width in widths:
            layers += _layer(channels, width, pool=True)
            for _ in range(depth - 1):
                layers += _layer(width, width)
            channels = width
        self.layers, self.head = nn.Sequential(*layers), nn.Linear(channels, num_classes, bias=False)
        self.scale, self.mirror = scale, mirror

    def forward(self, images: Tensor) -> Tensor:
        if self.mirror and not self.training:
            return (self._logits(images) + self._logits(images.flip(3))) / 2
        return self._logits(images)

    def _logits(self, images: Tensor) -> Tensor:
        return self.scale * self.head(self.layers(self.whiten(images)).amax((2, 3)))
