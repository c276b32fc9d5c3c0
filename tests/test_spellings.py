"""However a task is spelled, it is the same run: nothing depends on the names or the shape of its code."""

import functools
import random
import sysconfig
import types

import pytest
import torch
import torch.nn.functional as F
from processes import on_ranks, start
from torch import nn
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from toys import assert_same_run, fit, last_weights, mlp, points, read_metrics

from trainer import Trainer, UsageError

# Each hook's parameters and body, with `task` for the Trainer.
HOOKS = {
    "start_phase": ("phase", "task.after_step()"),
    "after_step": ("", "task.model[0].weight.data[:, :2] = 0"),
    "build_schedulers": ("", "return {'model': torch.optim.lr_scheduler.StepLR(task.optimizers['model'], 3, 0.5)}"),
    "compute_loss": (
        "batch",
        "return F.cross_entropy(task.gather(task.model(batch[0])), batch[1], label_smoothing=task.config.smoothing)",
    ),
    "after_backward": ("names", "task.model[0].bias.grad += torch.randn(16) / 100"),
    "eval_step": ("batch", "return {'error': (task.model(batch[0]).argmax(1) != batch[1]).sum()}"),
    "end_evaluation": ("", "task.state['seen'] = task.state.get('seen', 0) + torch.rand(())"),
}
SPELLINGS = "inline", "helper", "alias", "decorator", "mixin", "package", "instance"


def module_of(source, folder):
    module = types.ModuleType("spelled")
    vars(module).update(torch=torch, F=F)
    exec(compile(source, f"{folder}/spelled.py", "exec"), vars(module))
    return module


def logged(method):
    return lambda *args: method(*args)


def spelled(spelling_of):
    own, mixed_in, assigned = {}, {}, {}
    for name, (parameter, body) in HOOKS.items():
        spelling = spelling_of(name)
        inline = f"def hook(self, {parameter}): {body.replace('task.', 'self.')}"
        helped = f"def helper(task, {parameter}): {body}\ndef hook(self, {parameter}): return helper(self, {parameter})"
        sources = {"helper": helped, "package": helped, "alias": f"def hook(self, {parameter}): task = self; {body}"}
        hook = module_of(sources.get(spelling, inline), sysconfig.get_path("purelib") * (spelling == "package")).hook
        place = {"mixin": mixed_in, "instance": assigned}.get(spelling, own)
        place[name] = logged(hook) if spelling == "decorator" else hook

    def __init__(self, *args, **kwargs):
        Trainer.__init__(self, *args, **kwargs)
        vars(self).update({name: functools.partial(hook, self) for name, hook in assigned.items()})

    return type("Task", (type("Mixin", (), mixed_in), Trainer), own | {"__init__": __init__})


def train(task, output, capsys):
    fit(
        task,
        mlp(dropout=0.2),
        val_data=points(20, seed=1),
        output=output,
        smoothing=0.1,
        eval_every=4,
        log_every=1,
        scheduler_interval="step",
    )
    return [line for line in capsys.readouterr().out.splitlines() if line.startswith("warning")]


@pytest.mark.parametrize("seed", [*SPELLINGS[1:], *range(6)])
def test_every_spelling_gives_the_same_bits_and_no_warning(seed, capsys):
    draw = random.Random(seed)
    assert train(spelled(lambda name: "inline"), "inline", capsys) == []
    assert train(spelled(lambda name: seed if seed in SPELLINGS else draw.choice(SPELLINGS)), "run", capsys) == []
    assert_same_run("inline", "run")
    assert not last_weights()["0.weight"][:, :2].any() and read_metrics()[-1]["train/lr"] == 0.05 / 8


def build_optimizers(model):
    return {"model": torch.optim.SGD(model.parameters(), 0.1)}


class WithOwnLoss(nn.Linear):
    def compute_loss(self, batch):
        return self.gather(batch).square().mean()

    def gather(self, batch):
        return self(batch[0])


class Namesakes(Trainer):
    def build_optimizers(self):
        return build_optimizers(self.model)

    def compute_loss(self, batch):
        return self.model.compute_loss(batch)


@pytest.mark.parametrize(
    "part", [{"optimizer": lambda model: torch.optim.AdamW(model.parameters())}, {"loss_fn": F.cross_entropy}], ids=list
)
def test_a_given_part_that_only_a_namesake_seems_to_use_is_refused(part):
    config = Trainer.Config(output="run", steps=4, batch_size=12, report=False)
    with pytest.raises(UsageError, match=f"{next(iter(part))}= would be ignored"):
        Namesakes(config, model=WithOwnLoss(4, 3), train_data=points(), **part).fit()


def test_a_models_own_gather_costs_no_batch():
    data = DataLoader(points(36), batch_size=6)
    task = fit(Namesakes, WithOwnLoss(4, 3), data, steps=None, epochs=2, batch_size=24)
    assert task.progress.step == 4


def contrastive(task, features):
    return task.gather(features).square().mean()


class Gathering(Trainer):
    def compute_loss(self, batch):
        return contrastive(self, self.model(batch[0]))


def train_gathering(batches, gathers):
    task = type("Task", (Gathering,), {"gathers": gathers})
    data = DataLoader(points(6 * batches), batch_size=6)
    return fit(
        task, train_data=data, output=f"{batches}-{gathers}", steps=None, epochs=2, hang_timeout=60
    ).progress.step


def train_all_that_can_gather():
    return train_gathering(4, gathers=False), train_gathering(3, gathers=True)


def test_gather_needs_its_declaration_only_where_a_rank_could_be_left_without_samples():
    assert on_ranks(2, train_all_that_can_gather) == [(4, 2)] * 2
    ended = start(2, train_gathering, 3, gathers=False)
    assert all(ended.statuses) and ended.err.count("gathers = True") == 2


def test_a_batch_keeps_torchvisions_types_in_float64_and_channels_last():
    class Boxes(Trainer):
        def compute_loss(self, batch):
            seen.append((type(batch["image"]), batch["boxes"].canvas_size, batch["boxes"].dtype))
            return self.model(batch["boxes"].as_subclass(torch.Tensor)).mean()

        def build_loaders(self):
            return {"train": self.loader(self.train_data, collate_fn=lambda samples: samples[0])}, {}

    seen = []
    boxes = tv_tensors.BoundingBoxes(torch.rand(2, 4), format="XYXY", canvas_size=(5, 7))
    data = [{"image": tv_tensors.Image(torch.rand(1, 3, 5, 7)), "boxes": boxes}] * 12
    fit(Boxes, train_data=data, steps=1, precision="fp64", channels_last=True)
    assert set(seen) == {(tv_tensors.Image, (5, 7), torch.float64)}
