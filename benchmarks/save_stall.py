"""How long a save holds training up, beside `accelerator.save_state` of the same objects.

python benchmarks/save_stall.py [--model resnet50] [--saves 7] [--folder ON_THE_DISK_TO_TEST]

A real run with AdamW and an EMA saves every few steps. Between its saves, and once they are on disk, Accelerate saves.
"""

import argparse
import shutil
import statistics
import tempfile
from pathlib import Path
from time import perf_counter

import timm
import torch
from torch.utils.data import TensorDataset

from trainer import Trainer

EVERY = 8


class Timed(Trainer):
    """Notes how long each step took, and the gap before it, in which the Trainer saves."""

    def start_phase(self, phase):
        self.gaps, self.steps, self.theirs, self.ended = {}, {}, [], perf_counter()

    def train_step(self, batches):
        step = self.progress.step
        self.gaps[step] = self.now() - self.ended
        if step % EVERY == EVERY - 2:
            self._run_on_disk.checkpoints.wait()
            self.theirs.append(self.save_as_accelerate_does(Path(self.config.output).with_name("theirs")))
        began = self.now()
        super().train_step(batches)
        self.ended = self.now()
        self.steps[step] = self.ended - began

    def save_as_accelerate_does(self, folder):
        if not self.theirs:
            self.accelerator.prepare(self.model, self.optimizers["model"])
            self.accelerator.register_for_checkpointing(self._weight_average.module)
        began = self.now()
        self.accelerator.save_state(folder)
        seconds = self.now() - began
        shutil.rmtree(folder)
        return seconds

    def now(self):
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return perf_counter()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--saves", type=int, default=7)
    parser.add_argument("--folder")
    options = parser.parse_args()
    steps = (options.saves + 1) * EVERY
    data = TensorDataset(torch.randn(4 * steps, 3, 160, 160), torch.randint(1000, (4 * steps,)))
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        settings = {"steps": steps, "batch_size": 4, "save_every": EVERY, "keep": 1, "model_ema": True}
        config = Timed.Config(output=f"{folder}/run", channels_last=True, **settings)
        timed = Timed(config, model=timm.create_model(options.model), train_data=data)
        timed.fit()

    saves = range(EVERY, steps, EVERY)
    usual_gap, usual_step = (statistics.median(each[step - 1] for step in saves) for each in (timed.gaps, timed.steps))
    stalls = [timed.gaps[step] - usual_gap for step in saves]
    slowed = [sum(timed.steps[step + later] - usual_step for later in range(EVERY - 2)) for step in saves]
    theirs = statistics.median(timed.theirs)
    for name, times in ("save_state", timed.theirs), ("our stall", stalls), ("later steps slowed by", slowed):
        middle = statistics.median(times)
        spread = f"{1000 * min(times):.0f} to {1000 * max(times):.0f}"
        print(f"{name:22} {1000 * middle:6.0f} ms ({spread})  {middle / theirs:.2f}×")
    print(f"{'our first stall':22} {1000 * stalls[0]:6.0f} ms")


if __name__ == "__main__":
    main()
