"""Predictions that are a row of numbers for each image, and their metrics, which scikit-learn computes."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

ROWS = "outputs and targets"
_MOST_MISTAKES = 24
_MOST_POINTS = 1000
_MOST_PLOTS = 12

Thumbnails = Callable[[np.ndarray], Sequence[str | None]]


@dataclass
class VectorPredictions:
    """Those of a whole evaluation set, in the set's order. A target that is not known is NaN."""

    indices: np.ndarray
    outputs: np.ndarray
    targets: np.ndarray
    names: Sequence[str]
    dataset: Any = None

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
            {"file": self.file(place), **dict(zip(names, outputs, strict=True))}
            for place, outputs in enumerate(self.outputs.tolist())
        ]

    def per_class(self) -> list[dict[str, Any]]:
        """Each label's or column's metrics, over the samples for which it is known."""
        return [{self.heading: name, **scores} for name, scores in self._scores()]

    def averages(self) -> dict[str, float]:
        """The mean of each metric over the labels or columns for which it is defined."""
        return self._averages([scores for _, scores in self._scores()])

    def details(self, thumbnails: Thumbnails) -> dict[str, Any]:
        """What the report shows, as JSON."""
        errors = np.nan_to_num(self._errors(), nan=-1)
        worst = np.argsort(-errors.max(1), kind="stable")[:_MOST_MISTAKES]
        worst = worst[errors[worst].max(1) > 0]
        mistakes = [
            {"file": self.file(place), "text": self._describe(place, errors[place].argmax()), "jpeg": jpeg}
            for place, jpeg in zip(worst, thumbnails(self.indices[worst]), strict=True)
        ]
        return {"scores": self.per_class(), "mistakes": mistakes}

    def file(self, place: int) -> str:
        return getattr(self.dataset, "sample_name", str)(int(self.indices[place]))

    @staticmethod
    def _decoded(outputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return outputs.astype(np.float64), targets.astype(np.float64)

    def _scores(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for name, outputs, targets in zip(self.names, self.outputs.T, self.targets.T, strict=True):
            is_known = ~np.isnan(targets)
            scores = dict.fromkeys(self.metrics, np.nan)
            if is_known.any() and np.isfinite(outputs).all():
                with warnings.catch_warnings(action="ignore"):  # The metrics that are not defined come out as NaN.
                    scores = self._score(targets[is_known], outputs[is_known])
            yield name, scores | {"samples": int(is_known.sum())}

    def _averages(self, rows: list[dict[str, Any]]) -> dict[str, float]:
        with warnings.catch_warnings(action="ignore"):
            return {metric: float(np.nanmean([row[metric] for row in rows])) for metric in self.metrics}

    def _score(self, targets: np.ndarray, outputs: np.ndarray) -> dict[str, Any]:
        return {}

    def _errors(self) -> np.ndarray:
        """How wrong each output is, in a measure that compares across the columns. It is 0 or less if it is right."""
        return np.zeros_like(self.outputs)

    def _describe(self, place: int, column: int) -> str:
        return f"{self.names[column]} is {self.targets[place, column]:g}, predicted {self.outputs[place, column]:.4g}"


class Outputs(VectorPredictions):
    """What a model gives for images that have no labels."""


class LabelPredictions(VectorPredictions):
    """The outputs are probabilities, and the metrics are in percent."""

    metrics = "ap", "auroc", "f1"

    def ranked(self, count: int = 1) -> list[dict[str, Any]]:
        """With "labels", which joins those whose probability is above a half, from the likeliest down."""
        rows = super().ranked()
        for place, probabilities in enumerate(self.outputs):
            chosen = [self.names[at] for at in np.argsort(-probabilities, kind="stable") if probabilities[at] > 0.5]
            rows[place] = {"file": None, "labels": "|".join(chosen)} | rows[place]
        return rows

    def averages(self) -> dict[str, float]:
        return {"map" if name == "ap" else name: value for name, value in super().averages().items()}

    @staticmethod
    def _decoded(outputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        probabilities = np.exp(-np.logaddexp(0, -outputs.astype(np.float64)))
        return probabilities, np.rint(targets).astype(np.float64)

    def _score(self, targets: np.ndarray, outputs: np.ndarray) -> dict[str, Any]:
        from sklearn import metrics

        has_both = 0 < targets.sum() < len(targets)
        return {
            "ap": 100 * float(metrics.average_precision_score(targets, outputs)),
            "auroc": 100 * float(metrics.roc_auc_score(targets, outputs)) if has_both else np.nan,
            "f1": 100 * float(metrics.f1_score(targets, outputs > 0.5, zero_division=0)),
            "positives": int(targets.sum()),
        }

    def _errors(self) -> np.ndarray:
        return abs(self.outputs - self.targets) - 0.5

    def _describe(self, place: int, column: int) -> str:
        truth = "has" if self.targets[place, column] else "lacks"
        return f"{truth} {self.names[column]}, predicted {self.outputs[place, column]:.0%}"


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

    def details(self, thumbnails: Thumbnails) -> dict[str, Any]:
        plots = {}
        for name, outputs, targets in zip(self.names[:_MOST_PLOTS], self.outputs.T, self.targets.T, strict=False):
            points = np.stack([targets, outputs], axis=1)[np.isfinite(targets) & np.isfinite(outputs)]
            plots[name] = points[:: -(-len(points) // _MOST_POINTS) or 1].tolist()
        return super().details(thumbnails) | {"predicted_against_true": plots}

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

    def _errors(self) -> np.ndarray:
        with warnings.catch_warnings(action="ignore"):
            spread = np.nanstd(self.targets, axis=0)
        return abs(self.outputs - self.targets) / np.where(spread > 0, spread, 1)
