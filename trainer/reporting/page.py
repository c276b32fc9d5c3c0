"""report.html, a single file with no scripts and nothing to fetch, and the charts in it."""

import base64
import csv
import io
import json
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import TABLEAU_COLORS, LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from trainer.core.files import writing
from trainer.core.ownership import Outputs
from trainer.core.run_files import CURVES, REPORT, read_summary, run_files
from trainer.reporting.history import Record, differing_parts, differing_settings, over_folds, read_records
from trainer.reporting.templates import template

_TITLES = {
    "loss": "Loss",
    "loss_max": "Highest loss of a step",
    "top1": "Top-1 accuracy, %",
    "top5": "Top-5 accuracy, %",
    "balanced_accuracy": "Balanced accuracy, %",
    "macro_f1": "Macro-F1, %",
    "map": "mAP, %",
    "mae": "Mean absolute error",
    "rmse": "Root mean squared error",
    "r2": "R²",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "skipped": "Steps skipped so far",
    "data_wait": "Time spent waiting for data, %",
}
_SHOWN_LAST = ("lr", "grad_norm", "skipped", "samples_per_second", "data_wait")
_COLOURS = [str(colour) for colour in TABLEAU_COLORS.values()]
_SETS = ["train", "val", "val_ema", "test", "test_ema"]
_DASHES = {"train": "dotted", "val_ema": "dashed", "test": "dashdot", "test_ema": "dashdot"}
_MAX_POINTS = 500
_MOST_MARKS = 50
_MOST_IN_LEGEND = 16
_INCIDENT_COLOUR = "#d62728"
_MOST_LAYER_NAMES = 24
_STYLE = {
    "font.size": 9,
    "svg.fonttype": "none",
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-4, 6),
    "grid.color": "#e6e6e6",
    "axes.edgecolor": "#999999",
    "axes.axisbelow": True,
}

Points = Sequence[Sequence[float | None]] | np.ndarray


def write_report(folders: Sequence[Path], page: Path, urls: Mapping[Path, str] | None = None) -> list[Record]:
    """Report on one run, or overlay several. The curves go to curves.png for report.html, and else to NAME.png."""
    records = read_records(folders, urls or {})
    charts = curves(records)
    if len(records) == 1:
        parts = {"run": records[0], "scatter_plots": _scatter_plots(records[0]), **_media(records[0])}
        parts["layer_maps"] = layer_maps(records[0])
    else:
        parts = {"differences": differing_settings(records), "colour_of": colour_of, "folds": over_folds(records)}
        parts["other_differences"] = differing_parts(records)
    text = template("report.html").render(runs=records, charts=charts, **parts)
    files = run_files(page.parent) if page.name == REPORT and read_summary(page.parent) else Outputs(page.parent)
    picture = page.with_name(CURVES) if page.name == REPORT else page.with_suffix(".png")
    files.check(*[picture.name] if charts else [])
    with writing(page), files.replacing(page.name) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
    if charts:
        with writing(picture), files.replacing(picture.name) as draft:
            save_png(charts, draft)
    return records


def _scatter_plots(run: Record) -> list["Chart"]:
    plots = (run.evaluation or {}).get("predicted_against_true", {})
    return [
        Chart(f"{name}: predicted against true", x="true", y="predicted", dots=dots) for name, dots in plots.items()
    ]


def _media(run: Record) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {"pictures": [], "tables": [], "plots": [], "texts": []}
    for name, (step, file) in run.media.items():
        title = f"{name}, at step {step:,}" if step else name
        with suppress(OSError, ValueError, KeyError, TypeError, csv.Error):  # A damaged file is left out.
            if file.suffix == ".png":
                found["pictures"].append((title, base64.b64encode(file.read_bytes()).decode()))
            elif file.suffix == ".csv":
                found["tables"].append((title, list(csv.reader(file.read_text("utf-8").splitlines(keepends=True)))))
            elif file.suffix == ".txt":
                found["texts"].append((title, file.read_text("utf-8")))
            elif file.suffix == ".json":
                found["plots"].append(task_chart(title, json.loads(file.read_bytes())))
    return found


class Line(NamedTuple):
    label: str
    points: Points
    colour: str
    dashes: str = "solid"


@dataclass
class Chart:
    title: str
    lines: list[Line] = field(default_factory=list)
    x: str = "step"
    y: str = ""
    histogram: Mapping[str, list[float]] | None = None
    dots: Points | None = None
    is_logarithmic: bool = False
    y_limits: tuple[float, float] | None = None
    incidents: list[tuple[int, str]] = field(default_factory=list)
    """Each has its step and its colour."""

    def svg(self) -> str:
        """Draw only the axes, because the page shows the title and legend as text that can wrap."""
        with _report_style():
            figure = Figure((4.2, 2.6))
            text = io.StringIO()
            self.draw(figure.add_axes((0.15, 0.17, 0.82, 0.76)))
            figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        return "<svg" + text.getvalue().partition("<svg")[2]

    def draw(self, axes: Axes) -> None:
        if self.histogram:
            axes.stairs(self.histogram["counts"], self.histogram["edges"], fill=True)
        if self.dots:
            axes.scatter(*np.transpose(self.dots), s=7, alpha=0.5, linewidths=0)  # type: ignore[arg-type, misc]
            axes.axline((self.dots[0][0],) * 2, slope=1, color="#999999", lw=1)  # type: ignore[arg-type]
        for label, points, colour, dashes in self.lines:
            marker = "o" if len(points) <= 30 else None
            shown = _thinned(points, keeps_peaks=self.title == _TITLES["loss_max"])
            axes.plot(*shown.T, label=label, color=colour, ls=dashes, lw=1.4, marker=marker, markersize=3)
        for step, colour in self.incidents[:_MOST_MARKS]:
            axes.axvline(step, color=colour, lw=0.8, alpha=0.6, marker="v", markevery=[1], markersize=6, clip_on=False)
        axes.set(xlabel=self.x, ylabel=self.y)
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=self.x == "step", min_n_ticks=1))
        if self.y_limits:
            axes.set_ylim(self.y_limits)
        if self.is_logarithmic:
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter(lambda x, _: f"1e{math.log10(x):.0f}")
            axes.minorticks_off()
        if self.x == "step":
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        if self.title.endswith(" a second") or self.title == _TITLES["data_wait"]:
            axes.set_ylim(0, 1.1 * max(1, axes.dataLim.y1))


def curves(records: Sequence[Record]) -> list[Chart]:
    """A chart for each logged metric, with a line for each set and run. The metric that picks the best comes first."""
    charts: dict[str, Chart] = {}
    for number, record in enumerate(records):
        for name, points in record.series.items():
            key, label = _chart_and_line(name)
            if (
                key in ("samples", "ms_per_step")
                or (key == "skipped" and not points[-1][1])
                or ("/" in key and len(records) > 1)
            ):
                continue
            if name.startswith("layers/"):
                continue
            is_rate = label == "speed" and key.endswith("_per_second")
            title = f"{key.removesuffix('_per_second').capitalize()} a second" if is_rate else _TITLES.get(key, key)
            chart = charts.setdefault(key, Chart(title))
            if name.startswith(("train/loss", "train/grad_norm")):
                colour = colour_of(number) if records[1:] else _INCIDENT_COLOUR
                chart.incidents += [
                    mark for each in record.incidents if (mark := (each["step"], colour)) not in chart.incidents
                ]
            if len(records) == 1:
                taken = [line.colour for line in chart.lines]
                preferred = [_COLOURS[_SETS.index(label)]] if label in _SETS else []
                colour = next((each for each in preferred + _COLOURS if each not in taken), colour_of(len(taken)))
                chart.lines.append(Line(label, points, colour))
            else:
                dashes = "solid" if key in (*_SHOWN_LAST, "loss_max") else _DASHES.get(label, "solid")
                has_one_line = label == "speed" or (key in (*_SHOWN_LAST, "loss_max") and label == "train")
                legend = record.name if has_one_line else f"{record.name}: {label}"
                chart.lines.append(Line(legend, points, colour_of(number), dashes))
    deciding = _chart_and_line((records[0].summary["best"] or {}).get("figure", "val/top1"))[0]

    def order(key: str) -> tuple[float, ...]:
        return (
            key != deciding,
            key != "loss",
            "/" in key,
            1 + _SHOWN_LAST.index(key) if key in _SHOWN_LAST else 0.5 * key.endswith("_max"),
        )

    return [charts[key] for key in sorted(charts, key=order)]


def layer_maps(record: Record) -> list[tuple[str, str]]:
    """For each kind that --watch has logged, a title and a PNG in base64, with a row for each layer."""
    maps = []
    for kind, title in ("grads", "Gradient"), ("weights", "Weight"), ("activations", "Activation"):
        prefix = f"layers/{kind}/"
        if series := {name[len(prefix) :]: each for name, each in record.series.items() if name.startswith(prefix)}:
            with _report_style():
                _layer_map(series, record.incidents).savefig(file := io.BytesIO(), format="png", dpi=150)
            maps.append((f"{title} norms by layer", base64.b64encode(file.getvalue()).decode()))
    return maps


def _layer_map(series: Mapping[str, np.ndarray], incidents: list[dict[str, Any]]) -> Figure:
    steps = np.unique(np.concatenate([points[:, 0] for points in series.values()]))
    norms = np.full((len(series), len(steps)), np.nan)
    for row, points in zip(norms, series.values(), strict=True):
        row[steps.searchsorted(points[:, 0])] = points[:, 1]
    starts = np.arange(0, len(steps), math.ceil(len(steps) / _MAX_POINTS))
    norms, edges = np.fmax.reduceat(norms, starts, axis=1), [0, *steps[starts[1:] - 1], steps[-1]]
    figure = Figure((6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    scale = LogNorm() if (norms > 0).any() else None
    mesh = axes.pcolormesh(edges, np.arange(len(series) + 1) - 0.5, norms, norm=scale)
    ticks = np.geomspace(norms[norms > 0].min(), norms[norms > 0].max(), 5) if scale else None
    figure.colorbar(mesh, pad=0.02, ticks=ticks, format="%.2g").minorticks_off()
    named = range(0, len(series), math.ceil(len(series) / _MOST_LAYER_NAMES))
    axes.set_yticks(named, [list(series)[row][-28:] for row in named], fontsize=7)
    axes.set(xlabel="step", ylim=(len(series) - 0.5, -0.5))
    axes.grid(False)
    marks = [each["step"] for each in incidents[:_MOST_MARKS]]
    axes.plot(marks, [-0.5] * len(marks), "v", color=_INCIDENT_COLOUR, clip_on=False)
    return figure


def task_chart(title: str, stored: Mapping[str, Any]) -> Chart:
    """Build a chart from the JSON that `Media.plot` or `Media.histogram` wrote."""
    if "counts" in stored:
        return Chart(title, x="", y="count", histogram=stored)
    lines = [Line(name, xy, colour_of(number)) for number, (name, xy) in enumerate(stored["lines"].items()) if xy]
    return Chart(title, lines, stored["x"], stored["y"])


def colour_of(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]


def save_png(charts: Sequence[Chart], file: Path) -> None:
    """The first two charts and the learning rate, side by side."""
    chosen = [chart for at, chart in enumerate(charts) if at < 2 or chart.title == _TITLES["lr"]]
    with _report_style():
        legend_inches = 0.18 * min(_MOST_IN_LEGEND, max(len(chart.lines) for chart in chosen))
        height = 3.2 + legend_inches
        figure = Figure((4.2 * len(chosen), height))
        figure.subplots_adjust(0.15 / len(chosen), (0.6 + legend_inches) / height, 0.98, 1 - 0.32 / height, wspace=0.25)
        for chart, axes in zip(chosen, figure.subplots(1, len(chosen), squeeze=False)[0], strict=True):
            chart.draw(axes)
            axes.set_title(chart.title)
            labels = [line.label for line in chart.lines[:_MOST_IN_LEGEND]]
            below = {"loc": "upper left", "bbox_to_anchor": (0, -0.2), "borderaxespad": 0}
            axes.legend(axes.lines[: len(labels)], labels, frameon=False, fontsize=8, **below)
        figure.savefig(file, format="png", dpi=110)


def _chart_and_line(name: str) -> tuple[str, str]:
    """The chart and the line: loss and val for val/loss, but train/slack and conv1 for train/slack/conv1."""
    owner, _, metric = name.partition("/")
    if "/" in metric:
        return name.rpartition("/")[0], name.rpartition("/")[2]
    for family in "lr", "grad_norm":  # one for each optimizer
        if owner == "train" and metric.startswith(f"{family}_"):
            return family, metric.removeprefix(f"{family}_")
    return metric, owner


def _thinned(points: Points, keeps_peaks: bool) -> np.ndarray:
    """Average neighbouring points if there are more points than pixels. A value that was not finite leaves a gap."""
    values = np.asarray(points, dtype=float)
    starts = np.arange(0, len(values), math.ceil(len(values) / _MAX_POINTS))
    if keeps_peaks:
        return np.maximum.reduceat(values, starts)
    return np.add.reduceat(values, starts) / np.diff([*starts, len(values)])[:, None]


@contextmanager
def _report_style() -> Iterator[None]:
    """Draw in the report's style, whatever style the user's own plots have."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield
