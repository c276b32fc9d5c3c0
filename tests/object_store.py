"""A real S3 server on the loopback, behind a proxy that notes each request and can make it fail."""

import http.client
import re
import socket
import subprocess
import sys
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote


def be_quick(set_value=setattr):
    """Shorten the lease and the pauses between tries."""
    from trainer.core import stores  # The tests' settings of threads must come before torch is imported.
    from trainer.run.remote import lease

    set_value(lease, "SECONDS", 1.5)
    set_value(stores, "_FIRST_PAUSE_SECONDS", 0.02)
    set_value(stores, "_LONGEST_PAUSE_SECONDS", 0.2)
    set_value(stores, "_QUIET_OUTAGE_SECONDS", 0)


@contextmanager
def s3_server():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            until(lambda: _is_listening(port))
            yield port
        finally:
            server.kill()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


class Request(NamedTuple):
    method: str
    key: str
    size: int
    """Of the reply's body."""


class Bucket:
    """Set `fault` to a function of a request's method and key. It gives None, a status, "cut", "slow" or "flip"."""

    def __init__(self, port):
        import boto3

        self.name = f"bucket-{uuid.uuid4().hex[:8]}"
        self.url = f"s3://{self.name}"
        self.requests = []
        self.fault = lambda method, key: None
        self.client = boto3.client("s3", endpoint_url=f"http://127.0.0.1:{port}")
        self.client.create_bucket(Bucket=self.name)
        handler = type("Handler", (_Proxy,), {"bucket": self, "port": port})
        self._proxy = ThreadingHTTPServer(("127.0.0.1", 0), handler)
        self._proxy.handle_error = lambda *_: None  # Tests kill its clients.
        threading.Thread(target=self._proxy.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        self.endpoint = f"http://127.0.0.1:{self._proxy.server_port}"
        # With a single attempt by botocore, the retries that the tests see are the Trainer's.
        self.env = {"AWS_ENDPOINT_URL": self.endpoint, "AWS_MAX_ATTEMPTS": "1"}

    def close(self):
        self._proxy.shutdown()
        self._proxy.server_close()

    def listed(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        return [item["Key"] for page in pages for item in page.get("Contents", ())]

    def steps(self, run="run"):
        found = (re.search(r"/step-(\d+)/state.json", key) for key in self.listed(f"{run}/checkpoints/"))
        return [int(each[1]) for each in found if each]

    def read(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def write(self, key, content, **options):
        self.client.put_object(Bucket=self.name, Key=key, Body=content, **options)

    def remove(self, prefix):
        for key in self.listed(prefix):
            self.client.delete_object(Bucket=self.name, Key=key)

    def upload(self, folder, prefix, **options):
        for file in (file for file in Path(folder).rglob("*") if file.is_file()):
            self.write(f"{prefix}/{file.relative_to(folder)}", file.read_bytes(), **options)
        return f"{self.url}/{prefix}"

    def download(self, prefix, folder):
        for key in self.listed(f"{prefix}/"):
            file = Path(folder, key.removeprefix(f"{prefix}/"))
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(self.read(key))
        return folder

    def fetched(self, pattern):
        """The downloads of the files whose keys match."""
        return [each for each in self.requests if each.method == "GET" and re.search(pattern, each.key)]


class _Proxy(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        key = unquote(self.path.partition("?")[0]).removeprefix(f"/{self.bucket.name}").lstrip("/")
        fault = self.bucket.fault(self.command, key)
        if isinstance(fault, int):
            code = {403: "AccessDenied", 500: "InternalError", 503: "ServiceUnavailable"}[fault]
            return self.reply(fault, {}, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode())
        if fault == "slow":
            time.sleep(0.5)
        server = http.client.HTTPConnection("127.0.0.1", self.port)
        headers = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
        server.request(self.command, self.path, body, headers)
        answer = server.getresponse()
        content = answer.read()
        server.close()
        self.bucket.requests.append(Request(self.command, key, len(content)))
        headers = {
            name: value for name, value in answer.getheaders() if name.lower() not in ("connection", "date", "server")
        }
        if fault == "flip":  # Without the store's own checksum, only the Trainer's can notice.
            headers = {name: value for name, value in headers.items() if "checksum" not in name.lower()}
            middle = len(content) // 2
            content = content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]
        return self.reply(answer.status, headers, content, is_cut=fault == "cut")

    def reply(self, status, headers, content, is_cut=False):
        self.close_connection = is_cut
        with suppress(OSError):
            if is_cut and not content:
                return
            self.send_response(status)
            for name, value in ({"content-length": len(content)} | {k.lower(): v for k, v in headers.items()}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else content[: len(content) // 2] if is_cut else content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def log_message(self, *arguments):
        pass
