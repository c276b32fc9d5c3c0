"""Models' buffers, such as BatchNorm's statistics, under the same discipline as their weights."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from trainer.distributed import copy_from_main
from trainer.errors import UsageError


def buffer_slots(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """Where each saved buffer lives. A layer may replace its buffer, so the tensor itself would go stale."""
    saved = model.state_dict().keys()
    paths = {name: name.rpartition(".") for name, _ in model.named_buffers() if name in saved}
    return {name: (model.get_submodule(owner), leaf) for name, (owner, _, leaf) in paths.items()}


class Buffers:
    """A snapshot of the models' buffers, flat, so that a handful of kernels serves any number of them."""

    def __init__(self, models: Iterable[nn.Module]) -> None:
        self._slots = [(name, *slot) for model in models for name, slot in buffer_slots(model).items()]
        self._forms: list[tuple[torch.Size, torch.dtype]] = []
        self._groups: list[_Group] = []

    def remember(self) -> None:
        if not self._slots:
            return
        live = self._live()
        forms = [(buffer.shape, buffer.dtype) for buffer in live]
        if forms != self._forms:
            by_dtype = defaultdict(list)
            for place, buffer in enumerate(live):
                by_dtype[buffer.dtype].append(place)
            self._forms, self._groups = forms, [_Group(live, places) for places in by_dtype.values()]
        with torch.no_grad():
            for group in self._groups:
                torch._foreach_copy_(group.old_views, group.pick(live))

    def restore(self) -> None:
        live = self._unchanged_in_form()
        with torch.no_grad():
            for group in self._groups:
                torch._foreach_copy_(group.pick(live), group.old_views)

    @contextmanager
    def kept(self) -> Iterator[None]:
        self.remember()
        yield
        self.restore()

    def settle(self, accelerator: Accelerator, ok: Tensor) -> Tensor:
        """Give every rank the main rank's buffers; or, if not `ok`, the remembered ones.

        Returns `ok`, made false if a buffer has overflowed. The host never waits to learn which it is.
        """
        if not self._slots:
            return ok
        live = self._unchanged_in_form()
        with torch.no_grad():
            for group in self._groups:
                torch._foreach_copy_(group.new_views, group.pick(live))
                copy_from_main(accelerator, [group.new])
                if group.new.is_floating_point():  # A mask or an observer may be infinite by design.
                    ok = ok & (group.new.isfinite() >= group.old.isfinite()).all()
            for group in self._groups:
                torch.where(ok, group.new, group.old, out=group.new)
                torch._foreach_copy_(group.pick(live), group.new_views)
        return ok

    def _live(self) -> list[Tensor]:
        return [owner._buffers[leaf] for _, owner, leaf in self._slots]  # type: ignore[misc]

    def _unchanged_in_form(self) -> list[Tensor]:
        live = self._live()
        for (name, _, _), buffer, (shape, _) in zip(self._slots, live, self._forms, strict=True):
            if buffer.shape != shape:
                raise UsageError(
                    f"The buffer {name} changed shape in a forward pass, from {tuple(shape)} to "
                    f"{tuple(buffer.shape)}, so it cannot be shared or restored. Run one batch through the model "
                    "when you build it; or, if it is a cache, register it with persistent=False."
                )
        return live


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
