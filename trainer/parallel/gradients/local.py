"""Backward passes and their sum within one process, on which each way of summing over ranks builds."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.autograd.graph import Node

from trainer.core.errors import UsageError
from trainer.core.labels import labelled
from trainer.core.layout import Layout
from trainer.libraries.torch_internals import gives_sparse_gradient

Workspace = TypeVar("Workspace")
Forward = Callable[[], tuple[Tensor, Tensor | None, Tensor | None]]
"""Gives a micro-batch's loss; a factor for its gradient, or None; and its statistics.

Those are a few numbers, such as its weight, that are summed with the gradient. A batch of one micro-batch has none.
"""


class ReducerSetup(NamedTuple):
    accelerator: Accelerator
    models: Sequence[nn.Module]
    layout: Layout
    around_backward: Callable[[], AbstractContextManager[object]]
    no_statistics: Tensor
    """Zeros with the size and dtype of a micro-batch's statistics."""
    sets_kept: int
    """How many sets of trained parameters to stay ready for. Each may hold a copy of its gradients."""
    gradients_are_overwritten: bool
    """Whether the next forward pass reuses the memory of the gradients that backward gives, as CUDA graphs do."""


@dataclass
class TrainedSet(Generic[Workspace]):
    """The parameters that an update trains, and what is known of the losses that it has run."""

    parameters: list[nn.Parameter]
    """In the models' order."""
    others: list[nn.Parameter]
    """The models' other trainable parameters, which must get no gradient."""
    workspace: Workspace = field(init=False)
    """What a subclass keeps for this set."""
    losses_to_inspect: int = 8
    """Walking a graph takes a while, so only the first few are looked at."""
    has_unusual_graph: bool = False
    """Whether a loss has run backward passes of its own, which hide their parameters, or has had sparse gradients."""

    def inspect(self, loss: Tensor) -> None:
        if self.losses_to_inspect and loss.requires_grad:
            self.losses_to_inspect -= 1
            self.has_unusual_graph |= _is_unusual(loss)


class GradientReducer(Generic[Workspace]):
    """Sums in one process. An update calls `begin`, `backward` for each micro-batch, last first, and `finish`."""

    _trained: TrainedSet[Workspace]
    padding = 0
    """How many passes with no weight this rank must run first, to make as many as the others."""
    can_be_unsynced = True

    def __init__(self, setup: ReducerSetup) -> None:
        self._setup = setup
        self._factor: Tensor | None = None
        self._last_to_run = setup.layout.held[0]
        self._sets: dict[tuple[int, ...], TrainedSet[Workspace]] = {}
        self._statistics: list[Tensor] = []
        self._protected: set[int] = set()
        self.is_synced = True
        self.keeps_graph = False
        """Whether the batch has come with a graph, which a closure will go through again."""

    def begin(self, parameters: list[nn.Parameter]) -> None:
        """Start a sum for these parameters, whose gradients are None."""
        key = tuple(map(id, parameters))  # A task may freeze or thaw parameters as it goes.
        trained = self._sets.pop(key, None)
        if trained is None:
            if len(self._sets) == self._setup.sets_kept:
                del self._sets[next(iter(self._sets))]  # It is the one that was used longest ago.
                self._release_sets()
            trained = self._new_set(parameters)
        self._sets[key] = self._trained = trained
        self._statistics = []
        self._protected.clear()

    def backward(self, number: int, forward: Forward) -> None:
        """Run the micro-batch of that number, and add its gradient and its statistics to the sum."""
        self._run_backward(self._run_forward(forward))
        self._protect_gradients(number)

    def finish(self) -> Tensor | None:
        """Give the parameters the sum over all ranks' micro-batches, and return the sum of the statistics.

        A parameter that no micro-batch has used keeps None as its gradient. The gradients and the statistics may
        lie in memory that the next sum reuses.
        """
        return self._own_statistics() if self._statistics else None

    def close(self) -> None:
        """At the end of a stage."""
        if self._sets:
            self._sets.clear()
            del self._trained
            self._release_sets()

    def own_parts(self, gradients: list[Tensor]) -> list[Tensor]:
        """What this rank holds of the gradients, as plain tensors."""
        return gradients

    def total_norm(self, gradients: list[Tensor], norm: Callable[[list[Tensor]], Tensor]) -> Tensor:
        """That of the whole gradients, given the `norm` of plain tensors."""
        return norm(gradients)

    def stepping(self) -> AbstractContextManager[object]:
        """For the optimizers' step."""
        return nullcontext()

    @contextmanager
    def unsynced(self) -> Iterator[None]:
        """Ranks keep their gradients to themselves, which is only of use for timing what sharing them costs."""
        self.is_synced = False
        try:
            yield
        finally:
            self.is_synced = True

    def _new_set(self, parameters: list[nn.Parameter]) -> TrainedSet[Workspace]:
        members = set(parameters)
        ordered = dict.fromkeys([*(p for model in self._setup.models for p in model.parameters()), *parameters])
        others = [p for p in ordered if p.requires_grad and p not in members]
        return TrainedSet([p for p in ordered if p in members], others)

    def _release_sets(self) -> None:
        """Called when sets have been dropped, which something else may still hold."""

    def _run_forward(self, forward: Forward) -> Tensor:
        with labelled("forward"):
            loss, self._factor, statistics = forward()
        if statistics is not None:
            self._statistics.append(statistics)
        return loss

    def _backward(self, loss: Tensor, inputs: list[Tensor] | None = None) -> None:
        with labelled("backward"):  # Under fp16, Accelerate scales the loss.
            self._setup.accelerator.backward(loss, gradient=self._factor, inputs=inputs, retain_graph=self.keeps_graph)

    def _own_statistics(self) -> Tensor:
        return torch.stack(self._statistics).sum(0) if len(self._statistics) > 1 else self._statistics[0]

    def _run_backward(self, loss: Tensor, more_inputs: Sequence[Tensor] = ()) -> None:
        """Give gradients to the trained parameters, and to no others."""
        trained = self._trained
        if not loss.requires_grad:
            return
        if trained.others:
            trained.inspect(loss)
        try:
            with self._setup.around_backward():
                if not trained.others:
                    self._backward(loss)
                elif trained.has_unusual_graph:  # Reentrant checkpointing rejects `backward(inputs=...)`.
                    with frozen(trained.others):
                        self._backward(loss)
                else:
                    self._backward(loss, inputs=[*trained.parameters, *more_inputs])
        except RuntimeError as error:
            if re.search("ready only once|use_reentrant=True.*incompatible", str(error)):
                raise UsageError(
                    "The loss runs a backward pass of its own, as reentrant checkpointing does, and did not in its "
                    "first step. Pass use_reentrant=False to torch.utils.checkpoint, or switch checkpointing on from "
                    "the start."
                ) from error
            raise

    def _protect_gradients(self, number: int) -> None:
        """Move new gradients out of memory that the next micro-batch would overwrite."""
        if self._setup.gradients_are_overwritten and number != self._last_to_run:
            for parameter in self._trained.parameters:
                if parameter.grad is not None and id(parameter) not in self._protected:
                    parameter.grad = parameter.grad.clone()
                    self._protected.add(id(parameter))


def missing_gradients(parameters: list[nn.Parameter]) -> list[int]:
    return [index for index, parameter in enumerate(parameters) if parameter.grad is None]


def count_as_missing(counts: Tensor, missing: list[int]) -> None:
    """Write 1 at those places. Summed over the ranks, the counts show which parameters no rank has used."""
    if missing:
        counts.index_fill_(0, torch.tensor(missing, device="cpu").to(counts.device, non_blocking=True), 1)


def drop_unused_gradients(parameters: list[nn.Parameter], missing: list[int], counts: Tensor, ranks: int) -> None:
    """Optimizers pass over None, but would decay a weight on zeros. Only a rank with a missing one reads the counts."""
    if missing:
        ranks_without = counts.tolist()
        for index in missing:
            if ranks_without[index] == ranks:
                parameters[index].grad = None


def has_sparse_gradient(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse


@contextmanager
def frozen(parameters: list[nn.Parameter]) -> Iterator[None]:
    learning = [parameter for parameter in parameters if parameter.requires_grad]
    for parameter in learning:
        parameter.requires_grad = False
    try:
        yield
    finally:
        for parameter in learning:
            parameter.requires_grad = True


def nodes_behind(tensors: Iterable[Tensor]) -> Iterator[Node]:
    """Those of the graphs that have made the tensors."""
    seen = set()
    waiting = [tensor.grad_fn for tensor in tensors]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            waiting += [parent for parent, _ in node.next_functions]


def _is_unusual(loss: Tensor) -> bool:
    return any(
        re.search("Checkpoint|Reversible", node.name()) or gives_sparse_gradient(node) for node in nodes_behind([loss])
    )
