"""Runs a task in float64 with plain SGD, and keeps its start and its batches for a plain loop to repeat."""

import copy

import torch
from processes import on_ranks

from trainer.settings.flags import parse_config, split_recipe
from trainer.settings.references import resolve

LR = 0.05
PLAIN = f"--opt momentum --momentum 0 --weight-decay 0 --lr {LR} --sched constant --warmup-steps 0 --precision fp64"


def _record(recipe, flags, task):
    recipe, flags = split_recipe([recipe, *f"{PLAIN} --output run {flags}".split()])

    class Recording(resolve(task or recipe["task"])):
        def train_step(self, batches):
            if not steps:
                start.update({name: copy.deepcopy(model.state_dict()) for name, model in self.models.items()})
            steps.append(copy.deepcopy(batches))
            super().train_step(batches)

    start, steps = {}, []
    summary = Recording(parse_config(Recording.Config, recipe, flags, "test")).fit()
    return start, steps[: summary["step"]]  # The last checkpoint's witness is one more.


def record(recipe, flags, ranks=1, task=None):
    """Each model's first state, and for each step all its micro-batches, rank by rank. The run is in run/."""
    results = on_ranks(ranks, _record, str(recipe), flags, task)
    by_step = zip(*(steps for _, steps in results), strict=True)
    return results[0][0], [[batch for held in step for batch in held] for step in by_step]


def started(model, state):
    model.double().load_state_dict(state)
    return model


def descend(loss, parameters, lr=LR):
    parameters = list(parameters)
    for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters, allow_unused=True), strict=True):
        if gradient is not None:
            parameter.data -= lr * gradient
