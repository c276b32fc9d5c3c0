"""Tiny images that lie on the device, where a whole batch is cropped, shifted and flipped at once.

The draws are made on the host as a worker makes them, and the pixels are those that a worker would give.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from trainer.core.devices import is_asynchronous
from trainer.core.seeding import CPU, seed_generators
from trainer.data.loader import Loader
from trainer.data.order import Job, whole_pass
from trainer.data.placing import Placer
from trainer.data.resident import Resident, fits_well
from trainer.tasks.vision.images.crops import mirrored, random_box, resize, resizing_weights
from trainer.tasks.vision.images.views import RandomView, View, views_at
from trainer.tasks.vision.sources.image_set import ImageSet

Take = Callable[[np.ndarray], np.ndarray | None]
"""Gives those rows of a store as one array; or None, if any is unreadable or of another size."""

_LARGEST_SIDE = 128
_IMAGES_IN_JOB = 1024


class ResidentImages(Resident):
    def __init__(
        self,
        images: ImageSet,
        shape: tuple[int, ...],
        take: Take,
        views_by_size: list[list[View]],
        has_views: bool,
        placer: Placer,
        workers: int,
    ) -> None:
        self._images = images
        self._take = take
        self._views_by_size = views_by_size
        self._has_views = has_views
        self._placer = placer
        self._workers = workers
        self._cutters = {view: _cutter_for(view, shape, placer) for views in views_by_size for view in views}
        self._held: dict[View, tuple[Tensor, np.ndarray]] = {}
        """For the views in use: the prepared images, and which of them have been filled in."""

    def is_possible(self) -> bool:
        if not all(cutter.is_possible() for cutter in self._cutters.values()):
            return False
        each = sum(max(math.prod(self._cutters[view].shape) for view in views) for views in self._views_by_size)
        return fits_well(len(self._images) * each, self._placer.device)

    def batch(self, job: Job) -> Any:
        views = views_at(job, self._views_by_size)
        if list(self._held) != views:
            self._begin_views(views, job)
        rows = np.asarray(job.indices)
        for view, (_, is_filled) in self._held.items():
            missing = np.unique(rows[~is_filled[rows]]).tolist()
            if missing and not self._fill(view, missing, self._preparing(view).__getitems__(missing)):
                return None
        seed_generators(job.seed)
        crops = [self._cutters[view].cut(prepared, rows) for view, (prepared, _) in self._held.items()]
        crops = [each.permute(0, 3, 1, 2) for each in crops]
        crops = crops if self._placer.channels_last else [each.contiguous() for each in crops]
        labels = default_collate(self._images.targets_of(job.indices))
        return self._placer.to_device([crops if self._has_views else crops[0], labels])

    def release(self) -> None:
        self._held = {}

    def _begin_views(self, views: list[View], job: Job) -> None:
        """If the steps that are left will need about all the images, the workers decode them now."""
        count, device = len(self._images), self._placer.device
        self._held = {}
        for view in views:
            with torch.inference_mode(False):
                prepared = torch.empty(count, *self._cutters[view].shape, dtype=torch.uint8, device=device)
            self._held[view] = prepared, np.zeros(count, bool)
            if job.position and (job.position[1] - job.position[0]) * len(job.indices) >= count:
                jobs = whole_pass(count, _IMAGES_IN_JOB, 0, 1, 0)
                workers = min(self._workers, len(jobs) - 1)
                with closing(Loader(self._preparing(view), CPU, workers=workers, collate_fn=list)) as loader:
                    for part, fetched in zip(jobs, loader.load(jobs), strict=True):
                        self._fill(view, part.indices, fetched.batch)

    def _preparing(self, view: View) -> "_Preparing":
        return _Preparing(self._images.rows, self._take, view, self._cutters[view].shape)

    def _fill(self, view: View, rows: list[int], pixels: list[Tensor]) -> bool:
        prepared, is_filled = self._held[view]
        if pixels:
            index = torch.tensor(rows, device="cpu")
            prepared[index.to(prepared.device, non_blocking=True)] = pixels[0].to(prepared.device, non_blocking=True)
            is_filled[rows] = True
        return bool(pixels)


class _Preparing:
    """Does to the images all that is not random. A batch is one tensor, or none if they are not all as expected."""

    def __init__(self, rows: np.ndarray, take: Take, view: View, shape: tuple[int, ...]) -> None:
        self._rows, self._take, self._view, self._shape = rows, take, view, shape

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> list[Tensor]:
        return self.__getitems__([index])

    def __getitems__(self, indices: list[int]) -> list[Tensor]:
        if (pixels := self._take(self._rows[indices])) is None:
            return []
        prepared = np.empty((len(pixels), *self._shape), np.uint8)
        if isinstance(self._view, RandomView):
            prepared[:] = resize(pixels, self._shape[0], self._shape[1], self._view.interpolation)
        else:
            self._view.crop_writer(prepared)(pixels, 0)
        return [torch.from_numpy(prepared)]


class _Cutter(ABC):
    def __init__(self, view: Any, shape: tuple[int, ...], placer: Placer) -> None:
        self.view = view
        self.shape = shape
        """That of a prepared image."""
        self._placer = placer

    def is_possible(self) -> bool:
        return not self.view.policy and self.view.size <= _LARGEST_SIDE

    @abstractmethod
    def cut(self, prepared: Tensor, rows: np.ndarray) -> Tensor:
        """The view of those images, as (images, height, width, channels)."""

    def _send(self, *parts: np.ndarray) -> Sequence[Tensor]:
        """Whole numbers with a row for each image, in one copy."""
        joined = self._placer.to_device(torch.from_numpy(np.concatenate(parts, axis=1, dtype=np.int64)))
        return joined.split_with_sizes([part.shape[1] for part in parts], dim=1)


def _cutter_for(view: View, shape: tuple[int, ...], placer: Placer) -> _Cutter:
    height, width, channels = shape
    if not isinstance(view, RandomView):
        return _Whole(view, (view.size, view.size, channels), placer)
    if view.settings.crop_padding is None:
        return _ResizedCrops(view, shape, placer)
    return _Shifts(view, (*(side * view.size // min(height, width) for side in (height, width)), channels), placer)


class _Whole(_Cutter):
    def cut(self, prepared: Tensor, rows: np.ndarray) -> Tensor:
        return prepared.index_select(0, self._placer.to_device(torch.from_numpy(rows)))


class _Shifts(_Cutter):
    def cut(self, prepared: Tensor, rows: np.ndarray) -> Tensor:
        size, padding = self.view.size, self.view.settings.crop_padding
        _, shifts, flips = self.view.draw(len(rows))
        starts = (shifts * (np.array(self.shape[:2]) + 2 * padding - size + 1)).astype(int) - padding
        offsets = np.where(flips[..., None], np.arange(size)[::-1], np.arange(size))
        lines = [mirrored(starts[:, axis, None] + offsets[:, axis], self.shape[axis]) for axis in (0, 1)]
        return _windows(prepared, *self._send(rows[:, None], *lines))


class _ResizedCrops(_Cutter):
    """Each box is resized by two products with matrices, which in float64 are exact."""

    _weights: Tensor | None = None

    def is_possible(self) -> bool:
        device, has_matrix = self._placer.device, self.view.interpolation in ("bilinear", "bicubic")
        # A CPU is faster with one image at a time, and MPS has no float64.
        return super().is_possible() and has_matrix and is_asynchronous(device) and device.type != "mps"

    def cut(self, prepared: Tensor, rows: np.ndarray) -> Tensor:
        settings, (height, width, _) = self.view.settings, self.shape
        rng, _, flips = self.view.draw(len(rows))
        boxes = np.array([random_box(height, width, settings.scale, settings.ratio, rng) for _ in rows])
        lines = [
            np.minimum(boxes[:, axis, None] + np.arange(side), side - 1) for axis, side in enumerate((height, width))
        ]
        *places, matrices = self._send(rows[:, None], *lines, 2 * (boxes[:, 2:] - 1) + flips)
        weights = self._matrices()[matrices]
        pixels = torch.einsum("bhwc,bxw->bhxc", _windows(prepared, *places).double(), weights[:, 1, :, :width])
        pixels = torch.einsum("bhxc,byh->byxc", _rounded(pixels), weights[:, 0, :, :height])
        return _rounded(pixels).to(torch.uint8, memory_format=torch.contiguous_format)

    def _matrices(self) -> Tensor:
        """For each length of a box's side, the matrix as it is and flipped."""
        if self._weights is None:
            size, side = self.view.size, max(self.shape[:2])
            weights = torch.zeros(side, 2, size, side, dtype=torch.float64, device="cpu")
            for length in range(1, side + 1):
                matrix = resizing_weights(length, size, self.view.interpolation)
                weights[length - 1, :, :, :length] = torch.stack([matrix, matrix.flip(0)])
            self._weights = weights.flatten(0, 1).to(self._placer.device)
        return self._weights


def _windows(images: Tensor, chosen: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    if not images.is_cpu:
        return images[chosen[:, :, None], rows[:, :, None], columns[:, None, :]]
    _, height, width, channels = images.shape  # A CPU selects whole pixels five times as fast.
    pixels = (chosen * height + rows)[:, :, None] * width + columns[:, None, :]
    return images.view(-1, channels).index_select(0, pixels.flatten()).view(*pixels.shape, channels)


def _rounded(pixels: Tensor) -> Tensor:
    return pixels.add_(0.5).floor_().clamp_(0, 255)
