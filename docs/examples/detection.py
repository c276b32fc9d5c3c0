"""Object detection with torchvision's RetinaNet: lists of images and targets, a dict of losses, and boxes as outputs.

python detection.py --output runs/detection
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch.utils.data import Dataset
from torchvision.models.detection import RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.retinanet import RetinaNetHead
from torchvision.ops import box_iou

from trainer import Trainer

SIDE, COLOURS = 48, 3


class Squares(Dataset):
    """One or two squares on noise. A square's class is its colour."""

    def __init__(self, seeds):
        self.seeds = seeds

    def __len__(self):
        return len(self.seeds)

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(self.seeds[index])
        image = torch.rand(COLOURS, SIDE, SIDE, generator=generator) / 4
        corners = torch.randint(SIDE - 16, (1 + index % 2, 2), generator=generator)
        boxes = torch.cat([corners, corners + 16], 1)
        labels = torch.randint(COLOURS, (len(boxes),), generator=generator)
        for (left, top, right, bottom), label in zip(boxes, labels, strict=True):
            image[label, top:bottom, left:right] = 1
        return image, {"boxes": boxes.float(), "labels": labels}


def as_lists(samples):
    images, targets = zip(*samples, strict=True)
    return list(images), list(targets)


class Detection(Trainer):
    @dataclass
    class Config(Trainer.Config):
        epochs: int = 5
        batch_size: int = 8
        lr: float = 0.002

    def build_models(self):
        backbone = nn.Sequential(nn.Conv2d(COLOURS, 32, 5, 2, 2), nn.ReLU(), nn.Conv2d(32, 32, 5, 2, 2), nn.ReLU())
        backbone.out_channels = 32
        anchors = AnchorGenerator(sizes=[[16]], aspect_ratios=[[1.0]])
        head = RetinaNetHead(32, num_anchors=1, num_classes=COLOURS, norm_layer=partial(nn.GroupNorm, 4))
        options = {"anchor_generator": anchors, "head": head, "score_thresh": 0.4, "nms_thresh": 0.2}
        return {"model": RetinaNet(backbone, COLOURS, min_size=SIDE, max_size=SIDE, **options)}

    def build_loaders(self):
        train, val = Squares(range(256)), Squares(range(256, 320))
        return {"train": self.loader(train, collate_fn=as_lists)}, {"val": self.loader(val, collate_fn=as_lists)}

    def compute_loss(self, batch):
        """RetinaNet's losses are means over the images, so they need no weight."""
        losses = self.model(*batch)
        return sum(losses.values()), losses

    def eval_step(self, batch):
        """In eval mode the model gives boxes. A square is found if a box of its class overlaps it by half."""
        images, targets = batch
        counts = {"found": 0, "squares": 0, "boxes": 0}
        for output, target in zip(self.model(images), targets, strict=True):
            overlaps = box_iou(target["boxes"], output["boxes"]) > 0.5
            counts["found"] += (overlaps & (target["labels"][:, None] == output["labels"])).any(1).sum()
            counts["squares"] += len(target["boxes"])
            counts["boxes"] += len(output["boxes"])
        return counts

    def compute_metrics(self, totals):
        return {"f1": 200 * totals["found"] / (totals["squares"] + totals["boxes"])}


if __name__ == "__main__":
    Detection.main()
