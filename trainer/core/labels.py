"""Naming the parts of a step for torch's profiler."""

from contextlib import AbstractContextManager, nullcontext
from typing import Literal

from torch.profiler import record_function

from trainer.libraries.torch_internals import is_profiling

Part = Literal["data", "forward", "backward", "sums", "optimizer", "after the step", "save", "evaluation"]
_NO_LABEL = nullcontext()


def labelled(part: Part) -> AbstractContextManager[object]:
    """`record_function` takes 10 µs even when nothing is recorded."""
    return record_function(part) if is_profiling() else _NO_LABEL
