"""A missing label is no class, one name is one class, and a stored run keeps its classes."""

import json
import unicodedata
from pathlib import Path

import datasets
import pytest
from processes import ROOT, command
from test_sources import content, tar
from toys import found, write_images

from trainer import ImageClassifier, UsageError
from trainer.tasks.vision.settings import DataSettings
from trainer.tasks.vision.sources.earlier_run import EarlierRun
from trainer.tasks.vision.sources.find import evaluation_splits, training_splits
from trainer.tasks.vision.sources.names import LabelRules

COMPOSED, DECOMPOSED = (unicodedata.normalize(form, "café") for form in ("NFC", "NFD"))
SOURCES = ["folders", "table", "json lines", "tar of folders", "shards", "strings", "ClassLabel"]


def pgm(shade):
    """A format whose bytes, and so the data's fingerprint, depend on no library's version."""
    return b"P5 8 8 255\n" + bytes([shade]) * 64


def write_source(source, train, val=()):
    """In the folder data, an image for each label, whose shade is its place in its split."""
    splits = {name: list(enumerate(labels)) for name, labels in {"train": train, "val": val}.items() if labels}
    Path("data").mkdir()
    if source in ("strings", "ClassLabel"):
        return write_dataset(splits, declared=source == "ClassLabel")
    for split, rows in splits.items():
        in_folders = {f"{label}/{n}.pgm": pgm(n) for n, label in rows}
        flat = {f"{n}.pgm": pgm(n) for n, _ in rows}
        if source == "tar of folders":
            tar(in_folders, f"data/{split}.tar")
        elif source == "shards":
            tar(flat | {f"{n}.cls": label.encode() for n, label in rows}, f"data/{split}.tar")
        elif source == "table":
            text = "file,label\n" + "".join(f"{n}.pgm,{label}\n" for n, label in rows)
            write_files(f"data/{split}", flat | {"labels.csv": text.encode()})
        elif source == "json lines":
            text = "\n".join(json.dumps({"file": f"{n}.pgm", "label": label}) for n, label in rows)
            write_files(f"data/{split}", flat | {"labels.jsonl": text.encode()})
        else:
            write_files(f"data/{split}", in_folders)
    return None


def write_files(folder, files):
    for name, value in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(value)
    if len({*Path(folder).iterdir()}) < len({name.partition("/")[0] for name in files}):
        pytest.skip("This file system takes the two spellings for one name.")


def write_dataset(splits, declared):
    saved = datasets.DatasetDict()
    for split, rows in splits.items():
        labels = [label for _, label in rows]
        kind = datasets.ClassLabel(names=list(dict.fromkeys(labels))) if declared else datasets.Value("string")
        values = list(map(kind.names.index, labels)) if declared else labels
        columns = {"image": [{"bytes": pgm(n), "path": None} for n, _ in rows], "label": values}
        saved[split] = datasets.Dataset.from_dict(columns, datasets.Features(image=datasets.Image(), label=kind))
    saved.save_to_disk("data")


def labels_by_shade(images):
    pairs = ((image.getpixel((0, 0)), label) for image, label in map(images.__getitem__, range(len(images))))
    return [images.classes[label] for _, label in sorted(pairs)]


def splits(stored_classes=(), data="data", **settings):
    return training_splits(DataSettings(data=data, **settings), stored_classes=stored_classes)


@pytest.mark.parametrize("source", SOURCES)
def test_a_missing_label_is_refused_in_every_source(source):
    write_source(source, ["cat", "#VALUE!", "dog"])
    with pytest.raises(UsageError, match=r"(row [23],|#VALUE!|1\.pgm|train\[1\]) (has|holds images with) no label"):
        found("data")


@pytest.mark.parametrize(
    "label", ["n/a", "N/a", "n.a.", "NA", "NaN", "null", "\\N", "#N/A", "#DIV/0!", "#NAME?", "#NV", "#¡REF!", "Err:502"]
)
def test_each_usual_way_to_write_a_missing_value_is_one(label):
    write_source("table", ["cat", label, "dog"])
    with pytest.raises(UsageError, match="row 3, has no label"):
        found("data")


@pytest.mark.parametrize("source", SOURCES)
def test_names_that_only_resemble_a_missing_value_are_classes(source):
    names = ["None", "nothing", "na", "Nan", "#1", "#FFF", "unknown"]
    write_source(source, names, names)
    result = splits()
    assert labels_by_shade(result.train) == names and not any("missing" in note for note in result.notes)


@pytest.mark.parametrize("source", ["folders", "ClassLabel"])
def test_a_word_that_was_declared_a_class_is_one_and_is_pointed_out(source):
    write_source(source, ["EU", "NA"], ["EU", "NA"])
    result = splits()
    assert result.train.classes == ["EU", "NA"] and result.notes[-1].endswith('missing labels: "NA".')


@pytest.mark.parametrize("source", ["table", "shards", "strings"])
def test_a_test_split_of_missing_labels_is_not_used(source):
    write_source(source, ["cat", "dog"], ["n/a", "#DIV/0!"])
    for path in list(Path("data").glob("val*")):
        path.rename(path.with_name(path.name.replace("val", "test")))
    if source == "strings":
        Path("data/dataset_dict.json").write_text('{"splits": ["train", "test"]}')
    assert list(found("data").named()) == ["train"]


@pytest.mark.parametrize("source", SOURCES)
def test_two_spellings_are_one_class_within_and_across_splits(source):
    write_source(source, [DECOMPOSED, "tea room", COMPOSED, "tea\xa0room"], ["tea room", DECOMPOSED])
    result = splits()
    assert sorted(result.train.classes) == [COMPOSED, "tea room"]
    assert labels_by_shade(result.train) == [COMPOSED, "tea room"] * 2
    assert labels_by_shade(result.val) == ["tea room", COMPOSED]


def test_a_test_folder_in_the_other_spelling_is_used():
    write_images("data/train", [COMPOSED, "tea"], each=1)
    write_images("data/test", [DECOMPOSED], each=1)
    assert [name for _, name in content(splits().val)] == [COMPOSED]


def test_an_image_that_is_listed_in_both_spellings_has_one_label():
    write_source("table", [COMPOSED, "tea"])
    with Path("data/train/labels.csv").open("a", encoding="utf-8") as table:
        table.write(f"0.pgm,{DECOMPOSED}\n")
    assert labels_by_shade(found("data").train) == [COMPOSED, "tea"]


@pytest.mark.parametrize("other", ["Cat", "cat.", "cat\u200b", "\uff43\uff41\uff54"])
def test_classes_that_only_look_alike_stay_apart_and_are_pointed_out(other):
    write_source("table", [other, "cat"])
    result = splits(val_fraction=0)
    assert set(result.train.classes) == {other, "cat"}
    assert "separate classes" in result.notes[-1] and repr(other) in result.notes[-1]


def test_a_model_scores_data_in_the_other_spelling_by_its_own_numbering():
    """Decomposed, école sorts before fleur. Composed, it sorts after."""
    decomposed = unicodedata.normalize("NFD", "école")
    write_images("data/train", [decomposed, "fleur"], each=8)
    write_images("data/val", [decomposed, "fleur"], each=4)
    flags = "--data data --model toys:Stateful --img-size 12 --batch-size 8 --steps 4 --output run"
    assert command("train", *flags.split()).statuses == [0]
    scoring = ["eval", "run", "--model", "toys:Stateful", "--json"]
    before = json.loads(command(*scoring).out)
    Path("data/val", decomposed).rename("data/val/école")
    after = json.loads(command(*scoring).out)
    assert (after["top1"], after["loss"]) == (before["top1"], pytest.approx(before["loss"]))


ONE_SPELLING = [DECOMPOSED, "caff", "tea"]
BOTH_SPELLINGS = [DECOMPOSED, COMPOSED, "tea"]
WITH_A_GAP = ["#VALUE!", "cat", "dog"]
RELEASED = [
    ("folders", ONE_SPELLING, "17db2fe9828b637e", "2db63f43e0e2613d"),
    ("folders", BOTH_SPELLINGS, "0289e4aefe5366cb", "fe4d598830508288"),
    ("folders", WITH_A_GAP, "ed69d53e3ec663ba", "87c9acdcb9b6fbc8"),
    ("table", ONE_SPELLING, "1fd592b956393fb9", "5579513ec1825daf"),
    ("table", BOTH_SPELLINGS, "1fd592b956393fb9", "5579513ec1825daf"),
    ("table", WITH_A_GAP, "1fd592b956393fb9", "5579513ec1825daf"),
    ("shards", ONE_SPELLING, "2eba7a72e5a2cbec", "bb469bc8dd732c2b"),
    ("shards", BOTH_SPELLINGS, "2eba7a72e5a2cbec", "bb469bc8dd732c2b"),
    ("shards", WITH_A_GAP, "2eba7a72e5a2cbec", "bb469bc8dd732c2b"),
    ("strings", ONE_SPELLING, "c0ae9a06b072d670", "92af89793cfb2f3c"),
    ("strings", BOTH_SPELLINGS, "c0ae9a06b072d670", "92af89793cfb2f3c"),
    ("strings", WITH_A_GAP, "c0ae9a06b072d670", "92af89793cfb2f3c"),
    ("ClassLabel", ONE_SPELLING, "c0ae9a06b072d670", "92af89793cfb2f3c"),
    ("ClassLabel", BOTH_SPELLINGS, "c0ae9a06b072d670", "92af89793cfb2f3c"),
    ("ClassLabel", WITH_A_GAP, "c0ae9a06b072d670", "92af89793cfb2f3c"),
]
"""The source, and the classes and the fingerprints of train and val that release 1.0.0 stored for it."""


@pytest.mark.parametrize(("source", "classes", "train", "val"), RELEASED)
def test_a_released_run_finds_its_classes_and_fingerprints_again(monkeypatch, source, classes, train, val):
    monkeypatch.setattr("trainer.tasks.vision.sources.file_versions._COARSEST_CLOCK_NS", -1)
    monkeypatch.setattr("trainer.tasks.vision.sources.listing._MIN_IMAGES_TO_INDEX", 0)
    write_source(source, classes * 3)
    facts = {"origin": splits(stored_classes=classes).origin, "train fingerprint": train}
    resumed = training_splits(DataSettings(data="data"), print, classes, EarlierRun(facts, relation="resumed"))
    assert (resumed.train.classes, resumed.train.fingerprint(), resumed.val.fingerprint()) == (classes, train, val)
    scored = evaluation_splits(DataSettings(data="data"), {"classes": classes, "origin": resumed.origin}).val
    assert scored.numbered_as(classes, "the model").fingerprint() == val
    # A new run does not inherit the stored run's exceptions through the index.
    if classes == WITH_A_GAP:
        with pytest.raises(UsageError, match="no label"):
            splits()
    else:
        assert splits().train.classes == (ONE_SPELLING if classes == ONE_SPELLING else [COMPOSED, "tea"])


@pytest.mark.parametrize(("classes", "note"), [([DECOMPOSED, COMPOSED], "separate"), (["n/a", "cat"], "missing")])
def test_a_released_pack_keeps_its_classes_and_they_are_pointed_out(classes, note):
    released = ROOT / "tests/fixtures/pack_v1"
    manifest = json.loads((released / "pack.json").read_text())
    manifest["splits"]["train"]["classes"] = classes
    files = {
        "pack.json": json.dumps(manifest).encode(),
        "train.safetensors": (released / "train.safetensors").read_bytes(),
    }
    write_files("pack", files)
    result = splits(data="pack", val_fraction=0)
    assert result.train.classes == classes and note in result.notes[-1]


@pytest.mark.parametrize("classes", [BOTH_SPELLINGS, WITH_A_GAP])
def test_a_run_with_such_classes_resumes_and_forks(monkeypatch, classes):
    write_source("table", classes * 4)
    settings = {"data": "data", "model": "toys:Stateful", "img_size": 8, "batch_size": 4, "report": False}

    def fit(**changes):
        trainer = ImageClassifier(ImageClassifier.Config(**settings, **changes))
        trainer.fit()
        return trainer.classes

    with monkeypatch.context() as as_released:
        as_released.setattr("trainer.tasks.vision.sources.find.LabelRules", lambda _: LabelRules(classes))
        fit(output="run", steps=2)
    assert fit(output="fork", steps=4, fork="run/checkpoints/step-00000002") == classes
    assert fit(output="run", steps=2) == classes
