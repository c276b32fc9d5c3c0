"""Keeping the models' buffers, such as BatchNorm's statistics, the same on any number of ranks."""

import cmath
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from trainer.core.containers import map_tensors
from trainer.core.distributed import check_same_on_all_ranks, copy_from_main, on_main
from trainer.core.errors import UsageError
from trainer.core.shards import is_sharded
from trainer.libraries.torch_internals import foreach_copy_, own_buffers, unsaved_buffers

_SHAPE = attrgetter("shape")
_DTYPE = attrgetter("dtype")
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
        if leaf not in unsaved_buffers(owner) and buffer.layout == torch.strided:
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
    dense = [tensor for tensor in tensors if tensor.layout == torch.strided and not is_sharded(tensor)]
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
            with torch.no_grad():
                layer.set_extra_state(state)


class Buffers:
    """A snapshot of the models' buffers, flat, so that a handful of kernels serves any number of them.

    A layer's extra state is treated in the same way. Sparse buffers are taken to be constants.
    """

    def __init__(self, models: Iterable[nn.Module]) -> None:
        self._models = list(models)
        self._slots = self._find_slots()
        self._copies = _FlatCopies([])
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
        if not self._copies.fits(live):
            self._copies = _FlatCopies(live)
        self._copies.copy_in(live, self._copies.old)

    def restore(self) -> None:
        self._copies.copy_out(self._checked_buffers(), self._copies.old)
        self._restore_extra_state()

    @contextmanager
    def preserved(self) -> Iterator[None]:
        self.remember()
        yield
        self.restore()

    def share_or_roll_back(self, accelerator: Accelerator, ok: Tensor | bool) -> Tensor | bool:
        """Copy rank 0's buffers to every rank; or, if `ok` is false, restore the remembered ones.

        Returns `ok`, made false if a buffer has overflowed. If it is a tensor, the host does not wait to learn which,
        unless a layer has extra state.
        """
        if not (self._slots or self._extra_layers or self._is_first_pass):
            return ok
        live = self._checked_buffers()
        if live:
            ok = self._share_or_roll_back_tensors(accelerator, live, ok)
        if self._extra_layers and not ok:
            self._restore_extra_state()
        _share_extra_state(accelerator, self._extra_layers)
        return ok

    def _share_or_roll_back_tensors(
        self, accelerator: Accelerator, live: list[Tensor], ok: Tensor | bool
    ) -> Tensor | bool:
        copies = self._copies
        old, new = copies.old, copies.new
        is_main = accelerator.is_main_process
        if is_main:
            copies.copy_in(live, new)
        copy_from_main(accelerator, [new.as_bytes])
        for old_values, new_values in zip(old.floats, new.floats, strict=True):
            if not isinstance(ok, Tensor) and cmath.isfinite(new_values.sum().item()):
                continue
            # A mask or an observer may be infinite by design.
            has_stayed_finite = (new_values.isfinite() >= old_values.isfinite()).all()
            ok = ok & has_stayed_finite if isinstance(ok, Tensor) else ok and bool(has_stayed_finite)
        if isinstance(ok, Tensor):
            torch.where(ok, new.as_bytes, old.as_bytes, out=new.as_bytes)
            copies.copy_out(live, new)
        elif not (ok and is_main and copies.fits(live)):  # A buffer that has changed its dtype has been rounded.
            copies.copy_out(live, new if ok else old)
        return ok

    def _restore_extra_state(self) -> None:
        for layer, state in zip(self._extra_layers, self._extra_states, strict=True):
            with torch.no_grad():
                layer.set_extra_state(_copy_of(state))

    def _find_slots(self) -> list[tuple[str, nn.Module, str]]:
        return [(name, *slot) for model in self._models for name, slot in buffer_slots(model).items()]

    def _current_buffers(self) -> list[Tensor]:
        return [own_buffers(owner)[leaf] for _, owner, leaf in self._slots]

    def _checked_buffers(self) -> list[Tensor]:
        if self._is_first_pass:
            for name, _, _ in sorted(set(self._find_slots()) - set(self._slots), key=lambda slot: slot[0]):
                raise UsageError(f"The buffer {name} was created in a forward pass, so {_CANNOT_BE_RESTORED}")
            self._is_first_pass = False
        live = self._current_buffers()
        if list(map(_SHAPE, live)) == self._copies.shapes:
            return live
        for (name, _, _), buffer, shape in zip(self._slots, live, self._copies.shapes, strict=True):
            if buffer.shape != shape:
                raise UsageError(
                    f"The buffer {name} changed shape in a forward pass, from {tuple(shape)} to "
                    f"{tuple(buffer.shape)}, so {_CANNOT_BE_RESTORED}"
                )
        return live


def _copy_of(state: Any) -> Any:
    return deepcopy(map_tensors(Tensor.detach, state))


class _Flat(NamedTuple):
    """A copy of all the buffers in one block of memory."""

    as_bytes: Tensor
    floats: list[Tensor]
    """A flat view for each dtype that can overflow."""
    views: list[list[Tensor]]
    """For each dtype, a view in the shape of each of its buffers."""


class _FlatCopies:
    """Room for the buffers as they were before an update, and as they are after it."""

    def __init__(self, live: list[Tensor]) -> None:
        self.shapes = list(map(_SHAPE, live))
        self._dtypes = list(map(_DTYPE, live))
        self._places: dict[torch.dtype, list[int]] = defaultdict(list)
        for place in sorted(range(len(live)), key=lambda place: -live[place].element_size()):  # Then all are aligned.
            self._places[live[place].dtype].append(place)
        self.old = self._allocate(live)
        self.new = self._allocate(live)

    def fits(self, live: list[Tensor]) -> bool:
        return list(map(_SHAPE, live)) == self.shapes and list(map(_DTYPE, live)) == self._dtypes

    def copy_in(self, live: list[Tensor], flat: _Flat) -> None:
        with torch.no_grad():
            for views, places in zip(flat.views, self._places.values(), strict=True):
                foreach_copy_(views, [live[place] for place in places])

    def copy_out(self, live: list[Tensor], flat: _Flat) -> None:
        with torch.no_grad():
            for views, places in zip(flat.views, self._places.values(), strict=True):
                foreach_copy_([live[place] for place in places], views)

    def _allocate(self, live: list[Tensor]) -> _Flat:
        sizes = [sum(live[place].nbytes for place in places) for places in self._places.values()]
        flat = _Flat(torch.empty(sum(sizes), dtype=torch.uint8, device=live[0].device if live else None), [], [])
        for (dtype, places), piece in zip(
            self._places.items(), flat.as_bytes.split(sizes) if live else (), strict=True
        ):
            values = piece.view(dtype)
            if dtype.is_floating_point or dtype.is_complex:
                flat.floats.append(values)
            parts = values.split([live[place].numel() for place in places])
            flat.views.append([part.view(self.shapes[place]) for part, place in zip(parts, places, strict=True)])
        return flat
