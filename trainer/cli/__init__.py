"""The `trainer` command. Nothing here imports torch, so the bare `--help` is instant."""

import argparse
import atexit
import gc
import importlib
import sys
from collections.abc import Sequence
from contextlib import suppress

from trainer.core.console import printable
from trainer.core.errors import TrainerError
from trainer.launch.lifetime import follow_launcher, is_main_rank

COMMANDS = {
    "train": "train a recipe, or resume its run",
    "eval": "score a run, a checkpoint or a timm model",
    "predict": "label image files",
    "export": "write a run's weights for use without this package",
    "average": "export the mean of several checkpoints' weights",
    "lr-find": "suggest a learning rate from a short test",
    "pack": "resize a dataset once, for fast reading",
    "bench": "time a recipe, and say what limits it",
    "check": "test that a task keeps the promises",
    "explain": "say which samples and which layer are to blame for a step",
    "diff": "say where two runs part, and why",
    "report": "write a run's HTML report, or compare several runs",
    "recipes": "list the shipped recipes, or print one",
}
_WITHOUT_TORCH = ("report", "recipes")


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(
        "trainer",
        description="Train PyTorch models exactly, on any number of ranks.",
        epilog="Each command has its own --help. For several ranks: accelerate launch -m trainer COMMAND ...",
    )
    choices = parser.add_subparsers(title="commands", metavar="COMMAND", required=True, dest="command")
    for name, purpose in COMMANDS.items():
        choices.add_parser(name, help=purpose)
    command = parser.parse_args(arguments[:1]).command

    follow_launcher()  # before the imports, which take seconds
    if command == "train" and {"-h", "--help"} & set(arguments):
        _show_help_of_classifier(arguments[1:])
    gc.disable()  # The imports create a million objects that all stay, which the collector would scan repeatedly.
    body = importlib.import_module(f"trainer.cli.{command.replace('-', '_')}").main
    gc.freeze()
    gc.enable()
    atexit.register(gc.unfreeze)  # Triton's extension would report the frozen objects as leaks, in 30 lines.
    if command not in _WITHOUT_TORCH:
        from trainer.launch.command import run_command

        run_command(lambda: body(arguments[1:]))
    elif is_main_rank():
        try:
            body(arguments[1:])
        except TrainerError as error:
            parser.exit(error.exit_status, printable(f"error: {error}\n"))


def _show_help_of_classifier(arguments: Sequence[str]) -> None:
    """Exit with the help of `trainer train` without importing timm, unless the arguments may name another task."""
    from trainer.settings.flags import parse_config, split_recipe
    from trainer.tasks.vision.settings import ClassifierSettings

    with suppress(TrainerError):  # The command itself reports it.
        recipe, flags = split_recipe(arguments)
        if "task" not in recipe and not any(flag.startswith("--fork") for flag in flags):
            parse_config(ClassifierSettings, recipe, flags, "trainer train")
