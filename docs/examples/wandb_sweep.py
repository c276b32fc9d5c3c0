"""A sweep of Weights & Biases. The Trainer joins the run that the agent has opened, and logs its metrics there.

python wandb_sweep.py
"""

import wandb

from trainer import ImageClassifier

SETTINGS = {"data": "digits", "model": "fastnet", "model_kwargs": {"widths": [16, 32]}, "img_size": 16, "epochs": 3}
SWEEP = {
    "method": "bayes",
    "metric": {"name": "val/top1", "goal": "maximize"},
    "parameters": {
        "lr": {"distribution": "log_uniform_values", "min": 1e-5, "max": 0.1},
        "weight_decay": {"values": [0, 0.05]},
    },
}


def trial():
    with wandb.init() as run:
        chosen = {name: run.config[name] for name in SWEEP["parameters"]}
        ImageClassifier(ImageClassifier.Config(output=f"runs/wandb/{run.id}", **SETTINGS, **chosen)).fit()


if __name__ == "__main__":
    wandb.agent(wandb.sweep(SWEEP, project="digits"), trial, count=5)
