"""Noticing an `eval_step` that returns a batch's mean, as Lightning's validation_step does, where a sum is needed."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from trainer.errors import UsageError

Totals = Mapping[str, Any]

_FEWEST_FOR_A_GUESS = 8


def check_for_batch_means(
    once: Totals, reseeded: Totals, twice: Totals, compute_metrics: Callable[[dict[str, Any]], Totals]
) -> str | None:
    """Given the totals of a batch, of it with another seed, and of a batch that holds each of its samples twice.

    A sum doubles. A value that stays as it is matters only if a metric would change had it doubled. That is refused;
    but where the evaluation is random it cannot be certain, and a warning is returned.
    """
    sums = {name: _numbers(value) for name, value in once.items() if name in twice and name in reseeded}
    is_random = not all(np.array_equal(total, _numbers(reseeded[name]), equal_nan=True) for name, total in sums.items())
    if is_random and once["samples"] < _FEWEST_FOR_A_GUESS:
        return None
    tolerance = 0.2 if is_random else 0.05
    means = [name for name, total in sums.items() if _stays(total, _numbers(twice[name]), tolerance)]
    if not means or not _matters(means, twice, compute_metrics):
        return None
    problem = (
        f"eval_step gives the same {' and '.join(map(repr, means))} for a batch of {once['samples']} and for one of "
        f"{twice['samples']}, as a mean does. Its results are added up over the batches and divided by the samples, "
        "so return a sum: multiply a mean by the batch's size, or return Rows(...) and reduce them in compute_metrics."
    )
    if not is_random:
        raise UsageError(problem)
    return problem


def _numbers(value: Any) -> np.ndarray:
    """Empty for rows that are not numbers."""
    if isinstance(value, list):
        return np.empty(0)
    return value.abs().double().numpy() if isinstance(value, torch.Tensor) else np.abs(value)


def _stays(once: np.ndarray, twice: np.ndarray, tolerance: float) -> bool:
    return once.shape == twice.shape and bool(np.abs(once - twice).sum() < tolerance * once.sum())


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
