"""The network interface over which gloo reaches the other nodes."""

import ipaddress
import os
import socket
from collections.abc import Iterable

import psutil


def master_address() -> str:
    """The IP address at which this rank reaches MASTER_ADDR; empty if that is the loopback, or unknown."""
    addresses = _resolve(os.environ.get("MASTER_ADDR", "localhost"))
    return "" if not addresses or any(map(_is_loopback, addresses)) else addresses[0]


def choose_gloo_interface(master_addresses: Iterable[str]) -> None:
    """Set GLOO_SOCKET_IFNAME on a node whose host name does not lead to it, given the ranks' `master_address`.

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
