"""Where a run's time went. Each time that matters is a long sleep, which is only checked from below."""

import json
import re
import time
from pathlib import Path

import pytest
import torch
from processes import launch, on_ranks
from toys import assert_same_run, fit, points, read_summary

from trainer import ImageClassifier, Trainer, UsageError
from trainer.settings.flags import parse_config


class SlowData(torch.utils.data.Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        time.sleep(0.002)
        return torch.ones(4) * index, index % 3


class Slow(Trainer):
    fails_at = None

    def compute_loss(self, batch):
        if self.progress.step == self.fails_at:
            raise OSError("The node is lost.")
        time.sleep(0.05)
        return super().compute_loss(batch)

    def eval_step(self, batch):
        time.sleep(0.1)
        return {"loss": self.model(batch[0]).square().sum()}


def test_the_summary_divides_the_time_of_all_starts_with_the_work_that_was_repeated(monkeypatch):
    settings = {"val_data": points(9), "eval_every": 5, "log_every": 1}
    began = time.perf_counter()
    with monkeypatch.context() as patches, pytest.raises(OSError, match="lost"):
        patches.setattr(Slow, "fails_at", 9)
        fit(Slow, None, SlowData(), **settings)
    assert read_summary()["seconds"]["repeated"] == 0
    fit(Slow, None, SlowData(), **settings)
    seconds = read_summary()["seconds"]
    assert seconds["steps"] >= 10 * 0.05 and seconds["data"] >= 8 * 0.024 and seconds["evaluations"] >= 2 * 0.1
    assert seconds["repeated"] >= 4 * 0.074 and seconds["saves"] > 0
    assert sum(seconds.values()) < time.perf_counter() - began
    assert re.search(r"Time  .*steps \d+%, data \d+%.*repeated \d+%", Path("run/log.txt").read_text())
    assert fit(Slow, None, SlowData(), **settings).fit()["seconds"] == seconds


@pytest.mark.parametrize("ranks", [1, 2])
def test_some_steps_of_a_real_run_are_profiled_and_it_keeps_its_bits(ranks):
    def table(name):
        return float(re.search(rf"  {name} +([\d.,]+) ", Path("run/log.txt").read_text())[1].replace(",", ""))

    on_ranks(ranks, fit_slowly, output="plain")
    on_ranks(ranks, fit_slowly, profile_steps="3:5")
    assert_same_run("plain", "run")
    names = [event.get("name") for event in json.loads(Path("run/profile-3-5.json").read_text())["traceEvents"]]
    assert [names.count(name) for name in ("data", "forward", "backward", "optimizer", "save")] == [3, 3, 3, 3, 1]
    assert table("forward") >= 50 and table("data") >= 24 / ranks and table("sums") > 0 and table("aten::linear") > 0


def fit_slowly(**settings):
    fit(Slow, None, SlowData(), **settings)


def test_a_range_beyond_the_run_is_cut_or_named_and_a_bad_one_refused():
    fit(profile_steps="9:99")
    fit(profile_steps="11:12", output="short")
    assert Path("run/profile-9-10.json").exists() and "has no effect" in Path("short/log.txt").read_text()
    for text in "0:3", "5:2", "3-5":
        with pytest.raises(UsageError, match="--profile-steps"):
            Trainer.Config(profile_steps=text)


def test_the_help_of_train_is_the_classifiers_and_needs_neither_timm_nor_the_compiler(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    ended = launch("-X", "importtime", "-m", "trainer", "train", "digits", "--help")
    imported = set(re.findall(r"\| +([\w.]+)$", ended.stderr, re.MULTILINE))
    assert "trainer.settings.flags" in imported and not imported & {"timm", "torchvision", "torch._dynamo"}
    with pytest.raises(SystemExit):
        parse_config(ImageClassifier.Config, {}, ["--help"], "trainer train")
    assert capsys.readouterr().out == ended.stdout
