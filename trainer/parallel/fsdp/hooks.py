"""Making sharded weights and gradients act as whole tensors in a task's hooks.

Left to torch, the norm of a shard passes for the whole weight's, every shard draws the same random numbers, and a
change to a slice is lost. So here only work on single elements stays on each rank's rows. Any other operation gathers
its tensors, runs as it would without sharding, and writes this rank's rows of what it changed back.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.overrides import TorchFunctionMode

from trainer.core.errors import UsageError
from trainer.core.shards import cut_own_rows, from_own_part, is_sharded, own_part, whole
from trainer.libraries.torch_internals import (
    TorchDispatchMode,
    is_foreach,
    tree_leaves,
    tree_map,
    without_dispatch_modes,
    written_arguments,
)

GRADIENT_HOOKS = (
    "With --shard, a hook on a parameter's gradient would never run. Change the gradient in after_backward instead."
)
_UNTAGGED_POINTWISE = "detach", "alias", "clone", "copy_", "fill_", "zero_", "zeros_like", "ones_like", "full_like"


class WholeTensors:
    def __init__(self, before_gathering: Callable[[], None]) -> None:
        self._operations, self._attributes = _Operations(before_gathering), _Attributes()

    @contextmanager
    def active(self) -> Iterator[None]:
        if self._attributes.is_on:  # One hook has called another.
            yield
            return
        with self._switched(True), self._operations, self._attributes:
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For the passes and the optimizers' steps that a hook starts."""
        if not self._attributes.is_on:
            yield
            return
        with self._switched(False), without_dispatch_modes():
            yield

    @contextmanager
    def _switched(self, is_on: bool) -> Iterator[None]:
        self._attributes.is_on = is_on
        try:
            yield
        finally:
            self._attributes.is_on = not is_on


class _Operations(TorchDispatchMode):
    def __init__(self, before_gathering: Callable[[], None]) -> None:
        super().__init__()
        self._before_gathering = before_gathering
        self._sources: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # by the storage of a gathered copy

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        originals = args
        if any(map(is_sharded, tensors)):
            if _works_on_own_rows(function, tensors):
                with implicit_replication():
                    return tree_map(self._gather_if_reduced, function(*args, **kwargs))
            args, kwargs = tree_map(self._gather, (args, kwargs))
        result = function(*args, **kwargs)
        tree_map(self._write_back, written_arguments(function, args, kwargs))
        return originals[0] if args and result is args[0] else result

    def _gather(self, value: Any) -> Any:
        if not is_sharded(value):
            return value
        self._before_gathering()
        gathered = whole(value).clone(memory_format=torch.contiguous_format)
        self._sources[gathered.untyped_storage()] = value
        return gathered

    def _gather_if_reduced(self, value: Any) -> Any:
        return self._gather(value) if is_sharded(value) and not value.ndim else value

    def _write_back(self, changed: Any) -> None:
        """`changed` may be any view of a gathered copy."""
        if type(changed) is not Tensor or changed.layout != torch.strided:
            return
        source = self._sources.get(changed.untyped_storage())
        if source is not None and source.ndim:
            gathered = changed.as_strided(source.shape, source.stride(), 0)
            own_part(source).copy_(cut_own_rows(gathered, source.device_mesh))


def _works_on_own_rows(function: Any, tensors: list[Tensor]) -> bool:
    name = function.overloadpacket.__name__
    shaped = [each for each in tensors if each.ndim]
    if torch.Tag.nondeterministic_seeded in function.tags or not all(map(is_sharded, shaped)):
        return False
    is_pointwise = torch.Tag.pointwise in function.tags or name in _UNTAGGED_POINTWISE
    return is_foreach(function) or (is_pointwise and len({each.shape for each in shaped}) == 1)


class _Attributes(TorchFunctionMode):
    """What a task can do to a tensor without one of torch's operations."""

    is_on = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.is_on and args and is_sharded(tensor := args[0]):
            if function in (Tensor.numpy, Tensor.tolist, Tensor.__array__):
                args = tensor.detach().view(tensor.shape), *args[1:]  # A view is gathered.
            elif function in (Tensor.register_hook, Tensor.register_post_accumulate_grad_hook):
                raise UsageError(GRADIENT_HOOKS)
            elif function == Tensor.grad.__set__ and args[1] is not None and not is_sharded(args[1]):  # type: ignore[union-attr]
                mesh = tensor.device_mesh
                args = tensor, from_own_part(cut_own_rows(args[1], mesh).clone(), tensor.shape, mesh)
            elif function == Tensor.data.__set__ and own_part(args[1]).data_ptr() != own_part(tensor).data_ptr():  # type: ignore[attr-defined]
                raise UsageError(
                    "With --shard, a weight or a gradient cannot be given other memory, as by `weight.data = values`. "
                    "Write `weight.data.copy_(values)`."
                )
        return function(*args, **kwargs or {})
