"""The run that some weights come from, and what its state.json tells of the data that is at hand now."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from trainer.run.manifest import MANIFEST, read_info
from trainer.tasks.vision.settings import DataSettings
from trainer.tasks.vision.sources.folds import held_by_position
from trainer.tasks.vision.sources.image_set import ImageSet, Splits
from trainer.tasks.vision.sources.seen_images import SeenImages


@dataclass
class EarlierRun:
    data: Mapping[str, Any] = field(default_factory=dict)
    """Its facts about its data. They are empty if there is no such run."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    relation: Literal["resumed", "forked", "weights"] = "weights"

    @cached_property
    def seen(self) -> SeenImages:
        return SeenImages.of(self.data)

    def division(self, settings: DataSettings) -> DataSettings:
        """Those settings, with the hold-out or the fold that this run asked for."""
        settings = copy.copy(settings)
        if "val_fraction" in self.settings:
            settings.val_fraction = self.settings["val_fraction"]
            settings.folds, settings.fold = self.settings.get("folds"), self.settings.get("fold")
        return settings

    def has_origin(self, found: Splits) -> bool:
        return found.train is not None and self.data.get("origin") == (found.origin or found.train.origin())

    def has_source(self, found: Splits) -> bool:
        """Whether the data is the run's, or any pack or the source of it."""
        return str(found.origin).partition("-")[0] == self.data.get("origin", "").partition("-")[0]

    def may_have_seen(self, found: Splits, settings: DataSettings) -> bool:
        """Initial weights are mostly meant for other data, so for those it takes a sign that this is theirs."""
        assert found.train
        if self.relation != "weights" or self.has_source(found):
            return True
        before, now = Path(self.data.get("path") or "?"), Path(settings.data or "")
        classes = set(self.data.get("classes") or ())
        has_its_classes = "origin" in self.data and 2 * len(classes.intersection(found.train.classes)) > len(classes)
        is_its_split = self.data.get("train fingerprint") == found.train.fingerprint()
        return before.is_relative_to(now) or now.is_relative_to(before) or has_its_classes or is_its_split

    def held_positions(self, found: Splits, settings: DataSettings) -> np.ndarray | None:
        """Whether the run held out the image at each position, if the data has the same labels in the same order."""
        images = found.train
        assert isinstance(images, ImageSet)
        if self.seen.labels == images.digest_of_labels():
            return np.isin(np.arange(len(images)), self.seen.positions)
        if self.seen.keys_of or not self.has_origin(found):
            return None
        groups = images.groups if self.data.get("group column") else None
        return held_by_position(replace(images, groups=groups), self.division(settings))

    def trains_on(self, images: ImageSet, held: np.ndarray | None) -> bool:
        """Whether the images that are not held are the run's very training set, with the same names and order."""
        return held is not None and images.subset(~held).fingerprint() == self.data.get("train fingerprint")


def find_earlier_run(stored: Mapping[str, Any], initial: Mapping[str, Any], pretrained: str) -> EarlierRun:
    """From the state.json of the checkpoint to go on from, or of the initial weights, or of a pretrained model."""
    if stored:
        is_parents = (stored.get("parent") or {}).get("step") == stored["step"]
        return EarlierRun(stored.get("data", {}), stored.get("settings", {}), "forked" if is_parents else "resumed")
    export = Path(pretrained.removeprefix("local-dir:"))
    if not initial and pretrained.startswith("local-dir:") and (export / MANIFEST).exists():
        initial = read_info(export)
    return EarlierRun(initial["data"], initial["settings"]) if "progress" in initial else EarlierRun()
