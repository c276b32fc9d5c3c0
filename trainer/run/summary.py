"""A run's summary.json."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer.checkpoint.store import step_name
from trainer.files import replace_text, to_json
from trainer.progress import Progress


def summarize(folder: Path, status: str, progress: Progress, last: dict[str, Any] | None) -> dict[str, Any]:
    def entry(record: dict[str, Any]) -> dict[str, Any]:
        return {**record, "checkpoint": f"checkpoints/{step_name(record['step'])}"}

    bests = {phase: entry(record) for phase, record in progress.best.items()}
    summary = {"status": status, "step": progress.step, "output": str(folder)}
    summary |= {"last": last and entry(last), "best": next(reversed(bests.values()), None)}
    return json.loads(to_json(summary | ({"phases": bests} if len(bests) > 1 else {})))


def write_summary(folder: Path, summary: dict[str, Any]) -> None:
    replace_text(folder / "summary.json", to_json(summary, indent=2))


def read_summary(folder: Path) -> dict[str, Any]:
    """Empty unless the folder has a summary.json of ours."""
    with suppress(OSError, ValueError, AttributeError):
        summary = json.loads((folder / "summary.json").read_text(encoding="utf-8"))
        return summary if summary.keys() >= {"status", "last", "best"} else {}
    return {}
