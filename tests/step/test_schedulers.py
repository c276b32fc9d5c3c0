"""torch's schedulers, and optimizers that are evaluated at other weights than they train, beside plain loops."""

import shutil
from pathlib import Path

import pytest
import schedulefree
import timm.scheduler
import torch
import torch.nn.functional as F
from processes import on_ranks
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import DataLoader, TensorDataset
from toys import (
    assert_near,
    assert_same_run,
    copy_as_if_killed,
    last_checkpoint,
    last_weights,
    mlp,
    points,
    read_metrics,
)

from trainer import Trainer, UsageError

EPOCHS, STEPS_IN_EPOCH = 6, 4
INPUTS, LABELS = points(48).tensors
TRAIN = TensorDataset(INPUTS.double(), LABELS)
WORSENING = TensorDataset(INPUTS.double(), (LABELS + 1) % 3)

SCHEDULERS = {
    "OneCycleLR": lambda o: schedulers.OneCycleLR(o, 0.3, total_steps=24),
    "CyclicLR": lambda o: schedulers.CyclicLR(o, 0.01, 0.3, 5, scale_fn=lambda cycle: 1 / cycle),
    "CosineAnnealingLR": lambda o: schedulers.CosineAnnealingLR(o, 24),
    "CosineAnnealingWarmRestarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 7, 2),
    "MultiStepLR": lambda o: schedulers.MultiStepLR(o, [7, 15]),
    "LambdaLR": lambda o: schedulers.LambdaLR(o, lambda step: 1 / (1 + step)),
    "MultiplicativeLR": lambda o: schedulers.MultiplicativeLR(o, lambda step: 0.9),
    "SequentialLR": lambda o: schedulers.SequentialLR(
        o, [schedulers.LinearLR(o, 0.1, total_iters=14), schedulers.PolynomialLR(o, 10)], [14]
    ),
    "ChainedScheduler": lambda o: schedulers.ChainedScheduler(
        [schedulers.ConstantLR(o, 0.5, 15), schedulers.ExponentialLR(o, 0.95)]
    ),
    "ReduceLROnPlateau": lambda o: schedulers.ReduceLROnPlateau(o, factor=0.5, patience=1),
}


def sgd(model):
    return torch.optim.SGD([{"params": model[0].parameters()}, {"params": model[4].parameters(), "lr": 0.2}], 0.1, 0.9)


def plain_loop(build_optimizer, build_scheduler=None, by_epoch=False):
    model = mlp().double()
    optimizer = build_optimizer(model)
    scheduler = build_scheduler and build_scheduler(optimizer)
    is_plateau = isinstance(scheduler, schedulers.ReduceLROnPlateau)
    getattr(optimizer, "train", lambda: None)()
    for _ in range(EPOCHS):
        for inputs, labels in DataLoader(TRAIN, 12):
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            if scheduler and not (is_plateau or by_epoch):
                scheduler.step()
        if is_plateau:
            scheduler.step(F.cross_entropy(model(WORSENING.tensors[0]), WORSENING.tensors[1]).item())
        elif by_epoch:
            scheduler.step()
    getattr(optimizer, "eval", lambda: None)()
    return model


def train(optimizer=sgd, scheduler=None, output="run", task=Trainer, batch=12, **settings):
    defaults = {"epochs": EPOCHS, "precision": "fp64", "report": False, "keep": 0, "save_every": 5, "log_every": 1}
    data = {"train_data": DataLoader(TRAIN, batch), "val_data": WORSENING}
    config = task.Config(output=output, **defaults | settings)
    task(config, model=mlp(), optimizer=optimizer, scheduler=scheduler, **data).fit()


def copy_until(step):
    """The folder "resumed" is then the run as it was when it was killed after that step."""
    shutil.rmtree("resumed", ignore_errors=True)
    later = [f"step-{each:08}" for each in range(step + 1, 25)]
    shutil.copytree("run", "resumed", ignore=shutil.ignore_patterns(*later, "summary.json"))


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_gives_the_plain_loops_weights_and_resumes_exactly(name):
    train(scheduler=SCHEDULERS[name])
    assert_near(last_weights(), plain_loop(sgd, SCHEDULERS[name]).state_dict())
    assert len({row["train/lr"] for row in read_metrics()}) > 1
    assert {file.suffix for file in last_checkpoint().iterdir()} == {".json", ".safetensors"}
    assert "warning" not in Path("run/log.txt").read_text().lower()
    for step in 10, 12:  # The second is a step with an evaluation, after which the plateau lowers the rate.
        copy_until(step)
        train(scheduler=SCHEDULERS[name], output="resumed")
        assert_same_run("run", "resumed")


def plateau_on_halves():
    train(scheduler=SCHEDULERS["ReduceLROnPlateau"], batch=6)


def test_a_plateau_lowers_the_rate_on_every_rank():
    on_ranks(2, plateau_on_halves)
    assert_near(last_weights(), plain_loop(sgd, SCHEDULERS["ReduceLROnPlateau"]).state_dict())


def halving_on_halves():
    train(
        scheduler=lambda optimizer: schedulers.StepLR(optimizer, 2, 0.5),
        scheduler_interval="epoch",
        batch=6,
        output="two",
    )


def test_a_scheduler_that_is_stepped_by_epoch_gives_the_plain_loops_weights_on_any_ranks_and_resumes_exactly():
    settings = {"scheduler": lambda optimizer: schedulers.StepLR(optimizer, 2, 0.5), "scheduler_interval": "epoch"}
    expected = plain_loop(sgd, settings["scheduler"], by_epoch=True).state_dict()
    train(**settings)
    on_ranks(2, halving_on_halves)
    for run in "run", "two":
        assert_near(last_weights(run), expected)
        assert "warning" not in Path(run, "log.txt").read_text().lower()
    for step in 10, 12:
        copy_until(step)
        train(**settings, output="resumed")
        assert_same_run("run", "resumed")


def test_stepping_by_epoch_warns_of_a_scheduler_that_is_sized_in_steps_or_missing():
    train(scheduler=SCHEDULERS["OneCycleLR"], scheduler_interval="epoch")
    assert "sized for 24 steps, but is stepped once for each of the run's 6 epochs" in Path("run/log.txt").read_text()
    train(scheduler_interval="epoch", output="none")
    assert "has no effect without a torch scheduler" in Path("none/log.txt").read_text()


def test_the_start_gives_the_range_of_the_parameter_groups_learning_rates():
    train(epochs=1)
    assert "SGD, lr 0.1 to 0.2 by parameter group" in Path("run/log.txt").read_text()


@pytest.mark.parametrize(
    "build",
    [
        lambda o: schedulers.StepLR(o, 2),
        lambda o: schedulers.CosineAnnealingLR(o, 6),
        lambda o: schedulers.ExponentialLR(o, 0.6),
        lambda o: schedulers.LambdaLR(o, lambda epoch: max(0, 1 - epoch / 6)),
        lambda o: schedulers.SequentialLR(o, [schedulers.ConstantLR(o, 0.5, 1), schedulers.StepLR(o, 2)], [1]),
    ],
)
def test_a_scheduler_that_counts_epochs_is_refused_until_the_interval_is_named(build):
    with pytest.raises(UsageError, match="give --scheduler-interval epoch"):
        train(scheduler=build)
    assert not Path("run").exists()
    for interval in "step", "epoch":
        train(scheduler=build, scheduler_interval=interval, output=interval)
    assert read_metrics("epoch")[1]["train/lr"] >= 0.1


def test_one_that_only_decays_steeply_gets_a_warning():
    train(scheduler=lambda optimizer: schedulers.ExponentialLR(optimizer, 0.8))
    assert "decays steeply within an epoch" in Path("run/log.txt").read_text()


def test_a_run_goes_on_with_another_scheduler_only_if_that_is_accepted():
    train(scheduler=lambda optimizer: schedulers.ExponentialLR(optimizer, 0.9))
    copy_until(10)
    changed = {"scheduler": lambda optimizer: schedulers.ExponentialLR(optimizer, 0.8), "output": "resumed"}
    with pytest.raises(UsageError, match="the scheduler or its optimizer's learning rate is not the one"):
        train(**changed)
    train(**changed, accept_changes=True)
    assert read_metrics("resumed")[-1]["train/lr"] == pytest.approx(0.2 * 0.8**23)


def test_a_task_that_steps_its_scheduler_too_is_refused():
    class Task(Trainer):
        def build_schedulers(self):
            self.scheduler = schedulers.ExponentialLR(self.optimizers["model"], 0.9)
            return {"model": self.scheduler}

        def end_epoch(self):
            self.scheduler.step()

    with pytest.raises(UsageError, match="Remove its call of step"):
        train(task=Task)


def test_sched_onecycle_is_torchs_without_the_momentum():
    def cycle(optimizer):
        return schedulers.OneCycleLR(optimizer, [0.1, 0.2], total_steps=24, cycle_momentum=False)

    train(sched="onecycle")
    assert_near(last_weights(), plain_loop(sgd, cycle).state_dict())


def test_sched_plateau_is_torchs_and_resumes():
    settings = {"sched": "plateau", "plateau_patience": 1, "decay_rate": 0.5, "eval_metric": "loss"}
    train(**settings)
    assert_near(last_weights(), plain_loop(sgd, SCHEDULERS["ReduceLROnPlateau"]).state_dict())
    copy_until(12)
    train(output="resumed", **settings)
    assert_same_run("run", "resumed")


def test_sched_wsd_warms_up_holds_and_decays():
    train(sched="wsd", warmup_steps=2, decay_fraction=1 / 6)
    assert [row["train/lr"] for row in read_metrics()] == pytest.approx([0, 0.1, *19 * [0.2], 0.15, 0.1, 0.05])


def schedule_free(model):
    return schedulefree.AdamWScheduleFree(model.parameters(), 0.05, warmup_steps=3)


def test_a_schedule_free_optimizer_is_evaluated_and_saved_at_its_evaluation_point():
    train(schedule_free)
    model = plain_loop(schedule_free)
    assert_near(last_weights(), model.state_dict())
    loss = F.cross_entropy(model(WORSENING.tensors[0]), WORSENING.tensors[1]).item()
    assert read_metrics()[-1]["val/loss"] == pytest.approx(loss, abs=1e-9)
    copy_until(10)
    train(schedule_free, output="resumed", save_every=3)  # Saving at other steps must not change a bit.
    assert_same_run("run", "resumed")


def test_torch_does_not_warn_of_a_scheduler_that_steps_after_a_skipped_first_update(recwarn):
    class Skips(Trainer):
        def compute_loss(self, batch):
            return self.model(batch[0]).square().mean() * (1 if self.progress.step else torch.nan)

    config = Skips.Config(output="run", batch_size=12, steps=3, report=False)
    Skips(config, model=mlp(), train_data=points(), optimizer=sgd, scheduler=schedulers.LinearLR).fit()
    assert read_metrics()[-1]["train/skipped"] == 1
    assert not [each for each in recwarn if "lr_scheduler.step" in str(each.message)]


@pytest.mark.parametrize("in_epochs", [True, False])
def test_a_scheduler_of_timms_gives_the_rates_of_timms_own_loop_also_after_a_resume(in_epochs):
    def build(optimizer):
        scale = 1 if in_epochs else 8
        sizes = {"t_initial": 3 * scale, "warmup_t": scale, "t_in_epochs": in_epochs}
        return timm.scheduler.CosineLRScheduler(optimizer, lr_min=0.001, warmup_lr_init=0.01, **sizes)

    def train(output):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        config = Trainer.Config(output=output, epochs=3, batch_size=12, log_every=1, save_every=11, keep=0)
        Trainer(config, model=model, train_data=points(), optimizer=optimizer, scheduler=build(optimizer)).fit()

    optimizer = torch.optim.SGD(mlp().parameters(), 0.1)
    scheduler, rates = build(optimizer), []
    for epoch in range(3):
        for step in range(8):
            rates.append(optimizer.param_groups[0]["lr"])
            scheduler.step_update(8 * epoch + step + 1)
        scheduler.step(epoch + 1)
    train("run")
    assert [row["train/lr"] for row in read_metrics()] == pytest.approx(rates)
    copy_as_if_killed("run", "resumed", 11)
    train("resumed")
    assert_same_run("run", "resumed")
