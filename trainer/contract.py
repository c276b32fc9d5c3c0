"""Checks on what a task's `build_*` methods and `phases` return, so that a slip is named at the start."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from trainer.core.errors import UsageError
from trainer.core.progress import Phase
from trainer.core.settings.base import Settings
from trainer.data.loader import Loader

Loaders = dict[str, Loader]


def check_config(config: Any, expected: type) -> None:
    """A Config of one's own may add settings; one that belongs to another task holds some that nobody would read."""
    if not isinstance(config, Settings):
        raise UsageError(f"Expected a {expected.__qualname__}, but got a {type(config).__name__}.")
    if type(config).__qualname__.endswith(".Config") and not issubclass(expected, type(config)):
        raise UsageError(f"This task reads a {expected.__qualname__}, not a {type(config).__qualname__}.")


def check_names(method: str, built: Any, kind: type) -> None:
    if not isinstance(built, Mapping) or not built or not all(isinstance(item, kind) for item in built.values()):
        raise UsageError(
            f"{method} must return a dict of at least one {kind.__name__} by name, but gave {built!r:.80}."
        )
    for name in built:
        if not str(name).isidentifier() or name.endswith("_ema"):
            raise UsageError(f"{method} gave the name {name!r}. Use a Python identifier that does not end in _ema.")


def check_optimizers(optimizers: Any, models: Mapping[str, nn.Module]) -> None:
    check_names("build_optimizers", optimizers, Optimizer)
    saved = {id(parameter) for model in models.values() for parameter in model.parameters()}
    for name, optimizer in optimizers.items():
        for stray in (p for group in optimizer.param_groups for p in group["params"] if id(p) not in saved):
            raise UsageError(
                f"The optimizer {name!r} trains a tensor of shape {tuple(stray.shape)} that is in no model, so it "
                "would never be saved. Put it in a module that build_models returns, such as an nn.ParameterDict."
            )


def check_loaders(built: Any) -> tuple[Loaders, Loaders]:
    if not isinstance(built, tuple) or len(built) != 2 or not all(isinstance(part, dict) for part in built):
        raise UsageError('build_loaders must return two dicts of self.loader(dataset), as in {"train": a}, {"val": b}.')
    for name, loader in (*built[0].items(), *built[1].items()):
        if not isinstance(loader, Loader):
            raise UsageError(
                f"build_loaders gave a {type(loader).__name__} as {name!r}, which cannot be shared out or resumed "
                "exactly. Use self.loader(dataset, collate_fn=, weights=)."
            )
        if not len(loader.dataset):
            raise UsageError(f"The {name} set is empty.")
    for name in built[1].keys() & {"train", *built[0]}:
        raise UsageError(f"An evaluation set is named {name!r}, which training uses. Give it another name.")
    return built


def check_phases(phases: list[Phase], streams: Loaders) -> None:
    if not streams:
        raise UsageError("There is nothing to train on. Pass train_data=, or override build_loaders.")
    if not phases or len({phase.name for phase in phases}) < len(phases):
        raise UsageError("phases must return at least one Phase, and each needs a name of its own.")
    for phase in phases:
        if any(length is not None and length < 1 for length in (phase.steps, phase.epochs)):
            raise UsageError(f"The phase {phase.name!r} has a length below 1. Leave it out instead.")
        for name in set(phase.streams or ()) - streams.keys():
            raise UsageError(f"The phase {phase.name!r} reads {name!r}, but the streams are {', '.join(streams)}.")
