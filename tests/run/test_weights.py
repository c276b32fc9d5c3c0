"""Weights in, from our runs and from other people's files, and weights out."""

import argparse
import json
import os
import pickle
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from processes import command, launch, on_ranks
from safetensors.torch import load_file, save_file, save_model
from torch import nn
from toys import assert_near, fit, last_weights, mlp, points, read_summary, write_images

from trainer import ImageClassifier, Trainer, UsageError, load_weights

THEIRS = {key: value + 1 for key, value in mlp().state_dict().items()}
OTHERS = {key: value + 2 for key, value in mlp().state_dict().items()}
EXTRAS = {"args": argparse.Namespace(lr=0.1), "best": np.float64(0.9), "epoch": np.int32(3), "ok": np.bool_(True)}


def prefixed(prefix):
    return {prefix + key: value for key, value in THEIRS.items()}


def write_hdf5(file, weights):
    with h5py.File(file, "w") as opened:
        for key, value in weights.items():
            opened[key.replace("/", "+")] = value.numpy()


@pytest.mark.parametrize(
    ("file", "content", "options"),
    [
        ("a.safetensors", THEIRS, {}),
        ("a.pth", prefixed("_orig_mod.module."), {}),
        ("a.pth.tar", {"state_dict_ema": OTHERS, "state_dict": prefixed("module."), **EXTRAS}, {}),
        ("a.pth.tar", {"state_dict_ema": THEIRS, "state_dict": OTHERS}, {"weights": "ema"}),
        ("a.pt", {"loss": torch.ones(()), "model": THEIRS, "optimizer": {"state": {0: OTHERS}}}, {}),
        ("a.pt", {"critic": {"weight": torch.ones(2)}, "encoder": THEIRS}, {}),
        ("a.pt", {"teacher_state_dict": OTHERS, "student_state_dict": THEIRS}, {"weights": "student"}),
        ("a.ckpt", {"state_dict": prefixed("module.backbone.")}, {"prefix": "backbone"}),
        ("a.hdf5", prefixed("stage0/"), {"prefix": "stage0/"}),
    ],
)
def test_foreign_weights_are_read(file, content, options):
    write = {".safetensors": save_file, ".hdf5": lambda *both: write_hdf5(*both[::-1])}.get(
        Path(file).suffix, torch.save
    )
    write(content, file)
    report = load_weights(model := mlp(), file, **options)
    assert (report.missing, report.unexpected, report.misshapen) == ([], [], {})
    assert_near(model.state_dict(), THEIRS, 0)


def test_a_plus_in_hdf5_is_a_slash():
    write_hdf5("a.h5", {"a/b.weight": torch.ones(1, 1)})
    assert load_weights(nn.ModuleDict({"a/b": nn.Linear(1, 1)}), "a.h5").loaded == ["a/b.weight"]


def test_torchs_old_format_is_read_where_torch_reads_it_safely():
    torch.save(THEIRS, "a.pth", _use_new_zipfile_serialization=False)
    try:
        torch.load("a.pth", weights_only=True)
    except pickle.UnpicklingError:
        with pytest.raises(UsageError, match=r"before PyTorch 1\.6"):
            load_weights(mlp(), "a.pth")
    else:
        assert load_weights(mlp(), "a.pth").loaded == list(THEIRS)


def test_missing_unexpected_and_misshapen_keys_are_reported_and_left_alone():
    save_file({"0.weight": THEIRS["0.weight"], "4.weight": THEIRS["4.weight"], "x": torch.ones(1)}, "a.safetensors")
    report = load_weights(model := mlp(classes=5), "a.safetensors")
    assert str(report).splitlines()[1:] == [
        "  2 missing: 0.bias, 4.bias",
        "  1 unexpected: x",
        "  1 misshapen: 4.weight [3, 16] for [5, 16]",
    ]
    assert_near(model.state_dict(), mlp(classes=5).state_dict() | {"0.weight": THEIRS["0.weight"]}, 0)


def test_a_tied_weight_that_was_stored_once_is_not_missing():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    save_model(model, "a.safetensors")
    assert load_weights(model, "a.safetensors").missing == []


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"model": THEIRS, "extra": Trap()}, r"needs \w+\.mkdir"),
        (mlp(), r"needs torch\.nn\.modules\.container\.Sequential"),
        (prefixed("net."), r"(?s)Only 0 of the model's 4.*Try --initial-prefix net\."),
        ({"teacher": THEIRS, "student": OTHERS}, "teacher and student, which both fit"),
        ({"epoch": 3}, "holds no tensors"),
        (b"<html>404</html>", "is not a file of torch.save"),
        (b"", "cannot be read|is not a file of torch.save"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_used_is_refused_by_its_cause(content, message):
    Path("a.pth").write_bytes(content) if isinstance(content, bytes) else torch.save(content, "a.pth")
    with pytest.raises(UsageError, match=message):
        load_weights(model := mlp(), "a.pth")
    assert_near(model.state_dict(), mlp().state_dict(), 0)
    assert not Path("sprung").exists()


class Pair(Trainer):
    def build_models(self):
        return {"student": mlp(), "teacher": mlp(norm=True)}


@pytest.mark.parametrize(("weights", "file"), [(None, "student"), ("ema", "student_ema"), ("teacher", "teacher")])
def test_any_one_model_of_our_run_is_read(weights, file):
    fit(Pair, model_ema=True)
    load_weights(model := mlp(norm=weights == "teacher"), "run", weights=weights)
    assert_near(model.state_dict(), last_weights(name=file), 0)
    with pytest.raises(UsageError, match=r"has no critic\.safetensors\. It holds .*student"):
        load_weights(model, "run", weights="critic")


def start_from_theirs(**settings):
    trainer = fit(initial_checkpoint="a.pth", lr=0, model_ema=True, **settings)
    return trainer.model.state_dict()


def test_initial_weights_reach_every_rank_and_the_ema_and_a_resume_does_not_need_them():
    torch.save(THEIRS, "a.pth")
    assert_near(on_ranks(2, start_from_theirs, time_limit=0.001)[1], THEIRS, 0)
    Path("a.pth").unlink()
    start_from_theirs()
    assert_near(last_weights(name="model_ema"), THEIRS, 0)


SCORE_WITH_TIMM_ALONE = """
import json, sys
from pathlib import Path
sys.modules["trainer"] = None
import timm, torch
from PIL import Image

model = timm.create_model("local-dir:export", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model, use_test_size=True))
files, names = sorted(Path("data/val").glob("*/*")), model.pretrained_cfg["label_names"]
images = torch.stack([transform(Image.open(file).convert(sys.argv[1])) for file in files])
labels, logits = torch.tensor([names.index(file.parent.name) for file in files]), model(images)
top1 = 100 * (logits.argmax(1) == labels).double().mean().item()
print(json.dumps({"top1": top1, "loss": torch.nn.functional.cross_entropy(logits, labels).item()}))
"""


@pytest.mark.parametrize(
    ("flags", "mode"),
    [
        ("--model test_resnet --mean 0.3 --std 0.2 0.3 0.4 --crop-pct 0.8 --interpolation bilinear --model-ema", "RGB"),
        ("--model test_vit --in-chans 1 --model-kwargs depth=1 --crop-mode squash", "L"),
    ],
)
def test_timm_alone_loads_an_export_and_gives_the_logged_figures(flags, mode):
    write_images("data/train", ["10", "2", "é"], size=50)
    write_images("data/val", ["10", "2", "é"], size=50, seed=1)
    usual = "train --data data --img-size 32 --batch-size 12 --epochs 3 --output run"
    assert command(*usual.split(), *flags.split()).statuses == [0]
    assert "local-dir:" in command("export", "run", "export").out
    best = read_summary()["best"]
    logged = {name: best["metrics"][f"val{'_ema' * (best['weights'] == 'ema')}/{name}"] for name in ("top1", "loss")}
    ended = launch("-c", SCORE_WITH_TIMM_ALONE, mode)
    assert json.loads(ended.stdout) == pytest.approx(logged, abs=1e-5), ended.stderr
    assert json.loads(command("eval", "export", "--json").out)["loss"] == logged["loss"]
    assert "is not empty" in command("export", "run", "export").err


class OtherActivation(ImageClassifier):
    def build_models(self):
        models = super().build_models()
        models["model"].act1 = nn.Tanh()
        return models


def test_a_timm_model_that_a_task_has_altered_is_not_passed_off_as_timms():
    flags = "--data digits --model test_resnet --steps 2 --output run"
    assert command("train", "test_weights:OtherActivation", *flags.split()).statuses == [0]
    assert "Add --task" in command("export", "run", "export").err
    assert "timm does not rebuild" in command("export", "run", "export", "--task", "test_weights:OtherActivation").out
    config = json.loads(Path("export/config.json").read_text())
    assert "architecture" not in config and config["label_names"] == list("0123456789")
    assert_near(load_file("export/model.safetensors"), last_weights(), 0)


def test_a_model_from_python_exports_and_loads_again():
    logged = fit(val_data=points(9), eval_every=10).evaluate()
    Trainer.load("run", model=mlp()).export("export")
    assert Trainer.load("export", model=mlp(), val_data=points(9)).evaluate() == logged
    load_weights(model := mlp(), "export")
    assert_near(model.state_dict(), last_weights(), 0)


def test_a_nested_ema_is_not_taken_unasked():
    state = mlp().state_dict()
    torch.save({"weights": state, "ema": {"module": state | {"count": torch.ones(())}}}, "both.pth")
    assert load_weights(mlp(), "both.pth").source == "both.pth (weights)"
