"""Building an ImageClassifier's model, and filling in the settings that follow from it."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import nn

from trainer.core.errors import UsageError, flag
from trainer.evaluation.classification import logits_of
from trainer.evaluation.evaluator import eval_mode
from trainer.libraries.torch_internals import BatchNorm
from trainer.models.preparing import freeze_statistics
from trainer.settings.references import is_reference
from trainer.tasks.vision.image_data import image_data_of
from trainer.tasks.vision.models import (
    create_model,
    input_channels,
    is_timm_name,
)
from trainer.tasks.vision.settings import FOR_MODEL
from trainer.tasks.vision.sources.image_set import ImageSet
from trainer.tasks.vision.targets import TARGETS
from trainer.trainer import Trainer

if TYPE_CHECKING:
    from trainer.tasks.vision.classifier import ImageClassifier


def build_model(task: "ImageClassifier", has_own_loss: bool) -> nn.Module:
    task.config.mark_used(FOR_MODEL)
    _resolve_model_settings(task)
    model = _build_given_model(task) if task.given_model is not None else _build_named_model(task)
    if task.config.freeze_bn:
        freeze_statistics(model)
    _resolve_settings_from_model(task, model, has_own_loss)
    return model


def _resolve_model_settings(task: "ImageClassifier") -> None:
    """Runs before the model is built."""
    config = task.config
    defaults = image_data_of(task).input_defaults
    config.img_size = config.img_size or config.model_kwargs.get("img_size") or defaults.get("img_size")
    if task.given_model is None and not is_reference(config.model or ""):
        config.in_chans = config.in_chans or config.model_kwargs.get("in_chans") or defaults.get("in_chans")
    if task.given_model is None and task.trained_on is None:
        config.model = config.model or "resnet18"


def _build_given_model(task: "ImageClassifier") -> nn.Module:
    for name in "model", "model_kwargs", "pretrained", "drop_path":
        if getattr(task.config, name) and task.trained_on is None:
            raise UsageError(f"{flag(name)} cannot apply to a model that was passed as model=. Unset it.")
    model = Trainer.build_models(task)["model"]
    if task.num_classes is None and (task.config.mixup or task.config.cutmix):
        raise UsageError("Mixing needs the number of classes, which the dataset does not say. Set num_classes.")
    return model


def _build_named_model(task: "ImageClassifier") -> nn.Module:
    config = task.config
    if config.model is None and task.trained_on is not None:
        raise UsageError("The run's model was passed in from Python. Name its class as --model file.py:Class.")
    if size_of_head(task) is None and task.trained_on is None:
        raise UsageError("The dataset has no `classes`, so the size of the head is unknown. Set num_classes.")
    model = create_model(config, size_of_head(task))
    original = getattr(model, "pretrained_cfg", {}).get("num_classes")
    if config.pretrained and task.num_classes == original and config.target == "regression":
        model.reset_classifier(original)  # type: ignore[operator]  # Its outputs would have another scale.
    if config.pretrained and task.num_classes not in (None, original):
        task.log.info(f"{config.model} has a new head for {task.num_classes} classes, in place of its {original}.")
    return model


def size_of_head(task: "ImageClassifier") -> int | None:
    """With no labels and no --num-classes, a model has no head, and gives its features."""
    if task.num_classes or task.config.target != "none":
        return task.num_classes
    if not is_reference(task.config.model or "") and not is_timm_name(task.config.model or ""):
        raise UsageError(f"With --target none, {task.config.model} needs --num-classes, the size of its output.")
    return 0


def _resolve_settings_from_model(task: "ImageClassifier", model: nn.Module, has_own_loss: bool) -> None:
    config = task.config
    config.in_chans = config.in_chans or config.model_kwargs.get("in_chans") or input_channels(model)
    config.fill_preprocessing({**getattr(model, "pretrained_cfg", {}), **image_data_of(task).input_defaults})
    if config.channels_last is None:  # A user's model may `view` its feature maps, which fails in channels-last.
        config.channels_last = not is_reference(config.model) if config.model else hasattr(model, "pretrained_cfg")
    reads_our_images = bool(config.data) or isinstance(task.train_data, ImageSet)
    has_classes = task.config.target == "class"
    if reads_our_images and has_classes and not config.init_on_meta and not has_own_loss:
        training_sides = () if task.trained_on is not None else config.train_img_size or ()
        for side in {config.img_size, *training_sides}:
            outputs = _count_outputs(task, model, side)
            if outputs > (task.num_classes or outputs):
                config.num_classes = outputs


def _count_outputs(task: "ImageClassifier", model: nn.Module, side: int | None) -> int:
    """Run the model on a dummy batch, so that a mismatch with the images or the classes gets a clear error."""
    config = task.config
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
    if outputs < (task.num_classes or 0):
        raise UsageError(f"The model has {outputs} outputs, but there are {task.num_classes} classes.")
    return outputs


def warnings_about_models(task: "ImageClassifier", has_own_loss: bool) -> Iterator[str]:
    config = task.config
    layers = (layer for model in task.models.values() for layer in model.modules())
    has_batchnorm = any(isinstance(layer, BatchNorm) for layer in layers)
    kind = TARGETS[config.target]
    unused = [name for name in kind.unused_settings if not has_own_loss]
    yield from config.changed_without(" ".join(unused), False, "classes or tags")
    yield from config.changed_without("freeze_bn", has_batchnorm, "BatchNorm in the model", is_harmless=True)
    passes = task.accelerator.num_processes * (config.grad_accum_steps or 1)
    has_pairs = config.micro_batch_size != 1 and config.batch_size > passes
    yield from config.changed_without("mixup cutmix", has_pairs, "micro-batches of at least 2 images")
