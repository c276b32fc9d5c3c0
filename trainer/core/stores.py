"""Folders in object stores, and at other URLs. fsspec does the talking, and this module retries and explains."""

import copy
import errno
import math
import os
import random
import re
import time
import uuid
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from datetime import datetime
from functools import lru_cache, partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

from trainer.core.console import announcing_wait
from trainer.core.errors import UsageError
from trainer.core.files import cache_folder, is_url, local_path, writing
from trainer.core.ownership import TEMPORARY, move, temporary_folder

T = TypeVar("T")

TRANSFERS = 8  # files that are sent or fetched at once
_TRIES = 7
_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 20
_QUIET_OUTAGE_SECONDS = 5
_LOCAL_DISK_ERRORS = errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG
_SILENCE_SECONDS = 60  # for HTTP, whose client would otherwise end any request after 5 minutes, however well it went
# s3fs holds this many parts of each file in memory, so that all transfers together hold 512 MiB.
_S3_PARTS_AT_ONCE, _S3_PART_BYTES = 4, 16 << 20
_S3_MOST_PARTS = 10_000
_NO_CREDENTIALS = (
    *("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound"),  # botocore's
    *("DefaultCredentialsError", "RefreshError"),  # Google's
    *("ClientAuthenticationError", "CredentialUnavailableError"),  # Azure's
)
# The part of a URL with a password or a token, and its query, which may hold a signature.
_SECRETS = re.compile(
    r"(?<=://)[^\s/@:]*:(?!\d+/)[^\s@]*@|(?:(?<=http://)|(?<=https://))[^\s/@]*@|(?<=[^\s?])\?\w[\w-]*=\S*"
)


class StoreError(UsageError):
    """A store has not done what it was asked. It may do so later."""


class RefusedError(StoreError):
    """Asking again will not help: a right, the bucket or room on the local disk is missing."""


class Entry(NamedTuple):
    size: int
    version: str
    """It changes when the file is written again, if the store says that much."""


class RemoteFolder:
    """The files under a URL, by names with forward slashes. Nothing is cached, since other machines change them."""

    def __init__(self, url: str | os.PathLike[str], what: str) -> None:
        """`what` is the flag or argument that gave the URL."""
        check_url(url, what)
        self.url = os.fspath(url).rstrip("/")
        self._tries = _TRIES
        is_s3 = _is_s3(self.url)
        try:
            self._files, root = _connect(self.url, "", os.getpid(), frozenset(os.environ.items()))
        except (ImportError, ValueError) as error:
            remedy = "It needs the extra s3: pip install 'accel-trainer[s3]'." if is_s3 else f"fsspec says: {error}"
            raise UsageError(f"{what} is {self.url}, which cannot be opened. {remedy}") from error
        self._root = root.rstrip("/")

    def impatient(self, tries: int = 1) -> Self:
        """The same folder, with fewer tries for each request. It is for a thread that has its own loop of tries."""
        other: Self = copy.copy(self)
        other._tries = tries
        return other

    def with_own_client(self, purpose: str) -> Self:
        """The same folder, through connections that are kept for that purpose."""
        other: Self = copy.copy(self)
        other._files, _ = _connect(self.url, purpose, os.getpid(), frozenset(os.environ.items()))
        return other

    def url_of(self, name: str) -> str:
        return f"{self.url}/{name}" if name else self.url

    def entries(self, folder: str = "", links_in: tuple[str, ...] = ("",)) -> dict[str, Entry]:
        """The files at any depth under a folder, in order. If the URL itself is a file, its name is empty.

        A link to a folder is followed only if it is, or lies in, one of the folders `links_in`.
        """
        try:
            found = self._request("listed", folder, lambda path: self._find(path, links_in))
        except FileNotFoundError:
            return {}
        names = {path: path.removeprefix(self._root).lstrip("/") for path in sorted(found) if not path.endswith("/")}
        return {name: _entry(found[path]) for path, name in names.items() if found[path]["type"] == "file"}

    def is_link(self, name: str) -> bool:
        return isinstance(self._files, LocalFileSystem) and os.path.islink(self._path(name))

    def entry(self, name: str) -> Entry:
        return _entry(self._request("read", name, self._files.info))

    def modified(self, name: str) -> datetime | None:
        """By the store's own clock, if it has one."""
        with suppress(NotImplementedError):
            return self._request("read", name, self._files.modified)
        return None

    def read(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return self._request("read", name, self._files.cat_file)
        return None

    def download(self, name: str, file: Path) -> None:
        """Raises FileNotFoundError if the store has no such file."""
        file.parent.mkdir(parents=True, exist_ok=True)
        self._request("read", name, lambda path: self._files.get_file(path, str(file)), may_be_long=True)

    def write(self, name: str, content: bytes) -> None:
        self._put(name, lambda path: self._files.pipe_file(path, content))

    def upload(self, file: Path, name: str) -> None:
        """Raises FileNotFoundError if the local file is gone. The library sends a large file in parts."""
        options = {}
        if _is_s3(self.url):
            options["chunksize"] = max(_S3_PART_BYTES, math.ceil(file.stat().st_size / _S3_MOST_PARTS))
        try:
            self._put(name, lambda path: self._files.put_file(str(file), path, **options), may_be_long=True)
        except StoreError:
            file.stat()
            raise

    def move_folder(self, folder: str, new_name: str) -> None:
        """Of a link, only the link is moved."""
        if self.is_link(folder):
            move(Path(self._path(folder)), Path(self._path(new_name)))
        for name in self.entries(folder):
            copy_there = partial(self._files.cp_file, self._path(name))
            self._put(new_name + name.removeprefix(folder), copy_there, may_be_long=True)
            self.remove(name)

    def remove(self, name: str) -> None:
        """A link is somebody else's work, and stays."""
        # S3's request for many files at once would be quicker, but s3fs ignores its errors.
        with suppress(FileNotFoundError):
            if not self.is_link(name):
                self._request("removed", name, self._files.rm_file)

    def check_writable(self) -> None:
        name = f".probe-{uuid.uuid4().hex}"
        self.write(name, b"")
        self.remove(name)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root

    def _find(self, folder: str, links_in: tuple[str, ...], entered: tuple[str, ...] = ()) -> dict[str, dict[str, Any]]:
        """fsspec lists a link as neither a file nor a folder. One that leads nowhere is listed, and fails when read."""
        found = self._files.find(folder, detail=True)
        for link in [path for path, info in found.items() if info.get("islink") or info["type"] == "link"]:
            try:
                found[link] = self._files.info(link)
            except FileNotFoundError:
                found[link] = {"type": "file", "size": 0}
            way = *entered, os.path.realpath(os.path.dirname(link))
            is_loop = any(Path(each).is_relative_to(os.path.realpath(link)) for each in way)
            is_followed = any(Path(link).is_relative_to(self._path(name)) for name in links_in)
            if found[link]["type"] == "directory" and is_followed and not is_loop:
                found |= self._find(link, links_in, way)
        return found

    def _put(self, name: str, put: Callable[[str], object], may_be_long: bool = False) -> None:
        """An object appears whole or not at all. A file system, such as SFTP's, needs folders and a rename for that."""

        def through_a_draft(path: str) -> None:
            folder, _, file = path.rpartition("/")
            self._files.makedirs(folder, exist_ok=True)
            put(draft := f"{folder}/.{file}{TEMPORARY}")
            self._files.mv(draft, path)

        try:
            self._request("written", name, put if self._files.async_impl else through_a_draft, may_be_long)
        except FileNotFoundError as error:
            raise RefusedError(f"{self.url} cannot be written: {_cause(error)}. Check the bucket's name.") from None
        except NotImplementedError:
            raise RefusedError(f"{self.url} can only be read.") from None

    def _request(self, verb: str, name: str, request: Callable[[str], T], may_be_long: bool = False) -> T:
        """A client may take minutes to give up on a frozen store, so the user is told of the wait before that."""
        failures = 0
        while True:
            try:
                with (
                    nullcontext()
                    if may_be_long
                    else announcing_wait(f"Waiting for {self.url}, which is slow to answer.")
                ):
                    return request(self._path(name))
            except NotImplementedError:
                raise
            except Exception as raised:  # Each store's client has its own exceptions.
                error = _unmasked(raised)
                if isinstance(error, FileNotFoundError):
                    raise
                message = f"{self.url_of(name)} cannot be {verb}: {_cause(error)}."
                if getattr(error, "errno", None) in _LOCAL_DISK_ERRORS:
                    raise RefusedError(f"{message} Free some disk space, or give another --cache-dir.") from None
                if _is_refusal(error):
                    advice = "Check the credentials, which come from the store's usual environment variables."
                    raise RefusedError(f"{message} {advice}") from None
                failures += 1
                if failures == self._tries:
                    raise StoreError(message) from None
                time.sleep(pause_after(failures))


@lru_cache(maxsize=16)
def _connect(url: str, purpose: str, process: int, environment: frozenset[tuple[str, str]]) -> tuple[Any, str]:
    """A client takes a while to make. It cannot be used after a fork, and it reads the environment only once."""
    options: dict[str, Any] = {}
    if _is_s3(url):
        options = {"max_concurrency": _S3_PARTS_AT_ONCE, "default_block_size": _S3_PART_BYTES}
    elif url.startswith(("http:", "https:")):
        from aiohttp import ClientTimeout

        options = {"timeout": ClientTimeout(total=None, sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS)}
    return fsspec.url_to_fs(url, use_listings_cache=False, skip_instance_cache=True, **options)


def _is_s3(url: str) -> bool:
    return url.startswith(("s3:", "s3a:"))


def _entry(info: dict[str, Any]) -> Entry:
    marks = (info.get(key) for key in ("ETag", "etag", "mtime"))
    return Entry(info["size"] or 0, str(next(filter(None, marks), "")))


def _unmasked(error: Exception) -> BaseException:
    """fsspec's HTTP client reports many other failures as a missing file."""
    cause = error.__cause__
    is_masked = isinstance(error, FileNotFoundError) and type(cause).__module__.startswith("aiohttp")
    return cause if cause and is_masked and getattr(cause, "status", None) != 404 else error


def _is_refusal(error: BaseException) -> bool:
    """Each client keeps the HTTP status in its own place. For a 403, gcsfs has it only in its message."""
    holders = error, getattr(error, "response", None)
    statuses = [getattr(holder, name, None) for holder in holders for name in ("status", "status_code", "code")]
    is_forbidden = type(error) is OSError and str(error).startswith("Forbidden: ")
    is_denied = isinstance(error, PermissionError) or is_forbidden or 401 in statuses or 403 in statuses
    return is_denied or type(error).__name__ in _NO_CREDENTIALS


def _cause(error: BaseException) -> str:
    return without_credentials(str(error) or type(error).__name__).rstrip(". ")


def pause_after(failures: int) -> float:
    """An exponential back-off, with jitter that does not draw from the run's seeded generators."""
    longest = min(_LONGEST_PAUSE_SECONDS, _FIRST_PAUSE_SECONDS * 2 ** min(failures - 1, 20))
    return longest * random.SystemRandom().uniform(0.5, 1)


class Outage:
    """Counts a background thread's failures in a row, and tells the user when they last, and when they end."""

    def __init__(self, warn: Callable[[str], None], consequence: str, recovery: str) -> None:
        self._warn = warn
        self._consequence = consequence
        self._recovery = recovery
        self._failures = 0
        self._was_announced = False
        self._worked_at = time.monotonic()
        self.error: StoreError | None = None

    def begin_attempt(self) -> None:
        if not self.error:
            self._worked_at = time.monotonic()

    def note_failure(self, error: StoreError) -> float:
        """Returns the seconds to wait before the next try."""
        self.error = error
        self._failures += 1
        if not self._was_announced and time.monotonic() - self._worked_at > _QUIET_OUTAGE_SECONDS:
            self._was_announced = True
            self._warn(f"{error} {self._consequence}")
        return pause_after(self._failures)

    def note_success(self) -> None:
        was_announced, self._was_announced = self._was_announced, False
        self.error, self._failures = None, 0
        if was_announced:
            self._warn(self._recovery)


def without_credentials(text: str) -> str:
    return _SECRETS.sub("", text) if "://" in text else text


def check_url(url: str | os.PathLike[str], what: str) -> None:
    """Settings and the command line are stored and sent to trackers, so a URL may hold no secret."""
    text = os.fspath(url)
    if is_url(text) and not re.search(r"\w://", text):
        raise UsageError(f"{what} has lost a slash of its URL, as happens in a pathlib.Path. Give the URL as a string.")
    if (public := without_credentials(text)) != text:
        raise UsageError(
            f"{what} has a password, a token or a query in its URL, which would be stored with the run. Give {public}, "
            "and put the credentials in the store's environment variables."
        )


def in_parallel(function: Callable[[T], Any], items: Iterable[T]) -> list[Any]:
    """A store answers each request slowly, but many at once."""
    has_failed = False

    def attempt(item: T) -> Any:
        nonlocal has_failed
        try:
            return None if has_failed else function(item)
        except BaseException:
            has_failed = True
            raise

    items = list(items)
    if len(items) < 2:
        return list(map(function, items))
    # Unlike an executor's threads, these do not keep the process alive while a store is frozen.
    with ThreadPool(min(TRANSFERS, len(items))) as pool:
        return pool.map(attempt, items, chunksize=1)


def open_new_folder(url: str | os.PathLike[str], what: str) -> RemoteFolder:
    folder = RemoteFolder(url, what)
    if folder.entries():
        raise UsageError(f"{folder.url} is not empty. Give another folder, or remove it.")
    folder.check_writable()
    return folder


def write_folder(place: str | os.PathLike[str], what: str, write: Callable[[Path], T]) -> T:
    """Have `write` make a new folder, here or in a store. There the JSON files, which mark it as whole, come last."""
    if not is_url(place):
        return write(local_path(place, what).resolve())
    store = open_new_folder(place, what)
    with writing(cache_folder()):
        cache_folder().mkdir(parents=True, exist_ok=True)
    with temporary_folder(cache_folder()) as scratch:
        result = write(folder := scratch / "upload")
        files = [file for file in folder.rglob("*") if file.is_file()]
        for file in sorted(files, key=lambda file: (file.suffix == ".json", file.name == "state.json")):
            store.upload(file, file.relative_to(folder).as_posix())
    return result


def absolute(place: str | os.PathLike[str], what: str) -> str:
    """A URL as it is, or a local path in full."""
    return os.fspath(place).rstrip("/") if is_url(place) else str(local_path(place, what).resolve())
