"""One job at a time in a run's folder."""

import errno
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock, Timeout

from trainer.errors import UsageError
from trainer.files import replace_text

_PATIENCE_SECONDS = 5  # for a job that is on its way out


class RunLock:
    """The kernel holds it, so it ends with its process, however that ends."""

    def __init__(self, folder: Path, warn: Callable[[str], None]) -> None:
        self._folder, self._warn, self._tried = folder, warn, False
        self._lock = FileLock(folder / ".lock", _PATIENCE_SECONDS, fallback_to_soft=False)

    def take(self) -> None:
        if self._tried:
            return
        self._tried = True
        try:
            self._lock.acquire()
        except Timeout:
            raise UsageError(f"Another job is running in {self._folder}. End it, or give another --output.") from None
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EROFS):  # Nor can the run be written, which is said if it is.
                self._warn(f"{self._folder} cannot be locked ({error.strerror}), so a second job would not be refused.")

    def release(self) -> None:
        self._lock.release()


class Ownership:
    """Tells a job that its folder has been removed, moved, or given to another job, none of which a lock prevents."""

    def __init__(self, folder: Path, token: str) -> None:
        """Every rank has the job's `token`."""
        self._file, self._token = folder / ".job", token
        self.is_watched = False

    def claim(self) -> None:
        replace_text(self._file, self._token)

    def check(self) -> None:
        if self.is_watched and not self._is_ours():
            raise UsageError(
                f"{self._file.parent} has been removed, moved, or taken over by another job while this one was "
                "running. This job stops, and writes nothing more there."
            )

    def _is_ours(self) -> bool:
        try:
            return self._file.read_text(encoding="utf-8") == self._token
        except OSError as error:  # Any other failure may be a passing one, and says nothing about the folder.
            return error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)
