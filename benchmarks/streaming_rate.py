"""Images a second when streaming from an S3 server that is 30 ms away, beside the local pack, LitData and WebDataset.

python benchmarks/streaming_rate.py FOLDER

FOLDER holds class folders of real JPEGs, which are linked many times over and packed. Every loader reads the pack's
JPEGs, and gives normalised float batches of random resized crops with flips. A round is one epoch in a new process with
an empty cache, timed from making the loader to its last batch. Each contender first finds its best settings.
"""

import argparse
import contextlib
import io
import itertools
import json
import os
import random
import signal
import statistics
import sys
import tarfile
import tempfile
import time
from functools import partial
from pathlib import Path

os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"

import boto3
import litdata
import numpy as np
import s3fs  # noqa: F401 (No contender is timed for its imports.)
import simplejpeg
import torch
import webdataset
from accelerate import Accelerator
from loaders import SIZE, link_images
from PIL import Image
from slow_store import BUCKET, slow_store
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torchvision import transforms

from trainer import cli, image_loaders
from trainer.tasks.vision.images.crops import random_box, resize
from trainer.tasks.vision.settings import SourceSettings
from trainer.tasks.vision.sources.find import find_splits

BATCH_SIZE = 64
SHARD_MEGABYTES = 4, 16
WORKERS = 2, 3
MEAN, STD = (255 * torch.tensor(each).view(3, 1, 1) for each in (IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD))
USUAL = transforms.Compose(
    [transforms.RandomResizedCrop(SIZE), transforms.RandomHorizontalFlip(), transforms.PILToTensor()]
)


def usual_crop(jpeg):
    """As the peers' own examples do it."""
    return USUAL(Image.open(io.BytesIO(jpeg)).convert("RGB"))


def our_crop(jpeg):
    """With the Trainer's decoder and resizing, so that only the streaming differs."""
    pixels = simplejpeg.decode_jpeg(jpeg)
    top, left, rows, columns = random_box(*pixels.shape[:2], (0.08, 1), (3 / 4, 4 / 3), random)
    crop = torch.from_numpy(resize(pixels[None, top : top + rows, left : left + columns], SIZE, SIZE, "bilinear")[0])
    crop = crop.permute(2, 0, 1)
    return crop.flip(2) if random.random() < 0.5 else crop


def normalised(batches):
    scale, offset, memory = 1 / STD, -MEAN / STD, torch.empty(BATCH_SIZE, 3, SIZE, SIZE)
    for images, labels in batches:
        floats = memory[: len(images)].copy_(images)
        yield torch.addcmul(offset, floats, scale, out=floats), labels


def ours(data, cache, workers):
    options = {"batch_size": BATCH_SIZE, "img_size": SIZE, "interpolation": "bilinear", "workers": workers}
    return image_loaders(Accelerator(cpu=True), data, cache_dir=cache, **options)[0]


def from_litdata(crop, megabytes, cache, workers):
    class Crops(litdata.StreamingDataset):
        def __getitem__(self, index):
            jpeg, label = super().__getitem__(index)
            return crop(jpeg), label

    # Its fast client wants TLS otherwise, and has no public option.
    litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # noqa: SLF001
    place = f"s3://{BUCKET}/litdata-{megabytes}"
    options = {"endpoint_url": os.environ["AWS_ENDPOINT_URL"]}
    images = Crops(place, cache_dir=cache, shuffle=True, max_pre_download=4, storage_options=options)
    return normalised(litdata.StreamingDataLoader(images, batch_size=BATCH_SIZE, num_workers=workers))


def from_webdataset(crop, urls, cache, workers):
    images = webdataset.WebDataset(urls, shardshuffle=len(urls)).shuffle(1000)
    batches = images.map(lambda sample: (crop(sample["jpg"]), int(sample["cls"]))).batched(BATCH_SIZE)
    return normalised(torch.utils.data.DataLoader(batches, batch_size=None, num_workers=workers))


def upload_for_peers(pack, scratch, endpoint):
    """Returns the URLs of the tars, by their size."""
    images = find_splits(SourceSettings(data=pack)).train
    order = np.random.RandomState(0).permutation(len(images)).tolist()
    samples = [(images.store.read(row), int(images.labels[row])) for row in order]
    urls = {}
    for megabytes in SHARD_MEGABYTES:
        (chunks := scratch / f"litdata-{megabytes}").mkdir()
        cache = litdata.streaming.Cache(str(chunks), chunk_bytes=f"{megabytes}MB")
        for number, sample in enumerate(samples):
            cache[number] = sample
        cache.done()
        cache.merge()
        (tars := scratch / f"tars-{megabytes}").mkdir()
        count = len(list(chunks.glob("*.bin")))
        for shard, rows in enumerate(np.array_split(np.arange(len(samples)), count)):
            with tarfile.open(tars / f"{shard:04d}.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
                for row, (ending, content) in (
                    (r, each) for r in rows for each in zip(("jpg", "cls"), samples[r], strict=True)
                ):
                    member = tarfile.TarInfo(f"{row}.{ending}")
                    member.size = len(content := content if ending == "jpg" else str(content).encode())
                    archive.addfile(member, io.BytesIO(content))
        client = boto3.client("s3")
        for file in *chunks.iterdir(), *tars.iterdir():
            client.upload_file(str(file), BUCKET, f"{file.parent.name}/{file.name}")
        urls[megabytes] = [f"{endpoint}/{BUCKET}/{tars.name}/{file.name}" for file in sorted(tars.iterdir())]
    return urls


def rate_of_epoch(expected, make_loader):
    began, count = time.perf_counter(), 0
    for images, _ in make_loader():
        assert images.dtype == torch.float32 and images.shape[1:] == (3, SIZE, SIZE)
        count += len(images)
    assert count >= 0.99 * expected, count
    return count / (time.perf_counter() - began)


def rate_once_running(make_loader):
    """For choosing the settings: of 100 batches, after the first 20."""
    times = [time.perf_counter() for _ in itertools.islice(make_loader(), 121)]
    return 100 * BATCH_SIZE / (times[-1] - times[20])


def in_new_process(measure, make_loader, workers):
    """So that no connection, worker or cached shard is left from another round."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        os.setsid()
        try:
            torch.set_num_threads(1)
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
                os.write(writer, str(measure(partial(make_loader, cache, workers))).encode())
        except BaseException as error:
            sys.excepthook(type(error), error, error.__traceback__)
        os._exit(0)
    os.close(writer)
    os.waitpid(child, 0)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child, signal.SIGKILL)
    os.set_blocking(reader, False)
    return float(os.read(reader, 100))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=int, default=24_576)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        slow_store(0.03) as (endpoint, _),
        contextlib.redirect_stdout(sys.stderr),
    ):
        scratch = Path(folder)
        link_images(args.folder, scratch / "files", args.images)
        cli.main(["pack", f"{scratch}/files", pack := f"{scratch}/pack"])
        for megabytes in SHARD_MEGABYTES:
            cli.main(["pack", pack, f"s3://{BUCKET}/pack-{megabytes}", "--shard-size", f"{megabytes}MB"])
        urls = upload_for_peers(pack, scratch, endpoint)
        sources = {"the local pack": {None: partial(ours, pack)}}
        sources["streamed"] = {size: partial(ours, f"s3://{BUCKET}/pack-{size}") for size in SHARD_MEGABYTES}
        for name, crop in ("", usual_crop), (", with our decoding and crop", our_crop):
            sources[f"LitData{name}"] = {size: partial(from_litdata, crop, size) for size in SHARD_MEGABYTES}
            sources[f"WebDataset{name}"] = {
                size: partial(from_webdataset, crop, urls[size]) for size in SHARD_MEGABYTES
            }

        best = {}
        for name, by_size in sources.items():
            tried = {
                (size, workers): in_new_process(rate_once_running, by_size[size], workers)
                for size, workers in itertools.product(by_size, WORKERS)
            }
            print(name, {settings: round(rate) for settings, rate in tried.items()})
            best[name] = max(tried, key=tried.get)
        for name in (
            "the local pack",
            "streamed",
        ):  # This leaves a core for the store, which is not really on this machine.
            sources[f"{name}, one worker"], best[f"{name}, one worker"] = sources[name], (best[name][0], 1)
        measure = partial(rate_of_epoch, args.images)
        rounds = [
            {name: in_new_process(measure, sources[name][size], workers) for name, (size, workers) in best.items()}
            for _ in range(args.rounds)
        ]
    for name, (size, workers) in best.items():
        streamed = "streamed, one worker" if workers == 1 else "streamed"
        ratios = sorted(round(rates[streamed] / rates[name], 2) for rates in rounds)
        row = {
            "shard MB": size,
            "workers": workers,
            "images a second": round(statistics.median(r[name] for r in rounds)),
        }
        print(name, json.dumps(row | {"streamed is": statistics.median(ratios), "range": [ratios[0], ratios[-1]]}))


if __name__ == "__main__":
    main()
