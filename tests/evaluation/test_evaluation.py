"""Each sample counts once, and the logged metric is the one that the saved file gives."""

import math

import pytest
import torch
import torch.nn.functional as F
from processes import on_ranks
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset
from toys import assert_near, assert_same_run, fit, last_weights, mlp, points, read_metrics, read_summary

from trainer import Rows, Trainer, UsageError, classification_sums


def evaluate_known(samples, sizes):
    """The logits are the inputs. The first 6 of the 10 samples are right."""
    labels = torch.tensor([0, 1, 2, 0, 1, 2, 1, 2, 0, 1])
    data = TensorDataset(*(each[:samples] for each in (F.one_hot(torch.arange(10) % 3).float(), labels)))
    configs = [Trainer.Config(validation_batch_size=size) for size in sizes]
    return [Trainer(config, model=nn.Identity(), val_data=data).evaluate() for config in configs]


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_6_of_10_is_60_on_any_ranks_and_batch_size(ranks):
    loss = math.log(math.e + 2) - 0.6
    expected = {"val/top1": 60.0, "val/loss": pytest.approx(loss), "val/samples": 10}  # and no top-5 of three classes
    expected |= {"val/balanced_accuracy": pytest.approx(100 * (2 / 3 + 2 / 4 + 2 / 3) / 3)}
    expected |= {"val/macro_f1": pytest.approx(100 * (4 / 7 + 4 / 7 + 4 / 6) / 3)}
    assert on_ranks(ranks, evaluate_known, 10, [1, 3, 4, 64]) == [[expected] * 4] * ranks


def test_fewer_samples_than_ranks():
    for (figures,) in on_ranks(4, evaluate_known, 2, [1]):
        assert (figures["val/top1"], figures["val/samples"]) == (100.0, 2)


def test_top5_is_given_from_six_classes():
    data = TensorDataset(torch.arange(6.0).expand(4, 6), torch.tensor([5, 4, 1, 0]))
    figures = Trainer(model=nn.Identity(), val_data=data).evaluate()
    assert (figures["val/top1"], figures["val/top5"]) == (25.0, 75.0)


class Pooling(Trainer):
    def eval_step(self, batch):
        inputs, labels = batch
        return {
            "first": Rows(inputs[:, 0]),
            "names": Rows([f"c{n}" for n in labels]),
            "counts": labels.bincount(minlength=3),
        }

    def compute_metrics(self, totals):
        self.totals = totals
        return {"most": totals["counts"].max()}


def pooled_totals():
    trainer = Pooling(Trainer.Config(validation_batch_size=2), model=mlp(), val_data=points(11))
    return trainer.evaluate(), getattr(trainer, "totals", None)


def test_rows_come_back_in_the_datasets_order_and_sums_are_summed():
    inputs, labels = points(11)[:]
    results = on_ranks(3, pooled_totals)
    totals = results[0][1]
    assert torch.equal(totals["first"], inputs[:, 0])
    assert totals["names"] == [f"c{n}" for n in labels]
    assert torch.equal(totals["counts"], labels.bincount())
    assert [figures for figures, _ in results] == [{"val/most": labels.bincount().max(), "val/samples": 11}] * 3


class Regression(Trainer):
    def compute_loss(self, batch):
        error = self.model(batch[0]) - batch[0][:, :3]
        return error.square().mean(), {"mae": error.abs().mean()}


def test_a_task_that_only_has_a_loss_is_evaluated_by_it_and_the_lowest_is_best():
    model = fit(Regression, val_data=points(17, seed=1), steps=24, precision="fp64").model
    inputs = points(17, seed=1)[:][0].double()
    error = (model(inputs) - inputs[:, :3]).detach()
    rows = read_metrics()
    assert (rows[-1]["val/loss"], rows[-1]["val/mae"]) == pytest.approx(
        (error.square().mean().item(), error.abs().mean().item())
    )
    assert read_summary()["best"]["score"] == min(row["val/loss"] for row in rows) < rows[0]["val/loss"]


def test_the_saved_files_give_the_logged_figures():
    val = points(31, seed=1)
    fit(model=mlp(norm=True, dropout=0.3), val_data=val, model_ema=True, steps=24, keep=0, precision="bf16")
    for row in read_metrics():
        for weights, prefix in ("model", "val"), ("ema", "val_ema"):
            checkpoint = f"run/checkpoints/step-{row['step']:08d}"
            figures = Trainer.load(
                checkpoint, weights=weights, model=mlp(norm=True, dropout=0.3), val_data=val
            ).evaluate()
            assert (figures["val/top1"], figures["val/loss"]) == (row[f"{prefix}/top1"], row[f"{prefix}/loss"])
    assert row["val/loss"] != row["val_ema/loss"]


def test_a_run_means_its_best_checkpoint_and_the_weights_that_earned_it():
    val = points(200, seed=1)
    settings = {"lr": 1.0, "sched": "constant", "steps": 80, "eval_metric": "loss", "keep": 1, "log_every": 8}
    fit(val_data=val, model_ema=True, **settings)
    best = min(row[name] for row in read_metrics() for name in ("val/loss", "val_ema/loss"))
    assert read_summary()["best"]["weights"] == "ema"
    assert Trainer.load("run", model=mlp(), val_data=val).evaluate()["val/loss"] == best


def test_an_ema_with_a_long_memory_is_close_to_the_model_after_200_steps():
    fit(
        train_data=points(600), val_data=points(300, seed=1), steps=200, lr=0.01, model_ema=True, model_ema_decay=0.9998
    )
    last = read_metrics()[-1]
    assert last["val/top1"] > 90 and last["val_ema/top1"] > last["val/top1"] - 3


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.norm = nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.second.weight = self.first.weight
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, inputs):
        self.calls = self.calls + 1
        return self.second(self.norm(self.first(inputs)))


def test_the_ema_averages_tied_weights_once_and_statistics_too_but_copies_other_buffers():
    fit(model=Tied(), val_data=points(30), model_ema=True, model_ema_decay=0.6, save_every=1, keep=0, precision="fp64")
    history = [load_file(f"run/checkpoints/step-{step:08d}/model.safetensors") for step in range(1, 11)]
    average = history[0]
    for done, weights in enumerate(history[1:], start=1):
        decay = min(0.6, 1 - (1 + done) ** (-2 / 3))
        average = {name: decay * average[name] + (1 - decay) * weights[name] for name in weights}
    copied = {"calls": torch.tensor(10.0, dtype=torch.float64), "norm.num_batches_tracked": torch.tensor(10)}
    assert_near(last_weights(name="model_ema"), average | copied, 1e-12)


def test_batchnorm_that_a_task_froze_is_still_frozen_after_an_evaluation():
    model = mlp(norm=True, dropout=0.1)
    model[1].eval()
    fit(model=model, val_data=points(9), eval_every=2, model_ema=True)
    assert (model[1].training, model[3].training) == (False, True)
    assert last_weights()["1.running_mean"].eq(0).all()


def test_a_model_that_comes_in_eval_mode_is_trained_in_training_mode():
    fit(model=mlp(norm=True).eval())
    assert last_weights()["1.num_batches_tracked"] == 10


class Fragile(Trainer):
    fails_at = None

    def eval_step(self, batch):
        if self.progress.step == self.fails_at:
            raise RuntimeError("CUDA out of memory.")
        return super().eval_step(batch)


def test_an_evaluation_that_would_fail_is_found_before_training(monkeypatch, tmp_path):
    monkeypatch.setattr(Fragile, "fails_at", 0)
    with pytest.raises(UsageError, match=r"evaluation batch of 12.*--validation-batch-size"):
        fit(Fragile, val_data=points(30))
    with pytest.raises(UsageError, match="--eval-metric is f1, but evaluation gives only top1, loss"):
        fit(val_data=points(30), eval_metric="f1")
    assert not (tmp_path / "run").exists()


def test_an_evaluation_that_fails_later_loses_no_step(monkeypatch):
    fit(Fragile, val_data=points(30), output="unbroken")
    with monkeypatch.context() as patch, pytest.raises(UsageError):
        patch.setattr(Fragile, "fails_at", 8)
        fit(Fragile, val_data=points(30))
    assert (read_summary()["status"], read_summary()["last"]["step"]) == ("failed", 8)
    fit(Fragile, val_data=points(30))
    assert_same_run("unbroken", "run")


class Metering(Trainer):
    def compute_loss(self, batch):
        self.meters.update({"input": batch[0].mean()})
        return super().compute_loss(batch)


def test_what_a_loss_logs_during_an_evaluation_is_not_training_data():
    fit(Metering, train_data=TensorDataset(torch.ones(24, 4), torch.zeros(24).long()), val_data=points(9))
    assert {row["train/input"] for row in read_metrics()} == {1}


class Neighbours(Pooling):
    def compute_metrics(self, totals):
        return {"nll": totals["first"].topk(20).values[-1] - self.progress.step}


def test_a_metric_that_needs_more_than_the_trial_batch_works_and_nll_goes_down(capsys):
    fit(Neighbours, val_data=points(30))
    assert "by the lowest val/nll" in capsys.readouterr().out and read_summary()["best"]["step"] == 10


def test_a_loaded_model_is_in_eval_mode():
    fit()
    assert not Trainer.load("run", model=mlp()).model.training


def test_hits_are_counted_exactly_among_more_labels_than_float32_can_count():
    labels = torch.zeros(1, 2**24 + 3, dtype=torch.long)
    labels[0, :2] = 1
    logits = torch.tensor([1.0, 0.0]).view(1, 2, 1).expand(1, 2, labels.shape[1])
    assert classification_sums(logits, labels)["top1"] == 100 * (2**24 + 1)
