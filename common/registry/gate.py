"""The registry as a member sees it through the job's gate, whose desk keeps a session there on its behalf.

ZooKeeper's own traffic is not encrypted, so none of it passes the gate.
"""

import secrets
import threading
import time
from collections.abc import Callable

from pscluster.common.net.detour import Detour
from pscluster.common.net.keys import Keys
from pscluster.common.net.relay import DESK
from pscluster.common.net.transport import Link, Network, Waker, wait
from pscluster.common.protocol.messages import Greet, Message
from pscluster.common.protocol.view import Natural, View
from pscluster.common.protocol.wire import Wire
from pscluster.common.registry.base import Leader, Registry, Unavailable
from pscluster.common.registry.embedded import Alive, Election

SHORTEST_LINK_TIMEOUT = 6.0
_ONLY_MEMBERS = "only servers and workers can use the registry through the gate"


class Inquire(Message, frozen=True):
    """Asks what a machine needs before it joins."""


class Manifest(Message, frozen=True):
    paths: dict[str, str]
    """The names of the job's files, by keys such as `script`."""
    sizes: dict[str, int]
    listeners: list[str]
    """The endpoints of the coordinator and the servers."""


class Fetch(Message, frozen=True):
    name: str
    offset: Natural


class Piece(Message, frozen=True):
    data: bytes
    problem: str = ""


def desk_network(name: str, keys: Keys, link_timeout: float, gate: str = "") -> Network:
    """Returns a network that speaks the desk's messages: for the desk, or for a caller through `gate`."""
    network = Network(name, keys, encrypt=True, link_timeout=link_timeout)
    network.wire = Wire(keys.tag, (Greet, Alive, Election, Inquire, Manifest, Fetch, Piece))
    network.detour = Detour(gate, keys, link_timeout) if gate else None
    return network


class GateRegistry(Registry):
    """A `Registry` for a server or a worker beyond the gate. Its thread keeps the session alive."""

    def __init__(self, gate: str, keys: Keys, timeout: float, on_change: Callable[[], None]) -> None:
        link_timeout = max(1.5 * timeout, SHORTEST_LINK_TIMEOUT)
        self._network = desk_network(secrets.token_hex(8), keys, link_timeout, gate)
        self.problem: str | None = self._why_silent()
        self._alive, self._on_change, self._waker = Alive(timeout), on_change, Waker()
        self._thread = threading.Thread(target=self._keep, name="registry", daemon=True)
        self._thread.start()

    def register(self, member_id: str, endpoint: str = "") -> None:
        """The endpoint is not passed on, since nobody beyond the gate may make it open another address."""
        self._alive = Alive(self._alive.timeout, member_id)
        self._waker.wake()

    def campaign(self, candidate: Leader, replaces: str = "") -> None:
        raise Unavailable(_ONLY_MEMBERS)

    def listeners(self) -> set[str]:
        raise Unavailable(_ONLY_MEMBERS)

    def read_view(self) -> View | None:
        raise Unavailable(_ONLY_MEMBERS)

    def publish_view(self, view: View) -> None:
        raise Unavailable(_ONLY_MEMBERS)

    def remove_job(self) -> None:
        raise Unavailable(_ONLY_MEMBERS)

    def close(self) -> None:
        self._alive = Alive(0)
        self._waker.wake()
        self._thread.join()
        self._network.close()
        self._waker.close()

    def _why_silent(self) -> str:
        detour = self._network.detour
        assert detour
        return detour.problem or f"the job's gate at {detour.gate} does not answer"

    def _keep(self) -> None:
        link, sent, due_at = Link(self._network, DESK), None, 0.0
        while (alive := self._alive).timeout:
            link.check()
            if link.broken:
                link.close()
                link, sent = Link(self._network, DESK), None
            if alive != sent or time.monotonic() >= due_at:
                link.send(alive)
                sent, due_at = alive, time.monotonic() + alive.timeout / 8
            if not link.connected:
                self.problem = self._why_silent()
            wait([link], self._waker, due_at - time.monotonic())
            for state, _ in link.receive():
                if isinstance(state, Election):
                    self._hear(state)
        link.send(alive)
        link.close(0.05)

    def _hear(self, state: Election) -> None:
        if (state.leader, state.ended, None) != (self.leader, self.ended, self.problem):
            self.leader, self.ended, self.problem = state.leader, state.ended, None
            self._on_change()
