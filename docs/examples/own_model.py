"""Your own model and dataset, with no subclass: python own_model.py"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

from trainer import Trainer

pixels, labels = (torch.tensor(array) for array in load_digits(return_X_y=True))
pixels = pixels.float() / 16
train, val = TensorDataset(pixels[:1500], labels[:1500]), TensorDataset(pixels[1500:], labels[1500:])

torch.manual_seed(0)  # The Trainer seeds only what it builds itself.
model = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 10))

config = Trainer.Config(epochs=10, batch_size=50, lr=0.01, output="runs/own_model")
Trainer(config, model=model, train_data=train, val_data=val).fit()

best = Trainer.load("runs/own_model", model=model, val_data=val)
best.log.info(f"top-1 {best.evaluate()['val/top1']:.1f}")
