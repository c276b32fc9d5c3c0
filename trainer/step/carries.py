"""`self.carry`: what each micro-batch hands on to itself in the next step, such as a recurrent model's state."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from trainer.core.containers import map_tensors, named_leaves
from trainer.core.errors import UsageError
from trainer.core.layout import Layout
from trainer.core.stateful import placed_on

Carry = dict[str, Any]


class NoCarryError(UsageError, AttributeError):
    """`hasattr` then says that there is none."""


class Carries:
    def __init__(self) -> None:
        self.is_declared = False
        """Whether a loader is contiguous, or draws from a function."""
        self.kept: dict[int, Carry] = {}
        """By the number of the micro-batch. Nothing in them is changed in place."""
        self._pending: dict[int, Carry] = {}
        self._current: Carry | None = None
        self._is_held = False

    @property
    def current(self) -> Carry:
        if not self.is_declared:
            raise NoCarryError(
                "self.carry needs batches that continue each other. In build_loaders, give the data as "
                "self.loader(data, contiguous=True)."
            )
        if self._current is None:
            raise NoCarryError(
                "self.carry belongs to one micro-batch, so it can be used only where one is given: in a loss, in "
                "eval_step, or in a function that draws the data. It is emptied for you at the start of an epoch."
            )
        return self._current

    def assign(self, carry: Any) -> None:
        if not isinstance(carry, Mapping):
            raise UsageError(f'self.carry is a dict, not a {type(carry).__name__}. Write self.carry["state"] = ...')
        if self._current is None and not carry:
            self.kept = {}
        else:
            values = dict(carry)
            self.current.clear()
            self.current.update(values)

    @contextmanager
    def using(self, carry: Carry) -> Iterator[None]:
        before, self._current = self._current, carry
        try:
            yield
        finally:
            self._current = before

    def copy_of(self, number: int) -> Carry:
        """Arrays and lists are copied too. A tensor is cloned, as a deep copy would take all that it is a view of."""
        carry = self.kept.get(number, {})
        tensors = (leaf for _, leaf in named_leaves(carry, "") if isinstance(leaf, Tensor))
        return copy.deepcopy(carry, {id(tensor): tensor.clone() for tensor in tensors})

    @contextmanager
    def of_training(self, number: int) -> Iterator[None]:
        """For one pass. Of those before `keep`, the first counts, and the others start from the same carry."""
        with self.using(carry := self.copy_of(number)):
            yield
        self._pending.setdefault(number, map_tensors(Tensor.detach, carry))

    def keep(self, was_skipped: Tensor | bool = False) -> None:
        """After a skipped update, floats become 0, or every later step would be skipped too."""

        def cleared(tensor: Tensor) -> Tensor:
            skipped = torch.as_tensor(was_skipped, device=tensor.device).bool()
            return torch.where(skipped, 0, tensor) if tensor.is_floating_point() else tensor

        pending, self._pending = self._pending, {}
        if not self._is_held:
            self.kept = self.kept | (pending if was_skipped is False else map_tensors(cleared, pending))

    @contextmanager
    def lent(self, held: bool = False) -> Iterator[None]:
        """For a trial, which leaves them as they are. If they are `held`, each of its passes finds the same."""
        before = self.kept, self._pending, self._is_held
        self._pending, self._is_held = {}, held
        try:
            yield
        finally:
            self.kept, self._pending, self._is_held = before


class SavedCarries:
    """Those of all ranks, for a checkpoint. Every rank must call `state_dict`."""

    def __init__(
        self,
        carries: Carries,
        layout: Layout,
        batch_size: int,
        device: torch.device,
        gather: Callable[[Any], list[Any]],
    ) -> None:
        self._carries, self._held, self._device, self._gather = carries, layout.held, device, gather
        self._cut = [batch_size, layout.micro_batches]

    def state_dict(self) -> dict[str, Any]:
        own = {
            number: (map_tensors(Tensor.cpu, carry), _stays_on_cpu(carry))
            for number, carry in self._carries.kept.items()
        }
        return {
            "cut": self._cut,
            "carries": dict(sorted(pair for theirs in self._gather(own) for pair in theirs.items())),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """If the batch is now cut in another way, they begin empty."""
        saved = state["carries"] if state["cut"] == self._cut else {}
        self._carries.kept = {
            number: {key: value if key in on_cpu else placed_on(self._device, value) for key, value in carry.items()}
            for number, (carry, on_cpu) in saved.items()
            if number in self._held
        }


def _stays_on_cpu(carry: Carry) -> list[str]:
    """A function that draws the data may keep its own tensors there."""
    has_other_device = torch.accelerator.is_available()
    return [key for key, value in carry.items() if has_other_device and isinstance(value, Tensor) and value.is_cpu]
