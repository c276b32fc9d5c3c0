"""What it costs to know that a run is the same one.

python benchmarks/same_run.py [--gigabytes 0.5 1 2] [--minutes 10]

The first table has the seconds that the fingerprint of the data adds to a start. The second comes from a run of a small
network on an own dataset, with an evaluation and a checkpoint after each epoch, which is stopped half-way and resumed.
"""

import argparse
import contextlib
import functools
import io
import tempfile
import time
from collections import Counter

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset, TensorDataset, random_split

from trainer import Trainer
from trainer.fit import plan, scoring
from trainer.fit.attributes import Attributes
from trainer.fit.not_finite import NotFinite
from trainer.fit.witness import Witness

CHECKS = {
    "the data's fingerprint": [(plan, "fingerprints_of_data")],
    "layers and versions": [(plan, "describe_layers"), (plan, "describe_environment")],
    "recording each checkpoint's step": [(Witness, "before_updates"), (Witness, "after_updates")],
    "the step that is undone at an end": [(Witness, "take_a_last_step")],
    "the step that is undone on resuming": [(Witness, "verify")],
    "the task's attributes": [(Attributes, "with_state")],
    "the loss's weight, and samples that are not finite": [(scoring, "check_label_means"), (NotFinite, "check_steps")],
}
SECONDS = Counter()


def timed(name, function):
    @functools.wraps(function)
    def call(*args, **kwargs):
        began = time.perf_counter()
        try:
            return function(*args, **kwargs)
        finally:
            SECONDS[name] += time.perf_counter() - began

    return call


class Images(Dataset):
    def __init__(self, images, labels):
        self.images, self.labels = images, labels

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.images[index].flip(2) if torch.rand(()) < 0.5 else self.images[index], self.labels[index]


class Task(Trainer):
    def compute_loss(self, batch):
        return F.cross_entropy(self.model(batch[0]), batch[1])


def fit(kind, count, output, **settings):
    torch.manual_seed(0)
    train, val = random_split(kind(torch.rand(count, 3, 32, 32), torch.randint(10, (count,))), [count - 500, 500])
    layers = nn.Conv2d(3, 32, 3, 2), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 64, 3, 2), nn.Flatten()
    model = nn.Sequential(*layers, nn.Dropout(0.1), nn.Linear(64 * 7 * 7, 10))
    with contextlib.redirect_stdout(io.StringIO()):
        return Task(
            Task.Config(output=output, report=False, **settings), model=model, train_data=train, val_data=val
        ).fit()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gigabytes", type=float, nargs="*", default=[0.5, 1, 2])
    parser.add_argument("--minutes", type=float, default=10)
    options = parser.parse_args()
    for name, places in CHECKS.items():
        for owner, attribute in places:
            setattr(owner, attribute, timed(name, getattr(owner, attribute)))

    print("| GB | `TensorDataset` | An own dataset |\n|---|---|---|")
    for gigabytes in options.gigabytes:
        cells = []
        for kind in TensorDataset, Images:
            SECONDS.clear()
            with tempfile.TemporaryDirectory() as folder:
                fit(kind, int(gigabytes * 1e9 / (3 * 32 * 32 * 4)), folder, steps=1)
            cells.append(f"{SECONDS[next(iter(CHECKS))]:.2f} s")
        print(f"| {gigabytes:g} | {' | '.join(cells)} |", flush=True)

    SECONDS.clear()
    began = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(2):
            summary = fit(Images, 5500, folder, epochs=100_000, time_limit=30 * options.minutes)
    total = time.perf_counter() - began
    print(f"\n{summary['step']:,} steps and {summary['step'] // (5000 // 128)} epochs in {total:.0f} s\n")
    print("| Check | Seconds | Share |\n|---|---|---|")
    for name, seconds in [*SECONDS.items(), ("all", SECONDS.total())]:
        print(f"| {name} | {seconds:.2f} | {seconds / total:.2%} |")


if __name__ == "__main__":
    main()
