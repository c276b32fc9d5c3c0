"""--target multilabel, regression and none, from training to predictions and exports."""

import csv
import json
import shutil
from pathlib import Path

import datasets
import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from processes import command, on_ranks
from sklearn import metrics as sklearn
from tables import TAGS, TARGETS, train, write_photos, write_table
from torch import nn
from torch.utils.data import TensorDataset
from toys import assert_near, assert_same_run, last_weights, read_metrics, read_summary

from trainer import ImageClassifier, UsageError, cli
from trainer.tasks.vision.targets import Multilabel


def with_gaps():
    """A tenth of the first label is unknown, and one label has no positives."""
    rows = write_photos()
    write_table([row | {"never": 0} | ({} if n % 10 else {"blue": "", "age": ""}) for n, row in enumerate(rows)])


def saved_columns(names):
    rows = list(csv.DictReader(Path("val.csv").read_text().splitlines()))
    for name in names:
        known = [(float(row[f"true_{name}"]), float(row[name])) for row in rows if row[f"true_{name}"]]
        yield np.array(known).T


@pytest.mark.filterwarnings("ignore:No positive class")
@pytest.mark.parametrize("ranks", [1, 3])
def test_multilabel_metrics_are_scikit_learns_on_the_saved_predictions(ranks):
    with_gaps()
    train(label_column=[*TAGS, "never"], steps=3, lr=1e-4)
    assert "count as 0 in mAP and F1, and not in AUROC: never" in Path("run/log.txt").read_text()
    ended = command("eval", "run", "--json", "--per-class", "--predictions", "val.csv", ranks=ranks)
    printed, columns = json.loads(ended.out), list(saved_columns([*TAGS, "never"]))
    assert len(columns[0][0]) < len(columns[1][0]) == printed["samples"]
    expected = {
        "map": [sklearn.average_precision_score(true, score) for true, score in columns],
        "auroc": [sklearn.roc_auc_score(true, score) for true, score in columns[:3]],
        "f1": [sklearn.f1_score(true, score > 0.5, zero_division=0) for true, score in columns],
    }
    for name, values in expected.items():
        assert printed[name] == pytest.approx(100 * np.mean(values), abs=1e-9)
        assert printed[name] == pytest.approx(read_summary()["best"]["metrics"][f"val/{name}"])
    assert [row["ap"] / 100 for row in printed["classes"]] == pytest.approx(expected["map"])
    assert printed["loss"] == pytest.approx(sklearn.log_loss(*np.concatenate(columns, axis=1)), rel=1e-5)


@pytest.mark.parametrize("ranks", [1, 3])
def test_regression_metrics_are_scikit_learns_in_the_tables_units(ranks):
    with_gaps()
    train("regression", epochs=12, report=True, model_ema=True)
    printed = json.loads(command("eval", "run", "--json", "--predictions", "val.csv", ranks=ranks).out)
    ages, scores = saved_columns(["age", "score"])
    assert set(ages[0]) <= {900.5, 1000.5, 1200.5, 1300.5} and printed["r2"] > 0.7
    functions = {"mae": sklearn.mean_absolute_error, "rmse": sklearn.root_mean_squared_error, "r2": sklearn.r2_score}
    for name, function in functions.items():
        assert printed[f"{name}/age"] == pytest.approx(function(*ages), abs=1e-9)
        assert printed[name] == pytest.approx((function(*ages) + function(*scores)) / 2, abs=1e-9)
    page = Path("run/report.html").read_text()
    assert "age: predicted against true" in page and "The largest errors" in page


def linear():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(48, 3))


def tensors():
    generator = torch.Generator().manual_seed(0)
    labels = torch.rand(12, 3, generator=generator, dtype=torch.float64).round()
    labels[:5, 0] = labels[3] = torch.nan
    return torch.randn(12, 3, 4, 4, generator=generator, dtype=torch.float64), labels


def train_on_tensors(target, scale, **settings):
    images, labels = tensors()
    settings |= {"data": None, "label_column": None, "model": None, "val_fraction": 0.1, "no_aug": False, "img_size": 4}
    settings |= {"batch_size": 12, "micro_batch_size": 4, "epochs": 3, "precision": "fp64", "sched": "constant"}
    parts = {"model": linear(), "train_data": TensorDataset(images, labels * scale)}
    train(target, parts=parts, opt="momentum", momentum=0, **settings)


@pytest.mark.parametrize("target", TARGETS)
def test_two_ranks_make_a_plain_loops_update_over_the_known_labels(target):
    images, labels = tensors()
    is_known, model = ~labels.isnan(), linear().double()
    if target == "multilabel":
        on_ranks(2, train_on_tensors, target, 1, class_weights="balanced", smoothing=0.2)
        weights = ((labels == 0).sum(0).double() / (labels == 1).sum(0)).expand(12, 3)[is_known]
        smoothed = labels[is_known] * 0.8 + 0.1
    else:
        on_ranks(2, train_on_tensors, target, 50)
        standardised = (labels - labels.nanmean(0)) / torch.from_numpy(np.nanstd(labels, axis=0))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(3):
        outputs = model(images)[is_known]
        if target == "multilabel":
            F.binary_cross_entropy_with_logits(outputs, smoothed, pos_weight=weights).backward()
        else:
            F.mse_loss(outputs, standardised[is_known]).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_near(last_weights(), model.state_dict(), 1e-9 if target == "multilabel" else 1e-7)  # The scale is float32.


def test_mixup_mixes_labels_as_it_does_images_and_keeps_unknown_ones_unknown():
    seen = []

    class Task(ImageClassifier):
        def compute_loss(self, batch):
            seen.append(batch)
            return super().compute_loss(batch)

    labels = torch.tensor([[0.0, 1, 1], [1, 0, torch.nan]])
    parts = {"model": linear(), "train_data": TensorDataset(labels[:, :1, None, None].repeat(1, 3, 4, 4), labels)}
    settings = {"data": None, "label_column": None, "model": None, "val_fraction": 0.1, "batch_size": 2}
    train(task=Task, parts=parts, mixup=5.0, **settings)
    for images, mixed in seen:
        torch.testing.assert_close(mixed[:, :2], torch.stack([images[:, 0, 0, 0], 1 - images[:, 0, 0, 0]], 1))
        assert mixed[:, 2].isnan().all() and 0 < mixed[0, 0] < 1


def test_tags_are_learned_predicted_and_reported(capsys):
    rows = write_photos()
    train(label_column="tags", epochs=12, report=True, balanced_sampling=True, cutmix=0.2)
    assert read_summary()["best"]["score"] > 95 and "AUROC, %" in Path("run/report.html").read_text()
    capsys.readouterr()
    cli.main(["predict", "run", "photos/images", "--json"])
    predicted = json.loads(capsys.readouterr().out)
    assert list(predicted[0]) == ["file", "labels", *TAGS]
    hits = [
        sorted(each["labels"].split("|")) == row["tags"].split("|") for each, row in zip(predicted, rows, strict=True)
    ]
    assert np.mean(hits) > 0.7

    others = [row for row in write_photos("others", 20, seed=1) if not row["blue"]]
    write_table(others, "others/labels.csv")
    loaded = ImageClassifier.load("run", data="others")
    assert loaded.evaluate()["val/samples"] == len(others)
    assert [row["positives"] for row in loaded.predictions["val"].per_class()] == [
        sum(r[t] for r in others) for t in TAGS
    ]


@pytest.mark.parametrize("target", TARGETS)
def test_a_run_resumes_exactly_from_a_pack_and_its_source_scores_the_same_hold_out(target):
    write_photos()
    cli.main(["pack", "photos", "pack", "--workers", "0", "--target", target, "--label-column", *TARGETS[target]])
    settings = {"data": "pack", "label_column": None, "mixup": 0.5, "keep": 0, "no_aug": False}
    train(target, **settings)
    shutil.copytree("run", "resumed", ignore=shutil.ignore_patterns("step-00000010", "summary.json"))
    train(target, output="resumed", **settings)
    assert_same_run("run", "resumed")
    best = read_summary()["best"]
    assert ImageClassifier.load("run", data="photos").evaluate()[best["figure"]] == pytest.approx(best["score"])


def test_timm_gives_a_regressions_export_in_the_tables_units():
    write_photos()
    train("regression")
    loaded = ImageClassifier.load("run")
    (expected,) = loaded.predict("photos/images/000.png")
    loaded.export("export")
    model = timm.create_model("local-dir:export", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    outputs = model(transform(Image.open("photos/images/000.png"))[None])[0].tolist()
    assert outputs == pytest.approx([expected["age"], expected["score"]], rel=1e-4)
    assert ImageClassifier.load("export").evaluate() == pytest.approx(loaded.evaluate(), rel=1e-3)
    for number, source in enumerate(["export", "export/model.safetensors"]):
        further = train("regression", output=f"run{number}", initial_checkpoint=source, steps=1, lr=0.0, freeze_bn=True)
        assert further.evaluate() == pytest.approx(loaded.evaluate(), rel=1e-3)
    in_bf16 = [ImageClassifier.load(each, precision="bf16").predict("photos") for each in ("run", "local-dir:export")]
    assert [row["age"] for row in in_bf16[1]] == pytest.approx([row["age"] for row in in_bf16[0]], abs=0.5)


def test_a_label_that_no_image_lacks_is_named():
    write_table([row | {"blue": 1} for row in write_photos()])
    train(steps=1)
    assert "cannot be learned: blue." in Path("run/log.txt").read_text()


def label_predictions(logits, targets):
    kind = Multilabel()
    rows = {name: rows.values for name, rows in kind.rows(logits, targets).items()}
    return kind.predictions(rows | {"indices": range(len(logits))})


@pytest.mark.parametrize("shift", [60, -2000])
def test_logits_whose_probabilities_are_all_the_same_are_still_ranked(shift):
    generator = torch.Generator().manual_seed(0)
    targets = torch.rand(200, 2, generator=generator).round()
    logits = 3 * targets + torch.randn(200, 2, generator=generator) + shift
    predictions = label_predictions(logits, targets)
    averages = predictions.averages()
    assert averages["auroc"] == pytest.approx(100 * sklearn.roc_auc_score(targets, logits)) and averages["auroc"] > 95
    assert averages["map"] == pytest.approx(100 * sklearn.average_precision_score(targets, logits))
    worst = (logits * (1 - 2 * targets)).amax(1).argmax().item()
    assert predictions.details()["mistakes"][0]["file"] == str(worst)
    likeliest = [row["labels"][:1] for row in predictions.rows()]
    assert likeliest == [str(place) if shift > 0 else "" for place in logits.argmax(1).tolist()]


def test_a_label_that_is_known_only_where_it_is_present_is_not_scored():
    targets = torch.tensor([[1, 1], [torch.nan, 0]])
    predictions = label_predictions(torch.tensor([[1, -torch.inf], [2, torch.inf]]), targets)
    assert predictions.averages() == {"map": 50, "auroc": 0, "f1": 0}


@pytest.mark.parametrize(("target", "column"), [("multilabel", "tags"), ("regression", "age")])
def test_a_dataset_of_the_datasets_library_is_passed_in(target, column):
    rows = write_photos(count=24)
    data = datasets.Dataset.from_list([{"image": f"photos/images/{row['file']}", column: row[column]} for row in rows])
    data = data.cast_column("image", datasets.Image())
    parts = {"train_data": data.select(range(16)), "val_data": data.select(range(16, 24))}
    trainer = train(target, parts=parts, data=None, label_column=column, val_fraction=0.1)
    truths = trainer.predictions["val"].targets.tolist()
    assert truths == [[row[name] for name in trainer.classes] for row in rows[16:]]


class Reconstructing(ImageClassifier):
    def compute_loss(self, batch):
        return F.mse_loss(self.model(batch[0])[:, :3], batch[0].mean((2, 3)))


def test_a_task_learns_from_a_flat_folder_and_predict_gives_its_features():
    write_photos()
    with pytest.raises(UsageError, match="give --target none"):
        train("class", data="photos/images")
    with pytest.raises(UsageError, match="no default loss"):
        train("none", data="photos/images")
    train("none", Reconstructing, data="photos/images", epochs=4, report=True)
    assert read_metrics()[-1]["val/loss"] < read_metrics()[0]["val/loss"] and read_metrics()[-1]["val/samples"] == 18
    loaded = Reconstructing.load("run")
    assert loaded.evaluate()["val/loss"] == read_summary()["best"]["score"]
    assert len(loaded.predict("photos/images/000.png")[0]) == 1 + loaded.model.num_features
    loaded.export("export")
    assert timm.create_model("local-dir:export", pretrained=True).num_classes == 0


def test_each_view_has_its_own_blur_and_greyscale():
    seen = []

    class Task(ImageClassifier):
        def build_loaders(self):
            views = [{}, {"grayscale_prob": 1.0}, {"gaussian_blur_prob": 1.0}]
            return {"train": self.image_loader(self.datasets.train, training=True, views=views)}, {}

        def compute_loss(self, batch):
            seen.append(batch[0])
            return self.model(batch[0][0]).mean()

    write_photos()
    train("none", Task, no_aug=False, scale=[1, 1], mean=[0], std=[1], steps=1)
    plain, grey, blurred = seen[0]
    assert grey.std(1).max() < 1e-6 < plain.std(1).mean()
    assert blurred.diff().abs().mean() < 0.7 * plain.diff().abs().mean()


@pytest.mark.parametrize("settings", [{"class_weights": "balanced"}, {"balanced_sampling": True}, {"num_classes": 5}])
def test_settings_that_need_classes_are_refused(settings):
    write_photos()
    with pytest.raises(UsageError, match=next(iter(settings)).replace("_", "-")):
        train("regression", **settings)
