"""A PyTorch trainer on Accelerate whose runs are exact, and which can explain any step.

Import only from here. The modules inside are private.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainer.core.distributed import gather as gather
    from trainer.core.distributed import reduce as reduce
    from trainer.core.errors import DivergedError as DivergedError
    from trainer.core.errors import UsageError as UsageError
    from trainer.core.progress import Phase as Phase
    from trainer.evaluation.classification import classification_sums as classification_sums
    from trainer.evaluation.evaluator import Rows as Rows
    from trainer.reporting.log import RunLog as RunLog
    from trainer.run.checkpoints import Checkpoints as Checkpoints
    from trainer.run.weights import load_weights as load_weights
    from trainer.step.learning_rates import fade as fade
    from trainer.step.loss import Loss as Loss
    from trainer.step.meters import Meters as Meters
    from trainer.tasks.hugging_face import TransformersTrainer as TransformersTrainer
    from trainer.tasks.methods.adversarial_autoencoder import AdversarialAutoencoder as AdversarialAutoencoder
    from trainer.tasks.methods.constrained_qat import ConstrainedQAT as ConstrainedQAT
    from trainer.tasks.methods.lottery_ticket import LotteryTicket as LotteryTicket
    from trainer.tasks.methods.meta_pseudo_labels import MetaPseudoLabels as MetaPseudoLabels
    from trainer.tasks.methods.repvgg import RepVGG as RepVGG
    from trainer.tasks.vision.classifier import ImageClassifier as ImageClassifier
    from trainer.tasks.vision.loaders import image_loaders as image_loaders
    from trainer.trainer import Trainer as Trainer

# Each name is imported on first use, so that `trainer --help` does not wait for torch.
_HOMES = {
    "AdversarialAutoencoder": "tasks.methods.adversarial_autoencoder",
    "Checkpoints": "run.checkpoints",
    "ConstrainedQAT": "tasks.methods.constrained_qat",
    "DivergedError": "core.errors",
    "ImageClassifier": "tasks.vision.classifier",
    "Loss": "step.loss",
    "LotteryTicket": "tasks.methods.lottery_ticket",
    "MetaPseudoLabels": "tasks.methods.meta_pseudo_labels",
    "Meters": "step.meters",
    "Phase": "core.progress",
    "RepVGG": "tasks.methods.repvgg",
    "Rows": "evaluation.evaluator",
    "RunLog": "reporting.log",
    "Trainer": "trainer",
    "TransformersTrainer": "tasks.hugging_face",
    "UsageError": "core.errors",
    "classification_sums": "evaluation.classification",
    "fade": "step.learning_rates",
    "gather": "core.distributed",
    "image_loaders": "tasks.vision.loaders",
    "load_weights": "run.weights",
    "reduce": "core.distributed",
}
__all__ = [name for name in _HOMES if name != "TransformersTrainer"]  # `import *` must work without the hf extra.


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trainer' has no attribute {name!r}")
    return getattr(importlib.import_module(f"trainer.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
