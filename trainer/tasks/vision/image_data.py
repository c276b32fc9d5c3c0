"""What --data holds for an ImageClassifier: its splits, and what the runs that it comes from have seen of them."""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import compress
from pathlib import Path
from textwrap import shorten
from typing import TYPE_CHECKING, Any

from trainer.core.distributed import check_same_on_all_ranks, main_ranks_first, on_main
from trainer.core.errors import UsageError, flag
from trainer.core.run_files import read_summary
from trainer.run.between_nodes import copy_to_every_node
from trainer.run.private_paths import LEFT_OUT
from trainer.run.remote.downloads import newest_info_at
from trainer.run.weights import weights_info
from trainer.settings.config import cache_root
from trainer.tasks.vision.loaders import (
    label_rows_of,
)
from trainer.tasks.vision.models import (
    preprocessing_of,
)
from trainer.tasks.vision.sources.earlier_run import EarlierRun, find_earlier_run
from trainer.tasks.vision.sources.find import evaluation_splits, local_path, shard_index, training_splits
from trainer.tasks.vision.sources.image_set import Splits
from trainer.tasks.vision.sources.sharded_images import ShardedImages
from trainer.tasks.vision.sources.sparse_labels import SparseLabels
from trainer.tasks.vision.targets import TARGETS

if TYPE_CHECKING:
    from trainer.tasks.vision.classifier import ImageClassifier


def image_data_of(task: "ImageClassifier") -> "ImageData":
    if "_image_data" not in vars(task):
        vars(task)["_image_data"] = ImageData(task)
    return vars(task)["_image_data"]


class ImageData:
    """Nothing is opened before it is read."""

    def __init__(self, task: "ImageClassifier") -> None:
        self._task: ImageClassifier = weakref.proxy(task)
        self._given_statistics = [name for name in ("mean", "std") if getattr(task.config, name)]
        self.has_float_inputs = self.has_image_loader = self.scores_training_images = False
        self.may_have_been_repaired = False
        """Whether the run has failed or has left out images, after which its user is asked to repair files."""

    @property
    def _config(self) -> "ImageClassifier.Config":
        return self._task.config

    def score_training_images(self) -> None:
        """Have a loaded run take its training images for its validation set. Call it before the first evaluation."""
        self.scores_training_images = True
        vars(self).pop("splits", None)
        vars(self._task).pop("datasets", None)

    def facts(self) -> dict[str, Any]:
        """For `describe_data`."""
        facts: dict[str, Any] = {}
        if splits := self.splits:
            facts = {
                "origin": splits.origin,
                "label columns": splits.label_columns,
                "group column": splits.group_column,
            }
        seen = (splits and splits.seen) or self.earlier_run.seen.in_part().facts()
        return {name: value for name, value in facts.items() if value} | seen

    @cached_property
    def splits(self) -> Splits | None:
        config = self._config
        if self._task.train_data is not None or self._task.val_data is not None:
            if config.data and self._task.trained_on is None:
                raise UsageError("Both data and train_data= or val_data= were given. Give one or the other.")
            return None
        if config.data == LEFT_OUT:
            raise UsageError("An export does not say where its run's data is. Give the images to score as --data.")
        path = local_path(config.data) if config.data else None
        if path:
            config.data = str(path)
        if self._task.trained_on is None:
            classes = self._stored_info.get("data", {}).get("classes") or []
            found = training_splits(self._config, self._task.log.info, classes, self.earlier_run)
            place = found.train and found.train.store.place
            if path and place and Path(config.output or "runs").expanduser().resolve().is_relative_to(place):
                raise UsageError(f"The run would lie inside {place}, and be taken for a class. Give another --output.")
            assert found.train
            if names := found.train.classes:
                noun = TARGETS[self._config.target].noun
                found.notes.append(f"{len(names):,} {noun}: {shorten(', '.join(names), 100)}")
        else:
            trained_on = self._task.trained_on or {}
            found = evaluation_splits(self._config, trained_on, self._task.log.info, self.scores_training_images)
        self._task.log.info(*found.notes)
        return found

    @cached_property
    def _stored_info(self) -> dict[str, Any]:
        """The newest state.json of the run that is resumed or forked. A new run has none."""
        config = self._config
        info = newest_info_at(config.output, "--output") if config.output else {}
        if not info and config.fork:
            with suppress(UsageError):  # Any damage is reported when the run is opened.
                info = newest_info_at(config.fork, "--fork")
                return info and info | {"parent": {"step": info["step"]}}  # as the fork's copy will have it
        return info

    @cached_property
    def _initial_info(self) -> dict[str, Any]:
        """What is stored beside --initial-checkpoint. A run that goes on does not need that, and gives its own."""
        config = self._config
        if not config.initial_checkpoint or self._task.trained_on is not None:
            return {}
        return self._stored_info or weights_info(config.initial_checkpoint, config.initial_weights, cache_root(config))

    @cached_property
    def earlier_run(self) -> EarlierRun:
        if self._task.trained_on is not None:
            return EarlierRun()
        settings = self._config.as_dict()  # Reading them so does not count as using them for a model.
        pretrained = settings["model"] if settings["pretrained"] else None
        return find_earlier_run(self._stored_info, self._initial_info, pretrained or "")

    @property
    def dataset_defaults(self) -> Mapping[str, Any]:
        """A named dataset's own size, statistics and augmentation."""
        return self.splits.defaults if self._config.data and self._task.trained_on is None and self.splits else {}

    @property
    def input_defaults(self) -> Mapping[str, Any]:
        """The dataset's defaults, unless the run starts from weights, which need the inputs that they learned from."""
        return preprocessing_of(self._initial_info) or ({} if self._config.pretrained else self.dataset_defaults)

    def share(self, will_be_opened: bool) -> None:
        """Give every rank what rank 0 knows of earlier runs, and have one rank of each node index the data first."""
        if self._task.trained_on is None:  # The other nodes may not share the run's disk.
            stored = on_main(self._task.accelerator, lambda: (self._stored_info, self._initial_info, self.earlier_run))
            self._stored_info, self._initial_info, self.earlier_run = stored
            self.may_have_been_repaired = on_main(self._task.accelerator, self._has_met_bad_images)
        if will_be_opened and self._task.train_data is self._task.val_data is None:
            self._share_shard_index()
        found = main_ranks_first(self._task.accelerator, lambda: self.splits if will_be_opened else None)
        splits = found.named() if found else {}
        classes = {f"the {name} split's classes": images.classes for name, images in splits.items()}
        check_same_on_all_ranks(self._task.accelerator, classes)

    def _has_met_bad_images(self) -> bool:
        run = Path(self._config.output or "")
        return read_summary(run).get("status") == "failed" or (run / "bad_images.txt").exists()

    def _share_shard_index(self) -> None:
        """Making the index reads all the data, so rank 0 does it for all. If the store cannot keep it, the run does."""
        output = self._config.output if self._task.trained_on is None else None

        def find() -> Path | None:
            if (index := shard_index(self._config, self._task.trained_on)) is None:
                return None
            file = index.file(self._task.log.info, Path(output) if output else None)
            if output and not index.is_in_store():
                self._task.log.attachments[file.name] = file
            return file

        if file := on_main(self._task.accelerator, find):
            copy_to_every_node(self._task.accelerator, file, cache_root(self._config) / "index")

    def warnings(self) -> Iterator[str]:
        settings = self._config
        if splits := self.splits:
            is_held_out = bool(splits.origin or not splits.val)
            yield from settings.changed_without("val_fraction", is_held_out, "data that lacks a validation split")
            yield from settings.overridden("val_fraction", by="folds")
            is_streamed = isinstance(splits.train, ShardedImages)
            yield from settings.changed_without("open_shards", is_streamed, "data in shards")
            for name, images in splits.named().items() if settings.target == "multilabel" else ():
                positives, negatives = SparseLabels.of(label_rows_of(images, workers=0)).counts()
                if name == "train" and (always := list(compress(images.classes, negatives == 0))):
                    names = shorten(", ".join(always), 100)
                    yield f"no training image lacks these labels, so they cannot be learned: {names}."
                if absent := list(compress(images.classes, positives == 0)):
                    effect = "cannot be learned" if name == "train" else "count as 0 in mAP and F1, and not in AUROC"
                    yield f"labels that no {name} image has {effect}: {shorten(', '.join(absent), 100)}."
        else:  # The datasets were passed in.
            yield from settings.changed_without(
                "val_fraction stage open_shards folds fold group_column", False, "--data"
            )
        for name in self._given_statistics if self.has_float_inputs else ():
            yield f"{flag(name)} has no effect on float tensors, which are taken to be normalised already."
