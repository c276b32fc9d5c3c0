"""A plain PyTorch script with length buckets and OneCycle, before and after its loop is handed to the Trainer.

python port.py
"""

import random
import re
from itertools import groupby
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.utils.data import DataLoader

from trainer import Trainer

EPOCHS = 3


def read_words():
    """The task is to guess the last letter of a word from Python's built-in help."""
    words = sorted({word for text in topics.values() for word in re.findall("[a-z]{4,12}", text)})
    letters = [torch.tensor([ord(letter) - ord("a") for letter in word]) for word in words]
    return [(each[:-1], each[-1]) for each in letters]


class LengthBuckets:
    """Each batch holds words of one length, so that it needs no padding."""

    def __init__(self, words, size):
        def length(index):
            return len(words[index][0])

        buckets = [list(bucket) for _, bucket in groupby(sorted(range(len(words)), key=length), length)]
        self.batches = [bucket[start : start + size] for bucket in buckets for start in range(0, len(bucket), size)]
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(self.batches, len(self.batches)))

    def __len__(self):
        return len(self.batches)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.recurrent, self.head = nn.Embedding(26, 32), nn.GRU(32, 64), nn.Linear(64, 26)

    def forward(self, letters):
        return self.head(self.recurrent(self.embedding(letters.T))[1][0])


torch.manual_seed(0)
words = read_words()
train_set, val_set = [word for place, word in enumerate(words) if place % 10], words[::10]
train_loader = DataLoader(train_set, batch_sampler=LengthBuckets(train_set, 64))
val_loader = DataLoader(val_set, batch_sampler=LengthBuckets(val_set, 64))
model = Reader()
loss_fn = nn.CrossEntropyLoss(label_smoothing=0.1)
optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.01)
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, epochs=EPOCHS, steps_per_epoch=len(train_loader))


def before():
    for epoch in range(EPOCHS):
        train_loader.batch_sampler.set_epoch(epoch)
        model.train()
        for letters, last in train_loader:
            optimizer.zero_grad()
            loss_fn(model(letters), last).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
        model.eval()
        with torch.no_grad():
            hits = sum((model(letters).argmax(1) == last).sum().item() for letters, last in val_loader)
    return 100 * hits / len(val_set)


def after():
    config = Trainer.Config(epochs=EPOCHS, clip_grad=1.0, precision="fp32", output="runs/port")
    trainer = Trainer(
        config,
        model=model,
        train_data=train_loader,
        val_data=val_loader,
        loss_fn=loss_fn,
        optimizer=optimizer,
        scheduler=scheduler,
    )
    trainer.fit()
    return trainer.evaluate()["val/top1"]


if __name__ == "__main__":
    print(after())
