"""Predictions that are a row of numbers for each image, and their metrics, which scikit-learn computes."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from trainer.core.rows import name_of_sample
from trainer.evaluation.predictions import Thumbnails, no_thumbnails

ROWS = "outputs and targets"
_MOST_MISTAKES = 24
_MOST_POINTS = 1000
_MOST_PLOTS = 12
_ROWS_AT_ONCE = 256


@dataclass
class VectorPredictions:
    """Those of a whole evaluation set, in the set's order. A target that is not known is NaN."""

    indices: np.ndarray
    outputs: np.ndarray
    targets: np.ndarray
    names: Sequence[str]
    dataset: Any = None
    thumbnails: Thumbnails = no_thumbnails

    heading: ClassVar[str] = "class"
    metrics: ClassVar[Sequence[str]] = ()

    @classmethod
    def of(cls, totals: Mapping[str, Any], names: Sequence[str] | None = None, dataset: Any = None) -> Self | None:
        if ROWS not in totals:
            return None
        outputs, targets = cls._decoded(*totals[ROWS].numpy().swapaxes(0, 1))
        names = names or [str(place) for place in range(outputs.shape[1])]
        return cls(np.array(totals["indices"]), outputs, targets, names, dataset)

    def rows(self) -> list[dict[str, Any]]:
        """Each sample's "file", and for each name the prediction, and as true_NAME the target."""
        truths = [f"true_{name}" for name in self.names]
        return [
            row | {name: None if np.isnan(value) else value for name, value in zip(truths, targets, strict=True)}
            for row, targets in zip(self.ranked(), self.targets.tolist(), strict=True)
        ]

    def ranked(self, count: int = 1) -> list[dict[str, Any]]:
        """Each sample's "file" and its predictions by name."""
        names = [f"predicted_{name}" if name in ("file", "labels") else name for name in self.names]
        return [
            {"file": self.file(place), **dict(zip(names, self._shown(outputs).tolist(), strict=True))}
            for place, outputs in enumerate(self.outputs)
        ]

    def per_class(self) -> list[dict[str, Any]]:
        """Each label's or column's metrics, over the samples for which it is known."""
        return [{self.heading: name, **scores} for name, scores in self._scores()]

    def averages(self) -> dict[str, float]:
        """The mean of each metric over the labels or columns for which it is defined."""
        return self._averages([scores for _, scores in self._scores()])

    def details(self) -> dict[str, Any]:
        """What the report shows, as JSON."""
        starts = range(0, len(self.outputs), _ROWS_AT_ONCE)
        blocks = (np.nan_to_num(self._errors(slice(start, start + _ROWS_AT_ONCE)), nan=-1) for start in starts)
        columns, errors = map(np.concatenate, zip(*((each.argmax(1), each.max(1)) for each in blocks), strict=True))
        worst = np.argsort(-errors, kind="stable")[:_MOST_MISTAKES]
        worst = worst[errors[worst] > 0]
        mistakes = [
            {"file": self.file(place), "text": self._describe(place, columns[place]), "jpeg": jpeg}
            for place, jpeg in zip(worst, self.thumbnails(self.indices[worst]), strict=True)
        ]
        return {"scores": self.per_class(), "mistakes": mistakes}

    def file(self, place: int) -> str:
        return name_of_sample(self.dataset, int(self.indices[place]))

    @staticmethod
    def _decoded(outputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return outputs.astype(np.float64), targets.astype(np.float64)

    @staticmethod
    def _shown(outputs: np.ndarray) -> np.ndarray:
        return outputs

    def _scores(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for name, outputs, targets in zip(self.names, self.outputs.T, self.targets.T, strict=True):
            is_known = ~np.isnan(targets)
            scores = dict.fromkeys(self.metrics, np.nan)
            if is_known.any() and np.isfinite(self._shown(outputs)).all():
                with warnings.catch_warnings(action="ignore"):  # The metrics that are not defined come out as NaN.
                    scores = self._score(targets[is_known], outputs[is_known])
            yield name, scores | {"samples": int(is_known.sum())}

    def _averages(self, rows: list[dict[str, Any]]) -> dict[str, float]:
        with warnings.catch_warnings(action="ignore"):
            return {metric: float(np.nanmean([row[metric] for row in rows])) for metric in self.metrics}

    def _score(self, targets: np.ndarray, outputs: np.ndarray) -> dict[str, Any]:
        return {}

    def _errors(self, rows: slice) -> np.ndarray:
        """How wrong each output is, in a measure that compares across the columns. It is 0 or less if it is right."""
        return np.zeros_like(self.outputs[rows])

    def _describe(self, place: int, column: int) -> str:
        return f"{self.names[column]} is {self.targets[place, column]:g}, predicted {self.outputs[place, column]:.4g}"


class Outputs(VectorPredictions):
    """What a model gives for images that have no labels."""


class LabelPredictions(VectorPredictions):
    """The metrics are in percent. The outputs are logits, since the probabilities of large ones all round to 1."""

    metrics = "ap", "auroc", "f1"

    def ranked(self, count: int = 1) -> list[dict[str, Any]]:
        """With "labels", which joins those whose probability is above a half, from the likeliest down."""
        rows = super().ranked()
        for place, logits in enumerate(self.outputs):
            chosen = [self.names[at] for at in np.argsort(-logits, kind="stable")[: (logits > 0).sum()]]
            rows[place] = {"file": None, "labels": "|".join(chosen)} | rows[place]
        return rows

    def averages(self) -> dict[str, float]:
        return {"map" if name == "ap" else name: value for name, value in super().averages().items()}

    @staticmethod
    def _decoded(outputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """With thousands of labels, a copy in float64 would be the largest thing in memory."""
        return outputs, targets

    @staticmethod
    def _shown(outputs: np.ndarray) -> np.ndarray:
        return np.exp(-np.logaddexp(0, -outputs.astype(np.float64)))

    def _score(self, targets: np.ndarray, outputs: np.ndarray) -> dict[str, Any]:
        from sklearn import metrics

        positives = int(targets.sum())
        if not positives:  # These are scikit-learn's results. Most tags of a large vocabulary come this way.
            return {"ap": 0.0, "auroc": np.nan, "f1": 0.0, "positives": 0}
        if positives == len(targets) < len(self.targets):  # Known only where it is present, so any model scores 100.
            return {"ap": np.nan, "auroc": np.nan, "f1": np.nan, "positives": positives}
        logits = np.nan_to_num(outputs).astype(np.float64)  # scikit-learn refuses an infinite one.
        return {
            "ap": 100 * float(metrics.average_precision_score(targets, logits)),
            "auroc": 100 * float(metrics.roc_auc_score(targets, logits)) if positives < len(targets) else np.nan,
            "f1": 100 * float(metrics.f1_score(targets, logits > 0, zero_division=0)),
            "positives": positives,
        }

    def _errors(self, rows: slice) -> np.ndarray:
        return self.outputs[rows] * (1 - 2 * self.targets[rows])

    def _describe(self, place: int, column: int) -> str:
        truth = "has" if self.targets[place, column] else "lacks"
        return f"{truth} {self.names[column]}, predicted {self._shown(self.outputs[place, column]):.0%}"


class ValuePredictions(VectorPredictions):
    """Outputs, targets and errors are in the data's own units."""

    heading = "column"
    metrics = "mae", "rmse", "r2"

    def averages(self) -> dict[str, float]:
        """Columns may differ in their units, so with several, R² comes first and each also has its own metrics."""
        by_name = dict(self._scores())
        means = self._averages(list(by_name.values()))
        if len(self.names) == 1:
            return means
        each = {f"{metric}/{name}": scores[metric] for metric in self.metrics for name, scores in by_name.items()}
        return {"r2": means["r2"]} | means | each

    def details(self) -> dict[str, Any]:
        plots = {}
        for name, outputs, targets in zip(self.names[:_MOST_PLOTS], self.outputs.T, self.targets.T, strict=False):
            points = np.stack([targets, outputs], axis=1)[np.isfinite(targets) & np.isfinite(outputs)]
            plots[name] = points[:: -(-len(points) // _MOST_POINTS) or 1].tolist()
        return super().details() | {"predicted_against_true": plots}

    @staticmethod
    def _decoded(outputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """By way of the shortest text, 3.7 in float32 stays 3.7, and does not become 3.700000047."""
        return outputs.astype(str).astype(np.float64), targets.astype(str).astype(np.float64)

    def _score(self, targets: np.ndarray, outputs: np.ndarray) -> dict[str, Any]:
        from sklearn import metrics

        return {
            "mae": float(metrics.mean_absolute_error(targets, outputs)),
            "rmse": float(metrics.root_mean_squared_error(targets, outputs)),
            "r2": float(metrics.r2_score(targets, outputs)),
        }

    @cached_property
    def _spread(self) -> np.ndarray:
        with warnings.catch_warnings(action="ignore"):
            spread = np.nanstd(self.targets, axis=0)
        return np.where(spread > 0, spread, 1)

    def _errors(self, rows: slice) -> np.ndarray:
        return abs(self.outputs[rows] - self.targets[rows]) / self._spread
