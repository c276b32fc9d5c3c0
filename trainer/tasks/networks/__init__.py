"""Networks that the methods were published on and timm lacks. `--model` takes these names."""

from collections.abc import Callable

from torch import nn

from trainer.tasks.networks.repvgg import RepVGGNet
from trainer.tasks.networks.resnets import ResNet20, WideResNet28
from trainer.tasks.networks.spiking import SpikingCNN

NETWORKS: dict[str, Callable[..., nn.Module]] = {
    "qa_repvgg": RepVGGNet,
    "resnet20": ResNet20,
    "spiking_cnn": SpikingCNN,
    "wrn28": WideResNet28,
}
