"""The settings of an ImageClassifier that have no effect in a run."""

from collections.abc import Iterable, Iterator, Set

from torch import nn

from trainer.advisor import Bypassed
from trainer.data.image_set import Splits
from trainer.data.image_settings import AugmentationSettings
from trainer.errors import flag
from trainer.introspection import Subclassing
from trainer.settings.base import Settings, setting_types


def bypassed_image_settings(subclassing: Subclassing) -> Bypassed:
    bypassed = {}
    if not subclassing.reaches_base("build_models") and not subclassing.mentions("self.new_model"):
        bypassed["builds its own models"] = ["model", "model_kwargs", "pretrained", "drop_path", "freeze_bn"]
    if not subclassing.reaches_base("build_loaders") and not subclassing.mentions("self.image_loader"):
        names = [*setting_types(AugmentationSettings), "balanced_sampling", "skip_bad_images"]
        bypassed["builds its own loaders. Use self.image_loader(dataset, training=) there"] = names
    return bypassed


def unsuited_to_the_models(config: Settings, models: Iterable[nn.Module], micro_batch_size: int) -> Iterator[str]:
    layers = (layer for model in models for layer in model.modules())
    has_batchnorm = any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in layers)
    yield from config.changed_without("freeze_bn", has_batchnorm, "BatchNorm in the model")
    yield from config.changed_without("mixup cutmix", micro_batch_size > 1, "micro-batches of at least 2 images")


def unsuited_to_the_data(config: Settings, given: Set[str], splits: Splits | None, has_floats: bool) -> Iterator[str]:
    """`splits` are None for datasets that were passed in."""
    if splits:
        is_held_out = splits.origin or not splits.val
        yield from config.changed_without("val_fraction", is_held_out, "data that lacks a validation split")
    else:
        yield from config.changed_without("val_fraction stage", False, "--data")
    for name in sorted(given & {"mean", "std"}) if has_floats else ():
        yield f"{flag(name)} has no effect on float tensors, which are taken to be normalised already."
