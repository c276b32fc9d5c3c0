"""Signals, kills, full disks, damage and rival jobs lose nothing."""

import json
import os
import resource
import shutil
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest
from processes import ROOT, command, start
from toys import assert_near, assert_same_run, fit, last_weights, mlp, points, read_summary, write_as_format_3

from trainer import Checkpoints, Trainer, UsageError
from trainer.launch.command import run_command
from trainer.run.tensors import Snapshot
from trainer.settings.base import seconds

SETTINGS = {"steps": 12, "micro_batch_size": 4, "eval_every": 4, "log_every": 3, "model_ema": True}


def steps_saved(run="run"):
    return [int(path.name[5:]) for path in sorted(Path(run).glob("checkpoints/step-*"))]


def train(output="run", fault=None, at=6, rank=0, **settings):
    """`fault` is called on that rank, during that step."""

    class Faulty(Trainer):
        def after_backward(self, optimizers):
            if fault and (self.progress.step + 1, self.accelerator.process_index) == (at, rank):
                fault()

    return fit(Faulty, mlp(norm=True), val_data=points(20, seed=1), output=output, **SETTINGS | settings)


def as_command(**settings):
    run_command(lambda: train(**settings))


def assert_resumes_exactly(ranks=1):
    for output in "run", "unbroken":
        ended = start(ranks, as_command, output=output)
        assert ended.statuses == [0] * ranks, ended.err
    assert_same_run("run", "unbroken")


def signalled(number, **settings):
    def to_this_rank_and_its_workers():
        workers = psutil.Process().children()
        Path("workers").write_text(json.dumps([worker.pid for worker in workers]))
        for process in *workers, psutil.Process():
            process.send_signal(number)

    as_command(fault=to_this_rank_and_its_workers, workers=1, **settings)


def workers_are_gone():
    for _ in range(100):
        alive = {process.pid for process in psutil.process_iter(["status"]) if process.info["status"] != "zombie"}
        if not alive & {*json.loads(Path("workers").read_text())}:
            return True
        time.sleep(0.1)
    return False


@pytest.mark.parametrize(
    ("number", "ranks", "at"),
    [(signal.SIGTERM, 1, 6), (signal.SIGINT, 1, 6), (signal.SIGUSR1, 3, 6), (signal.SIGTERM, 2, 8)],
)
def test_a_signal_to_one_rank_saves_that_step_and_stops_them_all(number, ranks, at):
    ended = start(ranks, signalled, number, rank=ranks - 1, at=at)
    assert (ended.statuses, ended.err) == ([128 + number] * ranks, "")
    assert f"stopped by {number.name} at step {at}" in ended.out and workers_are_gone()
    assert (read_summary()["status"], steps_saved()) == ("stopped", [4, at])
    assert_resumes_exactly(ranks)


def test_workers_end_with_a_rank_that_is_killed():
    assert start(1, die_alone).statuses == [-signal.SIGKILL] and workers_are_gone()


def die_alone():
    def die():
        Path("workers").write_text(json.dumps([worker.pid for worker in psutil.Process().children()]))
        os.kill(os.getpid(), signal.SIGKILL)

    train(fault=die, workers=2)


def test_a_second_ctrl_c_does_not_wait_for_the_step():
    def twice():
        signal.raise_signal(signal.SIGINT)
        time.sleep(1.1)
        signal.raise_signal(signal.SIGINT)

    before = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        train(fault=twice)
    assert (read_summary()["status"], steps_saved(), signal.getsignal(signal.SIGINT)) == ("stopped", [4], before)


def test_a_time_limit_stops_with_status_0_and_each_start_gets_further():
    for step in 1, 2:
        assert start(2, as_command, time_limit=0.001).statuses == [0, 0]
        assert (read_summary()["status"], read_summary()["last"]["step"]) == ("stopped", step)
    assert_resumes_exactly(2)


def test_saves_come_by_the_clock_and_change_nothing():
    train("unbroken")
    train(save_interval=1e-3, keep=0, fault=lambda: time.sleep(0.01))
    assert 6 in steps_saved() and steps_saved("unbroken") == [4, 8, 12]
    assert_same_run("run", "unbroken")


def test_times_are_read_as_people_and_slurm_write_them():
    times = 90, "90", "1.5m", "01:30", "0:01:30", "2h", "1-02:00:00"
    assert list(map(seconds, times)) == [90] * 5 + [7200, 93600]
    with pytest.raises(UsageError, match="--time-limit is soon, but must be a time such as"):
        Trainer.Config(time_limit="soon")


def test_training_goes_on_while_a_copy_of_the_saved_step_is_written(monkeypatch):
    train("unbroken")
    moved_on, write = threading.Event(), Snapshot.write
    monkeypatch.setattr(Snapshot, "write", lambda *arguments: moved_on.wait(60) and write(*arguments))
    train(fault=moved_on.set, at=7)
    for file in Path("unbroken/checkpoints/step-00000004").glob("*.safetensors"):
        assert file.read_bytes() == Path("run", *file.parts[1:]).read_bytes()


def fail_while_saving(how):
    def from_now_on():
        while not Path("run/checkpoints/step-00000004").exists() or read_summary()["best"] is None:
            time.sleep(0.01)
        if how == "kill":
            write = Snapshot.write
            Snapshot.write = lambda *arguments: write(*arguments) or os.kill(os.getpid(), signal.SIGKILL)
        else:  # A limit on a file's size fails a write as a full disk does.
            resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))

    as_command(fault=from_now_on)


@pytest.mark.parametrize(("how", "ranks"), [("kill", 1), ("full disk", 1), ("full disk", 2)])
def test_a_save_that_is_killed_or_fills_the_disk_leaves_the_one_before(how, ranks):
    ended = start(ranks, fail_while_saving, how)
    if how == "kill":
        assert ended.statuses == [-9] and any(Path("run/checkpoints").glob(".unfinished-*"))
    else:
        assert ended.statuses == [2] * ranks and ended.err.count("\n") == 1
        assert read_summary()["status"] == "failed" and "Earlier checkpoints are intact" in ended.err
    assert steps_saved() == [4] and read_summary()["last"]["step"] == 4
    assert_resumes_exactly(ranks)
    assert not any(Path("run/checkpoints").glob(".*"))


def change_a_byte(file):
    content = bytearray(file.read_bytes())
    content[content.index(b'"lr": 0.05') + 9 if file.suffix == ".json" else -1] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize("file", ["model.safetensors", "optimizer.model.safetensors", "state.json"])
@pytest.mark.parametrize("damage", [change_a_byte, lambda file: os.truncate(file, 100), Path.unlink])
def test_a_damaged_newest_checkpoint_is_named_and_the_one_before_is_used(file, damage, capsys):
    train("unbroken")
    train(keep=0)
    damage(Path("run/checkpoints/step-00000012", file))
    assert Trainer.load("run", model=mlp(norm=True)).progress.step < 12 and "is skipped" in capsys.readouterr().out
    train()
    out = capsys.readouterr().out
    assert "resumed at step 8" in out and file in out and any(Path("run/checkpoints").glob("damaged-step-00000012*"))
    assert_same_run("run", "unbroken")


def test_a_run_with_no_whole_checkpoint_is_refused_rather_than_begun_again():
    train(steps=4)
    change_a_byte(Path("run/checkpoints/step-00000004/model.safetensors"))
    with pytest.raises(UsageError, match=r"No checkpoint .* is intact"):
        train(steps=4)
    assert steps_saved() == [4]


def test_keep_spares_the_best_and_the_only_whole_checkpoint():
    task = train(keep=0, lower_is_better=False, eval_metric="loss")
    change_a_byte(Path("run/checkpoints/step-00000012/model.safetensors"))
    Checkpoints(task.accelerator, "run/checkpoints").prune(1)
    assert steps_saved() == [8, 12]
    train("other", keep=1, lower_is_better=False, eval_metric="loss")
    assert steps_saved("other") == [4, 12]


def raise_on_one_while_another_is_stuck():
    def fault():
        if os.environ["RANK"] == "1":
            raise RuntimeError("the first error")
        time.sleep(1000)

    as_command(fault=fault, rank=int(os.environ["RANK"]) or 1)


def test_when_one_rank_raises_all_end_and_its_error_alone_is_shown():
    ended = start(3, raise_on_one_while_another_is_stuck)
    assert ended.statuses == [1] * 3 and ended.err.count("Traceback") == 1 and "the first error" in ended.err
    assert read_summary()["status"] == "failed"


def hang():
    as_command(fault=lambda: time.sleep(1000), rank=1, hang_timeout="5s")


def test_a_rank_that_hangs_ends_the_job():
    ended = start(2, hang)
    assert ended.statuses == [1, 1] and "A rank hangs: another has waited 5s" in ended.err
    assert_resumes_exactly(2)


def prepare_slowly():
    class Slow(Trainer):
        def build_loaders(self):
            time.sleep(7 * self.accelerator.is_main_process)
            return super().build_loaders()

    fit(Slow, hang_timeout=5)


def test_preparing_the_data_does_not_count_as_hanging():
    assert start(2, prepare_slowly).statuses == [0, 0]


@pytest.mark.parametrize("at", [1, 6])
def test_a_second_job_in_the_folder_is_refused_and_harms_nothing(at):
    rivals = []
    train(fault=lambda: rivals.append(start(1, as_command)), at=at)
    assert rivals[0].statuses == [2] and "Another job is running" in rivals[0].err
    assert_resumes_exactly()


def test_every_file_of_a_run_follows_the_umask():
    before = os.umask(0o027)
    try:
        train()
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in Path("run").rglob("*")} == {0o640, 0o750}


def test_a_run_of_format_version_1_resumes():
    shutil.copytree(ROOT / "tests/fixtures/run_v1", "run")
    stored, recipe = Path("run/metrics.jsonl").read_text(), ["train", "run/config.yaml"]
    assert command("eval", "run", "--model", "toys:Stateful").statuses == [0]
    assert command(*recipe, "--output", "unbroken").statuses == [0]
    assert "resumed at step 3" in command(*recipe, "--output", "run").out
    assert Path("run/metrics.jsonl").read_text().startswith(stored) and read_summary()["status"] == "finished"
    assert_near(last_weights(), last_weights("unbroken"), 1e-5)  # It was begun on another machine.


def test_a_newer_format_is_refused_and_not_taken_for_damage():
    train()
    file = Path("run/checkpoints/step-00000012/state.json")
    write_as_format_3(file)
    with pytest.raises(UsageError, match=r"format version 3.*Upgrade"):
        train()
    assert file.exists()
