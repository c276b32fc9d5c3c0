"""Finding images in folders, and the index of them."""

import json
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from accelerate import Accelerator
from processes import command, on_ranks
from toys import found, labelled, read_metrics, write_image, write_images

from trainer import UsageError, image_loaders
from trainer.tasks.vision.settings import DataSettings
from trainer.tasks.vision.sources.find import training_splits


def splits(data, val_fraction):
    found = training_splits(DataSettings(data=data, val_fraction=val_fraction))
    return found.train, found.val, found.notes


def names(images):
    return {images.sample_name(index) for index in range(len(images))}


@pytest.mark.parametrize("split", ["val", "Valid", "VALIDATION", "test"])
def test_the_validation_split_is_found_and_takes_trains_numbering(split):
    write_images("data/Train", ["1", "10", "2"], each=2)
    write_images(f"data/{split}", ["10", "2"], each=1)
    train, val, notes = splits("data", 0.1)
    assert (train.classes, len(train), val.labels.tolist(), notes) == (["1", "2", "10"], 6, [1, 2], [])


@pytest.mark.parametrize(
    ("train", "val"),
    [("seg_train/seg_train", "seg_test/seg_test"), ("training_set", "testing_set"), ("train", "test1")],
)
def test_splits_with_longer_names_are_not_classes_and_other_folders_are_named(train, val):
    write_images(f"data/{train}", each=2)
    write_images(f"data/{val}", each=1)
    write_images("data/extra", each=1)
    train, val, notes = splits("data", 0.1)
    assert (train.classes, len(train), len(val)) == (["blue", "green", "red"], 6, 3) and notes[0].endswith("extra.")


def test_classes_may_have_a_splits_word_in_their_names():
    assert len(found(write_images("data", ["bullet_train", "test_tube"], each=1)).train.classes) == 2


def test_a_val_that_links_to_train_is_refused():
    write_images("data/train", each=1)
    Path("data/val").symlink_to("train")
    with pytest.raises(UsageError, match="the same folder"):
        found("data")


def test_eval_finds_the_hold_out_when_given_the_train_folder_itself():
    write_images("data/train", each=10)
    flags = "--data data --model toys:Stateful --img-size 12 --batch-size 12 --steps 1 --output run"
    assert "3 classes: blue, green, red" in command("train", *flags.split()).out
    scored = command("eval", "run", "--model", "toys:Stateful", "--data", "data/train", "--json")
    assert json.loads(scored.out)["samples"] == 3


def test_a_validation_class_that_train_lacks_is_named():
    write_images("data/train", ["cat", "dog"], each=2)
    write_images("data/val", ["cat", "wolf"], each=1)
    with pytest.raises(UsageError, match=r'val has a class "wolf" that .*train lacks'):
        splits("data", 0.1)


def test_unsplit_data_gets_a_fixed_stratified_hold_out():
    write_images("data", ["bus", "train"], each=20)  # Here "train" is a vehicle.
    write_images("data", ["van"], each=2, seed=1)
    train, val, notes = splits("data", 0.1)
    assert np.bincount(val.labels).tolist() == [2, 2, 1] and len(train) == 37
    assert not names(train) & names(val)
    assert names(val) == names(splits("data", 0.1)[1])
    assert "holding out a fixed 10%" in notes[0]


def test_an_unlabelled_test_folder_is_never_taken_for_validation():
    write_images("data/train", each=10)
    write_images("data/test", ["images"])
    _, val, notes = splits("data", 0.1)
    assert all("/train/" in name for name in names(val)) and "test has no class folders like train's" in notes[0]


def test_a_flat_val_folder_is_refused():
    write_images("data/train")
    write_images("data", ["val"])
    with pytest.raises(UsageError, match=r"val has no class folders.*12 \.png"):
        splits("data", 0.1)


def test_litter_is_skipped_other_files_are_counted_and_an_empty_class_keeps_its_number():
    write_images("data", [".ipynb_checkpoints", "__MACOSX", "a", "c é"], each=2)
    Path("data/b").mkdir()
    for litter in "._0.png", ".DS_Store", "Thumbs.db", "notes.txt":
        Path("data/a", litter).write_text("")
    shutil.copy("data/a/0.png", "data/c é/really a png.JPEG")
    Path("data/a/linked").symlink_to(write_images("elsewhere", ["x"], each=3).resolve() / "x")
    Path("data/a/loop").symlink_to("..")
    train, _, notes = splits("data", 0)
    assert [label for _, label in map(train.__getitem__, range(len(train)))] == [0] * 5 + [2] * 3
    assert "b holds no images" in notes[0] and notes[1].endswith("1 .txt.")


def test_a_labelled_test_split_stands_beside_val():
    for split in "train", "val", "test":
        write_images(f"data/{split}", each=4)
    flags = "--data data --model toys:Stateful --img-size 12 --batch-size 12 --steps 2 --output run"
    assert command("train", *flags.split()).statuses == [0]
    figures = json.loads(command("eval", "run", "--model", "toys:Stateful", "--json").out)
    assert (figures["top1"], figures["test/top1"]) == tuple(read_metrics()[-1][f"{s}/top1"] for s in ("val", "test"))


SYNSETS = ["n01440764", "n01443537", "n01484850"]  # ImageNet's first three
TRUTH = [2, 0, 1, 2]


def write_imagenet(root):
    write_images(f"{root}/train", SYNSETS, each=2)
    for number in range(4):
        write_image(f"{root}/val/ILSVRC2012_val_{number + 1:08d}.JPEG")
    write_image(f"{root}/test/ILSVRC2012_test_00000001.JPEG")
    return {f"ILSVRC2012_val_{number + 1:08d}.JPEG": SYNSETS[label] for number, label in enumerate(TRUTH)}


@pytest.mark.parametrize("data", ["data", "data/ILSVRC/Data/CLS-LOC", "data/ILSVRC/Data/CLS-LOC/val"])
def test_kaggles_imagenet_is_read_from_any_of_its_levels(data):
    truth = write_imagenet("data/ILSVRC/Data/CLS-LOC")
    rows = [f"{name[:-5]},{synset} 1 2 30 40 {synset} 5 6 7 8 " for name, synset in truth.items()]
    Path("data/LOC_val_solution.csv").write_text("\n".join(["ImageId,PredictionString", *reversed(rows)]))
    Path("data/LOC_synset_mapping.txt").write_text("n01440764 tench, Tinca tinca\n")
    assert labelled(found(data).val) == truth


@pytest.mark.parametrize("file", ["val.txt", "meta/val.txt"])
@pytest.mark.parametrize("labels", [TRUTH, [SYNSETS[label] for label in TRUTH]])
def test_imagenets_val_list_may_give_numbers_or_synsets(file, labels):
    truth = write_imagenet("data")
    Path("data/meta").mkdir()
    Path("data", file).write_text("".join(f"{name} {label}\n" for name, label in zip(truth, labels, strict=True)))
    train, val, _ = splits("data", 0.1)
    assert (labelled(val), val.classes, len(train)) == (truth, SYNSETS, 6)
    shutil.rmtree("data/train")
    assert labelled(found("data").val) == truth


def test_imagenets_flat_val_without_labels_says_what_is_missing():
    write_imagenet("data")
    with pytest.raises(UsageError, match=r"val has no class folders.*LOC_val_solution\.csv"):
        found("data")


def test_a_val_list_that_counts_from_1_is_refused():
    truth = write_imagenet("data")
    Path("data/val.txt").write_text("".join(f"{name} 3\n" for name in truth))
    with pytest.raises(UsageError, match="row 1, has the label 3, but the classes count from 0 to 2"):
        found("data")


def test_tiny_imagenet_is_read():
    for synset in SYNSETS:
        write_image(f"data/train/{synset}/images/{synset}_0.JPEG")
        Path(f"data/train/{synset}/{synset}_boxes.txt").write_text(f"{synset}_0.JPEG\t0\t0\t63\t63\n")
    truth = {f"val_{number}.JPEG": SYNSETS[label] for number, label in enumerate(TRUTH)}
    for name in [*(f"val/images/{name}" for name in truth), "test/images/test_0.JPEG"]:
        write_image(f"data/{name}")
    Path("data/val/val_annotations.txt").write_text("".join(f"{n}\t{s}\t0\t32\t44\t62\n" for n, s in truth.items()))
    Path("data/wnids.txt").write_text("\n".join(SYNSETS))
    result = found("data")
    assert (labelled(result.val), result.train.classes, result.test) == (truth, SYNSETS, None)


@pytest.fixture
def scans(monkeypatch):
    """The folders that were listed. Any folder counts as old enough, and large enough, to be indexed."""
    monkeypatch.setattr("trainer.tasks.vision.sources.file_versions._COARSEST_CLOCK_NS", -1)
    monkeypatch.setattr("trainer.tasks.vision.sources.listing._MIN_IMAGES_TO_INDEX", 0)
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
    return listed


@pytest.mark.parametrize(
    "change",
    [
        lambda: write_image("data/red/deep/new.png"),
        lambda: Path("data/red/0.png").unlink(),
        lambda: Path("data/red/deep/a.png").rename("data/red/deep/b.png"),
        lambda: write_images("data", ["violet"]),
    ],
)
def test_the_index_spares_the_listing_until_something_changes(scans, change):
    write_images("data", each=2)
    write_image("data/red/deep/a.png")
    first = found("data")
    scans.clear()
    again = found("data")
    assert not scans and (again.train.fingerprint(), again.notes) == (first.train.fingerprint(), first.notes)
    time.sleep(0.02)
    change()
    assert names(found("data").train) == {str(path) for path in Path("data").resolve().rglob("*.png")}


def test_the_index_notices_an_edited_table_and_its_own_damage(scans):
    write_image("data/a.png")
    for label in "cat", "dog":
        time.sleep(0.02)
        Path("data/labels.csv").write_text(f"file,label\na.png,{label}")
        assert found("data").train.classes == [label]
    for file in Path(os.environ["XDG_CACHE_HOME"]).glob("accel-trainer/index/*.safetensors"):
        os.truncate(file, 4200)
    assert found("data").train.classes == ["dog"]


def test_a_folder_that_has_just_changed_is_not_indexed(monkeypatch):
    monkeypatch.setattr("trainer.tasks.vision.sources.listing._MIN_IMAGES_TO_INDEX", 0)
    monkeypatch.setenv("XDG_CACHE_HOME", os.path.abspath("cache"))
    found(write_images("data", each=1))
    assert not Path("cache").exists()


def test_a_cache_that_cannot_be_written_is_said_and_the_data_is_left_alone(scans, monkeypatch):
    Path("cache").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", os.path.abspath("cache"))
    before = set(write_images("data", each=1).rglob("*"))
    assert "index cannot be kept" in found("data").notes[0] and set(Path("data").rglob("*")) == before


def count_listings():
    listed, scandir = [], os.scandir
    os.scandir = lambda path: listed.append(str(path)) or scandir(path)
    train, _ = image_loaders(Accelerator(cpu=True), "data", batch_size=4, workers=0)
    return sum("/data" in path for path in listed), len(train.dataset)


def test_one_rank_builds_the_index_and_the_others_read_it():
    for path in [write_images("data", each=340, size=1), *Path("data").iterdir()]:
        os.utime(path, (0, 0))
    assert on_ranks(3, count_listings) == [(4, 918), (0, 918), (0, 918)]


@pytest.mark.parametrize(
    ("data", "message"),
    [("digts", "does not exist. Did you mean digits?"), ("here/typo", "does not exist"), ("here/a.zip", "not a table")],
)
def test_data_that_is_not_there_is_named(data, message):
    Path("here").mkdir()
    Path("here/a.zip").touch()
    with pytest.raises(UsageError, match=message):
        found(data)
