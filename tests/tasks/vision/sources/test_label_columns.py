"""Tags, 0/1 columns and numbers give the clean table's labels in any form and source, or an error with the row."""

import io
import json
import os
import tarfile
from itertools import combinations
from pathlib import Path

import datasets
import numpy as np
import pytest
from processes import ROOT
from tables import TAGS, TARGETS, write_photos, write_table
from toys import write_image

from trainer import ImageClassifier, UsageError, cli
from trainer.tasks.vision.pairs import as_pairs
from trainer.tasks.vision.settings import SourceSettings
from trainer.tasks.vision.sources import listing
from trainer.tasks.vision.sources.find import find_splits


def read(target, columns, data="photos", **settings):
    return find_splits(SourceSettings(data=str(data), target=target, label_column=columns, **settings))


def labels_of(cells, target, separator=",", encoding="utf-8"):
    """The labels of a table with those cells, written as they are, in its second column."""
    for number in range(len(cells)):
        write_image(f"photos/p{number}.png")
    lines = [f"file{separator}y", *(f"p{number}.png{separator}{cell}" for number, cell in enumerate(cells))]
    Path("photos/labels.csv").write_text("\r\n".join(lines), encoding=encoding)
    images = read(target, "y").train
    return images.classes, images.labels.tolist()


@pytest.mark.parametrize(
    ("cells", "separator"),
    [
        (["a|b", "b", ""], ","),
        (["b; a", "b;", " "], ","),
        (['"a, b"', "b", '""'], ","),
        (["a,b", "b", ""], ";"),
        (["a b", "b", ""], "\t"),
        (["\"['a', 'b']\"", "['b']", "[]"], ","),
        (['"[""a"", ""b""]"', '"[""b""]"', "[]"], ","),
        (["['a' 'b']", "['b']", "[]"], ","),
        (["a|b|a", "b", ""], ";"),
        (["('a', 'b')", "('b',)", "()"], ";"),
        (["{'a', 'b'}", "{'b'}", "set()"], ";"),
        (['c("a", "b")', "b", "character(0)"], ";"),
    ],
)
def test_tags_in_any_form(cells, separator):
    assert labels_of(cells, "multilabel", separator) == (["a", "b"], [[1, 1], [0, 1], [0, 0]])


@pytest.mark.parametrize("cells", [["[0 1 0]", "[1 0 1]"], ["[0. 1. 0.]", "[1. 0. 1.]"], ["(0, 1, 0)", "(1, 0, 1)"]])
def test_vectors_in_any_form(cells):
    assert labels_of(cells, "multilabel", ";") == (["y_0", "y_1", "y_2"], [[0, 1, 0], [1, 0, 1]])


def test_a_class_label_is_read_by_its_names_and_a_tars_field_by_its_whole_ending():
    rows = write_photos(count=2)
    images = [{"bytes": Path("photos/images", row["file"]).read_bytes(), "path": None} for row in rows]
    dataset = datasets.Dataset.from_dict({"image": images, "dose": [0, 1], "ill": [0, 1]})
    for name, names in ("dose", ["10", "50"]), ("ill", ["yes", "no"]):
        dataset = dataset.cast_column(name, datasets.ClassLabel(names=names))
    dataset.save_to_disk("saved")
    assert read("regression", "dose", "saved").train.labels.tolist() == [[10], [50]]
    assert read("multilabel", "ill", "saved").train.labels.tolist() == [[1], [0]]
    with tarfile.open("shard.tar", "w") as tar:
        tar.add("photos/images/000.png", "0.png")
        for ending, value in ("age.txt", "20"), ("txt", "5"), ("weight.txt", "70"):
            Path("value").write_text(value)
            tar.add("value", f"0.{ending}")
    assert read("regression", ["txt", "age.txt"], "shard.tar").train.labels.tolist() == [[5, 20]]


def test_tags_keep_their_spaces_beside_another_separator_and_may_be_unknown():
    expected = ["Edema", "No Finding", "Pleural Effusion"], [[0, 1, 0], [1, 0, 1], [-1, -1, -1]]
    assert labels_of(["No Finding", "Edema|Pleural Effusion", "#N/A"], "multilabel") == expected


@pytest.mark.parametrize(
    "cells", [["1", "0", ""], ["1.0", "0.0", "NaN"], ["TRUE", "False", "n/a"], ["Yes", "no", " "], ["1,00", "0,00", ""]]
)
def test_a_column_of_truths_in_any_form(cells):
    assert labels_of(cells, "multilabel", ";", "utf-8-sig") == (["y"], [[1], [0], [-1]])


@pytest.mark.parametrize(
    ("cells", "separator"),
    [
        (["1234.5", "-0.25", "7"], ","),
        (["1234,5", "-0,25", "7"], ";"),
        (['"1234,5"', '"-0,25"', "7"], ","),
        (["1.234,5", "-,25", "7,00"], ";"),
        (['"1,234.5"', "-.25", "+7"], ","),
        (["1\N{NARROW NO-BREAK SPACE}234,5", "\N{MINUS SIGN}0,25", "7"], "\t"),
        (["1'234.5", "-2.5E-01", "7."], ";"),
        (["1234,500", "-0,250", "7,000"], ";"),
    ],
)
def test_numbers_in_any_form(cells, separator):
    assert labels_of(cells, "regression", separator) == (["y"], [[1234.5], [-0.25], [7]])


@pytest.mark.parametrize(
    ("target", "cells", "separator", "message"),
    [
        ("regression", ["3", "3,5"], ",", "row 3, has more cells than headings"),
        ("regression", ["3", "1,234"], ";", "row 3, .* may be 1234 or 1.234"),
        ("regression", ["950", "1.200"], ";", "row 3, .* may be 1.2 or 1200"),
        ("regression", ["3.5", "3,5", "2.5"], ";", "row 3, .* the other decimal mark"),
        ("regression", ["3", "12%"], ",", 'row 3, has "12%" under "y", which is not a finite number'),
        ("regression", ["3", "03-May"], ",", "row 3, .* not a finite number"),
        ("regression", ["3", "inf"], ",", "row 3, .* not a finite number"),
        ("regression", ["3", "#DIV/0!"], ",", "row 3, has no value"),
        ("multilabel", ["1", "-1", "0"], ",", "row 3, .* must be 1 or 0"),
        ("multilabel", ["1", "NA", "1"], ",", "row 3, .* no row has 0"),
        ("multilabel", ["a", "a,b"], ",", "row 3, has more cells than headings"),
        ("multilabel", ["a|b", "a,b"], ";", "row 3, .* Use one separator"),
    ],
)
def test_a_cell_that_could_be_misread_is_refused_by_its_row(target, cells, separator, message):
    with pytest.raises(UsageError, match=message):
        labels_of(cells, target, separator)


def test_a_spreadsheets_title_blank_rows_order_and_trailing_separators_change_nothing():
    rows = write_photos(count=9)
    clean = read("regression", ["age", "score"]).train
    lines = [f"{row['score']};{row['age']};".replace(".", ",") + f"images\\{row['file']};" for row in reversed(rows)]
    Path("photos/labels.csv").write_text(
        "\n".join(["sep=;", "Study;2026;;", "Score;AGE;Photo;", *lines, ";;;", lines[0]])
    )
    assert read("regression", ["age", "score"]).train.fingerprint() == clean.fingerprint()


def test_the_rows_of_one_image_add_up_their_tags_and_must_agree_on_numbers():
    write_image("photos/a.png")
    Path("photos/labels.csv").write_text("file,tag,age\na.png,x,1\na.png,y,2\n")
    assert read("multilabel", "tag").train.labels.tolist() == [[1, 1]]
    with pytest.raises(UsageError, match=r"row 2, than in .*row 3"):
        read("regression", "age")


def tags_by_image(rows, known=()):
    """The rows are (image, cell) or (image, cell, split)."""
    for image, *_ in rows:
        write_image(f"photos/{image}.png")
    table = [{"file": f"{image}.png", "y": cell, "split": [*split, "train"][0]} for image, cell, *split in rows]
    write_table(table)
    found = find_splits(SourceSettings(data="photos", target="multilabel", label_column="y"), stored_classes=known)
    return {
        Path(images.sample_name(at)).stem: [images.classes[place] for place in np.flatnonzero(row == 1)]
        for images in found.named().values()
        for at, row in enumerate(images.labels)
    }


@pytest.mark.parametrize("tag", ["pleural effusion", "edema, acute", "250.0"])
def test_where_an_image_has_several_rows_each_is_one_tag(tag):
    rows = [("a", tag), ("a", "edema"), ("b", "250"), ("c", tag, "val"), ("d", "n/a"), ("d", "edema")]
    expected = {"a": {"edema", tag}, "b": {"250"}, "c": {tag}, "d": {"edema"}}
    assert {image: set(tags) for image, tags in tags_by_image(rows).items()} == expected


def test_a_row_that_is_there_twice_leaves_lists_as_they_are_and_one_that_differs_is_refused():
    cells = ["haze road", "haze water", "road water", "haze road water"] * 3
    rows = list(enumerate(cells))
    assert tags_by_image([*rows, rows[0]])["0"] == ["haze", "road"]
    with pytest.raises(UsageError, match=r"row 14, .* may be one tag or a list"):
        tags_by_image([*rows, (0, "haze")])


def test_lists_from_two_readers_of_each_image_are_never_taken_for_single_tags():
    rows = [("a", "x, y"), ("a", "x"), ("b", "y"), ("b", "y, z")]
    assert tags_by_image(rows) == {"a": ["x", "y"], "b": ["y", "z"]}
    lists = [" ".join(tags) for count in (1, 2, 3) for tags in combinations("wxyz", count)]
    with pytest.raises(UsageError, match="may be one tag or a list"):
        tags_by_image([(number // 2, cell) for number, cell in enumerate(lists)])


def test_truth_values_as_numpy_saves_them():
    assert labels_of([f"{1:.18e}", "0E+00"], "multilabel") == (["y"], [[1], [0]])


def test_a_stored_run_keeps_the_tags_that_it_has_read():
    rows = [("a", "pleural effusion"), ("a", "250.0")]
    assert tags_by_image(rows, known=["250", "effusion", "pleural"]) == {"a": ["250", "effusion", "pleural"]}


def test_numbers_that_pandas_wrote_as_floats_are_whole_and_codes_are_not():
    assert tags_by_image([("a", "3"), ("b", "7|3"), ("c", "7.0", "val")]) == {"a": ["3"], "b": ["3", "7"], "c": ["7"]}
    assert tags_by_image([("a", "250.0"), ("b", "250.00")]) == {"a": ["250.0"], "b": ["250.00"]}


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "", "1", ""], [1, 0, 1, 0]),
        (["yes", "", "n/a", " "], [1, 0, -1, 0]),
        (["1", "", "1", "0"], [1, 0, 1, 0]),
        (["1", "0", "1", ""], [1, 0, 1, 0]),
        (["0", "", "1", ""], [0, -1, 1, -1]),
        (["1", "0", "", ""], [1, 0, -1, -1]),
        (["", "", "", ""], [-1, -1, -1, -1]),
    ],
)
def test_an_empty_cell_is_no_where_its_column_has_no_0(cells, expected):
    rows = write_photos(count=4)
    splits = "train", "train", "val", "val"
    write_table([row | {"y": y, "z": 0, "split": split} for row, y, split in zip(rows, cells, splits, strict=True)])
    found = read("multilabel", ["y", "z"])
    assert [*found.train.labels[:, 0], *found.val.labels[:, 0]] == expected


def as_json_lines(rows):
    Path("photos/labels.csv").unlink()
    Path("photos/labels.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return "photos"


def as_dataset(rows):
    columns = {name: [row[name] for row in rows] for name in rows[0] if name != "file"}
    columns["image"] = [{"bytes": Path("photos/images", row["file"]).read_bytes(), "path": None} for row in rows]
    columns["tags"] = [[TAGS.index(tag) for tag in tags] for tags in columns["tags"]]
    dataset = datasets.Dataset.from_dict(columns).cast_column("tags", datasets.List(datasets.ClassLabel(names=TAGS)))
    dataset.save_to_disk("saved")
    return "saved"


def as_shard(rows):
    with tarfile.open("shard.tar", "w") as tar:
        for row in rows:
            tar.add(f"photos/images/{row['file']}", row["file"])
            member = tarfile.TarInfo(row["file"].replace("png", "json"))
            member.size = len(content := json.dumps(row).encode())
            tar.addfile(member, io.BytesIO(content))
    return "shard.tar"


def as_tar_beside_a_table(rows):
    Path("tarred").mkdir()
    with tarfile.open("tarred/images.tar", "w") as tar:
        tar.add("photos/images", "images")
    write_table(rows, "tarred/labels.csv")
    return "tarred"


@pytest.mark.parametrize("convert", [as_json_lines, as_dataset, as_shard, as_tar_beside_a_table])
def test_every_source_gives_the_tables_labels_and_groups(convert):
    rows = write_photos(count=9)
    cases = [("multilabel", "tags"), *TARGETS.items(), ("class", "kind"), ("none", None)]
    tables = [read(*case, group_column="patient").train for case in cases]
    pictures = [[np.asarray(picture).sum() for picture, _ in images] for images in tables]
    data = convert(
        [row | {"tags": [*filter(None, row["tags"].split("|"))], "hot": [row[t] for t in TAGS]} for row in rows]
    )
    for case, table, sums in zip(cases, tables, pictures, strict=True):
        images = read(*case, data, group_column="patient").train
        order = [sums.index(np.asarray(picture).sum()) for picture, _ in images]
        assert images.classes == table.classes and len(order) == 9
        assert images.labels.tolist() == table.labels[order].tolist()
        assert images.groups.tolist() == table.groups[order].tolist()
    assert read("multilabel", "hot", data).train.labels.tolist() == tables[1].labels.tolist()


def test_the_index_keeps_labels_and_groups(monkeypatch):
    monkeypatch.setattr(listing, "_MIN_IMAGES_TO_INDEX", 1)
    write_photos(count=9)
    for path in "photos", "photos/images", "photos/labels.csv":
        os.utime(path, (0, 0))
    scanned = [read(*case, group_column="patient").train for case in TARGETS.items()]
    monkeypatch.setattr("trainer.tasks.vision.sources.find._scan", None)
    for case, expected in zip(TARGETS.items(), scanned, strict=True):
        images = read(*case, group_column="patient").train
        assert images.fingerprint() == expected.fingerprint() and images.groups.tolist() == expected.groups.tolist()


@pytest.mark.parametrize(
    ("target", "columns", "version"), [("class", ["kind"], 1), *((*c, 2) for c in TARGETS.items())]
)
def test_a_pack_keeps_labels_and_groups(target, columns, version):
    write_photos(count=9)
    flags = "--target", target, "--group-column", "patient", "--workers", "0"
    cli.main(["pack", "photos", "pack", *flags, "--label-column", *columns])
    assert json.loads(Path("pack/pack.json").read_text())["format_version"] == version
    source, packed = read(target, columns, group_column="patient").train, read(target, None, "pack").train
    assert (packed.labels.tolist(), packed.groups.tolist()) == (source.labels.tolist(), source.groups.tolist())
    assert read("none", None, "pack").train.classes == []
    with pytest.raises(UsageError, match=f"packed with --target {target}"):
        read("class" if version == 2 else "regression", None, "pack")


def test_a_pack_of_format_2_opens():
    images = read("regression", None, ROOT / "tests/fixtures/pack_v2").train
    assert images.classes == ["age", "score"] and len(set(images.groups)) == 2
    np.testing.assert_equal(images.labels, [[1100.5, np.nan], [1200.5, -0.25], [900.5, 0.25], [1000.5, 0.25]])


def test_splits_come_from_tables_and_a_test_table_without_labels_is_passed_over():
    rows = write_photos(count=9)
    Path("photos/labels.csv").unlink()
    write_table(rows[:5], "photos/train.csv")
    write_table([row | {"tags": "rare"} for row in rows[5:7]], "photos/val.csv")
    write_table([{"file": row["file"], "patient": 1} for row in rows[7:]], "photos/test.csv")
    found = read("multilabel", "tags")
    assert {name: len(images) for name, images in found.named().items()} == {"train": 5, "val": 2}
    assert found.train.classes == found.val.classes and "rare" in found.train.classes
    with pytest.raises(UsageError, match=r'"patient" P1 has images in train, and .*005.png in val'):
        read("multilabel", "tags", group_column="patient")


@pytest.mark.parametrize(
    ("target", "columns", "message"),
    [
        ("class", "tags", "give --target multilabel"),
        ("class", "score", "give --target regression"),
        ("class", ["red", "blue"], "unless --target is multilabel or regression"),
        ("multilabel", None, "needs --label-column"),
        ("regression", ["age", "scor"], "--label-column has scor.* Did you mean score"),
        ("regression", "weight", "--label-column has weight, but .* has file, tags"),
        ("none", "age", "unset with --target none"),
    ],
)
def test_flags_that_do_not_fit_the_table_are_named(target, columns, message):
    write_photos(count=9)
    with pytest.raises(UsageError, match=message):
        read(target, columns)


def test_vectors_of_two_with_one_label_each_are_not_the_tags_0_and_1():
    assert labels_of(["[0 1]", "[1 0]"], "multilabel") == (["y_0", "y_1"], [[0, 1], [1, 0]])


def test_a_transform_that_changes_a_datasets_labels_is_refused():
    dataset = datasets.Dataset.from_dict({"image": [[0.0], [1.0]], "label": [0, 1]})
    assert as_pairs(dataset.with_transform(dict), SourceSettings()).labels.tolist() == [0, 1]
    merged = dataset.with_transform(lambda rows: rows | {"label": [0 for _ in rows["label"]]})
    with pytest.raises(UsageError, match='changes "label" of row 1 from 1 to 0'):
        as_pairs(merged, SourceSettings())


def test_a_label_of_two_names_means_the_same_in_the_datasets_that_are_passed_in():
    def dataset(names):
        cells = {"image": [[0.0], [1.0]], "y": ["well", "ill"]}
        features = datasets.Features(image=datasets.List(datasets.Value("float32")), y=datasets.ClassLabel(names=names))
        return datasets.Dataset.from_dict(cells, features)

    config = ImageClassifier.Config(target="multilabel", label_column="y")
    train, val, _ = ImageClassifier(
        config, train_data=dataset(["well", "ill"]), val_data=dataset(["ill", "well"])
    ).datasets
    assert train.labels.tolist() == val.labels.tolist() == [[0], [1]]
