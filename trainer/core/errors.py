"""The failures that we can explain. A command prints their message alone, with no traceback."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from trainer.core.spelling import for_caller

NO_SHARED_MEMORY = (
    "The loader's workers ran out of shared memory. Enlarge /dev/shm (for Docker, --shm-size), "
    "or lower --workers; --workers 0 needs none."
)
UNSHARDED_USE = (
    "With --shard, a block's weights are whole only while the block is called, and the task has used them at another "
    "time. Call the model, or inside a loss or eval_step a whole block. To use a layer or weight on its own, leave "
    "its block out of blocks_to_shard."
)
ALREADY_SHARDED = (
    "This model has been sharded, so each rank holds only its shard. For a whole one, build the model again and load "
    "the run into it: Trainer.load(run, model=new_model)."
)
SHARDING_ADVICE = "If the weights and the optimizer's state do not fit, split them over several ranks with --shard."


class TrainerError(Exception):
    exit_status = 1

    def __str__(self) -> str:
        return for_caller(super().__str__())


class UsageError(TrainerError, ValueError):
    """A setting or an input cannot be used. The message says which, and what to do."""

    exit_status = 2


class AnotherRunError(UsageError):
    """The run that is stored is not the one that is being started. --restart then begins anew."""

    def __init__(self, finding: str, remedy: str = "") -> None:
        super().__init__(f"{finding} {remedy}".rstrip())
        self.finding = for_caller(finding)


class OutOfMemory(UsageError):
    pass


class DivergedError(TrainerError, ArithmeticError):
    """Training has stopped giving finite numbers."""

    def __init__(self, message: str, samples: dict[str, list[str]] | None = None) -> None:
        super().__init__(message)
        self.samples = samples or {}
        """The samples of the last skipped step, for each stream."""


def flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def suggestion(mistyped: str, known: Iterable[str]) -> str:
    """A " Did you mean ...?" sentence that names the closest known word. Empty if no word is close."""
    nearest = difflib.get_close_matches(mistyped, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def first_few(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + (" and others" if len(names) > most else "")


def check_names(method: str, built: Any, kind: type) -> None:
    """Check that a task's method has returned a dict of `kind` objects, whose keys can be used as file names."""
    if not isinstance(built, Mapping) or not built or not all(isinstance(item, kind) for item in built.values()):
        raise UsageError(
            f"{method} must return a dict of at least one {kind.__name__} by name, but gave {built!r:.80}."
        )
    for name in built:
        if not str(name).isidentifier() or name.endswith("_ema"):
            raise UsageError(f"{method} gave the name {name!r}. Use a Python identifier that does not end in _ema.")


@contextmanager
def explaining_failures(timeout: object) -> Iterator[None]:
    """Explain gloo's errors and dead loader workers. NCCL's timeout ends the process, with a message of its own."""
    try:
        with explaining_dead_workers():
            yield
    except (MemoryError, RuntimeError) as error:
        if "mixed torch.Tensor and DTensor" in str(error):
            raise UsageError(UNSHARDED_USE) from error
        if isinstance(error, MemoryError):  # Python's or numpy's. Tensors, and so weights, raise a RuntimeError.
            raise OutOfMemory(f"Out of main memory for the data or other Python objects. {error}".strip()) from error
        if is_out_of_memory(error):
            raise OutOfMemory(f"Out of memory outside a forward or backward pass. {SHARDING_ADVICE}") from error
        if re.search(r"Timed out waiting \d+ms", str(error)):
            raise TrainerError(
                f"A rank hangs: another has waited {timeout} for it. If a step or an evaluation really takes "
                "that long, raise --hang-timeout."
            ) from error
        if re.search(r"gloo.*(Connection (closed|reset) by peer|Broken pipe)", str(error)):
            raise TrainerError(f"Another rank has died. The same command resumes the run. ({error})") from error
        raise


@contextmanager
def explaining_dead_workers() -> Iterator[None]:
    """Explain a dead loader worker. torch raises that error from a signal handler, so it can appear anywhere."""
    try:
        yield
    except RuntimeError as error:
        messages = f"{error} {error.__cause__}"
        if not re.search(r"DataLoader worker \(pid.*(killed by signal|exited unexpectedly)", messages):
            raise
        if "shared memory" in messages:
            raise UsageError(NO_SHARED_MEMORY) from error
        how = re.search(r"killed by signal: [\w ]+", messages)
        raise TrainerError(
            f"A data loader worker has died{f' ({how[0]})' if how else ''}. Most often the system has run out of "
            "memory: lower --workers or --micro-batch-size. If the dataset's own code crashes, --workers 0 shows "
            "where. The same command resumes the run."
        ) from error


def is_pruning(error: BaseException) -> bool:
    """Whether it is the exception with which Optuna's users end a trial that is not promising."""
    return any(cls.__name__ == "TrialPruned" for cls in type(error).__mro__)


def is_out_of_memory(error: BaseException) -> bool:
    pattern = (
        "out of memory|can't allocate memory|bad_alloc|could not create a (memory|primitive$)"
        "|_ALLOC(ATION)?_FAILED|PT_DEVMEM Allocation failed"  # cuBLAS and cuDNN; Gaudi
    )
    return isinstance(error, MemoryError | OutOfMemory) or bool(re.search(pattern, str(error)))


def is_beyond_kernels(error: BaseException) -> bool:
    """Whether a GPU has no kernel for an input, which most often is too large, or leaves no room for a workspace."""
    pattern = "CUDNN_STATUS_NOT_SUPPORTED|unable to find (an engine|a valid cuDNN algorithm)|fit into 32-bit index math"
    return bool(re.search(pattern, str(error), re.IGNORECASE))


@contextmanager
def explaining_size_errors(what: str, samples: int, settings: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError, ValueError) as error:
        explain_size_error(error, what, samples, settings)
        raise


def explain_size_error(error: Exception, what: str, samples: int, settings: str) -> None:
    """Raise a clearer error if this one was caused by a batch that is too large or too small."""
    if isinstance(error, TrainerError):
        return
    if is_out_of_memory(error):
        raise OutOfMemory(
            f"Out of memory on {what} of {samples} samples. Lower {settings}. {SHARDING_ADVICE}"
        ) from error
    if is_beyond_kernels(error):
        raise OutOfMemory(
            f"The device has no kernel for {what} of {samples} samples, which may be too large. Lower {settings}. "
            f"({error})"
        ) from error
    if "more than 1 value per channel" in str(error):
        raise UsageError(
            f"BatchNorm got one value for each channel from {what} of size {samples}, and needs at "
            f"least two. Raise {settings}, or choose one that divides --batch-size."
        ) from error
