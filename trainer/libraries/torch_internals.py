"""torch's private names, but for those of the compiler and of FSDP2."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _python_dispatch, _pytree
from torch.utils.data._utils import worker

# ---- Tensors and their operations ----

# Each takes a few kernels for a whole list of tensors.
foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_lerp_ = torch._foreach_lerp_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm
foreach_sub = torch._foreach_sub
foreach_sub_ = torch._foreach_sub_

FUSED_OPTIMIZER_KERNELS: tuple[Any, ...] = torch._fused_sgd_, torch._fused_adam_, torch._fused_adamw_

# torch's counter of FLOPs has no formula for these.
CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
CPU_ATTENTION_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward

# torch's manual tells how to write a dispatch mode with these, but they have no public home.
TorchDispatchMode = _python_dispatch.TorchDispatchMode
without_dispatch_modes = _python_dispatch._disable_current_modes
tree_leaves = _pytree.tree_leaves
tree_map = _pytree.tree_map


def flag_if_not_finite(tensors: list[Tensor], flag: Tensor, one: Tensor) -> None:
    """Set a float32 flag to 1, with GradScaler's one kernel for a list. It multiplies the tensors by `one`."""
    torch._amp_foreach_non_finite_check_and_unscale_(tensors, flag, one)


def written_arguments(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Those that an ATen operation changes in place. Only its schema tells."""
    declared = operation._schema.arguments
    given = kwargs | {each.name: value for each, value in zip(declared, args, strict=False)}
    return [given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write]


def is_foreach(operation: Any) -> bool:
    return operation.overloadpacket.__name__.startswith("_foreach_")


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def count_changes(tensor: Tensor) -> int:
    """How often it has been changed in place. Comparing its values would wait for the device."""
    return tensor._version


def indices_and_values(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """The public methods refuse a tensor that has not been coalesced."""
    return sparse._indices(), sparse._values()


# ---- Autograd ----

is_profiling = torch.autograd._profiler_enabled


def is_in_backward() -> bool:
    """Whether a forward pass is one that activation checkpointing runs again."""
    return torch._C._current_graph_task_id() != -1


def gradient_hooks(parameter: Tensor) -> tuple[dict[int, Any] | None, dict[int, Any] | None]:
    """torch's own dicts of those from `register_hook`, and of those from `register_post_accumulate_grad_hook`."""
    return parameter._backward_hooks, parameter._post_accumulate_grad_hooks


def gives_sparse_gradient(node: torch.autograd.graph.Node) -> bool:
    """As that of `F.embedding(sparse=True)` or of `gather(sparse_grad=True)` does. DDP must know before it runs."""
    return getattr(node, "_saved_sparse", False) or getattr(node, "_saved_sparse_grad", False)


# ---- Modules ----

BatchNorm = _BatchNorm
"""The only class that all kinds share, also SyncBatchNorm and timm's."""
CONVOLVE = "_conv_forward"
"""The name of a convolution's method that takes an input, a weight and a bias, and applies the layer's options."""


def own_parameters(layer: nn.Module) -> dict[str, Any]:
    """The layer's own dict. An item can be replaced there without running any hook or `__setattr__` of the layer."""
    return layer._parameters


def own_buffers(layer: nn.Module) -> dict[str, Any]:
    """The layer's own dict, which is read in every step. `getattr` takes ten times as long."""
    return layer._buffers


def own_layers(layer: nn.Module) -> dict[str, Any]:
    """The layer's own dict. `named_children` leaves out a layer that is there twice."""
    return layer._modules


def unsaved_buffers(layer: nn.Module) -> set[str]:
    """The names of those with `persistent=False`. Asking `state_dict` would run its hooks."""
    return layer._non_persistent_buffers_set


def forward_hooks(layer: nn.Module) -> dict[int, Any]:
    """The layer's own dict. A hook's handle does not reach a copy of the layer."""
    return layer._forward_hooks


def forward_pre_hooks(layer: nn.Module) -> dict[int, Any]:
    """Nothing public lists them either."""
    return layer._forward_pre_hooks


@contextmanager
def recording_mode_changes() -> Iterator[list[tuple[nn.Module, bool]]]:
    """The outermost calls of `train` and `eval`. torch has no hook for them, and one may leave a mode as it was."""
    calls: list[tuple[nn.Module, bool]] = []
    original, depth = nn.Module.train, 0

    def train(layer: nn.Module, mode: bool = True) -> nn.Module:
        nonlocal depth
        calls.extend([] if depth else [(layer, mode)])
        depth += 1
        try:
            return original(layer, mode)
        finally:
            depth -= 1

    nn.Module.train = train  # type: ignore[assignment, method-assign]
    try:
        yield calls
    finally:
        nn.Module.train = original  # type: ignore[method-assign]


def convert_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> nn.Module:
    """As `to` does, with any function. Layers such as LSTM take part through this method."""
    return module._apply(convert)


def layer_versions(state: Any) -> Any:
    """The version numbers that a module's state dict carries for `load_state_dict`. Any other object gives None."""
    return getattr(state, "_metadata", None)


def set_layer_versions(state: Any, versions: Any) -> None:
    state._metadata = versions


# ---- Optimizers ----


def count_step_hooks(optimizer: Optimizer) -> int:
    """Its own and those of all optimizers. A `step` that has been replaced counts as one, unless by a scheduler."""
    own = len(optimizer._optimizer_step_pre_hooks) + len(optimizer._optimizer_step_post_hooks)
    is_replaced = "step" in vars(optimizer) and not has_scheduler(optimizer)
    return own + len(_global_optimizer_pre_hooks) + len(_global_optimizer_post_hooks) + is_replaced


def has_scheduler(optimizer: Optimizer) -> bool:
    """Most of torch's schedulers leave this mark, and nothing else leads from an optimizer to them."""
    return hasattr(optimizer.step, "_wrapped_by_lr_sched")


def parts_of_scheduler(scheduler: LRScheduler) -> list[LRScheduler]:
    """Those of a SequentialLR or a ChainedScheduler. Any other is its own only part."""
    return getattr(scheduler, "_schedulers", [scheduler])


# ---- Loading data ----


@contextmanager
def as_worker(info: Any) -> Iterator[None]:
    """Inside, `get_worker_info` gives this. An iterable has no other way to learn which share to read."""
    before = worker._worker_info
    worker._worker_info = info
    try:
        yield
    finally:
        worker._worker_info = before


def set_dataset_of_worker(dataset: Any) -> None:
    """What `get_worker_info` gives is frozen."""
    object.__setattr__(worker.get_worker_info(), "dataset", dataset)


def is_sampler_of_iterable(sampler: Any) -> bool:
    """Whether it is the stand-in that a DataLoader makes for an IterableDataset."""
    return isinstance(sampler, torch.utils.data.dataloader._InfiniteConstantSampler)


# ---- Ranks ----


def default_store() -> torch.distributed.Store:
    """That of the main process group, whoever has made it. A thread may use it while a collective is waiting."""
    return torch.distributed.distributed_c10d._get_default_store()
