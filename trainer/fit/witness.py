"""Knowing that a resumed program is the one that was saved, by running a step again.

The step that follows a checkpoint is its witness: what that step gave is added to the checkpoint, which costs nothing.
A run that is ending takes such a step and undoes it. A later start does the same, and compares.
"""

import copy
import json
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import chain, cycle, islice
from time import monotonic
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from trainer.core.checksums import checksum_of_sample
from trainer.core.distributed import gather_objects, on_main
from trainer.core.errors import flag
from trainer.core.files import to_json
from trainer.core.stateful import stateful_objects
from trainer.fit.stage import Stage, Step
from trainer.fit.undoing import Memory
from trainer.models.preparing import sync_batchnorm_layers
from trainer.run.program import Update, describe_optimizers, differences_of_steps, first_difference
from trainer.run.resuming import settings_that_may_change_a_loss
from trainer.run.saved import read_progress
from trainer.step.update import Gradient, Outcome

if TYPE_CHECKING:
    from trainer.fit.session import Session

# Where a step repeats bit for bit, a loss that was only written in another way may still round differently.
_ROUNDING = {"fp64": 1e-9, "other": 1e-5}
# Elsewhere kernels were chosen by timing them, or sums were made in another order. These are shares of at least 1.
TOLERANCES = {"fp64": 1e-9, "fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 5e-2}
_MOST_LOADS, _SECONDS_OF_LOADING = 64, 5


class _FirstGradient(BaseException):
    """Ends a trial before any optimizer has stepped. A task's own `except Exception` must not catch it."""


class Witness:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self._task = session.task
        self._checkpoint: int | None = None
        """The step of the newest checkpoint."""
        self._options: dict[str, float] = {}
        self.why_not_verified: str | None = None
        """Why it cannot be told whether a resumed program is the one that was saved."""

    # ---- Recording ----

    def watch_next_step(self) -> None:
        """Call it when the current step's checkpoint has been saved, or has been changed by its evaluation."""
        if not self._why_impossible():
            self._checkpoint = self._task.progress.step
            self._session.stage.watcher = self

    def before_updates(self, stage: Stage) -> None:
        self._options = describe_optimizers(stage.optimizers, stage.schedulers.by_name)

    def after_updates(self, outcomes: list[Outcome]) -> None:
        assert self._checkpoint is not None
        self._record(self._checkpoint, self._updates(outcomes))

    def take_a_last_step(self) -> None:
        """Call it when no step follows. If the phase has none left either, its last one is taken again."""
        progress = self._task.progress
        if self._checkpoint != progress.step or not all(map(_is_saved_whole, self._task.models.values())):
            return
        self._session.run.checkpoints.wait()
        number, load = progress.step - progress.phase_ended, None
        with suppress(Exception):  # A later start meets the error, and this run has done what was asked of it.
            load = self._load(number, progress.phase_length, has_changes=False)
        updates = None
        if all(gather_objects(self._task.accelerator, load is not None)):
            assert load
            with self._keeping_layers(), self._undoing(is_whole=True), suppress(Exception):
                updates = self._take(number, load, is_whole=True)
        if updates is not None:
            self._record(number, updates)

    def _record(self, number: int, updates: list[Update]) -> None:
        assert self._checkpoint is not None
        witness = {"step": number + 1, "updates": [update._asdict() for update in updates], "options": self._options}
        witness |= {"ranks": self._task.accelerator.num_processes, "conditions": self._conditions()}
        self._session.run.save_witness(self._checkpoint, witness)

    def _conditions(self) -> dict[str, Any]:
        """All but the program that decides the bits of a loss."""
        task, plan = self._task, self._session.plan
        settings = {
            name: plan.start.identity["settings"][name] for name in settings_that_may_change_a_loss(task.config)
        }
        conditions = {flag(name): value for name, value in settings.items()} | plan.start.identity["environment"]
        conditions["the number of micro-batches"] = plan.layout.micro_batches
        if task.device.type == "cpu":
            conditions["the number of threads"] = torch.get_num_threads()
        if sync_batchnorm_layers(task.models.values()):
            conditions["the number of ranks"] = plan.layout.ranks
        return conditions

    def _updates(self, outcomes: list[Outcome]) -> list[Update]:
        stage = self._session.stage
        updates = []
        for outcome in outcomes:
            pairs = [(float(loss.value), float(loss.weight)) for loss in outcome.losses]
            own = dict(zip(reversed(stage.step.held), pairs, strict=True))
            of_all = sorted(pair for theirs in gather_objects(self._task.accelerator, own) for pair in theirs.items())
            losses, weights = ([pair[place] for _, pair in of_all] for place in (0, 1))
            updates.append(Update(losses, weights, float(outcome.grad_norm)))
        return [Update(*each) for each in json.loads(to_json(updates))]

    # ---- Comparing ----

    def verify(self) -> None:
        """Call it when the checkpoint has been loaded. It refuses another run's, unless the changes are accepted."""
        session, config = self._session, self._task.config
        start = session.plan.start
        self._note_loaded_changes()
        start.check(config, session.run.place)
        differences, self.why_not_verified = self._compare()
        if differences or self.why_not_verified:
            start.changes.add_to_program(start.changes.unless_verified | differences)
        start.check(config, session.run.place)

    def _note_loaded_changes(self) -> None:
        stage, progress, changes = self._session.stage, self._task.progress, self._session.plan.start.changes
        for name in (name for name, each in stage.named_optimizers.items() if each.started_afresh):
            changes.without_values[f"the saved {name}"] = "is another algorithm, so this one starts with no state"
        if stage.schedulers.differ_from_saved:
            changes.without_values["the scheduler"] = "or its optimizer's learning rate is not the one that was saved"
            stage.schedulers.catch_up(progress.phase_step)
        if not (stage.streams.can_go_back or progress.phase_ended):
            stage.look_ahead()  # An iterable's reader has then read the checkpoint's step again.
            own = [name for name, order in stage.streams.orders.items() if order.has_other_samples]
            for name in chain(*gather_objects(self._task.accelerator, own)):
                changes.without_values[f"the {name} set"] = f"gives other samples for step {progress.step}"
                changes.obstacle = "the data has changed"

    def _compare(self) -> tuple[dict[str, list[Any]], str | None]:
        """What differs in the witness; or why that cannot be told."""
        start, accelerator = self._session.plan.start, self._task.accelerator
        witness = start.stored.get("witness")
        if reason := self._why_impossible():
            return {}, reason
        if not witness or not witness["updates"]:
            return {}, "the checkpoint has no record of a step to compare with"
        obstacle = start.changes.obstacle or first_difference(witness["conditions"], self._conditions())
        for reason in filter(None, gather_objects(accelerator, obstacle)):
            return {}, reason
        number = witness["step"] - 1
        load = self._load(number, start.stored["progress"]["phase_length"], bool(start.changes))

        # What follows the first loss is compared only where it is known to repeat bit for bit.
        is_exact = self._has_fixed_kernels and witness["ranks"] == accelerator.num_processes
        is_whole = is_exact and not start.changes
        recorded = [Update(**each) for each in witness["updates"]]
        recorded = recorded if is_whole else [Update(*recorded[0][:2])]

        def attempt() -> list[tuple[str, list[Any]]]:
            found = list(differences_of_steps(recorded, self._try(number, load, is_whole), *self._tolerance(is_exact)))
            pairs = {name: [witness["options"].get(name, value), value] for name, value in self._options.items()}
            found += [(name, pair) for name, pair in pairs.items() if pair[0] != pair[1] and not start.changes]
            return on_main(accelerator, lambda: found)

        # What a model keeps outside its `state_dict` is not put back in between, and so shows as a step that differs.
        with self._keeping_layers():
            if not (found := attempt()):
                return {}, None
            if attempt() != found:
                return {}, "a step does not give the same loss twice"
        with self._session.runtime.trial_state():
            loads_alike = self._loads_alike(number)
        if not all(gather_objects(accelerator, loads_alike)):
            return {}, "the training data does not load the same twice"
        return {f"{found[0][0]} in step {witness['step']}": found[0][1]}, None

    def _loads_alike(self, number: int) -> bool:
        """A transform that is random beyond our seeds may apply only now and then, so this tries many times."""
        streams, place = self._session.stage.streams, number - self._task.progress.phase_start
        for name, order in streams.orders.items():
            loader, steps = streams.loaders[name], range(place, place + 1)
            if loader.runs_user_code:
                jobs = list(order.jobs(steps)) if loader.source.has_indices else [order.first_job(steps)]
                deadline = monotonic() + _SECONDS_OF_LOADING
                with closing(loader.load(jobs * _MOST_LOADS, trial=True)) as loaded:
                    sums = (checksum_of_sample(fetched.batch) for fetched in loaded)
                    first = list(islice(sums, len(jobs)))
                    for count, (expected, found) in enumerate(zip(cycle(first), sums, strict=False), 1):
                        if found != expected:
                            return False
                        if count >= len(jobs) and monotonic() > deadline:
                            break
        return True

    def _why_impossible(self) -> str | None:
        runtime, sources = self._session.runtime, [each.source for each in self._session.stage.streams.loaders.values()]
        if runtime.is_under_examination:
            return "a command is examining it"
        if not all(source.has_indices or source.is_same_everywhere for source in sources):
            return "the training stream may give other samples at each start"
        if runtime.stored_models.bases and runtime.is_users("train_step"):
            return "a change that train_step made to a frozen weight could not be undone"
        return None

    @property
    def _has_fixed_kernels(self) -> bool:
        config = self._task.config
        return not config.compile and (self._task.device.type == "cpu" or config.deterministic)

    def _tolerance(self, is_exact: bool) -> tuple[float, float]:
        precision = str(self._task.config.precision)
        if is_exact:
            return _ROUNDING.get(precision, _ROUNDING["other"]), 0
        return TOLERANCES["tf32" if precision == "fp32" and self._task.device.type != "cpu" else precision], 1

    def _try(self, number: int, load: Callable[[], Step], is_whole: bool) -> list[Update]:
        with self._undoing(is_whole):
            # Accepted changes may have given the phase another length, which a loss may read.
            vars(self._task.progress).update(vars(read_progress(self._session.plan.start.stored)))
            return self._take(number, load, is_whole)

    # ---- Taking a step, and undoing it ----

    def _load(self, number: int, phase_length: int, has_changes: bool) -> Callable[[], Step]:
        """The result gives batches of its own each time, as a loss may change them."""
        session, progress = self._session, self._task.progress
        stage = session.stage
        streams, first = stage.streams, number - progress.phase_start

        def load() -> Step:
            with streams.batches(range(first, phase_length)) as loaded:
                return Step(number, self._task.config.seed, streams.held, *next(loaded), streams.samples_in_step)

        if streams.is_drawn and streams.can_go_back:  # A function may use and change the task, so that is undone too.
            return load
        if number == progress.step and not (has_changes and streams.can_go_back):
            step = stage.look_ahead()
        else:
            if not streams.can_go_back:  # That may mean reading all of an iterable again, so its first batch stands in.
                streams, first = session.plan.streams_of(self._task.phase), 0
            step = load()
        return lambda: step._replace(batches=copy.deepcopy(step.batches))

    def _take(self, number: int, load: Callable[[], Step], is_whole: bool) -> list[Update]:
        """Only the task's `train_step` runs, and none of the hooks that follow it."""
        trial = self._session.stage
        gradients: list[Gradient] = []

        def stop(gradient: Gradient, again: object) -> Outcome:
            gradients.append(gradient)
            raise _FirstGradient

        if not is_whole:
            trial.updater = copy.copy(trial.updater)
            trial.updater.step_optimizers = stop  # type: ignore[method-assign]
        self._task.progress.step = number
        step = load()
        trial.watcher = self
        trial.prepare(step)
        with suppress(_FirstGradient):
            return self._updates(trial.train_step(step.batches))
        names, _, losses, loss, was_scaled = gradients[0]
        if was_scaled:
            self._session.runtime.precision.scaler.update()  # It is told that its gradients are done with.
        return [Update(*self._updates([Outcome(names, losses, loss, loss, False, False)])[0][:2])]

    @contextmanager
    def _keeping_layers(self) -> Iterator[None]:
        task, memory = self._task, Memory()
        held = (*vars(task).values(), task.given_loss and task.given_loss.function)
        memory.add_layers({*task.models.values(), *(each for each in held if isinstance(each, nn.Module))})
        try:
            yield
        finally:
            memory.put_back()

    @contextmanager
    def _undoing(self, is_whole: bool) -> Iterator[None]:
        """What the step has changed is loaded again from the checkpoint, which takes no memory for a second copy."""
        session, task = self._session, self._task
        runtime, stage = session.runtime, session.stage
        progress = copy.deepcopy(vars(task.progress))
        groups = {optimizer: len(optimizer.param_groups) for optimizer in stage.optimizers.values()}
        put_back_attributes = runtime.attributes.remember()
        session.stage = stage.for_trial()
        try:
            with runtime.trial_state(), task.meters.paused(), task.log.muted():
                yield
        finally:
            put_back_attributes()
            session.stage = stage
            vars(task.progress).update(progress)
        runtime.models.evaluation_point.eval()
        for optimizer, count in groups.items() if is_whole else ():
            optimizer.state.clear()
            del optimizer.param_groups[count:]
        # An object in `self.state` may have been changed through an attribute that holds it too.
        state = dict(task.state) if any(stateful_objects(task.state, "")) else None
        session.reload(state, with_optimizers=is_whole)


def _is_saved_whole(model: nn.Module) -> bool:
    """A `state_dict` of the model's own may leave out weights that learn, and then a step could not be undone."""
    return {name for name, weight in model.named_parameters() if weight.requires_grad} <= model.state_dict().keys()
