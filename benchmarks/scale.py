"""What a large job costs beside its training: the order of 30 million samples, 200 MB of Rows, and a long history.

python benchmarks/scale.py

Each is measured in new processes. Memory is the growth of the peak resident size, which is read from Linux's /proc.
"""

import contextlib
import importlib
import io
import json
import re
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from torch.utils.data import TensorDataset

from trainer import Rows, Trainer, cli
from trainer.core.layout import Layout
from trainer.data.loader import Loader
from trainer.data.order import OrderSettings
from trainer.tools.check.ranks import run_ranks

SAMPLES, BATCH_SIZE, LINES = 30_000_000, 1024, 500_000


def resident(name):
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measured(work):
    Path("/proc/self/clear_refs").write_text("5")
    before, began = resident("VmRSS"), time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        work()
    return {"seconds": round(time.perf_counter() - began, 1), "MB": round((resident("VmHWM") - before) / 1e6)}


def order(is_weighted):
    weights = torch.rand(SAMPLES) if is_weighted else None

    def list_an_epoch():
        loader = Loader(range(SAMPLES), torch.device("cpu"), weights=weights)
        stream = loader.order(OrderSettings(BATCH_SIZE, Layout(1, 1, 0), 0))
        for step in range(stream.steps_per_epoch + 1):
            stream.indices(step)

    cost = measured(list_an_epoch)
    return cost | {"bytes a sample": round(1e6 * cost["MB"] / SAMPLES, 1)}


class Embeddings(Trainer):
    def eval_step(self, batch):
        return {"codes": Rows(batch[0].expand(-1, 1000))}

    def compute_metrics(self, totals):
        return {"first": totals["codes"][0, 0]}


def rows():
    data = TensorDataset(torch.rand(50_000, 1))
    return measured(Embeddings(model=torch.nn.Identity(), val_data=data).evaluate)


class Late(Trainer):
    """Its first checkpoint is at the end of a long history."""

    def start_phase(self, phase):
        self.progress.step = LINES


def train(folder):
    config = Late.Config(output=folder, batch_size=4, log_every=1, time_limit=1e-3, steps=2 * LINES)
    Late(config, model=torch.nn.Linear(2, 2), train_data=[(torch.ones(2), 0)] * 40).fit()


def lengthen_logs(folder):
    for file in Path(folder, "metrics.jsonl"), Path(folder, "timings.jsonl"):
        line = json.loads(file.read_text())
        with file.open("w") as log:
            log.writelines(json.dumps(line | {"step": step}) + "\n" for step in range(1, LINES + 2))


def history(folder, what):
    importlib.import_module("trainer.reporting.page")
    return measured(partial(train, folder) if what == "resume" else partial(cli.main, ["report", folder]))


def main():
    results = {
        "order, shuffled": run_ranks(1, partial(order, False))[0],
        "order, weighted": run_ranks(1, partial(order, True))[0],
        "200 MB of rows, on each of two ranks": run_ranks(2, rows),
    }
    with tempfile.TemporaryDirectory() as folder:
        run_ranks(1, partial(train, folder))
        lengthen_logs(folder)
        results["resume, with its report"] = run_ranks(1, partial(history, folder, "resume"))[0]
        results["trainer report"] = run_ranks(1, partial(history, folder, "report"))[0]
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
