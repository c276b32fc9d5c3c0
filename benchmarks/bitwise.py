"""What --bitwise costs on two ranks, with ResNet-18 on CIFAR-10 and a batch of 128.

python benchmarks/bitwise.py CIFAR [--rounds 6]

CIFAR is anything that --data takes. The default and --bitwise take turns in the same two processes.
"""

import argparse
import statistics
import tempfile
import time
from functools import partial
from itertools import count
from pathlib import Path

from rounds import race, ratio

from trainer import ImageClassifier
from trainer.launch.command import tune_allocator
from trainer.tools.check.ranks import run_ranks

WARM_UP, TIMED = 3, 12
SETTINGS = {"model": "resnet18", "img_size": 32, "crop_padding": 4, "opt": "sgd", "lr": 0.05, "warmup_steps": 10}
SETTINGS |= {"batch_size": 128, "precision": "auto", "device": "cpu", "workers": 0, "report": False}


class Timed(ImageClassifier):
    def build_loaders(self):
        self.ticks = []
        return super().build_loaders()[0], {}

    def train_step(self, batches):
        self.ticks.append(time.perf_counter())
        super().train_step(batches)


def time_both(folder, rounds, **settings):
    runs = count()

    def seconds(bitwise):
        output = folder / str(next(runs))
        task = Timed(Timed.Config(output=output, bitwise=bitwise, steps=WARM_UP + TIMED + 1, **SETTINGS, **settings))
        tune_allocator(task.device)  # as train.py does
        task.fit()
        return (task.ticks[-1] - task.ticks[WARM_UP]) / TIMED

    return race({"default": partial(seconds, False), "bitwise": partial(seconds, True)}, rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", metavar="CIFAR")
    parser.add_argument("--rounds", type=int, default=6)
    args = parser.parse_args()
    print("| Micro-batches | Default, ms | --bitwise, ms | Ratio (range) |\n|---|---|---|---|")
    for size in 64, 32:
        with tempfile.TemporaryDirectory() as folder:
            work = partial(time_both, Path(folder), args.rounds, data=args.data, micro_batch_size=size)
            default, bitwise = run_ranks(2, work)[0].values()
        cells = " | ".join(f"{1000 * statistics.median(each):.0f}" for each in (default, bitwise))
        print(f"| {SETTINGS['batch_size'] // size} | {cells} | {ratio(bitwise, default)} |", flush=True)


if __name__ == "__main__":
    main()
