"""The hold-out of a run that may go on from another's weights. It has no image that those were trained on."""

from dataclasses import replace
from typing import Any

import numpy as np

from trainer.core.errors import AnotherRunError
from trainer.tasks.vision.settings import DataSettings
from trainer.tasks.vision.sources.division import Division
from trainer.tasks.vision.sources.earlier_run import EarlierRun
from trainer.tasks.vision.sources.folds import held_by_position
from trainer.tasks.vision.sources.image_keys import Say, keys_of
from trainer.tasks.vision.sources.image_set import ImageSet, Splits
from trainer.tasks.vision.sources.seen_images import no_keys

_LEAST_PART_OF_SHARE = 0.8
_OTHER_REMEDIES = "add a validation split of new images, or train without one, with --val-fraction 0"


def hold_out(found: Splits, settings: DataSettings, earlier: EarlierRun, say: Say) -> Splits:
    """The training split divided into `train` and `val`, with the record of both."""
    images: Any = found.train
    if not isinstance(images, ImageSet):
        return _hold_out_of_shards(found, settings, earlier)
    seen, before = earlier.seen, earlier.division(settings)
    is_related = earlier.may_have_seen(found, settings)
    was_held = earlier.held_positions(found, settings) if is_related else None
    is_unchanged = earlier.trains_on(images, was_held) and not earlier.data.get("has no hold-out")
    is_resumed = earlier.relation == "resumed" and _flags(before) == _flags(settings)
    if is_resumed and is_unchanged and was_held is not None and _keeps_groups_whole(images, was_held):
        return _divided(found, was_held, seen.facts())

    # A renamed file has another position, so without the run's keys nothing may have changed.
    is_known = seen.keys_of == images.store.kind_of_keys or is_unchanged
    if is_related and not is_known and (settings.folds or settings.val_fraction):
        raise _unknown_error(settings)
    keys = keys_of(images, say)
    is_trained, is_held = seen.sides(keys, was_held)
    if not (settings.folds or settings.val_fraction):
        held = np.zeros(len(images), bool)
    elif found.defaults and not settings.folds and not is_trained.any():
        held = held_by_position(images, settings)  # A named dataset keeps the division of its published figures.
    else:
        held = _choose(Division(images, keys, settings), is_trained, is_held, before)
    if is_trained.any() and held.any():
        found.notes.append(f"{_trained_on(is_trained, settings)}, and none of those is held out.")
    is_listed = is_known or not is_related
    return _divided(found, held, (seen.after(images, keys, held) if is_listed else seen.in_part()).facts())


def check_own_validation(images: Any, earlier: EarlierRun, say: Say) -> None:
    """For data that has a validation split. Its training images are not read for a record."""
    if len(earlier.seen.trained) and isinstance(images, ImageSet):
        trained = np.flatnonzero(np.isin(keys_of(images, say), earlier.seen.trained))
        if len(trained):
            raise AnotherRunError(
                f"The weights that this run goes on from were trained on {len(trained):,} of the validation images, "
                f"such as {images.sample_name(trained[0])}. Move those to the training split, or remove them."
            )


def _divided(found: Splits, held: np.ndarray, seen: dict[str, Any]) -> Splits:
    assert found.train
    if not held.any():
        return replace(found, val=None, test=None, seen=seen)
    return replace(found, train=found.train.subset(~held), val=found.train.subset(held), seen=seen)


def _keeps_groups_whole(images: ImageSet, held: np.ndarray) -> bool:
    return images.groups is None or not np.isin(images.groups[held], images.groups[~held]).any()


def _choose(division: Division, is_trained: np.ndarray, is_held: np.ndarray, before: DataSettings) -> np.ndarray:
    settings, keys = division.settings, division.keys
    is_same = _flags(settings) == _flags(before)
    is_larger = not settings.folds and not before.folds and settings.val_fraction > before.val_fraction
    held = division.choose(keys[is_trained], keys[is_held] if is_same or is_larger else no_keys())
    if not is_trained.any():
        return held
    least = 1 if is_same else _LEAST_PART_OF_SHARE * division.choose(no_keys(), no_keys()).sum()
    if held.sum() < least:
        remedy = "Add new images" if is_same else f"Give {_flags(before)} as before, add new images"
        raise AnotherRunError(
            f"{_trained_on(is_trained, settings)}, which leaves {held.sum():,} for {_flags(settings)}. "
            f"{remedy}, {_OTHER_REMEDIES}."
        )
    return held


def _hold_out_of_shards(found: Splits, settings: DataSettings, earlier: EarlierRun) -> Splits:
    settings.require("folds", lambda _: False, "unset for data in shards. Make a pack without --shard-size")
    if not settings.val_fraction:
        return found
    images: Any = found.train
    train, val = images.hold_out(settings.val_fraction)
    is_other = val.fingerprint() != earlier.data.get("val fingerprint")
    # A resumed or forked run is checked when its checkpoint is opened.
    if earlier.relation == "weights" and is_other and earlier.may_have_seen(found, settings):
        raise _unknown_error(settings)
    return replace(found, train=train, val=val)


def _unknown_error(settings: DataSettings) -> AnotherRunError:
    return AnotherRunError(
        f"The weights that this run goes on from have no list of images that applies to {settings.data}, so it cannot "
        "be told whether they were trained on those that would be held out. Give their run's data as it was, "
        f"{_OTHER_REMEDIES}. A run of release 1.0 or 1.1 gets such a list when it is forked on its unchanged folder, "
        "and that fork can go on with changed data."
    )


def _trained_on(is_trained: np.ndarray, settings: DataSettings) -> str:
    return (
        f"The weights that this run goes on from were trained on {is_trained.sum():,} of the {len(is_trained):,} "
        f"images of {settings.data}"
    )


def _flags(settings: DataSettings) -> str:
    if settings.folds:
        return f"--folds {settings.folds} --fold {settings.fold}"
    return f"--val-fraction {settings.val_fraction:g}"
