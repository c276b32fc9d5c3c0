"""steps.bin, the record of every update of a run. Nothing here imports torch.

A header is followed by rows of 24 bytes, in the order of their steps. A step without an update has one row too.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import Any

import numpy as np

from trainer.core.errors import UsageError
from trainer.core.files import STEPS
from trainer.core.ownership import OwnFiles
from trainer.core.run_files import STEPS_MARK

ROW = np.dtype(
    {
        "names": ["loss", "step", "grad_norm", "lr", "phase", "update", "flags"],
        "formats": ["<f8", "<u4", "<f4", "<f4", "<u2", "u1", "u1"],
    }
)
_HEADER = (STEPS_MARK + b"1").ljust(ROW.itemsize - 1) + b"\n"

TAKEN, NO_UPDATE = 1, 2
INCIDENTS = {4: "not finite", 8: "loss", 16: "gradient norm", 32: "running variance"}
"""The flag of the row with which an incident begins, and its kind."""
NOT_FINITE, LOSS_SPIKE, NORM_SPIKE, VARIANCE_SPIKE = INCIDENTS


def read_steps(folder: Path) -> np.ndarray:
    """The rows. A run of release 1.1 has only those that were taken since."""
    try:
        content = (folder / STEPS).read_bytes()
    except FileNotFoundError:
        return np.empty(0, ROW)
    if not content.startswith(_HEADER):
        if content.startswith(STEPS_MARK) and len(content) >= len(_HEADER):
            raise UsageError(f"{folder / STEPS} was written by a later release. Upgrade accel-trainer.")
        return np.empty(0, ROW)
    rows = np.frombuffer(content, ROW, len(content) // ROW.itemsize - 1, len(_HEADER))  # A kill may cut the last.
    return rows if rows["step"].all() else rows[rows["step"] > 0]  # A power cut may leave zeros.


def incidents_in(rows: np.ndarray) -> list[dict[str, Any]]:
    flagged = rows[rows["flags"] & sum(INCIDENTS) > 0]
    return [{"step": int(row["step"]), "kind": INCIDENTS[int(row["flags"]) & sum(INCIDENTS)]} for row in flagged]


class StepWriter:
    """It keeps the file open, so that it never writes to the record of a job that has taken the folder over."""

    def __init__(self, files: OwnFiles, kept: np.ndarray, warn: Callable[[str], None]) -> None:
        with files.replacing(STEPS) as draft, draft.open("wb") as file:
            file.writelines([_HEADER, kept.view(np.uint8).data])
        self._path = files.folder / STEPS
        self._file = FileIO(self._path, "a")
        self._warn = warn

    def write(self, rows: Iterable[tuple[Any, ...]]) -> None:
        with np.errstate(over="ignore"):
            content = np.array(rows, ROW).tobytes()
        if not self._file.closed:
            with suppress(OSError):
                if self._file.write(content) == len(content):
                    return
            self.close()  # Later rows would be out of line.
            self._warn(f"{self._path} cannot be written, so it will lack the steps up to the next start.")

    def close(self) -> None:
        with suppress(OSError):
            self._file.close()
