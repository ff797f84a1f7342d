"""The guards of the gate's port. The port, its callers and all listeners are on this process's loopback."""

import asyncio
import contextlib
import gc
import select
import socket
import struct
import threading
import time
from types import SimpleNamespace

import pytest

from pscluster.common.model.tensors import TableSpec
from pscluster.common.net import relay
from pscluster.common.net.keys import Keys
from pscluster.common.net.transport import Listener
from pscluster.common.protocol.download import FROZEN
from pscluster.common.protocol.messages import Block, Read, Refused
from pscluster.common.registry.embedded import Alive
from pscluster.common.registry.gate import desk_network
from pscluster.common.stored.checkpoint_writer import write_frozen
from pscluster.common.stored.table_files import TableWriter
from pscluster.deploy.gate import port
from tests.deploy.gate.test_strangers import rest_of
from tests.harness import PATIENCE, wait_until

KEYS = Keys("a secret of the tests", "job")
ROOM = 16


@pytest.fixture
def gate(monkeypatch):
    """A port with room for 16 waiting callers, none of which counts as idle, and a job of one `member`."""
    for name, value in {"MOST_WAITING": ROOM, "KNOCK_SECONDS": PATIENCE, "IDLE_SECONDS": PATIENCE}.items():
        monkeypatch.setattr(port, name, value)
    network, ending, loop = desk_network("member", KEYS, 6), asyncio.Event(), asyncio.new_event_loop()
    member = Listener(network, "127.0.0.1")
    listed = {member.endpoint}

    async def serve():
        serving = asyncio.create_task(own.serve())
        await ending.wait()
        serving.cancel()

    def run():
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(serve())

    def call(source="127.0.0.1"):
        """Returns a new connection and its challenge, which shows that the gate has taken it."""
        caller = stack.enter_context(socket.create_connection(door.getsockname(), PATIENCE, (source, 0)))
        return caller, b"".join(caller.recv(1) for _ in range(relay.CHALLENGE_BYTES))

    with socket.create_server(("127.0.0.1", 0)) as door, contextlib.ExitStack() as stack:
        own = port.GatePort(door, KEYS, member.endpoint, lambda: listed, PATIENCE)
        (thread := threading.Thread(target=run)).start()
        yield SimpleNamespace(call=call, member=member.endpoint, listed=listed)
        loop.call_soon_threadsafe(ending.set)
        thread.join()
    network.close()


def show_ticket(called, endpoint):
    caller, challenge = called
    with contextlib.suppress(ConnectionError):
        caller.sendall(relay.knock(KEYS, challenge, relay.label(KEYS, endpoint)))
        return caller.recv(1)


def test_a_flood_from_one_address_displaces_only_itself(gate):
    holder, flood = gate.call(), [gate.call("127.0.0.2")[0] for _ in range(5 * ROOM)]
    assert [rest_of(caller) for caller in flood[: 4 * ROOM]] == [b""] * 4 * ROOM
    assert show_ticket(holder, gate.member) == relay.OPEN


def test_idle_callers_from_many_addresses_give_way_to_all_links_of_one_holder(gate, monkeypatch):
    idle = [gate.call(f"127.0.1.{number + 1}")[0] for number in range(ROOM)]
    monkeypatch.setattr(port, "IDLE_SECONDS", 0.01)
    time.sleep(0.02)
    links = [gate.call() for _ in range(ROOM // 2)]
    assert [show_ticket(link, gate.member) for link in links] == [relay.OPEN] * len(links)
    assert rest_of(idle[0]) == b""


def test_one_ipv6_network_counts_as_one_address():
    addresses = ["2001:db8::1", "2001:db8::f:2%eth0", "2001:db8:0:1::1", "192.0.2.1", "192.0.2.2"]
    assert len({*map(port.origin_of, addresses[:2])}) == 1 and len({*map(port.origin_of, addresses)}) == 4


def test_an_admitted_connection_outlasts_a_flood_from_its_own_address(gate):
    holder = gate.call()
    assert show_ticket(holder, gate.member) == relay.OPEN
    flood = [gate.call()[0] for _ in range(2 * ROOM)]
    assert rest_of(flood[0]) == b"" and holder[0].recv(10, socket.MSG_WAITALL)[::9] == b"\xff\x7f"
    holder[0].sendall(b"\xff" + bytes(8) + b"\x7f")
    assert holder[0].recv(1) == b"\x03"  # The member goes on with ZeroMQ's version.


def test_a_trickle_does_not_put_off_the_deadline(gate, monkeypatch):
    monkeypatch.setattr(port, "KNOCK_SECONDS", 0.2)
    caller, _ = gate.call()
    with contextlib.suppress(ConnectionError):
        for _ in range(relay.KNOCK_BYTES - 1):
            caller.sendall(b"x"), time.sleep(0.1)
        pytest.fail("the connection is still open")


def test_strangers_leave_nothing_behind(gate):
    """They stop short, send junk, or reset the connection."""

    def tasks():
        gc.collect()
        return sum(type(own) is asyncio.Task for own in gc.get_objects())

    before = tasks()
    for number in range(250):
        with gate.call(f"127.0.2.{number + 1}")[0] as caller:
            caller.sendall(bytes(number % 100))
            caller.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", number % 2, 0))
    wait_until(lambda: tasks() < before + 10, "the strangers' tasks to be freed")
    assert show_ticket(gate.call(), gate.member) == relay.OPEN


def test_an_address_that_the_job_does_not_list_is_never_called(gate):
    with socket.create_server(("127.0.0.1", 0)) as mock:
        assert show_ticket(gate.call(), f"tcp://127.0.0.1:{mock.getsockname()[1]}") == relay.UNKNOWN
        assert not select.select([mock], [], [], 0)[0]


def test_a_program_on_a_dead_members_port_gets_no_byte_and_gives_none(gate):
    with socket.create_server(("127.0.0.1", 0)) as mock:
        gate.listed.add(endpoint := f"tcp://127.0.0.1:{mock.getsockname()[1]}")
        caller, challenge = gate.call()
        caller.sendall(relay.knock(KEYS, challenge, relay.label(KEYS, endpoint)) + b"a command\n")
        other, _ = mock.accept()
        other.sendall(b"220 a mock of another service\n")
        assert rest_of(other) == b"" and rest_of(caller) == relay.UNKNOWN
    assert show_ticket(gate.call(), endpoint) == relay.UNKNOWN


@pytest.mark.parametrize(
    "message",
    [Alive(float("nan")), Alive(float("inf")), Alive(4, "a/b"), Alive(4, ".."), Alive(4, "a" * 999)],
)
def test_a_session_without_an_end_or_a_plain_name_is_refused(message):
    network = desk_network("gate", KEYS, 6)
    with contextlib.closing(network), pytest.raises(Refused):
        network.wire.decode(network.wire.encode(message))


def test_no_name_that_a_member_sends_leads_out_of_the_runs_folder(tmp_path):
    """A worker chooses the digest of its frozen tensors, and the first one the names of the tables."""
    run, outside = tmp_path / "run", tmp_path / "outside"
    run.mkdir(), outside.mkdir(), (outside / "kept").write_text("kept")
    block = Block(1, Read(1, "worker", "", 0, FROZEN, 0), 4, b"sent")
    for name in (str(outside / "kept"), "../../outside/kept"):
        with pytest.raises(OSError):
            write_frozen(run, name, block, last=True)
        with pytest.raises(OSError):
            TableWriter(run / "tables", TableSpec(f"{name}2", 1), 0, False)
        assert {path.name: path.read_text() for path in outside.iterdir()} == {"kept": "kept"}
