"""Removing what a run wrote, from its folder or from its store. Everything else there stays."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from trainer.core.ownership import RECORD, TEMPORARY, OwnFiles, discard_drafts
from trainer.core.run_files import JOB, SUMMARY, run_entries, run_files, stored_record
from trainer.core.stores import RemoteFolder, in_parallel
from trainer.run.checkpoints import remove_checkpoint, set_aside, step_folders
from trainer.run.manifest import MANIFEST, DamagedError, own_files, parse_info

UNFINISHED = f".{MANIFEST}{TEMPORARY}"
"""A copy of state.json, which lists a checkpoint's files in a store while they are being uploaded or removed."""


def remove_run(folder: Path) -> None:
    files = run_files(folder)
    for checkpoints in folder / "checkpoints", folder / "diverged":
        for checkpoint in step_folders(checkpoints):
            remove_checkpoint(checkpoint)
            if os.path.lexists(checkpoint):
                set_aside(checkpoint, "kept")
        discard_drafts(checkpoints)
        OwnFiles(checkpoints).remove_all()
    discard_drafts(folder)
    files.remove(sorted(files.names, key=_place_in_removal))
    OwnFiles(folder, [RECORD, ".lock"]).remove_all()


def remove_stored_run(store: RemoteFolder) -> None:
    names = run_entries(store)
    for checkpoint in stored_checkpoints(names, "checkpoints/", "diverged/"):
        remove_stored_checkpoint(store, checkpoint)
    for name in sorted(set(stored_record(store, names)) - {JOB}, key=_place_in_removal):
        store.remove(name)
    store.remove(RECORD)
    store.remove(JOB)


def _place_in_removal(name: str) -> int:
    """If the removal is cut short, the last two show what kind of run the remaining files belong to."""
    return {"config.yaml": 1, SUMMARY: 2}.get(name, 0)


def remove_stored_checkpoint(store: RemoteFolder, checkpoint: str) -> None:
    """Also what a killed job left of an upload. Its state.json goes first, so that no part passes for the whole."""
    manifest = store.read(f"{checkpoint}/{UNFINISHED}") or store.read(f"{checkpoint}/{MANIFEST}")
    if manifest and (names := listed_in(manifest, checkpoint)) and not store.is_link(checkpoint):
        store.write(f"{checkpoint}/{UNFINISHED}", manifest)
        store.remove(names.pop())
        in_parallel(store.remove, names)
        store.remove(f"{checkpoint}/{UNFINISHED}")


def stored_checkpoints(names: Collection[str], *folders: str) -> set[str]:
    """Those in the folders that list their files, whether they are complete or not."""
    split = (name.rpartition("/") for name in names if name.startswith(folders) and "/step-" in name)
    return {folder for folder, _, file in split if file in (MANIFEST, UNFINISHED) and folder.count("/") == 1}


def listed_in(manifest: bytes, checkpoint: str) -> list[str]:
    """The names in the store of a checkpoint's own files, with state.json last. There are none if that is damaged."""
    with suppress(DamagedError):
        files = own_files(parse_info(manifest, Path(checkpoint)))
        return [f"{checkpoint}/{file}" for file in files if "/" not in file]
    return []
