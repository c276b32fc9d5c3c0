"""The GPT of docs/examples against a plain loop, from the command to its exit; and resuming late in a long run.

python benchmarks/gpt.py race TEXT [--rounds 3]
python benchmarks/gpt.py resume FOLDER [--rounds 5]

TEXT is tiny-shakespeare. Both programs evaluate on 20 batches, write a checkpoint and generate 200 characters in every
250th step. `resume` first trains a tiny model on a function for ten steps and for a million, in FOLDER, and keeps both.
"""

import argparse
import json
import math
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from rounds import race, ratio

EXAMPLE = Path(__file__).resolve().parent.parent / "docs/examples/gpt.py"


def plain(text, output):
    """It takes the example's model and corpus, and imports nothing of the Trainer's."""
    source = EXAMPLE.read_text().partition("class Characters")[0].replace("from trainer import", "# ")
    exec(source, example := {})
    torch.manual_seed(0)
    corpus = example["Corpus"](text)
    model = example["GPT"](len(corpus.alphabet))
    groups = [
        {"params": [each for each in model.parameters() if each.ndim > 1], "weight_decay": 0.1},
        {"params": [each for each in model.parameters() if each.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99))

    def loss_of(tokens):
        return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    for step in range(2000):
        decayed = 1e-4 + 9e-4 * (1 + math.cos(math.pi * (step - 100) / 1900)) / 2
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * step / 100 if step < 100 else decayed
        loss = loss_of(corpus.train(12))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        if step % 50 == 49:
            print(step + 1, loss.item())
        if step % 250 == 249:
            with torch.no_grad():
                val = statistics.mean(loss_of(corpus.val(12)).item() for _ in range(20))
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, Path(output, "last.pt"))
            Path(output, "sample.txt").write_text(corpus.decode(model.generate(200)))
    Path(output, "metrics.jsonl").write_text(json.dumps({"val/loss": val}))


def timed(*command):
    with tempfile.TemporaryDirectory() as output:
        began = time.perf_counter()
        subprocess.run([sys.executable, *command, "--output", output], check=True, stdout=subprocess.DEVNULL)
        seconds = time.perf_counter() - began
        return seconds, json.loads(Path(output, "metrics.jsonl").read_text().splitlines()[-1])["val/loss"]


def compare(text, rounds):
    contenders = {
        "Trainer": partial(timed, EXAMPLE, EXAMPLE.with_suffix(".yaml"), "--text", text),
        "plain loop": partial(timed, __file__, "plain", text),
    }
    seconds = {}
    for name, results in race(contenders, rounds).items():
        seconds[name], losses = zip(*results, strict=True)
        print(f"{name}: {statistics.median(seconds[name]):.1f} s, validation loss {losses[0]:.3f}")
    print("Time:", ratio(*seconds.values()))


def train_to(steps, output):
    from trainer import Trainer

    def draw(size):
        inputs = torch.randn(size, 4)
        return inputs, inputs.argmax(1)

    torch.manual_seed(0)
    settings = {"batch_size": 8, "sched": "constant", "log_every": 10_000, "report": False, "accept_changes": True}
    began = time.perf_counter()
    Trainer(
        Trainer.Config(output=str(output), steps=steps, **settings), model=torch.nn.Linear(4, 4), train_data=draw
    ).fit()
    return time.perf_counter() - began


def resume(folder, steps):
    """The seconds from building the Trainer to the end of one more step."""
    with tempfile.TemporaryDirectory() as scratch:
        return train_to(steps + 1, shutil.copytree(Path(folder, str(steps)), Path(scratch, "run")))


def compare_resumes(folder, rounds):
    for steps in 10, 1_000_000:
        train_to(steps, Path(folder, str(steps)))
    seconds = race({steps: partial(resume, folder, steps) for steps in (1_000_000, 10)}, rounds)
    for steps, each in seconds.items():
        print(f"Resuming at step {steps:,}: {statistics.median(each):.3f} s")
    print("Time:", ratio(*seconds.values()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["race", "resume", "plain"])
    parser.add_argument("path")
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--output", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.what == "plain":
        plain(args.path, args.output)
    elif args.what == "race":
        compare(args.path, args.rounds or 3)
    else:
        compare_resumes(args.path, args.rounds or 5)
