"""Noticing an `eval_step` that returns a batch's mean, as Lightning's validation_step does, where a sum is needed."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

Totals = Mapping[str, Any]

_FEWEST_FOR_A_GUESS = 8


class Finding(NamedTuple):
    problem: str | None = None
    is_certain: bool = False
    """With no problem: that a later look, when the model has learned something, would show none either."""


def look_for_batch_means(
    once: Totals, reseeded: Totals, twice: Totals, compute_metrics: Callable[[dict[str, Any]], Totals], is_trained: bool
) -> Finding:
    """Given the totals of a batch, of it with another seed, and of a batch that holds each of its samples twice.

    A sum doubles. A value that stays as it is matters only if a metric would change had it doubled. A whole number
    may be a count, such as that of the samples which find their partner in the batch, and is not judged, unless
    it looks like the perfect accuracy of a model that `is_trained`.
    """
    sums = {name: _numbers(value) for name, value in once.items() if name in twice and name in reseeded}
    is_random = not all(np.array_equal(total, _numbers(reseeded[name]), equal_nan=True) for name, total in sums.items())
    if is_random and once["samples"] < _FEWEST_FOR_A_GUESS:
        return Finding(is_certain=True)
    unchanged = [name for name in sums if _stays(sums[name], _numbers(twice[name]), 0.2 if is_random else 0.05)]
    fractional = [name for name in unchanged if (sums[name] % 1).any()]
    perfect = [
        name for name in unchanged if is_trained and _is_float(once[name]) and np.isin(sums[name], (1, 100)).all()
    ]
    means = fractional + perfect
    if not means or not _matters(unchanged, twice, compute_metrics):
        return Finding(is_certain=not any(_is_float(once[name]) for name in unchanged if name not in means))
    problem = (
        f"eval_step gives the same {' and '.join(map(repr, means))} for a batch of {once['samples']} and for one of "
        f"{twice['samples']}, as a mean does. Its results are added up over the batches and divided by the samples, "
        "so return a sum: multiply a mean by the batch's size, or return Rows(...) and reduce them in compute_metrics."
    )
    return Finding(
        problem, not is_random and any(_stays(sums[name], _numbers(twice[name]), 1e-4) for name in fractional)
    )


def _is_float(value: Any) -> bool:
    return value.is_floating_point() if isinstance(value, torch.Tensor) else isinstance(value, float)


def _numbers(value: Any) -> np.ndarray:
    """Empty for rows that are not numbers."""
    if isinstance(value, list):
        return np.empty(0)
    return value.abs().double().numpy() if isinstance(value, torch.Tensor) else np.abs(value)


def _stays(once: np.ndarray, twice: np.ndarray, tolerance: float) -> bool:
    return once.shape == twice.shape and bool(np.abs(once - twice).sum() <= tolerance * once.sum())


def _matters(means: list[str], totals: Totals, compute_metrics: Callable[[dict[str, Any]], Totals]) -> bool:
    try:
        as_given = compute_metrics(dict(totals))
        as_sums = compute_metrics({**totals, **{name: 2 * totals[name] for name in means}})
        return any(
            not np.isclose(float(as_given[name]), float(as_sums[name]), rtol=1e-3, atol=0, equal_nan=True)
            for name in as_given
        )
    except Exception:  # A metric may need more samples than these.
        return False
