"""A re-parameterised network whose side branches can fade away during training."""

import copy
from dataclasses import dataclass
from typing import Any, Literal

from torch import nn

from trainer import ImageClassifier, UsageError, fade
from trainer.tasks.vision.networks import RepVGGBlock


class RepVGG(ImageClassifier):
    """Trains qa_repvgg, and exports it with each block's branches folded into one convolution."""

    @dataclass(kw_only=True)
    class Config(ImageClassifier.Config):
        fade: Literal["none", "linear", "cosine"] = "none"
        """How the 1×1 and identity branches fade from 1 to 0."""
        fade_start: float = 0.0
        """The fraction of the run after which the branches begin to fade."""
        fade_end: float = 0.5
        """The fraction of the run by which the branches are gone."""

        def __post_init__(self) -> None:
            super().__post_init__()
            self.require("fade_end", lambda end: 0 <= self.fade_start <= end <= 1, "from --fade-start to 1")

    config: Config

    def build_models(self) -> dict[str, nn.Module]:
        models = super().build_models()
        layers = models["model"].named_modules()
        self._blocks = {name: layer for name, layer in layers if isinstance(layer, RepVGGBlock)}
        if not self._blocks:
            raise UsageError("The model has no branches to fade and fold. Use --model qa_repvgg.")
        return models

    def train_step(self, batches: list[Any]) -> None:
        config = self.config
        if config.fade != "none":
            position = (self.progress.phase_step + 1) / self.progress.phase_length
            for block in self._blocks.values():
                block.scale.fill_(fade(position, config.fade_start, config.fade_end, config.fade))
        super().train_step(batches)
        self.meters.update({"scale": next(iter(self._blocks.values())).scale})

    def export_models(self) -> dict[str, nn.Module]:
        """A copy of the model, with each block as one 3×3 convolution."""
        model = copy.deepcopy(self.model)
        for name, block in self._blocks.items():
            model.set_submodule(name, block.fold())
        return {"model": model.eval()}
