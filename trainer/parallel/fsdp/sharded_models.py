"""A task's models under FSDP2. Each rank keeps its rows of every weight, and gathers a block's while the block runs.

All the models are under one root, whose forward pass is a task's whole loss function. So a task may call a model any
number of times, or call one of its parts. lockstep.py runs the passes.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from trainer.core.containers import map_tensors
from trainer.core.distributed import copy_from_main, shared_timeout
from trainer.core.errors import ALREADY_SHARDED, UNSHARDED_USE, UsageError
from trainer.core.progress import heartbeat
from trainer.core.shards import is_sharded, own_part
from trainer.launch.lifetime import local_ranks
from trainer.libraries.fsdp_internals import find_incompatibility, hide_sharding
from trainer.libraries.torch_internals import gradient_hooks, is_view
from trainer.models.ema import copy_model
from trainer.models.meta_device import fill_in_turn, is_on_meta, like, slots_of
from trainer.parallel.fsdp.hooks import GRADIENT_HOOKS
from trainer.parallel.fsdp.lockstep import Lockstep
from trainer.settings.config import TrainerSettings


class ShardedModels:
    def __init__(
        self,
        accelerator: Accelerator,
        settings: TrainerSettings,
        models: Mapping[str, nn.Module],
        blocks: Sequence[nn.Module],
        seeds: Mapping[str, int],
        unset: Mapping[str, set[str]],
    ) -> None:
        """Every rank must make it. `seeds` and `unset` are for `fill_in_turn`, by the models' names."""
        self._accelerator = accelerator
        self.mesh = _create_mesh(accelerator, settings.shard_group)
        self._names = {
            layer: path for name, model in models.items() for path, layer in model.named_modules(prefix=name)
        }
        self.lockstep = Lockstep(self._names)
        shared_timeout.extend_to(self.mesh.get_all_groups())
        if cause := find_incompatibility(self._fully_shard, accelerator.device):
            raise UsageError(
                f"--shard does not work with torch {torch.__version__}, whose FSDP2 has changed: {cause}. Install a "
                "newer accel-trainer or an older torch, or remove --shard."
            )

        self.copy_for_ema = None
        members = list(models.values())
        if settings.model_ema:
            self.copy_for_ema, copied_blocks = _empty_copy(members[0], blocks)
            members.append(self.copy_for_ema)
            for block in copied_blocks:
                self._shard(block)
        for name, model in models.items():
            for part in fill_in_turn(model, blocks, seeds[name], unset[name]) if is_on_meta(model) else ():
                if part is not model:
                    self._shard(part)
        for block in (block for block in blocks if not isinstance(block, FSDPModule)):
            self._shard(block)
        self._shard(_Root(members))
        self.block_count = len(blocks)
        self.description = _describe(models, blocks)
        for model in members:
            for layer in model.modules():
                hide_sharding(layer)
            model.forward = self.lockstep.callable_anywhere(model.forward)
            model.register_state_dict_post_hook(_refuse_pickling)
        self.lockstep.start()

    def _shard(self, unit: nn.Module) -> None:
        """Give the unit's weights rank 0's values on the device, and keep this rank's rows."""
        device = self._accelerator.device
        slots = [slot for slot in slots_of(unit) if not is_sharded(slot.get())]
        if any(any(gradient_hooks(slot.get())) for slot in slots):
            raise UsageError(GRADIENT_HOOKS)
        moved: dict[Tensor, Tensor] = {}
        for slot in slots:
            if (old := slot.get()) not in moved:
                moved[old] = like(old, torch.zeros_like(old, device=device) if old.is_meta else old.detach().to(device))
                if not old.is_meta and old.layout == torch.strided:
                    copy_from_main(self._accelerator, [moved[old].detach()])
            slot.set(moved[old])
        parameters = [each for each in moved.values() if isinstance(each, nn.Parameter)]
        for parameter in parameters:
            parameter.data = parameter.data.contiguous()
        _check_shardable(self._names.get(unit, "the model"), unit, parameters)
        before = [slot.get() for slot in slots]
        unit.register_forward_hook(_without_views)
        sharded = self._fully_shard(unit)
        for slot, old in zip(slots, before, strict=True):
            if is_sharded(new := slot.get()):
                vars(new).update(vars(old))
                _refuse_gradients(new)
        for old, new in moved.items():  # A task that has kept one of these gets an error, and the memory is freed.
            if isinstance(old, nn.Parameter) and not old.is_meta and old.ndim:
                old.data = new.data = old.data.new_empty(0)
        self.lockstep.watch(sharded)
        heartbeat()

    def _fully_shard(self, unit: nn.Module) -> FSDPModule:
        scalars = {each for each in unit.parameters() if not each.ndim}
        sharded = fully_shard(unit, mesh=self.mesh, ignored_params=scalars)
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
        return sharded


class _Root(nn.Module):
    def __init__(self, models: list[nn.Module]) -> None:
        super().__init__()
        self.models = nn.ModuleList(models)

    def forward(self, compute: Callable[[], Any]) -> Any:
        return compute()


def _create_mesh(accelerator: Accelerator, group: int | str | None) -> DeviceMesh:
    ranks = accelerator.num_processes
    size = local_ranks() if group == "node" else int(group or ranks)
    if size < 2 or ranks % size:
        raise UsageError(f"--shard-group comes to {size} rank(s), but must be at least 2 and divide the {ranks} ranks.")
    if size == ranks:
        return init_device_mesh(accelerator.device.type, (ranks,))
    return init_device_mesh(accelerator.device.type, (ranks // size, size), mesh_dim_names=("replicate", "shard"))


def _describe(models: Mapping[str, nn.Module], blocks: Sequence[nn.Module]) -> str:
    weights = [weight for model in models.values() for weight in model.parameters()]
    inside = {weight for block in blocks for weight in block.parameters()}
    outside = sum(each.numel() for each in weights if each not in inside)
    held = sum(own_part(each).numel() for each in weights)
    return f"{len(blocks)} blocks, and {outside:,} parameters outside them; rank 0 keeps {held:,}"


def _empty_copy(model: nn.Module, blocks: Sequence[nn.Module]) -> tuple[nn.Module, list[nn.Module]]:
    """A copy with no memory for its weights, which are in at least float32; and its blocks."""
    memo: dict[int, Any] = {}
    for weight in model.parameters():
        dtype = torch.promote_types(weight.dtype, torch.float32) if weight.is_floating_point() else weight.dtype
        memo[id(weight)] = nn.Parameter(torch.empty(weight.shape, dtype=dtype, device="meta"), requires_grad=False)
    copied = copy_model(model, memo)
    return copied, [memo[id(block)] for block in blocks if id(block) in memo]


def _check_shardable(name: str, unit: nn.Module, parameters: list[nn.Parameter]) -> None:
    if any(getattr(layer, "sparse", False) is True for layer in unit.modules()) or any(
        map(torch.is_complex, parameters)
    ):
        raise UsageError(f"--shard cannot take sparse gradients or complex weights, and {name} has some.")
    if len(dtypes := {each.dtype for each in parameters if each.requires_grad and each.ndim}) > 1:
        raise UsageError(
            f"--shard needs one dtype for the trainable weights of a block, and {name} has "
            f"{' and '.join(sorted(map(str, dtypes)))}. Keep the weights in float32, and use --precision bf16."
        )


def _without_views(module: nn.Module, inputs: Any, outputs: Any) -> Any:
    """A view that is then changed in place, as by ReLU(inplace=True), would lose the hook that starts its backward."""
    return map_tensors(lambda each: each.clone() if each.requires_grad and is_view(each) else each, outputs)


def _refuse_gradients(parameter: Tensor) -> None:
    """FSDP2 gives a shard its gradient itself. One from autograd would lack the other ranks' micro-batches."""

    def refuse(gradient: Tensor) -> None:
        raise UsageError(UNSHARDED_USE)

    if parameter.is_floating_point():
        learns = parameter.requires_grad
        parameter.requires_grad_().register_hook(refuse)
        parameter.requires_grad_(learns)


def _refuse_pickling(module: nn.Module, state: dict[str, Any], *_: Any) -> None:
    """`torch.save` of a state dict would write one rank's rows, and say nothing."""

    def refuse(protocol: int) -> None:
        raise UsageError(ALREADY_SHARDED)

    for tensor in state.values():
        if is_sharded(tensor) and not isinstance(tensor, nn.Parameter):
            tensor.__reduce_ex__ = refuse
