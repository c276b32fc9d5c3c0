"""An explanation as text, and as a page with the worst samples' images."""

import base64
import io
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from trainer.core.console import as_text
from trainer.core.errors import UsageError
from trainer.core.files import writing
from trainer.core.ownership import Outputs
from trainer.launch.lifetime import is_main_rank
from trainer.reporting.templates import template
from trainer.tools.explain.microscope import PICTURES, Findings

_SAMPLES_SHOWN = 8
_LAYERS_SHOWN = 30
_LEAST_BLAME = 0.5
_WHERE = {
    "input": "is given a value that is not finite",
    "forward": "overflows",
    "backward": "overflows going backward",
}


def with_page(result: dict[str, Any], findings: Findings, run: str, file: Path | None) -> dict[str, Any]:
    """If the samples are images, rank 0 writes the page, by default into the working folder."""
    file = file or Path(f"explain-step-{result['step']}.html")
    keys = [(sample, (sample["stream"], sample["index"])) for sample in result["samples"][:PICTURES]]
    shown = [sample | _picture(findings.pictures[key]) for sample, key in keys if key in findings.pictures]
    if shown and is_main_rank():
        text = template("explanation.html").render(result=result, run=run, shown=shown, lines=conclusions(result))
        try:
            with writing(file), Outputs(file.parent).replacing(file.name) as draft:
                draft.write_text(text, encoding="utf-8", errors="backslashreplace")
        except UsageError as error:  # The findings are worth more than their page.
            return result | {"page": None, "notes": [*result["notes"], f"No page is written: {error}"]}
    return result | {"page": str(file) if shown else None}


def conclusions(result: dict[str, Any]) -> list[str]:
    found, recorded = (", ".join(map(_number, result[name])) for name in ("losses", "recorded_losses"))
    outcome = (
        "which reproduces the run's" if result["reproduced"] else f"and is not reproduced: the run's was {recorded}"
    )
    source = f"the checkpoint of step {result['weights_from']}" if result["weights_from"] else "the start"
    lines = [f"From {source}, the loss of step {result['step']} is {found}" + (f", {outcome}." if recorded else ".")]
    lines += result["notes"]
    if where := result["not_finite"]:
        lines.append(f"The first module that fails is {where['module']}, which {_WHERE[where['where']]}.")
    worst, second = (result["samples"] + [{"blame": 0}] * 2)[:2]
    if worst["blame"] >= max(_LEAST_BLAME, 2 * second["blame"]):
        return [*lines, f"Sample {worst['name']} is to blame."]
    return [*lines, "No single sample stands out."]


def as_report(result: dict[str, Any]) -> str:
    has_streams = len({sample["stream"] for sample in result["samples"]}) > 1
    samples = [
        {name: value for name, value in sample.items() if has_streams or name != "stream"}
        for sample in result["samples"][:_SAMPLES_SHOWN]
    ]
    kinds = "weights", "grads", "activations"
    layers = [
        {"layer": name} | {kind: _number(norms[kind]) if kind in norms else "" for kind in kinds}
        for name, norms in result["layers"].items()
    ]
    rest = [f"and {len(layers) - _LAYERS_SHOWN} more layers, which --json lists"] * (len(layers) > _LAYERS_SHOWN)
    page = [f"Wrote {result['page']}."] * bool(result["page"])
    return "\n".join([as_text(layers[:_LAYERS_SHOWN]), *rest, "", as_text(samples), "", *conclusions(result), *page])


def _number(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.5g}"


def _picture(image: Tensor) -> dict[str, Any]:
    """Its own range is stretched from black to white, and what is not finite is red."""
    is_finite = image.isfinite()
    low, high = (float(each) for each in image[is_finite].double().aminmax()) if is_finite.any() else (0, 0)
    pixels = ((image.double() - low) / (high - low or 1)).expand(3, -1, -1)
    pixels = torch.where(is_finite.all(0), pixels, torch.tensor([1.0, 0, 0]).view(3, 1, 1))
    to_pil_image(pixels.float()).save(file := io.BytesIO(), "png")
    values = f"{low:.3g} to {high:.3g}" + ("" if is_finite.all() else ", and not finite")
    return {"png": base64.b64encode(file.getvalue()).decode(), "range": values}
