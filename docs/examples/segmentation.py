"""Segmentation: dict batches, a collate that pads, ignored pixels, and mIoU over the whole set.

python segmentation.py --output runs/segmentation
trainer eval runs/segmentation --task segmentation.py:Segmentation
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

from trainer import Loss, Trainer

CLASSES, IGNORED = 11, -100  # the background and ten digits


class Scenes(torch.utils.data.Dataset):
    """A digit somewhere on a canvas of random width. Its faint edge pixels have no label."""

    def __init__(self, part):
        digits = load_digits()
        self.ink, self.labels = torch.tensor(digits.images[part]).float() / 16, digits.target[part]

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = F.pad(self.ink[index], torch.randint(5, (2,)).tolist())  # The global generator is seeded for us.
        mask = torch.where(image > 0.5, 1 + self.labels[index], 0).masked_fill((image > 0) & (image <= 0.5), IGNORED)
        return {"image": image[None], "mask": mask}


def pad_to_one_width(samples):
    def stack(key, fill):
        return torch.stack([F.pad(each[key], (0, 16 - each[key].shape[-1]), value=fill) for each in samples])

    return {"image": stack("image", 0), "mask": stack("mask", IGNORED)}


class Segmentation(Trainer):
    @dataclass
    class Config(Trainer.Config):
        epochs: int = 5
        batch_size: int = 32
        lr: float = 0.01

    def build_models(self):
        layers = []
        for inputs, dilation in (1, 1), (24, 2), (24, 3):
            layers += [
                nn.Conv2d(inputs, 24, 3, padding="same", dilation=dilation, bias=False),
                nn.BatchNorm2d(24),
                nn.ReLU(),
            ]
        return {"model": nn.Sequential(*layers, nn.Conv2d(24, CLASSES, 1))}

    def build_loaders(self):
        train, val = (
            self.loader(Scenes(part), collate_fn=pad_to_one_width) for part in (slice(1500), slice(1500, None))
        )
        return {"train": train}, {"val": val}

    def compute_loss(self, batch):
        loss = F.cross_entropy(self.model(batch["image"]), batch["mask"], ignore_index=IGNORED)
        return Loss(loss, weight=(batch["mask"] != IGNORED).sum())

    def eval_step(self, batch):
        known = batch["mask"] != IGNORED
        pairs = batch["mask"][known] * CLASSES + self.model(batch["image"]).argmax(1)[known]
        return {"confusion": pairs.bincount(minlength=CLASSES**2).view(CLASSES, CLASSES)}

    def compute_metrics(self, totals):
        confusion = totals["confusion"]
        union = confusion.sum(0) + confusion.sum(1) - confusion.diag()
        return {"miou": 100 * (confusion.diag() / union).nanmean()}


if __name__ == "__main__":
    Segmentation.main()
