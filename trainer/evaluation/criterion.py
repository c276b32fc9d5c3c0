"""Which figure picks the best checkpoint."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from trainer.errors import UsageError, suggestion
from trainer.progress import Progress
from trainer.settings.config import RunSettings

_LOWER_IS_BETTER = re.compile(r"loss|error|perplexity|(\b|_)(err|nll|r?mse|mae|ppl|[wc]er|fid)(\b|_)", re.IGNORECASE)


@dataclass(frozen=True)
class Criterion:
    figure: str
    """Its whole name, as val/top1. The EMA competes with its own figure of that set."""
    lower_is_better: bool

    @classmethod
    def choose(cls, evaluated: Mapping[str, Any], settings: RunSettings) -> Self | None:
        """Given the figures of a trial evaluation. None if nothing is scored."""
        asked = settings.eval_metric or next(iter(evaluated), None)
        if asked is None:
            if settings.patience:
                raise UsageError("--patience needs something to evaluate on, or --eval-metric train/loss.")
            return None
        first_set = next(iter(evaluated), "").partition("/")[0]
        spellings = (name for each in (asked, asked.replace("-", "_")) for name in (f"{first_set}/{each}", each))
        figure = asked if asked.startswith("train/") else next((name for name in spellings if name in evaluated), None)
        if figure is None:
            known = ", ".join(name.removeprefix(f"{first_set}/") for name in evaluated)
            cause = f"evaluation gives only {known}" if known else "there is nothing to evaluate on"
            raise UsageError(f"--eval-metric is {asked}, but {cause}.")
        by_name = bool(_LOWER_IS_BETTER.search(figure.partition("/")[2]))
        return cls(figure, by_name if settings.lower_is_better is None else settings.lower_is_better)

    def __str__(self) -> str:
        return f"the {'lowest' if self.lower_is_better else 'highest'} {self.figure}"

    def judge(self, progress: Progress) -> str | None:
        """Compare this step's figures with the phase's best. If they beat it, returns the set that did, as val_ema."""
        metrics, phase, winner = progress.metrics, progress.phase_names[-1], None
        if self.figure not in metrics and phase not in progress.best and not metrics["train/skipped"]:
            raise UsageError(f"--eval-metric is {self.figure}, which is not logged.{suggestion(self.figure, metrics)}")
        name = self.figure.partition("/")[2]
        candidates = [prefix for prefix in self._sets(metrics) if not self._not_finite(metrics, prefix)]
        for prefix in candidates:
            score, record = metrics[f"{prefix}/{name}"], progress.best.get(phase)
            if record is None or (score < record["score"] if self.lower_is_better else score > record["score"]):
                weights, winner = "ema" if prefix.endswith("_ema") else "model", prefix
                progress.best[phase] = {"step": progress.step, "weights": weights, "figure": f"{prefix}/{name}"}
                progress.best[phase] |= {"score": score, "metrics": metrics}
        if candidates:
            progress.evaluations_since_best = 0 if winner else progress.evaluations_since_best + 1
        return winner

    def not_finite(self, metrics: Mapping[str, Any]) -> list[str]:
        """The metrics that keep the model, or its EMA, from being judged."""
        return [name for prefix in self._sets(metrics) for name in self._not_finite(metrics, prefix)]

    def _sets(self, metrics: Mapping[str, Any]) -> list[str]:
        own_set, _, name = self.figure.partition("/")
        return [prefix for prefix in (own_set, f"{own_set}_ema") if f"{prefix}/{name}" in metrics]

    def _not_finite(self, metrics: Mapping[str, Any], prefix: str) -> list[str]:
        names = dict.fromkeys(
            [f"{prefix}/{self.figure.partition('/')[2]}", f"{prefix}/loss"]
        )  # NaN logits have a top-1.
        return [name for name in names if (value := metrics.get(name, 0)) is None or not math.isfinite(value)]
