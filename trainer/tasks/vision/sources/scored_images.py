"""Which images of some data a loaded run is scored on, and which it was trained on."""

from dataclasses import replace
from typing import Any

import numpy as np

from trainer.core.errors import UsageError
from trainer.tasks.vision.settings import DataSettings
from trainer.tasks.vision.sources.earlier_run import EarlierRun
from trainer.tasks.vision.sources.image_keys import Say, keys_of
from trainer.tasks.vision.sources.image_set import ImageSet, Splits

_REMEDY = "Give other images as --data, or score the training images with --split train."


def images_to_score(found: Splits, settings: DataSettings, run: EarlierRun, wants_train: bool, say: Say) -> Splits:
    """The validation and test splits; or, with `wants_train`, the training images in the place of the first."""
    data, is_averaged = settings.data, run.data.get("has no hold-out")
    if found.val is not None and (found.train is None or not settings.folds or is_averaged):
        train, val, is_own = found.train, found.val, False
    else:
        train, val, is_own = _sides(found, settings, run, say)
    if wants_train:
        if not train:
            raise UsageError(f"--split is train, but {data} has no train split, and no image that the run trained on.")
        notes = [*found.notes, f"Scoring the {len(train):,} training images of {data}."]
        return replace(found, train=None, val=train, test=None, notes=notes)
    if not is_own and found.val is not None:
        return replace(found, train=None)
    if not is_own:
        which = f"the {len(val):,} images that the run was not trained on" if train else f"all {len(val):,} images"
        return replace(
            found, train=None, val=val, notes=[*found.notes, f"{data} has no validation split: scoring {which}."]
        )
    if is_averaged:
        raise UsageError(f"The averaged runs held out different images of {data}. Give other images as --data.")
    if not (settings.val_fraction or settings.folds):
        raise UsageError(f"The run trained on all of {data}, with --val-fraction 0. {_REMEDY}")
    if not val:
        raise UsageError(f"{data} has none of the images that the run held out. {_REMEDY}")
    notes = [*found.notes, f"{data} is the run's own data: scoring its {len(val):,} held-out images."]
    return replace(found, train=None, val=val, test=found.test or found.val, notes=notes)


def _sides(found: Splits, settings: DataSettings, run: EarlierRun, say: Say) -> tuple[Any, Any, bool]:
    """The images that were trained on, those to score, and whether this is the run's own data, changed or not."""
    images: Any = found.train
    data, is_at_its_path = settings.data, settings.data == run.data.get("path")
    if isinstance(images, ImageSet):
        is_listed = run.seen.keys_of == images.store.kind_of_keys
        was_held = run.held_positions(found, settings) if is_at_its_path or run.has_origin(found) else None
        # Elsewhere the images may have other names, as they have in a pack.
        if was_held is not None and (run.trains_on(images, was_held) or not (is_listed or is_at_its_path)):
            return images.subset(~was_held), images.subset(was_held), True
        if is_listed:
            is_trained, is_held = run.seen.sides(keys_of(images, say), was_held)
            is_own = bool(np.mean(is_trained | is_held) > 0.5 or (is_at_its_path and is_held.any()))
            if is_own or is_trained.any() or not is_at_its_path:
                return images.subset(is_trained), images.subset(is_held if is_own else ~is_trained), is_own
    elif run.has_origin(found):
        train, val = images.hold_out(settings.val_fraction) if settings.val_fraction else (images, None)
        return train, val, True
    if found.val is not None:
        return images, found.val, False
    if is_at_its_path:
        raise UsageError(
            f"{data} has changed since the run trained on it, so its hold-out cannot be told from its training "
            "images. Restore it, or give other images as --data."
        )
    if run.has_source(found):
        raise UsageError(
            f"{data} and the run's data are the same but for a pack's shards or the images that it left out, so "
            f"they hold out different ones. Give {run.data['path']}, or other images, as --data."
        )
    return None, images, False
