"""Keeping a run's report fresh while it trains."""

from collections.abc import Callable
from pathlib import Path
from time import monotonic

_FIRST_SECONDS = 20
_PAUSE = 200  # times what the last one took, so that reports cost half a percent


class Refresher:
    def __init__(self, folder: Path, enabled: bool, warn: Callable[[str], None]) -> None:
        self._folder, self._enabled, self._warn = folder, enabled, warn
        self._due = monotonic() + _FIRST_SECONDS

    def refresh_if_due(self) -> None:
        if monotonic() >= self._due:
            self.refresh()

    def refresh(self) -> None:
        if not self._enabled:
            return
        try:
            from trainer.reporting.page.html import write_report  # matplotlib takes a while to import.

            began = monotonic()
            write_report([self._folder], self._folder / "report.html")
            self._due = monotonic() + _PAUSE * (monotonic() - began)
        except Exception as error:
            self._enabled = False
            self._warn(f"the report cannot be made, and the run goes on without it: {type(error).__name__}: {error}")
