"""The three promises, for each way that ranks work together and each kind of source.

A run is the same on 1, 2 and 3 ranks, resumes bit for bit, and evaluates exactly. A new Parallel or Source gets a line
in one of the two tables here, and its own tests hold only what is particular to it.
"""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from accelerate import PartialState
from processes import on_ranks
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from toys import assert_near, assert_same_run, copy_as_if_killed, last_checkpoint, mlp, points, read_metrics

from trainer import Trainer
from trainer.data.shards import Shards, checksum_of
from trainer.fit.runtime import runtime_of
from trainer.run.tensors import load_nested

TRAIN, VAL = points(60), points(37, seed=1)
# Three ranks get unequal shares of the micro-batches of 4, 4, 3 and 3 samples, and of an evaluation's 8 batches.
SETTINGS = {"batch_size": 14, "micro_batch_size": 4, "validation_batch_size": 5, "precision": "fp64"}
SETTINGS |= {"lr": 0.05, "opt_kwargs": {"eps": 1e-3}, "clip_grad": 0.5, "model_ema": True, "model_ema_decay": 0.8}
# The stop is in the middle of the second epoch, of the logged means, and of the time between two evaluations.
SETTINGS |= {"steps": 10, "save_every": 7, "log_every": 4, "eval_every": 5, "keep": 0, "report": False}
STOP = 7


def augmented(inputs, label):
    return inputs + (torch.randn(4) + random.random() + np.random.rand()) / 10, label


class Augmented:
    def __len__(self):
        return len(TRAIN)

    def __getitem__(self, index):
        return augmented(*TRAIN[index])


def indexed(folder):
    return Augmented(), VAL


class Ragged:
    """It keeps its order from one epoch to the next. Its 18 batches leave the last step of an epoch half empty."""

    def __init__(self):
        self.order = list(range(len(TRAIN)))

    def __iter__(self):
        random.shuffle(self.order)
        return iter(np.array_split(self.order, 18))


def sampled(folder):
    return DataLoader(Augmented(), batch_sampler=Ragged()), DataLoader(VAL, batch_sampler=Buckets())


class Buckets:
    def __iter__(self):
        return (list(range(first, len(VAL), 8)) for first in range(8))


class InShards:
    def __init__(self, folder, split, transform):
        files = sorted(folder.glob(f"{split}-*.npy"))
        counts = np.array([len(np.load(file)) for file in files])
        sizes = np.array([file.stat().st_size for file in files])
        checksums = np.array([list(checksum_of(file)) for file in files], np.uint8)
        names = [file.name for file in files]
        self.shards = Shards(str(folder), names, counts, sizes, checksums, range(counts.sum()), True, None)
        self.transform = transform

    def __len__(self):
        return len(self.shards)

    def __getitem__(self, index):
        (number,), (place,) = self.shards.locate([index])
        row = torch.from_numpy(self.shards.read(number, np.load)[place])
        return self.transform(row[:4], row[4].long())


def write_shards(folder):
    for split, (inputs, labels) in ("train", TRAIN.tensors), ("val", VAL.tensors):
        for number, rows in enumerate(torch.column_stack([inputs, labels]).split(7)):
            np.save(folder / f"{split}-{number}.npy", rows.numpy())


def lanes(folder):
    return InShards(folder, "train", augmented), InShards(folder, "val", lambda *sample: sample)


class Whole(IterableDataset):
    def __iter__(self):
        return (VAL[index] for index in range(len(VAL)))


class ByWorker(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        indices = list(range(info.id, len(TRAIN), info.num_workers) if info else range(len(TRAIN)))
        random.shuffle(indices)
        return (augmented(*TRAIN[index]) for index in indices)


def iterated(folder):
    return ByWorker(), Whole()


SOURCES = {"Indexed": indexed, "Sampled": sampled, "Lanes": lanes, "Iterated": iterated}
PARALLELS = {"Parallel": {}, "Replicated": {}, "Tree": {"bitwise": True}, "Sharded": {"shard": True}}
ON_RANKS = {1: ["Parallel", "Tree"], 2: ["Replicated", "Tree", "Sharded"], 3: ["Replicated", "Tree", "Sharded"]}
CASES = [(parallel, ranks) for ranks, parallels in ON_RANKS.items() for parallel in parallels]


def train(source, parallel, run, **settings):
    train_data, val_data = SOURCES[source](run.parent)
    settings |= SETTINGS | PARALLELS[parallel]
    if source == "Sampled":  # The batch sampler decides the sizes.
        settings |= {"batch_size": 16, "validation_batch_size": None}
    config = Trainer.Config(output=str(run), **settings)
    trainer = Trainer(config, model=mlp(norm=True, dropout=0.2), train_data=train_data, val_data=val_data)
    trainer.fit()
    assert type(runtime_of(trainer).parallel).__name__ == parallel
    assert {type(loader.source).__name__ for loader in trainer.loaders.values()} == {source}
    return trainer


def resume(source, parallel, origin, run, **settings):
    with PartialState().main_process_first():
        if not run.exists():
            copy_as_if_killed(origin, run, STOP)
    train(source, parallel, run, **settings)
    assert not PartialState().is_main_process or f"resumed at step {STOP}" in (run / "log.txt").read_text()


def make_runs(source, folder, ranks):
    """Returns this rank's predictions for each Parallel."""
    predictions = {}
    for parallel in ON_RANKS[ranks]:
        run = folder / f"{parallel} on {ranks}"
        trainer = train(source, parallel, run)
        predictions[parallel] = trainer.predict(trainer.val_data)
        resume(source, parallel, run, folder / f"{run.name} resumed", workers=2 if ranks == 1 else 0)
        if ranks == 3:
            resume(source, parallel, folder / f"{parallel} on 2", folder / f"{parallel} on 2 and then 3")
    return predictions


@pytest.fixture(scope="module", params=SOURCES)
def runs(request, tmp_path_factory):
    """The folder of all the runs on one source, and by the number of ranks, what `make_runs` gave on each."""
    folder = tmp_path_factory.mktemp(request.param)
    write_shards(folder)
    return folder, {ranks: on_ranks(ranks, make_runs, request.param, folder, ranks) for ranks in ON_RANKS}


def weights(run, name="model"):
    return load_nested(last_checkpoint(run) / f"{name}.safetensors")


def assert_same_up_to_rounding(run, expected):
    for name in "model", "model_ema":
        assert_near(weights(run, name), weights(expected, name))
    for row, expected_row in zip(read_metrics(run), read_metrics(expected), strict=True):
        assert row == pytest.approx(expected_row, abs=1e-9)


@pytest.mark.parametrize("ranks", ["2", "3", "2 and then 3"])
@pytest.mark.parametrize("parallel", ON_RANKS[3])
def test_a_run_is_the_same_on_any_number_of_ranks(runs, parallel, ranks):
    folder, _ = runs
    assert_same_up_to_rounding(folder / f"{parallel} on {ranks}", folder / "Parallel on 1")
    if parallel == "Tree":
        assert_same_run(folder / f"Tree on {ranks}", folder / "Tree on 1")


@pytest.mark.parametrize(("parallel", "ranks"), CASES)
def test_a_run_resumes_bit_for_bit(runs, parallel, ranks):
    folder, _ = runs
    assert_same_run(folder / f"{parallel} on {ranks} resumed", folder / f"{parallel} on {ranks}")


def plain_outputs(state):
    model = mlp(norm=True).double().eval()
    model.load_state_dict(state)
    return model(VAL.tensors[0].double()).detach()


@pytest.mark.parametrize(("parallel", "ranks"), CASES)
def test_an_evaluation_gives_what_a_plain_computation_gives_with_the_saved_weights(runs, parallel, ranks):
    folder, predictions = runs
    run, labels = folder / f"{parallel} on {ranks}", VAL.tensors[1]
    logged = read_metrics(run)[-1]
    for suffix in "", "_ema":
        outputs = plain_outputs(weights(run, f"model{suffix}"))
        assert logged[f"val{suffix}/samples"] == len(VAL)
        assert logged[f"val{suffix}/loss"] == pytest.approx(F.cross_entropy(outputs, labels).item(), abs=1e-12)
        assert logged[f"val{suffix}/top1"] == pytest.approx(100 * (outputs.argmax(1) == labels).double().mean().item())
    for of_rank in predictions[ranks]:
        torch.testing.assert_close(of_rank[parallel], plain_outputs(weights(run)), rtol=0, atol=1e-12)
