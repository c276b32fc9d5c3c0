"""The moving average of a model's weights."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from timm.utils import ModelEmaV3
from torch import Tensor, nn

from trainer.core.errors import UsageError, is_out_of_memory
from trainer.core.shards import own_part
from trainer.libraries.torch_internals import foreach_copy_, foreach_lerp_, own_buffers
from trainer.models.buffers import buffer_slots

_Groups = dict[tuple[bool, torch.dtype, torch.dtype], tuple[list[Tensor], list[Tensor]]]
"""The EMA's tensors and the model's, by whether they are averaged and by the dtype of each side."""


class Ema(ModelEmaV3):
    """timm's average with its warm-up, over parameters and running statistics. Other buffers are copied.

    timm's own update averages a tied weight twice, and every float buffer, a mask or a schedule too. Whatever else
    a `state_dict` holds, such as a layer's extra state, is the model's own, both in an evaluation and in the file.
    """

    def __init__(self, model: nn.Module, decay: float, frozen: Collection[Tensor] = ()) -> None:
        """The `frozen` weights are neither copied nor averaged."""
        self._frozen = list(frozen)
        super().__init__(nn.Identity(), decay=decay, use_warmup=True)
        self.module = self._copy(model)
        self._model_state = model.state_dict
        left_out = set(frozen)
        pairs = zip(self.module.parameters(), model.parameters(), strict=True)
        self._weights = [(average, current) for average, current in pairs if current not in left_out]
        for average, _ in self._weights:
            average.requires_grad = False
        self._slots = list(zip(buffer_slots(self.module).values(), buffer_slots(model).values(), strict=True))
        self._signature: list[Any] = []
        self._groups: _Groups = {}
        for is_averaged, average, _ in self._pairs():
            if is_averaged:  # In 16 bits, a step of 1 - decay is lost in the rounding.
                average.data = average.data.to(torch.promote_types(average.dtype, torch.float32))

    def _copy(self, model: nn.Module) -> nn.Module:
        sparse = [buffer for buffer in model.buffers() if buffer.layout != torch.strided]
        return copy_model(model, {id(tensor): tensor for tensor in (*sparse, *self._frozen)})

    def apply_update_(self, model: nn.Module, decay: float) -> None:
        if any(weight.requires_grad for weight in self._frozen):
            raise UsageError(
                "A frozen weight has been unfrozen, and the EMA has no average of it. Give --save-frozen=True."
            )
        # A layer may have replaced a buffer, or a hook cast the model. The groups keep the old tensors' ids in use.
        buffers = [own_buffers(layer)[name] for _, (layer, name) in self._slots]
        signature = [*map(id, buffers), *(current.dtype for _, current in self._weights)]
        if signature != self._signature:
            self._signature = signature
            self._groups = self._group_by_dtype()
        for (is_averaged, dtype, current_dtype), (averages, currents) in self._groups.items():
            currents = currents if current_dtype == dtype else [current.to(dtype) for current in currents]
            if is_averaged:
                foreach_lerp_(averages, currents, 1 - decay)
            else:
                foreach_copy_(averages, currents)

    def _group_by_dtype(self) -> _Groups:
        """One dtype a call is much faster on a GPU."""
        groups: _Groups = {}
        for is_averaged, average, current in self._pairs():
            averages, currents = groups.setdefault((is_averaged, average.dtype, current.dtype), ([], []))
            averages.append(average)
            currents.append(current)
        return groups

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Put the averaged weights into the model for a while, so that every reference to the model sees them."""
        originals = [current.data for _, _, current in self._pairs()]
        for _, average, current in self._pairs():
            current.data = average.data.to(current.dtype)
        try:
            yield
        finally:
            for (_, _, current), original in zip(self._pairs(), originals, strict=True):
                current.data = original

    def state_dict(self) -> dict[str, Any]:  # type: ignore[override]
        """What the model holds while it is evaluated as the EMA, with the averages at their full precision."""
        with self.swapped_in():
            averages = {(current.data_ptr(), current.shape): average for _, average, current in self._pairs()}
            state = self._model_state()
            for key, value in state.items():
                if isinstance(value, Tensor) and value.layout == torch.strided:
                    average = averages.get((value.data_ptr(), value.shape), value)
                    state[key] = (average if value.numel() else value).detach()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:  # type: ignore[override]
        self.module.load_state_dict(state)

    def _pairs(self) -> Iterator[tuple[bool, Tensor, Tensor]]:
        """For each parameter and buffer: whether it is averaged, the EMA's tensor, and the model's tensor."""
        for average, current in self._weights:
            yield current.is_floating_point() or current.is_complex(), average, current
        for (own_layer, name), (layer, _) in self._slots:
            current = getattr(layer, name)
            is_statistic = name in ("running_mean", "running_var")
            yield (
                is_statistic and (current.is_floating_point() or current.is_complex()),
                getattr(own_layer, name),
                current,
            )


def copy_model(model: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """A copy for the EMA, in evaluation mode. `memo` is deepcopy's: what stands in for an object, by its id."""
    # SyncBatchNorm's group of ranks cannot be copied, so the copy is told to share it.
    memo |= {id(group): group for layer in model.modules() if (group := getattr(layer, "process_group", None))}
    try:
        return deepcopy(model, memo).eval()
    except (RuntimeError, TypeError) as error:
        if is_out_of_memory(error):
            raise
        raise UsageError(f"--model-ema needs a copy of the model, which cannot be made: {error}") from error


class ShardedEma(Ema):
    """Each rank averages its own rows. FSDP2 keeps track of their memory, so values are copied and never swapped."""

    def __init__(self, model: nn.Module, decay: float, frozen: Collection[Tensor], empty_copy: nn.Module) -> None:
        self._empty_copy = [empty_copy]  # In a list, as a module cannot be assigned before `__init__`.
        super().__init__(model, decay, frozen)

    @torch.no_grad()
    def _copy(self, model: nn.Module) -> nn.Module:
        (copy,) = self._empty_copy
        tensors = ([*each.parameters(), *each.buffers()] for each in (copy, model))
        for own, current in zip(*tensors, strict=True):
            own_part(own).copy_(own_part(current))
        return copy

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        originals = [current.detach().clone() for _, _, current in self._pairs()]
        for _, average, current in self._pairs():
            current.detach().copy_(average)
        try:
            yield
        finally:
            for (_, _, current), original in zip(self._pairs(), originals, strict=True):
                current.detach().copy_(original)

    def state_dict(self) -> dict[str, Any]:  # type: ignore[override]
        state = self._model_state()
        state.update({key: value for key, value in self.module.state_dict().items() if "_extra_state" not in key})
        return state

    def _pairs(self) -> Iterator[tuple[bool, Tensor, Tensor]]:
        for is_averaged, average, current in super()._pairs():
            yield is_averaged, own_part(average), own_part(current)
