"""A run's log: the console, log.txt, metrics.jsonl, media/ and the trackers. Only rank 0 writes to them."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np
from accelerate import Accelerator
from rich.console import Console
from torch import Tensor
from torchvision.utils import save_image

from trainer.core.console import SafeStream, Table, as_csv, printable
from trainer.core.distributed import on_main
from trainer.core.errors import UsageError, is_pruning
from trainer.core.files import METRICS, TIMINGS, local_path, to_json, writing
from trainer.core.ownership import Record
from trainer.core.progress import Criterion, Progress
from trainer.core.run_files import REPORT, run_files
from trainer.core.spelling import for_caller
from trainer.launch import watchdog
from trainer.reporting.history import MediaFile, list_media, rewind_log
from trainer.reporting.trackers import RunInfo, Trackers

_FIRST_REPORT_SECONDS = 20
_REPORT_PAUSE_FACTOR = 200  # Wait this many times as long as the last report took, so reports cost half a percent.


class RunLog:
    """Prints lines and, given a folder, also writes the lines and the metrics there. Any rank may call it.

    Neither the console nor a log file can end a run: a file that cannot be written gets one warning.
    """

    def __init__(self, accelerator: Accelerator, folder: str | os.PathLike[str] | None = None) -> None:
        stream: Any = SafeStream()
        self.console = Console(file=stream, quiet=not accelerator.is_main_process, force_jupyter=False)
        self.media = Media()
        """A `Media`, which writes for the report and the trackers."""
        self.trackers = Trackers((), self.warning)
        self.attachments: dict[str, Path] = {}
        """Files that are copied into a run's folder when it is opened, by their names there."""
        self._timings: dict[str, Any] = {}
        self._accelerator = accelerator
        self._report = _ReportRefresher(None, self.warning)
        self._is_main = accelerator.is_main_process
        self._files: Record | None = None
        self._before_writing: Callable[[], None] = lambda: None
        self._unwritten: list[str] = []
        self._failed_files: set[Path] = set()
        if folder is not None:
            self.open(local_path(folder, "The log's folder"))

    def open(self, folder: Path, before_writing: Callable[[], None] = lambda: None) -> None:
        """Write to this folder from now on, starting with the lines logged so far. `before_writing` may raise."""
        if self._is_main:
            folder.mkdir(parents=True, exist_ok=True)
            files = run_files(folder)
            files.check(METRICS, "log.txt")
            self._files = self.media.files = files
            self._before_writing = self.media.before_writing = before_writing
            self.append(METRICS, "")
            self.note()

    @contextmanager
    def recording_run(
        self, run: RunInfo, provenance: dict[str, Any], before_writing: Callable[[], None]
    ) -> Iterator[None]:
        """Keep a run's logs, trackers and report for the length of one `fit`."""

        @watchdog.paused()
        def begin() -> None:
            with writing(f"--output {run.folder}"):
                self.open(run.folder, before_writing)
                self.append("provenance.jsonl", to_json(provenance))
                self.rewind(run.step, repeat=True)  # The checkpoint holds its own step's line.
            self.trackers.start(run, self.info)
            self._accelerator.trackers = self.trackers.of_accelerate
            self._report = _ReportRefresher(run.folder if run.settings["report"] else None, self.warning)

        on_main(self._accelerator, begin)
        failed = False
        try:
            yield
        except BaseException as error:
            failed = not is_pruning(error)
            self.record_failure(error)
            raise
        finally:
            with watchdog.paused():
                with suppress(UsageError):
                    before_writing()
                    self._report.refresh()
                self._accelerator.trackers = []
                self.trackers.finish(failed)

    @contextmanager
    def muted(self) -> Iterator[None]:
        """For a step that is undone: no line, metric or picture reaches a file or a tracker."""
        before = self._files, self.media.files, self._accelerator.trackers, self._unwritten.copy()
        self._files, self.media.files, self._accelerator.trackers = None, None, []
        try:
            yield
        finally:
            self._files, self.media.files, self._accelerator.trackers, self._unwritten = before

    def record_failure(self, error: BaseException) -> None:
        with suppress(UsageError):
            self.note(f"{type(error).__name__}: {error}")

    def refresh_report_if_due(self) -> None:
        if monotonic() >= self._report.due:
            self._report.refresh()

    def info(self, *lines: str, style: str | None = None) -> None:
        """Print, in a style of Rich's such as "bold", and add to log.txt."""
        self.show(*lines, style=style)
        self.note(*lines)

    def show(self, *lines: str, style: str | None = None) -> None:
        """Print without adding to log.txt."""
        for line in map(printable, map(str, lines)):
            self.console.print(line, style=style, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def warning(self, line: str) -> None:
        """Print a warning, and add it to log.txt."""
        self.info(f"warning: {for_caller(line)}", style="yellow")

    def note(self, *lines: str) -> None:
        """Add to log.txt without printing."""
        if self._is_main:
            self._unwritten += [printable(f"{time.strftime('%Y-%m-%d %H:%M:%S')}  {line}\n") for line in lines]
        if self._files:
            unwritten, self._unwritten = self._unwritten, []  # A background thread may warn at any moment.
            self.append("log.txt", "".join(unwritten))

    def record(self, step: int, metrics: Mapping[str, Any], *, show: bool = True) -> None:
        """Add a step's line to metrics.jsonl, and print it."""
        metrics = {name: value.item() if hasattr(value, "item") else value for name, value in metrics.items()}
        if self._files:
            self.append(METRICS, to_json(line := {"step": step, **metrics}))
            timings = self._timings if self._timings.get("step") == step else {}
            self.trackers.send([line | timings], self.media.take_new_files())
        if show:
            self.info(f"step {step}  {format_metrics(metrics)}")

    def show_evaluation(self, progress: Progress, metrics: Mapping[str, float], criterion: Criterion | None) -> None:
        """Print a line for each evaluation set. Minor metrics are left out, unless one picks the best checkpoint."""
        minor = {"samples", "balanced_accuracy", "macro_f1"} - {criterion and criterion.metric.partition("/")[2]}
        sets: dict[str, dict[str, Any]] = {}
        for name, value in metrics.items():
            set_name, _, metric = name.partition("/")
            if metric not in minor:
                sets.setdefault(set_name, {})[name] = value
        for shown in sets.values():
            self.info(f"step {progress.step}  {format_metrics(shown)}", style="bold")
        if progress.out_of_patience:
            self.info(f"Stopping early: {progress.patience} evaluation(s) have not beaten the best.")

    def record_timings(self, step: int, timings: Mapping[str, float]) -> None:
        """Call before that step's `record`. Timings have their own file, so that equal runs log equal metrics."""
        if self._files:
            self._timings = {"step": step, **timings}
            self.append(TIMINGS, to_json(self._timings))

    def rewind(self, step: int, *, repeat: bool = False) -> None:
        """Drop what was logged after this step. With `repeat`, also drop its own metrics, to be recorded again."""
        self.media.rewind(step)
        for name, last in (METRICS, step - repeat), (TIMINGS, step):
            if self._files and self._files.owns(name) and (self._files.folder / name).exists():
                with self._writing(name) as files:
                    if damaged := rewind_log(files, name, last):
                        file = files.folder / name
                        self.warning(f"{damaged} line(s) of {file} could not be read, and have been removed.")

    def append(self, name: str, text: str) -> None:
        """Add text to a file in the folder."""
        with (
            self._writing(name) as files,
            files.claim(name).open("a", encoding="utf-8", errors="backslashreplace") as file,
        ):
            file.write(text)

    @contextmanager
    def _writing(self, name: str) -> Iterator[Record]:
        assert self._files
        self._before_writing()
        file = self._files.folder / name
        try:
            yield self._files
        except OSError as error:
            if file not in self._failed_files:
                self._failed_files.add(file)
                warning = f"warning: {file} cannot be written ({error.strerror}), so it will lack lines."
                self.show(warning, style="yellow")


def format_metrics(metrics: Mapping[str, Any]) -> str:
    """Format metrics as one line. Names with two slashes, such as train/slack/conv1, are details and are left out."""
    shown = {name: value for name, value in metrics.items() if name.count("/") < 2}
    return "  ".join(f"{name} {value:{'.4g' if isinstance(value, float) else ''}}" for name, value in shown.items())


class _ReportRefresher:
    """Keeps the report of the run in a folder up to date. With no folder, it does nothing."""

    def __init__(self, folder: Path | None, warn: Callable[[str], None]) -> None:
        self._folder = folder
        self._warn = warn
        self.due = monotonic() + _FIRST_REPORT_SECONDS

    def refresh(self) -> None:
        if not self._folder:
            return
        try:
            from trainer.reporting.page import write_report  # matplotlib takes a while to import.

            began = monotonic()
            write_report([self._folder], self._folder / REPORT)
            self.due = monotonic() + _REPORT_PAUSE_FACTOR * (monotonic() - began)
        except Exception as error:
            self._folder = None
            self._warn(f"the report cannot be made, and the run goes on without it: {type(error).__name__}: {error}")


class Media:
    """Writes `media/NAME/step-N.*`. Without `files`, as on other ranks or outside a run, it does nothing."""

    def __init__(self) -> None:
        self.files: Record | None = None
        self.before_writing: Callable[[], None] = lambda: None
        self._new_files: set[MediaFile] = set()

    @property
    def folder(self) -> Path | None:
        return self.files.folder / "media" if self.files else None

    def images(self, name: str, step: int, images: Tensor, per_row: int = 8) -> None:
        """A batch of images as one PNG. Values outside 0 to 1 are scaled, the least to black and the most to white."""
        if self.files:
            pixels = images.detach().float().cpu()
            with self._replacing(name, step, "png") as draft:
                save_image(pixels, draft, "png", nrow=per_row, normalize=bool(pixels.min() < 0 or pixels.max() > 1))

    def table(self, name: str, step: int, rows: Table) -> None:
        """Write a CSV file from a list of dicts, one for each row."""
        if rows:
            self._write(name, step, "csv", as_csv(rows))

    def text(self, name: str, step: int, text: str) -> None:
        """Write text, such as what a language model has generated."""
        if not isinstance(text, str):
            raise UsageError(f"media.text takes a str, not a {type(text).__name__}. Join several with newlines.")
        self._write(name, step, "txt", text)

    def histogram(self, name: str, step: int, values: Tensor, bins: int = 20) -> None:
        """Write JSON with the "counts" and "edges" of the finite values."""
        if self.files:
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
        if files := self.files:
            later = (file.path for file in list_media(files.folder / "media") if file.step > step)
            files.remove(path.relative_to(files.folder).as_posix() for path in later)

    def _write(self, name: str, step: int, extension: str, text: str) -> None:
        if self.files:
            with self._replacing(name, step, extension) as draft:
                draft.write_text(text, encoding="utf-8", errors="backslashreplace")

    @contextmanager
    def _replacing(self, name: str, step: int, extension: str) -> Iterator[Path]:
        assert self.files
        self.before_writing()
        file = Path("media", name.lstrip("/"), f"step-{step:08d}.{extension}")
        with writing(path := self.files.folder / file):
            path.parent.mkdir(parents=True, exist_ok=True)
            with self.files.replacing(file.as_posix()) as draft:
                yield draft
        self._new_files.add(MediaFile(step, name, path))
