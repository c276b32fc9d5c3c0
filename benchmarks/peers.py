"""The Trainer beside Lightning and hand-written loops, on the CPU.

python benchmarks/peers.py --photos FOLDER --cifar FOLDER [--only mlp 224 32]

--photos holds class folders of real JPEGs, which are linked many times over. --cifar holds CIFAR-10 as train/ and
test/ class folders. The MLP's peers need the bench extra.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from loaders import link_images
from rounds import race, ratio

PARTS = "mlp", "224", "32"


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


def best_workers(*flags):
    """The flag for the tuned loop's faster number of workers. On few cores, workers may cost more than they give."""
    return "--workers", min((0, 2), key=lambda workers: loop("images_tuned", *flags, "--workers", workers))


def show(measure, times, figure):
    """Print a row for each peer, with the Trainer's time divided by the peer's."""
    ours = times.pop("Trainer")
    for name, theirs in times.items():
        own, peer = (figure(statistics.median(each)) for each in (ours, theirs))
        print(f"| {measure} | {name} | {own} | {peer} | {ratio(ours, theirs)} |", flush=True)


def race_images(data, size, batch_size, steps, rounds, peers):
    flags = "--data", data, "--size", size, "--batch-size", batch_size, "--warm-up", 3
    workers = best_workers(*flags, "--steps", steps // 4)
    contenders = {"Trainer": partial(loop, "images_trainer", *flags, "--steps", steps)}
    for name, function in peers.items():
        contenders[f"{name}, {workers[1]} workers"] = partial(loop, function, *flags, "--steps", steps, *workers)
    show(f"ResNet-18 at {size} px", race(contenders, rounds), lambda seconds: f"{batch_size / seconds:.1f} images/s")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photos", type=Path)
    parser.add_argument("--cifar", type=Path)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if ("224" in args.only and not args.photos) or ("32" in args.only and not args.cifar):
        parser.error("224 needs --photos, and 32 needs --cifar")
    print("| Measure | Peer | Trainer | Peer's | The Trainer's time over the peer's |\n|---|---|---|---|---|")

    if "mlp" in args.only:
        names = {"Trainer": "trainer", "Lightning": "lightning", "Accelerate": "accelerate", "PyTorch": "torch"}
        flags = "--steps", 5000, "--warm-up", 500
        contenders = {name: partial(loop, f"mlp_{each}", *flags, OMP_NUM_THREADS="1") for name, each in names.items()}
        show("A small MLP's step", race(contenders, args.rounds), lambda seconds: f"{1e6 * seconds:.0f} µs")
    strongest = {"the tuned loop with the Trainer's speed-ups": "images_with_our_speedups"}
    if "224" in args.only:
        with tempfile.TemporaryDirectory() as root:
            link_images(args.photos, Path(root), 2048)
            race_images(root, 224, 32, 20, args.rounds, strongest)
    if "32" in args.only:
        race_images(args.cifar, 32, 128, 40, args.rounds, {"the tuned loop": "images_tuned"} | strongest)


if __name__ == "__main__":
    main()
