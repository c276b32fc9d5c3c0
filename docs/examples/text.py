"""A character-level language model: padded batches, and a loss that is weighted by tokens.

python text.py --output runs/text
trainer eval runs/text --task text.py:Text
"""

from dataclasses import dataclass
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from trainer import Loss, Trainer

PAD, VOCABULARY = 0, 128


def read_lines():
    """Python's built-in help, a line a sample."""
    lines = sorted({line.strip() for text in topics.values() for line in text.splitlines()})
    return [torch.tensor(list(line.encode())) for line in lines if line.isascii() and 8 <= len(line) <= 60]


def pad(lines):
    return pad_sequence(lines, batch_first=True, padding_value=PAD)


class NextCharacter(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, width), nn.Linear(width, VOCABULARY)
        self.recurrent = nn.GRU(width, width, batch_first=True)

    def forward(self, tokens):
        return self.head(self.recurrent(self.embedding(tokens))[0])


class Text(Trainer):
    @dataclass
    class Config(Trainer.Config):
        width: int = 64
        """Size of the embedding and of the hidden state."""
        epochs: int = 3
        batch_size: int = 32
        lr: float = 0.01

    def build_models(self):
        return {"model": NextCharacter(self.config.width)}

    def build_loaders(self):
        lines = read_lines()
        train, val = [line for place, line in enumerate(lines) if place % 10], lines[::10]
        return {"train": self.loader(train, collate_fn=pad)}, {"val": self.loader(val, collate_fn=pad)}

    def compute_loss(self, tokens):
        """With no `eval_step`, this is also what evaluation averages, by the same weights."""
        targets = tokens[:, 1:]
        loss = F.cross_entropy(self.model(tokens[:, :-1]).transpose(1, 2), targets, ignore_index=PAD)
        return Loss(loss, weight=(targets != PAD).sum())

    def compute_metrics(self, totals):
        loss = super().compute_metrics(totals)["loss"]
        return {"perplexity": loss.exp(), "loss": loss}


if __name__ == "__main__":
    Text.main()
