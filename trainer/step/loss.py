"""What a loss function returns."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from trainer.core.errors import UsageError


class Loss(NamedTuple):
    """One micro-batch's loss. A loss function may also return just `value`, or `(value, logs)`."""

    value: Tensor
    """The mean over the micro-batch."""
    logs: Mapping[str, Tensor | float] = {}
    """Further means, to be logged under train/."""
    weight: Tensor | float | None = None
    """How many things the mean is over: tokens, pixels, summed class weights. Unset, the samples."""

    def __add__(self, other: Any) -> Any:
        """Lets a mixin write `super().compute_loss(batch) + penalty`."""
        return tuple(self) + other if isinstance(other, tuple) else self._replace(value=self.value + other)

    def __radd__(self, other: Any) -> Any:
        return other + tuple(self) if isinstance(other, tuple) else self + other


def as_loss(result: Any) -> Loss:
    loss = Loss(*result) if isinstance(result, tuple) and 1 <= len(result) <= 3 else Loss(result)
    if not isinstance(loss.value, Tensor) or loss.value.numel() != 1 or not isinstance(loss.logs, Mapping):
        got = f"shape {tuple(loss.value.shape)}" if isinstance(result, Tensor) else type(result).__name__
        raise UsageError(
            f"A loss function returned {got}. It must return a scalar tensor, (loss, {{name: value}}), "
            "or Loss(loss, logs, weight)."
        )
    return loss
