"""The Trainer beside what people use now, on the CPU: the table of docs/benchmarks.md.

python benchmarks/peers.py --photos FOLDER --cifar FOLDER [--only loop 224 32 help cifar10_fast]

--photos holds class folders of real JPEGs, which are linked many times over. --cifar holds CIFAR-10 as train/ and
test/ class folders. The loop's peers need the bench extra. Contenders take turns, so that drift falls on all alike,
and a ratio is the median of the rounds' ratios.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from loaders import link_images

PARTS = "loop", "224", "32", "help", "cifar10_fast"
CIFAR_IMAGES, CIFAR_BATCH = 50_000, 128


def python(*arguments, **variables):
    """Its output and its seconds."""
    began, command = time.perf_counter(), [sys.executable, *map(str, arguments)]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "-1"} | variables
    ended = subprocess.run(command, capture_output=True, text=True, env=environment)
    if ended.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{ended.stderr}")
    return ended.stdout, time.perf_counter() - began


def loop(name, *flags, **variables):
    return float(python(Path(__file__).with_name("loops.py"), name, *flags, **variables)[0])


def tuned_loops(*flags):
    """On few cores, workers may cost more than they give."""
    return {f"tuned loop, {n} workers": partial(loop, "images_tuned", *flags, "--workers", n) for n in (2, 0)}


def race(contenders, rounds):
    """Each one's seconds, by round. The order turns round each time."""
    times = {name: [] for name in contenders}
    for number in range(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            times[name].append(contenders[name]())
            print(f"{name}: {times[name][-1]:.6f} s", file=sys.stderr, flush=True)
    return times


def show(measure, times, figure, speed=False):
    """A row for each peer: the figures, and the Trainer's time over the peer's, or for `speed` the inverse."""
    ours = times["Trainer"]
    for name, theirs in times.items():
        ratios = [peer / own if speed else own / peer for own, peer in zip(ours, theirs, strict=True)]
        cells = [figure(statistics.median(each)) for each in (ours, theirs)]
        spread = f"{statistics.median(ratios):.2f}× ({min(ratios):.2f}–{max(ratios):.2f})"
        if name != "Trainer":
            print(f"| {measure} | {name} | {cells[0]} | {cells[1]} | {spread} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photos", type=Path)
    parser.add_argument("--cifar", type=Path)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if ("224" in args.only and not args.photos) or ({"32", "cifar10_fast"} & {*args.only} and not args.cifar):
        parser.error("224 needs --photos, and 32 and cifar10_fast need --cifar")
    small = "--data", args.cifar, "--size", 32, "--batch-size", CIFAR_BATCH, "--steps", 100
    print("| Measure | Peer | Trainer | Peer's | Ratio (range) |\n|---|---|---|---|---|")

    if "loop" in args.only:
        names = {"Trainer": "trainer", "Lightning": "lightning", "Accelerate": "accelerate", "PyTorch": "torch"}
        flags = "--steps", 10_000, "--warm-up", 500
        contenders = {name: partial(loop, f"mlp_{each}", *flags, OMP_NUM_THREADS="1") for name, each in names.items()}
        show("A small MLP's step", race(contenders, args.rounds), lambda seconds: f"{1e6 * seconds:.0f} µs")
    if "224" in args.only:
        with tempfile.TemporaryDirectory() as root:
            link_images(args.photos, Path(root), 2048)
            flags = "--data", root, "--steps", 8, "--warm-up", 3
            names = {"Trainer": "trainer", "plain loop": "plain"}
            contenders = {name: partial(loop, f"images_{each}", *flags) for name, each in names.items()}
            times = race(contenders | tuned_loops(*flags), args.rounds)
        show("ResNet-18 at 224 px", times, lambda seconds: f"{64 / seconds:.1f} images/s", speed=True)
    if "32" in args.only:
        times = race({"Trainer": partial(loop, "images_trainer", *small)} | tuned_loops(*small), args.rounds)
        show("ResNet-18 at 32 px", times, lambda seconds: f"{CIFAR_BATCH / seconds:.0f} images/s", speed=True)
    if "help" in args.only:
        for words, command in ("train --help", ["train", "--help"]), ("--help", ["--help"]):
            contenders = {
                "Trainer": lambda command=command: python("-m", "trainer", *command)[1],
                "`import timm`": lambda: python("-c", "import timm")[1],
            }
            show(f"`trainer {words}`", race(contenders, args.rounds), lambda seconds: f"{seconds:.2f} s")
    if "cifar10_fast" in args.only:
        with tempfile.TemporaryDirectory() as run:
            before = race(tuned_loops(*small), 1)
            _, seconds = python("-m", "trainer", "train", "cifar10_fast", "--data", args.cifar, "--output", run)
            after = race(tuned_loops(*small), 1)
            five_epochs = 5 * CIFAR_IMAGES / CIFAR_BATCH * min(statistics.mean(before[n] + after[n]) for n in before)
            top1 = json.loads(Path(run, "summary.json").read_bytes())["last"]["metrics"]["val/top1"]
        times = {"Trainer": [seconds], "five epochs of the faster tuned loop": [five_epochs]}
        show(f"`cifar10_fast`, to {top1:.2f}%", times, lambda seconds: f"{seconds:.0f} s")


if __name__ == "__main__":
    main()
