"""Checks of a task's loaders: that they can be used, and that a resumed run has the same ones."""

from typing import Any

from trainer.core.errors import UsageError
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
    for name in built[1].keys() & {"train", *built[0]}:
        raise UsageError(f"An evaluation set is named {name!r}, which training uses. Give it another name.")
    return built


def fingerprints_of_orders(training: Loaders, evaluation: Loaders) -> dict[str, Any]:
    """Those of a user's samplers and iterables, and whether any set is in shards. They are stored with the run."""
    found: dict[str, Any] = {}
    for name, loader in (training | evaluation).items():
        found |= loader.source.fingerprints(name, is_trained_on=name in training)
    return found
