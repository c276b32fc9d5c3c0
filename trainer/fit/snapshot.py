"""All that a task holds of the user's, so that a tool can train with it and then put it back."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.core.containers import map_tensors
from trainer.core.optimizer_parts import remember_optimizer
from trainer.core.shards import is_sharded
from trainer.core.stateful import stateful_objects
from trainer.data.generators import remember_generators
from trainer.fit.runtime import Runtime
from trainer.fit.undoing import MOST_BYTES, Memory
from trainer.libraries.torch_internals import own_buffers, own_layers, own_parameters
from trainer.models.given import SCHEDULERS

_DATA = "train_data", "val_data"
_MADE_BY_CONSTRUCTOR = "accelerator", "config", "device", "dtype", "given_loss", "log", "meters", "progress"


class Snapshot:
    """One that `is_kept` while a run trains has the weights only if they are small, and refers to no part of ours."""

    def __init__(self, runtime: Runtime, is_kept: bool) -> None:
        task, given = runtime.task, runtime.given
        self.attributes = {name: value for name, value in vars(task).items() if not _is_ours(name, value)}
        self.settings = runtime.settings_to_rebuild(vars(task.config))
        self.config = runtime.config_class
        self.models = runtime.models.by_name if runtime.has_models else None
        self.parts = {name: getattr(given, name) for name in ("test_data", "collate_fn", "loss_fn")}
        self.parts |= {"optimizer": given.optimizer, "scheduler": given.scheduler}
        held = {name: value for name, value in self.attributes.items() if name not in _DATA}
        objects = [
            each for _, each in stateful_objects([held, self.models or {}, given.optimizer, given.scheduler], "")
        ]
        modules = [each for each in objects if isinstance(each, nn.Module)]
        layers = list(dict.fromkeys(layer for module in modules for layer in module.modules()))
        self.has_modules = any(list(module.parameters()) for module in modules)

        memory = Memory(room=MOST_BYTES if is_kept else 16 * MOST_BYTES)
        memory.add_value(held)
        memory.add_layers(modules)
        self._undo: list[Callable[[], object]] = [memory.put_back, remember_generators(self.attributes | self.parts)]
        tensors = {each for layer in layers for each in _tensors_of(layer)}
        if not is_kept or sum(each.numel() * each.itemsize for each in tensors) <= MOST_BYTES:
            self._undo += map(_remember_layer, layers)
            self._undo += (_remember_tensor(each) for each in tensors if not (is_sharded(each) or each.is_meta))
        in_state = [each for _, each in stateful_objects(task.state, "")]
        for each in (each for each in objects if not isinstance(each, nn.Module)):
            if isinstance(each, Optimizer):
                self._undo.append(remember_optimizer(each))
            elif isinstance(each, SCHEDULERS) or any(each is other for other in in_state):
                self._undo.append(partial(_load, each, copy.deepcopy(map_tensors(Tensor.detach, each.state_dict()))))

    def put_back(self) -> None:
        for undo in self._undo:
            undo()


def _is_ours(name: str, value: Any) -> bool:
    return name in _MADE_BY_CONSTRUCTOR or (name.startswith("_") and type(value).__module__.startswith("trainer."))


def _tensors_of(layer: nn.Module) -> list[Tensor]:
    tensors = *layer.parameters(recurse=False), *layer.buffers(recurse=False)
    return [each for each in tensors if not nn.parameter.is_lazy(each)]


def _remember_layer(layer: nn.Module) -> Callable[[], None]:
    """Its mode, and the objects that it holds, any of which may be replaced."""
    is_training = layer.training
    parts = [(each, dict(each.items())) for each in (own_parameters(layer), own_buffers(layer), own_layers(layer))]

    def put_back() -> None:
        layer.training = is_training
        for live, before in parts:
            for name in set(live.keys()) - before.keys():
                del live[name]
            for name, value in before.items():
                live[name] = value

    return put_back


def _remember_tensor(tensor: Tensor) -> Callable[[], None]:
    """Its very memory, which others may share, and so also its device, dtype and strides."""
    memory, values, learns = tensor.data, tensor.detach().to("cpu", copy=True), tensor.requires_grad

    def put_back() -> None:
        is_expanded = not memory.is_sparse and 0 in memory.stride()  # The Trainer has not written to such a one.
        tensor.grad = None
        tensor.data = memory if is_expanded else memory.copy_(values)
        if tensor.is_leaf:
            tensor.requires_grad = learns

    return put_back


def _load(item: Any, state: dict[str, Any]) -> None:
    item.load_state_dict(copy.deepcopy(state))
