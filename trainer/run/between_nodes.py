"""Moving files between rank 0's disk, where the run is, and the nodes that do not share that disk."""

import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from accelerate import Accelerator

from trainer.core.distributed import barrier, gather_objects, on_main
from trainer.core.errors import UsageError
from trainer.core.files import writing
from trainer.core.ownership import TEMPORARY, Record, discard, temporary_folder
from trainer.core.progress import heartbeat
from trainer.run.manifest import MANIFEST, files_of, read_info, verify

_PIECE_BYTES = 32 << 20


def pieces_of(files: Iterable[Path]) -> Iterator[tuple[str, bytes]]:
    for file in files:
        with file.open("rb") as content:
            while piece := content.read(_PIECE_BYTES):
                yield file.name, piece


def append_piece(folder: Path, name: str, piece: bytes) -> None:
    with (folder / name).open("ab") as file:
        file.write(piece)


def copy_to_every_node(accelerator: Accelerator, file: Path, folder: Path) -> None:
    """Give each node a file of rank 0's in its own `folder`, unless it has one of that name."""
    is_lacking = accelerator.is_local_main_process and not (folder / file.name).exists()
    if any(gather_objects(accelerator, is_lacking)):
        content = on_main(accelerator, file.read_bytes)
        if is_lacking:
            with writing(folder):
                folder.mkdir(parents=True, exist_ok=True)
                with Record(folder).replacing(file.name) as draft:
                    draft.write_bytes(content)
        barrier(accelerator)


def ranks_without(accelerator: Accelerator, folder: Path) -> list[int]:
    """The ranks that do not see what rank 0 writes in the folder."""

    def mark() -> Path:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            (marker := folder / f".shared.{uuid.uuid4().hex}{TEMPORARY}").touch()
        return marker

    marker = on_main(accelerator, mark)
    seen = gather_objects(accelerator, marker.exists())
    on_main(accelerator, lambda: discard(marker))
    return [rank for rank, sees in enumerate(seen) if not sees]


@contextmanager
def readable_everywhere(
    accelerator: Accelerator, checkpoint: Path, names: Sequence[str], scratch: Path
) -> Iterator[Path]:
    """Verify the named objects on rank 0, and give each rank a folder from which it can read them.

    That is the checkpoint itself, or on a node that lacks it a temporary copy under `scratch`.
    """
    info = on_main(accelerator, lambda: verify(checkpoint, names))
    files = [checkpoint / name for name in (MANIFEST, *files_of(info, names))]
    has_it = False
    with suppress(UsageError):
        has_it = read_info(checkpoint)["checksum"] == info["checksum"] and all(file.exists() for file in files)
    node = accelerator.process_index - accelerator.local_process_index
    lacking = gather_objects(accelerator, None if has_it else node)
    if all(each is None for each in lacking):
        yield checkpoint
        return
    with ExitStack() as stack:
        copy = None
        if not has_it and lacking.index(node) == accelerator.process_index:
            with writing(scratch):
                scratch.mkdir(parents=True, exist_ok=True)
                copy = stack.enter_context(temporary_folder(scratch))
        pieces = pieces_of(files)
        while piece := on_main(accelerator, lambda: next(pieces, None)):
            heartbeat()
            if copy:
                with writing(copy):
                    append_piece(copy, *piece)
        copies = gather_objects(accelerator, copy)
        yield checkpoint if has_it else Path(copies[lacking.index(node)] or "")
        barrier(accelerator)  # The node's other ranks may still be reading.
