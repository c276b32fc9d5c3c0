"""A character-level GPT, with a sample of its text at each evaluation.

python gpt.py gpt.yaml --text shakespeare.txt --output runs/gpt
"""

from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from trainer import Loss, Trainer

CONTEXT, WIDTH, HEADS, LAYERS = 64, 128, 4, 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH, bias=False) for _ in range(2))
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        q, k, v = self.qkv(self.norms[0](x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.mix(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norms[1](x))))


class GPT(nn.Module):
    def __init__(self, vocabulary):
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm = nn.LayerNorm(WIDTH, bias=False)
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                is_added_to_stream = name.endswith(("mix.weight", "down.weight"))
                nn.init.normal_(weight, std=0.02 / (2 * LAYERS) ** 0.5 if is_added_to_stream else 0.02)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.places.weight[: tokens.size(1)]
        return F.linear(self.norm(self.blocks(x)), self.tokens.weight)

    @torch.no_grad()
    def generate(self, length):
        tokens = torch.zeros(1, 1, dtype=torch.long, device=self.tokens.weight.device)
        for _ in range(length):
            tokens = torch.cat([tokens, self(tokens[:, -CONTEXT:])[:, -1].softmax(1).multinomial(1)], 1)
        return tokens[0].tolist()


class Corpus:
    """The first 90% of a text is trained on, and the rest validates."""

    def __init__(self, file):
        text = Path(file).read_text(encoding="utf-8")
        self.alphabet = sorted(set(text))
        numbers = {letter: number for number, letter in enumerate(self.alphabet)}
        self.parts = torch.tensor([numbers[letter] for letter in text]).tensor_split([len(text) * 9 // 10])

    def train(self, size):
        return windows(self.parts[0], size)

    def val(self, size):
        return windows(self.parts[1], size)

    def decode(self, tokens):
        return "".join(self.alphabet[token] for token in tokens)


def windows(tokens, size):
    return tokens.unfold(0, CONTEXT + 1, 1)[torch.randint(len(tokens) - CONTEXT, (size,))]


class Characters(Trainer):
    unit = "tokens"

    @dataclass
    class Config(Trainer.Config):
        text: str = "shakespeare.txt"
        """The file to learn from."""

    def build_models(self):
        self.corpus = Corpus(self.config.text)
        return {"model": GPT(len(self.corpus.alphabet))}

    def build_loaders(self):
        return {"train": self.loader(self.corpus.train)}, {"val": self.loader(self.corpus.val, batches=20)}

    def compute_loss(self, tokens):
        logits, targets = self.model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()
        return Loss(F.cross_entropy(logits, targets), weight=len(targets))

    def end_evaluation(self):
        self.log.media.text("samples", self.progress.step, self.corpus.decode(self.model.generate(200)))


if __name__ == "__main__":
    Characters.main()
