"""The accuracy and the time of the cifar10_fast recipe, and how much of that time it waits for data.

python benchmarks/cifar10_fast.py CIFAR [--seeds 3]

CIFAR holds CIFAR-10 as train/ and test/ class folders. A run is timed from its command to its exit.
"""

import argparse
import json
import tempfile
from pathlib import Path

from peers import python


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cifar", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    print("| Seed | Top-1 with mirror images | Without | Seconds | Waiting for data |\n|---|---|---|---|---|")
    for seed in range(args.seeds):
        with tempfile.TemporaryDirectory() as run:
            _, seconds = python(
                "-m", "trainer", "train", "cifar10_fast", "--data", args.cifar, "--seed", seed, "--output", run
            )
            summary = json.loads(Path(run, "summary.json").read_bytes())
            last = summary["last"]
            scored, _ = python(
                "-m", "trainer", "eval", Path(run, last["checkpoint"]), "--model-kwargs", "mirror=False", "--json"
            )
        row = last["metrics"]["val/top1"], json.loads(scored)["top1"], seconds, summary["seconds"]["data"] / seconds
        print("| {} | {:.2f} | {:.2f} | {:.0f} | {:.1%} |".format(seed, *row), flush=True)


if __name__ == "__main__":
    main()
