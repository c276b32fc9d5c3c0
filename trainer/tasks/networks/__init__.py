"""Networks that the recipes need and timm lacks. `--model` takes these names."""

from collections.abc import Callable

from torch import nn

from trainer.tasks.networks.fast import FastNet
from trainer.tasks.networks.repvgg import RepVGGNet
from trainer.tasks.networks.resnets import ResNet20, WideResNet28
from trainer.tasks.networks.spiking import SpikingCNN

NETWORKS: dict[str, Callable[..., nn.Module]] = {
    "fastnet": FastNet,
    "qa_repvgg": RepVGGNet,
    "resnet20": ResNet20,
    "spiking_cnn": SpikingCNN,
    "wrn28": WideResNet28,
}
