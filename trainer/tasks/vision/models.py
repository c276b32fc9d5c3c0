"""An image classifier's network: building it (timm's, ours or the user's), and naming its outputs."""

import inspect
from collections.abc import Mapping
from typing import Any

import timm
from timm.data import ImageNetInfo, infer_imagenet_subset
from timm.layers import DropPath
from torch import nn
from torch.optim import Optimizer

from trainer.core.errors import UsageError, suggestion
from trainer.settings.base import setting_types
from trainer.settings.references import is_reference, resolve
from trainer.tasks.vision.networks import NETWORKS
from trainer.tasks.vision.settings import ModelSettings, PreprocessingSettings
from trainer.tasks.vision.sources.image_set import ImageSet
from trainer.tasks.vision.sources.names import SYNSET

OTHER_TARGET = "It was trained with --target"


def is_timm_name(name: str) -> bool:
    return not is_reference(name) and (":" in name or timm.is_model(name))


def create_model(settings: ModelSettings, classes: int | None) -> nn.Module:
    """With `classes` unset, a timm model keeps the head that it has."""
    assert settings.model
    known = {"num_classes": classes, "in_chans": settings.in_chans, "img_size": settings.img_size}
    known = {name: value for name, value in known.items() if value is not None}
    for name in known.keys() & settings.model_kwargs.keys():
        if known[name] != settings.model_kwargs[name]:
            raise UsageError(f"--model-kwargs has {name}={settings.model_kwargs[name]}, but the run has {known[name]}.")
    explicit = ({"drop_path_rate": settings.drop_path} if settings.drop_path else {}) | settings.model_kwargs
    create = _own_model if settings.model in NETWORKS or is_reference(settings.model) else _timm_model
    return create(settings.model, settings.pretrained, known, explicit)


def _timm_model(name: str, pretrained: bool, known: dict[str, Any], explicit: dict[str, Any]) -> nn.Module:
    if not is_timm_name(name):
        raise UsageError(
            f"--model is {name}, which timm does not have.{suggestion(name, [*timm.list_models(), *NETWORKS])}"
        )
    try:
        model = timm.create_model(name, pretrained=pretrained, **known | explicit)
    except Exception as error:  # Bad arguments and failed downloads raise many kinds of exception.
        if isinstance(error, TypeError) and "img_size" in str(error) and "img_size" in known:
            # Only models that are built for one size take img_size, and timm does not list them.
            return _timm_model(name, pretrained, {key: known[key] for key in known.keys() - {"img_size"}}, explicit)
        if isinstance(error, TypeError) and "drop_path_rate" in str(error):
            raise UsageError(f"{name} has no drop path. Remove --drop-path.") from error
        raise UsageError(f"--model {name} cannot be built: {type(error).__name__}: {error}") from error
    drops = (isinstance(layer, DropPath) or getattr(layer, "drop_path_rate", 0) for layer in model.modules())
    if explicit.get("drop_path_rate") and not any(drops):
        raise UsageError(f"{name} accepts a drop path rate, but does nothing with it. Remove --drop-path.")
    return model


def _own_model(reference: str, pretrained: bool, known: dict[str, Any], explicit: dict[str, Any]) -> nn.Module:
    if pretrained:
        raise UsageError(f"--pretrained is for timm's models. Let {reference} load its own weights.")
    factory = NETWORKS.get(reference) or resolve(reference)
    signature = inspect.signature(factory)
    arguments = {name: value for name, value in known.items() if name in signature.parameters} | explicit
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise UsageError(f"{reference} cannot be built: {error}. See --model-kwargs and --drop-path.") from error
    model = factory(**arguments)
    if not isinstance(model, nn.Module):
        raise UsageError(f"--model {reference} gives a {type(model).__name__}, not a torch.nn.Module.")
    return model


def scale_head_lr(optimizer: Optimizer, model: nn.Module, factor: float) -> None:
    """Move the head's parameters to groups of their own, with that multiple of the learning rate."""
    linear = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    head = getattr(model, "get_classifier", lambda: linear[-1:])()
    head_ids = {id(p) for p in nn.ModuleList([head] if isinstance(head, nn.Module) else head).parameters()}
    if not head_ids:
        raise UsageError("--head-lr-scale needs a model with get_classifier() or a last nn.Linear.")
    for group in list(optimizer.param_groups):
        if moved := [parameter for parameter in group["params"] if id(parameter) in head_ids]:
            group["params"] = [parameter for parameter in group["params"] if id(parameter) not in head_ids]
            optimizer.add_param_group(group | {"params": moved, "lr": factor * group["lr"]})


def input_channels(model: nn.Module) -> int | None:
    """1 or 3, if the model's first convolution says so."""
    first = next((layer for layer in model.modules() if isinstance(layer, nn.Conv2d)), None)
    return first.in_channels if first and first.in_channels in (1, 3) else None


def pretrained_names(model: Any) -> list[str]:
    """What a pretrained model's outputs are called, if that is known."""
    if subset := infer_imagenet_subset(model):
        info = ImageNetInfo(subset)
        return [info.index_to_description(number).partition(",")[0] for number in range(info.num_classes())]
    return list(model.pretrained_cfg.get("label_names") or ())


def pretrained_classes(model: Any, images: ImageSet) -> list[str]:
    """The folder names that a pretrained model's outputs stand for."""
    subset = infer_imagenet_subset(model)
    if subset and any(map(SYNSET.fullmatch, images.classes)):
        return list(ImageNetInfo(subset).label_names())
    if names := model.pretrained_cfg.get("label_names"):
        return list(names)
    if len(images.classes) != model.num_classes:
        raise UsageError(
            f"The model tells {model.num_classes} classes apart, and the data has {len(images.classes)} that are not "
            "ImageNet's synsets, such as n01440764. Fine-tune it first: trainer train finetune --data ..."
        )
    return images.classes


def preprocessing_of(info: Mapping[str, Any]) -> dict[str, Any]:
    """What `weights_info` found of the inputs that weights were trained on, by the settings' names."""
    settings, names = info.get("settings", {}), setting_types(PreprocessingSettings)
    if names.keys() <= settings.keys():
        return {name: settings[name] for name in names if settings[name]}
    found = info.get("pretrained_cfg", {})
    sizes = {"in_chans": found["input_size"][0], "img_size": found["input_size"][-1]} if "input_size" in found else {}
    return {name: found[name] for name in names if found.get(name)} | sizes
