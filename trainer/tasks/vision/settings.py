"""The settings for where images come from, how they are preprocessed and augmented, the model, and class balance.

Importing timm takes as long as importing torch, and `trainer train --help` needs only this.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Literal

from trainer.core.errors import UsageError
from trainer.core.files import local_path
from trainer.settings.base import FOR_LOSS, FOR_OPTIMIZER, MAY_CHANGE, NEW_RUN_ONLY, PER_NODE, TRAINING_ONLY, Settings
from trainer.settings.config import TrainerSettings
from trainer.tasks.vision.images.decode import MAX_PIXELS

FOR_IMAGES = {"unread_if": "builds its own loaders. Use self.image_loader(dataset, training=) there"}
FOR_MODEL = {"unread_if": "builds its own models"}
_TARGETS = "class", "multilabel", "regression", "none"
_SCALE, _RATIO = [0.08, 1.0], [0.75, 4 / 3]
_LONGEST_SIDE = math.isqrt(MAX_PIXELS)


@dataclass(kw_only=True)
class SourceSettings(Settings):
    """Data"""

    data: str | None = field(default=None, metadata=MAY_CHANGE | PER_NODE)
    """A folder of class folders, tables, tars or parquet; a pack; shards to stream, as a URL or a pattern such as
    train-{000..099}.tar; a hub dataset as OWNER/NAME; or digits, mnist, fashion_mnist, svhn, cifar10 or cifar100."""
    target: Literal["class", "multilabel", "regression", "none"] = "class"
    """What a label is: one class, any number of tags, numbers, or nothing, as for a self-supervised task."""
    image_column: str | None = field(default=None, metadata={"belongs_to": "data"})
    """The column of a table or dataset that holds the images. By default it is found by its content."""
    label_column: str | list[str] | None = field(default=None, metadata={"belongs_to": "data"})
    """The column that holds the labels, or for multilabel and regression several. For one class, it may be left unset,
    and is then found by its type or heading."""
    group_column: str | None = field(default=None, metadata={"belongs_to": "data"})
    """A column such as the patient. Images with the same value in it are never on both sides of a hold-out or fold."""
    skip_bad_images: bool = field(default=False, metadata=FOR_IMAGES | MAY_CHANGE)
    """Leave out and list the images that cannot be read, rather than stop."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("target", lambda name: name in _TARGETS, f"one of {', '.join(_TARGETS)}")
        if isinstance(self.label_column, list) and len(self.label_column) < 2:
            self.label_column = next(iter(self.label_column), None)

    @property
    def label_columns(self) -> list[str]:
        return [self.label_column] if isinstance(self.label_column, str) else list(self.label_column or ())

    @property
    def class_column(self) -> str | None:
        return next(iter(self.label_columns), None)

    def check_source(self) -> None:
        """It is called when the data is read, because a task's Config may use these names for settings of its own."""
        columns = self.label_columns
        self.require("label_column", lambda _: len({*columns}) == len(columns), "without repeats")
        self.require("label_column", lambda _: self.target != "none", "unset with --target none")
        self.require(
            "label_column",
            lambda _: self.target != "class" or len(columns) == 1,
            "one column, unless --target is multilabel or regression",
        )


@dataclass(kw_only=True)
class DataSettings(SourceSettings):
    """Splits and staging"""

    val_fraction: float = 0.1
    """The share of each class that is held out if the data has no validation split. 0 evaluates nothing."""
    folds: int | None = None
    """For cross-validation, the number of stratified folds that the training images are divided into."""
    fold: int | None = None
    """The fold that this run validates on, counted from 0."""
    stage: str | None = field(default=None, metadata=MAY_CHANGE | PER_NODE | TRAINING_ONLY)
    """A folder on each node's own disk, to which the pack is copied once."""
    open_shards: int | None = None
    """For data in shards, how many of them each micro-batch draws from. The default is a few if the data is
    shuffled, and otherwise as many as mix its labels: one for each class of a sorted source, and at least 16."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("val_fraction", lambda share: 0 <= share < 1, "at least 0 and below 1")
        local_path(self.stage or "", "--stage")

    def check_source(self) -> None:
        super().check_source()
        self.require("open_shards", lambda count: count >= 1, "at least 1")
        if (self.folds is None) != (self.fold is None):
            raise UsageError("--folds K and --fold I go together. Train once for each I from 0 to K - 1.")
        self.require("folds", lambda count: count >= 2, "at least 2")
        self.require("fold", lambda fold: 0 <= fold < (self.folds or 0), f"from 0 to {(self.folds or 0) - 1}")


@dataclass(kw_only=True)
class PreprocessingSettings(Settings):
    """Preprocessing, which defaults to a named dataset's or the model's own, else ImageNet's"""

    img_size: int | None = None
    """Side of the square that the model sees."""
    in_chans: int | None = None
    """1 for grey images, 3 for RGB."""
    mean: list[float] | None = None
    """The mean for normalising pixels that range from 0 to 1: one value, or one for each channel."""
    std: list[float] | None = None
    """The standard deviation for normalising pixels: one value, or one for each channel."""
    interpolation: Literal["nearest", "bilinear", "bicubic", "box", "hamming", "lanczos"] | None = None
    """Filter for resizing."""
    crop_pct: float | None = None
    """Evaluation resizes to --img-size divided by this, and crops the centre."""
    crop_mode: Literal["center", "squash", "border"] | None = None
    """How evaluation makes an image square: by cropping, squashing or padding."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("img_size", lambda side: 0 < side <= _LONGEST_SIDE, f"above 0 and at most {_LONGEST_SIDE:,}")
        self.require("crop_pct", lambda share: 0 < share < 2, "a share such as 0.875")
        self.require("in_chans", lambda count: count in (1, 3), "1 or 3")
        self.require("mean std", lambda values: len(values) in (1, self.in_chans or 3), "one value, or one a channel")
        self.require("std", lambda values: min(values) > 0, "above 0")

    def fill_preprocessing(self, pretrained_cfg: Mapping[str, Any]) -> None:
        """Give each unset value the one in a timm model's `pretrained_cfg`, else ImageNet's."""
        from timm.data import DEFAULT_CROP_PCT, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

        self.in_chans = self.in_chans or 3
        self.img_size = self.img_size or pretrained_cfg.get("input_size", [224])[-1]
        self.interpolation = self.interpolation or pretrained_cfg.get("interpolation") or "bicubic"
        self.crop_pct = self.crop_pct or pretrained_cfg.get("crop_pct") or DEFAULT_CROP_PCT
        self.crop_mode = self.crop_mode or pretrained_cfg.get("crop_mode") or "center"
        for name, imagenet_default in ("mean", IMAGENET_DEFAULT_MEAN), ("std", IMAGENET_DEFAULT_STD):
            if getattr(self, name) is None:
                values = list(pretrained_cfg.get(name) or imagenet_default)
                setattr(self, name, values if len(values) == self.in_chans else [fmean(values)])
        PreprocessingSettings.__post_init__(self)


@dataclass(kw_only=True)
class AugmentationSettings(Settings):
    """Augmentation"""

    no_aug: bool = field(default=False, metadata=FOR_IMAGES)
    """Train on the evaluation's crop: no random crop, flip, jitter or policy."""
    train_img_size: list[int] | None = field(default=None, metadata=FOR_IMAGES)
    """The side of training images, if it is not --img-size. Give several for progressive resizing, in which each is
    used for an equal part of the run."""
    scale: list[float] | None = field(default=None, metadata=FOR_IMAGES)
    """The smallest and largest fraction of the image's area in the random resized crop. The default is 0.08 and 1."""
    ratio: list[float] | None = field(default=None, metadata=FOR_IMAGES)
    """The smallest and largest aspect ratio of the random resized crop. The default is 3/4 and 4/3."""
    crop_padding: int | None = field(
        default=None, metadata=FOR_IMAGES | {"alternative_to": ["scale", "ratio", "no_aug"]}
    )
    """Shift the image by up to this many pixels, as is usual for CIFAR, instead of taking a random resized crop."""
    hflip: float | None = field(default=None, metadata=FOR_IMAGES)
    """The probability of a horizontal flip. The default is 0.5, or 0 for the named datasets of digits."""
    vflip: float = field(default=0.0, metadata=FOR_IMAGES)
    """The probability of a vertical flip."""
    color_jitter: float = field(default=0.0, metadata=FOR_IMAGES)
    """Strength of random brightness, contrast and saturation."""
    grayscale_prob: float = field(default=0.0, metadata=FOR_IMAGES)
    """The probability that an image is made grey."""
    gaussian_blur_prob: float = field(default=0.0, metadata=FOR_IMAGES)
    """The probability of a Gaussian blur, with a standard deviation from 0.1 to 2 pixels."""
    aa: str | None = field(default=None, metadata=FOR_IMAGES | {"alternative_to": ["no_aug"]})
    """One of timm's policies, such as rand-m9-mstd0.5-inc1, v0, original or augmix; or trivial, for TrivialAugment."""
    aug_repeats: int = field(default=1, metadata=FOR_IMAGES)
    """Repeated augmentation: each drawn image is used this many times, with different augmentations. An epoch keeps its
    length, so it sees fewer images."""
    cutout: int = field(default=0, metadata=FOR_IMAGES)
    """Side of a square, centred anywhere in each image, that is set to the mean."""
    reprob: float = field(default=0.0, metadata=FOR_IMAGES)
    """Random erasing: the probability that a random patch is erased."""
    remode: Literal["pixel", "rand", "const"] = field(default="pixel", metadata=FOR_IMAGES)
    """What fills an erased patch: noise, one random colour, or the mean."""
    mixup: float = field(default=0.0, metadata=FOR_IMAGES)
    """Mixup's alpha. Images are mixed within a micro-batch."""
    cutmix: float = field(default=0.0, metadata=FOR_IMAGES)
    """CutMix's alpha."""
    mixup_prob: float = field(default=1.0, metadata=FOR_IMAGES)
    """The probability that a micro-batch is mixed, when --mixup or --cutmix is set."""
    mixup_switch_prob: float = field(default=0.5, metadata=FOR_IMAGES)
    """The probability of CutMix, when both are set."""

    def __post_init__(self) -> None:
        super().__post_init__()
        chances = "hflip vflip grayscale_prob gaussian_blur_prob reprob mixup_prob mixup_switch_prob"
        self.require(chances, lambda p: 0 <= p <= 1, "from 0 to 1")
        self.require("crop_padding cutout color_jitter mixup cutmix", lambda value: value >= 0, "at least 0")
        self.require("train_img_size", lambda sides: min(sides, default=0) > 0, "sides above 0")
        self.require("train_img_size", lambda sides: max(sides) <= _LONGEST_SIDE, f"sides of at most {_LONGEST_SIDE:,}")
        self.require("aug_repeats", lambda count: count >= 1, "at least 1")
        self.require("scale ratio", lambda pair: len(pair) == 2 and 0 < pair[0] <= pair[1], "two rising values above 0")
        if self.no_aug:
            names = "aa crop_padding vflip color_jitter grayscale_prob gaussian_blur_prob"
            self.require(names, lambda value: not value, "unset with --no-aug")
        if self.crop_padding is not None and (self.scale or _SCALE, self.ratio or _RATIO) != (_SCALE, _RATIO):
            raise UsageError("--crop-padding replaces the random resized crop, so --scale and --ratio do not apply.")

    def warnings_about_unused(self) -> Iterator[str]:
        yield from super().warnings_about_unused()
        yield from self.changed_without("mixup_prob", self.mixup or self.cutmix, "--mixup or --cutmix")
        yield from self.changed_without("mixup_switch_prob", self.mixup and self.cutmix, "--mixup and --cutmix")
        yield from self.changed_without("mixup cutmix", self.mixup_prob, "a --mixup-prob above 0", is_harmless=True)
        yield from self.changed_without("remode", self.reprob, "--reprob")
        wording = "augmentation, which --no-aug turns off"
        yield from self.changed_without("scale ratio hflip", not self.no_aug, wording, is_harmless=True)


@dataclass(kw_only=True)
class ImageSettings(PreprocessingSettings, AugmentationSettings):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.aa:  # Pillow rotates and shears with no other filter.
            self.require(
                "interpolation",
                lambda name: name in ("nearest", "bilinear", "bicubic"),
                "nearest, bilinear or bicubic with --aa",
            )

    def fill_augmentation(self, defaults: Mapping[str, Any]) -> None:
        """Fill each unset value from the dataset's defaults, or else with ImageNet's."""
        if self.no_aug:
            return
        # On an enlarged image, a shift of a few pixels would do nothing.
        if self.scale is self.ratio is self.crop_padding is None and self.img_size == defaults.get("img_size"):
            self.crop_padding = defaults.get("crop_padding")
        if self.crop_padding is None:
            self.scale = self.scale or list(defaults.get("scale", _SCALE))
            self.ratio = self.ratio or _RATIO.copy()
        self.hflip = defaults.get("hflip", 0.5) if self.hflip is None else self.hflip


@dataclass(kw_only=True)
class BalanceSettings(Settings):
    """Classes of unequal size"""

    class_weights: Literal["balanced"] | list[float] | None = field(default=None, metadata=FOR_LOSS)
    """Each class's weight in the training loss, in the order of the classes; or balanced, for equal totals. With
    --target multilabel, the weight of each label's positives against its negatives."""
    balanced_sampling: bool = field(default=False, metadata=FOR_IMAGES | {"alternative_to": ["class_weights"]})
    """Draw each class equally often, with replacement. An epoch keeps its length."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.class_weights, list):
            self.require("class_weights", lambda weights: all(0 < each < math.inf for each in weights), "above 0")
        if self.balanced_sampling and self.class_weights == "balanced":
            raise UsageError("--balanced-sampling and --class-weights balanced would correct twice. Give one.")


@dataclass(kw_only=True)
class ModelSettings(PreprocessingSettings):
    """Model"""

    model: str | None = field(default=None, metadata=FOR_MODEL)
    """The name of a timm model; one of fastnet, resnet20, wrn28, qa_repvgg and spiking_cnn; or your own, as
    file.py:Class. The default is resnet18."""
    model_kwargs: dict[str, Any] = field(default_factory=dict, metadata=FOR_MODEL | {"belongs_to": "model"})
    """Further arguments of the model."""
    pretrained: bool = field(default=False, metadata=FOR_MODEL | TRAINING_ONLY | NEW_RUN_ONLY)
    """Start from timm's weights, with a new head if the number of classes differs."""
    freeze_bn: bool = field(default=False, metadata=FOR_MODEL)
    """BatchNorm uses and keeps the statistics that it has, while its scale and shift still learn."""
    head_lr_scale: float = field(default=1.0, metadata=FOR_OPTIMIZER)
    """The head's learning rate as a multiple of --lr. A new head needs a far higher one than pretrained layers do."""
    num_classes: int | None = None
    """The number of the model's outputs. The default is the number of classes in the data."""
    drop_path: float | None = field(default=None, metadata=FOR_MODEL)
    """Rate of stochastic depth."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("drop_path", lambda rate: 0 <= rate < 1, "at least 0 and below 1")
        self.require("head_lr_scale", lambda factor: factor > 0, "above 0")
        if self.pretrained and getattr(self, "init_on_meta", False):
            raise UsageError(
                "--pretrained reads a whole model. With --init-on-meta, give its file as --initial-checkpoint."
            )
        self.require("num_classes", lambda count: count >= 1, "at least 1")


@dataclass(kw_only=True)
class ClassifierSettings(DataSettings, ModelSettings, ImageSettings, BalanceSettings, TrainerSettings):
    pass
