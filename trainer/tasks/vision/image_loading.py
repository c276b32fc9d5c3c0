"""An ImageClassifier's loaders, which crop, augment and normalise images as its Config says."""

import base64
import copy
import dataclasses
import io
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, default_collate

from trainer.core.errors import UsageError, flag
from trainer.data.loader import Loader
from trainer.data.shards import NotFetchedError
from trainer.data.sources import check_dataset
from trainer.data.sources.iterated import is_iterable
from trainer.data.sources.sampled import dataset_of, with_dataset
from trainer.evaluation.predictions import no_thumbnails
from trainer.settings.base import superseded_settings
from trainer.tasks.vision.image_data import image_data_of
from trainer.tasks.vision.images.batches import ImageBatches
from trainer.tasks.vision.images.normalize import Normalize, NormalizeViews, Preview
from trainer.tasks.vision.loaders import (
    BadImages,
    balancing_weights,
    default_workers,
    label_rows_of,
    labels_of,
    read_in_workers,
)
from trainer.tasks.vision.pairs import as_pairs, is_hugging_face, peek
from trainer.tasks.vision.settings import FOR_IMAGES, AugmentationSettings, ImageSettings
from trainer.tasks.vision.sources.folds import strata
from trainer.tasks.vision.sources.image_set import ImageSet
from trainer.tasks.vision.sources.sharded_images import ShardedImages
from trainer.tasks.vision.sources.sparse_labels import SparseLabels

if TYPE_CHECKING:
    from trainer.tasks.vision.classifier import ImageClassifier

_PICTURE_SETTINGS = "color_jitter", "grayscale_prob", "gaussian_blur_prob", "aa", "train_img_size"
_NOT_IN_ORDER = "unset for data that is streamed. Use --class-weights balanced"
OUR_IMAGES = ImageSet | ShardedImages


def load_images(
    task: "ImageClassifier", images: Any, training: bool, views: Sequence[Mapping[str, Any]], options: dict[str, Any]
) -> Loader:
    task.config.mark_used(FOR_IMAGES)
    data = image_data_of(task)
    data.has_image_loader = True
    is_final = task.progress.step and task.trained_on is None
    config = copy.copy(task.config) if is_final else task.config
    config.fill_preprocessing({})
    config.workers = workers_of(task)
    source, images = images, dataset_of(images)
    if not training and is_hugging_face(images):
        raise UsageError(
            "image_loader cannot number a Hugging Face evaluation set's classes as the training set's. "
            "Pass it as val_data=, and give task.datasets.val to image_loader."
        )
    images = as_pairs(images, task.config)
    check_dataset(images)
    if training:
        options.setdefault("repeats", config.aug_repeats)
    if training and config.balanced_sampling and "weights" not in options:
        config.require("balanced_sampling", lambda _: not isinstance(images, ShardedImages), _NOT_IN_ORDER)
        labels = labels_in(task, images)
        labels = labels if labels.ndim == 1 else strata(SparseLabels.of(labels))
        options["weights"] = balancing_weights(labels)[labels]
    runs_only_our_code = isinstance(images, OUR_IMAGES) and not options.get("collate_fn")
    if isinstance(images, OUR_IMAGES) or _gives_pillow_images(task, images):
        if isinstance(source, DataLoader) and source.collate_fn is not default_collate:
            raise UsageError(
                "An ImageClassifier makes the batches of Pillow images itself, and would ignore the DataLoader's "
                "collate_fn. Remove it, or have the dataset give tensors."
            )
        per_view = [_view_settings(task, changes) for changes in views]
        config.fill_augmentation(data.dataset_defaults)
        channels_last = bool(config.channels_last)
        images = ImageBatches(
            images,
            per_view or config,
            training=training,
            channels_last=channels_last,
            skip_bad=config.skip_bad_images,
        )
    elif views:
        raise UsageError("Several views need Pillow images, but the dataset gives tensors.")
    elif training:
        defaults = ImageSettings()
        defaults.fill_augmentation({})
        for name in "scale", "ratio", "crop_padding", "hflip", "vflip", *_PICTURE_SETTINGS:
            if getattr(config, name) not in (None, getattr(defaults, name)):
                raise UsageError(f"{flag(name)} works on Pillow images, but the dataset gives tensors.")
    normalize: Normalize | NormalizeViews
    if views:
        normalize = NormalizeViews(per_view, task.device, task.dtype, training=training)
    else:
        classes = task.num_classes or 0 if task.config.target == "class" else None
        normalize = Normalize(config, classes, task.device, task.dtype, training=training)
    on_device = Preview(normalize, config, task.log.media) if training else normalize
    loader = task.loader(with_dataset(source, images), on_device=on_device, **options)
    bad_images = BadImages()
    loader.runs_user_code &= not runs_only_our_code
    loader.may_drop_samples = config.skip_bad_images
    loader.step_costs = [side**2 for side in config.train_img_size or [1]]
    loader.on_drop = lambda error: bad_images.add(error, config.output)
    return loader


def workers_of(task: "ImageClassifier") -> int:
    return default_workers(task.device) if task.config.workers is None else task.config.workers


def labels_in(task: "ImageClassifier", dataset: Any) -> Any:
    return (labels_of if task.config.target == "class" else label_rows_of)(dataset, workers_of(task))


def _gives_pillow_images(task: "ImageClassifier", images: Any) -> bool:
    if is_iterable(images):
        kind = _kind_of_input(peek(images, 1), 0)
    elif not len(images):
        return True  # It is refused later, by its name.
    else:
        (kind,) = read_in_workers(partial(_kind_of_input, images), 1, workers_of(task))
    image_data_of(task).has_float_inputs |= kind == "floats"
    return kind == "picture"


def _view_settings(task: "ImageClassifier", changes: Mapping[str, Any]) -> ImageSettings:
    plain = AugmentationSettings().as_dict()
    superseded = {name: plain[name] for name in superseded_settings(type(task.config), changes) & plain.keys()}
    if "img_size" in changes:
        superseded["train_img_size"] = None
    view = dataclasses.replace(copy.copy(task.config), **{**superseded, **changes})
    view.fill_augmentation(image_data_of(task).dataset_defaults)
    return view


def _kind_of_input(images: Any, index: int) -> str:
    sample = images[index]
    if not isinstance(sample, list | tuple):
        raise UsageError(
            f"An ImageClassifier reads (image, label) pairs, but a sample is a {type(sample).__name__}. "
            "Wrap the dataset, or override build_loaders."
        )
    if isinstance(sample[0], Image.Image):
        return "picture"
    return "floats" if isinstance(sample[0], torch.Tensor) and sample[0].is_floating_point() else "other"


def thumbnails(loader: Loader, indices: np.ndarray) -> Sequence[str | None]:
    if not (hasattr(loader.dataset, "thumbnail") and len(indices) and loader.source.has_indices):
        return no_thumbnails(indices)
    workers = loader.workers if loader.runs_user_code else 0
    return read_in_workers(partial(_thumbnail, loader.dataset, indices), len(indices), workers)


def _thumbnail(dataset: Any, indices: np.ndarray, place: int) -> str | None:
    try:
        dataset.thumbnail(int(indices[place])).save(file := io.BytesIO(), "JPEG", quality=90)
    except NotFetchedError:  # A picture for the report is not worth a download.
        return None
    return base64.b64encode(file.getvalue()).decode()
