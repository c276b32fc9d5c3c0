"""Measuring time, FLOPs and peak memory."""

import gc
import math
import re
import statistics
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import psutil
import torch
from accelerate import Accelerator
from torch.utils.flop_counter import FlopCounterMode, conv_flop_count, sdpa_backward_flop_count, sdpa_flop_count

from trainer.core.distributed import reduce
from trainer.core.launch.command import release_free_memory

_MAX_WINDOWS, _MIN_WINDOWS = 7, 3


class Timing(NamedTuple):
    seconds: float
    """The median time of one step."""
    spread: float
    """The range of the windows' times, as a share of the median."""


class Clock(NamedTuple):
    accelerator: Accelerator
    seconds: float
    steps: int | None
    """If set, the number of steps to time, however long that takes."""

    def time(self, step: Callable[[], object], warm_up: int, burst: int = 1) -> Timing:
        """Time windows of steps. The device is waited for only between windows.

        Loader workers deliver batches in bursts of `burst` steps, so a window is a whole number of bursts.
        """
        self._window(step, warm_up)
        if self.steps:
            windows = min(_MAX_WINDOWS, self.steps)
            length = math.ceil(self.steps / windows)
        else:
            estimate = self._window(step, burst)
            windows = min(_MAX_WINDOWS, max(_MIN_WINDOWS, int(self.seconds / estimate / burst)))
            length = max(1, int(self.seconds / windows / estimate))
        times = [self._window(step, burst * math.ceil(length / burst)) for _ in range(windows)]
        median = statistics.median(times)
        return Timing(median, (max(times) - min(times)) / median)

    def _window(self, step: Callable[[], object], steps: int) -> float:
        """The slowest rank's seconds for a step."""
        began = self._now()
        for _ in range(steps):
            step()
        return reduce(self.accelerator, self._now() - began, "max") / steps

    def _now(self) -> float:
        torch.get_device_module(self.accelerator.device).synchronize()
        return perf_counter()


def flop_counter() -> FlopCounterMode:
    """torch's counter with two fixes: it misses CPU attention, and counts a grouped convolution's backward as dense."""

    def convolution_backward(out: Any, inputs: Any, weight: Any, *rest: Any, **_: Any) -> int:
        transposed, wanted = rest[4], rest[-1]
        return conv_flop_count(inputs, weight, out, transposed) * sum(wanted[:2])

    aten = torch.ops.aten
    formulas = {
        aten.convolution_backward: convolution_backward,
        aten._scaled_dot_product_flash_attention_for_cpu: lambda *shapes, **_: sdpa_flop_count(*shapes[:3]),
        aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda *shapes, **_: sdpa_backward_flop_count(
            *shapes[:4]
        ),
    }
    return FlopCounterMode(display=False, custom_mapping=formulas)


@contextmanager
def watching_memory(device: torch.device, local_ranks: int) -> Iterator[Callable[[], int | None]]:
    """Yield a function that gives the peak so far, in bytes: a GPU's allocated memory, or on Linux the process's."""
    gc.collect()
    release_free_memory()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        yield lambda: torch.cuda.max_memory_allocated(device)
    elif device.type == "cpu" and sys.platform == "linux":
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")
        # With a limit, allocating too much raises an error that can be reported, instead of getting the process killed.
        process = psutil.Process()
        share = psutil.virtual_memory().available // local_ranks
        limits = process.rlimit(psutil.RLIMIT_DATA)
        if limits[0] == psutil.RLIM_INFINITY:
            process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + share, limits[1]))
        try:
            yield lambda: 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
        finally:
            process.rlimit(psutil.RLIMIT_DATA, limits)
    else:
        yield lambda: None
