"""A quantization-aware RepVGG, whose blocks each fold into one 3×3 convolution."""

import copy
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class RepVGGBlock(nn.Module):
    """ReLU(BN(BN(conv3×3(x)) + scale · (conv1×1(x) + x))), with x itself only where the shapes agree."""

    scale: Tensor

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.dense = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.dense_norm = nn.BatchNorm2d(outputs)
        self.pointwise = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
        self.norm = nn.BatchNorm2d(outputs)
        self.has_identity = inputs == outputs and stride == 1
        self.register_buffer("scale", torch.ones(()))  # A buffer is saved, and the EMA copies it.

    def forward(self, x: Tensor) -> Tensor:
        side = self.pointwise(x) + x if self.has_identity else self.pointwise(x)
        return self.norm(self.dense_norm(self.dense(x)) + self.scale * side).relu()

    @torch.no_grad()
    def fold(self) -> nn.Module:
        """One convolution and a ReLU that give this block's outputs in eval mode."""
        side = self.pointwise.weight
        if self.has_identity:
            side = side + torch.eye(len(side)).to(side)[:, :, None, None]
        kernel, bias = _through(self.dense_norm, self.dense.weight, side.new_zeros(len(side)))
        kernel, bias = _through(self.norm, kernel + self.scale * F.pad(side, [1, 1, 1, 1]), bias)
        folded = copy.deepcopy(self.dense)
        folded.weight, folded.bias = nn.Parameter(kernel), nn.Parameter(bias)
        return nn.Sequential(folded, nn.ReLU(inplace=True))


def _through(norm: nn.BatchNorm2d, kernel: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """The kernel and bias of a convolution followed by this norm."""
    assert norm.running_mean is not None and norm.running_var is not None
    gain = norm.weight / (norm.running_var + norm.eps).sqrt()
    return kernel * gain[:, None, None, None], (bias - norm.running_mean) * gain + norm.bias


class RepVGGNet(nn.Module):
    """By default RepVGG-A0's shape. Each stage begins by halving the image."""

    def __init__(
        self,
        num_classes: int,
        in_chans: int = 3,
        widths: Sequence[int] = (48, 48, 96, 192, 1280),
        depths: Sequence[int] = (1, 2, 4, 14, 1),
    ) -> None:
        super().__init__()
        self.blocks = nn.Sequential()
        for width, depth in zip(widths, depths, strict=True):
            for place in range(depth):
                self.blocks.append(RepVGGBlock(in_chans, width, stride=1 if place else 2))
                in_chans = width
        self.head = nn.Linear(in_chans, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.blocks(images).mean((2, 3)))
