"""A step that is not finite is skipped by all ranks, and leaves no trace but its count."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
from processes import command, on_ranks
from safetensors.torch import load_file
from toys import Recorded, assert_near, fit, last_weights, mlp, points, read_metrics, read_summary

from trainer import DivergedError, Loss, Phase, Trainer


class Poisoned(Trainer):
    """On the last rank, at chosen steps, the input or the gradient alone is infinite."""

    @dataclass
    class Config(Trainer.Config):
        bad_steps: list[int] = field(default_factory=list)
        only_gradient: bool = False

    def compute_loss(self, batch):
        if self.progress.step + 1 not in self.config.bad_steps or not self.accelerator.is_last_process:
            return super().compute_loss(batch)
        if not self.config.only_gradient:
            return super().compute_loss([batch[0] * math.inf, batch[1]])
        loss = super().compute_loss(batch).value.clone()
        loss.register_hook(lambda gradient: gradient * math.inf)
        return loss


def weights_at(step, name="model"):
    return load_file(f"run/checkpoints/step-{step:08d}/{name}.safetensors")


def poisoned(**settings):
    trainer = fit(Poisoned, mlp(norm=True), steps=6, save_every=1, keep=0, log_every=2, model_ema=True, **settings)
    return trainer.model.state_dict()


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize(("opt", "only_gradient"), [("adamw", False), ("adamw", True), ("lamb", False)])
def test_all_ranks_skip_and_count_a_step_that_is_not_finite_on_one(precision, opt, only_gradient):
    live = on_ranks(2, poisoned, bad_steps=[4], precision=precision, opt=opt, only_gradient=only_gradient)
    assert_near(weights_at(4), weights_at(3), tolerance=0)
    assert_near(weights_at(4, "optimizer.model"), weights_at(3, "optimizer.model"), tolerance=0)
    for step, name in (4, "model_ema"), (6, "model"):  # The EMA advanced, and training went on.
        assert not torch.equal(weights_at(step, name)["4.weight"], weights_at(3, name)["4.weight"])
    assert_near(live[0], live[1], tolerance=0)
    counts = [row["train/skipped"] for row in read_metrics()]
    assert counts[1] > counts[0] if precision == "fp16" else counts == [0, 1, 1]
    assert all(math.isfinite(row["train/loss"]) for row in read_metrics()[1:])
    assert all(
        tensor.isfinite().all() for file in Path("run").rglob("*.safetensors") for tensor in load_file(file).values()
    )


def test_a_forward_that_overflows_on_the_main_rank_leaves_no_nan_in_the_statistics():
    poisoned(bad_steps=[2])
    assert_near(weights_at(2), weights_at(1), tolerance=0)


class TwoPhases(Poisoned):
    def phases(self):
        return [Phase("first", steps=2), Phase("second", steps=2)]


@pytest.mark.parametrize("opt", ["sgd", "adamw"])
def test_the_step_after_a_skipped_first_step_is_right_with_a_fused_optimizer(opt):
    settings = {"bad_steps": [1, 3], "opt": opt, "precision": "fp64", "sched": "constant"}
    assert fit(TwoPhases, **settings).optimizers["model"].defaults["fused"]
    fit(TwoPhases, output="unfused", opt_kwargs={"fused": False}, **settings)
    assert_near(last_weights(), last_weights("unfused"), 1e-12)
    assert not torch.equal(last_weights()["0.weight"], mlp()[0].weight.double())


def test_many_skips_in_a_row_stop_the_run_naming_the_step_and_samples():
    data = Recorded(points())
    with pytest.raises(DivergedError, match="10 steps in a row, up to step 19") as failure:
        fit(Poisoned, train_data=data, bad_steps=list(range(10, 99)), steps=99)
    assert ", ".join(map(str, data.asked_in_training()[18 * 12 : 19 * 12])) in str(failure.value)
    assert read_summary()["status"] == "failed"
    (dump,) = Path("run/diverged").iterdir()
    assert json.loads((dump / "state.json").read_text())["samples"] == {
        "train": list(map(str, data.asked_in_training()[216:228]))
    }
    assert load_file(dump / "model.safetensors")["0.weight"].isfinite().all()
    assert last_weights()["0.weight"].isfinite().all()


def test_scattered_skips_stop_the_run_only_beyond_a_share_of_it():
    fit(Poisoned, bad_steps=[1, 2, 4, 50, 51, 70], max_skips=3, steps=80)
    assert read_metrics()[-1]["train/skipped"] == 6
    with pytest.raises(DivergedError, match="not finite in 4 of the steps up to step 5"):
        fit(Poisoned, bad_steps=[1, 2, 4, 5], max_skips=3, steps=80, output="often")
    with pytest.raises(DivergedError, match="not finite in 5 of the steps up to step 5"):
        fit(Poisoned, bad_steps=list(range(1, 10)), steps=9, output="always")


class Steep(Trainer):
    def compute_loss(self, batch):
        return 3000 * super().compute_loss(batch).value


def test_the_fp16_scale_may_fall_for_longer_than_the_limit():
    fit(Steep, precision="fp16", max_skips=2, steps=24)
    assert 2 < read_metrics()[-1]["train/skipped"] < 20


class Overflowing(Trainer):
    def end_epoch(self):
        if self.progress.epoch == 2:
            self.model[0].weight.data[0, 0] = math.nan


def test_weights_that_are_not_finite_are_never_saved():
    with pytest.raises(DivergedError, match="not finite at step 16"):
        fit(Overflowing, steps=20)
    assert [folder.name for folder in Path("run/checkpoints").iterdir()] == ["step-00000008"]


class NanAtFirst(Trainer):
    def compute_metrics(self, totals):
        return {"score": {2: math.nan, 4: 1.0, 6: math.nan, 8: 0.5}.get(self.progress.step, 0)}


def test_nan_is_never_best():
    fit(NanAtFirst, val_data=points(6), lower_is_better=False, eval_every=2, steps=8)
    assert read_summary()["best"]["step"] == 4
    assert [row["val/score"] for row in read_metrics()] == [None, 1.0, None, 0.5]


def test_a_diverged_command_says_so_once_and_fails():
    ended = command("train", "digits", "--opt", "sgd", "--lr", "1e30", "--max-skips", "2", "--log-every", "1", ranks=2)
    assert ended.statuses == [1, 1]
    assert ended.err.count("not finite") == 1 and "Traceback" not in ended.err


class OverPixels(Trainer):
    def compute_loss(self, batch):
        return Loss(super().compute_loss(batch).value, weight=len(batch[1]) * 512 * 512)


def skips_under_fp16(task, output):
    fit(task, output=output, precision="fp16", micro_batch_size=3, steps=20, log_every=1)
    return [row["train/skipped"] for row in read_metrics(output)]


def test_fp16_overflows_at_the_same_steps_on_any_layout():
    alone = skips_under_fp16(Steep, "alone")
    assert 2 < alone[-1] < 20
    assert on_ranks(4, skips_under_fp16, Steep, "shared")[0] == alone


def test_a_large_loss_weight_does_not_overflow_fp16_for_long():
    assert skips_under_fp16(OverPixels, "pixels")[-1] <= skips_under_fp16(Trainer, "samples")[-1] + 1
