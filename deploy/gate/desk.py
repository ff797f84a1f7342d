"""The gate's own listener. It stands in at the registry for members beyond the gate, and hands out files."""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from pscluster.common.net.transport import Listener, Network, Waker, wait
from pscluster.common.protocol.messages import Message
from pscluster.common.registry.base import Registry, Unavailable
from pscluster.common.registry.embedded import Alive, Election
from pscluster.common.registry.gate import Fetch, Inquire, Manifest, Piece
from pscluster.deploy.hosts.sending import Parcel, sent_name
from pscluster.deploy.supervise.orders import PIECE_BYTES

TICK_SECONDS = 0.1

OpenRegistry = Callable[[float | None, Callable[[], None]], Registry]
"""Takes a session's timeout, or None for the job's, and what to call when something changes."""


@dataclass
class _Session:
    """A caller's session. Once it has named a member, `registry` lists that for as long as it lasts."""

    expires_at: float = 0.0
    registry: Registry | None = None


class Desk:
    """Owns the desk's socket, the gate's session in the registry, and one for each member beyond the gate.

    One thread calls `serve`. Any thread may call `listeners`.
    """

    def __init__(self, network: Network, open_registry: OpenRegistry, parcel: Parcel) -> None:
        self._listener, self._waker = Listener(network, "127.0.0.1"), Waker()
        self.endpoint = self._listener.endpoint
        self._open_registry, self._parcel = open_registry, parcel
        self._weights = {sent_name(key, path): path for key, path in parcel.weights.items()}
        self._registry = open_registry(None, self._waker.wake)
        self._sessions: dict[str, _Session] = {}

    def listeners(self) -> set[str]:
        """Returns the endpoints of the leading coordinator and of the servers. Raises `Unavailable`."""
        leader = self._registry.leader
        return self._registry.listeners() | ({leader.endpoint} if leader else set())

    def serve(self) -> None:
        told = None
        while True:
            wait([self._listener], self._waker, TICK_SECONDS)
            self._listener.lost()  # A session outlasts its connection, as one of ZooKeeper's does.
            state = Election(self._registry.leader, frozenset(), self._registry.ended)
            now, heard = time.monotonic(), False
            for caller, message, _ in self._listener.receive():
                heard = True
                if answer := self._answer(caller, message, state):
                    self._listener.send(caller, answer)
            for caller, session in list(self._sessions.items()):
                if session.expires_at <= now and not (heard and self._listener.socket.poll(0)):
                    self._close(caller)
                elif state != told:
                    self._listener.send(caller, state)
            told = state

    def _answer(self, caller: str, message: Message, state: Election) -> Message | None:
        match message:
            case Alive(timeout, member):
                session = self._sessions.setdefault(caller, _Session())
                session.expires_at = time.monotonic() + timeout
                if member and timeout > 0 and not session.registry:
                    session.registry = self._open_registry(timeout, lambda: None)
                    session.registry.register(member)
                # A gate that has just been restarted must not report that nobody leads.
                return None if self._registry.problem and not state.leader else state
            case Inquire():
                return self._manifest()
            case Fetch(name, offset):
                return self._piece(name, offset)
        return None

    def _close(self, caller: str) -> None:
        if registry := self._sessions.pop(caller).registry:
            threading.Thread(target=registry.close, daemon=True).start()  # It may wait for ZooKeeper.

    def _manifest(self) -> Message | None:
        """Returns None while the job has no coordinator. The caller asks again."""
        try:
            sizes = {name: os.path.getsize(path) for name, path in self._weights.items()}
        except OSError as error:
            return Piece(b"", f"cannot read {error.filename!a}: {error.strerror}")
        sizes |= {name: len(data) for name, data in self._parcel.files.items()}
        with contextlib.suppress(Unavailable):
            if self._registry.leader:
                return Manifest(self._parcel.paths, sizes, sorted(self.listeners()))
        return None

    def _piece(self, name: str, offset: int) -> Piece:
        if name in self._parcel.files:
            return Piece(self._parcel.files[name][offset : offset + PIECE_BYTES])
        if name not in self._weights:
            return Piece(b"", f"has no file {name!a}")
        try:
            with open(self._weights[name], "rb") as file:
                return Piece(os.pread(file.fileno(), PIECE_BYTES, offset))
        except (OSError, OverflowError) as error:
            return Piece(b"", f"cannot read {name!a}: {error}")
