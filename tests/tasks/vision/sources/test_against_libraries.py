"""Data drawn from a seed gives the samples and labels that its format's own library reads, or is refused."""

import csv
import io
import json
import random
import tarfile
from collections import Counter
from contextlib import closing
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import webdataset
from PIL import Image
from toys import found

from trainer import UsageError
from trainer.data.loader import Loader
from trainer.data.order import whole_pass
from trainer.tasks.vision.images.decode import EXTENSIONS, can_read_heic

NAMES = ["cat", "dog", "red fox", "émeu"]


def picture(shade):
    """Its shade tells it from every other. Images are decoded by their content, so any extension will do."""
    Image.new("L", (4, 4), shade).save(file := io.BytesIO(), "png")
    return file.getvalue()


def shade_of(image):
    return (Image.open(io.BytesIO(image)) if isinstance(image, bytes) else image).convert("L").getpixel((0, 0))


def one_pass(images):
    """Through a loader, which fetches the shards of data that is streamed."""
    with closing(Loader(images, torch.device("cpu"), workers=0, collate_fn=list)) as loader:
        jobs = whole_pass(len(images), 64, seed=0, ranks=1, rank=0)
        return [sample for loaded in loader.load(jobs) for sample in loaded.batch]


def samples(data, **settings):
    """How often each (split, shade, label) is read. A label is a class, a set of tags, a number or None."""

    def label_of(images, label):
        match settings.get("target", "class"):
            case "class":
                return images.classes[label]
            case "multilabel":
                return frozenset(images.classes[place] for place in np.flatnonzero(label == 1))
            case "regression":
                return float(label[0])

    return Counter(
        (split, shade_of(image), label_of(images, label))
        for split, images in found(str(data), **settings).named().items()
        for image, label in one_pass(images)
    )


def local_and_streamed(folder, **settings):
    local = samples(folder, **settings)
    assert samples(Path(folder).resolve().as_uri(), **settings) == local
    return local


# ---- Tars ----

TAR_TARGETS = {"class": None, "multilabel": "tags", "regression": "age", "none": None}


def write_tar(path, members):
    Path(path).parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))


def sample_files(rng, key, shade):
    record = {"tags": rng.sample(NAMES, rng.randint(1, 3)), "age": rng.randrange(200) / 2}
    files = [(key + rng.choice([".png", ".JPG", ".jpe", ".rgb.png"]), picture(shade))]
    if rng.random() < 0.5:
        record["label"] = rng.randrange(4)
    if "label" not in record or rng.random() < 0.3:
        files.append((key + rng.choice([".cls", ".CLS"]), b"%d" % rng.randrange(4) + rng.choice([b"", b"\n"])))
    files += [(f"{key}.json", json.dumps(record).encode()), (f"{key}.txt", b"a caption")][: rng.randint(1, 2)]
    return rng.sample(files, len(files))


def random_shards(rng):
    """Each shard's samples as lists of files. Keys come again, but not at once."""
    shards, shades = {}, iter(range(256))
    for name in "train-0.tar", "train-1.tar", "val-0.tar":
        keys = [None]
        for _ in range(rng.randint(3, 12)):
            keys.append(rng.choice([key for key in ("0", "1", "a b", "v1.0/0", "é/1") if key != keys[-1]]))
        shards[name] = [sample_files(rng, key, next(shades)) for key in keys[1:]]
    return shards


def write_shards(shards):
    for name, shard in shards.items():
        write_tar(f"data/{name}", [file for sample in shard for file in sample])


def by_webdataset(target):
    expected = Counter()
    for path in Path("data").glob("*.tar"):
        with path.open("rb") as stream:
            files = webdataset.tariterators.tar_file_expander([{"url": str(path), "stream": stream}])
            for sample in webdataset.tariterators.group_by_keys(files):
                (image,) = (content for field, content in sample.items() if field.endswith(("png", "jpg", "jpe")))
                record = json.loads(sample["json"])
                label = str(int(sample.get("cls", record.get("label"))))
                labels = {"class": label, "multilabel": frozenset(record["tags"]), "regression": record["age"]}
                expected[path.name.partition("-")[0], shade_of(image), labels.get(target)] += 1
    return expected


@pytest.mark.parametrize("target", TAR_TARGETS)
@pytest.mark.parametrize("seed", range(5))
def test_tars_give_the_samples_of_webdataset(seed, target):
    write_shards(random_shards(random.Random(seed)))
    assert local_and_streamed("data", target=target, label_column=TAR_TARGETS[target]) == by_webdataset(target)


@pytest.mark.parametrize("target", TAR_TARGETS)
@pytest.mark.parametrize("fault", ["a mask", "a neighbour with the same key"])
@pytest.mark.parametrize("seed", range(2))
def test_two_images_under_one_key_are_refused(seed, fault, target):
    shards = random_shards(rng := random.Random(seed))
    sample = rng.choice(rng.choice(list(shards.values())))
    key = webdataset.tariterators.base_plus_ext(sample[0][0])[0]
    sample += [(f"{key}.mask.png", picture(255))] if fault == "a mask" else sample_files(rng, key, 255)
    write_shards(shards)
    for data in "data", Path("data").resolve().as_uri():
        with pytest.raises(UsageError, match=f'under the one key "{key}"'):
            found(data, target=target, label_column=TAR_TARGETS[target])


def test_a_flag_chooses_among_a_samples_images_and_labels():
    files = {"jpg": picture(1), "mask.png": picture(2), "coarse.cls": b"3", "fine.cls": b"4"}
    write_tar("a.tar", [(f"a.{ending}", content) for ending, content in files.items()])
    assert samples("a.tar", image_column="jpg", label_column="fine.cls") == {("train", 1, "4"): 1}
    with pytest.raises(UsageError, match=r"a\.coarse\.cls and a\.fine\.cls under one key, with different labels"):
        samples("a.tar", image_column="jpg")


@pytest.mark.parametrize("target", TAR_TARGETS)
def test_the_files_of_a_key_that_is_there_once_may_lie_apart(target):
    rng = random.Random(0)
    files = [file for number in range(8) for file in sample_files(rng, str(number), number)]
    write_tar("data/train-0.tar", files)
    write_tar("apart.tar", rng.sample(files, len(files)))
    assert samples("apart.tar", target=target, label_column=TAR_TARGETS[target]) == by_webdataset(target)


@pytest.mark.parametrize("target", ["class", "none"])
def test_plain_files_may_have_dots_in_their_names_and_one_that_is_stored_twice_counts_once(target):
    files = [(f"{name}/{name}.{n}.jpg", picture(10 * at + n)) for at, name in enumerate(NAMES) for n in range(3)]
    write_tar("a.tar", [*files, *files[:4], ("cat/scan.jp2", b"")])
    expected = {
        ("train", 10 * at + n, name if target == "class" else None): 1
        for at, name in enumerate(NAMES)
        for n in range(3)
    }
    assert samples("a.tar", target=target) == expected
    assert "not read: 1 .jp2" in found("a.tar", target=target).notes[0]


def test_samples_with_one_key_have_their_own_names_and_groups():
    records = [{"label": n % 2, "patient": f"p{n}"} for n in range(4)]
    pairs = [[(f"{n % 2}.png", picture(n)), (f"{n % 2}.json", json.dumps(records[n]).encode())] for n in range(4)]
    write_tar("a.tar", [file for pair in pairs for file in pair])
    images = found("a.tar", group_column="patient").train
    assert [Path(images.sample_name(at)).name for at in range(4)] == ["0.png", "0.png#2", "1.png", "1.png#2"]
    assert len(set(images.groups)) == 4


def test_a_sample_that_would_be_lost_is_refused():
    write_tar("a.tar", [("a.png", picture(1)), ("a.cls", b"1")])
    write_tar("b.tar", [("a.png", picture(1)), ("a.cls", b"1"), ("b.npy", b""), ("b.cls", b"0")])
    with pytest.raises(UsageError, match=r"b\.tar/b has a label, but no image .* npy, cls"):
        found("b.tar")
    Path("joined.tar").write_bytes(2 * Path("a.tar").read_bytes())
    with pytest.raises(UsageError, match="another tar follows its end"):
        found("joined.tar")


# ---- Parquet files and saved datasets ----


def random_part(rng, shades, names, target):
    """One file's rows, with its own list of names in its own order."""
    label = datasets.ClassLabel(names=rng.sample(names, len(names)))
    count = rng.randint(2, 6)
    columns = {"image": [{"bytes": picture(next(shades)), "path": None} for _ in range(count)]}
    if target == "class":
        columns["y"] = [rng.choice(names) for _ in range(count)]
    else:
        columns["y"] = [rng.sample(names, rng.randint(1, len(names))) for _ in range(count)]
    feature = label if target == "class" else datasets.List(label)
    if rng.random() < 0.2:
        feature = datasets.Value("string") if target == "class" else datasets.List(datasets.Value("string"))
    return datasets.Dataset.from_dict(columns, datasets.Features(image=datasets.Image(), y=feature))


def by_datasets(split, dataset, column="y"):
    label = getattr(dataset.features[column], "feature", dataset.features[column])
    name = label.int2str if isinstance(label, datasets.ClassLabel) else str
    return Counter(
        (split, shade_of(row["image"]), frozenset(map(name, y)) if isinstance(y := row[column], list) else name(y))
        for row in dataset
    )


@pytest.mark.parametrize("target", ["class", "multilabel"])
@pytest.mark.parametrize("seed", range(5))
def test_parquet_files_give_what_datasets_reads_from_each_alone(seed, target):
    rng, shades, expected = random.Random(seed), iter(range(256)), Counter()
    for file in "train-0", "train-1", "train-2", "val-0", "val-1":
        path = f"data/{file}.parquet"
        random_part(rng, shades, rng.sample(NAMES, rng.randint(2, 4)), target).to_parquet(path)
        expected += by_datasets(file.partition("-")[0], datasets.Dataset(pq.read_table(path)))
    assert local_and_streamed("data", target=target, label_column="y") == expected


@pytest.mark.parametrize("target", ["class", "multilabel"])
@pytest.mark.parametrize("seed", range(3))
def test_a_saved_dataset_gives_what_datasets_loads(seed, target):
    rng, shades = random.Random(seed), iter(range(256))
    splits = {split: random_part(rng, shades, NAMES, target).shuffle(seed) for split in ("train", "val", "test")}
    datasets.DatasetDict(splits).save_to_disk("data", num_shards=dict.fromkeys(splits, 2))
    expected = sum((by_datasets(*split) for split in datasets.load_from_disk("data").items()), Counter())
    assert samples("data", target=target, label_column="y") == expected


def write_part(file, shades, **columns):
    """Each column is its cells, or its cells and their ClassLabel's names."""
    cells = {name: column[0] if isinstance(column, tuple) else column for name, column in columns.items()}
    part = datasets.Dataset(pa.table({"image": [picture(shade) for shade in shades], **cells}))
    for name, column in columns.items():
        part = part.cast_column(name, datasets.ClassLabel(names=column[1])) if isinstance(column, tuple) else part
    part.to_parquet(f"data/{file}.parquet")


def test_a_label_of_two_names_is_present_for_the_same_name_in_every_file():
    write_part("train-0", [1], y=([0], ["ill"]))
    write_part("train-1", [2, 3], y=([0, 1], ["well", "ill"]))
    write_part("val-0", [4, 5], y=([0, 1], ["ill", "well"]))
    read = local_and_streamed("data", target="multilabel", label_column="y")
    assert sorted(shade for _, shade, tags in read if tags) == [1, 3, 4]


def test_numbers_with_no_names_take_the_only_list_and_are_refused_beside_two():
    write_part("train-0", [1], y=[1])
    write_part("train-1", [2], y=([0], ["cat", "dog"]))
    assert local_and_streamed("data") == {("train", 1, "dog"): 1, ("train", 2, "cat"): 1}
    write_part("train-2", [3], y=([0], ["dog", "cat"]))
    with pytest.raises(UsageError, match=r"train-0\.parquet has numbers with no names"):
        found("data")


def test_a_file_that_lacks_a_column_of_labels_is_refused():
    write_part("train-0", [1], a=[1], b=[1])
    write_part("train-1", [2], a=[0])
    for data in "data", Path("data").resolve().as_uri():
        with pytest.raises(UsageError, match=r'train-1\.parquet lacks the column "b"'):
            found(data, target="multilabel", label_column=["a", "b"])


@pytest.mark.parametrize("split", [["Train", "Test"], ["training", "testing"], ([1, 0], ["test", "train"])], ids=str)
def test_a_column_of_splits_in_any_form_keeps_the_test_rows_out_of_training(split):
    write_part("all", [1, 2], label=["a", "a"], split=split)
    assert local_and_streamed("data") == {("train", 1, "a"): 1, ("val", 2, "a"): 1}


# ---- Image folders ----


def write_metadata(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".jsonl":
        path.write_text("\n".join(map(json.dumps, rows)))
    else:
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])


@pytest.mark.parametrize("place", ["nowhere", "beside the class folders", "in each class folder"])
@pytest.mark.parametrize("seed", range(6))
def test_an_image_folder_gives_the_samples_of_datasets_or_is_refused(seed, place):
    rng, shades = random.Random(seed), iter(range(256))
    kind, has_splits = ["csv", "jsonl", "parquet"][seed % 3], seed < 3
    are_corrected = seed % 2 == (place == "in each class folder")
    for top in ["data/train", "data/validation"] if has_splits else ["data"]:
        tables = {}
        for name in NAMES:
            Path(top, name).mkdir(parents=True)
            folder = Path(top, name) if place == "in each class folder" else Path(top)
            for stem in rng.sample(["1", "2", "a b", "c.d", "é,f"], 3):
                image = Path(top, name, stem + rng.choice([".png", ".JPG", ".jpe", ".apng", ".pnm"]))
                image.write_bytes(picture(next(shades)))
                row = {
                    "file_name": str(image.relative_to(folder)),
                    "label": rng.choice(NAMES) if are_corrected else name,
                }
                tables.setdefault(folder / f"metadata.{kind}", []).append(row)
        for path, rows in tables.items() if place != "nowhere" else ():
            write_metadata(path, rows)
    loaded = datasets.load_dataset("imagefolder", data_dir=str(Path("data").resolve()))
    expected = sum((by_datasets(split.removesuffix("idation"), loaded[split], "label") for split in loaded), Counter())
    assert expected.total() == next(shades)
    try:
        assert samples("data") == expected
    except UsageError as refusal:
        assert are_corrected and "but it lies in the class" in str(refusal)


def test_every_extension_that_pillow_has_for_our_formats_is_read():
    can_read_heic()
    registered = Image.registered_extensions()
    formats = {"JPEG", "MPO", "PNG", "WEBP", "AVIF", "BMP", "DIB", "TIFF", "GIF", "PPM", "HEIF"}
    assert {extension for extension, kind in registered.items() if kind in formats} <= EXTENSIONS
    files = [(f"cat/{shade}{extension}", picture(shade)) for shade, extension in enumerate(sorted(EXTENSIONS))]
    files = files if can_read_heic() else [file for file in files if not file[0].partition(".")[2].startswith("h")]
    Path("data/cat").mkdir(parents=True)
    for name, content in files:
        Path("data", name).write_bytes(content)
    write_tar("a.tar", files)
    expected = Counter(("train", shade_of(content), "cat") for _, content in files)
    assert samples("data") == samples("a.tar") == expected
    Path("data/labels.txt").write_text("\n".join(f"{name} cat" for name, _ in files))
    assert samples("data/labels.txt") == expected
