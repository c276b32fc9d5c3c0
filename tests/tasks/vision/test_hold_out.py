"""A held-out image was never trained on, by the run or any that its weights come from. Images count by bytes."""

import csv
import json
import os
import shutil
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import datasets
import numpy as np
import pytest
from PIL import Image
from processes import on_ranks
from safetensors.numpy import load_file, save_file
from tables import TARGETS, write_photos, write_table
from toys import Stateful, last_checkpoint, read_summary, write_images

from trainer import ImageClassifier, UsageError, cli
from trainer.tasks.vision.settings import DataSettings
from trainer.tasks.vision.sources import hold_out, seen_images
from trainer.tasks.vision.sources.earlier_run import EarlierRun
from trainer.tasks.vision.sources.find import training_splits
from trainer.tasks.vision.sources.folds import held_by_position
from trainer.tasks.vision.sources.image_set import Files
from trainer.tasks.vision.sources.seen_images import SeenImages

SMALL = {"data": "data", "model": "toys:Stateful", "img_size": 8, "batch_size": 8, "workers": 0, "report": False}
MODEL = "--model", "toys:Stateful"


def contents(images):
    return {bytes(images.store.read(int(row))) for row in images.rows}


def build(output="run", steps=1, **settings):
    return ImageClassifier(ImageClassifier.Config(output=output, steps=steps, **SMALL | settings))


def fit(output="run", steps=1, **settings):
    """The bytes of the training images, and of the validation images."""
    trainer = build(output, steps, **settings)
    trainer.fit()
    return [images and contents(images) for images in trainer.datasets[:2]]


def divide(after=None, data="data", **settings):
    """The splits of a new run, or of a fork of the run whose splits are `after`."""
    config = DataSettings(data=data, **settings)
    earlier = EarlierRun(json.loads(json.dumps(after.seen)), after.settings, "forked") if after else None
    found = training_splits(config, earlier=earlier)
    found.settings, found.trained, found.held = config.as_dict(), contents(found.train), contents(found.val)
    assert not found.trained & found.held
    return found


def correct_a_label(root="data"):
    Path(root, "blue/0.png").rename(f"{root}/red/was_blue.png")


def move_to_red(held):
    """Blue loses its held-out images, so a new run would hold out others."""
    for file in list(Path("data/blue").iterdir()):
        if file.read_bytes() in held:
            file.rename(f"data/red/was blue {file.name}")


def score(capsys, *arguments):
    capsys.readouterr()
    cli.main(["eval", *arguments, *MODEL, "--json", "--predictions", "rows.csv"])
    with open("rows.csv", newline="") as file:
        files = [row["file"] for row in csv.DictReader(file)]
    assert json.loads(capsys.readouterr().out)["samples"] == len(files)
    return {Path(file).read_bytes() for file in files}


# ---- The division ----


def write_source(source, files):
    """`files` has the class of each image's bytes, under the image's name."""
    shutil.rmtree("data", ignore_errors=True)
    Path("data").mkdir()
    if source in ("parquet", "saved dataset"):
        columns = {"image": [content for content, _ in files.values()], "label": [label for _, label in files.values()]}
        table = datasets.Dataset.from_dict(columns)
        return table.to_parquet("data/images.parquet") if source == "parquet" else table.save_to_disk("data")
    for name, (content, label) in files.items():
        file = Path("data", "" if source == "table" else label, f"{name}.pgm")
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(content)
    if source == "table":
        write_table([{"file": f"{name}.pgm", "label": label} for name, (_, label) in files.items()], "data/labels.csv")
    if source in ("tar", "pack"):
        Path("data").rename("source")
        if source == "tar":
            shutil.make_archive("data/images", "tar", "source")
        else:
            cli.main(["pack", "source", "data", "--workers", "0"])
        shutil.rmtree("source")
    return None


def noise(random):
    return b"P5 4 4 255\n" + random.bytes(16)


@pytest.mark.parametrize("source", ["folders", "table", "tar", "parquet", "saved dataset", "pack"])
def test_one_corrected_label_moves_an_image_or_two_of_a_new_run_and_none_of_a_fork(source, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", Path("cache").absolute())
    random = np.random.RandomState(0)
    files = {n: (noise(random), "abc"[n % 3]) for n in range(300)}
    write_source(source, files)
    first = divide()
    assert np.bincount(first.val.labels).tolist() == [10, 10, 10]
    write_source(source, {"moved": (files.pop(0)[0], "b")} | files)
    assert divide(first).held == first.held
    assert len(divide().held - first.held) <= 2


@pytest.mark.parametrize("settings", [{"val_fraction": 0.2}, {"folds": 4, "fold": 1}], ids=["hold-out", "fold"])
@pytest.mark.parametrize("group_column", [None, "patient"])
@pytest.mark.parametrize("target", ["class", "multilabel", "regression"])
def test_no_series_of_edits_and_forks_validates_on_a_trained_image(target, group_column, settings):
    random, rows = np.random.RandomState(0), write_photos("data", 120)
    spare = [rows.pop() for _ in range(30)]
    settings = settings | {"target": target, "label_column": TARGETS.get(target, "kind"), "group_column": group_column}
    run, trained, removed = None, set(), []
    for number in range(6):
        write_table(rows, "data/labels.csv")
        run = divide(run, **settings)
        trained |= run.trained
        assert not trained & run.held
        assert len(run.val) == pytest.approx(len(rows) / (4 if "folds" in settings else 5), rel=0.35)
        assert not group_column or not {*run.train.groups} & {*run.val.groups}
        relabelled, renamed, copied, gone = (rows[at] for at in random.choice(len(rows), 4, replace=False))
        relabelled |= {name: value for name, value in spare[0].items() if name not in ("file", "patient")}
        Path("data/images", renamed["file"]).rename(f"data/images/0-{number}.png")
        renamed["file"] = f"0-{number}.png"
        shutil.copy(f"data/images/{copied['file']}", f"data/images/copy-{number}.png")
        rows.remove(gone)
        rows += [copied | {"file": f"copy-{number}.png"}, *removed, *(spare.pop() for _ in range(4))]
        removed = [gone]


@pytest.mark.parametrize("group_column", [None, "patient"])
@pytest.mark.parametrize("target", TARGETS)
def test_a_new_runs_hold_out_of_tags_or_values_hardly_changes_with_one_label(target, group_column):
    rows = write_photos("data", 300)
    settings = {"target": target, "label_column": TARGETS[target], "group_column": group_column}
    before = divide(**settings).held
    rows[7] |= {"red": 1 - rows[7]["red"], "age": 5000.0}
    write_table(rows, "data/labels.csv")
    assert len(divide(**settings).held - before) <= (6 if group_column else 2)


def test_identical_files_stay_on_one_side_and_in_one_fold_whatever_their_labels():
    write_images("data", each=20)
    for file in list(Path("data").glob("*/*")):
        shutil.copy(file, file.with_stem(f"copy of {file.stem}"))
    assert np.bincount(divide().val.labels).tolist() == [4, 4, 4]
    for number in range(20):
        shutil.copy(f"data/red/{number}.png", f"data/blue/red {number}.png")
    assert divide().held
    folds = Counter(image for fold in range(4) for image in divide(folds=4, fold=fold).held)
    assert len(folds) == 60 and set(folds.values()) == {1}


def test_patients_who_share_an_image_stay_on_one_side():
    rows = write_photos("data")
    for number in range(0, 57, 3):  # Runs of four patients are linked, each to the next.
        if number % 12 != 9:
            shutil.copy(f"data/images/{number:03}.png", f"data/images/{number + 4:03}.png")
    settings = {"label_column": "kind", "group_column": "patient", "folds": 5}
    assert [len(divide(**settings, fold=fold).val) for fold in range(5)] == 5 * [len(rows) // 5]


def test_new_images_fill_each_classs_share_and_a_larger_fraction_takes_only_those():
    write_images("data", each=30)
    first = divide()
    with pytest.raises(
        UsageError, match=r"81 of the 90 images.*leaves 9 for --val-fraction 0.3. Give --val-fraction 0.1"
    ):
        divide(first, val_fraction=0.3)
    assert divide(first, val_fraction=0.04).held < first.held
    for file in write_images("new", ["blue", "green", "red", "white"], each=20, seed=1).glob("*/*"):
        Path("data", file.parent.name).mkdir(exist_ok=True)
        file.rename(f"data/{file.parent.name}/new {file.name}")
    for fraction, counts in (0.1, [5, 5, 5, 2]), (0.3, [15, 15, 15, 6]):
        fork = divide(first, val_fraction=fraction)
        assert np.bincount(fork.val.labels).tolist() == counts
        assert fork.held > first.held and not fork.held & first.trained


def test_a_folder_whose_images_were_all_saved_again_keeps_its_hold_out():
    write_images("data", each=30)
    first = divide()
    for file in Path("data").glob("*/*"):
        Image.open(file).resize((8, 8)).save(file)
    assert divide(first).val.rows.tolist() == first.val.rows.tolist() != divide().val.rows.tolist()


def test_only_new_and_changed_files_are_read_again(monkeypatch):
    for file in write_images("data", each=30).glob("*/*"):
        os.utime(file, (0, 0))
    first = divide()
    held = first.val.sample_name(0)
    shutil.copy2(first.train.sample_name(0), held)
    read, original = [], Files.read
    with monkeypatch.context() as counting:
        counting.setattr(Files, "read", lambda store, row: read.append(store.name(row)) or original(store, row))
        counting.setattr("trainer.tasks.vision.sources.image_set.Store.identity", lambda store: b"")
        training_splits(DataSettings(data="data"))
    assert read == [held]
    divide()


def test_the_record_takes_under_five_bytes_for_an_image():
    keys = np.random.RandomState(0).randint(2**40, size=100_000)
    facts = SeenImages(keys[10_000:], keys[:10_000], "source", "", np.arange(0, len(keys), 10)).facts()
    assert len(json.dumps(facts)) < 5 * len(keys)
    assert np.array_equal(SeenImages.of(facts).trained, np.unique(keys[10_000:]))


# ---- Runs ----


def test_whatever_continues_a_run_on_corrected_data_inherits_its_hold_out(bucket):
    write_images("data", each=30)
    trained, held = fit(model="test_resnet")
    shutil.copytree(last_checkpoint(), "alone")
    cli.main(["export", "run", "export"])
    cli.main(["export", "run", f"{bucket.url}/export"])
    assert str(Path.cwd()) not in Path("export/state.json").read_text()
    assert "seen images" not in Path("run/provenance.jsonl").read_text()
    move_to_red(held)
    Path("data").rename("moved")
    assert divide(data="moved").held & trained
    ways = [{"fork": "alone"}, {"model": "local-dir:export", "pretrained": True}]
    ways += [{"initial_checkpoint": each} for each in ("run", "alone/model.safetensors", f"{bucket.url}/export")]
    for number, way in enumerate([*ways, {"output": "run", "accept_changes": True}]):
        settings = {"output": f"next{number}", "model": "test_resnet", "data": "moved", "steps": 2} | way
        assert fit(**settings) == [trained, held], way


def test_a_resume_reads_no_keys_and_a_fork_remembers_images_that_were_away(monkeypatch):
    write_images("data", each=20)
    trained, held = fit()
    with monkeypatch.context() as without_reading:
        without_reading.setattr(hold_out, "keys_of", None)
        assert fit() == [trained, held]
    Path("data/red").rename("red")
    write_images("data", ["red"], each=5, seed=1)
    trained |= fit("second", 2, fork="run")[0]
    for file in Path("red").iterdir():
        file.rename(f"data/red/old {file.name}")
    assert not fit("third", 3, fork="second")[1] & trained


def test_a_validation_folder_of_trained_images_is_refused_and_so_is_a_hold_out_of_a_train_folder():
    write_images("data/train")
    trained, _ = fit()
    write_images("data/val", each=2, seed=1)
    fit("split", 2, fork="run")
    file = next(file for file in Path("data/train/red").iterdir() if file.read_bytes() in trained)
    file.rename("data/val/red/seen.png")
    with pytest.raises(UsageError, match=r"trained on 1 of the validation images, such as .*seen\.png"):
        fit("refused", 3, fork="split")
    for way in "fork", "initial_checkpoint":
        with pytest.raises(UsageError, match="cannot be told whether"):
            fit("refused", 3, data="data/train", **{way: "split"})


def test_eval_scores_the_training_images_and_the_stored_hold_out_of_a_changed_folder(capsys):
    write_images("data", each=20)
    trained, held = fit()
    assert score(capsys, "run", "--split", "train") == trained
    correct_a_label()
    write_images("others", seed=1)
    shutil.copy("others/red/0.png", "data/red/new.png")
    assert score(capsys, "run") == held
    assert score(capsys, "run", "--split", "train") == trained
    Path("others/red/seen.png").write_bytes(min(trained))
    assert len(scored := score(capsys, "run", "--data", "others")) == 36 and not scored & trained


@pytest.mark.parametrize(("data", "fraction"), [("data", 0.1), ("data/train", 0)], ids=["split", "no hold-out"])
def test_eval_scores_the_training_images_of_data_without_a_hold_out(capsys, data, fraction):
    write_images("data/train")
    write_images("data/val", seed=1)
    trained, _ = fit(data=data, val_fraction=fraction)
    assert score(capsys, "run", "--split", "train") == trained and len(trained) == 36


def test_an_average_is_scored_on_the_inherited_hold_out():
    write_images("data", each=30)
    _, held = fit()
    move_to_red(held)
    fit("fork", 3, fork="run", save_every=1, keep=0)
    cli.main(["average", "fork", "--last", "2", "--output", "mean", *MODEL])
    loaded = ImageClassifier.load("mean", model=Stateful())
    assert contents(loaded.datasets.val) == held
    assert loaded.evaluate() == pytest.approx(json.loads(Path("mean/state.json").read_text())["progress"]["metrics"])


def fork_on_own_disk():
    """Only rank 0 can see the parent."""
    node = Path(f"node{os.environ['RANK']}")
    node.mkdir(exist_ok=True)
    data = os.path.abspath("data")
    os.chdir(node)
    return fit("fork", 2, data=data, fork="run", micro_batch_size=4)


def test_every_rank_inherits_the_hold_out():
    write_images("data", each=30)
    sides = fit("node0/run", micro_batch_size=4)
    move_to_red(sides[1])
    assert on_ranks(2, fork_on_own_disk) == [sides, sides]


# ---- Runs and packs of releases 1.0 and 1.1 ----


@contextmanager
def as_released():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hold_out, "_choose", lambda each, *_: held_by_position(each.images, each.settings))
        patch.setattr(seen_images.SeenImages, "facts", lambda _: {})
        yield


def test_a_released_run_keeps_its_division_and_goes_on_with_changed_data_only_through_a_fork(capsys):
    write_images("data", each=20)
    for file in list(Path("data/red").iterdir()):
        shutil.copy(file, file.with_stem(f"copy of {file.stem}"))
    with as_released():
        trained, held = fit()
    assert trained & held
    assert fit(steps=2, accept_changes=True) == [trained, held]
    assert score(capsys, "run") == held and read_summary()["step"] == 2
    assert fit("listed", 3, fork="run")[1] == held - trained

    Path("data/blue/3.png").rename("data/blue/5 renamed.png")
    for way in {"output": "run", "accept_changes": True}, {"fork": "run"}, {"initial_checkpoint": "run"}:
        with pytest.raises(UsageError, match=r"cannot be told whether.*forked on its unchanged folder"):
            fit(**{"output": "refused", "steps": 4} | way)
    with pytest.raises(UsageError, match="has changed since the run trained on it"):
        ImageClassifier.load("run", model=Stateful()).evaluate()
    correct_a_label()
    assert fit("corrected", 4, fork="listed")[1] == held - trained
    assert fit("elsewhere", data=str(write_images("others", "abc", seed=1)), initial_checkpoint="run")[1]


def test_a_run_on_a_released_pack_does_not_go_on_with_a_new_pack_whose_keys_are_others():
    cli.main(["pack", str(write_images("data")), "old", "--workers", "0"])
    arrays = load_file("old/train.safetensors")
    save_file({name: array for name, array in arrays.items() if name != "keys"}, "old/train.safetensors")
    first = divide(data="old")
    assert divide(first, data="old").held == first.held
    correct_a_label()
    cli.main(["pack", "data", "new", "--workers", "0"])
    with pytest.raises(UsageError, match="cannot be told whether"):
        divide(first, data="new")
