"""How images are prepared and augmented."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Literal

from timm.data import DEFAULT_CROP_PCT, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from trainer.errors import UsageError
from trainer.settings import Settings

_SCALE, _RATIO = [0.08, 1.0], [0.75, 4 / 3]


@dataclass(kw_only=True)
class PreprocessingSettings(Settings):
    """Preprocessing, which defaults to the model's own, else ImageNet's"""

    img_size: int | None = None
    """Side of the square that the model sees."""
    in_chans: int | None = None
    """1 for grey images, 3 for RGB."""
    mean: list[float] | None = None
    """Subtracted from pixels in 0 to 1: one value, or one for each channel."""
    std: list[float] | None = None
    """What pixels are then divided by."""
    interpolation: Literal["nearest", "bilinear", "bicubic", "box", "hamming", "lanczos"] | None = None
    """Filter for resizing."""
    crop_pct: float | None = None
    """Evaluation resizes to --img-size divided by this, and crops the centre."""
    crop_mode: Literal["center", "squash", "border"] | None = None
    """How evaluation makes an image square: by cropping, squashing or padding."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("img_size", lambda side: side > 0, "above 0")
        self.require("crop_pct", lambda share: 0 < share < 2, "a share such as 0.875")
        self.require("in_chans", lambda count: count in (1, 3), "1 or 3")
        self.require("mean std", lambda values: len(values) in (1, self.in_chans or 3), "one value, or one a channel")
        self.require("std", lambda values: min(values) > 0, "above 0")

    def fill_preprocessing(self, own: Mapping[str, Any]) -> None:
        """Give each unset value the one in `own`, a timm `pretrained_cfg`."""
        self.in_chans = self.in_chans or 3
        self.img_size = self.img_size or own.get("input_size", [224])[-1]
        self.interpolation = self.interpolation or own.get("interpolation") or "bicubic"
        self.crop_pct = self.crop_pct or own.get("crop_pct") or DEFAULT_CROP_PCT
        self.crop_mode = self.crop_mode or own.get("crop_mode") or "center"
        for name, usual in ("mean", IMAGENET_DEFAULT_MEAN), ("std", IMAGENET_DEFAULT_STD):
            if getattr(self, name) is None:
                values = list(own.get(name) or usual)
                setattr(self, name, values if len(values) == self.in_chans else [fmean(values)])
        PreprocessingSettings.__post_init__(self)


@dataclass(kw_only=True)
class AugmentationSettings(Settings):
    """Augmentation"""

    no_aug: bool = False
    """Train on the evaluation's crop: no random crop, flip, jitter or policy."""
    scale: list[float] = field(default_factory=_SCALE.copy)
    """Least and greatest share of the image's area in the random crop."""
    ratio: list[float] = field(default_factory=_RATIO.copy)
    """Least and greatest aspect ratio of the random crop."""
    crop_padding: int | None = None
    """Instead of that crop, shift the image by up to this many pixels, as is usual for CIFAR."""
    hflip: float = 0.5
    """Chance of a horizontal flip."""
    vflip: float = 0.0
    """Chance of a vertical flip."""
    color_jitter: float = 0.0
    """Strength of random brightness, contrast and saturation."""
    aa: str | None = None
    """One of timm's policies, such as rand-m9-mstd0.5-inc1, v0, original or augmix."""
    reprob: float = 0.0
    """Chance that a random patch is erased."""
    remode: Literal["pixel", "rand", "const"] = "pixel"
    """What fills that patch: noise, one random colour, or the mean."""
    mixup: float = 0.0
    """Mixup's alpha. Images are mixed within a micro-batch."""
    cutmix: float = 0.0
    """CutMix's alpha."""
    mixup_prob: float = 1.0
    """Chance that a micro-batch is mixed, when --mixup or --cutmix is set."""
    mixup_switch_prob: float = 0.5
    """Chance of CutMix, when both are set."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("hflip vflip reprob mixup_prob mixup_switch_prob", lambda p: 0 <= p <= 1, "from 0 to 1")
        self.require("crop_padding color_jitter mixup cutmix", lambda value: value >= 0, "at least 0")
        self.require("scale ratio", lambda pair: len(pair) == 2 and 0 < pair[0] <= pair[1], "two rising values above 0")
        if self.no_aug:
            self.require("aa crop_padding vflip color_jitter", lambda value: not value, "unset with --no-aug")
        if self.crop_padding is not None and (self.scale, self.ratio) != (_SCALE, _RATIO):
            raise UsageError("--crop-padding replaces the random resized crop, so --scale and --ratio do not apply.")

    def without_effect(self) -> Iterator[str]:
        yield from super().without_effect()
        yield from self.changed_without("mixup_prob", self.mixup or self.cutmix, "--mixup or --cutmix")
        yield from self.changed_without("mixup_switch_prob", self.mixup and self.cutmix, "--mixup and --cutmix")
        yield from self.changed_without("remode", self.reprob, "--reprob")
        yield from self.changed_without("scale ratio hflip", not self.no_aug, "augmentation, which --no-aug turns off")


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
