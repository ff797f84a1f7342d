"""Membership, election and views: in ZooKeeper, or embedded in the launcher for a job on one host."""

import socket
from collections.abc import Callable

from pscluster.common.errors import InputError
from pscluster.common.net.keys import Keys
from pscluster.common.registry.base import GATE, Registry


def open_registry(
    address: str, job_id: str, keys: Keys, session_timeout: float, on_change: Callable[[], None]
) -> Registry:
    """Returns at once; the session is made in the background."""
    if address.startswith(GATE):
        from pscluster.common.registry.gate import GateRegistry

        return GateRegistry(address, keys, session_timeout, on_change)
    if address.startswith("tcp://"):
        from pscluster.common.registry.embedded import EmbeddedRegistry

        return EmbeddedRegistry(address, keys, session_timeout, on_change)
    from pscluster.common.registry.zookeeper import ZooKeeperRegistry

    return ZooKeeperRegistry(address, job_id, keys, session_timeout, on_change)


def address_towards(registry: str) -> str:
    """Returns this host's address on the route to the registry. Its name might resolve to 127.0.1.1."""
    from urllib.parse import urlsplit

    for server in registry.removeprefix("tcp://").partition("/")[0].split(","):
        try:
            parts = urlsplit(f"//{server.strip()}")
            routes = socket.getaddrinfo(parts.hostname, parts.port or 2181, type=socket.SOCK_DGRAM)
        except (OSError, ValueError):
            continue
        for family, kind, _, _, target in sorted(routes, key=lambda route: route[0]):
            try:
                with socket.socket(family, kind) as probe:
                    probe.connect(target)  # Picks a route, and sends nothing.
                    return str(probe.getsockname()[0])
            except OSError:
                continue
    raise InputError(f"this host has no route to {registry}; check the address, or name this host's own")
