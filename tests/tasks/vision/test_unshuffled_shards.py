"""Shards whose labels are not evenly spread: the order, the cache and the hold-out, and runs that 1.1 began on them."""

import io
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from processes import ROOT
from torch import nn
from toys import read_metrics

from trainer import ImageClassifier, UsageError, cli

SETTINGS = {"img_size": 2, "no_aug": True, "batch_size": 40, "micro_batch_size": 20, "steps": 4, "workers": 0}
SETTINGS |= {"report": False, "cache_dir": "cache", "output": "run", "opt": "sgd", "momentum": 0.0}
TARS = "tars/train-{00..19}.tar"
SORTED = np.arange(400) // 4
TWO_COLLECTIONS = (np.arange(400) >= 200) ^ (np.arange(400) % 20 == 7)
STORED = ROOT / "tests/fixtures/streamed_runs_v1_1"


def write_tars(labels):
    """Twenty shards. An image's first two channels spell its number."""
    Path("tars").mkdir()
    for shard, numbers in enumerate(np.split(np.arange(len(labels)), 20)):
        with tarfile.open(f"tars/train-{shard:02d}.tar", "w") as archive:
            for number in numbers.tolist():
                Image.new("RGB", (2, 2), (*divmod(number, 256), 0)).save(image := io.BytesIO(), "PPM")
                for ending, content in ("ppm", image.getvalue()), ("cls", b"%d" % labels[number]):
                    member = tarfile.TarInfo(f"{number:04d}.{ending}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
    return TARS


class Recording(ImageClassifier):
    """It notes the numbers of each step's images."""

    def build_models(self):
        return {"model": nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, self.num_classes))}

    def train_step(self, batches):
        self.pixels = [images[:, :2, 0, 0] for images, _ in batches]
        return super().train_step(batches)

    def after_step(self):
        with Path("seen.jsonl").open("a") as file:
            print(((np.concatenate(self.pixels) * 255).round().astype(int) @ [256, 1]).tolist(), file=file)


def train(data, **settings):
    """The images of each step that is taken."""
    Path("seen.jsonl").write_text("")
    Recording(Recording.Config(data=data, mean=[0.0], std=[1.0], **SETTINGS | settings)).fit()
    return list(map(json.loads, Path("seen.jsonl").read_text().splitlines()))


def test_a_source_in_class_order_is_read_from_all_its_classes_at_once_or_is_refused_for_a_small_cache():
    data = write_tars(SORTED)
    cache_size = 19 * Path("tars/train-00.tar").stat().st_size
    with pytest.raises(UsageError, match=r"reads 20 shards .* trainer pack --shuffle"):
        train(data, val_fraction=0, cache_size=cache_size, micro_batch_size=40)
    assert not Path("run").exists()
    steps = train(data, val_fraction=0, micro_batch_size=40, steps=2)
    assert len({number // 20 for step in steps for number in step}) == 20


@pytest.mark.parametrize("is_packed", [False, True])
def test_the_end_of_two_collections_is_not_held_out_until_they_are_shuffled(is_packed):
    data = write_tars(TWO_COLLECTIONS)
    if is_packed:
        cli.main(["pack", "tars", data := "unshuffled", "--shard-size", "240", "--workers", "0", "--shuffle=False"])
        manifest = json.loads(Path(data, "pack.json").read_text())
        del manifest["splits"]["train"]["permuted"]  # as release 1.1 wrote it
        Path(data, "pack.json").write_text(json.dumps(manifest))
    with pytest.raises(UsageError, match=r"not evenly spread, .* trainer pack --shuffle"):
        train(data)
    assert not Path("run").exists()
    cli.main(["pack", "--shuffle", "--shard-size", "240", "tars", "shuffled", "--workers", "0"])
    train("shuffled")
    assert read_metrics()[-1]["val/samples"] == 40


def test_whatever_continues_a_streamed_run_validates_on_its_hold_out_or_is_refused():
    data = write_tars(np.arange(400) % 2)
    train(data, steps=1)
    for changes in {"data": "tars/train-{00..17}.tar"}, {"val_fraction": 0.3}, {"data": "tars"}:
        for way in {"accept_changes": True}, {"fork": "run", "output": "fork"}:
            with pytest.raises(UsageError, match="cannot be told whether they were trained on"):
                train(**{"data": data} | changes | way)
    train(data, steps=2, lr=0.01, fork="run", output="same")
    assert read_metrics("same")[-1]["val/samples"] == 40
    train(data, steps=2, val_fraction=0, fork="run", output="all")
    with pytest.raises(UsageError, match="cannot be told whether they were trained on"):
        train(data, fork="all", output="fork")


@pytest.mark.parametrize("source", ["sorted", "two collections"])
def test_a_run_that_release_1_1_began_keeps_its_order_and_its_hold_out(source):
    """The fixture has that release's checkpoint of step 1, and the images of each step of its unbroken run."""
    data = write_tars(SORTED if source == "sorted" else TWO_COLLECTIONS)
    settings = {"val_fraction": 0, "micro_batch_size": 40} if source == "sorted" else {}
    shutil.copytree(STORED / source.replace(" ", "_"), "run")
    steps = train(data, time_limit=0.001, **settings) + train(data, **settings)  # The second resumes our checkpoint.
    assert steps == json.loads((STORED / "images.json").read_text())[source][1:]
    if source != "sorted":
        assert read_metrics()[-1]["val/samples"] == 40
