"""What each of the CPU speed-ups is worth: the time without it, divided by the time with it.

python benchmarks/speedups.py FOLDER

FOLDER holds class folders of real JPEGs. Each trial runs in a new process, and the two sides take turns.
"""

import argparse
import contextlib
import json
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import loaders
import loops
import torch

from trainer import cli
from trainer.cli.check.ranks import run_ranks
from trainer.core.launch.command import tune_allocator

SWITCHES_OFF = {
    "skipping filter taps": lambda: mock.patch("trainer.engine.update.CpuConvolutions", lambda models: None),
    "the allocator's settings": lambda: mock.patch("trainer.core.launch.command._is_glibc", lambda: False),
    "reusing the workers' memory": lambda: mock.patch(
        "trainer.data.loader._Fetch._allocator", lambda self: partial(torch.empty, dtype=torch.uint8)
    ),
    "reusing the normalised batch": lambda: mock.patch(
        "trainer.tasks.vision.images.normalize._MemoryPool.like",
        lambda self, images: torch.empty_like(images, dtype=torch.float32),
    ),
}


def step_seconds(data, size, steps):
    """ResNet-18 in fp32, on two threads."""
    torch.set_num_threads(2)
    with tempfile.TemporaryDirectory() as output:
        args = SimpleNamespace(data=data, size=size, batch_size=64, warm_up=3, steps=steps, output=output)
        args.precision = "fp32"
        watch = loops.Watch(args)
        loops.images_trainer(args, watch)
    return watch.seconds()


def image_seconds(pack, tunes_allocator):
    """The loader alone, at 224 px with two workers."""
    if tunes_allocator:
        tune_allocator(loops.CPU)
    args = SimpleNamespace(batch_size=64, workers=2, interpolation="bilinear", channels_last=False)
    loader = loaders.our_loader(pack, args)
    loaders.epoch_rate(loader)  # It starts the workers.
    return 1 / statistics.median(loaders.epoch_rate(loader) for _ in range(3))


def trial(work, switched_off=None):
    with SWITCHES_OFF[switched_off]() if switched_off else contextlib.nullcontext():
        return work()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    results = {}
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        files, pack = f"{scratch}/files", f"{scratch}/pack"
        loaders.link_images(args.folder, Path(files), 2048)
        cli.main(["pack", files, pack, "--format", "raw"])
        for speedup, case, work in [
            ("skipping filter taps", "a step at 32 px", partial(step_seconds, pack, 32, 20)),
            ("the allocator's settings", "a step at 32 px", partial(step_seconds, pack, 32, 20)),
            ("the allocator's settings", "a step at 160 px", partial(step_seconds, pack, 160, 4)),
            ("reusing the workers' memory", "a raw pack", partial(image_seconds, pack, True)),
            ("reusing the normalised batch", "a raw pack", partial(image_seconds, pack, True)),
            ("reusing the normalised batch", "a raw pack, default allocator", partial(image_seconds, pack, False)),
        ]:
            ratios = []
            for _ in range(args.repeats):
                (without,), (with_it,) = (run_ranks(1, partial(trial, work, off)) for off in (speedup, None))
                ratios.append(round(without / with_it, 2))
            results[f"{speedup}: {case}"] = {"ratio": statistics.median(ratios), "range": [min(ratios), max(ratios)]}
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
