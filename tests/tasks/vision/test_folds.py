"""Folds and hold-outs are stratified, keep groups whole, and are found again when a run is scored."""

import json
import shutil
import statistics
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from tables import train, write_photos, write_table
from toys import read_summary

from trainer import ImageClassifier, UsageError, cli
from trainer.tasks.vision.settings import DataSettings
from trainer.tasks.vision.sources.division import Division
from trainer.tasks.vision.sources.folds import held_by_position
from trainer.tasks.vision.sources.image_set import ImageSet, Pixels

RANDOM = np.random.RandomState(0)
LABELS = {
    "class": RANDOM.choice(3, 600, p=[0.8, 0.15, 0.05]),
    "multilabel": (RANDOM.rand(600, 3) < [0.5, 0.15, 0.05]).astype(np.int8),
    "regression": RANDOM.lognormal(size=(600, 1)),
}
GROUPS = RANDOM.geometric(0.012, 600)
KEYS = RANDOM.randint(2**40, size=600)


def by_keys(images, settings):
    return Division(images, KEYS, settings).choose(KEYS[:0], KEYS[:0])


def held_out(target, groups=None, choose=by_keys, **settings):
    held = choose(ImageSet.whole(Pixels("", np.zeros(600)), LABELS[target], [], groups), DataSettings(**settings))
    assert groups is None or not {*groups[held]} & {*groups[~held]}
    return np.flatnonzero(held)


@pytest.mark.parametrize("groups", [None, GROUPS], ids=["alone", "grouped"])
@pytest.mark.parametrize("target", LABELS)
def test_each_image_is_in_one_fold_and_each_fold_has_its_share_of_what_is_rare(target, groups):
    folds = [held_out(target, groups, folds=5, fold=fold) for fold in range(5)]
    assert sorted(np.concatenate(folds)) == list(range(600))
    labels = LABELS[target].reshape(600, -1)[:, -1]
    is_rare = labels > np.quantile(labels, 0.9) if target == "regression" else labels == labels.max()
    for rows in *folds, held_out(target, groups, val_fraction=0.2):
        assert len(rows) == pytest.approx(120, abs=1 if groups is None else 6)
        assert is_rare[rows].sum() == pytest.approx(is_rare.sum() / 5, abs=1 if groups is None else 2)


def test_the_division_of_released_runs_never_changes():
    old = partial(held_out, choose=held_by_position)
    sums = [int(old(target, groups, folds=5, fold=1).sum()) for target in LABELS for groups in (None, GROUPS)]
    sums += [int(old(target, val_fraction=0.2).sum()) for target in LABELS]
    assert sums == [36660, 35546, 36483, 37108, 38953, 34346, 37821, 37010, 36176]


@pytest.mark.parametrize("settings", [{"folds": 3, "fold": 2, "val_fraction": 0.1}, {}], ids=["fold", "hold-out"])
def test_no_patient_is_on_both_sides_and_eval_finds_the_same_images_after_a_move(settings):
    write_photos()
    trainer = train("class", label_column="kind", group_column="patient", epochs=1, **settings)
    names = [[Path(images.sample_name(at)).stem for at in range(len(images))] for images in trainer.datasets[:2]]
    assert not {int(name) // 3 for name in names[0]} & {int(name) // 3 for name in names[1]}
    shutil.move("photos", "moved")
    loaded = ImageClassifier.load("run", data="moved", label_column="kind")
    assert loaded.evaluate()["val/loss"] == pytest.approx(read_summary()["best"]["metrics"]["val/loss"])
    assert [Path(row["file"]).stem for row in loaded.predictions["val"].rows()] == names[1]


def test_the_test_split_is_in_no_fold_and_is_scored_by_name_and_the_report_gives_the_spread(capsys):
    write_table([row | {"split": "train" if n < 48 else "test"} for n, row in enumerate(write_photos())])
    for fold in range(3):
        train(output=f"fold{fold}", folds=3, fold=fold, val_fraction=0.1, steps=2, lr=1e-4)
    best = [read_summary(f"fold{fold}")["best"]["metrics"] for fold in range(3)]
    assert [(each["val/samples"], each["test/samples"]) for each in best] == 3 * [(16, 12)]
    for split in "val", "test":
        capsys.readouterr()
        cli.main(["eval", "fold1", "--split", split, "--json", "--predictions", "rows.json"])
        assert json.loads(capsys.readouterr().out)["map"] == pytest.approx(best[1][f"{split}/map"])
        assert len(json.loads(Path("rows.json").read_text())) == best[1][f"{split}/samples"]

    cli.main(["report", "fold0", "fold1", "fold2"])
    line = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("val/map"))
    scores = [each["val/map"] for each in best]
    expected = statistics.mean(scores), statistics.stdev(scores), min(scores), max(scores)
    assert [*map(float, line.split()[1:])] == pytest.approx(expected, rel=1e-3)
    assert "3 of 3 folds" in Path("comparison.html").read_text()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"folds": 3}, "go together"),
        ({"folds": 3, "fold": 3}, "from 0 to 2"),
        ({"folds": 30, "fold": 0, "group_column": "patient"}, "20 group.*too few for 30 folds"),
        ({"group_column": "doctor"}, "--group-column has doctor"),
    ],
)
def test_a_division_that_cannot_be_made_is_refused(settings, message):
    write_photos()
    with pytest.raises(UsageError, match=message):
        train(**settings)


def test_a_model_that_has_seen_other_folds_is_not_scored_as_if_it_had_not():
    write_photos()
    for fold in 0, 1:
        train(output=f"fold{fold}", folds=2, fold=fold, val_fraction=0.1, steps=1)
    cli.main(["average", "fold0", "fold1", "--output", "mean"])
    assert json.loads(Path("mean/state.json").read_text())["progress"]["metrics"] == {}
    with pytest.raises(UsageError, match="held out different images"):
        ImageClassifier.load("mean").evaluate()
    with pytest.raises(
        UsageError, match=r"30 of the 60 images.*leaves 0 for --folds 2 --fold 1. Give --folds 2 --fold 0"
    ):
        train(fork="fold0", folds=2, fold=1, val_fraction=0.1, steps=2)
    with pytest.raises(UsageError, match="60 of the 60 images"):
        train(initial_checkpoint="mean", folds=2, fold=0, val_fraction=0.1, steps=2)
