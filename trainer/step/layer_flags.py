"""Which layers are in training mode, and which parameters learn. Hooks change both, and no `state_dict` has them."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

Flags = dict[str, bool]


class LayerFlags:
    """Saves how the flags differ from those that the models were built with, so that a new --freeze still applies."""

    def __init__(self, models: Mapping[str, nn.Module]) -> None:
        self._models = models
        self._built = self._read()
        self._before_optimizers: Flags = {}
        self._saved: Flags = {}
        self._reported: set[str] = set()

    def before_building_optimizers(self) -> None:
        """Optimizers are built over the parameters that learn at this moment, also when a run is resumed."""
        self._before_optimizers = self._changes()

    def restore_rest(self) -> None:
        """After `load_state_dict` and the building of the optimizers: what hooks changed later in the phase."""
        self._write(self._built | self._saved)

    def newly_left_out(self, optimizers: Iterable[Optimizer]) -> list[str]:
        """The parameters that were unfrozen after the optimizers were built, and are in none of them."""
        held = {id(p) for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
        before = self._built | self._before_optimizers
        names = {
            key.removesuffix(".requires_grad")
            for key, (owner, attribute) in self._slots().items()
            if attribute == "requires_grad"
            and owner.requires_grad
            and before.get(key) is False
            and id(owner) not in held
        }
        new, self._reported = sorted(names - self._reported), self._reported | names
        return new

    def state_dict(self) -> dict[str, Flags]:
        return {"before_optimizers": self._before_optimizers, "now": self._changes()}

    def load_state_dict(self, state: Mapping[str, Flags]) -> None:
        self._saved = state["now"]
        # The models may not be as they were built, if they have trained before in this process.
        self._built |= {key: not flag for key, flag in (state["before_optimizers"] | state["now"]).items()}
        self._write(self._built | state["before_optimizers"])

    def _slots(self) -> dict[str, tuple[Any, str]]:
        slots: dict[str, tuple[Any, str]] = {}
        for name, model in self._models.items():
            slots |= {f"{path}.training": (layer, "training") for path, layer in model.named_modules(prefix=name)}
            slots |= {f"{path}.requires_grad": (p, "requires_grad") for path, p in model.named_parameters(name)}
        return slots

    def _read(self) -> Flags:
        return {key: getattr(*slot) for key, slot in self._slots().items()}

    def _changes(self) -> Flags:
        return {key: flag for key, flag in self._read().items() if flag != self._built.get(key, flag)}

    def _write(self, flags: Flags) -> None:
        for key, (owner, attribute) in self._slots().items():
            if key in flags and getattr(owner, attribute) != flags[key]:
                setattr(owner, attribute, flags[key])
