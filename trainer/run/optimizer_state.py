"""Saving and restoring an optimizer's state, also when the run's settings have changed."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.core.containers import map_tensors
from trainer.core.errors import UsageError
from trainer.core.narrow_weights import dtypes_as_built, widened_tensor
from trainer.core.optimizer_parts import has_same_groups, inner_optimizers
from trainer.libraries.timm_internals import without_lookahead

_KERNEL_OPTIONS = ("fused", "foreach", "capturable")


def restore_optimizer(optimizer: Optimizer, state: dict[str, Any]) -> None:
    optimizer.load_state_dict(state)
    # Fused optimizers assume that state has the parameter's strides, and `load_state_dict` has also cast
    # it to the parameter's dtype.
    for parameter, number in zip(_params_in(optimizer.param_groups), _params_in(state["param_groups"]), strict=True):
        for key, saved in state["state"].get(number, {}).items():
            live = optimizer.state[parameter].get(key)
            if isinstance(saved, Tensor) and isinstance(live, Tensor) and saved.layout == torch.strided:
                like = parameter if saved.ndim and saved.shape == parameter.shape else live
                optimizer.state[parameter][key] = torch.empty_like(like, dtype=saved.dtype).copy_(saved)


class NamedOptimizer:
    """Wraps an optimizer so that its saved state can be restored by a later start with different settings.

    Parameters are matched by name, because a different weight decay groups and numbers them differently.
    """

    def __init__(self, optimizer: Optimizer, models: Mapping[str, nn.Module]) -> None:
        self.parameters_by_name = {
            f"{model}.{name}": p for model in models for name, p in models[model].named_parameters()
        }
        self._optimizer = optimizer
        parameters = _params_in(optimizer.param_groups)
        switches = [name for name, on in optimizer.defaults.items() if on is True and name not in _KERNEL_OPTIONS]
        kinds = {type(each).__name__ for each in (optimizer, without_lookahead(optimizer))}
        self._built: dict[str, Any] = {
            "algorithm": " ".join([*sorted(kinds), *sorted(switches)]),
            "parameters": self._parameter_names(),
            "dtype": parameters[0].dtype,
            "options": [
                {key: repr(value) for key, value in group.items() if key != "params"}
                for group in optimizer.param_groups
            ],
        }
        if widened := [f"{model}.{key}" for model in models for key in dtypes_as_built(models[model])]:
            self._built["widened"] = widened
        # A wrapper such as SAM leaves the state of the optimizer that it holds out of its own `state_dict`.
        inner = inner_optimizers(optimizer) if type(optimizer).state_dict is Optimizer.state_dict else {}
        self._inner = {name: NamedOptimizer(each, models) for name, each in inner.items()}
        self.started_afresh = False
        """Whether the saved state was discarded because it came from another algorithm."""

    def state_dict(self) -> dict[str, Any]:
        inner = {"inner": {name: each.state_dict() for name, each in self._inner.items()}} if self._inner else {}
        return {**self._optimizer.state_dict(), "built": self._built | {"parameters": self._parameter_names()}} | inner

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        previous = saved.pop("built")
        self.started_afresh = previous["algorithm"] != self._built["algorithm"]
        if self.started_afresh:
            return
        wrapper = self._optimizer
        with_same_groups = [each for each in inner_optimizers(wrapper).values() if has_same_groups(each, wrapper)]
        for name, state in saved.pop("inner", {}).items():
            if name in self._inner:
                self._inner[name].load_state_dict(state)
        self._add_groups(saved["param_groups"][len(previous["options"]) :], previous["parameters"])
        fresh = self._optimizer.state_dict()
        numbers = {name: number for number, name in enumerate(self._parameter_names())}
        renumbered = {old: numbers.get(name) for old, name in enumerate(previous["parameters"])}
        # A key that is not a parameter's number holds state for the whole optimizer.
        state = {
            renumbered.get(key, key): self._cast(value, previous["dtype"]) for key, value in saved["state"].items()
        }
        state.pop(None, None)
        # In release 1.1 these weights learned in 16 bits, and their state had that dtype.
        for name in {*self._built.get("widened", ())}.difference(previous.get("widened", ())):
            if name in numbers and numbers[name] in state:
                state[numbers[name]] = map_tensors(widened_tensor, state[numbers[name]])
        saved_group_of = {
            renumbered[old]: index for index, group in enumerate(saved["param_groups"]) for old in group["params"]
        }
        groups = []
        saved_options = dict(enumerate(previous["options"]))
        current_options = dict(enumerate(self._built["options"]))  # A group that a hook added has none.
        for index, group in enumerate(fresh["param_groups"]):
            options = current_options.get(index, {})
            saved_index = next((saved_group_of[number] for number in group["params"] if number in saved_group_of), None)
            if saved_index is not None:
                # A group also holds counters, so keep the saved group and replace only the options that have changed.
                changed = [key for key in options if saved_options.get(saved_index, {}).get(key) != options[key]]
                group = saved["param_groups"][saved_index] | {key: group[key] for key in ("params", *changed)}
            groups.append(group)
        restore_optimizer(self._optimizer, saved | {"state": fresh["state"] | state, "param_groups": groups})
        for each in with_same_groups:  # Loading has made new ones, and a schedule would no longer reach the inner.
            each.param_groups = wrapper.param_groups

    def _parameter_names(self) -> list[str]:
        names = {id(parameter): name for name, parameter in self.parameters_by_name.items()}
        members = _params_in(self._optimizer.param_groups)
        for stray in (parameter for parameter in members if id(parameter) not in names):
            raise UsageError(
                f"An optimizer was given a tensor of shape {tuple(stray.shape)} that no model had when the phase "
                "began, so a resumed run could not rebuild it. Create it in build_models, frozen until it is needed."
            )
        return [names[id(parameter)] for parameter in members]

    def _add_groups(self, groups: list[dict[str, Any]], names: list[str]) -> None:
        """Add the saved groups that a hook had added after the optimizer was built, as in gradual unfreezing."""
        missing = self.parameters_by_name.keys() - set(self._parameter_names())
        for group in groups:
            if parameters := [
                self.parameters_by_name[names[number]] for number in group["params"] if names[number] in missing
            ]:
                self._optimizer.add_param_group(group | {"params": parameters})

    def _cast(self, state: Any, saved_dtype: torch.dtype) -> Any:
        """Cast state to the weights' current dtype, except what the optimizer keeps in a dtype of its own."""
        if isinstance(state, dict):
            return {key: self._cast(value, saved_dtype) for key, value in state.items()}
        follows_weights = isinstance(state, Tensor) and state.dtype == saved_dtype and state.ndim
        return state.to(self._built["dtype"]) if follows_weights else state


def _params_in(groups: list[dict[str, Any]]) -> list[Any]:
    return [member for group in groups for member in group["params"]]
