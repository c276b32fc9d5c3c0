"""ImageClassifier: models, preprocessing and data agree, or the run is refused."""

import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
import torchvision
import yaml
from PIL import Image
from processes import command, start
from safetensors.torch import save_file
from torch import nn
from toys import Stateful, last_weights, read_metrics, read_summary, write_images

from trainer import ImageClassifier, UsageError
from trainer.data.order import Job

SMALL = {"data": "images", "model": "test_resnet", "img_size": 32, "batch_size": 8, "steps": 2, "output": "run"}


@pytest.fixture(autouse=True)
def images(own_folder):
    return write_images("images")


def build(**settings):
    return ImageClassifier(ImageClassifier.Config(**SMALL | settings))


def train(**settings):
    trainer = build(**settings)
    trainer.fit()
    return trainer


def stored_config():
    return yaml.safe_load(Path("run/config.yaml").read_text())


@pytest.fixture
def pretrained():
    """A 1000-class model in a folder of timm's format, which stands in for the hub."""
    torch.manual_seed(0)
    model = timm.create_model("test_resnet", zero_init_last=False).eval()
    model.fc.bias.data[[1, 7]] = torch.tensor([50.0, 40.0])
    Path("hub").mkdir()
    save_file(model.state_dict(), "hub/model.safetensors")
    own = {
        "input_size": [3, 48, 48],
        "interpolation": "bilinear",
        "crop_pct": 0.8,
        "mean": [0.1, 0.2, 0.3],
        "std": [0.4] * 3,
    }
    config = {"architecture": "test_resnet", "num_classes": 1000, "pretrained_cfg": {**model.pretrained_cfg, **own}}
    Path("hub/config.json").write_text(json.dumps(config))
    return model, own


def test_a_pretrained_model_on_7_classes_gets_a_new_head_and_keeps_its_preprocessing(pretrained, capsys):
    model, own = pretrained
    write_images("seven", "abcdefg", each=3)
    train(data="seven", model="local-dir:hub", pretrained=True, img_size=None, lr=0)
    assert capsys.readouterr().out.count("new head for 7 classes, in place of its 1000") == 1
    assert last_weights()["fc.weight"].shape[0] == 7
    assert torch.equal(last_weights()["conv1.0.weight"], model.conv1[0].weight)
    config = stored_config()
    assert (config["img_size"], config["mean"], config["crop_pct"]) == (48, own["mean"], 0.8)


def scored(*arguments, ranks=1):
    ended = command("eval", *arguments, "--json", ranks=ranks)
    assert ended.statuses == [0] * ranks, ended.err
    return json.loads(ended.out)


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_timm_model_is_scored_with_its_own_preprocessing_and_imagenets_numbering(pretrained, ranks):
    model, own = pretrained
    numbers = {"n01443537": 1, "n01514668": 7, "n15075141": 999}  # goldfish, cock, toilet tissue
    files = sorted(write_images("synsets", numbers, each=3).glob("*/*"))
    transform = timm.data.create_transform(**own)
    logits = model(torch.stack([transform(Image.open(file)) for file in files]))
    loss = nn.functional.cross_entropy(logits, torch.tensor([numbers[file.parent.name] for file in files]))
    figures = scored("local-dir:hub", "--data", "synsets", "--batch-size", 4, ranks=ranks)
    expected = {"top1": 100 / 3, "top5": 200 / 3, "loss": loss.item(), "samples": 9}
    assert {name: figures[name] for name in expected} == pytest.approx(expected, abs=1e-4)
    refused = command("eval", "local-dir:hub", "--data", "images")
    assert refused.statuses == [2] and "1000 classes apart, and the data has 3" in refused.err


def test_eval_scores_a_runs_own_hold_out_wherever_it_is_and_any_other_folder_whole():
    train(steps=9, val_fraction=0.25, mixup=0.2)
    best = {
        name.removeprefix("val/"): value for name, value in read_summary()["best"]["metrics"].items() if "val/" in name
    }
    assert best["samples"] == 9
    assert scored("run") == best
    shutil.copytree("images", "copy")
    assert scored("run", "--data", "copy", ranks=2) == pytest.approx(best, abs=1e-12)
    assert scored("run", "--data", write_images("others", seed=1))["samples"] == 36


def test_eval_keeps_the_runs_class_numbers_on_a_folder_that_lacks_a_class():
    train(steps=40, lr=0.01, no_aug=True)
    shutil.rmtree(write_images("others", seed=1) / "blue")
    assert scored("run", "--data", "others")["top1"] > 90
    Path("others/red").rename("others/pink")
    assert 'class "pink" that the model lacks' in command("eval", "run", "--data", "others").err


def test_a_run_never_imports_code_by_itself():
    Path("mine.py").write_text(
        "from trainer import ImageClassifier\nfrom toys import Stateful\nopen('imported', 'w')\n"
        "class Mine(ImageClassifier): pass\n"
    )
    flags = ["--data", "images", "--img-size", 12, "--batch-size", 8, "--steps", 2, "--output", "run"]
    assert command("train", "mine.py:Mine", "--model", "mine.py:Stateful", *flags).statuses == [0]
    Path("imported").unlink()
    ended = command("eval", "run")
    assert ended.statuses == [2] and "mine.py:Mine" in ended.err and not Path("imported").exists()
    assert "Add --model mine.py:Stateful" in command("eval", "run", "--task", "mine.py:Mine").err
    assert (
        scored("run", "--task", "mine.py:Mine", "--model", "mine.py:Stateful")["loss"] == read_metrics()[-1]["val/loss"]
    )


@pytest.mark.parametrize(
    "settings",
    [{"in_chans": 1}, {"model_kwargs": {"in_chans": 1}}, {"model": "toys:Stateful", "in_chans": 1}],
    ids=str,
)
def test_a_one_channel_model_gets_grey_images_and_statistics(settings):
    trainer = train(aa="rand-m9", color_jitter=0.2, **settings)
    assert next(trainer.model.parameters()).shape[1] == stored_config()["in_chans"] == len(stored_config()["mean"]) == 1


def test_a_model_passed_from_python_says_its_own_channels():
    ImageClassifier(ImageClassifier.Config(**SMALL | {"model": None}), model=Stateful(in_chans=1)).fit()
    assert stored_config()["in_chans"] == 1
    loaded = ImageClassifier.load("run", model=Stateful(in_chans=1))
    assert loaded.evaluate()["val/loss"] == read_metrics()[-1]["val/loss"]


def test_a_vit_made_for_224_is_built_at_the_size_asked_for():
    trainer = train(model="vit_tiny_patch16_224", model_kwargs={"depth": 2}, img_size=64, drop_path=0.1)
    assert trainer.model.patch_embed.img_size == (64, 64)
    assert trainer.model.blocks[1].drop_path1.drop_prob == pytest.approx(0.1)
    assert ImageClassifier.load("run").evaluate()["val/loss"] == read_metrics()[-1]["val/loss"]


@pytest.mark.parametrize("model", ["densenet121", "toys:Stateful"])
def test_a_model_with_no_drop_path_is_refused_only_if_the_flag_is_set(model):
    assert build(model=model).model.training
    with pytest.raises(UsageError, match="--drop-path"):
        build(model=model, drop_path=0.1).fit()


def test_a_model_that_returns_a_tuple_is_refused_by_name():
    model = timm.create_model("deit_tiny_distilled_patch16_224", depth=1, img_size=32, num_classes=3)
    model.set_distilled_training(True)
    with pytest.raises(UsageError, match="VisionTransformerDistilled returns a tuple"):
        ImageClassifier(ImageClassifier.Config(**SMALL | {"model": None}), model=model).fit()


@pytest.mark.parametrize(
    ("model", "message"),
    [(Stateful(num_classes=2), "2 outputs, but there are 3 classes"), (nn.Linear(5, 3), r"shape \(3, 32, 32\)")],
)
def test_a_model_that_does_not_fit_the_data_is_refused(model, message):
    with pytest.raises(UsageError, match=message):
        ImageClassifier(ImageClassifier.Config(**SMALL | {"model": None}), model=model).fit()


class Watching(ImageClassifier):
    def compute_loss(self, batch):
        self.batch = batch
        return super().compute_loss(batch)


@pytest.mark.parametrize("mix", ["mixup", "cutmix"])
def test_an_odd_micro_batch_is_mixed_and_its_targets_say_how(mix):
    flat = [(torch.full((3, 32, 32), float(label)), label) for label in range(7)]
    config = Watching.Config(**SMALL | {"data": None, "batch_size": 7, "num_classes": 7, mix: 5.0})
    trainer = Watching(config, train_data=flat)
    trainer.fit()
    images, targets = trainer.batch
    assert (targets > 0).sum(1).tolist() == [2, 2, 2, 1, 2, 2, 2]
    torch.testing.assert_close(images.mean((1, 2, 3)), targets @ torch.arange(7.0))
    assert images.is_contiguous(memory_format=torch.channels_last)


def test_a_dataset_of_pillow_images_is_cropped_and_one_of_tensors_refuses_a_policy():
    folder = torchvision.datasets.ImageFolder("images")
    config = Watching.Config(**SMALL | {"data": None, "aa": "v0"})
    trainer = Watching(config, train_data=folder, val_data=folder)
    assert trainer.fit()["last"]["metrics"]["val/samples"] == 36
    assert trainer.batch[0].shape == (8, 3, 32, 32)
    folder.transform = torchvision.transforms.ToTensor()
    with pytest.raises(UsageError, match="--aa works on Pillow images"):
        Watching(config, train_data=folder).fit()


def test_sync_bn_keeps_the_outputs_of_norm_act_layers():
    plain, synced = (build(model="test_efficientnet", sync_bn=on).model for on in (False, True))
    assert any(isinstance(layer, nn.SyncBatchNorm) for layer in synced.modules())
    images = torch.randn(4, 3, 32, 32)
    torch.testing.assert_close(synced(images), plain(images))


def test_sync_bn_is_refused_on_cpu_ranks():
    ended = start(2, train, sync_bn=True)
    assert ended.statuses == [1, 1] and "--sync-bn works across GPUs only" in ended.err


def test_a_compiled_model_trains_as_the_eager_one_and_saves_bare_keys():
    settings = {"model": "toys:Stateful", "img_size": 12, "precision": "fp64", "model_ema": True, "steps": 3}
    Path("plain.py").write_text(
        "from torch import nn\ndef Net(num_classes):\n"
        "    return nn.Sequential(nn.Flatten(), nn.BatchNorm1d(432), nn.Linear(432, num_classes))\n"
    )
    train(**settings | {"model": "plain.py:Net", "output": "eager"})
    torch._dynamo.utils.counters.clear()
    train(**settings | {"model": "plain.py:Net", "compile": True})
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] >= 2  # the model and the loss
    torch.testing.assert_close(last_weights(), last_weights("eager"), rtol=0, atol=1e-9)


def test_a_run_inside_its_own_class_folders_is_refused():
    with pytest.raises(UsageError, match="taken for a class"):
        train(output="images/runs/first")


def test_padded_crops_only_shift_and_each_view_has_its_own_settings():
    pixels = torch.arange(64, dtype=torch.uint8).view(8, 8)
    fixed = {"img_size": 8, "in_chans": 1, "mean": 0, "std": 1 / 255, "crop_pct": 1, "hflip": 0, "workers": 0}
    task = ImageClassifier(ImageClassifier.Config(**fixed))
    views = [{"no_aug": True}, {"crop_padding": 1}]
    loader = task.image_loader([(Image.fromarray(pixels.numpy()), 0)] * 200, training=True, views=views)
    (plain, shifted), _ = next(loader.load([Job(0, list(range(200)))])).batch
    assert (plain.round() == pixels).all()
    centres = (shifted.round() - pixels)[:, 0, 1:-1, 1:-1].flatten(1)
    assert (centres == centres[:, :1]).all() and centres.unique().tolist() == [-9, -8, -7, -1, 0, 1, 7, 8, 9]


def test_freeze_bn_keeps_the_statistics_while_the_scale_learns():
    trainer = train(model="toys:Stateful", freeze_bn=True, steps=6, eval_every=2)
    assert last_weights()["layers.1.running_var"].eq(1).all() and last_weights()["layers.1.weight"].ne(1).all()
    assert trainer.model.layers[6].training
    assert not trainer.new_model().layers[1].training and trainer.new_model().layers[6].training


@pytest.mark.parametrize(
    ("model", "head", "body"), [("test_resnet", "fc", "conv1.0"), ("toys:Stateful", "layers.7", "layers.0")]
)
def test_the_head_can_have_a_higher_rate(model, head, body):
    before = build(model=model).model.state_dict()
    train(model=model, steps=1, lr=1e-3, head_lr_scale=50)
    # Adam's first step moves a weight by the learning rate.
    moved = [
        (last_weights()[name] - before[name]).abs().max().item()
        for name in (f"{head}.weight", f"{head}.bias", f"{body}.weight")
    ]
    assert moved == pytest.approx([0.05, 0.05, 0.001], rel=0.01)
