"""Samplers choose the same batches on any number of ranks and after a resume, and their samples are counted truly."""

import os
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from processes import on_ranks
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    Sampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    get_worker_info,
)
from toys import assert_near, assert_same_run, copy_as_if_killed, last_weights, mlp, points, read_metrics

from trainer import Trainer, UsageError
from trainer.reporting.history import read_lines

LABELS = points(50).tensors[1].tolist()


class Numbered(Dataset):
    def __init__(self):
        self.points = points(50)

    def __len__(self):
        return 50

    def __getitem__(self, index):
        return *self.points[index], index


class Watched(Trainer):
    """Notes the samples of each of this rank's micro-batches."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.seen = []

    def compute_loss(self, batch):
        if self.model.training:
            self.seen.append(batch[2].tolist())
        return super().compute_loss(batch[:2])


class PByK(Sampler):
    """Two classes with three samples each, drawn from the global generators."""

    def __iter__(self):
        for _ in range(6):
            members = [np.flatnonzero(np.array(LABELS) == label) for label in random.sample(range(3), 2)]
            yield [index for each in members for index in np.random.choice(each, 3, replace=False)]


class Ragged:
    """It keeps its order from one epoch to the next, has a generator of its own, and its epochs differ in length."""

    def __init__(self):
        self.order, self.generator = list(range(50)), np.random.default_rng()

    def __iter__(self):
        self.generator.shuffle(self.order)
        cuts = np.sort(self.generator.choice(range(1, 50), self.generator.integers(5, 10), replace=False))
        return iter(np.split(np.array(self.order), cuts))


LOADERS = {
    "shuffled": lambda: DataLoader(Numbered(), 8, shuffle=True),
    "weighted": lambda: DataLoader(Numbered(), 8, sampler=WeightedRandomSampler(LABELS, 40)),
    "P×K": lambda: DataLoader(Numbered(), batch_sampler=PByK()),
    "ragged": lambda: DataLoader(Numbered(), batch_sampler=Ragged()),
    "distributed": lambda: DataLoader(Numbered(), 8, sampler=own_share()),
}


def own_share():
    return DistributedSampler(Numbered(), int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0)))


def train(loader, output="run", task=Watched, val_data=None, **settings):
    defaults = {"steps": 14, "lr": 0.05, "precision": "fp64", "report": False, "save_every": 5, "keep": 0}
    config = task.Config(output=output, **defaults | settings)
    loader = LOADERS[loader]() if isinstance(loader, str) else loader
    trainer = task(config, model=mlp(dropout=0.2), train_data=loader, val_data=val_data)
    trainer.fit()
    return trainer.seen


@pytest.mark.parametrize("kind", LOADERS)
def test_each_kind_of_sampler_resumes_bit_for_bit(kind):
    train(kind, grad_accum_steps=2)
    copy_as_if_killed("run", "resumed", 10)
    assert 0 < len(train(kind, "resumed", grad_accum_steps=2)) <= 8
    assert_same_run("run", "resumed")


def test_a_distributed_sampler_makes_the_same_run_on_two_ranks():
    on_ranks(2, train, "distributed", "pair")
    train("distributed", grad_accum_steps=2)
    assert_near(last_weights("pair"), last_weights())


@pytest.mark.parametrize("kind", ["shuffled", "distributed"])
def test_each_epoch_has_every_sample_once_in_an_order_of_its_own(kind):
    seen = train(kind)
    first, second = (sum(seen[start : start + 7], []) for start in (0, 7))  # noqa: RUF017
    assert sorted(first) == sorted(second) == list(range(50)) and first != second


def test_a_batch_samplers_batches_are_the_micro_batches():
    for batch in train("P×K", grad_accum_steps=3):
        assert sorted(Counter(LABELS[index] for index in batch).values()) == [3, 3]


def test_weights_of_zero_are_never_drawn_and_the_seed_changes_the_draws():
    seen = train("weighted")
    assert {LABELS[index] for batch in seen for index in batch} == {1, 2}
    assert seen != train("weighted", "other", seed=1)


def test_a_plain_sampler_fills_global_batches():
    class Task(Watched):
        def build_loaders(self):
            return {"train": self.loader(Numbered(), sampler=range(49, 0, -2))}, {}

    seen = train(None, task=Task, batch_size=6, micro_batch_size=3, steps=5)
    assert sorted(seen[:2], reverse=True) == [[49, 47, 45], [43, 41, 39]] and seen[8:] == seen[:2]


def test_the_logged_loss_weighs_each_sample_once():
    class Task(Watched):
        def compute_loss(self, batch):
            return self.model(batch[0]).mean(), {"index": batch[2].double().mean()}

    loader = DataLoader(Numbered(), batch_sampler=[[0], [1, 2, 3, 4, 5], [6, 9]])
    train(loader, task=Task, grad_accum_steps=2, steps=2, log_every=1)
    assert [row["train/index"] for row in read_metrics()] == pytest.approx([2.5, 7.5])
    assert all(row["speed/samples_per_second"] > 0 for row in read_lines(Path("run/timings.jsonl")))


def test_a_validation_sampler_chooses_the_samples_and_may_not_repeat_one():
    train("shuffled", val_data=DataLoader(Numbered(), 4, sampler=SubsetRandomSampler(range(5, 16)), drop_last=True))
    assert read_metrics()[-1]["val/samples"] == 11
    with pytest.raises(UsageError, match="draws some samples more than once"):
        train("shuffled", "other", val_data=LOADERS["weighted"]())


class InWorkers(Numbered):
    mark = None

    def __getitem__(self, index):
        return *self.points[index], self.mark + get_worker_info().num_workers


def mark(worker):
    get_worker_info().dataset.mark = 100


def test_a_dataloaders_workers_and_their_init_function_are_used():
    assert train(DataLoader(InWorkers(), 5, num_workers=2, worker_init_fn=mark), steps=3) == 3 * [5 * [102]]


def test_a_sampler_that_shares_out_the_data_itself_is_refused_with_the_remedy():
    class Shard(DistributedSampler):
        pass

    with pytest.raises(UsageError, match="num_replicas=1 and rank=0"):
        train(DataLoader(Numbered(), 8, sampler=Shard(Numbered(), 2, 0)))


def test_a_run_is_not_resumed_with_another_sampler():
    train("shuffled")
    with pytest.raises(UsageError, match="train sampler"):
        train("weighted")


def test_changing_a_sampler_during_the_run_stops_it():
    class Task(Watched):
        def end_epoch(self):
            self.train_data.sampler.weights = torch.ones(50)

    with pytest.raises(UsageError, match="sampler's weights has been changed during the run"):
        train("weighted", task=Task)
