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
        check_loader(name, loader, is_evaluated=loader in built[1].values())
    for name in built[1].keys() & {"train", *built[0]}:
        raise UsageError(f"An evaluation set is named {name!r}, which training uses. Give it another name.")
    return built


def check_loader(name: str, loader: Loader, is_evaluated: bool) -> Loader:
    if not loader.iterable and not len(loader.dataset):
        raise UsageError(f"The {name} set is empty.")
    if is_evaluated and loader.sampling and loader.sampling.chosen is None:
        raise UsageError(
            f"The {name} set's {loader.sampling.name} draws some samples more than once, and in an evaluation each "
            "must count once. Remove it."
        )
    return loader


def fingerprints_of_orders(training: Loaders, evaluation: Loaders) -> dict[str, Any]:
    """Those of a user's samplers and iterables, and whether any set is in shards. They are stored with the run."""
    in_shards = {"in shards": True} if any(each.shards for each in training.values()) else {}
    samplers = {f"{name} sampler": each.sampling.fingerprint for name, each in training.items() if each.sampling}
    iterables = {name: each.iterable for name, each in (training | evaluation).items() if each.iterable}
    streams = {f"{name} stream": each.fingerprint for name, each in iterables.items() if each.fingerprint}
    return samplers | streams | in_shards
