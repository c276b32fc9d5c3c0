"""The record of every step, its incidents, and going back to a step to find the sample and the layer."""

import hashlib
import json
import math
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from processes import command, on_ranks
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset
from toys import (
    assert_same_run,
    copy_as_if_killed,
    fit,
    last_weights,
    mlp,
    points,
    read_metrics,
    read_summary,
    write_images,
)

from trainer import Phase, Trainer, UsageError
from trainer.core import devices
from trainer.core.errors import DivergedError
from trainer.reporting.step_record import TAKEN, read_steps

BAD = 77


def unbounded(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 3))


def new(task=Trainer, model=None, data=None, **settings):
    settings = {"output": "run", "batch_size": 8, "steps": 60, "opt": "sgd", "lr": 0.01, "report": False} | settings
    return task(task.Config(**settings), model=model or unbounded(), train_data=spoiled() if data is None else data)


def spoiled(factor=1e5, samples=480):
    inputs, labels = points(samples).tensors
    inputs[BAD] *= factor
    labels[BAD] = (labels[BAD] + 1) % 3
    return TensorDataset(inputs, labels)


def step_of(task, index=BAD):
    return next(step for step in range(1, 999) if index in task.samples_at(step)["train"])


def contents(folder="run"):
    return {file: hashlib.sha256(file.read_bytes()).digest() for file in Path(folder).rglob("*") if file.is_file()}


# ---- The record ----


class Notes(Trainer):
    def train_step(self, batches):
        loss = self.update("model", self.compute_loss, batches).item()
        norm = torch.cat([each.grad.flatten() for each in self.model.parameters()]).norm().item()
        self.notes = [*getattr(self, "notes", []), (loss, norm, self.optimizers["model"].param_groups[0]["lr"])]


@pytest.mark.parametrize("like_a_gpu", [False, True])
def test_every_step_is_recorded_in_a_few_dozen_bytes_and_the_log_has_the_highest_loss(like_a_gpu, monkeypatch):
    monkeypatch.setattr(devices, "SYNCHRONOUS_DEVICES", set() if like_a_gpu else {"cpu"})
    notes = fit(Notes, None, points(240), micro_batch_size=4, log_every=5).notes[:10]
    rows = read_steps(Path("run"))
    assert rows["step"].tolist() == list(range(1, 11)) and (rows["flags"] == TAKEN).all()
    np.testing.assert_allclose(rows[["loss", "grad_norm", "lr"]].tolist(), notes, rtol=1e-6)
    assert [line["train/loss_max"] for line in read_metrics()] == rows["loss"].reshape(2, 5).max(1).tolist()
    assert Path("run/steps.bin").stat().st_size == 24 * 11


def test_a_resumed_run_has_the_record_and_the_incidents_of_an_unbroken_one():
    settings = {"save_every": 7, "keep": 0, "clip_grad": 1}
    incidents = new(output="unbroken", **settings).fit()["incidents"]
    shutil.copytree("unbroken", "run")
    for checkpoint in sorted(Path("run/checkpoints").iterdir())[(incidents[0]["step"] - 1) // 7 :]:
        shutil.rmtree(checkpoint)
    with open("run/steps.bin", "ab") as file:
        file.write(bytes(24) + b"cut short")
    assert new(**settings).fit()["incidents"] == incidents
    assert Path("run/steps.bin").read_bytes() == Path("unbroken/steps.bin").read_bytes()
    assert_same_run("run", "unbroken")


@pytest.mark.parametrize("like_a_gpu", [False, True])
def test_a_spike_is_named_once_with_its_command_and_the_checkpoint_before_it_is_kept(like_a_gpu, monkeypatch, capsys):
    monkeypatch.setattr(devices, "SYNCHRONOUS_DEVICES", set() if like_a_gpu else {"cpu"})
    task = new(save_every=5, keep=1, clip_grad=1)
    summary, step = task.fit(), step_of(task)
    before = (step - 1) // 5 * 5
    assert summary["incidents"] == [{"step": step, "kind": "loss"}] and 5 < step < 50
    assert sorted(each.name for each in Path("run/checkpoints").iterdir()) == [f"step-{n:08d}" for n in (before, 60)]
    assert summary["before_incident"]["checkpoint"] == f"checkpoints/step-{before:08d}"
    assert len(re.findall(rf"incident in step {step}: its loss is .*explain.*\b{step}\b", capsys.readouterr().out)) == 1


class TwoScales(Trainer):
    def phases(self):
        return [Phase("small", steps=30), Phase("large", steps=30), Phase("last", steps=5)]

    def compute_loss(self, batch):
        return F.cross_entropy(self.model(batch[0]), batch[1]) * (1000 if self.progress.phase == 1 else 1)

    def after_step(self):
        if self.progress.step == 27:
            self.end_phase()


def test_a_phase_has_its_own_range_and_samples_at_follows_one_that_ended_early():
    class Seen(TwoScales):
        def train_step(self, batches):
            seen[self.progress.step + 1] = torch.cat([batch[0] for batch in batches])
            assert torch.equal(data.tensors[0][self.samples_at(self.progress.step + 1)["train"]], batches[0][0])
            super().train_step(batches)

    seen, data = {}, points(100)
    task = new(Seen, data=data, clip_grad=1)
    assert task.samples_at(1) and not task.fit()["incidents"] and task.progress.step == 62
    for asked in task, new(Seen, data=data, clip_grad=1):
        for step in 1, 27, 28, 57, 58, 62:
            assert torch.equal(data.tensors[0][asked.samples_at(step)["train"]], seen[step])
    with pytest.raises(UsageError, match="1 to 62"):
        task.samples_at(63)


# ---- Explaining ----


def images(change):
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(3, (960,), generator=generator)
    pixels = torch.randn(960, 3, 8, 8, generator=generator) + F.one_hot(labels)[:, :, None, None]
    pixels[BAD] = change(pixels[BAD])
    return TensorDataset(pixels, labels)


class Exp(nn.Module):
    def forward(self, inputs):
        return inputs + (inputs / 10).exp()


def convolutional(*middle):
    torch.manual_seed(0)
    head = nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)
    return nn.Sequential(nn.Conv2d(3, 8, 3), *middle, *head)


def with_batchnorm(case, batch_size):
    middle = [Exp()] * (case == "overflow")
    return new(
        model=convolutional(*middle),
        data=images(lambda x: x * 1e4),
        batch_size=batch_size,
        steps=30,
        save_every=2,
        keep=0,
    )


def train_with_batchnorm(*case):
    with_batchnorm(*case).fit()


@pytest.mark.parametrize("batch_size", [32, 96])
@pytest.mark.parametrize("case", ["huge", "overflow"])
def test_one_rank_names_the_image_and_the_layer_of_a_run_that_had_two_and_changes_nothing(case, batch_size):
    on_ranks(2, train_with_batchnorm, case, batch_size)
    before, task = contents(), with_batchnorm(case, batch_size)
    found = task.explain(step := step_of(task))
    assert (found["step"], found["reproduced"], len(found["samples"])) == (step, True, batch_size)
    worst, second = found["samples"][:2]
    assert (worst["index"], worst["name"]) == (BAD, str(BAD)) and worst["blame"] > 2 * second["blame"]
    assert found["not_finite"] == ({"module": "1", "where": "forward"} if case == "overflow" else None)
    assert found["layers"]["0"].keys() == {"weights", "grads", "activations"}
    assert Path(found["page"]).read_text().count("<img") == 16 and contents() == before
    assert json.loads(json.dumps(found, allow_nan=False)) == found


def explain_on_all_ranks():
    task = with_batchnorm("overflow", 32)
    task.fit()
    return task.explain()


def test_every_rank_of_a_script_gets_the_explanation_of_the_first_incident():
    first, second = on_ranks(2, explain_on_all_ranks)
    assert first == second and first["reproduced"] and first["samples"][0]["index"] == BAD


class Root(nn.Module):
    def forward(self, inputs):
        return inputs.square().sqrt()


@pytest.mark.parametrize(
    ("value", "layer", "expected"),
    [
        (math.nan, nn.Identity, ("0", "input")),
        (0, Root, ("1", "backward")),
        (1e25, lambda: nn.BatchNorm1d(8), ("1", "forward")),
    ],
    ids=["input", "backward", "statistics"],
)
def test_it_says_where_a_step_stops_being_finite_with_two_samples_to_blame(value, layer, expected):
    def task():
        torch.manual_seed(0)
        return new(model=nn.Sequential(nn.Linear(4, 8, bias=False), layer(), nn.Linear(8, 3)), data=data, steps=12)

    data = points(96)
    both = task().samples_at(9)["train"][2:4]
    data.tensors[0][both] = value
    try:
        task().fit()
    except DivergedError:
        assert math.isnan(value)
    found = task().explain()
    assert (found["step"], found["reproduced"], found["weights_from"]) == (9, True, 0)
    assert tuple(found["not_finite"].values()) == expected
    assert {each["index"] for each in found["samples"][:2]} == set(both)


def test_a_wrong_label_is_found_by_its_gradient_though_its_input_is_ordinary():
    inputs = points(480).tensors[0]
    data = TensorDataset(inputs, inputs @ torch.ones(4, 1))
    data.tensors[1][BAD] = 500
    torch.manual_seed(0)
    config = Trainer.Config(output="run", batch_size=8, steps=60, clip_grad=1)
    task = Trainer(config, model=nn.Linear(4, 1), train_data=data, loss_fn=nn.MSELoss())
    task.fit()
    trained = task.model.weight.clone()
    found = task.explain()  # from the weights that this very model had before
    assert found["reproduced"] and found["samples"][0]["index"] == BAD and torch.equal(task.model.weight, trained)


def test_with_other_initial_weights_it_takes_the_nearest_and_says_so():
    task = new(clip_grad=1)
    task.fit()
    found = new(model=unbounded(seed=1), clip_grad=1).explain()
    assert (found["step"], found["reproduced"], found["weights_from"]) == (step_of(task), False, 60)
    assert found["samples"][0]["index"] == BAD and "those of step 60" in found["notes"][0]


def test_an_edited_loss_is_not_said_to_be_reproduced():
    class Edited(Trainer):
        def compute_loss(self, batch):
            return 2 * F.cross_entropy(self.model(batch[0]), batch[1])

    new(save_every=5, clip_grad=1).fit()
    assert not new(Edited, clip_grad=1).explain()["reproduced"]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(spoiled())


class Adversarial(Trainer):
    def build_models(self):
        return {"generator": nn.Linear(4, 4), "critic": nn.Linear(4, 1)}

    def build_loaders(self):
        return {"noise": self.loader(points(480)), "real": self.loader(spoiled(), batch_size=12)}, {}

    def train_step(self, batches):
        generator, critic = self.models.values()
        self.update("generator", lambda batch: critic(generator(batch["noise"][0])).square().mean(), batches)
        self.update("critic", lambda batch: critic(batch["real"][0]).square().mean(), batches)


def test_it_works_for_a_stream_and_for_several_updates_and_sets():
    new(data=Stream(), steps=20, save_every=4, clip_grad=1, output="stream").fit()
    found = new(data=Stream(), steps=20, clip_grad=1, output="stream").explain()
    assert (found["step"], found["weights_from"], found["reproduced"]) == (10, 8, True)
    assert found["samples"][0]["index"] == BAD

    task = Adversarial(Trainer.Config(output="run", batch_size=8, micro_batch_size=4, steps=40, clip_grad=1))
    task.fit()
    found = task.explain()
    assert found["reproduced"] and len(found["losses"]) == 2 and len(found["samples"]) == 8 + 12
    assert (found["samples"][0]["stream"], found["samples"][0]["index"]) == ("real", BAD)
    assert "grads" in found["layers"]["generator"] and "grads" in found["layers"]["critic"]


@pytest.mark.parametrize("like_a_gpu", [False, True])
def test_an_input_that_batch_norm_hides_from_the_loss_is_an_incident_also_right_after_a_resume(like_a_gpu, monkeypatch):
    monkeypatch.setattr(devices, "SYNCHRONOUS_DEVICES", set() if like_a_gpu else {"cpu"})
    task = new(model=mlp(norm=True), data=spoiled(1e4), save_every=1, keep=0)
    expected = [{"step": (step := step_of(task)), "kind": "running variance"}]
    assert task.fit()["incidents"] == expected and task.explain()["samples"][0]["index"] == BAD
    copy_as_if_killed("run", "resumed", step - 1)
    resumed = new(model=mlp(norm=True), data=spoiled(1e4), output="resumed", save_every=1, keep=0)
    assert resumed.fit()["incidents"] == expected


@pytest.mark.parametrize("row", [0, 3, 7])
def test_a_wrong_label_alone_is_blamed_and_a_subset_keeps_its_datasets_names(row):
    class Named(TensorDataset):
        def sample_name(self, index):
            return f"point {index}"

    inputs = points(500).tensors[0]
    labels = (inputs[:, 0] > 0).long()
    inputs[:, 0] += 4 * labels - 2
    data = Subset(Named(inputs, labels), range(20, 500))
    index = new(data=data).samples_at(55)["train"][row] + 20
    labels[index] ^= 1
    (task := new(data=data, lr=0.1)).fit()
    worst, second, *_ = task.explain(55)["samples"]
    assert worst["name"] == f"point {index}" and worst["blame"] > 10 * second["blame"]


def test_a_changed_setting_is_named_before_the_first_checkpoint_and_steps_that_are_not_left_get_a_warning(capsys):
    new(steps=20, skip_steps=["30:40"]).fit()
    assert "--skip-steps 30:40 has no effect" in capsys.readouterr().out
    (note,) = new(steps=20, skip_steps=["30:40"], lr=0.5).explain(10)["notes"]
    assert note.endswith("Since the run, --lr was 0.01 and is now 0.5.")


def test_one_bad_sample_does_not_end_the_search_for_a_rate():
    clean, bad = (new(data=data, opt="adamw").lr_find()["suggestion"] for data in (spoiled(1), spoiled()))
    assert step_of(new()) > 10 and clean / 10 < bad < clean * 10


def test_without_an_incident_the_sharpest_peak_of_the_loss_is_named():
    class Bumped(Trainer):
        def compute_loss(self, batch):
            return super().compute_loss(batch) + 0.1 * (self.progress.step == 26)

    task = fit(Bumped, train_data=points(12), steps=40, lr=0.01)
    with pytest.raises(UsageError, match=r"no incident.* step 27\."):
        task.explain()


def test_the_command_explains_a_recipes_run_with_file_names_and_refuses_what_it_cannot():
    flags = "--data", write_images("images", each=20), "--model", "test_resnet", "--img-size", 16, "--batch-size", 8
    assert command("train", *flags, "--epochs", 3, "--mixup", 0.2, "--output", "run").statuses == [0]
    assert "has had no incident" in command("explain", "run").err
    assert "no step 999" in command("explain", "run", "--step", 999).err
    for step in 2, read_summary()["step"]:
        found = json.loads(command("explain", "run", "--step", step, "--json").out)
        assert found["reproduced"] and Path(found["samples"][0]["name"]).suffix and Path(found["page"]).exists()
    assert "which reproduces the run's" in command("explain", "run", "--step", 2).out
    fit(output="own")
    assert "with the script's arguments" in command("explain", "own", "--step", 1).err


# ---- Stepping over a spike ----


def test_a_fork_from_before_a_spike_steps_over_it():
    task = new(save_every=5)
    summary, step = task.fit(), step_of(task)
    settings = {"fork": f"run/{summary['before_incident']['checkpoint']}", "skip_steps": [f"{step}:{step + 1}"]}
    forked = new(output="fork", save_every=1, keep=0, **settings).fit()
    assert not forked["incidents"] and forked["last"]["metrics"]["train/skipped"] == 2
    weights = [Path(f"fork/checkpoints/step-{n:08d}/model.safetensors").read_bytes() for n in range(step, step + 3)]
    assert weights[0] == weights[1] != weights[2] and last_weights("fork")["0.weight"].abs().max() < 10
    assert read_steps(Path("fork"))["step"].tolist() == list(range(1, 61))
    with pytest.raises(UsageError, match="--skip-steps"):
        new(skip_steps=["3:4"]).fit()
    with pytest.raises(UsageError, match="made no update"):
        new(output="fork", **settings).explain(step)


def test_the_first_steps_may_be_left_out_too():
    config = Trainer.Config(output="run", steps=4, batch_size=8, skip_steps=["1:2"])
    task = Trainer(config, model=mlp(), train_data=points(), loss_fn=nn.CrossEntropyLoss())
    assert task.fit()["last"]["metrics"]["train/skipped"] == 2


class Broken(torch.utils.data.Dataset):
    def __len__(self):
        return 96

    def __getitem__(self, index):
        if index == 41 and Path("run").exists():
            raise KeyError("label")
        return torch.ones(4), 0

    def sample_name(self, index):
        return f"row-{index}"


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("wrap", "named"),
    [
        (lambda data: data, r"41 \(row-41\) of Broken"),
        (lambda data: DataLoader(Subset(data, range(1, 96)), 4), r"40 \(row-41\) of"),
    ],
    ids=["dataset", "subset"],
)
def test_an_error_inside_a_dataset_names_its_sample(wrap, named, workers):
    with pytest.raises(KeyError, match=f"loading sample {named}"):
        new(data=wrap(Broken()), workers=workers).fit()


# ---- Watching layers ----


def watched(output, **settings):
    fit(
        model=mlp(norm=True),
        output=output,
        micro_batch_size=4,
        log_every=4,
        precision="fp64",
        clip_grad=0.1,
        **settings,
    )


def test_watch_logs_each_layers_norms_of_the_global_batch_and_keeps_the_bits():
    everything = {"watch": ["grads", "weights", "activations"]}
    watched("plain")
    watched("run", report=True, save_every=1, keep=0, **everything)
    on_ranks(2, watched, "two", **everything)
    on_ranks(2, watched, "sharded", shard=True, **everything)
    assert all(torch.equal(value, last_weights("plain")[key]) for key, value in last_weights().items())
    for line, *others in zip(*map(read_metrics, ("run", "two", "sharded")), strict=True):
        layers = {name: value for name, value in line.items() if name.startswith("layers/")}
        assert all({name: other[name] for name in layers} == pytest.approx(layers) for other in others)
        grads = [value for name, value in layers.items() if "/grads/" in name]
        assert math.hypot(*grads) == pytest.approx(read_steps(Path("run"))["grad_norm"][line["step"] - 1])
    weights = last_weights()
    assert line["layers/weights/4"] == pytest.approx(math.hypot(weights["4.weight"].norm(), weights["4.bias"].norm()))
    assert Path("run/report.html").read_text().count("norms by layer</figcaption>") == 3
    assert "layers/" not in Path("run/summary.json").read_text()

    task = fit(model=mlp(), output="one step", steps=1, watch=["activations"])
    inputs = points().tensors[0][task.samples_at(1)["train"]]
    assert read_metrics("one step")[0]["layers/activations/0"] == pytest.approx(mlp()[0](inputs).norm().item())


def test_a_task_that_declares_a_setting_again_with_a_narrower_type_can_be_explained():
    class Saving(Trainer):
        @dataclass
        class Config(Trainer.Config):
            save_every: int = 4

    assert fit(Saving).explain(6)["reproduced"]
