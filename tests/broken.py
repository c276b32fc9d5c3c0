"""Subclasses that each break a promise in one way, and some that only look as if they did."""

import dataclasses
import random
import time
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from toys import mlp, points

from trainer import Loss, Phase, Trainer


class Sound(Trainer):
    def build_models(self):
        return {"model": mlp(norm=True, dropout=0.1)}

    def build_loaders(self):
        return {"train": self.loader(points())}, {"val": self.loader(points(20, seed=1))}

    def compute_loss(self, batch):
        return F.cross_entropy(self.model(batch[0]), batch[1]) * self.factor()

    def factor(self):
        return 1.0


class Untidy(Sound):
    """Attributes that hold nothing which matters."""

    def compute_loss(self, batch):
        self.last_batch, self.when = batch, time.perf_counter()
        return super().compute_loss(batch)

    def compute_metrics(self, totals):
        self.last_totals = totals
        return super().compute_metrics(totals)


class PlainAttribute(Sound):
    warmth = 1.0

    def end_epoch(self):
        self.warmth *= 0.5

    def factor(self):
        return self.warmth


class InAnObject(Sound):
    def build_models(self):
        self.schedule_state = SimpleNamespace(warmth=1.0)
        return super().build_models()

    def end_epoch(self):
        self.schedule_state.warmth *= 0.5

    def factor(self):
        return self.schedule_state.warmth


class SlowFuse(Sound):
    """Its model's count is lost on resuming, though nothing reads it for a thousand steps."""

    def train_step(self, batches):
        self.model.count = getattr(self.model, "count", 0) + 1
        super().train_step(batches)

    def factor(self):
        return 1.0 if getattr(self.model, "count", 0) < 1000 else 0.5


class SetByPhase(Sound):
    def phases(self):
        return [Phase("first", steps=100), Phase("second", steps=100)]

    def start_phase(self, phase):
        if phase.name == "second":
            self.model[1].eval()


class Drifting(Sound):
    def train_step(self, batches):
        super().train_step(batches)
        self.state["centre"] = torch.cat([inputs for inputs, _ in batches]).mean(0)


class PrivateGenerator(Sound):
    def build_models(self):
        self.generator = torch.Generator().manual_seed(0)
        return super().build_models()

    def compute_loss(self, batch):
        noise = torch.randn(batch[0].shape, generator=self.generator) if self.model.training else 0
        return super().compute_loss([batch[0] + noise, batch[1]])


class Noisy(torch.utils.data.Dataset):
    def __init__(self):
        self.points, self.random = points(), random.Random(0)

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        return self.points[index][0] + self.random.random(), self.points[index][1]


class GeneratorInDataset(Sound):
    def build_loaders(self):
        return {"train": self.loader(Noisy())}, {"val": self.loader(Noisy())}


class Unseeded(Sound):
    def factor(self):
        return np.random.default_rng().random() if self.model.training else 1.0


class Summed(Sound):
    def compute_loss(self, batch):
        return F.cross_entropy(self.model(batch[0]), batch[1], reduction="sum")


class UnweightedMean(Sound):
    def compute_loss(self, batch):
        return F.cross_entropy(self.model(batch[0]), batch[1], weight=torch.tensor([1, 5, 9], dtype=self.dtype))


class Tempered(nn.Linear):
    heat = 1.0

    def forward(self, inputs):
        return super().forward(inputs) / self.heat


class UnsavedInModel(Sound):
    """Set anew in each step, so resuming is sound; but the saved file does not know it."""

    def build_models(self):
        return {"model": Tempered(4, 3)}

    def train_step(self, batches):
        self.model.heat = 2.0 + self.progress.step
        super().train_step(batches)


class Hidden(Sound):
    def build_models(self):
        generator = np.random.default_rng(0)
        self.factor = lambda: generator.random()
        return super().build_models()


class Cached(torch.utils.data.Dataset):
    def __init__(self):
        self.points, self.cache, self.class_weights = points(), {}, torch.tensor([1.0, 2.0, 3.0])

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        return self.cache.setdefault(index, self.points[index])


class Idiomatic(Sound):
    """Sound, with a cache, a constant of the default dtype, `.float()`, and a look at its own dataset."""

    def build_loaders(self):
        return {"train": self.loader(Cached())}, {"val": self.loader(points(20, seed=1))}

    def compute_loss(self, batch):
        weights = self.loaders["train"].dataset.class_weights
        return Loss(F.cross_entropy(self.model(batch[0]), batch[1], weights).float(), weight=weights[batch[1]].sum())


class SharedNoise(Sound):
    def compute_loss(self, batch):
        noise = torch.randn(batch[0].shape, generator=self.rng)
        return super().compute_loss([batch[0] + noise, batch[1]])


class Plateau(Sound):
    def end_evaluation(self):
        self.state["warmth"] = self.factor() / 2

    def factor(self):
        return self.state.get("warmth", 1.0)


class SetAfterEvaluation(InAnObject):
    def end_epoch(self):
        pass

    def end_evaluation(self):
        super().end_epoch()


class Tally(dict):
    pass


class OwnKindOfState(Sound):
    def start_phase(self, phase):
        self.state["seen"] = Tally(steps=0)


class Scaled(Cached):
    scale = 1.0

    def __getitem__(self, index):
        return self.points[index][0] * self.scale, self.points[index][1]


class Curriculum(Sound):
    def build_loaders(self):
        self.data = Scaled()
        return {"train": self.loader(self.data)}, {}

    def end_epoch(self):
        self.data.scale *= 2


class MeanOfMeans(Sound):
    @dataclasses.dataclass(kw_only=True)
    class Config(Sound.Config):
        lower_is_better: bool = True

    def eval_step(self, batch):
        return {"worst": self.model(batch[0]).max(), "weight": 1}


class Clocked(Cached):
    def __getitem__(self, index):
        return self.points[index][0] + time.perf_counter() % 1, self.points[index][1]


class Careless(Sound):
    def build_models(self):
        return {"model": mlp(dropout=0.1).eval()}

    def build_loaders(self):
        return {"train": self.loader(Clocked())}, {}

    def build_optimizers(self):
        return {"model": torch.optim.SGD(self.model.parameters(), lr=0.1)}
