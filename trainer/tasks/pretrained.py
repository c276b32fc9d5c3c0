"""What a model of `transformers` would be if `from_pretrained` read it again, and where it differs from that."""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import logging

from trainer.core.seeding import CPU, derive_seed, seeded
from trainer.libraries.transformers_internals import revision, was_read_by_from_pretrained

_PEFT_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")


def pretrained_in(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """The outermost models of `transformers` in a module, which may be that itself, each with its keys' prefix."""
    if isinstance(model, PreTrainedModel):
        yield "", model
        return
    for name, child in model.named_children():
        yield from ((f"{name}.{prefix}", each) for prefix, each in pretrained_in(child))


def class_of(model: nn.Module) -> Any:
    """The class that the model was built as. FSDP2 replaces that with a subclass which has its own first."""
    first, *others = type(model).__bases__
    return others[0] if first.__module__.startswith("torch.distributed.fsdp") else type(model)


def read_again(model: Any, draw: int = 0) -> Any:
    """A new model with this one's config, and the weights of the folder or repository that it came from.

    Weights that are not there, or have another shape there, are drawn at random, and differently for each `draw`.
    It returns None if the model came from nowhere, or from a place that cannot be read now.
    """
    if not model.name_or_path:
        return None
    config = _config_of(model)
    options = {"revision": revision(config), "dtype": config.dtype}
    with _drawing(draw), suppress(Exception):  # The hub and a model's own code raise many kinds of exception.
        return class_of(model).from_pretrained(
            model.name_or_path, config=config, ignore_mismatched_sizes=True, **options
        )
    return None


def fresh_copy(model: Any, draw: int) -> Any:
    """As `read_again`, but a model that came from nowhere is drawn at random as a whole."""
    if (found := read_again(model, draw)) is not None:
        return found
    with _drawing(draw):
        return class_of(model)(_config_of(model))


def keys_not_pretrained(model: nn.Module) -> set[str]:
    """The weights that `from_pretrained` does not give again: a new head, resized embeddings, or a user's own layers.

    A model that it had no part in has none, and must be built from the same seed again.
    """
    weights = {key: each for key, each in model.named_parameters(remove_duplicate=False) if not is_quantized(each)}
    # `from_pretrained` marks the weights that it has read, but they keep the mark when they are changed.
    were_read = {key for key, weight in weights.items() if was_read_by_from_pretrained(weight)}
    if not were_read:
        return set()
    keys = weights.keys() - were_read
    for prefix, pretrained in pretrained_in(model):
        inside = [key for key in were_read if key.startswith(prefix)]
        if inside and (source := read_again(pretrained)) is not None:
            theirs = source.state_dict()
            keys |= {key for key in inside if not _is_cast_of(theirs.get(bare_key(key[len(prefix) :])), weights[key])}
    return keys


def bare_key(key: str) -> str:
    """The key that a base model's weight had before peft wrapped its layer."""
    return _PEFT_WRAPPERS.sub("", key)


def is_quantized(weight: Tensor) -> bool:
    """Its value cannot be compared with that of the weight which it was made from."""
    return weight.element_size() == 1 or hasattr(weight, "quant_state") or not weight.is_floating_point()


@contextmanager
def quietly() -> Iterator[None]:
    """Loading reports and progress bars would read as if they were about the user's own model."""
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()


@contextmanager
def _drawing(draw: int) -> Iterator[None]:
    """With a seed of its own, a weight that is drawn cannot equal one that the user's seed drew."""
    with quietly(), seeded(derive_seed("fresh base", draw), CPU):
        yield


def _config_of(model: Any) -> Any:
    config = copy.deepcopy(model.config)
    vars(config).pop("quantization_config", None)  # It would say that the files are quantized.
    return config


def _is_cast_of(source: Tensor | None, weight: Tensor) -> bool:
    return source is not None and torch.equal(source.to(weight.dtype), weight.cpu())
