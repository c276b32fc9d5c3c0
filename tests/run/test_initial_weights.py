"""Initial weights are whole, and bring the preprocessing that they were trained with."""

from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import save_file
from tables import train, write_photos
from timm.models._hub import save_for_hf
from toys import assert_near, fit, mlp

from trainer import ImageClassifier, UsageError, load_weights

THEIRS = {key: value + 1 for key, value in mlp().state_dict().items()}
PREPROCESSING = {"mean": [0.2], "std": [0.9], "crop_pct": 0.7, "interpolation": "nearest", "img_size": 24}


@pytest.mark.parametrize("save_frozen", [True, False])
def test_weights_that_leave_more_than_the_head_unfilled_are_refused_unless_that_is_asked_for(save_frozen):
    save_file({key: value for key, value in THEIRS.items() if key != "0.bias"}, "part.safetensors")
    settings = {"initial_checkpoint": "part.safetensors", "lr": 0.0, "steps": 1, "save_frozen": save_frozen}
    with pytest.raises(UsageError, match=r"(?s)1 tensor\(s\) outside the head unfilled: 0\.bias.*--partial-weights"):
        fit(**settings)
    assert not list(Path().glob("run/checkpoints/*"))
    started = fit(partial_weights=True, **settings)
    assert_near(started.model.state_dict(), THEIRS | {"0.bias": mlp()[0].bias}, 0)
    assert fit(**settings).progress.step == 1  # A stored run does not need the flag, as one from before it has none.


@pytest.mark.parametrize("head", [{}, {"4.weight": torch.ones(7, 16), "4.bias": torch.ones(7)}])
def test_a_head_that_is_missing_or_for_other_classes_is_left_as_it_was(head):
    body = {key: THEIRS[key] for key in ("0.weight", "0.bias")}
    save_file(body | head, "body.safetensors")
    started = fit(initial_checkpoint="body.safetensors", lr=0.0, steps=1)
    assert_near(started.model.state_dict(), mlp().state_dict() | body, 0)


def test_a_checkpoint_without_its_frozen_weights_fills_only_a_model_that_has_them():
    def with_base(shift):
        model = mlp()
        model[0].requires_grad_(False).weight.add_(shift)
        return model

    trained = fit(model=with_base(0), save_frozen=False, steps=2)
    started = fit(model=with_base(0), output="same", initial_checkpoint="run", lr=0.0, steps=1)
    assert_near(started.model.state_dict(), trained.model.state_dict(), 0)
    with pytest.raises(UsageError, match=r"unfilled: 0\.weight, 0\.bias"):
        fit(model=with_base(1), output="other", initial_checkpoint="run")


def test_load_weights_logs_what_it_did_not_fill(caplog):
    save_file(THEIRS, "whole.safetensors")
    load_weights(mlp(), "whole.safetensors")
    assert not caplog.text
    load_weights(mlp(norm=True), "whole.safetensors")
    assert "1.running_mean" in caplog.text


def preprocessing(**settings):
    config = train("class", label_column="kind", **{"img_size": None, "steps": 1} | settings).config
    return {name: getattr(config, name) for name in PREPROCESSING}


def test_initial_weights_bring_their_preprocessing_unless_another_is_given():
    write_photos(count=24)
    assert preprocessing(**PREPROCESSING) == PREPROCESSING
    ImageClassifier.load("run").export("export")
    sources = "run", "run/checkpoints/step-00000001/model.safetensors", "export"
    for number, source in enumerate(sources):
        assert preprocessing(output=f"next{number}", initial_checkpoint=source) == PREPROCESSING
    assert preprocessing(output="given", initial_checkpoint="run", std=[0.5]) == PREPROCESSING | {"std": [0.5]}


def test_timms_folder_brings_its_preprocessing():
    write_photos(count=24)
    own = {"mean": [0.1] * 3, "std": [0.9] * 3, "crop_pct": 0.7, "interpolation": "nearest"}
    model = timm.create_model("test_resnet", pretrained_cfg_overlay=own | {"input_size": (3, 24, 24)})
    save_for_hf(model, "theirs", safe_serialization=True)
    assert preprocessing(initial_checkpoint="theirs") == own | {"img_size": 24}


def test_a_stored_run_keeps_its_preprocessing_when_the_initial_weights_have_another():
    write_photos(count=24)
    preprocessing(output="first")
    before = preprocessing(initial_checkpoint="first", img_size=16)
    Path("first").rename("older")
    preprocessing(output="first", **PREPROCESSING)
    assert preprocessing(initial_checkpoint="first", img_size=16) == before
