"""Running sharded models while keeping the ranks in step.

Every gather and every sum of gradients is a collective. If ranks reached different ones, they would hang, or mix the
weights of two blocks. So before each, the ranks' hosts tell each other which it is, which does not wait for a GPU. In
training they must agree. Without gradients, each rank takes part in the others' gathers, and then goes on with its own.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import Any, Literal, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from trainer.core.console import announcing_wait
from trainer.core.distributed import shared_timeout
from trainer.core.errors import UNSHARDED_USE, UsageError
from trainer.core.progress import heartbeat
from trainer.core.shards import cut_own_rows, mesh_of, own_part
from trainer.libraries.fsdp_internals import ParameterGroup
from trainer.libraries.torch_internals import count_changes, foreach_norm, foreach_sub
from trainer.parallel.fsdp.hooks import WholeTensors

T = TypeVar("T")
_Mode = Literal["forward", "backward", "inference"]
_WHOLE_TENSOR, _DONE, _END_OF_HOOK = -1, 2**30, 2**30 + 1
"""What a rank may vote for, beside the number of a block's gather or sum."""
_PASSES_COMPARED = 3


class Lockstep:
    def __init__(self, names: Mapping[nn.Module, str]) -> None:
        """Every rank must make it, `watch` each sharded module, the root last, and then `start`."""
        self._names = names
        self._votes = cast(dist.ProcessGroup, dist.new_group(backend="gloo"))
        shared_timeout.extend_to([self._votes])
        self._units: list[Any] = []
        self._groups: list[ParameterGroup] = []
        self._group_names: list[str] = []
        self._widest = 0
        self._mode: _Mode | None = None
        self._trained: Collection[Tensor] = ()
        self._is_on_one_rank = False
        self._training_passes = 0
        self._versions: dict[Tensor, int] = {}
        self._have_changed: dict[int, Tensor] = {}
        self.whole_tensors = WholeTensors(self._before_gathering_tensor)

    def watch(self, unit: FSDPModule) -> None:
        self._units.append(unit)
        if group := ParameterGroup.of(unit):
            number = len(self._groups)
            group.call_before(
                gathering=functools.partial(self._before_gathering, number),
                backward=self._before_backward,
                summing=functools.partial(self._align_gradients, number),
                freeing=functools.partial(self._check_unchanged, number),
            )
            self._groups.append(group)
            self._group_names.append(self._names.get(cast(nn.Module, unit), "a block"))
            self._widest = max(self._widest, len(group.weights))

    def start(self) -> None:
        self._root = self._units[-1]
        with torch.no_grad(), self._in_mode("forward"):  # The first pass tells FSDP2 which module is the root.
            self._root(lambda: None)

    # ---- Passes and hooks ----

    def run_training_pass(
        self, forward: Callable[[], Tensor], backward: Callable[[Tensor], None], trained: Collection[Tensor]
    ) -> None:
        """One micro-batch on every rank. The sum of their gradients is added to those of the `trained` parameters."""
        self._trained = trained
        with self._in_mode("forward"):
            loss = self._root(forward)
            self._mode = "backward"
            backward(loss)
            self._agree(_DONE)
        self._training_passes += 1

    def as_hook(self, method: Callable[..., T]) -> Callable[..., T]:
        """In the result, weights act as whole tensors, and a rank may call a model though the others do not."""

        @functools.wraps(method)
        def hook(*args: Any, **kwargs: Any) -> T:
            if self._mode:
                return method(*args, **kwargs)
            with self.whole_tensors.active():
                result = method(*args, **kwargs)
            with self.whole_tensors.paused():
                self._take_part_until(_END_OF_HOOK)
            return result

        return hook

    @contextmanager
    def inference(self) -> Iterator[None]:
        """Every rank must enter it. Inside, each may call the models as often as it likes, with no gradients."""
        if self._is_on_one_rank:
            raise UsageError(
                "With --shard, a model cannot be called in compute_metrics, which runs only on rank 0. Call it in "
                "eval_step, or on every rank in end_evaluation."
            )
        if self._mode:
            yield
            return
        with torch.no_grad(), self._in_mode("inference"):
            with announcing_wait("With --shard, every rank must call the model, and this one is waiting for the rest."):
                self._root.unshard()
            try:
                yield
            finally:
                self._reshard(self._units[:-1])
                self._take_part_until(_DONE)

    @contextmanager
    def on_one_rank(self) -> Iterator[None]:
        """For a task's code that the other ranks do not run, where calling a model would wait for them for ever."""
        self._is_on_one_rank = True
        try:
            with self.whole_tensors.active():
                yield
        finally:
            self._is_on_one_rank = False

    def callable_anywhere(self, forward: Callable[..., T]) -> Callable[..., T]:
        @functools.wraps(forward)
        def call(*args: Any, **kwargs: Any) -> T:
            with self.inference():
                return forward(*args, **kwargs)

        return call

    def any_rank_has(self, flags: list[bool]) -> list[bool]:
        votes = torch.tensor(flags, dtype=torch.uint8, device="cpu")
        dist.all_reduce(votes, dist.ReduceOp.MAX, self._votes)
        return votes.bool().tolist()

    # ---- Before FSDP2's collectives ----

    def _before_gathering(self, number: int) -> None:
        if self._mode == "inference":
            self._take_part_until(number)
        elif self._mode:
            self._agree(number)
        else:
            raise UsageError(UNSHARDED_USE)

    def _before_backward(self) -> None:
        if self._mode != "backward":
            raise UsageError(
                "With --shard, a loss cannot run a backward pass of its own, as a gradient penalty does with "
                "torch.autograd.grad. Train that task without --shard."
            )

    @torch.no_grad()
    def _check_unchanged(self, number: int) -> None:
        """A change to a gathered weight is lost when it is freed.

        A change through `.data` leaves the version as it is. Finding one waits for the device, so after the first
        passes the differences are only added up there, for `refuse_lost_changes` to read.
        """
        if self._mode not in ("forward", "backward"):
            return
        for shard, gathered, layer, name in self._groups[number].weights:
            assert gathered is not None
            has_changed = self._versions.setdefault(gathered, count_changes(gathered)) != count_changes(gathered)
            if self._training_passes < _PASSES_COMPARED:
                own = cut_own_rows(gathered, mesh_of([shard]))
                has_changed |= not torch.allclose(own, own_part(shard), 0, 0, equal_nan=True)
            if has_changed:
                raise _changed_error(f"{self._names.get(layer, 'the EMA')}.{name}")
        if self._training_passes >= _PASSES_COMPARED:
            self._add_differences(number)

    def _add_differences(self, number: int) -> None:
        pairs = [(weight.gathered, weight.shard) for weight in self._groups[number].weights]
        mesh = mesh_of([pairs[0][1]])
        pairs = [(cut_own_rows(gathered, mesh), own_part(shard)) for gathered, shard in pairs if gathered is not None]
        if pairs := [pair for pair in pairs if pair[1].numel() and pair[1].is_floating_point()]:
            differences = foreach_sub(*map(list, zip(*pairs, strict=True)))
            has_changed = (torch.stack(foreach_norm(differences, 1)) > 0).any()
            self._have_changed[number] = has_changed | self._have_changed.get(number, False)

    def refuse_lost_changes(self) -> None:
        """Every rank must call it."""
        own = [bool(self._have_changed.get(number, False)) for number in range(len(self._groups))]
        for name in compress(self._group_names, self.any_rank_has(own)):
            raise _changed_error(f"a weight of {name}")

    def _before_gathering_tensor(self) -> None:
        if self._is_on_one_rank:
            raise UsageError(
                "With --shard, a whole weight cannot be read in compute_metrics, which runs only on rank 0. Read it "
                "on every rank in end_evaluation."
            )
        self._vote(_WHOLE_TENSOR)

    def _align_gradients(self, number: int) -> None:
        """FSDP2 sums the gradients that exist, so all ranks need the same ones. One that no rank has stays None."""
        weights = self._groups[number].weights
        gathered = [weight.gathered for weight in weights]
        for weight in weights:
            if weight.gathered is not None and weight.shard not in self._trained:
                weight.gathered.grad = None
        wanted = self._agree(
            len(self._groups) + number, [each is not None and each.grad is not None for each in gathered]
        )
        for each, is_wanted in zip(gathered, wanted, strict=False):
            if is_wanted and each is not None and each.grad is None:
                each.grad = torch.zeros(each.shape, dtype=each.dtype, device=each.device)

    # ---- Votes ----

    def _agree(self, collective: int, flags: Sequence[bool] = ()) -> list[int]:
        """Make sure that all ranks are at the same collective. Returns which of the flags any rank has raised."""
        highest, negated_lowest, *raised = self._vote(collective, flags)
        if highest != -negated_lowest:
            name = self._group_names[-negated_lowest % len(self._groups)]
            raise UsageError(
                f"With --shard, every micro-batch must run the same blocks, and {name} was run or used on some ranks "
                "only, as with LayerDrop or a choice among experts. Override blocks_to_shard to name modules that "
                "always run, with such choices inside them."
            )
        return raised

    def _take_part_until(self, own: int) -> None:
        """Gather the blocks that other ranks ask for, lowest first, until it is the turn of this rank's."""
        while (lowest := -self._vote(own)[1]) != own:
            if lowest < len(self._groups):
                self._groups[lowest].gather_for_others()
            heartbeat()

    def _vote(self, collective: int, flags: Sequence[bool] = ()) -> list[int]:
        values = [collective, -collective, *flags, *[0] * (self._widest - len(flags))]
        votes = torch.tensor(values, dtype=torch.int32, device="cpu")
        dist.all_reduce(votes, dist.ReduceOp.MAX, self._votes)
        if -votes[1] == _WHOLE_TENSOR != votes[0]:
            raise UsageError(
                "With --shard, every rank must take part in reading a whole weight or gradient, as for its norm, and a "
                "hook has read one on some ranks only. Compute the value on every rank, and then use it on rank 0."
            )
        return votes.tolist()

    @contextmanager
    def _in_mode(self, mode: _Mode) -> Iterator[None]:
        with self.whole_tensors.paused():
            self._mode = mode
            try:
                yield
            finally:
                self._mode = None
                self._reshard(self._units)
                for group in self._groups:
                    group.forget_forward_passes()

    def _reshard(self, units: list[FSDPModule]) -> None:
        for unit in units:
            unit.reshard()


def _changed_error(weight: str) -> UsageError:
    return UsageError(
        f"With --shard, a forward pass cannot change a weight in place, and one has changed {weight}. Change it in "
        "after_step, or make it a buffer."
    )
