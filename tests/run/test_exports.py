"""An export is the run that was scored, or it is not kept; and it says nothing of the machine that wrote it."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import load_file
from tables import train, write_photos
from torch import nn
from toys import assert_near, mlp, points

from trainer import ImageClassifier, Trainer, UsageError

NET = """
from torch import nn

class Net(nn.Linear):
    def __init__(self, num_classes, vocabulary):
        super().__init__(3, num_classes)

    def forward(self, images):
        return super().forward(images.mean((2, 3)))
"""


def assert_no_paths(folder):
    for file in Path(folder).iterdir():
        for place in Path.cwd(), Path(torch.__file__).parent, Path(__file__).parent:
            assert bytes(place) not in file.read_bytes(), file


@pytest.mark.parametrize(("format", "model"), [("safetensors", "timm"), ("safetensors", "own"), ("onnx", "own")])
def test_an_export_holds_no_path_of_the_machine(format, model, monkeypatch):
    write_photos(count=24)
    Path(f"net_{format}.py").write_text(NET)
    own = {"model": f"{Path.cwd()}/net_{format}.py:Net", "model_kwargs": {"vocabulary": f"{Path.cwd()}/words"}}
    own = own if model == "own" else {}
    logged = train("class", label_column="kind", steps=2, **own).evaluate()
    ImageClassifier.load("run", **own).export("export", format=format)
    assert_no_paths("export")
    own = own if format == "safetensors" else {}
    assert ImageClassifier.load("export", **own).evaluate() == pytest.approx(logged)

    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("another machine").resolve()))
    elsewhere = ImageClassifier.load("export", **own)
    assert len(elsewhere.predict("photos/images")) == 24
    with pytest.raises(UsageError, match="Give the images to score as --data"):
        elsewhere.evaluate()
    assert ImageClassifier.load("export", data="photos", label_column="kind", **own).evaluate() == pytest.approx(logged)


class FromFile(Trainer):
    @dataclass(kw_only=True)
    class Config(Trainer.Config):
        data: str = ""

    def build_models(self):
        return {"model": mlp(classes=int(Path(self.config.data).read_text()))}


def test_a_task_whose_model_needs_a_path_is_exported_without_it():
    Path("classes.txt").write_text("5")
    config = FromFile.Config(data=f"{Path.cwd()}/classes.txt", output="run", steps=2, batch_size=8, report=False)
    FromFile(config, train_data=points()).fit()
    run = FromFile.load("run")
    run.export("export")
    assert_no_paths("export")
    assert json.loads(Path("export/state.json").read_text())["task"] == "test_exports.py:FromFile"
    assert_near(FromFile.load("export").model.state_dict(), run.model.state_dict(), 0)


class Tempered(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.temperature = 1.0

    def forward(self, images):
        return super().forward(images.mean((2, 3))) / self.temperature


class Calibrating(ImageClassifier):
    def build_models(self):
        return {"model": Tempered()}


def test_an_export_that_loads_as_another_model_leaves_nothing_behind():
    write_photos(count=24)
    train("class", Calibrating, label_column="kind", model=None, steps=1)
    loaded = Calibrating.load("run")
    loaded.model.temperature = 2.0
    before = set(Path().glob("[!.]*"))
    with pytest.raises(UsageError, match=r"is not kept.*the output differs"):
        loaded.export("export")
    assert set(Path().glob("[!.]*")) == before and not list(Path().glob(".*/"))


class Pooled(nn.Module):
    def __init__(self, ending):
        super().__init__()
        self.layers = {
            "convolution": nn.Sequential(nn.Conv2d(3, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
            "tanh": nn.Sequential(nn.Conv2d(3, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Tanh()),
        }[ending]

    def forward(self, images):
        return self.layers(images)


@pytest.mark.parametrize("ending", ["convolution", "tanh"])
def test_a_regressions_export_gives_the_labels_units_however_the_model_ends(ending):
    write_photos(count=24)
    train("regression", parts={"model": Pooled(ending)}, model=None, steps=2)
    run, images = ImageClassifier.load("run", model=Pooled(ending)), torch.randn(3, 3, 16, 16)
    run.export("export")
    expected = run.model(images)
    assert expected[:, 0].min() > 500
    torch.testing.assert_close(ImageClassifier.load("export", model=Pooled(ending)).model(images), expected)
    further = train(
        "regression", parts={"model": Pooled(ending)}, model=None, output="next", initial_checkpoint="export", lr=0.0
    )
    torch.testing.assert_close(further.model(images), expected)
    bare = Pooled(ending)
    if ending == "tanh":  # No layer can hold the scale, and the bare layers must not give standardised values.
        with pytest.raises(RuntimeError, match="_target_mean"):
            bare.load_state_dict(load_file("export/model.safetensors"))
    else:
        bare.load_state_dict(load_file("export/model.safetensors"))
        torch.testing.assert_close(bare(images), expected)


def test_timm_gives_the_labels_units_from_a_model_with_two_heads():
    write_photos(count=24)
    tiny = {"model": "deit_tiny_distilled_patch16_224", "model_kwargs": {"depth": 1, "embed_dim": 12}}
    train("regression", steps=2, **tiny)
    run, images = ImageClassifier.load("run"), torch.randn(3, 3, 16, 16)
    run.export("export")
    exported = timm.create_model("local-dir:export", pretrained=True).eval()
    torch.testing.assert_close(exported(images), run.model(images))
