"""Exports for ONNX Runtime: writing and checking one, and running one as a model."""

import copy
import dataclasses
import importlib
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainer.core.errors import UsageError
from trainer.core.files import to_json
from trainer.core.ownership import replace_text
from trainer.run.exports import TOLERANCE, Comparison, Export, exported_info
from trainer.run.manifest import sha256, write_info
from trainer.run.resuming import DEFAULT_TASK
from trainer.run.saved import Saved
from trainer.tasks.vision.exports import random_images

ONNX_FILE = "model.onnx"
_CHECKED_BATCH_SIZES = 1, 2, 5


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


class OnnxExport(Export):
    """The model's graph in float32, with its classes and preprocessing."""

    reader = "ONNX Runtime"
    remedy = "The model may draw random numbers in eval mode, or branch on its input."

    def __init__(self, model: nn.Module, saved: Saved, card: dict[str, Any]) -> None:
        for package in "onnx", "onnxscript", "onnxruntime":
            _import(package)
        self._model = copy.deepcopy(model).cpu().float().eval()
        # The graph needs none of a task's own code, so the plain ImageClassifier can run it.
        plain = {"task": DEFAULT_TASK, "settings": saved.info["settings"] | {"model": None}}
        self.saved: Saved = dataclasses.replace(saved, info=saved.info | plain)
        self._card = card
        self._largest_difference = 0.0

    def write(self, folder: Path) -> None:
        output_name = "logits" if self._card["activation"] else "outputs"
        self._trace(output_name).save(folder / ONNX_FILE)
        files = {file.name: sha256(file) for file in sorted(folder.iterdir())}  # Above 2 GB, the weights lie beside it.
        write_info(folder, exported_info(self.saved, {"model": "model"}) | {"files": files})
        replace_text(folder / "config.json", to_json(self._card | {"input": "images", "output": output_name}, indent=2))

    def read_back(self, folder: Path) -> Iterator[Comparison]:
        exported = OnnxModel(folder / ONNX_FILE)
        for size in _CHECKED_BATCH_SIZES:
            images = random_images(self._card, size)
            expected, actual = self._model(images), exported(images)
            if not isinstance(expected, Tensor):
                raise UsageError(f"{type(self._model).__name__} must give one tensor, with a row for each image.")
            yield Comparison(f"the output for {size} image(s)", expected, actual, TOLERANCE)
            self._largest_difference = max(self._largest_difference, (actual - expected).abs().max().item())

    def how_to_load(self, place: str) -> str:
        return (
            f"In ONNX Runtime, the outputs of {ONNX_FILE} are within {self._largest_difference:.1e} of torch's in "
            "float32. To compare it with the run, give the run --precision fp32."
        )

    def _trace(self, output_name: str) -> Any:
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It lists each optional package that is not installed.
        names: dict[str, Any] = {"input_names": ["images"], "output_names": [output_name]}
        images = random_images(self._card, 2)
        try:
            with warnings.catch_warnings(action="ignore"):
                program = torch.onnx.export(
                    self._model, (images,), dynamic_shapes=({0: "batch"},), verbose=False, **names
                )
        except Exception as error:  # Tracing a model raises many kinds of exception.
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            name = type(self._model).__name__
            raise UsageError(f"{name} cannot be exported to ONNX for any batch size: {cause}") from error
        assert program
        # Each node holds the stack trace that made it, with the paths of the source files.
        _import("onnx_ir.passes.common").ClearMetadataAndDocStringPass()(program.model)
        return program


def _import(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError:
        raise UsageError('ONNX needs the onnx extra: pip install "accel-trainer[onnx]"') from None
