"""Exports for ONNX Runtime: writing and checking one, and running one as a model."""

import copy
import importlib
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainer.core.errors import UsageError
from trainer.core.files import new_folder, replace_text, to_json, writing
from trainer.run.manifest import sha256, write_info
from trainer.run.resuming import DEFAULT_TASK
from trainer.run.saved import Saved
from trainer.run.weights import exported_info

ONNX_FILE = "model.onnx"
_CHECKED_BATCH_SIZES = 1, 2, 5
_TOLERANCE = 1e-3


class OnnxModel(nn.Module):
    def __init__(self, file: Path) -> None:
        super().__init__()
        runtime = _import("onnxruntime")
        try:
            self._session = runtime.InferenceSession(file, providers=["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors have no common base.
            raise UsageError(f"ONNX Runtime cannot open {file}: {error}") from error

    def forward(self, images: Tensor) -> Tensor:
        shape = self._session.get_inputs()[0].shape[1:]
        if list(images.shape[1:]) != shape:
            raise UsageError(f"The ONNX model takes images of shape {tuple(shape)}, not {tuple(images.shape[1:])}.")
        (outputs, *_) = self._session.run(None, {"images": images.float().cpu().contiguous().numpy()})
        return torch.from_numpy(outputs).to(images.device)


def write_onnx_export(folder: Path, model: nn.Module, card: dict[str, Any], saved: Saved) -> float:
    """Write the model with its classes and preprocessing. Returns the largest difference from torch's outputs."""
    with writing(folder), new_folder(folder) as draft:
        if not draft:
            raise UsageError(f"{folder} is not empty. Give another folder, or remove it.")
        output_name = "logits" if card["activation"] else "outputs"
        difference = _write_model(model, card["pretrained_cfg"]["input_size"], output_name, draft / ONNX_FILE)
        files = {file.name: sha256(file) for file in sorted(draft.iterdir())}  # Above 2 GB, the weights lie beside it.
        # The graph needs none of a task's own code, so the plain ImageClassifier can run it.
        changes = {"task": DEFAULT_TASK, "settings": saved.info["settings"] | {"model": None}, "files": files}
        write_info(draft, exported_info(saved, {"model": "model"}) | changes)
        replace_text(draft / "config.json", to_json(card | {"input": "images", "output": output_name}, indent=2))
    return difference


def _write_model(model: nn.Module, shape: list[int], output_name: str, file: Path) -> float:
    """Returns the largest difference from torch's outputs, having refused a file whose outputs are not the same."""
    for package in "onnx", "onnxscript", "onnxruntime":
        _import(package)
    model = copy.deepcopy(model).cpu().float().eval()
    generator = torch.Generator().manual_seed(0)
    batches = [torch.randn(size, *shape, generator=generator, dtype=torch.float32) for size in _CHECKED_BATCH_SIZES]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It lists each optional package that is not installed.
    try:
        with warnings.catch_warnings(action="ignore"):
            names: dict[str, Any] = {"input_names": ["images"], "output_names": [output_name]}
            program = torch.onnx.export(model, (batches[1],), dynamic_shapes=({0: "batch"},), verbose=False, **names)
        assert program
        program.save(file)
        exported = OnnxModel(file)
        with torch.no_grad():
            pairs = [(model(images), exported(images)) for images in batches]
    except Exception as error:  # Tracing a model, and running the result, raise many kinds of exception.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UsageError(f"{type(model).__name__} cannot be exported to ONNX for any batch size: {cause}") from error
    largest = 0.0
    for expected, actual in pairs:
        if not isinstance(expected, Tensor) or expected.shape != actual.shape:
            raise UsageError(f"{type(model).__name__} must give one tensor, with a row for each image, to be exported.")
        difference = (actual - expected).abs()
        largest = max(largest, difference.max().item())
        if not (difference <= _TOLERANCE * (expected.abs() + expected.abs().mean())).all():
            raise UsageError(
                f"ONNX Runtime's outputs differ from torch's by up to {difference.max():.3g}, so the export is not "
                "kept. The model may draw random numbers in eval mode, or branch on its input."
            )
    return largest


def _import(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError:
        raise UsageError('ONNX needs the onnx extra: pip install "accel-trainer[onnx]"') from None
