"""Running a shortened version of a task, and recording all of its state before each step."""

import dataclasses
import math
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from trainer.core.files import METRICS
from trainer.core.progress import Phase
from trainer.core.rows import has_item_per_sample
from trainer.core.seeding import CPU, keep_generators
from trainer.core.stateful import as_states
from trainer.data.loader import Loader
from trainer.data.sources.contiguous import Contiguous
from trainer.data.sources.drawn import Drawn
from trainer.evaluation.evaluator import eval_mode
from trainer.fit.runtime import runtime_of
from trainer.fit.session import Session
from trainer.models.buffers import Buffers
from trainer.reporting.history import read_lines
from trainer.settings.base import FOR_LENGTH
from trainer.step.loss import as_loss
from trainer.tools.check.digests import Digest, attributes, containers, digest, leaves
from trainer.tools.subjects import Subject

if TYPE_CHECKING:
    from trainer.trainer import Trainer
else:
    Trainer = object  # The probe is mixed into the task.

_MAX_PHASES = 3
_SAMPLED_BATCHES = 4  # two steps of two micro-batches

Snapshots = dict[int, dict[str, Digest]]
"""Digests by the number of steps done, and then by name."""
UNSTEADY = "the loss changes from one call to the next"


@dataclass
class Trace:
    """What one rank recorded during a run."""

    saved: Snapshots = field(default_factory=dict)
    """All that a checkpoint would hold."""
    unsaved: Snapshots = field(default_factory=dict)
    logged: Snapshots = field(default_factory=dict)
    set_by_evaluation: set[str] = field(default_factory=set)
    cuts: list[tuple[int, str, tuple[float, float] | str]] = field(default_factory=list)
    """For each update: its step and optimizers, and `whole_and_halves` of its loss."""
    problems: list[str] = field(default_factory=list)
    """What `fit` has found wrong."""
    gathers: bool = False
    """Whether the run was abandoned because the task calls `gather`, which needs a rank for each micro-batch."""


class _GathersError(Exception):
    pass


class _Probe(Trainer):
    probe_trace: Trace
    probe_cuts = False
    _probe_session: Session

    def phases(self) -> list[Phase]:
        self.config.mark_used(FOR_LENGTH)
        first_phases = super().phases()[:_MAX_PHASES]
        return [dataclasses.replace(each, steps=self.config.steps, epochs=None) for each in first_phases]

    def loader(self, dataset: Any, **options: Any) -> Loader:
        """Load only two batches, taken from across the dataset, so that epochs end within a few steps.

        Shards and iterables have no random access, and are loaded as they are.
        """
        loader = super().loader(dataset, **options)
        loader.source.shorten_epochs(2 * (loader.batch_size or self.config.batch_size), _SAMPLED_BATCHES)
        return loader

    def describe_data(self) -> dict[str, Any]:
        """A DataLoader or a batch sampler decides the size of the micro-batches, and the check only their number."""
        config, runtime = self.config, runtime_of(self)
        if size := next(iter(runtime.data.training.values())).sampled_batch_size:
            config.batch_size = size * math.ceil(config.batch_size / (config.micro_batch_limit or config.batch_size))
            config.micro_batch_size = size
            runtime.has_batch_size = True
        return super().describe_data()

    @property
    def rng(self) -> torch.Generator:
        if self.probe_cuts:
            torch.rand(())  # so that a loss which uses this counts as drawing random numbers
        return super().rng

    def train_step(self, batches: list[Any]) -> None:
        self._probe_session = runtime_of(self).session_for("train_step")
        self.take_snapshot()
        super().train_step(batches)

    def update(self, optimizers: str | Sequence[str], loss_fn: Callable[[Any], Any], batches: list[Any]) -> Tensor:
        def with_empty_carry(batch: Any) -> Any:
            with runtime_of(self).carries.using({}):
                return loss_fn(batch)

        for micro_batch in self._probe_session.stage.step.micro_batches(batches) if self.probe_cuts else ():
            result = whole_and_halves(with_empty_carry, micro_batch.batch, micro_batch.samples, self.models.values())
            names = optimizers if isinstance(optimizers, str) else "+".join(optimizers)
            self.probe_trace.cuts.append((self.progress.step + 1, names, result))
        return super().update(optimizers, loss_fn, batches)

    def gather(self, rows: Any) -> Any:
        if self.accelerator.num_processes == 1 and not (
            runtime_of(self).models.evaluator.active or self.config.bitwise
        ):
            raise _GathersError
        return super().gather(rows)

    def evaluate(self, data: Any = None) -> dict[str, float]:
        before = attributes(self)
        metrics = super().evaluate() if data is None else super().evaluate(data)
        after = attributes(self)
        changed = {name for name in after if name not in before or before[name].exact != after[name].exact}
        self.probe_trace.set_by_evaluation |= changed
        return metrics

    def take_snapshot(self) -> None:
        objects = {
            name: item
            for name, item in self._probe_session.objects_to_save().items()
            if not name.startswith(("loop.", "task."))
        }
        states = {
            "self.state": as_states(self.state),
            **{name: objects[name].state_dict() for name in objects},
        }
        trace = self.probe_trace
        step = self.progress.step
        trace.saved[step] = dict(leaf for name, state in states.items() for leaf in leaves(state, name))
        trace.saved[step] |= dict(containers(self.state, "self.state"))
        trace.unsaved[step] = attributes(self)


def trace_run(subject: Subject, settings: dict[str, Any], cuts: bool = False) -> Trace:
    """Train, or resume, in `settings["output"]`."""
    with subject.task(settings, _new_probe(settings, cuts)) as probed:
        task = cast(_Probe, probed)
        try:
            task.fit()
        except _GathersError:
            return Trace(gathers=True)
    task.take_snapshot()
    task.probe_trace.problems = runtime_of(task).pitfalls.problems
    for row in read_lines(Path(settings["output"], METRICS)):
        task.probe_trace.logged.setdefault(row["step"], {}).update({name: digest(row[name]) for name in row})
    return task.probe_trace


def evaluate_saved(subject: Subject, settings: dict[str, Any], checkpoint: Path, weights: str) -> dict[str, float]:
    return _load(subject, settings, checkpoint, weights).evaluate()


def evaluate_in_other_batches(subject: Subject, settings: dict[str, Any], checkpoint: Path) -> list[dict[str, float]]:
    """Evaluate the checkpoint three times: as it is, with batches of 3, and with batches of 3 and another seed."""
    task = _load(subject, settings, checkpoint, "model")
    results = [task.evaluate()]
    for loader in task.loaders.values():
        if not isinstance(loader.source, Contiguous | Drawn):  # Their batch size decides what is scored.
            loader.batch_size = 3
    results.append(task.evaluate())
    task.config.seed += 1
    return [*results, task.evaluate()]


def _load(subject: Subject, settings: dict[str, Any], checkpoint: Path, weights: str) -> Trainer:
    return subject.loaded(checkpoint, weights, settings, _new_probe(settings, cuts=False))


def _new_probe(settings: dict[str, Any], cuts: bool) -> type:
    if settings["precision"] == "fp64":
        torch.set_default_dtype(torch.float64)  # A task's own constants must match its weights.
    return type("Probe", (_Probe,), {"__module__": __name__, "probe_trace": Trace(), "probe_cuts": cuts})


class _UncuttableError(Exception):
    pass


def whole_and_halves(
    loss_fn: Callable[[Any], Any], batch: Any, samples: int, models: Iterable[nn.Module]
) -> tuple[float, float] | str:
    """The loss of the batch, and the weighted mean of its halves' losses; or why they cannot be compared."""
    if samples % 2:
        return "the micro-batch has an odd size"
    try:
        pieces = [_slice_batch(batch, samples, *share) for share in ((0, 2), (0, 2), (0, 1), (1, 2))]
    except _UncuttableError:
        return "the samples do not lie along the first dimension of every tensor in the batch"
    models = list(models)
    buffers = Buffers(models)
    losses = []
    buffers.remember()
    with eval_mode(models), keep_generators(CPU):
        before = _generator_states()
        for piece in pieces:
            try:
                value, _, weight = as_loss(loss_fn(piece))
            except Exception as error:  # such as a model with an auxiliary head in training only
                return f"the loss fails in eval mode or on half a batch ({type(error).__name__})"
            finally:
                buffers.restore()
            losses.append((value.item(), 1 if weight is None else float(weight)))
        if _generator_states() != before:
            return "the loss draws random numbers"
    (whole, _), (again, _), *halves = losses
    total = sum(weight for _, weight in halves)
    if not total:
        return "its weight is 0"
    return (whole, sum(value * weight for value, weight in halves if weight) / total) if whole == again else UNSTEADY


def _slice_batch(nest: Any, samples: int, start: int, stop: int) -> Any:
    """The rows from `start` to `stop`, counted in halves. A second stream may have several rows for each sample."""
    if isinstance(nest, Mapping):
        return {key: _slice_batch(item, samples, start, stop) for key, item in nest.items()}
    if has_item_per_sample(nest, samples) or (isinstance(nest, Tensor) and nest.ndim):
        if len(nest) % samples:
            raise _UncuttableError
        rows = nest[len(nest) * start // 2 : len(nest) * stop // 2]
        return rows.clone() if isinstance(rows, Tensor) else rows
    if isinstance(nest, list | tuple):
        items = [_slice_batch(item, samples, start, stop) for item in nest]
        return type(nest)(*items) if hasattr(nest, "_fields") else items
    if nest is None or isinstance(nest, Tensor | int | float | str):
        return nest
    raise _UncuttableError


def _generator_states() -> tuple[Any, ...]:
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2], torch.get_rng_state().numpy().tobytes()
