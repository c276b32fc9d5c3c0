"""Images look as a viewer shows them, and a bad one is named or left out."""

import io
import json
import struct
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
import torch
from PIL import Image, ImageOps
from processes import ROOT, command, launch
from torch import nn
from torch.nn import functional as F
from toys import assert_near, found, last_weights, read_metrics, write_images

from trainer import ImageClassifier, UsageError
from trainer.tasks.vision.images.decode import DecodeError, decode_picture, decode_pixels

NOISE = Image.fromarray(np.random.RandomState(0).randint(0, 256, (24, 40, 3), np.uint8))


def encoded(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("image", "kind", "colour"),
    [
        (Image.new("I;16", (4, 4), 32768), "png", (128, 128, 128)),
        (Image.new("I;16B", (4, 4), 32768), "tiff", (128, 128, 128)),
        (Image.new("RGBA", (4, 4), (9, 9, 9, 0)), "png", (255, 255, 255)),
        (Image.new("LA", (4, 4), (9, 255)), "png", (9, 9, 9)),
        (Image.new("1", (4, 4), 1), "bmp", (255, 255, 255)),
        (Image.new("L", (4, 4), 70), "jpeg", (70, 70, 70)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "jpeg", (255, 0, 0)),
        (Image.new("RGB", (1, 4), (0, 0, 255)).quantize(), "gif", (0, 0, 255)),
        *((Image.new("RGB", (1, 4), (40, 90, 200)), kind, (40, 90, 200)) for kind in ("jpeg", "webp", "avif")),
    ],
)
def test_an_image_is_read_as_a_viewer_shows_it(image, kind, colour):
    content = encoded(image, kind)
    assert decode_picture(content).convert("RGB").getpixel((0, 0)) == pytest.approx(colour, abs=3)
    assert decode_pixels(content, 3)[0, 0].tolist() == pytest.approx(colour, abs=3)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"subsampling": 0}, {"keep_rgb": True}])
@pytest.mark.parametrize("orientation", [None, *range(1, 9)])
def test_the_fast_decoder_gives_pillows_upright_pixels(options, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation or 1
    content = encoded(NOISE, "jpeg", **options, **{"exif": exif} if orientation else {})
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    assert np.array_equal(decode_pixels(content, 3), expected) and np.array_equal(decode_picture(content), expected)


@pytest.mark.parametrize("factors", [0x11, 0x21, 0x12, 0x22, 0x41, 0x14, 0x31, 0x42])
def test_any_chroma_subsampling_gives_pillows_pixels(factors):
    """Pillow writes only three kinds, so the others are made from a JPEG that is a single row of blocks."""
    across, down = divmod(factors, 16)
    blocks = across * down + 2
    grey = encoded(NOISE.convert("L").resize((8 * blocks, 8)), "jpeg")
    frame = struct.pack(">HHBHHB", 0xFFC0, 11, 8, 8, 8 * blocks, 1) + bytes([1, 0x11, 0])
    colour_frame = struct.pack(">HHBHHB", 0xFFC0, 17, 8, 8 * down, 8 * across, 3)
    colour_frame += bytes([1, factors, 0, 2, 0x11, 0, 3, 0x11, 0])
    scan, colour_scan = bytes.fromhex("ffda0008010100"), bytes.fromhex("ffda000c03010002000300")
    content = grey.replace(frame, colour_frame).replace(scan, colour_scan)
    expected = Image.open(io.BytesIO(content))
    assert (expected.mode, expected.size) == ("RGB", (8 * across, 8 * down))
    assert np.array_equal(decode_pixels(content, 3), expected)


@pytest.mark.parametrize("progressive", [False, True])
def test_a_damaged_jpeg_is_read_or_refused_just_as_pillow_does(progressive):
    whole = encoded(NOISE, "jpeg", progressive=progressive)
    outcomes = set()
    for place in range(700, len(whole), 7):
        for content in whole[:place], whole[:place] + b"\0" + whole[place + 1 :]:
            try:
                expected = np.asarray(Image.open(io.BytesIO(content)))
            except OSError:
                with pytest.raises(DecodeError):
                    decode_pixels(content, 3)
                outcomes.add("refused")
            else:
                assert np.array_equal(decode_pixels(content, 3), expected)
                outcomes.add("read")
    assert outcomes == {"read", "refused"}


def test_decoding_loads_no_library_that_is_tied_to_a_build_of_torch():
    script = "import runpy, sys; runpy.run_path(sys.argv[1]); print(*sys.modules)"
    loaded = launch("-c", script, ROOT / "trainer/tasks/vision/images/decode.py").stdout.split()
    assert "PIL.Image" in loaded and not [name for name in loaded if name.startswith("torch")]


def test_a_large_photo_is_decoded_smaller_but_never_below_the_side_asked_for():
    content = encoded(NOISE.resize((1000, 800)), "jpeg")
    assert [decode_pixels(content, 3, side).shape[0] for side in (None, 401, 400, 150)] == [800, 800, 400, 200]


def test_an_absurd_declared_size_is_refused_at_a_limit_above_a_cameras():
    content = encoded(NOISE, "jpeg").replace(struct.pack(">BHH", 8, 24, 40), struct.pack(">BHH", 8, 60000, 60000))
    with pytest.raises(DecodeError, match="declares 60000×60000 pixels, and the limit is 500,000,000"):
        decode_pixels(content, 3)
    assert decode_picture(encoded(Image.new("1", (16320, 12240)), "png")).size == (16320, 12240)


def test_heic_is_read_with_its_extra_and_refused_by_name_without(monkeypatch):
    write_images("data", each=1)
    pillow_heif.from_pillow(Image.new("RGB", (64, 64), (200, 30, 30))).save("data/red/photo.HEIC")
    assert found("data").train[3][0].getpixel((0, 0)) == pytest.approx((200, 30, 30), abs=5)
    monkeypatch.setattr("trainer.tasks.vision.sources.find.can_read_heic", lambda: False)
    with pytest.raises(UsageError, match=r"has 1 \.heic or \.heif files.*accel-trainer\[heic\]"):
        found("data")


FLAGS = "--data data --model toys:Stateful --img-size 12 --batch-size 12 --precision fp64 --output run"


@pytest.mark.parametrize(
    ("ranks", "workers", "content", "reason"),
    [(1, 0, b"", "empty"), (1, 0, b"<html>", "not an image"), (3, 1, encoded(NOISE, "jpeg")[:900], "truncated")],
)
def test_a_bad_file_stops_every_rank_and_is_named_once(ranks, workers, content, reason):
    write_images("data", each=4)
    Path("data/red/3.png").write_bytes(content)
    ended = command("train", *FLAGS.split(), "--val-fraction", 0, "--workers", workers, ranks=ranks)
    assert 2 in ended.statuses and 0 not in ended.statuses
    assert ended.err.count("red/3.png cannot be read") == 1 and "Traceback" not in ended.err
    assert reason in ended.err and "--skip-bad-images" in ended.err


@pytest.mark.parametrize("micro_batch_size", [12, 5, 1])
def test_the_update_without_bad_images_is_a_plain_loops_on_the_rest(micro_batch_size):
    write_images("data", each=4, size=4)
    for name in "red/0.png", "blue/2.png":
        Path("data", name).write_bytes(b"")
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 3)).double()
    weight, bias = (parameter.detach().clone().requires_grad_() for parameter in model.parameters())
    settings = {"batch_size": 12, "micro_batch_size": micro_batch_size, "steps": 1, "opt": "momentum", "lr": 1}
    settings |= {"img_size": 4, "crop_pct": 1, "no_aug": True, "mean": 0, "std": 1, "precision": "fp64"}
    config = ImageClassifier.Config(data="data", val_fraction=0, skip_bad_images=True, output="run", **settings)
    ImageClassifier(config, model=model).fit()

    files = [file for file in sorted(Path("data").glob("*/*")) if file.stat().st_size]
    inputs = torch.tensor(np.stack([np.asarray(Image.open(file))[:, 2:6].transpose(2, 0, 1) for file in files]))
    labels = torch.tensor([["blue", "green", "red"].index(file.parent.name) for file in files])
    F.cross_entropy(F.linear(inputs.flatten(1).double() / 255, weight, bias), labels).backward()
    assert_near(last_weights(), {"1.weight": weight - weight.grad, "1.bias": bias - bias.grad})
    listed = sorted(Path("run/bad_images.txt").read_text().splitlines())
    assert listed == [f"{Path('data', name).resolve()}: it is empty" for name in ("blue/2.png", "red/0.png")]


def test_the_flag_may_be_added_on_resume_and_any_layout_drops_the_same():
    write_images("data/train", each=16)
    write_images("data/val", each=3)
    Path("data/val/red/1.png").write_bytes(b"")
    flags = [*FLAGS.split(), "--micro-batch-size", 4, "--steps", 8, "--validation-batch-size", 1, "--save-every", 1]
    Path("data/train/green/7.png").write_bytes(b"")
    assert command("train", *flags, "--skip-bad-images", "--output", "unbroken").statuses == [0]
    assert command("train", *flags).statuses == [2] and list(Path("run/checkpoints").iterdir())
    assert command("train", *flags, "--skip-bad-images", "--workers", 1, ranks=3).statuses == [0] * 3
    assert_near(last_weights(), last_weights("unbroken"))
    assert read_metrics()[-1]["val/samples"] == 8
    assert json.loads(command("eval", "run", "--model", "toys:Stateful", "--json").out)["samples"] == 8
