"""Each method's effect beside its baseline, over three seeds.

python benchmarks/methods.py [METHOD...] [--output FOLDER] [-- FLAGS FOR EVERY RUN]

Figures are those of the last step, so that validation chooses nothing. Each run has one core, and the same command
resumes them.
"""

import argparse
import contextlib
import json
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from trainer import AdversarialAutoencoder, RepVGG, cli
from trainer.tasks.methods.adversarial_autoencoder import cluster_scores


def train(run, recipe, flags):
    """The lines of the run's metrics.jsonl."""
    with contextlib.redirect_stdout(sys.stderr):
        cli.main(["train", f"{recipe}_digits", "--output", str(run), *flags])
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def validation_set(task, run):
    """The run's last weights, and all its validation images and labels."""
    batches = []
    with contextlib.redirect_stdout(sys.stderr):
        loaded = task.load(max(run.glob("checkpoints/step-*")))
        loaded.measure(lambda batch: batches.append(batch) or torch.zeros(()), loaded.loaders["val"])
    return loaded, *map(torch.cat, zip(*batches, strict=True))


def constrained_qat(folder, flags):
    constrained = train(folder / "constrained", "constrained_qat", flags)[-1]
    free = train(folder / "free", "constrained_qat", [*flags, "--dual-lr", "0"])[-1]
    figures = {}
    for label, row in ("with constraints", constrained), ("without", free):
        slacks = [value for name, value in row.items() if name.startswith("train/slack/") and "output" not in name]
        figures[f"2-bit top-1 {label}"] = row["val/2bit_top1"]
        figures[f"32-bit top-1 {label}"] = row["val/32bit_top1"]
        figures[f"mean layer slack {label}"] = statistics.fmean(slacks)
    return figures


@torch.no_grad()
def repvgg(folder, flags):
    figures = {}
    for label, more in ("faded", []), ("kept", ["--fade", "none"]):
        with torch.enable_grad():
            last = train(folder / label, "repvgg", [*flags, *more, "--precision", "fp32"])[-1]
        loaded, images, _ = validation_set(RepVGG, folder / label)
        models = loaded.model.eval(), loaded.export_models()["model"]
        figures[f"top-1, branches {label}"] = last["val/top1"]
        figures[f"largest change of a logit, branches {label}"] = (
            (models[0](images) - models[1](images)).abs().max().item()
        )

    def seconds(model):
        began = time.perf_counter()
        model(images)
        return time.perf_counter() - began

    ratios = [seconds(models[0]) / seconds(models[1]) for _ in range(30)]
    return figures | {"speed-up from folding": statistics.median(ratios)}


def adversarial_autoencoder(folder, flags):
    last = train(folder, "adversarial_autoencoder", flags)[-1]
    _, images, labels = validation_set(AdversarialAutoencoder, folder)
    pixels = cluster_scores(images.flatten(1).numpy(), labels.numpy())
    return {f"{name} on codes": last[f"val/{name}"] for name in pixels} | {
        f"{name} on pixels": pixels[name] for name in pixels
    }


def lottery_ticket(folder, flags):
    dense, *_, control, ticket = (row for row in train(folder, "lottery_ticket", flags) if "val/top1" in row)
    rows = {"dense": dense, "ticket": ticket, "re-initialised": control}
    return {f"top-1 {name}": row["val/top1"] for name, row in rows.items()} | {"sparsity": ticket["val/sparsity"]}


def meta_pseudo_labels(folder, flags):
    taught = train(folder / "taught", "meta_pseudo_labels", flags)[-1]
    alone = train(folder / "alone", "meta_pseudo_labels", [*flags, "--unlabelled-ratio", "0"])[-1]
    return {"top-1 with pseudo labels": taught["val/top1"], "top-1 on the labels alone": alone["val/top1"]}


METHODS = {
    f.__name__: f for f in (constrained_qat, repvgg, adversarial_autoencoder, lottery_ticket, meta_pseudo_labels)
}


def main():
    split = [*sys.argv, "--"].index("--")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("methods", nargs="*", default=list(METHODS), metavar="METHOD", help=", ".join(METHODS))
    parser.add_argument("--output", type=Path, default=Path("runs/methods"))
    parser.add_argument("--seeds", nargs="+", default=["0", "1", "2"])
    args = parser.parse_args(sys.argv[1:split])
    more = sys.argv[split + 1 :]
    with ProcessPoolExecutor(initializer=torch.set_num_threads, initargs=[1]) as pool:
        runs = {
            method: [
                pool.submit(METHODS[method], args.output / method / seed, ["--seed", seed, "--workers", "0", *more])
                for seed in args.seeds
            ]
            for method in args.methods
        }
        for method, seeds in runs.items():
            results = [each.result() for each in seeds]
            for name in results[0]:
                values = [result[name] for result in results]
                by_seed = ", ".join(f"{value:.3g}" for value in values)
                print(f"| {method} | {name} | {statistics.fmean(values):.3g} | {by_seed} |", flush=True)


if __name__ == "__main__":
    main()
