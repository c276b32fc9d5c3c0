"""ImageClassifier, the default task."""

import copy
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from textwrap import shorten
from typing import Any, NamedTuple, Self

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from trainer.core.distributed import on_main
from trainer.core.errors import UsageError
from trainer.core.files import is_url
from trainer.data.loader import Loader, Loaders
from trainer.data.sources.sampled import dataset_of, with_dataset
from trainer.evaluation.classification import logits_of
from trainer.evaluation.evaluator import Rows
from trainer.evaluation.predictions import MOST_GUESSES, Predictions
from trainer.fit.runtime import overrides
from trainer.models.preparing import freeze_statistics
from trainer.run.exports import Export, ModelsExport, write_export
from trainer.run.manifest import MANIFEST, verify
from trainer.run.remote.downloads import newest_info_at
from trainer.run.saved import Saved, find_saved
from trainer.settings.base import FOR_LOSS
from trainer.settings.config import download_folder
from trainer.tasks.vision.exports import image_exports, model_card, portable
from trainer.tasks.vision.image_data import image_data_of
from trainer.tasks.vision.image_loading import OUR_IMAGES, labels_in, load_images, thumbnails, workers_of
from trainer.tasks.vision.loaders import (
    label_rows_of,
)
from trainer.tasks.vision.model_building import build_model, size_of_head, warnings_about_models
from trainer.tasks.vision.models import (
    OTHER_TARGET,
    create_model,
    is_timm_name,
    pretrained_classes,
    pretrained_names,
    scale_head_lr,
)
from trainer.tasks.vision.onnx import ONNX_FILE, OnnxExport, OnnxModel
from trainer.tasks.vision.pairs import as_pairs, is_hugging_face
from trainer.tasks.vision.settings import FOR_MODEL, ClassifierSettings
from trainer.tasks.vision.sources.find import loose_images
from trainer.tasks.vision.sources.image_set import ImageSet
from trainer.tasks.vision.targets import TARGETS, Regression, Target
from trainer.tasks.vision.units import UNITS_IN_BUFFERS, UNITS_IN_HEAD, keep_units_in_state, take_units_out_of_head
from trainer.tasks.vision.vector_predictions import ROWS
from trainer.trainer import Trainer


class Datasets(NamedTuple):
    """An `ImageClassifier`'s data, as (image, label) pairs."""

    train: Any
    """None in a run that was loaded."""
    val: Any
    """The validation split or the hold-out. It picks the best checkpoint."""
    test: Any = None
    """A further labelled split, if the data has one."""


class ImageClassifier(Trainer):
    """Any timm model, or your own, on what `--data` names or on your own datasets of (image, label)."""

    @dataclass(kw_only=True)
    class Config(ClassifierSettings, Trainer.Config):
        """The Trainer's settings, and those for the data, the model, preprocessing and augmentation."""

    config: Config
    fixed_shapes = True

    def build_models(self) -> dict[str, nn.Module]:
        return {"model": build_model(self, overrides(self, ImageClassifier, "compute_loss"))}

    def build_loaders(self) -> tuple[Loaders, Loaders]:
        train, val, test = self.datasets
        train, val = with_dataset(self.train_data, train), with_dataset(self.val_data, val)
        streams = {} if train is None else {"train": self.image_loader(train, training=True)}
        eval_sets = {name: images for name, images in (("val", val), ("test", test)) if images is not None}
        if self.class_weights is not None:
            pairs = zip(self.classes or range(len(self.class_weights)), self.class_weights.tolist(), strict=False)
            self.log.info(f"Class weights: {shorten(', '.join(f'{name} {weight:.3g}' for name, weight in pairs), 100)}")
        splits = image_data_of(self).splits
        side = splits and splits.short_side
        size = self.config.img_size
        if side and size and size > side:
            self.log.warning(
                f"the pack's images are {side} px, and will be enlarged to {size}. Pack with a larger --size."
            )
        return streams, {name: self.image_loader(images, training=False) for name, images in eval_sets.items()}

    def optimizer(self, trained: Any, **overrides: Any) -> Optimizer:
        optimizer = super().optimizer(trained, **overrides)
        if self.config.head_lr_scale != 1:
            model = trained if isinstance(trained, nn.Module) else self.model
            scale_head_lr(optimizer, model, self.config.head_lr_scale)
        return optimizer

    def compute_loss(self, batch: Any) -> Any:
        if self.given_loss:
            return super().compute_loss(batch)
        self.config.mark_used(FOR_LOSS)
        outputs, targets = self._label_kind.forward(self.model, batch, self.progress.is_first_step)
        return self._label_kind.loss(outputs, targets, self.config, self.class_weights)

    def eval_step(self, batch: Any) -> Mapping[str, Any]:
        kind = self._label_kind
        if kind.name == "none":
            return self.loss_sums(self.compute_loss(batch))
        if self.given_loss and kind.name == "class":
            return self.given_loss.sums(self.model, batch, self.loss_sums)
        outputs, targets = kind.forward(self.model, batch, check_values=True)
        given = self.loss_sums(self.given_loss.of(outputs, targets)) if self.given_loss else {}
        return kind.sums(outputs, targets) | given

    def compute_metrics(self, totals: dict[str, Any]) -> Mapping[str, Any]:
        if ROWS not in totals:
            return super().compute_metrics(totals)
        averages = self._label_kind.predictions(totals, self.classes).averages()
        return averages | {**super().compute_metrics({name: each for name, each in totals.items() if name != ROWS})}

    def describe_data(self) -> dict[str, Any]:
        sets = {name: images for name, images in self.datasets._asdict().items() if isinstance(images, OUR_IMAGES)}
        facts: dict[str, Any] = {f"{name} fingerprint": images.fingerprint() for name, images in sets.items()}
        facts |= image_data_of(self).facts()
        if not image_data_of(self).may_have_been_repaired:
            sizes = {name: images.digest_of_sizes() for name, images in sets.items() if isinstance(images, ImageSet)}
            facts |= {f"{name} file sizes": digest for name, digest in sizes.items() if digest}
        facts |= self._label_kind.facts()
        if self._label_kind.name in ("multilabel", "regression"):
            facts["outputs"] = self.num_classes
        return {**super().describe_data(), "classes": self.classes, **facts, "path": self.config.data or ""}

    def image_loader(
        self, images: Any, *, training: bool, views: Sequence[Mapping[str, Any]] = (), **options: Any
    ) -> Loader:
        """A loader that crops, normalises and, for training, augments a dataset of (Pillow image, label).

        With `views`, a batch is (list of views, labels), each view made with its changes to the Config, as in
        `[{}, {"aa": "rand-m9"}]`. Tensors are taken to be cropped already, and float tensors to be normalised too.
        """
        return load_images(self, images, training, views, options)

    def predict(self, paths: Any, topk: int = 1) -> Any:
        """The "file", "label" and "probability" of each image among the files and under the folders.

        With `topk`, each image has that many entries, from the likeliest down. With another --target, an image has one
        entry, with a number for each label or value. Given a dataset or a DataLoader of (image, label) in place of
        paths, it returns the model's outputs, as any Trainer does.
        """
        if isinstance(paths, Dataset | DataLoader) or is_hugging_face(paths):
            return super().predict(paths)
        if not 1 <= topk <= MOST_GUESSES:
            raise UsageError(f"--topk is {topk}, but must be from 1 to {MOST_GUESSES}.")
        kind = self._label_kind
        if topk != 1 and kind.name != "class":
            raise UsageError(
                f"--topk is for one class, and with --target {kind.name} every output is given. Remove it."
            )
        images = loose_images([paths] if isinstance(paths, str | os.PathLike) else paths)
        is_pretrained = self.trained_on is not None and self.loaded_from is None
        classes = self.classes or (pretrained_names(self.model) if is_pretrained else None)
        _ = self.model  # It decides how images are prepared.
        loader = self.image_loader(images, training=False)
        totals = self.totals_of(self.eval_step if kind.name == "class" else self._outputs_as_rows, loader)
        if not totals["samples"]:
            raise UsageError("None of the images can be read.")
        predictions = (
            Predictions.of(totals, classes, images)
            if kind.name == "class"
            else self.describe_predictions(totals, loader)
        )
        if not predictions:
            raise UsageError(f"{type(self).__name__} predicts no classes: its eval_step gives no classification_sums.")
        return predictions.ranked(topk)

    def new_model(self) -> nn.Module:
        """Another network like `self.model`, with initial weights of its own: a teacher, or a control."""
        self.config.mark_used(FOR_MODEL)
        if self.given_model is None:
            model = create_model(self.config, size_of_head(self))
        else:
            model = copy.deepcopy(self.given_model)
            for layer in model.modules():
                getattr(layer, "reset_parameters", lambda: None)()
        if self.config.freeze_bn:
            freeze_statistics(model)
        self._label_kind.prepare(model)
        return model

    def export(self, folder: str | os.PathLike[str], format: str = "safetensors") -> None:
        """After `load`, write the model to a new folder, with its class names and preprocessing.

        "safetensors" is for timm if it can rebuild the model. "onnx" is for ONNX Runtime, and is checked there.
        """
        if format not in ("safetensors", "onnx"):
            raise UsageError(f"The format is {format}, but must be safetensors or onnx.")
        if self.loaded_from is None:
            return super().export(folder)
        if isinstance(self.model, OnnxModel):
            raise UsageError(f"{self.loaded_from.place} is an ONNX export. Export the run that it came from.")
        if format == "safetensors":
            return super().export(folder)
        model = self.model if self.loaded_from.is_export else next(iter(self.export_models().values()))
        card = model_card(self.config, self._label_kind, self.classes, self.num_classes)
        export = OnnxExport(model, portable(self.loaded_from, self.config), card)
        return self.log.info(write_export(self.accelerator, folder, export))

    @cached_property
    def datasets(self) -> Datasets:
        """The datasets that were passed in, or those that `--data` names. A loaded run has no training set."""
        if (found := image_data_of(self).splits) is None:
            try:
                train = as_pairs(dataset_of(self.train_data), self.config)
                classes = getattr(train, "classes", None) or (self.trained_on or {}).get("classes")
                return Datasets(train, as_pairs(dataset_of(self.val_data), self.config, classes, like=train))
            except UsageError:
                if not overrides(self, ImageClassifier, "build_loaders"):
                    raise
                return Datasets(self.train_data, self.val_data)  # The task may read them in its own way.
        if self.trained_on is None:
            return Datasets(found.train, found.val, found.test)
        assert found.val
        is_pretrained = self.trained_on is not None and self.loaded_from is None
        classes = self.classes or (pretrained_classes(self.model, found.val) if is_pretrained else found.val.classes)
        splits = (
            split and split.numbered_as(classes, "the model", found.are_tags) for split in (found.val, found.test)
        )
        return Datasets(None, *splits)

    @property
    def classes(self) -> list[str] | None:
        """The name of each output, if the data has names."""
        if self.trained_on is not None:
            return (self.trained_on or {}).get("classes")
        names = getattr(self.datasets.train, "classes", None)
        return None if names is None or self.config.target == "none" else [str(name) for name in names]

    @cached_property
    def class_weights(self) -> torch.Tensor | None:
        """The weight of each class that `--class-weights` asks for, as a tensor to pass to a loss."""
        asked = self.config.class_weights
        classes = self.num_classes
        if asked is None or self.datasets.train is None:
            return None
        weights = (
            self._label_kind.balanced_weights(labels_in(self, self.datasets.train), classes or 0)
            if asked == "balanced"
            else asked
        )
        if classes not in (None, len(weights)):
            raise UsageError(f"--class-weights has {len(weights)} values, but there are {classes} classes.")
        return torch.tensor(weights, device=self.device, dtype=self.dtype)

    @property
    def num_classes(self) -> int | None:
        """The number of the model's outputs."""
        named = len(self.classes or ())
        target = self.config.target
        if target in ("multilabel", "regression"):
            named = named or (self.trained_on or {}).get("outputs") or self._count_of_labels
            if self.config.num_classes not in (None, named):
                raise UsageError(
                    f"--num-classes is {self.config.num_classes}, but a label has {named} values. Unset it."
                )
        if self.config.num_classes and self.config.num_classes < named:
            raise UsageError(f"--num-classes is {self.config.num_classes}, but the data has {named} classes.")
        return self.config.num_classes or named or None

    @classmethod
    def load(
        cls, source: str | os.PathLike[str], *, weights: str | None = None, val_data: Any = None, **settings: Any
    ) -> Self:
        """A run, checkpoint or export, as for any Trainer; or one of timm's pretrained models, by its name."""
        if Path(folder := os.fspath(source).removeprefix("local-dir:"), MANIFEST).exists():
            source = folder  # timm's name for one of our exports
        is_onnx_in_store = is_url(source) and ONNX_FILE in newest_info_at(source, "The run").get("files", ())
        if is_onnx_in_store or Path(source, ONNX_FILE).expanduser().exists():
            saved = find_saved(source, weights, download_folder(settings))
            return cls._load_onnx(saved, val_data, settings)
        if Path(source).expanduser().exists() or is_url(source):
            return super().load(source, weights=weights, val_data=val_data, **settings)
        if not is_timm_name(name := os.fspath(source)):
            raise UsageError(f"{source} is not a run, a checkpoint, an export, or the name of a timm model.")
        if weights == "ema" or "model" in settings:
            raise UsageError(f"--weights and --model are for a run, and {name} is a timm model.")
        self = cls(cls.Config(model=name, pretrained=True, **settings), val_data=val_data)
        self.trained_on = {}
        self.model.eval()
        if (description := getattr(self.model, "pretrained_cfg", {}).get("description") or "").startswith(OTHER_TARGET):
            raise UsageError(f"{name} is not a classifier. {description} Download it, and give its folder.")
        tag = getattr(self.model, "pretrained_cfg", {}).get("tag")
        self.log.info(f"Loaded timm's weights of {name}{f'.{tag}' if tag and '.' not in name else ''}.")
        return self

    def find_data(self) -> None:
        super().find_data()
        image_data_of(self).share(self._reads_data_flag)

    def prepare_models(self, models: dict[str, nn.Module]) -> None:
        super().prepare_models(models)
        self._label_kind.prepare(model := next(iter(models.values())))
        if UNITS_IN_BUFFERS in (self.trained_on or {}):
            keep_units_in_state(model)

    def after_loading(self, data: dict[str, Any]) -> None:
        super().after_loading(data)
        if isinstance(self._label_kind, Regression):
            take_units_out_of_head(self.model, data)
            data.pop(UNITS_IN_HEAD, None)

    def describe_predictions(self, totals: dict[str, Any], loader: Loader) -> Any:
        kind = self._label_kind
        if kind.name != "class":  # Only rank 0 has the rows.
            found = on_main(self.accelerator, partial(kind.predictions, totals, self.classes))
        elif found := Predictions.of(totals):
            found.classes = self.classes or getattr(self.datasets.val, "classes", None) or ()
        return found and dataclasses.replace(found, dataset=loader.dataset, thumbnails=partial(thumbnails, loader))

    def warnings_before_training(self) -> Iterator[str]:
        yield from super().warnings_before_training()
        yield from warnings_about_models(self, overrides(self, ImageClassifier, "compute_loss"))
        if self._reads_data_flag or self.train_data is not None:
            yield from image_data_of(self).warnings()

    def loader_to_score(self, data: Any) -> Loader:
        has_own_loaders = overrides(self, ImageClassifier, "build_loaders") and self.loaders
        if has_own_loaders and not image_data_of(self).has_image_loader:
            return super().loader_to_score(data)
        images = as_pairs(dataset_of(data), self.config, self.classes)
        return self.image_loader(with_dataset(data, images), training=False)

    def export_formats(self, models: dict[str, nn.Module]) -> list[Export]:
        (plain,) = super().export_formats(models)
        assert isinstance(plain, ModelsExport)
        card = model_card(self.config, self._label_kind, self.classes, self.num_classes)
        return image_exports(models, portable(plain.saved, self.config), plain.load_again, card)

    @classmethod
    def _load_onnx(cls, saved: Saved, val_data: Any, settings: dict[str, Any]) -> Self:
        config = saved.config(cls.Config, {"precision": "fp32"} | settings, has_model=True)
        verify(saved.checkpoint)
        self = cls(config, val_data=val_data)
        self.loaded_from = saved
        self.trained_on, self.progress = saved.info["data"], saved.progress
        self.models = {"model": OnnxModel(saved.checkpoint / ONNX_FILE).eval()}
        self.log.info(f"Loaded {saved.place}/{ONNX_FILE} into ONNX Runtime.")
        return self

    @cached_property
    def _label_kind(self) -> Target:
        name = self.config.target
        for setting in TARGETS[name].refused_settings:
            self.config.require(setting, lambda value: not value, f"unset with --target {name}")
        if name != "regression":
            return TARGETS[name]()
        if self.trained_on:
            return Regression(self.trained_on["target mean"], self.trained_on["target std"], self.device)
        if self.datasets.train is None:
            raise UsageError("--target regression takes the scale of its values from --data or train_data=. Give one.")
        return Regression.of_labels(labels_in(self, self.datasets.train), self.classes, self.device)

    @cached_property
    def _count_of_labels(self) -> int:
        dataset = next((each for each in self.datasets if each is not None), None)
        return 0 if dataset is None else label_rows_of(dataset, workers_of(self), count=1).shape[1]

    @property
    def _reads_data_flag(self) -> bool:
        """Whether it is sure to be opened, so that the ranks can share that work. Otherwise `datasets` opens it."""
        readers = "build_models", "build_loaders", "describe_data"
        has_reader = not all(overrides(self, ImageClassifier, name) for name in readers)
        return bool(self.config.data) and has_reader and type(self).datasets is ImageClassifier.datasets

    def _outputs_as_rows(self, batch: Any) -> dict[str, Any]:
        outputs = logits_of(self.model, batch[0]).float().reshape(len(batch[0]), -1)
        return {ROWS: Rows(torch.stack([outputs, torch.full_like(outputs, torch.nan)], dim=1))}
