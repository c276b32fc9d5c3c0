"""A few float64 steps give the losses and weights that release 1.0.0 gave.

fixtures/pinned_v1.json was written by `python tests/test_pinned.py` at that release, and is never written again.
"""

import json
import os
import tempfile
from pathlib import Path

import pytest
import torch
from processes import on_ranks
from safetensors.torch import load_file
from toys import fit, last_checkpoint, mlp, points, read_metrics

from trainer import Trainer, cli

PINNED = Path(__file__).resolve().parent / "fixtures/pinned_v1.json"
SHORT = "--output run --precision fp64 --steps 4 --batch-size 16 --micro-batch-size 8 --log-every 1 --report false"
RECIPES = {
    "digits": "--model-ema --mixup 0.2",
    "adversarial_autoencoder_digits": "--img-size 8",
    "constrained_qat_digits": "--img-size 8 --bits 4 8",  # At 2 bits, exact ties round by the processor.
    "lottery_ticket_digits": "--img-size 8 --rounds 2",
    "meta_pseudo_labels_digits": "--img-size 8 --student-wait 1 --ramp-steps 3 --threshold 0.1 --finetune-steps 2",
    "repvgg_digits": "--img-size 8",
}
CASES = [*RECIPES, "weighted sampling"]


class WeightedSampling(Trainer):
    def build_loaders(self):
        weights = [(index % 5) ** 2 for index in range(len(self.train_data))]
        return {"train": self.loader(self.train_data, weights=weights, repeats=2)}, {}


def train(case):
    """Each step's losses; and for each eighth of each model, its norm and its product with a fixed vector."""
    torch.set_default_dtype(torch.float64)  # Initial weights that are drawn in float32 vary with the processor.
    if case in RECIPES:
        cli.main(["train", case, *SHORT.split(), "--warmup-steps", "1", *RECIPES[case].split()])
    else:
        model = mlp(norm=True, dropout=0.2)
        fit(WeightedSampling, model, points(50), precision="fp64", micro_batch_size=5, log_every=1)
    losses = {
        f"{name} at step {line['step']}": value
        for line in read_metrics()
        for name, value in line.items()
        if "loss" in name and not name.endswith("_max")
    }
    weights = {}
    for file in sorted(last_checkpoint().glob("*.safetensors")):
        if "." not in file.stem:
            flat = torch.cat([tensor.flatten().double() for _, tensor in sorted(load_file(file).items())])
            for number, part in enumerate(flat.chunk(8)):
                weights[f"{file.stem}, part {number}, norm"] = part.norm().item()
                weights[f"{file.stem}, part {number}, product"] = (part @ torch.arange(len(part)).cos()).item()
    return {"losses": losses, "weights": weights}


@pytest.mark.parametrize("case", CASES)
def test_the_released_losses_and_weights_stay(case):
    (found,), pinned = on_ranks(1, train, case), json.loads(PINNED.read_text())[case]
    assert found["losses"] == pytest.approx(pinned["losses"], rel=1e-9, abs=1e-9)
    assert found["weights"] == pytest.approx(pinned["weights"], rel=1e-8, abs=1e-8)


if __name__ == "__main__":
    results = {}
    for each in CASES:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            results[each] = train(each)
    PINNED.write_text(json.dumps(results, indent=1) + "\n")
