"""The moving average of a model's weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy

import torch
from timm.utils import ModelEmaV3
from torch import Tensor, nn

from trainer.errors import UsageError
from trainer.step.buffers import buffer_slots


class Ema(ModelEmaV3):
    """timm's average with its warm-up, over parameters and running statistics. Other buffers are copied.

    timm's own update averages a tied weight twice, and every float buffer, a mask or a schedule too.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        # SyncBatchNorm's group of ranks cannot be copied, so the copy is told to share it.
        groups = {id(group): group for layer in model.modules() if (group := getattr(layer, "process_group", None))}
        super().__init__(nn.Identity(), decay=decay, use_warmup=True)
        try:
            self.module = deepcopy(model, groups).eval()
        except (RuntimeError, TypeError) as error:
            raise UsageError(f"--model-ema needs a copy of the model, which cannot be made: {error}") from error
        self.module.requires_grad_(False)
        self._weights = list(zip(self.module.parameters(), model.parameters(), strict=True))
        self._slots = list(zip(buffer_slots(self.module).values(), buffer_slots(model).values(), strict=True))

    def apply_update_(self, model: nn.Module, decay: float) -> None:
        averaged: list[tuple[Tensor, Tensor]] = []
        copied: dict[torch.dtype, list[tuple[Tensor, Tensor]]] = {}  # One dtype a call is much faster on a GPU.
        for name, mine, theirs in self._pairs():
            if mine.is_floating_point() and name in ("parameter", "running_mean", "running_var"):
                averaged.append((mine, theirs))
            else:
                copied.setdefault(mine.dtype, []).append((mine, theirs))
        if averaged:
            torch._foreach_lerp_([mine for mine, _ in averaged], [theirs for _, theirs in averaged], 1 - decay)
        for pairs in copied.values():
            torch._foreach_copy_([mine for mine, _ in pairs], [theirs for _, theirs in pairs])

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Lend the averaged values to the model itself, so that any reference to it sees them."""

        def swap() -> None:
            for _, mine, theirs in self._pairs():
                mine.data, theirs.data = theirs.data, mine.data

        swap()
        try:
            yield
        finally:
            swap()

    def _pairs(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        for mine, theirs in self._weights:
            yield "parameter", mine, theirs
        for (my_layer, name), (their_layer, _) in self._slots:
            yield name, getattr(my_layer, name), getattr(their_layer, name)
