"""Resuming: whether a checkpoint belongs to this run, what has changed, and where the run continues.

A run's identity is its task, settings, data, layers and number of micro-batches.
"""

import dataclasses
import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from trainer.core.distributed import on_main
from trainer.core.errors import AnotherRunError, UsageError, flag
from trainer.core.files import is_url, to_json
from trainer.core.layout import Layout, check_micro_batch_count, count_micro_batches
from trainer.core.progress import Phase, Progress
from trainer.run.checkpoints import step_folders
from trainer.run.program import first_difference, other_layers, replaced_layers
from trainer.settings.base import FOR_LENGTH, FOR_OPTIMIZER, FOR_SCHEDULE, default_of, setting_types, settings_with
from trainer.settings.config import (
    BatchSettings,
    CacheSettings,
    FaultSettings,
    OptimizerSettings,
    RunSettings,
    StartSettings,
    TrainerSettings,
)

DEFAULT_TASK = "trainer:ImageClassifier"
SEEN_IMAGES = "seen images"
"""A long fact about the data, which lists the images of this run and of those that it comes from."""


@dataclasses.dataclass
class Changes:
    """How this start differs from the stored run."""

    before_and_now: dict[str, list[Any]] = dataclasses.field(default_factory=dict)
    """Old and new values, under the name that the user sees, such as --lr. provenance.jsonl stores them this way."""
    without_values: dict[str, str] = dataclasses.field(default_factory=dict)
    """For what has no value to show, such as a dataset, the words that say how it differs."""
    affect_scores: bool = False
    """Whether earlier scores can no longer be compared with later ones."""
    obstacle: str | None = None
    """If a change may itself give a step another loss, why the program cannot be verified."""
    unless_verified: dict[str, list[Any]] = dataclasses.field(default_factory=dict)
    """What may be only another spelling of the same program."""

    def __bool__(self) -> bool:
        return bool(self.before_and_now or self.without_values)

    def __str__(self) -> str:
        changes = self.before_and_now.items()
        described = [f"{name} was {before!s:.80} and is now {now!s:.80}" for name, (before, now) in changes]
        return "; ".join([*described, *(f"{name} {how}" for name, how in self.without_values.items())])

    def add_to_program(self, before_and_now: Mapping[str, list[Any]]) -> None:
        self.before_and_now |= before_and_now
        self.affect_scores |= bool(before_and_now)


@dataclasses.dataclass(frozen=True)
class StartingPoint:
    checkpoint: Path | None
    """None for a new run. For a new fork, the parent's checkpoint."""
    stored: dict[str, Any]
    """That checkpoint's state.json."""
    layout: Layout
    identity: dict[str, Any]
    changes: Changes

    @property
    def step(self) -> int:
        return self.stored.get("step", 0)

    @property
    def is_forking(self) -> bool:
        """Until a fork saves, its newest checkpoint is the parent's, with the parent's settings."""
        return bool(self.identity["settings"]["fork"]) and self.stored["parent"]["step"] == self.step

    @property
    def settings_as_used(self) -> dict[str, Any]:
        """For people to read. A task's own optimizer gives its values, and its own scheduler leaves no `sched`."""
        settings = self.identity["settings"] | self.identity.get("used", {})
        return {name: value for name, value in settings.items() if name != "sched" or value}

    def describe(self, folder: str) -> str:
        if self.is_forking:
            return f"{folder}, forked from {self.identity['settings']['fork']}"
        return f"{folder}, resumed at step {self.step}" if self.checkpoint else folder

    def check(self, config: TrainerSettings, folder: str) -> None:
        """Refuse to continue from another run's checkpoint, unless the user has accepted the changes."""
        if self.changes and not (config.accept_changes or self.is_forking):
            raise AnotherRunError(f"{folder} holds another run: {self.changes}.", self._remedies(folder))
        for name in settings_with(type(config), "new_run_only"):
            if flag(name) in self.changes.before_and_now and getattr(config, name):
                raise UsageError(
                    f"{flag(name)} is for a new run, and this one goes on from a checkpoint's weights. Remove it."
                )
        if self.stored:
            _check_hold_out_of_shards(self.stored["data"], self.identity["data"])
        _check_layout(self.layout, config, resumed=bool(self.checkpoint) and not self.is_forking)

    def _remedies(self, folder: str) -> str:
        cause = ""
        if any(name.endswith(" set") for name in self.changes.without_values):
            cause = "If the data is drawn or split at random, it needs a seed. "
        elif any(" in step " in name for name in self.changes.before_and_now):
            cause = "The model, the loss or a transform has changed, or has state that no checkpoint holds. "
        restart = "" if is_url(folder) else "--restart to move it aside and begin anew, "
        return (
            f"{cause}Undo the change to resume it. Or give --accept-changes to go on from its checkpoint, {restart}or "
            "a new folder as --output, where --fork starts from this run."
        )

    def replan(
        self, progress: Progress, phase: Phase, config: TrainerSettings, steps_per_epoch: int, is_last_phase: bool
    ) -> None:
        """Adjust the progress of a resumed run to the phase length that the current settings give."""
        if self.changes:  # An evaluation would score the new settings, and the checkpoint holds the old ones.
            progress.evaluation_due = False
        length = phase.length(config, steps_per_epoch)
        progress.replan_phase(length, steps_per_epoch, phase.is_counted_in_epochs(config))
        if self.changes.affect_scores:
            progress.best.pop(phase.name, None)
            progress.evaluations_since_best = 0
        if progress.phase_ended and is_last_phase and not progress.evaluation_due:
            limit = "--patience" if progress.out_of_patience else "--epochs or --steps"
            raise UsageError(f"The run ends at step {progress.step}, where it is. Raise {limit}.")


def micro_batches_of_run(ranks: int, config: TrainerSettings, stored: Mapping[str, Any]) -> int:
    """A run keeps its number of micro-batches on any number of ranks, unless the batch is cut in another way."""
    is_same_batch = stored and config.batch_size == stored["settings"]["batch_size"]
    if is_same_batch and not config.micro_batch_limit and config.grad_accum_steps in (None, stored["grad_accum_steps"]):
        return stored["micro_batches"]
    return count_micro_batches(config.batch_size, config.micro_batch_limit, config.grad_accum_steps, ranks)


def sampled_batches_in_step(
    ranks: int, config: TrainerSettings, stored: Mapping[str, Any], size: int, has_batch_size: bool
) -> int:
    """For a DataLoader or a batch sampler, whose batches of up to `size` samples are the micro-batches."""
    accumulation = config.grad_accum_steps
    keeps_count = bool(stored) and accumulation in (None, stored["grad_accum_steps"])
    count = stored["micro_batches"] if keeps_count else ranks * (accumulation or 1)
    fact = f"The training loader's batches of {size} are the micro-batches"
    if config.micro_batch_size not in (None, size):
        raise UsageError(f"{fact}, but --micro-batch-size is {config.micro_batch_size}. Unset it.")
    if has_batch_size:
        if config.batch_size % size or (accumulation and config.batch_size != count * size):
            raise UsageError(
                f"{fact}, and {count} of them make a step of {count * size} samples, but --batch-size is "
                f"{config.batch_size}. Unset it, or give a multiple of {size} and no --grad-accum-steps."
            )
        count = config.batch_size // size
    if count < ranks:
        raise UsageError(
            f"{fact}, and a step has {count} of them, too few for {ranks} ranks. Launch at most {count}, or give "
            f"--batch-size {ranks * size}" + (" with --accept-changes." if stored else ".")
        )
    return count


def identify(
    task: str,
    config: TrainerSettings,
    data: Mapping[str, Any],
    model_names: list[str],
    layout: Layout,
    stored: Mapping[str, Any],
    parts: Mapping[str, Mapping[str, Any]],
) -> dict[str, Any]:
    """The run's identity, as each checkpoint's state.json records it. Of the `parts`, empty ones are left out."""
    count = layout.micro_batches
    largest = layout.largest(config.batch_size)
    settings = config.as_dict()
    del settings["output"]
    del settings["restart"]
    settings["accept_changes"] = False  # Otherwise config.yaml would accept every later change too.
    if math.ceil(config.batch_size / largest) == count:  # config.yaml then gives the same run on any number of ranks.
        settings |= {"micro_batch_size": largest, "grad_accum_steps": None}
    is_cut_as_stored = stored.get("micro_batches") == count
    is_same_training_set = bool(stored) and stored["data"].get("train fingerprint") == data.get("train fingerprint")
    return {
        "task": task,
        "settings": settings,
        "data": json.loads(to_json(data)),
        "micro_batches": count,
        "shards_as_in_1_1": is_same_training_set and reads_shards_as_in_1_1(stored),
        "grad_accum_steps": stored["grad_accum_steps"] if is_cut_as_stored else config.grad_accum_steps,
        "models": model_names,
        "parent": stored.get("parent"),
        **{name: json.loads(to_json(part)) for name, part in parts.items() if part},
    }


def reads_shards_as_in_1_1(identity: Mapping[str, Any]) -> bool:
    """A run that release 1.1 began keeps the order and the hold-out that it had, for as long as it keeps its data."""
    return identity.get("shards_as_in_1_1", True)


def _check_hold_out_of_shards(before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """A run keeps no list of the images in its shards, so only the very same hold-out is known to be unseen."""
    holds_out = "origin" in now and "val fingerprint" in now
    if holds_out and "in shards" in {*before, *now} and now["val fingerprint"] != before.get("val fingerprint"):
        raise AnotherRunError(
            f"The images that would be held out of {now['path']} are not those that the run has held out so far. "
            "With data in shards, it cannot be told whether they were trained on. Give the earlier data and "
            "--val-fraction, add a validation split of new images, or set --val-fraction 0."
        )


def find_changes(
    stored: Mapping[str, Any],
    identity: Mapping[str, Any],
    config: TrainerSettings,
    given: Mapping[str, Any],
    other_sets: Mapping[str, str],
) -> Changes:
    """Compare this start with the stored run.

    `given` holds the settings before unset ones were filled in, and `other_sets` says how the user's datasets differ.
    """
    if not stored:
        return Changes()
    may_change = settings_with(type(config), "may_change_on_resume")
    if config.patience and stored["settings"].get("patience"):  # --patience counts evaluations.
        may_change.pop("eval_every", None)
    if config.bitwise:  # Another memory layout takes other kernels.
        may_change.pop("channels_last", None)
    settings = changed_values(stored["settings"], identity["settings"])
    settings |= _changes_in_new_settings(stored["settings"], type(config), given)
    # config.yaml has the values of a task's own optimizer, and a run may be started again from that file.
    as_used = [name for name, value in stored.get("used", {}).items() if identity["settings"][name] == value]
    settings = {name: change for name, change in settings.items() if name not in (*may_change, *as_used)}
    data = changed_values(_compared_data(stored["data"]), _compared_data(identity["data"]))
    data |= _added_and_removed(stored["data"], identity["data"], r".* sampler")
    if any(name.endswith("fingerprint") for name in data):
        data = {name: change for name, change in data.items() if not name.endswith("file sizes")}
    given_before, given_now = stored.get("given", {}), identity.get("given", {})
    parts = changed_values(given_before, given_now)
    other_name = {"the loss_fn": parts.pop("loss_fn")} if "loss_fn" in parts else {}
    parts |= _added_and_removed(given_before, given_now, "loss_fn|optimizer")
    tasks = [each["task"].rpartition(":")[2] for each in (stored, identity)]
    by_label = {
        "the task": tasks,
        **{flag(name): change for name, change in settings.items()},
        **{f"the data's {name}": change for name, change in data.items()},
        **{f"the {name}": change for name, change in parts.items()},
        "the number of micro-batches": [stored["micro_batches"], identity["micro_batches"]],
        **changed_values(stored.get("arithmetic", {}), identity.get("arithmetic", {})),
    }
    changes = Changes({name: [before, now] for name, (before, now) in by_label.items() if before != now})
    changes.without_values = {f"the {name} set": how for name, how in other_sets.items()}
    changes.unless_verified = other_name

    versions = {name: value for name, value in identity["environment"].items() if name.startswith("the version")}
    if "layers" in stored and not first_difference(stored["environment"], versions):
        changes.add_to_program(replaced_layers(stored["layers"], identity["layers"]))
        changes.unless_verified |= other_layers(stored["layers"], identity["layers"])
    changes.affect_scores |= not settings.keys().isdisjoint(settings_with(type(config), "changes_scores"))
    changes.affect_scores |= any(not name.startswith("train") for name in (*data, *other_sets))
    changes.affect_scores |= any(name.startswith("loss_fn") for name in parts)
    if data or other_sets:
        changes.obstacle = "the data has changed"
    for name in sorted(settings.keys() - _settings_after_the_loss(type(config)))[:1]:
        changes.obstacle = f"{flag(name)} has changed"
    return changes


def _settings_after_the_loss(config: type) -> set[str]:
    """Those that decide how long a run is, and what is done with a gradient or a score."""
    roles = [role["unread_if"] for role in (FOR_LENGTH, FOR_OPTIMIZER, FOR_SCHEDULE)]
    names = {name for name, role in settings_with(config, "unread_if").items() if role in roles}
    names |= {"clip_grad", "skip_steps", "model_ema", "model_ema_decay"}
    return names | {"patience", "eval_metric", "lower_is_better"}


def settings_that_may_change_a_loss(config: TrainerSettings) -> list[str]:
    """Of those that may change on resuming, the ones that choose kernels, and a task's own."""
    sections = RunSettings, BatchSettings, OptimizerSettings, StartSettings, FaultSettings, CacheSettings
    others = {name for section in sections for name in setting_types(section)} | {"device", "least_used_gpu"}
    others |= settings_with(type(config), "may_differ_between_nodes").keys()
    return [name for name in settings_with(type(config), "may_change_on_resume") if name not in others]


def _added_and_removed(before: Mapping[str, Any], now: Mapping[str, Any], pattern: str) -> dict[str, list[Any]]:
    """Among the names that every release has stored whenever the run had such a thing."""
    names = sorted(name for name in before.keys() ^ now.keys() if re.fullmatch(pattern, name))
    return {name: [before.get(name), now.get(name)] for name in names}


def changed_values(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The old and new value of each name that has changed. A name that only one side has is left out."""
    return {name: [before[name], value] for name, value in now.items() if before.get(name, value) != value}


def _changes_in_new_settings(stored: Mapping[str, Any], config: type, given: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Compare settings that were added to the Config after the run was stored with their defaults."""
    new = [field for field in dataclasses.fields(config) if field.name not in (*stored, "output")]
    defaults = {field.name: default_of(field) for field in new}
    if new:
        with suppress(UsageError, TypeError):  # `__post_init__` may derive a default from other settings.
            defaults = config(**{name: value for name, value in given.items() if name not in defaults}).as_dict()
    before = {
        field.name: None if defaults[field.name] is dataclasses.MISSING else defaults[field.name] for field in new
    }
    return changed_values(before, given)


def _compared_data(data: Mapping[str, Any]) -> dict[str, Any]:
    """The data may move, so it is compared by its content alone."""
    return {name: value for name, value in data.items() if name not in ("path", "origin", "in shards", SEEN_IMAGES)}


def data_facts(data: Mapping[str, Any]) -> dict[str, Any]:
    return {f"the data's {name}": value for name, value in _compared_data(data).items()}


def shared_settings(config: TrainerSettings) -> dict[str, Any]:
    """The settings that must be the same on every rank."""
    per_node = settings_with(type(config), "may_differ_between_nodes")
    return {flag(name): value for name, value in config.as_dict().items() if name not in per_node}


def check_number_of_ranks(accelerator: Accelerator, config: TrainerSettings, checkpoints: Path) -> None:
    """Refuse too many ranks before any data is indexed, as far as the settings alone can tell."""
    ranks = accelerator.num_processes
    resumed = on_main(accelerator, lambda: bool(step_folders(checkpoints)))
    if config.micro_batch_limit:
        _check_layout(Layout(micro_batches_of_run(ranks, config, {}), ranks, 0), config, resumed)
    elif not resumed and not config.fork:
        check_micro_batch_count(config.batch_size, ranks * (config.grad_accum_steps or 1), "A batch")


def _check_layout(layout: Layout, config: TrainerSettings, resumed: bool) -> None:
    count, ranks = layout.micro_batches, layout.ranks
    if ranks > count:
        raise UsageError(
            f"The batch of {config.batch_size} is cut into {count} micro-batch(es), too few for {ranks} ranks. "
            f"Launch at most {count}, or use a --micro-batch-size of at most {config.batch_size // ranks or 1}"
            + (", with --accept-changes." if resumed else ".")
        )
