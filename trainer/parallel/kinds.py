"""How the ranks work together. One of these is chosen when a Trainer is made, and nothing else asks which."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Protocol, TypeVar

from accelerate import Accelerator
from torch import Tensor, nn

from trainer.core.devices import describe_arithmetic, one_thread
from trainer.core.distributed import on_main
from trainer.core.errors import UsageError
from trainer.core.layout import Layout
from trainer.models.ema import Ema, ShardedEma
from trainer.parallel.gradients.ddp import DDPReducer
from trainer.parallel.gradients.local import GradientReducer, ReducerSetup
from trainer.parallel.gradients.tree import TreeReducer
from trainer.settings.config import TrainerSettings

if TYPE_CHECKING:
    from trainer.parallel.fsdp.sharded_models import ShardedModels

T = TypeVar("T")


class Log(Protocol):
    def info(self, *lines: str) -> None: ...

    def warning(self, line: str) -> None: ...


class Parallel:
    """A single process. The other ways override what differs."""

    splits_weights = False
    """Whether each rank holds only a part of each weight, so that all must take part in any call of a model."""
    keeps_order = False
    """Whether sums are made in an order that does not depend on the ranks, each of which holds consecutive batches."""

    def __init__(self, accelerator: Accelerator, settings: TrainerSettings) -> None:
        self.accelerator = accelerator
        self.settings = settings

    def layout(self, micro_batches: int) -> Layout:
        return Layout(micro_batches, self.accelerator.num_processes, self.accelerator.process_index, self.keeps_order)

    def arithmetic(self) -> dict[str, str]:
        """What must be the same on every rank, and on resuming."""
        return {}

    def building(self) -> AbstractContextManager[None]:
        """For building models, loaders and optimizers."""
        return nullcontext()

    def place(self, shard: Callable[[], "ShardedModels"], log: Log) -> None:
        """Every rank calls it before the models are first used together."""

    def reducer(self, setup: ReducerSetup) -> GradientReducer:
        return GradientReducer(setup)

    def ema(self, model: nn.Module, decay: float, frozen: Collection[Tensor]) -> Ema:
        return Ema(model, decay, frozen)

    def as_hook(self, method: Callable[..., T]) -> Callable[..., T]:
        """A task's method, in which the weights act as whole tensors."""
        return method

    def inference(self) -> AbstractContextManager[None]:
        """Inside, each rank may call the models as often as it likes, with no gradients."""
        return nullcontext()

    def on_one_rank(self) -> AbstractContextManager[None]:
        """For a task's code that the other ranks do not run."""
        return nullcontext()

    def read_weights(self, read: Callable[[], T]) -> T:
        """Call `read` on the ranks that must read a file of weights themselves."""
        return on_main(self.accelerator, read)

    def set_aside(self, tensor: Tensor) -> Tensor:
        """Where a copy of a weight is kept for a while."""
        return tensor.cpu()

    def check_gather(self, layout: Layout) -> None:
        if layout.micro_batches != layout.ranks:
            raise UsageError(
                f"self.gather needs one micro-batch on each rank, but there are {layout.micro_batches} on "
                f"{layout.ranks}. Unset --micro-batch-size and --grad-accum-steps."
            )

    def check_before_saving(self) -> None:
        """Every rank calls it."""

    def warnings(self, uses_torchmetrics: bool) -> Iterator[str]:
        yield from ()


class Replicated(Parallel):
    """Every rank has the whole models, and Accelerate's DDP sums their gradients."""

    def reducer(self, setup: ReducerSetup) -> GradientReducer:
        return DDPReducer(setup)


class Tree(Parallel):
    """For --bitwise: every sum follows one fixed tree, whatever the number of ranks."""

    keeps_order = True

    def arithmetic(self) -> dict[str, str]:
        return describe_arithmetic(self.accelerator.device)

    def building(self) -> AbstractContextManager[None]:
        return one_thread()  # An orthogonal matrix, say, depends on the threads.

    def reducer(self, setup: ReducerSetup) -> GradientReducer:
        return TreeReducer(setup)

    def check_gather(self, layout: Layout) -> None:
        raise UsageError(
            "--bitwise cannot be used with self.gather, which ties the run to one number of ranks. Use "
            "--deterministic, with which it resumes bit for bit on that number."
        )

    def warnings(self, uses_torchmetrics: bool) -> Iterator[str]:
        if uses_torchmetrics:
            yield "torchmetrics sums each rank's batches separately, so --bitwise does not hold for its values."


class Sharded(Parallel):
    """For --shard: FSDP2 leaves each rank its rows of every weight."""

    splits_weights = True
    _models: "ShardedModels"

    def place(self, shard: Callable[[], "ShardedModels"], log: Log) -> None:
        if "_models" not in vars(self):  # They stay sharded for a second `fit`.
            self._models = shard()
            log.info(f"Sharded    {self._models.description}")
            if not self._models.block_count:
                log.warning("no blocks were found, so each pass gathers the whole model. Override blocks_to_shard.")

    def reducer(self, setup: ReducerSetup) -> GradientReducer:
        from trainer.parallel.gradients.sharded import ShardedReducer  # FSDP2 takes a while to import.

        return ShardedReducer(setup, self._models)

    def ema(self, model: nn.Module, decay: float, frozen: Collection[Tensor]) -> Ema:
        assert self._models.copy_for_ema
        return ShardedEma(model, decay, frozen, self._models.copy_for_ema)

    def as_hook(self, method: Callable[..., T]) -> Callable[..., T]:
        return self._models.lockstep.as_hook(method)

    def inference(self) -> AbstractContextManager[None]:
        return self._models.lockstep.inference()

    def on_one_rank(self) -> AbstractContextManager[None]:
        return self._models.lockstep.on_one_rank()

    def check_before_saving(self) -> None:
        self._models.lockstep.refuse_lost_changes()

    def read_weights(self, read: Callable[[], T]) -> T:
        return read()  # Each rank reads its own rows.

    def set_aside(self, tensor: Tensor) -> Tensor:
        return tensor.detach()  # A shard stays on its device.


def choose_parallel(accelerator: Accelerator, settings: TrainerSettings) -> Parallel:
    if settings.bitwise:
        return Tree(accelerator, settings)
    if accelerator.num_processes == 1:
        return Parallel(accelerator, settings)
    return (Sharded if settings.shard else Replicated)(accelerator, settings)
