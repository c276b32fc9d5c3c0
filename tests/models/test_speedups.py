"""What makes a run faster or smaller must leave it the same run."""

import ctypes
import functools
import itertools
import math
import os
import platform
import signal
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import yaml
from processes import command, on_ranks, start
from timm.loss import BinaryCrossEntropy
from torch import nn
from torch.utils.checkpoint import checkpoint
from toys import (
    Killable,
    assert_near,
    assert_same_run,
    fit,
    last_weights,
    mlp,
    points,
    read_metrics,
    read_summary,
    write_images,
)

from trainer import ImageClassifier, Trainer, UsageError
from trainer.models.convolutions import conv2d
from trainer.recipes import SHIPPED
from trainer.tasks.vision.networks import FastNet

USUAL = {"data": "data", "model": "toys:Stateful", "img_size": 16, "batch_size": 8, "micro_batch_size": 4, "steps": 6}


class Sized(Killable, ImageClassifier):
    def compute_loss(self, batch):
        return super().compute_loss(batch).value, {"side": batch[0].shape[-1]}

    def eval_step(self, batch):
        return {**super().eval_step(batch), "side": batch[0].shape[-1] * len(batch[0])}


def train(output="run", task=Sized, **settings):
    task(task.Config(**USUAL | {"output": output, "log_every": 1, "report": False} | settings)).fit()


@pytest.fixture(autouse=True)
def images(own_folder):
    write_images("data")


@pytest.mark.parametrize("crop", [{}, {"crop_padding": 1}, {"no_aug": True}, {"aa": "trivial"}], ids=str)
def test_progressive_resizing_follows_the_step_on_any_layout_and_after_a_resume(crop):
    settings = {"train_img_size": [8, 12, 20], "precision": "fp64", "save_every": 1, **crop}
    train("whole", **settings)
    assert [line["train/side"] for line in read_metrics("whole")] == [8, 8, 12, 12, 20, 20]
    assert read_metrics("whole")[-1]["val/side"] == 16
    killed = start(1, train, env={"KILL_AFTER": 3}, workers=1, **settings)
    assert (killed.statuses, read_summary()["last"]["step"]) == ([-signal.SIGKILL], 3)
    train(**settings)
    assert_same_run("run", "whole")
    on_ranks(2, train, "two", workers=1, **settings)
    assert_near(last_weights("two"), last_weights("whole"))


def test_a_model_of_one_size_says_how_to_give_it_others():
    vit = {"task": ImageClassifier, "model": "vit_tiny_patch16_224", "img_size": 32, "train_img_size": [16, 32]}
    with pytest.raises(UsageError, match="dynamic_img_size=True"):
        train(**vit)
    train(**vit, model_kwargs={"dynamic_img_size": True})
    assert read_metrics()[-1]["step"] == 6


class Counting(ImageClassifier):
    def compute_loss(self, batch):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
            return super().compute_loss(batch).value, {"saved": sum(saved)}


@pytest.mark.parametrize("model", ["test_resnet", "test_vit"])
def test_gradient_checkpointing_saves_memory_and_changes_nothing(model):
    settings = {"task": Counting, "model": model, "img_size": 32, "drop_path": 0.3, "steps": 3, "precision": "fp64"}
    train("plain", **settings)
    on_ranks(2, train, "run", grad_checkpointing=True, **settings)
    assert_near(last_weights(), last_weights("plain"))
    assert read_metrics()[0]["train/saved"] < read_metrics("plain")[0]["train/saved"] / 2
    with pytest.raises(UsageError, match="set_grad_checkpointing"):
        train("own", grad_checkpointing=True)


def count_compilations(model):
    class Watched(ImageClassifier):
        def train_step(self, batches):
            super().train_step(batches)
            graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])

    graphs = []
    os.environ["ACCELERATE_DYNAMO_BACKEND"] = "AOT_EAGER"  # Only the tracing matters.
    settings = {"model": model, "img_size": 32, "model_ema": True, "mixup": 0.2, "drop_path": 0.1}
    train(task=Watched, compile=True, eval_every=2, **settings)
    return len(set(graphs[1:6]))  # The first step has checks of its own, and the last is taken from a copy.


@pytest.mark.parametrize(("model", "ranks"), [("test_resnet", 2), ("test_nfnet", 1)])
def test_nothing_is_compiled_again_whatever_happens_between_steps(model, ranks):
    assert on_ranks(ranks, count_compilations, model) == [1] * ranks


@pytest.mark.parametrize("allowed", [True, False])
def test_tf32_holds_in_training_and_evaluation_and_is_then_put_back(allowed):
    def switches():
        return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32

    seen, before, model = set(), switches(), mlp()
    model.register_forward_hook(lambda *_: seen.add(switches()))
    fit(model=model, val_data=points(), tf32=allowed)
    assert seen == {(allowed, allowed)} and switches() == before


def test_binary_cross_entropy_is_timms():
    inputs, labels = points(12).tensors
    for name, targets in ("labels", labels), ("mixed", F.one_hot(labels).float()):
        data = torch.utils.data.TensorDataset(inputs, targets)
        fit(train_data=data, steps=1, micro_batch_size=5, bce_loss=True, smoothing=0.1, output=name)
        expected = BinaryCrossEntropy(smoothing=0.1)(mlp()(inputs), labels).item()
        assert read_metrics(name)[0]["train/loss"] == pytest.approx(expected)


@pytest.mark.parametrize("recipe", [name for name in SHIPPED if name.startswith(("imagenet", "cifar10"))])
def test_each_large_recipe_takes_some_steps(recipe):
    flags = (
        "--data data --batch-size 4 --micro-batch-size 2 --steps 2 --precision fp32 --val-fraction 0.01 --report=False"
    )
    ended = command("train", recipe, *flags.split(), "--workers", 0, "--output", "run")
    assert ended.statuses == [0], ended.err
    assert all(math.isfinite(read_metrics()[-1][name]) for name in ("train/loss", "val/loss"))
    written = yaml.safe_load(SHIPPED[recipe].read_text())
    used = yaml.safe_load(Path("run/config.yaml").read_text())
    assert (used["model"], used["opt"], used["lr"]) == (written["model"], written["opt"], float(written["lr"]))


def test_fastnet_averages_over_mirror_images_only_in_evaluation():
    plain, mirroring, images = FastNet(3, widths=[24]), FastNet(3, widths=[24], mirror=True), torch.randn(4, 3, 8, 8)
    mirroring.load_state_dict(plain.state_dict())
    assert torch.equal(mirroring(images), plain(images))
    left, right = plain.eval()(images), plain(images.flip(3))
    assert not torch.allclose(left, right)
    torch.testing.assert_close(mirroring.eval()(images), (left + right) / 2)


def test_loading_merges_the_models_arguments_into_the_runs():
    train(task=ImageClassifier, model="fastnet", model_kwargs={"widths": [24], "mirror": True})
    loaded = ImageClassifier.load("run", model_kwargs={"mirror": False})
    assert (loaded.config.model_kwargs, loaded.model.mirror) == ({"widths": [24], "mirror": False}, False)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_convolutions_on_small_maps_have_torchs_values_and_gradients_in_bf16_too(dtype):
    torch.manual_seed(0)
    for taps, height, width, stride, padding in itertools.product((3, 4, 7), (1, 2, 5), (1, 3), (1, 2), (0, 1, 3)):
        if min(height, width) + 2 * padding < taps:
            continue
        inputs = torch.randn(8, 32, height, width).to(dtype), torch.randn(32, 32, taps, taps).to(dtype)

        def results(conv2d, dtype, inputs=inputs, stride=stride, padding=padding):
            leaves = [each.to(dtype, copy=True).requires_grad_() for each in inputs]
            torch.full(inputs[1].shape, 1e30)  # what uninitialised memory will hold
            outputs = conv2d(*leaves, stride=stride, padding=(padding, padding))
            return [each.double() for each in (outputs, *torch.autograd.grad(outputs.sum(), leaves))]

        ours = results(conv2d, dtype)
        # A CPU without bf16 instructions rounds partial sums, so the error follows the largest values.
        tolerance = 1e-12 if dtype == torch.float64 else 0.02
        for actual, expected in zip(ours, results(F.conv2d, torch.float64), strict=True):
            torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * expected.abs().max().item())


def train_strided_pointwise_convolution(channels, precision):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(channels, 8, 1, stride=2), nn.Conv2d(8, 3, 4), nn.Flatten())
    data = torch.utils.data.TensorDataset(torch.randn(48, channels, 8, 8), torch.arange(48) % 3)
    output = f"{precision}-{channels}"
    fit(model=model, train_data=data, opt="sgd", steps=3, precision=precision, channels_last=True, output=output)
    return {name: weight.double() for name, weight in last_weights(output).items()}


class Subsamples(Trainer):
    def compute_loss(self, batch):
        def convolve(images, weight):
            return F.conv2d(images, weight * 2, stride=2)

        compiled = torch.compile(convolve, backend="aot_eager")
        images = batch[0].contiguous(memory_format=torch.channels_last).requires_grad_()
        wanted = images, self.model.weight
        for way in convolve, functools.partial(checkpoint, convolve, use_reentrant=False), compiled:
            found = torch.autograd.grad(way(*wanted).square().mean(), wanted)
            exact = torch.autograd.grad(convolve(*(each.double() for each in wanted)).square().mean(), wanted)
            torch.testing.assert_close(found, exact)
        return convolve(*wanted).square().mean()


def compare_strided_pointwise_convolutions():
    data = torch.utils.data.TensorDataset(torch.randn(48, 3, 8, 8))
    assert fit(Subsamples, nn.Conv2d(3, 8, 1, bias=False), data, steps=3).progress.step == 3
    for channels in range(1, 9):
        single, double = (train_strided_pointwise_convolution(channels, precision) for precision in ("fp32", "fp64"))
        assert_near(single, double, tolerance=1e-5)


def test_a_strided_pointwise_convolution_of_few_channels_has_the_right_gradient_with_avx2():
    on_ranks(1, compare_strided_pointwise_convolutions, env={"ONEDNN_MAX_CPU_ISA": "AVX2"})


@pytest.mark.parametrize("model", ["resnet10t", "test_nfnet"])
def test_a_network_whose_last_stage_is_one_pixel_has_fp32s_gradient_in_bf16(model):
    """NFNet's layers call `F.conv2d` themselves."""
    for precision in "fp32", "bf16":
        train(precision, model=model, precision=precision, batch_size=24, micro_batch_size=24, steps=2, lr=0)
    norms = [[line["train/grad_norm"] for line in read_metrics(precision)] for precision in ("fp32", "bf16")]
    assert norms[1] == pytest.approx(norms[0], rel=0.15)


def functional_convolution(images, weight):
    return F.conv2d(images, weight * 2, None, 2, 1).flatten(1)


class Block(nn.Module):
    """It convolves with a child's weight, as masked and quantised blocks do."""

    def __init__(self, way):
        super().__init__()
        torch.manual_seed(0)
        self.way = way
        self.child = nn.Conv2d(256, 256, 3, bias=False)

    def convolve(self, images):
        return functional_convolution(images, self.child.weight)

    def forward(self, images):
        if self.way == "recomputed":
            return checkpoint(self.convolve, images, use_reentrant=False)
        return self.convolve(images)


class KeepsGradients(Trainer):
    def after_backward(self, optimizers):
        gradient = self.model.child.weight.grad.clone()
        gradient[:, :, 1, 1] = 0
        self.state[f"stray {self.progress.step}"] = int(gradient.count_nonzero())


class ConvolvesInLoss(KeepsGradients):
    def compute_loss(self, batch):
        return F.cross_entropy(functional_convolution(batch[0], self.model.child.weight), batch[1])


@pytest.mark.parametrize("way", ["in a method", "recomputed", "in the loss"])
def test_taps_that_meet_only_padding_get_no_gradient_in_bf16_wherever_conv2d_is_called(way):
    data = torch.utils.data.TensorDataset(torch.randn(64, 256, 1, 1), torch.arange(64))
    task = ConvolvesInLoss if way == "in the loss" else KeepsGradients
    trained = fit(task, Block(way), data, steps=4, batch_size=32, precision="bf16")
    assert list(trained.state.values()) == [0] * 4 and read_metrics()[-1]["train/skipped"] == 0


def test_such_taps_get_their_gradient_in_float32_and_only_during_training():
    """Only a CPU with bf16 instructions has the fault, so this shows on any other that the way around it is taken."""

    def dtypes_in_kernel():
        images, weight = (torch.ones(2, 2, size, size).bfloat16().requires_grad_() for size in (1, 3))
        loss = functional_convolution(images, weight).sum()
        with torch.profiler.profile(record_shapes=True) as profile:
            loss.backward()
        assert weight.grad.dtype == torch.bfloat16 and weight.grad.sum() == weight.grad[:, :, 1, 1].sum() == 16
        return {dtype for event in profile.events() for dtype in event.input_dtypes[:1]}

    class Task(Trainer):
        def after_step(self):
            self.found = dtypes_in_kernel()

    task = fit(Task, steps=1)
    assert "float" in task.found - dtypes_in_kernel()


class Traces(ImageClassifier):
    def compute_loss(self, batch):
        assert F.conv2d is torch.conv2d
        plain = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU())
        for model in plain, self.model:
            traced = torch.fx.symbolic_trace(model)
            assert torch.equal(traced(batch[0]), model(batch[0]))
        return super().compute_loss(batch)


def test_torch_fx_can_trace_during_training_and_the_layers_are_left_as_they_were():
    task = Traces(Traces.Config(**USUAL | {"model": "test_resnet", "img_size": 32, "steps": 2, "report": False}))
    before = [set(vars(layer)) for layer in task.model.modules()]
    assert task.fit()["last"]["step"] == 2
    assert [set(vars(layer)) for layer in task.model.modules()] == before


def maps_large_blocks_after(training):
    """By default glibc gives each large block a mapping of its own, and counts them in `hblks`."""

    class Statistics(ctypes.Structure):
        _fields_ = [
            (name, ctypes.c_size_t) for name in ["arena", "ordblks", "smblks", "hblks", "a", "b", "c", "d", "e", "f"]
        ]

    training()
    statistics = ctypes.CDLL(None).mallinfo2
    statistics.restype = Statistics
    before = statistics().hblks
    _block = torch.empty(1 << 30, dtype=torch.uint8)  # It must stay allocated while the mappings are counted.
    return statistics().hblks > before


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="The allocator is glibc's.")
def test_only_the_command_line_changes_the_allocator():
    flags = "--data data --model toys:Stateful --img-size 8 --batch-size 8 --steps 1 --report=False --output other"
    assert on_ranks(1, maps_large_blocks_after, train) == [True]
    assert on_ranks(1, maps_large_blocks_after, functools.partial(ImageClassifier.main, flags.split())) == [False]


def test_each_view_has_its_own_sizes():
    class Crops(ImageClassifier):
        def build_loaders(self):
            views = [{}, {"img_size": 6}, {"train_img_size": [4, 5, 7]}]
            return {"train": self.image_loader(self.datasets.train, training=True, views=views)}, {}

        def compute_loss(self, batch):
            sides.append([view.shape[-1] for view in batch[0]])
            return self.model(batch[0][0]).square().mean()

    sides = []
    train(task=Crops, train_img_size=[8, 12], micro_batch_size=8)
    assert sides[-7:-1] == [[8, 6, 4], [8, 6, 4], [8, 6, 5], [12, 6, 5], [12, 6, 7], [12, 6, 7]]
