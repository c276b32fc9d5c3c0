"""Turning signals and timers, which each rank sees at a different moment, into shared decisions to save or stop."""

import math
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from time import monotonic
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator

from trainer.core.distributed import SharedFlag, gather_objects
from trainer.core.errors import TrainerError, is_pruning
from trainer.core.progress import heartbeat
from trainer.launch.lifetime import seconds_since_launch, signals_to_handle
from trainer.launch.rendezvous import choose_gloo_interface, master_address
from trainer.launch.watchdog import Watchdog
from trainer.settings.base import seconds
from trainer.settings.config import FaultSettings


class StopRequests:
    def __init__(self, accelerator: Accelerator, settings: FaultSettings) -> None:
        self.reason: str | None = None
        """Why the ranks have agreed to stop: the name of a signal, --time-limit, or pruning."""
        self.flag = SharedFlag(accelerator.device)
        """Raised on a rank that has a signal, is out of time, or wants a save."""
        self.pruning: Exception | None = None
        self._agreed_signal = 0
        self._is_first_poll = True  # Starting up may have used all the time.
        self._accelerator = accelerator
        self._settings = settings
        limit = settings.time_limit
        self._deadline = monotonic() + seconds(limit) - seconds_since_launch() if limit else math.inf
        self._save_interval = seconds(settings.save_interval) or math.inf
        self._received_signal = 0
        self._received_at = self._saved_at = 0.0
        self._group: Any = None
        self._watchdog: Watchdog | None = None

    @contextmanager
    def listening(self, on_hang: Sequence[Callable[[TrainerError], None]]) -> Iterator[None]:
        """Handle the stop signals, and watch for hangs."""
        if self._accelerator.num_processes > 1:  # The ranks vote over gloo, so that no rank waits for its GPU.
            # The main group may be one that the user made, for which no interface has been chosen.
            choose_gloo_interface(gather_objects(self._accelerator, master_address()))
            timeout = timedelta(seconds=seconds(self._settings.hang_timeout))
            self._group = dist.new_group(backend="gloo", timeout=timeout)
        self._saved_at = monotonic()
        with self.noting_signals(), self.watching_for_hangs(on_hang):
            yield
        if self._group:
            dist.destroy_process_group(self._group)
            self._group = None

    @contextmanager
    def noting_signals(self) -> Iterator[None]:
        """A stop signal is kept for the next `poll`."""
        may_handle = threading.current_thread() is threading.main_thread()
        previous = {number: signal.signal(number, self._on_signal) for number in signals_to_handle() if may_handle}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def watching_for_hangs(
        self, on_hang: Sequence[Callable[[TrainerError], None]] = ()
    ) -> AbstractContextManager[None]:
        """End the process if it makes no progress for --hang-timeout. Another thread first calls each `on_hang`."""
        timeout = self._settings.hang_timeout
        # A single process keeps no other waiting, and may be in a long hook, so the default timeout only warns.
        warn_only = self._accelerator.num_processes == 1 and timeout == FaultSettings.hang_timeout
        self._watchdog = Watchdog(seconds(timeout), warn_only=warn_only, on_hang=on_hang)
        return self._watchdog.watching()

    def poll(self, wants_save: bool = False, may_wait: bool = True) -> bool:
        """Agree on `reason`, and return whether to save now. Every rank calls it after every step.

        Voting makes the hosts wait for each other. Unless they `may_wait`, they vote only once the flag shows that a
        rank had a request after the previous step.
        """
        heartbeat()
        now = monotonic()
        save_is_due = wants_save or now - self._saved_at >= self._save_interval
        votes = [self._received_signal, now >= self._deadline, save_is_due]
        if self._group:
            if not (self.flag.may_be_raised() or may_wait or self._is_first_poll):
                self.flag.send(any(votes), self._group)
                return False
            shared = torch.tensor(votes, device="cpu")
            dist.all_reduce(shared, dist.ReduceOp.MAX, self._group)
            votes = shared.tolist()
            self.flag.lower()
            self._is_first_poll = False
        if not any(votes):
            return False
        self._agreed_signal, is_out_of_time, _ = votes
        if self._agreed_signal:
            self.reason = signal.Signals(self._agreed_signal).name
        elif is_out_of_time:
            self.reason = "--time-limit"
        self._saved_at = now
        return True

    @contextmanager
    def deferring_pruning(self) -> Iterator[None]:
        """A hook that prunes the trial stops the run as a signal does, so its evaluation is still saved and logged."""
        try:
            yield
        except Exception as error:
            if not is_pruning(error):
                raise
            self.reason, self.pruning = "pruning", error

    def pass_signal_on(self) -> None:
        """End the program as the signal would have, so that a loop over runs does not begin the next."""
        if self.pruning:
            raise self.pruning
        if self._agreed_signal:
            raise KeyboardInterrupt if self._agreed_signal == signal.SIGINT else SystemExit(128 + self._agreed_signal)

    def _on_signal(self, number: int, frame: object) -> None:
        if self._watchdog:
            self._watchdog.note_stop_signal()
        if not self._received_signal:
            self._received_signal = int(number)
            self.flag.is_raised = True  # On a CPU, this step's gradients may still carry it.
            self._received_at = monotonic()
        elif number == signal.SIGINT and monotonic() - self._received_at > 1:
            # A second Ctrl-C stops at once. One within a second is only the launcher passing on the first.
            raise KeyboardInterrupt
