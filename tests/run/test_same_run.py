"""A run is resumed only by the same program on the same data, and is never refused for another reason."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from processes import command, on_ranks, start
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset, default_collate, random_split
from toys import assert_near, assert_same_run, copy_as_if_killed, fit, mlp, points, read_summary, write_images

from trainer import Trainer, UsageError

PROGRAM = """
import torch
import torch.nn.functional as F
from torch import nn
from trainer import Trainer

class {Data}(torch.utils.data.Dataset):
    def __init__(self, seed, count):
        generator = torch.Generator().manual_seed(seed)
        self.{inputs} = torch.randn(count, 4, generator=generator)
        self.labels = torch.randint(3, (count,), generator=generator).tolist()
        self.root = {root!r}
        {data_edit}

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):  {comment}
        return self.{inputs}[index] * {scale} + {noise} * torch.randn(4), self.labels[index]

class {Net}(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 8), nn.BatchNorm1d(8, momentum={momentum}), nn.Linear(8, 3)
        self.{activation}, self.dropout = {layer}, nn.Dropout({dropout})

    def forward(self, {x}):
        {chatter}
        return self.last(self.dropout({function}(self.{activation}(self.norm(self.first({x}))))))

def {loss}(logits, labels):
    return F.cross_entropy(logits, labels, label_smoothing={smoothing}) + {penalty} * logits.square().mean()

class Task(Trainer):
    def build_models(self):
        return {{"model": {Net}(), **({{"critic": nn.Linear(3, 1)}} if {has_critic} else {{}})}}

    def compute_loss(self, batch):
        return {loss}(self.model(batch[0]), batch[1])

    def train_step(self, batches):
        self.update("model", self.compute_loss, batches)
        if {has_critic}:
            self.update("critic", lambda batch: self.models["critic"](self.model(batch[0])).{critic}().mean(), batches)

    def end_evaluation(self):
        self.log.info({report!r})

def run(**settings):
    config = Task.Config(steps=12, batch_size=12, eval_every=4, keep=0, report=False, **{settings} | settings)
    train = torch.utils.data.Subset({Data}(0, 400), {subset})
    return Task(config, train_data=train, val_data={Data}({val_seed}, 20)).fit()
"""
SPELLING = {
    "Data": ("Points", "Samples"),
    "Net": ("Net", "Model"),
    "inputs": ("inputs", "features"),
    "x": ("x", "hidden"),
    "loss": ("loss", "criterion"),
    "activation": ("activation", "nonlinearity"),
    "root": ("/data/here", "/mnt/elsewhere"),
    "comment": ("", "# one sample"),
    "chatter": ("", "print('forward')"),
    "report": ("evaluted", "evaluated"),
}
BEHAVIOUR = {
    "data_edit": ("", "self.labels[13] = (self.labels[13] + 1) % 3"),
    "subset": ("range(300)", "[*range(299), 301]"),
    "val_seed": (1, 2),
    "scale": (1, 1.01),
    "noise": (0.1, 0.2),
    "layer": ("nn.ReLU()", "nn.Sigmoid()"),
    "function": ("torch.tanh", "torch.sin"),
    "dropout": (0.2, 0.3),
    "momentum": (0.1, 0.2),
    "smoothing": (0.0, 0.1),
    "penalty": (0.01, 0.02),
    "critic": ("square", "abs"),
}


def run_program(parts, **settings):
    names = {"__name__": "program"}
    exec(PROGRAM.format(**parts), names)
    return names["run"](**settings)


def files_in(run):
    return {file: file.read_bytes() for file in Path(run).rglob("*") if file.is_file()}


def last_start(run="run"):
    return json.loads(Path(run, "provenance.jsonl").read_text().splitlines()[-1])


@pytest.mark.parametrize("seed", range(2 * len(BEHAVIOUR)))
def test_an_edit_that_changes_the_run_is_refused_and_any_other_resumes_to_the_same_bits(seed):
    draw = random.Random(seed)
    edited = list(BEHAVIOUR)[seed % len(BEHAVIOUR)]
    parts = {name: draw.choice(values) for name, values in (SPELLING | BEHAVIOUR).items()}
    settings = {"precision": draw.choice(["fp32", "fp64", "bf16"]), "micro_batch_size": draw.choice([4, 12])}
    settings |= {"model_ema": draw.random() < 0.5, "opt": draw.choice(["sgd", "adamw"]), "lr": 0.01}
    parts |= {"settings": settings, "has_critic": edited == "critic" or draw.random() < 0.3}
    run_program(parts, output="unbroken")
    ending = draw.choice(["killed", "stopped", "finished"])
    if ending == "stopped":
        run_program(parts, output="run", time_limit=0.001)
    else:
        copy_as_if_killed("unbroken", "run", 4) if ending == "killed" else shutil.copytree("unbroken", "run")

    respelled = parts | {name: draw.choice(values) for name, values in SPELLING.items()}
    other = next(value for value in BEHAVIOUR[edited] if value != parts[edited])
    before = files_in("run")
    with pytest.raises(UsageError, match=r"holds another run: .*--accept-changes.*--restart.*--fork"):
        run_program(respelled | {edited: other}, output="run")
    assert files_in("run").items() - before.items() <= {(Path("run/.lock"), b"")}
    run_program(respelled, output="run")
    assert_same_run("run", "unbroken")
    assert ending == "finished" or last_start()["program"] == "verified"


def split(seed):
    torch.manual_seed(seed)
    train, val = random_split(points(120), [96, 24])
    return {"train_data": train, "val_data": val}


def test_another_random_split_is_refused():
    fit(**split(0), time_limit=0.001)
    with pytest.raises(UsageError, match=r"the train set holds other values.*the val set.*needs a seed"):
        fit(**split(1))
    assert fit(**split(0)).progress.step == 10


def split_by_rank():
    fit(**split(torch.distributed.get_rank() if Trainer() else 0))


def test_ranks_whose_data_differ_are_refused_before_training():
    ended = start(2, split_by_rank)
    assert ended.statuses == [1, 1] and "Rank 1 disagrees with rank 0: its train set holds other" in ended.err
    assert not Path("run").exists()


class Held(Dataset):
    """Its samples say nothing of what it holds, so that only that can be seen."""

    def __init__(self, held):
        self.held = held

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return torch.full((4,), index / 24), index % 3


def table(label, root="/data"):
    return {
        "file": [f"{root}/{row}.safetensors" for row in range(500)],
        "label": [label * (row == 77) for row in range(500)],
    }


def from_hub(label, root):
    import datasets

    whole = datasets.Dataset.from_dict(table(label, root) | {"tokens": [[row, 1] for row in range(500)]})
    return datasets.concatenate_datasets([whole.take(len(root)), whole.skip(len(root))]).flatten_indices()


@pytest.mark.parametrize(
    "hold",
    [
        lambda label, root: torch.tensor(table(label)["label"]).expand(2, -1).T,
        lambda label, root: {"labels": np.array(table(label)["label"], np.float16), "root": root},
        lambda label, root: list(zip(*table(label, root).values(), strict=True)),
        lambda label, root: [f"{label * (row == 77)} of them, 9/10" for row in range(500)],
        lambda label, root: pd.DataFrame(table(label, root)),
        from_hub,
    ],
)
def test_one_changed_value_is_seen_in_whatever_holds_it_and_another_folder_is_no_change(hold):
    fit(train_data=Held(hold(1, "/data")), time_limit=0.001)
    with pytest.raises(UsageError, match="the train set holds other values"):
        fit(train_data=Held(hold(2, "/data")))
    assert fit(train_data=Held(hold(1, "/mnt/other disk"))).progress.step == 10


class Caching(Dataset):
    def __init__(self):
        self.points, self.cache, self.is_cached = points(), torch.rand(96, 4), np.zeros(96, bool)

    def __len__(self):
        return 96

    def __getitem__(self, index):
        if not self.is_cached[index]:
            self.cache[index], self.is_cached[index] = self.points[index][0], True
        return self.cache[index], self.points[index][1]


class RarelyUnseeded(Held):
    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        return inputs + (np.random.default_rng().random() < 0.1), label


@pytest.mark.parametrize("workers", [0, 1])
def test_a_cache_is_not_taken_for_data(workers):
    fit(train_data=Caching(), output="unbroken")
    first, second = Caching(), Caching()
    fit(train_data=first, time_limit=0.001, workers=workers)
    fit(train_data=second, time_limit=0.001)
    fit(train_data=second, time_limit=0.001)
    fit(train_data=second)
    assert_same_run("run", "unbroken")


class OwnGenerator(Trainer):
    def compute_loss(self, batch):
        return super().compute_loss([batch[0] + float(np.random.default_rng().random()), batch[1]])


def test_what_does_not_repeat_resumes_and_is_recorded_as_not_verified():
    fit(OwnGenerator, time_limit=0.001)
    fit(OwnGenerator)
    assert last_start()["program"] == "not verified, as a step does not give the same loss twice"
    for _ in range(8):
        fit(train_data=RarelyUnseeded(None), output="noisy", time_limit=0.001)
    assert read_summary("noisy")["step"] == 8


class Functional(nn.Linear):
    def __init__(self, function):
        torch.manual_seed(0)
        super().__init__(4, 3)
        self.function = function

    def forward(self, inputs):
        return super().forward(self.function(inputs))


def test_under_other_arithmetic_only_the_layers_are_compared():
    fit(model=Functional(F.relu), time_limit=0.001)
    fit(output="layers", time_limit=0.001)
    other = mlp()
    other[2] = nn.Sigmoid()
    before = torch.get_num_threads()
    torch.set_num_threads(before + 1)
    try:
        fit(model=Functional(F.gelu))
        with pytest.raises(UsageError, match=r"the layer model\.2 was Tanh\(\) and is now Sigmoid\(\)"):
            fit(model=other, output="layers")
    finally:
        torch.set_num_threads(before)
    assert last_start()["program"].startswith("not verified, as the number of threads was")


def in_bf16(function, **settings):
    torch.set_num_threads(1)
    model = nn.Sequential(Functional(function), nn.BatchNorm1d(3), nn.Dropout(0.3))
    fit(model=model, micro_batch_size=4, **{"precision": "bf16"} | settings)


def test_other_ranks_are_no_change_and_still_see_one():
    for ranks in 1, 3, 2, 1:
        on_ranks(ranks, in_bf16, F.relu, time_limit=0.001)
    assert read_summary()["step"] == 4 and last_start()["program"] == "verified"
    on_ranks(1, in_bf16, F.relu, precision="fp32", output="edited", time_limit=0.001)
    ended = start(2, in_bf16, F.gelu, precision="fp32", output="edited")
    assert ended.statuses == [1, 1] and "the loss in step 2 was" in ended.err


def test_accepted_changes_are_recorded_and_the_old_best_is_not_the_new_programs():
    fit(model=Functional(F.relu), val_data=points(60, seed=1), steps=40)
    fit(model=Functional(torch.sin), val_data=points(60, seed=1), steps=41, lr=0.0, accept_changes=True)
    assert read_summary()["best"]["step"] == 41
    assert last_start()["changes"].keys() == {"--steps", "--lr", "the loss in step 40"}
    fit(model=Functional(torch.sin), val_data=points(60, seed=1), steps=42, lr=0.0, accept_changes=True)
    assert read_summary()["best"]["step"] == 41 and last_start()["program"] == "verified"


def test_a_loss_or_a_sampler_that_is_added_is_refused():
    config = Trainer.Config(output="run", steps=4, batch_size=12, time_limit=0.001, report=False)
    Trainer(config, model=mlp(), train_data=points()).fit()
    with pytest.raises(UsageError, match="the loss_fn was None and is now CrossEntropyLoss"):
        Trainer(config, model=mlp(), train_data=points(), loss_fn=nn.CrossEntropyLoss()).fit()
    with pytest.raises(UsageError, match="train sampler was None"):
        Trainer(config, model=mlp(), train_data=DataLoader(points(), 12, shuffle=True)).fit()


def test_another_test_set_of_the_same_size_is_scored(capsys):
    def top1(test):
        config = Trainer.Config(output="run", steps=30, batch_size=12, lr=0.05, report=False)
        return Trainer(config, model=mlp(), train_data=points(), test_data=test).fit()["test"]["test/top1"]

    inputs, labels = points(50, seed=2).tensors
    assert top1(TensorDataset(inputs, labels)) == top1(TensorDataset(inputs, labels)) > 80
    assert capsys.readouterr().out.count("Its test metrics are the stored ones") == 1
    assert top1(TensorDataset(inputs, (labels + 1) % 3)) < 20


class Stream(IterableDataset):
    def __init__(self, later):
        self.later = later

    def __iter__(self):
        return ((torch.full((4,), index / 999 * (self.later if index > 300 else 1)), index % 3) for index in range(999))


def test_an_iterable_whose_later_samples_have_changed_is_refused():
    fit(train_data=Stream(1), steps=40, save_every=30, output="whole")
    copy_as_if_killed("whole", "run", 30)
    with pytest.raises(UsageError, match="the train set gives other samples for step 30"):
        fit(train_data=Stream(2), steps=40)
    fit(train_data=Stream(2), steps=40, accept_changes=True)
    assert list(last_start()["changes"]) == ["the train set"]


def test_an_image_of_another_size_is_other_data_unless_the_run_has_asked_for_a_repair():
    write_images("data/train", each=20), write_images("data/val", each=2)
    flags = "train --data data --model toys:Stateful --img-size 8 --batch-size 12 --steps 6 --workers 0 --output run"
    assert command(*flags.split(), "--time-limit", 0.001).statuses == [0]
    Image.new("RGB", (30, 30)).save("data/train/blue/1.png")
    assert "the data's train file sizes was" in command(*flags.split()).err


# ---- --restart ----


def script(function, output="run", **settings):
    model = Functional(function)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=8)
    config = Counting.Config(output=output, steps=10, batch_size=12, model_ema=True, report=False, **settings)
    data = {"train_data": points(), "val_data": points(9)}
    Counting(config, model=model, optimizer=optimizer, scheduler=scheduler, **data).fit()


class Counting(Trainer):
    count = 0

    def after_step(self):
        self.count += 1
        self.state["steps"] = self.state.get("steps", 0) + self.count


def restart_twice(shard=False):
    for function in F.relu, F.gelu, F.silu:
        script(function, restart=True, shard=shard)
    script(F.silu, "fresh", shard=shard)


@pytest.mark.parametrize("ranks", [1, 2])
def test_restart_moves_another_run_aside_and_begins_as_a_fresh_start_would(ranks):
    on_ranks(ranks, restart_twice)
    assert sorted(path.name for path in Path().iterdir()) == ["fresh", "run", "run.1", "run.2"]
    assert_same_run("run", "fresh")
    assert "restart" not in Path("run/config.yaml").read_text() and read_summary("run.1")["status"] == "finished"


def test_restart_resumes_a_run_that_can_resume():
    script(F.relu, "unbroken")
    script(F.relu, time_limit=0.001)
    script(F.relu, restart=True)
    assert not Path("run.1").exists() and "resumed at step 1" in Path("run/log.txt").read_text()
    assert_same_run("run", "unbroken")


def test_restart_on_the_command_line_takes_nothing_from_the_old_run():
    write_images("data")
    flags = "train --data data --model toys:Stateful --img-size 8 --batch-size 12 --steps 2 --workers 0 --restart"
    for output, fraction in ("run", 0.1), ("run", 0.5), ("fresh", 0.5):
        assert command(*flags.split(), "--output", output, "--val-fraction", fraction).statuses == [0]
    assert_same_run("run", "fresh")


@pytest.mark.parametrize("settings", [{"output": "s3://bucket/run"}, {"accept_changes": True}])
def test_restart_is_refused_for_a_url_and_beside_accepting(settings):
    with pytest.raises(UsageError, match="--restart"):
        Trainer.Config(restart=True, **settings)


# ---- The step that is undone ----


class Keeping(Trainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.steps, self.calls, self.centre = [], 0, torch.zeros(4)
        self.state["average"] = self.average = torch.optim.swa_utils.AveragedModel(self.given_model)

    def train_step(self, batches):
        super().train_step(batches)
        self.steps.append(self.progress.step)
        self.calls += 1
        self.centre.lerp_(batches[0][0].mean(0), 0.5)
        self.average.update_parameters(self.model)
        self.log.media.histogram("inputs", self.calls, batches[0][0])


def test_the_witness_of_the_last_checkpoint_leaves_no_trace():
    task = fit(Keeping, mlp(norm=True), train_data=Subset(points(), range(90)))
    saved = Keeping.load("run", model=mlp(norm=True))
    assert (task.steps, task.calls, saved.calls, task.average.n_averaged) == (list(range(10)), 10, 10, 10)
    assert torch.equal(task.centre, saved.centre) and len(list(Path("run/media/inputs").iterdir())) == 10
    assert_near(task.model.state_dict(), saved.model.state_dict(), 0)
    assert [state["step"] for state in task.optimizers["model"].state.values()] == [10] * 5


class SetsUp(Trainer):
    width, was_reset = 0, False

    def build_models(self):
        self.history = {"steps": []}
        self.given_model.register_buffer("running", torch.zeros(()), persistent=False)
        return super().build_models()

    def train_step(self, batches):
        if self.progress.step == 2 and not self.was_reset:
            self.was_reset = True
            nn.init.zeros_(self.model[0].weight)
        self.history["steps"].append(self.progress.step)
        self.model.running += 1
        super().train_step(batches)

    def compute_loss(self, batch):
        if self.width != batch[0].shape[1]:
            self.width, self.tables = batch[0].shape[1], (torch.arange(4.0), torch.ones(4))
        return super().compute_loss([batch[0] * self.tables[0], batch[1]])


def test_so_it_does_on_a_task_that_sets_things_up_as_it_goes(capsys):
    unbroken = fit(SetsUp, output="unbroken", steps=None, epochs=1)
    assert (unbroken.history, unbroken.model.running) == ({"steps": list(range(8))}, 8)
    for limit in 0.001, 0.001, None:
        resumed = fit(SetsUp, time_limit=limit, steps=None, epochs=1)
    assert resumed.history == {"steps": list(range(2, 8))} and last_start()["program"] == "verified"
    assert_same_run("run", "unbroken")
    assert "warning" not in capsys.readouterr().out


def with_own_optimizer(decay=0.0, warmup=2, **settings):
    class Own(Trainer):
        def build_optimizers(self):
            return {"model": torch.optim.AdamW(self.model.parameters(), 0.01, weight_decay=decay)}

        def build_schedulers(self):
            return {"model": torch.optim.lr_scheduler.LambdaLR(self.optimizers["model"], lambda n: min(1, n / warmup))}

    fit(Own, **settings)


@pytest.mark.parametrize("limit", [0.001, None])
def test_another_option_of_an_own_optimizer_or_another_function_in_a_scheduler_is_refused(limit):
    with_own_optimizer(time_limit=limit)
    with pytest.raises(UsageError, match=r"the weight_decay of group 0 .* was 0\.0 and is now 0\.5"):
        with_own_optimizer(decay=0.5)
    with pytest.raises(UsageError, match="the scheduler 'model'"):
        with_own_optimizer(warmup=6)
    with_own_optimizer()


def test_another_collate_function_for_evaluation_is_refused():
    def val(scale):
        return DataLoader(points(9), 4, collate_fn=lambda rows: default_collate([(scale * x, y) for x, y in rows]))

    fit(val_data=val(1))
    with pytest.raises(UsageError, match="the val set gives other samples"):
        fit(val_data=val(2))


def test_words_from_a_set_may_come_in_any_order():
    words = [f"word {number}" for number in range(20)]
    fit(train_data=Held(words), time_limit=0.001)
    assert fit(train_data=Held(words[::-1])).progress.step == 10
