"""The gate's process. It is restarted if it dies, and ends with the launcher.

It is a process of its own, so that whatever strangers do at its port takes nothing from a member or from the
launcher. The listening socket outlives a restart, so callers only have to wait.
"""

import asyncio
import contextlib
import logging
import os
import resource
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from pscluster.common.errors import JobFailed
from pscluster.common.net.keys import Keys
from pscluster.common.net.ports import PortRange
from pscluster.common.registry import open_registry
from pscluster.common.registry.base import Registry
from pscluster.common.registry.gate import desk_network
from pscluster.deploy.framing import READ_BYTES, FrameDecoder, frame, write_all
from pscluster.deploy.gate.desk import Desk
from pscluster.deploy.gate.port import GatePort
from pscluster.deploy.hosts.sending import Parcel
from pscluster.deploy.membership.tickets import Ticket

log = logging.getLogger(__name__)

DRAIN_SECONDS = 1.0
RESTART_SECONDS = 0.2
MOST_DESCRIPTORS = 1 << 16


class GateConfig(msgspec.Struct):
    """What the gate is started with. It holds the job's secret, so it travels through a pipe."""

    ticket: Ticket
    parcel: Parcel
    session_timeout: float
    link_timeout: float
    ports: PortRange | None = None


@contextlib.contextmanager
def running_gate(port: socket.socket, config: GateConfig, log_file: Path) -> Iterator[None]:
    """Serves the listening socket `port` until the block ends."""
    with log_file.open("ab") as output:
        keeper = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(port.fileno())],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            pass_fds=[port.fileno()],
            start_new_session=True,
        )
    try:
        assert keeper.stdin
        try:
            write_all(keeper.stdin.fileno(), frame(config))
        except BrokenPipeError:
            raise JobFailed(f"the job's gate did not start; see {log_file}") from None
        yield
    finally:
        try:
            keeper.communicate(timeout=DRAIN_SECONDS + 4)
        except subprocess.TimeoutExpired:
            os.killpg(keeper.pid, signal.SIGKILL)
            keeper.wait()


def _or_die(work: Callable[[], object]) -> None:
    """Ends the whole process when `work` ends, so that no half of a gate is left."""
    try:
        work()
    except BaseException:
        traceback.print_exc()
    os._exit(1)


async def _serve(port: socket.socket, config: GateConfig) -> None:
    ticket = config.ticket
    keys = Keys(ticket.secret, ticket.job_id)

    def open_session(timeout: float | None, on_change: Callable[[], None]) -> Registry:
        return open_registry(
            ticket.registry, ticket.job_id, keys, timeout or config.session_timeout, on_change
        )

    network = desk_network("gate", keys, config.link_timeout)
    network.ports = config.ports
    desk = Desk(network, open_session, config.parcel)
    threading.Thread(target=_or_die, args=(desk.serve,), name="desk", daemon=True).start()
    gate_port = GatePort(port, keys, desk.endpoint, desk.listeners, config.link_timeout)
    log.info("the gate is open on port %d as process %d", port.getsockname()[1], os.getpid())
    serving = asyncio.create_task(gate_port.serve())
    asyncio.get_running_loop().add_reader(0, serving.cancel)
    with contextlib.suppress(asyncio.CancelledError):
        await serving
    asyncio.get_running_loop().remove_reader(0)
    await gate_port.drain(DRAIN_SECONDS)
    os._exit(0)


def _keep(port: socket.socket) -> None:
    """Reads the configuration, and runs the gate in one fork after another until the input ends."""
    decoder, found = FrameDecoder(GateConfig), list[GateConfig]()
    while not found:
        if not (data := os.read(0, READ_BYTES)):
            return
        found = decoder.feed(data)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, MOST_DESCRIPTORS)), hard))
    while not select.select([0], [], [], 0)[0]:
        if not (child := os.fork()):
            _or_die(lambda: asyncio.run(_serve(port, found[0])))
        if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            log.info("the gate ended with status %d", status)
            time.sleep(RESTART_SECONDS)


if __name__ == "__main__":
    _keep(socket.socket(fileno=int(sys.argv[1])))
