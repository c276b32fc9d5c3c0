"""Small odd programs, drawn by a seed, keep the promises against a plain float64 loop, or get a UsageError.

Every step takes the whole dataset, so the plain loop needs no knowledge of the order. ODD_PROGRAMS=500 draws more.
"""

import os
import random
from collections import Counter, OrderedDict, UserDict, defaultdict, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from processes import on_ranks
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint
from toys import assert_same_run, read_metrics

from trainer import Loss, Trainer, UsageError

WIDTH, SAMPLES, STEPS, LR, DECAY = 4, 12, 6, 0.05, 0.5
PROGRAMS, GROUP = int(os.environ.get("ODD_PROGRAMS", 48)), 12

# ---- Layers, each from WIDTH numbers to WIDTH numbers ----


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.linear(x).tanh()


class Tied(Layer):
    def __init__(self):
        super().__init__()
        self.second = nn.Linear(WIDTH, WIDTH)
        self.second.weight = self.linear.weight

    def forward(self, x):
        return self.second(super().forward(x))


class Unused(Layer):
    def forward(self, x):
        return x


class Frozen(Layer):
    def __init__(self):
        super().__init__()
        self.linear.weight.requires_grad_(False)


class ScalarAndEmpty(Layer):
    def __init__(self):
        super().__init__()
        self.gain, self.nothing = nn.Parameter(torch.tensor(1.5)), nn.Parameter(torch.empty(0, 3))

    def forward(self, x):
        return self.gain * super().forward(x) + self.nothing.sum()


class Transposed(Layer):
    def __init__(self):
        super().__init__()
        self.linear.weight = nn.Parameter(torch.randn(WIDTH, WIDTH).T)


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.filter = nn.Parameter(torch.randn(WIDTH // 2 + 1, dtype=torch.complex128))
        self.register_buffer("phase", torch.randn(WIDTH // 2 + 1, dtype=torch.complex128))

    def forward(self, x):
        spectrum = torch.fft.rfft(x) * self.filter * self.phase
        return x + torch.cat([spectrum.real, spectrum.imag[:, 1:2]], dim=1).tanh()


class SparseTable(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.EmbeddingBag(9, WIDTH, sparse=True)

    def forward(self, x):
        return x + self.table((x > 0).long() + torch.arange(0, 2 * WIDTH, 2))


class SparseLookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(3, WIDTH))

    def forward(self, x):
        return x + F.embedding((x[:, 0] > 0).long(), self.table, sparse=True)


class Reentrant(Layer):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=True) if x.requires_grad else super().forward(x)


class Recomputed(Layer):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class OddBuffers(Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("expanded", torch.tensor([0.5]).expand(WIDTH))
        self.register_buffer("mask", torch.arange(WIDTH) != 1)
        self.register_buffer("floor", torch.tensor(-torch.inf))
        self.register_buffer("cache", torch.ones(WIDTH), persistent=False)
        self.register_buffer("absent", None)

    def forward(self, x):
        return (super().forward(x) * self.expanded * self.mask * self.cache).clamp(min=self.floor) + x


class Graph(Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("edges", self.sparse(torch.eye(WIDTH).roll(1, 0) + torch.eye(WIDTH)))

    def sparse(self, matrix):
        return matrix.to_sparse()

    def forward(self, x):
        return (self.edges @ super().forward(x).T).T


class CompressedGraph(Graph):
    def sparse(self, matrix):
        return matrix.to_sparse_csr()


class Counting(Layer):
    """Its buffer and its extra state count training passes, and both scale the output."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros((), dtype=torch.long))
        self.passes = 0

    def forward(self, x):
        if self.training:
            self.calls = self.calls + 1
            self.passes += 1
        return super().forward(x) * (1 + 0.1 * self.calls + 0.2 * self.passes)

    def get_extra_state(self):
        return {"passes": self.passes, "note": [torch.tensor(1.0), "text"]}

    def set_extra_state(self, state):
        self.passes = state["passes"]


class LateBuffer(Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("offset", None)

    def forward(self, x):
        if self.offset is None:
            self.offset = torch.ones(WIDTH)
        return super().forward(x) + self.offset


class LazyNorm(nn.LazyBatchNorm1d):
    def __init__(self):
        super().__init__(affine=False)


LAYERS = [Layer, Tied, Unused, Frozen, ScalarAndEmpty, Transposed, Spectral, SparseTable, SparseLookup, Reentrant]
LAYERS += [Recomputed, OddBuffers, Graph, CompressedGraph, Counting]

# ---- Batches: how inputs and targets are wrapped, and taken out again ----

Pair = namedtuple("Pair", "x y")


@dataclass(frozen=True, slots=True)
class Record:
    x: torch.Tensor
    y: torch.Tensor


class Movable:
    def __init__(self, x, y):
        self.x, self.y = x, y

    def to(self, device):
        return Movable(self.x.to(device), self.y.to(device))


def by_attribute(batch):
    return batch.x, batch.y


def by_key(batch):
    return batch["x"], batch["y"]


BATCHES = {
    "list": (lambda x, y: [x, y], tuple),
    "namedtuple": (Pair, by_attribute),
    "dataclass": (Record, by_attribute),
    "namespace": (lambda x, y: SimpleNamespace(x=x, y=y), by_attribute),
    "movable": (Movable, by_attribute),
    "defaultdict": (lambda x, y: defaultdict(list, x=x, y=y), lambda batch: (batch["x"], batch["y"], *batch["none"])),
    "userdict": (lambda x, y: UserDict(x=x, y=y, names=["a"] * len(x)), by_key),
    "packed": (
        lambda x, y: {"x": pack_sequence(list(x), enforce_sorted=False), "y": y},
        lambda batch: (pad_packed_sequence(batch["x"], batch_first=True)[0], batch["y"]),
    ),
}

# ---- Optimizers. The first three are the Config's, and the plain loop builds the same by hand. ----

FROM_CONFIG = ("adamw", "momentum", "adagrad")
OPTIMIZERS = {
    "adamw": lambda parameters: torch.optim.AdamW(parameters, LR, eps=1e-3, weight_decay=0),
    "momentum": lambda parameters: torch.optim.SGD(parameters, LR, momentum=0.9),
    "adagrad": lambda parameters: torch.optim.Adagrad(parameters, LR, eps=1e-3),
    "own rmsprop": lambda parameters: torch.optim.RMSprop(parameters, LR / 10, eps=1e-3, momentum=0.5),
    "own sgd": lambda parameters: torch.optim.SGD(parameters, LR, momentum=0.5, nesterov=True),
    "own groups": lambda parameters: torch.optim.Adam(
        [{"params": parameters[::2], "weight_decay": 0.1}, {"params": parameters[1::2], "lr": LR / 3}], LR, eps=1e-3
    ),
}

# ---- Hooks. Each gets the Trainer, or the plain loop's stand-in for it. ----


def halve_the_factor(task):
    task.state["factor"] = task.state["factor"] / 2


def rebind_the_state(task):
    task.state = {**task.state, "factor": task.state["factor"] * 0.9}


def keep_odd_state(task):
    seen = task.state.setdefault("seen", {"b": defaultdict(list), "a": Counter(), "c": OrderedDict(z=np.float32(0.1))})
    seen["b"][len(seen["b"])].append(np.arange(2))
    seen["a"]["calls"] += 1
    seen["c"]["z"] *= np.float32(1.1)
    seen["c"].move_to_end("z")
    task.state["factor"] = torch.tensor(float(seen["c"]["z"]) * seen["a"]["calls"] + (next(iter(seen)) == "b"))


def shrink_the_head(task):
    task.model[-1].weight.data.mul_(0.9)


def toggle_the_bias(task):
    task.model[-1].bias.requires_grad_(not task.model[-1].bias.requires_grad)


def toggle_the_mode(task):
    task.model[1].train(not task.model[1].training)


def forget_the_moments(task):
    for moment in task.optimizers["model"].state[task.model[-1].weight].values():
        if isinstance(moment, torch.Tensor) and moment.ndim:
            moment.mul_(0.5)


HOOKS = [halve_the_factor, rebind_the_state, keep_odd_state, shrink_the_head, toggle_the_bias, toggle_the_mode]
HOOKS += [forget_the_moments]


def draw(seed):
    """The first programs go through the kinds in turn, so that each is met however few are drawn."""
    choose = random.Random(seed)
    return SimpleNamespace(
        seed=seed,
        layers=[LAYERS[seed % len(LAYERS)], choose.choice(LAYERS * 2 + [LateBuffer, LazyNorm])],
        batch=list(BATCHES)[seed % len(BATCHES)],
        optimizer=choose.choice(list(OPTIMIZERS)),
        end_epoch=choose.choice([None, *HOOKS]),
        end_evaluation=HOOKS[seed % len(HOOKS)],
        is_weighted=choose.random() < 0.5,
        has_scheduler=choose.random() < 0.05,
        clip_grad=choose.choice([None, 0.1]),
        ema=choose.random() < 0.5,
        micro_batch_size=choose.choice([3, 5, 6]),
        stop_at=choose.randrange(1, STEPS),
        stops_before_evaluating=choose.random() < 0.5,
    )


def build_model(program):
    torch.manual_seed(program.seed)
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), *(kind() for kind in program.layers), nn.Linear(WIDTH, 2))


def build_data(seed):
    generator = torch.Generator().manual_seed(seed)
    return [
        tuple(torch.randn(size, generator=generator, dtype=torch.float32) for size in (WIDTH, 2))
        for _ in range(SAMPLES)
    ]


def stacked(samples):
    return [torch.stack(column) for column in zip(*samples, strict=True)]


def loss_of(task, program, x, y):
    """And its weight. Most samples weigh nothing, so some micro-batches have no weight at all."""
    errors = (task.model(x) - y).square().mean(1) * task.state["factor"]
    weights = (y[:, 0] > 0.5) * y[:, 1].abs() if program.is_weighted else torch.ones_like(errors)
    return (errors * weights).sum() / weights.sum().clamp(min=1e-30), weights.sum()


class Interrupt(Exception):
    pass


class Odd(Trainer):
    def __init__(self, config, program=None, stops=False, **inputs):
        super().__init__(config, **inputs)
        self.program, self.stops = program, stops
        self.state["factor"] = torch.tensor(1.0)

    def build_loaders(self):
        def collate(samples):
            return BATCHES[self.program.batch][0](*stacked(samples))

        train, val = (self.loader(build_data(seed), collate_fn=collate) for seed in (0, 1))
        return {"train": train}, {"val": val}

    def build_optimizers(self):
        if self.program.optimizer in FROM_CONFIG:
            optimizer = self.optimizer(self.model)
        else:
            optimizer = OPTIMIZERS[self.program.optimizer](list(self.model.parameters()))
        if self.program.has_scheduler:
            self.scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        return {"model": optimizer}

    def compute_loss(self, batch):
        loss, weight = loss_of(self, self.program, *BATCHES[self.program.batch][1](batch))
        return Loss(loss, weight=weight)

    def train_step(self, batches):
        if self.stops and self.progress.step >= self.program.stop_at:
            raise Interrupt
        super().train_step(batches)

    def evaluate(self):
        if self.stops and self.program.stops_before_evaluating and self.progress.step == self.program.stop_at:
            raise Interrupt
        return super().evaluate()

    def end_epoch(self):
        if self.program.end_epoch:
            self.program.end_epoch(self)

    def end_evaluation(self):
        self.program.end_evaluation(self)


def train(program, output, stops=False):
    settings = {"batch_size": SAMPLES, "steps": STEPS, "eval_every": 2, "save_every": 1, "log_every": 1}
    settings |= {"precision": "fp64", "sched": "constant", "report": False, "output": f"{program.seed}/{output}"}
    settings |= {"micro_batch_size": program.micro_batch_size, "clip_grad": program.clip_grad}
    settings |= {"model_ema": True, "model_ema_decay": DECAY} if program.ema else {}
    if program.optimizer in FROM_CONFIG:
        settings |= {"opt": program.optimizer, "lr": LR}
        settings |= {"opt_kwargs": {"eps": 1e-3}} if program.optimizer != "momentum" else {}
    task = Odd(Odd.Config(**settings), program, stops, model=build_model(program))
    task.fit()
    return task


def plain_loop(program):
    """The final parameters, and the losses of training and of evaluation."""
    model = build_model(program)
    optimizer = OPTIMIZERS[program.optimizer](list(model.parameters()))
    task = SimpleNamespace(model=model, state={"factor": torch.tensor(1.0)}, optimizers={"model": optimizer})
    train_set, val_set = ([column.double() for column in stacked(build_data(seed))] for seed in (0, 1))
    losses = {}
    for step in range(1, STEPS + 1):
        model.zero_grad()
        loss, _ = loss_of(task, program, *train_set)
        loss.backward()
        for parameter in model.parameters():
            parameter.grad = None if parameter.grad is None else parameter.grad.to_dense()
        if program.clip_grad:
            nn.utils.clip_grad_norm_(model.parameters(), program.clip_grad)
        optimizer.step()
        losses[step, "train/loss"] = loss.item()
        if program.end_epoch:
            program.end_epoch(task)
        if step % 2 == 0:
            modes = {layer: layer.training for layer in model.modules()}
            model.eval()
            with torch.no_grad():
                losses[step, "val/loss"] = loss_of(task, program, *val_set)[0].item()
            for layer, mode in modes.items():
                layer.training = mode
            program.end_evaluation(task)
    return dict(model.named_parameters()), losses


def outcome(program):
    """Raises unless the program is refused, or is right when it runs unbroken and when it is stopped and resumed."""
    try:
        unbroken = train(program, "unbroken")
    except UsageError:
        return "refused"
    parameters, losses = plain_loop(program)
    torch.testing.assert_close(dict(unbroken.model.named_parameters()), parameters, rtol=0, atol=1e-9)
    lines = read_metrics(f"{program.seed}/unbroken")
    logged = {(line["step"], name): line[name] for line in lines for name in ("train/loss", "val/loss") if name in line}
    assert logged == pytest.approx(losses, abs=1e-9)

    with pytest.raises(Interrupt):
        train(program, "resumed", stops=True)
    unbroken.accelerator.wait_for_everyone()
    resumed = train(program, "resumed")
    assert_same_run(f"{program.seed}/unbroken", f"{program.seed}/resumed")
    torch.testing.assert_close(list(resumed.model.parameters()), list(unbroken.model.parameters()), rtol=0, atol=0)

    for weights, name in [("model", "val/loss"), ("ema", "val_ema/loss")][: 1 + program.ema]:
        last = f"{program.seed}/unbroken/checkpoints/step-{STEPS:08d}"
        loaded = Odd.load(last, weights=weights, model=build_model(program))
        loaded.program = program
        assert loaded.evaluate()["val/loss"] == lines[-1][name]
    return "right"


def outcomes(seeds):
    torch.set_default_dtype(torch.float64)
    results = {}
    for seed in seeds:
        try:
            results[seed] = outcome(draw(seed))
        except BaseException as error:
            error.add_note(f"The program is {draw(seed)}")
            raise
    return results


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("first", range(0, PROGRAMS, GROUP))
def test_an_odd_program_is_right_or_refused(first, ranks):
    programs = list(map(draw, range(first, first + GROUP)))
    must_be_refused = [each.has_scheduler or bool({LateBuffer, LazyNorm} & {*each.layers}) for each in programs]
    expected = {each.seed: "refused" if must else "right" for each, must in zip(programs, must_be_refused, strict=True)}
    assert on_ranks(ranks, outcomes, list(expected)) == [expected] * ranks
