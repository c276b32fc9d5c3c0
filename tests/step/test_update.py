"""A step is the step of a plain PyTorch loop on the unsplit batch."""

import math

import pytest
import timm.optim
import torch
import torch.nn.functional as F
from processes import on_ranks
from torch import nn
from torch.utils.data import TensorDataset
from toys import Recorded, assert_near, fit, last_weights, mlp, points, read_metrics

from trainer import ImageClassifier, Loss, Trainer, UsageError

PLAIN_SGD = {"opt": "momentum", "momentum": 0, "lr": 0.5, "sched": "constant", "precision": "fp64"}


def plain_sgd(model, loss_fn, steps):
    """Full-batch gradient descent, for which the order of samples does not matter."""
    model.double()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = loss_fn(model)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return model.state_dict(), losses


@pytest.mark.parametrize("opt", ["sgd", "adamw"])
@pytest.mark.parametrize("accumulation", [1, 5])
def test_ten_steps_equal_a_plain_loop(opt, accumulation):
    data = Recorded(points(50))
    settings = {"weight_decay": 0.1, "clip_grad": 0.3, "smoothing": 0.1, "warmup_steps": 2, "log_every": 1}
    fit(train_data=data, opt=opt, precision="fp64", grad_accum_steps=accumulation, **settings)

    model = mlp().double()
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups) if opt == "adamw" else torch.optim.SGD(groups, momentum=0.9, nesterov=True)
    asked = data.asked_in_training()
    assert len(asked) == 120 + 12  # The last step is taken again, for the checkpoint's witness.
    for step, logged in zip(range(10), read_metrics(), strict=True):
        lr = 0.05 * (step / 2 if step < 2 else (1 + math.cos(math.pi * (step - 2) / 8)) / 2)
        for group in optimizer.param_groups:
            group["lr"] = lr
        inputs, labels = data.dataset[asked[12 * step : 12 * step + 12]]
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs.double()), labels, label_smoothing=0.1)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        expected = {"train/loss": loss.item(), "train/grad_norm": norm.item(), "train/lr": lr, "train/skipped": 0}
        expected["train/loss_max"] = loss.item()
        assert logged == pytest.approx({"step": step + 1, "epoch": (step + 1) / 4, **expected}, abs=1e-12)
    assert_near(last_weights(), model.state_dict(), 1e-12)


def test_an_epoch_visits_each_sample_once_and_the_next_is_shuffled_anew():
    data = Recorded(points(50))
    fit(train_data=data, steps=None, epochs=2)
    first, second = data.asked_in_training()[:48], data.asked_in_training()[48:96]
    assert len(set(first)) == len(set(second)) == len(second) == 48
    assert first != second and set(first) != set(second)


def train_whole_batch(task, data, model=None, **settings):
    fit(task, model, data, batch_size=len(data), steps=3, log_every=1, **PLAIN_SGD | settings)


def test_a_batch_of_256_on_3_ranks_gives_the_gradient_of_the_whole_batch():
    data = points(256)
    on_ranks(3, train_whole_batch, Trainer, data)
    weights, losses = plain_sgd(mlp(), lambda model: F.cross_entropy(model(data[:][0].double()), data[:][1]), 3)
    assert_near(last_weights(), weights, 1e-12)
    assert [row["train/loss"] for row in read_metrics()] == pytest.approx(losses, abs=1e-12)


CLASS_WEIGHTS = torch.tensor([0.1, 1.0, 7.0], dtype=torch.float64)


class ClassWeighted(Trainer):
    def compute_loss(self, batch):
        inputs, labels = batch
        loss = F.cross_entropy(self.model(inputs), labels, weight=CLASS_WEIGHTS)
        return Loss(loss, {"twice": 2 * loss}, weight=CLASS_WEIGHTS[labels].sum())


@pytest.mark.parametrize("ranks", [1, 2])
def test_class_weights_with_accumulation_give_the_unsplit_gradient(ranks):
    inputs, labels = points(20)[:]
    on_ranks(ranks, train_whole_batch, ClassWeighted, points(20), micro_batch_size=3)
    weights, losses = plain_sgd(mlp(), lambda model: F.cross_entropy(model(inputs.double()), labels, CLASS_WEIGHTS), 3)
    assert_near(last_weights(), weights, 1e-12)
    assert [row["train/twice"] / 2 for row in read_metrics()] == pytest.approx(losses, abs=1e-12)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(5, 3)

    def forward(self, tokens):
        return self.embedding(tokens).movedim(-1, 1)


@pytest.mark.parametrize("ranks", [1, 3])
def test_padded_tokens_and_wholly_ignored_micro_batches_give_the_unsplit_gradient(ranks):
    tokens = torch.arange(48).view(8, 6) % 5
    lengths = torch.tensor([6, 0, 1, 0, 3, 0, 5, 0])
    labels = (tokens % 3).masked_fill(torch.arange(6) >= lengths[:, None], -100)
    on_ranks(
        ranks, train_whole_batch, Trainer, TensorDataset(tokens, labels), Tagger(), micro_batch_size=1, smoothing=0.1
    )
    weights, losses = plain_sgd(Tagger(), lambda model: F.cross_entropy(model(tokens), labels, label_smoothing=0.1), 3)
    assert_near(last_weights(), weights, 1e-12)
    assert [row["train/loss"] for row in read_metrics()] == pytest.approx(losses, abs=1e-12)


def test_a_training_set_smaller_than_a_batch_names_both_sizes():
    with pytest.raises(UsageError, match=r"has 10 samples.* batch of 256"):
        fit(train_data=points(10), batch_size=256)


def test_a_micro_batch_of_one_at_batchnorm_names_the_micro_batch_size():
    with pytest.raises(UsageError, match=r"BatchNorm.*size 1.*--micro-batch-size"):
        fit(model=mlp(norm=True), batch_size=5, micro_batch_size=2)


class Greedy(Trainer):
    def compute_loss(self, batch):
        return torch.empty(2**60, dtype=torch.uint8)


def test_running_out_of_memory_names_the_micro_batch_size():
    with pytest.raises(UsageError, match=r"Out of memory on a micro-batch of 12 .*--micro-batch-size"):
        fit(Greedy)


class Flattening(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.head = nn.Conv2d(3, 4, 3), nn.Linear(16, 3)

    def forward(self, images):
        return self.head(self.convolution(images).flatten(1))


def usable_optimizers():
    infos = map(timm.optim.get_optimizer_info, timm.optim.list_optimizers())
    names = [info.name for info in infos if not isinstance(info.opt_class, str) and not info.second_order]
    return sorted({*names, "lookahead_adamw"})


@pytest.mark.parametrize("opt", usable_optimizers())
def test_every_timm_optimizer_steps_with_channels_last(opt):
    model = Flattening()
    before = model.convolution.weight.detach().clone()
    data = TensorDataset(torch.randn(12, 3, 4, 4), torch.arange(12) % 3)
    with torch.compiler.set_stance("force_eager"):  # Kron would compile itself, for a minute.
        fit(ImageClassifier, model, data, opt=opt, lr=0.01, weight_decay=0.01, steps=3, channels_last=True)
    assert last_weights()["convolution.weight"].ne(before).any()
    assert read_metrics()[-1]["train/skipped"] == 0


@pytest.mark.parametrize(("opt", "message"), [("adahessian", "second derivatives"), ("adamv", "Did you mean adam")])
def test_an_optimizer_that_cannot_work_is_refused(opt, message):
    with pytest.raises(UsageError, match=message):
        fit(opt=opt)


class DtypeProbe(Trainer):
    def compute_loss(self, batch):
        self.seen = self.model(batch[0]).dtype
        return super().compute_loss(batch)


def test_trainers_in_one_process_each_keep_their_own_precision():
    names = {"bf16": torch.bfloat16, "fp32": torch.float32, "fp16": torch.float16, "fp64": torch.float64}
    config = {name: DtypeProbe.Config(precision=name, steps=1, batch_size=8) for name in names}
    trainers = {name: DtypeProbe(config[name], model=mlp(), train_data=points()) for name in names}
    for name, trainer in trainers.items():
        trainer.fit()
        assert trainer.seen == names[name]


def seen_dtype(precision):
    return fit(DtypeProbe, precision=precision, steps=1).seen


@pytest.mark.parametrize(
    ("asked", "dtype"), [(None, torch.bfloat16), ("auto", torch.bfloat16), ("fp32", torch.float32)]
)
def test_the_launchers_precision_is_really_used_unless_a_flag_names_another(asked, dtype):
    assert on_ranks(2, seen_dtype, asked, env={"ACCELERATE_MIXED_PRECISION": "bf16"}) == [dtype, dtype]
