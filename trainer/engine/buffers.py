"""Keeping the models' buffers, such as BatchNorm's statistics, the same on any number of ranks."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from trainer.core.containers import map_tensors
from trainer.core.distributed import check_same_on_all_ranks, copy_from_main, on_main
from trainer.core.errors import UsageError

_CANNOT_BE_RESTORED = (
    "it cannot be shared or restored. Run one batch through the model when you build it; or, if it is a cache, "
    "register it with persistent=False."
)


def buffer_slots(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """The layer and attribute name of each persistent, dense buffer. Layers may replace the tensors themselves."""
    slots = {}
    for name, buffer in model.named_buffers():
        path, _, leaf = name.rpartition(".")
        owner = model.get_submodule(path)
        if leaf not in owner._non_persistent_buffers_set and buffer.layout == torch.strided:
            slots[name] = owner, leaf
    return slots


def layers_with_extra_state(models: Iterable[nn.Module]) -> list[nn.Module]:
    layers = (layer for model in models for layer in model.modules())
    return [
        layer
        for layer in layers
        if type(layer).get_extra_state is not nn.Module.get_extra_state
        and type(layer).set_extra_state is not nn.Module.set_extra_state
    ]


def share_state(accelerator: Accelerator, model: nn.Module) -> None:
    """Copy rank 0's parameters, buffers and extra state to every rank."""
    if accelerator.num_processes == 1:
        return
    tensors = [*model.parameters(), *model.buffers()]
    dense = [tensor for tensor in tensors if tensor.layout == torch.strided]
    check_same_on_all_ranks(accelerator, {"the model's size": sum(tensor.numel() for tensor in dense)})
    copy_from_main(accelerator, dense)
    _share_extra_state(accelerator, layers_with_extra_state([model]))
    for layer in model.modules():
        for name, buffer in list(layer.named_buffers(recurse=False)):
            if buffer.layout != torch.strided:
                setattr(layer, name, on_main(accelerator, buffer.cpu).to(buffer.device))


def _share_extra_state(accelerator: Accelerator, layers: list[nn.Module]) -> None:
    if not layers or accelerator.num_processes == 1:
        return

    def pack() -> tuple[list[Any], list[bool]]:
        """The tensors are sent from the CPU, because unpickling would put them on rank 0's GPU."""
        were_on_cpu: list[bool] = []

        def to_cpu(tensor: Tensor) -> Tensor:
            were_on_cpu.append(tensor.is_cpu)
            return tensor.detach().cpu()

        return map_tensors(to_cpu, [layer.get_extra_state() for layer in layers]), were_on_cpu

    states, were_on_cpu = on_main(accelerator, pack)
    if not accelerator.is_main_process:
        states = map_tensors(lambda tensor: tensor if were_on_cpu.pop(0) else tensor.to(accelerator.device), states)
        for layer, state in zip(layers, states, strict=True):
            layer.set_extra_state(state)


class Buffers:
    """A snapshot of the models' buffers, flat, so that a handful of kernels serves any number of them.

    A layer's extra state is treated in the same way. Sparse buffers are taken to be constants.
    """

    def __init__(self, models: Iterable[nn.Module]) -> None:
        self._models = list(models)
        self._slots = self._find_slots()
        self._shapes_and_dtypes: list[tuple[torch.Size, torch.dtype]] = []
        self._groups: list[_Group] = []
        self._extra_layers = layers_with_extra_state(self._models)
        self._extra_states: list[Any] = []
        self._is_first_pass = True

    def remember(self) -> None:
        if self._is_first_pass:
            self._slots = self._find_slots()
        if self._extra_layers:
            self._extra_states = [_copy_of(layer.get_extra_state()) for layer in self._extra_layers]
        if not self._slots:
            return
        live = self._current_buffers()
        shapes_and_dtypes = [(buffer.shape, buffer.dtype) for buffer in live]
        if shapes_and_dtypes != self._shapes_and_dtypes:
            by_dtype = defaultdict(list)
            for place, buffer in enumerate(live):
                by_dtype[buffer.dtype].append(place)
            self._shapes_and_dtypes = shapes_and_dtypes
            self._groups = [_Group(live, places) for places in by_dtype.values()]
        with torch.no_grad():
            for group in self._groups:
                torch._foreach_copy_(group.old_views, group.pick(live))

    def restore(self) -> None:
        live = self._checked_buffers()
        with torch.no_grad():
            for group in self._groups:
                torch._foreach_copy_(group.pick(live), group.old_views)
            self._restore_extra_state()

    @contextmanager
    def preserved(self) -> Iterator[None]:
        self.remember()
        yield
        self.restore()

    def share_or_roll_back(self, accelerator: Accelerator, ok: Tensor) -> Tensor:
        """Copy rank 0's buffers to every rank; or, if `ok` is false, restore the remembered ones.

        Returns `ok`, made false if a buffer has overflowed. Only with extra state does the host wait to learn which.
        """
        if not (self._slots or self._extra_layers or self._is_first_pass):
            return ok
        live = self._checked_buffers()
        with torch.no_grad():
            for group in self._groups:
                torch._foreach_copy_(group.new_views, group.pick(live))
                copy_from_main(accelerator, [group.new])
                if group.new.is_floating_point() or group.new.is_complex():
                    # A mask or an observer may be infinite by design.
                    ok = ok & (group.new.isfinite() >= group.old.isfinite()).all()
            for group in self._groups:
                torch.where(ok, group.new, group.old, out=group.new)
                torch._foreach_copy_(group.pick(live), group.new_views)
            if self._extra_layers and not ok:
                self._restore_extra_state()
            _share_extra_state(accelerator, self._extra_layers)
        return ok

    def _restore_extra_state(self) -> None:
        for layer, state in zip(self._extra_layers, self._extra_states, strict=True):
            layer.set_extra_state(_copy_of(state))

    def _find_slots(self) -> list[tuple[str, nn.Module, str]]:
        return [(name, *slot) for model in self._models for name, slot in buffer_slots(model).items()]

    def _current_buffers(self) -> list[Tensor]:
        return [owner._buffers[leaf] for _, owner, leaf in self._slots]  # type: ignore[misc]

    def _checked_buffers(self) -> list[Tensor]:
        if self._is_first_pass:
            for name, _, _ in sorted(set(self._find_slots()) - set(self._slots), key=lambda slot: slot[0]):
                raise UsageError(f"The buffer {name} was created in a forward pass, so {_CANNOT_BE_RESTORED}")
            self._is_first_pass = False
        live = self._current_buffers()
        for (name, _, _), buffer, (shape, _) in zip(self._slots, live, self._shapes_and_dtypes, strict=True):
            if buffer.shape != shape:
                raise UsageError(
                    f"The buffer {name} changed shape in a forward pass, from {tuple(shape)} to "
                    f"{tuple(buffer.shape)}, so {_CANNOT_BE_RESTORED}"
                )
        return live


def _copy_of(state: Any) -> Any:
    return deepcopy(map_tensors(Tensor.detach, state))


class _Group:
    """The buffers of one dtype: two flat copies, and a view of each for every buffer."""

    def __init__(self, live: list[Tensor], places: list[int]) -> None:
        self._places = places
        buffers = self.pick(live)
        sizes = [buffer.numel() for buffer in buffers]
        self.old, self.new = (buffers[0].new_empty(sum(sizes)) for _ in range(2))
        self.old_views, self.new_views = (
            [piece.view(buffer.shape) for piece, buffer in zip(flat.split(sizes), buffers, strict=True)]
            for flat in (self.old, self.new)
        )

    def pick(self, live: list[Tensor]) -> list[Tensor]:
        return [live[place] for place in self._places]
