"""Whether `explain` finds a spoiled image among CIFAR-10's, and what the record and --watch cost.

python benchmarks/incidents.py CIFAR

Two ranks train a small BatchNorm network for an epoch on the 10,000 test images as float tensors. One image is scaled,
and the run is then explained on one rank. The costs are the time inside the code that does the work, as a share of
the steps' time in the same run.
"""

import argparse
import contextlib
import io
import tempfile
import time
from functools import partial
from pathlib import Path

import timm
import torch
from torch import nn
from torch.utils.data import TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

from trainer import Trainer
from trainer.fit.recording import Recorder
from trainer.fit.watching import LayerWatch
from trainer.tools.check.ranks import run_ranks

SPOILED = 4321


class Square(nn.Module):
    def forward(self, inputs):
        return inputs + inputs.square() / 10


def network(overflows):
    def block(inputs, outputs, *extra):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1), *extra, nn.BatchNorm2d(outputs), nn.ReLU())

    torch.manual_seed(0)
    first = block(3, 32, *[nn.Conv2d(32, 32, 1), Square()] * overflows)
    return nn.Sequential(first, block(32, 64), block(64, 64), nn.Flatten(), nn.Linear(1024, 10))


def task(file, output, factor):
    images, labels = torch.load(file)
    images[SPOILED] *= factor
    config = Trainer.Config(output=output, epochs=1, batch_size=64, save_every=20, report=False)
    return Trainer(config, model=network(overflows=factor > 1e10), train_data=TensorDataset(images, labels))


def train(*arguments):
    return task(*arguments).fit()


def blame(file, output, factor):
    incidents = run_ranks(2, partial(train, file, output, factor))[0].get("incidents", [])
    trainer = task(file, output, factor)
    step = next(step for step in range(1, 157) if SPOILED in trainer.samples_at(step)["train"])
    began = time.perf_counter()
    found = trainer.explain(step)
    ranked = ", ".join(f"{each['index']} ({each['blame']:.2f})" for each in found["samples"][:2])
    named = ", ".join(f"{each['step']} ({each['kind']})" for each in incidents) or "none"
    cells = f"{factor:g}", step, named, found["reproduced"], ranked, found["not_finite"]
    return f"| {' | '.join(map(str, cells))} | {time.perf_counter() - began:.0f} s |"


def share_of_steps(owner, names, model, data, **settings):
    spent = 0

    def timed(method):
        def call(*arguments):
            nonlocal spent
            began = time.perf_counter()
            result = method(*arguments)
            spent += time.perf_counter() - began
            return result

        return call

    for name in names:
        setattr(owner, name, timed(getattr(owner, name)))
    with tempfile.TemporaryDirectory() as output:
        config = Trainer.Config(output=output, epochs=1, opt="momentum", lr=0.01, report=False, **settings)
        seconds = Trainer(config, model=model, train_data=data).fit()["seconds"]
    return spent / (seconds["steps"] + seconds["data"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cifar", type=Path)
    pixels, labels = zip(*ImageFolder(parser.parse_args().cifar / "test", ToTensor()), strict=True)
    images, labels = (torch.stack(pixels) - 0.47) / 0.25, torch.tensor(labels)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()):
        torch.save((images, labels), file := Path(folder, "images.pt"))
        rows = [blame(file, f"{folder}/{factor}", factor) for factor in (1e4, 1e20)]
        resnet, few = timm.create_model("resnet18", num_classes=10), TensorDataset(images[:4800], labels[:4800])
        watching = "will_be_logged", "note_gradients", "take_metrics"
        watch = share_of_steps(LayerWatch, watching, resnet, few, batch_size=32, watch=["grads"])
        torch.set_num_threads(1)
        mlp = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
        points = TensorDataset(torch.randn(320_000, 64), torch.randint(10, (320_000,)))
        record = share_of_steps(Recorder, ("add", "flush"), mlp, points, batch_size=32)
    print(f"| Image {SPOILED} times | Its step | Incidents | Reproduced | The worst samples | Not finite | Time |")
    print("|---|---|---|---|---|---|---|", *rows, sep="\n")
    print(f"\nThe record takes {record:.1%} of an MLP's step, and --watch grads {watch:.2%} of ResNet-18's.")


if __name__ == "__main__":
    main()
