"""A small T5 that learns to reverse digits. Its batches hold a budget of tokens, and it is scored by what it generates.

python t5.py --output runs/t5
"""

import random
from dataclasses import dataclass

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import T5Config, T5ForConditionalGeneration

from trainer import TransformersTrainer

PAD, END, IGNORED = 0, 1, -100


def digits(count, seed):
    generator = random.Random(seed)
    return [[generator.randrange(2, 12) for _ in range(generator.randint(2, 6))] for _ in range(count)]


def collate(samples):
    inputs = pad_sequence([torch.tensor([*sample, END]) for sample in samples], True, PAD)
    labels = pad_sequence([torch.tensor([*reversed(sample), END]) for sample in samples], True, IGNORED)
    return {"input_ids": inputs, "attention_mask": inputs != PAD, "labels": labels}


class TokenBudget:
    """Samples of about the same length go together, as many as fit into the budget with their padding."""

    def __init__(self, samples, budget):
        self.batches = [[]]
        for index in sorted(range(len(samples)), key=lambda index: len(samples[index])):
            if (len(self.batches[-1]) + 1) * (len(samples[index]) + 1) > budget:
                self.batches.append([])
            self.batches[-1].append(index)

    def __iter__(self):
        return iter(random.sample(self.batches, len(self.batches)))

    def __len__(self):
        return len(self.batches)


class Reverse(TransformersTrainer):
    @dataclass
    class Config(TransformersTrainer.Config):
        budget: int = 256
        """The most tokens in a micro-batch."""
        epochs: int = 8
        lr: float = 3e-3
        eval_metric: str = "exact_match"
        lower_is_better: bool = False

    def build_models(self):
        sizes = {"vocab_size": 12, "d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_heads": 4}
        return {"model": T5ForConditionalGeneration(T5Config(decoder_start_token_id=PAD, dropout_rate=0, **sizes))}

    def build_loaders(self):
        train, val = digits(4000, seed=0), digits(200, seed=1)
        batches = DataLoader(train, batch_sampler=TokenBudget(train, self.config.budget), collate_fn=collate)
        return {"train": self.loader(batches)}, {"val": self.loader(val, collate_fn=collate, batch_size=50)}

    def eval_step(self, batch):
        labels, length = batch["labels"], batch["labels"].size(1)
        generated = self.model.generate(
            batch["input_ids"], attention_mask=batch["attention_mask"], max_new_tokens=length
        )
        generated = torch.nn.functional.pad(generated[:, 1:], (0, length + 1 - generated.size(1)))
        return {"exact_match": 100 * ((generated == labels) | (labels == IGNORED)).all(1).sum()}


if __name__ == "__main__":
    Reverse.main()
