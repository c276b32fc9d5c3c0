"""The top-1 of a run on shards that are sorted by class, against the same images fully shuffled.

python benchmarks/sorted_shards.py [--fashion FOLDER] [--classes 100 1000] [--seeds 3]

An image is two or three pictures of Fashion-MNIST side by side, and their classes are the digits of its own.
FOLDER holds Fashion-MNIST's four .gz files, and is by default where Debian's dataset-fashion-mnist puts them.
"""

import argparse
import contextlib
import gzip
import json
import math
import os
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from torch import nn

from trainer import ImageClassifier, cli

SIDE = 24
SETTINGS = {"img_size": SIDE, "in_chans": 1, "crop_pct": 1.0, "no_aug": True, "workers": 0, "report": False}
SETTINGS |= {"epochs": 3, "eval_every": 10_000, "batch_size": 256, "micro_batch_size": 64, "opt": "adamw", "lr": 0.005}
CONTENDERS = {
    "fully shuffled": {"data": "whole"},
    "sorted shards": {"data": "sorted"},
    "sorted shards, with --open-shards 16": {"data": "sorted", "open_shards": 16},
}


def write_images(fashion, classes):
    """Each picture is used once in each position, so there are 60,000 images to train on and 10,000 to score."""
    pictures_in_image = round(math.log10(classes))
    random = np.random.RandomState(0)
    for split, stem in ("train", "train"), ("val", "t10k"):
        pictures = read_idx(fashion / f"{stem}-images-idx3-ubyte.gz", header=16).reshape(-1, 28, 28)
        labels = read_idx(fashion / f"{stem}-labels-idx1-ubyte.gz", header=8)
        orders = [random.permutation(len(labels)) for _ in range(pictures_in_image)]
        for number, chosen in enumerate(np.transpose(orders)):
            folder = Path("images", split, "".join(map(str, labels[chosen])))
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.hstack(pictures[chosen])).resize((SIDE, SIDE)).save(folder / f"{number}.png")


def read_idx(file, header):
    return np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8, offset=header)


class SmallNet(nn.Sequential):
    """It does not pool, as the class depends on where each picture is."""

    def __init__(self, num_classes, in_chans):
        super().__init__(
            *(nn.Conv2d(in_chans, 16, 3, 2, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, 2, 1, bias=False), nn.BatchNorm2d(32), nn.ReLU()),
            nn.Flatten(),
            *(nn.Linear(32 * (SIDE // 4) ** 2, 128, bias=False), nn.BatchNorm1d(128), nn.ReLU()),
            nn.Linear(128, num_classes),
        )


def top1(name, seed):
    settings = SETTINGS | CONTENDERS[name] | {"model": "sorted_shards:SmallNet", "seed": seed}
    summary = ImageClassifier(ImageClassifier.Config(output=f"{name} {seed}", **settings)).fit()
    return round(summary["last"]["metrics"]["val/top1"], 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--fashion", type=os.path.abspath, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--classes", type=int, nargs="+", choices=[10, 100, 1000], default=[100, 1000])
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    for classes in args.classes:
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            write_images(Path(args.fashion), classes)
            with contextlib.redirect_stdout(sys.stderr):
                cli.main(["pack", "images", "whole", "--workers", "0"])
                cli.main(["pack", "images", "sorted", "--workers", "0", "--shard-size", "100KB", "--shuffle=False"])
            for name in CONTENDERS:
                with contextlib.redirect_stdout(sys.stderr):
                    scores = [top1(name, seed) for seed in range(args.seeds)]
                result = {"mean": round(statistics.mean(scores), 2), "seeds": scores}
                print(f"{classes} classes, {name}", json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
