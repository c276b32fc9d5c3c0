"""Pictures, tables, histograms and plots that a task logs, as files under the run's media/."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np
from torch import Tensor
from torchvision.utils import save_image

from trainer.core.console import Table, as_csv
from trainer.core.files import replace_text, replacing, to_json, writing
from trainer.reporting.history import MediaFile, list_media


class Media:
    """Writes `media/NAME/step-N.*`. With no folder, as on other ranks or outside a run, it does nothing."""

    def __init__(self) -> None:
        self.folder: Path | None = None
        self.before_writing: Callable[[], None] = lambda: None
        self._new_files: set[MediaFile] = set()

    def images(self, name: str, step: int, images: Tensor, per_row: int = 8) -> None:
        """A batch of images as one PNG. Values outside 0 to 1 are scaled, the least to black and the most to white."""
        if file := self._file(name, step, "png"):
            pixels = images.detach().float().cpu()
            with writing(file), replacing(file) as draft:
                save_image(pixels, draft, "png", nrow=per_row, normalize=bool(pixels.min() < 0 or pixels.max() > 1))

    def table(self, name: str, step: int, rows: Table) -> None:
        if rows:
            self._write(name, step, "csv", as_csv(rows))

    def histogram(self, name: str, step: int, values: Tensor, bins: int = 20) -> None:
        """Write JSON with the "counts" and "edges" of the finite values."""
        if self.folder:
            numbers = values.detach().cpu().double().numpy()
            counts, edges = np.histogram(numbers[np.isfinite(numbers)], bins)
            self._write(name, step, "json", to_json({"counts": counts.tolist(), "edges": edges.tolist()}))

    def plot(self, name: str, step: int, lines: Mapping[str, Iterable[Iterable[float]]], x: str, y: str) -> None:
        """Write a line plot. `lines` maps each label to its (x, y) points, and `x` and `y` are the axis labels."""
        points = {label: [[float(value) for value in point] for point in line] for label, line in lines.items()}
        self._write(name, step, "json", to_json({"x": x, "y": y, "lines": points}))

    def take_new_files(self) -> list[MediaFile]:
        """The files written since the last call."""
        files, self._new_files = self._new_files, set()
        return sorted(files)

    def rewind(self, step: int) -> None:
        """Remove what was logged after this step."""
        for file in list_media(self.folder) if self.folder else ():
            if file.step > step:
                file.path.unlink()

    def _write(self, name: str, step: int, extension: str, text: str) -> None:
        if file := self._file(name, step, extension):
            with writing(file):
                replace_text(file, text)

    def _file(self, name: str, step: int, extension: str) -> Path | None:
        if self.folder is None:
            return None
        self.before_writing()
        file = self.folder / name / f"step-{step:08d}.{extension}"
        with writing(file):
            file.parent.mkdir(parents=True, exist_ok=True)
        self._new_files.add(MediaFile(step, name, file))
        return file
