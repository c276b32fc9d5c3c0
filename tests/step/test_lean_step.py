"""What a step costs the host: its collectives, when they start, and what it reads from the device."""

import collections
import gc
import math
import signal
import time
import warnings
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import yaml
from processes import on_ranks, start
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import Dataset
from toys import assert_near, assert_same_run, fit, last_weights, mlp, points, read_metrics, read_summary, write_images

from trainer import Meters, Trainer
from trainer.cli.arguments import resolve_task
from trainer.core import devices
from trainer.launch.accelerator import create_accelerator
from trainer.libraries.torch_internals import written_arguments
from trainer.recipes import SHIPPED
from trainer.settings.flags import combine, split_recipe

aten = torch.ops.aten


def as_on_a_gpu(function, *args, **kwargs):
    """For a process of its own, in which the CPU then takes every branch that a GPU takes."""
    devices.SYNCHRONOUS_DEVICES.clear()
    return function(*args, **kwargs)


@pytest.fixture
def like_a_gpu(monkeypatch):
    return lambda: monkeypatch.setattr(devices, "SYNCHRONOUS_DEVICES", set())


class DeviceReads(TorchDispatchMode):
    """Notes each operation that would make the host wait for a GPU.

    A tensor counts as being on the device if it is a weight or a buffer, or has been computed from one that does.
    """

    def __init__(self, on_device):
        super().__init__()
        self.reads = []
        self.background_copies = 0
        self._storages = weakref.WeakSet(tensor.untyped_storage() for tensor in on_device)

    def is_on_device(self, value):
        return isinstance(value, torch.Tensor) and value.untyped_storage() in self._storages

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not any(map(self.is_on_device, tree_leaves((args, kwargs)))):
            return result
        if function is aten._to_copy.default and kwargs.get("non_blocking"):
            self.background_copies += 1
            return result
        has_mask = function is aten.index.Tensor and any(getattr(each, "dtype", 0) == torch.bool for each in args[1])
        sizes_depend_on_values = torch.Tag.dynamic_output_shape in function.tags and function is not aten.index.Tensor
        if torch.Tag.data_dependent_output in function.tags or sizes_depend_on_values or has_mask:
            self.reads.append(str(function))
        written = written_arguments(function, args, kwargs or {})
        tensors = (leaf for leaf in tree_leaves((result, written)) if isinstance(leaf, torch.Tensor))
        self._storages.update(tensor.untyped_storage() for tensor in tensors)
        return result


class Conversions(TorchFunctionMode):
    """These read a CPU tensor's memory without passing the dispatcher."""

    def __init__(self, reads):
        super().__init__()
        self._reads = reads

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("tolist", "numpy", "__array__", "cpu") and self._reads.is_on_device(args[0]):
            self._reads.reads.append(function.__name__)
        return function(*args, **(kwargs or {}))


def reads_in_quiet_steps(recipe, **settings):
    """From the start of the third step to that of the sixth, so with the loading and the agreement on stops."""
    values, _ = split_recipe([recipe])
    task = resolve_task(values.get("task", "trainer:ImageClassifier"))

    class Watched(task):
        def train_step(self, batches):
            if self.progress.step == 2:
                models = self.models.values()
                self.reads = DeviceReads(tensor for model in models for tensor in model.state_dict().values())
                self.conversions = Conversions(self.reads)
                self.reads.__enter__(), self.conversions.__enter__()
            if self.progress.step == 5:
                self.conversions.__exit__(None, None, None), self.reads.__exit__(None, None, None)
            super().train_step(batches)

    short = {"steps": 6, "batch_size": 8, "micro_batch_size": 2, "workers": 0, "report": False, "precision": "bf16"}
    watched = Watched(combine(task.Config, values, short | settings))
    watched.fit()
    return watched.reads.reads, watched.reads.background_copies


def recipes_by_optimizer():
    return {yaml.safe_load(path.read_text()).get("opt", "adamw"): path for path in SHIPPED.values()}


SMALL = {"data": "images", "model": "toys:Stateful", "img_size": 12, "model_ema": True, "clip_grad": 1.0, "mixup": 0.2}


@pytest.mark.parametrize("opt", sorted(recipes_by_optimizer()))
def test_the_host_reads_nothing_from_the_device_between_log_lines_with_each_recipes_optimizer(opt, like_a_gpu):
    like_a_gpu()
    write_images("images", each=30)
    arguments = yaml.safe_load(recipes_by_optimizer()[opt].read_text()).get("opt_kwargs", {})
    reads, copies = reads_in_quiet_steps("digits", opt=opt, lr=0.01, opt_kwargs=arguments, **SMALL)
    assert reads == []
    assert copies == (3 if opt in ("lamb", "nmuon") else 0)  # These two get each step's flag in the background.


@pytest.mark.parametrize(
    ("ranks", "settings"), [(1, {"precision": "fp16", "mixup": 0}), (2, {}), (2, {"bitwise": True})], ids=str
)
def test_nor_does_it_in_fp16_or_on_several_ranks(ranks, settings):
    write_images("images", each=30)
    found = on_ranks(ranks, as_on_a_gpu, reads_in_quiet_steps, "digits", **SMALL | settings)
    assert [reads for reads, _ in found] == [[]] * ranks


@pytest.mark.parametrize("recipe", [name for name in SHIPPED if name.endswith("_digits")])
def test_nor_does_it_in_the_methods(recipe, like_a_gpu):
    like_a_gpu()
    phases = {"lottery_ticket_digits": {"rounds": 1}, "meta_pseudo_labels_digits": {"finetune_steps": 0}}
    epochs = {"batch_size": 4} if recipe.startswith("meta") else {}
    assert reads_in_quiet_steps(recipe, img_size=8, **phases.get(recipe, {}), **epochs) == ([], 0)


def test_that_watch_does_see_the_reads_of_a_cpu_and_of_another_optimizer(like_a_gpu):
    write_images("images", each=30)
    assert "aten._local_scalar_dense.default" in reads_in_quiet_steps("digits", **SMALL)[0]
    like_a_gpu()
    assert (
        reads_in_quiet_steps("digits", opt="lion", output="lion", **SMALL)[0]
        == ["aten._local_scalar_dense.default"] * 3
    )


class Poisoned(Trainer):
    def compute_loss(self, batch):
        factor = math.inf if self.progress.step in (0, 3, 4, 7) else 1
        return super().compute_loss([batch[0] * factor, batch[1]])


def train_with_skips(output, **settings):
    settings = {"micro_batch_size": 5, "model_ema": True, "log_every": 3, "clip_grad": 1.0} | settings
    fit(Poisoned, mlp(norm=True), val_data=points(9), output=output, **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"opt": "sgd"},
        {"opt": "adamw", "precision": "fp16"},
        {"opt": "lamb", "weight_decay": 0.1},
        {"opt": "lamb", "precision": "fp64"},
        {"opt": "nmuon", "weight_decay": 0.1},
        {"opt": "adamuon"},
    ],
    ids=str,
)
def test_skipping_on_the_device_makes_the_run_that_skipping_on_the_host_makes(settings, like_a_gpu):
    train_with_skips("host", **settings)
    like_a_gpu()
    train_with_skips("device", **settings)
    assert read_metrics("device")[-1]["train/skipped"] >= 4
    assert_same_run("host", "device")


def test_two_ranks_make_the_same_run_through_a_gpus_branches():
    on_ranks(2, train_with_skips, "host")
    on_ranks(2, as_on_a_gpu, train_with_skips, "device")
    assert_same_run("host", "device")


def test_meters_keep_a_devices_values_there_and_read_them_at_once(like_a_gpu):
    like_a_gpu()
    meters, value = Meters(create_accelerator("cpu")), torch.zeros((), dtype=torch.float64)
    reads = DeviceReads([value])
    with reads, Conversions(reads):
        for number in range(1500):
            with torch.inference_mode(number == 0):
                meters.update({"value": value, "large": value.long() + 2**40}, weight=torch.tensor(2) + value * 0)
            value += 1
            with meters.paused():
                meters.update({"value": value * 1000})
        assert reads.reads == []
        assert meters.compute() == {"large": 2**40 + 749.5, "value": 749.5}
    assert reads.reads == ["tolist"] * 2  # one for each dtype


class CountsCollectives(Trainer):
    def train_step(self, batches):
        if self.progress.step == 2:
            self.profiler = torch.profiler.profile(acc_events=True)
            self.profiler.start()
            self.blocking = collections.Counter()
            self.all_reduce = dist.all_reduce
            dist.all_reduce = self.counting_all_reduce
        if self.progress.step == 6:
            self.profiler.stop()
            dist.all_reduce = self.all_reduce
        super().train_step(batches)

    def counting_all_reduce(self, *args, async_op=False, **kwargs):
        self.blocking[not async_op] += 1
        return self.all_reduce(*args, async_op=async_op, **kwargs)


def collectives_in_a_step(norm):
    task = fit(CountsCollectives, mlp(norm=norm), micro_batch_size=3, output=f"run {norm}")
    names = (event.name for event in task.profiler.events() if event.name.startswith("c10d::"))
    return {name: count / 4 for name, count in collections.Counter(names).items()}, task.blocking[True]


def count_collectives():
    return [collectives_in_a_step(norm) for norm in (False, True)]


def test_beside_its_one_bucket_a_step_has_a_broadcast_for_buffers_and_on_a_gpu_a_vote_in_the_background():
    plain, with_buffers = on_ranks(2, count_collectives)[1]
    assert plain == ({"c10d::allreduce_": 1}, 0)
    assert with_buffers == ({"c10d::allreduce_": 1, "c10d::broadcast_": 1}, 0)
    for run in Path().glob("run *"):
        run.rename(f"old {run}")
    assert on_ranks(2, as_on_a_gpu, count_collectives)[1][1] == ({"c10d::allreduce_": 2, "c10d::broadcast_": 1}, 0)


class Signalled(Trainer):
    def train_step(self, batches):
        if self.progress.step < 3 or self.config.seed == 0:
            super().train_step(batches)
        if self.progress.step == 2 and self.accelerator.is_last_process:
            signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize(("wrapper", "seed"), [((), 0), ((as_on_a_gpu,), 0), ((), 1)], ids=["cpu", "gpu", "no update"])
def test_ranks_agree_on_a_stop_one_step_late(wrapper, seed):
    assert start(2, *wrapper, fit, Signalled, seed=seed).statuses == [128 + signal.SIGTERM] * 2
    assert (read_summary()["status"], read_summary()["last"]["step"]) == ("stopped", 4)


class DecayGroups(Trainer):
    def build_optimizers(self):
        groups = [{"params": [p for p in self.model.parameters() if p.ndim == ndim]} for ndim in (2, 1)]
        return {"model": torch.optim.SGD(groups, lr=0.01)}


def order_of_backward_and_buckets():
    events, all_reduce = [], dist.all_reduce
    model = nn.Sequential(nn.Linear(4, 512), *(nn.Linear(512, 512) for _ in range(5)), nn.Linear(512, 3))
    model.append(nn.Identity()).get_submodule("7").never_used = nn.Linear(1, 1)
    for number, layer in enumerate(model[:-1]):
        layer.weight.register_post_accumulate_grad_hook(lambda _, number=number: events.append(number))
    dist.all_reduce = lambda tensor, *args, **kwargs: (
        events.extend(["bucket"] * (tensor.numel() > 100)) or all_reduce(tensor, *args, **kwargs)
    )
    fit(DecayGroups, model, steps=1)
    return events[events.index(6) :][:9]


def test_buckets_follow_the_model_and_leave_during_backward_whatever_the_optimizers_groups():
    assert on_ranks(2, order_of_backward_and_buckets) == [[6, 5, "bucket", 4, 3, 2, 1, 0, "bucket"]] * 2


class Thaws(Trainer):
    def build_optimizers(self):
        return {"model": torch.optim.SGD(self.model.parameters(), lr=0.1)}

    def train_step(self, batches):
        for number, layer in enumerate(self.model):
            layer.requires_grad_(number <= self.progress.step)
        super().train_step(batches)


class CountsWrappers(Thaws):
    def end_epoch(self):
        self.alive = sum(type(each) is DistributedDataParallel for each in gc.get_objects())


def wrappers_alive():
    torch.manual_seed(0)
    return fit(CountsWrappers, nn.Sequential(*(nn.Linear(4, 4) for _ in range(8))), steps=8).alive


def test_thawing_layer_after_layer_does_not_pile_up_ddp_modules():
    assert on_ranks(2, wrappers_alive) == [2, 2]


class SometimesUsed(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.always, self.sometimes = nn.Linear(4, 3), nn.Linear(4, 3)
        for parameter in self.parameters():
            parameter.register_hook(lambda gradient: gradient * 0.5)
            parameter.register_post_accumulate_grad_hook(self.check)

    def check(self, parameter):
        assert parameter.grad is not None

    def forward(self, inputs):
        return self.always(inputs) + (self.sometimes(inputs) if torch.rand(()) < 0.3 else 0)


def train_with_hooks(output):
    def hooks():
        return [[*each._backward_hooks.values(), *each._post_accumulate_grad_hooks.values()] for each in weights]

    model = SometimesUsed().double()
    weights = list(model.parameters())
    before = hooks()
    fit(model=model, output=output, micro_batch_size=4, precision="fp64", weight_decay=0.1)
    assert hooks() == before and "Grad strides" not in repr(warnings.filters)


def test_a_gradient_hook_is_not_called_for_an_unused_parameter_and_ddp_gives_no_warning():
    train_with_hooks("alone")
    ended = start(2, train_with_hooks, "run")
    assert (ended.statuses, ended.err) == ([0, 0], "")
    assert_near(last_weights(), last_weights("alone"))


class LeavesTraces(Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        if Path("run").exists():  # Samples that are loaded before training do not count.
            Path(f"loaded {index}").touch()
        return torch.ones(4), index % 3


class WaitsForTheNextStep(Trainer):
    def train_step(self, batches):
        deadline = time.monotonic() + 60
        while len(list(Path().glob("loaded *"))) < 32 and time.monotonic() < deadline:
            time.sleep(0.01)
        self.state.setdefault("loaded", len(list(Path().glob("loaded *"))))
        super().train_step(batches)


def test_all_of_the_next_steps_micro_batches_load_while_a_step_computes():
    assert fit(
        WaitsForTheNextStep, None, LeavesTraces(), batch_size=16, micro_batch_size=1, workers=2, steps=3
    ).state == {"loaded": 32}


class Replaces(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 3)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, inputs):
        self.calls = self.calls + self.training
        return self.linear(inputs)


def test_the_ema_follows_a_buffer_that_each_step_replaces():
    fit(model=Replaces(), model_ema=True)
    assert last_weights(name="model_ema")["calls"] == last_weights()["calls"] == 10


def noisy_optimizer_run(output):
    model = mlp()
    register_optimizer_step_post_hook(lambda *_: model[0].weight.data.add_(torch.randn(16, 4) / 100))
    fit(model=model, output=output, micro_batch_size=4, precision="fp64")


def test_a_hook_on_an_optimizer_draws_the_same_numbers_on_every_rank():
    on_ranks(1, noisy_optimizer_run, "alone")
    assert start(2, noisy_optimizer_run, "run").err == ""
    assert_near(last_weights(), last_weights("alone"))


def test_a_step_hook_never_sees_the_weights_of_a_step_that_is_to_be_undone(like_a_gpu):
    class Hooked(Poisoned):
        def build_optimizers(self):
            optimizer = self.optimizer(self.model)
            optimizer.register_step_post_hook(lambda *_: seen.append(bool(self.model[0].weight.isfinite().all())))
            return {"model": optimizer}

    seen = []
    like_a_gpu()
    fit(Hooked, opt="lamb")
    assert len(seen) >= 6 and all(seen)


class Promotes(Replaces):
    def forward(self, inputs):
        self.calls = 0.9 * self.calls + inputs.mean().detach()
        return self.linear(inputs) * (1 + self.calls)


def train_with_an_integer_buffer(output):
    torch.manual_seed(0)
    model = Promotes()
    model.calls = torch.tensor(0)
    fit(model=model, output=output, micro_batch_size=4, precision="fp64")


def test_a_buffer_that_changes_its_dtype_gives_the_same_run_on_two_ranks():
    train_with_an_integer_buffer("alone")
    on_ranks(2, train_with_an_integer_buffer, "run")
    assert_near(last_weights(), last_weights("alone"))


def test_the_ema_follows_a_model_that_a_hook_casts():
    class Casts(Trainer):
        def compute_loss(self, batch):
            return super().compute_loss([batch[0].to(self.model[0].weight), batch[1]])

        def end_epoch(self):
            self.model.double()

    fit(Casts, model_ema=True, opt="momentum", momentum=0)
    assert (
        last_weights(name="model_ema")["0.weight"].isfinite().all()
        and last_weights()["0.weight"].dtype == torch.float64
    )
