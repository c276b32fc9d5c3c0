"""Finding an `eval_step` that returns a batch's means, or its rows, where sums are needed."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

Totals = Mapping[str, Any]

_FEWEST_RANDOM_SAMPLES = 8


class MeansCheck(NamedTuple):
    """The outcome of checking whether `eval_step` returns means where sums are needed."""

    problem: str | None = None
    is_certain: bool = False
    """Whether checking again, when the model has learned something, would give the same outcome."""


def look_for_batch_means(
    once: Totals, reseeded: Totals, twice: Totals, compute_metrics: Callable[[dict[str, Any]], Totals], is_trained: bool
) -> MeansCheck:
    """Compare the totals of a batch, of that batch with another seed, and of a batch with each of its samples twice.

    Repeating the samples doubles a sum, and leaves a mean unchanged. An unchanged value is reported only if a metric
    depends on it. A whole number may be a count that does not double, such as the hits of a contrastive task, so it is
    reported only if it looks like the perfect accuracy of a model that `is_trained`.
    """
    sums = {name: _magnitudes(value) for name, value in once.items() if name in twice and name in reseeded}
    for name in (name for name in sums if sums[name].shape != _magnitudes(twice[name]).shape):
        if _is_reported_as_a_vector(name, twice, compute_metrics):
            problem = (
                f"eval_step's {name!r} has a value for each sample, so it cannot be a metric. Return its sum, or "
                "wrap it in Rows(...) and reduce it in compute_metrics."
            )
            return MeansCheck(problem, is_certain=True)
    is_random = not all(
        np.array_equal(total, _magnitudes(reseeded[name]), equal_nan=True) for name, total in sums.items()
    )
    if is_random and once["samples"] < _FEWEST_RANDOM_SAMPLES:
        return MeansCheck(is_certain=True)
    unchanged = [
        name for name in sums if _is_unchanged(sums[name], _magnitudes(twice[name]), 0.2 if is_random else 0.05)
    ]
    fractional = [name for name in unchanged if (sums[name] % 1).any()]
    perfect = [
        name for name in unchanged if is_trained and _is_float(once[name]) and np.isin(sums[name], (1, 100)).all()
    ]
    means = fractional + perfect
    if not means or not _doubling_changes_a_metric(unchanged, twice, compute_metrics):
        return MeansCheck(is_certain=not any(_is_float(once[name]) for name in unchanged if name not in means))
    problem = (
        f"eval_step gives the same {' and '.join(map(repr, means))} for a batch of {once['samples']} and for one of "
        f"{twice['samples']}, as a mean does. Its results are added up over the batches and divided by the samples, "
        "so return a sum: multiply a mean by the batch's size, or return Rows(...) and reduce them in compute_metrics."
    )
    return MeansCheck(
        problem, not is_random and any(_is_unchanged(sums[name], _magnitudes(twice[name]), 1e-4) for name in fractional)
    )


def _is_float(value: Any) -> bool:
    return value.is_floating_point() if isinstance(value, torch.Tensor) else isinstance(value, float)


def _magnitudes(value: Any) -> np.ndarray:
    """Empty for rows that are not numbers."""
    if isinstance(value, list):
        return np.empty(0)
    return value.abs().double().cpu().numpy() if isinstance(value, torch.Tensor) else np.abs(value)


def _is_unchanged(once: np.ndarray, twice: np.ndarray, tolerance: float) -> bool:
    return once.shape == twice.shape and bool(np.abs(once - twice).sum() <= tolerance * once.sum())


def _is_reported_as_a_vector(name: str, totals: Totals, compute_metrics: Callable[[dict[str, Any]], Totals]) -> bool:
    try:
        metric = _magnitudes(compute_metrics(dict(totals))[name])
        return metric.ndim == 1 and metric.size > 1
    except Exception:  # It may not be among the metrics, or one of those may need more samples.
        return False


def _doubling_changes_a_metric(
    means: list[str], totals: Totals, compute_metrics: Callable[[dict[str, Any]], Totals]
) -> bool:
    try:
        as_given = compute_metrics(dict(totals))
        as_sums = compute_metrics({**totals, **{name: 2 * totals[name] for name in means}})
        pairs = ((_magnitudes(as_given[name]), _magnitudes(as_sums[name])) for name in as_given)
        return any(not np.allclose(given, summed, rtol=1e-3, atol=0, equal_nan=True) for given, summed in pairs)
    except Exception:  # A metric may need more samples than these.
        return False
