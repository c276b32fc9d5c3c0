"""Where the Trainer can know that a result would be wrong, it gives the right one or stops."""

import math
import time
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from processes import on_ranks, start
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from toys import assert_same_run, fit, last_weights, mlp, points, read_metrics, read_summary

from trainer import DivergedError, ImageClassifier, Loss, Rows, Trainer, UsageError
from trainer.core import devices


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda task: task.model.register_buffer("late", torch.ones(1)), "gained or lost late"),
        (lambda task: task.state.update(late=nn.Linear(1, 1)), "created too late"),
    ],
)
def test_a_checkpoint_that_would_not_load_is_not_saved_over_the_last_that_does(change, message):
    class Late(Trainer):
        def after_step(self):
            if self.progress.step == 5 and not Path("mended").exists():
                change(self)

    with pytest.raises(UsageError, match=message):
        fit(Late, save_every=2, keep=1)
    Path("mended").touch()
    fit(Late, save_every=2, keep=1)
    assert "resumed at step 4" in Path("run/log.txt").read_text()


def with_nan(*rows, count=96):
    data = points(count)
    data.tensors[0][list(rows), 2] = math.nan
    return data


@pytest.mark.parametrize("is_asynchronous", [False, True])
@pytest.mark.parametrize("loader", [lambda data: data, lambda data: DataLoader(data, 6, shuffle=True)])
def test_a_sample_that_is_not_finite_stops_the_run_and_is_named(is_asynchronous, loader, monkeypatch):
    monkeypatch.setattr(devices, "SYNCHRONOUS_DEVICES", set() if is_asynchronous else {"cpu"})
    with pytest.raises(DivergedError, match=r"the train set has NaN or infinity in batch\[0\], in sample 41\."):
        fit(train_data=loader(with_nan(41)), micro_batch_size=6)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(with_nan(41))


def fit_with_nan():
    fit(train_data=Stream())


def test_so_it_is_in_an_iterable_on_two_ranks():
    ended = start(2, fit_with_nan)
    assert ended.statuses == [1, 1] and "in sample 41." in ended.err


def test_a_nan_that_marks_a_missing_label_is_not_blamed_for_another_skip():
    class Masked(Trainer):
        def compute_loss(self, batch):
            errors = self.model(batch[0]) - batch[1].nan_to_num()
            return (errors * batch[1].isfinite()).square().mean() / (self.progress.step != 5)

    inputs = points().tensors[0]
    fit(Masked, train_data=TensorDataset(inputs, inputs[:, :3].log()))
    assert read_metrics()[-1]["train/skipped"] == 1


def test_a_validation_sample_that_is_not_finite_stops_the_first_evaluation_and_is_named():
    with pytest.raises(DivergedError, match=r"val/loss is not finite: the val set has NaN .* in sample 7\."):
        fit(val_data=with_nan(7, count=20), steps=40, eval_every=4)
    assert read_summary()["step"] == 4
    assert fit(val_data=points(20), steps=40, eval_every=4, accept_changes=True).progress.first_step == 4


def test_missing_labels_are_not_blamed_for_a_ratio_with_no_hits(capsys):
    class Hits(Trainer):
        def eval_step(self, batch):
            return {"hits": (batch[0] > 99).sum()}

        def compute_metrics(self, totals):
            return {"precision": totals["hits"] / totals["hits"]}

    fit(Hits, val_data=with_nan(7, count=20), eval_every=2)
    assert capsys.readouterr().out.count("val/precision at step") == 1


def tokens(count=40):
    """Most labels of the first samples are ignored."""
    inputs = torch.randn(count, 6, 4, generator=torch.Generator().manual_seed(0))
    lengths = 1 + torch.arange(count) * 6 // count
    return TensorDataset(inputs, inputs[..., :3].argmax(2).masked_fill(torch.arange(6) >= lengths[:, None], -100))


def over_tokens(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def by_hand(loss):
    return type("ByHand", (Trainer,), {"compute_loss": lambda self, batch: loss(self.model(batch[0]), batch[1])})


@pytest.mark.parametrize("settings", [{"val_data": tokens()}, {"micro_batch_size": 4}], ids=["evaluated", "cut"])
def test_a_mean_over_labels_is_refused_with_the_line_that_gives_the_true_value(settings):
    with pytest.raises(UsageError, match=r"Loss\(loss, weight=\(labels != -100\).sum\(\)\)"):
        fit(by_hand(over_tokens), train_data=tokens(), **settings)
    task = by_hand(lambda logits, labels: Loss(over_tokens(logits, labels), weight=(labels != -100).sum()))
    trained = fit(task, train_data=tokens(), **settings | {"val_data": tokens()})
    inputs, labels = tokens().tensors
    assert read_metrics()[-1]["val/loss"] == pytest.approx(over_tokens(trained.model(inputs), labels).item())


def test_so_is_a_lambda_with_class_weights():
    weights = torch.tensor([1.0, 5, 9])
    task = Trainer(
        Trainer.Config(batch_size=12),
        model=mlp(),
        val_data=points(40),
        loss_fn=lambda logits, labels: F.cross_entropy(logits, labels, weights),
    )
    with pytest.raises(UsageError, match=r"weight=class_weights\[labels"):
        task.evaluate()


@pytest.mark.parametrize(
    "loss",
    [
        lambda logits, labels: F.cross_entropy(logits.flatten(1) @ logits.flatten(1).T, torch.arange(len(logits))),
        lambda logits, labels: 1 - (logits.softmax(2)[..., 0] * (labels == 0)).sum() / (1 + (labels == 0).sum()),
        lambda logits, labels: over_tokens(logits, labels.clamp(min=0)),
    ],
    ids=["contrastive", "dice", "none ignored"],
)
def test_other_losses_still_run(loss):
    assert fit(by_hand(loss), train_data=tokens(), val_data=tokens(), micro_batch_size=5).progress.step == 10


class Counting(Trainer):
    calls = 0

    def build_models(self):
        self.centre, self.best = torch.zeros(4), None
        return super().build_models()

    def compute_loss(self, batch):
        self.calls += self.model.training
        if self.model.training:
            self.centre.lerp_(batch[0].mean(0), 0.3)  # Each rank has its own.
        return F.cross_entropy(self.model(batch[0] - self.centre), batch[1]) * (1 + self.calls + (self.best or 0))

    def end_evaluation(self):
        self.best = self.progress.step / 10


def count_with_stops():
    fit(Counting, val_data=points(9), eval_every=2, output="unbroken", opt="sgd", lr=0.001)
    for _ in range(10):
        fit(Counting, val_data=points(9), eval_every=2, time_limit=0.001, opt="sgd", lr=0.001)
    fit(Counting, val_data=points(9), eval_every=2, opt="sgd", lr=0.001)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_tasks_own_numbers_and_tensors_are_resumed(ranks):
    on_ranks(ranks, count_with_stops)
    assert_same_run("run", "unbroken")


def switches():
    return torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic, torch.backends.cuda.matmul.allow_tf32


def switches_in_training_and_evaluation(task, as_set):
    torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic, torch.backends.cuda.matmul.allow_tf32 = as_set
    seen, model = {}, mlp()
    model.register_forward_hook(lambda *_: seen.update({model.training: switches()}))
    fit(task, model, val_data=points(9))
    assert switches() == as_set
    return seen[True], seen[False]


@pytest.mark.parametrize("as_set", [(False, False, False), (True, False, True), (False, True, False)])
def test_torchs_switches_are_left_alone(as_set):
    assert on_ranks(1, switches_in_training_and_evaluation, Trainer, as_set) == [(as_set, as_set)]


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_task_with_fixed_shapes_turns_autotuning_on_unless_the_script_wants_repeatable_kernels(deterministic):
    (seen,) = on_ranks(1, switches_in_training_and_evaluation, ImageClassifier, (False, deterministic, False))
    assert seen == ((not deterministic, deterministic, False), (False, True, False))


class Clamping(nn.Linear):
    def forward(self, inputs):
        self.weight.data.clamp_(-0.6, 0.6)
        return super().forward(inputs)


def clamp_in_shards():
    torch.manual_seed(0)
    fit(model=nn.Sequential(Clamping(4, 3)), shard=True, lr=0.02, sched="constant", steps=40, save_every=4)


def test_a_weight_that_a_sharded_forward_pass_changes_later_stops_the_run():
    ended = start(2, clamp_in_shards)
    assert ended.statuses == [1, 1] and "cannot change a weight in place, and one has changed a weight of" in ended.err
    assert 0 < read_summary()["last"]["step"] < 40


def test_end_evaluation_runs_in_eval_mode_under_autocast_and_moves_no_statistics():
    class Sampling(Trainer):
        def end_evaluation(self):
            outputs = [self.model(points(8)[:][0]) for _ in range(2)]
            assert torch.equal(*outputs) and outputs[0].dtype == torch.bfloat16
            self.model.eval()

    for task, output in (Sampling, "run"), (Trainer, "plain"):
        fit(task, mlp(norm=True, dropout=0.5), val_data=points(9), eval_every=2, precision="bf16", output=output)
    assert_same_run("run", "plain")


def test_a_layer_that_end_evaluation_switches_stays_so():
    class Freezing(Trainer):
        def end_evaluation(self):
            self.model[1].eval()

    fit(Freezing, mlp(norm=True), val_data=points(9), eval_every=2)
    assert last_weights()["1.num_batches_tracked"] == 2


class Busy(Trainer):
    def end_evaluation(self):
        until = time.monotonic() + 7
        while self.accelerator.is_main_process and time.monotonic() < until:
            self.model(torch.zeros(1, 4))
        self.accelerator.wait_for_everyone()


def be_busy():
    fit(Busy, val_data=points(9), steps=2, hang_timeout="4s")


def test_a_model_that_one_rank_calls_for_long_is_no_hang():
    on_ranks(2, be_busy)


class Widths(Trainer):
    def compute_loss(self, batch):
        return F.cross_entropy(self.model(batch[0].mean(1)), batch[1])

    def eval_step(self, batch):
        return {"firsts": Rows(batch[0][..., 0])}

    def compute_metrics(self, totals):
        return {"reward": sum(map(len, totals["firsts"]))}


def test_a_validation_loaders_own_batches_are_kept_and_rows_of_several_widths_are_a_list():
    val = [(torch.ones(2 + index // 5, 4), 0) for index in range(13)]
    fit(Widths, train_data=val[:5] * 5, val_data=DataLoader(val, 5))
    assert read_metrics()[-1]["val/reward"] == 5 * 2 + 5 * 3 + 3 * 4


def test_the_start_names_what_repeats_the_run(capsys):
    fit(grad_accum_steps=3)
    assert (
        "on another number of ranks, give --batch-size 12 --micro-batch-size 4; the initial weights repeat only if "
        "torch was seeded before the model was built"
    ) in capsys.readouterr().out
