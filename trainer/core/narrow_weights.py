"""Weights that learn are at least float32. In 16 bits, an update below half of a weight's last digit is lost."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.core.containers import map_tensors
from trainer.core.errors import UsageError

_NARROW = torch.float16, torch.bfloat16


def widen_weights(model: nn.Module, has_autocast: bool) -> bool:
    """If 16-bit weights learn, cast the model to float32. Returns whether it did.

    Layers of two dtypes cannot follow each other, so the frozen weights are cast too. Autocast does reconcile the
    inputs of products, so under it the frozen matrices, which take most of the memory, stay as they are.
    """
    if not any(weight.requires_grad and weight.dtype in _NARROW for weight in model.parameters()):
        return False
    named = model.named_parameters(remove_duplicate=False)
    vars(model)["_dtypes_as_built"] = dtypes_as_built(model) | {key: w.dtype for key, w in named if w.dtype in _NARROW}
    matrices = {
        weight for weight in model.parameters() if has_autocast and not weight.requires_grad and weight.ndim > 1
    }
    for tensor in *model.parameters(), *model.buffers():
        if tensor not in matrices:
            tensor.data = widened_tensor(tensor.data)
    model.register_forward_pre_hook(_widen_inputs, with_kwargs=True)
    return True


def dtypes_as_built(model: nn.Module) -> dict[str, torch.dtype]:
    """The dtype of each weight that had 16 bits before `widen_weights` cast the model, by its key."""
    return vars(model).get("_dtypes_as_built", {})


def refuse_narrow_weights(optimizers: Iterable[Optimizer]) -> None:
    """For weights that were still frozen when the model was built."""
    weights = (weight for optimizer in optimizers for group in optimizer.param_groups for weight in group["params"])
    for weight in weights:
        if weight.requires_grad and weight.dtype in _NARROW:
            raise UsageError(
                f"A weight in {weight.dtype} was unfrozen after the model was built, and would lose most of its "
                "updates. Build the model in float32, as with from_pretrained(..., dtype=torch.float32)."
            )


def _widen_inputs(model: nn.Module, args: Any, kwargs: Any) -> Any:
    """The data may have been made for the 16-bit model."""
    return map_tensors(widened_tensor, (args, kwargs))


def widened_tensor(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in _NARROW else tensor
