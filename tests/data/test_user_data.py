"""Datasets and batches as users write them load as they do in a plain DataLoader, and repeat."""

import os
import random
import signal
import time
import weakref
from collections import UserDict, defaultdict, namedtuple
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from types import MappingProxyType, SimpleNamespace

import datasets
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from processes import command, on_ranks, start
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import Dataset, Subset, TensorDataset, default_collate
from toys import Stateful, assert_near, assert_same_run, fit, last_weights, points, read_metrics, write_images

from trainer import ImageClassifier, MetaPseudoLabels, Phase, Rows, Trainer, UsageError
from trainer.data.fetching import BatchDataset
from trainer.data.loader import Loader
from trainer.data.order import Fetched, Job
from trainer.launch.command import run_command


class LazyFile(Dataset):
    """Opens its file on first use, the usual way to give each worker a handle of its own."""

    classes = ("a", "b", "c")

    def __init__(self, as_pictures):
        Path("rows").write_bytes(bytes(value for value in range(96) for _ in range(4)))
        self.file, self.as_pictures = None, as_pictures

    def __len__(self):
        return 96

    def __getitem__(self, index):
        self.file = self.file or open("rows", "rb", buffering=0)  # noqa: SIM115
        self.file.seek(4 * index)
        time.sleep(0.001)
        row = list(self.file.read(4))
        assert row == [index] * 4
        return Image.new("RGB", (12, 12), tuple(row[:3])) if self.as_pictures else torch.tensor(row) / 96, index % 3


class TwoPhases(ImageClassifier):
    def phases(self):
        return [Phase("first"), Phase("second")]


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        (Trainer, {}),
        (TwoPhases, {"img_size": 12, "balanced_sampling": True}),
        (
            MetaPseudoLabels,
            {"img_size": 12, "labels": 12, "unlabelled_ratio": 1, "finetune_steps": 0, "student_wait": 0},
        ),
    ],
)
def test_a_file_that_a_dataset_opens_on_first_use_is_never_shared_by_workers(task, settings):
    data = LazyFile(as_pictures=task is not Trainer)
    model = Stateful() if data.as_pictures else None
    fit(task, model, data, Subset(data, range(0, 96, 4)), workers=2, steps=4, **settings)
    assert data.file is None and read_metrics()[-1]["val/samples"] == 24


class Jitter:
    """As albumentations' transforms do, it keeps generators of its own."""

    def __init__(self):
        self.numpy, self.python, self.legacy = np.random.default_rng(), random.Random(), np.random.RandomState()
        self.torch = torch.Generator()
        self.torch.seed()

    def __call__(self):
        draws = self.numpy.random(), self.python.random(), self.legacy.rand(), torch.rand((), generator=self.torch)
        return torch.tensor(draws, dtype=torch.float32)


SHARED = np.random.default_rng()


def from_a_global():
    return torch.tensor(SHARED.random(4), dtype=torch.float32)


def from_a_closure():
    generator = np.random.default_rng()
    return lambda: torch.tensor([generator.random() for _ in range(4)])


class MadeOnFirstUse:
    generator = None

    def __call__(self):
        self.generator = self.generator or np.random.default_rng()
        return torch.tensor(self.generator.random(4), dtype=torch.float32)


class Drawn(Dataset):
    def __init__(self, draw):
        self.transforms = SimpleNamespace(steps=[{"draw": partial(draw)}])

    def __len__(self):
        return 48

    def __getitem__(self, index):
        return self.transforms.steps[0]["draw"](), index % 3


class Keeping(Trainer):
    def train_step(self, batches):
        self.state.setdefault("inputs", []).extend(inputs for inputs, _ in batches)
        super().train_step(batches)


@pytest.mark.parametrize("make", [Jitter, lambda: from_a_global, from_a_closure, MadeOnFirstUse])
def test_a_datasets_own_generators_are_seeded_for_each_micro_batch(make, capsys):
    def train(output, **settings):
        return fit(Keeping, train_data=Drawn(make()), output=output, steps=12, **settings)

    inputs = torch.cat(train("unbroken", workers=2).state["inputs"])
    assert [len(batches.unique(dim=0)) for batches in inputs.T.reshape(4, 12, 12)] == [12] * 4
    train("run", workers=1, time_limit=1e-3)
    train("run", workers=0)
    assert_same_run("run", "unbroken")
    assert "warning" not in capsys.readouterr().out


def test_generators_that_were_seeded_alike_still_draw_alike():
    for_image, for_mask = np.random.default_rng(7), np.random.default_rng(7)
    data = Drawn(lambda: torch.tensor([for_image.random(), for_mask.random(), 0, 0]))
    inputs = torch.cat(fit(Keeping, train_data=data).state["inputs"])
    assert torch.equal(inputs[:, 0], inputs[:, 1]) and len(inputs[:, 0].unique()) == 120


@pytest.mark.parametrize("workers", [0, 2])
def test_data_that_still_does_not_repeat_gets_a_warning_in_training_and_is_refused_for_evaluation(workers, capsys):
    data = Drawn(lambda: torch.tensor(np.random.default_rng().random(4), dtype=torch.float32))
    with pytest.raises(UsageError, match="The val data is not repeatable"):
        fit(val_data=data, workers=workers)
    with pytest.raises(UsageError, match="The eval data is not repeatable"):
        fit(train_data=data, workers=workers, steps=1).evaluate(data)
    assert capsys.readouterr().out.count("warning: the train data is not repeatable: batch[0] differs") == 1


Pair = namedtuple("Pair", "x names")


@dataclass(frozen=True, slots=True)
class Record:
    x: torch.Tensor
    names: list
    derived: torch.Tensor = field(init=False, default=None)


class Encoding(UserDict):
    def __init__(self, x, names):
        super().__init__(x=x)
        self.names = names


class Bag:
    def __init__(self, x, names):
        self.x, self.names, self.itself = x, names, self


class Movable:
    def __init__(self, x, names):
        self.x, self.names, self.lengths = x, names, torch.ones(2)

    def to(self, device):
        self.x = self.x.to(device)
        return self


def placed(batch):
    loader = Loader([0], torch.device("meta"), dtype=torch.float64, collate_fn=lambda samples: batch)
    return next(loader.load([Job(0, [0])])).batch


@pytest.mark.parametrize("kind", [Pair, Record, Encoding, Bag, Movable, SimpleNamespace])
def test_any_container_is_placed_and_cast_and_keeps_its_type_and_attributes(kind):
    (batch,) = placed({"inside": [kind(x=torch.ones(2), names=["a", "b"])]})["inside"]
    x = batch["x"] if kind is Encoding else batch.x
    assert (type(batch), batch.names, x.device.type, x.dtype) == (kind, ["a", "b"], "meta", torch.float64)
    assert kind is not Movable or batch.lengths.is_cpu


def test_so_are_mappings_of_any_kind_and_packed_sequences():
    batch = placed(defaultdict(list, x=MappingProxyType({"x": torch.ones(2, dtype=torch.complex64)})))
    assert (batch["absent"], type(batch["x"]), batch["x"]["x"].dtype) == ([], MappingProxyType, torch.complex128)
    packed = placed(pack_sequence([torch.ones(1), torch.ones(2)], enforce_sorted=False))
    assert packed.data.is_meta and packed.data.dtype == torch.float64 and packed.unsorted_indices.is_meta
    assert packed.batch_sizes.tolist() == [2, 1]


class WithRecords(Trainer):
    def build_loaders(self):
        def collate(samples):
            return Record(torch.stack([x for x, _ in samples]), [int(y) for _, y in samples])

        return {"train": self.loader(self.train_data, collate_fn=collate)}, {}

    def compute_loss(self, batch):
        return F.cross_entropy(self.model(batch.x), torch.tensor(batch.names))


def test_a_dataclass_comes_through_workers():
    fit(WithRecords, precision="fp64", workers=1)
    fit(precision="fp64", output="plain")
    assert_near(last_weights(), last_weights("plain"), 1e-12)


def pictures_and_labels():
    files = sorted(write_images("data").glob("*/*"))
    return [Image.open(file).convert("RGB") for file in files], [file.parent.name for file in files]


def to_pixel_values(rows):
    pixels = [torch.tensor(np.array(image)).permute(2, 0, 1) / 255 for image in rows["image"]]
    return {"pixel_values": pixels, "labels": rows["label"]}


@pytest.mark.parametrize("form", ["class labels", "text labels", "transformed"])
def test_a_hugging_face_dataset_trains_as_its_pairs_do(form):
    pictures, names = pictures_and_labels()
    whole = datasets.Dataset.from_dict({"image": pictures, "label": names, "note": names})
    whole = whole if form == "text labels" else whole.class_encode_column("label")
    order = np.random.RandomState(0).permutation(36).tolist()
    train, val = whole.select(order[:24]), whole.select([index for index in order[24:] if names[index] != "blue"])
    classes = ["blue", "green", "red"]
    if form == "transformed":
        train, val = train.with_transform(to_pixel_values), val.with_transform(to_pixel_values)
        pictures = to_pixel_values({"image": pictures, "label": None})["pixel_values"]
    pairs = [(pictures[index], classes.index(names[index])) for index in order]

    def run(output, train, val, **settings):
        config = ImageClassifier.Config(
            model="toys:Stateful", img_size=12, batch_size=12, steps=3, output=output, **settings
        )
        (trainer := ImageClassifier(config, train_data=train, val_data=val)).fit()
        return trainer

    assert run("run", train, val, report=False).classes == classes
    run("pairs", pairs[:24], [pair for pair in pairs[24:] if pair[1]], num_classes=3, report=False)
    assert_same_run("run", "pairs")


def test_a_sample_that_is_no_pair_is_named():
    with pytest.raises(UsageError, match=r"\(image, label\) pairs, but a sample is a dict"):
        fit(ImageClassifier, train_data=[{"image": 1}] * 12)


class Pooled(ImageClassifier):
    gathers = True

    def compute_loss(self, batch):
        return F.cross_entropy(self.gather(self.model(batch[0])), self.gather(batch[1]))


def train_without_bad_images(task, output, **settings):
    torch.manual_seed(0)
    settings |= {"data": "data", "val_fraction": 0, "skip_bad_images": True, "img_size": 4, "no_aug": True}
    config = task.Config(batch_size=2, epochs=1, precision="fp64", output=output, hang_timeout="60s", **settings)
    task(config, model=nn.Sequential(nn.Flatten(), nn.Linear(48, 3))).fit()


def test_a_rank_whose_micro_batch_is_emptied_still_joins_the_gather():
    write_images("data", each=2)
    Path("data/red/0.png").write_bytes(b"")
    on_ranks(2, train_without_bad_images, Pooled, "run")
    train_without_bad_images(ImageClassifier, "alone", grad_accum_steps=2)
    assert_near(last_weights(), last_weights("alone"))


class Fatal(Dataset):
    def __len__(self):
        return 96

    def __getitem__(self, index):
        if Path("run/summary.json").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        return points()[index]


def train_fatal():
    run_command(lambda: fit(train_data=Fatal(), workers=1))


def test_a_killed_worker_is_named():
    ended = start(1, train_fatal)
    assert ended.statuses == [1] and "worker has died" in ended.err and "--workers" in ended.err
    assert "Traceback" not in ended.err


@pytest.mark.parametrize(
    ("flags", "named"), [("--img-size 100000", "--img-size is 100000"), (f"--num-classes {10**15}", "cannot be built")]
)
def test_an_absurd_size_is_named(flags, named):
    ended = command("train", "digits", *flags.split())
    assert ended.statuses == [2] and named in ended.err and "Traceback" not in ended.err


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (lambda x: x[:, : len(x) % 2 + 1], "Reduce them in compute_metrics"),
        (torch.sum, "single value"),
    ],
)
def test_rows_that_cannot_be_joined_are_named(rows, message):
    class Task(Trainer):
        def eval_step(self, batch):
            return {"tokens": Rows(rows(batch[0]))}

    with pytest.raises(UsageError, match=f"The Rows 'tokens'.*{message}"):
        Task(Task.Config(validation_batch_size=4), model=nn.Identity(), val_data=points(7)).evaluate()


class Blank(BatchDataset):
    def __len__(self):
        return 99

    def fetch(self, job, allocate):
        return Fetched([allocate(4).zero_()], 1)


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize(("pins_memory", "held"), [(True, 1), (False, 6)])
def test_batches_are_held_only_to_keep_a_workers_memory_mapped(pins_memory, held):
    loader = Loader(Blank(), torch.device("cpu"), workers=2)
    loader._pools.pins_memory = pins_memory
    seen, most = [], 0
    for fetched in loader.load(Job(number, [number]) for number in range(20)):
        seen.append(weakref.ref(fetched.batch[0]))
        most = max(most, sum(each() is not None for each in seen))
    assert most == held


def train_sparse(optimizer, output):
    class Task(Trainer):
        def build_optimizers(self):
            return {"model": optimizer(self.model.parameters(), lr=0.1)}

    model, data = sparse_problem()
    fit(Task, model, data, output=output, steps=3, sched="constant", precision="fp64", micro_batch_size=4, lr=0.1)
    return model.weight.grad.is_sparse


def sparse_problem():
    torch.manual_seed(0)
    return nn.EmbeddingBag(50, 3, sparse=True), TensorDataset(torch.randint(50, (12, 2)), torch.arange(12) % 3)


@pytest.mark.parametrize("optimizer", [torch.optim.SparseAdam, torch.optim.SGD])
def test_an_optimizer_for_sparse_gradients_gets_them_on_any_ranks(optimizer):
    assert on_ranks(2, train_sparse, optimizer, "run") == [True, True]
    model, data = sparse_problem()
    plain = optimizer(model.double().parameters(), lr=0.1)
    for _ in range(3):
        plain.zero_grad()
        F.cross_entropy(model(data[:][0]), data[:][1]).backward()
        plain.step()
    assert_near(last_weights(), model.state_dict())


class CheckpointedGan(Trainer):
    reentrant = True

    def build_models(self):
        return {"generator": nn.Linear(4, 4), "critic": nn.Linear(4, 1), "spare": nn.Linear(4, 1)}

    def train_step(self, batches):
        def score(batch):
            fake = self.models["generator"](batch[0])
            critic = self.models["critic"]
            return torch.utils.checkpoint.checkpoint(critic, critic(fake).tanh() * fake, use_reentrant=self.reentrant)

        self.update(["critic", "spare"], lambda batch: F.softplus(score(batch)).mean(), batches)
        self.update("generator", lambda batch: F.softplus(-score(batch)).mean(), batches)


def train_gan(reentrant, output):
    CheckpointedGan.reentrant = reentrant
    fit(CheckpointedGan, output=output, precision="fp64", micro_batch_size=3, weight_decay=0.1)


def test_reentrant_checkpointing_trains_with_several_optimizers_on_two_ranks():
    on_ranks(2, train_gan, True, "run")
    train_gan(False, "alone")
    for name in "generator", "critic", "spare":
        assert_near(last_weights(name=name), last_weights("alone", name))


def look_on_rank_0_then_train():
    torch.manual_seed(int(os.environ["RANK"]))
    config = ImageClassifier.Config(data="data", img_size=12, batch_size=12, steps=2, output="run", report=False)
    trainer = ImageClassifier(config, model=Stateful())
    if trainer.accelerator.is_main_process:
        signal.alarm(120)
        print(trainer.model, trainer.classes, trainer.datasets, trainer.loaders, trainer.class_weights)
    trainer.accelerator.wait_for_everyone()
    trainer.fit()
    if trainer.accelerator.is_main_process:
        print(ImageClassifier.load("run", model=Stateful()).model)
    trainer.accelerator.wait_for_everyone()
    return trainer.model.state_dict()


def test_one_rank_alone_may_read_any_property_and_load_a_run():
    write_images("data")
    first, second = on_ranks(2, look_on_rank_0_then_train)
    assert_near(first, second, 0)


class LazilyLabelled(Dataset):
    def __init__(self):
        self.generator, self.torch_generator = np.random.default_rng(0), torch.Generator().manual_seed(5)

    def __len__(self):
        return 48

    @cached_property
    def table(self):
        return self.generator.permutation(48)

    def __getitem__(self, index):
        return torch.tensor([index, self.table[index], self.torch_generator.initial_seed(), 0.0]).float(), 0


def test_what_a_dataset_draws_once_from_its_generator_stays_fixed():
    inputs = torch.cat(fit(Keeping, train_data=LazilyLabelled(), workers=2).state["inputs"]).long()
    assert inputs[:, 1].tolist() == np.random.default_rng(0).permutation(48)[inputs[:, 0]].tolist()
    assert inputs[:, 2].unique().tolist() == [5]


def test_the_generator_of_a_hugging_face_transform_is_seeded(capsys):
    generator = np.random.default_rng()
    data = datasets.Dataset.from_dict({"y": [0] * 48}).with_transform(
        lambda rows: {"x": torch.tensor(generator.random((len(rows["y"]), 4))).float(), **rows}
    )

    class Task(Keeping):
        def build_loaders(self):
            return {"train": self.loader(data, collate_fn=lambda rows: list(default_collate(rows).values()))}, {}

    inputs = torch.cat(fit(Task, workers=2).state["inputs"])
    assert len(inputs[:, 0].unique()) == 120 and "warning" not in capsys.readouterr().out


@dataclass
class Node:
    value: torch.Tensor
    children: list
    parent: "Node | None" = None


def test_a_tree_whose_nodes_know_their_parents_is_placed():
    root = Node(torch.ones(1), [])
    root.children.append(Node(torch.ones(1), [], root))
    moved = placed(root)
    assert moved.value.is_meta and moved.children[0].value.is_meta


def test_a_later_phases_data_is_not_loaded_before_that_phase_starts():
    class Task(Trainer):
        def phases(self):
            return [Phase("first", steps=1, streams=["raw"]), Phase("second", steps=1, streams=["centred"])]

        def start_phase(self, phase):
            if phase.name == "second":
                self.state["centre"] = torch.ones(4)

        def build_loaders(self):
            centred = self.loader(list(points()), on_device=lambda batch: [batch[0] - self.state["centre"], batch[1]])
            return {"raw": self.loader(points()), "centred": centred}, {}

    assert fit(Task).progress.step == 2
