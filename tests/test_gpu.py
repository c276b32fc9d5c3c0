"""What only a GPU can show. Run with `make test-gpu`."""

import json
import math
import os
import signal
from pathlib import Path

import pytest
import torch
import yaml
from processes import ROOT, command, launch, on_ranks, start
from torch import nn
from torch.utils.data import TensorDataset
from toys import Killable, assert_near, assert_same_run, last_weights, read_metrics, read_summary, write_images

from trainer import ImageClassifier, Trainer

pytestmark = pytest.mark.gpu

TUNED = {
    "data": "images",
    "val_fraction": 0.25,
    "model": "resnet10t",
    "img_size": 32,
    "batch_size": 24,
    "micro_batch_size": 8,
    "steps": 14,
    "mixup": 0.2,
    "cutmix": 1.0,
    "reprob": 0.3,
    "drop_path": 0.1,
    "clip_grad": 1.0,
    "model_ema": True,
    "workers": 2,
    "device": os.environ.get("GPU_TESTS_DEVICE", "cuda"),  # The rehearsal of `make gpu-check` sets it.
    "report": False,
    "precision": "bf16",
}


@pytest.fixture(autouse=True)
def images(own_folder):
    write_images("images", each=44)  # epochs of 4 steps


class Task(Killable, ImageClassifier):
    pass


def train(output, task=Task, **settings):
    task(ImageClassifier.Config(output=output, **TUNED | settings)).fit()


@pytest.mark.parametrize(
    "settings",
    [{}, {"precision": "fp16", "opt": "sgd", "lr": 0.01}, {"precision": "fp32", "opt": "lamb"}, {"compile": True}],
    ids=str,
)
def test_a_deterministic_run_resumes_bit_for_bit_and_its_files_give_the_logged_figures(settings):
    settings |= {"deterministic": True, "save_every": 7}
    on_ranks(1, train, "unbroken", **settings)
    assert start(1, train, "broken", env={"KILL_AFTER": 7}, **settings).statuses == [-signal.SIGKILL]
    on_ranks(1, train, "broken", **settings)
    assert_same_run("unbroken", "broken")
    best = read_summary("broken")["best"]
    prefix = "val_ema" if best["weights"] == "ema" else "val"
    ended = command("eval", "broken", "--task", "test_gpu:Task", "--json")
    assert ended.statuses == [0], ended.err
    figures = json.loads(ended.out)
    assert figures == {name: best["metrics"][f"{prefix}/{name}"] for name in figures}


def test_with_autotuned_kernels_the_files_give_the_logged_figures_too():
    on_ranks(1, train, "run", ImageClassifier, model="resnet50", img_size=96, model_ema=False, least_used_gpu=True)
    figures = json.loads(command("eval", "run", "--json").out)
    assert figures == {name: read_summary()["best"]["metrics"][f"val/{name}"] for name in figures}


@pytest.mark.parametrize("opt", ["sgd", "adamw"])
def test_the_gpu_makes_the_cpus_run_in_float64(opt):
    settings = {
        "precision": "fp64",
        "opt": opt,
        "lr": 1e-3,
        "reprob": 0,
        "drop_path": None,
        "steps": 5,
    }  # no device noise
    on_ranks(1, train, "gpu", **settings)
    on_ranks(2, train, "cpu", **settings | {"device": "cpu"})
    assert_near(last_weights("gpu"), last_weights("cpu"), 1e-7)


class NeverWaits(ImageClassifier):
    """From the third step until just before the last, torch raises on any wait for the device."""

    def train_step(self, batches):
        torch.cuda.set_sync_debug_mode("error" if 2 <= self.progress.step < 13 else "default")
        super().train_step(batches)


@pytest.mark.parametrize(
    "settings", [{}, {"precision": "fp16", "opt": "sgd"}, {"workers": 0, "micro_batch_size": None}], ids=str
)
def test_the_host_never_waits_between_log_lines_with_a_fused_optimizer(settings):
    on_ranks(1, train, "run", NeverWaits, eval_every=99, **settings)


def test_nor_does_it_wait_with_lamb_or_muon():
    for opt in "lamb", "nmuon":
        on_ranks(1, train, opt, NeverWaits, eval_every=99, opt=opt)


def test_that_check_does_see_the_wait_of_another_optimizer():
    assert "synchronizing CUDA operation" in start(1, train, "run", NeverWaits, eval_every=99, opt="lion").err


class Poisoned(ImageClassifier):
    def compute_loss(self, batch):
        return super().compute_loss([batch[0] * (math.inf if self.progress.step in (0, 2) else 1), batch[1]])


@pytest.mark.parametrize("opt", ["sgd", "adamw"])
def test_fused_kernels_skip_on_the_device_as_the_host_would(opt):
    settings = {"opt": opt, "lr": 1e-3, "precision": "fp64", "steps": 4}
    on_ranks(1, train, "fused", Poisoned, **settings)
    on_ranks(1, train, "unfused", Poisoned, opt_kwargs={"fused": False}, **settings)
    assert read_metrics("fused")[-1]["train/skipped"] == 2
    assert_near(last_weights("fused"), last_weights("unfused"), 1e-7)


def with_an_expanded_input(samples):
    return samples[0][0].expand(len(samples), -1, -1, -1), torch.stack([label for _, label in samples])


def train_on_pixels(**settings):
    pixels = TensorDataset(torch.randn(24, 2, 5, 5), torch.randint(3, (24, 5, 5)))
    config = Trainer.Config(output="run", batch_size=12, steps=2, device=TUNED["device"], report=False, **settings)
    Trainer(
        config, model=nn.Conv2d(2, 3, 1), train_data=pixels, val_data=pixels, collate_fn=with_an_expanded_input
    ).fit()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_deterministic_run_takes_a_label_on_each_pixel_and_an_expanded_batch(workers):
    on_ranks(1, train_on_pixels, deterministic=True, workers=workers)
    assert read_summary()["status"] == "finished"


def train_in_little_memory():
    torch.cuda.set_per_process_memory_fraction(2**28 / torch.cuda.get_device_properties(0).total_memory)
    train("run", img_size=1024, micro_batch_size=None, val_fraction=0)


def test_running_out_of_memory_names_the_micro_batch_size():
    last_line = start(1, train_in_little_memory).err.strip().splitlines()[-1]
    assert "Out of memory" in last_line and "--micro-batch-size" in last_line


@pytest.mark.parametrize(
    ("config", "more", "devices"),
    [("gpu", [], "1 × NVIDIA"), ("multi_gpu", ["--num_processes=1"], "1 × NVIDIA"), ("cpu_2_ranks", [], "2 × CPU")],
)
def test_launch_configs_choose_their_devices(config, more, devices):
    launcher = "-m", "accelerate.commands.launch", "--config_file", ROOT / f"launch_configs/{config}.yaml", *more
    flags = "--data images --val-fraction 0.25 --model resnet20 --img-size 16 --batch-size 16"
    ended = launch(
        *launcher, ROOT / "train.py", *flags.split(), "--precision=auto", "--report=False", "--output", "run"
    )
    assert ended.returncode == 0 and devices in ended.stdout, ended.stdout + ended.stderr
    assert read_summary()["best"]["score"] > 80
    assert config == "cpu_2_ranks" or yaml.safe_load(Path("run/config.yaml").read_text())["precision"] != "fp32"
