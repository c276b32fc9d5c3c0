"""An LSTM language model that carries its state from each batch to the next: truncated backpropagation through time.

python lstm.py --output runs/lstm
"""

from dataclasses import dataclass
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from trainer import Loss, Trainer

LENGTH = 32


class Recurrent(nn.Module):
    def __init__(self, width=128):
        super().__init__()
        self.embedding, self.head = nn.Embedding(256, width), nn.Linear(width, 256)
        self.lstm = nn.LSTM(width, width, batch_first=True)

    def forward(self, tokens, state):
        outputs, state = self.lstm(self.embedding(tokens), state)
        return self.head(outputs), state


def pieces(tokens):
    """Each sample continues the one before."""
    windows = tokens.unfold(0, LENGTH + 1, LENGTH)
    return TensorDataset(windows[:, :-1], windows[:, 1:])


class Bytes(Trainer):
    unit = "tokens"

    @dataclass
    class Config(Trainer.Config):
        epochs: int = 3
        batch_size: int = 32
        lr: float = 0.01
        clip_grad: float = 0.25

    def build_models(self):
        return {"model": Recurrent()}

    def build_loaders(self):
        tokens = torch.tensor(list("".join(topics.values()).encode()))  # Python's built-in help
        parts = tokens.tensor_split([len(tokens) * 9 // 10])
        train, val = (self.loader(pieces(part), contiguous=True) for part in parts)
        return {"train": train}, {"val": val}

    def compute_loss(self, batch):
        inputs, targets = batch
        logits, self.carry["state"] = self.model(inputs, self.carry.get("state"))
        return Loss(F.cross_entropy(logits.flatten(0, 1), targets.flatten()), weight=targets.numel())


if __name__ == "__main__":
    Bytes.main()
