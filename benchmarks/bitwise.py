"""--bitwise with ResNet-18 on CIFAR-10 in bf16: the weights' hash on several layouts, and the cost on two ranks.

python benchmarks/bitwise.py CIFAR [--only hashes cost] [--steps 200] [--rounds 8]

CIFAR is anything that --data takes. The batch of 128 is cut into 4 micro-batches for the hashes. For the cost, the
default and --bitwise take turns in the same two processes, and the ratio is the median of the rounds' ratios.
"""

import argparse
import contextlib
import hashlib
import os
import signal
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

from trainer import ImageClassifier
from trainer.cli.check.ranks import run_ranks
from trainer.core.launch.command import tune_allocator

SETTINGS = {"model": "resnet18", "img_size": 32, "crop_padding": 4, "opt": "sgd", "lr": 0.05, "warmup_steps": 10}
SETTINGS |= {"batch_size": 128, "precision": "bf16", "device": "cpu", "workers": 0, "report": False}
WARM_UP, TIMED = 3, 12


class Observed(ImageClassifier):
    stop_at = None

    def train_step(self, batches):
        self.ticks.append(time.perf_counter())
        if self.progress.step == self.stop_at and self.accelerator.is_last_process:
            os.kill(os.getpid(), signal.SIGTERM)
        super().train_step(batches)


class Unscored(Observed):
    def build_loaders(self):
        return super().build_loaders()[0], {}


def train(task_class, stop_at=None, **settings):
    task = task_class(task_class.Config(**SETTINGS | settings))
    task.ticks, task.stop_at = [], stop_at
    tune_allocator(task.device)  # as train.py does
    with contextlib.suppress(SystemExit):
        return task.fit(), task.ticks


def show_hashes(data, steps, folder):
    layouts = {f"{ranks}": [(ranks, None)] for ranks in (1, 2, 3, 4)}
    layouts["3, then 1, then 2"] = [(3, steps // 3), (1, 2 * steps // 3), (2, None)]
    print("| Ranks | SHA-256 of model.safetensors | Top-1 |\n|---|---|---|")
    for name, parts in layouts.items():
        settings = {"data": data, "steps": steps, "micro_batch_size": 32, "bitwise": True, "output": folder / name}
        for ranks, stop_at in parts:
            result = run_ranks(ranks, partial(train, Observed, stop_at, **settings))[0]
        last = result[0]["last"]
        digest = hashlib.sha256((folder / name / last["checkpoint"] / "model.safetensors").read_bytes()).hexdigest()
        print(f"| {name} | {digest} | {last['metrics']['val/top1']:.2f} |", flush=True)


def time_both(data, micro_batch_size, rounds, folder):
    times = {False: [], True: []}
    for number in range(rounds):
        for bitwise in (False, True)[:: -1 if number % 2 else 1]:
            settings = {"data": data, "micro_batch_size": micro_batch_size, "steps": WARM_UP + TIMED + 1, "keep": 1}
            output = folder / f"{micro_batch_size} {number} {bitwise}"
            _, ticks = train(Unscored, bitwise=bitwise, output=output, **settings)
            times[bitwise].append((ticks[-1] - ticks[WARM_UP]) / TIMED)
    return times[False], times[True]


def show_cost(data, rounds, folder):
    print("| Micro-batches | Default, ms | --bitwise, ms | Ratio (range) |\n|---|---|---|---|")
    for size in 64, 32:
        default, bitwise = run_ranks(2, partial(time_both, data, size, rounds, folder))[0]
        ratios = [ours / theirs for ours, theirs in zip(bitwise, default, strict=True)]
        cells = " | ".join(f"{1000 * statistics.median(each):.0f}" for each in (default, bitwise))
        spread = f"{statistics.median(ratios):.2f}× ({min(ratios):.2f}–{max(ratios):.2f})"
        print(f"| {SETTINGS['batch_size'] // size} | {cells} | {spread} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", metavar="CIFAR")
    parser.add_argument("--only", nargs="+", choices=["hashes", "cost"], default=["hashes", "cost"])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=8)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if "hashes" in args.only:
            show_hashes(args.data, args.steps, Path(folder))
        if "cost" in args.only:
            show_cost(args.data, args.rounds, Path(folder))


if __name__ == "__main__":
    main()
