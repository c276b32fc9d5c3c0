"""Optimizers that compute the loss again within their step, as L-BFGS and SAM do."""

import inspect
from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainer.core.shards import own_part
from trainer.libraries.torch_internals import count_changes, foreach_norm


def takes_closure(optimizer: Optimizer) -> bool:
    """Nearly every `step` may be given one. Of torch's and timm's, it is known that those do not need it."""
    step = type(optimizer).step
    closure = inspect.signature(step).parameters.get("closure")
    is_from_library = step.__module__.startswith(("torch.", "timm."))
    return closure is not None and (closure.default is closure.empty or not is_from_library)


class Closure:
    """Gives the loss of the global batch, and leaves its gradient in the parameters.

    Both have been computed before the step begins. Most optimizers call it once, before they change anything, and for
    them nothing is computed again.
    """

    def __init__(self, optimizer: Optimizer, loss: Tensor, compute: Callable[[], Tensor]) -> None:
        self._weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        self._loss, self._compute = loss, compute
        self._before: tuple[list[int], Tensor] | None = self._marks()

    def __call__(self) -> Tensor:
        before, self._before = self._before, None
        if before and (now := self._marks())[0] == before[0] and torch.equal(now[1], before[1]):
            return self._loss
        with torch.enable_grad():
            return self._compute()

    def _marks(self) -> tuple[list[int], Tensor]:
        """A change through `.data` is not counted, but shows in the norms."""
        tensors = [each for weight in self._weights for each in (weight, weight.grad) if each is not None]
        dense = [own_part(each.detach()) for each in tensors if each.layout == torch.strided]
        return list(map(count_changes, tensors)), torch.stack([each.float() for each in foreach_norm(dense)])
