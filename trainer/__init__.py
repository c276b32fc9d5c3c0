"""A small PyTorch trainer on Accelerate: the same run on any number of ranks, resumed bit for bit."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainer.checkpoint.store import Checkpoints as Checkpoints
    from trainer.data.image_loaders import image_loaders as image_loaders
    from trainer.distributed import gather as gather
    from trainer.distributed import reduce as reduce
    from trainer.errors import DivergedError as DivergedError
    from trainer.errors import UsageError as UsageError
    from trainer.evaluation import Rows as Rows
    from trainer.losses import Loss as Loss
    from trainer.losses import classification_sums as classification_sums
    from trainer.metrics import Meters as Meters
    from trainer.progress import Phase as Phase
    from trainer.reporting.log import RunLog as RunLog
    from trainer.tasks.classification import ImageClassifier as ImageClassifier
    from trainer.trainer import Trainer as Trainer

# Each name is imported on first use, so that `trainer --help` does not wait for torch.
_HOMES = {
    "Checkpoints": "checkpoint.store",
    "DivergedError": "errors",
    "ImageClassifier": "tasks.classification",
    "Loss": "losses",
    "Meters": "metrics",
    "Phase": "progress",
    "Rows": "evaluation",
    "RunLog": "reporting.log",
    "Trainer": "trainer",
    "UsageError": "errors",
    "classification_sums": "losses",
    "gather": "distributed",
    "image_loaders": "data.image_loaders",
    "reduce": "distributed",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trainer' has no attribute {name!r}")
    return getattr(importlib.import_module(f"trainer.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
