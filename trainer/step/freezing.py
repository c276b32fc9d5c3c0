"""Training only some of a model."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn

from trainer.errors import UsageError, suggestion


def freeze(model: nn.Module, patterns: Sequence[str], but: Sequence[str]) -> None:
    """A norm layer whose parameters are all frozen keeps its running statistics too."""
    frozen = _matching(model, patterns, "--freeze") - _matching(model, but, "--unfreeze")
    for parameter in frozen:
        parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UsageError("--freeze leaves nothing to train. Name fewer layers, or exempt some with --unfreeze.")
    for layer in model.modules():
        own = set(layer.parameters(recurse=False))
        if getattr(layer, "track_running_stats", False) and own and own <= frozen:
            layer.training = False


def freeze_statistics(model: nn.Module) -> None:
    for layer in model.modules():
        layer.training &= not isinstance(layer, nn.modules.batchnorm._BatchNorm)


def _matching(model: nn.Module, patterns: Sequence[str], flag: str) -> set[nn.Parameter]:
    named, found = dict(model.named_parameters(remove_duplicate=False)), set()
    for pattern in patterns:
        names = [name for name in named if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]
        if not names:
            depth = 1 if len(list(model.children())) > 1 else 2  # to see inside a wrapper
            parts = ", ".join(dict.fromkeys(".".join(name.split(".")[:depth]) for name in named))
            advice = suggestion(pattern, [*named, *dict(model.named_modules())])
            raise UsageError(f"{flag} has {pattern}, which names no parameter.{advice} The model has {parts:.300}.")
        found |= {named[name] for name in names}
    return found
