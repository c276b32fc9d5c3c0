"""A fork copies another run, its parent, up to a checkpoint, and then resumes that copy."""

import argparse
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainer.core.errors import UsageError
from trainer.core.files import EVALUATION, METRICS, STEPS, TIMINGS, check_disk_space, is_url
from trainer.core.ownership import new_folder
from trainer.core.run_files import run_files
from trainer.core.stores import absolute
from trainer.run.checkpoints import newest_intact, step_name
from trainer.run.manifest import MANIFEST, DamagedError, best_steps, own_files, read_info, verify, write_info
from trainer.run.remote.downloads import download_for_fork, newest_info_at
from trainer.run.saved import read_progress, stored_settings


def _parent_checkpoint(fork: Path) -> Path:
    """The checkpoint that --fork names, or the newest intact one of the run that it names."""
    checkpoint = fork if (fork / MANIFEST).exists() else newest_intact(fork / "checkpoints")[0]
    if not checkpoint:
        raise UsageError(f"--fork is {fork}, which is not a checkpoint, or a run that has saved one.")
    return checkpoint


def _check_parent(info: dict[str, Any], fork: str) -> dict[str, Any]:
    if not info:
        raise UsageError(f"--fork is {fork}, which is not a checkpoint, or a run that has saved one.")
    if "exported" in info:
        raise UsageError(f"{fork} is an export, which holds only weights. Give it as --initial-checkpoint.")
    return info


def find_parent(fork: str, cache: Path) -> tuple[Path, dict[str, Any]]:
    """The parent's verified checkpoint on this disk, and its state.json as the fork's copy will have it."""
    checkpoint = download_for_fork(fork, cache) if is_url(fork) else _parent_checkpoint(Path(fork))
    info = _check_parent(read_info(checkpoint), fork)
    verify(checkpoint)
    best = read_progress(info).best
    for phase, record in list(best.items()):
        try:
            if record["step"] != info["step"]:
                verify(checkpoint.with_name(step_name(record["step"])))
        except DamagedError:  # That checkpoint was pruned when the parent found a better one.
            del best[phase]
    origin = str(checkpoint)
    if is_url(fork):
        origin = fork if fork.endswith(f"/{checkpoint.name}") else f"{fork}/checkpoints/{checkpoint.name}"
    return checkpoint, info | {"parent": {"checkpoint": origin, "step": info["step"], "checksum": info["checksum"]}}


def copy_parent(checkpoint: Path, info: dict[str, Any], folder: Path) -> None:
    """Copy the parent's logs, then its checkpoints in one rename. Until that rename, a new start forks again."""
    run = checkpoint.parent.parent
    files = run_files(folder)
    logs = [run / name for name in (METRICS, TIMINGS, STEPS) if (run / name).exists()]  # They may be missing.
    for file in *logs, *run.glob("media/**/step-*.*"):
        with files.replacing(file.relative_to(run).as_posix()) as copy:
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)  # `copy` would also copy the mode, which some mounts refuse.
    sources = {step: checkpoint.with_name(step_name(step)) for step in best_steps(info)} | {info["step"]: checkpoint}
    with new_folder(folder / "checkpoints") as draft:
        if not draft:
            raise UsageError(f"{folder / 'checkpoints'} is not empty. Give the fork another --output.")
        check_disk_space(draft, sum(file.stat().st_size for source in sources.values() for file in source.iterdir()))
        for step, source in sources.items():
            (draft / step_name(step)).mkdir()
            for name in own_files(read_info(source)):
                if name != EVALUATION or (source / name).exists():
                    shutil.copyfile(source / name, draft / step_name(step) / name)
        write_info(draft / step_name(info["step"]), info)


def is_fork_of(stored: dict[str, Any], fork: Path) -> bool:
    """Whether the stored run was forked from this checkpoint or run. Either may have been moved since.

    A URL is compared by its name alone, so that a fork resumes without its parent's store.
    """
    parent = stored.get("parent") or {}
    origin = Path(parent.get("checkpoint", ""))
    if fork in (origin, origin.parent.parent):
        return bool(parent)
    for checkpoint in fork, fork / "checkpoints" / origin.name:
        if (checkpoint / MANIFEST).exists():
            return parent.get("checksum") == read_info(checkpoint)["checksum"]
    return bool(parent) and fork.name in (origin.name, origin.parent.parent.name)


def inherit_from_fork(recipe: dict[str, Any], flags: Sequence[str]) -> tuple[dict[str, Any], str | None]:
    """For a fork with no recipe, return its parent's settings and task. Otherwise return the recipe and None."""
    early_parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in "--fork", "--output", "--model":
        early_parser.add_argument(name, nargs="?")
    given = early_parser.parse_known_args(flags)[0]
    if not given.fork or recipe.keys() - {"task"}:
        return recipe, None
    # Once the fork has checkpoints of its own, it must resume even if its parent is gone.
    info = newest_info_at(given.output, "--output") if given.output else {}
    if not info:
        fork = absolute(given.fork, "--fork")
        info = _check_parent(newest_info_at(fork if is_url(fork) else _parent_checkpoint(Path(fork)), "--fork"), fork)
    return stored_settings(info, has_model=given.model is not None) | {"time_limit": None} | recipe, info["task"]
