"""One benchmark: the time of a task's loader, its step and both together, and the step's memory and arithmetic."""

import copy
import gc
import math
import re
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from torch.utils.flop_counter import FlopCounterMode, conv_flop_count, sdpa_backward_flop_count, sdpa_flop_count

from trainer.core.containers import map_tensors
from trainer.core.distributed import gather_objects, reduce
from trainer.core.errors import is_out_of_memory
from trainer.core.memory import limited_memory
from trainer.core.ownership import Outputs
from trainer.fit.loop import do_what_is_due, take_step
from trainer.fit.session import Session, open_session
from trainer.fit.stage import Step
from trainer.launch.command import release_free_memory
from trainer.libraries.torch_internals import CPU_ATTENTION, CPU_ATTENTION_BACKWARD
from trainer.reporting.profiling import Profile
from trainer.step.meters import books_of
from trainer.tools.subjects import NO_OUTPUTS, Subject

_ENDLESS = 10**9
_WARM_UP_STEPS = 2
_PROFILED_STEPS = 3
_BENCH_SETTINGS: dict[str, Any] = {
    "eval_every": _ENDLESS,
    "max_skips": _ENDLESS,
    **NO_OUTPUTS,
    **dict.fromkeys(("save_every", "skip_steps", "patience", "fork")),
}
_MAX_WINDOWS, MIN_WINDOWS = 7, 3


class Timing(NamedTuple):
    seconds: float
    """The median time of one step."""
    spread: float
    """The range of the windows' times, as a share of the median."""
    windows: int
    by_rank: list[list[float]]
    """Each rank's own time for a step, in each window."""


@dataclass
class Plan:
    seconds: float
    steps: int | None = None
    step_only: bool = False
    profile: Path | None = None


@dataclass
class Trial:
    """What was measured before the end, or before memory ran out."""

    settings: dict[str, Any]
    device: torch.device
    ranks: int
    model: str | None = None
    is_resident: bool = False
    out_of_memory: bool = False
    was_timed: bool = False
    """Whether the timings are complete. Counting FLOPs comes later, is never compiled, and may need more memory."""
    timings: dict[str, Timing] = field(default_factory=dict)
    samples: dict[str, float] = field(default_factory=dict)
    """The mean number of samples in a timed step, by the timing's name. A batch sampler's steps may differ in it."""
    unit: str | None = None
    units_in_step: float | None = None
    micro_batches: int | None = None
    flops: int = 0
    """The FLOPs of one step, summed over all ranks."""
    peak_memory: int | None = None
    device_seconds: float | None = None
    """How long the device is busy in a step. On a CPU, that is the time inside torch's kernels."""


def run_trial(subject: Subject, changes: dict[str, Any], plan: Plan) -> Trial:
    settings = subject.settings | changes
    if sides := settings.get("train_img_size"):  # An endless run would stay at the first size, so time the largest.
        changes = changes | {"train_img_size": [max(sides)]}
    if settings.get("compile"):  # An earlier trial's shapes would make these dynamic, or use up the recompilations.
        torch.compiler.reset()
    with tempfile.TemporaryDirectory() as folder, subject.task(changes | _BENCH_SETTINGS | {"output": folder}) as task:
        task.log.console.quiet = True
        trial = Trial({}, task.device, task.accelerator.num_processes)
        with watching_memory(task.device) as peak_memory:
            try:
                with open_session(task) as session, session.running(), suppress(_StoppedError):
                    _measure(session, plan, trial, peak_memory)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                trial.out_of_memory = not trial.was_timed
        trial.out_of_memory = any(gather_objects(task.accelerator, trial.out_of_memory))
        trial.settings = task.config.as_dict()
    return trial


class _StoppedError(Exception):
    """A stop signal has arrived. The Trainer passes it on once the run is closed."""


def _measure(session: Session, plan: Plan, trial: Trial, peak_memory: Callable[[], int | None]) -> None:
    trainer, stage = session.task, session.stage
    accelerator, streams = trainer.accelerator, stage.streams
    timings = trial.timings
    clock = Clock(accelerator, plan.seconds, plan.steps)
    loader = next(iter(trainer.loaders.values()))
    samples: defaultdict[str, list[int]] = defaultdict(list)
    trial.micro_batches = streams.layout.micro_batches
    trial.model = type(trainer.model).__name__
    trial.unit = session.runtime.unit
    trial.is_resident = loader.is_resident
    burst = math.ceil(
        max(1, 0 if loader.is_resident else loader.workers) / (streams.layout.micro_batches // trial.ranks)
    )

    length, trainer.progress.phase_length = trainer.progress.phase_length, _ENDLESS
    schedulers_at_start = copy.deepcopy(stage.schedulers.state_dict())

    def step(loaded: Step) -> None:
        if trainer.progress.phase_step % length == 0:  # OneCycleLR raises past its last step.
            stage.schedulers.load_state_dict(schedulers_at_start)
        take_step(stage, loaded._replace(number=trainer.progress.step))
        if stage.updater.reducer.is_synced:  # The ranks would wait for each other in this.
            do_what_is_due(session)
        if session.stops.reason:
            raise _StoppedError

    def load(timing: str) -> Step:
        loaded = next(source)
        samples[timing].append(loaded.samples)
        return loaded

    def load_and_step() -> None:
        step(load("together"))

    with session.steps_of(stage) as source:
        held = load("step")
        if streams.is_drawn:  # It may have been drawn with gradients, whose graph serves one step only.
            held = held._replace(batches=map_tensors(_as_leaf, held.batches))
        step_on_held_batch = partial(step, held)
        timings["step"] = clock.time(step_on_held_batch, _WARM_UP_STEPS)
        if plan.step_only:
            return
        # Each warm-up uses up the batches that the workers have prefetched.
        timings["loader"] = clock.time(partial(load, "loader"), 3 * burst, burst)
        if timings["loader"].seconds <= timings["step"].seconds / 2:
            burst = 1
        counted = _count_units(session)
        timings["together"] = clock.time(load_and_step, burst, burst)
        trial.units_in_step = (_count_units(session) - counted) / len(samples["together"]) or None
        trial.samples = {timing: statistics.fmean(sizes) for timing, sizes in samples.items()}
        peak = peak_memory()
        trial.peak_memory = peak and reduce(accelerator, peak, "max")
        if plan.profile:
            profile = _profile(load_and_step, trainer.device)
            if accelerator.is_main_process:
                profile.write_trace(Outputs(plan.profile.parent), plan.profile.name)
        trial.device_seconds = _device_seconds(_profile(step_on_held_batch, trainer.device), trial)
        trial.was_timed = True
        with torch.compiler.set_stance("force_eager"), flop_counter() as counter:
            step_on_held_batch()
        trial.flops = reduce(accelerator, counter.get_total_flops(), "sum")
        # This comes last, because the ranks' weights drift apart.
        if trial.ranks > 1 and stage.updater.reducer.can_be_unsynced:
            with stage.updater.reducer.unsynced():
                timings["unsynced"] = clock.time(step_on_held_batch, 1)


def _as_leaf(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _count_units(session: Session) -> float:
    books_of(session.task.meters)[1].read()
    return session.units.take_total() * session.stage.updater.has_seen_weight if session.units else 0


def _profile(step: Callable[[], None], device: torch.device) -> Profile:
    profile = Profile(device)
    try:
        for _ in range(_PROFILED_STEPS):
            with torch.profiler.record_function("training step"):
                step()
    finally:
        profile.stop()
    return profile


def _device_seconds(profile: Profile, trial: Trial) -> float | None:
    """The profiler slows the host down, but not a GPU's kernels. It sees none of MPS."""
    step, busy = trial.timings["step"].seconds, profile.seconds_in_kernels()
    return min(step, step * busy / profile.seconds if trial.device.type == "cpu" else busy / _PROFILED_STEPS) or None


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
            estimate = max(self._window(step, burst))
            windows = min(_MAX_WINDOWS, max(MIN_WINDOWS, int(self.seconds / estimate / burst)))
            length = max(1, int(self.seconds / windows / estimate))
        by_window = [self._window(step, burst * math.ceil(length / burst)) for _ in range(windows)]
        times = list(map(max, by_window))
        median = statistics.median(times)
        return Timing(
            median, (max(times) - min(times)) / median, windows, list(map(list, zip(*by_window, strict=True)))
        )

    def _window(self, step: Callable[[], object], steps: int) -> list[float]:
        """Each rank's seconds for a step."""
        began = self._now()
        for _ in range(steps):
            step()
        return gather_objects(self.accelerator, (self._now() - began) / steps)

    def _now(self) -> float:
        torch.get_device_module(self.accelerator.device).synchronize()
        return perf_counter()


def flop_counter() -> FlopCounterMode:
    """torch's counter with two fixes: it misses CPU attention, and counts a grouped convolution's backward as dense."""

    def convolution_backward(out: Any, inputs: Any, weight: Any, *rest: Any, **_: Any) -> int:
        transposed, wanted = rest[4], rest[-1]
        return conv_flop_count(inputs, weight, out, transposed) * sum(wanted[:2])

    formulas = {
        torch.ops.aten.convolution_backward: convolution_backward,
        CPU_ATTENTION: lambda *shapes, **_: sdpa_flop_count(*shapes[:3]),
        CPU_ATTENTION_BACKWARD: lambda *shapes, **_: sdpa_backward_flop_count(*shapes[:4]),
    }
    counter = FlopCounterMode(display=False, custom_mapping=formulas)
    vars(counter)["mod_tracker"] = _NoModules()
    return counter


class _NoModules(nullcontext[None]):
    """Only the total is needed. torch's hooks for each module's share fail on a loss that calls `autograd.grad`."""

    parents = ("Global",)


@contextmanager
def watching_memory(device: torch.device) -> Iterator[Callable[[], int | None]]:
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
        with limited_memory(device):
            yield lambda: 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    else:
        yield lambda: None
