"""Behaviour that tasks share: mixins with settings, `after_step`, `self.ema`, and objects in `self.state`."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch.optim.swa_utils import AveragedModel
from toys import assert_near, assert_same_run, fit, mlp

from trainer import ImageClassifier, Trainer, UsageError
from trainer.settings.flags import parse_config


class Clamping:
    @dataclass
    class Config:
        bound: float = 0.3
        """The largest weight."""

        def __post_init__(self):
            if self.bound <= 0:
                raise ValueError("The bound must be positive.")

    @torch.no_grad()
    def after_step(self):
        super().after_step()
        for parameter in self.model.parameters():
            parameter.clamp_(-self.config.bound, self.config.bound)


class Averaging(Trainer):
    @dataclass
    class Config(Trainer.Config):
        first_averaged: int = 3
        weight_decay: float = 0.25

    def build_models(self):
        models = super().build_models()
        self.state["average"] = AveragedModel(models["model"])
        return models

    def after_step(self):
        super().after_step()
        if self.progress.step >= self.config.first_averaged:
            self.state["average"].update_parameters(self.model)


def test_the_configs_of_mixins_compose_with_the_tasks():
    class Task(Clamping, Averaging, ImageClassifier):
        @dataclass
        class Config(ImageClassifier.Config):
            own: int = 1

    config = parse_config(Task.Config, {"bound": 2}, ["--first-averaged", "5", "--own", "2", "--img-size", "8"], "")
    assert (config.bound, config.first_averaged, config.own, config.img_size) == (2, 5, 2, 8)
    assert config.weight_decay == 0.25
    with pytest.raises(ValueError, match="must be positive"):
        Task.Config(bound=0)
    with pytest.raises(UsageError, match="--batch-size"):
        Task.Config(batch_size=0)
    with pytest.raises(UsageError, match="--hflip"):
        type("Task", (Averaging, ImageClassifier), {}).Config(hflip=2)


def test_a_mixins_config_needs_the_decorator():
    class Undecorated:
        class Config:
            bound: float = 1

    with pytest.raises(UsageError, match="@dataclass"):
        type("Task", (Undecorated, Trainer), {})


def test_after_step_comes_before_the_ema_which_a_task_can_read():
    seen = []

    class Task(Clamping, Trainer):
        def end_epoch(self):
            seen.append((self.ema.training, self.ema[0].weight.abs().max().item()))

    assert Task(model=mlp()).ema is None
    fit(Task, model_ema=True, bound=0.1, lr=1.0, steps=16)
    assert seen == 2 * [(False, pytest.approx(0.1, abs=0.02))] and seen[0][1] <= 0.1 + 1e-7


def test_an_object_with_a_state_dict_is_saved_resumed_and_loaded():
    trainer = fit(Averaging, save_every=1, keep=0, precision="fp64")
    weights = [Averaging.load(f"run/checkpoints/step-{n:08}", model=mlp()).model[0].weight for n in range(3, 11)]
    torch.testing.assert_close(trainer.state["average"].module[0].weight, torch.stack(weights).mean(0))
    shutil.copytree("run", "resumed", ignore=shutil.ignore_patterns("step-0000000[6-9]", "*10", "summary.json"))
    fit(Averaging, save_every=1, keep=0, precision="fp64", output="resumed")
    assert_same_run("run", "resumed")
    assert_near(Averaging.load("run", model=mlp()).state["average"].state_dict(), trainer.state["average"].state_dict())


def test_an_object_that_a_resumed_run_could_not_load_is_refused():
    class Task(Trainer):
        def start_phase(self, phase):
            self.state["average"] = AveragedModel(self.model)

    with pytest.raises(UsageError, match=r"self.state\['average'\] has a state_dict, but is created too late"):
        fit(Task)
    assert not list(Path("run").glob("checkpoints/step-*"))


def test_a_mixin_adds_a_penalty_to_the_default_loss():
    class Task(Trainer):
        def compute_loss(self, batch):
            return torch.tensor(1.0) + super().compute_loss(batch) + 2

    assert fit(Task).progress.metrics["train/loss"] == pytest.approx(
        3 + fit(output="plain").progress.metrics["train/loss"]
    )
