"""The programs of test_stored_runs.py, one for each mode. Each uses only names that the docs of its releases show.

The fixtures hold what these programs gave, so a program never changes. Each returns its task, its settings and the
constructor's other arguments.
"""

import contextlib
import json
import os
import random
import shutil
import signal
import socket
import sys
import tarfile
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import schedulefree
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    TensorDataset,
    WeightedRandomSampler,
    get_worker_info,
)

from trainer import Phase, Trainer

FIXTURES = Path(__file__).resolve().parent / "fixtures"
COMMON = {"precision": "fp64", "epochs": 3, "seed": 3, "log_every": 1, "report": False}
STOPPED_AT = 7


def points(count, seed=0):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return TensorDataset(inputs.to(torch.get_default_dtype()), (inputs[:, :3] + inputs[:, 3:] ** 2).argmax(1))


def mlp(norm=False, dropout=0.2):
    """Before BatchNorm there is no bias, whose gradient would be rounding noise that Adam magnifies."""
    first = nn.Linear(4, 6, bias=not norm, dtype=torch.float64)
    middle = nn.BatchNorm1d(6) if norm else nn.Identity()
    model = nn.Sequential(first, middle, nn.Tanh(), nn.Dropout(dropout), nn.Linear(6, 3, dtype=torch.float64))
    return model.to(torch.get_default_dtype())


def toy(**changes):
    return {"model": mlp(), "train_data": points(50), "val_data": points(13, seed=1)} | changes


def accumulation():
    settings = {"batch_size": 12, "grad_accum_steps": 3, "lr": 0.05, "weight_decay": 0.1, "warmup_steps": 2}
    settings |= {"model_ema": True, "model_ema_decay": 0.8, "clip_grad": 0.5, "smoothing": 0.1}
    return Trainer, settings, toy(model=mlp(norm=True))


class Weighted(Trainer):
    def build_loaders(self):
        streams, eval_sets = super().build_loaders()
        if streams:
            streams = {"train": self.loader(self.train_data, weights=[(index % 5) ** 2 for index in range(50)])}
        return streams, eval_sets


def ddp_with_weighted_sampling():
    """Three micro-batches, so that the ranks hold unequal numbers of them."""
    settings = {"batch_size": 11, "micro_batch_size": 4, "opt": "sgd", "lr": 0.2, "model_ema": True, "clip_grad": 0.5}
    return Weighted, settings, toy(model=mlp(norm=True))


class TeacherAndStudent(Trainer):
    def build_models(self):
        return {"student": mlp(norm=True), "teacher": mlp()}

    def build_loaders(self):
        streams = {"labelled": self.loader(points(50)), "unlabelled": self.loader(points(45, seed=2), batch_size=8)}
        return streams, {"val": self.loader(points(13, seed=1))}

    def build_optimizers(self):
        teacher = torch.optim.SGD(self.models["teacher"].parameters(), lr=0.1, momentum=0.9)
        return {"student": self.optimizer(self.model), "teacher": teacher}

    def train_step(self, batches):
        temperature = 1 + torch.rand((), generator=self.rng).item()

        def supervised(name, batch):
            inputs, labels = batch["labelled"]
            return F.cross_entropy(self.models[name](inputs), labels)

        def imitation(batch):
            inputs, _ = batch["unlabelled"]
            targets = (self.models["teacher"](inputs).detach() / temperature).softmax(1)
            return F.cross_entropy(self.model(inputs), targets)

        self.update("student", imitation, batches)
        measured = self.measure(lambda batch: supervised("student", batch), batches)
        self.state["baseline"] = 0.7 * self.state.get("baseline", 0.0) + 0.3 * float(measured)
        self.update("teacher", lambda batch: self.state["baseline"] * supervised("teacher", batch), batches)
        self.update(["student", "teacher"], lambda batch: supervised("student", batch) + imitation(batch), batches)
        self.meters.update({"baseline": self.state["baseline"]})


def streams_and_updates():
    return TeacherAndStudent, {"batch_size": 12, "micro_batch_size": 6, "lr": 0.05}, {}


class Rounds(Trainer):
    def phases(self):
        return [Phase("first", epochs=1), Phase("second", epochs=2), Phase("third", steps=3)]

    def start_phase(self, phase):
        if phase.name == "third":
            self.restore_best(self.phases()[0].name)
        with torch.no_grad():
            self.model.get_parameter("4.weight").mul_(0.5)


def phases():
    settings = {"batch_size": 12, "lr": 0.05, "warmup_steps": 1, "eval_every": 2, "eval_metric": "loss"}
    return Rounds, settings | {"epochs": None}, toy()


def fp16():
    return Trainer, {"precision": "fp16", "batch_size": 12, "grad_accum_steps": 2, "lr": 0.05, "model_ema": True}, toy()


def bf16():
    return Trainer, {"precision": "bf16", "batch_size": 12, "grad_accum_steps": 2, "lr": 0.05, "model_ema": True}, toy()


def bitwise():
    settings = {"bitwise": True, "batch_size": 12, "micro_batch_size": 4, "lr": 0.05, "clip_grad": 0.5}
    return Trainer, settings | {"model_ema": True}, toy(model=mlp(norm=True))


def shard():
    settings = {"shard": True, "batch_size": 12, "micro_batch_size": 3, "lr": 0.05, "clip_grad": 0.5}
    return Trainer, settings | {"model_ema": True}, toy(model=mlp(norm=True))


def ported_script_with_a_padded_step():
    """Seven batches on two ranks: the fourth step of an epoch has only one, which is also short."""
    model = mlp(norm=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    arguments = {
        "model": model,
        "train_data": DataLoader(points(40), batch_size=6, shuffle=True),
        "val_data": DataLoader(points(13, seed=1), batch_size=5),
        "loss_fn": nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2.0, 0.5])),
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=12),
    }
    return Trainer, {}, arguments


class Contrastive(Trainer):
    def compute_loss(self, batch):
        inputs, _ = batch
        first, second = self.gather(self.model(inputs)), self.gather(self.model(inputs + 0.1))
        return F.cross_entropy(first @ second.T, torch.arange(len(first)))


def gather_with_dropped_batches():
    """Nine batches on two ranks, of which an epoch's four steps take eight."""
    return Contrastive, {"lr": 0.05}, toy(train_data=DataLoader(points(45), batch_size=5, shuffle=True))


class SplitByWorker(IterableDataset):
    """It has no state_dict, so it is resumed by replay."""

    def __iter__(self):
        worker = get_worker_info()
        samples = list(points(50))
        if worker:
            samples = samples[worker.id :: worker.num_workers]
        random.shuffle(samples)
        return iter(samples)


class WithPosition(IterableDataset):
    def __init__(self):
        self.samples, self.position = points(54, seed=2), 0

    def __iter__(self):
        while self.position < len(self.samples):
            self.position += 1
            yield self.samples[self.position - 1]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class TwoIterables(Trainer):
    def build_loaders(self):
        streams = {"replayed": self.loader(SplitByWorker()), "restored": self.loader(WithPosition())}
        return streams, {"val": self.loader(self.val_data)}

    def compute_loss(self, batch):
        pairs = batch.values() if isinstance(batch, dict) else [batch]
        return sum(F.cross_entropy(self.model(inputs), labels) for inputs, labels in pairs)


def iterables():
    settings = {"epochs": None, "steps": 12, "eval_every": 4, "batch_size": 12, "micro_batch_size": 6, "lr": 0.05}
    return TwoIterables, settings, toy(train_data=None)


def pack_in_shards():
    """The images are not resized, because that rounds by the processor."""
    from trainer import ImageClassifier  # In 1.0, which also imports this file, that name needs torchcodec.

    if not Path("pack").exists():
        shutil.copytree(FIXTURES / "pack_v3", "pack")
    settings = {"data": "pack", "batch_size": 3, "micro_batch_size": 2, "lr": 0.05, "workers": 0}
    settings |= {"img_size": 4, "crop_pct": 1.0, "crop_padding": 1, "mean": [0.5], "std": [0.25]}
    model = nn.Sequential(nn.Conv2d(3, 2, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(8, 3))
    return ImageClassifier, settings, {"model": model}


def schedule_free_with_a_sampler():
    sampler = WeightedRandomSampler([1 + index % 3 for index in range(50)], num_samples=48)
    arguments = toy(
        train_data=DataLoader(points(50), batch_size=6, sampler=sampler),
        optimizer=lambda model: schedulefree.AdamWScheduleFree(model.parameters(), 0.05, warmup_steps=3),
    )
    return Trainer, {"batch_size": 12}, arguments


GLOBAL_GENERATOR = np.random.default_rng(1)


def jitter():
    generator = random.Random(2)
    return lambda inputs: inputs * generator.uniform(0.8, 1.2)


class Noisy(Dataset):
    def __init__(self):
        self.samples, self.generator, self.transform = points(50), torch.Generator().manual_seed(3), jitter()

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        inputs, label = self.samples[index]
        shifts = torch.tensor([GLOBAL_GENERATOR.uniform(-0.1, 0.1) for _ in range(4)])
        return self.transform(inputs) + shifts + 0.1 * torch.rand(4, generator=self.generator), label


class RandomHooks(Trainer):
    def build_schedulers(self):
        return {name: torch.optim.lr_scheduler.ExponentialLR(each, 0.7) for name, each in self.optimizers.items()}

    def shake(self, tensor):
        tensor.detach().add_(0.01 * (torch.rand_like(tensor) + random.random() - np.random.rand()))

    def after_backward(self, optimizers):
        self.shake(self.model.get_parameter("0.weight").grad)

    def after_step(self):
        self.shake(self.model.get_parameter("0.bias"))

    def end_epoch(self):
        self.shake(self.model.get_parameter("4.weight"))

    def end_evaluation(self):
        self.shake(self.model.get_parameter("4.bias"))


def random_hooks_and_own_generators():
    settings = {"batch_size": 12, "micro_batch_size": 6, "lr": 0.05, "scheduler_interval": "epoch"}
    return RandomHooks, settings, toy(train_data=Noisy())


@dataclass
class Program:
    describe: Callable
    ranks: int = 1
    releases: tuple[str, ...] = ("1.1",)
    dtype: torch.dtype = torch.float64

    def parts(self):
        torch.set_default_dtype(self.dtype)  # Random numbers that are drawn in float32 vary with the processor.
        torch.manual_seed(0)
        return self.describe()

    def build(self, output, **changes):
        task, settings, arguments = self.parts()
        settings = {name: value for name, value in (COMMON | settings | changes).items() if value is not None}
        return task(task.Config(output=str(output), **settings), **arguments)

    def evaluate(self, run):
        task, settings, arguments = self.parts()
        given = settings | arguments
        needed = {name: given[name] for name in ("model", "val_data", "loss_fn", "data") if name in given}
        return task.load(str(run), **needed).evaluate()


BOTH = ("1.0", "1.1")
PROGRAMS = {
    program.describe.__name__: program
    for program in [
        Program(accumulation, releases=BOTH),
        Program(ddp_with_weighted_sampling, ranks=2, releases=BOTH),
        Program(streams_and_updates, releases=BOTH),
        Program(phases, releases=BOTH),
        Program(fp16, releases=BOTH, dtype=torch.float32),
        Program(bf16, releases=BOTH, dtype=torch.float32),
        Program(bitwise, ranks=2),
        Program(shard, ranks=2),
        Program(ported_script_with_a_padded_step, ranks=2),
        Program(gather_with_dropped_batches, ranks=2),
        Program(iterables),
        Program(pack_in_shards),
        Program(schedule_free_with_a_sampler),
        Program(random_hooks_and_own_generators),
    ]
}


def run_to_the_end(name):
    PROGRAMS[name].build(f"{name}/unbroken").fit()


def run_and_stop(name):
    trainer = PROGRAMS[name].build(f"{name}/stopped")

    def preempt(*_):
        if trainer.progress.step == STOPPED_AT - 1:
            signal.raise_signal(signal.SIGTERM)

    register_optimizer_step_post_hook(preempt)
    with contextlib.suppress(SystemExit):
        trainer.fit()


def record_evaluation(name):
    Path(name, "evaluated.json").write_text(json.dumps(PROGRAMS[name].evaluate(f"{name}/stopped")))


def on_forked_ranks(ranks, function, name):
    """processes.py is of no use here, because it imports private modules of today's package."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]

    def work(rank):
        if ranks > 1:
            os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
            os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(ranks))
        function(name)

    torch.multiprocessing.start_processes(work, nprocs=ranks, start_method="fork")


def model_files(run):
    """The files of the last checkpoint that hold the models and the EMA, whole or in shards."""
    checkpoint = max(Path(run).glob("checkpoints/step-*"))
    others = {"optimizer", "loop", "task", "after_evaluation"}
    return [file for file in sorted(checkpoint.glob("*.safetensors")) if file.name.split(".")[0] not in others]


def without_owner_and_time(member):
    member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", 0
    return member


def write_fixture(release):
    files = []
    for name, program in PROGRAMS.items():
        if release in program.releases:
            on_forked_ranks(program.ranks, run_to_the_end, name)
            on_forked_ranks(program.ranks, run_and_stop, name)
            on_forked_ranks(1, record_evaluation, name)
            stopped, unbroken = Path(name, "stopped"), Path(name, "unbroken")
            files += [Path(name, "evaluated.json"), unbroken / "metrics.jsonl", *model_files(unbroken)]
            files += [stopped / each for each in ("config.yaml", "summary.json", "metrics.jsonl", "timings.jsonl")]
            files += sorted(stopped.glob("checkpoints/step-*/*"))
    with tarfile.open(FIXTURES / f"stored_runs_{release}.tar.gz", "w:gz", format=tarfile.GNU_FORMAT) as archive:
        for file in files:
            archive.add(file, filter=without_owner_and_time)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_fixture(sys.argv[1])
