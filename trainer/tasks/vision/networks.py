"""The networks that --model knows besides timm's: ResNet-20, WRN-28, FastNet, a spiking CNN and RepVGG."""

import copy
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _stages(block: Callable[[int, int, int], nn.Module], channels: int, width: int, depth: int) -> list[nn.Module]:
    """Three stages of `depth` residual blocks, each at half the size and twice the width of the one before."""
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
    """The CIFAR ResNet of He et al., with 6 × `blocks` + 2 layers."""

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
        self.whiten = _Whitening(in_chans)
        layers = []
        channels = 8 * in_chans
        for width in widths:
            layers += _layer(channels, width, pool=True)
            for _ in range(depth - 1):
                layers += _layer(width, width)
            channels = width
        self.layers = nn.Sequential(*layers)
        self.head = nn.Linear(channels, num_classes, bias=False)
        self.scale = scale
        self.mirror = mirror

    def forward(self, images: Tensor) -> Tensor:
        if self.mirror and not self.training:
            return (self._logits(images) + self._logits(images.flip(3))) / 2
        return self._logits(images)

    def _logits(self, images: Tensor) -> Tensor:
        return self.scale * self.head(self.layers(self.whiten(images)).amax((2, 3)))


class LIF(nn.Module):
    """Leaky integrate-and-fire neurons. They turn currents into spikes, with the time steps stacked along the batch.

    The membrane starts at rest in every call, so no state passes from one batch to the next.
    """

    def __init__(self, time_steps: int, leak: float = 0.5, threshold: float = 1.0) -> None:
        super().__init__()
        self.time_steps = time_steps
        self.leak = leak
        self.threshold = threshold

    def forward(self, currents: Tensor) -> Tensor:
        spikes = []
        membrane = currents.new_zeros(())
        for current in currents.chunk(self.time_steps):
            membrane = self.leak * membrane + current
            fired = (membrane >= self.threshold).to(membrane.dtype)
            surrogate = torch.sigmoid(4 * (membrane - self.threshold))  # gives the step function a gradient
            spikes.append(fired + (surrogate - surrogate.detach()))
            membrane = membrane * (1 - fired)
        return torch.cat(spikes)


class SpikingCNN(nn.Module):
    """Sees the same image at each time step, and classifies by the last layer's firing rates."""

    def __init__(
        self, num_classes: int, in_chans: int = 3, widths: Sequence[int] = (32, 64, 128), time_steps: int = 4
    ) -> None:
        super().__init__()
        self.time_steps = time_steps
        self.layers = nn.Sequential()
        for place, width in enumerate(widths):
            convolution = nn.Conv2d(in_chans, width, 3, stride=2 if place else 1, padding=1, bias=False)
            self.layers.append(nn.Sequential(convolution, nn.BatchNorm2d(width), LIF(time_steps)))
            in_chans = width
        self.head = nn.Linear(in_chans, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        spikes = self.layers(images.repeat(self.time_steps, 1, 1, 1))
        return self.head(spikes.unflatten(0, (self.time_steps, -1)).mean((0, 3, 4)))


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
        kernel, bias = _fold_batchnorm(self.dense_norm, self.dense.weight, side.new_zeros(len(side)))
        kernel, bias = _fold_batchnorm(self.norm, kernel + self.scale * F.pad(side, [1, 1, 1, 1]), bias)
        folded = copy.deepcopy(self.dense)
        folded.weight, folded.bias = nn.Parameter(kernel), nn.Parameter(bias)
        return nn.Sequential(folded, nn.ReLU(inplace=True))


def _fold_batchnorm(norm: nn.BatchNorm2d, kernel: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """The kernel and bias of one convolution that equals the given convolution followed by `norm`."""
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


NETWORKS: dict[str, Callable[..., nn.Module]] = {
    "fastnet": FastNet,
    "qa_repvgg": RepVGGNet,
    "resnet20": ResNet20,
    "spiking_cnn": SpikingCNN,
    "wrn28": WideResNet28,
}
