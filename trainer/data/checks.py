"""Checks of a task's loaders: that they can be used, and that a resumed run has the same ones."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from trainer.core.errors import UsageError
from trainer.data.fingerprints import Contents, Fingerprint
from trainer.data.loader import Loader, Loaders


def check_loaders(built: Any) -> tuple[Loaders, Loaders]:
    if not isinstance(built, tuple) or len(built) != 2 or not all(isinstance(part, dict) for part in built):
        raise UsageError('build_loaders must return two dicts of self.loader(dataset), as in {"train": a}, {"val": b}.')
    for name, loader in (*built[0].items(), *built[1].items()):
        if not isinstance(loader, Loader):
            raise UsageError(
                f"build_loaders gave a {type(loader).__name__} as {name!r}. Wrap a dataset or a DataLoader as "
                "self.loader(data)."
            )
        loader.source.check(name, is_evaluated=loader in built[1].values())
    # A part of the training data is logged apart from the training metrics, and does not pick the best checkpoint.
    training, evaluation = built
    own = {name: loader for name, loader in evaluation.items() if name not in ("train", *training)}
    parts = {f"{name}_eval": loader for name, loader in evaluation.items() if name not in own}
    for name in parts.keys() & own.keys():
        raise UsageError(f"Two evaluation sets would be logged as {name!r}. Give one of them another name.")
    return training, own | parts


def fingerprints_of_orders(training: Loaders, evaluation: Loaders) -> dict[str, Any]:
    """Those of a user's samplers and iterables, and whether any set is in shards. They are stored with the run."""
    found: dict[str, Any] = {}
    for name, loader in (training | evaluation).items():
        found |= loader.source.fingerprints(name, is_trained_on=name in training)
    return found


def fingerprints_of_data(loaders: Loaders, models: Collection[nn.Module]) -> dict[str, dict[str, Any]]:
    """Of each set that is the user's own, as JSON."""
    contents = Contents()
    for loader in loaders.values():  # Sets may share a dataset, which loading one's samples could change.
        loader.note_contents(contents)
    found = {name: loader.fingerprint(models) for name, loader in loaders.items()}
    return {name: fingerprint._asdict() for name, fingerprint in found.items() if any(fingerprint)}


def differences_of_data(before: Mapping[str, Any], now: Mapping[str, Any], has_same_arithmetic: bool) -> dict[str, str]:
    """By the name of each set that both have, and that differs."""
    pairs = {name: (Fingerprint(**before[name]), Fingerprint(**now[name])) for name in now if name in before}
    found = {name: new.difference_from(old, has_same_arithmetic) for name, (old, new) in pairs.items()}
    return {name: difference for name, difference in found.items() if difference}
