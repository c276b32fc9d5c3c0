"""Images a second of the Trainer beside a hand-tuned PyTorch loop, on the same device in the same run.

python benchmarks/throughput.py --model resnet50 [--precision bf16] [--compile MODE] [--data FOLDER]

The plain loop reads uint8 images from the host's memory through a DataLoader, normalises them on the device, and is not
compiled. It has no logging, and asserts only at the end that its loss is finite. The Trainer gets the same dataset,
or with --data those files or that pack. On several ranks, as in gpu_check.py, the plain loop uses DDP.
"""

import argparse
import contextlib
import io
import itertools
import json
import statistics
import tempfile
import time
from dataclasses import dataclass, fields

import timm
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Subset, TensorDataset

from trainer import ImageClassifier

CLASSES = 1000


@dataclass
class Race:
    model: str = "resnet50"
    """One of timm's, or "tiny", which compiles in seconds."""
    device: str = "cuda"
    precision: str = "bf16"
    compile: str | None = None
    data: str | None = None
    batch_size: int = 256
    """For each rank."""
    img_size: int = 224
    steps: int = 100
    warm_up: int = 15
    rounds: int = 3
    workers: int = 4
    held: int = 0
    """If 1, the plain loop steps on one batch that it holds on the device."""

    def now(self):
        torch.get_device_module(self.device).synchronize()
        return time.perf_counter()

    def build_model(self):
        if self.model != "tiny":
            return timm.create_model(self.model, num_classes=CLASSES)
        return nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, CLASSES))

    def images(self, ranks):
        """One epoch's worth for the whole race, from a few batches' memory."""
        shape = 4 * self.batch_size, 3, self.img_size, self.img_size
        generator = torch.Generator().manual_seed(0)
        pixels = torch.randint(256, shape, dtype=torch.uint8, generator=generator)
        labels = torch.randint(CLASSES, shape[:1], generator=generator)
        length = (self.warm_up + self.steps + 1) * self.batch_size * ranks
        return Subset(TensorDataset(pixels, labels), [index % len(labels) for index in range(length)])

    def plain_loop(self, ranks):
        torch.backends.cudnn.benchmark = True
        device = self.device
        model = self.build_model().to(device, memory_format=torch.channels_last)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, nesterov=True, fused=True)
        model = DistributedDataParallel(model, gradient_as_bucket_view=True) if ranks > 1 else model
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": None}[self.precision]
        scaler = torch.amp.GradScaler(device, enabled=self.precision == "fp16")
        options = {"num_workers": self.workers, "pin_memory": device == "cuda"}
        batches = DataLoader(self.images(1), self.batch_size, shuffle=True, **options)
        if self.held:
            batches = itertools.repeat([each.to(device) for each in next(iter(batches))])
        for step, (images, labels) in enumerate(batches):
            if step == self.warm_up:
                began = self.now()
            if step == self.warm_up + self.steps:
                break
            images = images.to(device, non_blocking=True).contiguous(memory_format=torch.channels_last)
            with torch.autocast(device, dtype, enabled=dtype is not None):
                loss = F.cross_entropy(model((images - 120.0).div_(60)), labels.to(device, non_blocking=True))
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        seconds = self.now() - began
        assert loss.isfinite()
        return seconds

    def trainer(self, ranks):
        ticks = []
        race = self

        class Timed(ImageClassifier):
            def train_step(self, batches):
                if self.progress.step in (race.warm_up, race.warm_up + race.steps):
                    ticks.append(race.now())
                super().train_step(batches)

        steps = self.warm_up + self.steps + 1
        settings = {name: getattr(self, name) for name in ("device", "precision", "data", "img_size", "workers")}
        settings |= {"opt": "sgd", "lr": 0.01, "num_classes": CLASSES, "channels_last": True, "report": False}
        settings |= {"batch_size": self.batch_size * ranks, "steps": steps, "eval_every": steps, "val_fraction": 0}
        with tempfile.TemporaryDirectory() as output, contextlib.redirect_stdout(io.StringIO()):
            folders = [output]
            if ranks > 1:
                dist.broadcast_object_list(folders)
            config = Timed.Config(output=folders[0], compile=self.compile or False, **settings)
            timed = Timed(config, model=self.build_model(), train_data=None if self.data else self.images(ranks))
            summary = timed.fit()
        assert summary["last"]["metrics"]["train/skipped"] < steps / 2
        return ticks[1] - ticks[0]

    def run(self):
        """The median images a second of each, and the Trainer's share of the plain loop's speed in each round."""
        ranks = dist.get_world_size() if dist.is_initialized() else 1
        images = self.steps * self.batch_size * ranks
        rounds = [(self.plain_loop(ranks), self.trainer(ranks)) for _ in range(self.rounds)]
        plain, ours = (round(images / statistics.median(seconds)) for seconds in zip(*rounds, strict=True))
        return {"plain loop": plain, "Trainer": ours, "shares": [round(peer / own, 3) for peer, own in rounds]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for field in fields(Race):
        parser.add_argument(f"--{field.name.replace('_', '-')}", type=int if field.type is int else str)
    given = {name: value for name, value in vars(parser.parse_args()).items() if value is not None}
    race = Race(**{"device": "cuda" if torch.cuda.is_available() else "cpu"} | given)
    print(json.dumps({"torch": torch.__version__, **vars(race), **race.run()}))


if __name__ == "__main__":
    main()
