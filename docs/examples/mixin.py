"""Behaviour that any task can take on: a max-norm constraint, with a setting of its own.

python mixin.py digits --max-norm 0.5
"""

from dataclasses import dataclass

import torch

from trainer import ImageClassifier


class MaxNorm:
    @dataclass
    class Config:
        max_norm: float = 1.0
        """The largest norm that the weights of one unit may have."""

    @torch.no_grad()
    def after_step(self):
        super().after_step()  # Other mixins may have work to do here too.
        for weight in self.model.parameters():
            if weight.ndim > 1:
                weight.renorm_(p=2, dim=0, maxnorm=self.config.max_norm)


class Constrained(MaxNorm, ImageClassifier):
    """Its Config has the settings of both."""


if __name__ == "__main__":
    Constrained.main()
