"""Nodes that share no disk. Each rank is a node, with a mount of its own at the same path."""

import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from processes import as_node_with_own_disk, can_mount, on_ranks, start
from toys import Killable, assert_same_run, mlp, points, read_summary

from trainer import Trainer
from trainer.run import between_nodes
from trainer.run.remote import lease

pytestmark = pytest.mark.skipif(not can_mount(), reason="needs the right to make a mount namespace")


class Task(Killable, Trainer):
    def end_evaluation(self):
        self.state["copy"] = next(self.model.parameters()).detach() * 2  # This is added to the checkpoint.
        Path(self.config.output, f"rank {self.accelerator.process_index}").touch()


def train(output, own_disks=True, **settings):
    if own_disks:
        as_node_with_own_disk()
    lease.SECONDS, between_nodes._PIECE_BYTES = 1, 500
    options = {"steps": 9, "eval_every": 3, "batch_size": 12, "micro_batch_size": 2, "lr": 0.05, "model_ema": True}
    config = Task.Config(output=output, report=False, **options | settings)
    data = {"train_data": points(), "val_data": points(20, seed=1), "test_data": points(20, seed=2)}
    return Task(config, model=mlp(norm=True, dropout=0.1), **data).fit()["test"]


@pytest.mark.parametrize("settings", [{}, {"shard": True}, {"shard": True, "shard_group": 2}], ids=str)
def test_a_killed_run_resumes_from_rank_0s_disk_alone(settings):
    ranks = 4 if "shard_group" in settings else 3
    expected = on_ranks(ranks, train, "shared", own_disks=False, **settings)
    assert start(ranks, train, "disk/run", env={"KILL_AFTER": 4}, **settings).statuses == [-signal.SIGKILL] * ranks
    assert on_ranks(ranks, train, "disk/run", **settings) == expected
    assert_same_run("shared", "disks/0/run")
    assert "resumed at step 3" in Path("disks/0/run/log.txt").read_text()
    assert [file.name for file in Path("disks/1").rglob("*") if file.is_file()] == ["rank 1"]


def test_a_sharded_run_at_a_url_resumes_on_bare_nodes(bucket):
    url = f"{bucket.url}/run"
    expected = on_ranks(2, train, "shared", own_disks=False, shard=True)
    stopped = start(2, train, url, shard=True, time_limit=0.001, env=bucket.env)
    assert "Saved and stopped" in stopped.out and bucket.steps() == [1]
    shutil.rmtree("disks")
    assert on_ranks(2, train, url, shard=True, env=bucket.env) == expected
    assert_same_run("shared", bucket.download("run", "copy"))
    assert any(".shard-1-of-2" in key for key in bucket.listed())
    whole = Task.load(url, model=mlp(norm=True, dropout=0.1)).model.state_dict()
    torch.testing.assert_close(whole, Task.load("shared", model=mlp(norm=True, dropout=0.1)).model.state_dict())


def test_nodes_that_have_changed_places_do_not_begin_again():
    start(2, train, "disk/run", env={"KILL_AFTER": 4})
    os.rename("disks/0", "disks/first")
    os.rename("disks/1", "disks/0")
    os.rename("disks/first", "disks/1")
    ended = start(2, train, "disk/run")
    assert "has step 3 in disk/run, which rank 0 lacks" in ended.err and read_summary("disks/1/run")["step"] == 3


def train_without_room_on_rank_1():
    Path("blocked").touch()
    train("disk/run", shard=True, cache_dir="blocked/cache" if os.environ["RANK"] == "1" else None)


def test_a_node_that_cannot_write_its_shards_ends_the_job_with_the_cause():
    ended = start(2, train_without_room_on_rank_1)
    assert ended.statuses == [1, 1] and "Not a directory" in ended.err
    assert not list(Path("disks/0/run/checkpoints").glob("step-*"))
