"""What both ends of a connection through a job's gate do: a short handshake, and then passing bytes on.

    gate:    a random challenge
    caller:  a label for the listener that it wants, and an HMAC of both under the job's key
    gate:    OPEN or UNKNOWN; or it closes the connection, if the HMAC is wrong

All that follows is one ZeroMQ connection, which CURVE encrypts from the caller to the listener. The gate
never looks into it.

libzmq's own SOCKS client is no use here: 4.3.5 aborts the process if a socket is closed after its proxy has
refused it.
"""

import asyncio
import contextlib
import hmac
import math
import socket
import time
from collections.abc import Sequence
from typing import Any

from pscluster.common.net.keys import Keys
from pscluster.common.net.paths import IDLE_TICK_SECONDS, Paths

CHALLENGE_BYTES = LABEL_BYTES = 16
KNOCK_BYTES = LABEL_BYTES + 32
OPEN, UNKNOWN = b"+", b"-"
DESK = "desk"
"""This stands for the endpoint of the gate's own listener, which serves the registry and the job's files."""
BLOCK_BYTES = 256 << 10
DRAIN_SECONDS = 2.0
"""Once one direction has ended, the other gets so long to deliver what it holds."""

Route = tuple[socket.AddressFamily, Any]


def label(keys: Keys, endpoint: str) -> bytes:
    """Returns the name by which a caller asks for a listener. It tells an eavesdropper nothing."""
    return hmac.digest(keys.gate, b"label" + endpoint.encode(), "sha256")[:LABEL_BYTES]


def knock(keys: Keys, challenge: bytes, wanted: bytes) -> bytes:
    """Returns the answer to a challenge, for the listener whose label is `wanted`."""
    return wanted + hmac.digest(keys.gate, b"knock" + challenge + wanted, "sha256")


def split_address(address: str) -> tuple[str, int]:
    """Returns the host and the port of `HOST:PORT`, or of an endpoint."""
    host, _, port = address.rpartition("://")[2].rpartition(":")
    return host.strip("[]"), int(port)


async def receive_exactly(connection: socket.socket, count: int) -> bytes:
    """Raises EOFError or OSError."""
    data = b""
    while len(data) < count:
        if not (more := await asyncio.get_running_loop().sock_recv(connection, count - len(data))):
            raise EOFError
        data += more
    return data


def routes_to(address: str) -> list[Route]:
    """Returns the ways to `HOST:PORT`, IPv4 first. It blocks while a name is looked up. Raises OSError."""
    found = socket.getaddrinfo(*split_address(address), type=socket.SOCK_STREAM)
    return sorted((family, target) for family, _, _, _, target in found)


async def dial(routes: Sequence[Route], seconds: float) -> socket.socket:
    """Connects by the first of the routes that answers within `seconds`. Raises OSError."""
    loop, failure = asyncio.get_running_loop(), OSError("it has no address")
    for family, target in routes:
        with contextlib.ExitStack() as stack:
            try:
                connection = stack.enter_context(socket.socket(family))
                connection.setblocking(False)
                await asyncio.wait_for(loop.sock_connect(connection, target), seconds)
            except OSError as error:
                failure = error
            else:
                stack.pop_all()
                return connection
    raise failure


async def relay(near: socket.socket, far: socket.socket, link_timeout: float, paths: Paths) -> None:
    """Passes bytes both ways until either end closes, or its path has been dead for `link_timeout`.

    `near` leads to a member at hand, and `far` across the slow path. Little is held between the two, so the
    member's kernel sees progress as often as the slow path makes any.
    """
    for end in (near, far):
        _tune(end, link_timeout)
    near.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, BLOCK_BYTES)
    paths.watch(far.fileno(), far.getsockname()[1])
    pumps = [asyncio.create_task(_pump(*ends)) for ends in ((near, far), (far, near))]
    try:
        await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait(pumps, timeout=DRAIN_SECONDS)
    finally:
        for pump in pumps:
            pump.cancel()
        await asyncio.wait(pumps)


async def tend(paths: Paths) -> None:
    """Keeps the queues on the slow paths short until it is cancelled, as a member's `wait` does."""
    while True:
        paths.tend(now := time.monotonic())
        await asyncio.sleep(min(paths.due_at - now, IDLE_TICK_SECONDS))


def hang_up(connection: socket.socket) -> None:
    """Ends a connection even if a fork, such as a DataLoader's, has a copy of it."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()


def _tune(connection: socket.socket, link_timeout: float) -> None:
    """Gives a connection the timers that ZeroMQ's own have, as far as the system knows them."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in {
        "TCP_NODELAY": 1,
        "TCP_KEEPIDLE": 1,
        "TCP_KEEPINTVL": 1,
        "TCP_KEEPCNT": min(math.ceil(link_timeout), 120),
        "TCP_USER_TIMEOUT": int(link_timeout * 1000),
        "TCP_NOTSENT_LOWAT": BLOCK_BYTES,
    }.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


async def _pump(source: socket.socket, sink: socket.socket) -> None:
    loop, block = asyncio.get_running_loop(), memoryview(bytearray(BLOCK_BYTES))
    with contextlib.suppress(OSError):
        while count := await loop.sock_recv_into(source, block):
            await loop.sock_sendall(sink, block[:count])
            await asyncio.sleep(0)  # Neither call lets other connections run while this one is ready.
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
