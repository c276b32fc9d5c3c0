"""Work on files that goes on while the run trains."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from trainer.launch import watchdog


class Background:
    """One thread, which does its jobs in order. After a failure it skips the rest, which may count on that one."""

    def __init__(self) -> None:
        self.failure: Exception | None = None
        self._thread: ThreadPoolExecutor | None = None

    def add(self, job: Callable[[], object]) -> None:
        @watchdog.paused()
        def attempt() -> None:
            try:
                if self.failure is None:
                    job()
            except Exception as error:
                self.failure = error

        self._thread = self._thread or ThreadPoolExecutor(1, "checkpoints")
        self._thread.submit(attempt)

    def wait(self) -> None:
        """Until all jobs are done. Raises the failure, if there was one."""
        if self._thread:
            self._thread.shutdown()
        failure, self.failure, self._thread = self.failure, None, None
        if failure:
            raise failure
