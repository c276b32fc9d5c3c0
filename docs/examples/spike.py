"""One of 1,797 digits has been spoiled. The run names the step, and `explain` names the sample.

python spike.py
trainer explain spike.py
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

from trainer import Trainer

digits = load_digits()
images, labels = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)
images[1234] *= -10_000

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
config = Trainer.Config(epochs=1, batch_size=16, lr=0.01, output="runs/spike")
Trainer(config, model=model, train_data=TensorDataset(images, labels)).fit()
