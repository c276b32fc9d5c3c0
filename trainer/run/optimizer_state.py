"""Giving an optimizer its saved state back."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.core.errors import UsageError

_KERNEL_OPTIONS = ("fused", "foreach", "capturable")


def restore_optimizer(optimizer: Optimizer, state: dict[str, Any]) -> None:
    optimizer.load_state_dict(state)
    # Fused optimizers assume that state has the parameter's strides, and `load_state_dict` has also cast
    # it to the parameter's dtype.
    for parameter, number in zip(_members(optimizer.param_groups), _members(state["param_groups"]), strict=True):
        for key, saved in state["state"].get(number, {}).items():
            live = optimizer.state[parameter].get(key)
            if isinstance(saved, Tensor) and isinstance(live, Tensor) and saved.layout == torch.strided:
                like = parameter if saved.ndim and saved.shape == parameter.shape else live
                optimizer.state[parameter][key] = torch.empty_like(like, dtype=saved.dtype).copy_(saved)


class NamedOptimizer:
    """An optimizer as a run saves it: with what a later start needs to take its state over under other settings.

    Parameters are matched by name, as another weight decay groups and numbers them differently.
    """

    def __init__(self, optimizer: Optimizer, models: Mapping[str, nn.Module]) -> None:
        self._named = {f"{model}.{name}": p for model in models for name, p in models[model].named_parameters()}
        self._optimizer, parameters = optimizer, _members(optimizer.param_groups)
        switches = [name for name, on in optimizer.defaults.items() if on is True and name not in _KERNEL_OPTIONS]
        kinds = {type(each).__name__ for each in (optimizer, getattr(optimizer, "_base_optimizer", optimizer))}
        self._built: dict[str, Any] = {
            "algorithm": " ".join([*sorted(kinds), *sorted(switches)]),
            "parameters": self._parameter_names(),
            "dtype": parameters[0].dtype,
            "options": [
                {key: repr(value) for key, value in group.items() if key != "params"}
                for group in optimizer.param_groups
            ],
        }
        self.started_afresh = False
        """The saved state was another algorithm's."""

    def state_dict(self) -> dict[str, Any]:
        return {**self._optimizer.state_dict(), "built": self._built | {"parameters": self._parameter_names()}}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        then = saved.pop("built")
        self.started_afresh = then["algorithm"] != self._built["algorithm"]
        if self.started_afresh:
            return
        self._add_groups(saved["param_groups"][len(then["options"]) :], then["parameters"])
        fresh = self._optimizer.state_dict()
        numbers = {name: number for number, name in enumerate(self._parameter_names())}
        renumbered = {old: numbers.get(name) for old, name in enumerate(then["parameters"])}
        # A key that is no parameter's number holds something for the whole optimizer.
        state = {renumbered.get(key, key): self._cast(value, then["dtype"]) for key, value in saved["state"].items()}
        state.pop(None, None)
        homes = {renumbered[old]: at for at, group in enumerate(saved["param_groups"]) for old in group["params"]}
        groups = []
        then_options = dict(enumerate(then["options"]))
        now_options = dict(enumerate(self._built["options"]))  # A group that a hook added has none.
        for place, group in enumerate(fresh["param_groups"]):
            options = now_options.get(place, {})
            if (at := next((homes[number] for number in group["params"] if number in homes), None)) is not None:
                # A group holds counters too, so only the options that were set differently are taken anew.
                changed = [key for key in options if then_options.get(at, {}).get(key) != options[key]]
                group = saved["param_groups"][at] | {key: group[key] for key in ("params", *changed)}
            groups.append(group)
        restore_optimizer(self._optimizer, saved | {"state": fresh["state"] | state, "param_groups": groups})

    def _parameter_names(self) -> list[str]:
        names = {id(parameter): name for name, parameter in self._named.items()}
        members = _members(self._optimizer.param_groups)
        for stray in (parameter for parameter in members if id(parameter) not in names):
            raise UsageError(
                f"An optimizer was given a tensor of shape {tuple(stray.shape)} that no model had when the phase "
                "began, so a resumed run could not rebuild it. Create it in build_models, frozen until it is needed."
            )
        return [names[id(parameter)] for parameter in members]

    def _add_groups(self, groups: list[dict[str, Any]], names: list[str]) -> None:
        """Those that a hook added after the optimizer was built, as in gradual unfreezing."""
        missing = self._named.keys() - set(self._parameter_names())
        for group in groups:
            if parameters := [self._named[names[number]] for number in group["params"] if names[number] in missing]:
                self._optimizer.add_param_group(group | {"params": parameters})

    def _cast(self, state: Any, was: torch.dtype) -> Any:
        """To the weights' new precision, but for what the optimizer keeps in one of its own."""
        if isinstance(state, dict):
            return {key: self._cast(value, was) for key, value in state.items()}
        follows = isinstance(state, Tensor) and state.dtype == was and state.ndim
        return state.to(self._built["dtype"]) if follows else state


def _members(groups: list[dict[str, Any]]) -> list[Any]:
    return [member for group in groups for member in group["params"]]
