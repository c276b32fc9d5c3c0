"""The scripts of docs/performance.md, one after another. It takes about two hours on two cores.

python benchmarks/everything.py --photos FOLDER --cifar FOLDER --text FILE [--only SCRIPT ...] [--output bench.md]

--photos holds ImageNet JPEGs in synset folders, --cifar holds CIFAR-10 as train/ and test/ class folders, and --text is
tiny-shakespeare. The results are written to --output. A script that fails is noted, and the rest still run.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import torch

FOLDER = Path(__file__).resolve().parent
ARGUMENTS = {
    "peers": "--photos {photos} --cifar {cifar}",
    "step_cost": "",
    "gpt": "race {text}",
    "lora": "",
    "loaders": "{photos}",
    "streaming_rate": "{photos}",
    "sorted_shards": "",
    "bitwise": "{cifar}",
    "sharding": "",
    "incidents": "{cifar}",
    "cifar10_fast": "{cifar}",
    "accuracy": "--photos {photos} --cifar {cifar}",
}


def describe_machine():
    commit = subprocess.check_output(["git", "describe", "--always", "--dirty"], cwd=FOLDER, text=True).strip()
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "timm", "lightning", "transformers"))
    return f"Commit {commit}, on {os.cpu_count()} cores of {torch.cpu.get_capabilities()['cpu_name']}, with {versions}."


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photos", type=os.path.abspath, required=True)
    parser.add_argument("--cifar", type=os.path.abspath, required=True)
    parser.add_argument("--text", type=os.path.abspath, required=True)
    parser.add_argument("--only", nargs="+", choices=ARGUMENTS, default=list(ARGUMENTS), metavar="SCRIPT")
    parser.add_argument("--output", type=Path, default=Path("bench.md"))
    args = parser.parse_args()
    failed = []
    with args.output.open("w", encoding="utf-8") as results:
        print(describe_machine(), file=results)
        for name in args.only:
            print(f"\n## {name}\n", file=results, flush=True)
            began = time.monotonic()
            with tempfile.TemporaryDirectory() as scratch:
                arguments = [word.format(scratch=scratch, **vars(args)) for word in ARGUMENTS[name].split()]
                status = subprocess.call([sys.executable, FOLDER / f"{name}.py", *arguments], stdout=results)
            if status:
                failed.append(name)
            print(f"\nIt {'failed after' if status else 'took'} {time.monotonic() - began:.0f} s.", file=results)
    if failed:
        sys.exit(f"These failed: {', '.join(failed)}. The other results are in {args.output}.")


if __name__ == "__main__":
    main()
