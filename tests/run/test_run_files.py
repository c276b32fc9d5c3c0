"""The console, the logs and the file system cannot cost a run its work."""

import errno
import json
import os
import shutil
import stat
import sys
from collections import Counter
from pathlib import Path

import click
import pytest
from processes import command, on_ranks, start
from toys import assert_same_run, fit, last_checkpoint, mlp, points, read_metrics, read_summary, write_images

from trainer import Trainer, UsageError, cli
from trainer.fit.runtime import runtime_of
from trainer.launch.command import run_command
from trainer.run import manifest


def train(output="run", task=Trainer, **settings):
    settings = {"steps": 12, "eval_every": 4, "log_every": 1} | settings
    return fit(task, val_data=points(20, seed=1), output=output, **settings)


class Chatty(Trainer):
    def train_step(self, batches):
        print("a step", flush=True)
        print("a step", file=sys.stderr)
        self.log.media.table("rows", self.progress.step + 1, [{"a": 1}])
        super().train_step(batches)


def train_with_a_broken_console(how):
    if how == "full":
        broken = os.open("/dev/full", os.O_WRONLY)
    else:
        reader, broken = os.pipe()
        os.close(reader)
    for descriptor in 1, 2:
        os.dup2(broken, descriptor)
    run_command(lambda: train(task=Chatty))
    sys.stdout.flush()


@pytest.mark.parametrize("how", ["closed", "full"])
def test_the_console_never_ends_a_run(how):
    assert start(1, train_with_a_broken_console, how).statuses == [0]
    assert (read_summary()["status"], read_summary()["step"]) == ("finished", 12)
    assert "Finished at step 12" in Path("run/log.txt").read_text()


def on_a_cp1252_console(arguments):
    for stream in sys.stdout, sys.stderr:
        stream.reconfigure(encoding="cp1252", errors="strict")
    cli.main(arguments.split())


def test_class_names_are_printed_as_harmless_text():
    write_images("data", ["猫", "red\x1b]0;title\x07"], each=4)
    model = "--model toys:Stateful"
    ended = [
        start(1, on_a_cp1252_console, arguments)
        for arguments in (
            f"train --data data {model} --img-size 12 --batch-size 4 --steps 1 --output run --report false",
            f"eval run {model} --per-class",
            f"predict run data {model} --csv",
        )
    ]
    for each in ended:
        assert each.statuses == [0] and "\\u732b" in each.out and "red\\x1b]0;title\\x07" in each.out
        assert "\x1b" not in each.out + each.err
    assert "猫" in Path("run/log.txt").read_text() and "\x1b" not in Path("run/log.txt").read_text()


@pytest.mark.parametrize("junk", [b"\n", b"\0\0\0\0\n", b"\xff\xfe<<<<<<< HEAD\n", b"[1]\n{}\n", b'{"step": 2, "tr\n'])
def test_damaged_lines_in_the_logs_block_neither_resuming_nor_the_report(junk):
    train("unbroken")
    for _ in range(2):
        train(time_limit=1e-3)
    for name in "metrics.jsonl", "timings.jsonl", "provenance.jsonl", "log.txt":
        first, *others = Path("run", name).read_bytes().splitlines(keepends=True)
        Path("run", name).write_bytes(b"".join([first, junk, *others, junk]))
    cli.main(["report", "run"])
    assert "Learning rate" in Path("run/report.html").read_text()
    train()
    assert_same_run("run", "unbroken")


def test_a_log_that_is_removed_or_cannot_be_written_costs_no_checkpoint(capsys):
    class Tidy(Trainer):
        def end_epoch(self):
            for name in "metrics.jsonl", "log.txt":
                Path("run", name).unlink()
                Path("run", name).mkdir()

    train(task=Tidy, report=True)
    assert read_summary()["last"]["step"] == 12 and Path("run/report.html").exists()
    assert capsys.readouterr().out.count("metrics.jsonl cannot be written") == 1


@pytest.mark.parametrize("flipped", [0, 3, 5, 9])
def test_a_flipped_bit_in_the_format_version_is_damage(flipped, capsys):
    train("unbroken")
    train()
    file = last_checkpoint() / "state.json"
    file.write_text(file.read_text().replace('"format_version": 1', f'"format_version": {flipped}'))
    train()
    assert "resumed at step 8" in capsys.readouterr().out
    assert_same_run("run", "unbroken")


def refusing(number, real=None, when=lambda *arguments: True):
    def call(*arguments, **options):
        if when(*arguments):
            raise OSError(number, os.strerror(number))
        return real(*arguments, **options)

    return call


def is_folder(descriptor):
    return stat.S_ISDIR(os.fstat(descriptor).st_mode)


@pytest.mark.parametrize("number", [errno.EPERM, errno.EINVAL, errno.ENOTSUP])
def test_a_mount_that_refuses_chmod_and_the_fsync_of_a_folder_saves_forks_and_exports(number, monkeypatch):
    train("unbroken", Chatty)
    monkeypatch.setattr(os, "chmod", refusing(number))
    monkeypatch.setattr(os, "fsync", refusing(number, os.fsync, is_folder))
    train("run", Chatty)
    train("fork", Chatty, fork="run/checkpoints/step-00000008")
    Trainer.load("fork", model=mlp()).export("export")
    assert_same_run("fork", "unbroken")
    assert Path("export/model.safetensors").exists() and len(list(Path("fork/media/rows").iterdir())) == 12


def test_a_failing_disk_is_not_taken_for_such_a_mount(monkeypatch):
    monkeypatch.setattr(os, "fsync", refusing(errno.EIO, os.fsync, is_folder))
    with pytest.raises(UsageError, match="Input/output error"):
        train()


def files_of(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def train_the_successor():
    train(lr=0.01)


@pytest.mark.parametrize("is_restarted", [True, False])
@pytest.mark.parametrize("task", [Trainer, Chatty])
def test_a_job_that_has_lost_its_folder_stops_and_writes_nothing_there(task, is_restarted):
    left = {}

    class Outlived(task):
        def after_backward(self, optimizers):
            if self.progress.step == 5:
                runtime_of(self).run.checkpoints.wait()
                shutil.rmtree("run")
                if is_restarted:
                    on_ranks(1, train_the_successor)
                left.update(files_of("run"))

    with pytest.raises(UsageError, match="has been removed, moved, or taken over"):
        train(task=Outlived, report=True)
    assert files_of("run") == left and Path("run").exists() == is_restarted
    assert not is_restarted or read_metrics()[0]["train/lr"] == 0.01


def count_hashing(**settings):
    hashed, real = Counter(), manifest.hashlib.file_digest

    def counting(file, name):
        hashed[os.path.relpath(file.name)] += 1
        return real(file, name)

    manifest.hashlib.file_digest = counting
    train(micro_batch_size=4, **settings)
    return hashed


@pytest.mark.parametrize("settings", [{}, {"output": "fork", "fork": "run/checkpoints/step-00000012", "steps": 13}])
def test_a_checkpoint_is_hashed_once_however_many_ranks_resume_it(settings):
    train(micro_batch_size=4)
    total = sum(on_ranks(3, count_hashing, **settings), Counter())
    files = json.loads((last_checkpoint() / "state.json").read_text())["files"]
    assert [total[str(last_checkpoint() / name)] for name in files] == [1] * len(files)


def test_a_damaged_summary_blocks_no_resume():
    train(time_limit=1e-3)
    Path("run/summary.json").write_text("[")
    assert command("report", "run").statuses == [2]
    assert train().progress.step == 12


def test_a_library_that_probes_the_console_still_prints(capsys):
    class Clicking(Trainer):
        def end_epoch(self):
            click.echo("an epoch has ended")

    train(task=Clicking)
    assert "an epoch has ended" in capsys.readouterr().out
