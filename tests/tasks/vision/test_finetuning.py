"""Freezing, layer decay, unequal classes, early stopping and the choice of the best checkpoint."""

import shutil
from collections import Counter
from pathlib import Path

import pytest
import timm
import torch
import torch.nn.functional as F
from processes import command, on_ranks, start
from torch.utils.data import TensorDataset
from toys import (
    Killable,
    Recorded,
    assert_near,
    assert_same_run,
    fit,
    last_weights,
    mlp,
    points,
    read_metrics,
    read_summary,
    write_images,
)

from trainer import ImageClassifier, Phase, Trainer, UsageError


@pytest.mark.parametrize(
    ("settings", "moved"),
    [
        ({"freeze": ["0", "1"]}, {"4.weight", "4.bias"}),
        ({"freeze": "*", "unfreeze": "*.bias"}, {"1.bias", "4.bias", "1.running_mean"}),
        ({"freeze": ["[01].weight", 4]}, {"1.bias", "1.running_mean"}),
    ],
    ids=["layers", "exceptions", "patterns"],
)
def test_only_what_is_not_frozen_moves_and_a_frozen_norm_keeps_its_statistics(settings, moved):
    before = mlp(norm=True).state_dict()
    fit(model=mlp(norm=True), val_data=points(), eval_every=3, weight_decay=0.1, **settings)
    changed = {name for name, value in last_weights().items() if not value.equal(before[name])}
    assert changed - {"1.running_var", "1.num_batches_tracked"} == moved


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"freeze": ["0.wieght"]}, "names no parameter. Did you mean 0.weight"),
        ({"freeze": ["*"]}, "nothing to train"),
        ({"unfreeze": ["4"]}, "unset without --freeze"),
        ({"layer_decay": 0.5}, "group_matcher"),
        ({"patience": 2}, "needs something to evaluate on"),
        ({"eval_metric": "train/los"}, "Did you mean train/loss"),
        ({"task": ImageClassifier, "class_weights": [1, 2], "num_classes": 3}, "2 values, but there are 3 classes"),
        ({"task": ImageClassifier, "class_weights": "balanced", "balanced_sampling": True}, "correct twice"),
    ],
    ids=str,
)
def test_a_setting_that_cannot_be_honoured_is_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        fit(**settings)


def test_layer_decay_scales_each_layers_step():
    def change(output, **settings):
        torch.manual_seed(0)
        model = timm.create_model("test_vit", img_size=16, depth=2, num_classes=3).double()
        before = {name: weight.clone() for name, weight in model.state_dict().items()}
        data = TensorDataset(torch.randn(12, 3, 16, 16), torch.arange(12) % 3)
        fit(model=model, train_data=data, steps=1, opt="sgd", precision="fp64", output=output, **settings)
        return {name: (weight - before[name]).norm() for name, weight in last_weights(output).items()}

    plain, decayed = change("plain"), change("decayed", layer_decay=0.5)
    names = "head.weight", "blocks.1.mlp.fc1.weight", "blocks.0.mlp.fc1.weight", "patch_embed.proj.weight"
    assert [float(decayed[name] / plain[name]) for name in names] == pytest.approx([1, 0.5, 0.25, 0.125])


def skewed():
    return TensorDataset(points(24).tensors[0], torch.tensor([0] * 18 + [1] * 4 + [2] * 2))


def train_weighted(weights):
    settings = {"steps": 3, "batch_size": 24, "micro_batch_size": 5, "sched": "constant", "smoothing": 0.1}
    fit(
        ImageClassifier, train_data=skewed(), class_weights=weights, opt="sgd", momentum=0, precision="fp64", **settings
    )


@pytest.mark.parametrize(("asked", "weights"), [("balanced", [8 / 18, 2, 4]), ([0.5, 1, 3], [0.5, 1, 3])], ids=str)
def test_class_weights_on_two_ranks_give_the_update_of_the_unsplit_batch(asked, weights):
    on_ranks(2, train_weighted, asked)
    model, (inputs, labels) = mlp().double(), skewed().tensors
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for _ in range(3):
        optimizer.zero_grad()
        weight = torch.tensor(weights, dtype=torch.float64)
        losses = F.cross_entropy(model(inputs.double()), labels, reduction="none", label_smoothing=0.1)
        (losses @ weight[labels] / weight[labels].sum()).backward()
        optimizer.step()
    assert_near(last_weights(), model.state_dict())


def test_smoothing_does_not_give_every_sample_to_a_rare_class():
    labels = (torch.arange(200) < 2).long()
    data = TensorDataset(F.one_hot(labels, 4).float(), labels)
    settings = {"class_weights": "balanced", "smoothing": 0.1, "batch_size": 200, "steps": 60, "eval_every": 60}
    fit(ImageClassifier, mlp(2), data, data, **settings)
    assert read_metrics()[-1]["val/top1"] == 100


def test_balanced_sampling_draws_each_class_as_often():
    data = Recorded(skewed())
    data.targets = skewed().tensors[1].tolist()
    fit(ImageClassifier, train_data=data, balanced_sampling=True, steps=100, eval_every=100, workers=0)
    counts = Counter(data.targets[index] for index in data.asked)
    assert list(counts.values()) == pytest.approx([400] * 3, abs=60)


class Scripted(Killable, Trainer):
    """Its score rises to step 3, ties at 5, and would have been best at 8."""

    def compute_metrics(self, totals):
        return {"reward": [0, 1, 2, 5, 4, 5, 3, 1, 9, 0, 0, 0, 0][self.progress.phase_step]}


def train_patiently(output="run", task=Scripted, **settings):
    fit(task, val_data=points(), output=output, **{"steps": 12, "eval_every": 1, "patience": 3} | settings)


def test_patience_ends_the_run_and_is_not_renewed_by_a_resume():
    train_patiently("whole")
    for step in 4, 5:
        assert start(1, train_patiently, env={"KILL_AFTER": step}).statuses == [-9]
    with pytest.raises(UsageError, match="--eval-every was 1"):
        train_patiently(eval_every=2)
    for _ in range(2):
        train_patiently()
    assert_same_run("run", "whole")
    summary = read_summary()
    assert (summary["status"], summary["step"], summary["best"]["step"]) == ("finished", 6, 3)
    train_patiently(patience=5, accept_changes=True)
    assert read_summary()["best"]["step"] == 8


def test_each_phase_has_patience_of_its_own():
    class Twice(Scripted):
        def phases(self):
            return [Phase("first"), Phase("second")]

    train_patiently(task=Twice)
    assert read_summary()["step"] == 12 and [best["step"] for best in read_summary()["phases"].values()] == [3, 9]


@pytest.mark.parametrize(
    ("asked", "figures", "pick"),
    [
        ("macro-f1", ["val/macro_f1", "val_ema/macro_f1"], max),
        ("balanced_accuracy", ["val/balanced_accuracy", "val_ema/balanced_accuracy"], max),
        ("val_ema/loss", ["val_ema/loss"], min),
        ("train/loss", ["train/loss"], min),
    ],
)
def test_any_logged_figure_picks_the_best(asked, figures, pick):
    fit(val_data=points(40, seed=1), eval_metric=asked, eval_every=1, model_ema=True, lr=0.5, keep=1)
    scores = [(line, name) for line in read_metrics() for name in figures]
    score = pick(line[name] for line, name in scores)
    tied = [(line[name.split("/")[0] + "/loss"], line["step"], name) for line, name in scores if line[name] == score]
    best = read_summary()["best"]
    assert (best["score"], best["step"], best["figure"]) == (score, *min(tied)[1:])
    assert (best["weights"] == "ema") == ("_ema" in best["figure"]) and Path("run", best["checkpoint"]).exists()


@pytest.mark.parametrize("balance", ["--class-weights balanced", "--class-weights 1 2 3", "--balanced-sampling"])
def test_fine_tuning_survives_a_resume(balance):
    write_images("data")
    for number in range(6):
        Path(f"data/red/{number}.png").unlink()
    flags = "--data data --model test_resnet --img-size 32 --steps 6 --eval-every 2 --batch-size 8 --keep 0 --mixup 0.2"
    flags += f" --freeze conv1 bn1 --layer-decay 0.7 --patience 5 --eval-metric macro_f1 --report=False {balance}"
    assert command("train", *flags.split(), "--output", "whole").statuses == [0]
    shutil.copytree("whole", "run")
    for step in 4, 6:
        shutil.rmtree(f"run/checkpoints/step-0000000{step}")
    assert "resumed at step 2" in command("train", *flags.split(), "--output", "run").out
    assert_same_run("run", "whole")
