"""A small diffusion model of digits. It has no validation set, and draws samples from its EMA after every few epochs.

python diffusion.py --output runs/diffusion
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

from trainer import Trainer

PIXELS, LEVELS = 64, 50


def add_noise(images, noise, levels):
    """Level 0 is the image, and the last level is the noise alone."""
    angles = levels[:, None].to(images.dtype) * torch.pi / 2 / LEVELS
    return angles.cos() * images + angles.sin() * noise


class Denoiser(nn.Module):
    def __init__(self, width=256):
        super().__init__()
        self.pixels, self.levels = nn.Linear(PIXELS, width), nn.Embedding(LEVELS + 1, width)
        self.layers = nn.Sequential(nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, PIXELS))

    def forward(self, noisy, levels):
        return self.layers(self.pixels(noisy) + self.levels(levels))


class Diffusion(Trainer):
    @dataclass
    class Config(Trainer.Config):
        sample_every: int = 20
        """The number of epochs between two pictures of samples."""
        epochs: int = 100
        lr: float = 0.003
        model_ema: bool = True

    def build_models(self):
        return {"model": Denoiser()}

    def build_loaders(self):
        images = torch.tensor(load_digits().data / 8 - 1, dtype=self.dtype)
        return {"train": self.loader(TensorDataset(images))}, {}

    def compute_loss(self, batch):
        """The global generator is seeded for each micro-batch, so this noise is the same on any number of ranks."""
        (images,) = batch
        levels = torch.randint(1, LEVELS + 1, (len(images),), device=self.device)
        return F.mse_loss(self.model(add_noise(images, torch.randn_like(images), levels), levels), images)

    @torch.no_grad()
    def end_epoch(self):
        if self.progress.epoch % self.config.sample_every:
            return
        denoiser = self.ema or self.model
        images = torch.zeros(32, PIXELS, device=self.device, dtype=self.dtype)
        for level in range(LEVELS, 0, -1):
            levels = torch.full((len(images),), level, device=self.device)
            images = denoiser(add_noise(images, torch.randn_like(images), levels), levels).clamp(-1, 1)
        self.log.media.images("samples", self.progress.step, (images.view(-1, 1, 8, 8) + 1) / 2)


if __name__ == "__main__":
    Diffusion.main()
