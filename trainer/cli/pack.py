"""`trainer pack`: resize a dataset once, for fast reading."""

from collections.abc import Sequence

from trainer.core.files import local_path
from trainer.core.launch.lifetime import is_main_rank
from trainer.core.settings.base import setting_types
from trainer.core.settings.flags import Parser
from trainer.tasks.vision.packing import PackSettings, write_pack


def main(arguments: Sequence[str]) -> None:
    parser = Parser("trainer pack", "DATA DIR [flags]", "Resize every split once, and store it for fast reading.")
    parser.add_argument("data", metavar="DATA", help="anything that --data takes")
    parser.add_argument("folder", metavar="DIR", help="a new or empty folder")
    parser.add_settings(PackSettings, setting_types(PackSettings).keys() - {"data"})
    settings = parser.parse(arguments)
    folder = local_path(settings.pop("folder"), "DIR").resolve()
    if is_main_rank():  # Packing starts worker processes of its own.
        write_pack(PackSettings(**settings), folder)
