"""Fine-tuning on tags beside a plain timm loop with the same settings, on CIFAR-10 photos set side by side.

python benchmarks/tags.py cifar10 [--seeds 3] [--keep FOLDER]

Each picture is a square of four photos, and its tags are their classes. Both contenders fine-tune a pretrained
ResNet-18 at 96 px with flips, AdamW and a cosine, and are scored after the last step on pictures from the test split.
"""

import argparse
import contextlib
import csv
import io
import statistics
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.metrics import average_precision_score
from timm.optim import create_optimizer_v2
from torch.utils.data import DataLoader

from trainer import ImageClassifier

MODEL, SIDE, BATCH, EPOCHS, LEARNING_RATE, WEIGHT_DECAY = "resnet18.a1_in1k", 96, 32, 3, 1e-3, 0.05
PICTURES = {"train": 1280, "val": 2000}


def write_pictures(cifar, folder):
    random = np.random.RandomState(0)
    rows = [("file", "tags", "split")]
    for split, count in PICTURES.items():
        photos = sorted((cifar / ("train" if split == "train" else "test")).glob("*/*"))
        for number, chosen in enumerate(random.choice(photos, (count, 4), replace=False)):
            picture = Image.new("RGB", (64, 64))
            for place, photo in enumerate(chosen):
                picture.paste(Image.open(photo), (32 * (place % 2), 32 * (place // 2)))
            picture.save(folder / f"{split}-{number}.png")
            rows.append((f"{split}-{number}.png", "|".join(sorted({photo.parent.name for photo in chosen})), split))
    with (folder / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return rows[1:]


def ours(folder, rows, seed):
    images = {"img_size": SIDE, "scale": [1, 1], "ratio": [1, 1], "crop_pct": 1.0}
    training = {"batch_size": BATCH, "epochs": EPOCHS, "lr": LEARNING_RATE, "weight_decay": WEIGHT_DECAY, "seed": seed}
    data = {"data": str(folder), "target": "multilabel", "label_column": "tags", "eval_every": 10**6}
    with tempfile.TemporaryDirectory() as output, contextlib.redirect_stdout(io.StringIO()):
        config = ImageClassifier.Config(output=output, model=MODEL, pretrained=True, **images, **training, **data)
        return ImageClassifier(config).fit()["last"]["metrics"]["val/map"]


def plain(folder, rows, seed):
    names = sorted({tag for _, tags, _ in rows for tag in tags.split("|")})
    torch.manual_seed(seed)
    model = timm.create_model(MODEL, pretrained=True, num_classes=len(names)).to(memory_format=torch.channels_last)
    preprocessing = timm.data.resolve_model_data_config(model) | {"input_size": SIDE, "crop_pct": 1.0}

    def loader(split):
        options = {"is_training": split == "train", "scale": (1, 1), "ratio": (1, 1), "color_jitter": None}
        transform = timm.data.create_transform(**preprocessing, **options)

        def collate(batch):
            images = torch.stack([transform(Image.open(folder / file)) for file, _, _ in batch])
            return images, torch.tensor([[float(name in tags.split("|")) for name in names] for _, tags, _ in batch])

        return DataLoader([row for row in rows if row[2] == split], BATCH, split == "train", collate_fn=collate)

    training = loader("train")
    optimizer = create_optimizer_v2(model, "adamw", LEARNING_RATE, WEIGHT_DECAY)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * len(training))
    for _ in range(EPOCHS):
        for images, targets in training:
            optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(model(images), targets).backward()
            optimizer.step()
            schedule.step()
    with torch.no_grad():
        scored = [(targets, model.eval()(images)) for images, targets in loader("val")]
    return 100 * average_precision_score(*map(torch.cat, zip(*scored, strict=True)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cifar", type=Path, help="CIFAR-10 as train/ and test/ class folders")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="an empty folder in which to leave the pictures and their table")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        rows = write_pictures(args.cifar, folder)
        for name, contender in ("Trainer", ours), ("A plain timm loop", plain):
            scores = [contender(folder, rows, seed) for seed in range(args.seeds)]
            by_seed = ", ".join(f"{score:.1f}" for score in scores)
            print(f"| {name} | {statistics.mean(scores):.1f} | {by_seed} |", flush=True)


if __name__ == "__main__":
    main()
