"""An update is a fixed list of kernels on fixed tensors, as a CUDA graph needs, and there are few of them."""

import collections

import pytest
import timm
import torch
import torch.nn.functional as F
import yaml
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import TensorDataset
from toys import assert_same_run, mlp, points, read_metrics, write_images

from trainer import Trainer
from trainer.cli.arguments import resolve_task
from trainer.core import devices
from trainer.core.seeding import seed_generators
from trainer.fit.loop import do_what_is_due, take_step
from trainer.fit.session import open_session
from trainer.recipes import SHIPPED
from trainer.settings.flags import combine, split_recipe
from trainer.step import update


@pytest.fixture(autouse=True)
def like_a_gpu(monkeypatch):
    monkeypatch.setattr(devices, "SYNCHRONOUS_DEVICES", set())


class Tape(TorchDispatchMode):
    """As a CUDA graph does, it runs the same operations again on the same memory, with the same plain arguments."""

    def __init__(self):
        super().__init__()
        self.micro_batches = [[]]

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        assert torch.Tag.data_dependent_output not in function.tags, f"{function} waits for the device."
        if function.namespace == "aten":
            self.micro_batches[-1].append((function, args, kwargs or {}, result))
        return result

    def seed(self, *args):
        self.micro_batches.append([])
        seed_generators(*args)

    @torch.no_grad()
    def replay(self, seeds):
        for calls, seed in zip(self.micro_batches, [0, *seeds], strict=True):
            seed_generators(seed)
            for function, args, kwargs, recorded in calls:
                if not function.is_view:
                    for old, new in zip(tree_leaves(recorded), tree_leaves(function(*args, **kwargs)), strict=True):
                        if old is not None and old.data_ptr() != new.data_ptr():
                            old.data.copy_(new)


def fit_by_replaying(task, monkeypatch):
    """The third step is recorded, and `train_step` never runs again."""
    tape = Tape()
    with open_session(task) as session:
        session.check()
        stage = session.stage
        with session.running(), session.steps_of(stage) as steps:
            for step in steps:
                stage.prepare(step)
                if step.number < 2:
                    outcomes = stage.train_step(step.batches)
                elif step.number == 2:
                    fixed = step.batches
                    with monkeypatch.context() as patches, tape:
                        patches.setattr(update, "seed_generators", tape.seed)
                        outcomes = stage.train_step(fixed)
                else:
                    for old, new in zip(tree_leaves(fixed), tree_leaves(step.batches), strict=True):
                        old.data.copy_(new)
                    tape.replay([each.seed for each in reversed(step.micro_batches(fixed, "update", 0))])
                stage.record(outcomes)
                stage.finish()
                do_what_is_due(session)


def classifier_recipes():
    recipes = {name: yaml.safe_load(path.read_text()) for name, path in SHIPPED.items()}
    optimizers = "sgd", "momentum", "adamw"
    return [name for name, each in recipes.items() if "task" not in each and each.get("opt", "adamw") in optimizers]


@pytest.mark.parametrize("recipe", classifier_recipes())
@pytest.mark.parametrize("micro_batch_size", [8, 4])
def test_an_image_recipes_recorded_update_gives_the_eager_bits_without_its_python(
    recipe, micro_batch_size, monkeypatch
):
    write_images("images", each=30)
    values, _ = split_recipe([recipe])
    task = resolve_task("trainer:ImageClassifier")
    is_vit = "deit" in recipe
    small = {"data": "images", "model": "test_vit" if is_vit else "test_resnet", "pretrained": False, "workers": 0}
    small |= {"img_size": 32, "train_img_size": None, "steps": 12, "warmup_steps": 5, "batch_size": 8, "log_every": 5}
    small |= {"micro_batch_size": micro_batch_size, "report": False, "drop_path": 0.2}
    small |= {"model_kwargs": {"img_size": 32} if is_vit else {}}
    task(combine(task.Config, values, small | {"output": "eager"})).fit()
    fit_by_replaying(task(combine(task.Config, values, small | {"output": "replayed"})), monkeypatch)
    assert len({line["train/loss"] for line in read_metrics("eager")}) > 2
    assert_same_run("eager", "replayed")


@pytest.mark.parametrize("opt", ["sgd", "adamw"])
def test_a_replay_skips_the_steps_that_are_not_finite(opt, monkeypatch):
    def task(output):
        inputs, labels = points(64).tensors
        inputs[5] = 1e30
        config = Trainer.Config(output=output, opt=opt, epochs=3, batch_size=8, clip_grad=1, report=False)
        return Trainer(config, model=mlp(norm=True), train_data=TensorDataset(inputs, labels))

    task("eager").fit()
    fit_by_replaying(task("replayed"), monkeypatch)
    assert read_metrics("eager")[-1]["train/skipped"] == 3
    assert_same_run("eager", "replayed")


def top_level_calls(step):
    def is_nested(event):
        return event.cpu_parent and (event.cpu_parent.name.startswith("aten::") or is_nested(event.cpu_parent))

    with torch.profiler.profile(acc_events=True) as profiler:
        step()
    return collections.Counter(
        event.name for event in profiler.events() if event.name.startswith("aten::") and not is_nested(event)
    )


@pytest.mark.parametrize("model", ["resnet18", "resnet34"])
@pytest.mark.parametrize(("opt", "kind"), [("sgd", torch.optim.SGD), ("adamw", torch.optim.AdamW)])
def test_a_step_makes_at_most_20_calls_beyond_a_plain_loops_however_deep_the_model(model, opt, kind, monkeypatch):
    monkeypatch.setattr(update, "CpuConvolutions", lambda models: update.nullcontext())
    ours, theirs = (timm.create_model(model, num_classes=10, channels=(8, 8, 16, 16)) for _ in range(2))
    inputs, labels = torch.randn(4, 3, 16, 16), torch.arange(4)
    optimizer = kind(timm.optim.param_groups_weight_decay(theirs, 0.1), lr=0.01, fused=True)

    def plain_step():
        optimizer.zero_grad()
        F.cross_entropy(theirs(inputs), labels).backward()
        optimizer.step()

    config = Trainer.Config(output="run", opt=opt, weight_decay=0.1, steps=4, batch_size=4, report=False)
    task = Trainer(config, model=ours, train_data=TensorDataset(inputs, labels))
    with open_session(task) as session, session.stage.steps() as steps:
        for step in steps:
            found = top_level_calls(lambda step=step: take_step(session.stage, step))
            expected = top_level_calls(plain_step)
    assert 0 < found.total() - expected.total() <= 20, found - expected
