"""Beginning a run from another's checkpoint: it gets a copy of that run up to there, and resumes it."""

import argparse
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer.checkpoint.manifest import MANIFEST, DamagedError, read_info, verify, write_info
from trainer.checkpoint.store import listed, newest_info, step_name
from trainer.errors import UsageError
from trainer.files import check_room, local_path, new_folder
from trainer.reporting.history import EVALUATION, METRICS, TIMINGS, list_media
from trainer.run.saved import own_settings, read_progress


def _read_parent_info(checkpoint: Path) -> dict[str, Any]:
    if not (checkpoint / MANIFEST).exists():
        choices = ", ".join(map(str, listed(checkpoint / "checkpoints")))
        advice = f"Give one of {choices}." if choices else "Give one as RUN/checkpoints/step-N."
        raise UsageError(f"--fork is {checkpoint}, which is not a checkpoint. {advice}")
    info = read_info(checkpoint)
    if "exported" in info:
        raise UsageError(f"{checkpoint} is an export, which holds weights alone. Give it as --initial-checkpoint.")
    return info


def read_parent(checkpoint: Path) -> dict[str, Any]:
    """Its state.json as the fork's copy will have it, once its files have been verified."""
    info = _read_parent_info(checkpoint)
    verify(checkpoint)
    best = read_progress(info).best
    for phase, record in list(best.items()):
        try:
            if record["step"] != info["step"]:
                verify(checkpoint.with_name(step_name(record["step"])))
        except DamagedError:  # It was pruned when the parent did better.
            del best[phase]
    return info | {"parent": {"checkpoint": str(checkpoint), "step": info["step"], "checksum": info["checksum"]}}


def copy_parent(checkpoint: Path, info: dict[str, Any], folder: Path) -> None:
    """The checkpoints come last, and all at once: until then, the next start forks again."""
    run = checkpoint.parent.parent
    for name in METRICS, TIMINGS:
        with suppress(FileNotFoundError):  # A checkpoint may have been handed over alone.
            shutil.copyfile(run / name, folder / name)
    for file in list_media(run / "media"):  # `copytree` would also copy modes, which some mounts refuse.
        (folder / "media" / file.name).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file.path, folder / "media" / file.name / file.path.name)
    steps = {record["step"] for record in info["progress"]["best"].values()}
    sources = {step: checkpoint.with_name(step_name(step)) for step in steps} | {info["step"]: checkpoint}
    with new_folder(folder / "checkpoints") as draft:
        if not draft:
            raise UsageError(f"{folder / 'checkpoints'} is not empty. Give the fork another --output.")
        check_room(draft, sum(file.stat().st_size for source in sources.values() for file in source.iterdir()))
        for step, source in sources.items():
            (draft / step_name(step)).mkdir()
            for name in MANIFEST, *read_info(source)["files"], *(file.name for file in source.glob(EVALUATION)):
                shutil.copyfile(source / name, draft / step_name(step) / name)
        write_info(draft / step_name(info["step"]), info)


def is_fork_of(stored: dict[str, Any], checkpoint: Path) -> bool:
    """Either run may have moved since."""
    parent = stored.get("parent") or {}
    if (checkpoint / MANIFEST).exists():
        return (
            parent.get("checkpoint") == str(checkpoint) or parent.get("checksum") == read_info(checkpoint)["checksum"]
        )
    return Path(parent.get("checkpoint", "")).name == checkpoint.name


def inherit(recipe: dict[str, Any], flags: Sequence[str]) -> tuple[dict[str, Any], str | None]:
    """The recipe, or for a fork that was given none, its parent's settings; and then also the parent's task."""
    early = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in "--fork", "--output", "--model":
        early.add_argument(name, nargs="?")
    given = early.parse_known_args(flags)[0]
    if not given.fork or recipe.keys() - {"task"}:
        return recipe, None
    # Once the fork has checkpoints of its own, it must resume though its parent is gone.
    info = newest_info(Path(given.output, "checkpoints").expanduser()) if given.output else {}
    info = info or _read_parent_info(local_path(given.fork, "--fork").resolve())
    return own_settings(info, has_model=given.model is not None) | {"time_limit": None} | recipe, info["task"]
