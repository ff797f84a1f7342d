"""ZeroMQ sockets that never block, never lose a message in silence, and admit only the job's members.

A `Listener` accepts connections and a `Link` makes one. Each belongs to one thread. Queues have no
high-water mark, since the protocol bounds what is in flight. A dead path is found by the kernel's
keep-alive and retransmission timers, which a slow link or a large message cannot trip.

A member may have a second link to a listener, its lane for bulk, so that no other message waits behind the
parts of a checkpoint or the blocks of a file. The listener's owner sees the two as one.
"""

import contextlib
import logging
import math
import socket
import struct
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import zmq
from zmq.utils import z85

from pscluster.common import trace
from pscluster.common.host.limits import usable_cores
from pscluster.common.model.tensors import Floats
from pscluster.common.net.auth import Authenticator
from pscluster.common.net.connection import PULSE_SECONDS, Connection, Facts
from pscluster.common.net.keys import Keys
from pscluster.common.net.paths import QUEUE_SHARE, Paths
from pscluster.common.net.ports import PortRange, take_port
from pscluster.common.protocol.messages import BULK, Greet, Message, Refused
from pscluster.common.protocol.wire import MAX_FRAME_BYTES, Wire

if TYPE_CHECKING:
    from pscluster.common.net.detour import Entrances

log = logging.getLogger(__name__)

_BURST = 32
"""The most messages taken from one socket before the others get a turn."""
_LOGGED_REFUSALS = 20
_LANE = "/bulk"
"""This follows the member's id in the identity of its lane."""
# These are plain integers, since arithmetic on pyzmq's enums costs more than a send.
_MORE, _NOW, _EVENTS, _READABLE = int(zmq.SNDMORE), int(zmq.DONTWAIT), int(zmq.EVENTS), int(zmq.POLLIN)


class Received(NamedTuple):
    sender: str
    message: Message
    arrays: list[Floats]


def socket_threads(cores: int, *, encrypt: bool) -> int:
    """Connections are spread over ZeroMQ's threads. One that encrypts moves a quarter of the bytes."""
    return max(1, min(cores // 2, 8) if encrypt else min(cores // 4, 4))


class Network:
    """Owns a process's ZeroMQ context, its keys and its traffic counters. Make it after any fork."""

    def __init__(self, member_id: str, keys: Keys, *, encrypt: bool, link_timeout: float) -> None:
        self.member_id, self.keys, self.encrypt, self.link_timeout = member_id, keys, encrypt, link_timeout
        self.wire, self.paths = Wire(keys.tag), Paths(QUEUE_SHARE * link_timeout)
        self.threads = socket_threads(usable_cores(), encrypt=encrypt)
        self.context: zmq.Context[Any] = zmq.Context(self.threads)
        self.context.set(zmq.MAX_SOCKETS, 8192)
        self.bytes_received = self.bytes_sent = self.refused = 0
        self.ports: PortRange | None = None
        """The range in which this process's listeners take their ports."""
        self.detour: Entrances | None = None
        """A member beyond the job's gate has one, and this network then owns it."""
        self._authenticator: Authenticator | None = None
        self._password = keys.tag.hex().encode()

    def refuse(self, why: object) -> None:
        self.refused += 1
        if self.refused <= _LOGGED_REFUSALS:
            log.info("refused %s", why)

    def socket(self, kind: int) -> Any:
        made = self.context.socket(kind)
        made.linger, made.sndhwm, made.rcvhwm = 0, 0, 0
        made.maxmsgsize = MAX_FRAME_BYTES
        made.tcp_keepalive, made.tcp_keepalive_idle, made.tcp_keepalive_intvl = 1, 1, 1
        made.tcp_keepalive_cnt = min(math.ceil(self.link_timeout), 120)
        made.tcp_maxrt = int(self.link_timeout * 1000)
        return made

    def require_key(self, listener: Any) -> None:
        """Lets in only members. CURVE alone would encrypt for anyone who knows the public key."""
        if self._authenticator is None:
            expected = (
                (b"CURVE", z85.decode(self.keys.caller[0])) if self.encrypt else (b"PLAIN", self._password)
            )
            self._authenticator = Authenticator(self.context, *expected)
        listener.zap_domain = b"pscluster"
        if self.encrypt:
            listener.curve_secretkey = self.keys.listener[1]
            listener.curve_server = True
        else:
            listener.plain_server = True

    def show_key(self, caller: Any) -> None:
        if self.encrypt:
            caller.curve_serverkey = self.keys.listener[0]
            caller.curve_publickey, caller.curve_secretkey = self.keys.caller
        else:
            caller.plain_username, caller.plain_password = b"member", self._password

    def send(self, through: Any, message: Message, arrays: Sequence[Floats], caller: str) -> None:
        """Sends through a socket. `caller` is the member that made the connection, for the trace."""
        if not trace.ON:
            return self._send(through, message, arrays)
        with trace.passing(caller, message, arrays, sent=True):
            self._send(through, message, arrays)

    def _send(self, through: Any, message: Message, arrays: Sequence[Floats]) -> None:
        header = self.wire.encode(message)
        through.send(header, _NOW | _MORE if arrays else _NOW)
        self.bytes_sent += len(header)
        for index, array in enumerate(arrays, 1):
            through.send(array, _NOW | _MORE if index < len(arrays) else _NOW, copy=False)
            self.bytes_sent += array.nbytes

    def receive(self, through: Any) -> Iterator[list[Any]]:
        for _ in range(_BURST):
            if not through.get(_EVENTS) & _READABLE:
                return
            frames = [through.recv(copy=False)]
            while frames[-1].more:
                frames.append(through.recv(copy=False))
            yield frames

    def decode(self, frames: list[Any]) -> tuple[Message, list[Floats]] | None:
        try:
            decoded = self.wire.decode(frames[0].bytes, frames[1:])
        except Refused as why:
            self.refuse(why)
            return None
        self.bytes_received += sum(map(len, frames))
        return decoded

    def close(self) -> None:
        if trace.ON:
            trace.flush()
        if self._authenticator:
            self._authenticator.close()
        self.context.destroy()
        if self.detour:
            self.detour.close()


def _events(monitor: Any) -> Iterator[tuple[int, int]]:
    """Yields (event, file descriptor) for everything that a socket's monitor has seen."""
    while monitor.get(_EVENTS) & _READABLE:
        yield struct.unpack("=hi", monitor.recv_multipart()[0])


def tcp_endpoint(address: str, port: int | str) -> str:
    return f"tcp://[{address}]:{port}" if ":" in address else f"tcp://{address}:{port}"


def is_loopback(endpoint: str) -> bool:
    return endpoint.startswith(("tcp://127.", "tcp://[::1]", "tcp://localhost:"))


def _port(endpoint: str) -> int:
    return int(endpoint.rpartition(":")[2])


class Listener:
    """Owns the socket on which a member accepts connections, and knows which member made each."""

    def __init__(
        self, network: Network, address: str, port: int = 0, *, bind: str | None = None, control: bool = False
    ) -> None:
        """Peers are told `address`; the socket listens there too, unless `bind` names another.

        `control` says that beats come here, so that only what arrives in a lane is a sign of progress.
        """
        self.network, self.address, self._control = network, address, control
        self.socket = network.socket(zmq.ROUTER)
        self.socket.router_handover = 1
        self.socket.ipv6 = ":" in (bind or address)
        network.require_key(self.socket)
        self.monitor = self.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        bind, ports = bind or address, None if port else network.ports
        take_port(lambda free: self.socket.bind(tcp_endpoint(bind, port or free or "*")), bind, ports)
        self.endpoint = tcp_endpoint(address, _port(self.socket.last_endpoint.decode()))
        self._peers: dict[int, str] = {}
        self._lost: list[str] = []
        self._pulses: dict[str, Connection] = {}

    def send(self, to: str, message: Message, arrays: Sequence[Floats] = ()) -> None:
        """Drops the message if `to` is not connected; the other end's `Link` sees that and reports it."""
        in_lane = isinstance(message, BULK) and to + _LANE in self._peers.values()
        self.socket.send((to + _LANE if in_lane else to).encode(), _NOW | _MORE)
        self.network.send(self.socket, message, arrays, to)

    def receive(self) -> Iterator[Received]:
        for identity, *frames in self.network.receive(self.socket):
            decoded = self.network.decode(frames)
            if decoded is None:
                continue
            caller = identity.bytes.decode(errors="replace")
            sender = caller.removesuffix(_LANE)
            if isinstance(decoded[0], Greet):
                self._meet(caller, frames[0].get(zmq.SRCFD))
            elif trace.ON:  # The owner deals with a message before it asks for the next.
                with trace.passing(sender, *decoded, sent=False):
                    yield Received(sender, *decoded)
            else:
                yield Received(sender, *decoded)

    def lost(self) -> list[str]:
        """Returns the members whose connection has closed since the last call."""
        self._read_monitor()
        lost, self._lost = self._lost, []
        return lost

    def pulses(self) -> dict[str, Facts]:
        """Returns the state of each member's control connection, where the kernel tells it."""
        found = {}
        for member, connection in list(self._pulses.items()):
            try:
                found[member] = connection.facts()
            except OSError:
                del self._pulses[member]
        return found

    def _meet(self, sender: str, descriptor: int) -> None:
        self._read_monitor()  # An earlier connection may have had the same descriptor.
        self._lost = [peer for peer in self._lost if peer != sender]
        replaced = sender, sender + _LANE  # A member that connects again makes a new lane afterwards.
        self._peers = {old: "" if peer in replaced else peer for old, peer in self._peers.items()}
        self._peers[descriptor] = sender
        if not self._control or sender.endswith(_LANE):
            self.network.paths.watch(descriptor, _port(self.endpoint))
        else:
            with contextlib.suppress(OSError):
                self._pulses[sender] = Connection(descriptor, _port(self.endpoint))

    def _read_monitor(self) -> None:
        for _, descriptor in _events(self.monitor):
            peer = self._peers.pop(descriptor, None)
            if peer is None:
                self.network.refuse("a connection with a wrong key, an oversized frame or no valid message")
            elif peer and not peer.endswith(_LANE):
                self._lost.append(peer)


class Link:
    """Owns one outgoing connection. Once it is `broken`, it stays so, and its owner makes a new one."""

    def __init__(
        self,
        network: Network,
        endpoint: str,
        use: Literal["data", "control", "bulk"] = "data",
        *,
        local: bool = False,
    ) -> None:
        """A `local` endpoint is on this very host, so it takes no detour."""
        self.network, self.endpoint, self._use = network, endpoint, use
        self.connected = self.broken = False
        self._deadline = time.monotonic() + network.link_timeout
        self.socket = network.socket(zmq.DEALER)
        self.socket.identity = (network.member_id + _LANE * (use == "bulk")).encode()
        if network.detour and not local:
            endpoint = network.detour.entrance(endpoint)
        self.socket.ipv6, self._port = "[" in endpoint, _port(endpoint)
        network.show_key(self.socket)
        if use == "control":  # The coordinator judges the pings, so ZeroMQ waits for no answer.
            self.socket.heartbeat_ivl, self.socket.heartbeat_timeout = int(PULSE_SECONDS * 1000), 0
        events = zmq.EVENT_CONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        self.monitor = self.socket.get_monitor_socket(
            events, f"inproc://link-{time.monotonic_ns()}-{id(self)}"
        )
        self.socket.connect(endpoint)
        self.send(Greet())

    def send(self, message: Message, arrays: Sequence[Floats] = ()) -> None:
        if not self.broken:
            # After a failed handshake there is no queue; `check` is about to find the link broken.
            with contextlib.suppress(zmq.Again):
                self.network.send(self.socket, message, arrays, self.network.member_id)

    def receive(self) -> Iterator[tuple[Message, list[Floats]]]:
        for frames in self.network.receive(self.socket):
            decoded = self.network.decode(frames)
            if decoded and trace.ON:
                with trace.passing(self.network.member_id, *decoded, sent=False):
                    yield decoded
            elif decoded:
                yield decoded

    def check(self) -> None:
        """Brings `connected` and `broken` up to date."""
        for event, descriptor in _events(self.monitor):
            if event == zmq.EVENT_CONNECTED and self._use != "control":
                self.network.paths.watch(descriptor, self._port)
            self.connected = event == zmq.EVENT_HANDSHAKE_SUCCEEDED and not self.broken
            self.broken |= event == zmq.EVENT_DISCONNECTED
        self.broken |= not self.connected and time.monotonic() > self._deadline

    def close(self, linger: float = 0) -> None:
        self.socket.disable_monitor()
        self.monitor.close(0)
        self.socket.close(int(linger * 1000))


class Waker:
    """Lets another thread or a signal handler end a `wait`."""

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        self.descriptor = self._reader.fileno()

    def wake(self) -> None:
        with contextlib.suppress(OSError):  # It is full, so it will wake; or it is closed.
            self._writer.send(b"\0")

    def clear(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._reader.recv(65536)

    def close(self) -> None:
        self._reader.close()
        self._writer.close()


def wait(ends: Sequence[Listener | Link], waker: Waker, seconds: float) -> set[Any]:
    """Waits for a message, a change of connection or the waker. Returns the sockets that have news."""
    if ends and (paths := ends[0].network.paths).due_at < math.inf:
        if (now := time.monotonic()) >= paths.due_at:
            paths.tend(now)
        seconds = min(seconds, paths.due_at - now)
    watched = [(item, _READABLE) for end in ends for item in (end.socket, end.monitor)]
    ready = zmq.zmq_poll([*watched, (waker.descriptor, _READABLE)], max(0, math.ceil(seconds * 1000)))
    news = {item for item, _ in ready}
    if waker.descriptor in news:
        waker.clear()
    return news
