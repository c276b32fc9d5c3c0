"""Residual networks for small images: three stages, each half the size and twice the width of the last."""

from collections.abc import Callable

from torch import Tensor, nn


def _stages(block: Callable[[int, int, int], nn.Module], channels: int, width: int, depth: int) -> list[nn.Module]:
    blocks = []
    for stage in range(3):
        for place in range(depth):
            blocks.append(block(channels, width << stage, 2 if stage and not place else 1))
            channels = width << stage
    return blocks


def _convolution(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _convolution(inputs, outputs, stride=stride), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = _convolution(outputs, outputs), nn.BatchNorm2d(outputs)
        projection = [] if stride == 1 else [_convolution(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs)]
        self.shortcut = nn.Sequential(*projection)

    def forward(self, x: Tensor) -> Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.shortcut(x)).relu()


class ResNet20(nn.Module):
    """He and others' CIFAR network, of 6 × `blocks` + 2 layers."""

    def __init__(self, num_classes: int, in_chans: int = 3, width: int = 16, blocks: int = 3) -> None:
        super().__init__()
        self.stem = nn.Sequential(_convolution(in_chans, width), nn.BatchNorm2d(width), nn.ReLU())
        self.blocks = nn.Sequential(*_stages(_Block, width, width, blocks))
        self.head = nn.Linear(4 * width, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.blocks(self.stem(images)).mean((2, 3)))


class _PreActivationBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(inputs), _convolution(inputs, outputs, stride=stride)
        self.bn2, self.conv2 = nn.BatchNorm2d(outputs), _convolution(outputs, outputs)
        self.shortcut = None if inputs == outputs else _convolution(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        active = self.bn1(x).relu()
        return self.conv2(self.bn2(self.conv1(active)).relu()) + (self.shortcut(active) if self.shortcut else x)


class WideResNet28(nn.Module):
    """Zagoruyko and Komodakis's network, by default WRN-28-2, with dropout before its head."""

    def __init__(
        self, num_classes: int, in_chans: int = 3, widen: int = 2, blocks: int = 4, drop_rate: float = 0.0
    ) -> None:
        super().__init__()
        self.stem = _convolution(in_chans, 16)
        self.blocks = nn.Sequential(*_stages(_PreActivationBlock, 16, 16 * widen, blocks), nn.BatchNorm2d(64 * widen))
        self.head = nn.Sequential(nn.Dropout(drop_rate), nn.Linear(64 * widen, num_classes))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.blocks(self.stem(images)).relu().mean((2, 3)))
