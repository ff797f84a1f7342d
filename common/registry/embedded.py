"""A registry for one host, served by a thread of the launcher. It needs no Java and no files."""

import contextlib
import secrets
import threading
import time
from collections.abc import Callable
from typing import Annotated, Any

import zmq
from msgspec import Meta

from pscluster.common.net.auth import Authenticator
from pscluster.common.net.keys import Keys
from pscluster.common.net.ports import PortRange, take_port
from pscluster.common.net.transport import Waker, tcp_endpoint
from pscluster.common.protocol.messages import Message, Refused
from pscluster.common.protocol.view import View
from pscluster.common.protocol.wire import MAX_FRAME_BYTES, Wire
from pscluster.common.registry.base import Deposed, Leader, Registry, Unavailable

ANSWER_SECONDS = 2.0


class Alive(Message, frozen=True):
    """Keeps a session for `timeout` more seconds; 0 closes it."""

    timeout: Annotated[float, Meta(ge=0, le=86_400)]
    member: Annotated[str, Meta(pattern=r"\A(?!\.\.?\Z)[^/\0]{0,255}\Z")] = ""
    """It becomes the name of one znode."""
    candidate: Leader | None = None
    replaces: str = ""
    endpoint: str = ""


class Election(Message, frozen=True):
    leader: Leader | None
    members: frozenset[str]
    ended: bool


class ViewRequest(Message, frozen=True):
    """Reads the view; or, from the leader, replaces the one numbered `after`, or removes the job."""

    leader: str = ""
    view: View | None = None
    after: int = 0
    remove: bool = False


class ViewAnswer(Message, frozen=True):
    view: View | None
    listeners: frozenset[str]


_KINDS = (Alive, Election, ViewRequest, ViewAnswer)


def _socket(context: Any, kind: int) -> Any:
    made = context.socket(kind)
    made.linger, made.maxmsgsize = 0, MAX_FRAME_BYTES
    return made


def _caller(context: Any, keys: Keys) -> Any:
    made = _socket(context, zmq.DEALER)
    made.plain_username, made.plain_password = b"member", keys.registry_password.encode()
    return made


class RegistryServer:
    """Owns the sessions, the election and the view of one job. The launcher runs it in a thread."""

    def __init__(self, keys: Keys, ports: PortRange | None = None) -> None:
        self._wire = Wire(keys.tag, _KINDS)
        self._context: Any = zmq.Context()
        self._socket = _socket(self._context, zmq.ROUTER)
        self._authenticator = Authenticator(self._context, b"PLAIN", keys.registry_password.encode())
        self._socket.zap_domain, self._socket.plain_server = b"pscluster", True
        take_port(lambda port: self._socket.bind(tcp_endpoint("127.0.0.1", port or "*")), "127.0.0.1", ports)
        self.endpoint: str = self._socket.last_endpoint.decode()
        self._sessions: dict[bytes, tuple[float, Alive]] = {}
        self._leader: bytes | None = None
        self._view: View | None = None
        self._ended = self._closing = False
        self._told: dict[bytes, Election] = {}
        self._thread = threading.Thread(target=self._serve, name="registry", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing = True
        self._thread.join()
        self._authenticator.close()
        self._context.destroy()

    def _serve(self) -> None:
        last = time.monotonic()
        while not self._closing:
            self._socket.poll(50)
            now = time.monotonic()
            if now - last > 0.5:  # It is the launcher that stood still, as after Ctrl-Z.
                self._sessions = {s: (now + alive.timeout, alive) for s, (_, alive) in self._sessions.items()}
            last = now
            while self._socket.poll(0):
                session, header, *_ = self._socket.recv_multipart()
                with contextlib.suppress(Refused):
                    self._handle(session, self._wire.decode(header)[0], now)
            self._elect_and_tell(now)

    def _handle(self, session: bytes, message: Message, now: float) -> None:
        if isinstance(message, Alive):
            self._sessions[session] = (now + message.timeout, message)
            leader = self._current_leader()
            if leader and leader.id == message.replaces and self._leader:
                # It goes to the back, and stands again only if it turns out to be alive.
                deadline, deposed = self._sessions.pop(self._leader)
                self._sessions[self._leader], self._leader = (deadline, Alive(deposed.timeout)), None
        elif isinstance(message, ViewRequest):
            leader = self._current_leader()
            if leader and leader.id == message.leader:
                self._ended |= message.remove
                if message.view and message.after == (self._view.number if self._view else 0):
                    self._view = message.view
            listeners = frozenset(alive.endpoint for _, alive in self._sessions.values() if alive.endpoint)
            self._socket.send_multipart([session, self._wire.encode(ViewAnswer(self._view, listeners))])

    def _current_leader(self) -> Leader | None:
        return self._sessions[self._leader][1].candidate if self._leader in self._sessions else None

    def _elect_and_tell(self, now: float) -> None:
        self._sessions = {session: held for session, held in self._sessions.items() if held[0] > now}
        if self._leader not in self._sessions:
            candidates = (session for session, (_, alive) in self._sessions.items() if alive.candidate)
            self._leader = None if self._ended else next(candidates, None)
        members = frozenset(alive.member for _, alive in self._sessions.values() if alive.member)
        told, self._told = self._told, {}
        for session, (_, alive) in self._sessions.items():
            state = Election(self._current_leader(), members if alive.candidate else frozenset(), self._ended)
            self._told[session] = state
            if told.get(session) != state:
                self._socket.send_multipart([session, self._wire.encode(state)])


class EmbeddedRegistry(Registry):
    """A `Registry` that talks to a `RegistryServer`. Its thread keeps the session alive."""

    def __init__(self, endpoint: str, keys: Keys, timeout: float, on_change: Callable[[], None]) -> None:
        self.problem: str | None = f"the launcher's registry at {endpoint} does not answer"
        self._endpoint, self._keys, self._on_change = endpoint, keys, on_change
        self._wire = Wire(keys.tag, _KINDS)
        self._context: Any = zmq.Context()
        self._alive = Alive(timeout)
        self._known = 0
        self._attempts: list[View] = []
        self._waker = Waker()
        self._thread = threading.Thread(target=self._keep, name="registry", daemon=True)
        self._thread.start()

    def register(self, member_id: str, endpoint: str = "") -> None:
        self._alive = Alive(self._alive.timeout, member_id, endpoint=endpoint)
        self._waker.wake()

    def listeners(self) -> set[str]:
        return set(self._ask(ViewRequest()).listeners)

    def campaign(self, candidate: Leader, replaces: str = "") -> None:
        self._alive = Alive(self._alive.timeout, "", candidate, replaces)
        self._waker.wake()

    def read_view(self) -> View | None:
        view = self._ask(ViewRequest()).view
        self._known = view.number if view else 0
        return view

    def publish_view(self, view: View) -> None:
        if self._attempts and (stored := self._ask(ViewRequest()).view) in self._attempts and stored:
            self._known = stored.number  # A write whose answer was lost did happen.
        self._attempts.append(view)
        stored = self._ask(ViewRequest(self._candidate(), view, self._known)).view
        self._attempts.clear()
        if stored != view:
            raise Deposed
        self._known = view.number

    def remove_job(self) -> None:
        self._ask(ViewRequest(self._candidate(), remove=True))

    def close(self) -> None:
        self._alive = Alive(0)
        self._waker.wake()
        self._thread.join()
        self._context.term()
        self._waker.close()

    def _candidate(self) -> str:
        return self._alive.candidate.id if self._alive.candidate else ""

    def _ask(self, request: ViewRequest) -> ViewAnswer:
        with _caller(self._context, self._keys) as socket:
            socket.connect(self._endpoint)
            with contextlib.suppress(zmq.Again):  # After a refused handshake there is no queue.
                socket.send(self._wire.encode(request), zmq.DONTWAIT)
            if socket.poll(ANSWER_SECONDS * 1000):
                answer = self._wire.decode(socket.recv())[0]
                if isinstance(answer, ViewAnswer):
                    return answer
        raise Unavailable("the launcher's registry does not answer")

    def _keep(self) -> None:
        with _caller(self._context, self._keys) as socket:
            socket.identity = secrets.token_hex(8).encode()
            socket.connect(self._endpoint)
            while True:
                alive = self._alive
                with contextlib.suppress(zmq.Again):
                    socket.send(self._wire.encode(alive), zmq.DONTWAIT)
                if not alive.timeout:
                    socket.linger = 50
                    return
                watched = [(socket, zmq.POLLIN), (self._waker.descriptor, zmq.POLLIN)]
                zmq.zmq_poll(watched, int(alive.timeout * 125))
                self._waker.clear()
                while socket.poll(0):
                    with contextlib.suppress(Refused):
                        self._hear(self._wire.decode(socket.recv())[0])

    def _hear(self, state: Message) -> None:
        if isinstance(state, Election):
            self.leader, self.members, self.ended = state.leader, state.members, state.ended
            self.problem = None
            self._on_change()
