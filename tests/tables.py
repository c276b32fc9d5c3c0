"""A table of photos whose tags and measurements can be learned: each of three channels is bright or dark."""

import csv
from pathlib import Path

import numpy as np
from PIL import Image

from trainer import ImageClassifier

TAGS = "blue", "green", "red"
HEADINGS = "file", "tags", *TAGS, "age", "score", "patient", "kind"
SMALL = "--model test_resnet --img-size 16 --batch-size 8 --workers 0 --no-aug --lr 0.01"
TARGETS = {"multilabel": list(TAGS), "regression": ["age", "score"]}


def write_photos(root="photos", count=60, seed=0):
    """Returns the rows of its labels.csv."""
    random = np.random.RandomState(seed)
    Path(root, "images").mkdir(parents=True)
    rows = []
    for number in range(count):
        present = random.randint(2, size=3)
        pixels = 150 * present[::-1] + random.randint(100, size=(16, 16, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(Path(root, "images", f"{number:03}.png"))
        tags = "|".join(tag for tag, is_there in zip(TAGS, present, strict=True) if is_there)
        values = 1000.5 + 300 * present[0] - 100 * present[1], (2 * present[2] - 1) / 4
        cells = f"{number:03}.png", tags, *present.tolist(), *map(float, values), f"P{number // 3}", TAGS[number % 3]
        rows.append(dict(zip(HEADINGS, cells, strict=True)))
    write_table(rows, f"{root}/labels.csv")
    return rows


def write_table(rows, path="photos/labels.csv", **options):
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0], **options)
        writer.writeheader()
        writer.writerows(rows)


def train(target="multilabel", task=ImageClassifier, parts=None, **settings):
    small = {"model": "test_resnet", "img_size": 16, "batch_size": 8, "workers": 0, "no_aug": True, "lr": 0.01}
    data = {"data": "photos", "label_column": TARGETS.get(target), "val_fraction": 0.3, "output": "run", "epochs": 2}
    trainer = task(task.Config(target=target, **small | data | {"report": False} | settings), **parts or {})
    trainer.fit()
    return trainer
