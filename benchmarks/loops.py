"""The contenders of peers.py. Each runs in a process of its own, and prints its seconds for a step.

python benchmarks/loops.py LOOP [--data FOLDER --size 224 --batch-size 64 --steps 20]
"""

import argparse
import contextlib
import itertools
import logging
import sys
import tempfile
import time

import torch
import torch.nn.functional as F
from torch import nn

SGD = {"lr": 0.01, "momentum": 0.9}
CPU = torch.device("cpu")


class Watch:
    """Called at the start of each step."""

    def __init__(self, args):
        self.warm_up, self.steps, self.ticks = args.warm_up, args.steps, []
        self.total = self.warm_up + self.steps + 1

    def __call__(self):
        self.ticks.append(time.perf_counter())

    def seconds(self):
        return (self.ticks[self.total - 1] - self.ticks[self.warm_up]) / self.steps


def mlp():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def points(watch):
    return torch.randn(32 * watch.total, 64), torch.randint(10, (32 * watch.total,))


def ready_batches(watch):
    """The peers' batches are cut beforehand. The Trainer shuffles and gathers its own."""
    return list(zip(*(each.split(32) for each in points(watch)), strict=True))


def mlp_torch(args, watch):
    model, logged = mlp(), []
    optimizer = torch.optim.SGD(model.parameters(), **SGD, fused=True)
    for inputs, labels in ready_batches(watch):
        watch()
        loss = F.cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        logged.append(loss.item())


def mlp_accelerate(args, watch):
    from accelerate import Accelerator

    accelerator, model, logged = Accelerator(cpu=True), mlp(), []
    batches = torch.utils.data.DataLoader(ready_batches(watch), batch_size=None)
    model, optimizer, batches = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), **SGD, fused=True), batches
    )
    for inputs, labels in batches:
        watch()
        with accelerator.accumulate(model):
            loss = F.cross_entropy(model(inputs), labels)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        logged.append(loss.item())


def mlp_lightning(args, watch):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = mlp()

        def training_step(self, batch):
            watch()
            loss = F.cross_entropy(self.model(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), **SGD, fused=True)

    logging.disable(logging.INFO)
    quiet = {"enable_progress_bar": False, "enable_checkpointing": False, "enable_model_summary": False}
    logger = lightning.pytorch.loggers.CSVLogger(args.output)
    batches = torch.utils.data.DataLoader(ready_batches(watch), batch_size=None)
    lightning.Trainer(accelerator="cpu", max_epochs=1, logger=logger, **quiet).fit(Module(), batches)


def fit(task, args, watch, given, **settings):
    from trainer.launch.command import tune_allocator

    class Watched(task):
        def train_step(self, batches):
            watch()
            super().train_step(batches)

    tune_allocator(CPU)  # as train.py does
    shared = {"steps": watch.total, "opt": "momentum", "device": "cpu", "output": args.output, "report": False}
    Watched(task.Config(**shared, **SGD, **settings), **given).fit()


def mlp_trainer(args, watch):
    from trainer import Trainer

    data = torch.utils.data.TensorDataset(*points(watch))
    fit(Trainer, args, watch, {"model": mlp(), "train_data": data}, batch_size=32)


def images_tuned(args, watch, context=lambda model: contextlib.nullcontext()):
    """What timm's train.py does in a step at its fastest, without its logging: timm's loader and model, and SGD."""
    import timm.data

    data = timm.data.create_dataset("", args.data, split="train")
    options = {"is_training": True, "color_jitter": None, "num_workers": args.workers, "device": CPU}
    options["persistent_workers"] = args.workers > 0
    loader = timm.data.create_loader(data, (3, args.size, args.size), args.batch_size, **options)
    model = timm.create_model("resnet18", num_classes=len(data.reader.class_to_idx))
    optimizer = torch.optim.SGD(model.to(memory_format=torch.channels_last).parameters(), **SGD, fused=True)
    has_bf16 = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))
    with context(model):
        for images, labels in itertools.islice(loader, watch.total):
            watch()
            with torch.autocast("cpu", torch.bfloat16, enabled=has_bf16):
                loss = F.cross_entropy(model(images.contiguous(memory_format=torch.channels_last)), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


def images_with_our_speedups(args, watch):
    """The tuned loop with the Trainer's allocator settings, and skipping the filter taps that meet only padding."""
    from trainer.launch.command import tune_allocator
    from trainer.models.convolutions import CpuConvolutions

    tune_allocator(CPU)
    images_tuned(args, watch, lambda model: CpuConvolutions([model]))


def images_trainer(args, watch):
    from trainer import ImageClassifier

    class Unscored(ImageClassifier):
        def build_loaders(self):
            return super().build_loaders()[0], {}

    same = {"data": args.data, "img_size": args.size, "batch_size": args.batch_size, "interpolation": "bilinear"}
    fit(Unscored, args, watch, {}, model="resnet18", precision="auto", **same)


LOOPS = mlp_torch, mlp_accelerate, mlp_lightning, mlp_trainer, images_tuned, images_with_our_speedups, images_trainer


def main():
    loops = {loop.__name__: loop for loop in LOOPS}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("loop", choices=loops)
    parser.add_argument("--data")
    for name, default in ("size", 224), ("batch-size", 64), ("steps", 20), ("warm-up", 5), ("workers", 2):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    watch = Watch(args)
    with tempfile.TemporaryDirectory() as args.output, contextlib.redirect_stdout(sys.stderr):
        loops[args.loop](args, watch)
    print(watch.seconds())


if __name__ == "__main__":
    main()
