"""A small spiking network of leaky integrate-and-fire neurons."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class LIF(nn.Module):
    """Takes currents and gives spikes, with the time steps stacked along the batch.

    The membrane starts at rest in every call, so no state passes from one batch to the next.
    """

    def __init__(self, time_steps: int, leak: float = 0.5, threshold: float = 1.0) -> None:
        super().__init__()
        self.time_steps, self.leak, self.threshold = time_steps, leak, threshold

    def forward(self, currents: Tensor) -> Tensor:
        spikes, membrane = [], currents.new_zeros(())
        for current in currents.chunk(self.time_steps):
            membrane = self.leak * membrane + current
            fired = (membrane >= self.threshold).to(membrane.dtype)
            surrogate = torch.sigmoid(4 * (membrane - self.threshold))  # lends its gradient to the step
            spikes.append(fired + (surrogate - surrogate.detach()))
            membrane = membrane * (1 - fired)
        return torch.cat(spikes)


class SpikingCNN(nn.Module):
    """Sees the same image at each time step, and classifies by the last layer's firing rates."""

    def __init__(
        self, num_classes: int, in_chans: int = 3, widths: Sequence[int] = (32, 64, 128), time_steps: int = 4
    ) -> None:
        super().__init__()
        self.time_steps, self.layers = time_steps, nn.Sequential()
        for place, width in enumerate(widths):
            convolution = nn.Conv2d(in_chans, width, 3, stride=2 if place else 1, padding=1, bias=False)
            self.layers.append(nn.Sequential(convolution, nn.BatchNorm2d(width), LIF(time_steps)))
            in_chans = width
        self.head = nn.Linear(in_chans, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        spikes = self.layers(images.repeat(self.time_steps, 1, 1, 1))
        return self.head(spikes.unflatten(0, (self.time_steps, -1)).mean((0, 3, 4)))
