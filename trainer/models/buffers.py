"""Keeping the models' buffers, such as BatchNorm's statistics, the same on any number of ranks."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from math import isfinite
from operator import attrgetter, getitem
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from trainer.core.containers import map_tensors
from trainer.core.devices import is_asynchronous
from trainer.core.distributed import check_same_on_all_ranks, copy_from_main, on_main
from trainer.core.errors import UsageError
from trainer.core.shards import is_sharded
from trainer.libraries.torch_internals import foreach_copy_, own_buffers, unsaved_buffers

Check = Callable[[list[Tensor]], Tensor | bool]
"""Says whether any of the tensors is not finite."""

_SHAPE = attrgetter("shape")
_DTYPE = attrgetter("dtype")
_VARIANCE = "running_var"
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


def largest_variance(models: Iterable[nn.Module]) -> float:
    """Among the running variances as they are now. It waits for the device."""
    slots = (slot for model in models for slot in buffer_slots(model).values())
    variances = [getattr(layer, name) for layer, name in slots if name == _VARIANCE]
    return max((float(each.max()) for each in variances if each.is_floating_point() and each.numel()), default=0)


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
        self._note_slots()
        self._copies = _FlatCopies([], [])
        self._extra_layers = layers_with_extra_state(self._models)
        self._extra_states: list[Any] = []
        self._is_first_pass = True

    def remember(self) -> None:
        if self._is_first_pass:
            self._note_slots()
        if self._extra_layers:
            self._extra_states = [_copy_of(layer.get_extra_state()) for layer in self._extra_layers]
        if self._slots:
            live = self._current_buffers()
            if not self._copies.fits(live):
                self._copies = _FlatCopies(live, self._keys)
            self._copies.copy_in(live, self._copies.old)

    def restore(self) -> None:
        self._copies.copy_out(self._checked_buffers(), self._copies.old)
        self._restore_extra_state()

    @contextmanager
    def preserved(self) -> Iterator[None]:
        self.remember()
        yield
        self.restore()

    def share_or_roll_back(self, accelerator: Accelerator | None, check: Check, results: list[Tensor]) -> Tensor | bool:
        """Copy rank 0's buffers to every rank; or restore the remembered ones, if one of them or of the `results` has
        overflowed. Returns which. If that is a tensor, the host has not waited for it, unless a layer has extra state.
        """
        if not (self._slots or self._extra_layers or self._is_first_pass):
            return check(results)
        live = self._checked_buffers()
        failed = self._share_or_roll_back_tensors(accelerator, live, check, results) if live else check(results)
        if self._extra_layers and failed:
            self._restore_extra_state()
        if accelerator:
            _share_extra_state(accelerator, self._extra_layers)
        return failed

    def largest_variance(self) -> Tensor | float:
        """Among the running variances, after `share_or_roll_back`. It is 0 without any."""
        variances = self._copies.new.variances
        return 0.0 if variances is None else variances.max()

    def _share_or_roll_back_tensors(
        self, accelerator: Accelerator | None, live: list[Tensor], check: Check, results: list[Tensor]
    ) -> Tensor | bool:
        copies = self._copies
        old, new = copies.old, copies.new
        is_main = not accelerator or accelerator.is_main_process
        if is_main:
            copies.copy_in(live, new)
        if accelerator:
            copy_from_main(accelerator, [new.as_bytes])
        may_read = not is_asynchronous(new.as_bytes.device)
        # A mask or an observer may be infinite by design, so only the values that were finite must stay so.
        were_finite = [
            torch.where(before.isfinite(), now, zero)
            for before, now, zero in zip(old.floats, new.floats, copies.zeros, strict=True)
            if not (may_read and isfinite(now.sum().item()))
        ]
        failed = check(results + were_finite)
        if isinstance(failed, Tensor):
            torch.where(failed.bool(), old.as_bytes, new.as_bytes, out=new.as_bytes)
            copies.copy_out(live, new)
        elif failed or not is_main or copies.has_stand_ins:  # A buffer that has changed its dtype has been rounded.
            copies.copy_out(live, old if failed else new)
        return failed

    def _restore_extra_state(self) -> None:
        for layer, state in zip(self._extra_layers, self._extra_states, strict=True):
            with torch.no_grad():
                layer.set_extra_state(_copy_of(state))

    def _find_slots(self) -> list[tuple[str, nn.Module, str]]:
        return [(name, *slot) for model in self._models for name, slot in buffer_slots(model).items()]

    def _note_slots(self) -> None:
        self._slots = self._find_slots()
        self._dicts = [own_buffers(owner) for _, owner, _ in self._slots]
        self._keys = [leaf for _, _, leaf in self._slots]

    def _current_buffers(self) -> list[Tensor]:
        return list(map(getitem, self._dicts, self._keys))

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
    parts: list[Tensor]
    """The bytes of each buffer."""
    floats: list[Tensor]
    """A view for each dtype that can overflow."""
    variances: Tensor | None
    """A view of the running variances of one dtype."""


class _FlatCopies:
    """Room for the buffers as they were before an update, and as they are after it.

    They are copied as bytes, through views that are kept for as long as a buffer stays where it is. Autograd does not
    see those copies, so a pass of BatchNorm can still go backward when its statistics have been put back.
    """

    def __init__(self, live: list[Tensor], names: list[str]) -> None:
        self.shapes = list(map(_SHAPE, live))
        self._dtypes = list(map(_DTYPE, live))
        self._device = live[0].device if live else None
        ranks = [(-each.itemsize, str(each.dtype), name != _VARIANCE) for each, name in zip(live, names, strict=True)]
        self._order = sorted(range(len(live)), key=ranks.__getitem__)
        variances = [each for each, name in zip(live, names, strict=True) if name == _VARIANCE]
        self._addresses = [-1] * len(live)
        self._dense = list(live)
        self._bytes = list(live)
        self.has_stand_ins = False
        """Whether a buffer cannot be viewed as bytes, and so goes through a copy."""
        self.old, self.new = (self._allocate([live[place] for place in self._order], variances) for _ in range(2))
        self.zeros = [each.new_zeros(()) for each in self.old.floats]

    def fits(self, live: list[Tensor]) -> bool:
        return list(map(_SHAPE, live)) == self.shapes and list(map(_DTYPE, live)) == self._dtypes

    def copy_in(self, live: list[Tensor], flat: _Flat) -> None:
        torch.cat(self._as_bytes(live), out=flat.as_bytes)

    def copy_out(self, live: list[Tensor], flat: _Flat) -> None:
        if live:
            foreach_copy_(self._as_bytes(live), flat.parts)
        for buffer, dense in zip(live, self._dense, strict=True) if self.has_stand_ins else ():
            if buffer.data_ptr() != dense.data_ptr():
                buffer.detach().copy_(dense)

    def _as_bytes(self, live: list[Tensor]) -> list[Tensor]:
        addresses = list(map(Tensor.data_ptr, live))
        if addresses != self._addresses:
            for slot, place in enumerate(self._order):
                if addresses[place] != self._addresses[place]:
                    dense = self._dense[place] = self._as_dense(live[place].data, self._dtypes[place])
                    self._bytes[slot] = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
                    self._addresses[place] = dense.data_ptr()
        self.has_stand_ins = addresses != self._addresses
        return self._bytes

    def _as_dense(self, buffer: Tensor, dtype: torch.dtype) -> Tensor:
        is_plain = type(buffer) is Tensor and buffer.is_contiguous() and not buffer.is_conj()
        if is_plain and (buffer.dtype, buffer.device) == (dtype, self._device):
            return buffer
        return torch.empty(buffer.shape, dtype=dtype, device=self._device).copy_(buffer)

    def _allocate(self, ordered: list[Tensor], variances: list[Tensor]) -> _Flat:
        """The widest dtype comes first, so that all are aligned, and within a dtype the `variances`."""
        sizes = [buffer.numel() * buffer.itemsize for buffer in ordered]
        block = torch.empty(sum(sizes), dtype=torch.uint8, device=self._device)
        by_dtype: Counter[torch.dtype] = Counter()
        for buffer, size in zip(ordered, sizes, strict=True):
            by_dtype[buffer.dtype] += size
        pieces = zip(by_dtype, block.split_with_sizes(list(by_dtype.values())), strict=True)
        floats = {
            kind: piece.view(kind.to_real()) for kind, piece in pieces if kind.is_floating_point or kind.is_complex
        }
        counts = ((kind, sum(each.numel() for each in variances if each.dtype == kind)) for kind in floats)
        first = next((floats[kind][:count] for kind, count in counts if count), None)
        return _Flat(block, list(block.split_with_sizes(sizes)), list(floats.values()), first)
