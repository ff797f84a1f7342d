"""The program that tries a host's links before a job: it listens as a server would, and calls the others."""

import concurrent.futures
import contextlib
import os
import queue
import random
import secrets
import socket
import threading

import msgspec

from pscluster.common.errors import InputError
from pscluster.common.net.ports import PortRange, family_of, free_ports, take_port
from pscluster.common.registry import address_towards
from pscluster.deploy.framing import frame, listen, write_all
from pscluster.deploy.hosts.addresses import REACH_SECONDS, is_loopback, zookeeper_problem

ANSWER_SECONDS = 20.0
"""A connection that was accepted gets so long to bring its token, since its host may be busy."""
CALLS_AT_ONCE = 64
OWN_LOOPBACK = "127.0.0.2"
"""A host without an address keeps its servers here. 127.0.0.1 may stand for the launcher's machine."""
_SPARE_PORTS = 4
_TUNNEL_PORTS = (20_000, 32_767)
"""Linux gives none of these to an outgoing connection, so one that is found free is likely to stay so."""


class Beacon(msgspec.Struct, frozen=True):
    """A listener that sends its token. Two hosts may have one address, so connecting alone shows nothing."""

    address: str
    port: int
    token: bytes


class Listen(msgspec.Struct, tag=True):
    address: str | None
    launcher: str
    """The launcher's address. Without an `address`, the host takes the one that routes there."""
    ports: PortRange | None
    serves: bool
    """A host that would hold no server listens on nothing."""
    lines: int = 1
    """So many lines of the hosts file lead to this machine, and each may need a tunnel."""


class Listening(msgspec.Struct, tag=True):
    beacon: Beacon | None
    spare_ports: list[int]
    """Free ports for ssh's tunnels."""


class Call(msgspec.Struct, tag=True):
    beacons: dict[str, Beacon]
    zookeeper: str | None = None


class Called(msgspec.Struct, tag=True):
    reached: set[str]
    zookeeper_problem: str | None


class BeaconServer:
    """Owns a beacon's socket and thread."""

    def __init__(self, address: str, ports: PortRange | None) -> None:
        """Raises InputError or OSError."""
        family = family_of(address)
        self._socket = take_port(
            lambda port: socket.create_server((address, port), family=family, backlog=1024), address, ports
        )
        self._socket.settimeout(0.05)
        self.beacon = Beacon(address, self._socket.getsockname()[1], secrets.token_bytes(16))
        self._closing = False
        self._thread = threading.Thread(target=self._serve, name="beacon", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing = True
        self._thread.join()
        self._socket.close()

    def _serve(self) -> None:
        while not self._closing:
            with contextlib.suppress(OSError), self._socket.accept()[0] as caller:
                caller.sendall(self.beacon.token)
                caller.settimeout(0.05)
                caller.recv(1)  # Whoever closes first has a port in TIME_WAIT, and this one is needed soon.


def _answers(beacon: Beacon) -> bool:
    try:
        with socket.create_connection((beacon.address, beacon.port), REACH_SECONDS) as connection:
            connection.settimeout(ANSWER_SECONDS)
            return connection.recv(len(beacon.token)) == beacon.token
    except OSError:
        return False


def call(order: Call) -> Called:
    with concurrent.futures.ThreadPoolExecutor(CALLS_AT_ONCE) as threads:
        problem = threads.submit(zookeeper_problem, order.zookeeper) if order.zookeeper else None
        answers = zip(order.beacons, threads.map(_answers, order.beacons.values()), strict=True)
        return Called({name for name, answered in answers if answered}, problem.result() if problem else None)


def _listen(order: Listen) -> Listening:
    address, beacon = order.address, None
    if address is None and not is_loopback(order.launcher):
        with contextlib.suppress(InputError):
            address = address_towards(f"[{order.launcher}]" if ":" in order.launcher else order.launcher)
    if address is None or address == order.launcher:
        address = OWN_LOOPBACK
    if order.serves:
        with contextlib.suppress(InputError, OSError):
            beacon = BeaconServer(address, order.ports).beacon
    first, last = _TUNNEL_PORTS
    ports = order.ports or (first, random.randint(first + 1000, last))
    return Listening(beacon, free_ports(ports, _SPARE_PORTS * order.lines))


def main() -> None:
    orders: queue.SimpleQueue[Listen | Call] = queue.SimpleQueue()
    listen(Listen | Call, orders.put)
    with contextlib.suppress(BrokenPipeError):
        while order := orders.get():
            write_all(1, frame(_listen(order) if isinstance(order, Listen) else call(order)))
    os._exit(0)


if __name__ == "__main__":
    main()
