"""Running a function over batches without changing the models, and pooling what it returns exactly."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from trainer.core.containers import map_tensors, named_leaves
from trainer.core.distributed import gather_objects, gather_on_main, on_main, reduce
from trainer.core.errors import UsageError, explain_size_error
from trainer.core.layout import MicroBatch
from trainer.core.seeding import derive_seed, keep_generators, seed_generators, seeded
from trainer.evaluation.batch_means import MeansCheck, look_for_batch_means
from trainer.evaluation.metric_objects import MetricObjects, computed, is_metric_object
from trainer.evaluation.predictions import Predictions
from trainer.models.buffers import Buffers
from trainer.models.precision import Precision, kernel_choice
from trainer.models.preparing import sync_batchnorm_layers
from trainer.parallel.kinds import Parallel
from trainer.parallel.tree_sum import TreeSum
from trainer.step.carries import Carries, Carry
from trainer.step.label_means import LabelMeans
from trainer.step.loss import Loss
from trainer.step.meters import Meters

_UNNAMED = ""
_PLACES = "places in the dataset"
_CHUNK_BYTES = 4 << 20


class _BatchRows(NamedTuple):
    """One batch's `Rows` of one name."""

    name: str
    number: int
    values: Any
    was_list: bool
    """Whether `values` is a list of like tensors that has been stacked, as one tensor costs far less than many."""

    @classmethod
    def copied(cls, name: str, number: int, values: Any) -> "_BatchRows":
        """The copy is on the CPU, and holds on to no larger tensor of which the rows were views."""
        stacks = isinstance(values, list) and _can_be_stacked(values)
        return cls(name, number, torch.stack(values).cpu() if stacks else _off_device(values), stacks)


@dataclass
class Rows:
    """Marks a result of `eval_step` as rows to be joined in the dataset's order, rather than summed."""

    values: Tensor | list[Any]
    """An item for each sample of the batch."""


def remember_modes(models: Iterable[nn.Module]) -> Callable[[], None]:
    """The result gives each layer its own mode back: `model.train()` would also switch layers that a task froze."""
    modes = [(layer, layer.training) for model in models for layer in model.modules()]

    def put_back() -> None:
        for layer, training in modes:
            if layer.training != training:
                layer.training = training

    return put_back


@contextmanager
def eval_mode(models: Iterable[nn.Module]) -> Iterator[None]:
    models = list(models)
    put_back = remember_modes(models)
    for model in models:
        model.eval()
    try:
        yield
    finally:
        put_back()


class Evaluator:
    def __init__(
        self,
        parallel: Parallel,
        precision: Precision,
        models: Iterable[nn.Module],
        meters: Meters,
        carries: Carries,
        is_autotuned: bool,
    ) -> None:
        """`is_autotuned` says whether the Trainer has cuDNN time its kernels in training."""
        self._autotune = False if is_autotuned else None
        accelerator = self._accelerator = parallel.accelerator
        self._parallel = parallel
        self._settings = parallel.settings
        self._precision = precision
        self._models = list(models)
        self._meters = meters
        self._carries = carries
        self._current: MicroBatch | None = None
        self.metric_objects = MetricObjects(accelerator)
        self.label_means: LabelMeans | None = None
        """In a trial, it watches the loss."""

    @cached_property
    def _buffers(self) -> Buffers:
        return Buffers(self._models)  # It is first read when the models have been placed.

    @property
    def active(self) -> bool:
        """Whether the caller is inside one of these passes."""
        return self._current is not None

    def score(
        self,
        eval_step: Callable[[Any], Mapping[str, Any]],
        compute_metrics: Callable[[dict[str, Any]], Mapping[str, Any]],
        micro_batches: Iterable[MicroBatch],
        seed: int,
        may_fail: bool = False,
    ) -> tuple[dict[str, float] | None, dict[str, Any]]:
        """The metrics and totals of all ranks' batches.

        With `may_fail`, the metrics are None if they cannot be computed, as when one needs more samples than these.
        """

        def compute() -> dict[str, float] | None:
            try:
                if not totals["samples"]:
                    raise UsageError("No sample of an evaluation set can be read.")
                return _numbers(compute_metrics(totals)) | {"samples": totals["samples"]}
            except Exception:
                if may_fail:
                    return None
                raise

        with self._evaluating(seed):
            totals = self._pool(eval_step, micro_batches)
            self.metric_objects.pool()
            with self._meters.paused(), self._parallel.on_one_rank():
                return on_main(self._accelerator, compute), totals  # So all ranks agree on the best checkpoint.

    def look_for_means(
        self,
        eval_step: Callable[[Any], Mapping[str, Any]],
        compute_metrics: Callable[[dict[str, Any]], Mapping[str, Any]],
        micro_batches: Iterable[MicroBatch],
        seed: int,
        is_trained: bool,
    ) -> MeansCheck:
        """Whether `eval_step` returns means, given the three batches that `look_for_batch_means` describes."""
        totals: list[dict[str, Any]] = []

        def judge() -> MeansCheck:
            with suppress(Exception):  # A metric with a state of its own is reset there.
                compute_metrics(dict(totals[-1]))
            if len(totals) < 3:
                return MeansCheck(is_certain=True)
            return look_for_batch_means(totals[0], totals[1], totals[2], compute_metrics, is_trained)

        # As in an evaluation, all ranks run `eval_step` before rank 0 runs `compute_metrics`.
        with self._evaluating(seed), self._meters.paused():
            with suppress(Exception):  # It may need a full batch. If it fails on one too, the evaluation will say so.
                for micro_batch in micro_batches:
                    sums, pieces = self._local_totals(eval_step, [micro_batch])
                    totals.append(_off_device(sums.total()) | _in_dataset_order(_joined(pieces)))
            with self._parallel.on_one_rank():
                return on_main(self._accelerator, judge)

    def totals(self, eval_step: Callable[[Any], Any], micro_batches: Iterable[MicroBatch], seed: int) -> dict[str, Any]:
        with self._evaluating(seed):
            return self._pool(eval_step, micro_batches)

    def mean(self, function: Callable[[Any], Any], micro_batches: Iterable[MicroBatch]) -> Any:
        """The weighted mean of what `function` returns: a tensor, a loss in any form, or a dict of tensors."""
        # In training mode these would wait for ranks that have run out of batches.
        with eval_mode(sync_batchnorm_layers(self._models)):
            return self._as_returned(means(self._pool(partial(self._weigh_result, function), micro_batches)))

    def step_mean(self, function: Callable[[Any], Any], micro_batches: Iterable[MicroBatch]) -> Any:
        """`mean` over one step's batches. Every rank holds one, so the sums stay on the device and nothing waits."""
        weigh = partial(self._weigh_result, function)
        if self._parallel.keeps_order:  # The fixed order is kept on the host.
            return self._as_returned(means(self._pool(weigh, micro_batches, is_in_step=True)))
        sums = self._local_totals(weigh, micro_batches, is_in_step=True)[0].total()
        del sums["samples"]
        totals = reduce(self._accelerator, sums, "sum")
        weight = totals.pop("weight")
        return self._as_returned({name: total / weight for name, total in totals.items()})

    def weighted_sums(self, loss: Loss) -> dict[str, Any]:
        """A loss and its logged values in the form that `eval_step` returns."""
        if self.label_means and self._current:
            self.label_means.note_loss(loss, self._current.samples)
        return self._weighted({"loss": loss.value, **loss.logs}, loss.weight)

    @contextmanager
    def _evaluating(self, seed: int) -> Iterator[None]:
        kernels = kernel_choice(self._settings, self._autotune)
        with eval_mode(self._models), seeded(seed, self._accelerator.device), kernels:
            yield

    def _weigh_result(self, function: Callable[[Any], Any], batch: Any) -> dict[str, Any]:
        result = function(batch)
        if isinstance(result, Mapping):
            return self._weighted(result, None)
        value, _, weight = Loss(*result) if isinstance(result, tuple) else Loss(result)
        return self._weighted({_UNNAMED: value}, weight)

    def _as_returned(self, values: dict[str, Tensor]) -> Any:
        found = {name: value.to(self._precision.dtype).to(self._accelerator.device) for name, value in values.items()}
        return found.get(_UNNAMED, found)

    def _weighted(self, values: Mapping[str, Any], weight: Tensor | float | None) -> dict[str, Any]:
        assert self._current
        count = self._current.samples if weight is None or not self._current.samples else weight
        if not isinstance(count, Tensor):
            count = torch.full((), count, device=self._accelerator.device)
        widened = {name: _widen(torch.as_tensor(value, device=count.device)) for name, value in values.items()}
        # A mean over nothing is NaN, and must not reach the sum.
        return {name: torch.where(count != 0, value * count, 0) for name, value in widened.items()} | {"weight": count}

    def _pool(
        self,
        function: Callable[[Any], Mapping[str, Any]],
        micro_batches: Iterable[MicroBatch],
        is_in_step: bool = False,
    ) -> dict[str, Any]:
        """The sums of `function` over all ranks' batches, with the number of "samples".

        Rank 0 also gets the joined rows. The others get only a classifier's predictions, which are small.
        """
        accelerator = self._accelerator
        sums, pieces = self._local_totals(function, micro_batches, is_in_step)
        own_sums = {subtree: _off_device(values) for subtree, values in sums.sums.items()}
        by_rank = gather_objects(accelerator, (own_sums, bool(pieces)))
        all_sums = TreeSum(_add_by_name)
        for their_sums, _ in by_rank:
            for subtree, values in their_sums.items():
                all_sums.add_subtree(subtree, values)
        totals = all_sums.total() if all_sums.sums else {"samples": 0}
        if not any(has_rows for _, has_rows in by_rank):
            return totals
        chunks = gather_on_main(accelerator, _in_chunks(pieces) if accelerator.num_processes > 1 else [pieces])

        def join() -> dict[str, Any]:
            totals.update(_in_dataset_order(_joined(list(chain.from_iterable(chunks)))))
            return {name: totals[name] for name in ("predictions", "indices")} if Predictions.are_in(totals) else {}

        predictions = on_main(accelerator, join)
        return totals | predictions

    def _local_totals(
        self,
        function: Callable[[Any], Mapping[str, Any]],
        micro_batches: Iterable[MicroBatch],
        is_in_step: bool = False,
    ) -> tuple[TreeSum[dict[str, Any]], list[_BatchRows]]:
        """With --bitwise each batch is a term of the tree. Otherwise each rank's batches together are one."""
        sums = TreeSum(_add_by_name)
        pieces: list[_BatchRows] = []
        # Uncompiled, a pass gives what the saved weights give when loaded, and no odd last batch is compiled.
        eager = torch.compiler.set_stance("force_eager") if self._settings.compile else nullcontext()
        gathering = self._parallel.inference()
        with eager, gathering, torch.no_grad(), keep_generators(self._accelerator.device), self._meters.paused():
            self._buffers.remember()
            # A helper that ends in `model.train()` must not change the next batch's result.
            restore_modes = remember_modes(() if is_in_step else self._models)
            carry: Carry = {}
            for micro_batch in micro_batches:
                if not micro_batch.continues:
                    carry = self._carries.copy_of(micro_batch.number) if is_in_step else dict(micro_batch.carry or {})
                with self._carries.using(carry):
                    results = {**self._call(function, micro_batch), "samples": micro_batch.samples}
                if any(isinstance(value, Rows) for value in results.values()):
                    results.setdefault("indices", Rows(list(micro_batch.indices)))
                    results[_PLACES] = Rows(torch.tensor(micro_batch.indices))
                term = {"samples": 0}
                for name, value in results.items():
                    if isinstance(value, Rows):
                        pieces.append(_BatchRows.copied(name, micro_batch.number, value.values))
                    else:
                        term[name] = _add(name, 0, value)
                sums.add_term(
                    micro_batch.number if self._parallel.keeps_order else self._accelerator.process_index, term
                )
                self._buffers.restore()
                restore_modes()
        return sums, pieces

    def _call(self, function: Callable[[Any], Mapping[str, Any]], micro_batch: MicroBatch) -> Mapping[str, Any]:
        seed_generators(derive_seed(micro_batch.seed, "forward"), self._accelerator.device)
        self._current = micro_batch
        try:
            with self._precision.autocast(), self.label_means or nullcontext():
                results = self.metric_objects.without_objects(function(micro_batch.batch))
        except (MemoryError, RuntimeError, ValueError) as error:
            flags = "--validation-batch-size or --micro-batch-size"
            explain_size_error(error, "an evaluation batch", micro_batch.samples, flags)
            if "does not require grad" in str(error):
                error.add_note("Evaluation runs without gradients. Put @torch.enable_grad() on a loss that needs them.")
            raise
        finally:
            self._current = None
        if not isinstance(results, Mapping):
            raise UsageError(f"eval_step must return a dict of sums or Rows, but gave a {type(results).__name__}.")
        return results


def _off_device(value: Any) -> Any:
    return map_tensors(lambda tensor: tensor.to("cpu", copy=True), value)


def _can_be_stacked(rows: list[Any]) -> bool:
    are_tensors = all(type(row) is Tensor and row.layout == torch.strided for row in rows)
    return are_tensors and len({(row.shape, row.dtype, row.device) for row in rows}) == 1


def _add(name: str, total: Any, value: Any) -> Any:
    if isinstance(value, list | tuple | str | Mapping):
        raise UsageError(f"{name!r} is a {type(value).__name__}, which cannot be summed. Wrap rows in Rows(...).")
    if not isinstance(value, Tensor):
        return total + value
    if isinstance(total, Tensor) and total.shape != value.shape:
        raise UsageError(
            f"{name!r} has shape {tuple(total.shape)} for one batch and {tuple(value.shape)} for another, "
            "so it cannot be summed. Wrap rows in Rows(...)."
        )
    return total + _widen(value)


def _widen(value: Tensor) -> Tensor:
    if value.is_complex():
        return value
    if not value.is_floating_point():
        return value.to(torch.int64)
    return value.to(torch.float32 if value.is_mps else torch.float64)


def _numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    """A vector gives NAME/0, NAME/1 and so on, and as NAME the mean of those that are not NaN."""
    numbers: dict[str, float] = {}
    for name, value in metrics.items():
        if is_metric_object(value):
            numbers |= _numbers(computed(name, value))
        elif (tensor := torch.as_tensor(value, dtype=torch.float64, device="cpu")).numel() == 1:
            numbers[name] = tensor.item()
        elif tensor.ndim == 1:
            numbers[name] = tensor.nanmean().item()
            numbers |= {f"{name}/{place}": each for place, each in enumerate(tensor.tolist())}
        else:
            raise UsageError(
                f"The metric {name!r} is not one number or a vector. Override compute_metrics to reduce it."
            )
    return numbers


def _add_by_name(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    return earlier | {name: _add(name, earlier.get(name, 0), value) for name, value in later.items()}


def _in_chunks(pieces: list[_BatchRows]) -> list[list[_BatchRows]]:
    """Move the rows into lists of a few megabytes each, which are sent to rank 0 one at a time."""
    chunks: list[list[_BatchRows]] = []
    size = _CHUNK_BYTES
    for piece in pieces:
        if size >= _CHUNK_BYTES:
            chunks.append([])
            size = 0
        chunks[-1].append(piece)
        size += sum(getattr(leaf, "nbytes", None) or sys.getsizeof(leaf) for _, leaf in named_leaves(piece.values, ""))
    pieces.clear()
    return chunks


def _joined(pieces: list[_BatchRows]) -> dict[str, Any]:
    by_name: dict[str, list[Any]] = defaultdict(list)
    for piece in sorted(pieces, key=lambda piece: piece.number):
        by_name[piece.name].append(list(piece.values) if piece.was_list else piece.values)
    joined = {}
    for name, batches in by_name.items():
        filled = [rows for rows in batches if _has_rows(name, rows)] or batches
        shapes = {rows.shape[1:] if isinstance(rows, Tensor) else None for rows in filled}
        # Rows of several widths, as from batches that were each padded to their longest, stay apart.
        joined[name] = torch.cat(filled) if len(shapes) == 1 and None not in shapes else list(chain(*filled))
    return joined


def _in_dataset_order(rows: dict[str, Any]) -> dict[str, Any]:
    """A batch sampler's batches come in its own order. Rows that are not one for each sample stay in that order."""
    places = np.asarray(rows.pop(_PLACES, ()))
    if (places[1:] >= places[:-1]).all():
        return rows
    order = places.argsort(kind="stable").tolist()

    def reordered(values: Any) -> Any:
        return values[order] if isinstance(values, Tensor) else [values[place] for place in order]

    return {name: reordered(values) if len(values) == len(order) else values for name, values in rows.items()}


def _has_rows(name: str, rows: Any) -> bool:
    if not isinstance(rows, Iterable) or getattr(rows, "ndim", 1) == 0:
        raise UsageError(f"The Rows {name!r} hold a single value. Give a tensor or list with an item for each sample.")
    return not isinstance(rows, Tensor) or rows.shape != (0,)


def means(totals: Mapping[str, Any]) -> dict[str, Any]:
    """Each sum divided by the sum "weight" if there is one, else by the number of samples."""
    for name in (name for name, total in totals.items() if isinstance(total, list) and name != "indices"):
        raise UsageError(f"The Rows {name!r} are a list, which has no mean. Reduce them in compute_metrics.")
    count = torch.as_tensor(totals.get("weight", totals["samples"]), dtype=torch.float64)
    return {name: total / count for name, total in totals.items() if name not in ("weight", "samples")}
