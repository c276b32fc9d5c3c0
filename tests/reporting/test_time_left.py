"""What the console and the report say of a run's length."""

import re
from pathlib import Path

from toys import fit, write_images

from trainer import ImageClassifier
from trainer.reporting import display


def test_the_time_left_is_right_under_progressive_resizing(monkeypatch, capsys):
    """On a clock by which a step takes a second for each 16 pixels."""
    clock = [0.0]
    monkeypatch.setattr(display, "perf_counter", lambda: clock[0])

    class Timed(ImageClassifier):
        def train_step(self, batches):
            clock[0] += batches[0][0].shape[-1] ** 2 / 16
            super().train_step(batches)

    settings = {"model": "toys:Stateful", "img_size": 16, "train_img_size": [8, 8, 12, 16], "steps": 14, "workers": 0}
    Timed(Timed.Config(data=write_images("data"), batch_size=4, log_every=1, report=False, **settings)).fit()
    costs = [4] * 7 + [9] * 4 + [16] * 3
    shown = re.findall(r"step (\d+)/14 .*ETA 0:(\d\d):(\d\d)", capsys.readouterr().out)
    assert clock[0] == sum(costs) + costs[-1] and len(shown) == 11
    assert [60 * int(minutes) + int(seconds) for _, minutes, seconds in shown] == [
        sum(costs[int(step) :]) for step, *_ in shown
    ]


def test_the_report_of_a_run_that_is_counted_in_steps_shows_no_epochs():
    fit(report=True)
    fit(output="in epochs", report=True, steps=None, epochs=1)
    assert ["<dt>epochs<" in Path(run, "report.html").read_text() for run in ("run", "in epochs")] == [False, True]
