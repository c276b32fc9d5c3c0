"""Small models, data and readers that the tests share."""

import hashlib
import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.data import Dataset, TensorDataset

from trainer import Trainer
from trainer.data.fingerprints import SAMPLES_COMPARED
from trainer.fit.runtime import runtime_of
from trainer.tasks.vision.settings import SourceSettings
from trainer.tasks.vision.sources.find import find_splits


def points(count=96, classes=3, seed=0):
    """Four numbers a sample, whose class a linear model can learn."""
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, 4, generator=generator)
    directions = torch.randn(4, classes, generator=torch.Generator().manual_seed(99))
    return TensorDataset(inputs, (inputs @ directions).argmax(1))


def mlp(classes=3, norm=False, dropout=0.0):
    torch.manual_seed(0)
    middle = nn.BatchNorm1d(16) if norm else nn.Identity()
    return nn.Sequential(
        nn.Linear(4, 16, bias=not norm), middle, nn.Tanh(), nn.Dropout(dropout), nn.Linear(16, classes)
    )


def fit(task=Trainer, model=None, train_data=None, val_data=None, **settings):
    """Train on toy points unless told otherwise, and return the Trainer."""
    config = task.Config(**{"output": "run", "batch_size": 12, "steps": 10, "lr": 0.05, "report": False} | settings)
    config.note_recipe({"lr"} - settings.keys())  # A task with its own optimizer has not asked for it.
    trainer = task(
        config, model=model or mlp(), train_data=points() if train_data is None else train_data, val_data=val_data
    )
    trainer.fit()
    return trainer


class Stateful(nn.Module):
    """Every kind of layer whose result depends on more than its weights and one sample."""

    def __init__(self, num_classes=3, in_chans=3):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(in_chans, 6, 3, bias=False),
            nn.BatchNorm2d(6),
            nn.GELU(),
            spectral_norm(nn.Conv2d(6, 6, 3)),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Dropout(0.3),
            nn.Linear(6, num_classes),
        )

    def forward(self, images):
        return self.layers(images)


class Recorded(Dataset):
    """Remembers the order in which its samples were asked for."""

    def __init__(self, dataset):
        self.dataset, self.asked = dataset, []

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        self.asked.append(index)
        return self.dataset[index]

    def asked_in_training(self):
        """Without the samples of the fingerprint and the first micro-batch, which `fit` loads twice at the start."""
        asked = self.asked[2 * min(len(self), SAMPLES_COMPARED) :]
        size = asked.index(asked[0], 1)
        assert asked[:size] == asked[size : 2 * size]
        return asked[2 * size :]


class Killable:
    """A mixin: every rank dies by SIGKILL during the step after KILL_AFTER."""

    def after_backward(self, optimizers):
        super().after_backward(optimizers)
        if self.progress.step == int(os.environ.get("KILL_AFTER", -1)):
            runtime_of(self).run.checkpoints.wait()
            os.kill(os.getpid(), signal.SIGKILL)


def write_images(root, classes=("blue", "green", "red"), each=12, size=20, seed=0):
    """Class folders of noisy pictures, each class with a tint of its own."""
    random = np.random.RandomState(seed)
    for number, name in enumerate(classes):
        tint = np.random.RandomState(number).randint(0, 156, 3)
        Path(root, name).mkdir(parents=True)
        for index in range(each):
            pixels = tint + random.randint(0, 100, (size, size + 4, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(Path(root, name, f"{index}.png"))
    return Path(root)


def write_image(path, colour=(200, 100, 50), size=(8, 8)):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, colour).save(path)


def found(data, **settings):
    return find_splits(SourceSettings(data=data, **settings))


def labelled(images):
    """Each file's class, by the last part of its name."""
    return {Path(images.sample_name(n)).name: images.classes[label] for n, label in enumerate(images.labels)}


def read_metrics(run="run"):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def read_summary(run="run"):
    return json.loads(Path(run, "summary.json").read_text())


def last_checkpoint(run="run"):
    return Path(run, read_summary(run)["last"]["checkpoint"])


def last_weights(run="run", name="model"):
    return load_file(last_checkpoint(run) / f"{name}.safetensors")


def assert_near(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=tolerance, check_device=False)


def assert_same_run(first, second):
    """Bit for bit: the metrics, and every tensor file of the last checkpoint."""
    assert Path(first, "metrics.jsonl").read_text() == Path(second, "metrics.jsonl").read_text()
    files = [
        {file.name: file.read_bytes() for file in last_checkpoint(run).glob("*.safetensors")} for run in (first, second)
    ]
    assert "model.safetensors" in files[0] or len(files[0]) > 4
    assert [name for name in files[0] | files[1] if files[0].get(name) != files[1].get(name)] == []
    assert read_summary(first)["best"] == read_summary(second)["best"]


def copy_as_if_killed(run, copy, step):
    """The copy lacks the checkpoints after that step, and still has the lines that were logged after it."""
    shutil.copytree(run, copy, ignore=shutil.ignore_patterns("summary.json"))
    for checkpoint in Path(copy, "checkpoints").glob("step-*"):
        if checkpoint.name > f"step-{step:08}":
            shutil.rmtree(checkpoint)


def write_as_format_3(manifest):
    """As a later release would write it, with a checksum that covers the new number."""
    info = json.loads(manifest.read_text()) | {"format_version": 3}
    del info["checksum"]
    manifest.write_text(json.dumps(info | {"checksum": hashlib.sha256(json.dumps(info).encode()).hexdigest()}))
