"""report.html, `trainer report` and `trainer recipes`."""

import base64
import io
import json
import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from processes import command, launch
from sklearn.metrics import confusion_matrix
from torch.utils.data import TensorDataset
from toys import fit, mlp, points, read_metrics, read_summary, write_images

from trainer import Trainer
from trainer.recipes import SHIPPED


class Page(HTMLParser):
    def __init__(self, file="run/report.html"):
        super().__init__()
        self.tags, self.texts, self.tables, self.links = set(), [], [], []
        self._cell = None
        self.feed(Path(file).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]
        if tag == "table":
            self.tables.append([])
        elif tag == "tr":
            self.tables[-1].append([])
        elif tag in ("td", "th"):
            self._cell = self.tables[-1][-1]
            self._cell.append("")

    def handle_endtag(self, tag):
        self._cell = None if tag == "table" else self._cell

    def handle_data(self, text):
        self.texts.append(text.strip())
        if self._cell:
            self._cell[-1] += text.strip()

    def pictures(self, kind):
        found = (link.partition(",")[2] for link in self.links if link.startswith(f"data:image/{kind}"))
        return [Image.open(io.BytesIO(base64.b64decode(each))) for each in found]


def test_the_page_shows_the_best_checkpoint_and_names_stay_text():
    classes = sorted(["<script>alert(1)<", '" onload="x', "$a^$ & {{b}}"])
    flags = "--model toys:Stateful --img-size 12 --batch-size 8 --steps 4 --eval-every 1 --val-fraction 0.5 --lr 1e-4"
    ended = command("train", "--data", write_images("data", classes), *flags.split(), "--output", "run", ranks=2)
    assert ended.statuses == [0, 0] and "warning" not in ended.out
    page = Page()
    assert "script" not in page.tags and all(link.startswith(("data:", "#")) for link in page.links)
    for title in "Top-1 accuracy, %", "Loss", "Learning rate", "Samples a second", "Time spent waiting for data, %":
        assert title in page.texts
    command("eval", "run", "--model", "toys:Stateful", "--predictions", "all.json")
    rows = json.loads(Path("all.json").read_text())
    scores, (heads, *matrix) = page.tables
    assert [row[0] for row in scores[1:]] == heads[1:] == classes
    expected = confusion_matrix([row["true_label"] for row in rows], [row["label"] for row in rows], labels=classes)
    assert [[int(cell or 0) for cell in row[1:]] for row in matrix] == expected.tolist()
    wrong = sorted((row for row in rows if row["label"] != row["true_label"]), key=lambda row: -row["probability"])
    assert len(page.pictures("jpeg")) == len(wrong) > 0
    for picture, row in zip(page.pictures("jpeg"), wrong, strict=True):
        assert np.abs(np.mean(picture, (0, 1)) - np.mean(Image.open(row["file"]), (0, 1))).max() < 3
    assert len(page.pictures("png")) == 1 and Image.open("run/curves.png").width > 1000


def test_the_grid_has_the_colours_of_the_training_images():
    for name, colour in ("a", (200, 40, 90)), ("b", (10, 120, 250)):
        Path("data", name).mkdir(parents=True)
        for number in range(4):
            Image.new("RGB", (9, 9), colour).save(f"data/{name}/{number}.png")
    flags = "--data data --model toys:Stateful --img-size 8 --batch-size 8 --val-fraction 0 --steps 1 --output run"
    command("train", *flags.split())
    (grid,) = Page().pictures("png")
    assert {colour for _, colour in grid.getcolors()} == {(0, 0, 0), (200, 40, 90), (10, 120, 250)}


def test_many_classes_get_their_most_confused_pairs_and_a_small_page():
    data = TensorDataset(torch.randn(3000, 4, generator=torch.Generator().manual_seed(0)), torch.arange(3000) % 1000)
    trainer = fit(model=mlp(1000), train_data=data, val_data=data, steps=1, report=True)
    worst, others, pairs = Page().tables
    matrix = confusion_matrix(data.tensors[1], trainer.model(data.tensors[0]).argmax(1))
    np.fill_diagonal(matrix, 0)
    assert [int(count) for *_, count in pairs[1:]] == sorted(matrix.flatten())[::-1][:25]
    assert all(matrix[int(label), int(guess)] == int(count) for label, guess, count in pairs[1:])
    assert len(worst) + len(others) == 1002 and Path("run/report.html").stat().st_size < 400_000


def test_it_is_refreshed_while_training_with_a_tasks_own_plots(monkeypatch):
    class Plotting(Trainer):
        def end_evaluation(self):
            step = self.progress.step
            self.log.media.plot("mine", step, {"_$rising$": [(0, 0), (step, 1)]}, x="$time$", y="height")
            self.log.media.histogram("weights", step, self.model[0].weight)
            self.log.media.table("rows", step, [{"name": "<b>", "size": 3}])
            if step == 8:
                self.meanwhile = Path("run/report.html").read_text()

    monkeypatch.setattr("trainer.reporting.log._FIRST_REPORT_SECONDS", 0)
    trainer = fit(Plotting, val_data=points(), eval_every=4, report=True)
    assert "Running at step" in trainer.meanwhile and 'http-equiv="refresh"' in trainer.meanwhile
    page = Page()
    assert {"mine, at step 10", "_$rising$", "$time$", "weights, at step 10"} <= set(page.texts)
    assert [["name", "size"], ["<b>", "3"]] in page.tables and '"refresh"' not in Path("run/report.html").read_text()


def test_a_report_that_cannot_be_written_does_not_end_the_run(capsys):
    fit(steps=20, time_limit=0.001)
    Path("run/report.html").mkdir()
    fit(steps=20, report=True)
    assert read_summary()["status"] == "finished" and "the report cannot be made" in capsys.readouterr().out


def test_timings_hold_each_logged_step_once():
    fit(log_every=1, time_limit=0.001)
    fit(log_every=1)
    timings = [json.loads(line) for line in Path("run/timings.jsonl").read_text().splitlines()]
    assert [line["step"] for line in timings] == [line["step"] for line in read_metrics()]
    assert all(line["speed/samples_per_second"] > 0 and 0 <= line["speed/data_wait"] <= 100 for line in timings)


def test_several_runs_are_overlaid_with_the_settings_that_differ():
    for name, lr in ("a/run", 0.1), ("b/run", 0.2):
        fit(val_data=points(), output=name, lr=lr)
    ended = launch("-X", "importtime", "-m", "trainer", "report", "a/run", "b/run")
    assert re.search(r"a/run +finished .* 0.1\n", ended.stdout) and not re.search(r"\| +torch\n", ended.stderr)
    page = Page("comparison.html")
    assert page.tables[1] == [["Setting", "a/run", "b/run"], ["lr", "0.1", "0.2"]]
    assert {"a/run: val", "b/run: val"} <= set(page.texts) and Path("comparison.png").exists()
    refused = command("report", "a")
    assert refused.statuses == [2] and "not a run's folder" in refused.err


def test_recipes_are_listed_with_purpose_and_result_and_one_that_is_printed_runs():
    listing = command("recipes").out
    entries = re.findall(r"^(\w+)\n    \w.*?\n    Expected: \S", listing, re.MULTILINE | re.DOTALL)
    assert entries == list(SHIPPED)
    Path("mine.yaml").write_text(command("recipes", "digits").out)
    assert command("train", "mine.yaml", "--steps", 1, "--report=False").statuses == [0]
    assert "Did you mean digits?" in command("recipes", "digit").err


@pytest.mark.parametrize("figure", [float("nan"), float("inf")])
def test_a_figure_that_is_not_finite_leaves_a_gap(figure, capsys):
    class Broken(Trainer):
        def compute_metrics(self, totals):
            return {"score": figure}

    fit(Broken, val_data=points(), report=True)
    assert "score" in Page().texts and "the report cannot be made" not in capsys.readouterr().out
