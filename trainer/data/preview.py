"""Showing the images that training really gets."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from trainer.data.image_settings import PreprocessingSettings
from trainer.reporting.media import Media

_IMAGES, _LARGEST_SIDE = 32, 112


class Preview:
    """Stands in for a loader's `on_device`, and logs a grid of the first batch that passes in a run."""

    def __init__(self, finish: Callable[[Any], Any], settings: PreprocessingSettings, media: Media) -> None:
        self._finish, self._settings, self._media, self._shown = finish, settings, media, False

    def __call__(self, batch: Any) -> Any:
        batch = self._finish(batch)
        if not self._shown and self._media.folder:
            self._shown, has_views = True, isinstance(batch[0], list)
            name = "augmented training views" if has_views else "augmented training images"
            if not any(self._media.folder.glob(f"{name}/step-*")):  # A resumed run has it.
                self._show(name, batch[0] if has_views else [batch[0]])
        return batch

    def _show(self, name: str, views: list[torch.Tensor]) -> None:
        mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (self._settings.mean, self._settings.std))
        if views[0].ndim == 4 and len(views[0]) and {view.shape[1] for view in views} <= {len(mean), 3}:
            side = min(_LARGEST_SIDE, views[0].shape[-1])
            small = [
                F.interpolate(view[: _IMAGES // len(views)].float().cpu(), (side, side), mode="area") for view in views
            ]
            self._media.images(name, 0, (torch.stack(small, dim=1).flatten(0, 1) * std + mean).clamp(0, 1))
