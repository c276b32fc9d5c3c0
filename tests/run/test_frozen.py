"""With --save-frozen=False, frozen weights are neither copied, averaged nor written."""

import shutil

import pytest
import torch
from processes import on_ranks
from safetensors.torch import load_file, save_file
from toys import assert_near, assert_same_run, fit, last_weights, mlp, points, read_summary

from trainer import Trainer, UsageError

SETTINGS = {"model_ema": True, "save_every": 5, "keep": 0, "freeze": ["0"]}


def train(output="run", task=Trainer, model=None, **settings):
    settings = SETTINGS | {"save_frozen": False} | settings
    return fit(task, model or mlp(norm=True), val_data=points(30, seed=1), output=output, **settings)


def copy_first_half():
    shutil.copytree("run", "resumed", ignore=shutil.ignore_patterns("*08", "*10", "summary.json"))


def other_base():
    model = mlp(norm=True)
    with torch.no_grad():
        model[0].weight[0, 0] += 1e-6
    return model


def test_the_run_is_the_same_and_its_files_hold_only_what_changes():
    trainer = train()
    train("whole", save_frozen=True)
    assert trainer.ema[0].weight is trainer.model[0].weight
    for name in "model", "model_ema":
        whole = last_weights("whole", name)
        del whole["0.weight"]
        assert_near(last_weights("run", name), whole, 0)


def train_on_a_rank(output):
    train(output)


def test_it_resumes_bit_for_bit_on_two_ranks():
    on_ranks(2, train_on_a_rank, "run")
    copy_first_half()
    on_ranks(2, train_on_a_rank, "resumed")
    assert_same_run("run", "resumed")


def test_another_base_is_refused_on_resuming_and_on_loading():
    train()
    copy_first_half()
    with pytest.raises(UsageError, match="leaves out the frozen weights"):
        train("resumed", model=other_base())
    with pytest.raises(UsageError, match="leaves out the frozen weights"):
        Trainer.load("run", model=other_base())


def test_a_loaded_run_scores_as_it_did_and_its_export_is_whole():
    train()
    loaded = Trainer.load("run", model=mlp(norm=True), val_data=points(30, seed=1))
    assert loaded.evaluate()["val/top1"] == read_summary()["best"]["score"]
    loaded.export("export")
    assert_near(load_file("export/model.safetensors"), loaded.model.state_dict(), 0)
    assert_near(Trainer.load("export", model=other_base()).model.state_dict(), loaded.model.state_dict(), 0)


def test_a_base_from_an_initial_checkpoint_is_loaded_again():
    save_file(other_base().state_dict(), "base.safetensors")
    train(initial_checkpoint="base.safetensors")
    copy_first_half()
    train("resumed", initial_checkpoint="base.safetensors")
    assert_same_run("run", "resumed")
    assert torch.equal(Trainer.load("run", model=mlp(norm=True)).model[0].weight, other_base()[0].weight)


def test_a_frozen_weight_that_a_hook_changes_is_written():
    class Task(Trainer):
        def after_step(self):
            self.model[0].weight.mul_(0.9)

    trainer = train(task=Task, model_ema=False)
    assert torch.equal(last_weights()["0.weight"], trainer.model[0].weight)


class WithScales(torch.nn.Linear):
    """Like a 4-bit layer of bitsandbytes, it writes a key that it cannot load."""

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight.absmax"] = self.weight.abs().max()


def test_the_scales_of_a_quantized_base_do_not_keep_its_run_from_loading():
    def quantized():
        model = mlp()
        model[0] = WithScales(4, 16).requires_grad_(False)
        return model

    trained = fit(model=quantized(), save_frozen=False)
    assert last_weights().keys() == {"4.weight", "4.bias"}
    assert_near(Trainer.load("run", model=quantized()).model.state_dict(), trained.model.state_dict(), 0)
