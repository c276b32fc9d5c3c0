"""The surroundings of the hooks that run between steps, in which a task may call its models for a long time."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from trainer.core.progress import heartbeat
from trainer.evaluation.evaluator import eval_mode
from trainer.fit.runtime import Runtime
from trainer.launch import watchdog
from trainer.libraries.torch_internals import default_store, recording_mode_changes


@contextmanager
def between_steps(runtime: Runtime, *hooks: str) -> Iterator[None]:
    """If the user has written one of the hooks, a model that is being called on any rank is progress for all."""
    with ExitStack() as stack:
        if any(map(runtime.is_users, hooks)):
            stack.enter_context(register_module_forward_pre_hook(_note_call))
            if runtime.accelerator.num_processes > 1:
                stack.enter_context(watchdog.sharing_progress(default_store()))
                stack.enter_context(runtime.allowing_long_wait())
        yield


def _note_call(*_: object) -> None:
    if not torch.compiler.is_compiling():
        heartbeat()


@contextmanager
def as_in_evaluation(runtime: Runtime) -> Iterator[None]:
    """For `end_evaluation`: eval mode and the run's autocast. Gradients stay on.

    Afterwards the models have their modes again, but a part on which the hook has called `train` or `eval` keeps that.
    """
    models = list(runtime.models.by_name.values())
    with eval_mode(models), runtime.precision.autocast(), recording_mode_changes() as changes:
        yield
    for layer, is_training in changes:
        if not any(layer is model for model in models):
            layer.train(is_training)
