"""Named datasets, Hugging Face datasets, and tars."""

import gzip
import hashlib
import io
import json
import pickle
import socket
import struct
import tarfile
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import scipy.io
import torchvision
import yaml
from datasets.packaged_modules.parquet.parquet import Parquet
from PIL import Image
from processes import command
from toys import assert_same_run, found, labelled, write_images

from trainer import ImageClassifier, UsageError
from trainer.tasks.vision.images.decode import BadImageError


def png(shade, orientation=1):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.new("RGB", (6, 4), (shade,) * 3).save(file := io.BytesIO(), "png", exif=exif)
    return file.getvalue()


def content(images):
    """Each image's shade and class."""
    return [
        (image.getpixel((0, 0))[0], images.classes[label])
        for image, label in map(images.__getitem__, range(len(images)))
    ]


def tar(members, path=None, mode="w"):
    with tarfile.open(path, mode, file := None if path else io.BytesIO()) as archive:
        for name, value in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(value)
            archive.addfile(info, io.BytesIO(value))
    return file and file.getvalue()


def md5(path):
    return hashlib.md5(Path(path).read_bytes()).hexdigest()


@pytest.fixture
def server(monkeypatch):
    """Serves the test's folder. Gives its address, and the paths that were asked for."""
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            super().do_GET()

    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").resolve()))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=Path.cwd())) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}/", asked
        running.shutdown()


def write_idx():
    for split, count in ("train", 3), ("t10k", 2):
        pixels = struct.pack(">4I", 0x803, count, 2, 3) + np.arange(count * 6, dtype=np.uint8).tobytes()
        Path(f"{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(pixels))
        Path(f"{split}-labels-idx1-ubyte.gz").write_bytes(
            gzip.compress(struct.pack(">2I", 0x801, count) + b"\t\1\0"[:count])
        )


@pytest.mark.parametrize(
    ("name", "kind", "ninth"), [("mnist", "MNIST", "9"), ("fashion_mnist", "FashionMNIST", "Ankle boot")]
)
def test_the_mnists_are_downloaded_once(server, monkeypatch, name, kind, ninth):
    write_idx()
    kind = getattr(torchvision.datasets, kind)
    monkeypatch.setattr("trainer.tasks.vision.sources.builtin._DEBIAN_FASHION_MNIST", Path("absent"))
    monkeypatch.setattr(kind, "mirrors", [server[0]])
    monkeypatch.setattr(kind, "resources", [(file, md5(file)) for file, _ in kind.resources])
    found(name)
    server[1].clear()
    splits = found(name)
    assert (len(splits.train), len(splits.val), splits.val.classes[splits.val[0][1]]) == (3, 2, ninth)
    assert np.asarray(splits.train[1][0]).tolist() == [[6, 7, 8], [9, 10, 11]] and not server[1]


def test_debians_fashion_mnist_is_used_and_a_damaged_file_is_named(monkeypatch):
    write_idx()
    monkeypatch.setattr("trainer.tasks.vision.sources.builtin._DEBIAN_FASHION_MNIST", Path())
    assert len(found("fashion_mnist").train) == 3
    Path("train-images-idx3-ubyte.gz").write_bytes(b"nonsense")
    with pytest.raises(UsageError, match="IDX"):
        found("fashion_mnist")


@pytest.mark.parametrize(("name", "key"), [("cifar10", "labels"), ("cifar100", "fine_labels")])
def test_the_cifars_are_downloaded_and_read_from_their_planes(server, monkeypatch, name, key):
    kind = getattr(torchvision.datasets, name.upper())
    batch = pickle.dumps({"data": np.repeat(np.uint8([[10, 20, 30], [1, 2, 3]]), 1024, axis=1), key: [1, 0]})
    meta = pickle.dumps({kind.meta["key"]: ["plane", "car"]})
    files = {"batch": batch, kind.meta["filename"]: meta}
    tar({f"{kind.base_folder}/{file}": value for file, value in files.items()}, "cifar.tar.gz", "w:gz")
    listed = [["batch", hashlib.md5(batch).hexdigest()]]
    changes = {
        "url": server[0] + "cifar.tar.gz",
        "tgz_md5": md5("cifar.tar.gz"),
        "train_list": listed,
        "test_list": listed,
    }
    for attribute, value in (changes | {"meta": kind.meta | {"md5": hashlib.md5(meta).hexdigest()}}).items():
        monkeypatch.setattr(kind, attribute, value)
    train = found(name).train
    assert (train[0][0].getpixel((5, 9)), content(train)) == ((10, 20, 30), [(10, "car"), (1, "plane")])


def test_svhn_is_downloaded_and_its_label_10_is_zero(server, monkeypatch):
    scipy.io.savemat("a.mat", {"X": np.broadcast_to(np.uint8([7, 8]), (32, 32, 3, 2)), "y": [[10], [3]]})
    files = {split: [server[0] + "a.mat", f"{split}.mat", md5("a.mat")] for split in ("train", "test")}
    monkeypatch.setattr(torchvision.datasets.SVHN, "split_list", files)
    assert content(found("svhn").val) == [(7, "0"), (8, "3")]


def test_a_failed_download_says_where_to_put_the_files(server, monkeypatch):
    monkeypatch.setattr(torchvision.datasets.CIFAR10, "url", server[0] + "absent")
    with pytest.raises(UsageError, match=r"(?s)CIFAR10 could not be downloaded.*404.*cache/accel-trainer/downloads"):
        found("cifar10")


def test_a_named_dataset_brings_its_settings_and_flags_override_them():
    def resolved(*flags):
        assert command("train", "--data", "digits", "--model", "test_resnet", "--steps", 1, *flags).statuses == [0]
        config = yaml.safe_load(Path(flags[1], "config.yaml").read_text())
        return [config[name] for name in ("img_size", "in_chans", "mean", "hflip", "scale", "crop_padding")]

    assert resolved("--output", "digits") == [32, 1, [0.31], 0, [0.8, 1], None]
    flags = "--output b --img-size 16 --in-chans 3 --hflip 0.5 --crop-padding 1"
    assert resolved(*flags.split()) == [16, 3, [0.31], 0.5, None, 1]


def test_a_folder_wins_over_a_dataset_of_its_name():
    write_images("digits")
    assert ImageClassifier(ImageClassifier.Config(data="digits")).classes == ["blue", "green", "red"]


@pytest.fixture
def no_network(monkeypatch):
    """With the libraries' offline switches off, so that they would call home if they could."""
    attempts = []

    def refuse(*address, **options):
        attempts.append(address)
        raise OSError("no network in this test")

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    yield
    assert not attempts


def photos(labels=(1, 0), kind=None, **more):
    columns = {"photo": [{"bytes": png(n, orientation=6), "path": None} for n in range(len(labels))], "y": labels}
    kinds = {"photo": datasets.Image(), "y": kind or datasets.ClassLabel(names=["zebra", "ant"])}
    dataset = datasets.Dataset.from_dict(columns, datasets.Features(kinds))
    for name, values in more.items():
        dataset = dataset.add_column(name, values)
    return dataset


@pytest.mark.parametrize("form", ["saved", "parquet"])
def test_a_local_dataset_is_read_by_its_column_types_with_no_network(no_network, form):
    splits = datasets.DatasetDict(train=photos(), validation=photos([0]), test=photos([-1, -1]))
    if form == "saved":
        splits.save_to_disk("data")
    else:
        for name, split in splits.items():
            split.to_parquet(f"data/data/{name}-00000-of-00001.parquet")
    result = found("data")
    assert (content(result.train), content(result.val)) == ([(0, "ant"), (1, "zebra")], [(0, "zebra")])
    assert result.train.classes == ["zebra", "ant"] and result.train[0][0].size == (4, 6)
    assert result.test is None and "test split" in result.notes[0]
    assert content(pickle.loads(pickle.dumps(result.train))) == content(result.train)


def test_plain_parquet_is_read_and_flags_choose_among_columns(no_network):
    table = {"jpg": [png(1), png(2)], "mask": [png(3), png(4)], "age": [10, 2], "kind": ["a", "b"]}
    pyarrow.parquet.write_table(pa.table(table), "a.parquet")
    with pytest.raises(UsageError, match=r"--image-column: .* has jpg, mask"):
        found("a.parquet")
    with pytest.raises(UsageError, match=r"--label-column: .* has age, kind"):
        found("a.parquet", image_column="mask")
    train = found("a.parquet", image_column="mask", label_column="age").train
    assert (content(train), train.classes) == ([(3, "10"), (4, "2")], ["2", "10"])


@pytest.mark.parametrize(
    ("labels", "kind", "message"),
    [([[0, 1]], datasets.List(datasets.ClassLabel(2)), "several labels"), ([0, -1], None, r"train\[1\] has no label")],
)
def test_a_dataset_without_one_label_each_is_refused(labels, kind, message):
    photos(labels, kind).save_to_disk("data")
    with pytest.raises(UsageError, match=message):
        found("data")


def test_a_hub_name_is_read_from_the_librarys_cache_and_an_unknown_one_is_named():
    photos([0, 1] * 6).to_parquet("train.parquet")
    Parquet(data_files="train.parquet", dataset_name="pets", hash="0" * 40).download_and_prepare()
    Path(datasets.config.HF_DATASETS_CACHE, "pets").rename(Path(datasets.config.HF_DATASETS_CACHE, "someone___pets"))
    [subset] = Path(datasets.config.HF_DATASETS_CACHE, "someone___pets").glob("default-*")
    subset.rename(subset.with_name("default"))
    flags = "--model toys:Stateful --img-size 8 --batch-size 4 --steps 2 --workers 1 --output run"
    ended = command("train", "--data", "someone/pets", *flags.split(), ranks=2)
    assert ended.statuses == [0, 0], ended.err
    assert json.loads(command("eval", "run", "--model", "toys:Stateful", "--json").out)["samples"] == 2
    with pytest.raises(UsageError, match="not a folder here, and cannot be downloaded from the Hugging Face hub"):
        found("someone/else")


def test_imagenets_tars_are_read_in_place_with_the_devkit():
    Path("data").mkdir()
    inner = {f"n0000000{n}.tar": tar({f"n0000000{n}_{k}.JPEG": png(10 * n + k) for k in (2, 1)}) for n in (2, 1)}
    tar(inner, "data/ILSVRC2012_img_train.tar")
    tar({f"ILSVRC2012_val_0000000{n}.JPEG": png(n) for n in (2, 1)}, "data/ILSVRC2012_img_val.tar")
    with pytest.raises(UsageError, match="ILSVRC2012_devkit_t12"):
        found("data")
    synsets = np.array([(1, "n00000002"), (2, "n00000001")], [("ILSVRC2012_ID", "O"), ("WNID", "O")])
    scipy.io.savemat(meta := io.BytesIO(), {"synsets": synsets})
    kit = {"kit/data/meta.mat": meta.getvalue(), "kit/data/ILSVRC2012_validation_ground_truth.txt": b"1\n2\n"}
    tar(kit, "data/ILSVRC2012_devkit_t12.tar.gz", "w:gz")
    splits = found("data")
    assert content(splits.train) == [(11, "n00000001"), (12, "n00000001"), (21, "n00000002"), (22, "n00000002")]
    assert content(splits.val) == [(2, "n00000001"), (1, "n00000002")]


def test_webdataset_shards_are_read_by_cls_or_json():
    Path("data").mkdir()
    tar({"a.png": png(1), "a.cls": b"10", "b.cls": b"2\n", "b.png": png(2)}, "data/x-train-0000.tar")
    tar({"a.png": png(3), "a.cls": b"2"}, "data/x-train-0001.tar")
    tar({"a.image.png": png(4), "a.json": b'{"label": 0}'}, "data/x-validation-0000.tar")
    splits = found("data")
    assert (content(splits.train), content(splits.val)) == ([(3, "2"), (2, "2"), (1, "10")], [(4, "0")])
    tar({"a.png": png(1), "a.cls": b"1", "b.png": png(2)}, "data/x-train-0002.tar")
    with pytest.raises(UsageError, match=r"0002\.tar/b\.png has no label"):
        found("data")


def test_a_tar_of_class_folders_is_read_as_they_are():
    write_images("pets/train", each=2)
    write_images("pets/val", ["red"], each=1)
    with tarfile.open("pets.tar", "w") as archive:
        archive.add("pets")
    for ours, theirs in zip(found("pets.tar").named().values(), found("pets").named().values(), strict=True):
        assert (content(ours), labelled(ours)) == (content(theirs), labelled(theirs))


def test_a_compressed_or_cut_tar_is_refused():
    tar({"a/a.png": png(1) + bytes(9000)}, "a.tar.gz", "w:gz")
    with pytest.raises(UsageError, match="Decompress it"):
        found("a.tar.gz")
    Path("a.tar").write_bytes(gzip.decompress(Path("a.tar.gz").read_bytes())[:2000])
    with pytest.raises(UsageError, match=r"a\.tar cannot be read"):
        found("a.tar")


def test_a_tar_that_is_cut_between_members_is_refused():
    Path("a.tar").write_bytes(tar({"a/a.png": png(1), "b/b.png": png(2)})[:1024])
    with pytest.raises(UsageError, match="cut short"):
        found("a.tar")


def test_a_tars_own_splits_win_over_its_name_and_hard_links_are_read():
    write_images("pets/train", each=1)
    write_images("pets/val", ["red"], each=1)
    Path("pets/train/red/again.png").hardlink_to("pets/train/red/0.png")
    Path("pets/notes.csv").write_text("a,b")
    with tarfile.open("training_data.tar", "w") as archive:
        archive.add("pets")
    splits = found("training_data.tar")
    assert (content(splits.train), len(splits.val)) == (content(found("pets").train), 1)
    assert "notes.csv is not read inside its tar" in splits.notes[-1]


def test_shards_are_found_beside_a_stray_picture_and_none_joins_train_by_default():
    write_images("data", ["assets"], each=1)
    tar({"a.png": png(1), "a.cls": b"1", "a.json": b'{"label": "other"}'}, "data/train-0.tar")
    tar({"a.png": png(2), "a.cls": b"1"}, "data/eval-0.tar")
    assert [content(split) for split in found("data").named().values()] == [[(1, "1")], [(2, "1")]]
    Path("data/eval-0.tar").rename("data/holdout-0.tar")
    with pytest.raises(UsageError, match=r"holdout-0\.tar names no split"):
        found("data")


def test_a_split_column_is_honoured_and_subsets_are_not_joined():
    photos([1, 0, 1, -1], split=["train", "val", "train", "test"]).to_parquet("data/a/all.parquet")
    splits = found("data")
    assert [content(split) for split in splits.named().values()] == [[(0, "ant"), (2, "ant")], [(1, "zebra")]]
    assert any('labels "y" of the images "photo"' in note for note in splits.notes)
    photos().to_parquet("data/b/all.parquet")
    with pytest.raises(UsageError, match="several datasets: a, b"):
        found("data")


def write_zip(path, members):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, value in members.items():
            archive.writestr(name, value)


def write_parquet_of_paths(paths):
    cells = pa.array([{"bytes": None, "path": path} for path in paths], datasets.Image().pa_type)
    pyarrow.parquet.write_table(pa.table({"image": cells, "label": ["a"] * len(paths)}), "paths.parquet")


def test_a_hub_dataset_stored_as_zips_is_read_as_the_library_reads_it_also_by_workers(monkeypatch):
    table = "\n".join(json.dumps({"file_name": f"images/é {n}.png", "label": ["cat", "dog"][n % 2]}) for n in range(40))
    write_zip("pets/train.zip", {"metadata.jsonl": table} | {f"images/é {n}.png": png(n) for n in range(40)})
    downloaded = datasets.load_dataset("imagefolder", data_files=str(Path("pets/train.zip").resolve()))
    assert downloaded["train"].data["image"][0].as_py()["path"].startswith("zip://")
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: downloaded)
    expected = [(row["image"].getpixel((0, 0))[0], row["label"]) for row in downloaded["train"]]
    assert content(found("someone/pets").train) == expected and len(expected) == 40
    settings = {"data": "someone/pets", "model": "toys:Stateful", "img_size": 8, "batch_size": 6, "steps": 6}
    for workers in 0, 2:
        ImageClassifier(ImageClassifier.Config(**settings, workers=workers, output=f"on_{workers}", report=False)).fit()
    assert_same_run("on_0", "on_2")


def test_every_form_of_path_that_the_library_resolves_is_read():
    here = Path.cwd()
    Path("plain.png").write_bytes(png(1))
    Path("packed.png.gz").write_bytes(gzip.compress(png(2)))
    tar({"in/a.png": png(3)}, "a.tar")
    write_zip("inner.zip", {"a.png": png(4)})
    write_zip("outer.zip", {"inner.zip": Path("inner.zip").read_bytes()})
    shades = {
        "plain.png": 1,
        f"gzip://packed.png::{here}/packed.png.gz": 2,
        f"tar://in/a.png::{here}/a.tar": 3,
        "zip://a.png::inner.zip": 4,
        f"zip://a.png::zip://inner.zip::{here}/outer.zip": 4,
    }
    for path, shade in shades.items():
        assert datasets.Image().decode_example({"bytes": None, "path": path}).getpixel((0, 0))[0] == shade
    write_parquet_of_paths(shades)
    assert [shade for shade, _ in content(found("paths.parquet").train)] == list(shades.values())


@pytest.mark.parametrize(
    ("path", "error", "message"),
    [
        ("zip://b.png::a.zip", BadImageError, r"no file zip://b\.png::a\.zip"),
        ("zip://a.png::absent.zip", BadImageError, r"no file zip://a\.png::absent\.zip"),
        ("zip://a.png::cut.zip", BadImageError, r"cut\.zip is damaged"),
        ("unheard-of://a.png", UsageError, "cannot be fetched"),
    ],
)
def test_an_image_that_its_path_does_not_give_is_named(path, error, message):
    write_zip("a.zip", {"a.png": png(1)})
    Path("cut.zip").write_bytes(Path("a.zip").read_bytes()[:50])
    write_parquet_of_paths([path])
    with pytest.raises(UsageError, match=message) as raised:
        found("paths.parquet").train[0]
    assert raised.type is error  # Only a bad image may be skipped.


def test_deeply_nested_json_in_a_shard_or_a_saved_dataset_is_named():
    nested = b"[" * 200_000 + b"]" * 200_000
    tar({"a.png": png(1), "a.json": nested}, "a.tar")
    with pytest.raises(UsageError, match=r"a\.tar/a\.json is nested too deeply"):
        found("a.tar")
    photos().save_to_disk("data")
    Path("data/state.json").write_bytes(nested)
    with pytest.raises(UsageError, match="data is nested too deeply"):
        found("data")
