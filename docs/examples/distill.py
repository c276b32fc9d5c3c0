"""Distillation from an earlier run, on the same data and preprocessing.

trainer train digits --output runs/teacher
python distill.py digits --teacher runs/teacher --model-kwargs channels=[16,16,32,32]
"""

from dataclasses import dataclass

import torch.nn.functional as F

from trainer import ImageClassifier


class Distill(ImageClassifier):
    @dataclass
    class Config(ImageClassifier.Config):
        teacher: str = "runs/teacher"
        """The run, or the pretrained timm model, whose outputs the student learns."""
        temperature: float = 2.0
        """Softens both models' outputs."""

    def build_models(self):
        teacher = ImageClassifier.load(self.config.teacher).model
        return {**super().build_models(), "teacher": teacher.requires_grad_(False).eval()}

    def compute_loss(self, batch):
        images, labels = batch
        heat = self.config.temperature
        student, teacher = self.model(images), self.models["teacher"](images)
        soft = heat**2 * F.cross_entropy(student / heat, (teacher / heat).softmax(1))
        hard = F.cross_entropy(student, labels, label_smoothing=self.config.smoothing)
        return (soft + hard) / 2, {"soft": soft, "hard": hard}


if __name__ == "__main__":
    Distill.main()
