"""Label tables, as people save them."""

import json
import os
import tracemalloc
import unicodedata
from pathlib import Path

import pytest
from toys import found, labelled, write_image, write_images

from trainer import UsageError

TRUTH = {"1.png": "cat", "2.png": "wild dog", "é 3.png": "cat"}
CLEAN = "file,label\nimages/1.png,cat\nimages/2.png,wild dog\nimages/é 3.png,cat\n"


def read(text, file="labels.csv", **settings):
    for name in TRUTH:
        write_image(f"data/images/{name}")
    Path("data", file).write_bytes(text if isinstance(text, bytes) else text.encode())
    return found("data", **settings)


FORMS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " "),
    "padded": CLEAN.replace(",", " , "),
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,\n"),
    "title": "Pets, exported in May\nsep=,\n" + CLEAN,
    "no headings": CLEAN.partition("\n")[2],
    "other headings": CLEAN.replace("file,label", "Foto,Tier"),
    "backslashes": CLEAN.replace("/", "\\"),
    "from another machine": CLEAN.replace("images/", "C:\\Users\\me\\images\\"),
    "bare names": CLEAN.replace("images/", ""),
    "no extension": CLEAN.replace("images/", "").replace(".png", ""),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
    "quoted, label first": '"Label","File"\n"cat","1.png"\n"wild dog","2.png"\n"cat","é 3.png"',
    "row numbers": ",id,size,class\n2,1,0.5,cat\n1,2,0.7,wild dog\n3,é 3,0.1,cat",
    "row numbers headed id": "id,image_id,label\n2,1,cat\n1,2,wild dog\n1,é 3,cat",
    "a column of origins": "file,label,dataset\n1.png,cat,web\n2.png,wild dog,zoo\né 3.png,cat,web",
    "a row and the headings twice": CLEAN + CLEAN.rpartition("images/2")[0],
    "empty columns": CLEAN.replace("\n", ",,\n"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_reads_as_the_clean_one(form):
    images = read(FORMS[form]).train
    assert (list(labelled(images).items()), images.classes) == (
        [("1.png", "cat"), ("é 3.png", "cat"), ("2.png", "wild dog")],
        ["cat", "wild dog"],
    )


def test_json_lines_are_read_and_numbers_sort_as_numbers():
    rows = [{"file_name": name, "label": label} for name, label in zip(TRUTH, [10, 2.0, [10]], strict=True)]
    images = read("\n".join(map(json.dumps, rows)) + "\n\n", "metadata.jsonl").train
    assert (images.classes, labelled(images)) == (["2", "10"], {"1.png": "10", "2.png": "2", "é 3.png": "10"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("1.png", "9.png"), 'row 2, names "images/9.png", and there is no such image'),
        (CLEAN.replace("1.png", "9.png").partition("\n")[2], "row 1, names"),
        ("id,label\n9,cat\n1,cat\n2,dog", 'row 2, names "9"'),
        (CLEAN.replace("images/2", "other/2"), "row 3, names"),
        (CLEAN.replace("wild dog", ""), "row 3, has no label"),
        (CLEAN.replace("wild dog", "#N/A"), "row 3, has no label"),
        ("9,cat\n1,cat\n2,dog", 'begins with "9"'),
        ("1.png cat train\n2.png dog val", "end in a split"),
        (CLEAN.replace("wild dog", "0.25"), "row 3.*a measurement"),
        (CLEAN.encode("cp1252"), "not UTF-8"),
        ("file,colour,kind\n1.png,red,cat", "file, colour, kind. Name the labels' with --label-column"),
        ("file,label,split\n1.png,cat,holdout", 'row 2, has the split "holdout"'),
        ("file,label,split\n1.png,cat,train\n1.png,cat,val", "in two splits"),
        ("file,label\nx.png,cat", "names none of the images"),
    ],
)
def test_a_faulty_table_is_refused_with_its_row(text, message):
    with pytest.raises(UsageError, match=message):
        read(text)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN + "images/1.png,dog",
        "file,label\n1.png,cat|dog\n2.png,cat",
        'file,label\n1.png,"cat,bird"\n2.png,cat',
        "file,label,label\n1.png,cat,dog",
        "file,label\n1.png,cat;dog\n2.png,cat",
        "file,label\n1.png,cat,dog\n2.png,cat",
        'file,label\n1.png,"cat, dog"\n2.png,"dog, bird"\né 3.png,"bird, cat"',
        "file,label\n1.png,cat dog\n2.png,cat\né 3.png,dog",
        "file,label\n1.png,\"['cat', 'dog']\"",
        "id,target\n1,16 0\n2,7",
        "image_name,tags\n1,haze primary\n2,clear primary water",
        "file,cat,dog\n1.png,1,1\n2.png,0,1",
        "1.png,cat,dog\n2.png,cat",
        '{"file": "1.png", "labels": ["cat", "dog"]}',
    ],
)
def test_several_labels_are_never_taken_for_one_class(text):
    with pytest.raises(UsageError, match="--target multilabel"):
        read(text, "labels.jsonl" if text.startswith("{") else "labels.csv")


@pytest.mark.parametrize(
    "classes", [["red car", "red bus", "blue car"], ["poodle", "toy poodle", "tench, Tinca tinca"]]
)
def test_a_class_may_have_several_words(classes):
    text = "".join(f"{name}\t{label}\n" for name, label in zip(["file", *TRUTH], ["label", *classes], strict=True))
    assert list(read(text, "labels.tsv").train.classes) == sorted(classes)


def test_a_column_for_each_class_is_read():
    assert labelled(read("file,cat,wild dog\n1.png,1,0\n2.png,0,1\né 3.png,1,0").train) == TRUTH


def test_flags_name_the_columns():
    images = read("a,b,label,kind\n1,2,x,cat", image_column="b", label_column="kind")
    assert labelled(images.train) == {"2.png": "cat"} and "2 images in" in images.notes[1]
    with pytest.raises(UsageError, match=r"--label-column is typo, but .* has a, b, label, kind"):
        found("data", label_column="typo")


def test_splits_come_from_a_column():
    splits = read("file,label,split\n1.png,cat,Train\n2.png,dog,valid\né 3.png,cat,test").named()
    assert {name: list(labelled(each)) for name, each in splits.items()} == {
        "train": ["1.png"],
        "val": ["2.png"],
        "test": ["é 3.png"],
    }


@pytest.mark.parametrize("table", ["{}.csv", "{}/metadata.csv", "{}_labels.txt"])
def test_each_split_may_have_a_table_and_its_own_1_png(table):
    for split, label in ("train", "cat"), ("val", "dog"), ("test", ""):
        write_image(f"data/{split}/1.png")
        Path("data", table.format(split)).write_text(f"file,label\n1.png,{label}")
    Path("data/sample_submission.csv").write_text("file,label\ntest/1.png,cat")
    splits = found("data").named()
    assert {name: (Path(each.sample_name(0)).parent.name, each.classes) for name, each in splits.items()} == {
        "train": ("train", ["cat"]),
        "val": ("val", ["dog"]),
    }


def test_a_name_that_fits_two_images_is_refused():
    write_image("data/more/1.png")
    with pytest.raises(UsageError, match=r"row 2, names .*may be images/1\.png or more/1\.png"):
        read(FORMS["bare names"])


def test_a_table_wins_over_folders_that_are_not_classes():
    write_image("data/part 2/4.png")
    assert labelled(read(CLEAN + "4.png,cat").train) == TRUTH | {"4.png": "cat"}


@pytest.mark.parametrize("text", ["file,bytes\nred/0.png,100", "file,label\nred/0.png,blue\nblue/0.png,green"])
def test_class_folders_win_over_a_list_about_them_unless_it_is_named(text):
    write_images("data", each=1)
    Path("data/list.csv").write_text(text)
    by_folder = found("data")
    assert by_folder.train.classes == ["blue", "green", "red"] and "class folders give" in by_folder.notes[-1]
    assert len(found("data/list.csv").train) == text.count("\n")


@pytest.mark.parametrize("folders", [["part_1", "part_2"], ["train_images", "test_images"]])
def test_folders_that_are_not_classes_never_stand_in_for_an_unclear_table(folders):
    write_images("data", folders, each=1)
    Path("data/list.csv").write_text(f"file,dx,age\n{folders[0]}/0.png,mole,30")
    with pytest.raises(UsageError, match="--label-column"):
        found("data")


@pytest.mark.parametrize("test", ["file,camera\n2.png,a\né 3.png,b", "file,label\n2.png,cat\né 3.png,cat"])
def test_a_competitions_test_table_gives_no_labels(test):
    read("file,label\n1.png,cat", "train.csv")
    assert read(test, "test.csv").val is None


def test_a_table_of_train_and_val_together_is_neither():
    assert labelled(read(CLEAN, "train_val_labels.csv").train) == TRUTH


@pytest.mark.parametrize(("file", "text"), [("train/metadata.csv", b"file,author\nred/0.png,x"), ("a.csv", b"\xe9")])
def test_class_folders_are_read_beside_other_tables(file, text):
    write_images("data/train", each=1)
    Path("data", file).write_bytes(text)
    assert len(found("data").train) == 3


def read_notes(notes, delimiter=",", rows=30):
    """A table of that many images, with the notes given by image number. Image 0 is in row 2."""
    lines = [["file", "label", "notes"]]
    for number in range(rows):
        write_image(f"data/images/{number}.png")
        lines.append([f"{number}.png", ["cat", "dog"][number % 2], notes.get(number, "fine")])
    Path("data/labels.csv").write_text("".join(delimiter.join(cells) + "\n" for cells in lines))
    return found("data").train


@pytest.mark.parametrize("delimiter", [",", "\t", ";"])
@pytest.mark.parametrize(
    ("notes", "message"),
    [
        ({12: '"blurry'}, "row 14, opens a quote that is never closed"),
        ({0: '"blurry'}, "row 2, opens a quote that is never closed"),
        ({3: '"two\nlines"', 12: '"blurry'}, "row 15, opens a quote that is never closed"),
        ({12: '"blurry', 20: '"dark'}, r"row 14, opens a quote that runs on to row 22, so the row of 13\.png"),
        ({12: '"blurry', 13: 'about 5"'}, "row 14, opens a quote that runs on to row 15"),
        ({12: '"blurry', 20: '"dark, but whole"'}, "row 14, opens a quote that runs on"),
        ({12: '"blurry', 13: "x" * 100_000, 14: "x" * 100_000}, "row 14, cannot be read.*opens a quote"),
    ],
    ids=["open", "first row", "after a long cell", "closed later", "closed next", "closed by a pair", "large table"],
)
def test_a_stray_quote_never_loses_rows(notes, message, delimiter):
    with pytest.raises(UsageError, match=message):
        read_notes(notes, delimiter)


def test_a_stray_quote_in_the_headings_never_loses_rows():
    with pytest.raises(UsageError, match="row 1, opens a quote that runs on to row 2"):
        read('file,label,"notes\n1.png,cat,about 5"\n2.png,dog,\né 3.png,cat,')


@pytest.mark.parametrize(("note", "delimiter"), [('"blurry', ","), ('"', "\t")])
def test_a_stray_quote_before_the_image_column_never_loses_its_own_row(note, delimiter):
    text = f'notes,file,label\n{note},1.png,cat\nabout 5",2.png,dog\n,é 3.png,cat'
    with pytest.raises(UsageError, match=r"row 2, opens a quote that runs on to row 3, so the row of 1\.png"):
        read(text.replace(",", delimiter))


def test_a_stray_quote_never_moves_another_cell_into_the_label_column():
    with pytest.raises(UsageError, match="row 2, opens a quote that takes in the cells after it"):
        read('file,notes,label,place\n1.png,"blurry,cat,"Leeds, UK"\n2.png,,dog,')


def test_a_label_after_a_cell_of_several_lines_is_not_taken_for_an_image():
    images = read('id,notes,file,label\n0,"two\nlines",2.png,1\n1,,é 3.png,2').train
    assert labelled(images) == {"2.png": "1", "é 3.png": "2"}


@pytest.mark.parametrize(
    "note",
    ['"one,\n\ntwo, ""three""\n" ', '"a copy of\n7.png"', '"compare\n7.png, which is sharper"', 'about 5"', '"a" b'],
)
def test_a_cell_may_have_several_lines_and_quotes_of_its_own(note):
    images = read_notes({3: note, 29: note})
    assert labelled(images) == {f"{number}.png": ["cat", "dog"][number % 2] for number in range(30)}


@pytest.mark.parametrize("depth", [1200, 200_000])
def test_a_deeply_nested_json_row_is_named(depth):
    text = '{"file": "1.png", "label": "cat"}\n{"file": "2.png", "label": ' + "[" * depth + "]" * depth + "}"
    with pytest.raises(UsageError, match="row 2, is nested too deeply"):
        read(text, "labels.jsonl")


@pytest.mark.parametrize("file", ["labels.csv", "labels.jsonl"])
def test_a_table_takes_under_400_bytes_a_row(file):
    """That is 2 million rows in 800 MB. The notes, which are never used, must cost nothing."""
    count = 5000
    write_image("one.png")
    Path("data/images/2024").mkdir(parents=True)
    rows = [
        {"file": f"images/2024/photo_{number:010d}.png", "label": f"class {number % 10}", "notes": "x" * 400}
        for number in range(count)
    ]
    for row in rows:
        os.link("one.png", f"data/{row['file']}")
    as_csv = ["file,label,notes", *(",".join(row.values()) for row in rows)]
    Path("data", file).write_text("\n".join(as_csv if file.endswith("csv") else map(json.dumps, rows)))
    tracemalloc.start()
    try:
        images = found("data").train
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(images) == count and peak / count < 400
