"""wandb and TensorBoard, read back from the real clients' files. Any server that wandb is given is the test's own."""

import json
import runpy
import socket
import sys
from pathlib import Path

import pytest
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, GeneralTracker
from processes import ROOT, command, launch, start
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toys import Killable, fit, points, read_metrics, read_summary

from trainer import Trainer, UsageError


@pytest.fixture
def env(tmp_path):
    """No key, and a server that accepts and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as silent:
        own = {f"WANDB_{name}_DIR": str(tmp_path / "home") for name in ("CONFIG", "CACHE", "DATA")}
        own |= {"WANDB_BASE_URL": f"http://127.0.0.1:{silent.getsockname()[1]}", "WANDB_ERROR_REPORTING": "false"}
        yield own | {"NETRC": str(tmp_path / "netrc"), "WANDB_API_KEY": "", "WANDB_MODE": "online"}


class Showing(Killable, Trainer):
    def end_evaluation(self):
        step, weight = self.progress.step, self.model[0].weight
        self.log.media.histogram("weights", step, weight)
        self.log.media.images("picture", step, weight.view(1, 1, 8, 8))
        self.log.media.table("table", step, [{"a": 1}])
        self.log.media.plot("plot", step, {"line": [(0, 1)]}, "x", "y")


def train(**settings):
    fit(Showing, val_data=points(), **{"steps": 12, "eval_every": 4, "log_every": 1} | settings)


def leet(what, folder, *arguments):
    return json.loads(launch("-m", "wandb", "leet", what, folder, *arguments).stdout)


def history(run="run"):
    """The ids of the starts, and all their rows."""
    starts = [leet("history", each, "--keys", "*") for each in sorted(Path(run).glob("wandb/offline-run-*"))]
    return {each["run_id"] for each in starts if each["rows"]}, [row for each in starts for row in each["rows"]]


def losses(rows):
    return [(row["step"], row["train/loss"], row.get("val/top1")) for row in rows]


def test_kills_leave_each_step_once_in_one_wandb_run_and_in_tensorboard(env):
    both = {"tracker": ["wandb", "tensorboard"], "micro_batch_size": 6}
    assert start(2, train, **both, env=env | {"KILL_AFTER": 6}).statuses == [-9, -9]
    start(1, train, **both, time_limit=0.001, env=env)
    ended = start(2, train, **both, env=env)
    assert ended.statuses == [0, 0] and "warning" not in ended.out
    assert ended.out.count("has no API key, and records offline. To upload: wandb sync") == 1
    ids, rows = history()
    assert len(ids) == 1 and losses(rows) == losses(read_metrics())
    latest = Path("run/wandb/latest-run")
    summary = leet("summary", latest)
    assert summary["config"]["lr"] == 0.05 and "speed/samples_per_second" in rows[-1]
    assert list(latest.glob("files/media/images/picture_*.png")) and list(latest.glob("files/media/table/table_*"))
    assert b"weights" in next(latest.glob("*.wandb")).read_bytes()

    board = EventAccumulator("run/tensorboard", {"scalars": 0, "histograms": 0, "images": 0}).Reload()
    expected = [(line["step"], pytest.approx(line["train/loss"])) for line in read_metrics()]
    assert [(event.step, event.value) for event in board.Scalars("train/loss")] == expected
    assert [(event.step, event.histogram_value.num) for event in board.Histograms("weights")] == [
        (step, 64) for step in (4, 8, 12)
    ]
    assert [event.step for event in board.Images("picture")] == [4, 8, 12]


def train_impatiently():
    sys.modules["trainer.reporting.trackers"]._CONNECT_SECONDS = 2
    train(tracker="wandb")


def test_a_server_that_does_not_answer_means_offline(env):
    ended = start(1, train_impatiently, env=env | {"WANDB_API_KEY": "0" * 40})
    assert "could not connect" in ended.out and "wandb sync" in ended.out, ended.out + ended.err
    assert losses(history()[1]) == losses(read_metrics())


def trial():
    import wandb

    with wandb.init(mode="offline", id="mine", dir="own", config={"lr": 0.02}) as run:
        run.log({"before": 1}, step=1000)
        train(lr=run.config.lr)
        run.log({"after": 1})


def test_an_open_run_is_joined_and_left_open(env):
    Path("own").mkdir()
    assert start(1, trial, env=env).statuses == [0]
    ids, rows = history("own")
    assert ids == {"mine"} and rows[-1]["after"] == 1
    assert losses(row for row in rows if "step" in row) == losses(read_metrics())


def test_the_sweep_examples_trial_trains_with_the_agents_values(env):
    Path("trial.yaml").write_text("lr: {value: 0.002}\nweight_decay: {value: 0.05}\nwandb_version: 1\n")
    env |= {"WANDB_SWEEP_ID": "sweep", "WANDB_RUN_ID": "trial", "WANDB_SWEEP_PARAM_PATH": "trial.yaml"}
    on_agent = start(1, run_sweep_trial, env=env | {"WANDB_MODE": "offline"})
    assert on_agent.statuses == [0], on_agent.err
    assert "lr: 0.002" in Path("runs/wandb/trial/config.yaml").read_text()
    assert history(".")[1][-1]["val/top1"] == read_metrics("runs/wandb/trial")[-1]["val/top1"]


def run_sweep_trial():
    runpy.run_path(str(ROOT / "docs/examples/wandb_sweep.py"))["trial"]()


def test_an_agents_command_line_and_environment_make_a_trial(env):
    Path("trial.yaml").write_text("lr: {value: 0.002}\nwandb_version: 1\n")
    env |= {"WANDB_SWEEP_ID": "sweep", "WANDB_RUN_ID": "trial", "WANDB_SWEEP_PARAM_PATH": "trial.yaml"}
    flags = "--lr=0.002", "--batch_size=16", "--model_ema=True", "--scale=[0.5, 1]", "--steps=2", "--output=run"
    ended = command("train", "digits", *flags, env=env | {"WANDB_MODE": "offline"})
    ids, rows = history()
    assert ids == {"trial"} and rows[-1]["val_ema/top1"] == read_metrics()[-1]["val_ema/top1"]
    assert "WARNING" not in ended.err


def test_any_of_accelerates_trackers_is_served_and_its_failure_ends_nothing(monkeypatch, capsys):
    seen = []

    class Flaky(GeneralTracker):
        name, requires_logging_directory, tracker = "flaky", False, None

        def __init__(self, project):
            seen.append(project)

        def log(self, values, step):
            seen.append(step)
            if step == 3:
                raise ConnectionError("gone")

    monkeypatch.setitem(LOGGER_TYPE_TO_CLASS, "flaky", Flaky)
    train(tracker="flaky", project="mine")
    assert seen == ["mine", 1, 2, 3] and read_summary()["status"] == "finished"
    assert capsys.readouterr().out.count("flaky has failed") == 1


@pytest.mark.parametrize(("name", "message"), [("wanb", "Did you mean wandb"), ("aim", "pip install aim")])
def test_a_tracker_that_is_unknown_or_missing_is_refused(name, message):
    with pytest.raises(UsageError, match=message):
        train(tracker=name)
    assert not Path("run").exists()
