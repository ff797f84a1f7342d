"""Picks the ports on which a job listens: any free ones, or those of `cluster.ports`."""

import errno
import socket
from collections.abc import Callable, Iterator
from typing import TypeVar

import zmq

from pscluster.common.errors import InputError

PortRange = tuple[int, int]
"""The first port and the last."""

T = TypeVar("T")


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _can_bind(address: str, port: int, *, reuse: bool) -> bool:
    """With `reuse`, only a listener is in the way. Without it, a reservation or a closing connection is."""
    with socket.socket(family_of(address)) as trial:
        trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, reuse)
        try:
            trial.bind((address, port))
        except OSError:
            return False
    return True


def free_ports(ports: PortRange, most: int) -> list[int]:
    """Returns up to `most` ports of the range on which nothing listens here, the highest first."""
    found: list[int] = []
    for port in range(ports[1], ports[0] - 1, -1):
        if len(found) < most and _can_bind("0.0.0.0", port, reuse=True):
            found.append(port)
    return found


def _choices(address: str, ports: range) -> Iterator[int]:
    """Yields the unused ports first, since one of the others may be reserved for a ZooKeeper that starts."""
    doubtful = []
    for port in ports:
        if _can_bind(address, port, reuse=False):
            yield port
        else:
            doubtful.append(port)
    yield from doubtful


def take_port(bind: Callable[[int], T], address: str, ports: PortRange | None, *, reserve: bool = False) -> T:
    """Calls `bind` with one port after another until it succeeds, or once with 0 if there is no range.

    Members begin at the bottom of the range. Whoever wants to `reserve` a port for another program begins at
    the top, out of their way. Raises InputError if all are taken.
    """
    if ports is None:
        return bind(0)
    first, last = ports
    for port in _choices(address, range(last, first - 1, -1) if reserve else range(first, last + 1)):
        try:
            return bind(port)
        except (OSError, zmq.ZMQError) as error:
            if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                raise
    raise InputError(
        f"no port of cluster.ports ({first}-{last}) is free at {address} on {socket.gethostname()}; "
        "widen the range, or stop what listens there (`ss -ltnp` shows it)"
    )
