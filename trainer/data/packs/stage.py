"""Copying a pack to a node's own disk."""

import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path

from rich.filesize import decimal

from trainer.data.packs.format import MANIFEST, read_manifest
from trainer.errors import UsageError
from trainer.files import check_room, new_folder


def stage(pack: Path, disk: Path, say: Callable[[str], None]) -> Path:
    """The copy, which is made only if it is not there. Its name follows from the pack's content."""
    files = [pack / MANIFEST, *(pack / f"{split}.safetensors" for split in read_manifest(pack)["splits"])]
    copy = disk / f"pack-{hashlib.sha256(files[0].read_bytes()).hexdigest()[:16]}"
    size = sum(file.stat().st_size for file in files)
    try:
        with new_folder(copy) as draft:
            if draft:
                check_room(draft, size)
                say(f"Copying {pack} ({decimal(size)}) to {copy}.")
                for file in files:
                    shutil.copyfile(file, draft / file.name)
    except OSError as error:
        raise UsageError(f"--stage {disk} cannot take the pack: {error.strerror}.") from error
    return copy
