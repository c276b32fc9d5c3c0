"""A task's models, from when they are built or loaded, with their EMA and their evaluator."""

from contextlib import nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from trainer.core.errors import check_names
from trainer.core.narrow_weights import widen_weights
from trainer.core.stateful import stateful_objects
from trainer.evaluation.evaluator import Evaluator
from trainer.models.buffers import Buffers, share_state
from trainer.models.ema import Ema
from trainer.models.meta_device import is_on_meta
from trainer.models.preparing import apply_settings, explaining_large_models, group_sync_batchnorm
from trainer.parallel.fsdp.placement import Placement
from trainer.step.evaluation_point import EvaluationPoint

if TYPE_CHECKING:
    from trainer.fit.runtime import Runtime


class Models:
    def __init__(self, runtime: "Runtime", by_name: dict[str, nn.Module]) -> None:
        task = runtime.task
        self.by_name = by_name
        """Unwrapped, and on the device."""
        self.placement = Placement(task.accelerator, task.config, runtime.given)
        if not runtime.parallel.splits_weights and any(map(is_on_meta, by_name.values())):
            self.placement.fill(by_name, task.blocks_to_shard, runtime.was_loaded)
        self.evaluator = Evaluator(
            runtime.parallel, runtime.precision, by_name.values(), task.meters, runtime.carries, task.fixed_shapes
        )
        self.ema: Ema | None = None
        self.evaluation_point = EvaluationPoint(())
        self.are_shared = False

    @property
    def first(self) -> nn.Module:
        return next(iter(self.by_name.values()))

    @cached_property
    def buffers(self) -> Buffers:
        return Buffers(self.by_name.values())

    @property
    def named_ema(self) -> dict[str, Any]:
        return {f"{next(iter(self.by_name))}_ema": self.ema} if self.ema else {}

    @property
    def with_ema(self) -> dict[str, Any]:
        return self.by_name | self.named_ema

    def share(self, runtime: "Runtime") -> None:
        """Every rank must call it."""
        task = runtime.task
        runtime.parallel.place(
            lambda: self.placement.shard(self.by_name, task.blocks_to_shard, runtime.was_loaded), task.log
        )
        for model in self.by_name.values():
            share_state(task.accelerator, model)
        if task.config.sync_bn_group:
            group_sync_batchnorm(task.accelerator, self.by_name.values(), task.config.sync_bn_group)
        self.are_shared = True

    def forget_training(self) -> None:
        """Before another `fit`."""
        self.ema, self.evaluation_point, self.are_shared = None, EvaluationPoint(()), False


def build_models(runtime: "Runtime") -> dict[str, nn.Module]:
    task, config = runtime.task, runtime.task.config
    with runtime.seeded("models"):
        if (built := runtime.built_models) is None:
            with explaining_large_models(), torch.device("meta") if config.init_on_meta else nullcontext():
                built = task.build_models()
            check_names("build_models", built, nn.Module)
            task.prepare_models(built)
        models = apply_settings(built, task.accelerator, config, runtime.parallel.splits_weights)
    for name, model in models.items():
        if widen_weights(model, runtime.precision.is_mixed):
            task.log.info(f"The 16-bit weights of {name!r} are cast to float32, which keeps small updates.")
    for _, item in stateful_objects(task.state, "self.state"):
        if isinstance(item, nn.Module) and task.dtype == torch.float64:
            item.double()
    return models
