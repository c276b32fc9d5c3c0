"""The memory that an image needs follows its crop, not its aspect ratio."""

import resource
import sys

import numpy as np
import psutil
import pytest
import timm.data
from PIL import Image
from processes import command, on_ranks
from test_augmentation import load
from toys import found, write_image, write_images

from trainer.tasks.vision.images.crops import shift


def noise(height, width):
    return np.random.RandomState(0).randint(0, 256, (height, width, 3), np.uint8)


def centre_pixels_of_strips(settings):
    """Within 300 MB more than this process has. Enlarged whole, each strip would take over 500 MB."""
    strips = [(Image.new("RGB", size, (200, 100, 50)), 0) for size in [(8, 8), (20000, 1), (1, 20000), (1, 600_000)]]
    load(strips, [0], img_size=224, **settings)
    limit = psutil.Process().memory_info().vms + 300_000_000
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    crops = load(strips, [1, 2, 3], img_size=224, **settings)
    return crops[:, :, 111:113, 111:113].amax((2, 3)).tolist()


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces a limit on address space.")
@pytest.mark.parametrize(
    "settings",
    [
        *({"training": False, "crop_mode": mode} for mode in ("center", "squash", "border")),
        {"no_aug": True},
        {"crop_padding": 4},
        {},
    ],
    ids=str,
)
def test_a_strip_of_one_pixel_is_cropped_in_little_memory(settings):
    assert on_ranks(1, centre_pixels_of_strips, settings) == [[[200, 100, 50]] * 3]


@pytest.mark.parametrize("crop_pct", [0.875, 1.0, 1.15])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize(("shape", "tolerance"), [((3, 300), 0), ((300, 3), 0), ((3, 1000), 2), ((1001, 7), 2)])
def test_evaluation_gives_timms_pixels_exactly_up_to_100_to_1_and_closely_beyond(
    shape, tolerance, interpolation, crop_pct
):
    strip = Image.fromarray(noise(*shape))
    same = {"crop_pct": crop_pct, "interpolation": interpolation}
    expected = timm.data.create_transform(32, normalize=False, **same)(strip)
    assert (load([(strip, 0)], [0], training=False, img_size=32, **same)[0] - expected).abs().max() <= tolerance


@pytest.mark.parametrize("shape", [(3, 1000), (1001, 7)])
@pytest.mark.parametrize("draw", [(0, 0), (0.3, 0.7), (0.99999, 0.99999)])
def test_a_shifted_strip_is_a_window_of_the_enlarged_and_mirrored_strip(shape, draw):
    strip = noise(*shape)
    height, width = (side * 16 // min(shape) for side in shape)
    enlarged = np.asarray(Image.fromarray(strip).resize((width, height), Image.Resampling.BICUBIC), int)
    padded = np.pad(enlarged, [(4, 4), (4, 4), (0, 0)], mode="reflect")
    top, left = int(draw[0] * (len(padded) - 15)), int(draw[1] * (padded.shape[1] - 15))
    crop = shift(strip[None], 16, 4, np.array([draw]), "bicubic")[0]
    assert np.abs(crop - padded[top : top + 16, left : left + 16]).max() <= 2


def test_a_strip_too_long_for_a_jpeg_is_named_and_packs_as_raw():
    write_images("data", each=1)
    write_image("data/red/strip.png", size=(70000, 1))
    ended = command("pack", "data", "pack", "--format", "jpeg", "--workers", 0)
    assert ended.statuses == [2] and "red/strip.png" in ended.err and "--format raw" in ended.err
    assert command("pack", "data", "pack", "--format", "raw", "--workers", 0).statuses == [0]
    assert found("pack").train[3][0].size == (70000, 1)
