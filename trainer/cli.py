"""The `trainer` command. Nothing here imports torch, so the bare `--help` is instant."""

import argparse
import sys
from collections.abc import Sequence

from trainer.lifetime import follow_launcher

COMMANDS = {
    "train": "train a recipe, or resume its run",
    "eval": "score a run, a checkpoint or a timm model",
    "export": "write a run's weights for use without this package",
    "pack": "resize a dataset once, for fast reading",
    "check": "test that a task keeps the promises",
}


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
    from trainer import commands
    from trainer.launch import run_command

    bodies = {
        "train": commands.train,
        "eval": commands.evaluate,
        "export": commands.export,
        "pack": commands.pack,
        "check": commands.check,
    }
    run_command(lambda: bodies[command](arguments[1:]))
