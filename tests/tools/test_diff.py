"""`trainer diff`, and the comparison of runs in a report."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from processes import command, on_ranks
from torch import nn
from torch.utils.data import TensorDataset
from toys import fit, mlp, points

from trainer import Trainer, cli
from trainer.reporting.step_record import ROW, TAKEN, read_steps


def diff(capsys, *runs):
    capsys.readouterr()
    try:
        cli.main(["diff", *(runs or ("run", "other")), "--json"])
    except SystemExit as ending:
        assert ending.code == 1
        return json.loads(capsys.readouterr().out) | {"status": 1}
    return json.loads(capsys.readouterr().out) | {"status": 0}


class Edited(Trainer):
    after = 99

    def compute_loss(self, batch):
        return F.cross_entropy(self.model(batch[0]), batch[1], label_smoothing=0.1 * (self.progress.step >= self.after))


def other_labels():
    inputs, labels = points().tensors
    return TensorDataset(inputs, labels.roll(1))


@pytest.mark.parametrize(
    ("changes", "causes", "first_step"),
    [
        ({"keep": 1, "log_every": 2, "workers": 1}, [], None),
        ({"weight_decay": 0.1}, ["settings"], 2),
        ({"micro_batch_size": 4, "precision": "bf16"}, ["settings"], 1),
        ({"model": lambda: nn.Sequential(nn.Linear(4, 16), *mlp()[1:])}, ["initial weights"], 1),
        ({"train_data": other_labels}, ["data"], 1),
        ({"model": lambda: nn.Sequential(mlp()[0], nn.Softsign(), *mlp()[2:])}, ["program"], 1),
        ({"after": 6}, ["program"], 7),
    ],
    ids=["harmless", "setting", "cut", "weights", "data", "layer", "loss"],
)
def test_it_names_the_cause_and_the_first_step(changes, causes, first_step, capsys, monkeypatch):
    fit(Edited)
    changes = {name: value() if callable(value) else value for name, value in changes.items()}
    monkeypatch.setattr(Edited, "after", changes.pop("after", 99))
    fit(Edited, output="other", **changes)
    found = diff(capsys)
    assert (found["causes"], found["first_step"]) == (causes, first_step)
    assert (found["same"], found["status"]) == (not causes, bool(causes))
    assert (found["tensor"] or {}).get("name") == ("model.0.bias" if causes else None)


@pytest.mark.parametrize("bitwise", [False, True])
def test_other_ranks_are_a_difference_of_arithmetic_unless_the_bits_are_the_same(bitwise, capsys):
    settings = {"micro_batch_size": 3, "bitwise": bitwise, "steps": 30}
    fit(**settings)
    on_ranks(2, fit_quietly, output="other", **settings)
    found = diff(capsys)
    assert (found["same"], found["causes"]) == (bitwise, [] if bitwise else ["arithmetic"])
    assert found["differences"]["arithmetic"]["the number of ranks"] == ["1", "2"]


def fit_quietly(**settings):
    fit(**settings)


def test_it_finds_one_step_among_a_million_in_a_record_of_24_megabytes(capsys):
    fit()
    shutil.copytree("run", "other")
    rows = np.zeros(10**6, ROW)
    rows["step"], rows["flags"], rows["loss"] = np.arange(1, 10**6 + 1), TAKEN, 1
    header = Path("run/steps.bin").read_bytes()[:24]
    Path("run/steps.bin").write_bytes(header + rows.tobytes())
    rows["grad_norm"][876_543] = 2
    Path("other/steps.bin").write_bytes(header + rows.tobytes())
    assert len(read_steps(Path("run"))) == 10**6 and diff(capsys)["first_step"] == 876_544


def test_runs_without_a_record_are_compared_by_their_logs_and_weights(capsys):
    fit(log_every=4)
    fit(log_every=4, weight_decay=0.1, output="other")
    Path("run/steps.bin").unlink()
    assert diff(capsys)["first_step"] == 4
    text = command("diff", "run", "other").out
    assert "weight_decay: 0.0 against 0.1" in text and "model.0.bias" in text and text.endswith("in: settings.\n")
    ended = command("diff", "run", "nowhere")
    assert ended.statuses == [2] and "no run in nowhere" in ended.err


def test_a_comparison_has_the_best_run_first_and_names_other_data_and_programs():
    fit(val_data=points(), output="slow", lr=1e-5, eval_metric="loss")
    fit(val_data=points(), output="best", eval_metric="loss")
    torch.manual_seed(0)
    fit(Trainer, nn.Sequential(nn.Linear(4, 3)), other_labels(), output="unscored")
    text = command("report", "unscored", "slow", "best").out
    assert [line.split()[0] for line in text.splitlines()[1:4]] == ["best", "slow", "unscored"]
    page = Path("comparison.html").read_text()
    assert re.search(r"data: the train set<td>content 1<td>content 1<td>content 2", page)
    assert "program: the layer model.0" in page and "program: the layer model.0" in text
