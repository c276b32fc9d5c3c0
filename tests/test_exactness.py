"""What test_contract.py leaves open: images, real kills, each precision, and what a resume refuses."""

import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from processes import command, on_ranks, start
from torch import nn
from toys import (
    Killable,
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

from trainer import ImageClassifier, Trainer, UsageError

# 27 training images make epochs of 2 steps; a batch of 13 is cut into 4, 3, 3, 3, which 3 ranks do not divide.
EVERYTHING = {
    "data": "images",
    "val_fraction": 0.25,
    "model": "toys:Stateful",
    "img_size": 12,
    "batch_size": 13,
    "micro_batch_size": 4,
    "steps": 9,
    "lr": 0.02,
    "warmup_steps": 2,
    "weight_decay": 0.05,
    "clip_grad": 1.0,
    "mixup": 0.4,
    "cutmix": 1.0,
    "reprob": 0.5,
    "aa": "rand-m5-mstd0.5",
    "model_ema": True,
    "channels_last": True,
    "log_every": 4,
    "workers": 0,
}


class KillableClassifier(Killable, ImageClassifier):
    pass


def train(output, spawn=False, **settings):
    if spawn:
        multiprocessing.set_start_method("spawn", force=True)
    trainer = KillableClassifier(ImageClassifier.Config(output=output, **EVERYTHING | settings))
    trainer.fit()
    return trainer.model.state_dict()


def killed(ranks, output, after, **settings):
    ended = start(ranks, train, output, env={"KILL_AFTER": after}, **settings)
    assert -signal.SIGKILL in ended.statuses, ended.err


@pytest.fixture(autouse=True)
def images(own_folder):
    return write_images("images")


def assert_same_up_to_rounding(first, second):
    for name in "model", "model_ema":
        assert_near(last_weights(first, name), last_weights(second, name))
    for mine, theirs in zip(read_metrics(first), read_metrics(second), strict=True):
        assert mine == pytest.approx(theirs, abs=1e-9)


def test_ranks_and_workers_reach_the_same_parameters_and_statistics_with_every_augmentation():
    train("alone", precision="fp64")
    live = on_ranks(3, train, "shared", precision="fp64", workers=2)
    assert_same_up_to_rounding("alone", "shared")
    assert last_weights("alone")["layers.1.num_batches_tracked"] == 9
    for state in live:
        assert_near(state, last_weights("alone"))


def test_another_seed_is_another_run():
    assert not torch.equal(train("a")["layers.7.weight"], train("b", seed=1)["layers.7.weight"])


def test_spawned_workers_give_the_same_batches_as_forked_ones():
    on_ranks(1, train, "forked", workers=1, steps=3)
    on_ranks(1, train, "spawned", workers=1, steps=3, spawn=True)
    assert_same_run("forked", "spawned")


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (1, {"opt": "sgd", "workers": 2}),
        (1, {"opt": "lamb", "precision": "bf16"}),
        (1, {"opt": "nadamw", "precision": "fp64"}),
        (2, {"precision": "fp16"}),
    ],
    ids=str,
)
def test_killed_in_the_middle_of_an_epoch_and_resumed_is_bit_for_bit(ranks, settings):
    settings |= {"save_every": 5, "eval_every": 4}
    on_ranks(ranks, train, "unbroken", **settings)
    killed(ranks, "broken", after=7, **settings)
    assert read_summary("broken")["last"]["step"] == 5  # with the training meters' window open
    ended = start(ranks, train, "broken", **settings)
    assert "resumed at step 5" in ended.out, ended.err
    assert_same_run("unbroken", "broken")


def test_lines_logged_after_the_last_checkpoint_are_not_doubled():
    settings = {"log_every": 1, "eval_every": 4}
    train("unbroken", **settings)
    killed(1, "broken", after=7, **settings)
    with open("broken/metrics.jsonl", "a") as file:
        file.write('{"step": 8, "train/lo')
    train("broken", **settings)
    assert_same_run("unbroken", "broken")


def test_a_run_goes_on_as_itself_on_fewer_ranks_and_after_a_move():
    settings = {"precision": "fp64", "micro_batch_size": None}
    on_ranks(3, train, "unbroken", **settings)
    killed(3, "broken", after=5, **settings)
    shutil.move("broken", "moved")
    shutil.move("images", "pictures")
    on_ranks(2, train, "moved", data="pictures", workers=1, **settings)
    assert_same_up_to_rounding("unbroken", "moved")


def test_more_ranks_than_micro_batches_are_refused_with_the_way_out():
    killed(1, "run", after=3, micro_batch_size=None)
    ended = start(2, train, "run", micro_batch_size=None)
    assert "Launch at most 1, or use a --micro-batch-size of at most 6, with --accept-changes" in ended.err


def test_config_yaml_is_the_same_run_on_another_number_of_ranks():
    flags = "--data images --model toys:Stateful --img-size 12 --batch-size 12 --steps 4 --model-ema --precision fp64"
    assert command("train", *flags.split(), "--output", "first", ranks=2).statuses == [0, 0]
    assert command("train", "first/config.yaml", "--output", "second").statuses == [0]
    assert_same_up_to_rounding("first", "second")
    assert Path("first/config.yaml").read_text() == Path("second/config.yaml").read_text()


def test_how_often_one_evaluates_does_not_change_the_weights():
    assert_near(train("often", steps=10), train("seldom", steps=10, eval_every=10), tolerance=0)
    assert [row["step"] for row in read_metrics("often") if "val/top1" in row] == [2, 4, 6, 8, 10]
    assert [row["step"] for row in read_metrics("seldom") if "val/top1" in row] == [10]


def logged_rates(output, **settings):
    fit(output=output, warmup_epochs=0.5, log_every=1, steps=None, epochs=2, **settings)
    return [row["train/lr"] for row in read_metrics(output)]


def test_the_schedule_is_the_same_on_1_and_2_ranks_with_and_without_accumulation():
    rates = logged_rates("one")
    assert len(rates) == 16 and rates[:5] == pytest.approx([0, 0.0125, 0.025, 0.0375, 0.05])
    assert logged_rates("accumulated", grad_accum_steps=3) == rates
    assert on_ranks(2, logged_rates, "two accumulated", grad_accum_steps=3)[0] == rates


class Supernet(nn.Module):
    """Each micro-batch takes one branch at random, and no batch takes the last."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.branches = nn.ModuleList(nn.Linear(4, 3) for _ in range(6))

    def forward(self, inputs):
        return self.branches[torch.randint(5, ())](inputs)


def train_supernet(output):
    fit(model=Supernet(), output=output, micro_batch_size=3, precision="fp64", weight_decay=0.1)


def test_parameters_may_go_unused_on_any_layout():
    train_supernet("alone")
    on_ranks(3, train_supernet, "shared")
    assert_near(last_weights("shared"), last_weights("alone"))
    assert torch.equal(last_weights("shared")["branches.5.weight"], Supernet().branches[5].weight.double())


def train_from_own_start(output):
    model = mlp()
    nn.init.constant_(model[0].weight, int(os.environ["RANK"]) + 0.5)
    return fit(model=model, output=output, model_ema=True, val_data=points(9)).evaluate()


def test_ranks_that_are_handed_different_models_all_take_the_main_ranks():
    first, second = on_ranks(2, train_from_own_start, "run")
    assert first == second
    assert Trainer.load("run/checkpoints/step-00000010", model=mlp(), val_data=points(9)).evaluate()[
        "val/loss"
    ] == pytest.approx(first["val/loss"], abs=1e-12)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"lr": 0.5}, "--lr was 0.02 and is now 0.5"),
        ({"batch_size": 14}, "--batch-size was 13 and is now 14"),
        ({"micro_batch_size": 7}, "micro-batches was 4 and is now 2"),
        ({"data": "others"}, "the data's train fingerprint"),
    ],
    ids=str,
)
def test_resuming_with_other_settings_is_refused_and_touches_nothing(change, named):
    write_images("others", seed=1)
    train("run", steps=2)
    before = {file: file.read_bytes() for file in Path("run").rglob("*") if file.is_file()}
    with pytest.raises(UsageError, match=named):
        train("run", steps=2, **change)
    train("run", steps=2)  # Nor does a finished run, asked for again.
    assert before == {file: file.read_bytes() for file in Path("run").rglob("*") if file.is_file()}


def test_a_finished_run_whose_last_checkpoint_was_removed_trains_that_part_again():
    train("unbroken")
    train("run")
    shutil.rmtree("run/checkpoints/step-00000009")
    train("run")
    assert_same_run("unbroken", "run")
