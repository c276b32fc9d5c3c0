"""Meta Pseudo Labels: a teacher that learns from how much its labels help a student."""

from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Subset

from trainer import ImageClassifier, Phase, UsageError, fade

MAIN, FINETUNE, SUPERVISED = "pseudo labels", "finetune", "supervised"


class MetaPseudoLabels(ImageClassifier):
    """Trains on a few labelled images, and on all images without labels. --batch-size counts the labelled ones."""

    @dataclass(kw_only=True)
    class Config(ImageClassifier.Config):
        labels: int = 4000
        """How many images keep their label: equally many of each class, chosen by the seed."""
        unlabelled_ratio: int = 7
        """Unlabelled images in a step for each labelled one. 0 trains on the labels alone, as a baseline."""
        strong_aa: str = "rand-m9-n2-mstd0.5-inc1"
        """The policy that the strong view adds to the weak one."""
        strong_reprob: float = 1.0
        """The probability that a patch of the strong view is erased."""
        student_wait: int = 3000
        """Steps before the student's schedule starts."""
        temperature: float = 0.7
        """Sharpens the teacher's output on the weak view."""
        threshold: float = 0.6
        """The confidence below which a weak view teaches no consistency."""
        consistency_weight: float = 8.0
        """Weight of the teacher's consistency loss."""
        ramp_steps: int = 5000
        """Steps over which that weight rises from 0."""
        flip_feedback: bool = False
        """Take the student's loss after its step minus before, as the authors' code does, against the paper."""
        finetune_steps: int = 1000
        """Steps that then fine-tune the best student on the labels. 0 leaves that out."""
        finetune_lr: float = 1e-4
        """The peak learning rate of the fine-tuning steps."""

        def __post_init__(self) -> None:
            super().__post_init__()
            self.require("labels temperature", lambda value: value > 0, "above 0")
            counts = "unlabelled_ratio student_wait consistency_weight ramp_steps finetune_steps finetune_lr"
            self.require(counts, lambda value: value >= 0, "at least 0")
            self.require("class_weights balanced_sampling bce_loss", lambda on: not on, "unset for this task")

    config: Config

    def build_models(self) -> dict[str, nn.Module]:
        return {"student": super().build_models()["model"], "teacher": self.new_model()}

    def build_loaders(self) -> Any:
        streams, eval_sets = super().build_loaders()
        config = self.config
        images = self.datasets.train
        if streams:
            chosen = self._choose_labelled(images)
            labelled = images.subset(chosen) if hasattr(images, "subset") else Subset(images, chosen)
            streams = {"labelled": self.image_loader(labelled, training=True)}
        if streams and config.unlabelled_ratio:
            views: list[dict[str, Any]] = [{}, {"aa": config.strong_aa, "reprob": config.strong_reprob}]
            size = config.unlabelled_ratio * config.batch_size
            streams["unlabelled"] = self.image_loader(images, training=True, views=views, batch_size=size)
        return streams, eval_sets

    def _choose_labelled(self, images: Any) -> list[int]:
        labels = np.array(images.labels if hasattr(images, "labels") else self._read_labels(images))
        classes, counts = np.unique(labels, return_counts=True)
        per_class, remainder = divmod(self.config.labels, len(classes))
        if remainder or per_class > counts.min():
            raise UsageError(
                f"--labels is {self.config.labels}, but must be a multiple of the {len(classes)} classes, "
                f"and at most {counts.min() * len(classes)}."
            )
        return [int(n) for label in classes for n in np.random.permutation(np.flatnonzero(labels == label))[:per_class]]

    def _read_labels(self, images: Any) -> list[int]:
        """Read in the workers, if there are any. A file that the dataset opened here would be shared by all workers."""
        state = np.random.get_state()  # Restored below, so that the choice of images is the same without workers.
        workers = self.config.workers or 0
        labels = list(map(int, DataLoader(images, batch_size=None, num_workers=workers, collate_fn=itemgetter(1))))
        np.random.set_state(state)
        return labels

    def phases(self) -> list[Phase]:
        if not self.config.unlabelled_ratio:
            return [Phase(SUPERVISED)]
        finetune = Phase(FINETUNE, steps=self.config.finetune_steps, streams=["labelled"])
        return [Phase(MAIN), finetune] if finetune.steps else [Phase(MAIN)]

    def start_phase(self, phase: Phase) -> None:
        if phase.name == FINETUNE:
            self.restore_best(MAIN)
        elif phase.name == MAIN and self.config.student_wait >= self.progress.phase_length:
            self.log.warning("--student-wait is as long as the run, so the student never learns from the teacher.")

    def build_optimizers(self) -> dict[str, Optimizer]:
        if self.phase.name == MAIN:
            return super().build_optimizers()
        lr = self.config.finetune_lr if self.phase.name == FINETUNE else self.config.lr
        return {"student": self.optimizer(self.model, lr=lr)}

    def lr_factor(self, optimizer: str) -> float:
        step, total = self.progress.phase_step, self.progress.phase_length
        if self.phase.name == FINETUNE:
            return fade(step, 0, total, "cosine")
        wait = self.config.student_wait if (self.phase.name, optimizer) == (MAIN, "student") else 0
        return self.schedule(step - wait, total - wait) if step >= wait else 0.0

    def train_step(self, batches: list[Any]) -> None:
        if self.phase.name != MAIN:
            super().train_step(batches)
            return
        before = self.measure(self._labelled_loss, batches)
        self.update("student", self._student_loss, batches)
        after = self.measure(self._labelled_loss, batches)
        feedback = after - before if self.config.flip_feedback else before - after
        self.update("teacher", lambda batch: self._teacher_loss(batch, feedback), batches)

    def export_models(self) -> dict[str, nn.Module]:
        return {"student": self.model}

    def _labelled_loss(self, batch: dict[str, Any]) -> Tensor:
        images, labels = batch["labelled"]
        with torch.autocast(self.device.type, enabled=False):  # One step changes this loss by less than bf16 resolves.
            return F.cross_entropy(self.model(images), labels)

    def _student_loss(self, batch: dict[str, Any]) -> Tensor:
        (weak, strong), _ = batch["unlabelled"]
        with torch.no_grad():
            batch["taught"] = self.models["teacher"](weak)  # The teacher's update reuses these.
        return F.cross_entropy(self.model(strong), batch["taught"].argmax(1), label_smoothing=self.config.smoothing)

    def _teacher_loss(self, batch: dict[str, Any], feedback: Tensor) -> Any:
        config = self.config
        images, labels = batch["labelled"]
        (_, strong), _ = batch["unlabelled"]
        on_labelled, on_strong = self.models["teacher"](torch.cat([images, strong])).split([len(images), len(strong)])
        sharpened = (batch["taught"] / config.temperature).softmax(1)
        confident = (sharpened.amax(1) >= config.threshold).to(self.dtype)
        consistency = (F.cross_entropy(on_strong, sharpened, reduction="none") * confident).mean()
        weight = config.consistency_weight * (1 - fade(self.progress.phase_step + 1, 0, config.ramp_steps))
        loss = (
            F.cross_entropy(on_labelled, labels, label_smoothing=config.smoothing)
            + weight * consistency
            + feedback * F.cross_entropy(on_strong, on_strong.argmax(1))
        )
        return loss, {"consistency": consistency, "confident": confident.mean(), "feedback": feedback}
