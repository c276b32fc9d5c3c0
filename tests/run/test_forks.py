"""Going on with other settings, in the same run or a new one, and what a run records of its starts."""

import json
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from processes import command
from safetensors.torch import load_file
from toys import assert_near, assert_same_run, fit, last_weights, mlp, points, read_metrics, read_summary, write_images

from trainer import Phase, Trainer, UsageError

FOURTH = "parent/checkpoints/step-00000004"


def train(output, **settings):
    usual = {"steps": 8, "eval_every": 4, "log_every": 1, "sched": "constant", "keep": 0, "precision": "fp64"}
    return fit(val_data=points(20, seed=1), output=output, **usual | settings)


def starts(run):
    return [json.loads(line) for line in Path(run, "provenance.jsonl").read_text().splitlines()]


def files(run):
    return {file: file.read_bytes() for file in Path(run).rglob("*") if file.is_file()}


@pytest.mark.parametrize(
    "settings", [{"model_ema": True}, {"opt": "lamb"}, {"opt": "sgd", "precision": "fp16"}], ids=str
)
def test_a_finished_run_that_is_lengthened_is_the_longer_run(settings):
    train("parent", steps=4, **settings)
    before = files("parent")
    train("fork", fork=FOURTH, **settings)
    assert files("parent") == before
    train("parent", accept_changes=True, **settings)
    train("long", **settings)
    assert_same_run("fork", "long")
    assert_same_run("parent", "long")
    assert starts("fork")[0]["parent"]["checkpoint"] == str(Path(FOURTH).resolve())
    assert [start["changes"] for start in starts("parent")] == [{}, {"--steps": [4, 8]}]
    assert "accept_changes: false" in Path("parent/config.yaml").read_text()


def test_a_fork_keeps_the_moments_and_takes_the_new_rate_and_decay():
    data = points(12)  # Every batch is all of it, so a plain loop can follow.
    train("parent", train_data=data)
    train("fork", train_data=data, fork=FOURTH, lr=0.01, weight_decay=0.5)
    model, (inputs, labels) = mlp().double(), points(12).tensors
    weights, biases = ([p for p in model.parameters() if p.ndim == dimensions] for dimensions in (2, 1))
    optimizer = torch.optim.AdamW([{"params": weights}, {"params": biases}], lr=0.05, weight_decay=0)
    for step in range(8):
        if step == 4:
            optimizer.param_groups[0] |= {"lr": 0.01, "weight_decay": 0.5}
            optimizer.param_groups[1] |= {"lr": 0.01}
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs.double()), labels).backward()
        optimizer.step()
    assert_near(last_weights("fork"), model.state_dict())
    assert [row["train/lr"] for row in read_metrics("fork")] == [0.05] * 4 + [0.01] * 4


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_fork_may_change_the_precision(precision):
    train("parent")
    train("fork", fork=FOURTH, precision=precision)
    assert_near({key: value.double() for key, value in last_weights("fork").items()}, last_weights("parent"), 0.01)


def test_a_fork_may_change_the_optimizer_and_begin_an_ema(capsys):
    train("parent", steps=4)
    train("fork", fork=FOURTH, steps=5, opt="momentum", model_ema=True, model_ema_decay=0.25)
    assert "starts with no state" in capsys.readouterr().out
    before, after = last_weights("parent"), last_weights("fork")
    assert_near(last_weights("fork", "model_ema"), {key: before[key].lerp(after[key], 0.75) for key in before})


def test_with_another_batch_size_a_run_keeps_its_place_in_epochs():
    train("parent", steps=None, epochs=2)
    train("fork", steps=None, epochs=2, fork=FOURTH, batch_size=24)
    assert [row["epoch"] for row in read_metrics("fork")][3:] == [0.5, 0.75, 1, 1.25, 1.5, 1.75, 2]


def test_a_fork_stands_alone_and_scores_on_other_data_start_again():
    train("parent", eval_metric="loss", lower_is_better=False)
    last = "parent/checkpoints/step-00000008"
    train("fork", fork=last, steps=12, eval_metric="loss", lower_is_better=False)
    fit(
        output="other",
        fork=last,
        steps=12,
        eval_metric="loss",
        lower_is_better=False,
        val_data=points(9),
        eval_every=4,
    )
    shutil.rmtree("parent")
    assert Path("fork", read_summary("fork")["best"]["checkpoint"], "model.safetensors").exists()
    assert [read_summary(run)["best"]["step"] for run in ("fork", "other")] == [4, 12]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fork": "parent/checkpoints"}, "not a checkpoint"),
        ({"fork": FOURTH, "steps": 3}, "has taken 4 steps of what would now be 3"),
        ({"fork": FOURTH, "steps": 4}, "Raise --epochs or --steps"),
        ({"fork": FOURTH, "output": "parent"}, "not a fork of"),
        ({"fork": FOURTH, "model": mlp(classes=4)}, "does not fit"),
        ({"fork": FOURTH, "initial_checkpoint": "parent"}, "is for a new run"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fork_that_cannot_be_is_refused_and_writes_nothing(settings, message):
    train("parent")
    before = files(".")
    with pytest.raises(UsageError, match=message):
        train(**{"output": "fork"} | settings)
    assert files(".") == before


def test_the_command_takes_the_parents_settings_and_resumes_when_the_parent_is_gone():
    write_images("data")
    flags = "--data data --model test_resnet --img-size 32 --batch-size 8 --steps 4 --mixup 0.3 --output parent"
    assert command("train", *flags.split()).statuses == [0]
    fork = ["train", "--fork", FOURTH, "--epochs", 2, "--lr", 0.01]
    assert "--lr was 0.001 and is now 0.01" in command(*fork, "--output", "unbroken").out
    assert command(*fork, "--output", "fork", "--time-limit", 0.001).statuses == [0]
    assert_near(load_file("fork/checkpoints/step-00000004/model.safetensors"), last_weights("parent"), 0)
    shutil.rmtree("parent")
    assert "resumed at step 5" in command(*fork, "--output", "fork").out
    assert_same_run("fork", "unbroken")
    assert "mixup: 0.3" in Path("fork/config.yaml").read_text()


def test_a_fork_never_imports_its_parents_code():
    write_images("data")
    flags = "--data data --model toys:Stateful --img-size 8 --batch-size 8 --steps 4 --output parent"
    assert command("train", *flags.split()).statuses == [0]
    assert "Add --model toys:Stateful" in command("train", "--fork", FOURTH, "--steps", 5).err
    assert command("train", "--fork", FOURTH, "--steps", 5, "--model", "toys:Stateful").statuses == [0]


def test_each_start_records_its_origin_and_no_secret():
    def git(*words):
        author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        return subprocess.run(["git", *author, *words], capture_output=True, text=True, check=True).stdout.strip()

    Path("notes.txt").write_text("a")
    git("init")
    git("add", ".")
    git("commit", "-m", "a")
    write_images("data")
    flags = shlex.split("train --data data --model toys:Stateful --img-size 8 --batch-size 8 --steps 2 --output run")
    command(*flags, "--time-limit", 0.001, ranks=2, env={"HF_TOKEN": "hunter2"})
    Path("notes.txt").write_text("b")
    command(*flags)
    first, second = starts("run")
    assert [start["git"] for start in (first, second)] == [
        {"commit": git("rev-parse", "HEAD"), "dirty": d} for d in (False, True)
    ]
    assert [(start["step"], start["hardware"][0]["ranks"]) for start in (first, second)] == [(0, 2), (1, 1)]
    assert first["versions"]["torch"] in torch.__version__ and first["command"] and first["data"]["train fingerprint"]
    assert not any(b"hunter2" in content for content in files("run").values())


class Staged(Trainer):
    names = "first", "last"

    def phases(self):
        return [Phase(name, steps=2) for name in self.names]


def test_a_fork_whose_phases_so_far_are_others_is_refused(monkeypatch):
    train("parent", task=Staged)
    monkeypatch.setattr(Staged, "names", ("first", "middle", "last"))
    with pytest.raises(UsageError, match="phases first, last, and would now begin with first, middle"):
        train("fork", task=Staged, fork=FOURTH)
    train("fork", task=Staged, fork="parent/checkpoints/step-00000002")
    assert list(read_summary("fork")["phases"]) == ["first", "middle", "last"]


def test_a_checkpoint_is_never_given_the_score_of_other_settings():
    flags = "--data", write_images("data"), "--model", "toys:Stateful", "--batch-size", 8, "--eval-every", 1
    flags += "--steps", 2, "--output", "run"
    command("train", *flags, "--img-size", 8, "--time-limit", 0.001)
    assert command("train", *flags, "--img-size", 16, "--accept-changes").statuses == [0]
    best = read_summary()["best"]
    figures = json.loads(command("eval", "run", "--json", "--model", "toys:Stateful").out)
    assert best["step"] == 2 and figures["loss"] == best["metrics"]["val/loss"]


def test_auto_precision_is_the_stored_one_on_resuming(monkeypatch):
    monkeypatch.setattr("trainer.launch.accelerator.fastest_precision", lambda device: "bf16")
    train("run", precision="auto", time_limit=0.001)
    monkeypatch.setattr("trainer.launch.accelerator.fastest_precision", lambda device: "fp32")
    with pytest.raises(UsageError, match="--precision was bf16"):
        train("run", precision="fp32")
    train("run", precision="auto")
    train("unbroken", precision="bf16")
    assert_same_run("run", "unbroken")
