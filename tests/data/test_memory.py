"""Memory grows no faster than the job."""

import ctypes
import json
import pickle
import platform
import re
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from processes import on_ranks
from torch import nn
from toys import fit, points

from trainer import Rows, Trainer, cli
from trainer.core.distributed import gather_objects, on_main
from trainer.core.layout import Layout
from trainer.core.seeding import derive_seed
from trainer.data.loader import Loader
from trainer.data.order import OrderSettings, whole_pass


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def stream_of(samples, batch_size, weights, repeats=1):
    loader = Loader(range(samples), torch.device("cpu"), weights=weights, repeats=repeats)
    return loader.order(OrderSettings(batch_size, Layout(1, 1, 0), 0))


@pytest.mark.parametrize("repeats", [1, 3])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(("samples", "batch_size"), [(50, 12), (256, 256), (200_000, 70_000), (200_000, 999)])
def test_the_order_is_numpys_choice_from_any_step(samples, batch_size, is_weighted, repeats):
    weights = np.random.RandomState(0).rand(samples) ** 4 * (np.arange(samples) % 3) if is_weighted else None
    stream, per_epoch = stream_of(samples, batch_size, weights, repeats), samples // batch_size
    for step in per_epoch - 1, 0, 1, per_epoch // 2, 3 * per_epoch - 1, 2 * per_epoch:
        epoch, batch = divmod(step, per_epoch)
        random = np.random.RandomState(derive_seed(derive_seed(0, "stream", "train"), "order", epoch) >> 31)
        order = random.choice(samples, samples, replace=is_weighted, p=weights / weights.sum() if is_weighted else None)
        places = sorted(range(batch * batch_size, (batch + 1) * batch_size), key=lambda place: place % repeats)
        assert stream.indices(step) == order[np.array(places) // repeats].tolist()


@pytest.mark.parametrize("is_weighted", [False, True])
def test_the_order_takes_at_most_12_bytes_a_sample(is_weighted):
    samples = 2_000_000
    weights = np.ones(samples, np.float32) if is_weighted else None

    def visit_two_epochs_and_a_pass():
        stream = stream_of(samples, 1000, weights)
        assert all(stream.indices(step) for step in (0, 1999, 2000, 3999))
        assert whole_pass(samples, 1000, 0, 1, 0)[1999].indices[-1] == samples - 1

    assert peak_bytes(visit_two_epochs_and_a_pass) < 12 * samples


def resident(name):
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


class Embeddings(Trainer):
    def eval_step(self, batch):
        return {"codes": Rows(batch[0][:, :1].expand(-1, 25_000))}

    def compute_metrics(self, totals):
        return {"are_in_order": torch.equal(totals["codes"][:, -1], self.val_data[:][0][:, 0])}


def growth_in_an_evaluation():
    # How much freed memory glibc keeps varies from run to run. With this setting it returns each large block at once.
    mmap_threshold = -3
    ctypes.CDLL(None).mallopt(mmap_threshold, 128 * 1024)
    trainer = Embeddings(Embeddings.Config(validation_batch_size=20), model=nn.Identity(), val_data=points(2000))
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    assert trainer.evaluate()["val/are_in_order"] == 1
    return (resident("VmHWM") - before) / 200e6


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="It needs glibc, and Linux's count of peak memory.")
def test_only_rank_0_holds_all_the_rows_and_about_twice():
    first, second = on_ranks(2, growth_in_an_evaluation)
    assert 1 < first < 2.5 and second < 0.9


class FirstTokens(Trainer):
    """Its outputs are views of states that are a hundred times as large."""

    def predict_step(self, batch):
        return batch[0][:, None].repeat(1, 100, 3)[:, 0]

    def eval_step(self, batch):
        return {"ragged": Rows([row[: 11 + number % 2] for number, row in enumerate(self.predict_step(batch))])}

    def compute_metrics(self, totals):
        return {"kept": sum(row.untyped_storage().nbytes() for row in totals["ragged"])}


def bytes_sent_and_kept():
    trainer = FirstTokens(Trainer.Config(validation_batch_size=128), model=nn.Identity(), val_data=points(2048))
    with mock.patch.object(dist, "gather_object", wraps=dist.gather_object) as gather:
        outputs = trainer.predict(trainer.val_data)
    assert torch.equal(outputs, trainer.val_data[:][0].repeat(1, 3))
    sent = sum(len(pickle.dumps(call.args[0])) for call in gather.call_args_list)
    view = torch.arange(10_000.0)[5:7]
    arrived = [*gather_objects(trainer.accelerator, view), on_main(trainer.accelerator, lambda: view)]
    assert all(torch.equal(each, view) for each in arrived)
    return sent / outputs.nbytes, trainer.evaluate()["val/kept"], [each.untyped_storage().nbytes() for each in arrived]


def test_a_view_is_sent_and_kept_without_the_tensor_that_it_is_a_view_of():
    _, (sent, kept, arrived) = on_ranks(2, bytes_sent_and_kept)
    assert 0.5 < sent < 0.75  # Rank 1 has half of the rows, and sends their indices too.
    assert kept == 2048 * 11.5 * 4 and arrived == [8, 8, 8]


def test_resuming_and_reporting_do_not_hold_a_long_history():
    fit(time_limit=1e-3, log_every=1)
    cli.main(["report", "run"])  # for its imports
    file, lines = Path("run/metrics.jsonl"), 60_000
    line = json.loads(file.read_text())
    file.write_text("".join(json.dumps(line | {"step": step}) + "\n" for step in range(-lines, 2)))
    assert peak_bytes(lambda: fit(log_every=1, report=True)) < 400 * lines
    assert len(file.read_text().splitlines()) == lines + 11
