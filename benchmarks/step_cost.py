"""What the Trainer's own work adds to a step, for models so small that the host is the limit.

python benchmarks/step_cost.py [--models mlp resnet] [--ranks 1 2] [--data tensors samples] [--rounds 40]

Each rank has one thread. In each round the Trainer takes 50 steps, of which one logs, and then a plain loop takes 50 in
the same process. A ratio is the median of the rounds' ratios, with its quartiles. The plain loop reads a DataLoader,
uses fused SGD and, on several ranks, DDP, and asserts that its loss is finite.
"""

import argparse
import contextlib
import io
import itertools
import math
import statistics
import tempfile
import time
from functools import partial

import timm
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from trainer import Trainer
from trainer.fit.loop import do_what_is_due, take_step
from trainer.fit.session import open_session
from trainer.tools.check.ranks import run_ranks

SGD = {"lr": 0.01, "momentum": 0.9}
STEPS = 50
DATA = {"tensors": "a `TensorDataset`", "samples": "sample by sample"}
# The shape of a sample, and the samples that a rank takes in a step.
SIZES = {"mlp": ((64,), 32), "resnet": ((3, 16, 16), 4)}


def build(name):
    if name == "mlp":
        return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    return timm.create_model("resnet18", num_classes=10, channels=(8, 8, 16, 16))


def plain_loop(model, data, batch_size, ranks):
    """Yields after each step."""
    optimizer = torch.optim.SGD(model.parameters(), **SGD, fused=True)
    if ranks > 1:
        model = DistributedDataParallel(model)
    sampler = DistributedSampler(data, ranks, dist.get_rank() if ranks > 1 else 0)
    for inputs, labels in DataLoader(data, batch_size, sampler=sampler):
        loss = F.cross_entropy(model(inputs), labels)
        assert math.isfinite(loss.item())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield


class OneByOne(torch.utils.data.Dataset):
    """Hides a TensorDataset, from which the Trainer would cut a whole batch at once."""

    def __init__(self, data):
        self.tensors = data.tensors

    def __len__(self):
        return len(self.tensors[0])

    def __getitem__(self, index):
        return tuple(tensor[index] for tensor in self.tensors)


def race(name, ranks, kind, batch_size, rounds):
    """The Trainer's and the plain loop's seconds for a step, by round. The first round warms up, and is left out."""
    if ranks > 1:
        dist.init_process_group("gloo")
    samples = ((rounds + 1) * STEPS + 1) * batch_size * ranks
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(samples, *SIZES[name][0]), torch.randint(10, (samples,)))
    data = data if kind == "tensors" else OneByOne(data)
    peer = plain_loop(build(name), data, batch_size, ranks)
    ours, theirs = [], []

    def time_by_turns(session):
        began = None
        with session.steps_of(session.stage) as steps:
            for step in steps:
                if step.number % STEPS == 0:
                    if began:
                        ours.append((time.perf_counter() - began) / STEPS)
                        time_peer()
                    began = time.perf_counter()
                take_step(session.stage, step)
                do_what_is_due(session)

    def time_peer():
        began = time.perf_counter()
        for _ in range(STEPS):
            next(peer)
        theirs.append((time.perf_counter() - began) / STEPS)

    with tempfile.TemporaryDirectory() as output, contextlib.redirect_stdout(io.StringIO()):
        folders = [output]
        if ranks > 1:
            dist.broadcast_object_list(folders)
        settings = {"epochs": 1, "batch_size": batch_size * ranks, "opt": "momentum", "report": False, **SGD}
        config = Trainer.Config(output=folders[0], device="cpu", **settings)
        task = Trainer(config, model=build(name), train_data=data)
        with open_session(task) as session, session.running():
            time_by_turns(session)
    assert task.progress.metrics["train/skipped"] == 0
    return ours[1:], theirs[1:]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--ranks", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--batch-size", type=int, help="for each rank")
    parser.add_argument("--data", nargs="+", choices=DATA, default=list(DATA))
    args = parser.parse_args()
    print("| Model | Ranks | Data | The Trainer's µs | The plain loop's | Ratio (quartiles) |")
    print("|---|---|---|---|---|---|")
    for name, ranks, kind in itertools.product(args.models, args.ranks, args.data):
        size = args.batch_size or SIZES[name][1]
        ours, theirs = run_ranks(ranks, partial(race, name, ranks, kind, size, args.rounds))[0]
        low, median, high = statistics.quantiles(own / other for own, other in zip(ours, theirs, strict=True))
        times = " | ".join(f"{1e6 * statistics.median(each):,.0f}" for each in (ours, theirs))
        print(f"| {name} | {ranks} | {DATA[kind]} | {times} | {median:.2f}× ({low:.2f}–{high:.2f}) |", flush=True)


if __name__ == "__main__":
    main()
