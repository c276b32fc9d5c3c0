"""Finding and reading images, and the loader's failures."""

import gzip
import multiprocessing
import resource
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from processes import command, start
from toys import fit, points, write_images

from trainer import UsageError
from trainer.data.decode import read_image
from trainer.data.sources import training_splits


def splits(data, val_fraction):
    found = training_splits(data, val_fraction)
    return found.train, found.val, found.notes


def names(images):
    return {images.sample_name(index) for index in range(len(images))}


@pytest.mark.parametrize("split", ["val", "Valid", "VALIDATION", "test"])
def test_the_validation_split_is_found_and_takes_trains_numbering(split):
    write_images("data/Train", ["1", "10", "2"], each=2)
    write_images(f"data/{split}", ["10", "2"], each=1)
    train, val, notes = splits("data", 0.1)
    assert (train.classes, len(train), val.labels.tolist(), notes) == (["1", "2", "10"], 6, [1, 2], [])


def test_a_validation_class_that_train_lacks_is_named():
    write_images("data/train", ["cat", "dog"], each=2)
    write_images("data/val", ["cat", "wolf"], each=1)
    with pytest.raises(UsageError, match=r'val has a class "wolf" that .*train lacks'):
        splits("data", 0.1)


def test_unsplit_data_gets_a_fixed_stratified_hold_out():
    write_images("data", ["bus", "train"], each=20)  # Here "train" is a vehicle.
    write_images("data", ["van"], each=2)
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


@pytest.mark.parametrize(
    ("image", "file", "colour"),
    [
        (Image.new("I;16", (4, 4), 32768), "a.png", (128, 128, 128)),
        (Image.new("RGBA", (4, 4), (9, 9, 9, 0)), "a.png", (255, 255, 255)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "a.jpg", (255, 0, 0)),
        (Image.new("RGB", (1, 4), (0, 0, 255)).quantize(), "a.gif", (0, 0, 255)),
    ],
)
def test_an_image_is_read_as_a_viewer_shows_it(image, file, colour):
    image.save(file)
    assert read_image(Path(file)).convert("RGB").getpixel((0, 0)) == pytest.approx(colour, abs=2)


def test_exif_orientation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (8, 4)).save("a.jpg", exif=exif)
    assert read_image(Path("a.jpg")).size == (4, 8)


@pytest.mark.parametrize(("ranks", "workers"), [(1, 0), (3, 1)])
def test_a_broken_file_stops_every_rank_and_is_named_once(ranks, workers):
    write_images("data", each=4)
    Path("data/red/3.png").write_bytes(Path("data/red/3.png").read_bytes()[:200])
    flags = "--data data --val-fraction 0 --model toys:Stateful --img-size 12 --batch-size 12 --output run"
    ended = command("train", *flags.split(), "--workers", workers, ranks=ranks)
    assert 2 in ended.statuses and 0 not in ended.statuses
    assert ended.err.count("red/3.png cannot be read") == 1 and "Traceback" not in ended.err


def train_with_little_shared_memory(stacked):
    # A file-size limit fails the same call that a full /dev/shm does.
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    data = torch.utils.data.TensorDataset(torch.zeros(24, 50_000), torch.zeros(24, dtype=torch.long))
    fit(train_data=list(data) if stacked else data, workers=1)


@pytest.mark.parametrize("stacked", [True, False])
def test_too_little_shared_memory_names_dev_shm_and_workers(stacked):
    last_line = start(1, train_with_little_shared_memory, stacked).err.strip().splitlines()[-1]
    assert "UsageError" in last_line and "/dev/shm" in last_line and "--workers" in last_line


def train_unpicklable():
    multiprocessing.set_start_method("spawn", force=True)
    data = points()
    data.transform = lambda sample: sample
    fit(train_data=data, workers=1)


def test_a_dataset_that_spawned_workers_cannot_be_sent_names_workers_0():
    assert any("UsageError" in line and "workers=0" in line for line in start(1, train_unpicklable).err.splitlines())


def test_fashion_mnist_is_read_from_its_idx_files(monkeypatch):
    for split, count in ("train", 3), ("t10k", 2):
        pixels = np.arange(count * 6, dtype=np.uint8).tobytes()
        Path(f"{split}-images-idx3-ubyte.gz").write_bytes(
            gzip.compress(struct.pack(">4I", 0x803, count, 2, 3) + pixels)
        )
        Path(f"{split}-labels-idx1-ubyte.gz").write_bytes(
            gzip.compress(struct.pack(">2I", 0x801, count) + b"\t\1\0"[:count])
        )
    monkeypatch.setattr("trainer.data.builtin._DEBIAN_FASHION_MNIST", Path())
    train, val, _ = splits("fashion_mnist", 0.1)
    assert (len(train), len(val), train.classes[val[0][1]]) == (3, 2, "Ankle boot")
    assert np.asarray(train[1][0]).tolist() == [[6, 7, 8], [9, 10, 11]]
    Path("train-images-idx3-ubyte.gz").write_bytes(b"nonsense")
    with pytest.raises(UsageError, match="IDX"):
        splits("fashion_mnist", 0.1)
