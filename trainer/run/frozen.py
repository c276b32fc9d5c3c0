"""Checkpoints without the weights that can be had elsewhere: frozen ones, and second names of tied ones."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Set
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from trainer.core.containers import sums_of_bits
from trainer.core.errors import AnotherRunError
from trainer.core.narrow_weights import dtypes_as_built
from trainer.core.shards import on_all_shards, own_part, whole
from trainer.run.checkpoints import with_versions

_MARK = "_weights_always_stored"


class StoredWeights:
    """Decides which of one model's keys a checkpoint leaves out. Make it while the model is as it was built."""

    def __init__(self, model: nn.Module, saves_frozen: bool, ties_once: bool, random: Set[Tensor]) -> None:
        """Weights that are `random` cannot be had again, so they are stored even if they are frozen."""
        self._model = model
        self._ties_once = ties_once
        named = {} if saves_frozen else dict(model.named_parameters(remove_duplicate=False))
        named = {key: parameter for key, parameter in named.items() if parameter not in random}
        frozen = [key for key in (model.state_dict() if named else ()) if key in named and not named[key].requires_grad]
        self.frozen = {key: named[key] for key in frozen}
        self._sums = sums_of_bits(list(map(own_part, self.frozen.values())))
        self.base = {"keys": frozen, "sha256": _fingerprint(model, frozen)} if frozen else None
        """What state.json records of the frozen weights."""

    def view(self, source: Any, base: Mapping[str, Any] | None = None) -> Any:
        """The model or its EMA as it is saved, or as it is loaded from a checkpoint with that `base`."""
        leaves_out = self.frozen or base or self._ties_once
        return _View(source, self, {*self.frozen, *(base["keys"] if base else ())}) if leaves_out else source

    def check_base(self, name: str, base: Mapping[str, Any] | None) -> None:
        if base and base != self.base and not has_base(self._model, base):
            raise AnotherRunError(
                f"The checkpoint leaves out the frozen weights of {name!r}, and those of the model that was built now "
                "differ from the ones that it was trained with.",
                "Build it from the same pretrained weights, in the same dtype, or from the same seed.",
            )

    def left_out(self) -> set[str]:
        """A frozen weight that has changed, as by a hook or by being thawed, is written after all."""
        sums = sums_of_bits(list(map(own_part, self.frozen.values())))
        are_same = on_all_shards(
            [now == before for now, before in zip(sums, self._sums, strict=True)], self.frozen.values()
        )
        unchanged = set(compress(self.frozen, are_same))
        return unchanged | self.twins().keys()

    def twins(self) -> dict[str, str]:
        """For each further name of a tied weight, its first name."""
        first: dict[Tensor, str] = {}
        named = self._model.named_parameters(remove_duplicate=False) if self._ties_once else ()
        return {key: twin for key, parameter in named if (twin := first.setdefault(parameter, key)) != key}


class _View:
    def __init__(self, source: Any, weights: StoredWeights, frozen: set[str]) -> None:
        self._source = source
        self._weights = weights
        self._frozen = frozen

    def state_dict(self) -> dict[str, Any]:
        state = self._source.state_dict()
        for key in self._weights.left_out():
            state.pop(key, None)
        return self._without_parts_of_frozen(state)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        state = {key: value for key, value in self._source.state_dict().items() if key in self._frozen} | saved
        state |= {key: saved[twin] for key, twin in self._weights.twins().items() if twin in saved}
        self._source.load_state_dict(with_versions(self._without_parts_of_frozen(state), self._source))

    def _without_parts_of_frozen(self, state: dict[str, Any]) -> dict[str, Any]:
        """bitsandbytes adds keys such as weight.absmax to a 4-bit layer's state dict, and does not take them back."""
        prefixes = tuple(f"{key}." for key in self._frozen)
        for key in [key for key in state if key.startswith(prefixes)]:
            del state[key]
        return state


def has_base(model: nn.Module, base: Mapping[str, Any]) -> bool:
    """Whether the model has the very frozen weights that a checkpoint leaves out."""
    return base["sha256"] == _fingerprint(model, base["keys"])


def _fingerprint(model: nn.Module, keys: list[str]) -> str:
    """It is the same on any device and in any memory layout, under --precision fp64, and after `widen_weights`."""
    state = model.state_dict()
    digest = hashlib.sha256()
    for key in keys:
        tensor = whole(state.get(key, torch.empty(0))).cpu()
        tensor = tensor.to(dtypes_as_built(model).get(key, tensor.dtype))
        tensor = tensor.float() if tensor.dtype == torch.float64 else tensor
        digest.update(f"{key} {tuple(tensor.shape)}".encode())
        digest.update(tensor.contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def mark_weights(model: nn.Module, always_stored: Iterable[str] = ()) -> None:
    """Have checkpoints hold tied weights once, and those that cannot be had elsewhere even if they are frozen.

    It is enough if rank 0 names those.
    """
    vars(model)[_MARK] = list(always_stored)


class StoredModels:
    """The same for all of a task's models, by name."""

    def __init__(
        self, models: Mapping[str, nn.Module], saves_frozen: bool, from_rank_0: Callable[[Callable[[], Any]], Any]
    ) -> None:
        marks = from_rank_0(lambda: {name: vars(model).get(_MARK, ()) for name, model in models.items()})
        named = {name: dict(model.named_parameters(remove_duplicate=False)) for name, model in models.items()}
        random = {named[name][key] for name, keys in marks.items() for key in keys if key in named[name]}
        self._weights = {
            name: StoredWeights(model, saves_frozen, _MARK in vars(model), random) for name, model in models.items()
        }
        self._first = next(iter(self._weights.values()))
        self.bases = {name: weights.base for name, weights in self._weights.items() if weights.base}
        self._stored_bases: dict[str, Any] = {}

    @property
    def frozen_in_first(self) -> list[nn.Parameter]:
        return list(self._first.frozen.values())

    def check_bases(self, info: Mapping[str, Any]) -> None:
        """Before loading from the checkpoint whose state.json is `info`."""
        self._stored_bases = info.get("frozen", {})
        for name, weights in self._weights.items():
            weights.check_base(name, self._stored_bases.get(name))

    def views(self, sources: Mapping[str, Any]) -> dict[str, Any]:
        """Of models by their names, and of the first one's EMA under any other name."""
        owners = {name: name if name in self._weights else next(iter(self._weights)) for name in sources}
        return {
            name: self._weights[owner].view(sources[name], self._stored_bases.get(owner))
            for name, owner in owners.items()
        }
