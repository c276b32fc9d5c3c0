"""Steps and evaluations that were not finite: finding a sample that is to blame, and ending a run that diverges."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from trainer.core.containers import named_leaves
from trainer.core.distributed import gather_objects, on_main
from trainer.core.errors import DivergedError, first_few
from trainer.core.rows import name_of_sample
from trainer.data.loader import Loader
from trainer.fit import scoring
from trainer.step.meters import books_of
from trainer.step.skips import SkippedUpdates

if TYPE_CHECKING:
    from trainer.fit.session import Session

_SAMPLES_NAMED = 8
_BATCHES_SCORED = 4


class NotFinite:
    """Every rank calls each method.

    In a sample, a NaN may mark a missing label and an infinity a mask. Where a step was taken with one, it is meant.
    """

    def __init__(self, session: "Session") -> None:
        self._session = session
        self.skipped = SkippedUpdates(session.task.config.max_skips)
        self._unreported: list[int] = []
        self._meant: set[str] = set()
        self._searched_sets: set[str] = set()

    def check_steps(self) -> None:
        """Those since the last call. It waits for the device. If the run ends here, the evidence is kept."""
        session = self._session
        progress, runtime = session.progress, session.runtime

        def samples_of(step: int) -> dict[str, list[str]]:
            return session.stage.streams.sample_names(step - 1 - progress.phase_start)

        books_of(session.task.meters)[1].read()
        session.recorder.flush()
        try:
            self._unreported += self.skipped.collect(progress, self._refuse_samples_of_step, samples_of)
        except DivergedError as error:
            dump = session.run.save_diverged(runtime.stored_models.views(runtime.models.with_ema), error.samples)
            raise DivergedError(f"{error} The weights and all those samples are in {dump}.", error.samples) from None
        if progress.step not in self._unreported:
            self._note_what_is_meant()

    def note_skips(self) -> None:
        """The console has their count among the metrics, and names those that are incidents."""
        steps, self._unreported = self._unreported, []
        if steps:
            self._session.task.log.note(
                f"skipped step {', '.join(map(str, steps))}: a loss or gradient was not finite."
            )

    def _note_what_is_meant(self) -> None:
        stage = self._session.stage
        for name, loader in stage.streams.loaders.items():
            for batch in stage.streams.part_of(name, stage.step.batches) if loader.holds_user_data else ():
                self._meant.update(path for path, _ in _parts_not_finite(batch))

    def _refuse_samples_of_step(self, step: int) -> None:
        """On a GPU it is known only later that a step was skipped, so its batches are loaded again."""
        stage, progress = self._session.stage, self._session.progress
        streams, place = stage.streams, step - 1 - progress.phase_start
        is_at_hand = step == progress.step
        for name, loader in streams.loaders.items():
            if loader.holds_user_data and (is_at_hand or loader.source.has_indices):
                batches = streams.part_of(name, stage.step.batches) if is_at_hand else streams.load_again(name, place)
                pairs = zip(batches, streams.held_indices(name, place), strict=True)
                self._refuse(name, loader, pairs, f"Step {step} could not be taken")

    def check_metric(self, metric: str) -> None:
        """For one that is not finite. If no sample is to blame, it may recover, as a ratio with no hits does."""
        runtime, name = self._session.runtime, metric.partition("/")[0].removesuffix("_ema")
        loader = runtime.data.evaluation.get(name)
        loss = self._session.progress.metrics.get(f"{metric.partition('/')[0]}/loss", math.nan)
        if loader and loader.holds_user_data and not math.isfinite(loss) and name not in self._searched_sets:
            self._searched_sets.add(name)
            batches = loader.whole_pass(runtime.accelerator, *scoring.size_and_seed(runtime, name, loader))
            suspects = list(islice((each for each in batches if any(_parts_not_finite(each.batch))), _BATCHES_SCORED))
            with runtime.trial_state(), scoring.scoring(runtime, name, is_trial=True):
                totals = runtime.models.evaluator.totals(runtime.task.eval_step, suspects, 0)
            # Missing labels that `eval_step` masks leave its results finite. Only rank 0 has the rows.
            if on_main(runtime.accelerator, lambda: len(totals) == 1 or any(_parts_not_finite(_as_tensors(totals)))):
                self._refuse(name, loader, ((each.batch, each.indices) for each in suspects), f"{metric} is not finite")
        runtime.pitfalls.warn_once(
            f"{metric} at step {self._session.progress.step} is not finite, though the samples are. Such an evaluation "
            "can neither be the best nor count towards --patience.",
            key="metric that is not finite",
        )

    def _refuse(self, name: str, loader: Loader, batches: Iterable[tuple[Any, Sequence[int]]], effect: str) -> None:
        name_of = partial(name_of_sample, loader.dataset) if loader.source.has_indices else str
        own = [
            (index, name_of(index), path)
            for batch, indices in batches
            for path, is_bad in _parts_not_finite(batch)
            for index in _owners(is_bad, indices)
        ]
        by_rank = gather_objects(self._session.task.accelerator, (own, self._meant))
        meant = {path for _, paths in by_rank for path in paths}
        found = sorted(each for theirs, _ in by_rank for each in theirs if each[2] not in meant)
        if names := list(dict.fromkeys(sample for _, sample, _ in found)):
            listed = first_few(names, _SAMPLES_NAMED)
            raise DivergedError(
                f"{effect}: the {name} set has NaN or infinity in {found[0][2]}, in sample{'s' * bool(names[1:])} "
                f"{listed}. Repair or remove {'those' if names[1:] else 'it'}. The checkpoints are intact, and "
                "--accept-changes goes on from the newest with the mended data.",
                {name: names},
            )


def _parts_not_finite(batch: Any) -> Iterator[tuple[str, Tensor]]:
    for path, leaf in named_leaves(batch, "batch"):
        is_dense = isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_nested
        if is_dense and leaf.is_floating_point() and leaf.element_size() > 1 and (is_bad := ~leaf.isfinite()).any():
            yield path, is_bad


def _as_tensors(totals: dict[str, Any]) -> list[Any]:
    return [torch.tensor(total) if isinstance(total, float) else total for total in totals.values()]


def _owners(is_bad: Tensor, indices: Sequence[int]) -> Sequence[int]:
    """If a tensor has no row for each sample, any of the batch's may be the one."""
    if is_bad.shape[:1] != (len(indices),):
        return indices
    return [indices[row] for row in is_bad.reshape(len(indices), -1).any(1).nonzero().flatten().tolist()]
