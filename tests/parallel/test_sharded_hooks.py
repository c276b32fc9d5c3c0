"""With --shard, a task's hooks see weights and gradients as whole tensors, or are told what they cannot do."""

import io

import pytest
import torch
from processes import on_ranks
from torch import nn
from torch.optim.swa_utils import AveragedModel
from toys import assert_near, fit, last_checkpoint, mlp, points

from trainer import Trainer, UsageError
from trainer.run.tensors import load_nested
from trainer.tasks.methods.lottery_ticket import LotteryTicket

EXACT = {"precision": "fp64", "report": False, "steps": 4, "batch_size": 12, "micro_batch_size": 4, "opt": "sgd"}


class Meddling(Trainer):
    def build_models(self):
        model = mlp()
        self.state["average"] = AveragedModel(model)
        return {"model": model, "teacher": mlp().requires_grad_(False)}

    def start_phase(self, phase):
        self.model[-1].reset_parameters()

    def train_step(self, batches):
        super().train_step(batches)
        for key, query in zip(self.models["teacher"].parameters(), self.model.parameters(), strict=True):
            key.data *= 0.5
            key.data.add_(query.data, alpha=0.5)

    def after_backward(self, optimizers):
        first, last = self.model[0].weight, self.model[-1].weight
        self.state["norm"] = first.grad.norm().item()
        first.grad.div_(self.state["norm"]).add_(0.1 * torch.randn_like(first.grad))
        first.grad[1:3] = 0
        last.grad = last.grad * torch.arange(last.numel()).view(last.shape)
        self.state["total"] = nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)

    @torch.no_grad()
    def after_step(self):
        weight = self.model[0].weight
        weight[-1].mul_(0.5)
        weight.data.view(-1)[::3] += weight.abs().mean()
        self.state["values"] = weight.detach().cpu().numpy().tolist()
        self.state["average"].update_parameters(self.model)
        if self.accelerator.is_main_process:
            for count in 1, 2:
                assert self.models["teacher"](torch.ones(count, 4, dtype=self.dtype)).isfinite().all()


def meddle(output, **settings):
    Meddling(Meddling.Config(output=output, **EXACT | settings), train_data=points()).fit()


def test_hooks_that_read_and_change_weights_make_the_unsharded_run():
    meddle("whole")
    on_ranks(3, meddle, "run", shard=True)
    for name in "model", "teacher", "task.state":
        assert_near(*(load_nested(last_checkpoint(run) / f"{name}.safetensors") for run in ("run", "whole")))


def assign(trainer):
    trainer.model[0].weight.data = trainer.model[0].weight.data * 2


def read_on_rank_0(trainer):
    if trainer.accelerator.is_main_process:
        trainer.model[0].weight.norm()


def double_before_each_pass(weight_of):
    def double(layer, inputs):
        with torch.no_grad():
            weight_of(layer).mul_(2)

    model = mlp()
    model[0].register_forward_pre_hook(double)
    return model


def try_what_would_be_lost():
    def refused(message, name, after_step=lambda trainer: None, **parts):
        with pytest.raises(UsageError, match=message):
            fit(type("Task", (Trainer,), {"after_step": after_step}), output=name, shard=True, **parts)

    refused("cannot be given other memory", "assigned", assign)
    refused("on some ranks only", "read", read_on_rank_0)
    refused("would never run", "late hook", lambda trainer: trainer.model[0].weight.register_hook(torch.zeros_like))
    hooked = mlp()
    hooked[0].weight.register_hook(torch.zeros_like)
    refused("would never run", "early hook", model=hooked)
    refused("changed model.0.weight", "changed", model=double_before_each_pass(lambda layer: layer.weight))
    refused("changed model.0.weight", "changed data", model=double_before_each_pass(lambda layer: layer.weight.data))

    model = mlp()
    fit(output="trained", model=model, shard=True, steps=2)
    refused("has been sharded", "again", model=model)
    with pytest.raises(UsageError, match="has been sharded"):
        Trainer.load("trained", model=model, val_data=points(5)).evaluate()
    with pytest.raises(UsageError, match="has been sharded"):
        torch.save(model.state_dict(), io.BytesIO())
    return Trainer.load("trained", model=mlp()).model.state_dict()


def test_what_sharding_would_lose_is_refused():
    for weights in on_ranks(2, try_what_would_be_lost):
        assert_near(weights, load_nested(last_checkpoint("trained") / "model.safetensors"), 0)


def test_the_lottery_ticket_refuses_sharding_before_training():
    with pytest.raises(UsageError, match="ranks all weights together"):
        LotteryTicket.Config(shard=True)
