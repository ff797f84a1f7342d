"""What the kernel knows of the connections to other hosts, and the means to keep their queues short.

TCP sends until a packet is lost, so it fills a router's queue however deep that is. A home router's holds
seconds, and beats, ZooKeeper's pings and handshakes all wait in it. Once a round trip shows such a queue, the
receiver allows only as many bytes on their way as have lately arrived within a short one. The link stays
full, since that is more than it holds without a queue. A link whose queue is short is left alone.
"""

import contextlib
import math
import socket
from collections import deque

from pscluster.common.net.connection import Connection

TICK_SECONDS, IDLE_TICK_SECONDS = 0.05, 0.25
QUEUE_SHARE = 1 / 15
"""Queues may last this share of `link_timeout`. A session's pings and a handshake's five trips then pass."""
SPARE_BYTES = 8 << 10
"""A connection may have so much more on its way than it has earned. That evens out their shares."""
FLOW_BYTES = 4 << 10
"""So many bytes in a tick include some full packets."""
BRAKE_SECONDS = 10.0
"""A window is held for so long after the last sign of a long queue."""


class _Path(Connection):
    """A connection that carries data, and what has lately passed through it."""

    def __init__(self, descriptor: int, port: int) -> None:
        super().__init__(descriptor, port)
        self.acked, self.flowing = 0, False
        self.received: deque[tuple[float, int]] = deque()
        """Recent times, each with the bytes that had arrived by then."""
        self.braked_until = 0.0

    def arrived_since(self, then: float) -> float:
        received = self.received
        while len(received) > 2 and received[1][0] <= then:
            received.popleft()
        (began, before), (now, total) = received[0], received[-1]
        return (total - before) * min(1.0, (now - then) / max(now - began, 1e-6))

    def stop_pacing(self) -> None:
        """Where BBR is the system's choice, its timers double the cost of bytes that stay within the host."""
        if self.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).startswith(b"bbr"):
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")

    def allow(self, size: float) -> None:
        most = self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_WINDOW_CLAMP, int(min(size, most)))


class Paths:
    """Watches the connections that carry data. `wait` calls `tend`, in the thread that owns them."""

    def __init__(self, queue_seconds: float) -> None:
        """`queue_seconds` is how much longer than the shortest a round trip may become."""
        self._queue_seconds = queue_seconds
        self._paths: dict[int, _Path] = {}
        self._shortest: dict[str, float] = {}
        """Each host's shortest round trip. A new connection may never see the queue empty by itself."""
        self.due_at = math.inf
        self.arrivals = 0
        """Counts the ticks in which data has come. On a slow link, that is long before a message is whole."""

    def watch(self, descriptor: int, port: int) -> None:
        """Takes a connection that has `port` at one end. One that carries beats does not belong here."""
        with contextlib.suppress(OSError):  # It has closed already, or the kernel is not Linux.
            if (path := _Path(descriptor, port)).is_remote:
                self._paths[descriptor], self.due_at = path, 0.0
            else:
                path.stop_pacing()

    def tend(self, now: float) -> None:
        arriving = False
        for descriptor, path in list(self._paths.items()):
            try:
                arriving |= self._tend(path, now)
            except OSError:
                del self._paths[descriptor]
        self.arrivals += arriving
        braking = any(path.braked_until for path in self._paths.values())
        self.due_at = now + (TICK_SECONDS if braking else IDLE_TICK_SECONDS) if self._paths else math.inf

    def _tend(self, path: _Path, now: float) -> bool:
        """Returns whether anything has arrived since the last tick."""
        facts = path.facts()
        acked, received, least = facts.bytes_acked, facts.bytes_received, facts.min_rtt
        shortest = self._shortest[path.host] = min(self._shortest.get(path.host, math.inf), least / 1e6)
        fresh = received - path.received[-1][1] if path.received else 0
        # The kernel measures one round trip by what it sends, and the other by the full packets that come.
        # After a pause, the latter includes the pause.
        flowing = fresh > FLOW_BYTES
        trip = max(facts.rtt * (acked > path.acked), facts.rcv_rtt * (flowing and path.flowing)) / 1e6
        path.acked, path.flowing = acked, flowing
        path.received.append((now, received))
        earned = path.arrived_since(now - shortest - self._queue_seconds)
        if trip > shortest + self._queue_seconds / 2:
            path.braked_until = now + BRAKE_SECONDS
        if now < path.braked_until:
            path.allow(earned + SPARE_BYTES)
        elif path.braked_until:
            path.braked_until = 0.0
            path.allow(math.inf)
        return fresh > 0
