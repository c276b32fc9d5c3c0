"""Taking one step, and looking at each of its updates just before it is made."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainer.core.distributed import gather_objects
from trainer.core.layout import MicroBatch
from trainer.core.rows import name_of_sample, with_rows
from trainer.fit.session import Session
from trainer.fit.stage import Step
from trainer.reporting.layers import Activations, float_tensors, named_modules, norms_by_layer
from trainer.step.update import Gradient
from trainer.tools.explain.blame import Changes, how_far_out, share
from trainer.tools.explain.overflows import first_not_finite
from trainer.tools.explain.passes import Passes

PICTURES = 16
_BLAME_OF_FATAL = 3


@dataclass
class Findings:
    losses: list[float] = field(default_factory=list)
    were_taken: list[bool] = field(default_factory=list)
    samples: list[dict[str, Any]] = field(default_factory=list)
    """The worst first."""
    not_finite: dict[str, str] | None = None
    layers: dict[str, dict[str, float]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    pictures: dict[tuple[str, int], Tensor] = field(default_factory=dict)
    """The worst samples' images as the model was given them, by stream and index."""


class _Part(NamedTuple):
    """One stream's samples in one micro-batch."""

    stream: str
    micro_batch: MicroBatch
    batch: Any
    indices: Sequence[int]


def examine_step(session: Session, step: Step) -> Findings:
    stage, microscope = session.stage, _Microscope(session, step)
    updater = stage.updater
    stage.updater = copy.copy(updater)
    stage.updater.accumulate_gradient = partial(microscope.accumulate_gradient, updater.accumulate_gradient)  # type: ignore[method-assign]
    try:
        stage.prepare(step)
        outcomes = stage.train_step(step.batches)
    finally:
        stage.updater, stage.watcher = updater, None
    findings = microscope.conclude()
    findings.losses = [float(each.loss) for each in outcomes]
    findings.were_taken = [not each.was_skipped for each in outcomes]
    return findings


class _Microscope:
    def __init__(self, session: Session, step: Step) -> None:
        self._session = session
        self._models = session.task.models
        self._gather = partial(gather_objects, session.task.accelerator)
        self._indices = {name: self._indices_in(name, step) for name in session.stage.streams.loaders}
        self._findings = Findings()
        self._blame: dict[tuple[str, int], float] = {}
        self._images: dict[tuple[str, int], Tensor] = {}
        self._places: dict[tuple[str, int], str] = {}
        self._overflows: list[tuple[int, int, dict[str, str]]] = []
        self._activations = Activations(self._models)
        self._updates = 0
        self._note_layers("weights", norms_by_layer(self._models, _norm))

    def accumulate_gradient(
        self, real: Callable[..., Gradient], names: list[str], loss_fn: Callable[[Any], Any], batches: list[MicroBatch]
    ) -> Gradient:
        session = self._session
        if session.stage.updates_in_step < self._updates:  # An optimizer's closure computes it again.
            return real(names, loss_fn, batches)
        groups = (group for name in names if name in session.stage.optimizers for group in self._groups_of(name))
        parameters = [weight for group in groups for weight in group["params"] if weight.requires_grad]
        put_back = session.runtime.attributes.remember()
        for model in self._models.values():
            model.zero_grad()
        with torch.compiler.set_stance("force_eager"):
            self._examine(Passes(session.runtime, loss_fn, parameters), batches)
        put_back()
        gradient = real(names, loss_fn, batches)
        self._note_layers("grads", norms_by_layer(self._models, _norm, set(parameters)))
        self._updates += 1
        return gradient

    def conclude(self) -> Findings:
        findings, loaders = self._findings, self._session.stage.streams.loaders
        self._note_layers("activations", self._activations.take(self._gather))
        findings.layers = {
            name: findings.layers[name] for name in named_modules(self._models) if name in findings.layers
        }
        worst = sorted(self._blame, key=lambda key: -self._blame[key])[:PICTURES]
        images = {key: self._images[key].float().cpu() for key in worst if key in self._images}
        blame: dict[tuple[str, int], float] = {}
        places: dict[tuple[str, int], str] = {}
        for theirs, pictures, their_places in self._gather((self._blame, images, self._places)):
            places |= their_places
            blame |= {key: max(value, blame.get(key, 0)) for key, value in theirs.items()}
            findings.pictures |= pictures
        for stream, index in sorted(blame, key=lambda key: (-blame[key], key)):
            loader = loaders[stream]
            name = name_of_sample(loader.dataset, index) if loader.source.has_indices else places[stream, index]
            sample = {"index": index, "name": name, "blame": round(blame[stream, index], 4)}
            findings.samples.append(sample | {"stream": stream})
        overflows = sorted(chain(*self._gather(self._overflows)), key=lambda each: each[:2])
        findings.not_finite = overflows[0][2] if overflows else None
        findings.notes = list(dict.fromkeys(chain(*self._gather(findings.notes))))
        return findings

    def _examine(self, passes: Passes, micro_batches: list[MicroBatch]) -> None:
        is_collective = self._is_collective(passes, micro_batches)
        parts = list(self._parts(micro_batches))
        far_out = self._far_out(parts)
        changes = []
        for micro_batch in (each for each in micro_batches if each.samples):
            run = partial(passes.run, micro_batch)
            own = [(part, far) for part, far in zip(parts, far_out, strict=True) if part.micro_batch is micro_batch]
            if is_collective:  # Every rank would have to make as many passes.
                self._findings.notes.append(
                    "The loss waits for other ranks, so samples are ranked by their inputs alone."
                )
                changes += [(part, far, Changes(partial(self._run_with_rows, passes, part), far)) for part, far in own]
                continue
            with self._activations.measuring():
                whole = run()
            if not whole.is_finite:
                self._overflows.append((self._updates, micro_batch.number, first_not_finite(self._models, passes, run)))
            for part, far in own:
                found = Changes(partial(self._run_with_rows, passes, part), far)
                found.measure(whole)
                changes.append((part, far, found))
                if found.is_beyond_repair:
                    self._findings.notes.append("A micro-batch is not finite with any of its samples: see the weights.")
        self._add_blame(changes)

    def _is_collective(self, passes: Passes, micro_batches: list[MicroBatch]) -> bool:
        """A loss may call `gather` without declaring it, and then every rank has just one micro-batch."""
        updater, layout = self._session.stage.updater, self._session.plan.layout
        calls: list[bool] = []
        if layout.ranks > 1 and layout.micro_batches == layout.ranks and not updater.loss_is_collective:
            updater.check_gather = calls.append  # type: ignore[assignment, method-assign]
            for each in (each for each in micro_batches if each.samples):
                passes.run(each)
        return updater.loss_is_collective or any(self._gather(bool(calls)))

    def _add_blame(self, changes: list[tuple[_Part, list[float], Changes]]) -> None:
        """A sample's is its share of the step's loss, plus that of its gradient, plus how far out its input lies."""
        sizes = {part.micro_batch.number: (found.loss, found.norm) for part, _, found in changes}
        of_all = [pair for theirs in self._gather(sizes) for pair in theirs.values()]
        loss, norm = math.fsum(pair[0] for pair in of_all), math.hypot(*(pair[1] for pair in of_all))
        for part, far_out, found in changes:
            images = [each for each in float_tensors(part.batch) if each.ndim == 4 and each.shape[1] in (1, 3)]
            for place, index in enumerate(part.indices):
                blame = share(found.of_loss[place], loss) + share(found.of_gradient[place], norm)
                blame = float(_BLAME_OF_FATAL if place in found.fatal else blame) + far_out[place]
                self._blame[part.stream, index] = max(blame, self._blame.get((part.stream, index), 0))
                self._places[part.stream, index] = f"in row {place} of micro-batch {part.micro_batch.number}"
                for each in [each for each in images if len(each) == len(part.indices)][:1]:
                    self._images.setdefault((part.stream, index), each[place].detach().clone())

    def _run_with_rows(self, passes: Passes, part: _Part, rows: list[int]) -> Any:
        whole, changed = part.micro_batch, with_rows(part.batch, len(rows), rows)
        batch = changed if part.batch is whole.batch else {**whole.batch, part.stream: changed}
        return passes.run(whole._replace(batch=batch))

    def _parts(self, micro_batches: list[MicroBatch]) -> Iterator[_Part]:
        """A task may give an update one stream's batches, or what it has made of them. The size then tells which."""
        for place, micro_batch in enumerate(micro_batches):
            batch, indices = micro_batch.batch, {name: each[place] for name, each in self._indices.items()}
            if not micro_batch.samples:
                continue
            if len(indices) > 1 and isinstance(batch, Mapping) and indices.keys() & batch.keys():
                yield from (_Part(name, micro_batch, batch[name], indices[name]) for name in indices if name in batch)
                continue
            own = self._session.stage.step.batches[place]
            names = [name for name in indices if len(indices) > 1 and own[name] is batch]
            lengths = {len(each) for each in float_tensors(batch) if each.ndim}
            name, *_ = *names, *(name for name in indices if len(indices[name]) in lengths), *indices
            yield _Part(name, micro_batch, batch, indices[name])

    def _far_out(self, parts: list[_Part]) -> list[list[float]]:
        """Each tensor of a stream is compared among all the step's samples, by its largest value."""
        sizes = [
            {
                (part.stream, number): each.detach().reshape(len(each), -1).abs().amax(1).tolist()
                for number, each in enumerate(float_tensors(part.batch))
                if each.shape[:1] == (len(part.indices),) and each.numel()
            }
            for part in parts
        ]
        of_all = list(chain(*self._gather(sizes)))
        scores = []
        for part, own in zip(parts, sizes, strict=True):
            by_tensor = [how_far_out(own[key], [n for each in of_all for n in each.get(key, ())]) for key in own]
            scores.append([max(column) for column in zip([0.0] * len(part.indices), *by_tensor, strict=True)])
        return scores

    def _indices_in(self, name: str, step: Step) -> list[Sequence[int]]:
        """By micro-batch, without those that could not be read."""
        streams, place = self._session.stage.streams, step.number - self._session.progress.phase_start
        loader, held = streams.loaders[name], streams.held_indices(name, place)
        if not (loader.may_drop_samples and loader.source.has_indices):
            return list(held)
        loaded = loader.load(streams.orders[name].jobs(range(place, place + 1)), trial=True)
        return [fetched.kept or indices for fetched, indices in zip(loaded, held, strict=True)]

    def _groups_of(self, name: str) -> list[dict[str, Any]]:
        return self._session.stage.optimizers[name].param_groups

    def _note_layers(self, kind: str, norms: Mapping[str, Tensor | float]) -> None:
        for name, norm in norms.items():
            self._findings.layers.setdefault(name, {})[kind] = float(norm)


def _norm(tensors: list[Tensor]) -> Tensor:
    return torch.linalg.vector_norm(
        torch.stack([torch.linalg.vector_norm(each.to_dense()).float() for each in tensors])
    )
