"""For --watch: each layer's norms, in the steps that are logged."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from trainer.core.distributed import gather_objects
from trainer.reporting.layers import Activations, norms_by_layer
from trainer.step.update import Updater

if TYPE_CHECKING:
    from trainer.trainer import Trainer


class LayerWatch:
    def __init__(self, task: "Trainer", updater: Updater) -> None:
        self._task = task
        self._kinds = task.config.watch or ()
        self._norm = updater.norm
        activations = Activations(task.models, is_left_out=lambda: updater.is_padding)
        self._activations = activations if "activations" in self._kinds else None
        self._gradients: dict[str, Tensor] = {}
        self._is_watching = False

    def will_be_logged(self) -> bool:
        config, progress = self._task.config, self._task.progress
        step, phase_step = progress.step + 1, progress.phase_step + 1
        ends_interval = (
            step % config.eval_every == 0 if config.eval_every else phase_step % progress.steps_per_epoch == 0
        )
        return ends_interval or step % config.log_every == 0 or phase_step == progress.phase_length

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._is_watching = True
        try:
            with self._activations.measuring() if self._activations else nullcontext():
                yield
        finally:
            self._is_watching = False

    def note_gradients(self, parameters: list[torch.nn.Parameter]) -> None:
        """Those of the global batch, before they are clipped."""
        if self._is_watching and "grads" in self._kinds:
            # A closure may compute them again, at other weights.
            self._gradients = norms_by_layer(self._task.models, self._norm, set(parameters)) | self._gradients

    def take_metrics(self) -> dict[str, float]:
        """Every rank must call it."""
        task = self._task
        gradients, self._gradients = self._gradients, {}
        weights = norms_by_layer(task.models, self._norm) if "weights" in self._kinds else {}
        found = {"grads": _read(gradients), "weights": _read(weights)}
        if self._activations:
            found["activations"] = self._activations.take(partial(gather_objects, task.accelerator))
        return {f"layers/{kind}/{name}": norm for kind, norms in found.items() for name, norm in norms.items()}


def _read(norms: dict[str, Tensor]) -> dict[str, float]:
    return dict(zip(norms, torch.stack(list(norms.values())).tolist(), strict=True)) if norms else {}
