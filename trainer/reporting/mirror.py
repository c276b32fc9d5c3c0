"""One tracker's copy of a run."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from accelerate.tracking import LOGGER_TYPE_TO_CLASS

from trainer.reporting.history import MediaFile

DEFAULT_PROJECT = "accel-trainer"


class RunFacts(NamedTuple):
    folder: Path
    settings: dict[str, Any]
    resumed: bool
    changed_after: float
    """The step after which what was logged earlier no longer holds, as the settings have changed."""
    say: Callable[[str], None]


class Mirror:
    """For any of Accelerate's trackers: the settings and scalars, in a new run of the tracker's at each start."""

    last_step = -1
    """What the tracker held already."""

    def __init__(self, name: str, run: RunFacts) -> None:
        kind = LOGGER_TYPE_TO_CLASS[name]
        place = [run.folder / name] if kind.requires_logging_directory else []
        self.tracker = kind(run.settings["project"] or DEFAULT_PROJECT, *place)
        self.tracker.start()
        plain = {key: x if isinstance(x, int | float) else str(x) for key, x in run.settings.items()}
        self.tracker.store_init_configuration(plain)

    def send(self, step: int, scalars: Mapping[str, float], media: list[MediaFile]) -> None:
        if scalars:
            self.tracker.log(dict(scalars), step=step)

    def finish(self, failed: bool) -> None:
        self.tracker.finish()
