"""Fetching and verifying the shards of one pass over a dataset, ahead of the batches that need them."""

import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import numpy as np
from rich.filesize import decimal

from trainer.core.errors import UsageError
from trainer.core.files import flush_to_disk
from trainer.core.ownership import discard
from trainer.core.progress import heartbeat
from trainer.core.stores import TRANSFERS, Outage, RefusedError, RemoteFolder, StoreError, pause_after
from trainer.data.order import Job
from trainer.data.shard_cache import NoRoomError, second_draft
from trainer.data.shards import SHUFFLE_ONCE, Shards, checksum_of
from trainer.launch.lifetime import local_ranks

T = TypeVar("T")

_TRIES = 5  # for a shard that arrives damaged
_TICK_SECONDS = 0.1
_QUIET_WAIT_SECONDS = 15
_MOST_PLANNED_SAMPLES = 100_000
_JOBS_PLANNED_AT_ONCE = 64
_TRAINING_SHARE = 0.8  # of a rank's part of the cache. The rest is for evaluations.
_EVALUATION_SHARDS = 6


def check_cache_size(shards: Shards, open_on_node: int, is_shuffled: bool = True) -> None:
    """Shards of one size run out together, so each needs room for the next. With less, they would evict each other."""
    needed = min(2 * open_on_node, len(shards.used[0])) * shards.largest
    if shards.cache and shards.cache.limit < needed:
        remedy = (
            "Raise --cache-size, make smaller shards, or lower --open-shards."
            if is_shuffled
            else "The images are not shuffled, so fewer shards would not give each batch a fair mix of the labels. "
            f"Raise --cache-size, or {SHUFFLE_ONCE}"
        )
        raise UsageError(
            f"This node reads {open_on_node} shards of up to {decimal(shards.largest)} at once. With the next ones, "
            f"that needs a cache of {decimal(needed)}, and it has {decimal(shards.cache.limit)}. {remedy}"
        )


class Prefetcher:
    """The caller's thread plans by looking ahead in the jobs. Other threads fetch, and workers wait for the files."""

    def __init__(self, shards: Shards, jobs: Iterable[Job], in_use: int | None, warn: Callable[[str], None]) -> None:
        """`in_use` is the number of shards that training reads at once on this rank. It is None for an evaluation."""
        self._shards = shards
        self._cache = shards.cache
        self._jobs = iter(jobs)
        self._most_wanted = 2 * in_use + 2 if in_use else _EVALUATION_SHARDS
        if self._cache:
            share = self._cache.limit / local_ranks() * (_TRAINING_SHARE if in_use else 1 - _TRAINING_SHARE)
            self._most_wanted = min(self._most_wanted, max(2 * (in_use or 1), int(share // shards.largest)))
            self._store = RemoteFolder(shards.place, "--data").impatient()
            self._claim, self._alive = self._cache.begin_claim()
        self._planned: deque[Job] = deque()
        self._planned_samples = 0
        self._needs: deque[list[int]] = deque()
        """The shards of each job whose batch has not come back yet."""
        self._jobs_waiting: Counter[int] = Counter()
        """How many of those jobs need each shard. The shards are in the order in which they are first needed."""
        self._has_begun = False
        self._warn = warn
        self._missing_since: dict[int, float] = {}

        self._changed = threading.Condition()
        self._in_flight: set[int] = set()
        self._verified: set[int] = set()
        self._errors: dict[int, str] = {}
        self._failure: str | None = None
        self._is_closed = threading.Event()
        self._outage = Outage(
            warn, "The download is retried, and training goes on while there is data.", f"{shards.place} answers again."
        )
        threading.Thread(target=self._keep_ahead, name="shards", daemon=True).start()

    # ---- The caller's thread ----

    def jobs(self) -> Iterator[Job]:
        while self._planned or self._plan_one():
            job = self._planned.popleft()
            self._planned_samples -= len(job.indices)
            self._plan_ahead()
            yield job._replace(claim=self._claim) if self._cache else job

    def finish_job(self, result: T) -> T:
        """Pass the oldest job's result through it. Shards that are read in place are verified only by then."""
        with self._changed:
            if not self._cache:
                self._changed.wait_for(lambda: self._failure or self._verified.issuperset(self._needs[0]))
            if self._failure:
                raise UsageError(self._failure)
            self._has_begun = True
            for number in self._needs.popleft():
                self._jobs_waiting[number] -= 1
                if not self._jobs_waiting[number]:
                    del self._jobs_waiting[number]
                    self._changed.notify_all()
                    if self._cache:
                        self._cache.note_use(self._shards.key(number))
        self._plan_ahead()
        return result

    def close(self) -> None:
        with self._changed:
            self._is_closed.set()
            self._changed.notify_all()
            if self._cache:
                self._cache.end_claim(self._claim)

    def _plan_ahead(self) -> None:
        for _ in range(_JOBS_PLANNED_AT_ONCE):
            is_far_enough = len(self._jobs_waiting) > self._most_wanted or self._planned_samples > _MOST_PLANNED_SAMPLES
            if is_far_enough or not self._plan_one():
                return

    def _plan_one(self) -> bool:
        if (job := next(self._jobs, None)) is None:
            return False
        numbers = np.unique(self._shards.locate(job.indices)[0]).tolist()
        if self._cache and len(numbers) * self._shards.largest > self._cache.limit:
            check_cache_size(self._shards, len(numbers))
        self._planned.append(job)
        self._planned_samples += len(job.indices)
        with self._changed:
            if not all(number in self._jobs_waiting for number in numbers):
                self._changed.notify_all()
            self._needs.append(numbers)
            self._jobs_waiting.update(numbers)
        return True

    # ---- The other threads ----

    def _keep_ahead(self) -> None:
        claimed: list[int] = []
        try:
            while True:
                with self._changed:
                    if self._is_closed.is_set():
                        break
                    urgent = self._needs[0] if self._needs else []
                    wanted = list(dict.fromkeys([*urgent, *self._jobs_waiting]))[: max(len(urgent), self._most_wanted)]
                    for number in self._errors.keys() & urgent:  # Until now, training could go on without it.
                        raise UsageError(self._errors[number])
                    if self._cache and wanted != claimed:
                        self._cache.update_claim(self._claim, list(map(self._shards.key, claimed := wanted)))
                    seen = len(self._in_flight), len(self._jobs_waiting), self._has_begun
                self._start_transfers(urgent, wanted)
                with self._changed:
                    if seen == (len(self._in_flight), len(self._jobs_waiting), self._has_begun):
                        self._changed.wait(_TICK_SECONDS)
        except Exception as error:
            self._fail(str(error) if isinstance(error, UsageError) else f"Shards cannot be fetched: {error}")
        if self._cache:  # The drafts keep their room until their downloads end.
            with self._changed:
                self._changed.wait_for(lambda: not self._in_flight)
            self._alive.release()

    def _fail(self, message: str) -> None:
        with self._changed:
            self._failure = message
            self._changed.notify_all()
            if self._cache and not self._is_closed.is_set():
                try:
                    self._cache.fail_claim(self._claim, message)
                except OSError:
                    self._cache.end_claim(self._claim)

    def _start_transfers(self, urgent: list[int], wanted: list[int]) -> None:
        missing = [number for number in wanted if number not in self._errors and not self._is_ready(number)]
        self._warn_of_waiting([number for number in urgent if number in missing])
        if not self._has_begun and not set(urgent).isdisjoint(missing):  # The first batch gets all the bandwidth.
            missing = [number for number in missing if number in urgent]
        for number in (number for number in missing if number not in self._in_flight):
            if len(self._in_flight) >= TRANSFERS + (number in urgent):
                return
            draft = None
            if self._cache:
                key, room = self._shards.key(number), self._shards.room(number)
                try:
                    draft = self._cache.reserve(self._claim, key, room, list(map(self._shards.key, urgent)))
                except NoRoomError:
                    return
            if draft or not self._cache:
                self._in_flight.add(number)
                threading.Thread(target=self._transfer, args=(number, draft), name="shard", daemon=True).start()

    def _warn_of_waiting(self, missing: list[int]) -> None:
        now = time.monotonic()
        self._missing_since = {number: self._missing_since.get(number, now) for number in missing}
        if late := [number for number, since in self._missing_since.items() if now - since > _QUIET_WAIT_SECONDS]:
            self._missing_since = dict.fromkeys(missing, math.inf)
            self._warn(f"the next batch has waited {_QUIET_WAIT_SECONDS} s for {self._shards.name(late[0])} to arrive.")

    def _is_ready(self, number: int) -> bool:
        return self._cache.file(self._shards.key(number)).exists() if self._cache else number in self._verified

    def _transfer(self, number: int, draft: Path | None) -> None:
        name = self._shards.name(number)
        try:
            if draft:
                self._download(number, draft)
            elif self._is_intact(number, Path(name)):
                self._verified.add(number)
            else:
                raise UsageError(f"{name} is damaged: it does not match its checksum. Copy the data again.")
            heartbeat()
        except Exception as error:
            self._errors[number] = str(error) if isinstance(error, UsageError) else f"{name} cannot be fetched: {error}"
        for leftover in (draft, second_draft(draft)) if draft else ():
            with suppress(OSError):
                discard(leftover)
        with self._changed:
            self._in_flight.remove(number)
            self._changed.notify_all()

    def _download(self, number: int, draft: Path) -> None:
        """A store that fails is tried for as long as the pass lasts. No shard is ever skipped."""
        assert self._cache
        shards, damaged = self._shards, 0
        while not self._is_closed.is_set():
            try:
                self._outage.begin_attempt()
                self._store.download(shards.names[number], draft)
            except FileNotFoundError:
                raise UsageError(f"{shards.name(number)} is missing. Upload it again.") from None
            except RefusedError:
                raise
            except StoreError as error:
                self._is_closed.wait(self._outage.note_failure(error))
                continue
            self._outage.note_success()
            if self._is_intact(number, draft):
                content = second_draft(draft) if shards.unpack else draft
                if shards.unpack:
                    shards.unpack(draft, content)
                flush_to_disk(content)  # After a power cut, a cached file would be trusted.
                self._cache.publish(draft, content)
                return
            damaged += 1
            if damaged == _TRIES:
                raise UsageError(
                    f"{shards.name(number)} is damaged: it did not match its checksum in {_TRIES} downloads. Upload it "
                    "again, and the same command resumes the run."
                )
            time.sleep(pause_after(damaged))

    def _is_intact(self, number: int, file: Path) -> bool:
        return checksum_of(file) == self._shards.checksums[number].tobytes()
