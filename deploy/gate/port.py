"""The gate's port. It turns strangers away, and connects the ticket's holders to the job's listeners."""

import asyncio
import contextlib
import hmac
import ipaddress
import logging
import math
import re
import secrets
import socket
import time
from collections import Counter
from collections.abc import Callable, Collection

from pscluster.common.net import relay
from pscluster.common.net.keys import Keys
from pscluster.common.net.paths import QUEUE_SHARE, Paths
from pscluster.common.registry.base import Unavailable

log = logging.getLogger(__name__)

MOST_WAITING = 256
"""So many connections may be waiting to show the ticket. A further one displaces one of them."""
KNOCK_SECONDS = 10.0
IDLE_SECONDS = 2.0
"""A ticket's holder answers within one round trip, so a caller that has waited this long gives way first."""
FRESH_SECONDS = 1.0
"""The list of the job's listeners is read again when it is older than this."""
_ZEROMQ, _ZEROMQ_BYTES = re.compile(rb"\xff.{8}\x7f", re.DOTALL), 10
"""A ZeroMQ listener sends this as soon as it has accepted a connection."""


def origin_of(address: str) -> str:
    """Returns what counts as one caller's address. Under IPv6, one machine may use all of a /64."""
    return str(ipaddress.ip_network(f"{address.partition('%')[0]}/64", False)) if ":" in address else address


class GatePort:
    """Owns the gate's listening socket, and each connection that comes to it.

    Until a caller has shown that it has the job's key, it costs one descriptor, and no more than a few dozen
    of its bytes are read. A caller never names an address: it picks one from the job's own `listeners`.
    """

    def __init__(
        self,
        port: socket.socket,
        keys: Keys,
        desk: str,
        listeners: Callable[[], Collection[str]],
        link_timeout: float,
    ) -> None:
        """`desk` is the desk's endpoint. `listeners` may block, and may raise `Unavailable`."""
        self._port, self._keys, self._desk, self._listeners = port, keys, desk, listeners
        self._link_timeout, self._paths = link_timeout, Paths(QUEUE_SHARE * link_timeout)
        self._waiting: dict[asyncio.Task[None], tuple[str, float]] = {}
        """The callers that have not shown the ticket yet, the oldest first, with their origin and time."""
        self._callers: set[asyncio.Task[None]] = set()
        self._known: dict[bytes, str] = {}
        self._known_at = -math.inf
        self._reading = asyncio.Lock()
        self._turned_away = 0

    async def serve(self) -> None:
        await asyncio.gather(self._accept(), relay.tend(self._paths))

    async def _accept(self) -> None:
        loop = asyncio.get_running_loop()
        self._port.setblocking(False)
        while True:
            try:
                connection, (address, *_) = await loop.sock_accept(self._port)
            except OSError:  # The caller has gone already, or there is no descriptor to spare.
                await asyncio.sleep(0.01)
                continue
            if len(self._waiting) >= MOST_WAITING:
                self._displace()
            caller = asyncio.create_task(self._attend(connection, address))
            self._waiting[caller] = origin_of(address), time.monotonic()
            self._callers.add(caller)
            caller.add_done_callback(self._callers.discard)
            await asyncio.sleep(0)  # The new task begins, and those under way get a turn.

    def _displace(self) -> None:
        """Ends an idle caller, or else the oldest of the origin with the most: a flood displaces itself."""
        caller, (_, since) = next(iter(self._waiting.items()))
        if time.monotonic() - since < IDLE_SECONDS:
            ((most, _),) = Counter(origin for origin, _ in self._waiting.values()).most_common(1)
            caller = next(own for own, (origin, _) in self._waiting.items() if origin == most)
        del self._waiting[caller]
        caller.cancel()

    async def drain(self, seconds: float) -> None:
        """Waits until what the members sent last has been passed on."""
        if admitted := self._callers.difference(self._waiting):
            await asyncio.wait(admitted, timeout=seconds)

    async def _attend(self, connection: socket.socket, address: str) -> None:
        loop = asyncio.get_running_loop()
        with connection, contextlib.suppress(OSError):
            if (wanted := await self._challenge(connection, address)) is None:
                return
            with contextlib.ExitStack() as stack:
                if found := await self._reach(wanted, stack):
                    member, greeting = found
                    await loop.sock_sendall(connection, relay.OPEN + greeting)
                    await relay.relay(member, connection, self._link_timeout, self._paths)
                else:
                    await loop.sock_sendall(connection, relay.UNKNOWN)

    async def _reach(self, wanted: bytes, stack: contextlib.ExitStack) -> tuple[socket.socket, bytes] | None:
        """Returns a connection to the member with this label, which `stack` closes, and its first bytes.

        Another program may have taken a dead member's port, so only what greets as ZeroMQ does is a member.
        """
        if (endpoint := await self._find(wanted)) is None:
            return None
        try:
            routes = await asyncio.to_thread(relay.routes_to, endpoint)
            member = stack.enter_context(await relay.dial(routes, self._link_timeout))
            greeting = await asyncio.wait_for(
                relay.receive_exactly(member, _ZEROMQ_BYTES), self._link_timeout
            )
        except (OSError, EOFError, ValueError):
            return None
        return (member, greeting) if _ZEROMQ.fullmatch(greeting) else None

    async def _challenge(self, connection: socket.socket, address: str) -> bytes | None:
        """Returns the label that the caller asks for, or None if it has not got the job's key."""
        challenge, admitted = secrets.token_bytes(relay.CHALLENGE_BYTES), False
        try:
            async with asyncio.timeout(KNOCK_SECONDS):
                await asyncio.get_running_loop().sock_sendall(connection, challenge)
                answer = await relay.receive_exactly(connection, relay.KNOCK_BYTES)
            wanted = answer[: relay.LABEL_BYTES]
            admitted = hmac.compare_digest(answer, relay.knock(self._keys, challenge, wanted))
            return wanted if admitted else None
        except (OSError, EOFError):
            return None
        finally:
            if (me := asyncio.current_task()) in self._waiting:
                del self._waiting[me]
            if not admitted:
                self._note_stranger(address)

    def _note_stranger(self, address: str) -> None:
        """Logs the first, the tenth, the hundredth and so on, so that no flood can fill the disk."""
        self._turned_away += 1
        if str(self._turned_away).rstrip("0") == "1":
            log.info(
                "connections without the ticket so far: %d, the last from %s", self._turned_away, address
            )

    async def _find(self, wanted: bytes) -> str | None:
        """Returns the endpoint that has this label. While the registry is away, the last list holds."""
        if wanted == relay.label(self._keys, relay.DESK):
            return self._desk
        async with self._reading:
            if wanted not in self._known or time.monotonic() - self._known_at > FRESH_SECONDS:
                with contextlib.suppress(Unavailable):
                    endpoints = await asyncio.to_thread(self._listeners)
                    self._known = {relay.label(self._keys, endpoint): endpoint for endpoint in endpoints}
                self._known_at = time.monotonic()
        return self._known.get(wanted)
