"""Numbers that lie on the device, and are read later, all at once, so that a step waits for none of them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.core.devices import is_asynchronous

Number = Tensor | float
Use = Callable[[list[float]], None]

_MOST_COPIES = 1024


class _Place(NamedTuple):
    """A number's place among the unread ones of its dtype."""

    dtype: torch.dtype
    position: int


class Readings:
    def __init__(self, device: torch.device) -> None:
        self._device_type = device.type if is_asynchronous(device) else None
        self._waiting: list[tuple[list[float | _Place], Use]] = []
        self._copies: dict[torch.dtype, list[Tensor]] = defaultdict(list)
        self._counts: dict[torch.dtype, int] = defaultdict(int)

    def add(self, numbers: Sequence[Number], use: Use) -> None:
        """Have `use` called with the values that the numbers have now: on a CPU at once, and otherwise in `read`."""
        if self._device_type is None:
            use([float(each.item() if isinstance(each, Tensor) else each) for each in numbers])
            return
        by_dtype: dict[torch.dtype, list[Tensor]] = defaultdict(list)
        held: list[float | _Place] = []
        with torch.no_grad():
            for each in numbers:
                if isinstance(each, Tensor) and each.device.type == self._device_type:
                    held.append(_Place(each.dtype, self._counts[each.dtype]))
                    self._counts[each.dtype] += 1
                    by_dtype[each.dtype].append(each.reshape(()) if each.ndim else each)
                else:
                    held.append(float(each))
            for dtype, tensors in by_dtype.items():
                copies = self._copies[dtype]
                copies.append(torch.stack(tensors))
                if len(copies) > _MOST_COPIES:  # Each small tensor takes 512 bytes of a GPU.
                    copies[:] = [torch.cat(copies)]
        self._waiting.append((held, use))

    def read(self) -> None:
        """It waits for the device."""
        values = {dtype: torch.cat(copies).tolist() for dtype, copies in self._copies.items()}
        waiting, self._waiting = self._waiting, []
        self._copies.clear()
        self._counts.clear()
        for held, use in waiting:
            use([float(values[each.dtype][each.position]) if isinstance(each, _Place) else each for each in held])
