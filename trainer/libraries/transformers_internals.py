"""The private names of transformers. It is not imported here, and none of these facts has a public name."""

from collections.abc import Collection
from typing import Any

from torch import Tensor, nn


def unsplittable_classes(layer: nn.Module) -> Collection[str]:
    """The names of those whose weights a model needs all at once."""
    return getattr(layer, "_no_split_modules", None) or ()


def weight_initializer(layer: nn.Module) -> Any:
    """The method that gives a layer its first values, or None. Many of timm's models have one of the same name."""
    return getattr(layer, "_init_weights", None)


def was_read_by_from_pretrained(weight: Tensor) -> bool:
    return hasattr(weight, "_is_hf_initialized")


def has_loaded_adapter(model: nn.Module) -> bool:
    """Whether it got one by its own `add_adapter` or `load_adapter`, and not by being wrapped in peft's model."""
    return getattr(model, "_hf_peft_config_loaded", False)


def revision(config: Any) -> str | None:
    """The commit on the hub that a model was read from. Newer releases, such as 5.27, no longer keep it."""
    return getattr(config, "_commit_hash", None)


def attention_implementation(config: Any) -> str:
    return config._attn_implementation
