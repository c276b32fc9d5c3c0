"""What streaming costs in traffic and at the start of a very large dataset. The store is 30 ms away.

python benchmarks/streaming.py CIFAR [--only traffic billion]

CIFAR holds CIFAR-10 as train/ and test/.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from slow_store import BUCKET, slow_store

from trainer import ImageClassifier, cli
from trainer.core.stores import RemoteFolder, in_parallel
from trainer.data.shards import checksum_of
from trainer.fit.runtime import runtime_of
from trainer.tasks.vision.sources.arrays import ArrayWriter, map_arrays
from trainer.tasks.vision.sources.sharded_packs import shard_name
from trainer.tools.check.ranks import run_ranks

SMALL = {"model": "resnet20", "img_size": 8, "report": False, "workers": 0, "batch_size": 256, "micro_batch_size": 64}


def train_on_two_nodes(**settings):
    node, local_rank = divmod(int(os.environ["RANK"]), 2)
    os.environ.update(LOCAL_RANK=str(local_rank), LOCAL_WORLD_SIZE="2")
    return ImageClassifier(ImageClassifier.Config(cache_dir=f"node{node}", **SMALL | settings)).fit()["step"]


def traffic(cifar, sent):
    """An epoch on two nodes of two ranks, each with a cache of a tenth of the data; and a step after a bare resume."""
    results = {}
    for name, flags in ("shuffled", ["--shard-size", "1MB"]), ("sorted", ["--shard-size", "200KB", "--shuffle=False"]):
        cli.main(["pack", f"{cifar}/train", url := f"s3://{BUCKET}/{name}-train", *flags])
        entries = RemoteFolder(url, "").entries("train")
        size = sum(entry.size for entry in entries.values())
        train = partial(train_on_two_nodes, data=url, output=name, epochs=1, val_fraction=0, cache_size=size // 10)
        peak, is_over = 0, threading.Event()

        def watch(is_over=is_over):
            nonlocal peak
            while not is_over.wait(0.01):
                for node in "node0", "node1":
                    with contextlib.suppress(FileNotFoundError):
                        sizes = {file: file.stat().st_size for file in Path(node, "shards").iterdir()}
                        peak = max(peak, sum(each for file, each in sizes.items() if file.exists()))

        threading.Thread(target=watch, daemon=True).start()
        sent.value = 0
        run_ranks(4, partial(train, save_every=100))
        is_over.set()
        results[name] = {
            "shards": len(entries),
            "fetched": round(sent.value / size, 3),
            "of the cache": round(peak / (size // 10), 3),
        }
        for leftover in "node0", "node1", f"{name}/checkpoints/step-00000195":
            shutil.rmtree(leftover)
        sent.value = 0
        assert run_ranks(4, partial(train, time_limit=0.001))[0] == 101
        results[name]["fetched for a resumed step"] = round(sent.value / size, 3)
        for leftover in "node0", "node1":
            shutil.rmtree(leftover)
    return results


def write_a_billion(cifar, url):
    """An index of a million shards of 1,000 images each, of which only the first 50 have been made."""
    cli.main(["pack", f"{cifar}/train", "fifty", "--shard-size", str(1000 * 32 * 32 * 3)])
    with contextlib.closing(ArrayWriter(file := Path("index"))) as writer:
        for name, array in map_arrays(Path("fifty/train.index.safetensors")).items():
            writer.add(name, np.concatenate([array] * 20_000))
    manifest = json.loads(Path("fifty/pack.json").read_text())
    manifest["splits"]["train"] |= {"images": 10**9, "index": checksum_of(file).hex()}
    store = RemoteFolder(url, "")
    store.upload(file, "train.index.safetensors")
    store.write("pack.json", json.dumps(manifest).encode())
    return store


class FirstBatchError(Exception):
    pass


class FirstBatch(ImageClassifier):
    """It goes on from the step that START_AT names, which is all that a checkpoint would restore for the data."""

    def start_phase(self, phase):
        self.progress.step = int(os.environ["START_AT"])

    def train_step(self, batches):
        raise FirstBatchError


class Planning(FirstBatch):
    def build_optimizers(self):
        streams = runtime_of(self).session.plan.streams_of(self.phase)
        train, val, _ = self.datasets
        steps = range(self.progress.step, self.progress.step + 100)
        indices = [index for step in steps for index in streams.indices(step)["train"]]
        raise FirstBatchError({*train.shards.locate(indices)[0].tolist(), *val.shards.locate([0, 1000])[0].tolist()})


def until_first_batch(task, url, step, cache):
    """The seconds and the growth of the peak resident memory, from after the imports."""
    import s3fs  # noqa: F401

    os.environ["START_AT"] = str(step)
    Path("/proc/self/clear_refs").write_text("5")  # The peak is counted from here.
    before, began = psutil.Process().memory_info().rss, time.perf_counter()
    try:
        task(task.Config(data=url, output=f"{cache} run", cache_dir=cache, **SMALL)).fit()
    except FirstBatchError as reached:
        seconds = round(time.perf_counter() - began, 2)
        peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
        return reached.args[0] if reached.args else {"seconds": seconds, "MB": round((peak - before) / 1e6)}


def billion(cifar, sent):
    """Each start has an empty cache. The shards that it will ask for are found first, and stored."""
    store = write_a_billion(cifar, url := f"s3://{BUCKET}/billion")
    results = {}
    for name, step in ("first", 0), ("resumed", 30_000_000):
        (needed,) = run_ranks(1, partial(until_first_batch, Planning, url, step, f"plan {name}"))
        in_parallel(lambda n: store.upload(Path("fifty", shard_name("train", n % 50)), shard_name("train", n)), needed)
        results[name] = [
            run_ranks(1, partial(until_first_batch, FirstBatch, url, step, f"{name} {n}"))[0] for n in range(3)
        ]
    return results


def main():
    parts = {"traffic": traffic, "billion": billion}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cifar", type=os.path.abspath)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch), slow_store(0.03) as (_, sent):
        for name in args.only:
            with contextlib.redirect_stdout(sys.stderr):
                result = parts[name](args.cifar, sent)
            print(name, json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
