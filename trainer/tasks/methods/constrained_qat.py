"""Quantization-aware training with a constraint on each layer, solved by dual ascent."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer import ImageClassifier, Phase, UsageError, classification_sums
from trainer.tasks.methods.networks import FULL, AnyWidth


class ConstrainedQAT(ImageClassifier):
    """Minimises the full-precision loss, subject to each low bit width staying close to full precision."""

    @dataclass(kw_only=True)
    class Config(ImageClassifier.Config):
        bits: list[int] = field(default_factory=lambda: [2, 4, 8])
        """The low bit widths. The lowest one's accuracy picks the best checkpoint."""
        dual_lr: float = 0.01
        """The learning rate of the Lagrange multipliers. With 0, the layers' multipliers stay at 0 and the output's at
        1, which is plain distillation."""
        layer_tolerance: float = 1 / 255
        """The mean squared error that a layer's quantized activation is allowed."""
        output_tolerance: float = 0.1
        """The cross-entropy against the full-precision softmax that a quantized output is allowed."""

        def __post_init__(self) -> None:
            super().__post_init__()
            self.require("bits", lambda bits: 1 <= min(bits, default=0) < FULL >= max(bits), "widths from 1 to 32")
            self.require("dual_lr layer_tolerance output_tolerance", lambda value: value >= 0, "at least 0")
            self.require("class_weights bce_loss", lambda on: not on, "unset for this task")
            self.bits = sorted({*self.bits, FULL})

    config: Config

    def build_models(self) -> dict[str, nn.Module]:
        network = super().build_models()["model"]
        for name, layer in network.named_modules():
            if isinstance(layer, nn.Conv2d) and type(layer) is not nn.Conv2d:
                raise UsageError(f"{name} is a {type(layer).__name__}, and only nn.Conv2d itself can be quantized.")
        model = AnyWidth(network, self.config.bits)
        if not model.layer_names:
            raise UsageError("The model has no convolution after its first, so there is nothing to quantize.")
        self._constraints = [*model.layer_names, "output"]
        return {"model": model}

    def start_phase(self, phase: Phase) -> None:
        shape = len(self.config.bits) - 1, len(self._constraints)  # (low bit widths, constraints)
        multipliers = torch.zeros(shape, device=self.device, dtype=self.dtype)
        multipliers[:, -1] = 1
        self.state["multipliers"] = multipliers

    def _run_all_widths(self, images: Tensor) -> tuple[dict[int, Tensor], Tensor]:
        """The logits at each bit width, and the constraints' slacks, which have the shape of the multipliers."""
        config = self.config
        full, exact = self.model(images, FULL)
        logits = {}
        slacks = []
        for bits in config.bits[:-1]:
            logits[bits], rounded = self.model(images, bits)
            layers = [F.mse_loss(*pair) - config.layer_tolerance for pair in zip(rounded, exact, strict=True)]
            output = F.cross_entropy(logits[bits], full.detach().softmax(1)) - config.output_tolerance
            slacks.append(torch.stack([*layers, output]))
        return logits | {FULL: full}, torch.stack(slacks)

    def compute_loss(self, batch: Any) -> Any:
        images, labels = batch
        logits, slacks = self._run_all_widths(images)
        loss = F.cross_entropy(logits[FULL], labels, label_smoothing=self.config.smoothing)
        scores = {name: total / len(labels) for name, total in _score_sums(logits, labels).items()}
        return loss + (self.state["multipliers"] * slacks).sum(), scores

    def end_epoch(self) -> None:
        slacks = self.measure(lambda batch: self._run_all_widths(batch[0])[1], self.loaders["train"])
        multipliers = (self.state["multipliers"] + self.config.dual_lr * slacks).clamp(min=0)
        self.state["multipliers"] = multipliers
        for kind, table in ("slack", slacks), ("lambda", multipliers):
            for bits, row in zip(self.config.bits[:-1], table.tolist(), strict=True):
                values = zip(self._constraints, row, strict=True)
                self.meters.update({f"{kind}/{bits}bit/{name}": value for name, value in values})
        self.log.media.histogram("lambda", self.progress.step, multipliers)

    def eval_step(self, batch: Any) -> Mapping[str, Any]:
        images, labels = batch
        logits = {bits: self.model(images, bits)[0] for bits in self.config.bits}
        lowest = classification_sums(logits[self.config.bits[0]], labels)
        return _score_sums(logits, labels) | {"predictions": lowest["predictions"]}


def _score_sums(logits: dict[int, Tensor], labels: Tensor) -> dict[str, Tensor]:
    """Top-1 and loss at each bit width, summed over the batch, under names such as 2bit_top1 and 2bit_loss."""
    sums = {bits: classification_sums(each.detach(), labels) for bits, each in logits.items()}
    return {f"{bits}bit_{name}": sums[bits][name] for bits in sums for name in ("top1", "loss")}
