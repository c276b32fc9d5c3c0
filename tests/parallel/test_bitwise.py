"""With --bitwise, any number of ranks gives the same bits."""

import json
import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from processes import command, on_ranks, start
from torch import nn
from toys import assert_near, assert_same_run, fit, last_weights, mlp, points, read_metrics, write_images

from trainer import ImageClassifier, Loss, Phase, Trainer, UsageError, reduce
from trainer.parallel.tree_sum import TreeSum


def written_out(numbers, start=0, size=64):
    """The tree over those of 64 terms that are there, by plain recursion."""
    if size == 1:
        return str(start) if start in numbers else ""
    halves = written_out(numbers, start, size // 2), written_out(numbers, start + size // 2, size // 2)
    return "({}+{})".format(*halves) if all(halves) else "".join(halves)


@given(st.dictionaries(st.integers(0, 63), st.integers(0, 4), min_size=1), st.booleans())
def test_a_tree_sum_is_the_same_expression_whoever_holds_the_terms_and_in_any_order(holders, knows_count):
    count = {"count": max(holders) + 1} if knows_count else {}
    parts = [TreeSum("({}+{})".format, **count) for _ in range(5)]
    for number, holder in holders.items():
        parts[holder].add_term(number, str(number))
    whole = TreeSum("({}+{})".format)
    for part in parts:
        for subtree, value in part.sums.items():
            whole.add_subtree(subtree, value)
    assert whole.total() == written_out(holders)


def test_a_tree_sum_of_consecutive_terms_holds_few_sums():
    tree = TreeSum(int.__add__)
    for number in range(1, 1023):
        tree.add_term(number, number)
        assert len(tree.sums) <= 18
    assert tree.total() == sum(range(1023))


# A batch of 23 is cut into 7 micro-batches of 3 or 4, which 3 ranks do not divide.
IMAGES = {
    "data": "images",
    "val_fraction": 0.3,
    "model": "toys:Stateful",
    "img_size": 12,
    "batch_size": 23,
    "micro_batch_size": 4,
    "validation_batch_size": 2,
    "steps": 6,
    "lr": 0.02,
    "weight_decay": 0.05,
    "clip_grad": 0.5,
    "mixup": 0.4,
    "model_ema": True,
    "channels_last": True,
    "log_every": 3,
    "workers": 0,
    "report": False,
    "bitwise": True,
}


def train_on_images(output, **settings):
    ImageClassifier(ImageClassifier.Config(output=output, **IMAGES | settings)).fit()


def train_in_each_precision(ranks):
    for precision in "bf16", "fp16", "fp32":
        train_on_images(f"{precision} on {ranks}", precision=precision)
    train_on_images(f"default on {ranks}", bitwise=False)


def test_one_and_three_ranks_write_the_same_files_in_each_precision():
    write_images("images", each=24)
    for ranks in 1, 3:
        on_ranks(ranks, train_in_each_precision, ranks)
    for precision in "bf16", "fp16", "fp32":
        assert_same_run(f"{precision} on 1", f"{precision} on 3")
    assert read_metrics("fp16 on 1")[-1]["train/skipped"] < 6
    with pytest.raises(AssertionError):  # The default sum does depend on the ranks here.
        assert_near(last_weights("default on 1"), last_weights("default on 3"), tolerance=0)
    assert_near(last_weights("default on 1"), last_weights("fp32 on 1"), tolerance=1e-4)


class Odd(nn.Module):
    """It has branches that only some micro-batches take, one that none takes, and parameters of three dtypes."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.branches = nn.ModuleList(nn.Linear(4, 3) for _ in range(9))
        self.turn = nn.Parameter(torch.randn(3, dtype=torch.cfloat))
        self.shift = nn.Parameter(torch.zeros(3, dtype=torch.bfloat16))

    def forward(self, inputs):
        return (self.branches[random.randrange(8)](inputs) * self.turn).real + self.shift


class TwoPlayers(Trainer):
    """Two optimizers in two phases, with weighted losses, measurements that feed back, and sums of tensors."""

    def build_models(self):
        return {"model": Odd(), "critic": nn.Linear(3, 1)}

    def phases(self):
        return [Phase("first", steps=4), Phase("second", steps=3)]

    def start_phase(self, phase):
        self.model.turn.requires_grad = phase.name == "first"
        self.state["scale"] = 1 + self.measure(self.score, self.loaders["val"]).abs()

    def score(self, batch):
        return self.models["critic"](self.model(batch[0])).mean()

    def train_step(self, batches):
        before = self.measure(self.score, batches)
        loss = self.update("model", self.compute_loss, batches)
        self.update("critic", lambda batch: (self.score(batch) - before - loss).square(), batches)
        self.meters.update({"before": before.item() / 7})

    def compute_loss(self, batch):
        inputs, labels = batch
        weights = torch.tensor([0.1, 1.3, 7.7], dtype=self.dtype)
        loss = F.cross_entropy(self.model(inputs), labels, weights) * self.state["scale"] + self.score(batch)
        return Loss(loss, weight=weights[labels].sum())

    def eval_step(self, batch):
        outputs = self.model(batch[0]).double() / 3
        return {"products": outputs.T @ outputs}

    def compute_metrics(self, totals):
        return {"score": totals["products"].det()}


def train_two_players(output, **settings):
    config = TwoPlayers.Config(output=output, batch_size=12, micro_batch_size=2, log_every=2, report=False, **settings)
    TwoPlayers(config, train_data=points(), val_data=points(41)).fit()


def test_several_optimizers_and_phases_and_unused_parameters_give_the_same_files():
    for ranks in 1, 4:
        on_ranks(ranks, train_two_players, f"on {ranks}", bitwise=True, lr=0.01, weight_decay=0.1)
    assert_same_run("on 1", "on 4")
    assert torch.equal(last_weights("on 4")["branches.8.weight"], Odd().branches[8].weight)


def test_the_fixed_order_gives_the_defaults_run_up_to_rounding():
    train_two_players("default", precision="fp64", lr=0.01, weight_decay=0.1)
    on_ranks(2, train_two_players, "run", precision="fp64", lr=0.01, weight_decay=0.1, bitwise=True)
    for name in "model", "critic":
        assert_near(last_weights("run", name), last_weights("default", name))
    for ours, theirs in zip(read_metrics("run"), read_metrics("default"), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-9)


class CountsThreads(Trainer):
    def build_models(self):
        self.seen = {torch.get_num_threads()}
        return super().build_models()

    def compute_loss(self, batch):
        self.seen |= {torch.get_num_threads(), torch.are_deterministic_algorithms_enabled() or "nondeterministic"}
        return super().compute_loss(batch)


def count_threads():
    torch.set_num_threads(2)
    task = CountsThreads(Trainer.Config(bitwise=True, steps=2, batch_size=8), model=mlp(), train_data=points())
    task.model.train()
    task.fit()
    return task.seen, torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()


def test_it_uses_one_thread_and_deterministic_kernels_and_then_puts_both_back():
    assert on_ranks(1, count_threads) == [({1}, 2, False)]


class Gathers(Trainer):
    def compute_loss(self, batch):
        return self.gather(self.model(batch[0])).square().mean()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"sync_bn": True}, "--sync-bn"),
        ({"compile": True}, "--compile"),
        ({"model": nn.Sequential(nn.Linear(4, 3), nn.SyncBatchNorm(3))}, "SyncBatchNorm layer 1"),
        ({"model": nn.ModuleDict({"words": nn.Embedding(4, 3, sparse=True)})}, "layer words.*sparse=False"),
        ({"task": Gathers}, "self.gather"),
    ],
    ids=["--sync-bn", "--compile", "SyncBatchNorm", "sparse", "gather"],
)
def test_what_it_cannot_honour_is_refused(arguments, cause):
    with pytest.raises(UsageError, match=f"--bitwise cannot .*{cause}"):
        fit(bitwise=True, **arguments)
    assert not list(Path().glob("run/checkpoints/step-*"))


def test_it_says_when_the_ranks_decide_the_micro_batches(capsys):
    fit(bitwise=True, grad_accum_steps=3)
    assert "--micro-batch-size 4" in " ".join("".join(capsys.readouterr()).split())
    fit(bitwise=True, micro_batch_size=4, output="sized")
    assert "--micro-batch-size" not in " ".join("".join(capsys.readouterr()).split())
    assert_same_run("run", "sized")


@pytest.mark.parametrize("change", [{"bitwise": False}, {"channels_last": True}], ids=str)
def test_a_setting_that_would_change_the_bits_is_refused_on_resuming(change):
    fit(bitwise=True)
    with pytest.raises(UsageError, match=r"holds another run: --(bitwise|channels-last) was"):
        fit(**{"bitwise": True} | change)


def test_another_kind_of_processor_is_refused_on_resuming_unless_that_is_accepted(monkeypatch):
    fit(bitwise=True)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "ZVECTOR")
    with pytest.raises(UsageError, match=r"the CPU's instruction set was \w+ and is now ZVECTOR"):
        fit(bitwise=True)
    assert fit(bitwise=True, steps=12, accept_changes=True).progress.step == 12


def fit_with_another_processor_on_rank_1():
    if os.environ["RANK"] == "1":
        torch.backends.cpu.get_cpu_capability = lambda: "ZVECTOR"
    fit(bitwise=True)


def test_ranks_on_different_kinds_of_processor_are_refused():
    assert "the CPU's instruction set is ZVECTOR against" in start(2, fit_with_another_processor_on_rank_1).err


class AddsUpByRank(Trainer):
    """Within rounding it is the same on any number of ranks, so only the check of the bits can find it."""

    def build_models(self):
        return {"model": mlp()}

    def build_loaders(self):
        return {"train": self.loader(points())}, {}

    def train_step(self, batches):
        own = sum(np.float64(inputs.double().exp().sum()) for inputs, _ in batches)
        self.state["total"] = reduce(self.accelerator, torch.tensor(own), "sum")
        super().train_step(batches)


@pytest.mark.parametrize(
    ("recipe", "status"), [("digits --precision bf16", "passed"), ("test_bitwise:AddsUpByRank", "failed")]
)
def test_trainer_check_tries_it_on_a_task(recipe, status):
    ended = command("check", *recipe.split(), "--bitwise", "--workers", 0, "--json")
    *others, bits = json.loads(ended.out)["checks"]
    assert (bits["check"], bits["status"]) == ("the same bits on any number of ranks", status), ended.out
    assert "failed" not in {check["status"] for check in others}
