"""torch's profiler around some steps, and what its events say of where their time went."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from time import perf_counter
from typing import Any, get_args

import torch
from torch.autograd import DeviceType

from trainer.core.console import as_text
from trainer.core.files import writing
from trainer.core.labels import Part
from trainer.core.ownership import OwnFiles, temporary_folder

_OPERATIONS_SHOWN = 10


class Profile:
    """It records from when it is made until `stop`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # It would print a line whenever it starts or stops.
        activities = [torch.profiler.ProfilerActivity.CPU] if device.type == "cpu" else None
        self._profiler = torch.profiler.profile(activities=activities, record_shapes=True, acc_events=True)
        self._profiler.start()
        self._began = self._now()
        self.seconds = 0.0

    def stop(self) -> None:
        self.seconds = self._now() - self._began
        self._profiler.stop()

    def write_trace(self, files: OwnFiles, name: str) -> None:
        with writing(files.folder / name), temporary_folder(files.folder) as scratch:
            self._profiler.export_chrome_trace(str(file := Path(scratch, name)))  # It compresses by the file's ending.
            files.put(name, file)

    def seconds_in_kernels(self) -> float:
        return sum(self._seconds_by_kernel().values())

    def as_table(self, steps: int) -> str:
        def rows(heading: str, seconds: Mapping[str, float]) -> str:
            shown = seconds.items()
            return as_text(
                [
                    {heading: name, "ms/step": 1000 * each / steps, "share": f"{each / self.seconds:5.0%}"}
                    for name, each in shown
                ]
            )

        parts = self._seconds_by_part()
        parts["other"] = max(0, self.seconds - sum(parts.values()))
        kernels = {name[:60]: each for name, each in self._seconds_by_kernel().most_common(_OPERATIONS_SHOWN)}
        return f"{rows('on the host', parts)}\n\n{rows('kernel', kernels)}"

    def _seconds_by_part(self) -> dict[str, float]:
        """Each without the parts that lie inside it."""
        seconds = dict.fromkeys(get_args(Part), 0.0)
        for event in self._events(DeviceType.CPU):
            if event.name in seconds:
                seconds[event.name] += event.cpu_time_total / 1e6
                for outer in [each for each in _callers(event) if each.name in seconds][:1]:
                    seconds[outer.name] -= event.cpu_time_total / 1e6
        return {part: each for part, each in seconds.items() if each}

    def _seconds_by_kernel(self) -> Counter[str]:
        """On a CPU, a kernel is an operation of torch's that no other has called."""
        seconds: Any = Counter()
        for event in self._profiler.events() or ():
            if self._device.type == "cpu":
                is_kernel = _is_operation(event) and not any(map(_is_operation, _callers(event)))
            else:
                is_kernel = event.device_type != DeviceType.CPU and not event.is_user_annotation
            if is_kernel:
                seconds[event.name] += event.time_range.elapsed_us() / 1e6
        return seconds

    def _events(self, kind: DeviceType) -> Iterator[Any]:
        return (event for event in self._profiler.events() or () if event.device_type == kind)

    def _now(self) -> float:
        torch.get_device_module(self._device).synchronize()
        return perf_counter()


def _is_operation(event: Any) -> bool:
    return event.name.startswith(("aten::", "CompiledFunction"))


def _callers(event: Any) -> Iterator[Any]:
    while event := event.cpu_parent:
        yield event
