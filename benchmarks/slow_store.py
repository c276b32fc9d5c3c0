"""SeaweedFS as an S3 server on the loopback, behind a proxy that delays every round trip and counts what it returns."""

import asyncio
import multiprocessing
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress

BUCKET = "bench"


@contextmanager
def slow_store(delay_seconds):
    """Points this process's S3 clients at the proxy. Yields its address, and a count of the bytes that it returns."""
    if not shutil.which("weed"):
        sys.exit("This benchmark needs SeaweedFS's weed on the PATH, as from conda-forge's package seaweedfs.")
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(9)]
        *ports, proxy_port = (each.getsockname()[1] for each in sockets)
    names = [f"-{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    flags = "-s3 -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -s3.port.iceberg=0 -volume.max=50"
    flags += " -master.volumeSizeLimitMB=1000"
    os.environ.update(AWS_ACCESS_KEY_ID="dummy", AWS_SECRET_ACCESS_KEY="dummy", AWS_DEFAULT_REGION="us-east-1")
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_ENDPOINT_URL=f"http://127.0.0.1:{proxy_port}")
    sent = multiprocessing.Value("q", 0)
    with tempfile.TemporaryDirectory() as folder:
        with open(config := f"{folder}/s3.json", "w") as file:
            file.write(
                '{"identities": [{"name": "anonymous", "actions": ["Read"]}, {"name": "bench", "actions": ["Admin"], '
                '"credentials": [{"accessKey": "dummy", "secretKey": "dummy"}]}]}'
            )
        command = ["weed", "server", f"-dir={folder}", f"-s3.config={config}", *flags.split()]
        command += [f"{name}={port}" for name, port in zip(names, ports, strict=True)]
        server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, cwd=folder)
        proxy = multiprocessing.Process(target=_serve, args=(proxy_port, ports[0], delay_seconds, sent), daemon=True)
        proxy.start()
        try:
            _make_bucket(ports[0])
            yield f"http://127.0.0.1:{proxy_port}", sent
        finally:
            proxy.kill()
            server.kill()
            server.wait()


def _make_bucket(port):
    import boto3

    deadline = time.monotonic() + 90
    while True:
        with socket.socket() as probe:
            if not probe.connect_ex(("127.0.0.1", port)):
                return boto3.client("s3", endpoint_url=f"http://127.0.0.1:{port}").create_bucket(Bucket=BUCKET)
        if time.monotonic() > deadline:
            sys.exit("SeaweedFS did not start.")
        time.sleep(0.2)


def _serve(port, server_port, delay_seconds, sent):
    async def carry(reader, writer, delay, is_counted):
        """Each piece leaves `delay` after it came, so the delay does not limit the bandwidth."""
        pieces = asyncio.Queue(64)

        async def send():
            while (item := await pieces.get())[1]:
                await asyncio.sleep(max(0, item[0] - time.monotonic()))
                writer.write(item[1])
                await writer.drain()

        async def receive():
            while piece := await reader.read(1 << 20):
                sent.value += len(piece) * is_counted
                await pieces.put((time.monotonic() + delay, piece))
            await pieces.put((0, b""))

        with suppress(OSError):
            await asyncio.gather(send(), receive())
        writer.close()

    async def connect(reader, writer):
        with suppress(OSError):
            theirs, to_them = await asyncio.open_connection("127.0.0.1", server_port, limit=1 << 20)
            await asyncio.gather(carry(reader, to_them, delay_seconds, False), carry(theirs, writer, 0, True))

    async def main():
        await (await asyncio.start_server(connect, "127.0.0.1", port, limit=1 << 20)).serve_forever()

    asyncio.run(main())
