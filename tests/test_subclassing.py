"""The override points and calls, each against the plain PyTorch that it stands for."""

import random
import threading
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from processes import on_ranks, start
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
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
)

from trainer import ImageClassifier, Loss, Phase, Trainer, UsageError, fade
from trainer.data.fingerprints import SAMPLES_COMPARED

WHOLE_BATCH_SGD = {"opt": "momentum", "momentum": 0, "lr": 0.3, "sched": "constant", "precision": "fp64", "steps": 4}


def players():
    torch.manual_seed(1)
    return {"generator": nn.Linear(4, 4), "critic": nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1))}


def critic_loss(models, real):
    return F.softplus(models["critic"](models["generator"](real))).mean() + F.softplus(-models["critic"](real)).mean()


def generator_loss(models, real):
    return F.softplus(-models["critic"](models["generator"](real))).mean()


class Adversarial(Trainer):
    def build_models(self):
        return players()

    def train_step(self, batches):
        self.update("critic", lambda batch: critic_loss(self.models, batch[0]), batches)
        self.update("generator", lambda batch: generator_loss(self.models, batch[0]), batches)

    def after_backward(self, optimizers):
        if self.progress.step == 0 and optimizers == ["critic"]:
            assert self.models["generator"].weight.grad is None


def train(task, **settings):
    fit(task, **settings)


@pytest.mark.parametrize("ranks", [1, 3])
def test_two_updates_in_a_step_equal_a_plain_loop(ranks):
    on_ranks(ranks, train, Adversarial, train_data=points(14), batch_size=14, micro_batch_size=4, **WHOLE_BATCH_SGD)
    models, real = {name: model.double() for name, model in players().items()}, points(14)[:][0].double()
    for _ in range(4):
        for name, loss_fn in ("critic", critic_loss), ("generator", generator_loss):
            models[name].zero_grad()
            loss_fn(models, real).backward()
            torch.optim.SGD(models[name].parameters(), lr=0.3).step()
    for name, model in models.items():
        assert_near(last_weights(name=name), model.state_dict(), 1e-12)
    assert read_metrics()[-1].keys() >= {"train/loss_critic", "train/grad_norm_generator", "train/lr_critic"}


def test_two_optimizers_under_fp16_are_each_unscaled_once():
    for precision in "fp16", "fp32":
        fit(Adversarial, output=precision, precision=precision, opt="sgd", lr=1e-4, steps=30, log_every=1)
    half, full = (read_metrics(precision)[-1] for precision in ("fp16", "fp32"))
    for name in "train/grad_norm_critic", "train/grad_norm_generator":
        assert half[name] == pytest.approx(full[name], rel=0.02)


def contrastive(codes):
    return (codes @ codes.T).logsumexp(1).mean()


class Contrastive(Trainer):
    def compute_loss(self, batch):
        return contrastive(self.gather(self.model(batch[0])))


def test_a_loss_across_the_gathered_batch_equals_one_process():
    on_ranks(3, train, Contrastive, train_data=points(14), val_data=points(7), batch_size=14, **WHOLE_BATCH_SGD)
    model = mlp().double()
    for _ in range(4):
        model.zero_grad()
        contrastive(model(points(14)[:][0].double())).backward()
        torch.optim.SGD(model.parameters(), lr=0.3).step()
    assert_near(last_weights(), model.state_dict(), 1e-12)


def test_gather_is_refused_under_accumulation():
    with pytest.raises(UsageError, match="one micro-batch on each rank, but there are 2 on 1"):
        fit(Contrastive, grad_accum_steps=2)


class Rounds(Killable, Trainer):
    """Two streams, state, a measured value, private randomness and phases, one of which ends early."""

    def build_loaders(self):
        streams = {"labelled": self.loader(points(40)), "extra": self.loader(points(50, seed=2), batch_size=24)}
        return streams, {"val": self.loader(points(9, seed=1)), "test": self.loader(points(7, seed=3))}

    def phases(self):
        return [Phase("first", epochs=5), Phase("second", steps=7), Phase("alone", epochs=1, streams=["labelled"])]

    def start_phase(self, phase):
        self.state["started"] = [*self.state.get("started", []), phase.name]
        self.state.setdefault("multiplier", torch.ones((), dtype=self.dtype))
        self.model[0].weight.data.mul_(torch.rand(()))

    def train_step(self, batches):
        if self.phase.name == "alone":
            return super().train_step(batches)
        noise = torch.rand(()) + torch.rand((), generator=self.rng) + random.random() + np.random.rand()
        before = self.measure(lambda batch: self.compute_loss(batch["labelled"]), batches)

        def loss_fn(batch):
            penalty = self.model(batch["extra"][0]).square().mean() * self.state["multiplier"] * noise * before
            return self.compute_loss(batch["labelled"]).value + 0.1 * penalty

        self.meters.update({"before": before, "afterwards": torch.rand(())})
        return self.update("model", loss_fn, batches)

    def end_epoch(self):
        sizes = self.measure(lambda batch: {"size": self.model(batch[0]).abs().mean()}, self.loaders["labelled"])
        self.state["multiplier"] += sizes["size"]
        if self.phase.name == "first" and self.progress.epoch == 2:
            self.end_phase()


def train_rounds(output):
    settings = {"micro_batch_size": 4, "precision": "fp64", "save_every": 2, "keep": 1, "model_ema": True, "workers": 1}
    return fit(Rounds, mlp(norm=True, dropout=0.2), output=output, **settings).state["started"]


def test_phases_have_their_own_lengths_optimizers_and_best_checkpoints():
    assert train_rounds("run") == ["first", "second", "alone"]
    summary = read_summary()
    assert [row["step"] for row in read_metrics()] == [3, 6, 9, 12, 13, 16]
    assert [6 * (0 < best["step"] <= 6) or 13 * (best["step"] <= 13) for best in summary["phases"].values()] == [
        6,
        13,
        0,
    ]
    assert summary["best"] == summary["phases"]["alone"]
    assert all(load_file(f"run/{best['checkpoint']}/model.safetensors") for best in summary["phases"].values())
    assert last_weights(name="optimizer.model")["state/0/step"] == 3
    assert read_metrics()[-1].keys() >= {"val/loss", "val_ema/loss", "test/loss", "test_ema/loss"}


def test_a_task_that_uses_every_call_is_the_same_on_3_ranks():
    train_rounds("alone")
    on_ranks(3, train_rounds, "shared")
    assert_near(last_weights("shared"), last_weights("alone"))
    for mine, theirs in zip(read_metrics("shared"), read_metrics("alone"), strict=True):
        assert mine == pytest.approx(theirs, abs=1e-9)


@pytest.fixture(scope="module")
def unbroken_rounds(tmp_path_factory):
    run = tmp_path_factory.mktemp("rounds") / "run"
    on_ranks(2, train_rounds, run)
    return run


@pytest.mark.parametrize("after", [5, 6, 8, 13])
def test_it_resumes_inside_a_phase_and_between_two(after, unbroken_rounds):
    assert start(2, train_rounds, "broken", env={"KILL_AFTER": after}).statuses != [0, 0]
    assert on_ranks(2, train_rounds, "broken")[1] == ["first", "second", "alone"]
    assert_same_run(unbroken_rounds, "broken")


def measured_mean():
    trainer = Trainer(Trainer.Config(validation_batch_size=4), model=mlp(norm=True), val_data=points(11))
    mean = trainer.measure(
        lambda batch: (trainer.model(batch[0]) * 0 + batch[0][:, :3]).mean(0), trainer.loaders["val"]
    )
    return mean, trainer.model[1].running_mean


def test_measure_gives_the_mean_over_a_whole_loader_and_leaves_buffers_alone():
    for mean, statistics in on_ranks(4, measured_mean):
        torch.testing.assert_close(mean, points(11)[:][0][:, :3].mean(0))
        assert not mean.requires_grad and not statistics.any()


class Weighted(Trainer):
    def build_loaders(self):
        return {"train": self.loader(self.train_data, weights=[0] * 90 + [1, 1, 1, 1, 1, 15])}, {}


def test_weights_decide_how_often_a_sample_is_drawn():
    data = Recorded(points())
    fit(Weighted, train_data=data, steps=40)
    asked = data.asked[2 * SAMPLES_COMPARED :]
    assert min(asked) == 90
    assert asked.count(95) / len(asked) == pytest.approx(0.75, abs=0.07)


class Nested(Trainer):
    def build_loaders(self):
        def collate(samples):
            return {"x": [torch.stack([x for x, _ in samples])], "names": [f"c{y}" for _, y in samples]}

        return {"train": self.loader(self.train_data, collate_fn=collate)}, {}

    def compute_loss(self, batch):
        return F.cross_entropy(self.model(batch["x"][0]), torch.tensor([int(name[1]) for name in batch["names"]]))


def test_a_batch_may_be_any_nest_with_strings():
    fit(Nested, precision="fp64", workers=1)
    fit(precision="fp64", output="plain")
    assert_near(last_weights(), last_weights("plain"), 1e-12)


class Endless(IterableDataset):
    def __iter__(self):
        return iter(points())


class WithDataLoader(Trainer):
    def build_loaders(self):
        return {"train": DataLoader(points())}, {}


class WithObject(Trainer):
    def end_epoch(self):
        self.state["thing"] = object()


class WithStray(Trainer):
    def build_optimizers(self):
        return {"model": self.optimizer([*self.model.parameters(), nn.Parameter(torch.ones(7))])}


class WithLateSmallStream(Trainer):
    def build_loaders(self):
        return {"big": self.loader(points()), "small": self.loader(points(5))}, {}

    def phases(self):
        return [Phase("first", streams=["big"]), Phase("second", streams=["small"])]

    def train_step(self, batches):
        raise AssertionError("The refusal should come before training.")


class WithVectorLoss(Trainer):
    def compute_loss(self, batch):
        return self.model(batch[0])


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        (WithDataLoader, {}, r"DataLoader as 'train'.*self\.loader\(data\)"),
        (Trainer, {"train_data": object()}, "object is not a dataset"),
        (Trainer, {"train_data": [{"x": 1.0}] * 20}, "override compute_loss"),
        (Trainer, {"model": nn.LSTM(4, 3)}, "LSTM returns a tuple"),
        (WithObject, {}, "'thing' in task.state is a object"),
        (WithStray, {}, r"shape \(7,\) that is in no model"),
        (WithLateSmallStream, {}, "small set has 5 samples"),
        (Trainer, {"model": nn.LazyLinear(3)}, "lazy layers"),
        (WithVectorLoss, {}, r"returned shape \(12, 3\)"),
    ],
)
def test_what_cannot_work_is_refused_with_advice(task, options, message):
    with pytest.raises(UsageError, match=message):
        fit(task, **options)


def test_a_config_without_its_decorator_is_refused():
    class Forgetful(Trainer.Config):
        rounds: int = 3

    @dataclass
    class Careful(Trainer.Config):
        rounds: int = 3

    assert Careful(rounds="4").rounds == 4
    with pytest.raises(UsageError, match="@dataclass"):
        Forgetful()


def test_fit_works_again_off_the_main_thread_and_leaves_the_callers_generators_and_config_alone():
    config = Trainer.Config(epochs=2, batch_size=12)
    trainers = [Trainer(config, model=mlp(), train_data=points(), val_data=points(9)) for _ in range(2)]
    torch.manual_seed(5)
    summaries = [trainers[0].fit()]
    assert torch.rand(()) == torch.rand((), generator=torch.Generator().manual_seed(5))
    thread = threading.Thread(target=lambda: summaries.append(trainers[1].fit()))
    thread.start()
    thread.join()
    assert config == Trainer.Config(epochs=2, batch_size=12)
    assert summaries[0]["output"] != summaries[1]["output"]
    assert summaries[0]["last"] == summaries[1]["last"]
    assert summaries[0] == read_summary(summaries[0]["output"]) == trainers[0].fit()


class Overlapping(Trainer):
    def build_models(self):
        return {name: nn.Linear(4, 3) for name in "abc"}

    def train_step(self, batches):
        def loss_of(names):
            return lambda batch: sum(F.cross_entropy(self.models[name](batch[0]), batch[1]) for name in names)

        self.update(["a", "b"], loss_of("ab"), batches)
        self.update(["a", "b", "c"], loss_of("ac"), batches)


class SometimesEmpty(Trainer):
    def compute_loss(self, batch):
        return super().compute_loss(batch) if batch[1][0] else Loss(torch.zeros(()), weight=0)


@pytest.mark.parametrize(("task", "name"), [(Overlapping, "b"), (SometimesEmpty, "model")])
def test_unused_shared_parameters_and_empty_micro_batches_work_on_two_ranks(task, name):
    settings = {"micro_batch_size": 3, "precision": "fp64", "weight_decay": 0.1}
    train(task, output="alone", **settings)
    on_ranks(2, train, task, **settings)
    assert_near(last_weights(name=name), last_weights("alone", name))


class Interrupted(Trainer):
    def train_step(self, batches):
        if self.progress.step == 3:
            raise KeyboardInterrupt
        super().train_step(batches)


def test_steps_that_no_checkpoint_holds_are_never_taken_for_a_fresh_start():
    trainer = Interrupted(Trainer.Config(batch_size=12, output="run"), model=mlp(), train_data=points())
    with pytest.raises(KeyboardInterrupt):
        trainer.fit()
    assert read_summary()["status"] == "stopped"
    with pytest.raises(UsageError, match="3 steps that no checkpoint holds"):
        trainer.fit()


def test_another_tasks_config_is_refused():
    with pytest.raises(UsageError, match=r"not a ImageClassifier\.Config"):
        Trainer(ImageClassifier.Config(mixup=0.8))


@pytest.mark.parametrize(("position", "linear", "cosine"), [(0, 1, 1), (3, 2 / 3, 0.75), (5, 0, 0), (9, 0, 0)])
def test_fade(position, linear, cosine):
    assert (fade(position, 2, 5), fade(position, 2, 5, "cosine")) == pytest.approx((linear, cosine))


def test_over_a_whole_loader_sync_batchnorm_is_kept_from_waiting_for_other_ranks():
    trainer = Trainer(Trainer.Config(sync_bn=True), model=mlp(norm=True), val_data=points(11))
    modes = trainer.measure(lambda _: torch.tensor([layer.training for layer in trainer.model]), trainer.loaders["val"])
    assert modes.tolist() == [1, 0, 1, 1, 1] and trainer.model[1].training
