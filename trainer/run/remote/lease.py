"""A lease on a run in a store, which keeps a second job out, and which ends soon after its holder dies.

A store has no locks. Each job writes a file of its own under .leases/, and goes ahead only if it then finds no other.
The holder rewrites its file every few seconds, and one that has not changed for `SECONDS` is a dead job's.
"""

import itertools
import re
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from trainer.core.errors import UsageError
from trainer.core.stores import RemoteFolder, StoreError, pause_after

SECONDS = 30.0
_RENEWALS = 6  # in that time
_TRIES = 5
_FOLDER = ".leases"
_NAME = re.compile(r"\.leases/[0-9a-f]{32}-[0-9a-f]{32}")


class Lease:
    def __init__(self, store: RemoteFolder, machine: str, job: str, say: Callable[[str], None]) -> None:
        """The caller holds a lock on `machine`, so any other lease of that machine's is a dead job's."""
        self._store = store.with_own_client("lease")  # A renewal must not wait for a connection behind uploads.
        self._own_prefix = f"{_FOLDER}/{machine}-"
        self._name = self._own_prefix + job
        self._say = say
        self.has_replaced_another = False
        """Whether a lease had run out, whose holder may only have been cut off."""
        self._renewals = itertools.count()
        self._is_released = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="lease", daemon=True)

    def take(self) -> None:
        """It writes, reads, lists and removes a file, so a missing right shows now."""
        for attempt in range(1, _TRIES + 1):
            self._wait_for_others()
            self._renew(self._store)
            if self._leases() == [self._name]:
                return self._thread.start()
            self._store.remove(self._name)  # Another job is starting at this very moment.
            time.sleep(pause_after(attempt))
        raise UsageError(f"Another job is starting in {self._store.url}. End it, or give another --output.")

    def release(self) -> None:
        self._is_released.set()
        if self._thread.is_alive():
            self._thread.join(SECONDS / _RENEWALS)

    def _leases(self) -> list[str]:
        return list(filter(_NAME.fullmatch, self._store.entries(_FOLDER)))

    def _wait_for_others(self) -> None:
        store = self._store
        clock = f".clock-{self._name.rpartition('-')[2]}"  # The machines' own clocks may disagree.
        store.write(clock, b"now")
        now = store.modified(clock)
        store.remove(clock)
        for name in self._leases():
            with suppress(FileNotFoundError):
                if not name.startswith(self._own_prefix):
                    content, written = store.read(name), store.modified(name)
                    self._watch(name, content, (now - written).total_seconds() if now and written else 0)
                    self.has_replaced_another = True
            store.remove(name)

    def _watch(self, name: str, content: bytes | None, age: float) -> None:
        """Return when the lease has run out or been released, and raise if it is renewed."""
        host = (content or b"").decode(errors="replace").partition(" ")[0]
        if age < SECONDS:
            self._say(f"a job on {host} holds {self._store.url}. Waiting {SECONDS - age:.0f} s to see if it has ended.")
        deadline = time.monotonic() + SECONDS - age
        while time.monotonic() < deadline:
            time.sleep(SECONDS / 60)
            if (current := self._store.read(name)) is None:
                return
            if current != content:
                raise UsageError(
                    f"Another job is running in {self._store.url}, on {host}. End it, or give another --output."
                )

    def _renew(self, store: RemoteFolder) -> None:
        store.write(self._name, f"{socket.gethostname()} {next(self._renewals)}".encode())

    def _keep(self) -> None:
        store = self._store.impatient()
        while not self._is_released.wait(SECONDS / _RENEWALS):
            with suppress(StoreError):  # The mirror reports an outage.
                self._renew(store)
        with suppress(StoreError):
            store.remove(self._name)
