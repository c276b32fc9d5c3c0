"""A small PyTorch trainer on Accelerate: the same run on any number of ranks, resumed bit for bit.

Import only from here. The modules inside are private.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainer.checkpoint.store import Checkpoints as Checkpoints
    from trainer.classifier import classification_sums as classification_sums
    from trainer.data.image_loaders import image_loaders as image_loaders
    from trainer.distributed import gather as gather
    from trainer.distributed import reduce as reduce
    from trainer.errors import DivergedError as DivergedError
    from trainer.errors import UsageError as UsageError
    from trainer.evaluation.evaluator import Rows as Rows
    from trainer.metrics import Meters as Meters
    from trainer.optim import fade as fade
    from trainer.progress import Phase as Phase
    from trainer.reporting.log import RunLog as RunLog
    from trainer.step.update import Loss as Loss
    from trainer.tasks.adversarial_autoencoder import AdversarialAutoencoder as AdversarialAutoencoder
    from trainer.tasks.classification import ImageClassifier as ImageClassifier
    from trainer.tasks.constrained_qat import ConstrainedQAT as ConstrainedQAT
    from trainer.tasks.lottery_ticket import LotteryTicket as LotteryTicket
    from trainer.tasks.meta_pseudo_labels import MetaPseudoLabels as MetaPseudoLabels
    from trainer.tasks.repvgg import RepVGG as RepVGG
    from trainer.trainer import Trainer as Trainer
    from trainer.weights.load import load_weights as load_weights

# Each name is imported on first use, so that `trainer --help` does not wait for torch.
_HOMES = {
    "AdversarialAutoencoder": "tasks.adversarial_autoencoder",
    "Checkpoints": "checkpoint.store",
    "ConstrainedQAT": "tasks.constrained_qat",
    "DivergedError": "errors",
    "ImageClassifier": "tasks.classification",
    "Loss": "step.update",
    "LotteryTicket": "tasks.lottery_ticket",
    "MetaPseudoLabels": "tasks.meta_pseudo_labels",
    "Meters": "metrics",
    "Phase": "progress",
    "RepVGG": "tasks.repvgg",
    "Rows": "evaluation.evaluator",
    "RunLog": "reporting.log",
    "Trainer": "trainer",
    "UsageError": "errors",
    "classification_sums": "classifier",
    "fade": "optim",
    "gather": "distributed",
    "image_loaders": "data.image_loaders",
    "load_weights": "weights.load",
    "reduce": "distributed",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trainer' has no attribute {name!r}")
    return getattr(importlib.import_module(f"trainer.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
