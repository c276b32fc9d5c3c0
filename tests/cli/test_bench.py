"""`trainer bench`. Where a time matters it is a long sleep, which is only checked from below."""

import json
import os
import re
import time
from pathlib import Path

import pytest
import torch
from processes import ROOT, command, launch
from torch import nn
from torch.utils.data import Dataset
from toys import mlp, write_images

from trainer import Trainer
from trainer.data.fingerprints import SAMPLES_COMPARED
from trainer.recipes import SHIPPED
from trainer.tools.bench.rows import peak_flops
from trainer.tools.bench.trial import flop_counter
from trainer.tools.bench.verdict import describe_bottleneck

SMALL = "--model", "toys:Stateful", "--img-size", 8, "--batch-size", 8, "--steps", 2


def rows(*arguments, ranks=1):
    ended = command("bench", *arguments, "--json", ranks=ranks)
    assert ended.statuses == [0] * ranks, ended.err
    return json.loads(ended.out)


class Counted(Dataset):
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        with open("loads", "a") as file:
            file.write(".")
        time.sleep(0.005)
        return torch.full((4,), float(index)), index % 3


class Slow(Trainer):
    """A batch of 4 takes 20 ms to load and 30 ms to step on."""

    def build_models(self):
        return {"model": mlp()}

    def build_loaders(self):
        return {"train": self.loader(Counted())}, {}

    def compute_loss(self, batch):
        with open("steps", "a") as file:
            file.write(f"{batch[0].sum()}\n")
        time.sleep(0.03)
        return super().compute_loss(batch)


def test_a_subclass_is_timed_on_a_held_batch_on_its_loader_and_on_both():
    (row,) = rows("test_bench:Slow", "--batch-size", 4, "--steps", 3)
    assert row["loader_ms"] >= 20 and row["step_ms"] >= 30 and row["together_ms"] >= 50
    assert row["together_samples_per_second"] == pytest.approx(4000 / row["together_ms"])
    batches = Path("steps").read_text().split()
    assert len(set(batches[:5])) == 1 and len(set(batches[5:9])) == 4
    assert len(Path("loads").read_text()) == 4 * (1 + 6 + 4) + 2 * SAMPLES_COMPARED
    # Forward, and backward to the weights and to the second layer's input.
    flops = 2 * 4 * (2 * 4 * 16 + 3 * 16 * 3)
    assert row["flops_per_second"] * row["together_ms"] / 1000 == pytest.approx(flops)
    assert row["peak_memory_bytes"] > 10**8 and row["communication_ms"] is None and not Path("runs").exists()
    assert row["host_ms"] >= 25 > row["device_ms"] > 0 and row["scaling_efficiency"] is None


def test_with_no_data_it_says_so_and_ends_with_one_sentence():
    ended = command("bench", *SMALL, "--profile")
    assert "synthetic" in ended.out and "the fastest" in ended.out and "ms in kernels" in ended.out
    assert "limits this run" in ended.out.splitlines()[-1]
    names = {event.get("name") for event in json.loads(Path("trace.json").read_text())["traceEvents"]}
    assert {"training step", "aten::convolution_backward"} <= names


def test_a_sweep_on_two_ranks_gives_flat_rows_with_the_cost_of_communication():
    flags = "--data", write_images("a,b"), "--precision", "fp32,fp64", "--micro-batch-size", 2, 4, "--workers", 1
    found = rows(*SMALL, *flags, ranks=2)
    assert [(row["precision"], row["micro_batch_size"]) for row in found] == [
        (precision, size) for precision in ("fp32", "fp64") for size in (2, 4)
    ]
    assert all(row["ranks"] == 2 and row["device"] and row["status"] == "ok" for row in found)
    assert not any(isinstance(value, list | dict) for row in found for value in row.values())
    assert found[0]["fastest_micro_batch_size"] == max(found[:2], key=lambda row: -row["step_ms"])["micro_batch_size"]


class SlowNetwork(Slow):
    """DDP sleeps for 300 ms before it shares a bucket of gradients."""

    def build_models(self):
        all_reduce = torch.distributed.all_reduce

        def slow_all_reduce(tensor, *args, **kwargs):
            time.sleep(0.3 if tensor.numel() > 8 else 0)
            return all_reduce(tensor, *args, **kwargs)

        torch.distributed.all_reduce = slow_all_reduce
        return super().build_models()


def test_the_cost_of_communication_is_the_time_that_sharing_gradients_takes():
    (row,) = rows("test_bench:SlowNetwork", "--batch-size", 4, "--steps", 3, ranks=2)
    assert 150 <= row["communication_ms"] <= row["step_ms"] - 30
    assert row["scaling_efficiency"] < 0.5 and row["verdict"].startswith("Communication")


class SlowRank(Slow):
    def build_models(self):
        return {"model": mlp(norm=True)}

    def compute_loss(self, batch):
        time.sleep(0.3 * self.accelerator.process_index)
        return super().compute_loss(batch)


def test_the_slowest_rank_is_named_and_not_taken_for_communication():
    (row,) = rows("test_bench:SlowRank", "--batch-size", 4, "--steps", 3, ranks=2)
    assert row["slowest_rank"] == 1 and row["slowest_rank_ms"] > 200 and row["scaling_efficiency"] < 0.5
    assert row["verdict"].startswith("Rank 1 limits")


def test_a_row_names_the_image_size_that_was_timed():
    (row,) = rows(*SMALL, "--train-img-size", 4, 6)
    assert row["img_size"] == 6


class Greedy(nn.Sequential):
    def __init__(self, num_classes):
        super().__init__(nn.Flatten(), nn.Linear(192, num_classes))

    def forward(self, images):
        torch.empty(2**50 if len(images) > 4 else 1)
        return super().forward(images)


def test_running_out_of_memory_is_a_row_and_a_size_that_fits_is_named():
    flags = *SMALL, "--model", "test_bench:Greedy"
    large, small = rows(*flags, "--micro-batch-size", 8, 4)
    assert (large["status"], large["step_ms"], small["status"]) == ("out of memory", None, "ok")
    assert large.keys() == small.keys()
    assert command("bench", *flags).out.endswith("Memory limits this run: try --micro-batch-size 4.\n")
    assert "out of memory" in command("bench", *flags, "--micro-batch-size", "8,4").out


class GreedyWhenCounted(Greedy):
    def forward(self, images):
        torch.empty(2**50 if torch._C._len_torch_dispatch_stack() else 1)
        return super().forward(images)


def test_running_out_of_memory_while_counting_costs_only_the_count():
    (row,) = rows(*SMALL, "--model", "test_bench:GreedyWhenCounted", "--batch-size", 4)
    assert row["status"] == "ok" and row["together_ms"] > 0 and row["flops_per_second"] is None


@pytest.mark.parametrize("recipe", [name for name in SHIPPED if name.endswith("_digits")])
def test_each_method_can_be_timed(recipe):
    first, second = rows(recipe, "--steps", 1, "--batch-size", 4, 8)
    assert first["status"] == second["status"] == "ok" and first["flops_per_second"] > 0


def test_a_bad_value_anywhere_in_a_sweep_is_refused_before_any_timing():
    ended = command("bench", *SMALL, "--precision", "fp32", "fp33")
    assert ended.statuses == [2] and "fp33" in ended.err and "Timing" not in ended.err


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({"loader_ms": 30, "together_ms": 32, "workers": 999, "data": "."}, "The loader.*trainer pack"),
        ({"loader_ms": 4, "together_ms": 13, "together_spread": 0.4}, "spread of 40%, it cannot be told"),
        ({"ranks": 2, "communication_ms": 4}, "Communication.*40%"),
        ({"ranks": 2, "communication_ms": 4, "step_spread": 0.6}, "cannot be told"),
        ({"host_ms": 7}, "The host.*70%.*--batch-size"),
        ({"host_ms": 7, "micro_batch_size": 2}, "The host.*--micro-batch-size"),
        ({"host_ms": 3, "device": "cuda"}, "The host.*30%.*--compile reduce-overhead"),
        ({"precision": "fp64"}, "kernels.*--precision"),
        ({"step_samples_per_second": 50}, "kernels.*--micro-batch-size 4"),
        ({"step_samples_per_second": 85, "step_spread": 0.2, "channels_last": False}, "kernels.*--channels-last"),
    ],
)
def test_the_verdict_follows_the_figures_as_far_as_their_spread_allows(changes, advice):
    row = dict.fromkeys(["communication_ms", "communication_spread", "slowest_rank", "slowest_rank_ms", "data"])
    row |= {"status": "ok", "loader_ms": 1, "step_ms": 10, "together_ms": 11, "host_ms": 1, "threads": 1, "ranks": 1}
    row |= {f"{mode}_spread": 0.02 for mode in ("loader", "step", "together")} | {"resident": False, "workers": 0}
    row |= {"precision": "bf16", "step_samples_per_second": 100, "img_size": 32, "channels_last": True}
    row |= {"batch_size": 8, "micro_batch_size": 8, "compile": False, "device": "cpu"} | changes
    assert re.search(advice, describe_bottleneck(row, torch.device(row["device"]), {8: 50, 4: 100, 16: None}))


def test_a_peak_is_known_only_for_the_very_device_in_16_bits():
    names = "NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA A100-SXM4-80GB", "NVIDIA A10G", "NVIDIA L40"
    assert [peak_flops(name, "bf16") for name in names] == [989e12, 756e12, 312e12, None, None]
    assert peak_flops(names[0], "fp32") is None


def test_grouped_convolutions_and_attention_are_counted():
    images, layer = torch.randn(2, 8, 5, 5, requires_grad=True), nn.Conv2d(8, 8, 3, padding=1, groups=8)
    with flop_counter() as counter:
        layer(images).sum().backward()
    assert counter.get_total_flops() == 3 * 2 * images.numel() * 9
    with flop_counter() as counter:
        torch.nn.functional.scaled_dot_product_attention(images, images, images)
    assert counter.get_total_flops() == 2 * 2 * images.numel() * 5


def test_the_gpu_check_rehearses_every_stage_on_a_cpu_without_our_compiled_dependencies():
    Path("without").mkdir()
    absent = ["datasets", "h5py", "matplotlib", "pandas", "pyarrow", "scipy", "simplejpeg", "sklearn", "wandb"]
    Path("without/sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({absent}))\n")
    paths = os.pathsep.join([str(Path("without").resolve()), os.environ.get("PYTHONPATH", "")])
    ended = launch(ROOT / "benchmarks/gpu_check.py", "--rehearse", env={"PYTHONPATH": paths}, timeout=900)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    stages = json.loads(Path("gpu-check.json").read_text())["stages"]
    assert len(stages) == 13
    assert Path("gpu-check.md").read_text().count("| passed |") == len(stages)
    assert "Pillow" in stages["pack"]["result"]
