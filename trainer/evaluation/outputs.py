"""For `predict`: calling a model on a batch, and joining its outputs over a whole dataset."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainer.core.containers import map_tensors
from trainer.core.errors import UsageError
from trainer.evaluation.evaluator import Rows

_WHOLE = "output"
_NAMED = "output of "
_NUMBERED = "output number "


def call_model(model: nn.Module, batch: Any) -> Any:
    """On a dict's items as keywords, on the first of a pair such as (input, target), or else on the batch itself."""
    try:
        if isinstance(batch, Mapping):
            return model(**batch)
        return model(batch[0] if isinstance(batch, list | tuple) else batch)
    except TypeError as error:
        raise UsageError(
            f"predict cannot call the model on this batch ({error}). Override predict_step(batch) to call it."
        ) from error


def as_rows(output: Any) -> dict[str, Rows]:
    """A tensor or list with an item for each sample, or a dict or tuple of those. Scalars are left out."""
    if isinstance(output, Mapping):
        parts = {f"{_NAMED}{name}": part for name, part in output.items()}
    elif isinstance(output, tuple):
        parts = {f"{_NUMBERED}{place}": part for place, part in enumerate(output)}
    else:
        parts = {_WHOLE: output}
    parts = {name: part for name, part in parts.items() if isinstance(part, list) or getattr(part, "ndim", 0) > 0}
    if not parts:
        raise UsageError(
            f"predict_step gave a {type(output).__name__}, and no tensor or list with an item for each sample."
        )
    return {name: Rows(list(part)) for name, part in parts.items()}


def joined_outputs(totals: Mapping[str, Any]) -> Any:
    """In the form of one batch's output. Rows that differ in shape stay a list."""
    parts = {name: _stacked(rows) for name, rows in totals.items() if name.startswith(_WHOLE)}
    for rows in (rows for rows in parts.values() if len(rows) != totals["samples"]):
        raise UsageError(
            f"predict got {len(rows)} rows for {totals['samples']} samples. Override predict_step(batch) to return "
            "outputs that have the samples first."
        )
    if _WHOLE in parts:
        return parts[_WHOLE]
    if next(iter(parts)).startswith(_NUMBERED):
        return tuple(parts.values())
    return {name.removeprefix(_NAMED): rows for name, rows in parts.items()}


def _stacked(rows: list[Any]) -> Any:
    are_alike = all(isinstance(row, Tensor) and row.shape == rows[0].shape for row in rows)
    # Rows that are views of their batch would each be pickled with all of it.
    return torch.stack(rows) if rows and are_alike else map_tensors(torch.clone, rows)
