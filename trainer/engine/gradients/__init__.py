"""How gradients are summed over micro-batches and ranks. Nothing outside this package knows which way is in use."""

from typing import Any

from trainer.engine.gradients.ddp import DDPReducer
from trainer.engine.gradients.local import GradientReducer, ReducerSetup
from trainer.engine.gradients.tree import TreeReducer

__all__ = ["GradientReducer", "ReducerSetup", "create_reducer"]


def create_reducer(setup: ReducerSetup, bitwise: bool, sharded_models: Any = None) -> GradientReducer:
    if sharded_models:
        from trainer.engine.gradients.sharded import ShardedReducer  # FSDP2 takes a while to import.

        return ShardedReducer(setup, sharded_models)
    if bitwise:
        return TreeReducer(setup)
    return DDPReducer(setup) if setup.layout.ranks > 1 else GradientReducer(setup)
