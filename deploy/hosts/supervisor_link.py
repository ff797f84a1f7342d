"""The launcher's hold on one host: the process that runs its supervisor, and the pipes to it."""

import itertools
import math
import os
import queue
import selectors
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from pscluster.common.node import NodeConfig
from pscluster.deploy.hosts import remote
from pscluster.deploy.hosts.connection import Connection
from pscluster.deploy.supervise.orders import Decoder, Order, Ping, Pong, Report, Start, encode

PING_SECONDS = 1.0


@dataclass(frozen=True)
class Tether:
    """For a supervisor beyond a network, which may go silent without ending."""

    setup: Callable[[], Iterable[Order]]
    """What each new supervisor needs before its members start."""
    start_seconds: float
    patience: float
    """After so long a silence, each end gives up on the other."""


class Host:
    """`deliver(host, news)` is called from a thread of its own: with a report, with a line of other
    output, and with None when the supervisor has gone. No method waits for the network."""

    def __init__(
        self,
        name: str,
        members: Sequence[NodeConfig],
        route: remote.HostRoute = remote.HERE,
        python: str = sys.executable,
        tether: Tether | None = None,
    ) -> None:
        self.name, self.members = name, list(members)
        self._route, self._python, self._tether = route, python, tether
        self._connection: Connection | None = None
        self._orders: queue.SimpleQueue[Order | None] = queue.SimpleQueue()

    def start(self, deliver: Callable[["Host", Report | str | None], None]) -> None:
        connection = self._connection = Connection(self._route)
        orders = self._orders = queue.SimpleQueue()
        orders.put(Start(self.members))

        def speak(process: "subprocess.Popen[bytes]") -> None:
            try:
                self._speak(process, orders)
            except (BrokenPipeError, ConnectionResetError):
                pass
            except OSError as error:
                deliver(self, f"cannot send the job's files: {error}")

        def listen() -> None:
            try:
                process = connection.open(self._tether.start_seconds if self._tether else math.inf)
            except OSError as error:
                deliver(self, f"cannot start its supervisor: {error}")
            else:
                threading.Thread(target=speak, args=(process,), name=f"host {self.name}", daemon=True).start()
                for news in self._listen(connection, process):
                    deliver(self, news)
            orders.put(None)
            connection.close(PING_SECONDS)
            deliver(self, None)

        threading.Thread(target=listen, name=f"host {self.name}", daemon=True).start()

    def _speak(self, process: "subprocess.Popen[bytes]", orders: "queue.SimpleQueue[Order | None]") -> None:
        def next_order() -> Order | None:
            if not self._tether:
                return orders.get()
            try:
                return orders.get(timeout=min(PING_SECONDS, self._tether.patience / 4))
            except queue.Empty:
                return Ping(self._tether.patience)

        # -P keeps the user's folder, which may hold a numpy.py or a queue.py, off the module path.
        agent = f"{remote.quote(self._python)} -P -m pscluster.deploy.supervise.agent"
        # With one hash seed, a set of strings has one order on all hosts and after a resume.
        opening = self._route.opening(f'export PYTHONHASHSEED="${{PYTHONHASHSEED:-0}}"; exec {agent}')
        every = itertools.chain(self._tether.setup() if self._tether else (), iter(next_order, None))
        assert process.stdin is not None
        with process.stdin as pipe:
            for data in itertools.chain([opening], map(encode, every)):
                while data:
                    data = data[pipe.write(data) :]

    def _listen(self, connection: Connection, process: "subprocess.Popen[bytes]") -> Iterable[Report | str]:
        assert process.stdout is not None
        decoder: Decoder[Report] = Decoder(Report)
        limit = self._tether.start_seconds if self._tether else None
        if connection.said:
            yield from filter(None, decoder.feed(connection.said))
        with process.stdout as pipe, selectors.PollSelector() as selector:
            selector.register(pipe, selectors.EVENT_READ)
            while selector.select(limit):
                data = os.read(pipe.fileno(), 1 << 16)
                for news in decoder.feed(data):
                    if isinstance(news, Pong) and self._tether:
                        limit = self._tether.patience
                    elif news != "":
                        yield news
                if not data:
                    return
            connection.close()
            yield f"no word for {limit:g} s, so the connection is given up"

    def order(self, order: Order) -> None:
        self._orders.put(order)

    def release(self) -> None:
        """Closes the supervisor's input, on which it kills its members and exits."""
        self._orders.put(None)

    def wait(self, seconds: float) -> None:
        if self._connection:
            self._connection.close(seconds)
