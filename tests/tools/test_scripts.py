"""The tools on a script as the README shows one, and as methods of a Trainer that can still be fitted afterwards."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from processes import command, launch
from torch import nn
from torch.utils.data import DataLoader
from toys import assert_same_run, mlp, points

from trainer import Trainer, UsageError

SCRIPT = """
import argparse
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from trainer import Trainer

parser = argparse.ArgumentParser()
parser.add_argument("--width", type=int, required=True)
parser.add_argument("--step", type=int, default=10)
args = parser.parse_args()
print("The script's own output")
torch.manual_seed(0)
inputs = torch.randn(400, 4)
data = TensorDataset(inputs, inputs[:, :3].argmax(1))
inputs[123] *= -1e5
model = nn.Sequential(nn.Linear(4, args.width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(args.width, 3))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=50)


class Task(Trainer):
    def compute_loss(self, batch):
        return F.cross_entropy(model(batch[0]), batch[1])


trainer = Task(
    Task.Config(output="run", epochs=1, save_every=args.step),
    model=model,
    train_data=DataLoader(data, 8, shuffle=True),
    val_data=DataLoader(TensorDataset(*data[:20]), 8),
    optimizer=optimizer,
    scheduler=scheduler,
)
try:
    trainer.fit()
except Exception:
    pass
open("ended", "w").close()
"""


def tool(name, *arguments):
    Path("script.py").write_text(SCRIPT)
    ended = command(name, "script.py", "--width", 16, "--json", *arguments)
    assert ended.statuses == [0], ended.err + ended.out
    return json.loads(ended.out)


@pytest.mark.parametrize(
    ("name", "flags", "holds"),
    [
        ("bench", ["--seconds", 0.05], lambda rows: rows[0]["together_ms"] > 0 and rows[0]["micro_batch_size"] == 8),
        ("lr-find", ["--end-lr", 1], lambda found: len(found["losses"]) >= 10 and Path(found["plot"]).exists()),
        ("check", [], lambda report: report["passed"] and "skipped" not in [c["status"] for c in report["checks"]]),
    ],
    ids=["bench", "lr-find", "check"],
)
def test_a_tool_runs_a_script_up_to_its_fit_and_in_its_place(name, flags, holds):
    assert holds(tool(name, *flags))
    assert not Path("run").exists() and not Path("ended").exists()


def test_a_scripts_run_is_explained_by_the_command_that_it_printed():
    Path("script.py").write_text(SCRIPT)
    printed = launch("script.py", "--width", 16).stdout
    words = printed.partition("`trainer ")[2].partition("`")[0].split()
    assert words[:4] == ["explain", "script.py", "--width", "16"]
    found = json.loads(command(*words, "--json").out)
    assert found["reproduced"] and found["samples"][0]["index"] == 123
    assert tool("explain", "--step", 3, "--", "--step", 5)["step"] == 3


def test_a_script_that_never_fits_or_is_missing_is_named():
    Path("empty.py").write_text("class Task: pass\n")
    assert "empty.py:Class" in command("bench", "empty.py").err
    assert "no file absent.py" in command("check", "absent.py").err


class Noisy(torch.utils.data.Dataset):
    def __init__(self):
        self.points, self.first, self.second = points(48), np.random.default_rng(1), np.random.default_rng(1)

    def __len__(self):
        return 48

    def __getitem__(self, index):
        inputs, label = self.points[index]
        return inputs + self.first.normal() / 10 + self.second.normal() / 10 + random.random() / 10, label


class Stateful(Trainer):
    def __init__(self, config, scale, **parts):
        super().__init__(config, **parts)
        self.scale = scale
        self.state["centre"] = torch.zeros(3, dtype=self.dtype)
        self.steps = 0

    def compute_loss(self, batch):
        return nn.functional.cross_entropy(self.model(batch[0]) * self.scale - self.state["centre"], batch[1])

    def after_step(self):
        self.steps += 1
        self.state["centre"].add_(torch.arange(3) / (10 + self.steps))


def notebook_task(output):
    model = mlp(norm=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=12)
    config = Trainer.Config(output=output, epochs=2, model_ema=True, report=False)
    parts = {"train_data": DataLoader(Noisy(), 8, shuffle=True), "val_data": points(9)}
    return Stateful(config, 2, model=model, optimizer=optimizer, scheduler=scheduler, **parts)


@pytest.mark.parametrize("reads_model_first", [False, True])
def test_after_each_method_the_trainer_fits_to_the_same_bits_and_after_fit_they_leave_it_trained(reads_model_first):
    notebook_task("untouched").fit()
    task = notebook_task("run")
    model = task.model if reads_model_first else task.given_model
    generators = torch.get_rng_state()
    (row,) = task.bench(seconds=0.05)
    assert row["status"] == "ok" and task.lr_find(steps=20)["plot"] is None and len(task.samples_at(3)["train"]) == 8
    if not reads_model_first:
        report = task.check()
        assert report["passed"], report
    assert torch.equal(torch.get_rng_state(), generators) and type(task) is Stateful and not Path("run").exists()
    task.fit()
    assert_same_run("run", "untouched")

    metrics, rates = task.evaluate(), task.lr_find(steps=20)
    assert rates == notebook_task("new").lr_find(steps=20) and task.explain(2)["reproduced"]
    assert task.evaluate() == metrics and task.model is model and (task.steps, task.progress.step) == (12, 12)


def test_data_that_can_be_read_only_once_is_not_used_up():
    task = Trainer(Trainer.Config(steps=3), model=mlp(), train_data=iter(points()))
    with pytest.raises(UsageError, match="iterator"):
        task.lr_find()


def test_the_command_that_an_incident_names_explains_the_scripts_second_fit():
    folds = """
for factor in 1, -1e5:
    torch.manual_seed(0)
    inputs = torch.randn(400, 4)
    data = TensorDataset(inputs, inputs[:, :3].clone())
    inputs[123] *= factor
    config = Trainer.Config(output=f"run{factor}", epochs=1, batch_size=8, report=False)
    Trainer(config, model=nn.Linear(4, 3), train_data=data, loss_fn=F.mse_loss).fit()
"""
    Path("folds.py").write_text(SCRIPT.partition("parser =")[0] + folds)
    words = launch("folds.py").stdout.split("`")[1].split()
    found = json.loads(command(*words[1:], "--json").out)
    assert found["reproduced"] and found["samples"][0]["index"] == 123
    assert "only 2 time(s)" in command("explain", "folds.py", "--fit-number", 3).err
