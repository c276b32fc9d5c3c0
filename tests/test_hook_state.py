"""What a task's hooks, layers and optimizers hold is the same on every rank, in the EMA, and after a stop."""

import json
import shutil
import signal
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from accelerate import Accelerator
from processes import on_ranks, start
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset
from toys import assert_near, assert_same_run, fit, last_weights, mlp, points, read_metrics, read_summary

from trainer import Checkpoints, DivergedError, Loss, Phase, Trainer, UsageError, load_weights

SETTINGS = {"steps": 12, "eval_every": 4, "log_every": 1, "micro_batch_size": 6, "precision": "fp64"}


class Stoppable(Trainer):
    """Gets SIGTERM during a step, or during the evaluation that follows one."""

    stop = None

    def after_backward(self, optimizers):
        if self.stop == ("step", self.progress.step + 1):
            signal.raise_signal(signal.SIGTERM)

    def evaluate(self):
        if self.stop == ("evaluation", self.progress.step):
            signal.raise_signal(signal.SIGTERM)
        return super().evaluate()


def train(task, output, stop=None, **settings):
    task.stop = stop
    try:
        return fit(task, mlp(norm=True, dropout=0.2), val_data=points(20, seed=1), output=output, **SETTINGS | settings)
    except SystemExit:
        return None
    finally:
        task.stop = None


class Plateau(Stoppable):
    def lr_factor(self, optimizer):
        return self.state.get("factor", 1.0)

    def end_evaluation(self):
        self.state["factor"] = self.state.get("factor", 1.0) / 2


class ShrinkAndPerturb(Stoppable):
    def end_evaluation(self):
        for parameter in self.model.parameters():
            parameter.data = 0.9 * parameter.data + 0.01 * torch.randn_like(parameter)
        self.meters.update({"shrunk": 1})


class History(Stoppable):
    def compute_metrics(self, totals):
        self.state.setdefault("history", []).append(float(totals["loss"]))
        return {**super().compute_metrics(totals), "seen": len(self.state["history"])}


class GradualUnfreezing(Stoppable):
    def build_models(self):
        self.given_model[0].requires_grad_(False)
        return {"model": self.given_model}

    def build_optimizers(self):
        return {"model": torch.optim.AdamW([p for p in self.model.parameters() if p.requires_grad], lr=0.05)}

    def train_step(self, batches):
        super().train_step(batches)
        if self.progress.step == 2:
            self.model[0].requires_grad_(True)
            self.model[1].eval()
            self.optimizers["model"].add_param_group({"params": self.model[0].parameters(), "lr": 0.01})


class UnfrozenByPhase(Stoppable):
    def phases(self):
        return [Phase("head", steps=2), Phase("all", steps=10)]

    def start_phase(self, phase):
        self.model[0].requires_grad_(phase.name == "all")
        self.model[3].train(phase.name == "head")


@pytest.mark.parametrize("task", [Plateau, ShrinkAndPerturb, History, GradualUnfreezing, UnfrozenByPhase])
def test_what_a_hook_changes_survives_a_stop_at_any_moment(task):
    decay = {} if task is GradualUnfreezing else {"weight_decay": 0.1}
    unbroken = train(task, "unbroken", **decay)
    for stop in ("step", 4), ("evaluation", 4), ("step", 6), ("evaluation", 8):
        assert train(task, "run", stop, **decay) is None
    resumed = train(task, "run", **decay)
    assert_same_run("run", "unbroken")
    finished = train(task, "run", **decay)
    for again in resumed, finished:
        assert_near(again.model.state_dict(), unbroken.model.state_dict(), 0)
        assert again.state == unbroken.state


def test_the_factor_that_end_evaluation_halves_is_used_and_a_fork_has_it():
    train(Plateau, "run", keep=0)
    assert [line["train/lr"] for line in read_metrics()] == [0.05] * 4 + [0.025] * 4 + [0.0125] * 4
    train(Plateau, "fork", fork="run/checkpoints/step-00000004")
    assert_same_run("run", "fork")


def test_weights_that_end_evaluation_changes_do_not_replace_those_that_were_scored():
    train(ShrinkAndPerturb, "run")
    loaded = Trainer.load("run", model=mlp(norm=True), val_data=points(20, seed=1))
    assert loaded.evaluate()["val/loss"] == read_summary()["best"]["metrics"]["val/loss"]


def train_and_return_weights(task=Trainer, **settings):
    with torch.compiler.set_stance("force_eager"):
        return fit(task, micro_batch_size=6, precision="fp64", **settings).model.state_dict()


class GradientNoise(Trainer):
    def after_backward(self, optimizers):
        for parameter in self.model.parameters():
            parameter.grad += 0.1 * torch.randn_like(parameter)


@pytest.mark.parametrize(
    "options", [{"opt": "kron", "opt_kwargs": {"deterministic": False}}, {"task": GradientNoise}], ids=["kron", "noise"]
)
def test_what_runs_on_the_global_gradient_draws_the_same_on_every_rank(options):
    first, second = on_ranks(2, train_and_return_weights, lr=0.01, **options)
    assert_near(first, second, 0)
    assert_near(first, train_and_return_weights(output="alone", lr=0.01, **options))


class DriftingWeights(Trainer):
    def train_step(self, batches):
        super().train_step(batches)
        self.model[0].bias.data += 1e-12 * batches[0][0].mean()


class DriftingState(Trainer):
    def train_step(self, batches):
        super().train_step(batches)
        self.state["centre"] = {"inputs": batches[0][0].mean().item()}


@pytest.mark.parametrize(
    ("task", "name"),
    [(DriftingWeights, "model.0.bias"), (DriftingState, "self.state['centre']['inputs']"), (Trainer, "")],
)
def test_ranks_that_have_drifted_apart_are_stopped_at_a_save(task, name):
    ended = start(2, train_and_return_weights, task, opt="sgd")
    assert ended.statuses == [bool(name)] * 2 and (f"drifted apart: {name} differs" in ended.err) == bool(name)
    assert bool(list(Path("run").glob("checkpoints/step-*"))) != bool(name)


class Annealed(nn.Linear):
    heat = 1.0

    def __init__(self):
        super().__init__(4, 3)

    def forward(self, inputs):
        if self.training:
            self.heat *= 1.05
        return super().forward(inputs) / self.heat

    def get_extra_state(self):
        return {"heat": self.heat}

    def set_extra_state(self, state):
        self.heat = state["heat"]


def heat_after_loading(source):
    return fit(model=Annealed(), output="second", initial_checkpoint=source, steps=1, micro_batch_size=6).model.heat


def test_extra_state_is_carried_wherever_weights_are():
    val = points(20, seed=1)
    fit(model=Annealed(), val_data=val, model_ema=True, micro_batch_size=6)
    loaded = Trainer.load("run/checkpoints/step-00000010", weights="ema", model=Annealed(), val_data=val)
    assert loaded.evaluate()["val/loss"] == read_metrics()[-1]["val_ema/loss"]
    assert loaded.model.heat == pytest.approx(1.05**10)
    loaded.export("export")
    torch.save({"state_dict": loaded.model.state_dict()}, "weights.pth")
    for source in "export", "export/model.safetensors", "weights.pth":
        report = load_weights(model := Annealed(), source)
        assert (model.heat, report.missing, report.unexpected) == (loaded.model.heat, [], [])
    assert on_ranks(2, heat_after_loading, "export") == [pytest.approx(1.05**11)] * 2


def test_a_model_that_reads_its_version_number_loads():
    checkpoints, model = Checkpoints(Accelerator(cpu=True), "saved"), torchvision.models.mnasnet0_5(num_classes=2)
    other = torchvision.models.mnasnet0_5(num_classes=2)
    checkpoints.load(checkpoints.save(1, {"model": model}), {"model": other})
    assert_near(other.state_dict(), model.state_dict(), 0)


class Climbing(Trainer):
    """Each step adds 1/64 to the one weight."""

    def compute_loss(self, batch):
        weight = self.model["weight"]
        return -(weight.real + weight.imag if weight.is_complex() else weight).sum()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.complex64])
def test_16_bit_and_complex_weights_learn_and_are_averaged_in_float32(dtype):
    settings = {"opt": "momentum", "momentum": 0, "lr": 1 / 64, "sched": "constant", "steps": 100}
    model = nn.ParameterDict({"weight": torch.ones(1, dtype=dtype)})
    fit(Climbing, model, val_data=points(4), model_ema=True, model_ema_decay=0.9, **settings)
    average = 1 + 1 / 64
    for step in range(2, 101):
        decay = min(0.9, 1 - step ** (-2 / 3))
        average = decay * average + (1 - decay) * (1 + step / 64)
    saved = last_weights(name="model_ema")["weight"]
    assert saved.dtype == model["weight"].dtype == torch.promote_types(dtype, torch.float32)
    assert saved.real.item() == pytest.approx(average, abs=1e-5)
    loaded = Climbing.load("run/checkpoints/step-00000100", weights="ema", model=model, val_data=points(4))
    assert loaded.evaluate()["val/loss"] == read_metrics()[-1]["val_ema/loss"]


def test_state_comes_back_in_its_order_and_with_its_types():
    checkpoints, point = Checkpoints(Accelerator(cpu=True), "saved"), namedtuple("Point", "x y")
    flat = {"b": torch.ones(1), "a": torch.zeros(1)}
    typed = {
        "ordered": OrderedDict(z=1, a=2),
        "counts": Counter("aab"),
        "lists": defaultdict(list, a=[1]),
        "window": deque([1, 2], maxlen=3),
        "seen": {3, 1},
        "shape": torch.Size([2, 3]),
        "point": point(1, 2),
        "third": np.float32(1 / 3),
        "array": np.arange(4, dtype=np.uint16).reshape(2, 2).T,
    }
    restored = {"flat": {}, "typed": {}}
    checkpoints.load(checkpoints.save(1, {"flat": flat, "typed": typed}), restored)
    assert repr(restored) == repr({"flat": flat, "typed": typed})


class Older(Trainer):
    @dataclass(kw_only=True)
    class Config(Trainer.Config):
        pass


class Newer(Trainer):
    @dataclass(kw_only=True)
    class Config(Trainer.Config):
        penalty: float = 0.0
        label: str | None = None

        def __post_init__(self):
            super().__post_init__()
            self.label = self.label or f"seed {self.seed}"


Newer.__qualname__ = Older.__qualname__ = "Task"


def test_a_setting_that_a_config_has_gained_is_compared_with_its_default():
    fit(Older, time_limit=1e-3)
    with pytest.raises(UsageError, match=r"--penalty was 0\.0 and is now 0\.5"):
        fit(Newer, penalty=0.5)
    shutil.copytree("run", "changed")
    assert fit(Newer).progress.step == 10
    fit(Newer, output="changed", penalty=0.5, accept_changes=True)
    last_start = json.loads(Path("changed/provenance.jsonl").read_text().splitlines()[-1])
    assert last_start["changes"] == {"--penalty": [0.0, 0.5]}


class Unlabelled(Trainer):
    """In the second step, no sample has a label."""

    def compute_loss(self, batch):
        counts = torch.full_like(batch[1], self.progress.step != 1)
        losses = F.cross_entropy(self.model(batch[0]), batch[1], reduction="none") * counts
        return Loss(losses.sum() / counts.sum().clamp(min=1), weight=counts.sum())


def test_a_batch_of_no_weight_is_the_same_cut_and_uncut():
    fit(Unlabelled, output="uncut", precision="fp64", weight_decay=0.1)
    on_ranks(2, train_and_return_weights, Unlabelled, weight_decay=0.1)
    assert read_metrics()[-1]["train/skipped"] == 0
    assert_near(last_weights(), last_weights("uncut"))


def test_a_mean_over_nothing_is_skipped_cut_and_uncut():
    data = TensorDataset(points(12)[:][0], torch.full((12,), -100))
    for output, size in ("cut", 6), ("uncut", 12):
        with pytest.raises(DivergedError, match="not finite in 2 of the steps up to step 2"):
            fit(train_data=data, output=output, steps=2, micro_batch_size=size)


class LateUnfreezing(GradualUnfreezing):
    def train_step(self, batches):
        Trainer.train_step(self, batches)
        self.model[0].requires_grad_(True)


class Growing(Trainer):
    def end_epoch(self):
        self.model.register_buffer("mask", torch.ones(3))


@pytest.mark.parametrize(
    ("task", "message"), [(LateUnfreezing, "model.0.bias and others was unfrozen"), (Growing, "gained or lost mask")]
)
def test_a_change_that_cannot_work_stops_the_run(task, message):
    with pytest.raises(UsageError, match=message):
        fit(task)


def test_a_parameter_that_is_frozen_during_a_run_stops_moving():
    class Freezing(Trainer):
        def end_epoch(self):
            self.model[0].requires_grad_(False)

    fit(Freezing, keep=0)
    assert torch.equal(
        load_file("run/checkpoints/step-00000008/model.safetensors")["0.weight"], last_weights()["0.weight"]
    )


class HeadOnly(nn.Sequential):
    def state_dict(self):
        return self[-1].state_dict()


def test_the_ema_of_a_model_with_its_own_state_dict_is_saved():
    fit(model=HeadOnly(*mlp()), model_ema=True)
    assert last_weights(name="model_ema").keys() == {"weight", "bias"}
    assert not torch.equal(last_weights(name="model_ema")["weight"], last_weights()["weight"])
