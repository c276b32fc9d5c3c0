"""A plain PyTorch script's parts, passed to the constructor, give what the script's own loop gives."""

import json
import random
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from processes import command, on_ranks, start
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.optim.lr_scheduler import OneCycleLR, StepLR
from torch.utils.data import DataLoader, Subset, TensorDataset
from toys import (
    Killable,
    assert_near,
    assert_same_run,
    last_weights,
    mlp,
    points,
    read_metrics,
    read_summary,
    write_images,
)

from trainer import ImageClassifier, Trainer, UsageError

EPOCHS = 3


def sentences(count, seed):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(2, 7, (count,), generator=generator).tolist()
    tokens = [torch.randint(1, 9, (length,), generator=generator) for length in lengths]
    return [(each, int(each[0]) % 3) for each in tokens]


def pad(samples):
    tokens, labels = zip(*samples, strict=True)
    return pad_sequence(tokens, batch_first=True), torch.tensor(labels)


class Buckets:
    """Batches of one length each, so of unequal sizes."""

    def __init__(self, data, size):
        lengths = [len(tokens) for tokens, _ in data]
        groups = [[place for place, each in enumerate(lengths) if each == length] for length in sorted({*lengths})]
        self.batches = [group[start : start + size] for group in groups for start in range(0, len(group), size)]
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(self.batches, len(self.batches)))

    def __len__(self):
        return len(self.batches)


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(9, 8, padding_idx=0), nn.Linear(8, 3)

    def forward(self, tokens):
        return self.head(self.embedding(tokens).sum(1).tanh())


def script_parts(batches_in_step):
    torch.manual_seed(0)
    data = sentences(45, 0)
    loader = DataLoader(data, batch_sampler=Buckets(data, 4), collate_fn=pad)
    assert len(loader) % 2, "The last step of an epoch should lack a batch."
    model = Bag().double()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
    scheduler = OneCycleLR(optimizer, 0.05, epochs=EPOCHS, steps_per_epoch=-(-len(loader) // batches_in_step))
    loss_fn = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2.0, 0.5], dtype=torch.float64))
    return model, loader, loss_fn, optimizer, scheduler


def plain_loop(batches_in_step):
    model, loader, loss_fn, optimizer, scheduler = script_parts(batches_in_step)
    for epoch in range(EPOCHS):
        loader.batch_sampler.set_epoch(epoch)
        batches = list(loader)
        for first in range(0, len(batches), batches_in_step):
            step = batches[first : first + batches_in_step]
            optimizer.zero_grad()
            loss_fn(torch.cat([model(tokens) for tokens, _ in step]), torch.cat([y for _, y in step])).backward()
            optimizer.step()
            scheduler.step()
    return model


class KillableTrainer(Killable, Trainer):
    pass


def ported(batches_in_step, output="run", **settings):
    model, loader, loss_fn, optimizer, scheduler = script_parts(batches_in_step)
    config = Trainer.Config(output=output, epochs=EPOCHS, precision="fp64", save_every=1, report=False, **settings)
    val_data = DataLoader(sentences(20, 1), batch_size=6, collate_fn=pad)
    parts = {"loss_fn": loss_fn, "optimizer": optimizer, "scheduler": scheduler}
    KillableTrainer(config, model=model, train_data=loader, val_data=val_data, **parts).fit()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_ported_script_reaches_the_scripts_own_weights(ranks):
    ended = start(ranks, ported, ranks)
    assert ended.statuses == [0] * ranks, ended.err
    assert "warning" not in (ended.out + ended.err).lower()
    assert "each micro-batch is one of the loader's batches" in ended.out
    model = plain_loop(ranks)
    assert_near(last_weights(), model.state_dict())
    tokens, labels = pad(sentences(20, 1))
    assert read_metrics()[-1]["val/loss"] == pytest.approx(script_parts(1)[2](model(tokens), labels).item(), abs=1e-9)
    assert read_metrics()[-1]["val/top1"] == pytest.approx(5 * (model(tokens).argmax(1) == labels).sum().item())


def test_a_ported_script_that_is_killed_ends_bit_for_bit_where_an_unbroken_one_does():
    ported(1, "unbroken")
    assert start(1, ported, 1, env={"KILL_AFTER": 16}).statuses != [0]
    ported(1)
    assert_same_run("run", "unbroken")


def test_a_ported_script_goes_on_with_another_number_of_ranks():
    assert set(start(2, ported, 2, env={"KILL_AFTER": 9}).statuses) != {0}
    on_ranks(1, ported, 2)
    assert_near(last_weights(), plain_loop(2).state_dict())


def trained(task=Trainer, model=None, settings=None, **parts):
    config = task.Config(**{"output": "run", "epochs": 2, "report": False} | (settings or {}))
    trainer = task(config, model=model or mlp(), **{"train_data": DataLoader(points(), 12)} | parts)
    trainer.fit()
    return trainer


def test_an_optimizer_without_a_scheduler_keeps_its_rate_and_a_regression_loss_is_evaluated():
    inputs = points().tensors[0].double()
    data = TensorDataset(inputs, inputs[:, :3] ** 2)
    model = mlp().double()
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    for x, y in 2 * list(DataLoader(data, 20)):
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()
    trained(
        settings={"precision": "fp64"},
        train_data=DataLoader(data, 20),
        val_data=data,
        loss_fn=F.mse_loss,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.05, momentum=0.9),
    )
    assert_near(last_weights(), model.state_dict())
    assert read_metrics()[-1]["val/loss"] == pytest.approx(F.mse_loss(model(inputs), data.tensors[1]).item(), abs=1e-9)


def test_the_test_set_is_scored_once_with_the_best_weights():
    inputs, labels = points(30, seed=1).tensors
    backwards = TensorDataset(inputs, (labels + 1) % 3)  # Training makes this worse, so the first epoch is the best.
    test_data = points(31, seed=2)
    settings = {"epochs": 3, "lr": 0.05, "eval_metric": "loss"}
    for _ in range(2):
        trainer = trained(settings=settings, val_data=backwards, test_data=test_data)
    summary = read_summary()
    assert summary["best"]["step"] == 8 and summary["step"] == 24
    best = Trainer.load("run", model=mlp()).model
    loss = F.cross_entropy(best(test_data.tensors[0]), test_data.tensors[1]).item()
    assert summary["test"]["test/loss"] == pytest.approx(loss) and summary["test"]["test/samples"] == 31
    assert [row["step"] for row in read_metrics() if "test/loss" in row] == [24]
    assert_near(trainer.model.state_dict(), last_weights(), 0)


def test_a_test_set_that_is_added_to_a_finished_run_is_scored():
    trained(val_data=points(30))
    rows = read_metrics()
    trained(val_data=points(30), test_data=points(31))
    assert read_metrics()[:-1] == rows and read_metrics()[-1]["test/samples"] == 31


def scores_and_outputs():
    torch.manual_seed(0)
    data = sentences(23, 3)
    trainer = Trainer(Trainer.Config(precision="fp64", batch_size=6), model=Bag(), collate_fn=pad)
    forms = data, DataLoader(data, 5, shuffle=True), DataLoader(data, batch_sampler=Buckets(data, 3), collate_fn=pad)
    return [(trainer.evaluate(form), trainer.predict(form)) for form in forms]


def test_evaluate_and_predict_take_any_data_and_keep_the_datasets_order():
    torch.manual_seed(0)
    tokens, labels = pad(sentences(23, 3))
    logits = Bag().double()(tokens).detach()
    for results in on_ranks(2, scores_and_outputs):
        for metrics, outputs in results:
            assert metrics["eval/loss"] == pytest.approx(F.cross_entropy(logits, labels).item(), abs=1e-9)
            assert metrics["eval/samples"] == 23
            torch.testing.assert_close(outputs, logits)


def test_predict_joins_what_a_tasks_own_predict_step_gives():
    class Ragged(Trainer):
        def predict_step(self, batch):
            return {"tokens": [row[row != 0] for row in batch[0]], "label": batch[1]}

    data = sentences(9, 0)
    outputs = Ragged(Trainer.Config(batch_size=4), model=Bag(), collate_fn=pad).predict(data)
    assert [row.tolist() for row in outputs["tokens"]] == [tokens.tolist() for tokens, _ in data]
    assert outputs["label"].tolist() == [label for _, label in data]


def test_a_loaded_run_is_evaluated_by_its_loss_fn():
    loss_fn = partial(F.cross_entropy, label_smoothing=0.3)
    trained(val_data=points(30), loss_fn=loss_fn)
    with pytest.raises(UsageError, match="Give load that loss_fn= too"):
        Trainer.load("run", model=mlp()).evaluate(points(30))
    metrics = Trainer.load("run", model=mlp(), loss_fn=loss_fn).evaluate(points(30))
    assert metrics["eval/loss"] == pytest.approx(read_summary()["best"]["metrics"]["val/loss"])


def test_an_image_classifier_takes_dataloaders_a_loss_and_a_test_set():
    from torchvision.datasets import ImageFolder

    images = ImageFolder(write_images("photos", each=4))
    config = ImageClassifier.Config(output="run", model="resnet20", img_size=8, epochs=1, workers=0, report=False)
    loader = DataLoader(images, 5, shuffle=True)
    parts = {"test_data": Subset(images, range(7)), "loss_fn": nn.CrossEntropyLoss()}
    summary = ImageClassifier(config, train_data=loader, val_data=DataLoader(images, 5), **parts).fit()
    assert summary["step"] == 3 and summary["test"]["test/samples"] == 7
    loaded = ImageClassifier.load("run", loss_fn=nn.CrossEntropyLoss())
    assert loaded.evaluate(images)["eval/loss"] == pytest.approx(read_metrics()[0]["val/loss"], rel=1e-5)
    guesses = [images.classes[number] for number in loaded.predict(images).argmax(1)]
    assert [row["label"] for row in loaded.predict("photos")] == guesses


class OwnLoss(Trainer):
    def compute_loss(self, batch):
        return self.model(batch[0]).square().mean()


def other_optimizer():
    return torch.optim.SGD(mlp().parameters(), 0.1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"settings": {"batch_size": 128}}, "batches of 12 are the micro-batches.* --batch-size is 128"),
        ({"settings": {"batch_size": 36, "grad_accum_steps": 2}}, "a step of 24 samples, but --batch-size is 36"),
        ({"settings": {"micro_batch_size": 6}}, "--micro-batch-size is 6"),
        ({"task": OwnLoss, "loss_fn": F.mse_loss}, "loss_fn= would be ignored"),
        ({"loss_fn": nn.CrossEntropyLoss}, "loss_fn= is <class"),
        ({"loss_fn": nn.CrossEntropyLoss(reduction="sum")}, "must give a mean"),
        ({"loss_fn": nn.Bilinear(3, 3, 1)}, "with parameters"),
        ({"optimizer": torch.optim.AdamW}, "optimizer= is <class"),
        ({"optimizer": other_optimizer()}, "a tensor of shape .* that is in no model"),
        ({"scheduler": StepLR(other_optimizer(), 1)}, "belongs to another optimizer"),
        ({"scheduler": lambda optimizer: OneCycleLR(optimizer, 0.1, total_steps=5)}, "total_steps=5.* 16 steps"),
        ({"train_data": DataLoader(points(), 12, collate_fn=list), "collate_fn": tuple}, "collate_fn= would be ign"),
    ],
)
def test_a_part_that_cannot_be_honoured_is_refused_before_a_step_is_saved(arguments, message):
    with pytest.raises(UsageError, match=message):
        trained(**arguments)
    assert not list(Path("run").glob("checkpoints/step-*"))


def test_a_run_is_not_resumed_with_another_optimizer():
    trained(optimizer=lambda model: torch.optim.Adam(model.parameters(), 0.01))
    with pytest.raises(UsageError, match="optimizer's lr"):
        trained(optimizer=lambda model: torch.optim.Adam(model.parameters(), 0.02))


def test_a_run_is_not_resumed_with_other_class_weights():
    trained(loss_fn=nn.CrossEntropyLoss())
    with pytest.raises(UsageError, match="loss_fn's weight"):
        trained(loss_fn=nn.CrossEntropyLoss(torch.tensor([1.0, 1, 9])))


TASK = """
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils.data import DataLoader
from test_porting import Bag, Buckets, pad, sentences
from trainer import Trainer

class Task(Trainer):
    def build_models(self):
        return {"model": Bag()}

    def build_loaders(self):
        data = sentences(60, 0)
        train = self.loader(data, batch_sampler=Buckets(data, 6), collate_fn=pad)
        return {"train": train}, {"val": self.loader(DataLoader(data, 6, collate_fn=pad))}

    def build_schedulers(self):
        return {"model": OneCycleLR(self.optimizers["model"], 0.01, total_steps=self.progress.phase_length)}
"""


def test_check_and_bench_take_a_task_with_a_batch_sampler_and_a_scheduler():
    Path("task.py").write_text(TASK)
    ended = command("check", "task.py:Task")
    assert ended.statuses == [0], ended.out + ended.err
    ended = command("bench", "task.py:Task", "--epochs", 1, "--steps", 30, "--json")
    assert ended.statuses == [0], ended.err
    (row,) = json.loads(ended.out)
    assert row["micro_batch_size"] == 6


class ReadyBatches:
    """Each item is a batch, and the last is shorter."""

    def __init__(self, samples):
        self.batches = list(zip(*(each.split(8) for each in samples.tensors), strict=True))

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


class ReadyStream(torch.utils.data.IterableDataset):
    def __init__(self, samples):
        self.batches = ReadyBatches(samples).batches

    def __iter__(self):
        return iter(self.batches)


def without_batch_size(kind, samples):
    if kind == "indexed by lists":
        lists = torch.utils.data.BatchSampler(torch.utils.data.SequentialSampler(samples), 8, drop_last=False)
        return DataLoader(samples, batch_size=None, sampler=lists)
    return DataLoader({"items": ReadyBatches, "stream": ReadyStream}[kind](samples), batch_size=None)


def train_on_ready_batches(kind):
    config = Trainer.Config(output="run", steps=3, grad_accum_steps=2, precision="fp64", opt="momentum", lr=0.1)
    config.sched = "constant"
    data = {
        "train_data": without_batch_size(kind, points(16)),
        "val_data": without_batch_size(kind, points(21, seed=1)),
    }
    Trainer(config, model=mlp(), **data).fit()


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("kind", ["items", "stream", "indexed by lists"])
def test_a_loader_without_a_batch_size_gives_its_items_as_micro_batches(kind, ranks):
    on_ranks(ranks, train_on_ready_batches, kind)
    model = mlp().double()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(model(points(16).tensors[0].double()), points(16).tensors[1]).backward()
        optimizer.step()
    assert_near(last_weights(), model.state_dict())
    inputs, labels = points(21, seed=1).tensors
    logged = read_metrics()[-1]
    assert logged["val/samples"] == 21
    assert logged["val/loss"] == pytest.approx(F.cross_entropy(model(inputs.double()), labels).item(), abs=1e-12)
