"""Data that lies on the device gives the very batches that workers give."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Subset, TensorDataset, random_split
from toys import assert_same_run, fit, points, write_images

from trainer import ImageClassifier, Trainer
from trainer.core import devices
from trainer.core.layout import Layout
from trainer.data import resident
from trainer.data.loader import Loader
from trainer.data.order import Job, OrderSettings
from trainer.tasks.vision.images.crops import resize, resizing_weights

CPU = torch.device("cpu")


@pytest.fixture(params=["cpu", "like a gpu"])
def device_kind(request, monkeypatch):
    if request.param != "cpu":
        monkeypatch.setattr(devices, "SYNCHRONOUS_DEVICES", set())
    return request.param


class OneByOne(torch.utils.data.Dataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.dataset[index]


@pytest.mark.parametrize("form", ["whole", "split", "nested", "loader"])
def test_tensors_make_the_run_that_reading_them_one_by_one_makes(form, device_kind):
    def data(wrap):
        chosen = {
            "split": lambda whole: random_split(whole, [50, 14], torch.Generator().manual_seed(0))[0],
            "nested": lambda whole: Subset(Subset(whole, torch.arange(64).flip(0)), range(-9, 40)),
        }.get(form, lambda whole: whole)(points(64))
        return DataLoader(wrap(chosen), 6, shuffle=True) if form == "loader" else wrap(chosen)

    settings = {"epochs": 2, "batch_size": 12, "micro_batch_size": 6}
    task = fit(Trainer, None, data(lambda same: same), val_data=points(9), output="resident", **settings)
    other = fit(Trainer, None, data(OneByOne), val_data=OneByOne(points(9)), output="read", **settings)
    assert task.loaders["train"].is_resident and not other.loaders["train"].is_resident
    assert_same_run("resident", "read")


@pytest.mark.parametrize("change", ["in place", "replaced", "through numpy", "from numpy", "subset"])
def test_a_change_to_the_tensors_shows_in_the_next_batch(change, device_kind):
    array = np.zeros(4, np.float32)
    dataset = TensorDataset(torch.from_numpy(array) if change == "from numpy" else torch.tensor([0.0, 0, 7, 0]))
    subset = Subset(dataset, [0, 1])
    batches = Loader(subset, CPU).load([Job(0, [1])] * 3)
    next(batches).batch[0].add_(1)
    assert next(batches).batch[0] == 0
    if change == "subset":
        subset.indices = [0, 2]
    elif change == "replaced":
        dataset.tensors = (torch.full((4,), 7.0),)
    elif change == "in place":
        dataset.tensors[0][1] = 7
    else:
        (array if change == "from numpy" else dataset.tensors[0].numpy())[1] = 7
    assert next(batches).batch[0] == 7


def test_tensors_are_copied_once_and_only_if_they_fit_well(monkeypatch):
    monkeypatch.setattr(devices, "SYNCHRONOUS_DEVICES", set())
    data = points(64)
    with torch.profiler.profile(record_shapes=True, acc_events=True) as profiler:
        list(Loader(data, CPU).load([Job(0, [1, 2])] * 5))
    assert sum(each.name == "aten::_to_copy" and each.input_shapes[0] == [64, 4] for each in profiler.events()) == 1
    monkeypatch.setattr(resident, "_MOST_BYTES_ON_CPU", 100)
    assert not Loader(data, CPU).is_resident


def write_noise(size=(20, 16), count=12):
    write_images("images", each=count)
    for number, file in enumerate(image_files()):
        pixels = np.random.RandomState(number).randint(256, size=(*size[::-1], 3), dtype=np.uint8)
        Image.fromarray(pixels).save(file)


def image_files():
    return sorted(Path("images").rglob("*.*"))


SHIFTS = {"crop_padding": 3, "hflip": 0.5, "vflip": 0.3}
CROPS = {"scale": [0.1, 1], "hflip": 0.5, "vflip": 0.3}


@pytest.mark.parametrize(
    ("settings", "views"),
    [
        (SHIFTS | {"img_size": 16}, ()),
        (SHIFTS | {"img_size": 24, "train_img_size": [12, 24], "channels_last": True, "workers": 2}, ()),
        (SHIFTS | {"img_size": 16, "in_chans": 1, "mixup": 0.2, "reprob": 0.5, "aug_repeats": 2}, ()),
        (CROPS | {"img_size": 12, "interpolation": "bicubic"}, ()),
        (CROPS | {"img_size": 32, "interpolation": "bilinear"}, ()),
        (SHIFTS | {"img_size": 16}, [{}, {"crop_padding": 1, "img_size": 8}, {"hflip": 0}]),
    ],
    ids=["shifts", "sizes", "mixed", "smaller crops", "larger crops", "views"],
)
def test_tiny_images_have_the_pixels_that_a_worker_gives(settings, views, device_kind, monkeypatch):
    monkeypatch.setattr("trainer.tasks.vision.images.resident._IMAGES_IN_JOB", 8)
    write_noise()
    task = ImageClassifier(ImageClassifier.Config(data="images", model="test_resnet", **{"workers": 0} | settings))
    task.model  # noqa: B018
    for images, training in (task.datasets.train, True), (task.datasets.val, False):
        loader = task.image_loader(images, training=training, views=views)
        is_slower = "scale" in settings and training and device_kind == "cpu"
        assert loader.is_resident != is_slower
        if training:
            jobs = list(loader.order(OrderSettings(6, Layout(2, 1, 0), 0)).jobs(range(30)))
        else:
            jobs = [Job(0, [2, 0]), Job(1, [1, 2])]
        expected = [fetched.batch for fetched in loader.load(jobs, trial=True)]
        found = [fetched.batch for fetched in loader.load(jobs)]
        torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=settings.get("in_chans") != 1)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_the_matrices_resize_as_torch_does_at_every_length(interpolation):
    for length in range(1, 65):
        pixels = np.random.RandomState(length).randint(256, size=(1, 9, length, 3), dtype=np.uint8)
        for size in 3, 8, 24, 32, 57, 128:
            weights = resizing_weights(length, size, interpolation).numpy()
            found = np.floor(np.einsum("bhwc,xw->bhxc", pixels, weights) + 0.5).clip(0, 255)
            assert (found == resize(pixels, 9, size, interpolation)).all(), (length, size)


def test_a_batch_with_an_odd_or_unreadable_image_is_loaded_in_the_ordinary_way(monkeypatch):
    write_noise()
    files = image_files()
    files[1].write_bytes(b"no image")
    Image.new("RGB", (40, 30), "red").save(files[2])
    settings = {"data": "images", "model": "test_resnet", "img_size": 16, "batch_size": 4, "epochs": 2, "workers": 0}
    settings |= SHIFTS | {"skip_bad_images": True, "report": False}
    for output in "resident", "read":
        task = ImageClassifier(ImageClassifier.Config(output=output, **settings))
        task.fit()
        assert task.loaders["train"].is_resident == (output == "resident")
        monkeypatch.setattr(resident, "_MOST_BYTES_ON_CPU", 0)
    assert_same_run("resident", "read")


def test_a_subset_whose_dataset_is_replaced_or_whose_indices_are_a_column_gives_what_torch_gives():
    first, second = (TensorDataset(torch.arange(8.0) + offset) for offset in (0, 100))
    for subset in Subset(first, [1, 3]), Subset(first, torch.tensor([[1], [3]])):
        loader = Trainer(Trainer.Config()).loader(subset)
        for subset.dataset in first, second:
            (fetched,) = loader.load([Job(0, [1, 0])])
            assert torch.equal(fetched.batch[0], torch.stack([subset[1][0], subset[0][0]]))
