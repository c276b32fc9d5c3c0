"""How the ranks of one attempt find each other, and learn that one of them has failed."""

import ipaddress
import os
import socket
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache, partial

import psutil
import torch.distributed as dist

from trainer.core.console import announcing_wait, emit
from trainer.launch.cluster import tasks_are_ranks
from trainer.launch.lifetime import has_launcher
from trainer.launch.watchdog import report_if_stalled

_GRACE_SECONDS = 5
_RENDEZVOUS_TIMEOUT = timedelta(minutes=30)
# NCCL sets this key after a timeout, with no prefix, and aborts any process that finds it 8 minutes later.
_NCCL_TIMEOUT_KEY = "exception_dump"
_attempt_store: dist.Store | None = None


def join_ranks(backend: str) -> None:
    """Create the process group, under a key prefix in the store that is unique to this attempt.

    After a restart by `--max-restarts`, the launcher's store still holds the addresses of the ranks that died. Without
    the prefix, the new ranks would connect to those.
    """
    global _attempt_store
    with announcing_wait(_waiting_message()):
        store, rank, ranks = next(dist.rendezvous("env://", timeout=_RENDEZVOUS_TIMEOUT))
        name = _agree_on_prefix(dist.PrefixStore("trainer", store), rank, ranks)
        _attempt_store = dist.PrefixStore(name, store)
        if rank == 0:
            # Every rank of the last attempt has been replaced by now, so none can set the key again.
            store.delete_key(_NCCL_TIMEOUT_KEY)
        # No rank gets past this exchange before rank 0 has reached it, so no rank sees the deleted key.
        _attempt_store.set(f"master address/{rank}", master_address())
        addresses = _attempt_store.multi_get([f"master address/{other}" for other in range(ranks)])
        choose_gloo_interface(address.decode() for address in addresses)
        dist.init_process_group(backend, store=_attempt_store, rank=rank, world_size=ranks)


def _waiting_message() -> str:
    env = os.environ
    minutes = _RENDEZVOUS_TIMEOUT.total_seconds() / 60
    message = (
        f"Rank {env['RANK']} of {env['WORLD_SIZE']} is waiting for the other ranks to start, at "
        f"{env['MASTER_ADDR']}:{env.get('MASTER_PORT')}, for up to {minutes:.0f} minutes."
    )
    if has_launcher():
        return message
    variables = "SLURM_STEP_NUM_TASKS" if tasks_are_ranks() else "RANK and WORLD_SIZE"
    return f"{message} To run as one process, unset {variables}."


def _agree_on_prefix(store: dist.Store, rank: int, ranks: int) -> str:
    """Share rank 0's random id. The restart count would not do: each node counts only the restarts that it caused."""
    own_id = uuid.uuid4().hex
    if rank:
        store.set(f"caller/{rank}", own_id)
        name = store.get(f"answer/{own_id}").decode()
        store.set(f"{name}/heard/{rank}", "")
        return name
    deadline = time.monotonic() + _RENDEZVOUS_TIMEOUT.total_seconds()
    for other in range(1, ranks):
        while not store.check([f"{own_id}/heard/{other}"]):
            if time.monotonic() > deadline:
                raise TimeoutError(f"Rank {other} did not start within {_RENDEZVOUS_TIMEOUT}.")
            store.set(f"answer/{store.get(f'caller/{other}').decode()}", own_id)  # The caller may be a dead rank.
            time.sleep(0.002)
    return own_id


def print_once(text: str) -> None:
    _report_once(partial(emit, text, as_error=True))


@cache
def show_one_traceback() -> None:
    """For a script on several ranks. An error takes them all down, and only the first one's traceback is of use."""
    show = sys.excepthook
    sys.excepthook = lambda *error: _report_once(partial(show, *error))


def _report_once(report: Callable[[], object]) -> None:
    """On the first rank to get here. The others wait, or their exit would have that rank killed mid-message."""
    store = _attempt_store
    first = True
    with suppress(dist.DistError):
        store = store or _launchers_store()
        first = not store or store.add("failures", 1) == 1
    if first:
        report()
    if store:
        with suppress(dist.DistError):
            if first:
                store.set("told", "")
            store.wait(["told"], timedelta(seconds=_GRACE_SECONDS))


def _launchers_store() -> dist.Store | None:
    """Connect to the launcher's store, to report a failure that comes before the process group exists."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "MASTER_ADDR" not in os.environ:
        return None
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    store = dist.TCPStore(*address, timeout=timedelta(seconds=_GRACE_SECONDS))
    return dist.PrefixStore(f"trainer/early/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


@contextmanager
def exiting_if_a_peer_fails() -> Iterator[None]:
    """Exit soon after another rank reports a failure, even if this one hangs or is waiting inside NCCL."""
    done = threading.Event()

    def watch() -> None:
        with suppress(dist.DistError):  # The store has gone with the launcher, but this rank may still save.
            while not done.wait(1):
                if _attempt_store and _attempt_store.check(["told"]) and not done.wait(_GRACE_SECONDS):
                    reporter = threading.Thread(target=report_if_stalled, daemon=True)  # The console may be blocked.
                    reporter.start()
                    reporter.join(1)
                    os._exit(1)

    watcher = threading.Thread(target=watch, daemon=True)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        watcher.start()
    try:
        yield
    finally:
        done.set()
        if watcher.is_alive():
            watcher.join(_GRACE_SECONDS)


def master_address() -> str:
    """The IP address at which this rank reaches MASTER_ADDR; empty if that is the loopback, or unknown."""
    addresses = _resolve(os.environ.get("MASTER_ADDR", "localhost"))
    return "" if not addresses or any(map(_is_loopback, addresses)) else addresses[0]


def choose_gloo_interface(master_addresses: Iterable[str]) -> None:
    """Set GLOO_SOCKET_IFNAME if other nodes cannot reach this one by its host name. Takes each rank's `master_address`.

    Gloo tells the other ranks to connect to the address of its host name, which Debian and Ubuntu map to 127.0.1.1. The
    interface that leads to rank 0 is known to work. Rank 0's own node may learn its address only from the others.
    """
    on_one_node = os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE")
    if on_one_node or os.environ.get("GLOO_SOCKET_IFNAME"):
        return
    own_addresses = _resolve(socket.gethostname())
    if own_addresses and not any(map(_is_loopback, own_addresses)):
        return
    for address in filter(None, [master_address(), *master_addresses]):
        if interface := _interface_towards(address):
            os.environ["GLOO_SOCKET_IFNAME"] = interface
            return


def _interface_towards(address: str) -> str | None:
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((address, 1))  # A UDP socket sends nothing here: it only looks up the route.
            source = probe.getsockname()[0]
    except OSError:
        return None
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == source for each in addresses):
            return name
    return None


def _resolve(host: str) -> list[str]:
    try:
        found = [str(entry[4][0]) for entry in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    except OSError:
        return []
    return [address for address in found if not address.startswith("fe80:")]  # These are valid on one link only.


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
