"""The memory and the time of --shard on CPU ranks, for a ViT-L of 303 million parameters with AdamW and an EMA.

python benchmarks/sharding.py [--only memory time] [--rounds 3]

Images are 64 px, and each rank takes two in a step. Memory is a process's peak resident size, imports included, over
three steps with two saves and two evaluations on four ranks. A step is timed on two ranks, beside a plain
`fully_shard` loop over the same blocks.
"""

import argparse
import contextlib
import io
import math
import re
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import timm
import torch
import torch.distributed as dist
import torch.nn.functional as F
from rounds import race, ratio
from torch.distributed.fsdp import fully_shard
from torch.utils.data import TensorDataset

from trainer import Trainer
from trainer.tools.check.ranks import run_ranks

SIDE, MICRO_BATCH, TIMED_STEPS = 64, 2, 3
UNTIMED_STEPS = 3  # In its first three passes, the Trainer also checks that the model does not change its own weights.


def build():
    return timm.create_model("vit_large_patch16_224", img_size=SIDE, num_classes=10)


def images(count):
    generator = torch.Generator().manual_seed(0)
    return TensorDataset(torch.randn(count, 3, SIDE, SIDE, generator=generator), torch.arange(count) % 10)


class Large(Trainer):
    def build_models(self):
        self.ticks = []
        return {"model": build()}

    def train_step(self, batches):
        self.ticks.append(time.perf_counter())
        super().train_step(batches)


def train(output, ranks, **settings):
    sizes = {"batch_size": MICRO_BATCH * ranks, "micro_batch_size": MICRO_BATCH}
    config = Large.Config(output=output, init_on_meta=True, model_ema=True, keep=1, report=False, **sizes, **settings)
    trainer = Large(config, train_data=images(100), val_data=images(4))
    with contextlib.redirect_stdout(io.StringIO()):
        assert math.isfinite(trainer.fit()["last"]["metrics"]["train/loss"])
    return trainer


def peak_memory(output, ranks, shard):
    train(output, ranks, shard=shard, steps=3, eval_every=2)
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def seconds_of_ours(output, ranks):
    ticks = train(output, ranks, shard=True, steps=UNTIMED_STEPS + TIMED_STEPS + 1).ticks
    return (ticks[-1] - ticks[UNTIMED_STEPS]) / TIMED_STEPS


def seconds_of_plain_loop(output, ranks):
    dist.init_process_group("gloo")
    with torch.device("meta"):
        model = build()
    for module in *model.blocks, model:
        fully_shard(module)
    model.to_empty(device="cpu")
    weights = [parameter.detach().to_local().normal_(std=0.02) for parameter in model.parameters()]
    averages = [each.clone() for each in weights]
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    ticks = []
    for _ in range(UNTIMED_STEPS + TIMED_STEPS + 1):
        ticks.append(time.perf_counter())
        inputs, labels = images(MICRO_BATCH).tensors
        loss = F.cross_entropy(model(inputs), labels)
        assert math.isfinite(loss.item())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch._foreach_lerp_(averages, [parameter.detach().to_local() for parameter in model.parameters()], 0.01)
    return (ticks[-1] - ticks[UNTIMED_STEPS]) / TIMED_STEPS


def largest_result(processes, function, *arguments):
    with tempfile.TemporaryDirectory() as output:
        return max(run_ranks(processes, partial(function, output, *arguments)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=["memory", "time"], default=["memory", "time"])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if "memory" in args.only:
        alone, sharded = largest_result(1, peak_memory, 4, False), largest_result(4, peak_memory, 4, True)
        print(f"Peak memory: {alone / 1e9:.2f} GB unsharded, {sharded / 1e9:.2f} GB on a rank: {sharded / alone:.0%}")
    if "time" in args.only:
        contenders = {"Trainer": seconds_of_ours, "plain loop": seconds_of_plain_loop}
        times = race({name: partial(largest_result, 2, each, 2) for name, each in contenders.items()}, args.rounds)
        ours, theirs = (statistics.median(each) for each in times.values())
        print(f"A step: {ours:.2f} s, against the plain loop's {theirs:.2f} s: {ratio(*times.values())}")


if __name__ == "__main__":
    main()
