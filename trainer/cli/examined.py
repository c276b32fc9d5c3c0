"""What a tool's command line names: a recipe with its flags, or a script that is run up to its `fit`."""

import runpy
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from trainer.cli.arguments import resolve_task
from trainer.core.errors import UsageError
from trainer.fit import loop
from trainer.run.resuming import DEFAULT_TASK
from trainer.settings.base import values_to_rebuild
from trainer.settings.flags import Parser, combine, split_recipe
from trainer.tools.subjects import Instance, Recipe, Subject
from trainer.trainer import Trainer

T = TypeVar("T")
Tool = Callable[[Subject, dict[str, Any]], T]

_SCRIPTS = (
    " A script is run up to its fit(), with the arguments that are not among the options below, or follow --. With "
    "--fit-number N, it runs on to its Nth fit(), and the earlier ones train unless their runs have finished."
)


class _Examined(BaseException):
    """Ends a script. Its own `except Exception` must not catch it."""


def tool_parser(command: str, about: str, first: str = "[RECIPE]") -> Parser:
    parser = Parser(f"trainer {command}", f"{first}|SCRIPT.py [flags]", about + _SCRIPTS)
    parser.add_argument("--json", action="store_true", help="write only JSON to standard output")
    return parser


def names_script(arguments: Sequence[str]) -> bool:
    return bool(arguments) and arguments[0].endswith(".py")


def examine(
    parser: Parser, arguments: Sequence[str], tool: Tool[T], over_recipe: dict[str, Any] | None = None
) -> tuple[T, dict[str, Any]]:
    """The tool's result, and the flags that were given. Only the command's result goes to standard output."""
    if names_script(arguments):
        return examine_script(parser, arguments, tool)
    recipe, words = split_recipe(arguments)
    reference = recipe.get("task", DEFAULT_TASK)
    with redirect_stdout(sys.stderr):
        config = resolve_task(reference).Config
    own = vars(parser.parse_args([]))
    parser.add_settings(config)
    flags = parser.parse(words)
    given = {name: value for name, value in flags.items() if name not in own}
    subject = Recipe(reference, values_to_rebuild(combine(config, recipe | (over_recipe or {}), given)))
    with redirect_stdout(sys.stderr):
        return tool(subject, flags), flags


def examine_script(parser: Parser, arguments: Sequence[str], tool: Tool[T]) -> tuple[T, dict[str, Any]]:
    script, *words = arguments
    if not Path(script).is_file():
        raise UsageError(f"There is no file {script}.")
    end = words.index("--") if "--" in words else len(words)
    parser.add_argument("--fit-number", metavar="N", type=int, default=1, help="which of its calls of fit() to take")
    known, others = parser.parse_known_args(words[:end])
    results: list[T] = []
    numbers = count(1)

    def in_place_of_fit(task: Trainer) -> dict[str, Any]:
        if next(numbers) < known.fit_number:
            return fit(task)
        loop.fit = fit
        results.append(tool(Instance(task, parser.prog), vars(known)))
        raise _Examined

    fit, command_line = loop.fit, sys.argv
    loop.fit, sys.argv = in_place_of_fit, [script, *others, *words[end + 1 :]]
    sys.path.insert(0, str(Path(script).resolve().parent))
    try:
        with redirect_stdout(sys.stderr):
            runpy.run_path(script, run_name="__main__")
    except _Examined:
        return results[0], vars(known)
    except SystemExit as ending:
        if ending.code:
            raise
    finally:
        loop.fit, sys.argv = fit, command_line
    if calls := next(numbers) - 1:
        raise UsageError(f"--fit-number is {known.fit_number}, but {script} calls fit() only {calls} time(s).")
    raise UsageError(f"{script} ended without calling a Trainer's fit(). To name a task in it, write {script}:Class.")
