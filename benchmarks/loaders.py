"""Images a second of the training loader beside timm's, and beside FFCV's if that is installed.

python benchmarks/loaders.py FOLDER [--interpolation bicubic] [--channels-last]

FOLDER holds class folders of real JPEGs, which are linked many times over. Every loader gives normalised float
batches of random resized crops with flips. The packs are made with their defaults.
"""

import argparse
import contextlib
import importlib.util
import itertools
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import timm.data
import torch
import torchvision
from accelerate import Accelerator
from rounds import race, ratio

from trainer import cli, image_loaders

SIZE, PACK_SIZE = 224, 256


def link_images(source, root, count):
    files = [file.resolve() for file in sorted(source.glob("*/*"))]
    for split, number in ("train", count), ("val", len(files)):
        for index, file in zip(range(number), itertools.cycle(files)):
            link = root / split / file.parent.name / f"{index}{file.suffix}"
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file)


def timm_loader(root, args):
    return timm.data.create_loader(
        timm.data.create_dataset("", str(root), split="train"),
        (3, SIZE, SIZE),
        args.batch_size,
        is_training=True,
        color_jitter=None,
        interpolation=args.interpolation,
        num_workers=args.workers,
        device=torch.device("cpu"),
    )


def our_loader(data, args):
    same = {name: getattr(args, name) for name in ("batch_size", "workers", "interpolation", "channels_last")}
    return image_loaders(Accelerator(cpu=True), data, img_size=SIZE, **same)[0]


def ffcv_loader(root, kind, args):
    """It stores the same pixels as our pack, at the same JPEG quality. FFCV resizes with OpenCV's area filter."""
    from ffcv import fields, transforms
    from ffcv.fields.decoders import IntDecoder, RandomResizedCropRGBImageDecoder
    from ffcv.loader import Loader, OrderOption
    from ffcv.writer import DatasetWriter

    resize = torchvision.transforms.Resize(PACK_SIZE, torchvision.transforms.InterpolationMode.BICUBIC)
    images = torchvision.datasets.ImageFolder(root / "train", lambda x: resize(x) if min(x.size) > PACK_SIZE else x)
    file = str(root.with_name(f"{kind}.beton"))
    columns = {"image": fields.RGBImageField(kind.replace("jpeg", "jpg"), jpeg_quality=90), "label": fields.IntField()}
    DatasetWriter(file, columns, num_workers=args.workers).from_indexed_dataset(images)
    mean, std = (255 * np.array(each) for each in (timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD))
    image = [RandomResizedCropRGBImageDecoder((SIZE, SIZE)), transforms.RandomHorizontalFlip()]
    image += [transforms.NormalizeImage(mean, std, np.float32), transforms.ToTensor(), transforms.ToTorchImage()]
    pipelines = {"image": image, "label": [IntDecoder(), transforms.ToTensor()]}
    return Loader(file, args.batch_size, args.workers, order=OrderOption.RANDOM, pipelines=pipelines)


def epoch_rate(loader):
    """A whole epoch, from asking for it to its last batch, so that no work is done ahead of the clock."""
    torch.set_num_threads(1)  # The cores are the workers'. FFCV changes this when it runs.
    began, count = time.perf_counter(), 0
    for images, _ in loader:
        assert images.dtype == torch.float32 and images.shape[1:] == (3, SIZE, SIZE)
        count += len(images)
    return count / (time.perf_counter() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--interpolation", default="bilinear", help="timm's default")
    parser.add_argument("--channels-last", action="store_true", help="for our loaders")
    for name, default in ("images", 4096), ("batch-size", 64), ("workers", 2), ("repeats", 5):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        root = Path(scratch, "files")
        link_images(args.folder, root, args.images)
        loaders = {"timm": timm_loader(root, args), "files": our_loader(root, args)}
        for kind in "jpeg", "raw":
            cli.main(["pack", str(root), f"{scratch}/{kind}", "--format", kind])
            loaders[f"{kind} pack"] = our_loader(f"{scratch}/{kind}", args)
            if importlib.util.find_spec("ffcv"):
                loaders[f"FFCV {kind}"] = ffcv_loader(root, kind, args)
        contenders = {name: partial(epoch_rate, loader) for name, loader in loaders.items()}
        race(contenders, 1)  # This round starts the workers, and is not counted.
        rates = race(contenders, args.repeats)

    print("| Loader | Images a second | Peer | The peer's | Ratio (range) |\n|---|---|---|---|---|")
    for ours, peer in ("files", "timm"), ("jpeg pack", "FFCV jpeg"), ("raw pack", "FFCV raw"):
        cells = ["not installed", ""]
        if peer in rates:
            cells = [f"{statistics.median(rates[peer]):,.0f}", ratio(rates[ours], rates[peer])]
        print(f"| {ours} | {statistics.median(rates[ours]):,.0f} | {peer} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
