"""`trainer pack`: resize a dataset once, for fast reading."""

from collections.abc import Sequence

from trainer.core.stores import absolute
from trainer.launch.lifetime import is_main_rank
from trainer.settings.base import setting_types
from trainer.settings.flags import Parser
from trainer.tasks.vision.packing import PackSettings, write_pack


def main(arguments: Sequence[str]) -> None:
    parser = Parser("trainer pack", "DATA DIR [flags]", "Resize every split once, and store it for fast reading.")
    parser.add_argument("data", metavar="DATA", help="anything that --data takes, except shards to stream")
    parser.add_argument("folder", metavar="DIR", help="a new or empty folder; with --shard-size, also a URL")
    parser.add_settings(PackSettings, setting_types(PackSettings).keys() - {"data"})
    settings = parser.parse(arguments)
    folder = absolute(settings.pop("folder"), "DIR")
    if is_main_rank():  # Packing starts worker processes of its own.
        write_pack(PackSettings(**settings), folder)
