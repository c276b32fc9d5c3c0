"""What the stores' clients really do: links, slow downloads, refusals, and connections that are all in use."""

import os
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import aiohttp
import pytest
from object_store import be_quick, until

from trainer.core import stores
from trainer.core.stores import RefusedError, RemoteFolder, StoreError
from trainer.run.remote.lease import Lease


def test_links_to_files_and_folders_are_listed_and_a_loop_is_not_followed():
    for name in "data/a.tar", "disk/b.tar", "disk/more/c.tar":
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(b"12345")
    links = {"data/b.tar": "disk/b.tar", "data/more": "disk/more", "disk/more/back": "data", "data/d.tar": "gone"}
    for link, target in links.items():
        Path(link).symlink_to(Path(target).absolute())
    store = RemoteFolder(f"file://{Path.cwd()}/data", "--data")
    sizes = {name: entry.size for name, entry in store.entries().items()}
    assert sizes == {"a.tar": 5, "b.tar": 5, "d.tar": 0, "more/c.tar": 5}
    with pytest.raises(FileNotFoundError):
        store.download("d.tar", Path("copy"))


@contextmanager
def dripping_server(pause):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", "8")
            self.end_headers()
            for _ in range(8):
                self.wfile.write(b"x")
                time.sleep(pause)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield RemoteFolder(f"http://127.0.0.1:{server.server_port}", "--data").impatient()
        server.shutdown()


def test_an_http_download_may_take_any_time_and_only_silence_ends_it(monkeypatch):
    monkeypatch.setattr(aiohttp.client, "DEFAULT_TIMEOUT", aiohttp.ClientTimeout(total=0.2))
    with dripping_server(0.1) as store:
        store.download("shard", Path("shard"))
    assert Path("shard").read_bytes() == b"x" * 8
    monkeypatch.undo()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(StoreError, match="Timeout"):
        patch.setattr(stores, "_SILENCE_SECONDS", 0.1)
        with dripping_server(5) as store:
            store.read("shard")


def error_like(name, **attributes):
    return type(name, (Exception,), attributes)("no")


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (OSError("Forbidden: b/bucket/o\nThe caller has no access."), RefusedError),  # gcsfs, for a 403
        (error_like("HttpError", code=401), RefusedError),
        (error_like("HttpError", code=503), StoreError),
        (error_like("HttpResponseError", status_code=403), RefusedError),  # adlfs
        (error_like("HfHubHTTPError", response=error_like("Response", status_code=401)), RefusedError),
    ],
    ids=str,
)
def test_each_clients_form_of_a_refusal_is_not_retried_as_an_outage(error, expected, monkeypatch):
    def fail(*_):
        raise error

    be_quick(monkeypatch.setattr)
    monkeypatch.setattr("fsspec.implementations.memory.MemoryFileSystem.cat_file", fail)
    with pytest.raises(StoreError) as raised:
        RemoteFolder("memory://run", "--output").read("summary.json")
    assert type(raised.value) is expected


def test_the_lease_is_renewed_while_uploads_hold_every_connection(bucket, monkeypatch):
    be_quick(monkeypatch.setattr)
    store, may_answer, held = RemoteFolder(f"{bucket.url}/run", "--output"), threading.Event(), []
    lease = Lease(store, "0" * 32, "1" * 32, print)
    lease.take()
    bucket.fault = lambda method, key: ("upload" in key and (held.append(key), may_answer.wait(), None)[-1]) or None
    uploads = [threading.Thread(target=store.write, args=(f"upload-{n}", b"x")) for n in range(12)]
    for upload in uploads:
        upload.start()
    try:
        until(lambda: len(held) >= 10)
        bucket.requests.clear()
        until(lambda: sum(".leases" in each.key for each in bucket.requests) >= 2, seconds=30)
    finally:
        may_answer.set()
        for upload in uploads:
            upload.join()
        lease.release()


def test_a_large_upload_holds_a_few_small_parts_in_memory(bucket):
    Path("large").write_bytes(os.urandom(1 << 20) * 101)
    in_flight, most = [], []

    def count(method, key):
        if method == "PUT":
            in_flight.append(key)
            time.sleep(0.3)
            most.append(len(in_flight))
            in_flight.pop()

    bucket.fault = count
    store = RemoteFolder(f"{bucket.url}/folder", "")
    store.upload(Path("large"), "large")
    assert len(most) == 7 and max(most) <= 4  # parts of 16 MiB
    store.download("large", Path("again"))
    assert Path("again").read_bytes() == Path("large").read_bytes()
    bucket.remove("folder/large")
