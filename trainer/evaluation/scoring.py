"""A Trainer's evaluation sets: scoring the model and its EMA on each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from trainer.core.progress import Criterion
from trainer.core.settings.config import RunSettings
from trainer.data.loader import Loader
from trainer.engine.ema import Ema
from trainer.engine.predictions import Predictions


@dataclass
class Scoring:
    evaluate_on: Callable[[str, Loader, bool], tuple[dict[str, float], dict[str, Any]]]
    """The figures and totals of one set, or of a trial batch from it."""
    sets: Mapping[str, Loader]
    classes: list[str] | None
    ema: Ema | None = None
    criterion: Criterion | None = None
    current_set: str = ""
    predictions: dict[str, Predictions] = field(default_factory=dict)

    def rehearse(self, settings: RunSettings) -> Criterion | None:
        """Find out now if an evaluation would fail, and which of its figures will pick the best checkpoint."""
        figures = self._figures("", trial=True)
        of_ema = {name.replace("/", "_ema/", 1): value for name, value in figures.items()} if self.ema else {}
        self.criterion = Criterion.choose(figures | of_ema, settings)
        return self.criterion

    def evaluate(self) -> dict[str, float]:
        figures = self._figures("")
        if self.ema:
            with self.ema.swapped_in():
                figures |= self._figures("_ema")
        return figures

    def details(self, name: str) -> dict[str, Any] | None:
        """For the report: that set's, or if it is no evaluation set, the first one's."""
        name = name if name in self.predictions else next(iter(self.predictions), "")
        if not name:
            return None
        loader = self.sets.get(name) or self.sets[name.removesuffix("_ema")]
        return {"set": name, **self.predictions[name].details(loader.workers if loader.runs_user_code else 0)}

    def _figures(self, suffix: str, trial: bool = False) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for name, loader in self.sets.items():
            self.current_set = name + suffix
            figures, totals = self.evaluate_on(name, loader, trial)
            metrics |= {f"{self.current_set}/{figure}": value for figure, value in figures.items()}
            if predictions := Predictions.of(totals, self.classes, loader.dataset):
                self.predictions[self.current_set] = predictions
        return metrics
