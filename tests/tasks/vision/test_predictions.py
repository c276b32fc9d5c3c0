"""`trainer predict`, and the per-class figures and predictions of `trainer eval`."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import timm.data
import torch
from PIL import Image
from processes import command
from sklearn import metrics
from toys import Stateful, last_weights, write_images

from trainer import ImageClassifier

CLASSES = ["007", "=1+1", "a,b", "bleu é", "never right", "x", "y"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Trained too briefly to be right, and scored on classes of unequal size, one of them absent."""
    folder = tmp_path_factory.mktemp("trained")
    write_images(folder / "data/train", CLASSES, each=8)
    write_images(folder / "data/val", CLASSES, each=7, seed=1)
    shutil.rmtree(folder / "data/val/x")
    for number in range(5):
        (folder / f"data/val/007/{number}.png").unlink()
    flags = "--model toys:Stateful --img-size 12 --crop-pct 0.8 --mean 0.4 --std 0.3 --steps 12 --eval-every 12"
    flags += " --batch-size 14 --lr 0.03 --precision fp64 --report=False"
    assert command("train", "--data", folder / "data", *flags.split(), "--output", folder / "run").statuses == [0]
    return folder


def use(name, trained, *arguments, ranks=1):
    return command(name, trained / "run", *arguments, "--model", "toys:Stateful", ranks=ranks)


def by_hand(trained, files):
    model = Stateful(len(CLASSES)).double().eval()
    model.load_state_dict(last_weights(trained / "run"))
    options = {"crop_pct": 0.8, "mean": (0.4,) * 3, "std": (0.3,) * 3, "interpolation": "bicubic"}
    transform = timm.data.create_transform(12, **options)
    return model(torch.stack([transform(Image.open(file)) for file in files]).double()).detach().softmax(1)


@pytest.mark.parametrize("ranks", [1, 3])
def test_per_class_figures_are_scikit_learns(trained, ranks):
    ended = use("eval", trained, "--json", "--per-class", "--predictions", "all.json", "--batch-size", 5, ranks=ranks)
    figures, rows = json.loads(ended.out), json.loads(Path("all.json").read_text())
    files = sorted(trained.glob("data/val/*/*"))
    assert sorted(row["file"] for row in rows) == sorted(map(str, files))
    assert all(Path(row["file"]).parent.name == row["true_label"] for row in rows)
    truth, said = [row["true_label"] for row in rows], [row["label"] for row in rows]
    assert said == [CLASSES[best] for best in by_hand(trained, [row["file"] for row in rows]).argmax(1)]
    assert 0 < figures["top1"] < 100 and figures["top1"] == pytest.approx(100 * metrics.accuracy_score(truth, said))
    assert figures["macro_f1"] == pytest.approx(100 * metrics.f1_score(truth, said, average="macro"))
    assert figures["balanced_accuracy"] == pytest.approx(100 * metrics.balanced_accuracy_score(truth, said))
    theirs = metrics.classification_report(truth, said, output_dict=True, zero_division=0)
    assert {row["class"] for row in figures["classes"]} == {*truth, *said}
    for row in figures["classes"]:
        ours = [row["precision"] / 100, row["recall"] / 100, row["f1"] / 100, row["samples"]]
        assert ours == pytest.approx(list(theirs[row["class"]].values()))


def test_predict_needs_no_data_and_uses_the_runs_preprocessing_and_names(trained):
    shutil.copytree(trained / "data/val/y", "photos/deep/er")
    shutil.copy(trained / "data/val/007/6.png", "one")
    Path("photos/notes.txt").touch()
    (trained / "data").rename(trained / "away")
    try:
        rows = json.loads(use("predict", trained, "photos", "one", "--json", "--batch-size", 3, ranks=3).out)
        ranked = ImageClassifier.load(trained / "run", model=Stateful(7)).predict("one", topk=3)
    finally:
        (trained / "away").rename(trained / "data")
    files = [*(f"photos/deep/er/{number}.png" for number in range(7)), "one"]
    expected = by_hand(trained, files)
    assert rows == [
        {"file": file, "label": CLASSES[each.argmax()], "probability": pytest.approx(each.max().item(), abs=1e-6)}
        for file, each in zip(files, expected, strict=True)
    ]
    assert [row["label"] for row in ranked] == [CLASSES[number] for number in expected[-1].topk(3).indices]


def test_names_stay_text_in_a_csv(trained):
    shutil.copy(trained / "data/val/007/6.png", "=cmd().png")
    text = use("predict", trained, "=cmd().png", "--csv").out
    assert next(csv.DictReader(text.splitlines()))["file"] == "'=cmd().png"
    use("eval", trained, "--predictions", "all.csv")
    rows = list(csv.DictReader(Path("all.csv").read_text().splitlines(), quoting=csv.QUOTE_NONNUMERIC))
    assert {row["true_label"] for row in rows} == {"007", "'=1+1", "a,b", "bleu é", "never right", "y"}
    assert all(0 < row["probability"] <= 1 for row in rows)


def test_a_bad_image_is_named_or_left_out_and_no_other_takes_its_name(trained):
    shutil.copytree(trained / "data/val/y", "photos")
    whole = json.loads(use("predict", trained, "photos", "--json").out)
    Path("photos/2.png").write_text("not an image")
    ended = use("predict", trained, "photos")
    assert ended.statuses == [2] and "photos/2.png cannot be read" in ended.err
    rest = json.loads(use("predict", trained, "photos", "--json", "--skip-bad-images").out)
    assert rest == [row | {"probability": pytest.approx(row["probability"])} for row in whole[:2] + whole[3:]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("predict missing.jpg", "no file or folder missing.jpg"),
        ("predict .", "no images under"),
        ("predict . --topk 9", "from 1 to 5"),
        ("eval --predictions out.xlsx", "must be a .csv or .json"),
    ],
)
def test_what_cannot_be_done_is_refused(trained, arguments, message):
    name, *rest = arguments.split()
    ended = use(name, trained, *rest)
    assert ended.statuses == [2] and message in ended.err and "Traceback" not in ended.err
