"""What the open port does for those without the ticket, and what it refuses to those with it.

Every connection here goes to the test's own job or mock listener, in namespaces that the test has made.
"""

import contextlib
import os
import re
import select
import socket

import psutil
import pytest

from pscluster.common.net import relay
from pscluster.common.net.keys import Keys
from pscluster.common.net.transport import Link, Waker, wait
from pscluster.common.registry.embedded import Alive, Election
from pscluster.common.registry.gate import Fetch, Piece, desk_network
from pscluster.deploy.gate.port import MOST_WAITING
from pscluster.deploy.membership.tickets import read_ticket
from tests.deploy.gate.test_joining import join, one_process, project, until_trains
from tests.harness import assert_close, wait_until
from tests.testbed.network import Network

pytestmark = pytest.mark.slow


@pytest.fixture
def open_job(tmp_path, started):
    """Yields a network of two hosts, and a job on its switch with port 7000 open."""
    with Network(tmp_path / "net", hosts=2, sshd=False) as network:
        job = project(network, listen=f"{network.switch.address}:7000")
        started.append(network.launch(job, network.private / "run", cwd=tmp_path))
        started[-1].until_steps()
        yield network, started[-1]


def call(network, count=1):
    def connect():
        return [socket.create_connection((network.switch.address, 7000), 30) for _ in range(count)]

    return network.hosts[0].call(connect)


def rest_of(connection):
    """All that comes until the connection is closed."""
    heard = b""
    with connection, contextlib.suppress(ConnectionResetError):
        while more := connection.recv(4096):
            heard += more
    return heard


def test_junk_and_idle_connections_get_nothing_and_cost_little(open_job, started):
    network, run = open_job
    log = run.out / "logs" / "gate.log"
    gate = psutil.Process(
        int(wait_until(lambda: re.search(r"process (\d+)", log.read_text()), "the gate")[1])
    )
    memory, descriptors = gate.memory_info().rss, gate.num_fds()
    view = run.status()["view"]

    for junk in [b"GET / HTTP/1.1\r\n" * 9, b"\xff" * 64, os.urandom(1 << 20)] * 100:
        (connection,) = call(network)
        with contextlib.suppress(OSError):
            connection.sendall(junk)
        assert len(rest_of(connection)) <= relay.CHALLENGE_BYTES
    idle = call(network, 3 * MOST_WAITING)
    assert len(rest_of(idle[0])) <= relay.CHALLENGE_BYTES
    assert gate.num_fds() <= descriptors + MOST_WAITING + 2
    assert gate.memory_info().rss < memory + (8 << 20)
    assert run.until_steps()["view"] == view

    guest = join(network, network.hosts[1], run, started)
    until_trains(run, guest)
    assert all(len(rest_of(connection)) <= relay.CHALLENGE_BYTES for connection in idle[1:])
    assert len(log.read_text().splitlines()) == 5  # Its start, and strangers 1, 10, 100 and 1,000.
    step, weights = run.interrupt()
    assert_close(weights, one_process(step))


def test_the_ticket_opens_the_jobs_listeners_and_no_other(open_job):
    network, run = open_job
    ticket = read_ticket(run.out)
    keys, server = Keys(ticket.secret, ticket.job_id), run.status()["servers"][0]["endpoint"]
    mock = network.switch.call(socket.create_server, ("127.0.0.1", 0))
    other = f"tcp://127.0.0.1:{mock.getsockname()[1]}"

    def ask(endpoint, keys=keys, challenge=None):
        (connection,) = call(network)
        with connection:
            fresh = connection.recv(relay.CHALLENGE_BYTES, socket.MSG_WAITALL)
            connection.sendall(relay.knock(keys, challenge or fresh, relay.label(keys, endpoint)))
            return connection.recv(1), fresh

    def converse():
        """Claims that the mock is a server, and asks for a file that is not the job's."""
        caller, waker, heard = desk_network("holder", keys, 30, ticket.gate), Waker(), {}
        link = Link(caller, relay.DESK)
        link.send(Alive(600, "server-9.x", endpoint=other))
        link.send(Fetch(str(run.out / "status_url"), 0))

        def answered():
            wait([link], waker, 0.1)
            heard.update((type(message), message) for message, _ in link.receive())
            return heard.keys() == {Election, Piece}

        wait_until(answered, "the desk's answers")
        caller.close(), waker.close()
        return heard[Piece]

    with mock:
        answer, old_challenge = ask(server)
        assert answer == relay.OPEN
        assert ask(server, challenge=old_challenge)[0] == b""
        assert ask(server, Keys(ticket.secret, "another-job"))[0] == b""
        piece = network.hosts[0].call(converse)
        assert not piece.data and "has no file" in piece.problem
        run.until_steps(100)
        assert ask(other)[0] == ask(ticket.registry)[0] == relay.UNKNOWN
        assert not select.select([mock], [], [], 0)[0]
