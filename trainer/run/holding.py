"""One job at a time holds a run's folder: a lock keeps others out, and a token shows when the folder is lost."""

import errno
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock, Timeout

from trainer.core.errors import UsageError
from trainer.core.run_files import JOB, run_files

_LOCK_TIMEOUT_SECONDS = 5  # The job that holds the lock may be on its way out.


class RunLock:
    """Allows one job at a time. The kernel holds the lock, so it ends with its process, however that ends."""

    def __init__(self, folder: Path, warn: Callable[[str], None]) -> None:
        self._folder = folder
        self._warn = warn
        self._tried = False
        self._lock = FileLock(folder / ".lock", _LOCK_TIMEOUT_SECONDS, fallback_to_soft=False)

    def take(self) -> None:
        if self._tried:
            return
        self._tried = True
        try:
            self._lock.acquire()
        except Timeout:
            raise UsageError(f"Another job is running in {self._folder}. End it, or give another --output.") from None
        except OSError as error:
            # On a read-only folder no warning is needed: any later attempt to write the run reports its own error.
            if error.errno not in (errno.EACCES, errno.EROFS):
                self._warn(f"{self._folder} cannot be locked ({error.strerror}), so a second job would not be refused.")

    def release(self) -> None:
        self._lock.release()


class JobToken:
    """Tells a job that its folder has been removed, moved, or given to another job, none of which a lock prevents."""

    def __init__(self, folder: Path, token: str) -> None:
        """`token` identifies the job, and is the same on every rank."""
        self._file = folder / JOB
        self._token = token
        self.is_watched = False

    def claim(self) -> None:
        run_files(self._file.parent).write_text(JOB, self._token)

    def watch(self, is_main: bool) -> None:
        """A rank on a node that does not share rank 0's disk has nothing to watch."""
        self.is_watched = is_main or self._is_ours()

    def check(self) -> None:
        if self.is_watched and not self._is_ours():
            raise UsageError(
                f"{self._file.parent} has been removed, moved, or taken over by another job while this one was "
                "running. This job stops, and writes nothing more there."
            )

    def _is_ours(self) -> bool:
        try:
            return self._file.read_text(encoding="utf-8") == self._token
        except OSError as error:  # Any other error may be temporary, and says nothing about who owns the folder.
            return error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)
