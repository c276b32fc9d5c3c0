"""`trainer train`: train a recipe, or resume its run."""

from collections.abc import Sequence

from trainer.cli.arguments import resolve_task, shipped_task
from trainer.launch.command import tune_allocator
from trainer.run.forks import inherit_from_fork
from trainer.run.resuming import DEFAULT_TASK
from trainer.settings.flags import parse_config, split_recipe


def main(arguments: Sequence[str]) -> None:
    recipe, flags = split_recipe(arguments or ["digits"])
    recipe, parents_task = inherit_from_fork(recipe, flags)
    reference = recipe.get("task") or shipped_task(parents_task or DEFAULT_TASK, "Give it as the first argument:")
    task = resolve_task(reference)
    trainer = task(parse_config(task.Config, recipe, flags, "trainer train"))
    tune_allocator(trainer.device, trainer.config.memory_is_short)
    trainer.fit()
