"""ImageNet-style loaders for a plain Accelerate loop."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

from trainer.data.bad_images import BadImages
from trainer.data.image_batches import ImageBatches
from trainer.data.image_set import ImageSet
from trainer.data.image_settings import DataSettings, ImageSettings
from trainer.data.loader import Loader
from trainer.data.normalize import Normalize
from trainer.data.plan import Job, Layout, Stream, whole_pass
from trainer.data.sources.find import training_splits
from trainer.distributed import in_turn
from trainer.errors import UsageError
from trainer.launch.accelerator import check_ranks, cores_per_rank
from trainer.reporting.log import RunLog
from trainer.seeding import derive_seed, keep_generators


def default_workers(device: torch.device) -> int:
    """Enough to feed an accelerator; on a CPU, few, as they take cores from the model."""
    cores = cores_per_rank()
    return min(16, cores // 4 if device.type == "cpu" else max(1, cores - 1))


@dataclass(kw_only=True)
class _Settings(DataSettings, ImageSettings):
    pass


class ImageLoader:
    """This rank's batches of (normalised images, labels) on the device. It needs no `prepare`."""

    def __init__(self, loader: Loader, classes: list[str], plan: Stream | Sequence[Job]) -> None:
        self.dataset = loader.dataset
        self.classes = classes
        self._loader, self._plan, self._epoch = loader, plan, 0

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that the next iteration gives, as on resuming. Left alone, it counts up from 0."""
        self._epoch = epoch

    def __len__(self) -> int:
        return self._plan.steps_per_epoch if isinstance(self._plan, Stream) else len(self._plan)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        steps = range(self._epoch * len(self), (self._epoch + 1) * len(self))
        self._epoch += 1
        return self._load(self._plan.jobs(steps) if isinstance(self._plan, Stream) else self._plan)

    def _load(self, jobs: Iterable[Job]) -> Iterator[tuple[Tensor, Tensor]]:
        batches = self._loader.load(jobs)
        while True:
            with keep_generators(self._loader.device):  # The loop's own dropout follows its own seed.
                fetched = next(batches, None)
            if fetched is None:
                return
            yield fetched.batch


def image_loaders(
    accelerator: Accelerator,
    data: str | os.PathLike[str],
    *,
    batch_size: int = 128,
    img_size: int = 224,
    workers: int | None = None,
    validation_batch_size: int | None = None,
    val_fraction: float = 0.1,
    channels_last: bool = False,
    seed: int = 0,
    **settings: Any,
) -> tuple[ImageLoader, ImageLoader]:
    """The training and validation loaders of anything that `--data` takes.

    `batch_size` is global: each rank gets its share. `settings` are the data, preprocessing and augmentation
    flags, such as `in_chans=`, `aa=` or `stage=`. A named dataset brings its statistics and augmentation.

    Validation gives each image once over all ranks, so ranks may get unequal numbers of batches:
    run it through the unwrapped model, and pool with `Meters`.
    """
    check_ranks(accelerator)
    if not 0 < val_fraction < 1:
        raise UsageError(f"val_fraction is {val_fraction}, but must be above 0 and below 1.")
    config = _Settings(data=os.fspath(data), img_size=img_size, val_fraction=val_fraction, **settings)
    config.require("train_img_size", lambda sides: len(sides) == 1, "one size here, where no run's length is known")
    log = RunLog(accelerator)
    found = in_turn(accelerator, lambda: training_splits(config, log.info))
    train, val = found.train, found.val
    assert train and val
    log.info(*found.notes)
    config.fill_preprocessing(found.usual)
    config.fill_augmentation(found.usual)
    device, ranks, rank = accelerator.device, accelerator.num_processes, accelerator.process_index

    def build(images: ImageSet, plan: Stream | Sequence[Job]) -> ImageLoader:
        training = isinstance(plan, Stream)
        loader = Loader(
            ImageBatches(
                images, config, training=training, channels_last=channels_last, skip_bad=config.skip_bad_images
            ),
            device,
            workers=default_workers(device) if workers is None else workers,
            channels_last=channels_last,
            on_device=Normalize(config, len(images.classes), device, torch.float32, training=training),
        )
        loader.on_drop = BadImages().add
        return ImageLoader(loader, images.classes, plan)

    layout = Layout(ranks, ranks, rank)
    stream = Stream("train", len(train), batch_size, layout, seed, repeats=config.aug_repeats)
    size = validation_batch_size or layout.largest(batch_size)
    return build(train, stream), build(val, whole_pass(len(val), size, derive_seed(seed, "val"), ranks, rank))
