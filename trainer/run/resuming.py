"""What makes a run the run that it is: its task, settings, data and micro-batches."""

import argparse
import dataclasses
import json
import math
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer.core.errors import UsageError, flag
from trainer.core.files import check_room, local_path, new_folder, to_json
from trainer.core.settings.base import default_of
from trainer.core.settings.config import FREE_ON_RESUME, TrainerSettings
from trainer.data.order import Layout, count_micro_batches
from trainer.reporting.history import EVALUATION, METRICS, TIMINGS, list_media
from trainer.run.checkpoints import listed, newest_info, step_name
from trainer.run.manifest import MANIFEST, DamagedError, read_info, verify, write_info
from trainer.run.saved import own_settings, read_progress

DEFAULT_TASK = "trainer:ImageClassifier"
_OWN_TO_A_NODE = ("output", "data", "stage", "workers", "initial_checkpoint")


def settle_micro_batches(config: TrainerSettings, stored: Mapping[str, Any], ranks: int) -> int:
    """A run keeps its number on any number of ranks, unless the batch is cut anew."""
    same_batch = stored and config.batch_size == stored["settings"]["batch_size"]
    if same_batch and not config.micro_batch_size and config.grad_accum_steps in (None, stored["grad_accum_steps"]):
        return stored["micro_batches"]
    return count_micro_batches(config.batch_size, config.micro_batch_size, config.grad_accum_steps, ranks)


def identify(
    task: str, config: TrainerSettings, data: Mapping[str, Any], layout: Layout, stored: Mapping[str, Any]
) -> dict[str, Any]:
    count, largest = layout.micro_batches, layout.largest(config.batch_size)
    # Were the acceptance stored, config.yaml would accept every later change too.
    settings = {name: value for name, value in config.as_dict().items() if name != "output"} | {"accept_changes": False}
    if math.ceil(config.batch_size / largest) == count:  # so config.yaml is this run on any number of ranks
        settings |= {"micro_batch_size": largest, "grad_accum_steps": None}
    accumulation = stored["grad_accum_steps"] if stored.get("micro_batches") == count else config.grad_accum_steps
    identity = {"task": task, "settings": settings, "data": json.loads(to_json(data))}
    return identity | {"micro_batches": count, "grad_accum_steps": accumulation}


def changes_between(stored: Mapping[str, Any], identity: Mapping[str, Any]) -> dict[str, list[Any]]:
    """What each fact that matters was, and is. A fact that only one of them has is left out."""

    def facts(of: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "the task": of["task"].rpartition(":")[2],
            **{flag(name): value for name, value in of["settings"].items() if name not in FREE_ON_RESUME},
            **({"--eval-every": of["settings"]["eval_every"]} if of["settings"].get("patience") else {}),
            **data_facts(of["data"]),
            "the number of micro-batches": of["micro_batches"],
        }

    before = facts(stored)
    return {name: [before[name], now] for name, now in facts(identity).items() if before.get(name, now) != now}


def changes_in_new_settings(stored: Mapping[str, Any], config: type, given: Mapping[str, Any]) -> dict[str, list[Any]]:
    """A setting that the Config has gained since the run was stored was, for that run, at its default."""
    fields = [field for field in dataclasses.fields(config) if field.name not in {*stored["settings"], *FREE_ON_RESUME}]
    defaults = {field.name: default_of(field) for field in fields}
    if fields:
        with suppress(UsageError, TypeError):  # `__post_init__` may derive a default from other settings.
            defaults = config(**{name: value for name, value in given.items() if name not in defaults}).as_dict()
    before = {
        field.name: None if defaults[field.name] is dataclasses.MISSING else defaults[field.name] for field in fields
    }
    return {flag(name): [default, given[name]] for name, default in before.items() if given[name] != default}


def refuse_new_start(changes: Mapping[str, list[Any]]) -> None:
    for name in "--pretrained", "--initial-checkpoint", "--initial-weights", "--initial-prefix":
        if name in changes and changes[name][1]:
            raise UsageError(f"{name} is for a new run, and this one goes on from a checkpoint's weights. Remove it.")


def in_words(changes: Mapping[str, list[Any]]) -> str:
    return "; ".join(f"{name} was {before!s:.60} and is now {now!s:.60}" for name, (before, now) in changes.items())


def data_facts(data: Mapping[str, Any]) -> dict[str, Any]:
    return {f"the data's {name}": value for name, value in data.items() if name not in ("path", "origin")}


def shared_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those that every rank must have been given alike. The data and the run are compared by their content."""
    return {flag(name): value for name, value in settings.items() if name not in _OWN_TO_A_NODE}


def check_layout(layout: Layout, config: TrainerSettings, resumed: bool) -> None:
    count, ranks = layout.micro_batches, layout.ranks
    if ranks > count:
        raise UsageError(
            f"The batch of {config.batch_size} is cut into {count} micro-batch(es), too few for {ranks} ranks. "
            f"Launch at most {count}, or use a --micro-batch-size of at most {config.batch_size // ranks or 1}"
            + (", with --accept-changes." if resumed else ".")
        )
    if count % ranks and config.sync_bn:
        raise UsageError(
            f"--sync-bn needs every rank to hold as many micro-batches, and {ranks} ranks do not divide {count}. "
            "Change --micro-batch-size or the number of ranks."
        )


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
