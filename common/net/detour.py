"""How a member reaches, through the job's gate, the listeners that it cannot reach directly."""

import abc
import asyncio
import concurrent.futures
import contextlib
import os
import socket
import threading
from collections.abc import Collection

from pscluster.common.net import relay
from pscluster.common.net.keys import Keys
from pscluster.common.net.paths import QUEUE_SHARE, Paths

RETRY_SECONDS = 0.2
CLOSE_SECONDS = 0.5


class Entrances(abc.ABC):
    """Tells a `Link` where it should connect."""

    def __init__(self, gate: str, direct: Collection[str]) -> None:
        """`direct` has the addresses whose listeners this host reaches by itself."""
        self.gate, self._direct = gate.rpartition("://")[2], direct
        self.problem: str | None = None
        """Why this process's last attempt to pass the gate failed, if it did."""

    def entrance(self, endpoint: str) -> str:
        """Returns `endpoint` if it is in direct reach, or else a port that takes one connection there."""
        if endpoint != relay.DESK and relay.split_address(endpoint)[0] in self._direct:
            return endpoint
        entrance = socket.create_server(("127.0.0.1", 0))
        port = entrance.getsockname()[1]
        self.lead(entrance, endpoint)
        return f"tcp://127.0.0.1:{port}"

    @abc.abstractmethod
    def lead(self, entrance: socket.socket, endpoint: str) -> None:
        """Takes over a listening socket, and leads its first connection through the gate to `endpoint`."""

    @abc.abstractmethod
    def close(self) -> None:
        """Gives the last messages of closed links a moment to leave."""


class Detour(Entrances):
    """Owns a process's connections to the gate, and the thread that moves their bytes.

    All connections are made by the one thread, which is older than any script, so that none of them is taken
    for a script's download.
    """

    def __init__(self, gate: str, keys: Keys, link_timeout: float) -> None:
        super().__init__(gate, ())
        self._keys, self._timeout = keys, link_timeout
        self._routes: list[relay.Route] = []
        self._paths = Paths(QUEUE_SHARE * link_timeout)
        self._passages: set[concurrent.futures.Future[None]] = set()
        self._loop, self._closing = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="detour", daemon=True)
        self._thread.start()

    def lead(self, entrance: socket.socket, endpoint: str) -> None:
        entrance.setblocking(False)
        passage = asyncio.run_coroutine_threadsafe(self._pass(entrance, endpoint), self._loop)
        self._passages.add(passage)
        passage.add_done_callback(self._passages.discard)

    def close(self) -> None:
        if self._thread.is_alive():
            concurrent.futures.wait(self._passages.copy(), CLOSE_SECONDS)
            self._loop.call_soon_threadsafe(self._closing.set)
            self._thread.join(CLOSE_SECONDS)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            tending = self._loop.create_task(relay.tend(self._paths))
            runner.run(self._closing.wait())
            tending.cancel()

    async def _pass(self, entrance: socket.socket, endpoint: str) -> None:
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            async with asyncio.timeout(self._timeout):
                try:
                    near, _ = await self._loop.sock_accept(entrance)
                finally:
                    relay.hang_up(entrance)
                stack.callback(relay.hang_up, near)
                while (far := await self._knock(endpoint)) is None:
                    await asyncio.sleep(RETRY_SECONDS)
            stack.callback(relay.hang_up, far)
            await relay.relay(near, far, self._timeout, self._paths)

    async def _knock(self, endpoint: str) -> socket.socket | None:
        """Returns a connection that leads to the endpoint. Otherwise it notes the `problem`."""
        with contextlib.ExitStack() as stack:
            try:
                # A pool of threads could not do the look-up, since it ends with the member's script.
                self._routes = self._routes or relay.routes_to(self.gate)
                far = stack.enter_context(await relay.dial(self._routes, self._timeout / 2))
            except OSError as error:
                self._routes = []
                known = isinstance(error.errno, int) and error.errno > 0
                why = os.strerror(error.errno or 0) if known else error.strerror or "no answer"
                self.problem = f"cannot connect to the job's gate at {self.gate} ({why.lower()})"
                return None
            try:
                challenge = await relay.receive_exactly(far, relay.CHALLENGE_BYTES)
                wanted = relay.label(self._keys, endpoint)
                await self._loop.sock_sendall(far, relay.knock(self._keys, challenge, wanted))
                answer = await relay.receive_exactly(far, 1)
            except (OSError, EOFError):
                answer = b""
            if answer == relay.OPEN:
                self.problem = None
                stack.pop_all()
                return far
            if answer == relay.UNKNOWN:
                self.problem = f"the job's gate at {self.gate} knows no member at {endpoint}"
            else:
                self.problem = f"what listens at {self.gate} does not accept this job's ticket"
            return None
