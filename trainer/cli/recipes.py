"""`trainer recipes`: list the shipped recipes, or print one."""

import argparse
import shutil
import textwrap
from collections.abc import Sequence

from trainer.core.console import emit
from trainer.core.errors import UsageError, suggestion
from trainer.recipes import SHIPPED, describe


def main(arguments: Sequence[str]) -> None:
    about = "List the shipped recipes, or print one to edit: trainer recipes finetune > mine.yaml"
    parser = argparse.ArgumentParser("trainer recipes", description=about)
    parser.add_argument("name", metavar="NAME", nargs="?", help="the recipe to print")
    name = parser.parse_args(arguments).name
    if name in SHIPPED:
        emit(SHIPPED[name].read_text(encoding="utf-8"))
    elif name:
        raise UsageError(f"There is no recipe {name}.{suggestion(name, SHIPPED)} `trainer recipes` lists them.")
    else:
        width = min(100, shutil.get_terminal_size().columns)
        fill = textwrap.TextWrapper(width, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False).fill
        for name, (purpose, expected) in zip(SHIPPED, map(describe, SHIPPED.values()), strict=True):
            emit("\n".join([name, fill(purpose), fill(f"Expected: {expected}")]))
