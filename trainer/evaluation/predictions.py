"""A classifier's prediction for each sample, and the per-class metrics that follow from them."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from trainer.core.rows import name_of_sample

IGNORED = -100  # cross_entropy's label for "leave this one out"
MOST_GUESSES = 5
_MOST_CLASSES_IN_MATRIX = 20
_MOST_CONFUSED_PAIRS = 25
_MOST_MISTAKES = 24


def as_rows(logits: Tensor, labels: Tensor, guesses: int) -> Tensor:
    """For each sample: its label, the likeliest classes, and their probabilities."""
    best = logits.topk(guesses).indices
    return torch.cat([labels[:, None], best, logits.softmax(1).gather(1, best)], dim=1)


Thumbnails = Callable[[np.ndarray], Sequence[str | None]]
"""For the report, a base64 JPEG of each of those samples that has one."""


def no_thumbnails(indices: np.ndarray) -> Sequence[str | None]:
    return [None] * len(indices)


@dataclass
class Predictions:
    """The predictions for a whole evaluation set, in the set's order. Metrics are in percent."""

    indices: np.ndarray
    """Where the samples are in the dataset."""
    labels: np.ndarray
    guesses: np.ndarray
    """For each sample, up to five classes from the likeliest down."""
    probabilities: np.ndarray
    classes: Sequence[str] = ()
    dataset: Any = None
    thumbnails: Thumbnails = no_thumbnails

    @staticmethod
    def are_in(totals: Mapping[str, Any]) -> bool:
        rows = totals.get("predictions")
        widths = range(3, 2 * MOST_GUESSES + 2, 2)
        return isinstance(rows, Tensor) and rows.ndim == 2 and rows.shape[1] in widths and "indices" in totals

    @classmethod
    def of(cls, totals: Mapping[str, Any], classes: Sequence[str] | None = None, dataset: Any = None) -> Self | None:
        """From an evaluation's totals, if `eval_step` gave `classification_sums`."""
        if not cls.are_in(totals):
            return None
        rows = totals["predictions"]
        labels = rows[:, 0].long()
        guesses, probabilities = rows[:, 1:].chunk(2, dim=1)
        arrays = np.array(totals["indices"]), labels.numpy(), guesses.long().numpy(), probabilities.numpy()
        return cls(*arrays, classes or (), dataset)

    def rows(self) -> list[dict[str, Any]]:
        """Each sample's "file", its "true_label", the predicted "label" and its "probability"."""
        return [self._row(place) for place in range(len(self.labels))]

    def ranked(self, count: int) -> list[dict[str, Any]]:
        """The "file", "label" and "probability" of each sample's likeliest classes."""
        return [
            {"file": self.file(place), "label": self.name(guess), "probability": float(probability)}
            for place in range(len(self.labels))
            for guess, probability in zip(self.guesses[place, :count], self.probabilities[place, :count], strict=True)
        ]

    def per_class(self) -> list[dict[str, Any]]:
        """Precision, recall and F1 of each class that occurs or is predicted. A metric whose denominator is 0 is 0."""
        numbers, samples, scores = self._scores()
        return [
            {"class": self.name(number), **{name: float(each[at]) for name, each in scores.items()}, "samples": count}
            for at, (number, count) in enumerate(zip(numbers, samples.tolist(), strict=True))
        ]

    def averages(self) -> dict[str, float]:
        _, samples, scores = self._scores()
        if not samples.any():
            return {"balanced_accuracy": np.nan, "macro_f1": np.nan}
        return {"balanced_accuracy": scores["recall"][samples > 0].mean(), "macro_f1": scores["f1"].mean()}

    def details(self) -> dict[str, Any]:
        """What the report shows, as JSON. Its size does not grow with the set, nor with the square of the classes."""
        numbers = self._scores()[0].tolist()
        counted = self.labels != IGNORED
        pairs = Counter(zip(self.labels[counted].tolist(), self.guesses[counted, 0].tolist(), strict=True))
        confused = [(pair, count) for pair, count in pairs.most_common() if pair[0] != pair[1]][:_MOST_CONFUSED_PAIRS]
        wrong = np.flatnonzero(counted & (self.guesses[:, 0] != self.labels))
        surest = wrong[np.argsort(-self.probabilities[wrong, 0], kind="stable")[:_MOST_MISTAKES]]
        is_small = len(numbers) <= _MOST_CLASSES_IN_MATRIX
        pictures = self.thumbnails(self.indices[surest])
        return {
            "classes": self.per_class(),
            "matrix": [[pairs[label, guess] for guess in numbers] for label in numbers] if is_small else None,
            "confused": [[*map(self.name, pair), count] for pair, count in confused],
            "mistakes": [self._row(place) | {"jpeg": jpeg} for place, jpeg in zip(surest, pictures, strict=True)],
        }

    def name(self, number: int) -> str:
        return self.classes[number] if 0 <= number < len(self.classes) else str(number)

    def file(self, place: int) -> str:
        return name_of_sample(self.dataset, int(self.indices[place]))

    def _row(self, place: int) -> dict[str, Any]:
        names = {"true_label": self.name(self.labels[place]), "label": self.name(self.guesses[place, 0])}
        return {"file": self.file(place), **names, "probability": float(self.probabilities[place, 0])}

    def _scores(self) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
        counted = self.labels != IGNORED
        labels, guesses = self.labels[counted], self.guesses[counted, 0]
        numbers = np.union1d(labels, guesses)
        samples, predicted, hits = (
            np.bincount(each, minlength=numbers.max(initial=0) + 1)[numbers]
            for each in (labels, guesses, labels[labels == guesses])
        )
        denominators = {"precision": predicted, "recall": samples, "f1": (samples + predicted) / 2}
        return numbers, samples, {name: 100 * hits / np.where(count, count, 1) for name, count in denominators.items()}
