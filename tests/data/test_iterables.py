"""Iterables as users write them: each keeps the promises, or start-up says which it loses."""

import os
import random
import re
from collections import Counter
from itertools import count, islice, pairwise
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import webdataset
from PIL import Image
from processes import ROOT, on_ranks, start
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from toys import (
    Killable,
    assert_near,
    assert_same_run,
    copy_as_if_killed,
    fit,
    last_checkpoint,
    last_weights,
    mlp,
    points,
    read_metrics,
)

from trainer import ImageClassifier, Trainer, TransformersTrainer, UsageError

POINTS = points(100)


class Plain(IterableDataset):
    def __init__(self, size=100):
        self.size = size

    def __iter__(self):
        return (POINTS[index] for index in range(self.size))


class ByWorker(IterableDataset):
    """PyTorch's own pattern, with a shuffle by the global generator and noise for each sample."""

    files = range(100)

    def __iter__(self):
        info = get_worker_info()
        indices = list(info.dataset.files)[info.id :: info.num_workers] if info else list(self.files)
        random.shuffle(indices)
        for index in indices:
            yield POINTS[index][0] + torch.randn(4) / 10, POINTS[index][1]


class WithOwnGenerator(IterableDataset):
    """Every worker shuffles all the files alike, and then takes its own."""

    def __init__(self):
        self.random = np.random.default_rng()

    def __iter__(self):
        info = get_worker_info()
        indices = self.random.permutation(100)
        return (POINTS[index] for index in (indices[info.id :: info.num_workers] if info else indices))


class Stateful:
    reads = 0

    def __init__(self):
        self.place = 0

    def __iter__(self):
        while self.place < 100:
            self.place += 1
            Stateful.reads += 1
            yield POINTS[self.place - 1]

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class ByRank(IterableDataset):
    def __iter__(self):
        rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        bounds = [0, *[90, 100][: ranks - 1], 100]  # Of three ranks, the last gets nothing.
        return (POINTS[index] for index in range(bounds[rank], bounds[rank + 1]))


class Unseeded(IterableDataset):
    def __iter__(self):
        return (POINTS[index] for index in np.random.default_rng().permutation(100))


def hugging_face(shards=8):
    table = datasets.Dataset.from_dict({"x": POINTS.tensors[0].tolist(), "y": POINTS.tensors[1].tolist()})
    return table.to_iterable_dataset(num_shards=shards)


def as_tensors(samples):
    if isinstance(samples[0], dict):
        return torch.tensor([each["x"] for each in samples]), torch.tensor([each["y"] for each in samples])
    return torch.utils.data.default_collate(samples)


STREAMS = {
    "plain": (Plain, "whole", "replay"),
    "own generator": (WithOwnGenerator, "in 4 lanes, by its use of get_worker_info", "replay"),
    "stateful": (Stateful, "whole", "its state_dict"),
    "datasets": (hugging_face, "in 4 lanes, by its shard method", "its state_dict"),
    "datasets with a buffer": (lambda: hugging_face().shuffle(seed=0, buffer_size=10), "", "replay"),
    "datasets in one shard": (lambda: hugging_face(1), "whole", "its state_dict"),
    "generator": (lambda: (POINTS[index % 100] for index in count()), "whole", "replay"),
}


class Task(Killable, Trainer):
    pass


def train(stream, output="run", val=None, **settings):
    options = {"steps": 20, "batch_size": 14, "micro_batch_size": 4, "save_every": 3, "log_every": 1, "lr": 0.05}
    config = Task.Config(output=output, report=False, **options | settings)
    data = {"train_data": STREAMS[stream][0]() if isinstance(stream, str) else stream(), "val_data": val and val()}
    return Task(config, model=mlp(norm=True, dropout=0.1), collate_fn=as_tensors, **data).fit()


def resume_on_two_ranks(stream):
    copy_as_if_killed("unbroken", "run", 15)
    ended = start(2, train, stream, bitwise=True, workers=2)
    assert ended.statuses == [0, 0] and "resumed at step 15" in ended.out and "other samples" not in ended.err, (
        ended.err
    )


@pytest.mark.parametrize("stream", STREAMS)
def test_a_stream_says_how_it_is_read_and_resumes_bit_for_bit_with_other_ranks_and_workers(stream, capsys):
    _, how, resuming = STREAMS[stream]
    train(stream, "unbroken", bitwise=True, keep=0)
    out = capsys.readouterr().out
    assert f"train is read {how}" in out and f"resumed by {resuming}" in out
    assert ("warning" in out) == (stream == "generator")
    resume_on_two_ranks(stream)
    if stream == "datasets":  # After loading a state, the library writes the same position in other words.
        for run in "unbroken", "run":
            (last_checkpoint(run) / "loop.streams.safetensors").unlink()
    assert_same_run("unbroken", "run")


def test_it_is_the_run_of_a_plain_loop_over_the_data_loader():
    model = mlp().double()
    optimizer = torch.optim.AdamW(model.parameters(), 0.05, weight_decay=0)
    for inputs, labels in islice(DataLoader(Plain(), 10), 10):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs.double()), labels).backward()
        optimizer.step()
    config = Trainer.Config(output="run", steps=10, lr=0.05, sched="constant", precision="fp64", grad_accum_steps=2)
    Trainer(config, model=mlp(), train_data=DataLoader(Plain(), 5, num_workers=2)).fit()
    assert_near(last_weights(), model.state_dict())


@pytest.mark.parametrize("stream", ["own generator", "datasets", "datasets with a buffer"])
def test_the_lanes_together_give_each_sample_once_in_a_pass(stream):
    class Counting(Trainer):
        def compute_loss(self, batch):
            self.state.setdefault("seen", Counter()).update(batch[0][:, 0].tolist())
            return super().compute_loss(batch)

    data = STREAMS[stream][0]() if stream == "own generator" else hugging_face(10)
    data = data.shuffle(seed=0, buffer_size=10) if "buffer" in stream else data
    config = Trainer.Config(output="run", steps=10, batch_size=10, micro_batch_size=5, report=False)
    (task := Counting(config, model=mlp(), train_data=data, collate_fn=as_tensors)).fit()
    assert task.state["seen"] == Counter(POINTS.tensors[0][:, 0].tolist())


class Wrapper(IterableDataset):
    def __init__(self, stream):
        self.stream = stream

    def __iter__(self):
        yield from self.stream


def uneven(*bounds):
    rows = hugging_face(1)
    parts = [datasets.Dataset.from_list(list(rows)[a:b]).to_iterable_dataset() for a, b in pairwise(bounds)]
    return datasets.concatenate_datasets(parts)


@pytest.mark.parametrize(
    "stream",
    [
        lambda: hugging_face(4).skip(20),
        lambda: hugging_face(4).shuffle(seed=0, buffer_size=30).skip(20),
        lambda: Wrapper(hugging_face(4).skip(20)),
        lambda: hugging_face(4).filter(lambda row, index: index < 80, with_indices=True),
        lambda: datasets.interleave_datasets([uneven(0, 45, 50), uneven(50, 55, 100)]),
    ],
    ids=["skip", "shuffle and skip", "wrapped", "by index", "interleaved"],
)
def test_every_pass_has_the_samples_that_plain_iteration_gives_and_no_others(stream):
    seen = set()

    class Counting(Trainer):
        def train_step(self, batches):
            seen.update(each for batch in batches for each in batch[0][:, 0].tolist())
            super().train_step(batches)

    config = Trainer.Config(output="run", steps=24, batch_size=10, micro_batch_size=5, report=False)
    Counting(config, model=mlp(), train_data=stream(), collate_fn=as_tensors).fit()
    plain = set(torch.tensor([row["x"][0] for row in stream()]).tolist())
    assert len(plain) >= 80 and plain <= seen and len(seen - plain) <= (len(plain) == 99)


def write_shards(count):
    for shard in range(count):
        with webdataset.TarWriter(f"train-{shard:03d}.tar") as writer:
            for index in range(shard, 100, count):
                writer.write({"__key__": str(index), "npy": POINTS[index][0].numpy(), "cls": int(POINTS[index][1])})


def the_manuals_webdataset():
    variables = {"webdataset": webdataset}
    code = re.findall(r"```python\n(.*?)```", (ROOT / "docs/large-data.md").read_text(), re.DOTALL)[-1]
    exec(code.replace("099", f"{len(list(Path().glob('*.tar'))) - 1:03d}"), variables)
    return variables["train_data"]


def without_a_node_splitter():
    return webdataset.WebDataset("train-000.tar", shardshuffle=False).decode().to_tuple("npy", "cls")


@pytest.mark.parametrize(("shards", "how"), [(10, "in 4 lanes"), (1, "whole")])
def test_the_manuals_webdataset_keeps_the_promises(shards, how, capsys):
    write_shards(shards)
    train(the_manuals_webdataset, "unbroken", bitwise=True, keep=0)
    assert f"train is read {how}" in (out := capsys.readouterr().out) and "warning" not in out
    resume_on_two_ranks(the_manuals_webdataset)
    assert_same_run("unbroken", "run")


def test_webdatasets_own_loader_and_its_refusal_of_ranks_are_explained():
    write_shards(1)
    assert "Give it nodesplitter=None" in start(2, train, without_a_node_splitter).err
    with pytest.raises(UsageError, match="WebLoader holds a DataLoader"):
        train(lambda: webdataset.WebLoader(without_a_node_splitter(), batch_size=4))


def test_a_stream_of_datasets_that_is_shuffled_without_a_seed_says_so_and_resumes():
    ended = start(1, train, unseeded_stream, env={"KILL_AFTER": 10})
    assert "Give its shuffling a seed" in ended.out
    assert on_ranks(2, train, unseeded_stream)[0]["step"] == 20


def unseeded_stream():
    return hugging_face().shuffle(buffer_size=10)


def test_a_language_model_trains_on_a_stream_of_text():
    from transformers import GPT2Config, GPT2LMHeadModel

    texts = datasets.Dataset.from_dict({"text": ["abcdefgh", "hgfedcba"] * 8}).to_iterable_dataset(num_shards=2)
    tokens = texts.map(lambda row: {key: [ord(each) - 97 for each in row["text"]] for key in ("input_ids", "labels")})
    model = GPT2LMHeadModel(GPT2Config(vocab_size=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0))
    config = TransformersTrainer.Config(output="run", steps=60, batch_size=4, micro_batch_size=2, lr=0.02)
    metrics = TransformersTrainer(config, model=model, train_data=tokens, val_data=tokens).fit()["best"]["metrics"]
    assert metrics["val/samples"] == 16 and metrics["val/perplexity"] < 2


def test_an_exact_state_spares_the_replay():
    start(1, train, "stateful", steps=200, save_every=50, log_every=50, env={"KILL_AFTER": 199})
    Stateful.reads = 0
    train("stateful", steps=200, save_every=50, log_every=50)
    assert 50 * 14 < Stateful.reads < 50 * 14 + 400


def test_a_stream_that_has_changed_is_refused_or_warned_of():
    start(1, train, Plain, env={"KILL_AFTER": 10})
    with pytest.raises(UsageError, match="the data's train stream was"):
        train(lambda: Plain(50))
    assert "gives other samples for step 9" in start(1, train_on_80).err


def train_on_80():
    train(lambda: Plain(80))


def test_start_up_says_which_promise_is_lost():
    assert "resuming is not exact" in start(2, train, Unseeded, "unseeded").out
    ended = start(2, train, ByRank, env={"KILL_AFTER": 10})
    assert "another number of ranks makes another run" in ended.out
    assert "the data's train stream was" in start(1, train, ByRank).err
    on_ranks(2, train, ByRank)
    on_ranks(2, train, ByRank, "unbroken")
    assert_same_run("unbroken", "run")


def score(stream, workers):
    config = Trainer.Config(precision="fp64", validation_batch_size=7, workers=workers)
    trainer = Trainer(config, model=mlp(), val_data=stream(), collate_fn=as_tensors)
    return trainer.evaluate(), trainer.predict(stream())


@pytest.mark.parametrize(("stream", "workers"), [(hugging_face, 2), (ByRank, 0), (Stateful, 1)])
def test_an_evaluation_counts_each_sample_once_however_unequal_the_shares(stream, workers):
    expected, outputs = score(lambda: POINTS, 0)
    for metrics, predicted in on_ranks(3, score, stream, workers):
        assert metrics == pytest.approx(expected, abs=1e-12) and metrics["val/samples"] == 100
        torch.testing.assert_close(
            *(each.sort(0).values if stream is ByRank else each for each in (predicted, outputs))
        )


def test_an_iterable_with_a_length_has_epochs_and_one_without_needs_steps():
    class Sized(Plain):
        def __len__(self):
            return 100

    assert fit(train_data=Sized(), steps=None, epochs=2).progress.step == 16
    assert fit(train_data=Plain(), val_data=Plain(), quick=True).progress.step == 2
    assert fit(output="auto", train_data=ByWorker(), micro_batch_size="auto").progress.step == 10
    for message, settings in {
        "Give --steps": {"steps": None},
        "Use --warmup-steps": {"warmup_epochs": 1},
        "--overfit needs a dataset with indices": {"overfit": 1},
        "The train set is empty": {"train_data": Plain(0)},
        "can be read only once": {"val_data": iter(Plain())},
        "an evaluation cannot count each once": {"val_data": Unseeded()},
        "cannot serve several phases or": {"train_data": iter(Plain()), "micro_batch_size": "auto"},
        r"no samples left after 8 step\(s\)": {"train_data": iter(Plain())},
    }.items():
        with pytest.raises(UsageError, match=message):
            fit(**{"output": "other", "train_data": Plain()} | settings)


def test_an_image_classifier_takes_a_stream_of_datasets():
    colours = np.random.RandomState(0).randint(2, size=48)
    images = [Image.new("RGB", (14, 12), (200 * each, 0, 50)) for each in colours]
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["dark", "red"]))
    table = datasets.Dataset.from_dict({"image": images, "label": colours}, features)
    stream = table.to_iterable_dataset(num_shards=4)
    settings = {
        "model": "toys:Stateful",
        "img_size": 8,
        "steps": 30,
        "batch_size": 8,
        "micro_batch_size": 4,
        "lr": 0.03,
    }
    trainer = ImageClassifier(
        ImageClassifier.Config(output="run", workers=2, **settings), train_data=stream, val_data=stream
    )
    trainer.fit()
    assert trainer.classes == ["dark", "red"] and read_metrics()[-1]["val/top1"] == 100
    assert trainer.evaluate(stream) == trainer.evaluate(table)
    assert "by its shard method, and resumed by its state_dict" in Path("run/log.txt").read_text()
