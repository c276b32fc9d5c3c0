"""Signals and clocks, which each rank meets at its own moment, turned into decisions that all ranks share."""

import math
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from time import monotonic
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator

from trainer.launch.lifetime import STOP_SIGNALS, seconds_since_launch
from trainer.settings.base import seconds
from trainer.settings.config import FaultSettings


class Stopped(Exception):
    """Leaves the loop once the step is saved."""


class Stops:
    def __init__(self, accelerator: Accelerator, settings: FaultSettings) -> None:
        self.signal = 0
        """As agreed; 0 if none has come."""
        self.out_of_time = False
        self._accelerator, self._settings = accelerator, settings
        limit = settings.time_limit
        self._deadline = monotonic() + seconds(limit) - seconds_since_launch() if limit else math.inf
        self._interval = seconds(settings.save_interval) or math.inf
        self._received, self._received_at, self._saved_at = 0, 0.0, 0.0
        self._group: Any = None

    @property
    def reason(self) -> str | None:
        return signal.Signals(self.signal).name if self.signal else "--time-limit" if self.out_of_time else None

    @contextmanager
    def listening(self) -> Iterator[None]:
        if self._accelerator.num_processes > 1:  # Over the CPU, so that no rank waits for its GPU.
            timeout = timedelta(seconds=seconds(self._settings.hang_timeout))
            self._group = dist.new_group(backend="gloo", timeout=timeout)
        may_handle = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, self._receive) for number in STOP_SIGNALS if may_handle}
        self._saved_at = monotonic()
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)
        if self._group:
            dist.destroy_process_group(self._group)
            self._group = None

    def save_is_due(self, wanted: bool = False) -> bool:
        """Whether any rank wants a save, or has to stop. Every rank calls it after every step."""
        now = monotonic()
        votes = [self._received, now >= self._deadline, wanted or now - self._saved_at >= self._interval]
        if self._group:
            dist.all_reduce(shared := torch.tensor(votes, device="cpu"), dist.ReduceOp.MAX, self._group)
            votes = shared.tolist()
        self.signal, self.out_of_time = votes[0], bool(votes[1])
        if any(votes):
            self._saved_at = now
        return any(votes)

    def pass_signal_on(self) -> None:
        """End the program as the signal would have, so that a loop over runs does not begin the next."""
        if self.signal:
            raise KeyboardInterrupt if self.signal == signal.SIGINT else SystemExit(128 + self.signal)

    def _receive(self, number: int, frame: object) -> None:
        if not self._received:
            self._received, self._received_at = int(number), monotonic()
        elif number == signal.SIGINT and monotonic() - self._received_at > 1:  # A launcher repeats the first at once.
            raise KeyboardInterrupt
