"""The fast training path against torchvision, Pillow and timm."""

from collections import Counter
from random import Random

import numpy as np
import pytest
import timm.data
import torch
from accelerate import Accelerator
from PIL import Image
from scipy.stats import ks_2samp
from sklearn.datasets import load_sample_image
from torchvision.transforms import RandomResizedCrop
from toys import found, write_images

from trainer import ImageClassifier, image_loaders
from trainer.core.layout import Layout
from trainer.data.order import Job, OrderSettings
from trainer.data.sources.indexed import Indexed
from trainer.tasks.vision.images.crops import random_box, resize


def load(images, indices, training=True, **settings):
    """As whole numbers from 0 to 255."""
    config = ImageClassifier.Config(**{"mean": 0, "std": 1 / 255, "workers": 0} | settings)
    loader = ImageClassifier(config, train_data=images).image_loader(images, training=training)
    return next(loader.load([Job(7, list(indices))])).batch[0].round()


@pytest.mark.parametrize("shape", [(375, 500), (32, 32), (40, 900)])
def test_crops_follow_torchvisions_distribution(shape):
    torch.manual_seed(0)
    image, limits, random = torch.empty(3, *shape), ((0.08, 1), (3 / 4, 4 / 3)), Random(0)
    theirs = np.array([RandomResizedCrop.get_params(image, *limits) for _ in range(5000)])
    ours = np.array([random_box(*shape, *limits, random) for _ in range(5000)])
    for measure in [*np.eye(4), (1, 0, 1, 0), (0, 1, 0, 1), (0, 0, 1, -1)]:  # with far edges, and the shape
        assert ks_2samp(ours @ measure, theirs @ measure).pvalue > 0.001
    assert (ours[:, :2] + ours[:, 2:]).max(0).tolist() <= list(shape)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("size", [64, 500])
def test_resizing_is_pillows_antialiased_one_up_to_rounding(interpolation, size):
    photo = load_sample_image("china.jpg")
    expected = Image.fromarray(photo).resize((size, size), Image.Resampling[interpolation.upper()])
    errors = np.abs(resize(photo[None], size, size, interpolation)[0].astype(int) - np.asarray(expected))
    assert errors.max() <= 2 and errors.mean() < 0.05


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_evaluation_gives_exactly_timms_pixels(crop_mode):
    photo = Image.fromarray(load_sample_image("flower.jpg"))
    same = {"crop_pct": 0.95, "crop_mode": crop_mode, "interpolation": "bicubic", "mean": (0, 0, 0)}
    expected = timm.data.create_transform(96, normalize=False, **same)(photo)
    assert torch.equal(load([(photo, 0)], [0], training=False, img_size=96, **same)[0], expected.float())


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("crop", [{"scale": [1, 1], "ratio": [1, 1]}, {"crop_padding": 0}])
def test_flips_come_at_their_rates_in_either_layout(channels_last, crop):
    pixels = torch.arange(48, dtype=torch.uint8).view(4, 4, 3)
    settings = {"img_size": 4, "hflip": 0.5, "vflip": 0.2, "channels_last": channels_last, **crop}
    batch = load([(Image.fromarray(pixels.numpy()), 0)], [0] * 2000, **settings)
    shares = [
        (batch == pixels.flip(axes).permute(2, 0, 1)).all((1, 2, 3)).float().mean() for axes in ([], [1], [0], [0, 1])
    ]
    assert sum(shares) == pytest.approx(1) and shares == pytest.approx([0.4, 0.4, 0.1, 0.1], abs=0.04)
    assert batch.is_contiguous(memory_format=torch.channels_last) == channels_last


@pytest.mark.parametrize(
    "settings",
    [{}, {"crop_padding": 3, "vflip": 0.5}, {"no_aug": True}, {"aa": "rand-m9", "color_jitter": 0.3}, {"in_chans": 1}],
)
def test_tiny_images_a_batch_at_a_time_equal_those_one_at_a_time(settings):
    images = found(write_images("data")).train
    one_by_one = load(list(map(images.__getitem__, range(len(images)))), range(30), img_size=16, **settings)
    assert torch.equal(load(images, range(30), img_size=16, **settings), one_by_one)


@pytest.mark.parametrize("workers", [0, 2])
def test_tiny_images_are_decoded_once_for_all_workers(workers):
    write_images("data/train", each=8)
    write_images("data/val", each=1)
    train, _ = image_loaders(Accelerator(cpu=True), "data", batch_size=4, img_size=16, workers=workers)
    assert len(list(train)) == 6
    for index in range(24):
        open(train.dataset.sample_name(index), "w").close()
    assert len(list(train)) == 6


def test_cutout_clears_one_clipped_square_in_training_only():
    white = [(Image.new("RGB", (8, 8), "white"), 0)]
    holes = load(white, [0] * 1000, img_size=8, cutout=4) == 0
    assert (holes == holes[:, :1]).all() and not (load(white, [0], training=False, img_size=8, cutout=4) == 0).any()
    rows, columns = holes[:, 0].any(2), holes[:, 0].any(1)
    assert torch.equal(holes[:, 0], rows[:, :, None] & columns[:, None])
    # Centres 0 to 7 leave these lengths inside.
    assert rows.sum(1).float().mean() == pytest.approx(np.mean([2, 3, 4, 4, 4, 4, 4, 3]), abs=0.1)


def test_repeats_keep_the_epochs_length_and_spread_over_micro_batches():
    stream = Indexed(range(120), repeats=3).order(OrderSettings(12, Layout(3, 1, 0), 0))
    jobs = list(stream.jobs(range(stream.steps_per_epoch)))
    assert Counter(Counter(index for job in jobs for index in job.indices).values()) == {3: 40}
    assert all(len(set(job.indices)) == 4 for job in jobs)


def test_repeats_are_augmented_apart():
    train, _ = image_loaders(Accelerator(cpu=True), write_images("data"), batch_size=8, img_size=8, aug_repeats=2)
    images, labels = next(iter(train))
    assert torch.equal(labels[:4], labels[4:]) and (images[:4] != images[4:]).any((1, 2, 3)).all()
