"""ImageClassifier, the default task, and the checks that warn of image settings which have no effect."""

import base64
import copy
import dataclasses
import io
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import compress
from pathlib import Path
from textwrap import shorten
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, default_collate

from trainer.core.distributed import check_same_on_all_ranks, main_ranks_first, on_main
from trainer.core.errors import UsageError, flag
from trainer.core.files import is_url
from trainer.core.settings.base import FOR_LOSS, superseded_settings
from trainer.core.settings.config import cache_root, download_folder
from trainer.core.settings.references import is_reference
from trainer.data.iterables import is_iterable
from trainer.data.loader import Loader, Loaders, check_dataset, read_in_workers
from trainer.data.samplers import dataset_of, with_dataset
from trainer.data.shards import NotFetchedError
from trainer.engine.classification import logits_of
from trainer.engine.evaluation import Rows, eval_mode
from trainer.engine.models import freeze_statistics
from trainer.engine.predictions import MOST_GUESSES, Predictions, no_thumbnails
from trainer.fit.runtime import overrides
from trainer.run.between_nodes import copy_to_every_node
from trainer.run.exports import Export, ModelsExport, write_export
from trainer.run.manifest import MANIFEST, verify
from trainer.run.private_paths import LEFT_OUT
from trainer.run.remote import newest_info_at
from trainer.run.saved import Saved, find_saved
from trainer.run.weights import weights_info
from trainer.tasks.vision.exports import image_exports, model_card, portable
from trainer.tasks.vision.images.batches import ImageBatches
from trainer.tasks.vision.images.normalize import Normalize, NormalizeViews, Preview
from trainer.tasks.vision.loaders import (
    BadImages,
    balancing_weights,
    default_workers,
    label_rows_of,
    labels_of,
)
from trainer.tasks.vision.models import (
    FOR_MODEL,
    OTHER_TARGET,
    ModelSettings,
    create_model,
    input_channels,
    is_timm_name,
    preprocessing_of,
    pretrained_classes,
    pretrained_names,
    scale_head_lr,
)
from trainer.tasks.vision.onnx import ONNX_FILE, OnnxExport, OnnxModel
from trainer.tasks.vision.pairs import as_pairs, is_hugging_face, peek
from trainer.tasks.vision.settings import FOR_IMAGES, AugmentationSettings, BalanceSettings, DataSettings, ImageSettings
from trainer.tasks.vision.sources.earlier_run import EarlierRun, find_earlier_run
from trainer.tasks.vision.sources.find import evaluation_splits, local_path, loose_images, shard_index, training_splits
from trainer.tasks.vision.sources.folds import strata
from trainer.tasks.vision.sources.image_set import ImageSet, Splits
from trainer.tasks.vision.sources.sharded_images import ShardedImages
from trainer.tasks.vision.sources.sparse_labels import SparseLabels
from trainer.tasks.vision.targets import TARGETS, Regression, Target
from trainer.tasks.vision.units import UNITS_IN_BUFFERS, UNITS_IN_HEAD, keep_units_in_state, take_units_out_of_head
from trainer.tasks.vision.vector_predictions import ROWS
from trainer.trainer import Trainer

_PICTURE_SETTINGS = "color_jitter", "grayscale_prob", "gaussian_blur_prob", "aa", "train_img_size"
_NOT_IN_ORDER = "unset for data that is streamed. Use --class-weights balanced"
_OUR_IMAGES = ImageSet | ShardedImages


class Datasets(NamedTuple):
    train: Any
    val: Any
    test: Any = None


class ImageClassifier(Trainer):
    """Any timm model, or your own, on what `--data` names or on your own datasets of (image, label)."""

    @dataclass(kw_only=True)
    class Config(DataSettings, ModelSettings, ImageSettings, BalanceSettings, Trainer.Config):
        pass

    config: Config
    _given_statistics: list[str] | None = None
    _has_float_inputs = _has_image_loader = False
    _scores_training_images = False

    def build_models(self) -> dict[str, nn.Module]:
        config = self.config
        config.mark_used(FOR_MODEL)
        self._resolve_model_settings()
        model = self._build_given_model() if self.given_model is not None else self._build_named_model()
        if config.freeze_bn:
            freeze_statistics(model)
        self._resolve_settings_from_model(model)
        return {"model": model}

    def build_loaders(self) -> tuple[Loaders, Loaders]:
        train, val, test = self.datasets
        train, val = with_dataset(self.train_data, train), with_dataset(self.val_data, val)
        streams = {} if train is None else {"train": self.image_loader(train, training=True)}
        eval_sets = {name: images for name, images in (("val", val), ("test", test)) if images is not None}
        if self.class_weights is not None:
            pairs = zip(self.classes or range(len(self.class_weights)), self.class_weights.tolist(), strict=False)
            self.log.info(f"Class weights: {shorten(', '.join(f'{name} {weight:.3g}' for name, weight in pairs), 100)}")
        side = self._splits and self._splits.short_side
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
        sets = {name: images for name, images in self.datasets._asdict().items() if isinstance(images, _OUR_IMAGES)}
        facts: dict[str, Any] = {f"{name} fingerprint": images.fingerprint() for name, images in sets.items()}
        facts |= {"origin": self._splits.origin} if self._splits and self._splits.origin else {}
        if self._splits:
            columns = {"label columns": self._splits.label_columns, "group column": self._splits.group_column}
            facts |= {name: value for name, value in columns.items() if value}
        facts |= (self._splits and self._splits.seen) or self._earlier_run.seen.in_part().facts()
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
        self.config.mark_used(FOR_IMAGES)
        config = copy.copy(self.config) if self.progress.step else self.config  # The run's is final by then.
        self._fill_preprocessing(config, {})
        config.workers = self._workers
        self._has_image_loader = True
        source, images = images, dataset_of(images)
        if not training and is_hugging_face(images):
            raise UsageError(
                "image_loader cannot number a Hugging Face evaluation set's classes as the training set's. "
                "Pass it as val_data=, and give self.datasets.val to image_loader."
            )
        images = as_pairs(images, self.config)
        check_dataset(images)
        if training:
            options.setdefault("repeats", config.aug_repeats)
        if training and config.balanced_sampling and "weights" not in options:
            config.require("balanced_sampling", lambda _: not isinstance(images, ShardedImages), _NOT_IN_ORDER)
            labels = self._labels_of(images)
            labels = labels if labels.ndim == 1 else strata(SparseLabels.of(labels))
            options["weights"] = balancing_weights(labels)[labels]
        runs_only_our_code = isinstance(images, _OUR_IMAGES) and not options.get("collate_fn")
        if isinstance(images, _OUR_IMAGES) or self._gives_pillow_images(images):
            if isinstance(source, DataLoader) and source.collate_fn is not default_collate:
                raise UsageError(
                    "An ImageClassifier makes the batches of Pillow images itself, and would ignore the DataLoader's "
                    "collate_fn. Remove it, or have the dataset give tensors."
                )
            per_view = [self._view_settings(changes) for changes in views]
            config.fill_augmentation(self._dataset_defaults)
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
            normalize = NormalizeViews(per_view, self.device, self.dtype, training=training)
        else:
            classes = self.num_classes or 0 if self.config.target == "class" else None
            normalize = Normalize(config, classes, self.device, self.dtype, training=training)
        on_device = Preview(normalize, config, self.log.media) if training else normalize
        loader = self.loader(with_dataset(source, images), on_device=on_device, **options)
        bad_images = BadImages()
        loader.runs_user_code &= not runs_only_our_code
        loader.may_drop_samples = config.skip_bad_images
        loader.step_costs = [side**2 for side in config.train_img_size or [1]]
        loader.on_drop = lambda error: bad_images.add(error, config.output)
        return loader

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
            model = create_model(self.config, self._size_of_head)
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
        if (found := self._splits) is None:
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
            self._label_kind.balanced_weights(self._labels_of(self.datasets.train), classes or 0)
            if asked == "balanced"
            else asked
        )
        if classes not in (None, len(weights)):
            raise UsageError(f"--class-weights has {len(weights)} values, but there are {classes} classes.")
        return torch.tensor(weights, device=self.device, dtype=self.dtype)

    @property
    def num_classes(self) -> int | None:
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

    # ---- The kind of label ----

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
        return Regression.of_labels(self._labels_of(self.datasets.train), self.classes, self.device)

    def _labels_of(self, dataset: Any) -> Any:
        return (labels_of if self.config.target == "class" else label_rows_of)(dataset, self._workers)

    @cached_property
    def _count_of_labels(self) -> int:
        dataset = next((each for each in self.datasets if each is not None), None)
        return 0 if dataset is None else label_rows_of(dataset, self._workers, count=1).shape[1]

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

    def _outputs_as_rows(self, batch: Any) -> dict[str, Any]:
        outputs = logits_of(self.model, batch[0]).float().reshape(len(batch[0]), -1)
        return {ROWS: Rows(torch.stack([outputs, torch.full_like(outputs, torch.nan)], dim=1))}

    def describe_predictions(self, totals: dict[str, Any], loader: Loader) -> Any:
        kind = self._label_kind
        if kind.name != "class":  # Only rank 0 has the rows.
            found = on_main(self.accelerator, partial(kind.predictions, totals, self.classes))
        elif found := Predictions.of(totals):
            found.classes = self.classes or getattr(self.datasets.val, "classes", None) or ()
        return found and dataclasses.replace(found, dataset=loader.dataset, thumbnails=partial(_thumbnails, loader))

    # ---- Filling in the unset settings, in the order in which it happens ----

    def _resolve_data_path(self) -> Path | None:
        """Runs when the data is looked up. Makes --data an absolute path, or returns None for a dataset's name."""
        path = local_path(self.config.data) if self.config.data else None
        if path:
            self.config.data = str(path)
        return path

    def _resolve_model_settings(self) -> None:
        """Runs before the model is built."""
        config = self.config
        defaults = self._input_defaults
        config.img_size = config.img_size or config.model_kwargs.get("img_size") or defaults.get("img_size")
        if self.given_model is None and not is_reference(config.model or ""):
            config.in_chans = config.in_chans or config.model_kwargs.get("in_chans") or defaults.get("in_chans")
        if self.given_model is None and self.trained_on is None:
            config.model = config.model or "resnet18"

    def _resolve_settings_from_model(self, model: nn.Module) -> None:
        config = self.config
        config.in_chans = config.in_chans or config.model_kwargs.get("in_chans") or input_channels(model)
        self._fill_preprocessing(config, {**getattr(model, "pretrained_cfg", {}), **self._input_defaults})
        if config.channels_last is None:  # A user's model may `view` its feature maps, which fails in channels-last.
            config.channels_last = not is_reference(config.model) if config.model else hasattr(model, "pretrained_cfg")
        reads_our_images = bool(config.data) or isinstance(self.train_data, ImageSet)
        has_classes = self.config.target == "class"
        if (
            reads_our_images
            and has_classes
            and not config.init_on_meta
            and not overrides(self, ImageClassifier, "compute_loss")
        ):
            training_sides = () if self.trained_on is not None else config.train_img_size or ()
            for side in {config.img_size, *training_sides}:
                outputs = self._count_outputs(model, side)
                if outputs > (self.num_classes or outputs):
                    config.num_classes = outputs

    def _fill_preprocessing(self, config: Config, defaults: Mapping[str, Any]) -> None:
        if self._given_statistics is None:
            self._given_statistics = [name for name in ("mean", "std") if getattr(config, name)]
        config.fill_preprocessing(defaults)

    @property
    def _dataset_defaults(self) -> Mapping[str, Any]:
        """A named dataset's own size, statistics and augmentation."""
        return self._splits.defaults if self.config.data and self.trained_on is None and self._splits else {}

    @property
    def _input_defaults(self) -> Mapping[str, Any]:
        """The dataset's defaults, unless the run starts from weights, which need the inputs that they learned from."""
        return preprocessing_of(self._initial_info) or ({} if self.config.pretrained else self._dataset_defaults)

    @cached_property
    def _initial_info(self) -> dict[str, Any]:
        """What is stored beside --initial-checkpoint. A run that goes on does not need that, and gives its own."""
        config = self.config
        if not config.initial_checkpoint or self.trained_on is not None:
            return {}
        return self._stored_info or weights_info(config.initial_checkpoint, config.initial_weights, cache_root(config))

    # ---- Private ----

    @cached_property
    def _splits(self) -> Splits | None:
        config = self.config
        if self.train_data is not None or self.val_data is not None:
            if config.data and self.trained_on is None:
                raise UsageError("Both data and train_data= or val_data= were given. Give one or the other.")
            return None
        if config.data == LEFT_OUT:
            raise UsageError("An export does not say where its run's data is. Give the images to score as --data.")
        path = self._resolve_data_path()
        if self.trained_on is None:
            classes = self._stored_info.get("data", {}).get("classes") or []
            found = training_splits(self.config, self.log.info, classes, self._earlier_run)
            place = found.train and found.train.store.place
            if path and place and Path(config.output or "runs").expanduser().resolve().is_relative_to(place):
                raise UsageError(f"The run would lie inside {place}, and be taken for a class. Give another --output.")
            assert found.train
            if names := found.train.classes:
                noun = TARGETS[self.config.target].noun
                found.notes.append(f"{len(names):,} {noun}: {shorten(', '.join(names), 100)}")
        else:
            trained_on = self.trained_on or {}
            found = evaluation_splits(self.config, trained_on, self.log.info, self._scores_training_images)
        self.log.info(*found.notes)
        return found

    @cached_property
    def _stored_info(self) -> dict[str, Any]:
        """The newest state.json of the run that is resumed or forked. A new run has none."""
        config = self.config
        info = newest_info_at(config.output, "--output") if config.output else {}
        if not info and config.fork:
            with suppress(UsageError):  # Any damage is reported when the run is opened.
                info = newest_info_at(config.fork, "--fork")
                return info and info | {"parent": {"step": info["step"]}}  # as the fork's copy will have it
        return info

    @cached_property
    def _earlier_run(self) -> EarlierRun:
        if self.trained_on is not None:
            return EarlierRun()
        pretrained = self.config.model if self.config.pretrained else None
        return find_earlier_run(self._stored_info, self._initial_info, pretrained or "")

    def _score_training_images(self) -> None:
        """Have a loaded run take its training images for its validation set. Call it before the first evaluation."""
        self._scores_training_images = True
        for name in "_splits", "datasets":
            vars(self).pop(name, None)

    def find_data(self) -> None:
        if self.trained_on is None:  # The other nodes may not share the run's disk.
            stored = on_main(self.accelerator, lambda: (self._stored_info, self._initial_info, self._earlier_run))
            self._stored_info, self._initial_info, self._earlier_run = stored
        if self._reads_data_flag and self.train_data is self.val_data is None:
            self._share_shard_index()
        found = main_ranks_first(self.accelerator, lambda: self._splits if self._reads_data_flag else None)
        splits = found.named() if found else {}
        classes = {f"the {name} split's classes": images.classes for name, images in splits.items()}
        check_same_on_all_ranks(self.accelerator, classes)

    def _share_shard_index(self) -> None:
        """Making the index reads all the data, so rank 0 does it for all. If the store cannot keep it, the run does."""
        output = self.config.output if self.trained_on is None else None

        def find() -> Path | None:
            if (index := shard_index(self.config, self.trained_on)) is None:
                return None
            file = index.file(self.log.info, Path(output) if output else None)
            if output and not index.is_in_store():
                self.log.attachments[file.name] = file
            return file

        if file := on_main(self.accelerator, find):
            copy_to_every_node(self.accelerator, file, cache_root(self.config) / "index")

    @property
    def _reads_data_flag(self) -> bool:
        """Whether it is sure to be opened, so that the ranks can share that work. Otherwise `datasets` opens it."""
        readers = "build_models", "build_loaders", "describe_data"
        has_reader = not all(overrides(self, ImageClassifier, name) for name in readers)
        return bool(self.config.data) and has_reader and type(self).datasets is ImageClassifier.datasets

    @property
    def _workers(self) -> int:
        return default_workers(self.device) if self.config.workers is None else self.config.workers

    def _gives_pillow_images(self, images: Any) -> bool:
        if is_iterable(images):
            kind = _kind_of_input(peek(images, 1), 0)
        elif not len(images):
            return True  # It is refused later, by its name.
        else:
            (kind,) = read_in_workers(partial(_kind_of_input, images), 1, self._workers)
        self._has_float_inputs |= kind == "floats"
        return kind == "picture"

    def warnings_before_training(self) -> Iterator[str]:
        yield from super().warnings_before_training()
        yield from self._warnings_about_models()
        yield from self._warnings_about_data()

    def _warnings_about_models(self) -> Iterator[str]:
        config = self.config
        layers = (layer for model in self.models.values() for layer in model.modules())
        has_batchnorm = any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in layers)
        kind = self._label_kind
        unused = [name for name in kind.unused_settings if not overrides(self, ImageClassifier, "compute_loss")]
        yield from config.changed_without(" ".join(unused), False, "classes or tags")
        yield from config.changed_without("freeze_bn", has_batchnorm, "BatchNorm in the model")
        passes = self.accelerator.num_processes * (config.grad_accum_steps or 1)
        has_pairs = config.micro_batch_size != 1 and config.batch_size > passes
        yield from config.changed_without("mixup cutmix", has_pairs, "micro-batches of at least 2 images")

    def _warnings_about_data(self) -> Iterator[str]:
        if not self._reads_data_flag and self.train_data is None:
            return
        settings = self.config
        if splits := self._splits:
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
        for name in self._given_statistics or () if self._has_float_inputs else ():
            yield f"{flag(name)} has no effect on float tensors, which are taken to be normalised already."

    def loader_to_score(self, data: Any) -> Loader:
        if overrides(self, ImageClassifier, "build_loaders") and self.loaders and not self._has_image_loader:
            return super().loader_to_score(data)
        images = as_pairs(dataset_of(data), self.config, self.classes)
        return self.image_loader(with_dataset(data, images), training=False)

    def export_formats(self, models: dict[str, nn.Module]) -> list[Export]:
        (plain,) = super().export_formats(models)
        assert isinstance(plain, ModelsExport)
        card = model_card(self.config, self._label_kind, self.classes, self.num_classes)
        return image_exports(models, portable(plain.saved, self.config), plain.load_again, card)

    def _view_settings(self, changes: Mapping[str, Any]) -> ImageSettings:
        plain = AugmentationSettings().as_dict()
        superseded = {name: plain[name] for name in superseded_settings(type(self.config), changes) & plain.keys()}
        if "img_size" in changes:
            superseded["train_img_size"] = None
        view = dataclasses.replace(copy.copy(self.config), **{**superseded, **changes})
        view.fill_augmentation(self._dataset_defaults)
        return view

    def _build_given_model(self) -> nn.Module:
        for name in "model", "model_kwargs", "pretrained", "drop_path":
            if getattr(self.config, name) and self.trained_on is None:
                raise UsageError(f"{flag(name)} cannot apply to a model that was passed as model=. Unset it.")
        model = Trainer.build_models(self)["model"]
        if self.num_classes is None and (self.config.mixup or self.config.cutmix):
            raise UsageError("Mixing needs the number of classes, which the dataset does not say. Set num_classes.")
        return model

    def _build_named_model(self) -> nn.Module:
        config = self.config
        if config.model is None and self.trained_on is not None:
            raise UsageError("The run's model was passed in from Python. Name its class as --model file.py:Class.")
        if self._size_of_head is None and self.trained_on is None:
            raise UsageError("The dataset has no `classes`, so the size of the head is unknown. Set num_classes.")
        model = create_model(config, self._size_of_head)
        original = getattr(model, "pretrained_cfg", {}).get("num_classes")
        if config.pretrained and self.num_classes == original and self._label_kind.name == "regression":
            model.reset_classifier(original)  # type: ignore[operator]  # Its outputs would have another scale.
        if config.pretrained and self.num_classes not in (None, original):
            self.log.info(f"{config.model} has a new head for {self.num_classes} classes, in place of its {original}.")
        return model

    @property
    def _size_of_head(self) -> int | None:
        """With no labels and no --num-classes, a model has no head, and gives its features."""
        if self.num_classes or self.config.target != "none":
            return self.num_classes
        if not is_reference(self.config.model or "") and not is_timm_name(self.config.model or ""):
            raise UsageError(f"With --target none, {self.config.model} needs --num-classes, the size of its output.")
        return 0

    def _count_outputs(self, model: nn.Module, side: int | None) -> int:
        """Run the model on a dummy batch, so that a mismatch with the images or the classes gets a clear error."""
        config = self.config
        assert config.in_chans and side
        shape = (2, config.in_chans, side, side)
        advice = "See --img-size and --in-chans."
        if side != config.img_size:
            advice = "For --train-img-size, timm's transformers need --model-kwargs dynamic_img_size=True."
        try:
            images = next(model.parameters(), torch.empty(0)).new_zeros(shape)
            with torch.no_grad(), eval_mode([model]):
                outputs = logits_of(model, images).shape[1]
        except (RuntimeError, AssertionError, IndexError) as error:
            raise UsageError(f"The model fails on images of shape {shape[1:]}: {error}. {advice}") from error
        if outputs < (self.num_classes or 0):
            raise UsageError(f"The model has {outputs} outputs, but there are {self.num_classes} classes.")
        return outputs


def _thumbnails(loader: Loader, indices: np.ndarray) -> Sequence[str | None]:
    if not (hasattr(loader.dataset, "thumbnail") and len(indices)) or loader.iterable:
        return no_thumbnails(indices)
    workers = loader.workers if loader.runs_user_code else 0
    return read_in_workers(partial(_thumbnail, loader.dataset, indices), len(indices), workers)


def _thumbnail(dataset: Any, indices: np.ndarray, place: int) -> str | None:
    try:
        dataset.thumbnail(int(indices[place])).save(file := io.BytesIO(), "JPEG", quality=90)
    except NotFetchedError:  # A picture for the report is not worth a download.
        return None
    return base64.b64encode(file.getvalue()).decode()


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
