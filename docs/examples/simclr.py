"""SimCLR: two views of each image, and a loss across the global batch.

python simclr.py digits --img-size 16 --scale 0.5 1 --output runs/simclr
trainer eval runs/simclr --task simclr.py:SimCLR
python simclr.py --data photos --target none --val-fraction 0 --grayscale-prob 0.2 --gaussian-blur-prob 0.5
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from trainer import ImageClassifier, Rows


class SimCLR(ImageClassifier):
    @dataclass
    class Config(ImageClassifier.Config):
        num_classes: int = 64  # The classifier's head serves as the projection.
        temperature: float = 0.2
        """Divides the cosines."""

    def build_loaders(self):
        streams, eval_sets = super().build_loaders()
        if streams:  # There are none when a run is loaded to be evaluated.
            streams = {"train": self.image_loader(self.datasets.train, training=True, views=[{}, {}])}
        return streams, eval_sets if self.classes else {}  # The metric below needs labels.

    def compute_loss(self, batch):
        views, _ = batch
        codes = torch.cat([self.gather(F.normalize(self.model(view))) for view in views])
        similarities = (codes @ codes.T / self.config.temperature).fill_diagonal_(-torch.inf)
        partners = torch.arange(len(codes), device=self.device).roll(len(codes) // 2)
        return F.cross_entropy(similarities, partners)

    def eval_step(self, batch):
        images, labels = batch
        return {"codes": Rows(F.normalize(self.model(images).to(self.dtype))), "labels": Rows(labels)}

    def compute_metrics(self, totals):
        """How often an image's nearest neighbour has its label."""
        codes, labels = totals["codes"], totals["labels"]
        nearest = (codes @ codes.T).fill_diagonal_(-torch.inf).argmax(1)
        return {"neighbour_top1": 100 * (labels[nearest] == labels).double().mean()}


if __name__ == "__main__":
    SimCLR.main()
