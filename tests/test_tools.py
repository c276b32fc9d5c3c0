"""--quick, --overfit, --micro-batch-size auto, forking a run's folder, lr-find and average."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import psutil
import pytest
import torch
from processes import command, on_ranks
from safetensors.torch import load_file
from tables import SMALL, train, write_photos
from torch import nn
from torch.utils.data import DataLoader
from toys import (
    assert_near,
    assert_same_run,
    fit,
    last_checkpoint,
    last_weights,
    mlp,
    points,
    read_metrics,
    read_summary,
)

from trainer import ImageClassifier, Phase, Trainer, UsageError, cli


def test_a_quick_run_reaches_every_stage_and_leaves_the_real_run_alone():
    calls = []

    class Task(Trainer):
        def phases(self):
            return [Phase("first", epochs=50), Phase("second", steps=1000)]

        def end_epoch(self):
            calls.append(self.progress.step)

    fit()
    before = {file: file.read_bytes() for file in Path("run").rglob("*") if file.is_file()}
    for _ in range(2):
        config = Task.Config(output="run", batch_size=12, quick=True)
        summary = Task(config, model=mlp(), train_data=points(), val_data=points(500), test_data=points(500)).fit()
    assert calls == [2, 4, 2, 4] and summary["status"] == "finished" and Path("run/quick/report.html").exists()
    assert summary["best"]["metrics"]["val/samples"] == summary["test"]["test/samples"] == 24
    assert all(file.read_bytes() == content for file, content in before.items())


@pytest.mark.parametrize("recipe", ["lottery_ticket", "meta_pseudo_labels", "adversarial_autoencoder"])
@pytest.mark.parametrize("flags", ["--quick", "--quick --overfit 1"])
def test_tasks_with_phases_and_streams_have_a_quick_run(recipe, flags):
    cli.main(["train", f"{recipe}_digits", *flags.split(), "--output", "run", "--workers", "0", "--report=False"])
    assert read_summary("run/quick")["status"] == "finished"


def overfit(output):
    seen = {True: set(), False: set()}

    class Task(ImageClassifier):
        def build_models(self):
            models = super().build_models()
            models["model"].register_forward_pre_hook(self.note)
            return models

        def note(self, model, inputs):
            if self.progress.step:
                seen[model.training].add(hashlib.sha256(inputs[0].numpy().tobytes()).digest())

    settings = {"no_aug": False, "micro_batch_size": 4, "epochs": 60, "eval_every": 60, "freeze_bn": True, "lr": 0.003}
    train("class", Task, label_column="kind", overfit=2, output=output, **settings)
    return seen


def test_overfit_trains_and_evaluates_on_the_same_fixed_batches_on_any_number_of_ranks():
    write_photos()
    seen = overfit("run")
    assert seen[True] == seen[False] and len(seen[True]) == 4
    last = read_metrics()[-1]
    assert (last["step"], last["val/samples"]) == (120, 16) and last["val/top1"] > 90  # The labels are at random.
    assert set.union(*(each[False] for each in on_ranks(2, overfit, "pair"))) == seen[False]


class Hungry(nn.Module):
    """Each sample takes 20 MB while it is trained on."""

    def __init__(self):
        super().__init__()
        self.layers = mlp(norm=True, dropout=0.2)

    def forward(self, inputs):
        outputs = self.layers(inputs)
        self.hoard = None
        if self.training:
            self.hoard = torch.empty(len(inputs), 5_000_000)
            outputs.register_hook(lambda _: setattr(self, "hoard", None))
        return outputs


def train_within(megabytes, output="run", **settings):
    if limit := megabytes[int(os.environ.get("RANK", 0))]:
        process = psutil.Process()
        process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + limit * 10**6, psutil.RLIM_INFINITY))
    settings = {"batch_size": 96, "steps": 4, "save_every": 2, "keep": 0, "micro_batch_size": "auto"} | settings
    try:
        fit(model=Hungry(), val_data=points(), output=output, **settings)
    except UsageError as error:
        return str(error)
    return json.loads((last_checkpoint(output) / "state.json").read_text())["settings"]["micro_batch_size"]


@pytest.mark.skipif(not psutil.LINUX, reason="Only Linux limits a process's data.")
def test_the_micro_batch_size_is_the_largest_that_fits_on_every_rank_and_is_kept():
    assert "Out of memory" in on_ranks(1, train_within, [600], "whole", micro_batch_size=None)[0]
    assert on_ranks(2, train_within, [None, 600]) == [24, 24]  # 48 samples would take 960 MB.
    on_ranks(2, train_within, [None, None], "given", micro_batch_size=24)
    assert_same_run("run", "given")
    shutil.copytree("run", "resumed", ignore=shutil.ignore_patterns("step-0000000[34]", "summary.json"))
    assert on_ranks(2, train_within, [None, None], "resumed") == [24, 24]
    assert_same_run("run", "resumed")
    assert on_ranks(1, train_within, [None], "roomy") == [96]


def test_auto_is_refused_where_the_micro_batch_is_decided_already():
    with pytest.raises(UsageError, match="--micro-batch-size is auto"):
        fit(train_data=DataLoader(points(), 12), micro_batch_size="auto")


def test_a_fork_of_a_runs_folder_starts_at_its_newest_checkpoint_and_resumes_when_the_parent_has_gone_on():
    fit(steps=8)
    fit(steps=12, fork="run", output="by run", save_every=2, keep=0)
    fit(steps=12, fork="run/checkpoints/step-00000008", output="by checkpoint", save_every=2, keep=0)
    fit(steps=16, accept_changes=True)
    shutil.rmtree("by run/checkpoints/step-00000012")
    fit(steps=12, fork="run", output="by run", save_every=2, keep=0)
    assert_same_run("by run", "by checkpoint")


QUADRATIC = """
import torch
from trainer import Trainer

class Task(Trainer):
    def build_models(self):
        return {"model": torch.nn.Linear(1, 1, bias=False)}

    def build_loaders(self):
        return {"train": self.loader(torch.zeros(500))}, {}

    def compute_loss(self, batch):
        return 5 * (self.model.weight.sum() - 3) ** 2 + 1
"""


def test_lr_find_follows_gradient_descent_on_a_parabola_and_suggests_a_stable_rate(capsys):
    Path("task.py").write_text(QUADRATIC)
    cli.main(["lr-find", "task.py:Task", "--opt", "momentum", "--momentum", "0", "--precision", "fp64", "--json"])
    found = json.loads(capsys.readouterr().out)
    excess = [loss - 1 for loss in found["losses"]]
    assert excess[1:60] == pytest.approx(
        [e * (1 - 10 * r) ** 2 for e, r in zip(excess, found["rates"][:59], strict=False)]
    )
    assert found["rates"][0] == 1e-7 and 0.2 < found["rates"][-1] < 10  # Descent diverges above 0.2.
    assert 0.01 < found["suggestion"] < 0.2
    assert sorted(path.name for path in Path().iterdir() if path.name != "__pycache__") == ["lr-find.png", "task.py"]


def test_average_gives_the_mean_weights_with_the_statistics_of_the_data(capsys):
    write_photos()
    flags = f"--data photos --label-column kind {SMALL} --epochs 3 --val-fraction 0.2 --report=False --output run"
    cli.main(["train", *flags.split()])
    cli.main(["average", "run", "--last", "2", "--output", "mean"])
    mean = load_file("mean/model.safetensors")
    first, second = (load_file(f"run/checkpoints/step-000000{step}/model.safetensors") for step in (12, 18))
    learned = [key for key in mean if key.endswith(("weight", "bias"))]
    assert_near({key: mean[key] for key in learned}, {key: (first[key] + second[key]) / 2 for key in learned}, 1e-7)

    trainer = train("class", label_column="kind", val_fraction=0.2, output="other", steps=1)
    loaded = ImageClassifier.load("mean")
    inputs = []
    first_norm = next(
        (name, layer) for name, layer in loaded.model.named_modules() if isinstance(layer, nn.BatchNorm2d)
    )
    first_norm[1].register_forward_pre_hook(lambda _, given: inputs.append(given[0]))
    loaded.predict(trainer.datasets.train)
    torch.testing.assert_close(mean[f"{first_norm[0]}.running_mean"], torch.cat(inputs).mean((0, 2, 3)))
    stored = json.loads(Path("mean/state.json").read_text())
    assert loaded.evaluate() == pytest.approx(stored["progress"]["metrics"]) and len(stored["averaged"]) == 2


def test_average_keeps_frozen_statistics_and_refuses_runs_of_other_labels():
    write_photos()
    for seed in 0, 1:
        train(output=f"run{seed}", seed=seed, freeze_bn=True, steps=1)
    cli.main(["average", "run0", "run1", "--output", "mean"])
    mean = load_file("mean/model.safetensors")
    assert all(torch.equal(mean[key], value) for key, value in last_weights("run0").items() if "running" in key)
    train(output="other", label_column=["red", "green", "blue"], steps=1)
    ended = command("average", "run0", "other", "--output", "wrong")
    assert ended.statuses == [2] and "differ in their classes" in ended.err
