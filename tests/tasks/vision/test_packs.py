"""Making, reading and staging packs."""

import json
import os
import re
import resource
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from processes import ROOT, command, start
from safetensors.numpy import load_file
from sklearn.datasets import load_sample_image
from torchvision.transforms import InterpolationMode, Resize
from toys import assert_same_run, found, labelled, read_metrics, write_images

from trainer import UsageError, cli
from trainer.tasks.vision.sources.arrays import ArrayWriter

TRAIN = "--model toys:Stateful --img-size 16 --batch-size 8 --steps 6"


def pack(*arguments):
    ended = command("pack", *arguments)
    assert ended.statuses == [0], ended.err
    return ended.out


def write_photos():
    photo, exif = Image.fromarray(load_sample_image("china.jpg")), Image.Exif()
    exif[0x0112] = 6
    for folder in "train/a", "train/b", "train/empty", "val/b":
        Path("data", folder).mkdir(parents=True)
    photo.save("data/train/a/turned.jpg", exif=exif)
    photo.convert("L").save("data/train/a/grey.png")
    photo.resize((90, 70)).save("data/train/b/small.png")
    photo.save("data/val/b/plain.jpg")


@pytest.mark.parametrize(("kind", "error"), [("raw", 0), ("jpeg", 5)])
def test_a_pack_holds_the_upright_images_resized_but_never_enlarged(kind, error):
    write_photos()
    said = pack("data", "pack", "--format", kind)
    source, packed = found("data").named(), found("pack").named()
    assert packed.keys() == source.keys() and packed["train"].classes == ["a", "b", "empty"]
    for split, images in packed.items():
        assert labelled(images) == labelled(source[split])
        for index in range(len(images)):
            original = source[split][index][0].convert("RGB")
            expected = np.asarray(Resize(min(256, *original.size), InterpolationMode.BICUBIC)(original), int)
            for pixels in images.store.pixels(index, 3), np.asarray(images[index][0].convert("RGB")):
                assert pixels.shape == expected.shape and np.abs(pixels - expected).mean() <= error
    estimate, written = (float(size) for size in re.findall(r"([\d.]+) kB", said))
    assert estimate == pytest.approx(written, abs=10) and said.index("about") < said.index("100%")


def test_the_safetensors_library_reads_a_pack_and_workers_do_not_change_it():
    write_images("data", each=50)
    pack("data", "one", "--workers", 0)
    pack("data", "two", "--workers", 2)
    assert all(file.read_bytes() == Path("two", file.name).read_bytes() for file in Path("one").iterdir())
    arrays = load_file("one/train.safetensors")
    first, last = arrays["image_offsets"][50:52]
    assert np.array_equal(arrays["images"][first:last].reshape(arrays["shapes"][50]), Image.open("data/green/0.png"))
    assert arrays["labels"][50] == 1 and arrays["names"].tobytes().startswith(b"blue/0.pngblue/1.png")


def test_a_raw_pack_of_small_images_gives_the_folders_own_run_and_hold_out():
    pack(write_images("data"), "pack")
    for data in "data", "pack":
        assert command("train", *TRAIN.split(), "--data", data, "--output", f"on_{data}").statuses == [0]
    assert_same_run("on_data", "on_pack")
    ended = command("eval", "on_pack", "--data", "data", "--model", "toys:Stateful", "--json")
    assert json.loads(ended.out)["samples"] == read_metrics("on_pack")[-1]["val/samples"] == 3


def test_a_pack_of_a_named_dataset_keeps_its_usual_settings():
    pack("digits", "pack")
    assert found("pack").defaults == found("digits").defaults and np.array_equal(
        found("pack").train[5][0], found("digits").train[5][0]
    )


def test_a_bad_image_leaves_no_pack_unless_it_is_to_be_left_out():
    write_images("data")
    Path("data/red/3.png").write_bytes(b"")
    ended = command("pack", "data", "out/pack")
    assert ended.statuses == [2] and "red/3.png cannot be read" in ended.err and not any(Path("out").glob("*/"))
    assert "left out" in pack("data", "out/pack", "--skip-bad-images")
    assert len(found("out/pack").train) == 35 and "red/3.png" in Path("out/pack/pack.json").read_text()


def pack_until(fault):
    if fault == "full disk":
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    else:
        ArrayWriter.add = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    cli.main(["pack", "data", "out/pack", "--workers", "0"])


@pytest.mark.parametrize(("fault", "status"), [("full disk", 2), ("kill", -9)])
def test_a_pack_is_whole_or_absent_and_the_next_try_cleans_up(fault, status):
    write_images("data")
    assert start(1, pack_until, fault).statuses == [status] and not Path("out/pack").exists()
    pack("data", "out/pack")
    assert [path.name for path in Path("out").glob("*/")] == ["pack"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("data data/red", "not an empty folder"),
        ("data data/pack", "inside the data"),
        ("data pack --format raw --quality 50", "--quality is for"),
        ("data pack --size 0", "--size is 0"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    write_images("data")
    ended = command("pack", *arguments.split())
    assert ended.statuses == [2] and message in ended.err and not Path("pack").exists()


def test_a_cut_or_newer_pack_is_refused():
    pack(write_images("data"), "pack")
    os.truncate("pack/train.safetensors", Path("pack/train.safetensors").stat().st_size - 1)
    with pytest.raises(UsageError, match="cut short"):
        found("pack")
    Path("pack/pack.json").write_text('{"format_version": 4}')
    with pytest.raises(UsageError, match=r"format version 4.*Upgrade"):
        found("pack")


def test_a_version_1_pack_stays_readable():
    images = found(ROOT / "tests/fixtures/pack_v1").train
    assert labelled(images) == {"0.png": "dark", "1.png": "light"}
    assert [(images[n][0].size, images[n][0].getpixel((0, 0))) for n in (0, 1)] == [((6, 4), (20,) * 3), ((4, 6), 230)]


def test_staging_copies_a_pack_once_and_again_only_if_it_changes():
    pack(write_images("data"), "pack")
    flags = [*TRAIN.split(), "--data", "pack"]
    assert command("train", *flags, "--output", "plain", ranks=2).statuses == [0, 0]
    first = command("train", *flags, "--stage", "disk", "--output", "staged", ranks=2)
    assert first.out.count("Copying") == 1
    assert_same_run("plain", "staged")
    Path("pack/train.safetensors").write_bytes(b"")
    again = command("train", *flags, "--stage", "disk", "--output", "again")
    assert again.statuses == [0] and "Copying" not in again.out
    shutil.rmtree("pack")
    pack(write_images("other", seed=1), "pack")
    assert "Copying" in command("train", *flags, "--stage", "disk", "--output", "other run").out
    assert "trainer pack" in command("train", "--data", "data", "--stage", "disk").err


def test_a_model_that_sees_more_pixels_than_the_pack_has_is_warned_of():
    pack(write_images("data"), "pack", "--size", 10)
    assert "Pack with a larger --size" in command("train", *TRAIN.split(), "--data", "pack").out


def test_a_pack_that_left_images_out_has_its_hold_out_found_in_its_source():
    write_images("data", each=10)
    Path("data/red/1.png").write_text("")
    pack("data", "pack", "--skip-bad-images")
    flags = "--model toys:Stateful --img-size 12 --batch-size 12 --steps 1 --output run"
    assert command("train", "--data", "pack", *flags.split()).statuses == [0]
    scored = command("eval", "run", "--model", "toys:Stateful", "--data", "data", "--json")
    assert json.loads(scored.out)["loss"] == pytest.approx(read_metrics()[-1]["val/loss"])


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("pack.json", b"[" * 200_000, r"pack\.json is nested too deeply"),
        (
            "pack.json",
            b'{"format_version": 1, "format": 0, "size": 0, "usual": {}, "origin": 0, "splits": []}',
            "damaged",
        ),
        ("train.safetensors", (4096).to_bytes(8, "little") + b"[" * 4096, "cut short or damaged"),
    ],
    ids=["nested manifest", "splits in a list", "nested header"],
)
def test_a_pack_whose_json_has_another_shape_is_refused(file, content, message):
    shutil.copytree(ROOT / "tests/fixtures/pack_v1", "pack")
    Path("pack", file).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        found("pack")
