"""A task's models under FSDP2. Each rank keeps its rows of every weight, and gathers a block's while the block runs.

All the models are under one root, whose forward pass is a task's whole loss function. So a task may call a model any
number of times, or call one of its parts.

Every gather and every sum of gradients is a collective. If ranks reached different ones, they would hang, or mix the
weights of two blocks. So before each, the ranks' hosts tell each other which it is, which does not wait for a GPU. In
training they must agree. Without gradients, each rank takes part in the others' gathers, and then goes on with its own.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from trainer.core.console import announcing_wait
from trainer.core.containers import map_tensors
from trainer.core.distributed import copy_from_main, shared_timeout
from trainer.core.errors import ALREADY_SHARDED, UNSHARDED_USE, UsageError
from trainer.core.launch.lifetime import local_ranks
from trainer.core.progress import heartbeat
from trainer.core.settings.config import TrainerSettings
from trainer.core.shards import cut_own_rows, is_sharded, own_part
from trainer.engine.ema import copy_model
from trainer.engine.sharding.filling import fill_in_turn, is_on_meta, like, slots_of
from trainer.engine.sharding.hooks import GRADIENT_HOOKS, WholeTensors

_WHOLE_TENSOR, _DONE, _END_OF_HOOK = -1, 2**30, 2**30 + 1
"""What a rank may vote for, beside the number of a block's gather or sum."""
_PASSES_COMPARED = 3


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
        self._votes = cast(dist.ProcessGroup, dist.new_group(backend="gloo"))
        shared_timeout.extend_to([*self.mesh.get_all_groups(), self._votes])
        self._units: list[Any] = []
        self._groups: list[Any] = []
        self._gathers: list[Callable[[], None]] = []
        self._names = {
            layer: path for name, model in models.items() for path, layer in model.named_modules(prefix=name)
        }
        self._mode: str | None = None
        self._trained: Collection[Tensor] = ()
        self._is_on_one_rank = False
        self._training_passes = 0
        self._versions: dict[Tensor, int] = {}
        self.whole_tensors = WholeTensors(self._before_gathering_tensor)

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
        for block in (block for block in blocks if block not in self._units):
            self._shard(block)
        self._root: Any = _Root(members)
        self._shard(self._root)
        self._widest = max(len(group.fsdp_params) for group in self._groups)
        self.block_count = len(blocks)
        self.description = _describe(models, blocks)
        for model in members:
            for layer in model.modules():  # Told of FSDP, `generate` would wait for ranks that have no batch left.
                vars(layer).pop("_is_fsdp_managed_module", None)
            model.forward = self._callable_anywhere(model.forward)
            model.register_state_dict_post_hook(_refuse_pickling)
        with torch.no_grad(), self._in_mode("forward"):  # The first pass tells FSDP2 which module is the root.
            self._root(lambda: None)

    def run_training_pass(
        self, forward: Callable[[], Tensor], backward: Callable[[Tensor], None], trained: Collection[Tensor]
    ) -> None:
        """One micro-batch on every rank. The sum of their gradients is added to those of the `trained` parameters."""
        self._trained = trained
        with self._in_mode("forward"):
            loss = self._root(forward)
            self._mode = "backward"
            backward(loss)
            self._agree(_DONE)
        self._training_passes += 1

    def as_hook(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """In the result, weights act as whole tensors, and a rank may call a model though the others do not."""

        @functools.wraps(method)
        def hook(*args: Any, **kwargs: Any) -> Any:
            if self._mode:
                return method(*args, **kwargs)
            with self.whole_tensors.active():
                result = method(*args, **kwargs)
            with self.whole_tensors.paused():
                self._take_part_until(_END_OF_HOOK)
            return result

        return hook

    @contextmanager
    def inference(self) -> Iterator[None]:
        """Every rank must enter it. Inside, each may call the models as often as it likes, with no gradients."""
        if self._is_on_one_rank:
            raise UsageError(
                "With --shard, a model cannot be called in compute_metrics, which runs only on rank 0. Call it in "
                "eval_step, or on every rank in end_evaluation."
            )
        if self._mode:
            yield
            return
        with torch.no_grad(), self._in_mode("inference"):
            with announcing_wait("With --shard, every rank must call the model, and this one is waiting for the rest."):
                self._root.unshard()
            try:
                yield
            finally:
                self._reshard(self._units[:-1])
                self._take_part_until(_DONE)

    @contextmanager
    def on_one_rank(self) -> Iterator[None]:
        """For a task's code that the other ranks do not run, where calling a model would wait for them for ever."""
        self._is_on_one_rank = True
        try:
            with self.whole_tensors.active():
                yield
        finally:
            self._is_on_one_rank = False

    def any_rank_has(self, flags: list[bool]) -> list[bool]:
        votes = torch.tensor(flags, dtype=torch.uint8, device="cpu")
        dist.all_reduce(votes, dist.ReduceOp.MAX, self._votes)
        return votes.bool().tolist()

    # ---- Sharding ----

    def _shard(self, unit: nn.Module) -> None:
        """Give the unit's weights rank 0's values on the device, and keep this rank's rows."""
        device = self._accelerator.device
        slots = [slot for slot in slots_of(unit) if not is_sharded(slot.get())]
        if any(slot.get()._backward_hooks or slot.get()._post_accumulate_grad_hooks for slot in slots):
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
        sharded: Any = fully_shard(unit, mesh=self.mesh, ignored_params={each for each in parameters if not each.ndim})
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
        for slot, old in zip(slots, before, strict=True):
            if is_sharded(new := slot.get()):
                vars(new).update(vars(old))
                _refuse_gradients(new)
        for old, new in moved.items():  # A task that has kept one of these gets an error, and the memory is freed.
            if isinstance(old, nn.Parameter) and not old.is_meta and old.ndim:
                old.data = new.data = old.data.new_empty(0)
        self._units.append(sharded)
        if (group := sharded._get_fsdp_state()._fsdp_param_group) is not None:
            self._watch(group)
        heartbeat()

    def _callable_anywhere(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward)
        def call(*args: Any, **kwargs: Any) -> Any:
            with self.inference():
                return forward(*args, **kwargs)

        return call

    # ---- Keeping the ranks in step ----

    def _watch(self, group: Any) -> None:
        """FSDP2 has no hook before its collectives, so some methods of its group of parameters are wrapped."""
        number = len(self._groups)
        unshard, pre_backward, post_backward = group.unshard, group.pre_backward, group.post_backward
        reshard = group.reshard

        def before_gathering(*args: Any, **kwargs: Any) -> None:
            if not group.is_unsharded and group._all_gather_result is None:
                if self._mode == "inference":
                    self._take_part_until(number)
                elif self._mode:
                    self._agree(number)
                else:
                    raise UsageError(UNSHARDED_USE)
            unshard(*args, **kwargs)

        def before_backward(*args: Any) -> None:
            if self._mode != "backward":
                raise UsageError(
                    "With --shard, a loss cannot run a backward pass of its own, as a gradient penalty does with "
                    "torch.autograd.grad. Train that task without --shard."
                )
            pre_backward(*args)

        def before_summing(*args: Any) -> None:
            self._align_gradients(number, group.fsdp_params)
            post_backward(*args)

        def before_freeing() -> None:
            if group.is_unsharded and self._mode in ("forward", "backward"):
                self._check_unchanged(group.fsdp_params)
            reshard()

        def gather_for_others() -> None:
            unshard()
            group.wait_for_unshard()
            group.reshard()

        group.unshard, group.pre_backward, group.post_backward = before_gathering, before_backward, before_summing
        group.reshard = before_freeing
        self._groups.append(group)
        self._gathers.append(gather_for_others)

    @torch.no_grad()
    def _check_unchanged(self, parameters: list[Any]) -> None:
        """A change to a gathered weight is lost when it is freed.

        A change through `.data` leaves the version as it is. Finding one waits for the device, so that is done
        in the first passes only.
        """
        for parameter in parameters:
            gathered = parameter._unsharded_param
            has_changed = self._versions.setdefault(gathered, gathered._version) != gathered._version
            if self._training_passes < _PASSES_COMPARED:
                own = cut_own_rows(gathered, self.mesh)
                has_changed |= not torch.allclose(own, own_part(parameter.sharded_param), 0, 0, equal_nan=True)
            if has_changed:
                place = parameter._module_info
                raise UsageError(
                    f"With --shard, a forward pass cannot change a weight in place, and one has changed "
                    f"{self._names.get(place.module, 'the EMA')}.{place.param_name}. Change it in after_step, or make "
                    "it a buffer."
                )

    def _before_gathering_tensor(self) -> None:
        if self._is_on_one_rank:
            raise UsageError(
                "With --shard, a whole weight cannot be read in compute_metrics, which runs only on rank 0. Read it "
                "on every rank in end_evaluation."
            )
        self._vote(_WHOLE_TENSOR)

    def _align_gradients(self, number: int, parameters: list[Any]) -> None:
        """FSDP2 sums the gradients that exist, so all ranks need the same ones. One that no rank has stays None."""
        gathered = [getattr(each, "_unsharded_param", None) for each in parameters]
        for parameter, each in zip(parameters, gathered, strict=True):
            if each is not None and parameter.sharded_param not in self._trained:
                each.grad = None
        wanted = self._agree(
            len(self._groups) + number, [each is not None and each.grad is not None for each in gathered]
        )
        for each, is_wanted in zip(gathered, wanted, strict=False):
            if is_wanted and each is not None and each.grad is None:
                each.grad = torch.zeros(each.shape, dtype=each.dtype, device=each.device)

    def _agree(self, collective: int, flags: Sequence[bool] = ()) -> list[int]:
        """Make sure that all ranks are at the same collective. Returns which of the flags any rank has raised."""
        highest, negated_lowest, *raised = self._vote(collective, flags)
        if highest != -negated_lowest:
            modules = self._groups[-negated_lowest % len(self._groups)].modules
            name = self._names.get(modules[0], "a block")
            raise UsageError(
                f"With --shard, every micro-batch must run the same blocks, and {name} was run or used on some ranks "
                "only, as with LayerDrop or a choice among experts. Override blocks_to_shard to name modules that "
                "always run, with such choices inside them."
            )
        return raised

    def _take_part_until(self, own: int) -> None:
        """Gather the blocks that other ranks ask for, lowest first, until it is the turn of this rank's."""
        while (lowest := -self._vote(own)[1]) != own:
            if lowest < len(self._gathers):
                self._gathers[lowest]()
            heartbeat()

    def _vote(self, collective: int, flags: Sequence[bool] = ()) -> list[int]:
        values = [collective, -collective, *flags, *[0] * (self._widest - len(flags))]
        votes = torch.tensor(values, dtype=torch.int32, device="cpu")
        dist.all_reduce(votes, dist.ReduceOp.MAX, self._votes)
        if -votes[1] == _WHOLE_TENSOR != votes[0]:
            raise UsageError(
                "With --shard, every rank must take part in reading a whole weight or gradient, as for its norm, and a "
                "hook has read one on some ranks only. Compute the value on every rank, and then use it on rank 0."
            )
        return votes.tolist()

    @contextmanager
    def _in_mode(self, mode: str) -> Iterator[None]:
        with self.whole_tensors.paused():
            self._mode = mode
            try:
                yield
            finally:
                self._mode = None
                self._reshard(self._units)
                # FSDP2 prefetches for a backward pass by the forward passes so far, which differ between ranks.
                for group in self._groups:
                    group.comm_ctx.post_forward_order.clear()
                    group._post_forward_indices.clear()

    def _reshard(self, units: list[Any]) -> None:
        for unit in units:
            unit.reshard()


class _Root(nn.Module):
    def __init__(self, models: list[nn.Module]) -> None:
        super().__init__()
        self.models = nn.ModuleList(models)

    def forward(self, compute: Callable[[], Any]) -> Any:
        return compute()


def _create_mesh(accelerator: Accelerator, group: int | str | None) -> Any:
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
    return map_tensors(lambda each: each.clone() if each.requires_grad and each._base is not None else each, outputs)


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
