"""How many bytes of pushes may be on their way to one server."""

import math
from collections import deque

from pscluster.common.protocol.messages import Refused, Send

MAX_BYTES = 64 << 20


class Window:
    """Holds back the pushes to one server until it has given credit for earlier ones. `Exchange` calls it.

    A small window keeps all servers at the same chunk, so that replies overlap pushes. A long link needs
    more, so the window grows to twice the bytes that were delivered within the shortest round trip.
    """

    def __init__(self, least: int) -> None:
        self.size = float(least)
        self._shortest = math.inf
        self._queue: deque[Send] = deque()
        self._flying: deque[tuple[float, int]] = deque()
        """For each push that has no credit yet: when it left, and the bytes credited by then."""
        self._sent = self._credited = 0

    def clear(self) -> None:
        """Forgets the pushes of the old view, and keeps what was learnt about the link."""
        self._queue.clear()
        self._flying.clear()
        self._sent = self._credited = 0

    def add(self, push: Send, now: float) -> list[Send]:
        self._queue.append(push)
        return self._release(now)

    def credit(self, size: int, now: float) -> list[Send]:
        if not self._flying:
            raise Refused("credit for nothing")
        left_at, before = self._flying.popleft()
        self._credited += size
        if (seconds := now - left_at) > 0:
            self._shortest = min(self._shortest, seconds)
            wanted = 2 * (self._credited - before) * self._shortest / seconds
            self.size = max(self.size, min(wanted, MAX_BYTES))
        return self._release(now)

    def _release(self, now: float) -> list[Send]:
        sends = []
        while self._queue and self._sent - self._credited < self.size:
            sends.append(self._queue.popleft())
            self._flying.append((now, self._credited))
            self._sent += sends[-1].arrays[0].nbytes
        return sends
