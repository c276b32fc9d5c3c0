"""Start-up time, memory and the cost of resuming, on as many files as ImageNet has. Linux only.

python benchmarks/index.py FOLDER

FOLDER is filled with 1.3 million hard links to small JPEGs, unless it exists.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import torch
from accelerate import Accelerator
from PIL import Image

from trainer import image_loaders
from trainer.tasks.vision.settings import DataSettings
from trainer.tasks.vision.sources.find import training_splits

BATCH = 256


def generate(root, files, classes=1000):
    for label in range(classes):
        folder = root / "train" / f"n{label:08d}"
        folder.mkdir(parents=True)
        first = folder / f"{folder.name}_0.JPEG"
        Image.fromarray(np.random.randint(0, 256, (72, 72, 3), np.uint8)).save(first)
        for number in range(1, files // classes):
            os.link(first, folder / f"{folder.name}_{number}.JPEG")
        (root / "val" / folder.name).mkdir(parents=True)
        os.link(first, root / "val" / folder.name / first.name)
    time.sleep(2)  # A folder that has only just changed is not indexed.


def loader(root, workers):
    return image_loaders(Accelerator(cpu=True), root, batch_size=BATCH, img_size=16, workers=workers)[0]


def first_batch(root):
    began = time.perf_counter()
    next(iter(loader(root, 2)))
    return {"seconds": round(time.perf_counter() - began, 2)}


def memory(root):
    """What the index holds in this process."""
    process = psutil.Process()
    before = process.memory_info().rss
    splits = training_splits(DataSettings(data=str(root)))
    splits.train.fingerprint()  # reads every name and label
    return {"index MB": round((process.memory_info().rss - before) / 1e6)}


def resume(root):
    """From nothing but a step's number to its batch, as the Trainer does it."""
    batches, figures = loader(root, 0), {}
    for name, place in ("start", 0), ("end", len(batches) - 1):
        seconds = []
        for epoch in range(1, 8):
            began, step = time.perf_counter(), epoch * len(batches) + place
            with closing(batches._loader.load(batches._jobs(range(step, step + 1)))) as source:  # noqa: SLF001
                next(source)
            seconds.append(time.perf_counter() - began)
        figures[f"ms at an epoch's {name}"] = round(1000 * np.median(seconds))
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--files", type=int, default=1_300_000)
    parser.add_argument("--only", choices=["first_batch", "memory", "resume"], help="measure one, in this process")
    args = parser.parse_args()
    torch.set_num_threads(1)
    if args.only:
        print(json.dumps(globals()[args.only](args.folder)))
        return
    if not args.folder.exists():
        generate(args.folder, args.files)
    cases = {"first start": "first_batch", "second start": "first_batch", "memory": "memory", "resume": "resume"}
    with tempfile.TemporaryDirectory() as cache:
        for name, only in cases.items():
            command = [sys.executable, __file__, args.folder, "--only", only]
            output = subprocess.check_output(command, env=os.environ | {"XDG_CACHE_HOME": cache}, text=True)
            print(f"{name}: {output.splitlines()[-1]}", flush=True)


if __name__ == "__main__":
    main()
