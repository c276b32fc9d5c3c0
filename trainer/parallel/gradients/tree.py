"""For --bitwise: summing gradients in a fixed tree over the micro-batches, whichever ranks hold them.

Each rank holds consecutive micro-batches, and adds up the subtrees that lie wholly among them. Each rank then receives
one slice of every subtree's sum, finishes the tree for that slice, and gives the result to all the others.
"""

import math
from functools import reduce
from itertools import zip_longest

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainer.core.errors import UsageError
from trainer.libraries.torch_internals import foreach_copy_
from trainer.parallel.gradients.local import (
    Forward,
    GradientReducer,
    ReducerSetup,
    TrainedSet,
    count_as_missing,
    drop_unused_gradients,
    has_sparse_gradient,
    missing_gradients,
)
from trainer.parallel.tree_sum import Subtree, TreeSum


class TreeReducer(GradientReducer["_Vectors"]):
    def __init__(self, setup: ReducerSetup) -> None:
        super().__init__(setup)
        for name, layer in (named for model in setup.models for named in model.named_modules()):
            if isinstance(layer, nn.SyncBatchNorm):
                raise UsageError(
                    f"--bitwise cannot be used with the SyncBatchNorm layer {name}, whose statistics depend on the "
                    "number of ranks. Use BatchNorm, or remove --bitwise."
                )
            if has_sparse_gradient(layer) and layer.weight.requires_grad:
                raise UsageError(
                    f"--bitwise cannot sum the sparse gradient of the layer {name}. Build it with sparse=False, or "
                    "remove --bitwise."
                )
        self._subtrees_by_rank = [self._subtrees_of(rank) for rank in range(setup.layout.ranks)]

    def begin(self, parameters: list[nn.Parameter]) -> None:
        super().begin(parameters)
        self._vectors = self._trained.workspace
        self._tree = TreeSum(self._vectors.add, self._setup.layout.micro_batches)
        self._missing = set(range(len(self._trained.parameters)))

    def backward(self, number: int, forward: Forward) -> None:
        self._run_backward(self._run_forward(forward))
        self._missing.intersection_update(missing_gradients(self._trained.parameters))
        vector = self._vectors.take()
        vector.move_gradients_in(self._trained.parameters, self._statistics.pop() if self._statistics else None)
        self._tree.add_term(number, vector)

    def finish(self) -> Tensor | None:
        layout, parameters = self._setup.layout, self._trained.parameters
        missing = sorted(self._missing)
        count_as_missing(next(iter(self._tree.sums.values())).missing_counts, missing)
        is_shared = layout.ranks > 1 and self.is_synced
        total = self._sum_over_ranks() if is_shared else self._tree.total()
        for parameter, gradient in zip(parameters, total.gradients, strict=True):
            parameter.grad = gradient if gradient.dtype == parameter.dtype else gradient.to(parameter.dtype)
        drop_unused_gradients(parameters, missing, total.missing_counts, layout.ranks if is_shared else 1)
        self._vectors.give_back(total)  # It is next written to when these gradients have been reset.
        return total.statistics if layout.micro_batches > 1 else None

    def _sum_over_ranks(self) -> "_Vector":
        """In each round, every rank that has another subtree sends each rank its slice of that subtree's sum."""
        ranks, rank = self._setup.layout.ranks, self._setup.layout.rank
        size = self._vectors.size // ranks
        inboxes = []
        arrivals: dict[Subtree, Tensor] = {}
        for subtrees in zip_longest(*self._subtrees_by_rank):
            inboxes.append(self._vectors.take())
            arriving = [subtree for subtree in subtrees if subtree]
            received = inboxes[-1].flat[: size * len(arriving)]
            own = self._tree.sums.pop(subtrees[rank]) if subtrees[rank] else None
            sent = own.flat if own else received.new_empty(0)
            received_sizes = [size if subtree else 0 for subtree in subtrees]
            dist.all_to_all_single(received, sent, received_sizes, [len(sent) // ranks] * ranks)
            if own:
                self._vectors.give_back(own)
            arrivals |= zip(arriving, received.split(size), strict=True)

        # Every rank sent in the first round, so that inbox has a slice for each. This rank's collects the whole sum.
        total, *others = inboxes
        slices = [arrivals[subtrees[0]] for subtrees in self._subtrees_by_rank]
        tree = TreeSum[Tensor](lambda a, b: b.add_(a) if b is slices[rank] else a.add_(b))
        for subtree, piece in arrivals.items():
            tree.add_subtree(subtree, piece)
        tree.total()
        # Broadcasts work in place. gloo's all-gather makes two copies, which take as long as the sending.
        sending = [dist.broadcast(piece, source, async_op=True) for source, piece in enumerate(slices)]
        for work in filter(None, sending):
            work.wait()
        for inbox in others:
            self._vectors.give_back(inbox)
        return total

    def _subtrees_of(self, rank: int) -> list[Subtree]:
        layout = self._setup.layout
        tree = TreeSum[None](lambda earlier, later: None, layout.micro_batches)
        for number in layout.held_by(rank):
            tree.add_term(number, None)
        return list(tree.sums)

    def _new_set(self, parameters: list[nn.Parameter]) -> TrainedSet["_Vectors"]:
        trained = super()._new_set(parameters)
        trained.workspace = _Vectors(trained.parameters, self._setup.no_statistics, self._setup.layout.ranks)
        return trained


class _Vector:
    """All the gradients in one flat tensor, followed by the statistics and the counts of missing gradients."""

    def __init__(self, flat: Tensor, parameters: list[nn.Parameter], sizes: list[int]) -> None:
        self.flat = flat
        *pieces, self.statistics, self.missing_counts, _ = flat.split([*sizes, len(flat) - sum(sizes)])
        self.gradients = [_laid_out_like(parameter, piece) for parameter, piece in zip(parameters, pieces, strict=True)]

    def move_gradients_in(self, parameters: list[nn.Parameter], statistics: Tensor | None) -> None:
        places, gradients = [], []
        for place, parameter in zip(self.gradients, parameters, strict=True):
            gradient, parameter.grad = parameter.grad, None
            if gradient is None:
                place.zero_()
            else:
                places.append(place)
                gradients.append(gradient.to_dense() if gradient.is_sparse else gradient)
        if places:
            foreach_copy_(places, gradients)
        if statistics is not None:
            self.statistics.copy_(statistics)
        self.missing_counts.zero_()


class _Vectors:
    """The vectors for one set of parameters. They are reused, because new memory and new views both take time."""

    def __init__(self, parameters: list[nn.Parameter], no_statistics: Tensor, ranks: int) -> None:
        self._parameters = parameters
        self._dtype = reduce(torch.promote_types, {p.dtype.to_real() for p in parameters}, no_statistics.dtype)
        self._sizes = [_room_for(parameter) for parameter in parameters] + [len(no_statistics), len(parameters)]
        self.size = ranks * math.ceil(sum(self._sizes) / ranks)
        self._free: list[_Vector] = []

    def take(self) -> _Vector:
        if self._free:
            return self._free.pop()
        flat = torch.zeros(self.size, dtype=self._dtype, device=self._parameters[0].device)
        return _Vector(flat, self._parameters, self._sizes)

    def give_back(self, vector: _Vector) -> None:
        self._free.append(vector)

    def add(self, earlier: _Vector, later: _Vector) -> _Vector:
        earlier.flat.add_(later.flat)
        self.give_back(later)
        return earlier


def _room_for(parameter: nn.Parameter) -> int:
    """A multiple of four numbers, so that every gradient is aligned for vector instructions and for complex views."""
    return 4 * math.ceil(parameter.numel() * (1 + parameter.is_complex()) / 4)


def _laid_out_like(parameter: nn.Parameter, piece: Tensor) -> Tensor:
    """Fused optimizers assume that a gradient has its parameter's strides."""
    numbers = torch.view_as_complex(piece.view(-1, 2)) if parameter.is_complex() else piece
    return numbers.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride())
