"""The loader's worker processes."""

import multiprocessing
import resource

import pytest
import torch
from accelerate import Accelerator
from processes import on_ranks, start
from toys import fit, points, write_images

from trainer import cli, image_loaders


def train_with_little_shared_memory(stacked):
    # A file-size limit fails the same call that a full /dev/shm does.
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    data = torch.utils.data.TensorDataset(torch.zeros(24, 50_000), torch.zeros(24, dtype=torch.long))
    fit(train_data=list(data) if stacked else torch.utils.data.ConcatDataset([data]), workers=1)


@pytest.mark.parametrize("stacked", [True, False])
def test_too_little_shared_memory_names_dev_shm_and_workers(stacked):
    last_line = start(1, train_with_little_shared_memory, stacked).err.strip().splitlines()[-1]
    assert "UsageError" in last_line and "/dev/shm" in last_line and "--workers" in last_line


def train_unpicklable():
    multiprocessing.set_start_method("spawn", force=True)
    data = torch.utils.data.ConcatDataset([points()])
    data.transform = lambda sample: sample
    fit(train_data=data, workers=1)


def test_a_dataset_that_spawned_workers_cannot_be_sent_names_workers_0():
    assert any("UsageError" in line and "workers=0" in line for line in start(1, train_unpicklable).err.splitlines())


def two_epochs(data, workers, method="fork"):
    multiprocessing.set_start_method(method, force=True)
    train, _ = image_loaders(Accelerator(cpu=True), data, batch_size=2, img_size=16, workers=workers)
    return [*train, *train]


@pytest.mark.parametrize("workers", [1, 2])
def test_batches_that_are_kept_stay_as_they_were_though_memory_is_used_again(workers):
    write_images("data", size=70)
    expected, _ = image_loaders(Accelerator(cpu=True), "data", batch_size=2, img_size=16, workers=0)
    copies = [(images.clone(), labels) for _ in range(2) for images, labels in expected]
    torch.testing.assert_close(on_ranks(1, two_epochs, "data", workers)[0], copies, rtol=0, atol=0)


def test_spawned_workers_read_a_pack_of_tiny_images_as_forked_ones_do():
    cli.main(["pack", str(write_images("data")), "pack", "--workers", "0"])
    spawned, forked = (on_ranks(1, two_epochs, "pack", 1, method)[0] for method in ("spawn", "fork"))
    torch.testing.assert_close(spawned, forked, rtol=0, atol=0)
