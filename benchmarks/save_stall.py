"""How long a save holds training up, beside torch's `dcp.async_save` and `accelerator.save_state` of the same objects.

python benchmarks/save_stall.py [--model resnet50] [--saves 7] [--folder ON_THE_DISK_TO_TEST]

A real run with AdamW and an EMA saves every few steps, and the three ways take turns. Each has a pause, in which no
step runs. The two that write in the background also slow the following steps, which is measured against later steps.
"""

import argparse
import contextlib
import shutil
import statistics
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import timm
import torch
import torch.distributed.checkpoint as dcp
from rounds import ratio
from torch.utils.data import TensorDataset

from trainer import Trainer
from trainer.fit.runtime import runtime_of

TURN = 8
"""The steps from one contender's save to the next one's."""
CONTENDERS = "Trainer", "dcp.async_save", "save_state"
ROUND = TURN * len(CONTENDERS)


class Timed(Trainer):
    """Notes how long each step took, and the gap before it, in which one of the contenders may save."""

    def start_phase(self, phase):
        self.gaps, self.steps = [], []
        self.peers_folder = Path(self.config.output).with_name("peers")
        self.ended = perf_counter()

    def train_step(self, batches):
        if self.progress.step == 1:
            self.accelerator.prepare(self.model, self.optimizers["model"])
            self.accelerator.register_for_checkpointing(self.ema)
        if self.progress.step % ROUND == TURN:
            parts = {"model": self.model, "ema": self.ema, "optimizer": self.optimizers["model"]}
            self.written = dcp.async_save(parts, checkpoint_id=self.peers_folder, no_dist=True)
        elif self.progress.step % ROUND == 2 * TURN:
            self.accelerator.save_state(self.peers_folder)
        began = self.now()
        super().train_step(batches)
        self.gaps.append(began - self.ended)
        self.steps.append(self.now() - began)
        if self.progress.step % TURN == TURN - 2:  # The turn's last step runs with nothing in the background.
            runtime_of(self).run.checkpoints.wait()
            if self.progress.step % ROUND // TURN == 1:
                self.written.result()
            shutil.rmtree(self.peers_folder, ignore_errors=True)
        self.ended = self.now()

    def now(self):
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return perf_counter()


def milliseconds(times):
    return f"{1000 * statistics.median(times):.0f} ({1000 * min(times):.0f} to {1000 * max(times):.0f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--saves", type=int, default=7)
    parser.add_argument("--folder")
    options = parser.parse_args()
    steps = (options.saves + 1) * ROUND
    data = TensorDataset(torch.randn(4 * steps, 3, 160, 160), torch.randint(1000, (4 * steps,)))
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        settings = {"steps": steps, "batch_size": 4, "save_every": ROUND, "keep": 1, "model_ema": True}
        config = Timed.Config(output=f"{folder}/run", channels_last=True, **settings)
        timed = Timed(config, model=timm.create_model(options.model), train_data=data)
        with contextlib.redirect_stdout(sys.stderr):
            timed.fit()

    usual_gap, usual_step = (statistics.median(each[TURN - 1 :: TURN]) for each in (timed.gaps, timed.steps))
    pauses = {}
    print("| Save | Pause, ms | The Trainer's pause over it | Later steps slowed by, ms |\n|---|---|---|---|")
    for turn, name in enumerate(CONTENDERS):
        saves = range(ROUND + turn * TURN, steps, ROUND)
        pauses[name] = [timed.gaps[step] - usual_gap for step in saves]
        slowed = [sum(timed.steps[step : step + TURN - 1]) - (TURN - 1) * usual_step for step in saves]
        against = ratio(pauses["Trainer"], pauses[name]) if turn else ""
        print(f"| {name} | {milliseconds(pauses[name])} | {against} | {milliseconds(slowed)} |")


if __name__ == "__main__":
    main()
