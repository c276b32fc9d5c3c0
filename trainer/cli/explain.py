"""`trainer explain`: go back to a step of a run, and say which samples and which layer are to blame for it."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from trainer.cli.arguments import resolve_task
from trainer.cli.examined import examine_script, names_script, tool_parser
from trainer.core.console import emit
from trainer.core.errors import UsageError
from trainer.core.files import to_json
from trainer.launch.lifetime import is_main_rank
from trainer.run.resuming import DEFAULT_TASK
from trainer.settings.base import values_to_rebuild
from trainer.settings.config import download_folder
from trainer.settings.flags import Parser, combine, split_recipe
from trainer.settings.references import is_reference
from trainer.tools.explain.page import as_report
from trainer.tools.explain.replay import explain
from trainer.tools.stored import StoredRun
from trainer.tools.subjects import Recipe, Subject

_ABOUT = (
    "Train from the checkpoint before a step up to that step, in a scratch folder, and rank its samples by blame. The "
    "run is not changed. For a script that names no output, give --run RUN."
)
_SETTINGS = {"data", "model", "device", "workers", "cache_dir"}


def main(arguments: Sequence[str]) -> None:
    parser = tool_parser("explain", _ABOUT, "RUN")
    parser.add_argument("--step", metavar="N", type=int, help="counted from 1 (default: the first incident)")
    parser.add_argument("--page", metavar="FILE.html", type=Path, help="for images (default: explain-step-N.html)")
    if names_script(arguments):
        parser.add_argument("--run", metavar="RUN", help="by default, the script's output")
        result, flags = examine_script(parser, arguments, _explain)
    else:
        result, flags = _explain_run(parser, arguments)
    if is_main_rank():
        emit(to_json(result, indent=2) if flags["json"] else as_report(result))


def _explain(subject: Subject, flags: dict[str, Any]) -> dict[str, Any]:
    def say(line: str) -> None:
        if is_main_rank():
            emit(line, as_error=True)

    return explain(subject, flags["run"], flags["step"], flags["page"], say)


def _explain_run(parser: Parser, arguments: Sequence[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    parser.add_argument("run", metavar="RUN", help="a run's folder or URL")
    parser.add_argument("--task", metavar="FILE.py:CLASS", help="the run's task, if it is your own subclass")
    parser.add_settings(resolve_task(DEFAULT_TASK).Config, _SETTINGS)
    flags = parser.parse(arguments)
    run = StoredRun(flags["run"], download_folder(flags))
    recipe, _ = split_recipe([str(run.folder / "config.yaml")])
    reference = flags["task"] or recipe.get("task", DEFAULT_TASK)
    is_shipped = reference.startswith("trainer:") and reference.partition(":")[2] not in (
        "Trainer",
        "TransformersTrainer",
    )
    if not (flags["task"] or is_shipped) or (reference == DEFAULT_TASK and not (recipe.get("data") or "data" in flags)):
        scripts = [word for word in run.last_fact("command") or () if word.endswith(".py")]
        task = "" if reference.startswith("trainer:") else f", or, if it builds all its parts, add --task {reference}"
        raise UsageError(
            "The run was trained by your own code, which is never run unless you name it. Run `trainer explain "
            f"{(scripts or ['SCRIPT.py'])[-1]}` with the script's arguments, or call explain() on its Trainer{task}."
        )
    if isinstance(model := recipe.get("model"), str) and is_reference(model) and "model" not in flags:
        raise UsageError(f"The run's model is your code, which is never imported automatically. Add --model {model}")
    with redirect_stdout(sys.stderr):
        config = resolve_task(reference).Config
        settings = values_to_rebuild(combine(config, recipe | {"device": "auto"}, {}))
        subject = Recipe(reference, settings | {name: flags[name] for name in _SETTINGS & flags.keys()})
        return _explain(subject, flags), flags
