"""`trainer export`: write a run's weights for use without this package."""

from collections.abc import Sequence

from trainer.cli.arguments import add_loading_flags
from trainer.core.errors import UsageError
from trainer.core.files import local_path
from trainer.core.settings.flags import Parser


def main(arguments: Sequence[str]) -> None:
    about = "Write a run's weights, class names and preprocessing, for use without this package."
    parser = Parser("trainer export", "RUN DIR [flags]", about)
    parser.add_argument("source", metavar="RUN", help="a run (its best checkpoint) or a checkpoint")
    parser.add_argument("folder", metavar="DIR", help="a new or empty folder")
    task = add_loading_flags(parser, arguments, {"model", "model_kwargs", "device"})
    settings = parser.parse(arguments)
    source, folder, _ = (settings.pop(name) for name in ("source", "folder", "task"))
    if not local_path(source, "RUN").exists():
        raise UsageError(f"There is no run at {source}.")
    task.load(source, **settings).export(folder)
