"""Summing gradients with FSDP2, which leaves each rank the rows that it keeps."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor.experimental import implicit_replication
from torch.overrides import TorchFunctionMode

from trainer.core.shards import is_sharded, own_part
from trainer.libraries.torch_internals import FUSED_OPTIMIZER_KERNELS
from trainer.parallel.fsdp.sharded_models import ShardedModels
from trainer.parallel.gradients.local import Forward, GradientReducer, ReducerSetup, TrainedSet, frozen


class ShardedReducer(GradientReducer[set[nn.Parameter]]):
    """A parameter with no dimension has no rows, so every rank keeps it whole."""

    can_be_unsynced = False

    def __init__(self, setup: ReducerSetup, models: ShardedModels) -> None:
        super().__init__(setup)
        self._lockstep = models.lockstep
        self._mesh = models.mesh
        self.padding = len(setup.layout.held_by(0)) - len(setup.layout.held)

    def backward(self, number: int, forward: Forward) -> None:
        trained = self._trained

        def run_backward(loss: Tensor) -> None:
            if loss.requires_grad:  # With `inputs=`, FSDP2's hooks would not run.
                with self._setup.around_backward(), frozen([each for each in trained.others if not is_sharded(each)]):
                    self._backward(loss)

        self._lockstep.run_training_pass(lambda: self._run_forward(forward), run_backward, trained.workspace)

    def finish(self) -> Tensor:
        scalars = [each for each in self._trained.parameters if not is_sharded(each)]
        used = self._lockstep.any_rank_has([each.grad is not None for each in scalars]) if scalars else []
        for scalar in (each for each, is_used in zip(scalars, used, strict=True) if is_used):
            scalar.grad = torch.zeros_like(scalar) if scalar.grad is None else scalar.grad
            dist.all_reduce(scalar.grad)
        statistics = self._own_statistics()
        dist.all_reduce(statistics)
        return statistics

    def own_parts(self, gradients: list[Tensor]) -> list[Tensor]:
        return list(map(own_part, gradients))

    def total_norm(self, gradients: list[Tensor], norm: Callable[[list[Tensor]], Tensor]) -> Tensor:
        mesh = self._mesh
        zero = self._setup.no_statistics[:1]
        squares = norm([zero, *(own_part(each) for each in gradients if is_sharded(each))]).square()
        dist.all_reduce(squares, group=mesh.get_group(mesh.ndim - 1))
        return (squares + norm([zero, *(each for each in gradients if not is_sharded(each))]).square()).sqrt()

    @contextmanager
    def stepping(self) -> Iterator[None]:
        # Implicit replication lets a kernel take shards and scalars together.
        with self._lockstep.whole_tensors.paused(), implicit_replication(), _FusedOnOwnRows():
            yield

    def _new_set(self, parameters: list[nn.Parameter]) -> TrainedSet[set[nn.Parameter]]:
        trained = super()._new_set(parameters)
        trained.workspace = set(trained.parameters)
        return trained


class _FusedOnOwnRows(TorchFunctionMode):
    """Gives the fused optimizers' kernels plain tensors. Sharded ones are slower, and fused SGD does not take them."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in FUSED_OPTIMIZER_KERNELS:
            args = [list(map(own_part, each)) if isinstance(each, list) else each for each in args]
        return function(*args, **kwargs or {})
