"""Pictures, tables and histograms that a task logs, as files under the run's media/."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torchvision.utils import save_image

from trainer.files import replace_text, to_json


class Media:
    """Writes `media/NAME/step-N.*`. With no folder, as on other ranks or outside a run, it does nothing."""

    def __init__(self) -> None:
        self.folder: Path | None = None

    def images(self, name: str, step: int, images: Tensor, per_row: int = 8) -> None:
        """A batch of images as one PNG, scaled so that its darkest value is black and its brightest white."""
        if file := self._file(name, step, "png"):
            save_image(images.detach().float().cpu(), file, nrow=per_row, normalize=True)

    def table(self, name: str, step: int, rows: Sequence[Mapping[str, Any]]) -> None:
        if rows and (file := self._file(name, step, "csv")):
            text = io.StringIO()
            writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)
            replace_text(file, text.getvalue())

    def histogram(self, name: str, step: int, values: Tensor, bins: int = 20) -> None:
        """JSON with the "counts" and "edges" of the finite values."""
        if file := self._file(name, step, "json"):
            numbers = values.detach().cpu().double().numpy()
            counts, edges = np.histogram(numbers[np.isfinite(numbers)], bins)
            replace_text(file, to_json({"counts": counts.tolist(), "edges": edges.tolist()}))

    def rewind(self, step: int) -> None:
        """Remove what was logged after this step."""
        for file in list(self.folder.rglob("step-*.*")) if self.folder else ():
            if int(file.stem.removeprefix("step-")) > step:
                file.unlink()

    def _file(self, name: str, step: int, extension: str) -> Path | None:
        if self.folder is None:
            return None
        (self.folder / name).mkdir(parents=True, exist_ok=True)
        return self.folder / name / f"step-{step:08d}.{extension}"
