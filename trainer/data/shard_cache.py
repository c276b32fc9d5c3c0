"""A folder of downloaded shards, of bounded size, which all the processes on a node share.

Each pass over a dataset claims the shards that it will need, in that order. Claims only decide what is evicted first:
a shard that is lost all the same is fetched again, so no process can keep another waiting for ever.
"""

import json
import os
import re
import shutil
import uuid
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from filelock import FileLock, Timeout

from trainer.core.errors import UsageError
from trainer.core.files import writing
from trainer.core.ownership import RECORD, TEMPORARY, OwnFiles, Record, discard

_DRAFT = re.compile(rf"(?P<key>[^.]+)\.(?P<claim>[0-9a-f]{{32}})\.(?P<bytes>\d+){re.escape(TEMPORARY)}")
"""A download counts as the bytes in its name from the start."""
_WRITTEN_WITHOUT_RECORD = re.compile(r"[0-9a-f]{32}(-\d+)?(\.[0-9a-f]{32}\.\d+\.unfinished)?")  # by release 1.1


class NoRoomError(Exception):
    pass


class ShardCache:
    def __init__(self, root: Path, limit: int | None) -> None:
        self.folder = root / "shards"
        self._claims = root / f"claims{TEMPORARY}"
        self._given_limit = limit

    @cached_property
    def limit(self) -> int:
        with writing(f"--cache-dir {self.folder.parent}"):
            self.folder.mkdir(parents=True, exist_ok=True)
            self._claims.mkdir(exist_ok=True)
        return (
            self._given_limit or (shutil.disk_usage(self.folder).free + sum(self._sizes(self._record()).values())) // 2
        )

    def file(self, key: str) -> Path:
        return self.folder / key

    # ---- Claims ----

    def begin_claim(self) -> tuple[str, FileLock]:
        """Its name, and a lock by which the others see that its process is alive."""
        limit, claim = self.limit, uuid.uuid4().hex
        lock = FileLock(self._claims / f"{claim}.lock", thread_local=False)
        with writing(self._claims), self._locked():
            lock.acquire()
            self.update_claim(claim, [])
            with suppress(NoRoomError):  # An earlier job may have had a larger limit.
                self._evict_down_to(limit, self._living_claims(claim), spared=[])
        return claim, lock

    def update_claim(self, claim: str, keys: Sequence[str]) -> None:
        self._write_claim(claim, {"keys": keys})

    def fail_claim(self, claim: str, message: str) -> None:
        """Have the workers that wait for this pass's shards raise that error."""
        self._write_claim(claim, {"keys": [], "error": message})

    def end_claim(self, claim: str) -> None:
        discard(self._claims / f"{claim}.json")

    def check_claim(self, claim: str) -> None:
        try:
            error = json.loads((self._claims / f"{claim}.json").read_bytes()).get("error")
        except FileNotFoundError:
            error = f"Shards are no longer being fetched into {self.folder}. Has it been removed, or is its disk full?"
        if error:
            raise UsageError(error)

    def _write_claim(self, claim: str, content: dict[str, object]) -> None:
        draft = self._claims / f"{claim}.draft"
        draft.write_text(json.dumps(content), encoding="utf-8")
        OwnFiles(self._claims).put(f"{claim}.json", draft)  # It need not outlast a power cut, so it is not flushed.

    def _living_claims(self, own: str) -> dict[str, list[str]]:
        """What dead processes have left is removed."""
        living: dict[str, list[str]] = {}
        for claim in {file.stem for file in self._claims.glob("[0-9a-f]" * 32 + ".*")}:
            if claim == own or self._is_alive(claim):
                living[claim] = []
                with suppress(FileNotFoundError):
                    living[claim] = json.loads((self._claims / f"{claim}.json").read_bytes())["keys"]
            else:
                for file in self._claims.glob(f"{claim}.*"):
                    discard(file)
        for draft in self._drafts():
            if draft["claim"] not in living:
                discard(self.folder / draft.string)
        return living

    def _is_alive(self, claim: str) -> bool:
        with suppress(Timeout), FileLock(self._claims / f"{claim}.lock", timeout=0):
            return False
        return True

    # ---- Files ----

    def reserve(self, claim: str, key: str, size: int, needed_now: Sequence[str]) -> Path | None:
        """A draft to download into, with room made for it. None if another process has the file, or is fetching it.

        Only a file that is needed now may take the room of others that are claimed.
        """
        with self._locked():
            claims = self._living_claims(claim)
            if any(draft["key"] == key for draft in self._drafts()) or self.file(key).exists():
                return None
            spared = needed_now if key in needed_now else [each for keys in claims.values() for each in keys]
            self._evict_down_to(self.limit - size, claims, spared)
            (draft := self.folder / f"{key}.{claim}.{size}{TEMPORARY}").touch()
            return draft

    def publish(self, draft: Path, content: Path) -> None:
        """Make `content`, which is the draft or what was unpacked from it, the cached file."""
        with self._locked():
            self._record().put(draft.name.partition(".")[0], content)
            discard(draft)

    def note_use(self, key: str) -> None:
        with suppress(FileNotFoundError):
            os.utime(self.file(key))

    def _locked(self) -> FileLock:
        return FileLock(self._claims / ".lock", poll_interval=0.002)

    def _drafts(self) -> list[re.Match[str]]:
        return list(filter(None, map(_DRAFT.fullmatch, os.listdir(self.folder))))

    def _record(self) -> Record:
        if (self.folder / RECORD).exists() or not (self.folder.parent / "claims/.lock").exists():
            return Record(self.folder)
        return Record(self.folder, filter(_WRITTEN_WITHOUT_RECORD.fullmatch, os.listdir(self.folder)))

    def _sizes(self, record: Record) -> dict[str, int]:
        """Of the cached shards, in the order of their last use."""
        found = {}
        for name in record.names:
            with suppress(FileNotFoundError):
                status = self.file(name).stat()
                found[name] = status.st_mtime_ns, status.st_size
        return {name: size for name, (_, size) in sorted(found.items(), key=lambda item: item[1])}

    def _evict_down_to(self, most: int, claims: dict[str, list[str]], spared: Sequence[str]) -> None:
        """Unclaimed files go first, the longest unused first; and then those that will be needed last."""
        record = self._record()
        sizes = self._sizes(record)
        soonest: dict[str, int] = {}
        for keys in claims.values():
            for place, key in enumerate(keys):
                soonest[key] = min(place, soonest.get(key, place))
        kept = set(spared)
        candidates = [name for name in sizes if name not in kept]
        excess = sum(sizes.values()) + sum(int(draft["bytes"]) for draft in self._drafts()) - most
        if excess > sum(sizes[name] for name in candidates):
            raise NoRoomError
        evicted = []
        for name in sorted(candidates, key=lambda name: (name in soonest, -soonest.get(name, 0))):
            if excess <= 0:
                break
            evicted.append(name)
            excess -= sizes[name]
        record.remove(evicted)


def second_draft(draft: Path) -> Path:
    """For what is unpacked from a draft, within the room that the draft has reserved."""
    key, claim, *_ = draft.name.split(".")
    return draft.with_name(f"{key}.{claim}.0{TEMPORARY}")
