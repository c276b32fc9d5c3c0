"""The accuracy and the time of the cifar10_fast recipe, beside five epochs of ResNet-18 as timm's train.py trains it.

python benchmarks/cifar10_fast.py CIFAR [--seeds 3]

CIFAR holds CIFAR-10 as train/ and test/ class folders. A run is timed from its command to its exit. The peer is the
tuned loop of loops.py at its fastest batch size and number of workers. It is timed for 8,192 images before and after
each run, and that rate gives its five epochs, so its start-up and its evaluations are not counted.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from peers import best_workers, loop, python
from rounds import ratio

FIVE_EPOCHS, TIMED_IMAGES = 5 * 50_000, 8192


def peer_flags(cifar, batch_size):
    steps = TIMED_IMAGES // batch_size
    return "--data", cifar, "--size", 32, "--batch-size", batch_size, "--steps", steps, "--warm-up", 2


def peer_seconds(cifar, batch_size, *workers):
    return loop("images_tuned", *peer_flags(cifar, batch_size), *workers) * FIVE_EPOCHS / batch_size


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cifar", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    batch_size = min((256, 1024), key=lambda size: peer_seconds(args.cifar, size))
    workers = best_workers(*peer_flags(args.cifar, batch_size))
    print(f"The peer is fastest with a batch of {batch_size} and {workers[1]} workers.\n")
    print("| Seed | Top-1 with mirror images | Without | Seconds | The peer's |\n|---|---|---|---|---|")
    rows = []
    before = peer_seconds(args.cifar, batch_size, *workers)
    for seed in range(args.seeds):
        with tempfile.TemporaryDirectory() as run:
            _, seconds = python(
                "-m", "trainer", "train", "cifar10_fast", "--data", args.cifar, "--seed", seed, "--output", run
            )
            after = peer_seconds(args.cifar, batch_size, *workers)
            last = json.loads(Path(run, "summary.json").read_bytes())["last"]
            scored, _ = python(
                "-m", "trainer", "eval", Path(run, last["checkpoint"]), "--model-kwargs", "mirror=False", "--json"
            )
        rows.append((last["metrics"]["val/top1"], json.loads(scored)["top1"], seconds, (before + after) / 2))
        print("| {} | {:.2f} | {:.2f} | {:.0f} | {:.0f} |".format(seed, *rows[-1]), flush=True)
        before = after
    columns = list(zip(*rows, strict=True))
    print("| Mean | {:.2f} | {:.2f} | {:.0f} | {:.0f} |".format(*map(statistics.mean, columns)))
    print(f"\nIts time over the peer's: {ratio(*columns[2:])}")


if __name__ == "__main__":
    main()
