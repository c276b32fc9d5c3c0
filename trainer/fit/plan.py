"""What a session decides before its first step: where the run starts, how a batch is cut, and each phase's batches."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from accelerate import Accelerator

from trainer.core.distributed import gather_objects, on_main
from trainer.core.errors import UsageError
from trainer.core.files import is_url, to_json
from trainer.core.layout import Layout
from trainer.core.progress import Phase, Progress, check_phases
from trainer.core.seeding import derive_seed
from trainer.core.stores import absolute
from trainer.data.checks import differences_of_data, fingerprints_of_data, fingerprints_of_orders
from trainer.data.loader import Loader, Loaders
from trainer.data.order import OrderSettings
from trainer.data.sources.contiguous import Contiguous
from trainer.data.streams import Streams
from trainer.fit.runtime import Runtime, runtime_of
from trainer.fit.scoring import fingerprints_of_functions
from trainer.run import resuming
from trainer.run.folder import RunFolder
from trainer.run.program import describe_environment, describe_layers, first_difference
from trainer.settings.references import reference_to

QUICK_STEPS = 2
"""With --quick, the steps of each phase, and the batches of each evaluation."""


class DataFacts(NamedTuple):
    described: dict[str, Any]
    """By the task, and by the sources."""
    fingerprints: dict[str, dict[str, Any]]
    """Of the user's own datasets."""


class Plan:
    def __init__(
        self, runtime: Runtime, place: str, data: DataFacts, checkpoint: Path | None, stored: dict[str, Any]
    ) -> None:
        """Fill in the settings that are still unset, and refuse a checkpoint whose run had other settings or data."""
        task = self._task = runtime.task
        config = task.config
        self._training_sets = runtime.data.training
        self.data = data
        with runtime.unread.paused():
            self.layout = runtime.parallel.layout(self._count_micro_batches(runtime, stored))
            with runtime.seeded("optimizers"):
                given = runtime.given.describe(task.model)
            self._fill_in_settings(runtime.given_settings, given, stored)
            parts = {"arithmetic": runtime.parallel.arithmetic(), "given": given, "frozen": runtime.stored_models.bases}
            environment, layers = describe_environment(task.device), describe_layers(task.models, is_new_run=not stored)
            name, models = reference_to(type(task)), list(task.models)
            identity = resuming.identify(name, config, data.described, models, self.layout, stored, parts)
            identity |= {"fingerprints": data.fingerprints, "environment": environment, "layers": layers}
            other_sets = _other_sets(stored, identity) if "fingerprints" in stored else {}
            for name in (stored.get("fingerprints", {}).keys() & data.fingerprints.keys()) - other_sets.keys():
                now, known = data.fingerprints[name], set(stored["fingerprints"][name]["held"])
                now["held"] = [each for each in now["held"] if each in known]  # What is new may be a cache.
            changes = resuming.find_changes(stored, identity, config, runtime.given_settings, other_sets)
            changes = on_main(task.accelerator, lambda: changes)  # Another node may have other versions.
            self.start = resuming.StartingPoint(checkpoint, stored, self.layout, identity, changes)
            self.start.check(config, place)
        # The rows of a batch that only pads a step would count in the other ranks' loss.
        self._may_pad = not task.gathers
        self._may_pad = self._may_pad and not self._has_dropped_last_batches(stored)

    @classmethod
    def choose(cls, runtime: Runtime, run: RunFolder, test_set: Loader | None) -> Self:
        task, sets = runtime.task, runtime.data
        phases = task.phases()
        check_phases(phases, sets.training)
        _refuse_unusable_data(runtime, phases, test_set)
        scored = sets.evaluation | ({"test": test_set} if test_set else {})
        with runtime.allowing_long_wait():
            fingerprints = fingerprints_of_data(sets.training | scored, task.models.values())
            fingerprints |= fingerprints_of_functions(runtime, scored)
        data = DataFacts(task.describe_data() | fingerprints_of_orders(sets.training, sets.evaluation), fingerprints)
        with runtime.allowing_long_wait(is_url(task.config.fork)):
            checkpoint, stored = run.find_checkpoint(data.described)
        _refuse_ranks_with_other_data(task.accelerator, fingerprints)
        if test_set:  # Another one is scored, and makes no other run.
            known = fingerprints.pop("test", {}) | test_set.source.fingerprints("test", is_trained_on=False)
            digest = hashlib.sha256(to_json([known, len(test_set.indices)]).encode()).hexdigest()[:16]
            run.test_fingerprint = on_main(task.accelerator, lambda: digest if known else None)
        plan = cls(runtime, run.place, data, checkpoint, stored)
        if task.progress.step and not checkpoint:
            raise UsageError(
                f"This Trainer has taken {task.progress.step} steps that no checkpoint holds. Make a new one."
            )
        for phase in phases:
            plan.streams_of(phase)  # A set that is too small is refused now, and not when its phase comes.
        return plan

    def streams_of(self, phase: Phase, layout: Layout | None = None) -> Streams:
        loaders, settings = self.reading_of(phase, layout)
        streams = Streams(loaders, settings)
        if not streams.has_epochs:
            name, first = next(iter(loaders.items()))
            reason = f"{name} is {'drawn by a function' if first.source.is_drawn else 'an iterable without a length'}"
            self._task.config.refuse_epochs(reason, has_steps=settings.steps is not None)
        return streams

    def reading_of(self, phase: Phase, layout: Layout | None = None) -> tuple[Loaders, OrderSettings]:
        config = self._task.config
        loaders = {name: self._training_sets[name] for name in phase.streams or self._training_sets}
        seed = derive_seed(config.seed, "phase", (self._task.phases()[0] if config.overfit else phase).name)
        steps = None if phase.is_counted_in_epochs(config) else phase.length(config, 0)
        return loaders, OrderSettings(
            config.batch_size,
            layout or self.layout,
            seed,
            steps=steps,
            fixed_steps=config.overfit,
            may_pad=self._may_pad,
            as_in_1_1=resuming.reads_shards_as_in_1_1(self.start.identity),
            warn=self._task.log.warning,
        )

    def length_and_epoch_of(self, phase: Phase) -> tuple[int, int]:
        """Both in steps."""
        config, epoch = self._task.config, self.streams_of(phase).steps_per_epoch
        length = phase.length(config, epoch)
        return (min(epoch, QUICK_STEPS),) * 2 if config.quick else (length, epoch)

    def adjust_to_changes(self, progress: Progress) -> None:
        """After a fork or --accept-changes, the current phase may have another length."""
        task = self._task
        task.phase.length(task.config, 1)  # The settings that give the length are in use, also on resuming.
        if (self.start.changes or self.start.is_forking) and not runtime_of(task).is_under_examination:
            epoch = self.length_and_epoch_of(task.phase)[1]
            self.start.replan(progress, task.phase, task.config, epoch, task.phase == task.phases()[-1])

    def _count_micro_batches(self, runtime: Runtime, stored: Mapping[str, Any]) -> int:
        """A run keeps its stored number of micro-batches, which is why it can go on with another number of ranks."""
        config, ranks = self._task.config, self._task.accelerator.num_processes
        size = next(iter(self._training_sets.values())).sampled_batch_size
        if size is None:
            return resuming.micro_batches_of_run(ranks, config, stored)
        count = resuming.sampled_batches_in_step(ranks, config, stored, size, runtime.has_batch_size)
        config.batch_size = count * size
        return count

    def _fill_in_settings(
        self, given_settings: Mapping[str, Any], given_parts: Mapping[str, Any], stored: Mapping[str, Any]
    ) -> None:
        """The run is stored, and compared on resuming, by the result.

        The constructor has filled in the precision and the learning rate, and the task what it chose while it built
        its models and loaders.
        """
        config = self._task.config
        config.scheduler_interval = config.scheduler_interval or "step"
        if config.tf32 is None and stored:  # A run keeps what it has had, which up to release 1.1 was True.
            config.tf32 = stored["settings"].get("tf32")
        config.channels_last = bool(config.channels_last)
        config.workers = config.workers or next(iter(self._training_sets.values())).workers
        if "optimizer" in given_parts and given_settings["lr"] is None:  # --min-lr and --warmup-lr refer to it.
            config.lr = max(given_parts["optimizer's lr"])
        # The size decides where a contiguous set's stretches begin, so there the ranks must not decide it.
        is_whole = any(isinstance(loader.source, Contiguous) for loader in self._task.loaders.values())
        size = config.batch_size if is_whole else self.layout.largest(config.batch_size)
        config.validation_batch_size = config.validation_batch_size or size
        config.fork = config.fork and absolute(config.fork, "--fork")

    def _has_dropped_last_batches(self, stored: Mapping[str, Any]) -> bool:
        """Release 1.1 dropped them for a task whose code named `gather`. Such a run has one step less in an epoch."""
        if not stored or self.start.changes:
            return False
        progress = stored["progress"]
        phase = next((each for each in self._task.phases() if each.name == progress["phase_names"][-1]), None)
        return bool(phase and self.streams_of(phase).steps_per_epoch == progress["steps_per_epoch"] + 1)


def _other_sets(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    has_same_arithmetic = not first_difference(before["environment"], now["environment"])
    return differences_of_data(before["fingerprints"], now["fingerprints"], has_same_arithmetic)


def _refuse_ranks_with_other_data(accelerator: Accelerator, fingerprints: dict[str, Any]) -> None:
    if accelerator.num_processes > 1:
        own = {"fingerprints": fingerprints, "environment": describe_environment(accelerator.device)}
        first, *others = gather_objects(accelerator, own)
        for rank, theirs in enumerate(others, 1):
            for name, difference in _other_sets(first, theirs).items():
                raise UsageError(
                    f"Rank {rank} disagrees with rank 0: its {name} set {difference}. Every rank needs the whole of "
                    "the same data, which the Trainer shares out. Data that is drawn or split at random needs a seed."
                )


def _refuse_unusable_data(runtime: Runtime, phases: list[Phase], test_set: Loader | None) -> None:
    task = runtime.task
    loaders = [*task.loaders.values(), *filter(None, [test_set])]
    runtime.given.check([loader.collate_fn for loader in loaders], len(phases))
    if test_set and "test" in task.loaders:
        raise UsageError("test_data= was given, but the data has a test set of its own. Give only one of them.")
    for name, loader in runtime.data.training.items():
        readers = [phase for phase in phases if name in (phase.streams or [name])]
        is_read_again = len(readers) > 1 or task.config.micro_batch_size == "auto"
        if is_read_again and loader.source.is_one_shot:
            raise UsageError(
                f"{name} is an iterator, which can be read only once, so it cannot serve several phases or "
                "--micro-batch-size auto. Give an object with __iter__."
            )
